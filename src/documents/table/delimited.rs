//! CSV and its relatives: where a file's table lies, and its rows.

use std::num::NonZero;

use anyhow::{Context, Result, bail, ensure};

use super::Row;
use super::header::{Header, find_header};
use super::records::{Record, records};
use super::sample::{Sample, Shape, usual_cells};
use super::values::Kind;
use crate::documents::Input;

/// What the user has said of the header.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum HeaderChoice {
    #[default]
    Find,
    None,
    Line(NonZero<usize>),
}

pub struct Layout {
    /// The delimiter is `None` for a file of one column.
    pub delimiter: Option<char>,
    pub columns: Vec<String>,
    pub has_header: bool,
    /// What the user should know of how the header was chosen.
    pub note: Option<String>,
    first_row_line: usize,
    /// The most cells in a row, empty ones included. If the last column may be empty, an empty cell
    /// beyond it may be that column's, pushed on by a stray delimiter.
    most_cells: usize,
}

/// Excel's `sep=;` in the first line.
fn declared_delimiter(input: &Input) -> Option<char> {
    let first = input.raw_lines().next()?.ok()?.text.ok()?;
    let declared = first.trim_matches('"').strip_prefix("sep=")?.chars().next();
    declared.filter(|delimiter| delimiter.is_ascii_punctuation() || *delimiter == '\t')
}

impl Layout {
    pub fn find(input: &Input, names: &[String], choice: HeaderChoice) -> Result<Self> {
        let name = input.path.display();
        let declared = declared_delimiter(input);
        let first_line = match choice {
            HeaderChoice::Line(line) => line.get(),
            _ => 1 + usize::from(declared.is_some()),
        };
        let is_stated = matches!(choice, HeaderChoice::Line(_));
        // A sheet's cells are apart as surely as those between tabs.
        let sample = match declared.or(input.sheet.as_ref().map(|_| '\t')) {
            Some(delimiter) => Sample::split(input, delimiter, names, first_line).checked()?,
            None => Sample::take(input, names, first_line, is_stated)?,
        };
        let first = sample.shapes.first().map(|shape| shape.line);
        ensure!(
            !is_stated || first == Some(first_line),
            "--header-line is {first_line}, and {name} has nothing on that line.\n\
             Give the header's line, counting every line from 1."
        );
        ensure!(first.is_some(), "{name} is empty.\nGive it a header and at least one row.");
        match choice {
            HeaderChoice::None => Ok(Self::without_header(&sample)),
            HeaderChoice::Line(_) => Self::with_header(input, &sample, 0),
            HeaderChoice::Find => Self::with_found_header(input, &sample),
        }
    }

    fn with_found_header(input: &Input, sample: &Sample) -> Result<Self> {
        let name = input.path.display();
        let line = |at: usize| sample.shapes[at].line;
        let (at, is_certain) = match find_header(sample) {
            Header::Certain(at) => (at, true),
            Header::Assumed(at) => (at, false),
            Header::Missing(at) => bail!(
                "{name} seems to have no header: line {} holds dates or numbers, as the rows do.\n\
                 Add --no-header if every line is a row, or --header-line N if line N names the columns.",
                line(at)
            ),
            Header::Either(one, other) => bail!(
                "the header of {name} may be line {0}, or line {1} with a title or another table above it.\n\
                 Add --header-line {0} or --header-line {1}, or --no-header if every line is a row.",
                line(one),
                line(other)
            ),
        };
        let taken = format!("line {} of {name} is taken for the header", line(at));
        let note = match at {
            0 if is_certain => None,
            0 => Some(format!("{taken}; if it is a row, add --no-header")),
            _ => Some(format!("{taken}, and what is above it is left out; see --header-line")),
        };
        Ok(Self { note, ..Self::with_header(input, sample, at)? })
    }

    fn with_header(input: &Input, sample: &Sample, at: usize) -> Result<Self> {
        let shape = &sample.shapes[at];
        let delimiter = (shape.cells() > 1).then_some(sample.delimiter);
        let header =
            records(input, delimiter, shape.line).next().context("the file has changed")??;
        Ok(Self {
            delimiter,
            has_header: true,
            note: None,
            first_row_line: header.last_line + 1,
            most_cells: most_cells(&sample.shapes[at + 1..], header.cells.len()),
            columns: header.cells,
        })
    }

    fn without_header(sample: &Sample) -> Self {
        let delimiter = sample.splits_most().then_some(sample.delimiter);
        let first = &sample.shapes[0];
        let count = delimiter.map_or(1, |_| usual_cells(&sample.shapes).max(first.width));
        Self {
            delimiter,
            columns: (1..=count).map(|number| format!("column {number}")).collect(),
            has_header: false,
            note: None,
            first_row_line: first.line,
            most_cells: most_cells(&sample.shapes, count),
        }
    }

    pub fn rows<'a>(&'a self, input: &'a Input) -> impl Iterator<Item = Result<Row>> + 'a {
        records(input, self.delimiter, self.first_row_line).map(move |record| {
            let mut record = record?;
            self.check_width(input, &record)?;
            record.cells.resize(self.columns.len(), String::new());
            Ok(Row {
                line: record.line,
                cells: Ok(record.cells),
                types: record.types,
                source: None,
            })
        })
    }

    fn check_width(&self, input: &Input, record: &Record) -> Result<()> {
        let count = self.columns.len();
        if record.width() <= count && record.cells.len() <= self.most_cells {
            return Ok(());
        }
        let (measure, advice) = match self.has_header {
            true => (
                format!("the header, line {}, has", self.first_row_line - 1),
                " If that line is not the header, add --header-line N or --no-header.",
            ),
            false => ("most rows have".into(), ""),
        };
        bail!(
            "line {} of {} has {} cells, and {measure} {count}.\n\
             Put quotes around any cell that holds {:?}.{advice}",
            record.line,
            input.path.display(),
            record.cells.len(),
            self.delimiter.unwrap_or(',')
        )
    }
}

fn most_cells(rows: &[Shape], columns: usize) -> usize {
    let may_end_empty = rows.iter().any(|row| row.kind(columns - 1) == Kind::Empty);
    if may_end_empty { usual_cells(rows).max(columns) } else { usize::MAX }
}
