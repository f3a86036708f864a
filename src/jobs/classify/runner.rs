//! Keeps the engine supplied with a table's rows, and journals their scores.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::json;

use super::{Classify, rubric};
use crate::api::Client;
use crate::documents::table::Row;
use crate::engine::{Event, Scoring, Sink, Task, Ticket, WIDEST_BULK};
use crate::jobs::cache::Key;
use crate::jobs::{Journal, Progress, Room};

/// The most rows in flight: a pass of the greatest width, and enough to choose the next one from.
const MOST_ROWS: usize = 5 * WIDEST_BULK / 2;
const CHUNK_ROWS: usize = 8192;
/// The time between reports of progress.
const TICK: Duration = Duration::from_millis(100);

/// Rows of the table that make one task.
#[derive(Default)]
struct Chunk {
    /// For each text.
    keys: Vec<Key>,
    /// The rows that the texts take in passes.
    rows: usize,
    scored: usize,
    /// The share of its texts that is done, with the part of the pass in flight.
    share_done: f64,
    ticket: Option<Ticket>,
}

impl Chunk {
    fn begun(&self) -> f64 {
        (self.share_done * self.keys.len() as f64 - self.scored as f64).max(0.0)
    }
}

/// The work in flight.
#[derive(Default)]
struct Open {
    /// Each by its first text's key.
    chunks: BTreeMap<Key, Chunk>,
    /// The items that wait for each text.
    items: HashMap<Key, Vec<usize>>,
}

impl Classify<'_> {
    pub(super) fn work(
        &self,
        client: &dyn Client,
        room: Room,
        journal: &mut Journal,
        on_progress: &mut dyn FnMut(Progress) -> bool,
    ) -> Result<()> {
        let mut rows = self.rows();
        let mut open = Open::default();
        let (sender, events) = mpsc::channel();
        let mut reported = Instant::now();
        let mut goes_on = on_progress(journal.progress(0.0));
        while goes_on {
            self.top_up(client, &mut rows, room, journal, &mut open, &sender)?;
            if open.chunks.is_empty() {
                self.table.input.check_unchanged()?;
                break;
            }
            let done_before = journal.progress(0.0).done;
            // Asked first, so that all that a dying engine has sent is still journaled.
            let is_alive = client.is_alive();
            let outcome = record_arrived(&events, &mut open, journal);
            // A pass's scores come all at once, and may have taken a quarter of an hour.
            if journal.progress(0.0).done > done_before {
                journal.sync()?;
            }
            outcome?;
            if reported.elapsed() >= TICK {
                reported = Instant::now();
                goes_on =
                    on_progress(journal.progress(open.chunks.values().map(Chunk::begun).sum()));
            }
            if !is_alive && !journal.is_complete() {
                journal.sync()?;
                bail!(
                    "{}.\nRun the same command again, which resumes the job.",
                    client.why_stopped()
                );
            }
        }
        on_progress(journal.progress(0.0));
        journal.sync()
    }

    fn top_up(
        &self,
        client: &dyn Client,
        rows: &mut impl Iterator<Item = (usize, Result<Row>)>,
        room: Room,
        journal: &mut Journal,
        open: &mut Open,
        sender: &Sender<(Key, Event)>,
    ) -> Result<()> {
        let mut keys = Vec::new();
        let mut tasks = Vec::new();
        while open.chunks.values().map(|chunk| chunk.rows).sum::<usize>() < MOST_ROWS {
            let (chunk, texts) = self.read_chunk(rows, room, journal, &mut open.items)?;
            let Some(&key) = chunk.keys.first() else { break };
            let scoring = Scoring {
                prefix: self.rubric.prefix.clone(),
                labels: self.rubric.labels.clone(),
                texts,
            };
            let sender = sender.clone();
            tasks.push((
                Task::bulk(scoring),
                Box::new(move |event| drop(sender.send((key, event)))) as Sink,
            ));
            keys.push(key);
            open.chunks.insert(key, chunk);
        }
        if !tasks.is_empty() {
            for (key, ticket) in keys.into_iter().zip(client.submit_all(tasks)) {
                open.chunks.entry(key).and_modify(|chunk| chunk.ticket = Some(ticket));
            }
        }
        Ok(())
    }

    /// The next rows that lack a result, with their texts. Those that need no pass are journaled at once.
    fn read_chunk(
        &self,
        rows: &mut impl Iterator<Item = (usize, Result<Row>)>,
        room: Room,
        journal: &mut Journal,
        waiting: &mut HashMap<Key, Vec<usize>>,
    ) -> Result<(Chunk, Vec<Vec<u32>>)> {
        let mut chunk = Chunk::default();
        let mut texts = Vec::new();
        while chunk.rows < CHUNK_ROWS
            && let Some((item, row)) = rows.next()
        {
            let row = row?;
            if !journal.lacks(item) {
                continue;
            }
            let Some(text) = self.settle(item, row, journal)? else { continue };
            let key = self.keys.of(&text);
            if let Some(items) = waiting.get_mut(&key) {
                items.push(item);
                continue;
            }
            match self.rubric.ids(self.codec, &text, room.context)? {
                Ok(ids) => {
                    waiting.insert(key, vec![item]);
                    chunk.keys.push(key);
                    chunk.rows += ids.len() + self.rubric.label_rows;
                    texts.push(ids);
                }
                Err(cause) => journal.record(item, &Err(cause.into()))?,
            }
        }
        Ok((chunk, texts))
    }
}

/// Waits up to a tick for an event, and records all that have come.
fn record_arrived(
    events: &Receiver<(Key, Event)>,
    open: &mut Open,
    journal: &mut Journal,
) -> Result<()> {
    for (key, event) in events.recv_timeout(TICK).into_iter().chain(events.try_iter()) {
        record(open, key, event, journal)?;
    }
    Ok(())
}

fn record(open: &mut Open, key: Key, event: Event, journal: &mut Journal) -> Result<()> {
    let Some(chunk) = open.chunks.get_mut(&key) else { return Ok(()) };
    match event {
        Event::Failed(message) | Event::Refused(message) => bail!("{message}"),
        Event::Prompt { done, .. } => chunk.share_done = done,
        Event::Scored { text, logprobs } => {
            let shares = logprobs.map(|logprobs| json!(rubric::shares(&logprobs)));
            let result = shares.ok_or_else(|| rubric::TOO_LARGE.into());
            if let Ok(shares) = &result {
                journal.share(chunk.keys[text], shares)?;
            }
            for item in open.items.remove(&chunk.keys[text]).unwrap_or_default() {
                journal.record(item, &result)?;
            }
            chunk.scored += 1;
            if chunk.scored == chunk.keys.len() {
                open.chunks.remove(&key);
            }
        }
        _ => {}
    }
    Ok(())
}
