//! The memory of one submission: its tiles and terms, and its results.

use std::sync::Arc;

use anyhow::{Context, Result};
use wgpu::BufferUsages;

use super::memory::Adopted;
use super::operands::TermPair;
use super::tiles::{MOST_TILES, Tile};
use crate::os::Pages;

/// Each dispatch's tiles start on a binding's boundary, which at worst leaves three places in four empty.
pub const TABLE_BYTES: usize = 4 * MOST_TILES * size_of::<Tile>();
/// Enough for 1,024 rows of K3's experts, and for 128 of its widest input.
pub const MOST_PAIRS: usize = 160_000;
/// Enough for the same rows of all products but the head's.
pub const MOST_RESULTS: usize = 9 << 20;
const INPUT_BYTES: usize = TABLE_BYTES + MOST_PAIRS * size_of::<TermPair>();
const OUTPUT_BYTES: usize = (MOST_TILES + MOST_RESULTS) * size_of::<f32>();

/// Pages that both sides use.
pub struct Shared {
    pub pages: Pages,
    pub adopted: wgpu::Buffer,
    /// A discrete card works on a copy in its own memory.
    pub copy: Option<wgpu::Buffer>,
}

pub struct Workspace {
    pub input: Shared,
    pub output: Shared,
    /// Where a discrete card gets the experts of a submission.
    pub experts: Option<wgpu::Buffer>,
}

pub fn card_buffer(device: &wgpu::Device, bytes: u64) -> wgpu::Buffer {
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size: bytes,
        usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
        mapped_at_creation: false,
    })
}

impl Shared {
    /// The buffer that shaders use.
    pub fn bound(&self) -> &wgpu::Buffer {
        self.copy.as_ref().unwrap_or(&self.adopted)
    }
}

impl Workspace {
    /// `card` is the device, if it is discrete.
    pub fn new(memory: &Arc<Adopted>, card: Option<&wgpu::Device>) -> Result<Self> {
        let shared = |bytes| {
            let mut pages = Pages::for_weights(bytes)?;
            // The memory plan counts what is resident when it is made.
            pages.touch();
            memory.adopt(&mut [&mut pages])?;
            let adopted = memory.find(&pages).context("its memory was not adopted")?.buffer;
            let copy = card.map(|device| card_buffer(device, bytes as u64));
            anyhow::Ok(Shared { pages, adopted, copy })
        };
        Ok(Self { input: shared(INPUT_BYTES)?, output: shared(OUTPUT_BYTES)?, experts: None })
    }

    pub fn pairs_mut(&mut self, count: usize) -> &mut [TermPair] {
        bytemuck::cast_slice_mut(
            &mut self.input.pages[TABLE_BYTES..][..count * size_of::<TermPair>()],
        )
    }

    pub fn table_mut(&mut self) -> &mut [Tile] {
        bytemuck::cast_slice_mut(&mut self.input.pages[..TABLE_BYTES])
    }

    /// The stamps, and then the results.
    pub fn floats(&self) -> &[f32] {
        self.output.pages.view()
    }
}
