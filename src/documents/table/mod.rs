//! Rows from a sheet, a CSV, a TSV, JSON Lines or a plain list, one at a time.

mod delimited;
mod header;
mod objects;
mod records;
mod sample;
#[cfg(test)]
mod tests;
mod values;
mod written;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use unicode_normalization::UnicodeNormalization;

use super::Input;
use super::sheet::Type;
pub use delimited::HeaderChoice;
use delimited::Layout;
pub(super) use values::is_formula;

/// The name of a list's one column.
const TEXT: &str = "text";
/// The lines that tell the format of a file whose name does not.
const TELLING_LINES: usize = 20;
const MOST_LISTED_COLUMNS: usize = 50;

enum Format {
    List,
    Delimited(Layout),
    Objects,
}

pub struct Table {
    pub input: Input,
    format: Format,
    /// The columns' names as they were typed.
    pub columns: Vec<String>,
    /// The columns that make up a row's text.
    chosen: Vec<usize>,
    pub rows: usize,
}

pub struct Row {
    pub line: usize,
    /// A cell for each column, or why the line has none.
    pub cells: Result<Vec<String>, String>,
    /// Empty unless the table is a sheet.
    types: Vec<Type>,
    /// The JSON object that the row came from.
    source: Option<String>,
}

pub(super) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Names are alike whatever their case and spacing.
fn plain(name: &str) -> String {
    Vec::from_iter(name.trim_start_matches('\u{feff}').split_whitespace()).join(" ").to_lowercase()
}

/// Which columns the model is shown, and where their names are.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    /// The names of the chosen columns. An empty list stands for all.
    pub names: &'a [String],
    pub header: HeaderChoice,
}

fn format_of(input: &Input, Selection { names, header }: Selection) -> Result<Format> {
    let table = || Layout::find(input, names, header).map(Format::Delimited);
    if input.sheet.is_some() {
        return table();
    }
    let extension = extension(&input.path);
    let start = || input.lines().take(TELLING_LINES).filter_map(|line| line.ok()?.1.ok());
    let is_json = ["json", "jsonl", "ndjson"].contains(&extension.as_str());
    let is_table = ["csv", "tsv"].contains(&extension.as_str());
    if is_json || (!is_table && start().next().is_some_and(|line| objects::is_object(&line))) {
        ensure!(
            !matches!(header, HeaderChoice::Line(_)),
            "{} is JSON Lines, which has no header.\nLeave out --header-line.",
            input.path.display()
        );
        return Ok(Format::Objects);
    }
    let has_tabs = start().count() > 1 && start().all(|line| line.trim().contains('\t'));
    let names_a_column = names.iter().any(|name| name != TEXT);
    if is_table || has_tabs || names_a_column || matches!(header, HeaderChoice::Line(_)) {
        return table();
    }
    if names.is_empty() {
        return Ok(Format::List);
    }
    // `--column text` names a list's one column, unless a header has that name.
    let has_text = |layout: &Layout| layout.columns.iter().any(|name| plain(name) == TEXT);
    let layout = Layout::find(input, names, header).ok().filter(has_text);
    Ok(layout.map_or(Format::List, Format::Delimited))
}

/// The place of the column that `--column` names, by its name or else by its number from 1.
fn find_column(columns: &[String], wanted: &str, file: &Path) -> Result<usize> {
    let alike =
        Vec::from_iter((0..columns.len()).filter(|&at| plain(&columns[at]) == plain(wanted)));
    let exact = Vec::from_iter(alike.iter().copied().filter(|&at| columns[at] == wanted));
    let number = wanted.parse().ok().filter(|number| (1..=columns.len()).contains(number));
    let name = file.display();
    match (&alike[..], &exact[..], number) {
        (&[only], _, _) | (_, &[only], _) => Ok(only),
        ([], _, Some(number)) => Ok(number - 1),
        ([], _, None) => {
            let listed = columns.iter().take(MOST_LISTED_COLUMNS).map(|name| format!("{name:.60}"));
            bail!(
                "{name} has no column \"{wanted}\".\nGive --column one of: {}. If these are not \
                 the columns' names, add --header-line N or --no-header.",
                Vec::from_iter(listed).join(", ")
            )
        }
        _ => bail!(
            "{name} has several columns called \"{wanted}\".\nGive --column its number, from 1."
        ),
    }
}

/// A cell as the model sees it: trimmed, composed, and with plain spaces and line ends.
fn normalised(cell: &str) -> impl Iterator<Item = char> {
    let pieces = cell.trim().split_inclusive("\r\n");
    let with_returns = pieces
        .flat_map(|piece| piece.strip_suffix("\r\n").map_or([piece, ""], |line| [line, "\n"]));
    let plain = with_returns.flat_map(str::chars).map(|character| match character {
        '\r' => '\n',
        '\u{a0}' => ' ',
        other => other,
    });
    plain.nfc()
}

impl Table {
    /// Reads all of it, so that whatever is wrong with it is known before the work starts.
    pub fn open(input: Input, selection: Selection) -> Result<Self> {
        input.check_encoding()?;
        let format = format_of(&input, selection)?;
        let columns = match &format {
            Format::List => vec![TEXT.into()],
            Format::Delimited(layout) => layout.columns.clone(),
            Format::Objects => objects::columns(&input)?,
        };
        let find = |wanted: &String| find_column(&columns, wanted, &input.path);
        let chosen = match selection.names {
            [] => (0..columns.len()).collect(),
            names => names.iter().map(find).collect::<Result<_>>()?,
        };
        let mut table = Self { input, format, columns, chosen, rows: 0 };
        let rows = table.read().try_fold(0, |count, row| row.map(|_| count + 1))?;
        table.rows = rows;
        ensure!(
            table.rows > 0,
            "{} has no rows to label.\nGive it at least one below its header, or add --no-header if it has none.",
            table.input.path.display()
        );
        if let Format::Delimited(Layout { note: Some(note), .. }) = &table.format {
            tracing::warn!("{note}");
        }
        Ok(table)
    }

    /// The table's rows, without the empty ones.
    pub fn read(&self) -> Box<dyn Iterator<Item = Result<Row>> + '_> {
        match &self.format {
            Format::List => Box::new(self.input.lines().map(|line| {
                line.map(|(line, text)| Row {
                    line,
                    cells: text.map(|text| vec![text]),
                    types: Vec::new(),
                    source: None,
                })
            })),
            Format::Delimited(layout) => Box::new(layout.rows(&self.input)),
            Format::Objects => Box::new(
                self.input.lines().map(|line| line.map(|line| objects::row(line, &self.columns))),
            ),
        }
    }

    /// What the model is shown, the same however the file was saved: one cell, or a line for each with
    /// its column's name, if it has one.
    pub fn text(&self, cells: &[String]) -> String {
        let is_named = self.chosen.len() > 1
            && !matches!(self.format, Format::Delimited(Layout { has_header: false, .. }));
        let mut text = String::new();
        for &at in self.chosen.iter().filter(|&&at| !cells[at].trim().is_empty()) {
            if !text.is_empty() {
                text.push('\n');
            }
            if is_named {
                text.extend([&plain(&self.columns[at]), ": "]);
            }
            text.extend(normalised(&cells[at]));
        }
        text
    }

    pub fn chosen_names(&self) -> Vec<String> {
        self.chosen.iter().map(|&at| plain(&self.columns[at])).collect()
    }

    /// The chosen columns' numbers, if their names alone do not tell which they are.
    pub fn chosen_numbers(&self) -> Option<Vec<usize>> {
        let is_repeated =
            |&at: &usize| self.columns.iter().filter(|name| **name == self.columns[at]).count() > 1;
        let are_all = self.chosen.iter().copied().eq(0..self.columns.len());
        let is_needed = !are_all && self.chosen.iter().any(is_repeated);
        is_needed.then(|| self.chosen.iter().map(|at| at + 1).collect())
    }
}
