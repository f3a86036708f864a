//! The first records of a delimited file, reduced to their shapes, and the choice of its delimiter.

use anyhow::Result;

use super::records::{Record, records};
use super::values::Kind;
use super::{extension, plain};
use crate::documents::Input;
use crate::os::checksum;

/// The last wins a tie: a comma is the likeliest to be part of a cell.
const DELIMITERS: [char; 4] = [',', '|', '\t', ';'];
const SAMPLE_RECORDS: usize = 500;
/// A longer cell is no column's name.
const LONGEST_NAME_BYTES: usize = 4096;

/// A record without its text, which may be huge.
pub struct Shape {
    pub line: usize,
    pub last_line: usize,
    pub kinds: Vec<Kind>,
    /// The record's width, up to its last cell that is not empty.
    pub width: usize,
    /// Whether it holds every name that `--column` gave, if there are any.
    pub has_names: bool,
    /// Whether a space follows a delimiter, as in prose.
    pub is_spaced: bool,
    /// Tells a header that is repeated from another one.
    pub checksum: u64,
    value_bytes: usize,
}

impl Shape {
    fn of(record: &Record, names: &[String]) -> Self {
        let cells = &record.cells;
        let kinds = Vec::from_iter(cells.iter().map(|cell| Kind::of(cell)));
        let values = cells.iter().zip(&kinds).filter(|(_, kind)| kind.is_value());
        let has = |name: &String| {
            let name = plain(name);
            cells.iter().any(|cell| cell.len() <= LONGEST_NAME_BYTES && plain(cell) == name)
        };
        // A column's number says nothing of the header, and a row may well hold it.
        let is_number =
            |name: &String| name.parse().is_ok_and(|number: usize| number <= cells.len());
        let mut names = names.iter().filter(|name| !is_number(name)).peekable();
        Self {
            line: record.line,
            last_line: record.last_line,
            width: record.width(),
            has_names: names.peek().is_some() && names.all(has),
            is_spaced: cells[1..].iter().any(|cell| cell.starts_with(' ')),
            checksum: cells
                .iter()
                .fold(0, |sum, cell| sum.rotate_left(1) ^ checksum(cell.as_bytes())),
            value_bytes: values.map(|(cell, _)| cell.len()).sum(),
            kinds,
        }
    }

    pub fn cells(&self) -> usize {
        self.kinds.len()
    }

    pub fn filled(&self) -> usize {
        self.kinds.iter().filter(|&&kind| kind != Kind::Empty).count()
    }

    pub fn kind(&self, column: usize) -> Kind {
        self.kinds.get(column).copied().unwrap_or(Kind::Empty)
    }

    pub fn has_values(&self) -> bool {
        self.kinds.iter().any(|kind| kind.is_value())
    }
}

/// The commonest number of cells; the larger wins a tie.
pub fn usual_cells(shapes: &[Shape]) -> usize {
    let count = |cells| shapes.iter().filter(|shape| shape.cells() == cells).count();
    shapes.iter().map(Shape::cells).max_by_key(|&cells| (count(cells), cells)).unwrap_or(0)
}

/// The file as one delimiter would have it.
pub struct Sample {
    pub delimiter: char,
    pub shapes: Vec<Shape>,
    first_error: Option<anyhow::Error>,
}

/// How well a delimiter explains a file. An earlier field outranks all later ones.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DelimiterScore {
    finds_names: bool,
    splits_stated_header: bool,
    suits_extension: bool,
    splits_all_alike: bool,
    splits_most: bool,
    /// The right delimiter leaves dates and amounts whole.
    value_bytes: usize,
    split_records: usize,
}

impl Sample {
    /// The sample from `first_line` on, by the delimiter that suits it best.
    pub fn take(
        input: &Input,
        names: &[String],
        first_line: usize,
        starts_with_header: bool,
    ) -> Result<Self> {
        let is_tsv = extension(&input.path) == "tsv";
        let samples = DELIMITERS.map(|delimiter| Self::split(input, delimiter, names, first_line));
        let best =
            samples.into_iter().max_by_key(|sample| sample.score(is_tsv, starts_with_header));
        best.expect("there are delimiters").checked()
    }

    pub fn split(input: &Input, delimiter: char, names: &[String], first_line: usize) -> Self {
        let mut sample = Self { delimiter, shapes: Vec::new(), first_error: None };
        for record in records(input, Some(delimiter), first_line).take(SAMPLE_RECORDS) {
            match record {
                Ok(record) => sample.shapes.push(Shape::of(&record, names)),
                Err(error) => drop(sample.first_error.get_or_insert(error)),
            }
        }
        sample
    }

    /// A file of one column has no delimiter, so a fault under one is none of its faults.
    pub fn checked(mut self) -> Result<Self> {
        let is_one_column =
            self.shapes.first().is_some_and(|first| first.cells() == 1) && !self.splits_most();
        match self.first_error.take() {
            Some(error) if !is_one_column => Err(error),
            _ => Ok(self),
        }
    }

    fn split_records(&self) -> usize {
        self.shapes.iter().filter(|shape| shape.cells() > 1).count()
    }

    pub fn splits_most(&self) -> bool {
        2 * self.split_records() > self.shapes.len()
    }

    fn score(&self, is_tsv: bool, starts_with_header: bool) -> DelimiterScore {
        let first_cells = self.shapes.first().map_or(0, Shape::cells);
        let splits_most = self.splits_most();
        let value_bytes = self.shapes.iter().map(|shape| shape.value_bytes).sum();
        DelimiterScore {
            finds_names: self.shapes.iter().any(|shape| shape.has_names),
            splits_stated_header: starts_with_header && first_cells > 1,
            suits_extension: is_tsv && self.delimiter == '\t' && self.split_records() > 0,
            splits_all_alike: first_cells > 1
                && self.shapes.iter().all(|shape| shape.cells() == first_cells),
            splits_most,
            value_bytes: if splits_most { value_bytes } else { 0 },
            split_records: self.split_records(),
        }
    }
}
