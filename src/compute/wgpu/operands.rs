//! What the GPU multiplies, and the bounds within which it gives the CPU's bits.
//!
//! GPUs may flush subnormals. While a weight's scale times a term's is at least 2⁻¹⁰³, every sum is a multiple of
//! 2⁻¹²⁶, and so none arises.

use std::ops::{Range, RangeInclusive};

use bytemuck::{Pod, Zeroable};

use super::shaders::Format;
use crate::compute::formats::{BLOCK, Int8Block, PANEL, Term};
use crate::compute::{Matrix, Mxfp4Runs};

/// From 2⁻⁶³ to 2⁶⁰, where no sum can overflow yet.
const TERM_SCALES: RangeInclusive<f32> = f32::from_bits(64 << 23)..=f32::from_bits(187 << 23);
/// An expert's scale bytes, for integers times 2⁻⁴⁰ to 2¹⁶. The trunk's f16 scales lie between those anyway.
const SCALE_BYTES: RangeInclusive<u8> = 88..=144;

/// One block of one row. Rows lie one after another.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct TermPair {
    integers: [[i8; BLOCK]; 2],
    /// The second is zero if the block has one term.
    scales: [f32; 2],
    /// `floats.wgsl` adds 1152 to each weight, and these undo that. `Term::correction` undoes 128, a ninth of it.
    corrections: [f32; 2],
}

impl TermPair {
    /// Quantises a row. Returns whether its scales are within the bounds.
    #[inline(always)]
    pub fn fill(pairs: &mut [Self], row: &[f32], scratch: &mut Vec<u32>) -> bool {
        let threshold = Term::outlier_threshold(row, scratch);
        let mut is_within = true;
        for (pair, block) in pairs.iter_mut().zip(row.as_chunks().0) {
            let mut terms = [Term::zeroed(); 2];
            Term::split(block, threshold, 0, &mut terms);
            pair.integers = terms.map(|term| bytemuck::cast(term.integers));
            pair.scales = terms.map(|term| term.scale);
            pair.corrections = terms.map(|term| (9 * term.correction) as f32);
            is_within &=
                pair.scales.iter().all(|scale| *scale == 0.0 || TERM_SCALES.contains(scale));
        }
        is_within
    }
}

#[derive(Clone, Copy)]
pub enum Weights<'a> {
    Trunk(&'a Matrix),
    Expert(&'a Mxfp4Runs<'a>),
}

/// A matrix times some rows of a submission.
pub struct Product<'a> {
    pub weights: Weights<'a>,
    pub rows: Range<usize>,
}

/// Whole panels of a matrix that lie together.
pub struct Run<'a> {
    pub outputs: Range<usize>,
    pub weights: &'a [u8],
    /// The trunk's scales lie among its weights.
    pub scales: Option<&'a [u8]>,
}

impl<'a> Weights<'a> {
    pub fn format(self) -> Format {
        match self {
            Self::Trunk(_) => Format::Int8,
            Self::Expert(_) => Format::Mxfp4,
        }
    }

    pub fn outputs(self) -> usize {
        match self {
            Self::Trunk(matrix) => matrix.rows(),
            Self::Expert(matrix) => matrix.rows(),
        }
    }

    pub fn blocks(self) -> usize {
        match self {
            Self::Trunk(matrix) => matrix.columns() / BLOCK,
            Self::Expert(matrix) => matrix.columns() / BLOCK,
        }
    }

    pub fn panel_bytes(self) -> usize {
        self.blocks()
            * match self {
                Self::Trunk(_) => size_of::<Int8Block>(),
                Self::Expert(_) => PANEL * BLOCK / 2,
            }
    }

    pub fn runs(self) -> Vec<Run<'a>> {
        let blocks = self.blocks();
        match self {
            Self::Trunk(matrix) => {
                vec![Run { outputs: 0..matrix.rows(), weights: matrix.bytes(), scales: None }]
            }
            Self::Expert(matrix) => {
                let mut first = 0;
                let run = |weights: &'a [u8]| {
                    let outputs = first..first + weights.len() / (blocks * BLOCK / 2);
                    first = outputs.end;
                    let scales = &matrix.scales()[outputs.start * blocks..outputs.end * blocks];
                    Run { outputs, weights, scales: Some(scales) }
                };
                matrix.runs().map(run).collect()
            }
        }
    }
}

/// Whether an expert's matrix has scales within the bounds. That of a block of zeros may also be smaller.
#[inline(always)]
pub fn has_usual_scales(matrix: &Mxfp4Runs) -> bool {
    let mut least = u8::MAX;
    let mut most = 0;
    for &scale in matrix.scales() {
        least = least.min(scale);
        most = most.max(scale);
    }
    let small_ones_scale_zeros = || {
        let blocks = matrix.runs().flat_map(|run| run.as_chunks::<{ BLOCK / 2 }>().0);
        let mut small =
            blocks.zip(matrix.scales()).filter(|(_, scale)| *scale < SCALE_BYTES.start());
        small.all(|(codes, _)| codes.iter().all(|code| code & 0x77 == 0))
    };
    most <= *SCALE_BYTES.end() && (least >= *SCALE_BYTES.start() || small_ones_scale_zeros())
}
