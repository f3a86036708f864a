//! The quick way back to the host for small results.
//!
//! A kernel writes them into pinned memory. The driver's own copy would stage them, and wait its turn at a copy
//! engine, on the critical path of every layer.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use bytemuck::Pod;

use super::driver::{Driver, Queue, arguments};
use super::memory::{Memory, pin};
use crate::os::Pages;

/// Enough for a row of K3's logits.
pub const BYTES: usize = 1 << 20;

pub struct Mailbox(Mutex<Pages>);

impl Mailbox {
    pub fn new(driver: &Arc<Driver>) -> Result<Self> {
        let mut pages = Pages::new(BYTES)?;
        pin(driver, &mut [&mut pages]);
        Ok(Self(Mutex::new(pages)))
    }

    /// Reads the whole of `memory`, once `queue` has got here.
    pub fn read<T: Pod>(&self, memory: &Memory, queue: Queue) -> Result<Vec<T>> {
        let driver = &memory.driver;
        let usable = self.0.try_lock().ok().filter(|pages| pages.is_pinned());
        let Some(pages) = usable.filter(|_| memory.bytes <= BYTES) else {
            return memory.read_in(queue);
        };
        let Ok(address) = driver.address_of(&pages) else { return memory.read_in(queue) };
        let count = memory.float_count();
        let arguments = arguments![memory, 0_usize, address, 0_usize, count, count];
        driver.launch_in(queue, "copy_rows", [count.div_ceil(256), 1, 1], 256, arguments);
        driver.drain(queue)?;
        Ok(bytemuck::cast_slice(&pages[..memory.bytes]).to_vec())
    }
}
