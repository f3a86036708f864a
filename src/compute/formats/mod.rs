//! How the operands of a product lie in memory. The layouts are the same for every kernel set.
//!
//! A product works on one **panel** of 32 weight rows at a time, with a row in each SIMD lane, so
//! every lane adds in the order of the scalar definition.

mod bf16;
mod int8;
mod mxfp4;
mod terms;

pub use bf16::{Bf16Column, bf16_to_f32};
pub use int8::Int8Block;
pub use mxfp4::{E2M1_X2, Mxfp4, Mxfp4Runs, ScaleWords};
pub use terms::{Term, Terms};

/// Weight rows in a panel.
pub const PANEL: usize = 32;
/// The most runs of codes in a matrix, as in `cuda/source/packing.cuh`. It keeps an expert of any size under 64 pieces.
pub const MOST_RUNS: usize = 20;
/// Columns that share a scale.
pub const BLOCK: usize = 32;
/// A block is multiplied as this many groups of four columns.
pub const GROUPS: usize = BLOCK / 4;

/// The column of a block that is stored at `place`. Of each eight columns the even ones come first,
/// because that is how MXFP4's nibbles unpack; an integer sum does not mind the order.
#[inline(always)]
pub const fn column_at(place: usize) -> usize {
    place / 8 * 8 + place % 4 * 2 + place / 4 % 2
}

/// One activation row's outputs for a panel.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct Sums(pub [f32; PANEL]);

/// Rows of f32 activations, with any strides.
#[derive(Clone, Copy)]
pub struct Floats<'a> {
    pub values: &'a [f32],
    pub columns: usize,
    pub row_stride: usize,
    pub column_stride: usize,
}

impl<'a> Floats<'a> {
    pub fn row_major(values: &'a [f32], columns: usize, row_stride: usize) -> Self {
        Self { values, columns, row_stride, column_stride: 1 }
    }

    pub fn index(&self, row: usize, column: usize) -> usize {
        row * self.row_stride + column * self.column_stride
    }
}

/// A panel of f32 weights: column `k` is the 32 values from `k * stride` on.
#[derive(Clone, Copy)]
pub struct F32Panel<'a> {
    pub values: &'a [f32],
    pub stride: usize,
}
