//! The CPU on `slice`, beside the machine's ceilings. It needs 24 GB of memory.

use anyhow::Result;
use millrace::internals::checkpoint::{Config, Pieces, parse_layer, trunk_tensors};
use millrace::internals::compute::{DeviceChoice, Kernels};
use millrace::internals::engine::{Engine, Opened, Options, Run};
use millrace::internals::os::Pages;
use millrace::internals::store::Locations;

use crate::card::{generate, median, memory_to_read, request, token_bytes};
use crate::ceilings::{disk_rate, int8_rate, memory_rate};

const ROUNDS: u64 = 3;
const PROMPT_TOKENS: usize = 512;
const DECODE_STEPS: usize = 32;
const LITTLE_MEMORY_BYTES: u64 = 8_000_000_000;

/// A prompt's row meets every layer's matrices and its own experts.
fn row_multiply_adds(config: &Config) -> usize {
    let in_layers = trunk_tensors(config).filter(|tensor| parse_layer(&tensor.name).is_some());
    let expert = 3 * config.routed_expert_hidden_size * config.moe_intermediate_size;
    in_layers.map(|tensor| tensor.elements()).sum::<usize>()
        + config.expert_layers().len() * config.num_experts_per_token * expert
}

fn decode_rate(run: &Run) -> f64 {
    DECODE_STEPS as f64 / run.decode_time.as_secs_f64()
}

/// The mean of a ceiling before and after `work`.
fn beside<T>(ceiling: impl Fn() -> f64, work: impl FnOnce() -> T) -> (T, f64) {
    let before = ceiling();
    let result = work();
    (result, before.midpoint(ceiling()))
}

/// Tokens a second, and their per cent of the limit.
type Figure = [f64; 2];

struct Bench<'a> {
    locations: &'a Locations,
    memory: Pages,
}

impl Bench<'_> {
    /// With a cold cache. Also returns the disk's rate.
    fn load(&self, memory_bytes: Option<u64>) -> Result<(Engine, f64)> {
        let options = Options { device: DeviceChoice::Cpu, memory_bytes, ..Options::default() };
        let planned = Opened::new(self.locations, options)?.plan(0, false)?;
        let disk = disk_rate(&planned.drives().locate(0, 0, 0).0.path)?;
        Ok((planned.load(|_| {}, |_| {})?, disk))
    }

    fn memory_rate(&self) -> f64 {
        (0..3).map(|_| memory_rate(Kernels::fastest(), &self.memory)).sum::<f64>() / 3.0
    }

    /// The prompt brings the experts into memory for the decoding after it.
    fn prompt_and_decode(&self, seed: u64) -> Result<[Figure; 2]> {
        let mut engine = self.load(None)?.0;
        let config = engine.config().clone();
        let (run, int8) =
            beside(int8_rate, || generate(&mut engine, request(seed, PROMPT_TOKENS, 1)));
        let prompt = PROMPT_TOKENS as f64 / run?.0.prefill_time.as_secs_f64();
        let mut decode = || generate(&mut engine, request(seed, 8, DECODE_STEPS + 1));
        decode()?;
        let (run, memory) = beside(|| self.memory_rate(), decode);
        let decode = decode_rate(&run?.0);
        Ok([
            [prompt, 100.0 * prompt * row_multiply_adds(&config) as f64 / int8],
            [decode, 100.0 * decode * token_bytes(&config) as f64 / memory],
        ])
    }

    fn streamed_decode(&self, seed: u64) -> Result<Figure> {
        let ceiling = LITTLE_MEMORY_BYTES + self.memory.len() as u64;
        let (mut engine, disk) = self.load(Some(ceiling))?;
        let config = engine.config().clone();
        let decode = || generate(&mut engine, request(seed, 8, DECODE_STEPS + 1));
        let (result, memory) = beside(|| self.memory_rate(), decode);
        let (run, marks) = result?;
        let reads = run.totals.since(&marks[0].1).experts.reads;
        let read = reads as f64 * Pieces::new(&config).expert_bytes() as f64 / DECODE_STEPS as f64;
        let limits = [disk / read, memory / token_bytes(&config) as f64];
        println!(
            "With 8 GB: {:.2} tok/s. The disk's {:.1} GB/s allow {:.2}, and memory's {:.1} GB/s allow {:.2}",
            decode_rate(&run),
            disk / 1e9,
            limits[0],
            memory / 1e9,
            limits[1]
        );
        Ok([decode_rate(&run), 100.0 * decode_rate(&run) / limits[0].min(limits[1])])
    }
}

pub fn run(locations: &Locations) -> Result<()> {
    let bench = Bench { locations, memory: memory_to_read()? };
    println!("{} threads of {}", rayon::current_num_threads(), Kernels::fastest().name());
    let round = |seed| {
        let [prompt, decode] = bench.prompt_and_decode(seed)?;
        Ok([prompt, decode, bench.streamed_decode(seed)?])
    };
    let rounds = (1..=ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
    let cases = [
        ("512-token prompt, cold cache", "the int8 ceiling"),
        ("Decode in memory", "memory's limit"),
        ("Decode with 8 GB", "the lower limit"),
    ];
    for (case, (name, limit)) in cases.into_iter().enumerate() {
        let [rates, shares] = [0, 1].map(|at| Vec::from_iter(rounds.iter().map(|it| it[case][at])));
        let share = match shares[0].is_nan() {
            true => String::new(),
            false => format!(", {} % of {limit}", median(shares)),
        };
        println!("{name}: {} tok/s{share}", median(rates));
    }
    Ok(())
}
