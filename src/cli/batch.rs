//! `millrace batch`

use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::job::{JobFlags, JobSpec};
use super::reply_flags::usual_effort;
use super::sharing::SharingFlags;
use crate::api::Intake;
use crate::documents::output::Format;
use crate::engine::Keeping;
use crate::jobs::batch::Batch;
use crate::jobs::{Basis, Destination, Input};
use crate::text::Effort;

#[derive(clap::Args)]
pub struct Flags {
    /// JSON Lines: on each, `custom_id`, `url` and `body`
    input: PathBuf,
    /// The most tokens in a reply; a request for more is clamped
    #[arg(long, value_name = "N", default_value = "1000000")]
    max_tokens: NonZero<usize>,
    /// For a request that names none [default: $K3_REASONING_EFFORT, else max]
    #[arg(long, value_name = "EFFORT")]
    reasoning_effort: Option<Effort>,
    #[command(flatten)]
    job: JobFlags,
    #[command(flatten)]
    sharing: SharingFlags,
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let input = Input::open_as(&flags.input, flags.job.text.encoding)?;
    let output = &flags.job.output;
    ensure!(
        Format::of_name(output, Format::JsonLines).is_ok_and(|format| format == Format::JsonLines),
        "--output {} asks for another format than JSON Lines, which `batch` writes.\nEnd its name in .jsonl, or use `extract` for a table.",
        output.display()
    );
    let destination = Destination::new(output, &[&flags.input])?;
    let source = flags.job.open(&flags.sharing, Keeping::Disk)?;
    let opened = &source.opened;
    let intake = Intake {
        codec: Arc::new(opened.codec()?),
        config: opened.config().clone(),
        context: opened.config().max_position_embeddings,
        most_new: flags.max_tokens.get(),
        effort: flags.reasoning_effort.map_or_else(usual_effort, Ok)?,
    };
    intake.codec.prepare_grammars()?;
    let line_bytes = opened.options.share_for_requests();
    let batch = Batch::new(
        input,
        &intake,
        opened.model_name(),
        &Basis::of(opened),
        flags.job.shard,
        line_bytes,
    )?;
    let spec = JobSpec { job: &batch, destination, may_be_raw: batch.has_raw, only_scores: false };
    flags.job.execute(source, &spec)
}
