//! The flags of every command that loads a model.

use std::env;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::RangedU64ValueParser;
use tempfile::TempDir;

use super::size::parse_size;
use crate::checkpoint::synth::{Preset, Synth};
use crate::engine::{Opened, Options};
use crate::io::{ReaderKind, system};
use crate::kernels::{KernelChoice, Kernels, Precision};

const MOST_THREADS: u64 = 1024;

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// The directory of Moonshot's shards, or their folder in a Hub cache [default: $DELTAFIN_ROOT,
    /// else the current directory]
    #[arg(long, value_name = "DIR")]
    model_root: Option<PathBuf>,
    /// Use a tiny model with made-up weights instead
    #[arg(long, conflicts_with = "model_root")]
    pub demo: bool,
    /// The precision of the trunk; the only setting that changes a result
    #[arg(long, env = "K3_SPINE", default_value = "int8")]
    pub spine: Precision,
    /// A ceiling on the whole process, such as 96GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Threads that compute [default: every core that the process may use]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_THREADS))]
    threads: Option<usize>,
    /// Where to compute: auto or cpu
    #[arg(long, env = "K3_DEV", default_value = "auto")]
    device: String,
    /// The most rows in one pass [default: as many as fit, up to 4096]
    #[arg(long, value_name = "N", help_heading = "Diagnosis")]
    pass_rows: Option<NonZero<usize>>,
    /// The instruction set
    #[arg(long, default_value = "auto", help_heading = "Diagnosis")]
    kernels: KernelChoice,
    /// How weights are read
    #[arg(long, default_value = "auto", help_heading = "Diagnosis")]
    reader: ReaderKind,
}

impl ModelFlags {
    /// With `--demo`, also returns the directory that holds the model until it is dropped.
    pub fn open(&self) -> Result<(Opened, Option<TempDir>)> {
        ensure!(
            ["auto", "cpu"].contains(&self.device.as_str()),
            "--device (or K3_DEV) is {}, but this millrace computes on the CPU only.\nUse --device cpu.",
            self.device
        );
        let options = Options {
            spine: self.spine,
            kernels: Kernels::choose(self.kernels)?,
            threads: self
                .threads
                .unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get)),
            reader: self.reader,
            memory_bytes: self.memory,
            pass_rows: self.pass_rows.map(NonZero::get),
            home: system::home(),
        };
        let demo = self.demo.then(write_demo).transpose()?;
        let root =
            demo.as_ref().map(|demo| demo.path().to_owned()).or_else(|| self.model_root.clone());
        let root = root.or_else(|| {
            env::var_os("DELTAFIN_ROOT").filter(|root| !root.is_empty()).map(PathBuf::from)
        });
        Ok((
            Opened::new(
                &root.unwrap_or_else(|| env::current_dir().unwrap_or_else(|_| ".".into())),
                options,
            )?,
            demo,
        ))
    }
}

fn write_demo() -> Result<TempDir> {
    let directory = TempDir::with_prefix("millrace-demo-")
        .context("cannot make a directory for the demo; set TMPDIR to a writable one")?;
    Synth::new(Preset::Tiny.document(), Path::new("preset"), 1)?.write(directory.path(), |_| {})?;
    Ok(directory)
}
