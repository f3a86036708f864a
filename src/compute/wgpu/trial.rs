//! Whether a GPU gives the CPU's bits, and at which widths it is faster. Its driver compiles the shaders, and
//! nothing else would notice if that rounded differently.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Gpu, Kernel, Kind, Reach};
use crate::compute::random::Random;
use crate::compute::testing::SITU;
use crate::compute::testing::{MadeUpExpert, packed};
use crate::compute::{Assignment, Cpu, Device, ExpertWork, Held, Matrix, Precision};

/// The rows that are timed: of a tile of the trunk, and of one expert.
const TRUNK_ROWS: [usize; 4] = [17, 32, 64, 128];
const EXPERT_ROWS: [usize; 3] = [4, 16, 64];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    /// With the cause.
    Refused(String),
    /// With the rates of the faster kernel.
    Passed { kernel: Kernel, trunk: Vec<Rate>, experts: Vec<Rate> },
}

/// Multiply-adds a second for so many rows, with quantising and the round trip.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    pub rows: usize,
    pub gpu: f64,
    pub cpu: f64,
}

pub fn run(ordinal: usize, cpu: &Cpu) -> Verdict {
    let try_kernel = |kernel| {
        let gpu = Arc::new(Gpu::open(ordinal, kernel, Reach::EVERYTHING)?);
        compare_bits(&gpu, cpu)?;
        let [trunk, experts] = rates(&gpu, cpu)?;
        anyhow::Ok((kernel, trunk, experts))
    };
    let mut passed = Vec::new();
    let mut cause = String::new();
    for kernel in Kernel::ALL {
        match try_kernel(kernel) {
            Ok(outcome) => passed.push(outcome),
            Err(error) => cause = format!("{error:#}"),
        }
    }
    let widest = |trunk: &[Rate]| trunk.last().map_or(0.0, |rate| rate.gpu);
    match passed.into_iter().max_by(|a, b| widest(&a.1).total_cmp(&widest(&b.1))) {
        Some((kernel, trunk, experts)) => Verdict::Passed { kernel, trunk, experts },
        None => Verdict::Refused(cause),
    }
}

/// Runs `work`, and fails if the CPU had to stand in for the GPU.
fn on_gpu<R>(gpu: &Gpu, work: impl FnOnce() -> R) -> Result<R> {
    let before = gpu.submissions.load(Relaxed);
    let result = work();
    ensure!(gpu.failures.load(Relaxed) == 0, "it has failed in its trial");
    ensure!(gpu.submissions.load(Relaxed) > before, "it cannot use the host's memory");
    Ok(result)
}

/// The cases have ragged edges, second terms, subnormal scales, the largest integers, and scales at the bounds.
pub(super) fn compare_bits(gpu: &Arc<Gpu>, cpu: &Cpu) -> Result<()> {
    const COLUMNS: usize = 288;
    const OUTPUTS: usize = 168;
    let both = cpu.with_gpu(Arc::clone(gpu));
    let mut random = Random::new(1);
    // The same pages are refilled for each case, as a drive would do.
    let mut matrix = both.matrix(Matrix::zeros(Precision::Int8, OUTPUTS, COLUMNS)?);
    let mut expert = MadeUpExpert::new(COLUMNS, 160)?;
    gpu.adopt(&mut [expert.pages_mut()]);
    let cases = [
        (37, 1.0, 1.0, 118..=126),
        (3, 1e-4, 1e-3, 88..=144),
        (128, 1e-5, 1e-13, 88..=90),
        (16, 1e3, 1e10, 140..=144),
    ];
    for (rows, weight_size, input_size, scale_bytes) in cases {
        let mut values = |count: usize, size: f32| {
            let value = |(index, value): (usize, f32)| match index / COLUMNS % 5 {
                0 => size.copysign(value),
                1 | 2 if index % 101 == 0 => 100.0 * size * value,
                _ => size * value,
            };
            Vec::from_iter(random.floats(count).into_iter().enumerate().map(value))
        };
        let weights = values(OUTPUTS * COLUMNS, weight_size);
        let x = values(rows * COLUMNS, input_size);
        let fresh = packed(cpu.kernels(), Precision::Int8, &weights, COLUMNS);
        matrix.bytes_mut().copy_from_slice(fresh.bytes());
        expert.fill(&mut random, scale_bytes);
        let trunk = |d: &Cpu| {
            d.compute(Cpu::TILE_ROWS, || bits(d.linear(&matrix, &d.upload(&x, COLUMNS)).values()))
        };
        let routed = |d: &Cpu| bits(&apply(d, std::slice::from_ref(&expert), &x, COLUMNS));
        ensure!(
            on_gpu(gpu, || trunk(&both))? == trunk(cpu)
                && on_gpu(gpu, || routed(&both))? == routed(cpu),
            "it does not give the CPU's bits, probably since its driver rounds a multiply-add twice"
        );
    }
    Ok(())
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Applies each expert to all rows of `x`.
pub(super) fn apply(d: &Cpu, experts: &[MadeUpExpert], x: &[f32], latent: usize) -> Vec<f32> {
    let rows = x.len() / latent;
    let assign = |rank| Vec::from_iter((0..rows).map(|row| Assignment { tile: 0, row, rank }));
    let assigned = Vec::from_iter((0..experts.len()).map(assign));
    let work = Vec::from_iter(experts.iter().zip(&assigned).map(|(expert, rows)| ExpertWork {
        expert: Held::Host(expert.view()),
        rows,
        precision: Precision::Int8,
        situ: SITU,
    }));
    d.compute(Cpu::TILE_ROWS, || {
        let mut out = d.zeros(rows, experts.len() * latent);
        d.apply_experts(&work, &[&d.upload(x, latent)], &mut [&mut out]);
        out.values().to_vec()
    })
}

/// The rates of the trunk and of experts, at K3's widths.
fn rates(gpu: &Arc<Gpu>, cpu: &Cpu) -> Result<[Vec<Rate>; 2]> {
    const HIDDEN: usize = 7168;
    const LATENT: usize = 3584;
    // A software driver would take minutes over those.
    let [outputs, inner, count] =
        if gpu.identity.kind == Kind::Software { [128, 32, 1] } else { [12_288, 3072, 8] };
    let both = cpu.with_gpu(Arc::clone(gpu));
    let mut random = Random::new(2);
    let mut matrix = Matrix::zeros(Precision::Int8, outputs, HIDDEN)?;
    // Small integers, and scales that are ordinary numbers.
    matrix.bytes_mut().fill(0x21);
    let matrix = both.matrix(matrix);
    let mut experts =
        (0..count).map(|_| MadeUpExpert::new(LATENT, inner)).collect::<Result<Vec<_>>>()?;
    for expert in &mut experts {
        expert.fill_evenly();
        gpu.adopt(&mut [expert.pages_mut()]);
    }
    let x = random.floats(Cpu::TILE_ROWS * HIDDEN);
    let rate = |rows: usize, weights: usize, work: &dyn Fn(&Cpu)| {
        let best = |d| {
            let seconds = (0..3).map(|_| {
                let started = Instant::now();
                work(d);
                started.elapsed().as_secs_f64()
            });
            (rows * weights) as f64 / seconds.fold(f64::INFINITY, f64::min)
        };
        anyhow::Ok(Rate { rows, gpu: on_gpu(gpu, || best(&both))?, cpu: best(cpu) })
    };
    let trunk = TRUNK_ROWS.into_iter().map(|rows| {
        rate(rows, outputs * HIDDEN, &|d| {
            d.compute(rows, || drop(d.linear(&matrix, &d.upload(&x[..rows * HIDDEN], HIDDEN))))
        })
    });
    let routed = EXPERT_ROWS.into_iter().map(|rows| {
        rate(rows, count * 3 * LATENT * inner, &|d| {
            drop(apply(d, &experts, &x[..rows * LATENT], LATENT))
        })
    });
    Ok([trunk.collect::<Result<_>>()?, routed.collect::<Result<_>>()?])
}
