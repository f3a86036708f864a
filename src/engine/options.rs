//! How an engine is to be opened.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::device::{self, DeviceChoice};
use super::pressure::memory_at_start;
use crate::checkpoint::Config;
use crate::compute::wgpu::Trials;
use crate::compute::{Cpu, Kernels, Precision, Processor};
use crate::engine::draft::DraftSettings;
use crate::os::reader::ReaderKind;
use crate::os::system;
use crate::plan::card_plan::CardPlan;
use crate::plan::load::Load;
use crate::plan::memory::{Machine, MemoryPlan, PlanSummary};
use crate::plan::scheduler::Sharing;
use crate::store::drives::source::Source;
use crate::store::experts::Origin;
use crate::store::states::Keeping;

/// Makes the origin of an install that streams, given its directory.
type Connect = fn(&Path, Source) -> Result<Box<dyn Origin>>;

/// Of these options, only `spine` and `picture_tokens` change a result.
#[derive(Clone)]
pub struct Options {
    pub spine: Precision,
    /// A ceiling on the tokens of one picture.
    pub picture_tokens: Option<usize>,
    pub kernels: Kernels,
    pub threads: usize,
    pub reader: ReaderKind,
    pub memory_bytes: Option<u64>,
    pub device: DeviceChoice,
    pub gpu_trials: Trials,
    pub card_bytes: Option<u64>,
    pub cache_bytes: Option<u64>,
    pub pass_rows: Option<usize>,
    pub keeping: Keeping,
    pub sharing: Sharing,
    /// The cap on saved states on disk.
    pub states_bytes: u64,
    pub drafts: DraftSettings,
    pub connect: Option<Connect>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            spine: Precision::default(),
            picture_tokens: None,
            kernels: Kernels::fastest(),
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            reader: ReaderKind::default(),
            memory_bytes: None,
            // Tests name the card if they want it.
            device: if cfg!(test) { DeviceChoice::Cpu } else { DeviceChoice::Auto },
            gpu_trials: Trials::Here,
            card_bytes: None,
            cache_bytes: None,
            pass_rows: None,
            keeping: Keeping::Off,
            sharing: Sharing::Alone,
            states_bytes: 20_000_000_000,
            drafts: DraftSettings::NONE,
            connect: None,
        }
    }
}

impl Options {
    /// The most memory that requests should take outside the engine.
    pub fn share_for_requests(&self) -> usize {
        let usable_bytes = system::memory().map_or(u64::MAX, |memory| memory.usable_bytes);
        (self.memory_bytes.unwrap_or(u64::MAX).min(usable_bytes) / 8) as usize
    }

    /// What this machine could do with a short sequence.
    pub fn forecast(&self, config: &Config, drives: usize) -> Result<(PlanSummary, Processor)> {
        let (processor, card) =
            device::choose(self, config, Arc::new(Cpu::new(self.kernels, self.threads)?))?;
        Ok((
            self.plan(config, drives, &processor, card, Load::LEAST)?.summary(Load::LEAST),
            processor,
        ))
    }

    pub(super) fn plan(
        &self,
        config: &Config,
        drives: usize,
        processor: &Processor,
        card: Option<CardPlan>,
        load: Load,
    ) -> Result<MemoryPlan> {
        let ceiling = self.memory_bytes;
        let machine = Machine {
            memory: memory_at_start(ceiling)?,
            ceiling,
            threads: self.threads,
            drives,
            card,
            has_gpu: processor.cpu().gpu().is_some(),
        };
        let mut plan = MemoryPlan::new(config, self.spine, machine, load)?;
        plan.most_cache_bytes = self.cache_bytes.map_or(usize::MAX, |bytes| bytes as usize);
        Ok(plan)
    }
}
