//! Keeps the engine supplied with a batch's lines, and journals what comes back.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::line::{Name, Request};
use super::{Batch, USUAL_REPLY};
use crate::api::Client;
use crate::api::openai::{Asked, Style};
use crate::engine::{Event, Finish, Generation, MOST_STREAMS, Reply, Score, Sink, Task, Ticket};
use crate::jobs::cache::Key;
use crate::jobs::{Journal, Progress, Room};

/// The most choices in flight, if memory allows: enough that a pass never lacks a line.
const MOST_CHOICES: usize = 2 * MOST_STREAMS;
/// What a choice takes outside the engine's plan: itself, its grammar's matcher, and each token with the
/// copies of its id.
const CHOICE_BYTES: usize = 8 << 10;
const GUIDE_BYTES: usize = 400 << 10;
const TOKEN_BYTES: usize = 24;
/// The same for a line that waits for an equal one.
const EQUAL_BYTES: usize = 256;
/// The time between reports of progress, and between notes on the replies in flight.
const TICK: Duration = Duration::from_millis(100);
const NOTE_INTERVAL: Duration = Duration::from_secs(1);

/// Further tokens of one choice.
#[derive(Serialize, Deserialize)]
struct Note {
    prompt: usize,
    choice: usize,
    from: usize,
    tokens: Vec<(u32, Option<Score>)>,
}

/// A line in flight.
struct OpenLine {
    name: Name,
    key: Key,
    /// The later items whose request is the same.
    equals: Vec<(usize, Name)>,
    style: Style,
    /// The reply to each prompt.
    replies: Vec<Reply>,
    tickets: Vec<Ticket>,
    /// For each prompt and choice, the tokens that the journal has. Empty for a line that wants its
    /// prompt scored, which has to start again anyway.
    noted: Vec<Vec<usize>>,
    prompt_done: f64,
    expected_tokens: usize,
    bytes: usize,
}

enum Ending {
    Answered,
    Refused(String),
}

impl OpenLine {
    fn choices(&self) -> usize {
        self.replies.len() * self.style.choices
    }

    fn share_done(&self) -> f64 {
        let prompt = self.style.prompts[0].len() as f64;
        let tokens = self.replies[0].answers[0].tokens.len().min(self.expected_tokens);
        (self.prompt_done * prompt + tokens as f64) / (prompt + self.expected_tokens as f64)
    }

    /// How the line ends, if this event ends it. A fault of the engine's is no result, and ends the run.
    fn take(&mut self, prompt: usize, event: Event) -> Result<Option<Ending>> {
        match event {
            Event::Failed(message) => bail!("{message}"),
            Event::Refused(message) => return Ok(Some(Ending::Refused(message))),
            Event::Prompt { done, .. } => self.prompt_done = done,
            _ => self.replies[prompt].record(&event)?,
        }
        Ok(self.replies.iter().all(Reply::is_complete).then_some(Ending::Answered))
    }

    /// Records the output of the line and of those that equal it.
    fn close(
        &self,
        item: usize,
        ending: &Ending,
        model: &str,
        journal: &mut Journal,
    ) -> Result<()> {
        let output = |name: &Name| match ending {
            Ending::Answered => Ok(name.success(&self.style, model, &self.replies)),
            Ending::Refused(message) => Err(name.failure("invalid_request", message)),
        };
        let own = output(&self.name);
        // With more memory, a reply that has filled the context would go on.
        let mut ends =
            self.replies.iter().flat_map(|reply| &reply.answers).flat_map(|answer| &answer.end);
        if let Ok(own) = &own
            && ends.all(|end| end.finish != Finish::ContextFull)
        {
            journal.share(self.key, own)?;
        }
        journal.record(item, &own)?;
        for (item, name) in &self.equals {
            journal.record(*item, &output(name))?;
        }
        Ok(())
    }

    fn note(&mut self, item: usize, journal: &mut Journal) -> Result<()> {
        for (prompt, (reply, noted)) in self.replies.iter().zip(&mut self.noted).enumerate() {
            for (choice, (answer, noted)) in reply.answers.iter().zip(noted).enumerate() {
                let tokens = Vec::from_iter(
                    answer.tokens.iter().skip(*noted).map(|token| (token.id, token.score.clone())),
                );
                if !tokens.is_empty() {
                    let from = std::mem::replace(noted, answer.tokens.len());
                    journal.note_running(
                        item,
                        &serde_json::to_string(&Note { prompt, choice, from, tokens })?,
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// The item, the prompt, and what happened to it.
type LineEvent = (usize, usize, Event);

fn begin(
    item: usize,
    Request { name, key, .. }: Request,
    Asked { requests, style }: Asked,
    notes: &[String],
    sender: &Sender<LineEvent>,
) -> (OpenLine, Vec<(Task, Sink)>) {
    let known =
        |request: Generation| Generation { known: vec![Vec::new(); style.choices], ..request };
    let mut requests = Vec::from_iter(requests.into_iter().map(|(request, _)| known(request)));
    for Note { prompt, choice, from, tokens } in
        notes.iter().filter_map(|note| serde_json::from_str(note).ok())
    {
        let known = requests.get_mut(prompt).and_then(|request| request.known.get_mut(choice));
        // After a damaged note, the later ones do not join on.
        if let Some(known) = known.filter(|known| known.len() == from) {
            known.extend(tokens);
        }
    }
    let resumable = requests.iter().filter(|request| request.prompt_scores.is_none());
    let bytes = |request: &Generation| {
        let scores =
            request.scores.map_or(0, Score::bytes) * request.max_new.unwrap_or(0).min(USUAL_REPLY);
        request.prompt.file_bytes()
            + style.choices
                * (CHOICE_BYTES
                    + usize::from(request.guide.is_some()) * GUIDE_BYTES
                    + request.prompt.ids.len() * TOKEN_BYTES
                    + scores)
    };
    let open = OpenLine {
        bytes: requests.iter().map(bytes).sum(),
        name,
        key,
        equals: Vec::new(),
        replies: vec![Reply::new(style.choices); requests.len()],
        tickets: Vec::new(),
        noted: resumable.map(|request| request.known.iter().map(Vec::len).collect()).collect(),
        prompt_done: 0.0,
        expected_tokens: requests[0].max_new.unwrap_or(usize::MAX).min(USUAL_REPLY),
        style,
    };
    let with_sink = |(prompt, request)| {
        let sender = sender.clone();
        (
            Task::bulk(request),
            Box::new(move |event| drop(sender.send((item, prompt, event)))) as Sink,
        )
    };
    (open, requests.into_iter().enumerate().map(with_sink).collect())
}

impl Batch<'_> {
    /// Until the journal is complete or `on_progress` returns false.
    pub fn run(
        &self,
        client: &dyn Client,
        room: Room,
        journal: &mut Journal,
        on_progress: &mut dyn FnMut(Progress) -> bool,
    ) -> Result<()> {
        let mut open = BTreeMap::<usize, OpenLine>::new();
        let (sender, events) = mpsc::channel();
        let mut lines = self.lines_in_running_order();
        let mut open_by_key = HashMap::<Key, usize>::new();
        let mut reported = Instant::now();
        let mut noted = Instant::now();
        let mut goes_on = on_progress(journal.progress(0.0));
        let mut choices = 0;
        let mut bytes = 0;
        while goes_on && !journal.is_complete() {
            let mut items = Vec::new();
            let mut requests = Vec::new();
            while choices < MOST_CHOICES
                && bytes < room.own_bytes
                && let Some((item, line)) = lines.next()
            {
                let line = line?;
                if !journal.lacks(item) {
                    continue;
                }
                let Some(request) = self.settle(item, line, journal)? else { continue };
                if let Some(first) =
                    open_by_key.get(&request.key).and_then(|first| open.get_mut(first))
                {
                    first.equals.push((item, request.name));
                    first.bytes += EQUAL_BYTES;
                    bytes += EQUAL_BYTES;
                    continue;
                }
                match request.ask(self.intake, room.context) {
                    Err(output) => journal.record(item, &Err(output))?,
                    Ok(asked) => {
                        open_by_key.insert(request.key, item);
                        let (begun, own) =
                            begin(item, request, asked, &journal.take_running(item), &sender);
                        choices += begun.choices();
                        bytes += begun.bytes;
                        items.extend(own.iter().map(|_| item));
                        requests.extend(own);
                        open.insert(item, begun);
                    }
                }
            }
            if !requests.is_empty() {
                for (item, ticket) in items.into_iter().zip(client.submit_all(requests)) {
                    open.entry(item).and_modify(|open| open.tickets.push(ticket));
                }
            }
            if open.is_empty() {
                self.input.check_unchanged()?;
                break;
            }

            // Asked first, so that all that a dying engine has sent is still journaled.
            let is_alive = client.is_alive();
            let mut outcome = Ok(());
            for (item, prompt, event) in
                events.recv_timeout(TICK).into_iter().chain(events.try_iter())
            {
                let Some(line) = open.get_mut(&item) else { continue };
                match line.take(prompt, event) {
                    Ok(None) => {}
                    Ok(Some(ending)) => {
                        choices -= line.choices();
                        bytes -= line.bytes;
                        open_by_key.remove(&line.key);
                        line.close(item, &ending, self.model, journal)?;
                        open.remove(&item);
                    }
                    Err(error) => outcome = Err(error),
                }
            }
            if outcome.is_ok() && !is_alive && !journal.is_complete() {
                let cause = client.why_stopped();
                outcome =
                    Err(anyhow!("{cause}.\nRun the same command again, which resumes the job."));
            }
            if reported.elapsed() >= TICK {
                reported = Instant::now();
                goes_on =
                    on_progress(journal.progress(open.values().map(OpenLine::share_done).sum()));
            }
            if noted.elapsed() >= NOTE_INTERVAL || !goes_on || outcome.is_err() {
                noted = Instant::now();
                for (&item, line) in &mut open {
                    line.note(item, journal)?;
                }
            }
            journal.sync_if_due()?;
            outcome.or_else(|error| journal.sync().and(Err(error)))?;
        }
        on_progress(journal.progress(0.0));
        journal.sync()
    }
}
