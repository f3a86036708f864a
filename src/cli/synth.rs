//! `millrace synth`

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::terminal::{Progress, say};
use crate::checkpoint::read_json;
use crate::checkpoint::synth::{Layout, Preset, Synth};
use crate::compute::Kernels;
use crate::engine::make_linked_int8;
use crate::os::Awake;
use crate::os::system::show_bytes;
use crate::store::drives::{Install, Locations};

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
    /// The file layout [default: shards; deltafin for the preset `full`]
    #[arg(long)]
    layout: Option<Layout>,
    /// Add the vision tower, so that it takes pictures
    #[arg(long)]
    vision: bool,
    /// Where to write it; real weights there are never overwritten
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let is_full = flags.preset == Some(Preset::Full);
    ensure!(
        !(is_full && flags.layout == Some(Layout::Shards)),
        "as shards, `full` would take 1.56 TB: only whole files can be linked.\nUse --layout deltafin."
    );
    let (document, source) = match (&flags.config, flags.preset) {
        (Some(path), _) => (read_json(path)?, path.as_path()),
        (None, preset) => (preset.expect("clap requires one").document(), Path::new("preset")),
    };
    let synth = Synth::new(document, source, flags.seed, flags.layout.unwrap_or(Layout::Shards))?;
    let synth = if is_full { synth.linked() } else { synth };
    let synth = if flags.vision { synth.seeing()? } else { synth };
    let _awake = Awake::hold();
    let total = synth.bytes();
    let done = Cell::new(0);
    let progress = Progress::new(format!("[synth] {}", show_bytes(total)));
    synth.write(&flags.directory, |bytes| {
        done.set(done.get() + bytes);
        progress.set(done.get() as f64 / total as f64);
    })?;
    drop(progress);
    if is_full {
        // The engine would make the whole int8 trunk, since it knows nothing of links.
        let install =
            Install::open(&Locations { root: flags.directory.clone(), ..Locations::default() })?;
        let progress = Progress::new("[synth] int8 trunk".into());
        make_linked_int8(&install, Kernels::fastest(), &synth.trunk_groups(), |done| {
            progress.set(done)
        })?;
    }
    say(&format!(
        "[synth] wrote {} of made-up weights to {}",
        show_bytes(total),
        flags.directory.display()
    ));
    Ok(ExitCode::SUCCESS)
}
