//! One layer's experts for one pass, handed over as they become ready.

use std::collections::{HashSet, VecDeque};
use std::time::Instant;

use anyhow::Result;

use super::Experts;
use super::bus::Bus;
use crate::checkpoint::ExpertId;
use crate::compute::Held;
use crate::model::{Demand, ExpertDelivery};

/// Experts handed over at a time. Few, so that buffers go back to the drives soon.
const BATCH: usize = 4;
/// The same for a GPU, which needs more to make up for its round trips.
const GPU_BATCH: usize = 16;
/// The most guesses that go to a card in a decode step, since a real need may have to wait for them.
const SENT_AHEAD: usize = 3;
/// A card reads memory far more slowly while it is in the caches of the cores that have checked it. So in a wide
/// pass an expert waits for up to so many later ones to push it out.
const COOLING: usize = 16;

/// Dropping a delivery cancels whatever it still waits for, so the store is sound after an error too.
pub struct Delivery<'a> {
    store: &'a mut Experts,
    layer: usize,
    wanted: Vec<bool>,
    /// For each expert, whether it stays in the host's cache afterwards, or in the card's.
    kept: Vec<bool>,
    kept_on_card: Vec<bool>,
    /// Cached experts that are wanted and have yet to be lent or sent.
    cached: Vec<usize>,
    cached_on_card: Vec<usize>,
    /// The same for experts that have just been read, the oldest first.
    fresh: VecDeque<usize>,
    /// Likely experts of the next layer, which go to the card once this one is done.
    to_send_ahead: Vec<usize>,
    /// Whether the guesses that have been read by then follow them.
    sends_reads_ahead: bool,
    /// Experts that have yet to be read.
    awaited: usize,
    /// The last batch, which the caller may still be using.
    lent: Vec<usize>,
}

impl<'a> Delivery<'a> {
    pub(super) fn start(store: &'a mut Experts, layer: usize, demand: &Demand) -> Result<Self> {
        let slots = store.slots_of(layer);
        let card_slots = store.card_slots_of(layer);
        let first = store.index(layer, 0);
        store.prefetcher.learn(layer, demand);
        for (all, &more) in store.choices[first..].iter_mut().zip(demand.rows()) {
            *all = all.saturating_add(more);
        }
        let cache = &mut store.caches[layer];
        cache.scores.record(demand);
        let is_on_host = |expert: usize| cache.on_host[expert].is_some();
        let is_on_card = |expert: usize| cache.on_card[expert].is_some();
        let [kept, kept_on_card] =
            cache.scores.place([slots, card_slots], demand, is_on_host, is_on_card);
        let wanted = (0..kept.len()).filter(|&expert| demand.wants(expert));
        let (cached, mut missing): (Vec<_>, Vec<_>) = wanted.partition(|&expert| cache.has(expert));
        store.counts.hits += cached.len() as u64;
        let (cached_on_card, mut cached): (Vec<_>, Vec<_>) =
            cached.into_iter().partition(|&expert| is_on_card(expert));
        if let Some(bus) = &mut store.bus {
            bus.start_layer(layer);
        }
        let is_sent = Vec::from_iter(
            (0..kept.len()).map(|expert| store.bus.as_ref().is_some_and(|bus| bus.carries(expert))),
        );
        cached.retain(|&expert| !is_sent[expert]);
        missing.retain(|&expert| !is_sent[expert]);
        // Taken from the end: those about to be evicted go first, and free their buffers.
        cached.sort_by_key(|&expert| !kept[expert]);
        cache.evict_from_card(|expert| !kept_on_card[expert] && !demand.wants(expert));

        let mut delivery = Self {
            store,
            layer,
            wanted: (0..kept.len()).map(|expert| demand.wants(expert)).collect(),
            kept,
            kept_on_card,
            cached,
            cached_on_card,
            fresh: VecDeque::new(),
            to_send_ahead: Vec::new(),
            sends_reads_ahead: false,
            awaited: 0,
            lent: Vec::new(),
        };
        // Starting the reads takes as long as an expert on the bus, and the caller has other work
        // before it asks for the first batch.
        delivery.with_bus(Self::fill).transpose()?;
        delivery.read(&missing, &is_sent);
        delivery.with_bus(Self::fill).transpose()?;
        Ok(delivery)
    }

    /// Frees the buffers of the experts that leave the cache, and asks for the `missing`.
    fn read(&mut self, missing: &[usize], is_sent: &[bool]) {
        let Self { store, layer, wanted, kept, .. } = self;
        let requests = store.requests(*layer, missing);
        let staying = kept.iter().filter(|&&kept| kept).count();
        let mut vacant = store.slots_of(*layer).saturating_sub(staying);
        let cache = &mut store.caches[*layer];
        store.fetcher.with(|dispatcher| {
            cache.evict(&mut dispatcher.buffers, |expert| {
                !kept[expert] && !wanted[expert] && !is_sent[expert]
            });
            for (index, buffer) in dispatcher.need(&requests) {
                let ExpertId { layer: guessed, number } = store.drives.config.expert_at(index);
                if guessed == *layer && is_sent[number] {
                    cache.on_host[number] = Some(buffer);
                    store.counts.reads += u64::from(wanted[number]);
                } else if guessed == *layer && vacant > 0 && !cache.has(number) {
                    // A wrong guess is better than an empty slot.
                    cache.on_host[number] = Some(buffer);
                    kept[number] = true;
                    vacant -= 1;
                    store.counts.reads += 1;
                } else {
                    dispatcher.buffers.release(buffer);
                }
            }
        });
        self.awaited = missing.len();
    }

    /// The next expert on the host. Fresh reads go first, since they hold buffers that further
    /// reads are waiting for.
    fn next_on_host(&mut self, may_wait: bool) -> Result<Option<usize>> {
        Ok(self.next_read(may_wait && self.cached.is_empty())?.or_else(|| self.cached.pop()))
    }

    fn next_read(&mut self, waits: bool) -> Result<Option<usize>> {
        let started = Instant::now();
        let completed = (self.awaited > 0).then(|| self.store.fetcher.next(waits));
        self.store.waits.drives += started.elapsed();
        let Some((index, outcome)) = completed.flatten() else { return Ok(None) };
        let number = self.store.drives.config.expert_at(index).number;
        self.store.caches[self.layer].on_host[number] = Some(outcome?);
        self.store.counts.reads += 1;
        self.awaited -= 1;
        Ok(Some(number))
    }

    /// Sends what is at hand, as far as there is room, except for the CPU's share. Returns the size of that share.
    fn fill(&mut self, bus: &mut Bus) -> Result<usize> {
        while let Some(expert) = self.next_read(false)? {
            self.fresh.push_back(expert);
        }
        // An expert that is to stay on the card must cross.
        let at_hand = self.fresh.iter().chain(&self.cached);
        let free = at_hand.filter(|&&expert| !self.kept_on_card[expert]).count();
        let share = bus.cpu_share(self.fresh.len() + self.cached.len()).min(free);
        while !bus.is_full()
            && self.fresh.len() + self.cached.len() > share
            && let Some(expert) = self.next_for_bus(bus.has_cpu_beside_it())
        {
            self.send(bus, self.layer, expert);
        }
        Ok(share)
    }

    fn next_for_bus(&mut self, has_cpu_beside_it: bool) -> Option<usize> {
        if has_cpu_beside_it {
            return self.take_at_hand(true).or_else(|| {
                // Fresh experts are left to the CPU, which may still have them in its caches.
                self.cached.pop().or_else(|| self.fresh.pop_front())
            });
        }
        let spare_buffers = self.store.room.ring - Experts::least_ring(&self.store.drives.config);
        let is_cool = self.fresh.len() > COOLING.min(spare_buffers / 4);
        if is_cool || (self.awaited == 0 && self.cached.is_empty()) {
            self.fresh.pop_front()
        } else {
            self.cached.pop()
        }
    }

    /// Takes an expert that is to stay on the card, or one that is not. Fresh ones go first.
    fn take_at_hand(&mut self, stays_on_card: bool) -> Option<usize> {
        let is_wanted = |&expert: &usize| self.kept_on_card[expert] == stays_on_card;
        match self.fresh.iter().position(is_wanted) {
            Some(at) => self.fresh.remove(at),
            None => self.cached.iter().position(is_wanted).map(|at| self.cached.remove(at)),
        }
    }

    fn lend_on_host(&mut self) -> Result<()> {
        let owner = self.store.gpu_owner.clone();
        let gpu = owner.as_ref().and_then(|cpu| cpu.gpu_in_use());
        let most = if gpu.is_some() { GPU_BATCH } else { BATCH };
        while self.lent.len() < most
            && let Some(expert) = self.next_on_host(self.lent.is_empty())?
        {
            self.lent.push(expert);
            let buffer = self.store.caches[self.layer].on_host[expert].as_mut();
            if let Some((gpu, buffer)) = gpu.zip(buffer) {
                gpu.adopt(&mut buffer.pages_mut());
            }
        }
        Ok(())
    }

    /// Keeps the bus busy and lends what has crossed it, and what the CPU would finish sooner.
    fn lend_by(&mut self, bus: &mut Bus) -> Result<()> {
        bus.time_cpu();
        self.lent.append(&mut self.cached_on_card);
        // The card has room to lay out only so many at once, however many have arrived.
        let most_lent = self.lent.len() + bus.card.profile().transfers_in_flight;
        loop {
            while self.lent.len() < most_lent && bus.has_arrival() {
                self.receive(bus);
            }
            let share = self.fill(bus)?;
            let for_cpu = Vec::from_iter((0..share).filter_map(|_| self.take_at_hand(false)));
            if !for_cpu.is_empty() {
                bus.leave_to_cpu(for_cpu.len());
                self.lent.extend(for_cpu);
            }
            if !self.lent.is_empty() {
                return Ok(());
            }
            if bus.is_idle() {
                let Some(expert) = self.next_read(true)? else { return Ok(()) };
                self.fresh.push_back(expert);
            } else {
                self.receive(bus);
            }
        }
    }

    fn send(&mut self, bus: &mut Bus, layer: usize, expert: usize) {
        let buffer = self.store.caches[layer].on_host[expert].as_mut().expect("it is on the host");
        bus.send(expert, buffer, &self.store.drives.pieces);
        self.store.counts.sent += 1;
    }

    fn receive(&mut self, bus: &mut Bus) {
        let started = Instant::now();
        let Some((expert, on_card)) = bus.receive() else { return };
        self.store.waits.bus += started.elapsed();
        if self.wanted[expert] {
            self.store.caches[self.layer].on_card[expert] = Some(on_card);
            self.lent.push(expert);
        } else if !self.kept[expert] {
            // A read may be waiting for the wrong guess's buffer.
            self.store.evict(self.layer, |other| other == expert);
        }
    }

    /// Gives the bus work for the time until the next layer's routes are known.
    fn send_ahead(&mut self, bus: &mut Bus) {
        let next = self.layer + 1;
        bus.start_layer(next);
        for expert in std::mem::take(&mut self.to_send_ahead).into_iter().take(bus.room()) {
            self.send(bus, next, expert);
        }
        if self.awaited > 0 || !self.sends_reads_ahead {
            return;
        }
        // The readers need the dispatcher meanwhile.
        let Experts { fetcher, drives, counts, .. } = &mut *self.store;
        let mut guesses = fetcher.with(|dispatcher| dispatcher.borrow_prefetched(bus.room()));
        for (index, buffer) in &mut guesses {
            bus.send(drives.config.expert_at(*index).number, buffer, &drives.pieces);
            counts.sent += 1;
        }
        fetcher.with(|dispatcher| dispatcher.return_prefetched(guesses));
    }

    /// Does nothing without a card.
    fn with_bus<R>(&mut self, work: impl FnOnce(&mut Self, &mut Bus) -> R) -> Option<R> {
        let mut bus = self.store.bus.take()?;
        let result = work(self, &mut bus);
        self.store.bus = Some(bus);
        Some(result)
    }
}

impl ExpertDelivery for Delivery<'_> {
    fn prefetch(&mut self, rows: usize, guess: impl FnOnce() -> Vec<Vec<usize>>) {
        let store = &mut *self.store;
        let next = self.layer + 1;
        let Some(cache) = store.caches.get(next) else { return };
        let cached = Vec::from_iter((0..cache.on_host.len()).map(|expert| cache.has(expert)));
        // A wide pass needs nearly all that it guesses, and its attention takes long.
        let is_wide = |bus: &Bus| bus.more_in_flight > 0 && !bus.card.cpu_keeps_up();
        self.sends_reads_ahead = store.bus.as_ref().is_some_and(is_wide);
        let may_send = store.bus.is_some()
            && (rows == 1 || self.sends_reads_ahead)
            && cache.on_host.iter().any(Option::is_some);
        if (may_send || cached.contains(&false)) && store.prefetcher.wants(next, rows) {
            let guessed = guess();
            if may_send {
                let likely = guessed.iter().flat_map(|row| store.prefetcher.likely(next, row));
                let mut seen = HashSet::new();
                let on_host =
                    likely.filter(|&expert| cache.on_host[expert].is_some() && seen.insert(expert));
                let most = if self.sends_reads_ahead { usize::MAX } else { SENT_AHEAD };
                self.to_send_ahead = on_host.take(most).collect();
            }
            let mut likeliest = store.prefetcher.choose(next, &guessed, &cached);
            likeliest.truncate(store.room.ring);
            let mut requests = store.requests(next, &likeliest);
            // A guess is no reason to tell a host anything.
            requests.retain(|(_, holders)| !holders.is_empty());
            store.fetcher.with(|dispatcher| dispatcher.prefetch(&requests));
        }
    }

    fn next_batch(&mut self) -> Result<Option<Vec<(usize, Held<'_>)>>> {
        let lent = std::mem::take(&mut self.lent);
        if lent.iter().any(|&expert| !self.kept[expert]) {
            self.store.evict(self.layer, |expert| !self.kept[expert] && lent.contains(&expert));
        }
        for &expert in lent.iter().filter(|&&expert| !self.kept_on_card[expert]) {
            self.store.caches[self.layer].on_card[expert] = None;
        }
        if self.with_bus(Self::lend_by).transpose()?.is_none() {
            self.lend_on_host()?;
        }
        let cache = &self.store.caches[self.layer];
        let view = |&expert: &usize| match (&cache.on_card[expert], &cache.on_host[expert]) {
            (Some(on_card), _) => (expert, Held::Card(on_card)),
            (_, buffer) => {
                let buffer = buffer.as_ref().expect("lent experts are loaded");
                (expert, Held::Host(buffer.view(&self.store.drives.pieces)))
            }
        };
        Ok((!self.lent.is_empty()).then(|| self.lent.iter().map(view).collect()))
    }
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        self.with_bus(Self::send_ahead);
        if self.awaited > 0 {
            self.store.cancel_reads();
        }
        self.store.evict(self.layer, |expert| !self.kept[expert]);
        self.store.caches[self.layer].evict_from_card(|expert| !self.kept_on_card[expert]);
    }
}
