//! Memory that other programs have taken since the start. The cache and the trunk give it up, because
//! paging costs far more than reading.

use std::time::{Duration, Instant};

use crate::io::system::{self, show_bytes};

const INTERVAL: Duration = Duration::from_secs(1);

pub struct Pressure {
    /// What was left to the rest of the machine.
    pub air_bytes: usize,
    pub ceded_bytes: usize,
    checked: Instant,
}

impl Pressure {
    pub fn new() -> Self {
        Self { air_bytes: 0, ceded_bytes: 0, checked: Instant::now() }
    }

    /// Looks, now and then, at what the rest of the machine has left. Returns whether we cede more or less.
    pub fn heed(&mut self, limit: usize) -> bool {
        if self.checked.elapsed() < INTERVAL {
            return false;
        }
        self.checked = Instant::now();
        let was_free = self.ceded_bytes == 0;
        let changed = self.adjust(limit, system::memory().usable_bytes as usize);
        if changed && was_free {
            let ceded = show_bytes(self.ceded_bytes as u64);
            tracing::warn!(
                "other programs need memory; giving up {ceded} for now rather than swap"
            );
        }
        changed
    }

    /// Moves only by a good step, so that the cache does not follow every flicker.
    pub fn adjust(&mut self, limit: usize, usable: usize) -> bool {
        let wanted = (limit + self.air_bytes).saturating_sub(usable).min(limit);
        let step = (self.air_bytes / 2).max(limit / 128);
        let moves =
            wanted.abs_diff(self.ceded_bytes) > step || (wanted == 0 && self.ceded_bytes > 0);
        if moves {
            self.ceded_bytes = wanted;
        }
        moves
    }
}
