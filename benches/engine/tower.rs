//! The vision tower at the release's shape, with made-up weights, beside the ceiling in f32.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use millrace::internals::checkpoint::{Preset, VisionConfig, vision_tensors};
use millrace::internals::compute::{Cpu, DeviceChoice, Kernels, Processor, Random};
use millrace::internals::engine::Options;
use millrace::internals::model::{Encoding, Tower, TowerCost};
use millrace::internals::os::memory;
use millrace::internals::pictures::{Pixels, Size};

use crate::card::median;
use crate::{ceilings, cuda};

/// A receipt of 1,036 tokens, and an A4 page of 2,835.
const PAPERS: [Size; 2] = [Size { width: 775, height: 1034 }, Size { width: 1240, height: 1754 }];
const PHOTO: Size = Size { width: 3024, height: 4032 };
const ROUNDS: usize = 3;
/// The ceiling is measured after each such stretch of work, since the machine's speed drifts.
const STRETCH: Duration = Duration::from_millis(500);

pub struct Bench {
    config: VisionConfig,
    processor: Processor,
    tower: Tower<Processor>,
}

struct Timing {
    seconds: f64,
    /// The multiply-adds that the ceiling allows in that time.
    possible: f64,
    peak_resident_bytes: u64,
}

fn resident_bytes() -> u64 {
    memory().expect("the system tells it").resident_bytes
}

impl Bench {
    /// Fewer `blocks` than the release's 27 give the same rate and memory sooner.
    pub fn new(device: &str, blocks: usize) -> Result<Self> {
        let mut config = VisionConfig::from_document(&Preset::Full.document())?;
        config.vt_num_hidden_layers = blocks;
        let Options { threads, gpu_trials, .. } = Options::default();
        let cpu = Arc::new(Cpu::new(Kernels::fastest(), threads)?);
        let device: DeviceChoice = device.parse().map_err(anyhow::Error::msg)?;
        let processor = device.open(cpu, gpu_trials, |_| Ok(()))?.0;
        let sizes: HashMap<String, usize> =
            vision_tensors(&config).iter().map(|it| (it.name.clone(), it.elements())).collect();
        let read = |name: &str| {
            let some = Random::new(1).floats(sizes[name].min(100_003));
            let weights = some.iter().cycle().take(sizes[name]);
            Ok(weights.flat_map(|it| half::bf16::from_f32(it / 32.0).to_le_bytes()).collect())
        };
        let tower = Tower::load(&processor, &config, &read)?;
        match processor.card() {
            Some(card) => println!("{blocks} blocks on the {}", card.name()),
            None => {
                println!("{blocks} blocks on {threads} threads of {}", Kernels::fastest().name())
            }
        }
        Ok(Self { config, processor, tower })
    }

    fn ceiling(&self) -> f64 {
        let cpu = self.processor.cpu();
        match self.processor.card() {
            Some(_) => cuda::f32_rate(),
            None => cpu.install(|| ceilings::f32_rate(cpu.kernels())),
        }
    }

    fn encode(&self, size: Size) -> Result<Timing> {
        let Self { processor, tower, .. } = self;
        let rgb = Random::new(2).bytes(3 * size.area(), 0..=255);
        let mut encoding = Encoding::new(tower, processor, Pixels { size, rgb });
        let mut timing = Timing { seconds: 0.0, possible: 0.0, peak_resident_bytes: 0 };
        while !encoding.is_done() {
            let started = Instant::now();
            while !encoding.is_done() && started.elapsed() < STRETCH {
                encoding.advance(tower, processor)?;
                processor.card().map_or(Ok(()), |card| card.finish())?;
            }
            let elapsed = started.elapsed().as_secs_f64();
            timing.seconds += elapsed;
            timing.possible += elapsed * self.ceiling();
            timing.peak_resident_bytes = timing.peak_resident_bytes.max(resident_bytes());
        }
        Ok(timing)
    }

    pub fn papers(&self) -> Result<()> {
        for size in PAPERS {
            let work = TowerCost::of(&self.config).of_tokens(size.tokens());
            let rounds = (0..ROUNDS).map(|_| self.encode(size)).collect::<Result<Vec<_>>>()?;
            let of = |figure: &dyn Fn(&Timing) -> f64| median(rounds.iter().map(figure).collect());
            println!(
                "{} tokens: {} s, {} G multiply-adds/s, {} % of the ceiling",
                size.tokens(),
                of(&|round| round.seconds),
                of(&|round| work / round.seconds / 1e9),
                of(&|round| 100.0 * work / round.possible)
            );
        }
        Ok(())
    }

    pub fn photo(&self) -> Result<()> {
        let on_card = || self.processor.card().map_or(0, |card| card.peak_bytes());
        let before = resident_bytes();
        let before_on_card = on_card();
        let Timing { seconds, peak_resident_bytes, .. } = self.encode(PHOTO)?;
        println!(
            "{} tokens: {seconds:.1} s. Beside the weights it takes {:.2} GB on the host and {:.2} GB on a card",
            PHOTO.tokens(),
            (peak_resident_bytes - before) as f64 / 1e9,
            (on_card() - before_on_card) as f64 / 1e9
        );
        Ok(())
    }
}
