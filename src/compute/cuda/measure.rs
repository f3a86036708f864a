//! What the card's memory and its bus can move.

use std::time::Instant;

use anyhow::Result;
use cudarc::driver::sys as cu;

use super::Card;
use super::driver::Queue;
use super::memory::Memory;
use crate::compute::{Accelerator, Rates};
use crate::os::Pages;

/// Several times the largest cache of a card.
const BYTES: usize = 512 << 20;
/// The best of so many rounds counts, each of so many copies.
const ROUNDS: usize = 3;
const COPIES: usize = 4;

impl Card {
    pub(super) fn measure_rates(&self) -> Result<Rates> {
        let [from, to] = [BYTES; 2].map(|bytes| Memory::new(&self.driver, bytes));
        let mut pages = Pages::for_weights(BYTES / 4)?;
        pages.touch();
        self.pin(&mut [&mut pages]);
        let rate = |bytes: usize, copy: &dyn Fn()| {
            let mut best: f64 = 0.0;
            for _ in 0..ROUNDS {
                let started = Instant::now();
                for _ in 0..COPIES {
                    copy();
                }
                self.finish()?;
                best = best.max((COPIES * bytes) as f64 / started.elapsed().as_secs_f64());
            }
            anyhow::Ok(best)
        };
        let stream = self.driver.stream(Queue::Compute);
        // SAFETY: both ranges are ours, and on the card.
        let copy = || unsafe { cu::cuMemcpyDtoDAsync_v2(to.address, from.address, BYTES, stream) };
        let within = || _ = self.driver.call("a copy", copy);
        Ok(Rates {
            bus: rate(pages.len(), &|| from.start_writing(0, &pages, Queue::Compute))?,
            memory: rate(2 * BYTES, &within)?,
        })
    }
}
