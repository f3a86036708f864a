//! A job's rows for a person to check, and that person's corrections. Neither needs the model or the journal.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Lines, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::extract::Fields;
use super::order::Order;
use super::{Journal, Tabular};
use crate::documents::output::{Cell, Format, Line, Writer};
use crate::os::{sync_directory_of, write_atomically, write_durably};

const VERSION: u64 = 1;
const ROWS: &str = "rows.jsonl";
const CORRECTIONS: &str = "corrections.json";
const CHECKED: &str = "checked";
const LONGEST_VALUE_BYTES: usize = 10_000;

/// The first line of the file of rows.
#[derive(Deserialize, Serialize)]
struct Header {
    millrace_rows: u64,
    columns: Vec<String>,
    /// The column of the label, or of the first field. Those before it are the source's.
    first_answer: usize,
    delimiter: u8,
}

#[derive(Deserialize, Serialize)]
pub struct Row<'a> {
    /// It comes first, so that a filter need not parse the row.
    pub is_doubtful: bool,
    pub is_done: bool,
    pub problem: Option<String>,
    pub cells: Vec<Cell<'a>>,
}

impl<'a> Row<'a> {
    /// `result` is the journal's.
    pub fn new(cells: Vec<Cell<'a>>, result: Option<Result<String, String>>) -> Self {
        let is_done = result.is_some();
        let problem = result.and_then(|result| serde_json::from_str(&result.err()?).ok());
        Self {
            is_doubtful: is_done && cells.contains(&Cell::Review(true)),
            is_done,
            problem,
            cells,
        }
    }
}

#[derive(Deserialize, Serialize)]
struct Corrections {
    millrace_corrections: u64,
    /// For each row that a person has checked, its answers as they should be.
    rows: BTreeMap<usize, Vec<String>>,
}

/// It lies in a job's directory.
pub struct Review(pub PathBuf);

impl Review {
    /// `folder` is left out of the documents' paths.
    pub fn save_rows(&self, job: &dyn Tabular, journal: &Journal, folder: &Path) -> Result<()> {
        let writer = job.writer();
        let delimiter = if let Format::Delimited(byte) = writer.format { byte } else { b',' };
        let header = Header {
            millrace_rows: VERSION,
            columns: writer.columns.clone(),
            first_answer: job.first_answer(),
            delimiter,
        };
        let prefix = Value::from(format!("{}/", folder.display())).to_string();
        write_atomically(&self.0.join(ROWS), |out| {
            let mut out = BufWriter::new(out);
            writeln!(out, "{}", serde_json::to_string(&header)?)?;
            for row in job.rows_so_far(journal) {
                let line = serde_json::to_string(&row.map_err(io::Error::other)?)?;
                writeln!(out, "{}", line.replace(prefix.trim_matches('"'), ""))?;
            }
            out.flush()
        })?;
        sync_directory_of(&self.0.join(ROWS));
        Ok(())
    }

    fn open(&self) -> Result<(Header, Lines<BufReader<File>>)> {
        let file = File::open(self.0.join(ROWS)).context("the job has no results yet")?;
        let mut lines = BufReader::new(file).lines();
        let header: Header = serde_json::from_str(&lines.next().transpose()?.unwrap_or_default())?;
        ensure!(
            header.millrace_rows == VERSION,
            "the results are from a later millrace.\nUpgrade to read them."
        );
        Ok((header, lines))
    }

    /// A file that cannot be read is an error, so that it is never replaced by an empty one.
    fn corrections(&self) -> Result<Corrections> {
        let corrections = match fs::read(self.0.join(CORRECTIONS)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Corrections { millrace_corrections: VERSION, rows: BTreeMap::new() }
            }
            read => serde_json::from_slice(&read?).context("the corrections are damaged")?,
        };
        ensure!(
            corrections.millrace_corrections == VERSION,
            "the corrections are from a later millrace.\nUpgrade to read them."
        );
        Ok(corrections)
    }

    /// Up to `count` rows from the place `from` on, among all rows or among the doubtful ones.
    pub fn page(&self, only_doubtful: bool, from: usize, count: usize) -> Result<Value> {
        let (header, lines) = self.open()?;
        let corrections = self.corrections()?.rows;
        let mut rows = Vec::new();
        let [mut total, mut doubtful, mut unchecked] = [0; 3];
        for (number, line) in lines.enumerate() {
            let line = line?;
            let is_doubtful = line.starts_with(r#"{"is_doubtful":true"#);
            let place = if only_doubtful { is_doubtful.then_some(doubtful) } else { Some(total) };
            if place.is_some_and(|place| place >= from) && rows.len() < count {
                let Row { is_done, problem, cells, .. } = serde_json::from_str(&line)?;
                let cells = Vec::from_iter(cells.iter().map(Cell::spelled));
                let checked = corrections.get(&number);
                rows.push(json!({ "number": number, "cells": cells, "done": is_done, "doubtful": is_doubtful, "problem": problem, "checked": checked }));
            }
            total += 1;
            doubtful += usize::from(is_doubtful);
            unchecked += usize::from(is_doubtful && !corrections.contains_key(&number));
        }
        let Header { columns, first_answer, .. } = header;
        Ok(
            json!({ "columns": columns, "first_answer": first_answer, "total": total, "doubtful": doubtful, "unchecked": unchecked, "rows": rows }),
        )
    }

    /// `None` takes the row's check back.
    pub fn correct(&self, order: &Order, number: usize, values: Option<Vec<String>>) -> Result<()> {
        let mut corrections = self.corrections()?;
        match values {
            Some(values) => {
                cells_of(order, &values)?;
                corrections.rows.insert(number, values)
            }
            None => corrections.rows.remove(&number),
        };
        write_durably(&self.0.join(CORRECTIONS), &serde_json::to_vec(&corrections)?)
            .context("cannot store the correction")
    }

    /// The job's table with the corrections in it, and a last column that tells which rows were checked.
    pub fn write(&self, order: &Order, as_workbook: bool, out: &mut dyn Write) -> Result<()> {
        let (Header { mut columns, first_answer, delimiter, .. }, lines) = self.open()?;
        let corrections = self.corrections()?.rows;
        let mut added = CHECKED.to_owned();
        while columns.iter().any(|name| name.eq_ignore_ascii_case(&added)) {
            added.insert_str(0, "millrace_");
        }
        columns.push(added);
        let format = if as_workbook { Format::Workbook } else { Format::Delimited(delimiter) };
        let writer = Writer { format, columns, has_mark: true, has_decimal_comma: false };
        writer.check_room(self.open()?.1.count())?;
        let line = |(number, line): (usize, io::Result<String>)| {
            let Row { mut cells, .. } = serde_json::from_str(&line?)?;
            let checked =
                corrections.get(&number).map(|values| cells_of(order, values)).transpose()?;
            let mark = checked.map_or(Cell::Empty, |answers| {
                Cell::Text(apply(&mut cells[first_answer..], answers).into())
            });
            cells.push(mark);
            Ok(Line { cells, source: None })
        };
        writer.write(out, lines.enumerate().map(line)).map(drop)
    }
}

/// Returns what the person has done. `cells` begin with the model's answers.
fn apply(cells: &mut [Cell], answers: Vec<Cell<'static>>) -> &'static str {
    let is_changed = cells.iter().zip(&answers).any(|(old, new)| old.spelled() != new.spelled());
    for mark in cells.iter_mut().filter(|cell| matches!(cell, Cell::Review(_))) {
        *mark = Cell::Review(false);
    }
    for (cell, answer) in cells.iter_mut().zip(answers) {
        *cell = answer;
    }
    if is_changed { "corrected" } else { "confirmed" }
}

fn cells_of(order: &Order, values: &[String]) -> Result<Vec<Cell<'static>>> {
    let count = order.fields.len().max(1);
    ensure!(values.len() == count, "a row has {count} answers.\nGive each, with \"\" for none.");
    let cell = |(place, value): (usize, &String)| {
        ensure!(
            value.len() <= LONGEST_VALUE_BYTES,
            "a value is past the limit of {LONGEST_VALUE_BYTES} bytes.\nShorten it."
        );
        let Some(field) = order.fields.get(place) else {
            ensure!(
                value.is_empty() || order.labels.contains(value),
                "that is none of the job's labels.\nChoose one of them."
            );
            return typed("label", "text", value);
        };
        let (name, kind) = Fields::name_and_type(field);
        typed(name, &kind, value.trim())
    };
    values.iter().enumerate().map(cell).collect()
}

fn typed(name: &str, kind: &str, value: &str) -> Result<Cell<'static>> {
    let text = value.to_owned().into();
    Ok(match kind {
        _ if value.is_empty() => Cell::Empty,
        "number" if value.parse::<serde_json::Number>().is_ok() => Cell::Number(text),
        "number" => bail!("\"{name}\" is not a number.\nWrite it as in 1234.50."),
        "date"
            if value.parse::<jiff::civil::Date>().is_ok_and(|date| date.to_string() == value) =>
        {
            Cell::Date(text)
        }
        "date" => bail!("\"{name}\" is not a date.\nWrite it as in 2026-11-09."),
        "boolean" => Cell::Boolean(
            value.parse().ok().with_context(|| format!("\"{name}\" is neither true nor false"))?,
        ),
        _ => Cell::Text(text),
    })
}
