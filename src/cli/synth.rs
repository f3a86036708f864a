//! `millrace synth`

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;

use super::terminal::{Progress, say};
use crate::checkpoint::read_json;
use crate::checkpoint::synth::{Preset, Synth};
use crate::io::system::show_bytes;

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("shape").required(true)))]
pub struct Flags {
    /// A built-in shape
    #[arg(long, group = "shape", value_name = "NAME")]
    preset: Option<Preset>,
    /// A config.json with any other shape
    #[arg(long, group = "shape", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The same seed and shape always give the same bytes
    #[arg(long, default_value_t = 1, value_name = "N")]
    seed: u64,
    /// The file layout
    #[arg(long, default_value = "shards", value_parser = ["shards"])]
    layout: String,
    /// Where to write it; real weights there are never overwritten
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let synth = match (&flags.config, flags.preset) {
        (Some(path), _) => Synth::new(read_json(path)?, path, flags.seed)?,
        (None, preset) => Synth::new(
            preset.expect("clap requires one").document(),
            Path::new("preset"),
            flags.seed,
        )?,
    };
    let (total, done) = (synth.bytes(), Cell::new(0));
    let progress = Progress::new(format!("[synth] {}", show_bytes(total)));
    synth.write(&flags.directory, |bytes| {
        done.set(done.get() + bytes);
        progress.set(done.get() as f64 / total as f64);
    })?;
    drop(progress);
    say(&format!(
        "[synth] wrote {} of made-up weights to {}",
        show_bytes(total),
        flags.directory.display()
    ));
    Ok(ExitCode::SUCCESS)
}
