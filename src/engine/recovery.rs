//! After a failure of the card: loads the model again, there or on the CPU, and keeps the open tasks.
//!
//! Each stream goes on from its deepest state on disk, or else from its ids. Every back end gives the same bits,
//! so only time is lost.

use std::mem::swap;

use anyhow::Result;

use super::draft::Speculator;
use super::{DeviceChoice, Engine, Totals};
use crate::store::drives::cause_of;

/// A card that fails more often is given up, since each try costs a loading and all prompts.
const MOST_REOPENINGS: usize = 2;

impl Engine {
    /// Whether the card has failed, and something is left to try.
    pub(super) fn may_recover(&self) -> bool {
        let has_failed = self.runner.processor.card().is_some_and(|card| card.finish().is_err());
        has_failed && self.next_device().is_some()
    }

    /// A card that was asked for by name is never replaced by the CPU.
    fn next_device(&self) -> Option<DeviceChoice> {
        match self.recipe.device() {
            device if self.card_failures < MOST_REOPENINGS => Some(device),
            DeviceChoice::Auto => Some(DeviceChoice::Cpu),
            _ => None,
        }
    }

    pub(super) fn recover(&mut self) {
        let device = self.next_device().expect("something is left to try");
        self.card_failures += 1;
        self.states.flush();
        self.states.report(&mut self.scheduler);
        self.scheduler.lose_states();
        self.tasks.catch_up(&mut self.scheduler);
        self.carry_out_orders();
        if let Err(error) = self.load_again(device) {
            let error = error.context("the card has failed, and the model cannot be loaded again");
            return self.fail(self.tasks.all_open(), &error);
        }
        let too_long = self.tasks.fit_into(&self.runner.plan);
        let error = anyhow::anyhow!(
            "the card has failed, and the memory that is left has no room for this request.\n\
             Start millrace again."
        );
        self.fail(too_long, &error);
    }

    fn load_again(&mut self, device: DeviceChoice) -> Result<()> {
        let card = self.runner.processor.shared_card().expect("it has failed");
        let failure = card.finish().expect_err("a failure stays").to_string();
        let cause = cause_of(&failure);
        let place = if device == DeviceChoice::Cpu { " for the CPU" } else { "" };
        tracing::warn!("{cause}. Loading the model again{place}; no result changes");
        card.close();
        self.speculator = Speculator::new(0);
        self.runner.release_memory()?;

        let mut fresh = self.recipe.load(device)?;
        self.work_done = self.totals();
        self.reads_charged = Totals::default();
        swap(&mut self.runner, &mut fresh.runner);
        swap(&mut self.speculator, &mut fresh.speculator);
        swap(&mut self.states, &mut fresh.states);
        self.scheduler.adopt(fresh.scheduler.settings);
        self.states.note_new_task();
        Ok(())
    }
}
