//! The memory plan: what must be resident, how wide a pass may be, and what is left for the cache.

use anyhow::{Result, bail};

use super::trunk;
use crate::checkpoint::Config;
use crate::experts::Experts;
use crate::io::system::{self, show_bytes};
use crate::kernels::{Cpu, Precision, Widths};
use crate::model::footprint;

/// Past this, arithmetic sets the pace and a wider pass only takes the cache's memory.
const WIDEST_PASS: usize = 4096;
/// For the heap's small things and slack, and code that is not yet paged in.
const OVERHEAD_BYTES: usize = 24 << 20;
/// A thread's stack and its part of the heap.
const THREAD_BYTES: usize = 2 << 20;
/// A row's id, routes and place in the experts' lists, for each expert that it chooses.
const CHOICE_BYTES: usize = 96;

pub struct MemoryPlan {
    config: Config,
    widths: Widths,
    threads: usize,
    pub limit_bytes: usize,
    pub trunk_bytes: usize,
    /// The process as it was, the trunk and the buffers of reads in flight.
    fixed_bytes: usize,
}

/// What one request holds at its present length.
#[derive(Clone, Copy)]
pub struct Load {
    pub positions: usize,
    /// Its results so far.
    pub output_bytes: usize,
}

impl MemoryPlan {
    /// Refuses at once if `load` cannot run even one row at a time with no cache.
    pub fn new(
        config: &Config,
        spine: Precision,
        threads: usize,
        ceiling: Option<u64>,
        load: Load,
    ) -> Result<Self> {
        let system::Memory { resident_bytes, usable_bytes } = system::memory();
        // Unasked, leave the rest of the machine some air.
        let limit = ceiling.unwrap_or(usable_bytes - (usable_bytes / 16).min(4 << 30));
        if limit > usable_bytes {
            tracing::warn!(
                "--memory is {}, but only {} is free; using that",
                show_bytes(limit),
                show_bytes(usable_bytes)
            );
        }
        let plan = Self::within(
            config,
            spine,
            threads,
            limit.min(usable_bytes) as usize,
            resident_bytes as usize,
        );
        let loading = plan.fixed_bytes - Experts::least_bytes(config)
            + trunk::staging_bytes(config)
            + footprint::loading_bytes(config);
        let needed = plan.bytes_without_cache(load, 1).max(loading);
        if needed <= plan.limit_bytes {
            return Ok(plan);
        }
        let (cause, remedy) = match ceiling {
            Some(ceiling) if ceiling <= usable_bytes => ("--memory allows", "Raise --memory"),
            _ => ("this machine can spare", "Close other programs or add memory"),
        };
        // Rounded up, with slack for a start that differs a little, so that the figure is enough.
        let step = 10usize.pow(needed.ilog10() / 3 * 3 - 1).max(1_000_000);
        let needed = (needed + THREAD_BYTES).next_multiple_of(step);
        bail!(
            "too little memory: this model needs at least {} ({} for its {} trunk, {} for {} \
             positions, and buffers), and {cause} {}.\n{remedy}{}.",
            show_bytes(needed as u64),
            show_bytes(plan.trunk_bytes as u64),
            spine.name(),
            show_bytes(footprint::sequence_bytes(config, load.positions) as u64),
            load.positions,
            show_bytes(plan.limit_bytes as u64),
            if spine == Precision::Bf16 { ", or use --spine int8" } else { "" },
        )
    }

    fn within(
        config: &Config,
        spine: Precision,
        threads: usize,
        limit_bytes: usize,
        resident_bytes: usize,
    ) -> Self {
        let trunk_bytes = footprint::trunk_bytes(config, spine);
        let process = resident_bytes + OVERHEAD_BYTES + threads * THREAD_BYTES;
        let fixed_bytes = process + trunk_bytes + Experts::least_bytes(config);
        Self {
            config: config.clone(),
            widths: footprint::widths(config),
            threads,
            limit_bytes,
            trunk_bytes,
            fixed_bytes,
        }
    }

    fn bytes_without_cache(&self, load: Load, rows: usize) -> usize {
        // Embeddings pass through the heap on their way into a tile.
        let bookkeeping = rows * self.config.num_experts_per_token * CHOICE_BYTES
            + rows.min(256) * self.config.hidden_size * 8;
        self.fixed_bytes
            + footprint::sequence_bytes(&self.config, load.positions)
            + load.output_bytes
            + Cpu::scratch_bytes(&self.widths, self.threads, rows, load.positions)
            + bookkeeping
    }

    /// How many of `waiting` rows the next pass should take; none if not even one fits.
    pub fn pass_rows(&self, load: Load, waiting: usize) -> usize {
        let widest = largest(waiting.min(WIDEST_PASS), |rows| {
            self.bytes_without_cache(load, rows) <= self.limit_bytes
        });
        // Equal passes: a last one of a few rows would read nearly as much as a full one.
        if widest == 0 { 0 } else { waiting.div_ceil(waiting.div_ceil(widest)) }
    }

    /// The experts that fit beside a pass of `rows`.
    pub fn cache_slots(&self, load: Load, rows: usize) -> usize {
        let free = self.limit_bytes.saturating_sub(self.bytes_without_cache(load, rows));
        (free / Experts::slot_bytes(&self.config))
            .min(self.config.expert_layers().len() * self.config.num_experts)
    }

    /// The longest that a sequence can grow, by which time the cache is gone.
    pub fn context(&self, output_bytes: usize) -> usize {
        let fits = |positions| {
            self.bytes_without_cache(Load { positions, output_bytes }, 1) <= self.limit_bytes
        };
        largest(self.config.max_position_embeddings, fits)
    }
}

/// The largest number up to `most` that `fits`, which holds for all smaller ones too; else zero.
fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = (low + high).div_ceil(2);
        if fits(middle) { low = middle } else { high = middle - 1 }
    }
    low
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::fixtures::release_config;

    fn plan(gigabytes: f64) -> MemoryPlan {
        MemoryPlan::within(
            &release_config(),
            Precision::Int8,
            16,
            (gigabytes * 1e9) as usize,
            100 << 20,
        )
    }

    fn load(positions: usize) -> Load {
        Load { positions, output_bytes: 0 }
    }

    #[test]
    fn the_real_model_costs_what_its_shapes_say() {
        let (plan, config) = (plan(128.0), release_config());
        assert_eq!(plan.trunk_bytes / 1_000_000_000, 59);
        let per_position =
            footprint::sequence_bytes(&config, 1001) - footprint::sequence_bytes(&config, 1000);
        assert_eq!(per_position, 24 * 576 * 4);
        let per_row = (plan.bytes_without_cache(load(1), 4096)
            - plan.bytes_without_cache(load(1), 2048))
            / 2048;
        assert!((500_000..600_000).contains(&per_row), "{per_row}");
    }

    #[test]
    fn the_cache_gives_way_to_a_wide_pass_and_a_long_context() {
        let plan = plan(128.0);
        let slots = |positions, rows| plan.cache_slots(load(positions), rows);
        assert!(slots(10, 1) > 3500);
        assert!(slots(4096, 4096) + 100 < slots(4096, 1));
        assert!(slots(500_000, 1) + 1500 < slots(10, 1));
        assert_eq!(plan.context(0), 1 << 20);
    }

    #[test]
    fn a_prompt_that_does_not_fit_takes_equal_passes() {
        let tight = plan(62.0);
        let rows = tight.pass_rows(load(4000), 4000);
        assert!(
            (128..4000).contains(&rows) && 4000usize.div_ceil(rows) * rows < 4000 + 32,
            "{rows}"
        );
        assert!(tight.bytes_without_cache(load(4000), rows) <= tight.limit_bytes);
        assert_eq!(tight.pass_rows(load(tight.context(0)), 1), 1);
        assert_eq!(tight.pass_rows(load(tight.context(0) + 1), 1), 0);
    }
}
