//! Page-aligned memory that goes back to the system when dropped.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};
use std::{mem, slice};

use anyhow::{Result, anyhow};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

use super::platform;

/// Zeroed, page-aligned bytes. Unlike the heap's, their release is certain, which the memory plan
/// relies on.
#[derive(Debug)]
pub struct Pages {
    /// This value alone owns the memory from here to the end of the last page of `bytes`.
    start: *mut u8,
    bytes: usize,
    /// A device's registration of these pages and their neighbours. It must end before any of them is unmapped.
    pin: Option<Arc<Mutex<Pin>>>,
    /// `None` for one part of a mapping that [`Pages::side_by_side`] has split.
    mapping: Option<MmapRaw>,
}

#[derive(Debug)]
enum Pin {
    Held { _registration: Box<dyn Any + Send> },
    Refused,
    Ended,
}

// SAFETY: `Pages` owns its memory as a `Box<[u8]>` does.
unsafe impl Send for Pages {}
// SAFETY: a shared `Pages` only lets its memory be read.
unsafe impl Sync for Pages {}

impl Pages {
    /// The memory that `bytes` really take.
    pub fn rounded(bytes: usize) -> usize {
        bytes.max(1).next_multiple_of(rustix::param::page_size())
    }

    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self::owning(map(bytes)?, bytes))
    }

    /// Memory for weights, which are swept once per token: in huge pages on Linux, locked on macOS.
    pub fn for_weights(bytes: usize) -> Result<Self> {
        Ok(Self::owning(map_for_weights(bytes)?, bytes))
    }

    fn owning(mapping: MmapRaw, bytes: usize) -> Self {
        Self { start: mapping.as_mut_ptr(), bytes, pin: None, mapping: Some(mapping) }
    }

    /// A buffer of at least `bytes` for a drive to fill. In huge pages a read is one stretch of
    /// physical memory, which some drives serve five times as fast.
    pub fn for_reads(bytes: usize) -> Result<Self> {
        Self::for_weights(Self::size_for_reads(bytes))
    }

    pub fn size_for_reads(bytes: usize) -> usize {
        const HUGE_PAGE: usize = 2 << 20;
        if bytes < HUGE_PAGE / 4 { bytes } else { bytes.next_multiple_of(HUGE_PAGE) }
    }

    /// Neighbours in one mapping, so that huge pages can span them, each with an owner of its own.
    pub fn side_by_side(sizes: &[usize]) -> Result<Vec<Self>> {
        assert!(!sizes.is_empty());
        let whole = map_for_weights(sizes.iter().copied().map(Self::rounded).sum())?;
        let mut next = whole.as_mut_ptr();
        // The mapping's pages pass to the parts, which cover them exactly.
        mem::forget(whole);
        let part = |&bytes: &usize| {
            let start = next;
            next = start.wrapping_add(Self::rounded(bytes));
            Self { start, bytes, pin: None, mapping: None }
        };
        Ok(sizes.iter().map(part).collect())
    }

    /// Makes the system supply every page now instead of at its first use. It overwrites a byte of each.
    pub fn touch(&mut self) {
        for byte in self.iter_mut().step_by(super::ALIGNMENT) {
            *byte = 0;
        }
    }

    /// Lets `register` tell a device of each stretch of neighbours among `all` that it has not heard of. One copy
    /// can then span a stretch. The result of `register` is dropped with the first of its pages.
    pub fn pin<T: Any + Send>(
        all: &mut [&mut Self],
        register: impl Fn(*mut u8, usize) -> Result<T>,
    ) -> Result<()> {
        let is_new = |pages: &Self| pages.pin_is(|pin| matches!(pin, Pin::Ended));
        let joins = |a: &&mut Self, b: &&mut Self| is_new(a) && is_new(b) && a.end() == b.start;
        let mut outcome = Ok(());
        for stretch in all.chunk_by_mut(joins).filter(|stretch| is_new(stretch[0])) {
            let bytes = stretch.iter().map(|pages| Self::rounded(pages.bytes)).sum();
            let pin = match register(stretch[0].start, bytes) {
                Ok(registration) => Pin::Held { _registration: Box::new(registration) },
                Err(refusal) => {
                    outcome = Err(refusal);
                    Pin::Refused
                }
            };
            let pin = Arc::new(Mutex::new(pin));
            for pages in stretch {
                pages.pin = Some(Arc::clone(&pin));
            }
        }
        outcome
    }

    pub fn is_pinned(&self) -> bool {
        self.pin_is(|pin| matches!(pin, Pin::Held { .. }))
    }

    fn pin_is(&self, holds: impl Fn(&Pin) -> bool) -> bool {
        match &self.pin {
            Some(pin) => holds(&pin.lock().expect("no holder panics")),
            None => holds(&Pin::Ended),
        }
    }

    fn end(&self) -> *mut u8 {
        self.start.wrapping_add(Self::rounded(self.bytes))
    }

    pub fn view<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self)
    }

    pub fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
    }
}

fn map(bytes: usize) -> Result<MmapRaw> {
    MmapMut::map_anon(Pages::rounded(bytes)).map(MmapRaw::from).map_err(|error| {
        anyhow!(
            "the system refused {bytes} more bytes of memory: {error}.\nClose other programs, or set \
             a lower --memory."
        )
    })
}

fn map_for_weights(bytes: usize) -> Result<MmapRaw> {
    map(bytes).inspect(platform::prepare_for_weights)
}

impl Deref for Pages {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, initialised and ours until we are dropped.
        unsafe { slice::from_raw_parts(self.start, self.bytes) }
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and we are borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start, self.bytes) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if let Some(pin) = &self.pin {
            *pin.lock().expect("no holder panics") = Pin::Ended;
        }
        if self.mapping.is_none() {
            // memmap2 can only unmap a mapping whole.
            // SAFETY: these pages are ours alone, and nothing borrows them any longer.
            let _ = unsafe { rustix::mm::munmap(self.start.cast(), Self::rounded(self.bytes)) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_are_aligned_apart_and_outlive_each_other() {
        let mut parts = Pages::side_by_side(&[5, 70_000, 0, 4096]).unwrap();
        for (part, mark) in parts.iter_mut().zip(1..) {
            part.fill(mark);
        }
        assert!(parts.iter().all(|part| part.as_ptr().addr().is_multiple_of(Pages::rounded(1))));
        parts.remove(1);
        assert_eq!(
            parts.iter().flat_map(|part| part.to_vec()).collect::<Vec<_>>(),
            [&[1; 5][..], &[4; 4096]].concat()
        );
    }

    #[test]
    fn neighbours_share_a_pin_which_ends_with_the_first_of_them() {
        let page = Pages::rounded(1);
        let live = Arc::new(());
        let sizes = Mutex::new(Vec::new());
        let pin = |parts: &mut Vec<Pages>| {
            let register = |_, bytes| {
                sizes.lock().unwrap().push(bytes / page);
                Ok(Arc::clone(&live))
            };
            Pages::pin(&mut Vec::from_iter(parts), register).unwrap();
        };
        let mut parts = Pages::side_by_side(&[1, page + 1, page, page]).unwrap();
        pin(&mut parts);
        pin(&mut parts);
        assert!(parts.iter().all(Pages::is_pinned));
        parts.remove(1);
        assert!(Arc::strong_count(&live) == 1 && !parts.iter().any(Pages::is_pinned));
        pin(&mut parts);
        assert_eq!(*sizes.lock().unwrap(), [5, 1, 2]);
    }
}
