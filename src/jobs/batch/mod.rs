//! A file of requests in OpenAI's Batch format.

mod line;
mod runner;

use std::collections::HashSet;
use std::io::Write;
use std::ops::Range;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{
    BadItems, Basis, Cache, Extent, Input, Job, Journal, Keys, Progress, Room, Shard, USUAL_REPLY,
    Workload,
};
use crate::api::{Client, Intake, Kind};
use crate::documents::input::Line;
use line::{Envelope, Request};

/// Lines run in so many groups, by how long their replies may be.
const LENGTH_GROUPS: u8 = 4;

pub struct Batch<'a> {
    input: Input,
    intake: &'a Intake,
    /// The model's name for a request that gives none.
    model: &'a str,
    terms: Value,
    keys: Keys,
    /// For each line, the logarithm of its reply's expected length.
    lengths: Vec<u8>,
    items: Range<usize>,
    /// The most memory that reading one line may take.
    line_bytes: usize,
    /// The items whose `custom_id` an earlier one has.
    repeats: HashSet<usize>,
    /// Whether any line is a raw completion.
    pub has_raw: bool,
    /// The one kind of request allowed, if there is one.
    pub only: Option<Kind>,
}

impl<'a> Batch<'a> {
    pub fn new(
        input: Input,
        intake: &'a Intake,
        model: &'a str,
        basis: &Basis,
        shard: Shard,
        line_bytes: usize,
    ) -> Result<Self> {
        let mut seen = HashSet::new();
        let mut repeats = HashSet::new();
        let mut lengths = Vec::new();
        let mut has_raw = false;
        for line in input.lines() {
            let text = line?.1.unwrap_or_default();
            let envelope = Envelope::read(&text);
            let limit = envelope.as_ref().and_then(|it| it.max_tokens).unwrap_or(usize::MAX);
            // With no lower limit, a longer input tends to have the longer reply.
            let length = limit.min(intake.most_new).min(USUAL_REPLY + text.len() / 4);
            has_raw |= envelope.as_ref().is_some_and(|it| it.kind == Some(Kind::Completion));
            if envelope.is_some_and(|it| !seen.insert(crate::os::checksum(it.custom_id.as_bytes())))
            {
                repeats.insert(lengths.len());
            }
            lengths.push(length.max(1).ilog2() as u8);
        }
        ensure!(
            !lengths.is_empty(),
            "{} has no requests.\nWrite one JSON object on each line, with custom_id, url and body.",
            input.path.display()
        );
        let settings =
            json!({ "reasoning_effort": intake.effort.name(), "max_tokens": intake.most_new });
        Ok(Self {
            keys: basis.keys("batch", &json!([settings, model])),
            terms: basis.terms_for("batch", &input, shard, settings),
            input,
            intake,
            model,
            items: shard.of(lengths.len()),
            lengths,
            line_bytes,
            repeats,
            has_raw,
            only: None,
        })
    }

    fn lines(&self) -> impl Iterator<Item = (usize, Result<Line>)> {
        self.input.lines().enumerate().take(self.items.end).skip(self.items.start)
    }

    /// Long replies start first, so that the job does not end with a few of them in narrow passes. Within
    /// a group the lines keep their order, since neighbours may share their beginning.
    fn lines_in_running_order(&self) -> impl Iterator<Item = (usize, Result<Line>)> {
        let lengths = &self.lengths[self.items()];
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let group_of = move |length: u8| (longest - length).min(LENGTH_GROUPS - 1);
        let groups = (0..LENGTH_GROUPS)
            .filter(move |&group| lengths.iter().any(|&it| group_of(it) == group));
        groups.flat_map(move |group| {
            self.lines()
                .filter(move |(item, line)| line.is_err() || group_of(self.lengths[*item]) == group)
        })
    }

    fn read(&self, item: usize, line: Line) -> Result<Request, Value> {
        line::check_size(&line, self.line_bytes)?;
        line::read(&self.keys, line, self.repeats.contains(&item), self.only)
    }

    /// Records the line's output if it needs no computing. Otherwise returns its request.
    fn settle(&self, item: usize, line: Line, journal: &mut Journal) -> Result<Option<Request>> {
        self.input.check_unchanged()?;
        let result = match self.read(item, line) {
            Ok(request) => {
                match journal.cache.get(request.key).and_then(|it| request.name.success_like(&it)) {
                    Some(output) => Ok(output),
                    None => return Ok(Some(request)),
                }
            }
            Err(output) => Err(output),
        };
        journal.record(item, &result).map(|()| None)
    }
}

fn note_failure(bad_lines: &mut BadItems, output: &Value) {
    let line = output["error"]["line"].as_u64().unwrap_or(0);
    let message = output["error"]["message"].as_str().unwrap_or_default();
    bad_lines.add_line(line as usize, message.split_once(": ").map_or("", |(_, cause)| cause));
}

impl Job for Batch<'_> {
    fn terms(&self) -> Value {
        self.terms.clone()
    }

    fn items(&self) -> Range<usize> {
        self.items.clone()
    }

    fn reuse(&self, journal: &mut Journal) -> Result<()> {
        for (item, line) in self.lines() {
            let line = line?;
            if journal.lacks(item) {
                self.settle(item, line, journal)?;
            }
        }
        Ok(())
    }

    fn workload(&self, room: Room, cache: &Cache, extent: Extent) -> Result<Workload> {
        let mut work = Workload::default();
        let mut bad_lines = BadItems::for_extent(extent);
        for (item, line) in self.lines() {
            if extent == Extent::Sample && work.is_sample_full() {
                break;
            }
            let asked = match self.read(item, line?) {
                Ok(request) if work.knows(cache, request.key) => continue,
                read => read.and_then(|it| Ok((it.key, it.ask(self.intake, room.context)?))),
            };
            let Ok((key, asked)) = asked.inspect_err(|output| note_failure(&mut bad_lines, output))
            else {
                continue;
            };
            let generations =
                Vec::from_iter(asked.requests.into_iter().map(|(generation, _)| generation));
            work.add_replies(key, &generations, USUAL_REPLY, room.context);
        }
        work.failed = bad_lines.count;
        Ok(work)
    }

    fn run(
        &self,
        client: &dyn Client,
        room: Room,
        journal: &mut Journal,
        on_progress: &mut dyn FnMut(Progress) -> bool,
    ) -> Result<()> {
        self.work(client, room, journal, on_progress)
    }

    fn write(&self, journal: &Journal, out: &mut dyn Write) -> Result<usize> {
        let mut bad_lines = BadItems::default();
        for item in self.items() {
            let Some(result) = journal.result(item)? else { continue };
            if let Err(json) = &result {
                note_failure(&mut bad_lines, &serde_json::from_str(json)?);
            }
            let (Ok(json) | Err(json)) = result;
            writeln!(out, "{json}")?;
        }
        Ok(0)
    }
}
