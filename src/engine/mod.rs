//! A loaded model with its cache and memory plan, and the passes that requests take through it.

mod generate;
mod logits;
mod memory;
#[cfg(test)]
mod tests;
mod trunk;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::checkpoint::{Checkpoint, Config, synth};
use crate::experts::{DriveReport, Experts};
use crate::install::{Derived, Drive, Drives, Install, Locations, usage};
use crate::io::reader::ReaderKind;
use crate::io::system::show_bytes;
use crate::kernels::{Cpu, Kernels, Precision};
use crate::model::{Extension, Model, Pass, Sequence};
use crate::text::Vocabulary;
pub use generate::{Finish, Reply, Request, Step};
pub use memory::PlanSummary;
use memory::{Load, MemoryPlan, Split};
use trunk::Trunk;
pub use trunk::make_linked_int8;

const USAGE_INTERVAL: Duration = Duration::from_secs(300);

/// Of these, only `spine` changes a result.
#[derive(Clone)]
pub struct Options {
    pub spine: Precision,
    pub kernels: Kernels,
    pub threads: usize,
    pub reader: ReaderKind,
    pub memory_bytes: Option<u64>,
    pub pass_rows: Option<usize>,
}

/// A checked model whose weights are not loaded yet. Opening takes a moment and loading takes
/// minutes, so whatever can be refused is refused in between.
pub struct Opened {
    install: Install,
    vocabulary: Arc<Vocabulary>,
    cpu: Cpu,
    options: Options,
}

impl Options {
    /// What this machine could do with a short sequence.
    pub fn forecast(&self, config: &Config, drives: usize) -> Result<PlanSummary> {
        let load = Load { positions: 1, output_bytes: 0 };
        Ok(self.plan(config, drives, load)?.summary(load))
    }

    fn plan(&self, config: &Config, drives: usize, load: Load) -> Result<MemoryPlan> {
        MemoryPlan::new(config, self.spine, self.threads, drives, self.memory_bytes, load)
    }
}

impl Opened {
    pub fn new(locations: &Locations, options: Options) -> Result<Self> {
        let cpu = Cpu::new(options.kernels, options.threads)?;
        let install = cpu.install(|| Install::open(locations))?;
        let checkpoint = &install.checkpoint;
        let vocabulary =
            Vocabulary::load(&checkpoint.meta_directory(), checkpoint.config.vocab_size)?;
        if synth::is_made_up(checkpoint.directory()) {
            tracing::warn!(
                "this is not Kimi K3: the weights are made up, so the text means nothing"
            );
        }
        if checkpoint.config.dsa_config.is_some() {
            tracing::warn!(
                "K3.1's indexer follows other engines; it is unchecked against Moonshot's own code"
            );
        }
        Ok(Self { install, vocabulary: Arc::new(vocabulary), cpu, options })
    }

    pub fn vocabulary(&self) -> Arc<Vocabulary> {
        Arc::clone(&self.vocabulary)
    }

    /// Refuses if `first` is a request that could not run.
    pub fn plan(self, first: &Request) -> Result<Planned> {
        let (config, load) = (&self.install.checkpoint.config, first.load(0));
        first.check(config)?;
        let plan = self.options.plan(config, self.install.drives.list.len(), load)?;
        let room = plan.context(load.output_bytes) + 1 - first.prompt.len();
        if first.max_new.is_some_and(|max_new| max_new > room) {
            tracing::warn!(
                "the context has room for only {room} new tokens; the reply ends there at the latest"
            );
        }
        Ok(Planned { opened: self, plan, load, waiting: first.prompt.len() })
    }
}

pub struct Planned {
    opened: Opened,
    plan: MemoryPlan,
    load: Load,
    waiting: usize,
}

impl Planned {
    pub fn summary(&self) -> PlanSummary {
        self.plan.summary(self.load)
    }

    pub fn drives(&self) -> &Drives {
        &self.opened.install.drives
    }

    /// Loads the trunk, and tells `progress` the share done.
    pub fn load(self, progress: impl Fn(f64)) -> Result<Engine> {
        let Self { opened: Opened { install, vocabulary, cpu, options }, plan, load, waiting } =
            self;
        let rows = options.pass_rows.unwrap_or(usize::MAX).min(plan.pass_rows(load, waiting));
        let (residency, kept) = (plan.residency.clone(), plan.split(load, rows).kept);
        let experts = Experts::new(Arc::clone(&install.drives), options.reader)?;
        let (trunk, model) = Trunk::load(&install, &cpu, options.spine, residency, kept, progress)?;
        Ok(Engine {
            checkpoint: install.checkpoint,
            derived: install.derived,
            vocabulary,
            cpu,
            model,
            trunk,
            experts,
            plan,
            room_for: (load, rows),
            usage_saved: Instant::now(),
            options,
        })
    }
}

pub struct Engine {
    checkpoint: Arc<Checkpoint>,
    derived: Derived,
    vocabulary: Arc<Vocabulary>,
    cpu: Cpu,
    model: Model<Cpu>,
    trunk: Trunk,
    experts: Experts,
    plan: MemoryPlan,
    /// What memory was last divided for: the load, and the rows of the pass.
    room_for: (Load, usize),
    usage_saved: Instant,
    options: Options,
}

impl Engine {
    pub fn config(&self) -> &Config {
        &self.checkpoint.config
    }

    pub fn drive_reports(&self) -> impl Iterator<Item = (&Drive, DriveReport)> {
        self.experts.drives().list.iter().zip(self.experts.drive_reports())
    }

    /// How it is set up for decoding `request`, as names and values without spaces.
    pub fn describe(&self, request: &Request) -> Vec<(&'static str, String)> {
        let size = |bytes: usize| show_bytes(bytes as u64).replace(' ', "");
        let plan = self.plan.summary(request.load(0));
        vec![
            ("spine", self.options.spine.name().into()),
            ("kernels", self.cpu.kernels().name().into()),
            ("threads", self.cpu.threads().to_string()),
            ("reader", self.experts.reader_name().into()),
            ("memory", size(plan.limit_bytes)),
            ("trunk", size(plan.trunk_bytes)),
            ("cache-experts", format!("{}/{}", plan.cache_slots, self.config().expert_count())),
        ]
    }

    /// Takes from the system as much of the cache as `request` can fill, which it would otherwise
    /// do bit by bit while reading. Tells `progress` the share done.
    pub fn reserve_for(&mut self, request: &Request, progress: impl Fn(f64) + Sync) -> Result<()> {
        let (config, load) = (self.config(), request.load(0));
        let rows = request.prompt.len().saturating_add(request.max_new.unwrap_or(usize::MAX));
        let reads = config.expert_layers().len()
            * rows.saturating_mul(config.num_experts_per_token).min(config.num_experts);
        self.make_room(load, self.pass_rows(load, request.prompt.len()))?;
        self.cpu.install(|| self.experts.reserve(reads, &progress))
    }

    fn pass_rows(&self, load: Load, waiting: usize) -> usize {
        let planned = self.plan.pass_rows(load, waiting);
        self.options.pass_rows.map_or(planned, |rows| planned.min(rows))
    }

    /// The trunk comes last, since only it grows at once.
    fn make_room(&mut self, load: Load, rows: usize) -> Result<()> {
        self.room_for = (load, rows);
        let (Split { kept, room }, config) = (self.plan.split(load, rows), self.config());
        let token_bytes = config.expert_layers().len()
            * config.num_experts_per_token
            * Experts::slot_bytes(config);
        self.experts.set_drives_busy(self.plan.residency.streamed_bytes(kept) > token_bytes / 4);
        self.cpu.prepare(rows);
        self.experts.resize(room);
        self.trunk.resize(kept)
    }

    fn start_pass(&self, extensions: Vec<Extension<Cpu>>) -> Result<Pass<Cpu>> {
        let hidden = self.config().hidden_size;
        Pass::new(&self.model, &self.cpu, extensions, self.trunk.embedder(hidden))
    }

    fn advance(&mut self, pass: &mut Pass<Cpu>) -> Result<()> {
        if self.plan.heed_pressure() {
            self.make_room(self.room_for.0, self.room_for.1)?;
        }
        if self.usage_saved.elapsed() >= USAGE_INTERVAL {
            self.save_usage();
        }
        self.trunk.bring(pass.layers_done())?;
        pass.advance(&self.model, &self.cpu, &self.trunk.spine, &mut self.experts)
    }

    /// `go_on` is asked before each layer, with the share of the pass that is done. If it says no,
    /// the pass and its sequences are dropped.
    fn run_pass(
        &mut self,
        extensions: Vec<Extension<Cpu>>,
        mut go_on: impl FnMut(f64) -> Result<bool>,
        visit_logits: impl FnMut(usize, usize, &[f32]) + Send,
    ) -> Result<Option<Vec<Sequence<Cpu>>>> {
        let (mut pass, layers) = (self.start_pass(extensions)?, self.config().num_hidden_layers);
        while pass.layers_done() < layers {
            if !go_on(pass.layers_done() as f64 / layers as f64)? {
                return Ok(None);
            }
            self.advance(&mut pass)?;
        }
        pass.finish(&self.model, &self.cpu, visit_logits).map(Some)
    }

    /// It only guides placement, so a failure is not worth a note.
    fn save_usage(&mut self) {
        self.usage_saved = Instant::now();
        let choices = self.experts.take_choices();
        if choices.iter().any(|&count| count > 0) {
            let _ = usage::add(&self.derived, &choices);
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.save_usage();
    }
}
