//! `millrace classify`

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::job::{JobFlags, JobSpec};
use super::sharing::SharingFlags;
use crate::engine::Keeping;
use crate::engine::draft::DraftSettings;
use crate::jobs::classify::{Classify, Rubric, Settings};
use crate::jobs::{Basis, Destination, HeaderChoice, Input, Selection};

#[derive(clap::Args)]
pub struct Flags {
    /// A CSV or TSV with a header, JSON Lines, or a list with an item on each line
    input: PathBuf,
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
    /// What the labels mean, and how to choose
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    instructions: Option<String>,
    /// A file with those instructions
    #[arg(long, value_name = "FILE", conflicts_with = "instructions")]
    instructions_file: Option<PathBuf>,
    /// Add a column that marks the rows whose margin is below this, from 0 to 1
    #[arg(long, value_name = "MARGIN", value_parser = parse_margin)]
    review_below: Option<f32>,
    /// Write 0,5 for 0.5, as some spreadsheets expect
    #[arg(long)]
    decimal_comma: bool,
    #[command(flatten)]
    job: JobFlags,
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
}

fn parse_margin(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|margin| (0.0..=1.0).contains(margin))
        .ok_or("expected a number from 0 to 1, such as 0.2")
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let input = Input::open_as(&flags.input, flags.job.text.encoding)?;
    let instructions_file = flags.instructions_file.as_deref();
    let inputs = Vec::from_iter([flags.input.as_path()].into_iter().chain(instructions_file));
    let destination = Destination::new(&flags.job.output, &inputs)?;
    let from_file = instructions_file.map(|path| flags.job.text.reader().file(path)).transpose()?;
    let mut source = flags.job.open(&flags.sharing, Keeping::Memory)?;
    source.opened.options.drafts = DraftSettings::NONE;
    let opened = &source.opened;
    let codec = opened.codec()?;
    let context = opened.config().max_position_embeddings;
    let rubric = Rubric::new(
        &codec,
        context,
        &flags.labels,
        from_file.as_deref().or(flags.instructions.as_deref()),
    )?;
    let settings = Settings {
        selection: Selection { names: &flags.columns, header: flags.header() },
        review_below: flags.review_below,
        has_decimal_comma: flags.decimal_comma,
        output: &flags.job.output,
        shard: flags.job.shard,
    };
    let classify = Classify::new(input, &codec, rubric, &Basis::of(opened), &settings)?;
    let spec = JobSpec {
        job: &classify,
        destination,
        may_be_raw: false,
        only_scores: true,
        work: &|client, room, journal, on_progress| {
            classify.run(client, room, journal, on_progress)
        },
    };
    flags.job.execute(source, &spec)
}
