//! An `.xlsx` of one sheet. Its rows go to a temporary file as they come, so their number costs no memory.

use std::collections::HashMap;
use std::io::{self, Seek, Write};

use anyhow::Result;
use rust_xlsxwriter::{
    DocProperties, ExcelDateTime, Format, Workbook, Worksheet, cell_autofit_width,
};

use super::{Cell, Line, Writer};

const LONGEST_TEXT: usize = 32_767;
const MOST_DIGITS: usize = 15;

const WIDEST_PIXELS: u32 = 420;
/// A heading is bold, and shares its cell with the filter's button.
const HEADING_PIXELS: u32 = 24;
const PALE_YELLOW: u32 = 0xff_f2_cc;

/// The number, and a format that shows it as it was spelled. `None` if a spreadsheet would lose digits of it.
fn number(spelling: &str) -> Option<(f64, String)> {
    let value = spelling.parse().ok().filter(|value: &f64| value.is_finite())?;
    let digits =
        spelling.trim_start_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
    let format = match spelling.split_once('.') {
        _ if spelling.contains(['e', 'E']) => "General".into(),
        Some((_, decimals)) => format!("0.{}", "0".repeat(decimals.len().min(30))),
        None => "0".into(),
    };
    (digits <= MOST_DIGITS).then_some((value, format))
}

/// `007` is a code, and `1.234` may be a thousand or more. A comma before two digits can only be a decimal one.
fn certain_number(text: &str) -> Option<(f64, String)> {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (whole, decimals) = unsigned.split_once(['.', ',']).unwrap_or((unsigned, "0"));
    let are_digits =
        |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let is_code = whole.len() > 1 && whole.starts_with('0');
    let may_be_grouped = decimals.len() == 3 && whole.len() <= 3 && whole != "0";
    let may_be_list = text.contains(',') && decimals.len() != 2;
    let is_certain =
        are_digits(whole) && are_digits(decimals) && !(is_code || may_be_grouped || may_be_list);
    is_certain.then(|| number(&text.replace(',', "."))).flatten()
}

/// `None` unless it is spelled as [`Cell::Date`] is, and a spreadsheet has that day.
fn date(text: &str) -> Option<(ExcelDateTime, &'static str)> {
    const SHAPE: &str = "0000-00-00 00:00:00";
    let format = match text.len() {
        10 => "yyyy-mm-dd",
        19 => "yyyy-mm-dd hh:mm:ss",
        _ => return None,
    };
    let fits = |(byte, shape): (u8, u8)| byte == shape || (shape == b'0' && byte.is_ascii_digit());
    let has_shape = text.bytes().zip(SHAPE.bytes()).all(fits);
    Some((has_shape.then(|| ExcelDateTime::parse_from_str(text).ok())??, format))
}

struct Sheet<'a> {
    sheet: &'a mut Worksheet,
    /// By the number format, and by whether the row is marked.
    formats: HashMap<(String, bool), Format>,
    widths: Vec<u32>,
    cut_cells: usize,
}

impl Sheet<'_> {
    fn write(&mut self, row: u32, column: u16, cell: &Cell, is_marked: bool) -> Result<()> {
        let Self { sheet, formats, widths, .. } = self;
        let mut format = |number_format: &str| {
            let plain = || Format::new().set_num_format(number_format);
            let make =
                || if is_marked { plain().set_background_color(PALE_YELLOW) } else { plain() };
            formats.entry((number_format.into(), is_marked)).or_insert_with(make).clone()
        };
        let text = cell.spelled();
        let as_number = match cell {
            Cell::Number(_) | Cell::Probability(_) => number(&text),
            Cell::Untyped(_) => certain_number(&text),
            _ => None,
        };
        let as_date =
            matches!(cell, Cell::Date(_) | Cell::Untyped(_)).then(|| date(&text)).flatten();
        match (cell, as_number, as_date) {
            _ if text.is_empty() && !is_marked => return Ok(()),
            _ if text.is_empty() => sheet.write_blank(row, column, &format("General"))?,
            (_, Some((value, shown)), _) => {
                sheet.write_number_with_format(row, column, value, &format(&shown))?
            }
            (_, _, Some((day, shown))) => {
                sheet.write_datetime_with_format(row, column, day, &format(shown))?
            }
            (Cell::Boolean(flag), ..) => {
                sheet.write_boolean_with_format(row, column, *flag, &format("General"))?
            }
            _ => {
                let is_cut = text.encode_utf16().count() > LONGEST_TEXT;
                self.cut_cells += usize::from(is_cut);
                let text = if is_cut { cut(&text) } else { text.to_string() };
                // As text, a cell does not turn into a formula even when it is edited.
                let may_run = text.trim_start().starts_with(['=', '+', '-', '@']);
                sheet.write_string_with_format(
                    row,
                    column,
                    text,
                    &format(if may_run { "@" } else { "General" }),
                )?
            }
        };
        let width = &mut widths[usize::from(column)];
        if *width < WIDEST_PIXELS {
            *width = cell_autofit_width(&format!("{text:.100} ")).max(*width);
        }
        Ok(())
    }
}

fn cut(text: &str) -> String {
    let units = Vec::from_iter(text.encode_utf16().take(LONGEST_TEXT - 1));
    String::from_utf16_lossy(&units) + "…"
}

pub fn write<'a>(
    writer: &Writer,
    out: &mut dyn Write,
    lines: impl Iterator<Item = Result<Line<'a>>>,
) -> Result<()> {
    let mut workbook = Workbook::new();
    // With the time of writing in it, no two runs would give the same bytes.
    workbook.set_properties(
        &DocProperties::new().set_creation_datetime(&ExcelDateTime::from_ymd(2000, 1, 1)?),
    );
    let sheet = workbook.add_worksheet_with_constant_memory()?;
    sheet.set_name("Results")?.set_freeze_panes(1, 0)?;
    let mut widths = Vec::new();
    for (name, column) in writer.columns.iter().zip(0..) {
        let name = format!("{name:.255}");
        widths.push(cell_autofit_width(&name) + HEADING_PIXELS);
        sheet.write_string_with_format(0, column, name, &Format::new().set_bold())?;
    }
    let mut filling = Sheet { sheet, formats: HashMap::new(), widths, cut_cells: 0 };
    let mut row = 0;
    for line in lines {
        let cells = line?.cells;
        let is_marked = cells.contains(&Cell::Review(true));
        row += 1;
        for (cell, column) in cells.iter().zip(0..) {
            filling.write(row, column, cell, is_marked)?;
        }
    }
    let Sheet { sheet, widths, cut_cells, .. } = filling;
    sheet.autofilter(0, 0, row, widths.len() as u16 - 1)?;
    for (width, column) in widths.into_iter().zip(0..) {
        sheet.set_column_width_pixels(column, width.min(WIDEST_PIXELS))?;
    }
    if cut_cells > 0 {
        tracing::warn!(
            "{cut_cells} cells are cut to a workbook's {LONGEST_TEXT} characters; a .csv would hold them whole"
        );
    }
    let mut file = tempfile::tempfile()?;
    workbook.save_to_writer(&mut file)?;
    file.rewind()?;
    Ok(io::copy(&mut file, out).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_can_mean_nothing_else_becomes_a_number_or_a_date() {
        let numbers = [
            ("-42.50", -42.5),
            ("1800", 1800.0),
            ("-96,00", -96.0),
            ("0.125", 0.125),
            ("1234.567", 1234.567),
        ];
        for (text, value) in numbers {
            assert_eq!(certain_number(text).unwrap().0, value);
        }
        for text in [
            "007",
            "1.234",
            "1,234",
            "1,2",
            "1e5",
            "+44",
            "4111111111111111",
            "1.2.3",
            "-",
            "12.",
            "inf",
        ] {
            assert_eq!(certain_number(text), None, "{text}");
        }
        let dates = [
            "2026-11-09",
            "2026-11-09 14:30:00",
            "2026-02-30",
            "1850-01-01",
            "09/11/2026",
            "2026-11-9 ",
        ];
        assert_eq!(
            dates.map(|text| date(text).is_some()),
            [true, true, false, false, false, false]
        );
    }
}
