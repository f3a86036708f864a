//! Seeded operands and reference data, for tests and benchmarks.

use std::path::{Path, PathBuf};

use half::bf16;
use proptest::test_runner::{Config as ProptestConfig, RngSeed};

use super::{Kernels, Matrix, Precision};

/// xorshift64*
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.0 ^= self.0 >> 12;
        self.0 ^= self.0 << 25;
        self.0 ^= self.0 >> 27;
        (self.0.wrapping_mul(0x2545_f491_4f6c_dd1d) >> 32) as usize % bound
    }

    pub fn bytes(&mut self, count: usize, range: std::ops::RangeInclusive<u8>) -> Vec<u8> {
        (0..count).map(|_| range.start() + self.below(range.len()) as u8).collect()
    }

    /// About normal, with a deviation of one.
    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        let mut normal =
            || (0..12).map(|_| self.below(1 << 20)).sum::<usize>() as f32 / (1 << 20) as f32 - 6.0;
        (0..count).map(|_| normal()).collect()
    }

    /// As `floats`, rounded to what BF16 holds.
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

pub fn bits(values: &[f32]) -> Vec<u32> {
    // NaNs may differ in payload; any of them ends a run.
    values.iter().map(|value| if value.is_nan() { u32::MAX } else { value.to_bits() }).collect()
}

/// Property tests draw the same cases on every run.
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// A file of the reference material, which lies beside the checkout and is not part of it.
pub fn shared(path: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(path);
    assert!(path.exists(), "this test needs {}", path.display());
    path
}

/// The values of one tensor in a safetensors file.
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
