//! A job whose results are a table, as a form describes it.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::classify::{self, Classify, Labelling, Rubric};
use super::extract::{Extraction, Fields};
use super::papers::{self, Papers};
use super::{Basis, HeaderChoice, Input, Selection, Shard, Tabular};
use crate::documents::Reader;
use crate::documents::table::Table;
use crate::documents::unpack::Options;
use crate::text::{Codec, Effort};

/// A CSV keeps its input's semicolons. The results can still be written in any format.
const OUTPUT: &str = "results.csv";
const PREVIEW_ROWS: usize = 5;
const USUAL_MARGIN: f32 = 0.5;
const USUAL_PROBABILITY: f32 = 0.9;

/// It has either labels or fields.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Order {
    pub labels: Vec<String>,
    /// Each is `NAME` or `NAME:TYPE`.
    pub fields: Vec<String>,
    pub instructions: String,
    pub columns: Vec<String>,
    pub sheet: Option<String>,
    /// 0 stands for a table with no header.
    pub header_line: Option<usize>,
    pub review_below: Option<f32>,
}

/// The start of a table.
#[derive(Serialize)]
pub struct Preview {
    columns: Vec<String>,
    rows: usize,
    first_rows: Vec<Vec<String>>,
}

impl Order {
    /// Without the empty labels and fields, which the jobs leave out too.
    pub fn tidied(mut self) -> Self {
        for words in [&mut self.labels, &mut self.fields] {
            *words = words
                .iter()
                .map(|word| word.trim().to_owned())
                .filter(|word| !word.is_empty())
                .collect();
        }
        self
    }

    pub fn reader(&self) -> Reader {
        Reader {
            options: Options { sheet: self.sheet.clone(), ..Options::default() },
            ..Reader::default()
        }
    }

    fn header(&self) -> HeaderChoice {
        self.header_line.map_or(HeaderChoice::Find, |line| {
            NonZero::new(line).map_or(HeaderChoice::None, HeaderChoice::Line)
        })
    }

    /// As for `classify`, only a single file can be a table.
    fn table(&self, files: &[PathBuf]) -> Result<Option<Input>> {
        if let [only] = files { self.reader().table(only) } else { Ok(None) }
    }

    /// `None` if the files are documents.
    pub fn preview(&self, files: &[PathBuf]) -> Result<Option<Preview>> {
        let Some(input) = self.table(files)? else { return Ok(None) };
        let table = Table::open(input, Selection { names: &[], header: self.header() })?;
        let first_rows =
            table.read().take(PREVIEW_ROWS).map(|row| Ok(row?.cells.unwrap_or_default()));
        let first_rows = first_rows.collect::<Result<_>>()?;
        Ok(Some(Preview { first_rows, rows: table.rows, columns: table.columns }))
    }

    pub fn open<'a>(
        &self,
        files: Vec<PathBuf>,
        codec: &'a Codec,
        basis: &Basis,
        context: usize,
    ) -> Result<Box<dyn Tabular + 'a>> {
        ensure!(
            self.labels.is_empty() != self.fields.is_empty(),
            "a job needs either labels or fields.\nGive one of the two."
        );
        ensure!(
            self.review_below.is_none_or(|least| (0.0..=1.0).contains(&least)),
            "the limit for review is not from 0 to 1.\nGive one such as 0.9."
        );
        let output = Path::new(OUTPUT);
        let instructions = Some(self.instructions.as_str());
        let settings = papers::Settings {
            reader: self.reader(),
            output,
            has_decimal_comma: false,
            shard: Shard::WHOLE,
        };
        if self.labels.is_empty() {
            let review_below = self.review_below.or(Some(USUAL_PROBABILITY));
            let fields = Fields::from_words(&self.fields)?;
            let extraction =
                Extraction::new(codec, fields, instructions, Effort::None, None, review_below)?;
            return Ok(Box::new(Papers::new(extraction, files, basis, settings)?));
        }
        let review_below = self.review_below.or(Some(USUAL_MARGIN));
        let rubric = Rubric::new(codec, context, &self.labels, instructions)?;
        let Some(input) = self.table(&files)? else {
            return Ok(Box::new(Papers::new(
                Labelling::new(codec, rubric, review_below),
                files,
                basis,
                settings,
            )?));
        };
        let selection = Selection { names: &self.columns, header: self.header() };
        let settings = classify::Settings {
            selection,
            review_below,
            has_decimal_comma: false,
            output,
            shard: Shard::WHOLE,
        };
        Ok(Box::new(Classify::new(input, codec, rubric, basis, &settings)?))
    }
}
