//! One sheet of a workbook, row by row.

use std::fs::File;
use std::io::{BufReader, Seek};
use std::ops::ControlFlow;

use anyhow::{Result, anyhow, bail, ensure};
use calamine::{
    Data, Error, ExcelDateTime, Ods, OdsError, Reader, SheetType, SheetVisible, Sheets, Xls,
    XlsError, Xlsx, XlsxError,
};

use super::{Archive, Output, SAVE_AS_KNOWN, damaged, locked, no_room};
use crate::documents::sheet::{Filled, MOST_COLUMNS, MOST_ROWS, Sheet, Type};

/// The cells that the used rows and columns may span.
const MOST_CELLS: usize = 50_000_000;
/// Cells may share one long text, so a small file can hold any amount.
const MOST_SHEET_BYTES: usize = 1_000_000_000;
const MOST_LISTED_SHEETS: usize = 50;

#[derive(Clone, Copy)]
pub enum Format {
    Xlsx,
    Ods,
}

pub fn format_of(archive: &mut Archive) -> Result<Option<Format>> {
    let is_ods =
        archive.has("mimetype") && archive.text("mimetype")?.contains("opendocument.spreadsheet");
    Ok(archive.has("xl/workbook.xml").then_some(Format::Xlsx).or(is_ods.then_some(Format::Ods)))
}

pub struct Workbook<'a>(Sheets<BufReader<&'a File>>);

/// A cell that holds something.
struct Found {
    row: usize,
    cell: Filled,
    /// Whether it is a formula whose value was never saved.
    lacks_value: bool,
}

fn refusal(error: impl Into<Error>) -> anyhow::Error {
    match error.into() {
        Error::Xlsx(XlsxError::Password)
        | Error::Xls(XlsError::Password)
        | Error::Ods(OdsError::Password) => locked(),
        error => damaged(error),
    }
}

impl<'a> Workbook<'a> {
    pub fn open(format: Format, file: &'a File) -> Result<Self> {
        let file = BufReader::new(file);
        Ok(Self(match format {
            Format::Xlsx => Sheets::Xlsx(Xlsx::new(file).map_err(refusal)?),
            Format::Ods => Sheets::Ods(Ods::new(file).map_err(refusal)?),
        }))
    }

    pub fn open_compound(mut file: &'a File) -> Result<Self> {
        file.rewind()?;
        ensure!(!matches!(Xlsx::new(BufReader::new(file)), Err(XlsxError::Password)), locked());
        file.rewind()?;
        match Xls::new(BufReader::new(file)) {
            Ok(workbook) => Ok(Self(Sheets::Xls(workbook))),
            Err(XlsError::Password) => Err(locked()),
            Err(_) => bail!(
                "is a damaged workbook, or an older Office file such as a .doc or a .msg.\n{SAVE_AS_KNOWN}"
            ),
        }
    }

    /// Goes through a sheet's cells in order, until `visit` breaks off.
    fn visit(
        &mut self,
        sheet: &str,
        mut visit: impl FnMut(Found) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut offer = |row: u32, column: u32, value: Data, formula: Option<String>| {
            let lacks_value = value == Data::Empty && formula.is_some();
            let (own_type, text) = match formula {
                Some(formula) if lacks_value => (Type::Text, format!("={formula}")),
                _ => spell(value),
            };
            if text.trim().is_empty() {
                return Ok(ControlFlow::Continue(()));
            }
            visit(Found { row: row as usize, cell: (column as usize, own_type, text), lacks_value })
        };
        // Only this format can be streamed, and only it is used for the longest sheets.
        if let Sheets::Xlsx(workbook) = &mut self.0 {
            let mut cells = workbook.worksheet_cells_reader(sheet).map_err(refusal)?;
            while let Some(cell) = cells.next_cell_with_formula().map_err(refusal)?
                && offer(cell.pos.0, cell.pos.1, cell.value.into(), cell.formula)?.is_continue()
            {
            }
            return Ok(());
        }
        let range = self.0.worksheet_range(sheet).map_err(refusal)?;
        let (top, left) = range.start().unwrap_or_default();
        for (row, column, value) in range.used_cells() {
            if offer(top + row as u32, left + column as u32, value.clone(), None)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn sheets(&self) -> Vec<calamine::Sheet> {
        self.0
            .sheets_metadata()
            .iter()
            .filter(|sheet| sheet.typ == SheetType::WorkSheet)
            .cloned()
            .collect()
    }

    /// Hidden sheets count only if no visible one holds data.
    pub fn with_data(&mut self) -> Result<Vec<calamine::Sheet>> {
        let mut with_data = Vec::new();
        for sheet in self.sheets() {
            self.visit(&sheet.name, |_| {
                with_data.push(sheet.clone());
                Ok(ControlFlow::Break(()))
            })?;
        }
        let is_visible = |sheet: &calamine::Sheet| sheet.visible == SheetVisible::Visible;
        if with_data.iter().any(is_visible) {
            with_data.retain(is_visible);
        }
        Ok(with_data)
    }

    /// The sheet of that name, or else the only visible one that holds data.
    fn choose(&mut self, wanted: Option<&str>) -> Result<String> {
        let listed = |sheets: &[calamine::Sheet]| {
            let names = sheets
                .iter()
                .take(MOST_LISTED_SHEETS)
                .map(|sheet| format!("\"{:.60}\"", sheet.name));
            Vec::from_iter(names).join(", ")
        };
        if let Some(wanted) = wanted {
            let sheets = self.sheets();
            let plain = |name: &str| name.trim().to_lowercase();
            let found = sheets.iter().find(|sheet| plain(&sheet.name) == plain(wanted));
            let absent =
                || anyhow!("has no sheet \"{wanted}\".\nGive --sheet one of: {}.", listed(&sheets));
            return found.map(|sheet| sheet.name.clone()).ok_or_else(absent);
        }
        let with_data = self.with_data()?;
        match &with_data[..] {
            [] => bail!("is empty.\nCheck that it is the right file."),
            [only] => Ok(only.name.clone()),
            _ => bail!(
                "has several sheets with data: {}.\nName one with --sheet.",
                listed(&with_data)
            ),
        }
    }

    pub fn read(mut self, wanted: Option<&str>, out: &mut Output) -> Result<Sheet> {
        let name = self.choose(wanted)?;
        let mut rows = Rows::default();
        self.visit(&name, |found| rows.add(found, out).map(ControlFlow::Continue))?;
        rows.write_row(out)?;
        let Some(columns) = rows.columns else {
            bail!("has nothing in its sheet \"{name}\".\nName another with --sheet.");
        };
        if rows.without_value > 0 {
            out.notes.push(format!(
                "has {} formulas with no saved value, which are read as typed; to compute them, save it in a spreadsheet",
                rows.without_value
            ));
        }
        Ok(Sheet { name, columns })
    }
}

#[derive(Default)]
struct Rows {
    /// The row that `cells` belong to. All before it are written.
    row: usize,
    cells: Vec<Filled>,
    filled_rows: usize,
    columns: Option<std::ops::Range<usize>>,
    bytes: usize,
    without_value: usize,
}

impl Rows {
    fn add(&mut self, Found { row, cell, lacks_value }: Found, out: &mut Output) -> Result<()> {
        let column = cell.0;
        let is_in_place = (self.row..MOST_ROWS).contains(&row) && column < MOST_COLUMNS;
        ensure!(is_in_place, damaged("its cells are out of order"));
        while self.row < row {
            self.write_row(out)?;
        }
        let columns = self.columns.get_or_insert(column..column + 1);
        *columns = columns.start.min(column)..columns.end.max(column + 1);
        self.bytes += cell.2.len();
        ensure!(
            (self.filled_rows + 1) * columns.len() <= MOST_CELLS && self.bytes <= MOST_SHEET_BYTES,
            "has a sheet of more than {MOST_CELLS} cells or 1 GB of text.\nSplit it, or delete stray cells far from the table."
        );
        self.without_value += usize::from(lacks_value);
        self.cells.push(cell);
        Ok(())
    }

    fn write_row(&mut self, out: &mut Output) -> Result<()> {
        self.row += 1;
        if self.cells.is_empty() {
            return out.lines.write_all(b"\n").map_err(no_room);
        }
        self.filled_rows += 1;
        out.line(&std::mem::take(&mut self.cells))
    }
}

fn spell(value: Data) -> (Type, String) {
    match value {
        Data::Empty => (Type::Text, String::new()),
        Data::String(text) => (Type::Text, text),
        Data::Error(error) => (Type::Text, error.to_string()),
        Data::Bool(flag) => (Type::Boolean, flag.to_string().to_uppercase()),
        Data::Int(number) => (Type::Number, number.to_string()),
        Data::Float(number) => spell_number(number),
        Data::DateTime(moment) => spell_serial(moment),
        Data::DateTimeIso(moment) => {
            let to_the_second = moment.split(['.', 'Z']).next().unwrap_or_default();
            (Type::Date, to_the_second.trim_end_matches("T00:00:00").replace('T', " "))
        }
        Data::DurationIso(span) => match span.parse::<jiff::SignedDuration>() {
            Ok(span) => spell_span(span.as_secs_f64()),
            Err(_) => (Type::Text, span),
        },
    }
}

/// A spreadsheet shows 15 digits, and what lies beyond them is the noise of its arithmetic.
fn spell_number(number: f64) -> (Type, String) {
    let shown: f64 = format!("{number:.14e}").parse().unwrap_or(number);
    let own_type = if shown.is_finite() { Type::Number } else { Type::Text };
    // Adding zero drops the sign of a negative zero.
    (own_type, (shown + 0.0).to_string())
}

fn spell_span(seconds: f64) -> (Type, String) {
    let sign = if seconds < 0.0 { "-" } else { "" };
    let whole = seconds.abs().round() as u64;
    (Type::Text, format!("{sign}{:02}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60))
}

fn spell_serial(moment: ExcelDateTime) -> (Type, String) {
    /// The first day of the year 10000.
    const END_OF_DAYS: f64 = 2_958_466.0;
    let days = moment.as_f64();
    if moment.is_duration() || (0.0..1.0).contains(&days) {
        return spell_span(86_400.0 * days);
    } else if !(0.0..END_OF_DAYS).contains(&days) {
        return spell_number(days);
    }
    let (year, month, day, hour, minute, second, _) = moment.to_ymd_hms_milli();
    let text = format!("{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}");
    (Type::Date, text.trim_end_matches(" 00:00:00").into())
}

#[cfg(test)]
mod tests {
    use calamine::ExcelDateTimeType::{DateTime, TimeDelta};

    use super::*;

    #[test]
    fn cells_are_spelled_as_a_spreadsheet_shows_them() {
        let serial =
            |days, own_type, is_1904| Data::DateTime(ExcelDateTime::new(days, own_type, is_1904));
        let cases = [
            (Data::Float(0.1 + 0.2), "0.3"),
            (Data::Float(-1800.0), "-1800"),
            (Data::Float(-0.0), "0"),
            (Data::Float(123_456_789_012_345.0), "123456789012345"),
            (serial(46_335.0, DateTime, false), "2026-11-09"),
            (serial(44_873.5, DateTime, true), "2026-11-09 12:00:00"),
            (serial(0.75, DateTime, false), "18:00:00"),
            (serial(1.5, TimeDelta, false), "36:00:00"),
            (Data::DateTimeIso("2026-11-09T00:00:00".into()), "2026-11-09"),
            (Data::DurationIso("PT09H30M00S".into()), "09:30:00"),
        ];
        for (value, expected) in cases {
            assert_eq!(spell(value).1, expected);
        }
    }
}
