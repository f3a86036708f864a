//! One layer's experts for one pass, handed over as they become ready.

use anyhow::Result;

use super::{Demand, Experts};
use crate::checkpoint::ExpertId;
use crate::kernels::Expert;

/// Experts handed over at a time. Few, so that buffers go back to the drives soon.
const BATCH: usize = 4;

/// Dropping it cancels whatever it still waits for, so the store is sound after an error too.
pub struct Delivery<'a> {
    store: &'a mut Experts,
    layer: usize,
    /// For each expert, whether it stays in the cache afterwards.
    kept: Vec<bool>,
    cached: Vec<usize>,
    /// Experts that have yet to land.
    awaited: usize,
    /// The last batch, which the caller may still be using.
    lent: Vec<usize>,
}

impl<'a> Delivery<'a> {
    pub(super) fn start(store: &'a mut Experts, layer: usize, demand: &Demand) -> Self {
        let (slots, first) = (store.slots_of(layer), store.index(layer, 0));
        store.lookahead.learn(layer, demand);
        store.choices[first..]
            .iter_mut()
            .zip(&demand.rows)
            .for_each(|(all, &more)| *all = all.saturating_add(more));
        let shelf = &mut store.shelves[layer];
        shelf.worth.record(demand);
        let mut kept = shelf
            .worth
            .keep(slots, |expert| demand.wants(expert) || shelf.experts[expert].is_some());
        let wanted = (0..kept.len()).filter(|&expert| demand.wants(expert));
        let (mut cached, missing): (Vec<_>, Vec<_>) =
            wanted.partition(|&expert| shelf.experts[expert].is_some());
        // Taken from the end: those about to be evicted go first, and free their buffers.
        cached.sort_by_key(|&expert| !kept[expert]);
        store.counts.hits += cached.len() as u64;

        let wishes = store.wishes(layer, &missing);
        let mut vacant = slots.saturating_sub(kept.iter().filter(|&&kept| kept).count());
        let shelf = &mut store.shelves[layer];
        store.fetcher.with(|scheduler| {
            shelf.evict(&mut scheduler.buffers, |expert| !kept[expert] && !demand.wants(expert));
            for (index, buffer) in scheduler.need(&wishes) {
                // A wrong guess is better than an empty slot.
                let ExpertId { layer: guessed, number } = store.drives.config.expert_at(index);
                if guessed == layer && vacant > 0 && shelf.experts[number].is_none() {
                    (shelf.experts[number], kept[number], vacant) =
                        (Some(buffer), true, vacant - 1);
                    store.counts.reads += 1;
                } else {
                    scheduler.buffers.release(buffer);
                }
            }
        });
        Self { store, layer, kept, cached, awaited: missing.len(), lent: Vec::new() }
    }

    /// Reads ahead into the next layer, if that may pay in a pass of `rows`. Only then is `guess`
    /// asked for some rows' guesses, each best first.
    pub fn look_ahead(&mut self, rows: usize, guess: impl FnOnce() -> Vec<Vec<usize>>) {
        let (store, next) = (&mut *self.store, self.layer + 1);
        let Some(shelf) = store.shelves.get(next) else { return };
        let cached = Vec::from_iter(shelf.experts.iter().map(Option::is_some));
        if cached.contains(&false) && store.lookahead.wants(next, rows) {
            let mut likeliest = store.lookahead.choose(next, &guess(), &cached);
            likeliest.truncate(store.room.ring);
            let mut wishes = store.wishes(next, &likeliest);
            // A guess is no reason to tell a host anything.
            wishes.retain(|(_, holders)| !holders.is_empty());
            store.fetcher.with(|scheduler| scheduler.guess(&wishes));
        }
    }

    /// The next few experts with their numbers, or `None` once all have been delivered. Sleeps only
    /// when there is nothing to compute.
    pub fn next_batch(&mut self) -> Result<Option<Vec<(usize, Expert<'_>)>>> {
        if self.lent.iter().any(|&expert| !self.kept[expert]) {
            self.store
                .evict(self.layer, |expert| !self.kept[expert] && self.lent.contains(&expert));
        }
        self.lent.clear();
        // Arrivals first, since they hold buffers that further reads are waiting for.
        while self.lent.len() < BATCH
            && self.awaited > 0
            && let Some((index, outcome)) =
                self.store.fetcher.next(self.lent.is_empty() && self.cached.is_empty())
        {
            let number = self.store.drives.config.expert_at(index).number;
            self.store.shelves[self.layer].experts[number] = Some(outcome?);
            self.store.counts.reads += 1;
            self.awaited -= 1;
            self.lent.push(number);
        }
        while self.lent.len() < BATCH
            && let Some(expert) = self.cached.pop()
        {
            self.lent.push(expert);
        }
        let view = |&expert: &usize| {
            let buffer = self.store.shelves[self.layer].experts[expert].as_ref();
            (expert, buffer.expect("lent experts are loaded").view(&self.store.drives.pieces))
        };
        Ok((!self.lent.is_empty()).then(|| self.lent.iter().map(view).collect()))
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        if self.awaited > 0 {
            self.store.cancel_reads();
        }
        self.store.evict(self.layer, |expert| !self.kept[expert]);
    }
}
