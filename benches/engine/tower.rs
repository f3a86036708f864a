//! The vision tower at the release's shape, with made-up weights, beside the CPU's ceiling in f32.

use std::collections::HashMap;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use millrace::internals::checkpoint::{Preset, VisionConfig, vision_tensors};
use millrace::internals::compute::{Cpu, Kernels, Random};
use millrace::internals::model::{Encoding, Tower, TowerCost};
use millrace::internals::pictures::{Pixels, Size};

/// A receipt of 1,036 tokens, and an A4 page of 2,835.
const SIZES: [Size; 2] = [Size { width: 775, height: 1034 }, Size { width: 1240, height: 1754 }];
/// The ceiling is measured after each such stretch of work, since the machine's speed drifts.
const STRETCH: Duration = Duration::from_millis(500);

/// Multiply-adds a second on all threads, with `SUMS` independent sums and no memory.
fn multiply_add_rate<const SUMS: usize>(cpu: &Cpu) -> f64 {
    const LOOPS: usize = 3_000_000;
    let rate = || {
        let started = Instant::now();
        cpu.kernels().vectorize(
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
    cpu.install(|| rayon::broadcast(|_| rate())).iter().sum()
}

/// Twelve vectors of sums hide the latency, whether they have 8 lanes or 16.
fn ceiling(cpu: &Cpu) -> f64 {
    multiply_add_rate::<96>(cpu).max(multiply_add_rate::<192>(cpu))
}

/// Fewer `blocks` than the release's give the same rate sooner.
pub fn run(blocks: Option<usize>) -> Result<()> {
    let mut config = VisionConfig::from_document(&Preset::Full.document())?;
    config.vt_num_hidden_layers = blocks.unwrap_or(config.vt_num_hidden_layers);
    let cpu = Cpu::new(Kernels::fastest(), std::thread::available_parallelism()?.get())?;
    let sizes: HashMap<String, usize> =
        vision_tensors(&config).iter().map(|it| (it.name.clone(), it.elements())).collect();
    let read = |name: &str| {
        let weights = Random::new(1).floats(sizes[name]).into_iter();
        Ok(weights.flat_map(|weight| half::bf16::from_f32(weight / 32.0).to_le_bytes()).collect())
    };
    let tower = Tower::load(&cpu, &config, &read)?;
    for size in SIZES {
        let rgb = Random::new(2).bytes(3 * size.area(), 0..=255);
        let mut encoding = Encoding::new(&tower, &cpu, Pixels { size, rgb });
        let mut seconds = 0.0;
        let mut possible = 0.0;
        while !encoding.is_done() {
            let started = Instant::now();
            while !encoding.is_done() && started.elapsed() < STRETCH {
                encoding.advance(&tower, &cpu)?;
            }
            let elapsed = started.elapsed().as_secs_f64();
            seconds += elapsed;
            possible += elapsed * ceiling(&cpu);
        }
        let multiply_adds = TowerCost::of(&config).of_tokens(size.tokens());
        println!(
            "{} tokens, {} blocks, {} threads of {}: {seconds:.1} s, {:.1} G multiply-adds/s, {:.0} % of {:.1}",
            size.tokens(),
            config.vt_num_hidden_layers,
            cpu.threads(),
            cpu.kernels().name(),
            multiply_adds / seconds / 1e9,
            100.0 * multiply_adds / possible,
            possible / seconds / 1e9
        );
    }
    Ok(())
}
