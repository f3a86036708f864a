//! A workbook's sheet once it is unpacked: a line for each row, which is empty or holds a JSON list of its cells.

use std::io::BufRead;
use std::ops::Range;

use anyhow::Result;
use serde::{Deserialize, Serialize};

/// A spreadsheet's own limits.
pub const MOST_ROWS: usize = 1 << 20;
pub const MOST_COLUMNS: usize = 1 << 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Type {
    #[default]
    Text,
    Number,
    /// With or without a time of day.
    Date,
    Boolean,
}

/// A cell that is not empty: its column from 0, its type and its spelling.
pub type Filled = (usize, Type, String);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sheet {
    pub name: String,
    /// From the first column that holds anything to the last.
    pub columns: Range<usize>,
}

impl Sheet {
    /// A cell and its type for every column.
    pub fn row(&self, line: &str) -> Result<(Vec<String>, Vec<Type>)> {
        let mut cells = vec![String::new(); self.columns.len()];
        let mut types = vec![Type::Text; self.columns.len()];
        for (column, own_type, cell) in serde_json::from_str::<Vec<Filled>>(line)? {
            cells[column - self.columns.start] = cell;
            types[column - self.columns.start] = own_type;
        }
        Ok((cells, types))
    }

    /// The sheet as a document, with one empty line for any number of empty rows. It ends once it is past `most_bytes`.
    pub fn text(&self, lines: impl BufRead, most_bytes: usize) -> Result<String> {
        let mut text = String::new();
        for line in lines.lines() {
            let line = line?;
            if text.len() > most_bytes {
                break;
            } else if !line.is_empty() {
                text += &table_line(&self.row(&line)?.0);
            } else if !text.is_empty() && !text.ends_with("\n\n") {
                text.push('\n');
            }
        }
        Ok(text)
    }
}

/// A table's row as the model is shown it in a document.
pub fn table_line(cells: &[String]) -> String {
    let width = cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1);
    let on_one_line = |cell: &String| Vec::from_iter(cell.split_whitespace()).join(" ");
    Vec::from_iter(cells[..width].iter().map(on_one_line)).join(" | ") + "\n"
}
