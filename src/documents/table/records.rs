//! Splits delimited text into records. Lenient CSV readers let a stray quote swallow or shift cells
//! without a word; this one takes a quote as typed where that is certain, and otherwise refuses.

use anyhow::{Result, anyhow};

use super::values::Kind;
use crate::documents::Input;
use crate::documents::input::{BadLine, LONGEST_LINE_BYTES, RawLine};
use crate::documents::sheet::{MOST_COLUMNS, Type};

pub struct Record {
    pub line: usize,
    /// A quoted line break makes it later than `line`.
    pub last_line: usize,
    pub cells: Vec<String>,
    /// Empty unless the record is a sheet's row.
    pub types: Vec<Type>,
}

impl Record {
    /// The record's width, up to its last cell that is not empty.
    pub fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1)
    }
}

/// The records from `first_line` on that are not empty. With no `delimiter`, each is one cell.
pub fn records(
    input: &Input,
    delimiter: Option<char>,
    first_line: usize,
) -> impl Iterator<Item = Result<Record>> {
    let lines = input.raw_lines().skip(first_line - 1);
    let mut splitter = Splitter { input, lines, delimiter };
    std::iter::from_fn(move || splitter.next_record().transpose())
        .filter(|record| !matches!(record, Ok(record) if record.width() == 0))
}

struct Splitter<'a, Lines> {
    input: &'a Input,
    lines: Lines,
    delimiter: Option<char>,
}

/// The lines of the record that is being split.
struct Pending {
    line: usize,
    last_line: usize,
    text: String,
    ending: &'static str,
}

impl<Lines: Iterator<Item = Result<RawLine>>> Splitter<'_, Lines> {
    fn next_record(&mut self) -> Result<Option<Record>> {
        let Some(RawLine { number, text, ending }) = self.lines.next().transpose()? else {
            return Ok(None);
        };
        let text = text.map_err(|fault| self.refusal(number, &self.input.explain(fault)))?;
        if let Some(sheet) = &self.input.sheet {
            let (cells, types) =
                if text.is_empty() { Default::default() } else { sheet.row(&text)? };
            return Ok(Some(Record { line: number, last_line: number, cells, types }));
        }
        let mut pending = Pending { line: number, last_line: number, text, ending };
        let mut cells = Vec::new();
        let mut start = 0;
        while start <= pending.text.len() {
            let (cell, end) = self.cell(&mut pending, start)?;
            cells.push(cell);
            start = end + 1;
            if cells.len() > MOST_COLUMNS {
                let cause = format!("has more than {MOST_COLUMNS} cells.\nKeep those that matter.");
                return Err(self.refusal(number, &cause));
            }
        }
        if self.is_several_rows(&pending.text, cells.len()) {
            return Err(self.stray_quote(number, "that joins it to the rows below"));
        }
        Ok(Some(Record { line: number, last_line: pending.last_line, cells, types: Vec::new() }))
    }

    /// The cell that begins at `start`, and the place of the delimiter that ends it.
    fn cell(&mut self, pending: &mut Pending, start: usize) -> Result<(String, usize)> {
        let rest = &pending.text[start..];
        let bare_end =
            start + self.delimiter.and_then(|mark| rest.find(mark)).unwrap_or(rest.len());
        let Some(quoted) = rest.trim_start_matches(' ').strip_prefix('"') else {
            return Ok((pending.text[start..bare_end].into(), bare_end));
        };
        let opened = pending.text.len() - quoted.len();
        let line = pending.last_line;
        let Some(closed) = self.closing_quote(pending, opened)? else {
            return Err(self.stray_quote(line, "that is not closed"));
        };
        let after = pending.text[closed + 1..].trim_start_matches(' ');
        if after.is_empty() || after.chars().next() == self.delimiter {
            let cell = pending.text[opened..closed].replace("\"\"", "\"");
            return Ok((cell, pending.text.len() - after.len()));
        }
        // In `"Big" taxi` the quotes are part of the text.
        let bare = &pending.text[start..bare_end];
        if closed < bare_end && bare.matches('"').count().is_multiple_of(2) {
            return Ok((bare.into(), bare_end));
        }
        Err(self.stray_quote(line, "that is not closed at the end of its cell"))
    }

    /// The first quote from `from` on that is not doubled. Further lines are read until there is one.
    fn closing_quote(&mut self, pending: &mut Pending, mut from: usize) -> Result<Option<usize>> {
        loop {
            match pending.text[from..].find('"').map(|distance| from + distance) {
                Some(at) if pending.text[at + 1..].starts_with('"') => from = at + 2,
                Some(at) => return Ok(Some(at)),
                None => {
                    from = pending.text.len();
                    if !self.extend(pending)? {
                        return Ok(None);
                    }
                }
            }
        }
    }

    /// Adds the next line, unless the file ends.
    fn extend(&mut self, pending: &mut Pending) -> Result<bool> {
        let Some(next) = self.lines.next().transpose()? else { return Ok(false) };
        let text = next.text.map_err(|bad| self.refusal(next.number, &self.input.explain(bad)))?;
        if pending.text.len() + text.len() > LONGEST_LINE_BYTES {
            let cause = self.input.explain(BadLine::TooLong);
            let cause = format!("opens a quote that is not closed, or its row {cause}");
            return Err(self.refusal(pending.line, &cause));
        }
        pending.text.extend([pending.ending, &text]);
        pending.ending = next.ending;
        pending.last_line = next.number;
        Ok(true)
    }

    /// Two stray quotes, or ditto marks, make well-formed CSV of the rows between them. Each line of
    /// such a record is a whole row, with dates and numbers in the same places.
    fn is_several_rows(&self, text: &str, cells: usize) -> bool {
        let Some(delimiter) = self.delimiter else { return false };
        if cells < 2 || !text.contains(['\r', '\n']) {
            return false;
        }
        let kinds = |line: &str| {
            Vec::from_iter(line.split(delimiter).take(cells + 1).map(unquote).map(Kind::of))
        };
        let mut rows = text.split(['\r', '\n']).filter(|line| !line.is_empty()).map(kinds);
        let first = rows.next().unwrap_or_default();
        let is_like_first = |row: Vec<Kind>| {
            let columns = || row.iter().zip(&first);
            // Prose has commas and semicolons in it, but hardly ever tabs.
            let is_telling =
                delimiter == '\t' || columns().any(|(own, its)| own.is_value() && its.is_value());
            row.len() == cells && is_telling && columns().all(|(own, &its)| !own.clashes_with(its))
        };
        first.len() == cells && rows.all(is_like_first)
    }

    fn stray_quote(&self, line: usize, which: &str) -> anyhow::Error {
        let remedy = "Put that cell in quotes, and double each quote within it.";
        self.refusal(line, &format!("opens a quote {which}.\n{remedy}"))
    }

    fn refusal(&self, line: usize, cause: &str) -> anyhow::Error {
        anyhow!("line {line} of {} {cause}", self.input.path.display())
    }
}

/// A lone quote stays, since it stands for text.
fn unquote(cell: &str) -> &str {
    let inner = cell.trim().strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    inner.unwrap_or(cell)
}
