//! A job's results as a table, in the format that the output's name asks for.

mod delimited;
mod objects;
mod workbook;

use std::borrow::Cow;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::sheet::{MOST_COLUMNS, MOST_ROWS};

use super::table::extension;

/// A file of one of these names would be opened by a program that cannot read what a job writes.
const OTHER_FORMATS: [&str; 19] = [
    "xls", "xlsm", "xlsb", "ods", "numbers", "pdf", "doc", "docx", "odt", "rtf", "htm", "html",
    "xml", "parquet", "sqlite", "zip", "gz", "png", "jpg",
];

/// The page's jobs store it, so its variants keep their names.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Cell<'a> {
    Empty,
    Text(Cow<'a, str>),
    /// From a file without types. A workbook takes it for a number or a date where that is certain.
    Untyped(Cow<'a, str>),
    /// As JSON spells it.
    Number(Cow<'a, str>),
    /// Such as `2026-11-09` or `2026-11-09 14:30:00`.
    Date(Cow<'a, str>),
    Boolean(bool),
    /// A list or an object.
    Json(Cow<'a, str>),
    Probability(f32),
    /// Whether a person should look at the row.
    Review(bool),
}

impl Cell<'_> {
    /// As text that is no JSON.
    pub fn spelled(&self) -> Cow<'_, str> {
        match self {
            Self::Empty | Self::Review(false) => "".into(),
            Self::Review(true) => "yes".into(),
            Self::Boolean(flag) => flag.to_string().into(),
            Self::Probability(share) => format!("{share:.6}").into(),
            Self::Text(text)
            | Self::Untyped(text)
            | Self::Number(text)
            | Self::Date(text)
            | Self::Json(text) => Cow::Borrowed(text),
        }
    }

    /// A probability as it is written, so that a mark agrees with the figure.
    pub fn as_written(share: f32) -> f32 {
        Cell::Probability(share).spelled().parse().unwrap_or(0.0)
    }
}

#[derive(Default)]
pub struct Line<'a> {
    pub cells: Vec<Cell<'a>>,
    /// A JSON object that stands for so many of the first cells in JSON Lines.
    pub source: Option<(String, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Delimited(u8),
    JsonLines,
    Workbook,
}

impl Format {
    /// A name that asks for no format gets the job's `own`, whose semicolons a CSV also keeps.
    pub fn of_name(output: &Path, own: Self) -> Result<Self> {
        Ok(match extension(output).as_str() {
            "json" | "jsonl" | "ndjson" => Self::JsonLines,
            "xlsx" => Self::Workbook,
            "tsv" => Self::Delimited(b'\t'),
            "csv" if own == Self::Delimited(b';') => own,
            "csv" => Self::Delimited(b','),
            other if OTHER_FORMATS.contains(&other) => bail!(
                "--output {} asks for a format that millrace does not write.\nEnd its name in .xlsx, .csv, .tsv or .jsonl.",
                output.display()
            ),
            _ => own,
        })
    }
}

pub struct Writer {
    pub format: Format,
    pub columns: Vec<String>,
    /// Whether delimited text starts with a byte-order mark.
    pub has_mark: bool,
    pub has_decimal_comma: bool,
}

impl Writer {
    /// Refuses before the work what could not be written after it.
    pub fn check_room(&self, rows: usize) -> Result<()> {
        let fits = rows < MOST_ROWS && self.columns.len() <= MOST_COLUMNS;
        ensure!(
            fits || self.format != Format::Workbook,
            "a workbook cannot hold {rows} rows of {} columns.\nEnd the name of --output in .csv, or use --shard.",
            self.columns.len()
        );
        Ok(())
    }

    pub fn describe(&self) -> Value {
        let delimiter =
            if let Format::Delimited(byte) = self.format { Some(char::from(byte)) } else { None };
        let mut description =
            json!({ "delimiter": delimiter, "decimal_comma": self.has_decimal_comma });
        if self.format == Format::Workbook {
            description["workbook"] = true.into();
        }
        description
    }

    /// Returns how many of the bytes are a header.
    pub fn write<'a>(
        &self,
        out: &mut dyn Write,
        mut lines: impl Iterator<Item = Result<Line<'a>>>,
    ) -> Result<usize> {
        match self.format {
            Format::Delimited(delimiter) => delimited::write(self, delimiter, out, lines),
            Format::JsonLines => {
                let names = objects::names(&self.columns);
                lines.try_for_each(|line| objects::write(&names, out, &line?)).map(|()| 0)
            }
            Format::Workbook => workbook::write(self, out, lines).map(|()| 0),
        }
    }
}
