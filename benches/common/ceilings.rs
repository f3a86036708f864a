//! What the CPU, its memory and a disk can do at most. Machines are noisy, so a benchmark measures these beside each
//! of its rounds. All run on the caller's pool of threads.

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use millrace::internals::compute::Kernels;
use millrace::internals::os::{DirectFile, Extent, Pages};
use rayon::prelude::*;

/// Bytes a second, of a plain read of `memory`.
pub fn memory_rate(kernels: Kernels, memory: &Pages) -> f64 {
    let sum = |piece: &[u64]| {
        let (front, back) = piece.split_at(piece.len() / 2);
        kernels.vectorize(
            #[inline(always)]
            || front.iter().zip(back).fold(0, |sum, (a, b)| sum ^ a ^ b),
        )
    };
    let started = Instant::now();
    black_box(memory.view::<u64>().par_chunks(1 << 20).map(sum).reduce(|| 0, |a, b| a ^ b));
    memory.len() as f64 / started.elapsed().as_secs_f64()
}

/// Multiply-adds a second, of nothing but `vpdpbusd`. NaN without AVX-512 VNNI.
pub fn int8_rate() -> f64 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx512vnni") {
        const LOOPS: usize = 4_000_000;
        let rates = rayon::broadcast(|_| {
            let started = Instant::now();
            for _ in 0..LOOPS {
                // SAFETY: the CPU has the instruction, and the ABI lets a call change these registers.
                unsafe {
                    std::arch::asm!(
                        ".irp r,2,3,4,5,6,7,8,9,10,11",
                        "vpdpbusd zmm\\r, zmm0, zmm1",
                        ".endr",
                        clobber_abi("C")
                    );
                }
            }
            (LOOPS * 10 * 64) as f64 / started.elapsed().as_secs_f64()
        });
        return rates.iter().sum();
    }
    f64::NAN
}

/// Multiply-adds a second in f32. Twelve vectors of sums hide the latency, whether they have 8 lanes or 16.
pub fn f32_rate(kernels: Kernels) -> f64 {
    rate_with_sums::<96>(kernels).max(rate_with_sums::<192>(kernels))
}

fn rate_with_sums<const SUMS: usize>(kernels: Kernels) -> f64 {
    const LOOPS: usize = 3_000_000;
    let rate = || {
        let started = Instant::now();
        kernels.vectorize(
            #[inline(always)]
            || {
                let factor = black_box(0.5_f32);
                let mut sums = black_box([1.0_f32; SUMS]);
                for _ in 0..LOOPS {
                    for sum in &mut sums {
                        *sum = sum.mul_add(factor, factor);
                    }
                }
                black_box(sums.iter().sum::<f32>());
            },
        );
        (LOOPS * SUMS) as f64 / started.elapsed().as_secs_f64()
    };
    rayon::broadcast(|_| rate()).iter().sum()
}

/// Bytes a second, of direct reads from a large file that do nothing with them.
pub fn disk_rate(path: &Path) -> Result<f64> {
    const THREADS: u64 = 8;
    const PIECE_BYTES: usize = 4 << 20;
    const TIME: Duration = Duration::from_secs(1);
    let file = DirectFile::open(path)?;
    let pieces = file.metadata()?.len() / PIECE_BYTES as u64;
    let started = Instant::now();
    let read = |mut piece: u64| {
        let mut buffer = Pages::for_reads(PIECE_BYTES)?;
        let mut bytes = 0;
        while started.elapsed() < TIME {
            let extent = Extent::covering(piece % pieces * PIECE_BYTES as u64, PIECE_BYTES);
            file.read(extent, &mut buffer)?;
            piece += THREADS;
            bytes += PIECE_BYTES;
        }
        anyhow::Ok(bytes)
    };
    let bytes = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|first| scope.spawn(move || read(first))));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum::<Result<usize>>()
    })?;
    Ok(bytes as f64 / started.elapsed().as_secs_f64())
}
