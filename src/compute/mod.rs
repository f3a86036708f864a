//! Whole operations over many rows, with the same bits on every instruction set and card.

mod accelerator;
mod choice;
mod cpu;
mod cuda;
mod device;
mod formats;
pub mod math;
mod matrix;
mod processor;
mod random;
mod sets;
pub mod testing;
pub mod wgpu;

pub use accelerator::{
    Accelerator, CardExpert, CardMatrix, CardProfile, KernelShape, Rates, Transfer, Weights,
};
pub use choice::DeviceChoice;
pub use cpu::Cpu;
pub use device::*;
pub use formats::{BLOCK, MOST_RUNS, Mxfp4Runs, PANEL, bf16_to_f32};
pub use matrix::{Matrix, Precision};
pub use processor::Processor;
pub use sets::{KernelChoice, Kernels};

/// Rises when any operation's bits change, which makes saved states worthless.
pub const ARITHMETIC_VERSION: u64 = 1;
