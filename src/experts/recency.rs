//! Which of a layer's experts deserve its share of the cache. Plain logic, with no weights.

use std::cmp::Reverse;

/// When each expert was last used: in which pass, and by which row of it. So after a prompt the
/// cache holds what its last tokens chose, whatever order the reads came in.
pub struct Recency {
    last_use: Vec<(u64, usize)>,
    passes: u64,
}

impl Recency {
    pub fn new(experts: usize) -> Self {
        Self { last_use: vec![(0, 0); experts], passes: 0 }
    }

    /// Records a pass's experts, each with the last row that chose it.
    pub fn record(&mut self, uses: impl Iterator<Item = (usize, usize)>) {
        self.passes += 1;
        uses.for_each(|(expert, row)| self.last_use[expert] = (self.passes, row));
    }

    /// Marks the `slots` most recently used of the experts for which `candidate` holds.
    pub fn keep(&self, slots: usize, candidate: impl Fn(usize) -> bool) -> Vec<bool> {
        let mut ranked: Vec<usize> =
            (0..self.last_use.len()).filter(|&expert| candidate(expert)).collect();
        ranked.sort_by_key(|&expert| Reverse(self.last_use[expert]));
        let mut kept = vec![false; self.last_use.len()];
        ranked.into_iter().take(slots).for_each(|expert| kept[expert] = true);
        kept
    }
}

/// The share of `slots` that the `index`th of `layers` gets. One list over all layers would hold
/// nothing useful until it fitted a whole token.
pub fn share(slots: usize, index: usize, layers: usize) -> usize {
    slots / layers + usize::from(index < slots % layers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_passes_and_later_rows_are_kept() {
        let mut recency = Recency::new(5);
        recency.record([(0, 9), (1, 3), (2, 7)].into_iter());
        recency.record([(4, 0)].into_iter());
        assert_eq!(recency.keep(3, |_| true), [true, false, true, false, true]);
        assert_eq!(recency.keep(2, |expert| expert != 0), [false, false, true, false, true]);
    }

    #[test]
    fn shares_use_every_slot() {
        assert_eq!([0, 1, 2, 3].map(|index| share(10, index, 4)), [3, 3, 2, 2]);
    }
}
