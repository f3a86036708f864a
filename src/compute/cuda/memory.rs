//! Memory that kernels can reach. It is taken and given back in the order of the compute queue, so
//! it may be dropped while kernels that use it are still waiting.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once};

use anyhow::{Result, ensure};
use bytemuck::Pod;
use cudarc::driver::sys as cu;

use super::driver::{Argument, Driver, Queue, arguments};
use crate::compute::CardProfile;
use crate::os::Pages;
use crate::os::system::show_bytes;

pub struct Memory {
    pub(super) driver: Arc<Driver>,
    /// Zero if the card has failed, or for a pageable state.
    pub address: u64,
    pub bytes: usize,
    kind: Kind,
    /// Whether it holds a lasting KDA state.
    is_delta: bool,
}

enum Kind {
    Plain,
    State,
    /// A state for which the card has no room. Kernels reach it over the bus.
    Spilled {
        _pages: Pages,
    },
    /// A spilled state that could not be pinned. Kernels work on a copy, which is made for each use.
    Pageable(Mutex<Pages>),
}

impl Memory {
    /// Allocates on the card, and leaves the content undefined.
    pub fn new(driver: &Arc<Driver>, bytes: usize) -> Self {
        let mut address = 0;
        let stream = driver.stream(Queue::Compute);
        // SAFETY: the call writes one address.
        let mut allocate = || unsafe { cu::cuMemAllocAsync(&mut address, bytes.max(1), stream) };
        driver.call("an allocation", || match allocate() {
            cu::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                driver.release_retained();
                allocate()
            }
            outcome => outcome,
        });
        driver.peak_bytes.fetch_max(driver.held_bytes.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Self { driver: Arc::clone(driver), address, bytes, kind: Kind::Plain, is_delta: false }
    }

    pub fn floats(driver: &Arc<Driver>, count: usize) -> Self {
        Self::new(driver, count * size_of::<f32>())
    }

    /// Memory for a sequence's KDA state, which may spill like [`Self::for_history`].
    pub fn for_delta(driver: &Arc<Driver>, floats: usize) -> Self {
        let bytes = floats * size_of::<f32>();
        let most_bytes = CardProfile::delta_room(driver.most_state_bytes.load(Relaxed));
        let mut memory = if driver.delta_bytes[0].load(Relaxed) + bytes <= most_bytes {
            Self::for_history(driver, floats)
        } else {
            Self::spilled_or_failed(driver, bytes)
        };
        memory.is_delta = true;
        driver.delta_bytes[usize::from(memory.is_spilled())].fetch_add(bytes, Relaxed);
        memory
    }

    /// Memory for a sequence's entries. It may not be on the card, so kernels reach it through
    /// [`Self::reading`] and [`Self::updating`].
    pub fn for_history(driver: &Arc<Driver>, floats: usize) -> Self {
        let bytes = floats * size_of::<f32>();
        let add = |held: usize| {
            Some(held + bytes).filter(|&sum| sum <= driver.most_state_bytes.load(Relaxed))
        };
        if driver.state_bytes.fetch_update(Relaxed, Relaxed, add).is_err() {
            return Self::spilled_or_failed(driver, bytes);
        }
        let mut memory = Self::new(driver, bytes);
        memory.kind = Kind::State;
        memory
    }

    fn spilled_or_failed(driver: &Arc<Driver>, bytes: usize) -> Self {
        Self::spilled(driver, bytes).unwrap_or_else(|error| {
            driver.fail(format!(
                "{} (for a state in the host's memory)",
                error.to_string().replace('\n', " ")
            ));
            Self::new(driver, bytes)
        })
    }

    fn spilled(driver: &Arc<Driver>, bytes: usize) -> Result<Self> {
        let mut pages = Pages::for_weights(bytes)?;
        pin(driver, &mut [&mut pages]);
        let (address, kind) = if pages.is_pinned() {
            (driver.address_of(&pages)?, Kind::Spilled { _pages: pages })
        } else {
            (0, Kind::Pageable(Mutex::new(pages)))
        };
        Ok(Self { driver: Arc::clone(driver), address, bytes, kind, is_delta: false })
    }

    pub fn is_spilled(&self) -> bool {
        matches!(self.kind, Kind::Spilled { .. } | Kind::Pageable(_))
    }

    #[cfg(test)]
    pub fn is_pageable(&self) -> bool {
        matches!(self.kind, Kind::Pageable(_))
    }

    /// Gives `launch` an address at which its kernels can read these `floats`.
    pub fn reading(&self, floats: Range<usize>, launch: impl FnOnce(u64)) {
        let Kind::Pageable(pages) = &self.kind else { return launch(self.at(floats.start)) };
        let pages = pages.lock().expect("no holder panics");
        let copy = Self::holding(&self.driver, &pages.view::<f32>()[floats]);
        launch(copy.address);
    }

    /// Gives `launch` an address at which its kernels can read and write these `floats`.
    pub fn updating(&self, floats: Range<usize>, launch: impl FnOnce(u64)) {
        let Kind::Pageable(pages) = &self.kind else { return launch(self.at(floats.start)) };
        let mut pages = pages.lock().expect("no holder panics");
        let bytes = &mut pages[floats.start * size_of::<f32>()..floats.end * size_of::<f32>()];
        let copy = Self::holding(&self.driver, bytes);
        launch(copy.address);
        // The driver keeps a failure, and reports it to whoever next needs a result.
        let _ = copy.read_into(bytes, Queue::Compute);
    }

    /// `values` must not be pinned: the driver then copies them before it returns.
    pub fn holding<T: Pod>(driver: &Arc<Driver>, values: &[T]) -> Self {
        let memory = Self::new(driver, size_of_val(values));
        memory.start_writing(0, bytemuck::cast_slice(values), Queue::Compute);
        memory
    }

    /// If `bytes` are pinned, they should stay as they are until the queue has passed this point.
    pub fn start_writing(&self, offset: usize, bytes: &[u8], queue: Queue) {
        // SAFETY: the bytes are mapped, and if they are read later, their pin keeps them from the system.
        unsafe { self.start_writing_range(offset, bytes.as_ptr_range(), queue) }
    }

    /// # Safety
    /// `from` must be mapped. If it is pinned, one pin must cover all of it.
    pub unsafe fn start_writing_range(&self, offset: usize, from: Range<*const u8>, queue: Queue) {
        let bytes = from.end.addr() - from.start.addr();
        assert!(offset + bytes <= self.bytes && !self.is_spilled());
        let to = self.address + offset as u64;
        let stream = self.driver.stream(queue);
        // SAFETY: the caller's promise; the bytes are only read.
        self.driver.call("a copy", || unsafe {
            cu::cuMemcpyHtoDAsync_v2(to, from.start.cast(), bytes, stream)
        });
    }

    /// Reads the whole content, once the compute queue has got here.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        self.read_in(Queue::Compute)
    }

    pub fn read_in<T: Pod>(&self, queue: Queue) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.bytes / size_of::<T>()];
        self.read_into(bytemuck::cast_slice_mut(&mut values), queue).map(|()| values)
    }

    /// `out` must not be pinned.
    fn read_into(&self, out: &mut [u8], queue: Queue) -> Result<()> {
        assert!(out.len() <= self.bytes && !self.is_spilled());
        let stream = self.driver.stream(queue);
        // SAFETY: the call fills `out`, and a copy to memory that is not pinned is over when it returns.
        self.driver.call("a copy", || unsafe {
            cu::cuMemcpyDtoHAsync_v2(out.as_mut_ptr().cast(), self.address, out.len(), stream)
        });
        self.driver.drain(queue)
    }

    #[must_use]
    pub fn zeroed(self) -> Self {
        let stream = self.driver.stream(Queue::Compute);
        // The system has cleared a spilled one.
        if !self.is_spilled() {
            // SAFETY: the range is ours, and on the card.
            self.driver.call("clearing", || unsafe {
                cu::cuMemsetD32Async(self.address, 0, self.bytes / 4, stream)
            });
        }
        self
    }

    /// The address of the f32 at `index`.
    pub fn at(&self, index: usize) -> u64 {
        self.address + (index * size_of::<f32>()) as u64
    }

    pub fn float_count(&self) -> usize {
        self.bytes / size_of::<f32>()
    }

    /// Fills the start of the memory with `count` values.
    pub fn copy_from(&self, from: u64, count: usize) {
        self.updating(0..count, |to| self.driver.copy_rows((from, 0), (to, 0), 1, count));
    }

    /// A copy that is on the card.
    pub fn on_card(&self) -> Self {
        let count = self.float_count();
        if let Kind::Pageable(pages) = &self.kind {
            let pages = pages.lock().expect("no holder panics");
            return Self::holding(&self.driver, &pages.view::<f32>()[..count]);
        }
        let copy = Self::floats(&self.driver, count);
        copy.copy_from(self.address, count);
        copy
    }
}

impl Driver {
    /// Where kernels find pinned memory.
    pub fn address_of(&self, bytes: &[u8]) -> Result<u64> {
        if self.shares_addresses {
            return Ok(bytes.as_ptr().expose_provenance() as u64);
        }
        let mut address = 0;
        let start = bytes.as_ptr().cast_mut().cast();
        // SAFETY: the call writes one address.
        self.attempt(|| unsafe { cu::cuMemHostGetDevicePointer_v2(&mut address, start, 0) })
            .map(|()| address)
    }

    /// Each end is an address, and the values from one row to the next.
    pub fn copy_rows(&self, from: (u64, usize), to: (u64, usize), rows: usize, width: usize) {
        let count = rows * width;
        assert!(u32::try_from(count).is_ok());
        self.launch_over("copy_rows", count, arguments![from.0, from.1, to.0, to.1, width, count]);
    }
}

impl From<&Memory> for Argument<'_> {
    fn from(memory: &Memory) -> Self {
        Self::Word(memory.address)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if self.is_delta {
            self.driver.delta_bytes[usize::from(self.is_spilled())].fetch_sub(self.bytes, Relaxed);
        }
        if self.is_spilled() {
            // Kernels may have yet to use it. Whoever needs their results hears of a failure.
            let _ = self.driver.finish();
            return;
        }
        if matches!(self.kind, Kind::State) {
            self.driver.state_bytes.fetch_sub(self.bytes, Relaxed);
        }
        self.driver.held_bytes.fetch_sub(self.bytes, Relaxed);
        let stream = self.driver.stream(Queue::Compute);
        // SAFETY: the address is ours alone, and is freed after all work so far.
        self.driver.call("freeing memory", || unsafe { cu::cuMemFreeAsync(self.address, stream) });
    }
}

/// Keeps some of the host's pages in place, so that the card can read them by itself.
struct Pin {
    driver: Arc<Driver>,
    start: usize,
    bytes: usize,
}

impl Pin {
    fn new(driver: &Arc<Driver>, start: *mut u8, bytes: usize) -> Result<Self> {
        let most_bytes = driver.most_pinned_bytes.load(Relaxed);
        let add = |pinned: usize| Some(pinned + bytes).filter(|&sum| sum <= most_bytes);
        let fits = driver.pinned_bytes.fetch_update(Relaxed, Relaxed, add).is_ok();
        ensure!(fits, "the limit on this system is {}", show_bytes(most_bytes as u64));
        // SAFETY: `Pages` drops its pin before it unmaps the range.
        if let Err(refusal) = unsafe { driver.pin(start, bytes) } {
            driver.pinned_bytes.fetch_sub(bytes, Relaxed);
            return Err(refusal);
        }
        Ok(Self { driver: Arc::clone(driver), start: start.expose_provenance(), bytes })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.driver.unpin(self.start);
        self.driver.pinned_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// Makes copies from `all` several times as fast. A refusal costs speed only.
pub fn pin(driver: &Arc<Driver>, all: &mut [&mut Pages]) {
    static NOTED: Once = Once::new();
    if let Err(error) = Pages::pin(all, |start, bytes| Pin::new(driver, start, bytes)) {
        NOTED.call_once(|| {
            tracing::warn!("cannot pin more memory ({error}), so copies to the card are slower")
        });
    }
}
