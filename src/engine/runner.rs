//! The loaded model with its cache and memory plan. It carries passes, and knows no task.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::Totals;
use super::inputs::{Input, rows_of};
use super::pressure::Pressure;
use super::sight::Sight;
use crate::checkpoint::{Checkpoint, Config};
use crate::compute::Processor;
use crate::model::{Embedded, Model, Pass, Sequence};
use crate::plan::load::Load;
use crate::plan::memory::{MemoryPlan, Split};
use crate::plan::scheduler::Scheduler;
use crate::store::drives::{Derived, usage};
use crate::store::experts::{Experts, Room, Waits};
use crate::store::trunk::Trunk;

const USAGE_INTERVAL: Duration = Duration::from_secs(300);

pub struct Runner {
    pub checkpoint: Arc<Checkpoint>,
    pub derived: Derived,
    pub processor: Processor,
    pub model: Model<Processor>,
    pub trunk: Trunk,
    pub experts: Experts,
    pub sight: Sight,
    pub plan: MemoryPlan,
    /// What memory was last divided for: the load, and the rows of the pass.
    pub room_for: (Load, usize),
    pub usage_saved: Instant,
    /// Time spent waiting for matrices that stream.
    pub trunk_wait: Duration,
    /// What loading read of the trunk.
    pub loaded_bytes: u64,
    pub pressure: Pressure,
}

impl Runner {
    pub fn config(&self) -> &Config {
        &self.checkpoint.config
    }

    /// All that the runner has read and waited for since it was loaded.
    pub fn reads(&self) -> Totals {
        let Waits { drives, bus } = self.experts.waits;
        Totals {
            experts: self.experts.counts(),
            trunk_bytes: self.trunk.bytes_read() - self.loaded_bytes,
            waits: Waits { drives: drives + self.trunk_wait, bus },
            ..Totals::default()
        }
    }

    /// No pass is in flight, so their scratch memory goes back to the system.
    pub fn rest(&mut self) {
        self.room_for.1 = 1;
        self.processor.prepare(1);
        self.sight.rest();
        crate::os::system::trim_heap();
    }

    /// Divides memory for all that the scheduler has admitted.
    pub fn meet_demand(&mut self, scheduler: &Scheduler) -> Result<()> {
        let (load, rows) = scheduler.demand(&self.plan);
        self.sight.needed = scheduler.pictures_ahead().collect();
        self.make_room(load, rows)
    }

    /// The trunk comes last, since only it grows at once.
    pub fn make_room(&mut self, load: Load, rows: usize) -> Result<()> {
        let (_, rows_before) = std::mem::replace(&mut self.room_for, (load, rows));
        let spare_bytes = self.plan.spare_bytes(load, rows).unwrap_or(0);
        let load = load.with(self.sight.shrink(load.tower_bytes > 0, spare_bytes));
        let Split { kept, room, card_slots, card_queue } = self.plan.split(load, rows);
        let config = self.config();
        let token_bytes = config.expert_layers().len()
            * config.num_experts_per_token
            * Experts::slot_bytes(config);
        self.experts.set_drives_busy(self.plan.residency.streamed_bytes(kept) > token_bytes / 4);
        if rows != rows_before {
            self.processor.prepare(rows);
        }
        self.experts.resize(room);
        self.experts.resize_on_card(card_slots, card_queue);
        self.trunk.resize(kept)
    }

    /// Gives up the caches, and as much of the trunk as can stream.
    pub fn release_memory(&mut self) -> Result<()> {
        self.experts.resize(Room { slots: 0, ring: Experts::least_ring(self.config()) });
        self.sight.release();
        self.trunk.resize(0)?;
        self.rest();
        Ok(())
    }

    pub fn embed(&self, inputs: &[Input]) -> Result<Embedded<Processor>> {
        let hidden = self.config().hidden_size;
        let embedder = self.trunk.embedder();
        Embedded::new(&self.model, &self.processor, inputs, |inputs| {
            rows_of(inputs, hidden, &embedder)
        })
    }

    /// Runs one layer. After an error the pass is as it was, and may be advanced again.
    pub fn advance(&mut self, pass: &mut Pass<Processor>) -> Result<()> {
        self.upkeep()?;
        let started = Instant::now();
        self.trunk.load_layer(pass.layers_done())?;
        self.trunk_wait += started.elapsed();
        pass.advance(&self.model, &self.processor, &self.trunk.spine, &mut self.experts)
    }

    /// Lets a sequence take in its accepted drafts outside a pass, which needs the trunk's KDA layers.
    pub fn settle(&mut self, sequence: &mut Sequence<Processor>) -> Result<()> {
        for layer in 0..self.config().num_hidden_layers {
            if sequence.has_pending(layer) {
                self.trunk.load_layer(layer)?;
                self.model.settle(&self.processor, &self.trunk.spine, layer, sequence);
            }
        }
        Ok(())
    }

    /// Tells the plan how many of the states are in the host's memory.
    pub fn count_spilled(&mut self) {
        if let Some((card, plan)) = self.processor.card().zip(self.plan.card.as_mut()) {
            plan.spilled_delta_bytes = card.spilled_delta_bytes();
        }
    }

    /// What should happen every so often, at work or idle.
    pub fn upkeep(&mut self) -> Result<()> {
        if self.usage_saved.elapsed() >= USAGE_INTERVAL {
            self.save_usage();
        }
        let card = self.processor.card().zip(self.plan.card.as_mut());
        let card_is_fuller = card.is_some_and(|(card, plan)| {
            plan.measure_losses(card.peak_bytes(), || card.free_bytes().ok())
        });
        if self.pressure.heed(&mut self.plan) || card_is_fuller {
            self.make_room(self.room_for.0, self.room_for.1)
        } else {
            Ok(())
        }
    }

    /// The usage only guides placement, so a failure to save it is not worth a note.
    fn save_usage(&mut self) {
        self.usage_saved = Instant::now();
        let choices = self.experts.take_choices();
        if choices.iter().any(|&count| count > 0) {
            let _ = usage::add(&self.derived, &choices);
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.save_usage();
    }
}
