//! Modelled machines that run K3: their real memory plans, and what a layer would take on them.

use std::time::Duration;

use crate::checkpoint::Pieces;
use crate::checkpoint::fixtures::release_config;
use crate::compute::Precision;
use crate::os::system::Memory;
use crate::plan::card_plan::CardPlan;
use crate::plan::load::Load;
use crate::plan::memory::{Machine, MemoryPlan};
use crate::plan::reading::missed_bytes;
use crate::plan::scheduler::Timing;

const TOKEN_MULTIPLY_ADDS: f64 = 104e9;
const TOKEN_WEIGHT_BYTES: f64 = 86e9;

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    pub memory_gib: u64,
    pub has_card: bool,
    pub drive_bytes_per_s: f64,
    pub multiply_adds_per_s: f64,
}

impl Hardware {
    /// Sixteen cores or a card of 24 GB, with the ARGODRIVE fork's four drives.
    pub fn usual(memory_gib: u64, has_card: bool) -> Self {
        let multiply_adds_per_s = if has_card { 15e12 } else { 1.5e12 };
        Self { memory_gib, has_card, drive_bytes_per_s: 33.5e9, multiply_adds_per_s }
    }

    pub fn all() -> [Self; 4] {
        [(64, false), (64, true), (128, false), (128, true)]
            .map(|(gib, card)| Self::usual(gib, card))
    }

    pub fn plan(&self) -> MemoryPlan {
        let config = release_config();
        let card = || CardPlan::new(&config, Precision::Int8, None, 23_000_000_000).unwrap();
        let machine = Machine {
            memory: Memory { resident_bytes: 100 << 20, usable_bytes: (self.memory_gib - 1) << 30 },
            ceiling: None,
            threads: 16,
            drives: 4,
            card: self.has_card.then(card),
            has_gpu: false,
        };
        MemoryPlan::new(&config, Precision::Int8, machine, Load::LEAST).unwrap()
    }

    /// One layer of a pass of `rows`, while memory is divided for `demand`. Rows choose their experts
    /// independently, which overstates the reads of a narrow pass.
    pub fn layer(&self, memory: &MemoryPlan, demand: (Load, usize), rows: usize) -> Timing {
        let config = memory.config();
        let split = memory.split(demand.0, demand.1);
        let slots = split.room.slots + split.card_slots;
        let chance = config.num_experts_per_token as f64 / config.num_experts as f64;
        let chosen_share = 1.0 - (1.0 - chance).powi(rows as i32);
        let all_bytes = (config.expert_count() * Pieces::new(config).expert_bytes()) as f64;
        let cached_bytes = all_bytes * slots as f64 / config.expert_count() as f64;
        let hit_bytes = (missed_bytes(config, 0) - missed_bytes(config, slots)) * rows as f64;
        let expert_bytes = chosen_share * all_bytes - hit_bytes.min(cached_bytes);
        let read_bytes = expert_bytes + memory.residency.streamed_bytes(split.kept) as f64;

        let bandwidth = if self.has_card { 300e9 } else { 200e9 };
        let arithmetic_s = rows as f64 * TOKEN_MULTIPLY_ADDS / self.multiply_adds_per_s;
        let compute_s = arithmetic_s.max(TOKEN_WEIGHT_BYTES / bandwidth);
        let waiting_s = (read_bytes / self.drive_bytes_per_s - compute_s).max(0.0);
        let share = |seconds: f64| Duration::from_secs_f64(seconds / memory.layers() as f64);
        Timing { elapsed: share(compute_s + waiting_s), waiting: share(waiting_s) }
    }
}
