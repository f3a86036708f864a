//! A table's rows on their way back out, with further cells.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::{Format, Row, Table, plain};
use crate::documents::output::{self, Cell, Line, Writer};
use crate::documents::sheet::Type;

impl Table {
    /// If the table has a column of one of the `added` names, all of them get a prefix.
    pub fn writer(
        &self,
        output: &Path,
        mut added: Vec<String>,
        has_decimal_comma: bool,
    ) -> Result<Writer> {
        while added
            .iter()
            .any(|name| self.columns.iter().any(|column| plain(column) == plain(name)))
        {
            for name in &mut added {
                name.insert_str(0, "millrace_");
            }
        }
        let own = match &self.format {
            _ if self.input.sheet.is_some() && has_decimal_comma => output::Format::Delimited(b';'),
            Format::Delimited(layout) if self.input.sheet.is_none() => output::Format::Delimited(
                layout.delimiter.map_or(b',', |delimiter| delimiter as u8),
            ),
            Format::Delimited(_) | Format::List => output::Format::Delimited(b','),
            Format::Objects => output::Format::JsonLines,
        };
        Ok(Writer {
            format: output::Format::of_name(output, own)?,
            columns: [self.columns.clone(), added].concat(),
            has_mark: self.input.needs_mark(),
            has_decimal_comma,
        })
    }

    pub fn line<'a>(
        &self,
        Row { line, cells, types, source }: Row,
        added: Vec<Cell<'a>>,
    ) -> Line<'a> {
        let count = self.columns.len();
        let source = source
            .or_else(|| Some(json!({ "line": line, "error": cells.as_ref().err()? }).to_string()));
        let cell = |(column, text): (usize, String)| match types.get(column) {
            None => Cell::Untyped(text.into()),
            Some(_) if text.is_empty() => Cell::Empty,
            Some(Type::Text) => Cell::Text(text.into()),
            Some(Type::Number) => Cell::Number(text.into()),
            Some(Type::Date) => Cell::Date(text.into()),
            Some(Type::Boolean) => Cell::Boolean(text == "TRUE"),
        };
        let mut cells = Vec::from_iter(cells.into_iter().flatten().enumerate().map(cell));
        cells.resize(count, Cell::Empty);
        cells.extend(added);
        Line { cells, source: source.map(|object| (object, count)) }
    }
}
