//! Many items or requests at once against one at a time, with the drive paced to about the real
//! balance of reading and arithmetic.

use std::sync::mpsc;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use millrace::internals::compute::{DeviceChoice, Random};
use millrace::internals::engine::{
    Event, Generation, Keeping, Opened, Options, Scoring, Service, Sink, Task,
};
use millrace::internals::os::Paces;
use millrace::internals::store::Locations;
use millrace::internals::text::Prompt;

const MEMORY_BYTES: u64 = 12_000_000_000;
const BYTES_PER_SECOND: u64 = 1_000_000_000;
const RUBRIC: usize = 200;
const ITEMS: usize = 200;
const ITEM_ROWS: usize = 20;
/// The last rows of each item, which are the same for all, as a chat's are.
const FRAMING: usize = 12;
/// The items that are timed one at a time.
const SINGLES: usize = 20;

fn ids(seed: usize, count: usize) -> Vec<u32> {
    let mut random = Random::new(seed as u64);
    (0..count).map(|_| random.below(3000) as u32).collect()
}

pub fn run(locations: Locations) -> Result<()> {
    let locations = Locations {
        paces: Paces::new(&[(locations.root.clone(), BYTES_PER_SECOND)])?,
        ..locations
    };
    let options = Options {
        memory_bytes: Some(MEMORY_BYTES),
        device: DeviceChoice::Cpu,
        // The rubric's state stays for the items that run alone.
        keeping: Keeping::Memory,
        ..Options::default()
    };
    let engine = Opened::new(&locations, options)?.plan(0, false)?.load(|_| {}, |_| {})?;
    let service = Service::start(engine)?;
    classify(&service)?;
    let one = decode(&service, 1, 65);
    let many = decode(&service, 64, 7);
    println!("Decode: {one:.2} tok/s for one request, {many:.2} for 64: {:.1} ×", many / one);
    Ok(())
}

/// Each item's log-probabilities of three labels.
fn score(service: &Service, items: &[Vec<u32>]) -> Result<Vec<Vec<f32>>> {
    let labels = vec![vec![1], vec![2], vec![3]];
    let scoring = Scoring { prefix: ids(0, RUBRIC), labels, texts: items.to_vec() };
    let (sender, events) = mpsc::channel();
    let sink: Sink = Box::new(move |event| drop(sender.send(event)));
    let _tickets = service.submit_all(vec![(Task::bulk(scoring), sink)]);
    let mut scores = vec![Vec::new(); items.len()];
    for event in events {
        match event {
            Event::Scored { text, logprobs: Some(logprobs) } => scores[text] = logprobs,
            Event::Scored { .. } => bail!("memory has no room for an item"),
            Event::Failed(message) | Event::Refused(message) => bail!("{message}"),
            _ => {}
        }
    }
    Ok(scores)
}

/// The items run together first, from a cold cache and with the rubric to process.
fn classify(service: &Service) -> Result<()> {
    let items = Vec::from_iter(
        (2..2 + ITEMS).map(|seed| [ids(seed, ITEM_ROWS - FRAMING), ids(1, FRAMING)].concat()),
    );
    let started = Instant::now();
    let all = score(service, &items)?;
    let together = started.elapsed().as_secs_f64() / ITEMS as f64;

    let started = Instant::now();
    for (item, expected) in items.chunks(1).zip(all).take(SINGLES) {
        ensure!(score(service, item)? == [expected], "an item scores otherwise alone");
    }
    let alone = started.elapsed().as_secs_f64() / SINGLES as f64;
    println!(
        "Classify: {alone:.2} s an item alone, {together:.3} s together: {:.1} ×",
        alone / together
    );
    Ok(())
}

/// Tokens a second in all, once every request has its first.
fn decode(service: &Service, requests: usize, tokens: usize) -> f64 {
    let (sender, times) = mpsc::channel();
    let request = |seed: usize| {
        let prompt = Prompt::raw(ids(1000 * requests + seed, 4));
        let sender = sender.clone();
        let sink = move |event| {
            if matches!(event, Event::Output(_)) {
                let _ = sender.send(Instant::now());
            }
        };
        let generation = Generation { prompt, max_new: Some(tokens), ..Generation::default() };
        (Task::bulk(generation), Box::new(sink) as Sink)
    };
    let _tickets = service.submit_all((0..requests).map(request).collect());
    drop(sender);
    let times = Vec::from_iter(times);
    (times.len() - requests) as f64 / (times[times.len() - 1] - times[requests - 1]).as_secs_f64()
}
