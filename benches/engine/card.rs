//! A card on `slice`, and on `full` with made-up routes and four paced drives. `full` should be in
//! tmpfs.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use millrace::internals::checkpoint::{Config, Pieces, hex};
use millrace::internals::compute::{Device, DeviceChoice, Kernels, Precision, Random};
use millrace::internals::engine::{
    Engine, Event, Generation, Opened, Options, Planned, Run, Totals,
};
use millrace::internals::model::{
    Demand, ExpertDelivery, ExpertSource, RowKey, ScriptedRow, trunk_bytes,
};
use millrace::internals::os::Pages;
use millrace::internals::store::{Experts, Locations, Room};
use millrace::internals::text::Prompt;
use rayon::prelude::*;

use crate::ceilings::memory_rate;
use crate::drives;
use crate::routes::{self, Route};

const CACHE_BYTES: usize = 81_000_000_000;
/// The host's memory, where the cache's size is not given.
pub const MEMORY_BYTES: u64 = 96_000_000_000;
/// Decode steps in which the cache learns. Then come three rounds that are timed.
const LEARNING_STEPS: usize = 12;
const ROUND_STEPS: usize = 12;

const FIRST_LAYERS: usize = 12;

pub fn request(seed: u64, length: usize, max_new: usize) -> Generation {
    let mut random = Random::new(seed);
    let prompt = Prompt::raw((0..length).map(|_| random.below(3000) as u32).collect());
    Generation { prompt, max_new: Some(max_new), ..Generation::default() }
}

/// Returns the run, with the time and the totals at each token.
pub fn generate(engine: &mut Engine, request: Generation) -> Result<(Run, Vec<(Instant, Totals)>)> {
    let mut marks = Vec::new();
    let run = engine.generate(request, &AtomicBool::new(false), |event, run| {
        marks.extend(matches!(event, Event::Output(_)).then(|| (Instant::now(), run.totals)));
        Ok(())
    })?;
    Ok((run, marks))
}

pub fn median(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let middle = values[values.len() / 2];
    let digits = if middle < 10.0 { 2 } else { 1 };
    format!("{middle:.digits$} ({:.digits$} to {:.digits$})", values[0], values[values.len() - 1])
}

/// The weights that a decode step meets.
pub fn token_bytes(config: &Config) -> usize {
    let chosen = config.expert_layers().len() * config.num_experts_per_token;
    trunk_bytes(config, Precision::Int8) + chosen * Pieces::new(config).expert_bytes()
}

/// More than any cache holds.
pub fn memory_to_read() -> Result<Pages> {
    let mut memory = Pages::for_weights(600 << 20)?;
    memory.touch();
    Ok(memory)
}

pub fn slice(locations: &Locations) -> Result<()> {
    let opened =
        Opened::new(locations, Options { device: DeviceChoice::Card(None), ..Options::default() })?;
    let card = opened.processor.card().context("no card")?;
    let config = opened.config().clone();
    let memory = card.rates()?.memory;
    println!("{}: a copy moves {:.0} GB/s", card.name(), memory / 1e9);
    let mut engine = opened.plan(0, false)?.load(|_| {}, |_| {})?;
    let token_bytes = token_bytes(&config);
    let [mut prompts, mut decodes, mut shares] = [(); 3].map(|()| Vec::new());
    // The first round brings the experts to the card.
    for round in 0..6 {
        let long = generate(&mut engine, request(1, 2048, 1))?.0;
        let short = generate(&mut engine, request(2, 8, 129))?.0;
        let rate =
            (short.reply.answers[0].tokens.len() - 1) as f64 / short.decode_time.as_secs_f64();
        if round > 0 {
            ensure!(
                long.totals.experts.sent + short.totals.experts.sent == 0,
                "the card does not hold all of it"
            );
            prompts.push(2048.0 / long.prefill_time.as_secs_f64());
            decodes.push(rate);
            shares.push(100.0 * rate * token_bytes as f64 / memory);
        }
    }
    println!("2,048-token prompt: {} tok/s", median(prompts));
    println!(
        "Decode: {} tok/s of {:.2} GB each, {} % of the copy",
        median(decodes),
        token_bytes as f64 / 1e9,
        median(shares)
    );
    Ok(())
}

/// From now on, a row takes the routes of one of so many made-up sequences, which its id picks.
pub fn follow_routes(engine: &mut Engine, sequences: usize, positions: usize) {
    let config = engine.config();
    let seeds = (positions..positions + sequences).into_par_iter();
    let all: Vec<Vec<Vec<Route>>> =
        seeds.map(|seed| routes::sequence(config, seed as u64, positions)).collect();
    let script = move |layer: usize, rows: &[RowKey]| {
        let row = |&RowKey { id, position }: &RowKey| {
            let routes = &all[id as usize % sequences];
            let position = position % positions;
            let guessed = routes.get(layer + 1).map(|next| next[position].guessed.clone());
            ScriptedRow {
                chosen: routes[layer][position].chosen.clone(),
                guessed: guessed.unwrap_or_default(),
            }
        };
        rows.iter().map(row).collect()
    };
    engine.set_routes(Arc::new(script));
}

struct Rig {
    engine: Engine,
    config: Config,
    expert_bytes: f64,
    /// The measured rates of the drives and the bus, in bytes a second.
    drives: f64,
    bus: f64,
}

impl Rig {
    fn load(planned: Planned) -> Result<Self> {
        let plan = planned.summary();
        let config = planned.drives().config.clone();
        let expert_bytes = Pieces::new(&config).expert_bytes() as f64;
        let started = Instant::now();
        let [drives, bus] = limits(&planned)?;
        let on_card =
            plan.card.as_ref().map_or([0; 2], |card| [card.trunk_bytes, card.cache_slots]);
        println!(
            "Drives {:.1} GB/s, and the bus beside them {:.1} GB/s. Trunk {:.1} GB on the card and {:.1} on the host; cache {:.1} and {:.1}",
            drives / 1e9,
            bus / 1e9,
            on_card[0] as f64 / 1e9,
            plan.trunk_bytes as f64 / 1e9,
            on_card[1] as f64 * expert_bytes / 1e9,
            plan.cache_slots as f64 * expert_bytes / 1e9,
        );
        let engine = planned.load(|_| {}, |_| {})?;
        println!("Ready after {:.0} s", started.elapsed().as_secs_f64());
        Ok(Self { engine, config, expert_bytes, drives, bus })
    }

    fn prompt(&mut self, length: usize, decodes: bool) -> Result<()> {
        let steps = if decodes { LEARNING_STEPS + 3 * ROUND_STEPS } else { 0 };
        follow_routes(&mut self.engine, 1, length + steps);
        let (run, marks) = generate(&mut self.engine, request(1, length, steps + 1))?;
        let seconds = run.prefill_time.as_secs_f64();
        let Totals { passes, experts, .. } = marks[0].1;
        let reading = experts.reads as f64 * self.expert_bytes / self.drives;
        println!(
            "{length}-token prompt: {seconds:.1} s in {passes} pass, {:.0} tok/s, {:.3} x the {reading:.1} s to read its uncached experts",
            length as f64 / seconds,
            seconds / reading
        );
        if decodes {
            self.report_decode(&marks[LEARNING_STEPS..])?;
        }
        let end = run.reply.answers[0].end.as_ref().context("the reply has not ended")?;
        println!("The logits' hash: {}", hex(&end.logits_sha256));
        Ok(())
    }

    fn report_decode(&self, marks: &[(Instant, Totals)]) -> Result<()> {
        let times = Vec::from_iter(marks.iter().step_by(ROUND_STEPS).map(|(time, _)| *time));
        let rate = |pair: &[Instant]| ROUND_STEPS as f64 / (pair[1] - pair[0]).as_secs_f64();
        println!("Decode: {} tok/s", median(times.windows(2).map(rate).collect()));

        let [(start, first), .., (end, last)] = *marks else { bail!("the reply is too short") };
        let tokens = (marks.len() - 1) as f64;
        let Totals { experts, waits, .. } = last.since(&first);
        let [read, sent] =
            [experts.reads, experts.sent].map(|count| count as f64 * self.expert_bytes / tokens);
        let [drives, bus] =
            [waits.drives, waits.bus].map(|wait| 100.0 * wait.div_duration_f64(end - start));
        let limit = |name: &str, bytes: f64, rate: f64| {
            let share = 100.0 * tokens * bytes / rate / (end - start).as_secs_f64();
            println!(
                "{name}: {:.1} GB a token at {:.1} GB/s allow {:.2} tok/s, of which it reaches {share:.0} %",
                bytes / 1e9,
                rate / 1e9,
                rate / bytes
            );
        };
        limit("Drives", read, self.drives);
        if sent > 0.0 {
            limit("Bus", sent, self.bus);
        } else {
            let memory = memory_to_read()?;
            let rates = (0..5).map(|_| memory_rate(Kernels::fastest(), &memory));
            limit("Memory", token_bytes(&self.config) as f64, rates.fold(0.0, f64::max));
        }
        println!(
            "Of its time, {drives:.0} % is spent waiting for the drives and {bus:.0} % for the bus"
        );
        Ok(())
    }

    /// Times the first layers of a prompt that would take many minutes. The others are like them.
    fn first_layers(&mut self, length: usize) -> Result<()> {
        follow_routes(&mut self.engine, 1, length);
        let stop = AtomicBool::new(false);
        let started = Instant::now();
        let mut reached = (0.0, 0.0);
        let share = FIRST_LAYERS as f64 / self.config.num_hidden_layers as f64;
        self.engine.generate(request(1, length, 1), &stop, |event, _| {
            if let Event::Prompt { done, .. } = *event {
                reached = (done, started.elapsed().as_secs_f64());
                stop.store(done > 0.999 * share, Ordering::Relaxed);
            }
            Ok(())
        })?;
        let (done, seconds) = reached;
        println!(
            "{length}-token prompt: {seconds:.1} s for {FIRST_LAYERS} layers; extrapolated, {:.1} tok/s",
            length as f64 * done / seconds
        );
        Ok(())
    }
}

/// The best rate of reading whole layers and doing nothing with them; and that of the bus
/// meanwhile, since the two share the host's memory.
pub fn limits(planned: &Planned) -> Result<[f64; 2]> {
    const RING: usize = 128;
    let processor = planned.processor();
    let drives = Arc::new(planned.drives().clone());
    let mut experts = Experts::with_readers(
        Arc::clone(&drives),
        drives.list.iter().map(drives::reader).collect(),
    );
    let mut demand = Demand::new(drives.config.num_experts);
    let count = drives.config.num_experts;
    demand.add_row(0..count, true);
    experts.resize(Room { slots: 0, ring: RING });
    // The copy engine is quick only with pinned memory.
    experts.reserve(RING, Some(&*drives::copier(processor)?), &|_| {})?;
    let read = |experts: &mut Experts, layer| {
        let started = Instant::now();
        let mut delivery = experts.deliver(layer, &demand)?;
        while delivery.next_batch()?.is_some() {}
        anyhow::Ok((count * drives.pieces.expert_bytes()) as f64 / started.elapsed().as_secs_f64())
    };
    let best_rate = |experts: &mut Experts| {
        (1..4).try_fold(0.0, |best: f64, layer| read(experts, layer).map(|rate| best.max(rate)))
    };
    let rate = best_rate(&mut experts)?;
    let Some(card) = processor.shared_card() else { return Ok([rate, f64::INFINITY]) };
    println!("{}: the bus alone moves {:.1} GB/s", card.name(), card.rates()?.bus / 1e9);
    let bus_rate = std::thread::scope(|scope| {
        let bus = scope.spawn(|| card.rates());
        while !bus.is_finished() {
            read(&mut experts, 4)?;
        }
        anyhow::Ok(bus.join().unwrap()?.bus)
    })?;
    experts.send_to(card);
    let fed = processor.compute(processor.tile_rows(), || best_rate(&mut experts))?;
    println!("Read, checked and sent to the card, with no arithmetic: {:.1} GB/s", fed / 1e9);
    Ok([rate, bus_rate])
}

/// `rig` is large, small or cpu. Each case is a prompt's length, alone or with `+decode` or `+stop`.
pub fn full(root: &Path, rig: &str, cases: &[&str]) -> Result<()> {
    let (device, card_bytes) = match rig {
        "large" => (DeviceChoice::Card(None), Some(80_000_000_000)),
        "small" => (DeviceChoice::Card(None), Some(24_000_000_000)),
        "cpu" => (DeviceChoice::Cpu, None),
        _ => bail!("the rig is large, small or cpu"),
    };
    let locations = drives::locations(root)?;
    let plan = |cache_bytes| {
        let memory_bytes = Some(MEMORY_BYTES);
        let options =
            Options { device, card_bytes, memory_bytes, cache_bytes, ..Options::default() };
        Opened::new(&locations, options)?.plan(0, false)
    };
    let mut planned = plan(None)?;
    if rig == "large" && cases.iter().any(|case| case.ends_with("+decode")) {
        let card_slots = planned.summary().card.map_or(0, |card| card.cache_slots);
        let on_card = card_slots * Experts::slot_bytes(&planned.drives().config);
        drop(planned);
        planned = plan(Some((CACHE_BYTES - on_card) as u64))?;
    }
    drives::attach(&mut planned)?;
    let mut rig = Rig::load(planned)?;
    for &case in cases {
        match case.split_once('+') {
            Some((length, "stop")) => rig.first_layers(length.parse()?)?,
            Some((length, "decode")) => rig.prompt(length.parse()?, true)?,
            _ => rig.prompt(case.parse()?, false)?,
        }
    }
    // Unpinning all memory would take longer than a case.
    std::process::exit(0)
}
