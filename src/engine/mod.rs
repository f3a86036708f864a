//! A loaded model with its cache and memory plan, and the passes that requests take through it.

mod generate;
mod int8_store;
mod logits;
mod memory;
#[cfg(test)]
mod tests;
mod trunk;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use crate::checkpoint::{Checkpoint, Config, synth, tensors};
use crate::experts::Experts;
use crate::io::system::show_bytes;
use crate::io::{Reader, ReaderKind};
use crate::kernels::{Cpu, Kernels, Precision};
use crate::model::{Extension, Model, Pass, Sequence};
use crate::text::Vocabulary;
pub use generate::{Finish, Reply, Request, Step};
use int8_store::Int8Store;
use memory::{Load, MemoryPlan};
use trunk::TrunkLoader;

/// Of these, only `spine` changes a result.
#[derive(Clone)]
pub struct Options {
    pub spine: Precision,
    pub kernels: Kernels,
    pub threads: usize,
    pub reader: ReaderKind,
    pub memory_bytes: Option<u64>,
    pub pass_rows: Option<usize>,
    /// For derived files that cannot sit beside the model.
    pub home: Option<PathBuf>,
}

/// A checked model whose weights are not loaded yet. Opening takes a moment and loading takes
/// minutes, so whatever can be refused is refused in between.
pub struct Opened {
    checkpoint: Arc<Checkpoint>,
    vocabulary: Arc<Vocabulary>,
    cpu: Cpu,
    options: Options,
}

impl Opened {
    pub fn new(root: &Path, options: Options) -> Result<Self> {
        let cpu = Cpu::new(options.kernels, options.threads)?;
        let checkpoint = cpu.install(|| Checkpoint::open(root))?;
        let vocabulary = Vocabulary::load(checkpoint.directory(), checkpoint.config.vocab_size)?;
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
        Ok(Self {
            checkpoint: Arc::new(checkpoint),
            vocabulary: Arc::new(vocabulary),
            cpu,
            options,
        })
    }

    pub fn vocabulary(&self) -> Arc<Vocabulary> {
        Arc::clone(&self.vocabulary)
    }

    /// Loads the trunk, if `first` is a request that can then run. Tells `progress` the share done.
    pub fn load(self, first: &Request, progress: impl Fn(f64) + Sync) -> Result<Engine> {
        let Self { checkpoint, vocabulary, cpu, options } = self;
        let config = &checkpoint.config;
        first.check(config)?;
        let plan = MemoryPlan::new(
            config,
            options.spine,
            options.threads,
            options.memory_bytes,
            first.load(0),
        )?;
        let room = plan.context(first.load(0).output_bytes) + 1 - first.prompt.len();
        if first.max_new.is_some_and(|max_new| max_new > room) {
            tracing::warn!(
                "the context has room for only {room} new tokens; the reply ends there at the latest"
            );
        }

        let mut reader = Reader::new(options.reader)?;
        let model = cpu.install(|| {
            let (total, done) = (trunk::released_bytes(config), std::cell::Cell::new(0));
            let store = (options.spine == Precision::Int8)
                .then(|| Int8Store::new(&checkpoint, options.home.as_deref()));
            let loader = TrunkLoader {
                checkpoint: &checkpoint,
                kernels: options.kernels,
                spine: options.spine,
                store: store.transpose()?,
                reader: (&mut reader).into(),
                spare_buffers: Vec::new().into(),
                progress: &|bytes| {
                    done.set(done.get() + bytes);
                    progress(done.get() as f64 / total as f64);
                },
            };
            Model::load(&cpu, config, options.spine, &loader)
        })?;
        let experts = Experts::new(Arc::clone(&checkpoint), reader);
        Ok(Engine { checkpoint, vocabulary, cpu, model, experts, plan, options })
    }
}

pub struct Engine {
    checkpoint: Arc<Checkpoint>,
    vocabulary: Arc<Vocabulary>,
    cpu: Cpu,
    model: Model<Cpu>,
    experts: Experts,
    plan: MemoryPlan,
    options: Options,
}

impl Engine {
    pub fn config(&self) -> &Config {
        &self.checkpoint.config
    }

    /// How it is set up for decoding `request`, as names and values without spaces.
    pub fn describe(&self, request: &Request) -> Vec<(&'static str, String)> {
        let size = |bytes: usize| show_bytes(bytes as u64).replace(' ', "");
        let all_experts = self.config().expert_layers().len() * self.config().num_experts;
        vec![
            ("spine", self.options.spine.name().into()),
            ("kernels", self.cpu.kernels().name().into()),
            ("threads", self.cpu.threads().to_string()),
            ("reader", self.experts.reader_name().into()),
            ("memory", size(self.plan.limit_bytes)),
            ("trunk", size(self.plan.trunk_bytes)),
            (
                "cache-experts",
                format!("{}/{all_experts}", self.plan.cache_slots(request.load(0), 1)),
            ),
        ]
    }

    /// Takes from the system as much of the cache as `request` can fill, which it would otherwise
    /// do bit by bit while reading. Tells `progress` the share done.
    pub fn reserve_for(&mut self, request: &Request, progress: impl Fn(f64) + Sync) -> Result<()> {
        let (config, load) = (self.config(), request.load(0));
        let rows = request.prompt.len().saturating_add(request.max_new.unwrap_or(usize::MAX));
        let reads = config.expert_layers().len()
            * rows.saturating_mul(config.num_experts_per_token).min(config.num_experts);
        self.make_room(load, self.pass_rows(load, request.prompt.len()));
        self.cpu.install(|| self.experts.reserve(reads, &progress))
    }

    fn pass_rows(&self, load: Load, waiting: usize) -> usize {
        let planned = self.plan.pass_rows(load, waiting);
        self.options.pass_rows.map_or(planned, |rows| planned.min(rows))
    }

    /// Both give back what they no longer need before either grows.
    fn make_room(&mut self, load: Load, rows: usize) {
        self.cpu.prepare(rows);
        self.experts.resize_cache(self.plan.cache_slots(load, rows));
    }

    fn start_pass(&self, extensions: Vec<Extension<Cpu>>) -> Result<Pass<Cpu>> {
        let (checkpoint, hidden) = (&self.checkpoint, self.config().hidden_size);
        let row = |&id: &u32| {
            checkpoint
                .read_floats(tensors::EMBEDDING, id as usize * hidden..(id as usize + 1) * hidden)
        };
        Pass::new(&self.model, &self.cpu, extensions, |ids| {
            Ok(ids.par_iter().map(row).collect::<Result<Vec<_>>>()?.concat())
        })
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
            pass.advance(&self.model, &self.cpu, &mut self.experts)?;
        }
        pass.finish(&self.model, &self.cpu, visit_logits).map(Some)
    }
}
