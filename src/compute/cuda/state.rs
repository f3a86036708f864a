//! What a sequence remembers, on the card or spilled to the host.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use super::driver::Driver;
use super::memory::Memory;
use super::rows::Rows;
use crate::compute::SEGMENT_ENTRIES;

pub struct DeltaState(pub(super) Memory);

impl Clone for DeltaState {
    fn clone(&self) -> Self {
        let mut copy = Self(Memory::for_delta(&self.0.driver, self.0.float_count()));
        copy.clone_from(self);
        copy
    }

    fn clone_from(&mut self, source: &Self) {
        assert_eq!(self.0.bytes, source.0.bytes);
        let count = source.0.float_count();
        source.0.reading(0..count, |from| self.0.copy_from(from, count));
    }
}

/// A sequence's entries in one attention layer, shared between forks without a copy.
#[derive(Clone, Default)]
pub struct History {
    pub(super) segments: Vec<Segment>,
    pub(super) width: usize,
    /// Whether further entries are scratch memory.
    pub(super) is_scratch: bool,
}

#[derive(Clone)]
pub(super) struct Segment {
    pub positions: Range<usize>,
    pub memory: Arc<Memory>,
}

impl History {
    pub(super) fn positions(&self) -> usize {
        self.segments.last().map_or(0, |last| last.positions.end)
    }

    /// The address of an entry that is on the card.
    pub(super) fn entry(&self, position: usize) -> u64 {
        let place = self.segments.partition_point(|segment| segment.positions.end <= position);
        let Segment { positions, memory } = &self.segments[place];
        assert!(!memory.is_spilled());
        memory.at((position - positions.start) * self.width)
    }

    /// Appends `rows` of all `parts`, end to end. A segment that a fork shares is never written again.
    pub(super) fn append(&mut self, driver: &Arc<Driver>, parts: &[&Rows], mut rows: Range<usize>) {
        self.width = parts.iter().map(|part| part.width).sum();
        while !rows.is_empty() {
            let own = self.segments.last().filter(|last| Arc::strong_count(&last.memory) == 1);
            let (capacity, used) = own
                .map_or((0, 0), |own| (own.memory.float_count() / self.width, own.positions.len()));
            if capacity == used {
                let memory = if self.is_scratch {
                    Memory::floats(driver, rows.len() * self.width)
                } else {
                    Memory::for_history(driver, rows.len().max(SEGMENT_ENTRIES) * self.width)
                };
                let end = self.positions();
                self.segments.push(Segment { positions: end..end, memory: Arc::new(memory) });
                continue;
            }
            let count = rows.len().min(capacity - used);
            let last = self.segments.len() - 1;
            let last = &mut self.segments[last];
            last.memory.updating(used * self.width..(used + count) * self.width, |mut to| {
                for part in parts {
                    let from = (part.row(rows.start), part.width);
                    driver.copy_rows(from, (to, self.width), count, part.width);
                    to += (part.width * size_of::<f32>()) as u64;
                }
            });
            last.positions.end += count;
            rows.start += count;
        }
    }

    pub(super) fn truncate(&mut self, positions: usize) {
        self.segments
            .truncate(self.segments.partition_point(|segment| segment.positions.start < positions));
        if let Some(last) = self.segments.last_mut() {
            last.positions.end = last.positions.end.min(positions);
        }
    }

    /// A row for each.
    pub(super) fn entries(&self, driver: &Arc<Driver>, positions: Range<usize>) -> Memory {
        let out = Memory::floats(driver, positions.len() * self.width);
        for Segment { positions: held, memory } in &self.segments {
            let both = held.start.max(positions.start)..held.end.min(positions.end);
            if both.is_empty() {
                continue;
            }
            let floats =
                (both.start - held.start) * self.width..(both.end - held.start) * self.width;
            let to = (out.at((both.start - positions.start) * self.width), self.width);
            memory.reading(floats, |from| {
                driver.copy_rows((from, self.width), to, both.len(), self.width);
            });
        }
        out
    }

    pub(super) fn distinct_entries<'a>(histories: impl Iterator<Item = &'a Self>) -> usize {
        let mut seen = HashSet::new();
        let entries = |history: &Self| -> usize {
            // Once a segment has been seen, so have all before it.
            let newest_first = history.segments.iter().rev();
            let unseen =
                newest_first.take_while(|segment| seen.insert(Arc::as_ptr(&segment.memory)));
            unseen.map(|segment| segment.positions.len()).sum()
        };
        histories.map(entries).sum()
    }
}
