//! What the streams take of memory, and how much of it the prefix cache and the drafts may have.

use std::sync::Arc;

use super::lanes::{ByLane, Lane};
use super::states::StateId;
use super::stream::{Class, Stream};
use super::{Scheduler, Sharing};
use crate::pictures::Digest;
use crate::plan::load::{DEEPEST, Load};
use crate::plan::memory::{MemoryPlan, largest};

/// Saved states in memory, whatever their size: each is compared with every prompt.
const MOST_CACHED: usize = 64;
/// Memory that drafts have needed is held for this many passes. Taking and giving it at each would
/// empty the expert cache's slots and reload the trunk's matrices each time.
const HOLD_PASSES: usize = 64;
/// What a shared engine keeps free for a conversation that may begin at any time.
const RESERVED_STATES: usize = 4;
const RESERVED_POSITIONS: usize = 16_384;
const RESERVED_ROWS: usize = 1024;
/// The least of its speed that a conversation's reads keep, when a job has taken memory from them.
const LEAST_READING_SPEED: f64 = 0.7;
/// Nobody notices so many more bytes a token.
const NEGLIGIBLE_READ_BYTES: f64 = 200e6;

#[derive(Default)]
pub struct DraftHold {
    drafts: usize,
    /// The most that a pass has had since `drafts` last fell, and how many passes there have been.
    needed: usize,
    passes: usize,
}

impl DraftHold {
    pub fn count_pass(&mut self) {
        self.passes += 1;
        if self.passes.is_multiple_of(HOLD_PASSES) {
            self.drafts = std::mem::take(&mut self.needed);
        }
    }

    fn raise(&mut self, drafts: usize) {
        self.needed = self.needed.max(drafts);
        self.drafts = self.drafts.max(drafts);
    }
}

/// The memory that is kept for people while other work runs.
pub struct Reserve {
    bytes: usize,
    rows: usize,
    most_token_bytes: f64,
}

impl Reserve {
    pub fn new(memory: &MemoryPlan) -> Self {
        let wanted =
            RESERVED_STATES * memory.state_bytes + RESERVED_POSITIONS * memory.position_bytes;
        let alone = memory.token_read_bytes(Load::LEAST.with(memory.state_bytes), 1);
        Self {
            bytes: wanted.min(memory.spare_bytes(Load::LEAST, 1).unwrap_or(0) / 4),
            rows: RESERVED_ROWS.min(memory.widest_pass(Load::LEAST) / 4),
            most_token_bytes: (alone / LEAST_READING_SPEED).max(alone + NEGLIGIBLE_READ_BYTES),
        }
    }

    /// Whether a conversation could start at once beside `load` and passes of `rows`.
    pub fn fits_beside(&self, memory: &MemoryPlan, load: Load, rows: usize) -> bool {
        memory.fits(load.with(self.bytes), memory.rows_together(&[rows, self.rows, 1]))
    }

    /// Whether it would also keep its speed.
    pub fn is_fast_beside(&self, memory: &MemoryPlan, load: Load, rows: usize) -> bool {
        let with_conversation = load.with(2 * memory.state_bytes);
        let token_bytes =
            memory.token_read_bytes(with_conversation, memory.rows_together(&[rows, 1]));
        token_bytes <= self.most_token_bytes && self.fits_beside(memory, load, rows)
    }
}

impl Scheduler {
    /// What some streams will hold once all their ids are processed, together with some cached states.
    pub(super) fn load_of<'a>(
        &self,
        memory: &MemoryPlan,
        streams: impl Iterator<Item = &'a Stream>,
        mut states: Vec<StateId>,
    ) -> Load {
        let mut bytes = 0;
        let mut longest = 0;
        let mut positions = 0;
        let mut unmade_states = 0;
        // A pass frees the kept inputs of the last one's drafts as it makes its own.
        let mut drafts = ByLane::<[usize; 2]>::default();
        let mut idle_drafts = 0;
        // Each lane takes one picture at a time through the tower.
        let mut unseen = ByLane::<Vec<_>>::default();
        for stream in streams {
            states.extend(stream.state);
            if let Some(in_flight) = &stream.in_flight {
                states.extend(&in_flight.cuts);
                bytes += in_flight.other_bytes;
                drafts[stream.lane][0] += stream.kept_drafts;
                drafts[stream.lane][1] += in_flight.drafts;
            } else {
                idle_drafts += stream.kept_drafts;
            }
            unmade_states += usize::from(stream.state.is_none());
            bytes += stream.unprocessed() * memory.position_bytes;
            bytes += stream.choice().map_or(0, |choice| choice.result_bytes);
            for picture in stream.pictures_ahead() {
                bytes += picture.embedding_bytes;
                unseen[stream.lane]
                    .extend((picture.rows.start >= stream.embedded).then_some(picture));
            }
            longest = longest.max(stream.reach());
            positions += stream.reach();
        }
        let held = self.states.holding(states.into_iter());
        let states = held.states + unmade_states;
        bytes += states * memory.state_bytes + held.positions * memory.position_bytes;
        let drafter_bytes = (positions - longest) * memory.drafters.per_position;
        let other_bytes = bytes.saturating_sub(memory.sequence_bytes(longest)) + drafter_bytes;
        let drafts = idle_drafts + drafts.values().map(|&[kept, new]| kept.max(new)).sum::<usize>();
        let load = Load { positions: longest, other_bytes, states, drafts, tower_bytes: 0 };
        unseen.values().fold(load, |load, pictures| load.with_tower(pictures.iter().copied()))
    }

    /// The pictures whose embeddings [`Self::demand`] counts.
    pub fn pictures_ahead(&self) -> impl Iterator<Item = Digest> {
        self.active.iter().flat_map(Stream::pictures_ahead).map(|picture| picture.digest)
    }

    /// The cached states that passes have yet to copy.
    pub(super) fn sources(&self) -> Vec<StateId> {
        let in_flight = self.active.iter().filter_map(|stream| stream.in_flight.as_ref());
        let mut sources = Vec::from_iter(in_flight.filter_map(|in_flight| in_flight.source));
        sources.sort_unstable();
        sources.dedup();
        sources
    }

    /// All that cannot be evicted.
    pub(super) fn needed(&self, memory: &MemoryPlan) -> Load {
        self.load_of(memory, self.active.iter(), self.sources())
    }

    pub(super) fn needed_by(&self, memory: &MemoryPlan, class: Class) -> Load {
        self.load_of(memory, self.active.iter().filter(|stream| stream.class == class), Vec::new())
    }

    fn held(&self, memory: &MemoryPlan) -> Load {
        let cached = self.cache.in_memory.iter().map(|cached| cached.state).collect();
        self.load_of(memory, self.active.iter(), cached)
    }

    /// For each lane: the rows of its pass, or else the fewest with which its next could start.
    pub(super) fn least_rows<'a>(
        &self,
        streams: impl Iterator<Item = &'a Stream>,
    ) -> ByLane<usize> {
        let mut rows = ByLane::<usize>::default();
        for stream in streams {
            rows[stream.lane] = match &self.passes[stream.lane] {
                Some(pass) if stream.in_flight.is_some() => rows[stream.lane].max(pass.plan.rows),
                _ => rows[stream.lane] + stream.least_rows(),
            };
        }
        rows
    }

    /// Whether the hard limit has room for every active stream to get on.
    pub(super) fn fits(&self, memory: &MemoryPlan) -> bool {
        let rows = self.least_rows(self.active.iter());
        memory.fits(self.needed(memory), memory.rows_together(rows.as_slice()))
    }

    fn rows_in_flight(&self, memory: &MemoryPlan) -> usize {
        let rows =
            ByLane::from_fn(|lane| self.passes[lane].as_ref().map_or(0, |pass| pass.plan.rows));
        memory.rows_together(rows.as_slice()).max(1)
    }

    /// What memory is to be divided for: the load, and the rows in flight.
    pub fn demand(&self, memory: &MemoryPlan) -> (Load, usize) {
        let load = self.held(memory);
        let rows = self.rows_in_flight(memory);
        let with = |more: usize| Load { drafts: load.drafts + more, ..load };
        let idle_hold = self.draft_hold.drafts.saturating_sub(load.drafts);
        (with(largest(idle_hold, |more| memory.fits(with(more), rows))), rows)
    }

    /// Cached states get a small share of what is spare; with a disk behind them, a very small one.
    /// Returns whether those that must stay fit beside the passes in flight.
    pub(super) fn shrink_cache(&mut self, memory: &MemoryPlan) -> bool {
        let sources = self.sources();
        let needed = self.needed(memory);
        let rows = self.rows_in_flight(memory);
        let spare = memory.spare_bytes(needed, rows).unwrap_or(0);
        let has_disk = self.cache.has_disk();
        let share = if has_disk { (spare / 8).min(4 * memory.state_bytes) } else { spare / 8 };
        // Without a disk, the newest is the conversation itself. In a job, it is what all items begin with.
        let newest_is_vital = !has_disk || self.has_active(Class::Bulk);
        loop {
            let count = self.cache.in_memory.len();
            let held = self.held(memory);
            let bytes = held.other_bytes.saturating_sub(needed.other_bytes);
            let allowed = if count == 1 && newest_is_vital { spare } else { share };
            let is_small = count <= MOST_CACHED && bytes <= allowed;
            if is_small || !self.cache.evict(&mut self.states, &sources) {
                return count == 0 || memory.fits(held, rows);
            }
        }
    }

    /// The most drafts that the lane's pass may carry. They take up to half of what is spare on the host,
    /// and leave a conversation its room.
    pub fn room_for_drafts(&self, memory: &MemoryPlan, lane: Lane) -> usize {
        let own_rows = self.pass(lane).plan.rows;
        let is_inside = |stream: &&Stream| stream.lane == lane && stream.in_flight.is_some();
        let kept: usize =
            self.active.iter().filter(is_inside).map(|stream| stream.kept_drafts).sum();
        let with = |load: Load, drafts: usize| Load { drafts: load.drafts - kept + drafts, ..load };
        let load = self.held(memory);
        let rows = self.rows_in_flight(memory);
        let least_spare = memory.spare_bytes(with(load, 0), rows).unwrap_or(0) / 2;
        let is_job = lane == Lane::Bulk;
        let reserve = (self.settings.sharing == Sharing::Shared).then(|| Reserve::new(memory));
        let job = self.needed_by(memory, Class::Bulk);
        largest(self.width(memory, lane, false, 0).saturating_sub(own_rows), |drafts| {
            let spares_people = |reserve: &Reserve| {
                if is_job {
                    reserve.is_fast_beside(memory, with(job, drafts), own_rows)
                } else {
                    drafts <= DEEPEST || reserve.fits_beside(memory, with(load, drafts), rows)
                }
            };
            memory.spare_bytes(with(load, drafts), rows).is_some_and(|spare| spare >= least_spare)
                && reserve.as_ref().is_none_or(spares_people)
        })
    }

    /// `drafts` has the count for each span.
    pub fn record_drafts(&mut self, lane: Lane, drafts: impl Iterator<Item = usize>) {
        let plan = Arc::clone(&self.pass(lane).plan);
        for (span, count) in plan.spans.iter().zip(drafts) {
            let place = self.place_of(span.stream);
            self.active[place].in_flight.as_mut().expect("it is in the pass").drafts += count;
            self.pass_mut(lane).drafts += count;
        }
        self.draft_hold.raise(self.pass(lane).drafts);
    }

    /// Counts memory that the pass in flight holds for the active stream at `place`.
    pub(super) fn hold_for(&mut self, place: usize, bytes: usize) {
        self.active[place].in_flight.as_mut().expect("it is in the pass").other_bytes += bytes;
    }
}
