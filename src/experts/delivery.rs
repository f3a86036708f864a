//! One layer's experts for one pass, handed over as they become ready.

use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result};

use super::layout::Parts;
use super::{Experts, Loaded};
use crate::io::{Completion, Pages, Request};
use crate::kernels::Expert;

/// Experts handed over at a time. Few, so that buffers go back to the drive soon.
const BATCH: usize = 4;

/// Dropping it waits for its reads in flight, so the store is sound after an error too.
pub struct Delivery<'a> {
    store: &'a mut Experts,
    layer: usize,
    /// For each expert, whether it stays in the cache afterwards.
    kept: Vec<bool>,
    cached: Vec<usize>,
    unread: VecDeque<usize>,
    reading: HashMap<usize, Parts>,
    /// The last batch, which the caller may still be using.
    lent: Vec<usize>,
}

impl<'a> Delivery<'a> {
    pub(super) fn start(
        store: &'a mut Experts,
        layer: usize,
        uses: &[(usize, usize)],
    ) -> Result<Self> {
        let slots = store.slots_of(layer);
        let shelf = &mut store.shelves[layer];
        shelf.recency.record(uses.iter().copied());
        let mut wanted = vec![false; shelf.experts.len()];
        uses.iter().for_each(|&(expert, _)| wanted[expert] = true);
        let kept =
            shelf.recency.keep(slots, |expert| wanted[expert] || shelf.experts[expert].is_some());
        let (cached, unread): (Vec<_>, Vec<_>) = uses
            .iter()
            .map(|&(expert, _)| expert)
            .partition(|&expert| shelf.experts[expert].is_some());
        store.evict(layer, |expert| !kept[expert] && !wanted[expert]);
        store.counts.hits += cached.len() as u64;

        let mut delivery = Self {
            store,
            layer,
            kept,
            cached,
            unread: unread.into(),
            reading: HashMap::new(),
            lent: Vec::new(),
        };
        // Taken from the end: those about to be evicted go first, and free their buffers.
        delivery.cached.sort_by_key(|&expert| !delivery.kept[expert]);
        delivery.start_reads()?;
        Ok(delivery)
    }

    /// The next few experts with their numbers, or `None` once all have been delivered. Sleeps only
    /// when there is nothing to compute.
    pub fn next_batch(&mut self) -> Result<Option<Vec<(usize, Expert<'_>)>>> {
        for expert in self.lent.drain(..).filter(|&expert| !self.kept[expert]) {
            let loaded = self.store.shelves[self.layer].experts[expert].take();
            self.store.spare.extend(loaded.map(|loaded| loaded.buffer));
        }
        self.start_reads()?;
        // Arrivals first, since they hold buffers that further reads are waiting for.
        self.take_arrivals()?;
        while self.lent.len() < BATCH
            && let Some(expert) = self.cached.pop()
        {
            self.lent.push(expert);
        }
        if self.lent.is_empty() {
            let Some(completion) = self.store.reader.wait() else {
                assert!(self.unread.is_empty(), "there are always buffers beyond the cache's");
                return Ok(None);
            };
            self.land(completion)?;
            self.take_arrivals()?;
        }
        let view = |&expert: &usize| {
            let Loaded { buffer, parts } = self.store.shelves[self.layer].experts[expert]
                .as_ref()
                .expect("lent experts are loaded");
            (expert, self.store.layout.view(buffer, parts))
        };
        Ok(Some(self.lent.iter().map(view).collect()))
    }

    fn take_arrivals(&mut self) -> Result<()> {
        while self.lent.len() < BATCH
            && let Some(completion) = self.store.reader.poll()
        {
            self.land(completion)?;
        }
        Ok(())
    }

    fn start_reads(&mut self) -> Result<()> {
        while self.store.reader.in_flight() < self.store.reads_at_once
            && let Some(&expert) = self.unread.front()
            && let Some(buffer) = self.free_buffer()?
        {
            self.unread.pop_front();
            let (extents, parts) =
                self.store.layout.plan(&self.store.checkpoint, self.layer, expert);
            self.reading.insert(expert, parts);
            self.store.reader.submit(Request { tag: expert, extents, buffer });
        }
        Ok(())
    }

    fn free_buffer(&mut self) -> Result<Option<Pages>> {
        let store = &mut *self.store;
        if store.spare.is_empty() && store.buffers < store.slots + store.reads_at_once {
            store.spare.push(Pages::for_weights(store.layout.buffer_bytes())?);
            store.buffers += 1;
        }
        Ok(store.spare.pop())
    }

    fn land(&mut self, Completion { request, outcome }: Completion) -> Result<()> {
        let Request { tag: expert, buffer, .. } = request;
        let parts = self.reading.remove(&expert).expect("only our own reads are in flight");
        if outcome.is_err() {
            self.store.spare.push(buffer);
            return outcome.with_context(|| format!("expert {expert} of layer {}", self.layer));
        }
        self.store.shelves[self.layer].experts[expert] = Some(Loaded { buffer, parts });
        self.store.counts.reads += 1;
        self.store.counts.bytes += self.store.layout.expert_bytes() as u64;
        self.lent.push(expert);
        Ok(())
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        while let Some(completion) = self.store.reader.wait() {
            // The error that ended the delivery has been reported; later ones add nothing.
            let _ = self.land(completion);
        }
        self.store.evict(self.layer, |expert| !self.kept[expert]);
    }
}
