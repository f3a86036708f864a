//! CSV and its relatives: finding the delimiter and the header, and reading the rows.

use std::cell::RefCell;
use std::io::{self, Read};
use std::rc::Rc;

use anyhow::{Result, anyhow, bail, ensure};

use super::{Kind, Row, plain};
use crate::jobs::Input;
use crate::jobs::input::{LONGEST_LINE_BYTES, unreadable};

/// The first wins a tie.
const DELIMITERS: [u8; 4] = *b",;\t|";
/// The rows from which the layout is judged.
const SAMPLE_ROWS: usize = 200;

pub struct Layout {
    pub delimiter: u8,
    /// Rows up to and with the header, and its cells.
    skipped: usize,
    width: usize,
}

struct Record {
    line: usize,
    cells: Vec<String>,
}

impl Record {
    /// Up to its last cell that is not empty.
    fn width(&self) -> usize {
        self.cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1)
    }
}

/// Keeps what has been read, for a record's own bytes to be looked at.
struct Tee<R>(R, Rc<RefCell<Vec<u8>>>);

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.borrow().len() > LONGEST_LINE_BYTES {
            return Err(io::Error::other(
                "a row is longer than the limit of 16 MB, perhaps for a quote that is never closed",
            ));
        }
        self.0.read(buffer).inspect(|&count| self.1.borrow_mut().extend(&buffer[..count]))
    }
}

fn line_breaks(text: &str) -> usize {
    text.matches(['\r', '\n']).count() - text.matches("\r\n").count()
}

/// Those that are not empty. The crate would let a stray quote swallow the rows after it without a word,
/// so a cell of several lines must have been quoted properly.
fn records(input: &Input, delimiter: u8) -> impl Iterator<Item = Result<Record>> {
    let (seen, mut record) = (Rc::new(RefCell::new(Vec::new())), csv::StringRecord::new());
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .from_reader(Tee(input.reader(), Rc::clone(&seen)));
    let (mut offset, mut lines, mut was_return) = (0, 1, false);
    let mut next = move || {
        if !reader.read_record(&mut record).map_err(|error| unreadable(&input.path, error))? {
            return Ok(None);
        }
        let bytes = (reader.position().byte()
            - std::mem::replace(&mut offset, reader.position().byte()))
            as usize;
        let raw = String::from_utf8_lossy(seen.borrow_mut().drain(..bytes).as_slice()).into_owned();
        let raw = raw.strip_prefix('\n').filter(|_| was_return).unwrap_or(&raw);
        let line =
            lines + line_breaks(&raw[..raw.len() - raw.trim_start_matches(['\r', '\n']).len()]);
        (lines, was_return) = (lines + line_breaks(raw), raw.ends_with('\r'));
        let is_quoted = |cell: &str| raw.contains(&format!("\"{}\"", cell.replace('"', "\"\"")));
        ensure!(
            record.iter().all(|cell| !cell.contains(['\r', '\n']) || is_quoted(cell)),
            "line {line} of {} opens a quote that is not closed.\nClose it, and double any quote within a cell.",
            input.path.display()
        );
        Ok(Some(Record { line, cells: record.iter().map(str::to_owned).collect() }))
    };
    std::iter::from_fn(move || next().transpose())
        .filter(|record| !matches!(record, Ok(record) if record.width() == 0))
}

/// The file as one delimiter would have it.
struct Reading {
    delimiter: u8,
    sample: Vec<Record>,
    header: usize,
}

impl Reading {
    /// The header is the first row with all of `names`; without them, the first as wide as most.
    fn new(input: &Input, delimiter: u8, names: &[String]) -> Option<Self> {
        let sample =
            Vec::from_iter(records(input, delimiter).take(SAMPLE_ROWS).map_while(Result::ok));
        let usual = sample.iter().map(Record::width).max_by_key(|&width| {
            (sample.iter().filter(|other| other.width() == width).count(), width)
        })?;
        let has = |record: &Record, name: &String| {
            record.cells.iter().any(|cell| plain(cell) == plain(name))
        };
        let is_header = |record: &Record| {
            if names.is_empty() {
                record.width() >= usual
            } else {
                names.iter().all(|name| has(record, name))
            }
        };
        Some(Self { delimiter, header: sample.iter().position(is_header)?, sample })
    }

    /// How many rows from the header on have as many cells as it.
    fn regular(&self) -> usize {
        self.sample[self.header..]
            .iter()
            .filter(|record| record.cells.len() == self.sample[self.header].cells.len())
            .count()
    }

    fn merit(&self) -> (bool, usize, usize) {
        let width = self.sample[self.header].width();
        (
            width > 1 && (self.header == 0 || 2 * self.regular() > self.sample.len() - self.header),
            self.regular(),
            width,
        )
    }

    /// A header of one cell above texts with commas looks like a title above a table.
    fn is_doubtful(&self) -> bool {
        let (first, header) = (&self.sample[0], &self.sample[self.header]);
        let is_set_apart = first.cells.len() == header.cells.len() || header.line > first.line + 1;
        self.header > 0
            && !is_set_apart
            && (self.regular() < self.sample.len() - self.header
                || (self.delimiter == b',' && header.width() == 2))
    }
}

impl Layout {
    /// Also returns the columns' names.
    pub(super) fn find(input: &Input, names: &[String]) -> Result<(Kind, Vec<String>)> {
        let name = input.path.display();
        let best = |names| {
            DELIMITERS
                .into_iter()
                .rev()
                .filter_map(|delimiter| Reading::new(input, delimiter, names))
                .max_by_key(Reading::merit)
        };
        // Without its column, the caller names those that there are.
        let Some(reading) = best(names).or_else(|| best(&[])) else {
            records(input, b',').next().transpose()?;
            bail!("{name} is empty.\nGive it a header and at least one row.");
        };
        let header = &reading.sample[reading.header];
        ensure!(
            !names.is_empty() || !reading.is_doubtful(),
            "line {} of {name} has fewer cells than the rows below it, so it may be a title or the header.\nName the column with --column.",
            reading.sample[0].line
        );
        if reading.header > 0 {
            tracing::warn!(
                "the header of {name} is taken to be line {}; what is above it is left out",
                header.line
            );
        }
        let layout = Self {
            delimiter: reading.delimiter,
            skipped: reading.header + 1,
            width: header.cells.len(),
        };
        Ok((Kind::Delimited(layout), header.cells.clone()))
    }

    pub fn rows<'a>(&'a self, input: &'a Input) -> impl Iterator<Item = Result<Row>> + 'a {
        records(input, self.delimiter).skip(self.skipped).map(move |record| {
            let mut record = record?;
            if record.width() > self.width {
                return Err(anyhow!(
                    "line {} of {} has {} cells, and the header has {}.\nPut quotes around any cell that holds {:?}.",
                    record.line,
                    input.path.display(),
                    record.width(),
                    self.width,
                    char::from(self.delimiter)
                ));
            }
            record.cells.resize(self.width, String::new());
            Ok(Row { line: record.line, cells: Ok(record.cells), source: None })
        })
    }
}
