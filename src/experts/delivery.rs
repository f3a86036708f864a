//! One layer's experts for one pass, handed over as they become ready.

use std::collections::VecDeque;

use anyhow::Result;

use super::{Demand, Experts};
use crate::checkpoint::ExpertId;
use crate::kernels::{Card, Held, IN_TRANSIT, Transit};

/// Experts handed over at a time. Few, so that buffers go back to the drives soon.
const BATCH: usize = 4;

/// Dropping it cancels whatever it still waits for, so the store is sound after an error too.
pub struct Delivery<'a> {
    store: &'a mut Experts,
    layer: usize,
    /// For each expert, whether it stays in the host's cache afterwards, or in the card's.
    kept: Vec<bool>,
    kept_on_card: Vec<bool>,
    /// Those that are wanted and have yet to be lent or sent.
    cached: Vec<usize>,
    cached_on_card: Vec<usize>,
    in_transit: VecDeque<(usize, Transit)>,
    /// Experts that have yet to land.
    awaited: usize,
    /// The last batch, which the caller may still be using.
    lent: Vec<usize>,
}

impl<'a> Delivery<'a> {
    pub(super) fn start(store: &'a mut Experts, layer: usize, demand: &Demand) -> Self {
        let (slots, card_slots, first) =
            (store.slots_of(layer), store.card_slots_of(layer), store.index(layer, 0));
        store.lookahead.learn(layer, demand);
        store.choices[first..]
            .iter_mut()
            .zip(&demand.rows)
            .for_each(|(all, &more)| *all = all.saturating_add(more));
        let shelf = &mut store.shelves[layer];
        shelf.worth.record(demand);
        let (is_on_host, is_on_card) = (
            |expert: usize| shelf.experts[expert].is_some(),
            |expert: usize| shelf.on_card[expert].is_some(),
        );
        let [mut kept, kept_on_card] =
            shelf.worth.place([slots, card_slots], demand, is_on_host, is_on_card);
        let wanted = (0..kept.len()).filter(|&expert| demand.wants(expert));
        let (cached, missing): (Vec<_>, Vec<_>) = wanted.partition(|&expert| shelf.has(expert));
        store.counts.hits += cached.len() as u64;
        let (cached_on_card, mut cached): (Vec<_>, Vec<_>) =
            cached.into_iter().partition(|&expert| is_on_card(expert));
        // Taken from the end: those about to be evicted go first, and free their buffers.
        cached.sort_by_key(|&expert| !kept[expert]);
        shelf.evict_from_card(|expert| !kept_on_card[expert] && !demand.wants(expert));

        let wishes = store.wishes(layer, &missing);
        let mut vacant = slots.saturating_sub(kept.iter().filter(|&&kept| kept).count());
        let shelf = &mut store.shelves[layer];
        store.fetcher.with(|scheduler| {
            shelf.evict(&mut scheduler.buffers, |expert| !kept[expert] && !demand.wants(expert));
            for (index, buffer) in scheduler.need(&wishes) {
                // A wrong guess is better than an empty slot.
                let ExpertId { layer: guessed, number } = store.drives.config.expert_at(index);
                if guessed == layer && vacant > 0 && !shelf.has(number) {
                    (shelf.experts[number], kept[number], vacant) =
                        (Some(buffer), true, vacant - 1);
                    store.counts.reads += 1;
                } else {
                    scheduler.buffers.release(buffer);
                }
            }
        });
        Self {
            store,
            layer,
            kept,
            kept_on_card,
            cached,
            cached_on_card,
            in_transit: VecDeque::new(),
            awaited: missing.len(),
            lent: Vec::new(),
        }
    }

    /// Reads ahead into the next layer, if that may pay in a pass of `rows`. Only then is `guess`
    /// asked for some rows' guesses, each best first.
    pub fn look_ahead(&mut self, rows: usize, guess: impl FnOnce() -> Vec<Vec<usize>>) {
        let (store, next) = (&mut *self.store, self.layer + 1);
        let Some(shelf) = store.shelves.get(next) else { return };
        let cached = Vec::from_iter((0..shelf.experts.len()).map(|expert| shelf.has(expert)));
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
    pub fn next_batch(&mut self) -> Result<Option<Vec<(usize, Held<'_>)>>> {
        let lent = std::mem::take(&mut self.lent);
        if lent.iter().any(|&expert| !self.kept[expert]) {
            self.store.evict(self.layer, |expert| !self.kept[expert] && lent.contains(&expert));
        }
        for &expert in lent.iter().filter(|&&expert| !self.kept_on_card[expert]) {
            self.store.shelves[self.layer].on_card[expert] = None;
        }
        if let Some(card) = self.store.card.clone() {
            self.lend_on(&card)?;
        } else {
            while self.lent.len() < BATCH
                && let Some(expert) = self.next_on_host(self.lent.is_empty())?
            {
                self.lent.push(expert);
            }
        }
        let shelf = &self.store.shelves[self.layer];
        let view = |&expert: &usize| match (&shelf.on_card[expert], &shelf.experts[expert]) {
            (Some(on_card), _) => (expert, Held::Card(on_card)),
            (_, buffer) => {
                let buffer = buffer.as_ref().expect("lent experts are loaded");
                (expert, Held::Host(buffer.view(&self.store.drives.pieces)))
            }
        };
        Ok((!self.lent.is_empty()).then(|| self.lent.iter().map(view).collect()))
    }

    /// Arrivals first, since they hold buffers that further reads are waiting for.
    fn next_on_host(&mut self, may_wait: bool) -> Result<Option<usize>> {
        let landed =
            (self.awaited > 0).then(|| self.store.fetcher.next(may_wait && self.cached.is_empty()));
        let Some((index, outcome)) = landed.flatten() else { return Ok(self.cached.pop()) };
        let number = self.store.drives.config.expert_at(index).number;
        self.store.shelves[self.layer].experts[number] = Some(outcome?);
        self.store.counts.reads += 1;
        self.awaited -= 1;
        Ok(Some(number))
    }

    /// Keeps the bus busy and lends what has crossed it. In a narrow pass, the CPU gets an expert that
    /// would have to queue.
    fn lend_on(&mut self, card: &Card) -> Result<()> {
        self.lent.append(&mut self.cached_on_card);
        loop {
            while self.in_transit.front().is_some_and(|(_, transit)| transit.has_arrived()) {
                self.receive(card);
            }
            while self.in_transit.len() < IN_TRANSIT
                && let Some(expert) =
                    self.next_on_host(self.lent.is_empty() && self.in_transit.is_empty())?
            {
                let buffer =
                    self.store.shelves[self.layer].experts[expert].as_mut().expect("it has landed");
                buffer.pages_mut().for_each(|pages| card.pin(pages));
                self.in_transit
                    .push_back((expert, card.send(&buffer.view(&self.store.drives.pieces))));
                self.store.counts.sent += 1;
            }
            if !self.lent.is_empty() || self.in_transit.is_empty() {
                return Ok(());
            }
            let is_queueing = self.in_transit.len() == IN_TRANSIT && card.cpu_keeps_up();
            match if is_queueing { self.next_on_host(false)? } else { None } {
                Some(expert) if !self.kept_on_card[expert] => self.lent.push(expert),
                passed_over => {
                    self.cached.extend(passed_over);
                    self.receive(card);
                }
            }
        }
    }

    /// Waits for the oldest in transit.
    fn receive(&mut self, card: &Card) {
        let (expert, transit) = self.in_transit.pop_front().expect("one is in transit");
        self.store.shelves[self.layer].on_card[expert] = Some(card.receive(transit));
        self.lent.push(expert);
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        // Copies end before their buffers are reused.
        self.in_transit.clear();
        if self.awaited > 0 {
            self.store.cancel_reads();
        }
        self.store.evict(self.layer, |expert| !self.kept[expert]);
        self.store.shelves[self.layer].evict_from_card(|expert| !self.kept_on_card[expert]);
    }
}
