//! A job's progress, found by running the real scheduler against a model of what each pass takes.

use std::collections::HashMap;
use std::time::Duration;

use super::load::Load;
use super::memory::{MemoryPlan, PlanSummary};
use super::scheduler::{
    Choice, Class, Lane, PassPlan, Progress, Scheduler, Settings, Span, Step, StreamId, Timing,
};

/// A longer job is extrapolated from so many passes.
const MOST_PASSES: usize = 3000;
/// The chance that DSpark's drafts are right up to each depth, from the published tokens a pass: 1.85, 2.51,
/// 3.00 and 3.84 at 1, 2, 3 and 7 drafts.
pub const DSPARK_SURVIVALS: [f64; 7] = [0.85, 0.66, 0.49, 0.35, 0.24, 0.15, 0.10];

pub enum Item {
    Generate { prompt: Vec<u32>, new_tokens: usize, choices: usize },
    Score { prefix: Vec<u32>, label_rows: usize, texts: Vec<Vec<u32>> },
}

pub struct PassShape<'a> {
    pub memory: &'a PlanSummary,
    /// Sequences and scored texts.
    pub texts: usize,
    /// With drafts.
    pub rows: usize,
    /// The states that a card reaches over its bus.
    pub spilled_bytes: usize,
}

impl<'a> PassShape<'a> {
    pub fn one_text(memory: &'a PlanSummary, rows: usize) -> Self {
        Self { memory, texts: 1, rows, spilled_bytes: 0 }
    }
}

#[derive(Clone, Copy, Default)]
pub struct PassCost {
    pub seconds: f64,
    /// The part of `seconds` in which the processor has no work.
    pub waiting_seconds: f64,
    /// Read from the drives.
    pub bytes: f64,
}

pub struct Outlook {
    pub bytes: f64,
    pub passes: usize,
    pub at_once: usize,
    /// What memory holds when most sequences run.
    pub load: Load,
    /// After each pass: the share of the work that is done, and the seconds so far.
    curve: Vec<(f64, f64)>,
}

struct Reply {
    ids: Vec<u32>,
    prompt_length: usize,
    last_length: usize,
    /// The fraction of an accepted draft that is carried over from pass to pass.
    luck: f64,
}

struct Simulation<'a> {
    memory: &'a MemoryPlan,
    scheduler: Scheduler,
    replies: HashMap<StreamId, Reply>,
    survivals: &'a [f64],
    cost: &'a dyn Fn(&PassShape) -> PassCost,
}

/// What a forecast needs of an engine, which it may outlive.
pub struct Planner {
    pub memory: MemoryPlan,
    pub settings: Settings,
    /// Of drafts, only DSpark's are counted.
    pub dspark_depth: usize,
}

impl Planner {
    /// How a job would go, and how memory is divided at its fullest.
    pub fn outlook(
        &self,
        items: &[Item],
        cost: &dyn Fn(&PassShape) -> PassCost,
    ) -> (Outlook, PlanSummary) {
        let survivals = &DSPARK_SURVIVALS[..self.dspark_depth.min(DSPARK_SURVIVALS.len())];
        let outlook = Outlook::new(&self.memory, self.settings, items, survivals, cost);
        let summary = self.memory.summary(outlook.load);
        (outlook, summary)
    }
}

impl Outlook {
    /// `survivals` are the chances of a drafter's guesses, if there is one.
    pub fn new(
        memory: &MemoryPlan,
        settings: Settings,
        items: &[Item],
        survivals: &[f64],
        cost: &dyn Fn(&PassShape) -> PassCost,
    ) -> Self {
        let scheduler = Scheduler::new(settings);
        let mut simulation =
            Simulation { memory, scheduler, replies: HashMap::new(), survivals, cost };
        let count: usize =
            items.iter().zip(1..).map(|(item, task)| simulation.submit(item, task)).sum();
        let mut outlook =
            Self { bytes: 0.0, passes: 0, at_once: 0, load: Load::LEAST, curve: vec![(0.0, 0.0)] };
        let mut shares = HashMap::<StreamId, f64>::new();
        let mut done = 0.0;
        while outlook.passes < MOST_PASSES
            && let Step::Start(plan) = simulation.scheduler.next(memory)
        {
            let (cost, load) = simulation.run(&plan);
            done += plan.texts.len() as f64;
            for span in &plan.spans {
                let Some(Reply { ids, prompt_length, last_length, .. }) =
                    simulation.replies.get(&span.stream)
                else {
                    continue;
                };
                let reached =
                    if span.rows.end < *prompt_length { span.rows.end } else { ids.len() };
                let share = reached as f64 / *last_length as f64;
                done += share - shares.insert(span.stream, share).unwrap_or(0.0);
            }
            let sequences = plan.by_stream().count();
            if sequences >= outlook.at_once {
                outlook.at_once = sequences;
                outlook.load = load;
            }
            outlook
                .curve
                .push((done / count as f64, outlook.curve[outlook.passes].1 + cost.seconds));
            outlook.passes += 1;
            outlook.bytes += cost.bytes;
        }
        let (share, seconds) = outlook.curve[outlook.passes];
        if outlook.passes == MOST_PASSES {
            outlook.curve.push((1.0, seconds / share));
            outlook.passes = (MOST_PASSES as f64 / share) as usize;
            outlook.bytes /= share;
        }
        outlook
    }

    /// The seconds until `share` of the work is done. An item counts by the share of its tokens.
    pub fn seconds_until(&self, share: f64) -> f64 {
        let after = self.curve.partition_point(|&(done, _)| done < share);
        match self.curve.get(after.saturating_sub(1)..=after) {
            Some(&[(from, start), (to, end)]) => {
                start + (end - start) * (share - from) / (to - from)
            }
            _ => self.curve[after.min(self.curve.len() - 1)].1,
        }
    }
}

impl Simulation<'_> {
    /// Returns how many replies or texts the item has.
    fn submit(&mut self, item: &Item, task: u64) -> usize {
        match item {
            Item::Score { prefix, label_rows, texts } => {
                let numbered = texts.iter().map(Vec::as_slice).enumerate();
                self.scheduler.submit_texts(
                    self.memory,
                    task,
                    Class::Bulk,
                    prefix,
                    *label_rows,
                    numbered,
                );
                texts.len()
            }
            &Item::Generate { ref prompt, new_tokens, choices } => {
                let last_length = prompt.len() + new_tokens;
                for number in 0..choices {
                    let choice = Choice::plain(prompt, new_tokens, choices);
                    let stream =
                        self.scheduler.submit_choice(task, Class::Bulk, number, false, choice);
                    // Spread evenly, so that sequences end at different times, as real ones do.
                    let luck = (stream as f64 * 0.618).fract();
                    self.replies.insert(
                        stream,
                        Reply {
                            ids: prompt.clone(),
                            prompt_length: prompt.len(),
                            last_length,
                            luck,
                        },
                    );
                }
                choices
            }
        }
    }

    fn cost_with(&self, plan: &PassPlan, drafts: usize) -> PassCost {
        let (load, rows) = self.scheduler.demand(self.memory);
        let load = Load { drafts, ..load };
        (self.cost)(&PassShape {
            memory: &self.memory.summary_of_pass(load, rows),
            texts: plan.by_stream().count() + plan.texts.len(),
            rows: plan.rows + drafts,
            spilled_bytes: self.memory.card.as_ref().map_or(0, |card| card.spilled_bytes(load)),
        })
    }

    /// The drafts of each span, at the depth that gives the most tokens for the time.
    fn drafts(&self, plan: &PassPlan) -> Vec<usize> {
        let room_to_grow = |span: &Span| match self.replies.get(&span.stream) {
            Some(Reply { ids, last_length, .. }) if span.rows == (ids.len() - 1..ids.len()) => {
                last_length - 1 - ids.len()
            }
            _ => 0,
        };
        let most = Vec::from_iter(plan.spans.iter().map(room_to_grow));
        let mut best = (0.0, vec![0; most.len()]);
        let room = self.scheduler.room_for_drafts(self.memory, Lane::Bulk);
        for depth in 0..=self.survivals.len() {
            let drafts = Vec::from_iter(most.iter().map(|&most| most.min(depth)));
            let count = drafts.iter().sum();
            if count > room || self.survivals.is_empty() {
                break;
            }
            let accepted: f64 = drafts.iter().flat_map(|&drafts| &self.survivals[..drafts]).sum();
            let rate = (plan.rows as f64 + accepted) / self.cost_with(plan, count).seconds;
            if rate > best.0 {
                best = (rate, drafts);
            }
        }
        best.1
    }

    fn run(&mut self, plan: &PassPlan) -> (PassCost, Load) {
        let drafts = self.drafts(plan);
        let cost = self.cost_with(plan, drafts.iter().sum());
        self.scheduler.record_drafts(plan.lane, drafts.iter().copied());
        self.scheduler.record_begin(plan.lane);
        let (load, _) = self.scheduler.demand(self.memory);
        let [elapsed, waiting] = [cost.seconds, cost.waiting_seconds]
            .map(|seconds| Duration::from_secs_f64(seconds.min(1e9)));
        self.scheduler.record_layer(plan.lane, Timing { elapsed, waiting });

        let mut advanced = Vec::new();
        for (span, drafts) in plan.spans.iter().zip(drafts) {
            let reply =
                self.replies.get_mut(&span.stream).filter(|reply| reply.ids.len() == span.rows.end);
            let Some(Reply { ids, luck, .. }) = reply else { continue };
            *luck += self.survivals[..drafts].iter().sum::<f64>();
            let accepted = *luck as usize;
            *luck = luck.fract();
            ids.resize(ids.len() + 1 + accepted, span.stream as u32);
            advanced.push((span.stream, accepted));
        }
        let progress = advanced.into_iter().map(|(stream, accepted_drafts)| {
            let Reply { ids, last_length, .. } = &self.replies[&stream];
            Progress {
                stream,
                ids,
                accepted_drafts,
                first_needed: ids.len() - 1,
                is_over: ids.len() == *last_length,
            }
        });
        self.scheduler.record_end(plan.lane, &Vec::from_iter(progress));
        self.scheduler.take_orders();
        (cost, load)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::scheduler::Sharing;
    use crate::plan::scheduler::simulation::Hardware;
    use crate::store::states::Keeping;

    fn outlook(items: u32, new_tokens: usize, survivals: &[f64]) -> Outlook {
        let settings = Settings {
            keeping: Keeping::Memory,
            sharing: Sharing::Alone,
            most_rows: usize::MAX,
            has_drafts: true,
        };
        let item = |first| Item::Generate { prompt: vec![first; 10], new_tokens, choices: 1 };
        let items = Vec::from_iter((0..items).map(item));
        let cost = |_: &PassShape| PassCost { seconds: 40.0, waiting_seconds: 30.0, bytes: 1.0 };
        Outlook::new(&Hardware::usual(128, false).plan(), settings, &items, survivals, &cost)
    }

    #[test]
    fn a_job_takes_a_pass_for_each_token_of_each_wave_and_fewer_with_drafts() {
        let plain = outlook(100, 97, &[]);
        assert_eq!(
            (plain.passes, plain.at_once, plain.seconds_until(1.0).round()),
            (97, 100, 97.0 * 40.0)
        );
        assert_eq!(outlook(100, 97, &DSPARK_SURVIVALS).passes, 27);
        let waves = outlook(600, 20, &[]);
        assert_eq!(waves.passes, 20 * 600_usize.div_ceil(waves.at_once));
        let long = outlook(2, 2 * MOST_PASSES, &[]);
        assert!(long.passes.abs_diff(2 * MOST_PASSES) < 20, "{}", long.passes);
        assert_eq!(outlook(0, 1, &[]).seconds_until(1.0), 0.0);
    }
}
