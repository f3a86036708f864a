//! For a benchmark: each kernel's rate beside that of its one instruction.

use std::time::Instant;

use anyhow::{Context, Result};
use bytemuck::Zeroable;

use super::shaders::{THREADS, TILE_OUTPUTS, TILE_ROWS};
use super::{Gpu, Kernel, Product, Reach, TermPair, Weights};
use crate::compute::{BLOCK, Cpu, Matrix, Precision};

/// K3's widest input, so that the round trip counts for little.
const COLUMNS: usize = 33_792;
/// The instructions of a thread for each block, as in `source/ceiling.wgsl`.
const INSTRUCTIONS: usize = 32 * 256;

/// The multiply-adds a second of the trunk's product with so many outputs, and of the instruction alone. The
/// weights are on the card already, and the terms are made.
pub fn kernel_rates(ordinal: usize, kernel: Kernel, outputs: usize) -> Result<[f64; 2]> {
    let mut gpu = Gpu::open(ordinal, kernel, Reach::EVERYTHING)?;
    let mut matrix = Matrix::zeros(Precision::Int8, outputs, COLUMNS)?;
    matrix.bytes_mut().fill(0x21);
    gpu.adopt(&mut [matrix.pages_mut()]);
    let product = [Product { weights: Weights::Trunk(&matrix), rows: 0..Cpu::TILE_ROWS }];
    let seconds = |gpu: &Gpu| {
        let mut best = f64::INFINITY;
        for _ in 0..6 {
            let mut started = Instant::now();
            let fill = |pairs: &mut [TermPair]| {
                pairs.fill(TermPair::zeroed());
                started = Instant::now();
                true
            };
            gpu.multiply(&product, fill, |_| ()).context("the GPU has declined")?;
            best = best.min(started.elapsed().as_secs_f64());
        }
        anyhow::Ok(best)
    };
    let rate = (outputs * COLUMNS * Cpu::TILE_ROWS) as f64 / seconds(&gpu)?;
    gpu.shader.is_ceiling = true;
    let tiles = outputs.div_ceil(TILE_OUTPUTS) * Cpu::TILE_ROWS / TILE_ROWS[1];
    let each = if kernel == Kernel::Packed { 4 } else { 1 };
    let work = tiles * THREADS as usize * (COLUMNS / BLOCK) * INSTRUCTIONS * each;
    Ok([rate, work as f64 / seconds(&gpu)?])
}
