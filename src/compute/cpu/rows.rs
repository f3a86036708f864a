//! A tile of activations, and ways to share it out among threads.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::OnceLock;

use rayon::prelude::*;

use super::linear::Quantized;
use super::scratch::Buffer;

pub struct Rows {
    buffer: Buffer,
    count: usize,
    width: usize,
    /// Made by the first 8-bit product that needs it, and reused by the others.
    quantized: OnceLock<Quantized>,
}

impl Rows {
    pub(super) fn new(buffer: Buffer, count: usize, width: usize) -> Self {
        assert!(count * width <= buffer.len());
        Self { buffer, count, width, quantized: OnceLock::new() }
    }

    pub(super) fn with_width(self, width: usize) -> Self {
        Self::new(self.buffer, self.count * self.width / width, width)
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn values(&self) -> &[f32] {
        &self.buffer[..self.count * self.width]
    }

    pub(super) fn values_mut(&mut self) -> &mut [f32] {
        self.quantized.take();
        &mut self.buffer[..self.count * self.width]
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.width..][..self.width]
    }

    pub(super) fn quantized(&self, quantize: impl FnOnce() -> Quantized) -> &Quantized {
        self.quantized.get_or_init(quantize)
    }

    pub(super) fn par_rows_mut(
        &mut self,
    ) -> impl IndexedParallelIterator<Item = (usize, &mut [f32])> {
        let width = self.width;
        self.values_mut().par_chunks_mut(width).enumerate()
    }

    /// Cuts all rows into strips of `strip_width` columns; the last may be narrower.
    pub(super) fn par_strips(
        &mut self,
        strip_width: usize,
    ) -> impl IndexedParallelIterator<Item = Strip<'_>> {
        let rows = self.count;
        let stride = self.width;
        let origin = Origin(self.values_mut().as_mut_ptr(), PhantomData);
        (0..stride.div_ceil(strip_width)).into_par_iter().map(move |index| {
            let columns = index * strip_width..stride.min((index + 1) * strip_width);
            Strip { origin, rows, stride, columns }
        })
    }
}

#[derive(Clone, Copy)]
struct Origin<'a>(*mut f32, PhantomData<&'a mut [f32]>);

// SAFETY: an origin stands for a `&mut [f32]`, of which each strip touches only its own columns.
unsafe impl Send for Origin<'_> {}
// SAFETY: as above.
unsafe impl Sync for Origin<'_> {}

/// Sole access to some columns of every row.
pub struct Strip<'a> {
    origin: Origin<'a>,
    rows: usize,
    stride: usize,
    columns: Range<usize>,
}

impl Strip<'_> {
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: these columns of this row lie inside the borrowed tile, and `par_strips` gives
        // them to this strip alone.
        unsafe {
            let start = self.origin.0.add(row * self.stride + self.columns.start);
            std::slice::from_raw_parts_mut(start, self.columns.len())
        }
    }
}
