//! Admission and preemption: which streams memory has room for.

use std::collections::HashMap;

use super::budget::Reserve;
use super::lanes::Lane;
use super::orders::Order;
use super::stream::{Class, Rank, Stream, TaskId};
use super::{Scheduler, Sharing};
use crate::plan::memory::MemoryPlan;

/// Of each class.
pub const MOST_STREAMS: usize = 512;
/// A further interactive stream is admitted only if a pass of this many rows still fits.
pub const DECENT_PASS: usize = 256;
/// The same for a job...
const BULK_PASS: usize = 1024;
/// ...and if each of its sequences can grow by up to this many positions, since preemption wastes work.
const BULK_GROWTH: usize = 1024;
/// Each also gets room for so many drafts, which yield far more than the sequences that they keep out.
const BULK_DRAFTS: usize = 3;
/// So many people get a first stream each, even if that pushes some of the trunk out of memory.
const GUARANTEED_TASKS: usize = 4;

impl Scheduler {
    /// Preempts streams that have outgrown memory. Returns false if the one that has to go is in a pass.
    pub(super) fn relieve(&mut self, memory: &MemoryPlan) -> bool {
        while !self.fits(memory) {
            if let Some(lane) = Lane::ALL.into_iter().find(|&lane| self.is_stalled(lane)) {
                self.drop_pass(lane);
                self.retire();
                continue;
            }
            if self.active.len() <= 1 {
                // The context's limit leaves room for one stream alone.
                self.cache.orders.push(Order::UnloadDrafters);
                break;
            }
            if !self.preempt_last() {
                return false;
            }
        }
        true
    }

    /// Sends the stream of the highest rank back to wait, unless it is in a pass.
    fn preempt_last(&mut self) -> bool {
        let places = 0..self.active.len();
        let last = places.max_by_key(|&place| self.active[place].rank());
        let Some(place) = last.filter(|&place| self.active[place].is_ready()) else { return false };
        let mut stream = self.active.remove(place);
        if let Some(state) = stream.state.take() {
            let ids = &stream.ids[..stream.processed];
            self.cache.keep(&mut self.states, state, ids, stream.origin());
        }
        self.send_back(stream);
        true
    }

    /// Lets a stream that has given up its state wait again.
    pub(super) fn send_back(&mut self, mut stream: Stream) {
        stream.rewind();
        stream.kept_drafts = 0;
        self.enqueue(stream);
    }

    pub(super) fn admit(&mut self, memory: &MemoryPlan) {
        let bulk_may_join = self.admit_interactive(memory);
        if bulk_may_join && self.passes[Lane::Bulk].is_none() {
            self.admit_bulk(memory);
        }
        self.active.sort_by_key(|stream| stream.id);
    }

    fn has_place(&self, class: Class) -> bool {
        let count = self.active.iter().filter(|stream| stream.class == class).count();
        count < MOST_STREAMS.min(self.settings.most_rows)
    }

    /// Tasks take turns, so that one with many choices keeps nobody out. Returns false while a person
    /// waits for memory that bulk streams are to give up.
    fn admit_interactive(&mut self, memory: &MemoryPlan) -> bool {
        while !self.waiting_interactive.is_empty() && self.has_place(Class::Interactive) {
            let mut streams_of = HashMap::<TaskId, usize>::new();
            let is_live = |stream: &&Stream| stream.class == Class::Interactive && !stream.is_over;
            for stream in self.active.iter().filter(is_live) {
                *streams_of.entry(stream.task).or_default() += 1;
            }
            let turn = |&place: &usize| streams_of.get(&self.waiting_interactive[place].task);
            let place = (0..self.waiting_interactive.len()).min_by_key(turn).expect("some wait");
            let mut stream = self.waiting_interactive.remove(place).expect("it is there");
            let is_guaranteed = !stream.is_extra_choice()
                && !streams_of.contains_key(&stream.task)
                && streams_of.len() < GUARANTEED_TASKS;
            let id = stream.id;
            let rank = stream.rank();
            stream.lane = self.lane_for(&stream);
            self.active.push(stream);

            let has_claim =
                streams_of.is_empty() || is_guaranteed || self.has_room_to_share(memory);
            let is_owed_room = has_claim && self.would_fit_without_ranks_above(memory, rank);
            while is_owed_room
                && !self.fits(memory)
                && self.has_rank_above(rank)
                && self.preempt_last()
            {}
            if has_claim && (self.active.len() == 1 || self.fits(memory)) {
                continue;
            }
            let place = self.place_of(id);
            let stream = self.active.remove(place);
            self.enqueue(stream);
            return !is_owed_room;
        }
        true
    }

    fn has_rank_above(&self, rank: Rank) -> bool {
        self.active.iter().any(|stream| stream.rank() > rank)
    }

    fn would_fit_without_ranks_above(&self, memory: &MemoryPlan, rank: Rank) -> bool {
        let staying = || self.active.iter().filter(|stream| stream.rank() <= rank);
        let rows = memory.rows_together(self.least_rows(staying()).as_slice());
        staying().count() == 1 || memory.fits(self.load_of(memory, staying(), Vec::new()), rows)
    }

    fn unprocessed_rows(&self, class: Class) -> usize {
        let streams = self.active.iter().filter(|stream| stream.class == class);
        streams.map(|stream| stream.unprocessed() + stream.text_rows()).sum()
    }

    /// People may take the expert cache, but not the trunk's memory, nor the last that a job could have.
    fn has_room_to_share(&self, memory: &MemoryPlan) -> bool {
        let interactive = || self.active.iter().filter(|stream| stream.class == Class::Interactive);
        let wanted_rows = self.unprocessed_rows(Class::Interactive).min(DECENT_PASS);
        let rows = wanted_rows.max(interactive().count());
        let first_bulk = self.waiting_bulk.front().filter(|_| !self.has_active(Class::Bulk));
        let with_job = self.load_of(memory, interactive().chain(first_bulk), Vec::new());
        memory.has_room_to_share(self.needed_by(memory, Class::Interactive), rows)
            && (first_bulk.is_none() || memory.fits(with_job, memory.rows_together(&[rows, 1])))
    }

    fn admit_bulk(&mut self, memory: &MemoryPlan) {
        if self.waiting_bulk.is_empty() {
            return;
        }
        let reserve = (self.settings.sharing == Sharing::Shared).then(|| Reserve::new(memory));
        while self.has_place(Class::Bulk)
            && let Some(stream) = self.waiting_bulk.pop_front()
        {
            let is_first = !self.has_active(Class::Bulk);
            self.active.push(stream);
            let has_claim = is_first || self.has_room_for_job(memory, reserve.as_ref());
            if !(has_claim && (self.active.len() == 1 || self.fits(memory))) {
                self.waiting_bulk.push_front(self.active.pop().expect("it was just added"));
                break;
            }
        }
    }

    /// Alone, a job may push out the trunk: a further sequence then adds its own size to each pass's
    /// reads, which is far less than the experts that it gets for nothing.
    fn has_room_for_job(&self, memory: &MemoryPlan, reserve: Option<&Reserve>) -> bool {
        let bulk = || self.active.iter().filter(|stream| stream.class == Class::Bulk);
        let growth: usize = bulk().map(|stream| stream.room_to_grow().min(BULK_GROWTH)).sum();
        // Two more states: one for a common beginning, and one to save it.
        let more_bytes = growth * memory.position_bytes + 2 * memory.state_bytes;
        let mut load = self.needed_by(memory, Class::Bulk).with(more_bytes);
        // The drafts of the last pass take whatever was spare, and give way to a further sequence.
        let drafts = bulk().map(|stream| stream.room_to_grow().min(BULK_DRAFTS)).sum();
        load.drafts = if self.settings.has_drafts { drafts } else { 0 };
        let least_rows = bulk().map(Stream::least_rows).sum();
        let rows = self.unprocessed_rows(Class::Bulk).min(BULK_PASS).max(least_rows);
        memory.fits(load.with(memory.ceded_bytes()), rows)
            && reserve.is_none_or(|reserve| reserve.is_fast_beside(memory, load, rows))
    }
}
