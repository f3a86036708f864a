//! Rows from a CSV, a TSV, JSON Lines or a plain list, one at a time.

mod delimited;
mod objects;
mod output;
#[cfg(test)]
mod tests;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use tokenizers::NormalizedString;

use super::Input;
use delimited::Layout;
pub use output::{Cell, Writer};

/// The name of a list's one column.
const TEXT: &str = "text";

enum Kind {
    List,
    Delimited(Layout),
    Objects,
}

pub struct Table {
    pub input: Input,
    kind: Kind,
    /// As typed.
    pub columns: Vec<String>,
    /// Those that make up a row's text.
    chosen: Vec<usize>,
    pub rows: usize,
}

pub struct Row {
    pub line: usize,
    /// One for each column; or why the line has none.
    pub cells: Result<Vec<String>, String>,
    /// The JSON object that it came from.
    source: Option<String>,
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Names are alike whatever their case and spacing.
fn plain(name: &str) -> String {
    Vec::from_iter(name.trim_start_matches('\u{feff}').split_whitespace()).join(" ").to_lowercase()
}

impl Table {
    /// Reads all of it, so that whatever is wrong with it is known before the work starts. With no
    /// `names`, every column is chosen.
    pub fn open(mut input: Input, names: &[String]) -> Result<Self> {
        input.allow_legacy_encoding()?;
        let start = Vec::from_iter(input.lines().take(20).filter_map(|line| line.ok()?.1.ok()));
        let is_object = |line: &String| {
            serde_json::from_str::<serde_json::Value>(line).is_ok_and(|json| json.is_object())
        };
        let has_tabs = start.len() > 1 && start.iter().all(|line| line.trim().contains('\t'));
        let (kind, columns) = match extension(&input.path).as_str() {
            "json" | "jsonl" | "ndjson" => (Kind::Objects, objects::columns(&input)?),
            "csv" | "tsv" => Layout::find(&input, names)?,
            _ if start.first().is_some_and(is_object) => (Kind::Objects, objects::columns(&input)?),
            _ if has_tabs || (!names.is_empty() && names != [TEXT]) => Layout::find(&input, names)?,
            _ => Layout::find(&input, names)
                .ok()
                .filter(|(_, columns)| {
                    !names.is_empty() && columns.iter().any(|name| plain(name) == TEXT)
                })
                .unwrap_or((Kind::List, vec![TEXT.into()])),
        };
        let name = input.path.display();
        let place = |wanted: &String| {
            let alike = Vec::from_iter(
                (0..columns.len()).filter(|&at| plain(&columns[at]) == plain(wanted)),
            );
            match (
                &alike[..],
                &Vec::from_iter(alike.iter().filter(|&&at| columns[at] == *wanted))[..],
            ) {
                (&[only], _) | (_, &[&only]) => Ok(only),
                ([], _) => bail!(
                    "{name} has no column \"{wanted}\".\nGive --column one of: {}.",
                    columns.join(", ")
                ),
                _ => bail!("{name} has several columns called \"{wanted}\".\nRename all but one."),
            }
        };
        let chosen = if names.is_empty() {
            (0..columns.len()).collect()
        } else {
            names.iter().map(place).collect::<Result<_>>()?
        };
        let mut table = Self { input, kind, columns, chosen, rows: 0 };
        let rows = table.read().try_fold(0, |count, row| row.map(|_| count + 1))?;
        table.rows = rows;
        ensure!(
            table.rows > 0,
            "{} has no rows to label.\nA CSV or TSV needs a header and at least one row; name a plain list .txt.",
            table.input.path.display()
        );
        Ok(table)
    }

    /// Without the empty ones.
    pub fn read(&self) -> Box<dyn Iterator<Item = Result<Row>> + '_> {
        match &self.kind {
            Kind::List => Box::new(self.input.lines().map(|line| {
                line.map(|(line, text)| Row {
                    line,
                    cells: text.map(|text| vec![text]),
                    source: None,
                })
            })),
            Kind::Delimited(layout) => Box::new(layout.rows(&self.input)),
            Kind::Objects => Box::new(
                self.input.lines().map(|line| line.map(|line| objects::row(line, &self.columns))),
            ),
        }
    }

    /// What the model is shown, the same however the file was saved: one cell, or a line for each with
    /// its column's name.
    pub fn text(&self, cells: &[String]) -> String {
        let cell = |at: usize| {
            let text =
                cells[at].trim().replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ");
            if text.is_ascii() { text } else { NormalizedString::from(text).nfc().get().to_owned() }
        };
        if let [only] = self.chosen[..] {
            return cell(only);
        }
        let filled = self.chosen.iter().filter(|&&at| !cells[at].trim().is_empty());
        Vec::from_iter(filled.map(|&at| format!("{}: {}", plain(&self.columns[at]), cell(at))))
            .join("\n")
    }

    pub fn chosen_names(&self) -> Vec<String> {
        self.chosen.iter().map(|&at| plain(&self.columns[at])).collect()
    }
}
