//! A pass in flight. It takes its pictures through the tower in steps, restores its states one at a time, begins,
//! and then runs a layer at a time, so that the scheduler can put it aside after any of these.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;

use super::draft::Speculator;
use super::drafting::PassDrafts;
use super::inputs::{Input, token_ids};
use super::runner::Runner;
use super::states::StateTable;
use super::tasks::{Outcome, Tasks};
use super::{Event, Totals};
use crate::compute::Processor;
use crate::model::{Embedded, Extension, Pass, Role, Sequence, Start};
use crate::plan::scheduler::{Ids, Lane, PassPlan, Scheduler, Source, TaskId, Timing};

/// Embeddings are read this many at a time while looking for one that cannot be read.
const PROBED_IDS: usize = 128;

static PASSES_STARTED: AtomicU64 = AtomicU64::new(0);

/// The parts of the engine that a pass works with.
pub struct Parts<'a> {
    pub scheduler: &'a mut Scheduler,
    pub runner: &'a mut Runner,
    pub speculator: &'a mut Speculator,
    pub states: &'a mut StateTable,
    pub tasks: &'a mut Tasks,
}

/// What a step has done.
pub enum Stage {
    Preparing,
    Layers { share_done: f64 },
}

pub enum Fault {
    /// The saved state after these ids cannot be read.
    State(Ids),
    /// A task has left, and the pass cannot begin without its picture. It is planned again.
    LostPicture,
    /// These tasks' embeddings cannot be read or made. The others lose nothing.
    Tasks(Vec<TaskId>, anyhow::Error),
    /// The layer may be tried again.
    Layer(anyhow::Error),
    /// The pass cannot go on.
    Pass(anyhow::Error),
}

/// Not all logits of a pass could be read.
pub struct BrokenOff {
    pub error: anyhow::Error,
    /// Of those that were.
    pub outcome: Outcome,
}

pub struct Flight {
    pub plan: Arc<PassPlan>,
    number: u64,
    /// For each span so far: the copy of the saved state that it starts from, if any.
    restored: Vec<Option<Sequence<Processor>>>,
    /// Present once it has begun.
    pass: Option<Pass<Processor>>,
    drafts: PassDrafts,
    /// The running sums after each layer so far that a drafter reads.
    taps: Vec<Vec<f32>>,
    reads: Totals,
    /// Of its layers.
    timing: Timing,
}

impl Flight {
    pub fn new(plan: Arc<PassPlan>) -> Self {
        Self {
            plan,
            number: PASSES_STARTED.fetch_add(1, Ordering::Relaxed),
            restored: Vec::new(),
            pass: None,
            drafts: PassDrafts::default(),
            taps: Vec::new(),
            reads: Totals::default(),
            timing: Timing::default(),
        }
    }

    pub fn add_cost(&mut self, reads: Totals) {
        self.reads = self.reads + reads;
    }

    pub fn add_time(&mut self, timing: Timing) {
        self.timing += timing;
    }

    /// For a task that leaves before the end.
    pub fn cost_event(&self) -> Event {
        Event::Pass { number: self.number, cost: Box::new(self.reads) }
    }

    #[cfg(test)]
    pub fn layers_done(&self) -> usize {
        self.pass.as_ref().map_or(0, Pass::layers_done)
    }

    pub fn advance(&mut self, parts: Parts) -> Result<Stage, Fault> {
        if self.pass.is_some() {
            return self.run_layer(parts.runner, parts.speculator);
        }
        let is_ready = !self.encode_next(parts.runner, parts.tasks)?
            && !self.restore_next(parts.states, parts.runner)?;
        if is_ready {
            self.begin(parts)?;
        }
        Ok(Stage::Preparing)
    }

    /// Returns whether there was a picture left for the tower.
    fn encode_next(&self, runner: &mut Runner, tasks: &mut Tasks) -> Result<bool, Fault> {
        let spans = &self.plan.spans;
        if spans.iter().any(|span| tasks.has_lost_picture(span)) {
            return Err(Fault::LostPicture);
        }
        let mut pictures =
            spans.iter().flat_map(|span| tasks.pictures_in(span).map(move |found| (span, found)));
        let next = pictures
            .find(|(_, (_, placed))| runner.sight.embeddings(&placed.picture.digest).is_none());
        drop(pictures);
        let Some((span, (number, placed))) = next else { return Ok(false) };
        let done = runner.sight.advance(&runner.processor, self.plan.lane, &placed.picture);
        let done = done.map_err(|error| Fault::Tasks(tasks.of_span(span), error))?;
        tasks.report(span, &Event::Picture { number, done });
        Ok(true)
    }

    /// Returns whether there was a state left to restore.
    fn restore_next(
        &mut self,
        states: &mut StateTable,
        runner: &mut Runner,
    ) -> Result<bool, Fault> {
        for span in &self.plan.spans[self.restored.len()..] {
            let (sequence, ids) = match &span.source {
                Source::Memory(cached, ids) => {
                    let mut copy = states.get(*cached).clone();
                    runner.settle(&mut copy).map_err(Fault::Pass)?;
                    (Some(copy), ids)
                }
                Source::Disk(ids) => (states.read(&runner.processor, ids), ids),
                Source::Empty | Source::Own(_) | Source::ForkOf(_) => {
                    self.restored.push(None);
                    continue;
                }
            };
            self.restored.push(Some(sequence.ok_or_else(|| Fault::State(Arc::clone(ids)))?));
            states.mark_used(ids);
            return Ok(true);
        }
        Ok(false)
    }

    /// All that can fail comes before the streams' own states are taken.
    fn begin(&mut self, mut parts: Parts) -> Result<(), Fault> {
        let lane = self.plan.lane;
        self.drafts = PassDrafts::new(&self.plan, &mut parts);
        let Parts { scheduler, runner, states, tasks, .. } = parts;
        if self.drafts.count() > 0 {
            scheduler.record_drafts(lane, self.drafts.trees().map(|tree| tree.ids.len()));
            runner.meet_demand(scheduler).map_err(Fault::Pass)?;
        }
        let embedded = self.embed(runner, tasks)?;

        let mut extensions = Vec::new();
        for (index, span) in self.plan.spans.iter().enumerate() {
            let start = match (&span.source, self.restored[index].take()) {
                (_, Some(restored)) => Start::From(restored),
                (Source::Own(state), _) => Start::From(states.take(*state)),
                (Source::ForkOf(parent), _) => Start::ForkOf(*parent),
                _ => Start::From(runner.model.new_sequence()),
            };
            let logits = tasks.logits_needed(span);
            extensions.push(Extension { start, ids: &span.ids, logits, role: Role::Lasting });
        }
        tasks.extend_with_texts(&self.plan, &mut extensions);
        self.drafts.extend(&mut extensions);
        self.pass = Some(Pass::new(&runner.model, &runner.processor, extensions, embedded));
        scheduler.record_begin(lane);
        // Only now is it certain how much of each prompt was cached.
        tasks.report_progress(&self.plan, 0.0);
        Ok(())
    }

    /// A failed read is tried once more, without drafts. After that it fails only the tasks that need it.
    fn embed(&mut self, runner: &Runner, tasks: &Tasks) -> Result<Embedded<Processor>, Fault> {
        let text_ids = tasks.text_ids(&self.plan);
        let plan = Arc::clone(&self.plan);
        let inputs_of = |span| tasks.inputs_of(span, &runner.sight);
        let all_inputs = |drafts: &PassDrafts| {
            let texts = text_ids.iter().flat_map(|(_, ids)| ids);
            let later = texts.chain(drafts.trees().flat_map(|tree| &tree.ids));
            let of_spans = plan.spans.iter().flat_map(inputs_of);
            Vec::from_iter(of_spans.chain(later.copied().map(Input::Token)))
        };
        if let Ok(embedded) = runner.embed(&all_inputs(&self.drafts)) {
            return Ok(embedded);
        }
        self.drafts = PassDrafts::none(&plan);
        runner.embed(&all_inputs(&self.drafts)).map_err(|error| {
            let spans = plan.spans.iter();
            let span_ids = spans.map(|span| (tasks.of_span(span), token_ids(&inputs_of(span))));
            let text_ids = text_ids.iter().map(|(task, ids)| (vec![*task], ids.clone()));
            let embedder = runner.trunk.embedder();
            let is_unreadable =
                |ids: &[u32]| ids.chunks(PROBED_IDS).any(|ids| embedder(ids).is_err());
            let unreadable = span_ids.chain(text_ids).filter(|(_, ids)| is_unreadable(ids));
            let culprits = Vec::from_iter(unreadable.map(|(tasks, _)| tasks));
            if culprits.is_empty() {
                Fault::Pass(error)
            } else {
                Fault::Tasks(culprits.concat(), error)
            }
        })
    }

    fn run_layer(&mut self, runner: &mut Runner, speculator: &Speculator) -> Result<Stage, Fault> {
        let pass = self.pass.as_mut().expect("it has begun");
        let layer = pass.layers_done();
        let _span = tracing::debug_span!("layer", pass = self.number, layer).entered();
        runner.advance(pass).map_err(Fault::Layer)?;
        let config = runner.config();
        if speculator.taps().contains(&layer) {
            let sums = pass.running_sums(&runner.processor, config.hidden_size);
            self.taps.push(sums.map_err(Fault::Pass)?);
        }
        Ok(Stage::Layers { share_done: (layer + 1) as f64 / config.num_hidden_layers as f64 })
    }

    /// After the last layer: hands out the logits and the states. Returns the work done.
    pub fn finish(mut self, parts: Parts) -> Result<Totals, Box<BrokenOff>> {
        let Parts { scheduler, runner, speculator, states, tasks } = parts;
        let started = Instant::now();
        let pass = self.pass.take().expect("it has begun");
        let plan = &*self.plan;
        // A person's prompt meets a colder cache than drafts do.
        let tells_cost = plan.lane == Lane::Bulk || tasks.is_decoding(plan);
        let mut reading = tasks.start_reading(plan, self.drafts.trees().collect());
        let read =
            pass.read_logits(&runner.model, &runner.processor, |extension, position, logits| {
                reading.take(extension, position, logits);
            });
        let outcome = reading.finish();
        if let Err(error) = read {
            return Err(Box::new(BrokenOff { error, outcome }));
        }

        let accepted = self.drafts.accepted(&outcome.paths);
        let mut sequences = pass.finish(&runner.model, &runner.processor, &accepted);
        sequences.truncate(plan.spans.len());
        if tells_cost {
            let config = runner.config();
            let chosen_share = config.num_experts_per_token as f64 / config.num_experts as f64;
            self.timing.elapsed += started.elapsed();
            let rows = plan.rows + self.drafts.count();
            speculator.learn_cost(plan.lane.class(), chosen_share, rows, self.timing);
        }
        self.drafts.teach(speculator, plan, tasks, &outcome);
        self.drafts.observe(speculator, plan, &outcome.paths, &self.taps, &mut sequences);
        for (span, sequence) in plan.spans.iter().zip(sequences) {
            states.insert(span.state, sequence);
        }

        let work = Totals {
            passes: 1,
            rows: plan.rows + outcome.drafts.accepted,
            checks: usize::from(self.drafts.count() > 0),
            drafts: outcome.drafts,
            ..Totals::default()
        };
        let cost = Event::Pass { number: self.number, cost: Box::new(work + self.reads) };
        tasks.conclude(plan, &cost, outcome, scheduler);
        Ok(work)
    }
}
