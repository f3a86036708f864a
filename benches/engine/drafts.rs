//! What the controller makes of a scripted drafter. The passes are real. The drafter knows the reply,
//! is right at a stated rate, and costs nothing.

use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use millrace::internals::compute::DeviceChoice;
use millrace::internals::engine::{
    DEEPEST, Engine, Footprint, Generation, Opened, Options, Run, Sampling, Scripted, Speculator,
};
use millrace::internals::store::Locations;
use millrace::internals::text::Prompt;

const MEMORY_BYTES: u64 = 8_000_000_000;
const PROMPT: std::ops::Range<u32> = 1000..1016;
/// The sequences that are decoded together, and the tokens of each.
pub const ALONE: [usize; 2] = [1, 128];
pub const BATCH: [usize; 2] = [16, 32];
/// The acceptance in percent, and the depth if it is fixed. The first has no drafts.
pub const ARMS: [(usize, Option<usize>); 4] = [(0, Some(0)), (0, None), (100, None), (70, None)];

fn request([sequences, tokens]: [usize; 2]) -> Generation {
    let prompt = Prompt::raw(PROMPT.collect());
    // Sampled choices go their own ways.
    let temperature = if sequences > 1 { 1.0 } else { 0.0 };
    Generation {
        prompt,
        max_new: Some(tokens),
        more_choices: sequences - 1,
        sampling: Sampling { temperature, ..Sampling::default() },
        ..Generation::default()
    }
}

fn run(engine: &mut Engine, size: [usize; 2]) -> Result<Run> {
    engine.generate(request(size), &AtomicBool::new(false), |_, _| Ok(()))
}

pub fn compare(
    locations: &Locations,
    arms: &[(usize, Option<usize>)],
    size: [usize; 2],
    rounds: usize,
) -> Result<()> {
    let options = Options {
        memory_bytes: Some(MEMORY_BYTES),
        device: DeviceChoice::Cpu,
        ..Options::default()
    };
    let mut engine =
        Opened::new(locations, options)?.plan_for(&request(size))?.load(|_| {}, |_| {})?;
    let expected = run(&mut engine, size)?.reply.answers;
    let texts = Vec::from_iter(expected.iter().map(|answer| PROMPT.chain(answer.ids()).collect()));
    let decoded: usize = expected.iter().map(|answer| answer.tokens.len() - 1).sum();

    let mut rates = vec![Vec::new(); arms.len()];
    for round in 0..rounds {
        // Every other round runs backwards, so that a drift favours no arm.
        for step in 0..arms.len() {
            let arm = if round % 2 == 0 { step } else { arms.len() - 1 - step };
            let (acceptance, depth) = arms[arm];
            let mut speculator = Speculator::new(depth.unwrap_or(DEEPEST));
            speculator.add(
                "scripted",
                Box::new(Scripted { texts: texts.clone(), acceptance }),
                Footprint::default(),
            );
            engine.set_drafters(speculator);
            let Run { reply, decode_time, totals, .. } = run(&mut engine, size)?;
            ensure!(reply.answers == expected, "drafts have changed the answer");
            rates[arm].push(decoded as f64 / decode_time.as_secs_f64());
            eprintln!(
                "{:?}: {:.2} tok/s, {} passes, {} reads, {:?}",
                arms[arm], rates[arm][round], totals.passes, totals.experts.reads, totals.drafts
            );
        }
    }
    println!(
        "| Scripted acceptance | Depth | tok/s, median (range) | Against no drafts |\n|---|---|---|---|"
    );
    for rates in &mut rates {
        rates.sort_by(f64::total_cmp);
    }
    for ((acceptance, depth), own) in arms.iter().zip(&rates) {
        let depth = depth.map_or("controlled".into(), |depth| depth.to_string());
        let median = own[rounds / 2];
        let ratio = median / rates[0][rounds / 2];
        println!(
            "| {acceptance} % | {depth} | {median:.2} ({:.2}–{:.2}) | {ratio:.2} × |",
            own[0],
            own[rounds - 1]
        );
    }
    Ok(())
}
