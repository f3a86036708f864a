//! What this machine's CPU, card and memory can do, with the real kernels.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::compute::testing::{MadeUpExpert, SITU};
use crate::compute::{
    Assignment, BLOCK, CardProfile, Cpu, Device, ExpertWork, Held, Matrix, Precision, Processor,
    Rates,
};

const COLUMNS: usize = 7168;
/// 240 MB of weights, which no cache holds.
const ROWS: usize = 32_768;
/// K3's latent and inner widths.
const EXPERT: [usize; 2] = [3584, 3072];
/// What an expert meets in a prompt of some hundred tokens.
const EXPERT_ROWS: usize = 16;
const EXPERT_BYTES_A_WEIGHT: f64 = 0.5 + 1.0 / BLOCK as f64;
/// Assumed: the share of the trunk's rate at which a card runs experts.
const CARD_EXPERT_EFFICIENCY: f64 = 0.6;

#[derive(Clone)]
pub struct Speeds {
    /// The rate at which the CPU gets through weights in a decode step.
    pub bytes_per_second: f64,
    /// The same for experts, whose unpacking may be slower than the memory.
    pub expert_bytes_per_second: f64,
    /// The trunk's rate in a wide pass, on the card if there is one.
    pub multiply_adds_per_second: f64,
    /// The same for experts, each of which meets few rows.
    pub expert_multiply_adds_per_second: f64,
    /// The CPU's rate at the trunk, if a GPU takes its products.
    pub unaided_multiply_adds_per_second: Option<f64>,
    pub card: Option<(&'static CardProfile, Rates)>,
}

/// Each rate is measured for the length of `span`.
pub fn speeds(processor: &Processor, span: Duration) -> Result<Speeds> {
    let cpu = processor.cpu().sibling();
    let rows = processor.tile_rows();
    let has_gpu = processor.card().is_some() || cpu.gpu().is_some();
    let outputs = if has_gpu { ROWS / 2 } else { ROWS.min(1024 * cpu.threads()) };
    let trunk = (outputs * COLUMNS * rows) as f64
        / product_seconds(processor, Precision::Int8, outputs, rows, span)?;
    let bytes_per_second = Precision::Int8.matrix_bytes(ROWS, COLUMNS) as f64
        / product_seconds(&cpu, Precision::Int8, ROWS, 1, span)?;
    let unaided = cpu.gpu().map(|_| {
        let seconds = product_seconds(&cpu.without_gpu(), Precision::Int8, ROWS / 8, rows, span)?;
        anyhow::Ok((ROWS / 8 * COLUMNS * rows) as f64 / seconds)
    });
    Ok(Speeds {
        bytes_per_second,
        expert_bytes_per_second: bytes_per_second
            .min(EXPERT_BYTES_A_WEIGHT * expert_rate(&cpu, 1, span)?),
        multiply_adds_per_second: trunk,
        expert_multiply_adds_per_second: match processor.card() {
            Some(_) => CARD_EXPERT_EFFICIENCY * trunk,
            None => expert_rate(&cpu, EXPERT_ROWS, span)?,
        },
        unaided_multiply_adds_per_second: unaided.transpose()?,
        card: match processor.card() {
            Some(card) => Some((card.profile(), card.rates()?)),
            None => None,
        },
    })
}

/// Multiply-adds a second in f32, as in the vision tower.
pub fn exact_rate(processor: &Processor) -> Result<f64> {
    let rows = processor.tile_rows();
    let outputs = if processor.card().is_some() { 4096 } else { 64 * processor.cpu().threads() };
    let seconds =
        product_seconds(&processor.sibling(), Precision::Bf16, outputs, rows, Duration::ZERO)?;
    Ok((outputs * COLUMNS * rows) as f64 / seconds)
}

/// Repeats a timing for `span`, and at least three times. Other programs slow some down and the very best is luck, so
/// this is the lower quartile.
fn usual_seconds(span: Duration, time: impl Fn() -> Result<f64>) -> Result<f64> {
    let started = Instant::now();
    let mut timings = Vec::new();
    while timings.len() < 3 || started.elapsed() < span {
        timings.push(time()?);
    }
    timings.sort_by(f64::total_cmp);
    Ok(timings[timings.len() / 4])
}

fn product_seconds<D: Device>(
    d: &D,
    precision: Precision,
    outputs: usize,
    rows: usize,
    span: Duration,
) -> Result<f64> {
    let mut weights = Matrix::zeros(precision, outputs, COLUMNS)?;
    // Small integers, and floats that are ordinary numbers.
    weights.bytes_mut().fill(0x21);
    let weights = d.matrix(weights);
    let time = || {
        let x = d.upload(&vec![1.0; rows * COLUMNS], COLUMNS);
        let started = Instant::now();
        d.download(&d.gather(&[(&d.linear(&weights, &x), 0)]), |_, _| {})?;
        anyhow::Ok(started.elapsed().as_secs_f64())
    };
    usual_seconds(span, || d.compute(rows, time))
}

/// Multiply-adds a second.
fn expert_rate(cpu: &Cpu, rows: usize, span: Duration) -> Result<f64> {
    let [latent, inner] = EXPERT;
    let at_once = if cpu.gpu().is_some() { 8 } else { 4 };
    // A discrete GPU would copy a repeated expert only once, and so seem faster than it is.
    let count = if cpu.gpu().is_some() { at_once } else { 1 };
    let made_up = |_| {
        let mut expert = MadeUpExpert::new(latent, inner)?;
        expert.fill_evenly();
        if let Some(gpu) = cpu.gpu() {
            gpu.adopt(&mut [expert.pages_mut()]);
        }
        Ok(expert)
    };
    let experts = (0..count).map(made_up).collect::<Result<Vec<_>>>()?;
    let assigned = Vec::from_iter((0..rows).map(|row| Assignment { tile: 0, row, rank: 0 }));
    let work = Vec::from_iter((0..at_once).map(|index| ExpertWork {
        expert: Held::Host(experts[index % count].view()),
        rows: &assigned,
        precision: Precision::Int8,
        situ: SITU,
    }));
    let time = || {
        let z = cpu.upload(&vec![1.0; rows * latent], latent);
        let mut outputs = cpu.zeros(rows, latent);
        let started = Instant::now();
        cpu.apply_experts(&work, &[&z], &mut [&mut outputs]);
        started.elapsed().as_secs_f64()
    };
    // An expert meets several rows only in a wide pass.
    let pass_rows = if rows > 1 { Cpu::TILE_ROWS } else { 1 };
    let seconds = usual_seconds(span, || Ok(cpu.compute(pass_rows, time)))?;
    Ok((work.len() * 3 * latent * inner * rows) as f64 / seconds)
}
