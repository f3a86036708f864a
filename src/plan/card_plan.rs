//! The card's memory. Its share of the trunk is fixed at the start. The rest is for work: a pass, the
//! sequences' states, and experts in whatever those two leave.

use anyhow::{Result, bail};

use super::load::{Load, WIDEST_PASS};
use crate::checkpoint::{Config, Pieces};
use crate::compute::{CardProfile, Precision, Widths};
use crate::model::footprint;
use crate::os::system::show_bytes;
use crate::store::trunk::Residency;

/// The trunk leaves room for one sequence of this length, beside a pass of the usual width.
const USUAL_POSITIONS: usize = 8192;
/// The pass that the trunk leaves room for if all passes score texts.
const SCORING_ROWS: usize = 16_384;
/// States leave room for up to so many drafts, besides those that a wide pass's memory would hold.
const RESERVED_DRAFTS: usize = 2048;
/// An expert crosses the bus in about the time that attention takes for so many rows.
const ROWS_PER_TRANSFER: usize = 16;
/// With so many choices for each expert, a pass needs nearly all.
const WIDE_CHOICES: usize = 8;

#[derive(Clone)]
pub struct CardPlan {
    pub profile: &'static CardProfile,
    config: Config,
    widths: Widths,
    /// The pass that the trunk leaves room for.
    usual_rows: usize,
    sequence_bytes: usize,
    position_bytes: usize,
    delta_bytes: usize,
    draft_bytes: usize,
    expert_bytes: usize,
    /// The most that the card may hold, without what the driver takes.
    pub limit_bytes: usize,
    pub residency: Residency,
    pub trunk_bytes: usize,
    drafter_bytes: usize,
    work_bytes: usize,
    /// States beyond this lie in the host's memory.
    pub state_bytes: usize,
    /// The KDA states that lie there now.
    pub spilled_delta_bytes: usize,
    /// What was free at the start, and the most that the card held when we last looked.
    free_bytes: usize,
    peak_bytes: usize,
    /// What is gone beyond that: gaps between allocations, tables for pinned memory, other programs.
    lost_bytes: usize,
}

impl CardPlan {
    /// `ceiling` is for all that the process takes on the card, of which `free_bytes` are still to
    /// be had.
    pub fn for_card(
        profile: &'static CardProfile,
        config: &Config,
        spine: Precision,
        ceiling: Option<u64>,
        free_bytes: usize,
    ) -> Result<Self> {
        Self::for_passes(profile, config, spine, ceiling, free_bytes, WIDEST_PASS)
    }

    fn for_passes(
        profile: &'static CardProfile,
        config: &Config,
        spine: Precision,
        ceiling: Option<u64>,
        free_bytes: usize,
        usual_rows: usize,
    ) -> Result<Self> {
        let CardProfile { driver_bytes, scratch_bytes, spill_bytes, .. } = *profile;
        (profile.check_shape)(footprint::kernel_shape(config))?;
        let allowed =
            ceiling.map_or(free_bytes, |ceiling| (ceiling as usize).saturating_sub(driver_bytes));
        if allowed > free_bytes {
            let free = show_bytes((free_bytes + driver_bytes) as u64);
            tracing::warn!(
                "--gpu-memory is more than the {free} that the card can spare; using that"
            );
        }
        let limit_bytes = allowed.min(free_bytes);
        let widths = footprint::widths(config);
        let without_card = Residency::new(config, spine, 0);
        // The head, routers and norms are always on the card.
        let own_bytes = footprint::trunk_bytes(config, spine) - without_card.streamed_bytes(0);
        // Any slot may serve as a staging buffer.
        let expert_bytes = (profile.transfer_bytes)(Pieces::new(config).expert_bytes());
        let fixed = own_bytes + profile.working_experts * expert_bytes;
        let least = scratch_bytes(&widths, 1, 1) + spill_bytes(&widths, 1, 0);
        if limit_bytes < fixed + least {
            let (cause, has) = if allowed < free_bytes {
                ("--gpu-memory allows", ceiling.unwrap_or(0))
            } else {
                ("the card can spare", (free_bytes + driver_bytes) as u64)
            };
            let needed = (driver_bytes + fixed + least).next_multiple_of(100_000_000);
            bail!(
                "this model needs {} of a card's memory, and {cause} {}",
                show_bytes(needed as u64),
                show_bytes(has)
            );
        }
        let rest = limit_bytes - fixed;
        let wide_pass = scratch_bytes(&widths, usual_rows, USUAL_POSITIONS)
            + spill_bytes(&widths, USUAL_POSITIONS, usize::MAX);
        let beside =
            |work: usize| Residency::new(config, spine, rest - work.min(rest / 3 * 2).max(least));
        let work = wide_pass + footprint::sequence_bytes(config, USUAL_POSITIONS);
        // Unless the whole trunk fits, a wide pass brings the rest of each layer over.
        let residency = beside(work + beside(work).layer_bytes);
        let work_bytes = rest - residency.card_bytes;
        let surplus = work_bytes.saturating_sub(work + residency.layer_bytes);
        let draft_room = (RESERVED_DRAFTS * footprint::draft_row_bytes(config)).min(surplus / 3);
        Ok(Self {
            profile,
            config: config.clone(),
            widths,
            usual_rows,
            sequence_bytes: footprint::sequence_bytes(config, 0),
            position_bytes: footprint::position_bytes(config),
            delta_bytes: footprint::delta_bytes(config),
            draft_bytes: footprint::draft_row_bytes(config),
            expert_bytes,
            limit_bytes,
            trunk_bytes: own_bytes + residency.card_bytes,
            drafter_bytes: 0,
            work_bytes,
            state_bytes: work_bytes.saturating_sub(wide_pass + residency.layer_bytes + draft_room),
            spilled_delta_bytes: 0,
            residency,
            free_bytes: 0,
            peak_bytes: 0,
            lost_bytes: 0,
        })
    }

    /// The plan for a card of the reference back end.
    #[cfg(test)]
    pub fn new(
        config: &Config,
        spine: Precision,
        ceiling: Option<u64>,
        free_bytes: usize,
    ) -> Result<Self> {
        Self::for_card(CardProfile::REFERENCE, config, spine, ceiling, free_bytes)
    }

    /// The plan for the same card once a drafter has taken `bytes` of it.
    pub fn beside_drafter(&self, spine: Precision, bytes: usize) -> Result<Self> {
        self.divided_again(spine, self.drafter_bytes + bytes, self.usual_rows)
    }

    /// The plan for the same card if all passes score texts. They hold no states, and a gigabyte carries
    /// 1,900 more rows through a sweep, while a gigabyte of trunk saves only its copy.
    pub fn for_scoring(&self, spine: Precision) -> Result<Self> {
        self.divided_again(spine, self.drafter_bytes, SCORING_ROWS)
    }

    fn divided_again(
        &self,
        spine: Precision,
        drafter_bytes: usize,
        usual_rows: usize,
    ) -> Result<Self> {
        let room = self.limit_bytes.saturating_sub(drafter_bytes);
        Ok(Self {
            limit_bytes: self.limit_bytes,
            drafter_bytes,
            free_bytes: self.free_bytes,
            ..Self::for_passes(self.profile, &self.config, spine, None, room, usual_rows)?
        })
    }

    /// The part of `load` that the card holds, and the host therefore does not. A KDA state stays where it
    /// was made, and histories may have taken any of the room.
    pub fn held_bytes(&self, load: Load) -> usize {
        let deltas = load.states * self.delta_bytes;
        let histories = self.load_bytes(load).saturating_sub(deltas);
        let room = CardProfile::delta_room(self.state_bytes)
            .min(self.state_bytes.saturating_sub(histories));
        // The last state may fit in part, and is not counted.
        room.saturating_sub(self.delta_bytes).min(deltas.saturating_sub(self.spilled_delta_bytes))
    }

    /// The KDA states of `load` that the card has no room for.
    pub fn spilled_bytes(&self, load: Load) -> usize {
        (load.states * self.delta_bytes).saturating_sub(self.held_bytes(load) + self.delta_bytes)
    }

    fn load_bytes(&self, load: Load) -> usize {
        self.sequence_bytes + load.positions * self.position_bytes + load.other_bytes
    }

    /// `free_bytes` is what the card has before anything is loaded.
    pub fn start_from(&mut self, free_bytes: usize) {
        self.free_bytes = free_bytes;
    }

    /// Measures what is lost, whenever the card has held more than before. The cache pays for it.
    /// Returns whether it has grown.
    pub fn measure_losses(
        &mut self,
        peak_bytes: usize,
        free_bytes: impl FnOnce() -> Option<usize>,
    ) -> bool {
        if peak_bytes == std::mem::replace(&mut self.peak_bytes, peak_bytes) {
            return false;
        }
        let taken = free_bytes().map_or(0, |free| self.free_bytes.saturating_sub(free));
        let before = self.lost_bytes;
        self.lost_bytes = before.max(taken.saturating_sub(peak_bytes));
        self.lost_bytes > before
    }

    #[cfg(test)]
    pub fn ignore_losses(&mut self) {
        self.free_bytes = 0;
    }

    /// What a pass leaves for experts; `None` if it does not fit.
    pub fn spare_bytes(&self, load: Load, rows: usize) -> Option<usize> {
        let states = self.load_bytes(load);
        let rows = rows + load.drafts;
        let draft_bytes =
            load.drafts * self.draft_bytes + footprint::draft_copy_bytes(&self.config, load.drafts);
        let spill = if states > self.state_bytes {
            (self.profile.spill_bytes)(&self.widths, load.positions, load.other_bytes)
        } else {
            0
        };
        let layer_copies = if self.profile.cpu_keeps_up(rows + load.drafts) {
            0
        } else {
            self.residency.layer_bytes
        };
        let scratch = (self.profile.scratch_bytes)(&self.widths, rows, load.positions)
            + draft_bytes
            + load.tower_bytes;
        self.work_bytes.checked_sub(states.min(self.state_bytes) + spill + layer_copies + scratch)
    }

    pub fn slots(&self, load: Load, rows: usize) -> usize {
        let slots = self.spare_bytes(load, rows).unwrap_or(0).saturating_sub(self.lost_bytes)
            / self.expert_bytes;
        slots.min(self.config.expert_count())
    }

    /// How many of those slots take the next layer's experts during its attention. In a wide pass that saves
    /// far more than the cache's few hits.
    pub fn queue(&self, load: Load, rows: usize) -> usize {
        let slots = self.slots(load, rows);
        let all_rows = rows + load.drafts;
        let Config { num_experts, num_experts_per_token, .. } = self.config;
        let is_wide = all_rows * num_experts_per_token >= WIDE_CHOICES * num_experts;
        if !is_wide || slots == self.config.expert_count() {
            return 0;
        }
        (all_rows / ROWS_PER_TRANSFER).min(num_experts).min(slots)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::fixtures::release_config;

    fn plan(gigabytes: u64) -> Result<CardPlan> {
        CardPlan::new(&release_config(), Precision::Int8, Some(gigabytes * 1_000_000_000), 1 << 40)
    }

    fn load(positions: usize) -> Load {
        Load::of(positions)
    }

    #[test]
    fn any_card_from_16_gb_takes_a_wide_pass_and_the_whole_context() {
        for (gigabytes, trunk) in [(16, 9), (24, 17), (32, 25), (68, 60)] {
            let plan = plan(gigabytes).unwrap();
            assert_eq!((plan.trunk_bytes as f64 / 1e9).round() as u64, trunk, "{gigabytes}");
            assert!(
                plan.spare_bytes(load(4096).with(1 << 32), 4096).is_some()
                    && plan.spare_bytes(load(1 << 20), 16).is_some()
            );
            assert!(plan.slots(load(100), 1) > plan.slots(load(4096), 4096) + 100);
        }
        assert!(plan(80).unwrap().spare_bytes(load(16_384), 16_384).is_some());
    }

    #[test]
    fn scoring_trades_trunk_for_rows_and_a_wide_pass_its_cache_for_a_queue() {
        let usual = plan(24).unwrap();
        let scoring = usual.for_scoring(Precision::Int8).unwrap();
        let fits = |plan: &CardPlan| plan.spare_bytes(load(300), SCORING_ROWS).is_some();
        assert!(fits(&scoring) && !fits(&usual) && scoring.limit_bytes == usual.limit_bytes);
        let large = plan(80).unwrap();
        assert_eq!(large.for_scoring(Precision::Int8).unwrap().trunk_bytes, large.trunk_bytes);
        assert_eq!([1, 128, 4096].map(|rows| large.queue(load(300), rows)), [0, 0, 256]);
        assert_eq!(large.queue(load(300), 16_384), large.slots(load(300), 16_384));
    }

    #[test]
    fn too_small_a_card_is_refused_with_a_figure_that_is_enough() {
        let message = plan(2).err().unwrap().to_string();
        let needed: f64 = message.split(' ').nth(3).unwrap().parse().unwrap();
        assert!(
            CardPlan::new(&release_config(), Precision::Int8, Some((needed * 1e9) as u64), 1 << 40)
                .is_ok(),
            "{message}"
        );
    }
}
