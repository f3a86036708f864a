//! Seeded operands and reference data, for trials, tests and benchmarks.

use std::ops::RangeInclusive;
#[cfg(test)]
use std::path::{Path, PathBuf};

use anyhow::Result;
use half::bf16;
#[cfg(test)]
use proptest::test_runner::{Config as ProptestConfig, RngSeed};

pub use super::random::Random;
use super::{BLOCK, Expert, Kernels, Matrix, Mxfp4Runs, PANEL, Precision, Situ};
#[cfg(test)]
use super::{Cpu, Processor};
use crate::os::Pages;

/// As in K3.
pub const SITU: Situ = Situ { gate_beta: 4.0, up_beta: 25.0 };

impl Random {
    /// Random floats, rounded to what BF16 holds.
    pub fn weights(&mut self, count: usize) -> Vec<f32> {
        self.floats(count).into_iter().map(|value| bf16::from_f32(value).to_f32()).collect()
    }
}

pub fn packed(kernels: Kernels, precision: Precision, weights: &[f32], columns: usize) -> Matrix {
    let released: Vec<u8> =
        weights.iter().flat_map(|&weight| bf16::from_f32(weight).to_le_bytes()).collect();
    let mut matrix = Matrix::zeros(precision, weights.len() / columns, columns).unwrap();
    assert!(matrix.fill(kernels, &released));
    matrix
}

/// An expert in pages of its own: the codes of gate, up and down, and then their scales.
pub struct MadeUpExpert {
    pages: Pages,
    latent: usize,
    inner: usize,
}

impl MadeUpExpert {
    pub fn new(latent: usize, inner: usize) -> Result<Self> {
        let blocks = 3 * latent * inner / BLOCK;
        Ok(Self { pages: Pages::for_weights(blocks * (BLOCK / 2 + 1))?, latent, inner })
    }

    fn code_bytes(&self) -> usize {
        3 * self.latent * self.inner / 2
    }

    pub fn fill(&mut self, random: &mut Random, scale_bytes: RangeInclusive<u8>) {
        let code_bytes = self.code_bytes();
        let (codes, scales) = self.pages.split_at_mut(code_bytes);
        codes.copy_from_slice(&random.bytes(codes.len(), 0..=255));
        scales.copy_from_slice(&random.bytes(scales.len(), scale_bytes));
    }

    /// Small integers and an ordinary scale throughout, which is quick and does for timing.
    pub fn fill_evenly(&mut self) {
        let code_bytes = self.code_bytes();
        self.pages[..code_bytes].fill(0x21);
        self.pages[code_bytes..].fill(120);
    }

    pub fn pages_mut(&mut self) -> &mut Pages {
        &mut self.pages
    }

    /// Each matrix has up to three runs, the last of which may be short.
    pub fn view(&self) -> Expert<'_> {
        let (codes, scales) = self.pages.split_at(self.code_bytes());
        let mut parts = codes.chunks(codes.len() / 3).zip(scales.chunks(scales.len() / 3));
        let mut matrix = |columns: usize| {
            let (codes, scales) = parts.next().expect("there are three");
            let panel = PANEL * columns / 2;
            let run = (codes.len() / panel).div_ceil(3) * panel;
            Mxfp4Runs::new(codes.chunks(run).collect(), scales, columns)
        };
        Expert { gate: matrix(self.latent), up: matrix(self.latent), down: matrix(self.inner) }
    }
}

#[cfg(test)]
pub fn cpu() -> Processor {
    Processor::Cpu(Cpu::new(Kernels::fastest(), 2).unwrap().into())
}

#[cfg(test)]
pub fn bits(values: &[f32]) -> Vec<u32> {
    // NaNs may differ in payload; any of them ends a run.
    values.iter().map(|value| if value.is_nan() { u32::MAX } else { value.to_bits() }).collect()
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// A file of the reference material, which lies beside the checkout and is not part of it.
#[cfg(test)]
pub fn shared(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(path);
    assert!(path.exists(), "this test needs {}", path.display());
    path
}

/// The values of one tensor in a safetensors file.
#[cfg(test)]
pub fn read_tensor<T: bytemuck::Pod>(path: &Path, name: &str) -> Vec<T> {
    let file = std::fs::read(path).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&file).unwrap();
    tensors
        .tensor(name)
        .unwrap()
        .data()
        .chunks(size_of::<T>())
        .map(bytemuck::pod_read_unaligned)
        .collect()
}
