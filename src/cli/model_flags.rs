//! The flags of every command that loads a model.

use std::collections::BTreeSet;
use std::env;
use std::fmt::Debug;
use std::num::NonZero;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::builder::RangedU64ValueParser;
use tempfile::TempDir;

use super::deltafin::{DeltafinFlags, refuse_lower_quality};
use super::draft_flags::DraftFlags;
use super::size::{parse_directory_rate, parse_size};
use crate::api::remote::{Model, Setting};
use crate::checkpoint::{ExpertDirectory, demo, locate};
use crate::compute::wgpu::Trials;
use crate::compute::{KernelChoice, Kernels, Precision};
use crate::engine::{DeviceChoice, Keeping, Opened, Options};
use crate::os::Paces;
use crate::os::reader::ReaderKind;
use crate::os::system;
use crate::setup::download::OnDemand;
use crate::store::drives::{Locations, default_root, real_path};

const MOST_THREADS: u64 = 1024;
/// Where the ARGODRIVE fork and its successor are told of further directories.
const DRIVE_VARIABLES: [&str; 7] = [
    "K3_EXPERT_DIR_B",
    "K3_EXPERT_DIR_C",
    "K3_EXPERT_HOT_DIR",
    "DS4_K3_EXPERT_DIR",
    "DS4_K3_EXPERT_DIR_B",
    "DS4_K3_EXPERT_DIR_C",
    "DS4_K3_EXPERT_DIR_D",
];

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct LocationFlags {
    /// The directory of Moonshot's shards, their folder in a Hub cache, or a deltafin install
    /// [default: $DELTAFIN_ROOT, else the current directory if it holds one, else where `setup` put it]
    #[arg(long, value_name = "DIR")]
    model_root: Option<PathBuf>,
    /// A further directory of experts; repeatable
    #[arg(long = "drive", value_name = "DIR")]
    pub drives: Vec<PathBuf>,
    /// Read a directory no faster than this, such as /mnt/a=500MB/s; repeatable
    #[arg(long, value_name = "DIR=RATE", value_parser = parse_directory_rate)]
    max_read_rate: Vec<(PathBuf, u64)>,
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

impl LocationFlags {
    pub fn named_root(&self) -> Option<PathBuf> {
        self.model_root.clone().or_else(|| variable("DELTAFIN_ROOT"))
    }

    pub fn locations(&self) -> Result<Locations> {
        let here = env::current_dir().unwrap_or_else(|_| ".".into());
        let installed = || default_root::remembered().filter(|_| !default_root::holds_model(&here));
        Ok(Locations {
            root: self.named_root().or_else(installed).unwrap_or_else(|| here.clone()),
            may_lack_experts: false,
            most_drives: None,
            drives: self
                .drives
                .iter()
                .cloned()
                .chain(DRIVE_VARIABLES.into_iter().filter_map(variable))
                .collect(),
            paces: Paces::new(&self.max_read_rate)?,
            home: system::home(),
        })
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// Use the tiny built-in model, which is not K3
    #[arg(long, conflicts_with_all = ["model_root", "drives"])]
    pub demo: bool,
    #[command(flatten)]
    location: LocationFlags,
    /// The precision of the trunk; for text, the only setting that changes a result
    #[arg(long, env = "K3_SPINE", default_value = "int8")]
    pub spine: Precision,
    /// Shrink each picture to at most this many tokens [default: the model's limit, about 16,400]
    #[arg(long, value_name = "N")]
    picture_tokens: Option<NonZero<u32>>,
    /// A ceiling on the whole process, such as 96GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Threads that compute [default: every core that the process may use]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_THREADS))]
    threads: Option<usize>,
    /// Where to compute: auto, cpu, cuda[:N] for an NVIDIA card, or gpu[:N] for any other GPU
    #[arg(long, env = "K3_DEV", default_value = "auto")]
    device: String,
    /// A ceiling on the card's memory, such as 20GB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    gpu_memory: Option<u64>,
    /// Where to keep the model's state after a text, so that it is not processed twice [default:
    /// disk; off for a raw `run`]
    #[arg(long, value_name = "WHERE")]
    states: Option<Keeping>,
    /// The most that saved states may take on disk [default: 20GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    states_size: Option<u64>,
    #[command(flatten)]
    drafts: DraftFlags,
    /// The most rows in one pass [default: as many as fit, up to 4096 or on a card 32768; `classify` may take more]
    #[arg(long, value_name = "N", help_heading = "Diagnosis")]
    pass_rows: Option<NonZero<usize>>,
    /// A ceiling on the cache of experts in the host's memory [default: all that is spare]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Diagnosis")]
    expert_cache: Option<u64>,
    /// Read from the first N drives only
    #[arg(long, value_name = "N", help_heading = "Diagnosis")]
    most_drives: Option<NonZero<usize>>,
    /// The instruction set
    #[arg(long, default_value = "auto", help_heading = "Diagnosis")]
    kernels: KernelChoice,
    /// How weights are read
    #[arg(long, default_value = "auto", help_heading = "Diagnosis")]
    reader: ReaderKind,
    #[command(flatten)]
    deltafin: DeltafinFlags,
}

impl ModelFlags {
    /// With `--demo`, also returns the directory that holds the model until it is dropped.
    pub fn open(&self, usual_keeping: Keeping) -> Result<(Opened, Option<TempDir>)> {
        let options = self.options(usual_keeping)?;
        let most_drives = self.most_drives.map(NonZero::get);
        self.open_at(Locations { most_drives, ..self.location.locations()? }, options)
    }

    /// Opens a model that a server holds. The card and the drives' bandwidth are left to the server.
    pub fn open_as_client(&self, usual_keeping: Keeping) -> Result<(Opened, Option<TempDir>)> {
        let options = Options { device: DeviceChoice::Cpu, ..self.options(usual_keeping)? };
        let locations = Locations {
            most_drives: Some(0),
            may_lack_experts: true,
            paces: Paces::default(),
            ..self.location.locations()?
        };
        self.open_at(locations, options)
    }

    fn open_at(
        &self,
        mut locations: Locations,
        options: Options,
    ) -> Result<(Opened, Option<TempDir>)> {
        let demo = self.demo.then(write_demo).transpose()?;
        if let Some(demo) = &demo {
            locations.root = demo.path().to_owned();
            locations.drives.clear();
        }
        let opened = Opened::new(&locations, options)?;
        refuse_lower_quality(opened.config())?;
        Ok((opened, demo))
    }

    fn options(&self, usual_keeping: Keeping) -> Result<Options> {
        self.deltafin.note()?;
        let usual = usual_options();
        Ok(Options {
            spine: self.spine,
            picture_tokens: self.picture_tokens(),
            kernels: Kernels::choose(self.kernels)?,
            threads: self.threads.unwrap_or(usual.threads),
            reader: self.reader,
            memory_bytes: self.memory,
            device: self.device.parse::<DeviceChoice>()?,
            card_bytes: self.gpu_memory,
            cache_bytes: self.expert_cache,
            pass_rows: self.pass_rows.map(NonZero::get),
            keeping: self.states.unwrap_or(usual_keeping),
            states_bytes: self.states_size.unwrap_or(usual.states_bytes),
            drafts: self.drafts.draft_settings()?,
            connect: Some(OnDemand::start),
            ..usual
        })
    }

    pub fn is_named(&self) -> bool {
        self.demo || self.location.named_root().is_some()
    }

    pub fn picture_tokens(&self) -> Option<usize> {
        self.picture_tokens.map(|tokens| tokens.get() as usize)
    }

    /// The real path of the model's directory. `None` for the demo, and if no model is there.
    pub fn path(&self) -> Option<String> {
        let root = self.location.locations().ok().filter(|_| !self.demo)?.root;
        locate::model_directory(&root).ok().map(|directory| Model::path_of(&directory))
    }

    /// Whether these flags name the model that a server has at `path`, or the demo for `None`.
    pub fn names(&self, path: Option<&str>) -> bool {
        self.demo == path.is_none() && self.path().as_deref() == path
    }

    /// What flags or variables ask of the engine. Whatever is left to `auto` is absent.
    pub fn given_settings(&self) -> Result<BTreeSet<Setting>> {
        let device = Some(self.device.parse::<DeviceChoice>()?);
        let device = device.filter(|&device| device != DeviceChoice::Auto);
        let kernels = Some(self.kernels).filter(|&kernels| kernels != KernelChoice::Auto);
        let kernels = kernels.map(Kernels::choose).transpose()?;
        let reader = Some(self.reader).filter(|&reader| reader != ReaderKind::Auto);
        let given = [
            self.memory.map(|bytes| setting("--memory", bytes)),
            self.threads.map(|threads| setting("--threads", threads)),
            device.map(|device| setting("--device", device)),
            self.gpu_memory.map(|bytes| setting("--gpu-memory", bytes)),
            self.states.map(|keeping| setting("--states", keeping)),
            self.states_size.map(|bytes| setting("--states-size", bytes)),
            self.pass_rows.map(|rows| setting("--pass-rows", rows)),
            self.expert_cache.map(|bytes| setting("--expert-cache", bytes)),
            self.most_drives.map(|drives| setting("--most-drives", drives)),
            kernels.map(|kernels| setting("--kernels", kernels.name())),
            reader.map(|reader| setting("--reader", reader)),
        ];
        let mut settings = BTreeSet::from_iter(given.into_iter().flatten());
        settings.extend(self.drafts.given_settings()?);
        for drive in self.location.locations()?.drives.iter().filter(|_| !self.demo) {
            settings.insert(drive_setting(&ExpertDirectory::resolve(drive)));
        }
        for (directory, rate) in &self.location.max_read_rate {
            settings.insert(setting("--max-read-rate", (real_path(directory), rate)));
        }
        Ok(settings)
    }

    /// What a server with these flags honours: those that were given, and what it chose for the rest.
    pub fn honoured_settings(&self, opened: &Opened) -> Result<BTreeSet<Setting>> {
        let options = &opened.options;
        let mut settings = self.given_settings()?;
        settings.extend([
            setting("--threads", options.threads),
            setting("--device", opened.processor.name().parse::<DeviceChoice>()?),
            setting("--states", options.keeping),
            setting("--states-size", options.states_bytes),
            setting("--kernels", options.kernels.name()),
        ]);
        if opened.processor.card().is_some() {
            settings.insert(setting("--device", DeviceChoice::Card(None)));
        }
        if opened.processor.cpu().gpu().is_some() {
            settings.insert(setting("--device", DeviceChoice::Gpu(None)));
        }
        settings.extend(opened.drives().list.iter().map(|drive| drive_setting(drive.path())));
        Ok(settings)
    }
}

/// The options of a command that is given no flags.
pub fn usual_options() -> Options {
    Options { gpu_trials: Trials::InChild, ..Options::default() }
}

/// Only one version of the program compares settings, so a value's `Debug` form will do.
pub fn setting(flag: &str, value: impl Debug) -> Setting {
    (flag.into(), format!("{value:?}"))
}

fn drive_setting(directory: &Path) -> Setting {
    setting("--drive", real_path(directory))
}

pub fn write_demo() -> Result<TempDir> {
    let unpacked = TempDir::with_prefix("millrace-demo-")
        .and_then(|directory| demo::unpack(directory.path()).map(|()| directory));
    unpacked.context("cannot unpack the demo; set TMPDIR to a writable directory with room")
}
