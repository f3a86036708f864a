//! Jobs on `full` with a card. Weights, routes, drives and the drafter's acceptance are modelled; the
//! scheduler, the passes, the checksums and the drafter's work are real.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use millrace::internals::compute::{DeviceChoice, Random};
use millrace::internals::engine::{
    DEEPEST, DraftSettings, Event, Generation, Keeping, Opened, Options, Sampling, Scoring,
    Service, Sink, Task, Totals,
};
use millrace::internals::plan::{Item, Machine, Outlook};
use millrace::internals::text::Prompt;

use crate::card::{MEMORY_BYTES, follow_routes, limits};
use crate::{drives, dspark};

const PROMPT_TOKENS: usize = 16;
const REPLY_TOKENS: usize = 200;
/// The passes that are timed, after the one that ends the prompts.
const DECODE_PASSES: usize = 2;
const RUBRIC_TOKENS: usize = 200;
/// A line's own 25 tokens, and 12 that end its message and begin the answer.
const LINE_ROWS: usize = 25 + 12;
/// Made-up sequences of routes. Their number divides the step from a right guess to a wrong one.
const ROUTES: usize = 256;
const ROUTE_POSITIONS: usize = 48;

/// The end of a pass.
#[derive(Clone, Copy)]
struct Mark {
    seconds: f64,
    cost: Totals,
    /// The tokens or scores that it has given.
    results: usize,
}

fn items(case: &str) -> Result<Vec<Item>> {
    let (kind, count) =
        case.split_once('=').context("a case is sequences=N, wrong=N or lines=N")?;
    let ids = 0..count.parse::<u32>()?;
    let sequence = |id| Item::Generate {
        prompt: vec![id; PROMPT_TOKENS],
        new_tokens: REPLY_TOKENS,
        choices: 1,
    };
    Ok(match kind {
        "sequences" | "wrong" => ids.map(sequence).collect(),
        "lines" => {
            let texts = ids.map(|id| vec![id % 512; LINE_ROWS]).collect();
            vec![Item::Score { prefix: vec![513; RUBRIC_TOKENS], label_rows: 0, texts }]
        }
        _ => bail!("a case is sequences=N, wrong=N or lines=N"),
    })
}

fn task(item: Item) -> Task {
    match item {
        Item::Score { prefix, texts, .. } => {
            Task::bulk(Scoring { prefix, labels: vec![vec![1], vec![2], vec![3]], texts })
        }
        Item::Generate { prompt, new_tokens, .. } => Task::bulk(Generation {
            sampling: Sampling { logit_bias: [(prompt[0], 100.0)].into(), ..Sampling::default() },
            prompt: Prompt::raw(prompt),
            max_new: Some(new_tokens),
            ..Generation::default()
        }),
    }
}

pub fn run(root: &Path, card_gigabytes: u64, case: &str) -> Result<()> {
    let items = items(case)?;
    let lines = if let Item::Score { texts, .. } = &items[0] { Some(texts.len()) } else { None };
    let drafts = match lines {
        Some(_) => DraftSettings::NONE,
        None => {
            let directory = Some(dspark::write(&std::env::temp_dir())?);
            DraftSettings { deepest: DEEPEST, directory, ..DraftSettings::NONE }
        }
    };
    let options = Options {
        device: DeviceChoice::Card(None),
        card_bytes: Some(card_gigabytes * 1_000_000_000),
        memory_bytes: Some(MEMORY_BYTES),
        keeping: Keeping::Memory,
        drafts,
        ..Options::default()
    };
    let started = Instant::now();
    let opened = Opened::new(&drives::locations(root)?, options)?;
    let opened = if lines.is_some() { opened.for_scoring()? } else { opened };
    let mut planned = opened.plan(0, false)?;
    drives::attach(&mut planned)?;
    let [drive_rate, bus_rate] = limits(&planned)?;
    println!(
        "Drives {:.1} GB/s, and the bus beside them {:.1} GB/s",
        drive_rate / 1e9,
        bus_rate / 1e9
    );
    let mut machine = Machine::measure(planned.drives(), planned.processor())?;
    machine.combined_rate = drive_rate;
    machine.own_rate = drive_rate / drives::DRIVES as f64;
    let (outlook, _) = planned.planner().outlook(&items, &|shape| machine.pass(shape));

    let mut engine = planned.load(|_| {}, |_| {})?;
    let is_always_wrong = case.starts_with("wrong");
    engine.drafters_mut().wrap_drafters(|real| {
        Box::new(dspark::Scripted { real, random: Random::new(1), is_always_wrong })
    });
    follow_routes(&mut engine, ROUTES, ROUTE_POSITIONS);
    println!("Ready after {:.0} s", started.elapsed().as_secs_f64());
    let sequences = items.len();
    let service = Service::start(engine)?;
    let marks =
        watch(&service, items, if lines.is_some() { usize::MAX } else { 1 + DECODE_PASSES })?;
    match lines {
        Some(lines) => report_lines(&marks, lines, &outlook),
        None => report_sequences(&marks, sequences, &outlook),
    }
    let timed = &marks[usize::from(lines.is_none())..];
    let bytes: u64 = timed.iter().map(|mark| mark.cost.experts.bytes + mark.cost.trunk_bytes).sum();
    let seconds: f64 = timed.iter().map(|mark| mark.seconds).sum();
    println!(
        "The drives are busy for {:.0} % of that time",
        100.0 * bytes as f64 / drive_rate / seconds
    );
    // Unpinning all memory would take longer than a pass.
    std::process::exit(0)
}

/// Runs the items for so many passes at most.
fn watch(service: &Service, items: Vec<Item>, most_passes: usize) -> Result<Vec<Mark>> {
    let (sender, events) = mpsc::channel();
    let with_sink = |item| {
        let sender = sender.clone();
        (task(item), Box::new(move |event| drop(sender.send((Instant::now(), event)))) as Sink)
    };
    let mut last_end = Instant::now();
    let _tickets = service.submit_all(items.into_iter().map(with_sink).collect());
    drop(sender);
    let mut marks = BTreeMap::<u64, Mark>::new();
    let mut current = 0;
    loop {
        // A pass's events come all at once.
        let patience = std::time::Duration::from_millis(if marks.len() == most_passes {
            300
        } else {
            3_600_000
        });
        let Ok((at, event)) = events.recv_timeout(patience) else { break };
        match event {
            Event::Pass { number, cost } if !marks.contains_key(&number) => {
                if marks.len() == most_passes {
                    break;
                }
                let seconds = (at - std::mem::replace(&mut last_end, at)).as_secs_f64();
                let Totals { rows, drafts, experts, trunk_bytes, waits, .. } = *cost;
                println!(
                    "A pass of {} rows and {} drafts: {seconds:.1} s, {:.0} GB; waits {:.1} s for the drives and {:.1} s for the bus",
                    rows - drafts.accepted,
                    drafts.proposed,
                    (experts.bytes + trunk_bytes) as f64 / 1e9,
                    waits.drives.as_secs_f64(),
                    waits.bus.as_secs_f64(),
                );
                marks.insert(number, Mark { seconds, cost: *cost, results: 0 });
                current = number;
            }
            Event::Output(_) | Event::Scored { .. } => {
                marks.get_mut(&current).context("no pass")?.results += 1
            }
            Event::Failed(message) | Event::Refused(message) => bail!("{message}"),
            _ => {}
        }
    }
    Ok(marks.into_values().collect())
}

fn report_forecast(forecast_seconds: f64, seconds: f64) {
    let error = 100.0 * (forecast_seconds / seconds - 1.0);
    println!(
        "Forecast for the same work: {forecast_seconds:.0} s against {seconds:.0} s, {error:+.0} %"
    );
}

fn report_lines(marks: &[Mark], lines: usize, outlook: &Outlook) {
    let seconds: f64 = marks.iter().map(|mark| mark.seconds).sum();
    println!("{lines} lines: {:.0} an hour", 3600.0 * lines as f64 / seconds);
    report_forecast(outlook.seconds_until(1.0), seconds);
}

fn report_sequences(marks: &[Mark], items: usize, outlook: &Outlook) {
    let sequences = marks[0].results;
    let tokens: usize = marks[1..].iter().map(|mark| mark.results).sum();
    let seconds: f64 = marks[1..].iter().map(|mark| mark.seconds).sum();
    println!("{sequences} sequences: {:.2} tok/s in all", tokens as f64 / seconds);
    let share = (sequences * (PROMPT_TOKENS + 1) + tokens) as f64
        / (items * (PROMPT_TOKENS + REPLY_TOKENS)) as f64;
    report_forecast(outlook.seconds_until(share), marks[0].seconds + seconds);
}
