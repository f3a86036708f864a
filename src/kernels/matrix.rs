//! A trunk matrix in host memory, packed for the kernels.

use anyhow::Result;
use rayon::prelude::*;

use super::Kernels;
use super::formats::{BLOCK, Bf16Column, Int8Block, PANEL};
use crate::io::{ALIGNMENT, Pages};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Precision {
    /// 8-bit trunk weights and activations, in blocks of 32
    #[default]
    #[value(alias = "auto")]
    Int8,
    /// Exact: the released weights and f32 arithmetic, in twice the memory
    Bf16,
}

impl Precision {
    pub fn name(self) -> &'static str {
        match self {
            Self::Int8 => "int8",
            Self::Bf16 => "bf16",
        }
    }

    /// The size of a packed matrix, in memory and on disk.
    pub fn matrix_bytes(self, rows: usize, columns: usize) -> usize {
        self.bytes(rows, columns).next_multiple_of(ALIGNMENT)
    }

    /// The last panel is filled up with zeros.
    fn bytes(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(PANEL)
            * match self {
                Self::Int8 => columns / BLOCK * size_of::<Int8Block>(),
                Self::Bf16 => columns * size_of::<Bf16Column>(),
            }
    }
}

pub struct Matrix {
    precision: Precision,
    rows: usize,
    columns: usize,
    pages: Pages,
}

impl Matrix {
    /// Rows that [`Matrix::fill`] takes together.
    pub const ROW_MULTIPLE: usize = PANEL;

    pub fn zeros(precision: Precision, rows: usize, columns: usize) -> Result<Self> {
        assert!(columns.is_multiple_of(BLOCK));
        let pages = Pages::for_weights(precision.matrix_bytes(rows, columns))?;
        Ok(Self { precision, rows, columns, pages })
    }

    /// Packs released BF16 rows from `first_row` on, in parallel. Returns false if a weight is not
    /// finite, or too large for its block's scale.
    #[must_use]
    pub fn fill(&mut self, kernels: Kernels, first_row: usize, bf16: &[u8]) -> bool {
        assert!(first_row.is_multiple_of(PANEL));
        let (precision, columns) = (self.precision, self.columns);
        let panels = self.pages[precision.bytes(first_row, columns)..]
            .par_chunks_mut(precision.bytes(PANEL, columns));
        let pack = |(panel, rows): (&mut [u8], &[[u8; 2]])| {
            kernels.vectorize(
                #[inline(always)]
                || match precision {
                    Precision::Int8 => Int8Block::pack(rows, bytemuck::cast_slice_mut(panel)),
                    Precision::Bf16 => Bf16Column::pack(rows, bytemuck::cast_slice_mut(panel)),
                },
            )
        };
        panels.zip(bf16.as_chunks().0.par_chunks(PANEL * columns)).all(pack)
    }

    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The packed bytes, which are the same on every machine.
    pub fn bytes(&self) -> &[u8] {
        &self.pages
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.pages
    }

    pub(super) fn int8_panel(&self, index: usize) -> &[Int8Block] {
        bytemuck::cast_slice(self.panel(index))
    }

    pub(super) fn bf16_panel(&self, index: usize) -> &[Bf16Column] {
        bytemuck::cast_slice(self.panel(index))
    }

    fn panel(&self, index: usize) -> &[u8] {
        let bytes = self.precision.bytes(PANEL, self.columns);
        &self.pages[index * bytes..][..bytes]
    }
}
