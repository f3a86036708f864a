//! Page-aligned memory that goes back to the system when dropped.

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::MmapMut;

/// Zeroed, page-aligned bytes. Unlike the heap's, their release is certain, which the memory plan
/// relies on.
#[derive(Debug)]
pub struct Pages(MmapMut);

impl Pages {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes).with_context(|| {
            format!(
                "the system refused {bytes} more bytes of memory. Close other programs, or set a \
                 lower --memory"
            )
        })?;
        Ok(Self(map))
    }

    /// Memory for weights, which are swept once per token.
    pub fn for_weights(bytes: usize) -> Result<Self> {
        let pages = Self::new(bytes)?;
        // Both are hints: a refusal costs speed only.
        #[cfg(target_os = "linux")]
        let _ = pages.0.advise(memmap2::Advice::HugePage);
        // macOS would otherwise compress weights that have been idle for a moment.
        #[cfg(target_os = "macos")]
        let _ = pages.0.lock();
        Ok(pages)
    }

    /// Makes the system supply every page now instead of at its first use.
    pub fn touch(&mut self) {
        self.0.iter_mut().step_by(super::ALIGNMENT).for_each(|byte| *byte = 0);
    }

    pub fn view<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    pub fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
