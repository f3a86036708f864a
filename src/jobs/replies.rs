//! Keeps the engine supplied with a job's questions, and journals the replies.

use std::collections::{BTreeMap, HashMap};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cache::Key;
use super::{Journal, Progress, Room};
use crate::api::Client;
use crate::engine::{Event, Finish, Generation, MOST_STREAMS, Reply, Score, Sink, Task, Ticket};

/// What a forecast takes a reply's length to be if its limit is higher.
pub const USUAL_REPLY: usize = 1000;
/// The most choices in flight, if memory allows: enough that a pass never lacks an item.
const MOST_CHOICES: usize = 2 * MOST_STREAMS;
/// What a choice takes outside the engine's plan: itself, its grammar's matcher, and each token with the
/// copies of its id.
const CHOICE_BYTES: usize = 8 << 10;
const GUIDE_BYTES: usize = 400 << 10;
const TOKEN_BYTES: usize = 24;
/// The same for an item that waits for an equal one.
const EQUAL_BYTES: usize = 256;
/// The time between reports of progress, and between notes on the replies in flight.
const TICK: Duration = Duration::from_millis(100);
const NOTE_INTERVAL: Duration = Duration::from_secs(1);

/// A job whose items get replies. A failure is JSON for the journal.
pub trait Asker {
    type Question;
    /// What is kept of a question once it is asked, or waits for an equal one.
    type Name;
    /// What is needed besides to make sense of the replies.
    type Notes;

    fn name(question: Self::Question) -> Self::Name;
    /// At least one generation. `context` is what memory allows.
    fn ask(
        &self,
        question: &Self::Question,
        context: usize,
    ) -> Result<(Vec<Generation>, Self::Notes), Value>;
    fn answered(
        &self,
        name: &Self::Name,
        notes: &Self::Notes,
        replies: &[Reply],
    ) -> Result<Value, Value>;
    fn refused(&self, name: &Self::Name, cause: &str) -> Value;
    fn usual_tokens(&self) -> usize {
        USUAL_REPLY
    }
}

/// Further tokens of one choice.
#[derive(Serialize, Deserialize)]
struct Note {
    prompt: usize,
    choice: usize,
    from: usize,
    tokens: Vec<(u32, Option<Score>)>,
}

/// An item in flight.
struct Open<A: Asker> {
    name: A::Name,
    key: Key,
    /// The later items whose request is the same.
    equals: Vec<(usize, A::Name)>,
    notes: A::Notes,
    /// The reply to each prompt.
    replies: Vec<Reply>,
    tickets: Vec<Ticket>,
    /// For each prompt and choice, the tokens that the journal has. Empty for an item that wants its
    /// prompt scored, which has to start again anyway.
    noted: Vec<Vec<usize>>,
    prompt_tokens: usize,
    prompt_done: f64,
    expected_tokens: usize,
    bytes: usize,
}

enum Ending {
    Answered,
    Refused(String),
}

impl<A: Asker> Open<A> {
    fn choices(&self) -> usize {
        self.replies.iter().map(|reply| reply.answers.len()).sum()
    }

    fn share_done(&self) -> f64 {
        let prompt = self.prompt_tokens as f64;
        let tokens = self.replies[0].answers[0].tokens.len().min(self.expected_tokens);
        (self.prompt_done * prompt + tokens as f64) / (prompt + self.expected_tokens as f64)
    }

    /// How the item ends, if this event ends it. A fault of the engine's is no result, and ends the run.
    fn take(&mut self, prompt: usize, event: Event) -> Result<Option<Ending>> {
        match event {
            Event::Failed(message) => bail!("{message}"),
            Event::Refused(message) => return Ok(Some(Ending::Refused(message))),
            Event::Prompt { done, .. } => self.prompt_done = done,
            _ => self.replies[prompt].record(&event)?,
        }
        Ok(self.replies.iter().all(Reply::is_complete).then_some(Ending::Answered))
    }

    /// Records the result of the item and of those that equal it.
    fn close(&self, item: usize, ending: &Ending, asker: &A, journal: &mut Journal) -> Result<()> {
        let output = |name: &A::Name| match ending {
            Ending::Answered => asker.answered(name, &self.notes, &self.replies),
            Ending::Refused(message) => Err(asker.refused(name, message)),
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
type ItemEvent = (usize, usize, Event);

/// Gives the generations the tokens that an earlier run has noted.
fn resume(generations: &mut [Generation], notes: &[String]) {
    for generation in &mut *generations {
        generation.known = vec![Vec::new(); 1 + generation.more_choices];
    }
    for Note { prompt, choice, from, tokens } in
        notes.iter().filter_map(|note| serde_json::from_str(note).ok())
    {
        let known =
            generations.get_mut(prompt).and_then(|generation| generation.known.get_mut(choice));
        // After a damaged note, the later ones do not join on.
        if let Some(known) = known.filter(|known| known.len() == from) {
            known.extend(tokens);
        }
    }
}

fn bytes_of(generation: &Generation, usual_tokens: usize) -> usize {
    let scores = generation.scores.map_or(0, Score::bytes)
        * generation.max_new.unwrap_or(0).min(usual_tokens);
    let of_choice = CHOICE_BYTES
        + usize::from(generation.guide.is_some()) * GUIDE_BYTES
        + generation.prompt.ids.len() * TOKEN_BYTES
        + scores;
    generation.prompt.file_bytes() + (1 + generation.more_choices) * of_choice
}

/// The items in flight.
struct Flight<'a, A: Asker> {
    asker: &'a A,
    open: BTreeMap<usize, Open<A>>,
    by_key: HashMap<Key, usize>,
    choices: usize,
    bytes: usize,
    sender: Sender<ItemEvent>,
}

impl<A: Asker> Flight<'_, A> {
    fn has_room(&self, room: Room) -> bool {
        self.choices < MOST_CHOICES && self.bytes < room.own_bytes
    }

    fn begun(&self) -> f64 {
        self.open.values().map(Open::share_done).sum()
    }

    /// Returns the item's tasks. It has none if it waits for an equal one, or has failed.
    fn begin(
        &mut self,
        (item, key, question): (usize, Key, A::Question),
        context: usize,
        journal: &mut Journal,
    ) -> Result<Vec<(Task, Sink)>> {
        if let Some(first) = self.by_key.get(&key).and_then(|first| self.open.get_mut(first)) {
            first.equals.push((item, A::name(question)));
            first.bytes += EQUAL_BYTES;
            self.bytes += EQUAL_BYTES;
            return Ok(Vec::new());
        }
        let (mut generations, notes) = match self.asker.ask(&question, context) {
            Ok(asked) => asked,
            Err(failure) => return journal.record(item, &Err(failure)).map(|()| Vec::new()),
        };
        resume(&mut generations, &journal.take_running(item));
        let usual_tokens = self.asker.usual_tokens();
        let resumable = generations.iter().filter(|generation| generation.prompt_scores.is_none());
        let open = Open {
            name: A::name(question),
            key,
            equals: Vec::new(),
            notes,
            replies: generations
                .iter()
                .map(|generation| Reply::new(1 + generation.more_choices))
                .collect(),
            tickets: Vec::new(),
            noted: resumable
                .map(|generation| generation.known.iter().map(Vec::len).collect())
                .collect(),
            prompt_tokens: generations[0].prompt.ids.len(),
            prompt_done: 0.0,
            expected_tokens: generations[0].max_new.unwrap_or(usize::MAX).min(usual_tokens),
            bytes: generations.iter().map(|generation| bytes_of(generation, usual_tokens)).sum(),
        };
        self.choices += open.choices();
        self.bytes += open.bytes;
        self.by_key.insert(key, item);
        self.open.insert(item, open);
        let with_sink = |(prompt, generation)| {
            let sender = self.sender.clone();
            (
                Task::bulk(generation),
                Box::new(move |event| drop(sender.send((item, prompt, event)))) as Sink,
            )
        };
        Ok(generations.into_iter().enumerate().map(with_sink).collect())
    }

    fn submit(&mut self, client: &dyn Client, tasks: Vec<(usize, (Task, Sink))>) {
        if tasks.is_empty() {
            return;
        }
        let (items, tasks): (Vec<_>, Vec<_>) = tasks.into_iter().unzip();
        for (item, ticket) in items.into_iter().zip(client.submit_all(tasks)) {
            self.open.entry(item).and_modify(|open| open.tickets.push(ticket));
        }
    }

    fn record(&mut self, (item, prompt, event): ItemEvent, journal: &mut Journal) -> Result<()> {
        let Some(open) = self.open.get_mut(&item) else { return Ok(()) };
        if let Some(ending) = open.take(prompt, event)? {
            self.choices -= open.choices();
            self.bytes -= open.bytes;
            self.by_key.remove(&open.key);
            open.close(item, &ending, self.asker, journal)?;
            self.open.remove(&item);
        }
        Ok(())
    }
}

/// Until the journal is complete or `on_progress` returns false. `next` gives the next item that needs computing,
/// with a key that equal items share.
pub fn run<A: Asker>(
    asker: &A,
    mut next: impl FnMut(&mut Journal) -> Result<Option<(usize, Key, A::Question)>>,
    client: &dyn Client,
    room: Room,
    journal: &mut Journal,
    on_progress: &mut dyn FnMut(Progress) -> bool,
) -> Result<()> {
    let (sender, events) = mpsc::channel();
    let mut flight = Flight {
        asker,
        open: BTreeMap::new(),
        by_key: HashMap::new(),
        choices: 0,
        bytes: 0,
        sender,
    };
    let mut noted = Instant::now();
    let mut reported = Instant::now();
    let mut goes_on = on_progress(journal.progress(0.0));
    let mut report = |flight: &Flight<A>, journal: &Journal| {
        if reported.elapsed() < TICK {
            return true;
        }
        reported = Instant::now();
        on_progress(journal.progress(flight.begun()))
    };
    while goes_on && !journal.is_complete() {
        let mut tasks = Vec::new();
        while goes_on
            && flight.has_room(room)
            && let Some(question) = next(journal)?
        {
            let item = question.0;
            tasks.extend(
                flight.begin(question, room.context, journal)?.into_iter().map(|task| (item, task)),
            );
            // Reading a pass's worth of scans can take minutes.
            goes_on = report(&flight, journal);
        }
        if goes_on {
            flight.submit(client, tasks);
        }
        if flight.open.is_empty() {
            break;
        }

        // Asked first, so that all that a dying engine has sent is still journaled.
        let is_alive = client.is_alive();
        let mut outcome = Ok(());
        for event in events.recv_timeout(TICK).into_iter().chain(events.try_iter()) {
            outcome = flight.record(event, journal).and(outcome);
        }
        if outcome.is_ok() && !is_alive && !journal.is_complete() {
            let cause = client.why_stopped();
            outcome = Err(anyhow!("{cause}.\nRun the same command again, which resumes the job."));
        }
        goes_on = goes_on && report(&flight, journal);
        if noted.elapsed() >= NOTE_INTERVAL || !goes_on || outcome.is_err() {
            noted = Instant::now();
            for (&item, open) in &mut flight.open {
                open.note(item, journal)?;
            }
        }
        journal.sync_if_due()?;
        outcome.or_else(|error| journal.sync().and(Err(error)))?;
    }
    on_progress(journal.progress(0.0));
    journal.sync()
}
