//! The host's pages that the GPU has adopted. They stay the host's: drives read into them, and nothing is copied.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Result, ensure};
use wgpu::BufferUsages;

use super::platform::Native;
use crate::os::Pages;
use crate::os::system::show_bytes;

pub struct Adopted {
    pub native: Native,
    most_buffer_bytes: u64,
    ranges: Mutex<Ranges>,
}

struct Ranges {
    /// By the address of their first page.
    buffers: BTreeMap<usize, wgpu::Buffer>,
    /// What the system's working-set limit still allows.
    spare_bytes: usize,
}

/// A place in one of the GPU's buffers.
#[derive(Clone)]
pub struct Place {
    pub buffer: wgpu::Buffer,
    pub offset: u64,
}

/// Ends an adoption when the pages go.
struct Adoption {
    all: Arc<Adopted>,
    start: usize,
}

impl Adopted {
    pub fn new(native: Native, most_buffer_bytes: u64) -> Self {
        // The rest is left to the display and to other programs.
        let spare_bytes = native.working_set_bytes / 16 * 15;
        let ranges = Ranges { buffers: BTreeMap::new(), spare_bytes };
        Self { native, most_buffer_bytes, ranges: Mutex::new(ranges) }
    }

    fn ranges(&self) -> MutexGuard<'_, Ranges> {
        self.ranges.lock().expect("no holder panics")
    }

    /// Neighbours become one buffer. Pages that were adopted or refused before are left alone.
    pub fn adopt(self: &Arc<Self>, all: &mut [&mut Pages]) -> Result<()> {
        Pages::pin(all, |start, bytes| {
            let mut ranges = self.ranges();
            ensure!(
                bytes <= ranges.spare_bytes,
                "the system lets it use {}",
                show_bytes(self.native.working_set_bytes as u64)
            );
            ensure!(
                bytes as u64 <= self.most_buffer_bytes,
                "a matrix is too large for its buffers"
            );
            let wanted = wgpu::BufferDescriptor {
                label: None,
                size: bytes as u64,
                usage: BufferUsages::STORAGE
                    | BufferUsages::COPY_SRC
                    | BufferUsages::COPY_DST
                    | BufferUsages::MAP_READ,
                mapped_at_creation: false,
            };
            // SAFETY: `Pages` gives whole pages, and drops the adoption before it unmaps any of them.
            let buffer = unsafe { self.native.import(start, &wanted) }?;
            ranges.buffers.insert(start.addr(), buffer);
            ranges.spare_bytes -= bytes;
            Ok(Adoption { all: Arc::clone(self), start: start.addr() })
        })
    }

    /// Where the GPU finds `bytes`, if it has adopted them and they start on a word.
    pub fn find(&self, bytes: &[u8]) -> Option<Place> {
        let address = bytes.as_ptr().addr();
        let ranges = self.ranges();
        let (start, buffer) = ranges.buffers.range(..=address).next_back()?;
        let offset = (address - start) as u64;
        let is_usable = offset + bytes.len() as u64 <= buffer.size() && offset.is_multiple_of(4);
        is_usable.then(|| Place { buffer: buffer.clone(), offset })
    }

    #[cfg(test)]
    pub fn held_bytes(&self) -> usize {
        self.ranges().buffers.values().map(|buffer| buffer.size() as usize).sum()
    }

    #[cfg(test)]
    pub fn allow(&self, more_bytes: usize) {
        self.ranges().spare_bytes = more_bytes;
    }
}

impl Drop for Adoption {
    fn drop(&mut self) {
        let mut ranges = self.all.ranges();
        let buffer = ranges.buffers.remove(&self.start).expect("it was adopted once");
        ranges.spare_bytes += buffer.size() as usize;
        self.all.native.release(&buffer);
    }
}
