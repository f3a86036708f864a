//! Carries out the scheduler's plans: passes a layer at a time, and the states that they leave.

#[cfg(not(test))]
mod bench_hooks;
mod device;
pub mod draft;
mod drafting;
mod events;
mod flight;
mod generator;
mod inputs;
mod labels;
mod logits;
mod open;
mod options;
mod pressure;
mod recovery;
mod run;
mod runner;
mod sampling;
mod service;
mod sight;
mod states;
mod task;
mod tasks;
#[cfg(test)]
mod tests;
mod totals;

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;

use crate::checkpoint::Config;
pub use crate::plan::layout::common_prefix;
pub use crate::plan::memory::PlanSummary;
use crate::plan::scheduler::{
    ByLane, Lane, Order, PassPlan, Scheduler, StateId, Step, TaskId, Timing,
};
pub use crate::plan::scheduler::{Census, Class, MOST_STREAMS, Sharing, WIDEST_BULK};
use crate::store::drives::Drive;
use crate::store::experts::{DriveReport, Waits};
pub use crate::store::states::{Keeping, catalogs};
pub use crate::store::trunk::make_linked_int8;
pub use device::DeviceChoice;
use draft::Speculator;
pub use events::{Answer, Drafts, End, Event, Finish, Output, Reply, Token};
use flight::{Fault, Flight, Parts, Stage};
pub use labels::Labels;
pub use logits::Score;
use open::Recipe;
pub use open::{Opened, Planned};
pub use options::Options;
pub use run::Run;
use runner::Runner;
pub use sampling::{Sampling, fresh_seed};
pub use service::{Service, Sink, Status, Stop, Ticket};
use states::StateTable;
pub use task::{Generation, Mode, Scoring, Task, Work};
use tasks::{Events, Tasks};
pub use totals::Totals;

pub struct Engine {
    scheduler: Scheduler,
    runner: Runner,
    speculator: Speculator,
    states: StateTable,
    tasks: Tasks,
    flights: ByLane<Option<Flight>>,
    /// Passes, rows and drafts. The runner counts the reads since it was loaded.
    work_done: Totals,
    /// The runner's reads at the end of the last step. Prefetches go on between steps.
    reads_charged: Totals,
    recipe: Recipe,
    card_failures: usize,
}

impl Engine {
    pub fn config(&self) -> &Config {
        self.runner.config()
    }

    pub fn totals(&self) -> Totals {
        self.work_done + self.runner.reads()
    }

    pub fn drive_reports(&self) -> impl Iterator<Item = (&Drive, DriveReport)> {
        self.runner.experts.drives().list.iter().zip(self.runner.experts.drive_reports())
    }

    pub fn reader_name(&self) -> &'static str {
        self.runner.experts.reader_name()
    }

    fn submit(&mut self, task: impl Into<Task>) -> Result<TaskId> {
        let task = task.into();
        self.states.note_new_task();
        if let (Class::Interactive, Work::Generate(generation)) = (task.class, &task.work) {
            self.states.mark_opening(&generation.prompt);
        }
        self.tasks.open(task, &mut self.scheduler, &self.runner.plan)
    }

    /// Ends the task's unfinished choices, and returns their last events.
    fn cancel(&mut self, task: TaskId) -> Vec<Event> {
        let flights = self.flights.values().flatten();
        let own = flights.filter(|flight| self.tasks.in_pass(&flight.plan).contains(&task));
        let mut events = Vec::from_iter(own.map(Flight::cost_event));
        events.extend(self.tasks.close(task));
        self.scheduler.cancel(task);
        events
    }

    /// Whether [`Engine::step`] has anything to do.
    fn is_busy(&self) -> bool {
        self.scheduler.is_busy() || self.tasks.has_events()
    }

    /// Does about a layer's work.
    fn step(&mut self) -> Events {
        self.states.report(&mut self.scheduler);
        self.runner.count_spilled();
        let step = self.scheduler.next(&self.runner.plan);
        self.carry_out_orders();
        match step {
            Step::Start(plan) => self.start(plan),
            Step::Advance(lane) => self.advance(lane),
            Step::AwaitWrite => self.states.await_write(&mut self.scheduler),
            Step::Idle => self.runner.rest(),
        }
        self.carry_out_orders();
        self.tasks.forget_closed(self.flights.values().flatten().map(|flight| &*flight.plan));
        self.tasks.take_events()
    }

    fn carry_out_orders(&mut self) {
        for order in self.scheduler.take_orders() {
            match order {
                Order::Copy { from, to } => self.states.copy(from, to),
                Order::Settle(state) => self.settle(state),
                Order::Write { state, ids, class } => self.states.write(state, ids, class),
                Order::Free(state) => self.states.free(state),
                Order::Erase(ids) => self.states.erase(ids),
                Order::DropPass(lane) => self.flights[lane] = None,
                Order::UnloadDrafters => {
                    self.speculator.release();
                    self.runner.plan.drafters = self.speculator.footprint();
                }
            }
        }
        self.states.trim_heap();
    }

    /// If the trunk cannot be read, the state stays as it is. It is then not written, and each copy of it
    /// is settled by itself.
    fn settle(&mut self, state: StateId) {
        if !self.states.get(state).is_settled() {
            let mut sequence = self.states.take(state);
            let _ = self.runner.settle(&mut sequence);
            self.states.insert(state, sequence);
        }
    }

    fn start(&mut self, plan: Arc<PassPlan>) {
        let lane = plan.lane;
        self.flights[lane] = Some(Flight::new(plan));
        if let Err(error) = self.runner.meet_demand(&self.scheduler) {
            self.handle(lane, Fault::Pass(error));
        }
    }

    fn advance(&mut self, lane: Lane) {
        let flight = self.flights[lane].as_mut().expect("the scheduler knows its passes");
        let started = Instant::now();
        let outcome = flight.advance(Parts {
            scheduler: &mut self.scheduler,
            runner: &mut self.runner,
            speculator: &mut self.speculator,
            states: &mut self.states,
            tasks: &mut self.tasks,
        });
        let before = std::mem::replace(&mut self.reads_charged, self.runner.reads());
        let reads = self.reads_charged.since(&before);
        let Waits { drives, bus } = reads.waits;
        let timing = Timing { elapsed: started.elapsed(), waiting: drives + bus };
        flight.add_cost(reads);
        match outcome {
            Ok(Stage::Preparing) => self.scheduler.record_preparation(lane, timing),
            Ok(Stage::Layers { share_done }) => {
                flight.add_time(timing);
                self.scheduler.record_layer(lane, timing);
                self.tasks.report_progress(&flight.plan, share_done);
                if share_done == 1.0 {
                    self.finish(lane);
                }
            }
            Err(fault) => self.handle(lane, fault),
        }
    }

    fn finish(&mut self, lane: Lane) {
        let flight = self.flights[lane].take().expect("it has just run its last layer");
        let plan = Arc::clone(&flight.plan);
        let parts = Parts {
            scheduler: &mut self.scheduler,
            runner: &mut self.runner,
            speculator: &mut self.speculator,
            states: &mut self.states,
            tasks: &mut self.tasks,
        };
        match flight.finish(parts) {
            Ok(work) => self.work_done = self.work_done + work,
            Err(broken) if self.may_recover() => {
                self.tasks.salvage(&plan, broken.outcome, &mut self.scheduler);
                self.recover();
            }
            Err(broken) => {
                self.fail(self.tasks.in_pass(&plan), &broken.error);
                self.scheduler.drop_pass(lane);
            }
        }
    }

    fn handle(&mut self, lane: Lane, fault: Fault) {
        if self.may_recover() {
            return self.recover();
        }
        let flight = self.flights[lane].as_ref().expect("the fault is this pass's");
        let tasks = self.tasks.in_pass(&flight.plan);
        match fault {
            Fault::State(ids) => self.scheduler.record_unreadable(lane, &ids),
            Fault::LostPicture => self.scheduler.drop_pass(lane),
            Fault::Tasks(culprits, error) => {
                self.fail(culprits, &error);
                self.scheduler.drop_pass(lane);
            }
            Fault::Layer(error) => {
                self.fail(tasks, &error);
                self.scheduler.record_failed_layer(lane);
            }
            Fault::Pass(error) => {
                self.fail(tasks, &error);
                self.scheduler.drop_pass(lane);
            }
        }
    }

    fn fail(&mut self, tasks: Vec<TaskId>, error: &anyhow::Error) {
        for task in tasks {
            self.tasks.end_with(task, Event::Failed(format!("{error:#}")));
            self.scheduler.cancel(task);
        }
    }

    /// Cancels all tasks, and finishes what is quick and worth saving.
    fn wind_down(&mut self) {
        self.tasks.close_all();
        self.scheduler.wind_down();
        while self.is_busy() {
            self.step();
        }
    }
}

impl Drop for Engine {
    /// Waits for the states that are being written, and erases the checkpoints that they replace.
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.scheduler.wind_down();
        self.carry_out_orders();
        self.states.flush();
        self.states.report(&mut self.scheduler);
        self.carry_out_orders();
    }
}
