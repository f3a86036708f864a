//! The memory plan: how wide a pass may be, how much of the trunk stays, and what is left for the
//! cache, in that order. A further pass rereads nearly every expert, a byte of trunk is read for
//! every token, and a byte of cache saves less than that.

use anyhow::{Result, anyhow, bail, ensure};

use super::card_plan::CardPlan;
use super::load::{Footprint, Load, WIDEST_ON_CARD, WIDEST_PASS};
use super::reading;
use crate::checkpoint::Config;
use crate::compute::{Cpu, LOGIT_ROWS, Precision, Widths};
use crate::model::footprint;
use crate::os::system::{Memory, show_bytes};
use crate::store::experts::{Experts, Room};
use crate::store::trunk::{self, Residency};

/// Room for the heap's small things and slack, and for code that is not yet paged in.
const OVERHEAD_BYTES: usize = 24 << 20;
/// A thread's stack and its part of the heap.
const THREAD_BYTES: usize = 2 << 20;
/// A row's id, routes and place in the experts' lists, for each expert that it chooses.
const CHOICE_BYTES: usize = 96;
/// What a scored text's row takes in each layer, while its sequence holds no state there.
const TRANSIENT_LAYER_BYTES: usize = 128;
/// A job with more states than these has only wide passes. For each further one, a sixteenth as much is kept
/// for experts that are read ahead, since a drive that rests costs all of them time.
const NARROW_STATES: usize = 16;

/// What the model is to run on.
pub struct Machine {
    pub memory: Memory,
    /// `--memory`
    pub ceiling: Option<u64>,
    pub threads: usize,
    pub drives: usize,
    pub card: Option<CardPlan>,
    /// Whether a GPU works on the host's memory. The weights are then counted as they are without one.
    pub has_gpu: bool,
}

#[derive(Clone)]
pub struct MemoryPlan {
    config: Config,
    widths: Widths,
    threads: usize,
    pub limit_bytes: usize,
    /// The trunk's size, without the part on the card.
    pub trunk_bytes: usize,
    pub residency: Residency,
    pub card: Option<CardPlan>,
    /// The process as it was, the least of the trunk, and the buffers of reads in flight.
    fixed_bytes: usize,
    /// Drafters give way to a request that needs their memory, so they never shorten the context.
    pub drafters: Footprint,
    /// What a sequence takes before its first position, and for each.
    pub state_bytes: usize,
    pub position_bytes: usize,
    draft_row_bytes: usize,
    slot_bytes: usize,
    /// A ceiling on the host's cache.
    pub most_cache_bytes: usize,
    /// What the limit leaves to the rest of the machine.
    headroom_bytes: usize,
    /// What other programs have taken since the start. The cache and the trunk give it up, because
    /// paging costs far more than reading.
    ceded_bytes: usize,
}

/// How the memory that a pass leaves is used.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Split {
    /// Matrices of the spine that stay.
    pub kept: usize,
    pub room: Room,
    pub card_slots: usize,
    /// Room on the card for experts that arrive before their turn.
    pub card_queue: usize,
}

/// The memory plan for decoding one sequence, in figures.
#[derive(Clone, Default)]
pub struct PlanSummary {
    pub limit_bytes: usize,
    pub trunk_bytes: usize,
    /// The part of the trunk that every pass reads.
    pub streamed_bytes: usize,
    pub cache_slots: usize,
    pub cache_bytes: usize,
    pub context: usize,
    pub card: Option<CardSummary>,
}

#[derive(Clone)]
pub struct CardSummary {
    pub limit_bytes: usize,
    pub trunk_bytes: usize,
    pub cache_slots: usize,
}

impl PlanSummary {
    /// On the host and on the card.
    pub fn all_slots(&self) -> usize {
        self.cache_slots + self.card.as_ref().map_or(0, |card| card.cache_slots)
    }
}

impl MemoryPlan {
    /// Refuses at once if `load` cannot run even one row at a time with no cache.
    pub fn new(config: &Config, spine: Precision, machine: Machine, load: Load) -> Result<Self> {
        let Machine { memory, ceiling, threads, drives, card, has_gpu } = machine;
        let Memory { resident_bytes, usable_bytes } = memory;
        // Unasked, leave the rest of the machine some headroom.
        let headroom = (usable_bytes / 16).min(4 << 30);
        let limit = ceiling.unwrap_or(usable_bytes - headroom);
        if limit > usable_bytes {
            tracing::warn!(
                "--memory is {}, but only {} is free; using that",
                show_bytes(limit),
                show_bytes(usable_bytes)
            );
        }
        let limit = limit.min(usable_bytes);
        let gpu_bytes = if has_gpu { Cpu::bytes_for_gpu(&footprint::widths(config)) } else { 0 };
        let process = resident_bytes as usize + Experts::least_bytes(config, drives) + gpu_bytes;
        let mut plan = Self::within(config, spine, threads, limit as usize, process, card);
        plan.headroom_bytes = headroom.min(usable_bytes - limit) as usize;
        let loading = plan.fixed_bytes - Experts::least_bytes(config, drives)
            + footprint::loading_bytes(config)
            + plan.card.as_ref().map_or(0, |_| trunk::card_loading_bytes(config, spine));
        let needed = plan.bytes_without_cache(load, 1).max(loading);
        ensure!(
            plan.card_has_room(load, 1),
            "too little memory on the card for {} positions.\nRaise --gpu-memory, or use --device cpu.",
            load.positions
        );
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
            "too little memory: this model needs at least {} ({} to stream its {} trunk, {} for \
             {} positions, and buffers), and {cause} {}.\n{remedy}{}.",
            show_bytes(needed as u64),
            show_bytes(plan.least_trunk_bytes() as u64),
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
        other_bytes: usize,
        card: Option<CardPlan>,
    ) -> Self {
        let trunk_bytes = footprint::trunk_bytes(config, spine)
            - card.as_ref().map_or(0, |card| card.trunk_bytes);
        let residency = card
            .as_ref()
            .map_or_else(|| Residency::new(config, spine, 0), |card| card.residency.clone());
        let loaders =
            trunk::loader_threads(threads) * (trunk::staging_bytes(config) + THREAD_BYTES / 4);
        let process = other_bytes + OVERHEAD_BYTES + threads * THREAD_BYTES + loaders;
        Self {
            config: config.clone(),
            widths: footprint::widths(config),
            threads,
            limit_bytes,
            trunk_bytes,
            fixed_bytes: process + trunk_bytes - residency.streamed_bytes(0)
                + residency.least_bytes(),
            residency,
            card,
            drafters: Footprint::default(),
            state_bytes: footprint::sequence_bytes(config, 0),
            position_bytes: footprint::position_bytes(config),
            draft_row_bytes: footprint::draft_row_bytes(config),
            slot_bytes: Experts::slot_bytes(config),
            most_cache_bytes: usize::MAX,
            headroom_bytes: 0,
            ceded_bytes: 0,
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn layers(&self) -> usize {
        self.config.num_hidden_layers
    }

    pub fn tile_rows(&self) -> usize {
        self.card.as_ref().map_or(Cpu::TILE_ROWS, |card| card.profile.tile_rows)
    }

    pub fn sequence_bytes(&self, positions: usize) -> usize {
        self.state_bytes + positions * self.position_bytes
    }

    /// What texts of so many rows add to a pass. One state covers the layers' states along a path of
    /// the labels' tree.
    pub fn scoring_bytes(&self, rows: usize) -> usize {
        self.state_bytes + rows * self.layers() * TRANSIENT_LAYER_BYTES
    }

    /// Whether a prefix and a text of so many `positions` can be scored, with all memory to themselves.
    pub fn can_score(&self, positions: usize, label_rows: usize) -> bool {
        let rows = label_rows + 2;
        let load = Load::of(positions + rows).with(self.scoring_bytes(rows));
        load.positions <= self.config.max_position_embeddings + 2
            && self.least_bytes(load, rows) <= self.limit_bytes
            && self.card_has_room(load, rows)
    }

    /// The rows of one pass that takes as much memory as passes of these `rows` in flight together.
    pub fn rows_together(&self, rows: &[usize]) -> usize {
        let is_alone = rows.iter().filter(|&&rows| rows > 0).count() <= 1;
        // The CPU gives all tiles the size of the largest.
        let step = if is_alone || self.card.is_some() { 1 } else { Cpu::TILE_ROWS };
        rows.iter().map(|rows| rows.next_multiple_of(step)).sum()
    }

    /// Follows the machine's `usable_bytes`, but only by a good step, so that the cache does not follow
    /// every flicker. Returns whether the split has changed.
    pub fn heed_pressure(&mut self, usable_bytes: usize) -> bool {
        let limit = self.limit_bytes;
        let wanted = (limit + self.headroom_bytes).saturating_sub(usable_bytes).min(limit);
        let step = (self.headroom_bytes / 2).max(limit / 128);
        let moves =
            wanted.abs_diff(self.ceded_bytes) > step || (wanted == 0 && self.ceded_bytes > 0);
        if moves {
            self.ceded_bytes = wanted;
        }
        moves
    }

    /// What a pass needs with the drafters, no cache, and the least of the trunk in memory.
    fn bytes_without_cache(&self, load: Load, rows: usize) -> usize {
        let Footprint { fixed, on_host, per_row, per_position } = self.drafters;
        self.least_bytes(load, rows)
            + if self.card.is_some() { on_host } else { fixed }
            + (rows + load.drafts) * per_row
            + load.positions * per_position
            + self.read_ahead_slots(load) * self.slot_bytes
    }

    fn read_ahead_slots(&self, load: Load) -> usize {
        let bytes = load.states.saturating_sub(NARROW_STATES) * self.state_bytes / 16;
        (bytes / self.slot_bytes).min(self.config.num_experts / 2)
    }

    fn least_bytes(&self, load: Load, rows: usize) -> usize {
        let rows = rows + load.drafts;
        // Embeddings pass through the heap on their way into a tile.
        let (uploaded, computed) = match &self.card {
            Some(card) => (card.profile.tile_rows, rows.min(LOGIT_ROWS)),
            // The accepted drafts of the last pass may make the tiles larger.
            None => (2 * Cpu::TILE_ROWS, rows.max((rows + load.drafts).min(Cpu::TILE_ROWS))),
        };
        let held_bytes = self.sequence_bytes(load.positions) + load.other_bytes;
        let held_bytes = match &self.card {
            Some(card) => held_bytes.saturating_sub(card.held_bytes(load)),
            None => {
                let copy_bytes = footprint::draft_copy_bytes(&self.config, load.drafts);
                held_bytes + load.drafts * self.draft_row_bytes + copy_bytes + load.tower_bytes
            }
        };
        let bookkeeping = rows * self.config.num_experts_per_token * CHOICE_BYTES
            + rows.min(uploaded) * self.config.hidden_size * 8;
        self.fixed_bytes
            + held_bytes
            + Cpu::scratch_bytes(&self.widths, self.threads, computed, load.positions)
            + bookkeeping
    }

    pub fn ceded_bytes(&self) -> usize {
        self.ceded_bytes
    }

    pub fn set_aside(&mut self, bytes: usize) {
        self.fixed_bytes += bytes;
    }

    /// Counts a drafter in the plan, if that can spare it. On a card it takes the place of experts, and then
    /// of a part of the trunk, which goes to the host.
    pub fn add_drafter(
        &mut self,
        spine: Precision,
        load: Load,
        footprint: Footprint,
        is_asked_for: bool,
    ) -> Result<()> {
        let Footprint { fixed, on_host, per_row, per_position } = footprint;
        let bytes = fixed + per_row + load.positions * per_position;
        let refusal = |what| anyhow!("{what} cannot spare its {}", show_bytes(bytes as u64));
        ensure!(bytes <= self.room_for_drafter(load, is_asked_for), refusal("memory"));
        if let Some(card) = &self.card {
            let card = card.beside_drafter(spine, fixed - on_host).ok();
            let card = card.filter(|card| card.spare_bytes(load, 1).is_some());
            let card = card.ok_or_else(|| refusal("the card"))?;
            let least_before = self.least_trunk_bytes();
            self.trunk_bytes = footprint::trunk_bytes(&self.config, spine) - card.trunk_bytes;
            self.residency = card.residency.clone();
            self.fixed_bytes = self.fixed_bytes - least_before + self.least_trunk_bytes();
            self.card = Some(card);
        }
        self.drafters = self.drafters.plus(footprint);
        Ok(())
    }

    /// What the trunk takes of the host's memory if all of it streams that can.
    fn least_trunk_bytes(&self) -> usize {
        self.trunk_bytes - self.residency.streamed_bytes(0) + self.residency.least_bytes()
    }

    /// What a drafter may take. Unasked, that is a small part of what is spare, and nothing of a trunk
    /// that fits.
    fn room_for_drafter(&self, load: Load, is_asked_for: bool) -> usize {
        let spare = self.spare_bytes(load, 1).unwrap_or(0);
        let beside_trunk = spare.checked_sub(self.rest_of_trunk_bytes()).unwrap_or(spare);
        if is_asked_for { spare } else { beside_trunk.min(spare / 4) }
    }

    fn rest_of_trunk_bytes(&self) -> usize {
        self.residency.streamed_bytes(0) - self.residency.least_bytes()
    }

    /// What is left beside the least of the trunk and no cache; `None` if even that does not fit.
    pub fn spare_bytes(&self, load: Load, rows: usize) -> Option<usize> {
        self.limit_bytes
            .checked_sub(self.bytes_without_cache(load, rows))
            .filter(|_| self.card_has_room(load, rows))
    }

    /// Whether the hard limit allows it: with no cache, and the least of the trunk.
    pub fn fits(&self, load: Load, rows: usize) -> bool {
        self.spare_bytes(load, rows).is_some()
    }

    /// What a token is expected to read, of the trunk and of the experts, beside passes of `rows`.
    pub fn token_read_bytes(&self, load: Load, rows: usize) -> f64 {
        let Split { kept, room, card_slots, .. } = self.split(load, rows);
        self.residency.streamed_bytes(kept) as f64
            + reading::missed_bytes(&self.config, room.slots + card_slots)
    }

    pub fn card_has_room(&self, load: Load, rows: usize) -> bool {
        self.card.as_ref().is_none_or(|card| card.spare_bytes(load, rows).is_some())
    }

    /// The widest pass that is worth its memory.
    pub fn usual_width(&self) -> usize {
        if self.card.is_some() { WIDEST_ON_CARD } else { WIDEST_PASS }
    }

    /// Whether requests should share a pass at this load. They may take the cache, but not push out a
    /// trunk that would fit: all of them would slow down.
    pub fn has_room_to_share(&self, load: Load, rows: usize) -> bool {
        let whole = self.rest_of_trunk_bytes();
        let trunk_fits = self.spare_bytes(Load::LEAST, rows).is_some_and(|spare| spare >= whole);
        self.spare_bytes(load.with(self.ceded_bytes), rows)
            .is_some_and(|spare| spare >= whole || !trunk_fits)
    }

    /// 0 if not even one row fits.
    pub fn widest_pass(&self, load: Load) -> usize {
        largest(self.usual_width(), |rows| self.spare_bytes(load, rows).is_some())
    }

    pub fn split(&self, load: Load, rows: usize) -> Split {
        let config = &self.config;
        let limit = self.limit_bytes - self.ceded_bytes;
        let free = limit.saturating_sub(self.bytes_without_cache(load, rows))
            + self.residency.least_bytes();
        let kept = self.residency.most_kept(free);
        let experts = (free - self.residency.bytes(kept)) / self.slot_bytes;
        let card_queue = self.card.as_ref().map_or(0, |card| card.queue(load, rows));
        let card_slots = self.card.as_ref().map_or(0, |card| card.slots(load, rows)) - card_queue;
        let mut room = Room::for_pass(config, experts, rows + load.drafts);
        room.ring += self.read_ahead_slots(load);
        room.slots = room.slots.min(config.expert_count() - card_slots);
        room.slots = room.slots.min(self.most_cache_bytes / self.slot_bytes);
        Split { kept, room, card_slots, card_queue }
    }

    /// A tower is gone before its sequence grows, so it does not shorten the context.
    pub fn summary(&self, load: Load) -> PlanSummary {
        PlanSummary {
            context: self.context(Load { tower_bytes: 0, ..load }),
            ..self.summary_of_pass(load, 1)
        }
    }

    /// Its `context` is that of the pass.
    pub fn summary_of_pass(&self, load: Load, rows: usize) -> PlanSummary {
        let Split { kept, room, card_slots, .. } = self.split(load, rows);
        PlanSummary {
            limit_bytes: self.limit_bytes,
            trunk_bytes: self.trunk_bytes,
            streamed_bytes: self.residency.streamed_bytes(kept),
            cache_slots: room.slots,
            cache_bytes: room.slots * self.slot_bytes,
            context: load.positions,
            card: self.card.as_ref().map(|card| CardSummary {
                limit_bytes: card.limit_bytes + card.profile.driver_bytes,
                trunk_bytes: card.trunk_bytes,
                cache_slots: card_slots,
            }),
        }
    }

    /// The longest that a sequence can grow, by which time the cache is gone and the trunk streams. The
    /// rest of `load` stays as it is.
    pub fn context(&self, load: Load) -> usize {
        let fits = |positions| {
            let load = Load { positions, states: 0, drafts: 0, ..load };
            self.least_bytes(load, 1) <= self.limit_bytes && self.card_has_room(load, 1)
        };
        largest(self.config.max_position_embeddings, fits)
    }
}

/// The largest number up to `most` that `fits`, which holds for all smaller ones too; else zero.
pub fn largest(most: usize, fits: impl Fn(usize) -> bool) -> usize {
    let mut low = 0;
    let mut high = most;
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
            (100 << 20) + Experts::least_bytes(&release_config(), 1),
            None,
        )
    }

    fn load(positions: usize) -> Load {
        Load::of(positions)
    }

    #[test]
    fn the_real_model_costs_what_its_shapes_say() {
        let plan = plan(128.0);
        let config = release_config();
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
    fn a_draft_keeps_2_mb_besides_its_row() {
        assert_eq!(footprint::draft_row_bytes(&release_config()), 69 * 7168 * 4 + 24 * 576 * 4);
    }

    #[test]
    fn the_cache_gives_way_to_a_wide_pass_and_a_long_context() {
        let plan = plan(128.0);
        let slots = |positions, rows| plan.split(load(positions), rows).room.slots;
        assert!(slots(10, 1) > 3500);
        assert!(slots(4096, 4096) + 100 < slots(4096, 1));
        assert!(slots(500_000, 1) + 1500 < slots(10, 1));
        assert_eq!(plan.context(Load::LEAST), 1 << 20);
    }

    #[test]
    fn the_trunk_comes_before_the_cache_and_streams_in_16_gb() {
        let streamed = |gigabytes| {
            let plan = plan(gigabytes);
            let Split { kept, room, .. } = plan.split(load(1000), 1);
            (plan.residency.streamed_bytes(kept) / 1_000_000_000, room.slots > 10)
        };
        assert_eq!([16.0, 32.0, 64.0].map(streamed), [(46, false), (30, false), (0, true)]);
        assert!(plan(16.0).context(Load::LEAST) > 100_000);
    }

    #[test]
    fn memory_that_others_take_is_given_up_and_taken_back() {
        let mut plan = plan(100.0);
        plan.headroom_bytes = 4_000_000_000;
        let mut slots_with = |usable_gigabytes: f64| {
            plan.heed_pressure((usable_gigabytes * 1e9) as usize);
            plan.split(load(1), 1).room.slots
        };
        let all = slots_with(104.0);
        assert_eq!(slots_with(103.0), all, "a flicker changes nothing");
        assert!((560..575).contains(&(all - slots_with(94.0))));
        assert_eq!([slots_with(1.0), slots_with(200.0)], [0, all]);
    }

    #[test]
    fn a_pass_narrows_as_the_context_fills() {
        let tight = plan(8.0);
        assert!((128..4000).contains(&tight.widest_pass(load(4000))));
        assert_eq!(tight.widest_pass(load(tight.context(Load::LEAST))), 1);
        assert_eq!(tight.widest_pass(load(tight.context(Load::LEAST) + 1)), 0);
    }

    #[test]
    fn a_drafter_takes_cache_but_neither_context_nor_a_trunk_that_fits() {
        let dspark = 2_600_000_000;
        let fits = |gigabytes, is_asked_for| {
            plan(gigabytes).room_for_drafter(load(1000), is_asked_for) >= dspark
        };
        assert_eq!(
            [8.0, 32.0, 62.0, 96.0].map(|gigabytes| fits(gigabytes, false)),
            [false, true, false, true]
        );
        assert!(fits(62.0, true));
        let mut tight = plan(16.0);
        let context = tight.context(Load::LEAST);
        let spare = tight.spare_bytes(load(1), 1).unwrap();
        tight.drafters.fixed = dspark;
        assert_eq!(
            (tight.context(Load::LEAST), tight.spare_bytes(load(1), 1)),
            (context, Some(spare - dspark))
        );
    }

    #[test]
    fn a_large_card_holds_states_that_the_host_then_need_not() {
        let config = release_config();
        let most = |card_gigabytes: u64| {
            let card = CardPlan::new(
                &config,
                Precision::Int8,
                Some(card_gigabytes * 1_000_000_000),
                1 << 40,
            );
            let plan = MemoryPlan::within(
                &config,
                Precision::Int8,
                16,
                96_000_000_000,
                1 << 30,
                card.ok(),
            );
            let job = |states: usize| Load {
                states,
                drafts: 7 * states,
                ..load(300).with((states - 1) * plan.sequence_bytes(300))
            };
            largest(1000, |states| plan.fits(job(states), states))
        };
        let [usual, large] = [80, 140].map(most);
        assert!((180..220).contains(&usual) && (270..320).contains(&large), "{usual} {large}");
    }

    #[test]
    fn requests_share_the_cache_but_not_a_trunk_that_fits() {
        let state = footprint::sequence_bytes(&release_config(), 1000);
        let most = |plan: MemoryPlan| {
            largest(1000, |more| plan.has_room_to_share(load(1000).with(more * state), 256))
        };
        assert!((4..10).contains(&most(plan(64.0))) && (12..20).contains(&most(plan(16.0))));
    }
}
