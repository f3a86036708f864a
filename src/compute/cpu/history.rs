//! A sequence's entries in one attention layer, shared between forks without a copy.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use crate::compute::SEGMENT_ENTRIES;

#[derive(Clone, Default)]
pub struct History {
    segments: Vec<Segment>,
    positions: usize,
    width: usize,
}

#[derive(Clone)]
struct Segment {
    first_position: usize,
    values: Arc<Vec<f32>>,
}

impl History {
    /// Appends the entry that `parts` make end to end. A segment that a fork shares is never
    /// written again: a new one starts after it.
    pub(super) fn push(&mut self, parts: &[&[f32]]) {
        self.width = parts.iter().map(|part| part.len()).sum();
        let open = self.segments.last_mut().and_then(|last| Arc::get_mut(&mut last.values));
        match open.filter(|values| values.len() < SEGMENT_ENTRIES * self.width) {
            Some(values) => {
                for part in parts {
                    values.extend_from_slice(part);
                }
            }
            None => self
                .segments
                .push(Segment { first_position: self.positions, values: Arc::new(parts.concat()) }),
        }
        self.positions += 1;
    }

    /// Makes room for `count` more entries in the last segment, so that it need not grow by doubling.
    pub(super) fn reserve(&mut self, count: usize) {
        if let Some(values) =
            self.segments.last_mut().and_then(|last| Arc::get_mut(&mut last.values))
        {
            let room = (SEGMENT_ENTRIES * self.width).saturating_sub(values.len());
            values.reserve(room.min(count * self.width));
        }
    }

    /// Appends entries of `width` values.
    pub fn extend(&mut self, values: &[f32], width: usize) {
        for entry in values.chunks_exact(width) {
            self.push(&[entry]);
        }
    }

    pub(super) fn truncate(&mut self, positions: usize) {
        if positions >= self.positions {
            return;
        }
        self.segments
            .truncate(self.segments.partition_point(|segment| segment.first_position < positions));
        if let Some(Segment { first_position, values }) = self.segments.last_mut() {
            let kept = (positions - *first_position) * self.width;
            if kept < values.len() {
                Arc::make_mut(values).truncate(kept);
            }
        }
        self.positions = positions;
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &[f32]> {
        self.segments.iter().flat_map(|segment| segment.values.chunks_exact(self.width))
    }

    /// End to end.
    pub fn entries(&self, positions: Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; positions.len() * self.width];
        self.copy_to(positions, &mut values);
        values
    }

    pub(super) fn distinct_entries<'a>(histories: impl Iterator<Item = &'a Self>) -> usize {
        let mut seen = HashSet::new();
        let entries = |history: &Self| -> usize {
            // Once a segment has been seen, so have all before it.
            let unseen = history
                .segments
                .iter()
                .rev()
                .take_while(|segment| seen.insert(Arc::as_ptr(&segment.values)));
            unseen.map(|segment| segment.values.len() / history.width).sum()
        };
        histories.map(entries).sum()
    }

    /// Copies the entries at `positions`, which ascend, to the start of `out`.
    pub(super) fn copy_to(&self, positions: impl Iterator<Item = usize>, out: &mut [f32]) {
        let mut rest = &self.segments[..];
        for (position, out) in positions.zip(out.chunks_exact_mut(self.width)) {
            if rest.get(1).is_some_and(|next| next.first_position <= position) {
                rest =
                    &rest[rest.partition_point(|segment| segment.first_position <= position) - 1..];
            }
            let offset = (position - rest[0].first_position) * self.width;
            out.copy_from_slice(&rest[0].values[offset..][..self.width]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push_all(history: &mut History, values: std::ops::Range<u16>) {
        for value in values {
            history.push(&[&[value.into()], &[0.5]]);
        }
    }

    fn firsts(history: &History, positions: &[usize]) -> Vec<f32> {
        let mut out = vec![0.0; 2 * positions.len()];
        history.copy_to(positions.iter().copied(), &mut out);
        out.into_iter().step_by(2).collect()
    }

    #[test]
    fn forks_share_their_past_and_not_their_future() {
        let mut parent = History::default();
        push_all(&mut parent, 0..150);
        let mut child = parent.clone();
        push_all(&mut parent, 150..160);
        push_all(&mut child, 1000..1100);

        assert_eq!(firsts(&parent, &[0, 64, 149, 150, 159]), [0.0, 64.0, 149.0, 150.0, 159.0]);
        assert_eq!(firsts(&child, &[63, 149, 150, 249]), [63.0, 149.0, 1000.0, 1099.0]);
        let shared = parent
            .segments
            .iter()
            .zip(&child.segments)
            .filter(|(a, b)| Arc::ptr_eq(&a.values, &b.values));
        assert_eq!(shared.map(|(segment, _)| segment.values.len() / 2).sum::<usize>(), 150);
        assert_eq!(History::distinct_entries([&parent, &child].into_iter()), 260);
    }

    #[test]
    fn a_history_goes_on_from_any_cut_and_its_fork_keeps_all() {
        for cut in [0_u16, 1, 63, 64, 65, 149, 150] {
            let mut history = History::default();
            push_all(&mut history, 0..150);
            let fork = history.clone();
            history.truncate(cut.into());
            push_all(&mut history, 1000..1070);
            let all = Vec::from_iter(0..history.positions);
            assert_eq!(
                firsts(&history, &all),
                Vec::from_iter((0..cut).chain(1000..1070).map(f32::from))
            );
            assert_eq!(firsts(&fork, &[64, 149]), [64.0, 149.0]);
        }
    }
}
