//! Cuts a submission's products into tiles, and gathers the tiles that can share a dispatch.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::memory::Place;
use super::operands::{Product, Run};
use super::shaders::{TILE_OUTPUTS, TILE_ROWS};
use crate::compute::PANEL;

/// No GPU needs bindings to be aligned further.
pub const BINDING_ALIGNMENT: u64 = 256;
/// The most tiles in a submission. Results begin with a stamp for each.
pub const MOST_TILES: usize = 1 << 14;

/// One workgroup's work, as in `source/tile.wgsl`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    /// In words from the start of their binding.
    weights: u32,
    /// In bytes from the start of theirs.
    scales: u32,
    first_row: u32,
    rows: u32,
    out: u32,
    outputs: u32,
    stride: u32,
    blocks: u32,
    pub stamp_at: u32,
    pub stamp: f32,
    padding: [u32; 6],
}

/// The part of a buffer that a dispatch binds.
pub struct Window {
    pub buffer: wgpu::Buffer,
    pub bytes: Range<u64>,
}

pub struct Dispatch {
    pub weights: Window,
    pub scales: Window,
    pub tile_rows: usize,
    pub tiles: Vec<Tile>,
}

pub struct Tiling {
    pub dispatches: Vec<Dispatch>,
    most_binding_bytes: u64,
}

impl Window {
    fn around(place: &Place, bytes: u64) -> Self {
        let start = place.offset / BINDING_ALIGNMENT * BINDING_ALIGNMENT;
        let end = (place.offset + bytes).next_multiple_of(4);
        Self { buffer: place.buffer.clone(), bytes: start..end }
    }

    fn can_take(&self, other: &Self, most_bytes: u64) -> bool {
        self.buffer == other.buffer
            && self.bytes.start <= other.bytes.start
            && other.bytes.end - self.bytes.start <= most_bytes
    }
}

impl Tiling {
    pub fn new(most_binding_bytes: u64) -> Self {
        Self { dispatches: Vec::new(), most_binding_bytes }
    }

    pub fn count(&self) -> usize {
        self.dispatches.iter().map(|dispatch| dispatch.tiles.len()).sum()
    }

    /// Adds a run of `product`, whose weights and scales are at `places`. The product's results begin at `out`.
    pub fn add(&mut self, product: &Product, run: &Run, places: &[Place; 2], out: usize) {
        let blocks = product.weights.blocks();
        let stride = product.weights.outputs();
        let panel_bytes = product.weights.panel_bytes();
        let tile_rows = TILE_ROWS[usize::from(product.rows.len() > TILE_ROWS[0])];
        for first in (0..run.outputs.len()).step_by(TILE_OUTPUTS) {
            let outputs = TILE_OUTPUTS.min(run.outputs.len() - first);
            let mut weights = places[0].clone();
            weights.offset += (first / PANEL * panel_bytes) as u64;
            let mut scales = places[1].clone();
            let mut scale_bytes = 4;
            if run.scales.is_some() {
                scales.offset += (first * blocks) as u64;
                scale_bytes = outputs * blocks;
            }
            let dispatch = self.dispatch_for(
                Window::around(&weights, (outputs.div_ceil(PANEL) * panel_bytes) as u64),
                Window::around(&scales, scale_bytes as u64),
                tile_rows,
            );
            // Tiles of the same weights are neighbours, so that they meet them in the cache.
            for row in (0..product.rows.len()).step_by(tile_rows) {
                dispatch.tiles.push(Tile {
                    weights: ((weights.offset - dispatch.weights.bytes.start) / 4) as u32,
                    scales: (scales.offset - dispatch.scales.bytes.start) as u32,
                    first_row: (product.rows.start + row) as u32,
                    rows: tile_rows.min(product.rows.len() - row) as u32,
                    out: (out + row * stride + run.outputs.start + first) as u32,
                    outputs: outputs as u32,
                    stride: stride as u32,
                    blocks: blocks as u32,
                    ..Tile::zeroed()
                });
            }
        }
    }

    /// A dispatch whose bindings cover both windows.
    fn dispatch_for(&mut self, weights: Window, scales: Window, tile_rows: usize) -> &mut Dispatch {
        let most_bytes = self.most_binding_bytes;
        let found = self.dispatches.iter().rposition(|dispatch| {
            dispatch.tile_rows == tile_rows
                && dispatch.weights.can_take(&weights, most_bytes)
                && dispatch.scales.can_take(&scales, most_bytes)
        });
        let Some(index) = found else {
            self.dispatches.push(Dispatch { weights, scales, tile_rows, tiles: Vec::new() });
            return self.dispatches.last_mut().expect("it was just added");
        };
        let dispatch = &mut self.dispatches[index];
        dispatch.weights.bytes.end = dispatch.weights.bytes.end.max(weights.bytes.end);
        dispatch.scales.bytes.end = dispatch.scales.bytes.end.max(scales.bytes.end);
        dispatch
    }
}
