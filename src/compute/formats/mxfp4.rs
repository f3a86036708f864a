//! MXFP4 expert weights, used exactly as released.

use super::{BLOCK, PANEL};

/// Twice the value of each E2M1 code, which makes all sixteen integers.
pub const E2M1_X2: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// An MXFP4 matrix whose codes lie in separate runs of whole panels, as they were read.
#[derive(Clone)]
pub struct Mxfp4Runs<'a> {
    /// The runs of codes. All but the last are equally long.
    codes: Vec<&'a [u8]>,
    scales: &'a [u8],
    columns: usize,
}

impl<'a> Mxfp4Runs<'a> {
    pub fn new(codes: Vec<&'a [u8]>, scales: &'a [u8], columns: usize) -> Self {
        assert_eq!(codes.iter().map(|run| run.len()).sum::<usize>(), scales.len() * BLOCK / 2);
        Self { codes, scales, columns }
    }

    pub fn rows(&self) -> usize {
        self.scales.len() * BLOCK / self.columns
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn runs(&self) -> impl Iterator<Item = &'a [u8]> {
        self.codes.iter().copied()
    }

    pub fn scales(&self) -> &'a [u8] {
        self.scales
    }

    /// The codes and then the scales.
    pub fn parts(&self) -> impl Iterator<Item = &'a [u8]> {
        self.runs().chain([self.scales])
    }

    pub fn panel(&self, index: usize) -> Mxfp4<'a> {
        let codes = PANEL * self.columns / 2;
        let scales = PANEL * self.columns / BLOCK;
        let per_run = self.codes[0].len() / codes;
        Mxfp4::new(
            &self.codes[index / per_run][index % per_run * codes..][..codes],
            &self.scales[index * scales..][..scales],
            self.columns,
        )
    }
}

/// A panel of an MXFP4 matrix: two codes a byte, the even column low, and a scale byte per block.
#[derive(Clone, Copy)]
pub struct Mxfp4<'a> {
    codes: &'a [u8],
    scales: &'a [u8],
    blocks: usize,
}

impl<'a> Mxfp4<'a> {
    pub fn new(codes: &'a [u8], scales: &'a [u8], columns: usize) -> Self {
        let blocks = columns / BLOCK;
        assert!(columns.is_multiple_of(BLOCK) && scales.len() == blocks * PANEL);
        assert_eq!(codes.len(), scales.len() * BLOCK / 2);
        Self { codes, scales, blocks }
    }

    /// Blocks in a row.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The codes, a block to an element, row after row.
    pub fn codes(&self) -> &'a [[u8; BLOCK / 2]] {
        &self.codes.as_chunks().0[..PANEL * self.blocks]
    }

    /// Twice the unscaled weight.
    pub fn integer(&self, row: usize, column: usize) -> i8 {
        let byte = self.codes[(row * self.blocks * BLOCK + column) / 2];
        E2M1_X2[usize::from(byte >> (column % 2 * 4) & 15)]
    }

    /// What the integers of a block are multiplied by.
    #[inline(always)]
    pub fn half_scale(&self, row: usize, block: usize) -> f32 {
        // 2^(s − 127) is the float with exponent field s, but for s = 0, a subnormal.
        let scale =
            f32::from_bits((u32::from(self.scales[row * self.blocks + block]) << 23).max(1 << 22));
        // Halves exactly, and turns the infinity of s = 255 into the NaN that it stands for.
        scale.mul_add(-0.5, scale)
    }

    pub fn weight(&self, row: usize, column: usize) -> f32 {
        f32::from(self.integer(row, column)) * self.half_scale(row, column / BLOCK)
    }

    /// The cache lines to ask for during `block`, so that the next panel is at hand when this one
    /// ends. Rows are read side by side, which defeats the CPU's own prefetcher.
    #[inline(always)]
    pub fn lines_ahead(&self, block: usize) -> [*const u8; 9] {
        let codes = self.codes.as_ptr_range().end.wrapping_add(block * PANEL * BLOCK / 2);
        let mut lines = [self.scales.as_ptr_range().end.wrapping_add(block * PANEL); 9];
        for (index, line) in lines[..8].iter_mut().enumerate() {
            *line = codes.wrapping_add(index * 64);
        }
        lines
    }
}

/// A panel's scale bytes, turned so that one load gives a block's scale for many rows.
pub struct ScaleWords([[u32; PANEL]; Self::BLOCKS / 4]);

impl ScaleWords {
    /// Blocks turned at a time.
    const BLOCKS: usize = 16;

    #[inline(always)]
    pub fn new() -> Self {
        Self([[0; PANEL]; Self::BLOCKS / 4])
    }

    /// Moves on to `block`. Call it for each block in turn.
    #[inline(always)]
    pub fn advance(&mut self, panel: &Mxfp4, block: usize) {
        if block.is_multiple_of(Self::BLOCKS) {
            self.refill(panel, block);
        }
    }

    /// A word for each row, and the bit at which the current block's scale starts in it.
    #[inline(always)]
    pub fn of_block(&self, block: usize) -> (&[u32; PANEL], u32) {
        (&self.0[block % Self::BLOCKS / 4], block as u32 % 4 * 8)
    }

    #[inline(always)]
    fn refill(&mut self, panel: &Mxfp4, first: usize) {
        for row in 0..PANEL {
            let rest = &panel.scales[row * panel.blocks + first..];
            let mut padded = [0; Self::BLOCKS];
            let bytes = rest.first_chunk().unwrap_or_else(|| {
                padded[..rest.len()].copy_from_slice(rest);
                &padded
            });
            for (words, &word) in self.0.iter_mut().zip(bytes.as_chunks().0) {
                words[row] = u32::from_le_bytes(word);
            }
        }
    }
}
