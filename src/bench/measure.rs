//! What this machine's CPU and memory can do, with the real kernels.

use std::time::Instant;

use anyhow::Result;

use crate::engine::Options;
use crate::kernels::{Cpu, Device, Matrix, Precision};

const COLUMNS: usize = 7168;
/// 240 MB of weights, which no cache holds.
const ROWS: usize = 32_768;

pub struct Speeds {
    /// Of weights, in a decode step.
    pub bytes_per_second: f64,
    /// In a wide pass.
    pub multiply_adds_per_second: f64,
}

pub fn speeds(options: &Options) -> Result<Speeds> {
    let cpu = Cpu::new(options.kernels, options.threads)?;
    // The best of three.
    let seconds = |outputs: usize, rows: usize| -> Result<(f64, usize)> {
        let mut weights = Matrix::zeros(Precision::Int8, outputs, COLUMNS)?;
        // Small integers, and scales that are ordinary numbers.
        weights.bytes_mut().fill(0x21);
        let time = |_| {
            cpu.compute(rows, || {
                let (x, started) =
                    (cpu.upload(&vec![1.0; rows * COLUMNS], COLUMNS), Instant::now());
                cpu.linear(&weights, &x);
                started.elapsed().as_secs_f64()
            })
        };
        Ok(((0..3).map(time).fold(f64::INFINITY, f64::min), weights.bytes().len()))
    };
    let (outputs, rows) = (ROWS.min(1024 * options.threads), cpu.tile_rows());
    let ((narrow, bytes), (wide, _)) = (seconds(ROWS, 1)?, seconds(outputs, rows)?);
    Ok(Speeds {
        bytes_per_second: bytes as f64 / narrow,
        multiply_adds_per_second: (outputs * COLUMNS * rows) as f64 / wide,
    })
}
