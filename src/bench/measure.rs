//! What this machine's CPU, card and memory can do, with the real kernels.

use std::time::Instant;

use anyhow::Result;

use crate::kernels::{Device, Matrix, Precision, Processor, Rates};

const COLUMNS: usize = 7168;
/// 240 MB of weights, which no cache holds.
const ROWS: usize = 32_768;

pub struct Speeds {
    /// Of weights on the CPU, in a decode step.
    pub bytes_per_second: f64,
    /// In a wide pass, on the card if there is one.
    pub multiply_adds_per_second: f64,
    pub card: Option<Rates>,
}

pub fn speeds(processor: &Processor) -> Result<Speeds> {
    let (cpu, rows) = (processor.cpu().sibling(), processor.tile_rows());
    let outputs =
        if processor.card().is_some() { ROWS / 2 } else { ROWS.min(1024 * cpu.threads()) };
    Ok(Speeds {
        bytes_per_second: Precision::Int8.matrix_bytes(ROWS, COLUMNS) as f64
            / product_seconds(&cpu, ROWS, 1)?,
        multiply_adds_per_second: (outputs * COLUMNS * rows) as f64
            / product_seconds(processor, outputs, rows)?,
        card: processor.card().map(|card| card.rates()).transpose()?,
    })
}

/// The best of three.
fn product_seconds<D: Device>(d: &D, outputs: usize, rows: usize) -> Result<f64> {
    let mut weights = Matrix::zeros(Precision::Int8, outputs, COLUMNS)?;
    // Small integers, and scales that are ordinary numbers.
    weights.bytes_mut().fill(0x21);
    let weights = d.matrix(weights);
    let time = || {
        let (x, started) = (d.upload(&vec![1.0; rows * COLUMNS], COLUMNS), Instant::now());
        d.download(&d.gather(&[(&d.linear(&weights, &x), 0)]), |_, _| {})?;
        anyhow::Ok(started.elapsed().as_secs_f64())
    };
    (0..3).try_fold(f64::INFINITY, |best, _| d.compute(rows, time).map(|seconds| best.min(seconds)))
}
