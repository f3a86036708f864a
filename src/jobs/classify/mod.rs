//! A label for each row of a table, read off the logits with no decoding.

mod documents;
mod rubric;
mod runner;
mod verdict;

use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    BadItems, Basis, Cache, Extent, Input, Job, Journal, Keys, Progress, Room, Shard, Tabular,
    Workload, review,
};
use crate::api::Client;
use crate::documents::output::{Line, Writer};
use crate::documents::table::{HeaderChoice, Row, Selection, Table};
use crate::plan::forecast::Item;
use crate::text::Codec;
pub use documents::Labelling;
pub use rubric::Rubric;
use verdict::Verdicts;

pub struct Settings<'a> {
    pub selection: Selection<'a>,
    pub review_below: Option<f32>,
    pub has_decimal_comma: bool,
    pub output: &'a Path,
    pub shard: Shard,
}

pub struct Classify<'a> {
    table: Table,
    codec: &'a Codec,
    rubric: Rubric,
    writer: Writer,
    verdicts: Verdicts,
    terms: Value,
    keys: Keys,
    items: Range<usize>,
}

impl<'a> Classify<'a> {
    pub fn new(
        input: Input,
        codec: &'a Codec,
        rubric: Rubric,
        basis: &Basis,
        settings: &Settings,
    ) -> Result<Self> {
        let table = Table::open(input, settings.selection)?;
        let verdicts =
            Verdicts { labels: rubric.names.clone(), review_below: settings.review_below };
        let mut asked = json!({ "labels": rubric.names, "system": rubric.text, "columns": table.chosen_names() });
        if let Some(numbers) = table.chosen_numbers() {
            asked["column_numbers"] = numbers.into();
        }
        match settings.selection.header {
            HeaderChoice::None => asked["header_line"] = Value::Null,
            HeaderChoice::Line(line) if line.get() > 1 => asked["header_line"] = line.get().into(),
            HeaderChoice::Line(_) | HeaderChoice::Find => {}
        }
        if let Some(sheet) = &table.input.sheet {
            asked["sheet"] = sheet.name.as_str().into();
        }
        let items = settings.shard.of(table.rows);
        let writer =
            table.writer(settings.output, verdicts.columns(), settings.has_decimal_comma)?;
        writer.check_room(items.len())?;
        Ok(Self {
            writer,
            terms: basis.terms_for("classify", &table.input, settings.shard, asked),
            keys: basis.keys("classify", &json!([rubric.names, rubric.text])),
            items,
            verdicts,
            table,
            codec,
            rubric,
        })
    }

    fn rows(&self) -> impl Iterator<Item = (usize, Result<Row>)> {
        self.table.read().enumerate().take(self.items.end).skip(self.items.start)
    }

    /// What the model is shown of a row, or why it cannot be read. A row with no text gets no label.
    fn text(&self, row: Row) -> Result<String, String> {
        row.cells.map(|cells| self.table.text(&cells))
    }

    /// `result` is `None` for a row that has failed, or is not done.
    fn line(&self, row: Row, result: Option<&str>) -> Result<Line<'_>> {
        let shares: Vec<f32> = result.map_or(Ok(Vec::new()), serde_json::from_str)?;
        Ok(self.table.line(row, self.verdicts.cells(&shares)))
    }

    /// Records the row's result if it needs no computing. Otherwise returns its text.
    fn settle(&self, item: usize, row: Row, journal: &mut Journal) -> Result<Option<String>> {
        self.table.input.check_unchanged()?;
        match self.text(row) {
            Err(cause) => journal.record(item, &Err(cause.into()))?,
            Ok(text) if text.is_empty() => journal.record(item, &Ok(json!([])))?,
            Ok(text) => match journal.cache.get(self.keys.of(&text)) {
                Some(shares) => journal.record_known(item, &shares)?,
                None => return Ok(Some(text)),
            },
        }
        Ok(None)
    }
}

impl Job for Classify<'_> {
    fn terms(&self) -> Value {
        self.terms.clone()
    }

    fn items(&self) -> Range<usize> {
        self.items.clone()
    }

    fn presentation(&self) -> Value {
        super::presentation(&self.writer, self.verdicts.review_below)
    }

    fn reuse(&self, journal: &mut Journal) -> Result<()> {
        for (item, row) in self.rows() {
            let row = row?;
            if journal.lacks(item) {
                self.settle(item, row, journal)?;
            }
        }
        Ok(())
    }

    fn workload(&self, room: Room, cache: &Cache, extent: Extent) -> Result<Workload> {
        let Rubric { prefix, label_rows, .. } = &self.rubric;
        let mut work = Workload::default();
        let mut texts = Vec::new();
        let mut bad_lines = BadItems::for_extent(extent);
        for (_, row) in self.rows() {
            if extent == Extent::Sample && work.is_sample_full() {
                break;
            }
            let row = row?;
            let line = row.line;
            let text = self.text(row).unwrap_or_else(|cause| {
                bad_lines.add_line(line, &cause);
                String::new()
            });
            let key = self.keys.of(&text);
            if text.is_empty() || work.knows(cache, key) {
                continue;
            }
            match self.rubric.ids(self.codec, &text, room.context)? {
                Ok(ids) => {
                    work.rows += ids.len() + label_rows;
                    if work.add(key, ids.len()) {
                        texts.push(ids);
                    }
                }
                Err(cause) => bad_lines.add_line(line, &cause),
            }
        }
        if !texts.is_empty() {
            work.rows += prefix.len();
            work.sample.push(Item::Score {
                prefix: prefix.clone(),
                label_rows: *label_rows,
                texts,
            });
        }
        work.failed = bad_lines.count;
        Ok(work)
    }

    fn run(
        &self,
        client: &dyn Client,
        room: Room,
        journal: &mut Journal,
        on_progress: &mut dyn FnMut(Progress) -> bool,
    ) -> Result<()> {
        self.work(client, room, journal, on_progress)
    }

    fn write(&self, journal: &Journal, out: &mut dyn Write) -> Result<usize> {
        let mut bad_lines = BadItems::default();
        let mut empty = 0;
        let line = |(item, row): (usize, Result<Row>)| {
            let row = row?;
            let result = journal.result(item)?.context("a row has no result")?;
            if let Err(cause) = &result {
                bad_lines.add_line(row.line, &serde_json::from_str::<String>(cause)?);
            }
            empty += usize::from(result.as_deref() == Ok("[]"));
            self.line(row, result.as_deref().ok())
        };
        let header_bytes = self.writer.write(out, self.rows().map(line))?;
        if empty > 0 {
            tracing::warn!("rows with no text, and so no label: {empty}");
        }
        self.table.input.check_unchanged().map(|()| header_bytes)
    }
}

impl Tabular for Classify<'_> {
    fn writer(&self) -> &Writer {
        &self.writer
    }

    fn first_answer(&self) -> usize {
        self.table.columns.len()
    }

    fn rows_so_far<'a>(
        &'a self,
        journal: &'a Journal,
    ) -> Box<dyn Iterator<Item = Result<review::Row<'a>>> + 'a> {
        Box::new(self.rows().map(|(item, row)| {
            let result = journal.result(item)?;
            let line = self.line(row?, result.as_ref().and_then(|it| it.as_deref().ok()))?;
            Ok(review::Row::new(line.cells, result))
        }))
    }
}
