//! The routed experts: a cache for each layer, in front of the drives.

mod delivery;
mod layout;
mod recency;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use rayon::prelude::*;

use crate::checkpoint::{Checkpoint, Config};
use crate::io::{Pages, Reader};
pub use delivery::Delivery;
use layout::{Layout, Parts};
use recency::Recency;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// Experts read from a drive, and their size.
    pub reads: u64,
    pub bytes: u64,
    /// Experts found in the cache.
    pub hits: u64,
}

struct Loaded {
    buffer: Pages,
    parts: Parts,
}

/// One layer's part of the cache.
struct Shelf {
    experts: Vec<Option<Loaded>>,
    recency: Recency,
}

pub struct Experts {
    checkpoint: Arc<Checkpoint>,
    layout: Layout,
    reader: Reader,
    shelves: Vec<Shelf>,
    /// Experts that the cache may hold between deliveries.
    slots: usize,
    /// Also the number of buffers beyond `slots`.
    reads_at_once: usize,
    /// All that exist: cached, being read or spare. Each is made when first needed.
    buffers: usize,
    spare: Vec<Pages>,
    counts: Counts,
}

impl Experts {
    /// Starts with no cache; see [`Experts::resize_cache`].
    pub fn new(checkpoint: Arc<Checkpoint>, reader: Reader) -> Self {
        let config = &checkpoint.config;
        let shelf = |_| Shelf {
            experts: (0..config.num_experts).map(|_| None).collect(),
            recency: Recency::new(config.num_experts),
        };
        Self {
            layout: Layout::new(config),
            reader,
            shelves: (0..config.num_hidden_layers).map(shelf).collect(),
            slots: 0,
            reads_at_once: config.num_experts_per_token,
            buffers: 0,
            spare: Vec::new(),
            counts: Counts::default(),
            checkpoint,
        }
    }

    /// The memory that one cached expert takes.
    pub fn slot_bytes(config: &Config) -> usize {
        // Apple Silicon's page size, the largest in use.
        Layout::new(config).buffer_bytes().next_multiple_of(16 << 10)
    }

    /// The memory needed with no cache: buffers for one token's reads in a layer, and the tables.
    pub fn least_bytes(config: &Config) -> usize {
        let tables =
            config.num_hidden_layers * config.num_experts * (size_of::<Option<Loaded>>() + 16);
        config.num_experts_per_token * Self::slot_bytes(config) + tables
    }

    pub fn reader_name(&self) -> &'static str {
        self.reader.name()
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Sets how many experts the cache may hold. What no longer fits goes back to the system.
    pub fn resize_cache(&mut self, slots: usize) {
        let shrinks = slots < self.slots;
        self.slots = slots;
        if shrinks {
            for layer in self.checkpoint.config.expert_layers() {
                let shelf = &self.shelves[layer];
                let kept = shelf
                    .recency
                    .keep(self.slots_of(layer), |expert| shelf.experts[expert].is_some());
                self.evict(layer, |expert| !kept[expert]);
            }
            let excess = self.buffers.saturating_sub(slots + self.reads_at_once);
            self.spare.truncate(self.spare.len() - excess);
            self.buffers -= excess;
        }
    }

    /// Makes the buffers for `reads` reads now, on all threads. Clearing fresh pages would otherwise
    /// fall to the one thread that submits reads, and hold up a fast drive.
    pub fn reserve(&mut self, reads: usize, progress: &(impl Fn(f64) + Sync)) -> Result<()> {
        let (count, bytes) = (
            reads.min(self.slots + self.reads_at_once).saturating_sub(self.buffers),
            self.layout.buffer_bytes(),
        );
        // All are mapped first, so that huge pages can span neighbours.
        let mut buffers =
            (0..count).map(|_| Pages::for_weights(bytes)).collect::<Result<Vec<_>>>()?;
        let done = AtomicUsize::new(0);
        buffers.par_iter_mut().for_each(|buffer| {
            buffer.touch();
            progress((done.fetch_add(1, Ordering::Relaxed) + 1) as f64 / count as f64);
        });
        self.buffers += count;
        self.spare.append(&mut buffers);
        Ok(())
    }

    /// Starts reading the experts that a pass needs in `layer`. `uses` names each once, with the
    /// last row that chose it.
    pub fn deliver(&mut self, layer: usize, uses: &[(usize, usize)]) -> Result<Delivery<'_>> {
        Delivery::start(self, layer, uses)
    }

    fn slots_of(&self, layer: usize) -> usize {
        let layers = self.checkpoint.config.expert_layers();
        recency::share(self.slots, layer - layers.start, layers.len())
    }

    fn evict(&mut self, layer: usize, goes: impl Fn(usize) -> bool) {
        let experts = self.shelves[layer].experts.iter_mut().enumerate();
        let evicted = experts.filter_map(|(expert, loaded)| loaded.take_if(|_| goes(expert)));
        self.spare.extend(evicted.map(|loaded| loaded.buffer));
    }
}

impl std::ops::Sub for Counts {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self {
            reads: self.reads - earlier.reads,
            bytes: self.bytes - earlier.bytes,
            hits: self.hits - earlier.hits,
        }
    }
}
