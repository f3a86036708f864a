//! The hidden command through which millrace tries a GPU in a process of its own.

use std::process::ExitCode;

use anyhow::Result;

use super::terminal::show;
use crate::compute::{Cpu, wgpu};
use crate::engine::Options;

#[derive(clap::Args)]
pub struct Flags {
    /// The GPU to try [default: only list all]
    number: Option<usize>,
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let Options { kernels, threads, .. } = Options::default();
    show(&wgpu::answer_parent(flags.number, &Cpu::new(kernels, threads)?)?);
    Ok(ExitCode::SUCCESS)
}
