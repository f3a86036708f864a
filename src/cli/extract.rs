//! `millrace extract`

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use super::sharing::SharingFlags;
use super::table_flags::{TableFlags, parse_share};
use crate::documents::output::Format;
use crate::engine::Keeping;
use crate::jobs::extract::{Extraction, Fields};
use crate::text::Effort;

#[derive(clap::Args)]
pub struct Flags {
    /// Documents, or folders of them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    /// What to extract, such as vendor,date:date,total:number. A type is text, number, date or boolean
    #[arg(
        long,
        value_name = "NAME[:TYPE],...",
        value_delimiter = ',',
        required_unless_present = "schema"
    )]
    fields: Vec<String>,
    /// A JSON Schema whose properties are the fields. They may be lists if the output is JSON Lines
    #[arg(long, value_name = "FILE", conflicts_with = "fields")]
    schema: Option<PathBuf>,
    /// Add a column that marks the rows with a field whose probability is below this, or that is not in the text
    #[arg(long, value_name = "PROBABILITY", value_parser = parse_share)]
    review_below: Option<f32>,
    /// How much the model thinks about each document
    #[arg(long, value_name = "EFFORT", default_value = "none")]
    reasoning_effort: Effort,
    /// The most tokens in an answer, with its thinking [default: from 1024 to 8192, by what is asked]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZero<usize>>,
    #[command(flatten)]
    table: TableFlags,
    #[command(flatten)]
    sharing: SharingFlags,
}

impl Flags {
    fn fields(&self) -> Result<Fields> {
        let job = &self.table.job;
        let fields = match &self.schema {
            Some(path) => Fields::from_schema(job.text.read_json(path)?)
                .with_context(|| path.display().to_string())?,
            None => Fields::from_words(&self.fields)?,
        };
        let is_table = Format::of_name(&job.output, Format::Delimited(b','))? != Format::JsonLines;
        if let Some(name) = fields.first_list().filter(|_| is_table) {
            bail!(
                "the field \"{name}\" is a list or an object, which no cell holds.\nEnd the name of --output in .jsonl."
            );
        }
        Ok(fields)
    }
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let table = &flags.table;
    let fields = flags.fields()?;
    let (files, destination) = table.documents(&flags.paths, flags.schema.as_ref())?;
    let instructions = table.instructions()?;
    let source = table.job.open(&flags.sharing, Keeping::Memory)?;
    let codec = source.opened.codec()?;
    let extraction = Extraction::new(
        &codec,
        fields,
        instructions.as_deref(),
        flags.reasoning_effort,
        flags.max_tokens.map(NonZero::get),
        flags.review_below,
    )?;
    table.study(extraction, files, destination, source)
}
