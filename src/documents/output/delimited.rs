//! CSV and TSV that no spreadsheet runs.

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;

use super::{Cell, Line, Writer};
use crate::documents::table::is_formula;

/// A cell that a spreadsheet would run gets an apostrophe before it.
fn escape_formula(cell: Cow<str>) -> Cow<str> {
    if is_formula(&cell) { format!("'{cell}").into() } else { cell }
}

fn record<'a>(delimiter: u8, cells: impl Iterator<Item = Cow<'a, str>>) -> Result<Vec<u8>> {
    let cells = Vec::from_iter(cells.map(escape_formula));
    // A spreadsheet set to another delimiter would cut an unquoted cell there, and run what follows.
    let hides_formula = |cell: &Cow<str>| cell.split([',', ';', '\t']).skip(1).any(is_formula);
    let style = if cells.iter().any(hides_formula) {
        csv::QuoteStyle::Always
    } else {
        csv::QuoteStyle::Necessary
    };
    let mut writer =
        csv::WriterBuilder::new().delimiter(delimiter).quote_style(style).from_writer(Vec::new());
    writer.write_record(cells.iter().map(|cell| cell.as_bytes()))?;
    Ok(writer.into_inner()?)
}

fn spell<'a>(cell: &'a Cell, has_decimal_comma: bool) -> Cow<'a, str> {
    match cell {
        Cell::Number(_) | Cell::Probability(_) if has_decimal_comma => {
            cell.spelled().replace('.', ",").into()
        }
        _ => cell.spelled(),
    }
}

/// Returns the header's bytes.
pub fn write<'a>(
    writer: &Writer,
    delimiter: u8,
    out: &mut dyn Write,
    lines: impl Iterator<Item = Result<Line<'a>>>,
) -> Result<usize> {
    let mark = if writer.has_mark { "\u{feff}" } else { "" };
    let header =
        [mark.as_bytes(), &record(delimiter, writer.columns.iter().map(Cow::from))?].concat();
    out.write_all(&header)?;
    for line in lines {
        let cells = line?.cells;
        out.write_all(&record(
            delimiter,
            cells.iter().map(|cell| spell(cell, writer.has_decimal_comma)),
        )?)?;
    }
    Ok(header.len())
}
