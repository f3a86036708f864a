//! The routed experts: a cache for each layer, on the card and on the host, in front of the drives.

mod buffers;
mod bus;
mod delivery;
mod dispatcher;
mod eviction;
mod fetcher;
mod prefetch;
mod split;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use rayon::prelude::*;

use crate::checkpoint::{Config, ExpertId, Pieces};
use crate::compute::{Accelerator, CardExpert, Cpu};
use crate::model::{Demand, ExpertDelivery, ExpertSource};
use crate::os::reader::{self, Reader, ReaderKind};
use crate::store::drives::Drives;
use buffers::{Buffer, Buffers};
use bus::Bus;
use delivery::Delivery;
pub use dispatcher::DriveReport;
use dispatcher::ExpertRequest;
use fetcher::Fetcher;
use prefetch::Prefetcher;

use eviction::EvictionScores;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// Experts read from the drives and then used or cached.
    pub reads: u64,
    /// All that the drives gave, wrong guesses and second reads included.
    pub bytes: u64,
    /// Experts found in the cache.
    pub hits: u64,
    /// Experts copied to the card.
    pub sent: u64,
}

/// Time in which the computing thread had nothing to do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    pub drives: Duration,
    /// Time spent waiting for copies to the card.
    pub bus: Duration,
}

/// How many experts may be in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Room {
    /// Experts in the cache, between deliveries.
    pub slots: usize,
    /// Besides those: being read, being used, or prefetched. At least [`Experts::least_ring`].
    pub ring: usize,
}

impl Room {
    /// Divides memory for `experts` beyond the least ring. A wide pass computes for long between two
    /// layers' reads, so it borrows some of the cache to keep the drives going.
    pub fn for_pass(config: &Config, experts: usize, rows: usize) -> Self {
        let prefetched = match rows * config.num_experts_per_token / config.num_experts {
            0 => 0,
            1..64 => (experts / 8).min(config.num_experts / 4),
            _ => (experts / 4).min(config.num_experts),
        };
        let slots = (experts - prefetched).min(config.expert_count());
        Self { slots, ring: Experts::least_ring(config) + prefetched }
    }
}

/// Where the experts that no drive has come from.
pub trait Origin: Send {
    /// Fetches, together, those of a layer's `experts` that no drive has.
    fn provide(&mut self, drives: &Drives, experts: &[usize]) -> Result<()>;
}

/// One layer's part of the cache.
struct LayerCache {
    on_host: Vec<Option<Buffer>>,
    /// An expert that is here does not stay on the host as well.
    on_card: Vec<Option<CardExpert>>,
    scores: EvictionScores,
}

impl LayerCache {
    fn has(&self, expert: usize) -> bool {
        self.on_host[expert].is_some() || self.on_card[expert].is_some()
    }

    fn evict_from_card(&mut self, is_evicted: impl Fn(usize) -> bool) {
        for (expert, slot) in self.on_card.iter_mut().enumerate() {
            if slot.is_some() && is_evicted(expert) {
                *slot = None;
            }
        }
    }

    fn evict(&mut self, buffers: &mut Buffers, is_evicted: impl Fn(usize) -> bool) {
        for (expert, slot) in self.on_host.iter_mut().enumerate() {
            if let Some(buffer) = slot.take_if(|_| is_evicted(expert)) {
                buffers.release(buffer);
            }
        }
    }
}

pub struct Experts {
    /// First, so that its copies end before their buffers go.
    bus: Option<Bus>,
    /// A CPU whose GPU is to use the buffers where they lie.
    gpu_owner: Option<Arc<Cpu>>,
    drives: Arc<Drives>,
    fetcher: Fetcher,
    /// Fetches what no drive has.
    pub origin: Option<Box<dyn Origin>>,
    reader_name: &'static str,
    caches: Vec<LayerCache>,
    room: Room,
    card_slots: usize,
    prefetcher: Prefetcher,
    counts: Counts,
    pub waits: Waits,
    /// By expert index: how often each was chosen since [`Experts::take_choices`].
    choices: Vec<u32>,
}

impl Experts {
    /// Starts with no cache; see [`Experts::resize`].
    pub fn new(drives: Arc<Drives>, kind: ReaderKind) -> Result<Self> {
        let readers = drives.list.iter().map(|drive| reader::start(kind, drive.pace.clone()));
        let readers = readers.collect::<Result<_>>()?;
        Ok(Self::with_readers(drives, readers))
    }

    /// Takes a reader for each drive.
    pub fn with_readers(drives: Arc<Drives>, readers: Vec<Box<dyn Reader>>) -> Self {
        let config = &drives.config;
        let cache = |_| LayerCache {
            on_host: (0..config.num_experts).map(|_| None).collect(),
            on_card: (0..config.num_experts).map(|_| None).collect(),
            scores: EvictionScores::new(config.num_experts),
        };
        let room = Room { slots: 0, ring: Self::least_ring(config) };
        let mut experts = Self {
            reader_name: readers.first().map_or("none", |reader| reader.name()),
            fetcher: Fetcher::new(Arc::clone(&drives), readers),
            origin: None,
            caches: (0..config.num_hidden_layers).map(cache).collect(),
            room,
            bus: None,
            gpu_owner: None,
            card_slots: 0,
            prefetcher: Prefetcher::new(config.num_hidden_layers),
            counts: Counts::default(),
            waits: Waits::default(),
            choices: vec![0; config.expert_count()],
            drives,
        };
        experts.resize(room);
        experts
    }

    /// One token's reads in a layer, and half as many guesses.
    pub fn least_ring(config: &Config) -> usize {
        (3 * config.num_experts_per_token).div_ceil(2)
    }

    /// The memory that one expert takes.
    pub fn slot_bytes(config: &Config) -> usize {
        Buffers::new(&Pieces::new(config)).bytes_each()
    }

    /// The memory needed with no cache: the least ring, the blocks of stragglers, and the tables.
    pub fn least_bytes(config: &Config, drives: usize) -> usize {
        let buffers = Buffers::new(&Pieces::new(config));
        // A single drive is never asked twice, so only cancelled guesses can straggle.
        let stragglers = if drives > 1 { drives * fetcher::MOST_READS } else { 8 };
        let tables = config.num_hidden_layers
            * config.num_experts
            * (size_of::<(Option<Buffer>, Option<CardExpert>)>() + 32);
        Self::least_ring(config) * buffers.bytes_each() + buffers.spare_bytes(stragglers) + tables
    }

    pub fn drives(&self) -> &Drives {
        &self.drives
    }

    pub fn reader_name(&self) -> &'static str {
        self.reader_name
    }

    pub fn counts(&self) -> Counts {
        let bytes =
            self.fetcher.with(|dispatcher| dispatcher.reports().map(|drive| drive.bytes).sum());
        Counts { bytes, ..self.counts }
    }

    pub fn drive_reports(&self) -> Vec<DriveReport> {
        self.fetcher.with(|dispatcher| dispatcher.reports().cloned().collect())
    }

    /// How many are on the host, on the card, and on both.
    #[cfg(test)]
    pub fn held(&self) -> [usize; 3] {
        let all = || self.caches.iter().flat_map(|cache| cache.on_host.iter().zip(&cache.on_card));
        let count = |holds: fn(bool, bool) -> bool| {
            all().filter(|(host, card)| holds(host.is_some(), card.is_some())).count()
        };
        [count(|host, _| host), count(|_, card| card), count(|host, card| host && card)]
    }

    pub fn take_choices(&mut self) -> Vec<u32> {
        std::mem::replace(&mut self.choices, vec![0; self.drives.config.expert_count()])
    }

    /// While the drives have other work, only guesses that are nearly certain are read.
    pub fn set_drives_busy(&mut self, busy: bool) {
        self.prefetcher.least_chance =
            if busy { Prefetcher::BUSY_DRIVES } else { Prefetcher::IDLE_DRIVES };
    }

    /// What no longer fits goes back to the system.
    pub fn resize(&mut self, room: Room) {
        let before = std::mem::replace(&mut self.room, room);
        if let Some(bus) = &mut self.bus {
            bus.clear();
        }
        self.fetcher.with(|dispatcher| dispatcher.buffers.limit(room.slots + room.ring));
        if room.ring < before.ring {
            self.cancel_reads();
        }
        for layer in self.drives.config.expert_layers().filter(|_| room.slots < before.slots) {
            let cache = &self.caches[layer];
            let kept =
                cache.scores.keep(self.slots_of(layer), |expert| cache.on_host[expert].is_some());
            self.evict(layer, |expert| !kept[expert]);
        }
    }

    /// From now on, experts go to `card` to be used.
    pub fn send_to(&mut self, card: Arc<dyn Accelerator>) {
        self.bus = Some(Bus::new(card));
    }

    /// From now on, the buffers that a wide pass uses are offered to the GPU of `cpu`.
    pub fn share_with_gpu(&mut self, cpu: Arc<Cpu>) {
        self.gpu_owner = Some(cpu);
    }

    /// Besides its cache of `slots`, the card takes `queued` experts that arrive before their turn.
    pub fn resize_on_card(&mut self, slots: usize, queued: usize) {
        if let Some(bus) = &mut self.bus {
            bus.more_in_flight = queued;
        }
        let before = std::mem::replace(&mut self.card_slots, slots);
        for layer in self.drives.config.expert_layers().filter(|_| slots < before) {
            let slots = self.card_slots_of(layer);
            let cache = &mut self.caches[layer];
            let kept = cache.scores.keep(slots, |expert| cache.on_card[expert].is_some());
            cache.evict_from_card(|expert| !kept[expert]);
        }
    }

    /// Makes up to `count` more buffers now, on all threads. Clearing fresh pages would otherwise
    /// fall to the threads that submit reads, and hold up a fast drive. They are pinned for `card`.
    pub fn reserve(
        &mut self,
        count: usize,
        card: Option<&dyn Accelerator>,
        progress: &(impl Fn(f64) + Sync),
    ) -> Result<()> {
        // All buffers are mapped first, so that huge pages can span neighbours.
        let mut buffers = Vec::new();
        let outcome = self.fetcher.with(|dispatcher| {
            for buffer in std::iter::from_fn(|| dispatcher.buffers.make()).take(count) {
                buffers.push(buffer?);
            }
            Ok(())
        });
        let done = AtomicUsize::new(0);
        let total = buffers.len();
        buffers.par_iter_mut().for_each(|buffer| {
            for pages in buffer.pages_mut() {
                pages.touch();
            }
            if let Some(card) = card {
                card.pin(&mut buffer.pages_mut());
            }
            progress((done.fetch_add(1, Ordering::Relaxed) + 1) as f64 / total as f64);
        });
        self.fetcher.with(|dispatcher| {
            for buffer in buffers {
                dispatcher.buffers.release(buffer);
            }
        });
        outcome
    }

    fn index(&self, layer: usize, number: usize) -> usize {
        self.drives.config.expert_index(ExpertId { layer, number })
    }

    fn requests(&self, layer: usize, numbers: &[usize]) -> Vec<ExpertRequest> {
        let indices = numbers.iter().map(|&number| self.index(layer, number));
        indices.map(|index| (index, self.drives.holders(index))).collect()
    }

    fn slots_of(&self, layer: usize) -> usize {
        let layers = self.drives.config.expert_layers();
        eviction::share(self.room.slots, layer - layers.start, layers.len())
    }

    /// Counted from the last layer, so that the two shares add up evenly.
    fn card_slots_of(&self, layer: usize) -> usize {
        let layers = self.drives.config.expert_layers();
        eviction::share(self.card_slots, layers.end - 1 - layer, layers.len())
    }

    fn evict(&mut self, layer: usize, is_evicted: impl Fn(usize) -> bool) {
        self.fetcher
            .with(|dispatcher| self.caches[layer].evict(&mut dispatcher.buffers, is_evicted));
    }

    fn cancel_reads(&mut self) {
        self.fetcher.with(|dispatcher| {
            for (_, buffer) in dispatcher.need(&[]) {
                dispatcher.buffers.release(buffer);
            }
        });
    }
}

impl ExpertSource for Experts {
    fn deliver(&mut self, layer: usize, demand: &Demand) -> Result<impl ExpertDelivery> {
        let first = self.index(layer, 0);
        let cache = &self.caches[layer];
        if let Some(origin) = &mut self.origin {
            let uncached = (0..cache.on_host.len())
                .filter(|&number| demand.wants(number) && !cache.has(number));
            origin.provide(&self.drives, &Vec::from_iter(uncached.map(|number| first + number)))?;
        }
        Delivery::start(self, layer, demand)
    }
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self {
            reads: self.reads + more.reads,
            bytes: self.bytes + more.bytes,
            hits: self.hits + more.hits,
            sent: self.sent + more.sent,
        }
    }
}

impl std::ops::Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            reads: self.reads - earlier.reads,
            bytes: self.bytes - earlier.bytes,
            hits: self.hits - earlier.hits,
            sent: self.sent - earlier.sent,
        }
    }
}
