//! `millrace classify`

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::job::JobSpec;
use super::sharing::{SharingFlags, Source};
use super::table_flags::{TableFlags, parse_share};
use crate::engine::Keeping;
use crate::engine::draft::DraftSettings;
use crate::jobs::classify::{Classify, Labelling, Rubric, Settings};
use crate::jobs::{Basis, HeaderChoice, Input, Selection};
use crate::text::Codec;

#[derive(clap::Args)]
pub struct Flags {
    /// One table: a workbook, a CSV or TSV, JSON Lines, or a list with an item on each line. Or documents, and folders of them
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<PathBuf>,
    /// The labels to choose from, such as travel,meals,rent
    #[arg(
        long,
        value_name = "A,B,C",
        value_delimiter = ',',
        required = true,
        allow_hyphen_values = true
    )]
    labels: Vec<String>,
    /// The column to show the model, by its name or its number from 1; repeatable [default: all, each with its name]
    #[arg(long = "column", value_name = "NAME")]
    columns: Vec<String>,
    /// The table has no header: every line is a row
    #[arg(long, conflicts_with = "header_line")]
    no_header: bool,
    /// The header is this line of the file, counted from 1; what is above it is left out [default: found]
    #[arg(long, value_name = "N")]
    header_line: Option<NonZero<usize>>,
    /// Add a column that marks the rows whose margin is below this, from 0 to 1
    #[arg(long, value_name = "MARGIN", value_parser = parse_share)]
    review_below: Option<f32>,
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    sharing: SharingFlags,
}

impl Flags {
    fn header(&self) -> HeaderChoice {
        match self.header_line {
            Some(line) => HeaderChoice::Line(line),
            None if self.no_header => HeaderChoice::None,
            None => HeaderChoice::Find,
        }
    }

    fn open(&self) -> Result<(Source, Codec, Rubric)> {
        let instructions = self.table.instructions()?;
        let mut source = self.table.job.open(&self.sharing, Keeping::Memory)?;
        source.opened.options.drafts = DraftSettings::NONE;
        let codec = source.opened.codec()?;
        let context = source.opened.config().max_position_embeddings;
        let rubric = Rubric::new(&codec, context, &self.labels, instructions.as_deref())?;
        Ok((source, codec, rubric))
    }
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let table = match &flags.inputs[..] {
        [only] => flags.table.reader().table(only)?,
        _ => None,
    };
    table.map_or_else(|| label_documents(flags), |input| label_rows(flags, input))
}

fn label_documents(flags: &Flags) -> Result<ExitCode> {
    ensure!(
        flags.columns.is_empty() && flags.header() == HeaderChoice::Find,
        "each of these files gets one label, so they have no columns or header.\n\
         Leave out --column, --header-line and --no-header, or give one table at a time."
    );
    let (files, destination) = flags.table.documents(&flags.inputs, None)?;
    let (source, codec, rubric) = flags.open()?;
    flags.table.study(
        Labelling::new(&codec, rubric, flags.review_below),
        files,
        destination,
        source,
    )
}

fn label_rows(flags: &Flags, input: Input) -> Result<ExitCode> {
    let job = &flags.table.job;
    let destination = flags.table.destination(flags.inputs.iter())?;
    let (source, codec, rubric) = flags.open()?;
    let settings = Settings {
        selection: Selection { names: &flags.columns, header: flags.header() },
        review_below: flags.review_below,
        has_decimal_comma: flags.table.decimal_comma,
        output: &job.output,
        shard: job.shard,
    };
    let classify = Classify::new(input, &codec, rubric, &Basis::of(&source.opened), &settings)?;
    let spec = JobSpec { job: &classify, destination, may_be_raw: false, only_scores: true };
    job.execute(source, &spec)
}
