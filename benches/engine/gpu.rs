//! The first GPU on Metal or Vulkan: its kernels beside their ceilings, and a prompt of `slice` beside the CPU.

use anyhow::{Result, ensure};
use millrace::internals::compute::{DeviceChoice, Kernel, kernel_rates};
use millrace::internals::engine::{Opened, Options};
use millrace::internals::store::Locations;

use crate::card::{generate, median, request};

const PROMPT_TOKENS: usize = 2048;
const ROUNDS: usize = 3;
/// As many as a KDA layer's queries, keys and values have.
const OUTPUTS: usize = 36_864;

pub fn run(locations: &Locations) -> Result<()> {
    for kernel in Kernel::ALL {
        let [rate, ceiling] = kernel_rates(0, kernel, OUTPUTS)?;
        println!(
            "The trunk with {}: {:.1} T multiply-adds a second, {:.0} % of {:.1}",
            kernel.name(),
            rate / 1e12,
            100.0 * rate / ceiling,
            ceiling / 1e12
        );
    }
    let load = |device| {
        let options = Options { device, ..Options::default() };
        Opened::new(locations, options)?.plan(0, false)?.load(|_| {}, |_| {})
    };
    let mut engines = [load(DeviceChoice::Cpu)?, load(DeviceChoice::Gpu(Some(0)))?];
    let mut rates = [Vec::new(), Vec::new()];
    let mut ratios = Vec::new();
    // The first round warms the caches.
    for round in 0..=ROUNDS {
        let [on_cpu, on_gpu] =
            engines.each_mut().map(|engine| generate(engine, request(1, PROMPT_TOKENS, 1)));
        let runs = [on_cpu?.0, on_gpu?.0];
        ensure!(runs[0].reply.answers == runs[1].reply.answers, "the logits differ");
        if round > 0 {
            ensure!(runs.iter().all(|run| run.totals.experts.reads == 0), "memory is too small");
            for (rates, run) in rates.iter_mut().zip(&runs) {
                rates.push(PROMPT_TOKENS as f64 / run.prefill_time.as_secs_f64());
            }
            ratios.push(runs[0].prefill_time.div_duration_f64(runs[1].prefill_time));
        }
    }
    let [on_cpu, on_gpu] = rates.map(median);
    println!(
        "{PROMPT_TOKENS}-token prompt, with the same logits: {on_cpu} tok/s on the CPU, {on_gpu} with the GPU, {} x",
        median(ratios)
    );
    Ok(())
}
