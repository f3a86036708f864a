//! What a job will take. The forecast runs the real scheduler on the job's first items, against a model of
//! this machine's measured rates.

use std::collections::HashSet;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow};

use super::cache::{Cache, Key};
use crate::bench::forecast::{Rig, is_worth_modelling, tower_pace};
use crate::compute::Processor;
use crate::engine::{Generation, PlanSummary, Planned, common_prefix};
use crate::plan::forecast::{Item, Outlook, Planner};
use crate::plan::picture_pace::PicturePace;

/// The sample ends at so many ids, or so many sequences.
const SAMPLE_IDS: usize = 2_000_000;
const SAMPLE_SEQUENCES: usize = 2048;

#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// Every item is read, and the bad ones are named.
    Whole,
    /// Only the sample is read.
    Sample,
}

#[derive(Default)]
pub struct Workload {
    pub failed: usize,
    /// Items whose result is in the cache, or is that of an earlier item.
    pub known: usize,
    /// Items that need computing.
    pub new: usize,
    /// The rows of all prompts, without what they share.
    pub rows: usize,
    /// Replies, and their tokens in all.
    pub sequences: usize,
    pub new_tokens: usize,
    /// What a reply is taken to have, unless it has a lower limit.
    pub usual_tokens: usize,
    pub pictures: usize,
    pub picture_tokens: usize,
    pub sample: Vec<Item>,
    /// The tokens of each of the sample's pictures.
    pub sample_pictures: Vec<usize>,
    /// The part of `new` that the sample stands for.
    sampled: usize,
    sampled_ids: usize,
    seen: HashSet<Key>,
    previous_prompt: Vec<u32>,
}

impl Workload {
    /// One prompt, up to its first token.
    pub fn of_prompt(generation: Generation, context: usize) -> Self {
        let mut work = Self::default();
        work.add_replies(0, &[generation], 1, context);
        work
    }

    /// How many of a job's `items` need computing, if this is its sample.
    pub fn new_among(&self, items: usize) -> usize {
        self.new * items / (self.new + self.known + self.failed).max(1)
    }

    /// Counts the item as known, if it is.
    pub(super) fn knows(&mut self, cache: &Cache, key: Key) -> bool {
        let is_known = cache.has(key) || self.seen.contains(&key);
        self.known += usize::from(is_known);
        is_known
    }

    /// Counts an item of so many `ids` that needs computing. Returns whether it belongs in the sample.
    pub(super) fn add(&mut self, key: Key, ids: usize) -> bool {
        self.seen.insert(key);
        self.new += 1;
        if self.is_sample_full() {
            return false;
        }
        self.sampled += 1;
        self.sampled_ids += ids;
        true
    }

    /// Counts an item that needs replies, each of `usual_tokens` unless it has a lower limit.
    pub(super) fn add_replies(
        &mut self,
        key: Key,
        generations: &[Generation],
        usual_tokens: usize,
        context: usize,
    ) {
        let ids = generations.iter().map(|it| (1 + it.more_choices) * it.prompt.ids.len()).sum();
        let is_sampled = self.add(key, ids);
        for generation in generations {
            let prompt = generation.prompt.keys();
            let shared = common_prefix(&prompt, &self.previous_prompt);
            for placed in
                generation.prompt.pictures.iter().filter(|placed| placed.rows.end > shared)
            {
                self.pictures += 1;
                self.picture_tokens += placed.rows.len();
                self.sample_pictures.extend(is_sampled.then_some(placed.rows.len()));
            }
            let choices = 1 + generation.more_choices;
            let most = usual_tokens.min(context + 1 - prompt.len());
            let new_tokens = generation.max_new.unwrap_or(usize::MAX).clamp(1, most);
            self.rows += (prompt.len() - shared).max(1);
            self.sequences += choices;
            self.new_tokens += choices * new_tokens;
            self.usual_tokens = usual_tokens;
            if is_sampled {
                self.sample.push(Item::Generate { prompt: prompt.clone(), new_tokens, choices });
            }
            self.previous_prompt = prompt;
        }
    }

    pub(super) fn is_sample_full(&self) -> bool {
        self.sampled_ids >= SAMPLE_IDS || self.sample.len() >= SAMPLE_SEQUENCES
    }
}

type Measuring = Box<dyn FnOnce() -> Result<Rig> + Send>;

/// What a forecast needs of a model on a machine.
pub struct Forecaster {
    planner: Planner,
    rig: LazyLock<Result<Rig>, Measuring>,
    tower: Option<PicturePace>,
}

impl Forecaster {
    /// For use before the model is loaded.
    pub fn new(planned: &Planned, has_pictures: bool) -> Self {
        let tower = if has_pictures { tower_pace(planned) } else { None };
        Self::on(planned.processor().clone(), planned, tower)
    }

    /// For use while the engine runs. A large model is measured now, while memory has room for that. A small one
    /// is measured at its first forecast, and on the CPU, since the engine has the card by then.
    pub fn lasting(planned: &Planned, tower: Option<PicturePace>) -> Self {
        if !is_worth_modelling(&planned.drives().config) {
            return Self::on(Processor::Cpu(Arc::clone(planned.processor().cpu())), planned, tower);
        }
        let forecaster = Self::on(planned.processor().clone(), planned, tower);
        LazyLock::force(&forecaster.rig);
        forecaster
    }

    fn on(processor: Processor, planned: &Planned, tower: Option<PicturePace>) -> Self {
        let measure: Measuring = Box::new(Rig::measure_later(planned.drives(), processor));
        Self { planner: planned.planner(), rig: LazyLock::new(measure), tower }
    }
}

pub struct Forecast {
    outlook: Outlook,
    /// How many times as large the job is as its sample.
    scale: f64,
    /// For the sample's pictures.
    tower_seconds: f64,
    pub plan: PlanSummary,
}

impl Forecast {
    /// For `items` like those of the workload's sample.
    pub fn new(work: &Workload, items: usize, forecaster: &Forecaster) -> Result<Self> {
        let rig = forecaster.rig.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let (outlook, plan) = forecaster.planner.outlook(&work.sample, &|shape| rig.pass(shape));
        let tower =
            |&tokens| forecaster.tower.as_ref().map_or(0.0, |pace| pace.tower_seconds(tokens));
        let tower_seconds = work.sample_pictures.iter().map(tower).sum();
        Ok(Self { outlook, scale: items as f64 / work.sampled.max(1) as f64, tower_seconds, plan })
    }

    pub fn seconds(&self) -> f64 {
        self.seconds_until(1.0)
    }

    fn seconds_until(&self, share: f64) -> f64 {
        self.scale * (self.outlook.seconds_until(share) + share * self.tower_seconds)
    }

    pub fn bytes(&self) -> f64 {
        self.scale * self.outlook.bytes
    }

    pub fn passes(&self) -> usize {
        (self.scale * self.outlook.passes as f64).round() as usize
    }

    pub fn at_once(&self) -> usize {
        self.outlook.at_once
    }

    /// The seconds that are left once `share` of the work has taken `elapsed_seconds`. The model gives way
    /// to the job's real pace as that shows.
    pub fn seconds_left(&self, share: f64, elapsed_seconds: f64) -> f64 {
        let modelled = self.seconds_until(share);
        let two_passes = 2.0 * self.seconds() / self.passes().max(1) as f64;
        let slowness =
            (elapsed_seconds + two_passes) / (modelled + two_passes).max(f64::MIN_POSITIVE);
        (self.seconds() - modelled).max(0.0) * slowness
    }
}
