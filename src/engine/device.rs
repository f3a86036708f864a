//! Opens the back end that the options ask for, and plans a card's memory.

use std::sync::Arc;

use anyhow::Result;

use super::Options;
use crate::checkpoint::Config;
pub use crate::compute::DeviceChoice;
use crate::compute::wgpu::{LEAST_WORK, Trials};
use crate::compute::{Cpu, Precision, Processor};
use crate::plan::card_plan::CardPlan;

/// A card that is too small for the model counts as one that cannot be used.
pub fn choose(
    options: &Options,
    config: &Config,
    cpu: Arc<Cpu>,
) -> Result<(Processor, Option<CardPlan>)> {
    let Options { device, spine, card_bytes, .. } = *options;
    // A small model has no product that is worth a trip to a GPU, so it is spared the search for one.
    let is_small = Cpu::TILE_ROWS * config.hidden_size.pow(2) < LEAST_WORK;
    let is_pointless = device == DeviceChoice::Auto && (is_small || spine != Precision::Int8);
    let trials = if is_pointless { Trials::Here } else { options.gpu_trials };
    if matches!(device, DeviceChoice::Gpu(_)) && spine != Precision::Int8 {
        tracing::warn!(
            "the GPU takes only 8-bit products, so with --spine bf16 the CPU does all the work"
        );
    }
    device.open(cpu, trials, |card| {
        let spare_bytes = card.spare_bytes()?;
        let mut plan = CardPlan::for_card(card.profile(), config, spine, card_bytes, spare_bytes)?;
        card.set_limits(plan.limit_bytes, plan.state_bytes);
        plan.start_from(card.free_bytes()?);
        Ok(plan)
    })
}
