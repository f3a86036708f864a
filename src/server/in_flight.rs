//! Requests in flight, and the memo of finished ones.
//!
//! A request keeps its events, and each subscriber reads them at its own pace. So a client that
//! stops reading holds up nobody, and an identical retry can join at any time.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::watch;

use super::ApiError;
use crate::api::Client;
use crate::engine::{Event, Generation, Output, Score, Ticket};

/// The limit on the prompt tokens of all open requests, each counted as often as it has choices.
const MOST_OPEN_TOKENS: usize = 4 << 20;
/// Pictures' files wait in memory too, and count against that limit at this rate.
const FILE_BYTES_A_TOKEN: usize = 32;
/// How long a request goes on after a client that could not see it progress has left. OpenAI's
/// clients retry within this time.
const RETRY_GRACE: Duration = Duration::from_secs(3);
const STOPPING: &str = "the server is shutting down. Send the request again once it is back.";

/// Requests with the same key are certain to get the same answer.
type Key = [u8; 32];

pub struct RequestLimits {
    /// Open requests besides the first.
    pub queue: usize,
    pub memo_entries: usize,
    pub memo_bytes: usize,
}

/// Only an open request changes its state.
#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Open {
        unfinished_choices: usize,
    },
    Answered,
    /// The request is at fault, so an identical one gets the same refusal.
    Refused,
    /// The engine is at fault, so an identical request starts afresh.
    Failed,
}

impl State {
    fn after(self, event: &Event) -> Self {
        let Self::Open { unfinished_choices } = self else { return self };
        match event {
            Event::Output(Output { end: Some(_), .. }) => match unfinished_choices - 1 {
                0 => Self::Answered,
                unfinished_choices => Self::Open { unfinished_choices },
            },
            Event::Refused(_) => Self::Refused,
            Event::Failed(_) => Self::Failed,
            _ => self,
        }
    }

    fn is_open(self) -> bool {
        matches!(self, Self::Open { .. })
    }
}

pub struct EventLog {
    pub events: Vec<Event>,
    /// The share of the uncached prompt that is processed.
    pub progress: f64,
    state: State,
    bytes: usize,
}

impl EventLog {
    fn new(choices: usize) -> Self {
        let state = State::Open { unfinished_choices: choices };
        Self { events: Vec::new(), progress: 0.0, state, bytes: 0 }
    }

    fn add(&mut self, event: Event) {
        if !self.state.is_open() {
            return;
        }
        self.state = self.state.after(&event);
        let score_bytes = |score: &Score| Score::bytes(score.ids.len());
        match &event {
            Event::Picture { .. } | Event::Pass { .. } | Event::Scored { .. } => return,
            // Only the first report of progress is kept, for its count of cached tokens.
            Event::Prompt { done, .. } => {
                self.progress = *done;
                if !self.events.is_empty() {
                    return;
                }
            }
            Event::PromptScore(score) => self.bytes += score_bytes(score),
            Event::Output(Output { token, .. }) => {
                let score = token.as_ref().and_then(|token| token.score.as_ref());
                self.bytes += score.map_or(0, score_bytes);
            }
            Event::Refused(message) => self.bytes += message.len(),
            Event::Checked(_) | Event::Failed(_) => {}
        }
        self.bytes += 2 * size_of::<Event>();
        self.events.push(event);
    }
}

/// One prompt's task in the engine. Dropping the last handle cancels whatever is left of the task.
struct SharedRequest {
    key: Option<Key>,
    tokens: usize,
    log: watch::Sender<EventLog>,
    _ticket: Ticket,
}

impl SharedRequest {
    fn state(&self) -> State {
        self.log.borrow().state
    }
}

/// One client's hold on a request.
pub struct Subscription {
    request: Arc<SharedRequest>,
    pub log: watch::Receiver<EventLog>,
    /// Whether the client has joined work that another client began.
    pub has_joined: bool,
    /// Whether the request outlives this client by [`RETRY_GRACE`].
    lingers: bool,
    in_flight: Arc<InFlight>,
}

impl Subscription {
    /// Whether an identical request has been refused already.
    pub fn has_joined_refusal(&self) -> bool {
        self.has_joined && self.request.state() == State::Refused
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let request = Arc::clone(&self.request);
        let in_flight = Arc::clone(&self.in_flight);
        let awaits_retry = self.lingers && request.key.is_some() && request.state().is_open();
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if awaits_retry => {
                runtime.spawn(async move {
                    tokio::time::sleep(RETRY_GRACE).await;
                    in_flight.remember(&request);
                });
            }
            _ => in_flight.remember(&request),
        }
    }
}

pub struct InFlight {
    client: Arc<dyn Client>,
    limits: RequestLimits,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// Every request that a client or the memo holds.
    known: Vec<Weak<SharedRequest>>,
    /// Finished requests whose outcome is certain, the oldest first.
    memo: VecDeque<Arc<SharedRequest>>,
    is_closed: bool,
}

fn counted_tokens(generation: &Generation) -> usize {
    let prompt = &generation.prompt;
    prompt.ids.len() * (1 + generation.more_choices) + prompt.file_bytes() / FILE_BYTES_A_TOKEN
}

impl InFlight {
    pub fn new(client: Arc<dyn Client>, limits: RequestLimits) -> Self {
        Self { client, limits, table: Mutex::default() }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().expect("no holder panics")
    }

    /// Admits all of one client's prompts, or none. `lingers` keeps them going a little after the
    /// client leaves.
    pub fn start(
        self: &Arc<Self>,
        prompts: Vec<(Generation, Option<Key>)>,
        lingers: bool,
    ) -> Result<Vec<Subscription>, ApiError> {
        let mut table = self.table();
        if table.is_closed {
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", STOPPING));
        }
        table.known.retain(|request| request.strong_count() > 0);
        let known = Vec::from_iter(table.known.iter().filter_map(Weak::upgrade));
        let identical = |key: Option<Key>| {
            let key = key?;
            known.iter().find(|it| it.key == Some(key) && it.state() != State::Failed)
        };
        let new = prompts.iter().filter(|(_, key)| identical(*key).is_none());
        self.check_room(&known, new.map(|(generation, _)| counted_tokens(generation)).sum())?;

        let mut subscriptions = Vec::new();
        for (generation, key) in prompts {
            let joined = identical(key).cloned();
            let has_joined = joined.is_some();
            let request = joined.unwrap_or_else(|| self.submit(generation, key));
            if !has_joined {
                table.known.push(Arc::downgrade(&request));
            }
            let log = request.log.subscribe();
            let in_flight = Arc::clone(self);
            subscriptions.push(Subscription { request, log, has_joined, lingers, in_flight });
        }
        Ok(subscriptions)
    }

    /// A batch's lines go straight to the engine as bulk work, so they take none of this room.
    fn check_room(&self, known: &[Arc<SharedRequest>], new_tokens: usize) -> Result<(), ApiError> {
        if new_tokens > MOST_OPEN_TOKENS {
            return Err(ApiError::refused(format!(
                "the prompt times `n` is past the limit of {MOST_OPEN_TOKENS} tokens. Ask for fewer choices."
            )));
        }
        let open = Vec::from_iter(known.iter().filter(|request| request.state().is_open()));
        let open_tokens: usize = open.iter().map(|request| request.tokens).sum();
        let is_full = open.len() > self.limits.queue || open_tokens + new_tokens > MOST_OPEN_TOKENS;
        if new_tokens > 0 && is_full {
            return Err(ApiError::busy(format!(
                "the queue is full, with {} requests open. Try again later, or raise --queue.",
                open.len()
            )));
        }
        Ok(())
    }

    fn submit(&self, generation: Generation, key: Option<Key>) -> Arc<SharedRequest> {
        let tokens = counted_tokens(&generation);
        let log = watch::Sender::new(EventLog::new(1 + generation.more_choices));
        let writer = log.clone();
        let sink = move |event| writer.send_modify(|log| log.add(event));
        let ticket = self.client.submit(generation, sink);
        Arc::new(SharedRequest { key, tokens, log, _ticket: ticket })
    }

    fn remember(&self, request: &Arc<SharedRequest>) {
        if request.key.is_none() || !matches!(request.state(), State::Answered | State::Refused) {
            return;
        }
        let memo = &mut self.table().memo;
        memo.retain(|known| known.key != request.key);
        memo.push_back(Arc::clone(request));
        let mut bytes: usize = memo.iter().map(|known| known.log.borrow().bytes).sum();
        while (memo.len() > self.limits.memo_entries || bytes > self.limits.memo_bytes)
            && let Some(oldest) = memo.pop_front()
        {
            bytes -= oldest.log.borrow().bytes;
        }
    }

    /// Fails the open requests, and admits no more.
    pub fn close(&self) {
        let mut table = self.table();
        table.is_closed = true;
        for request in table.known.iter().filter_map(Weak::upgrade) {
            request.log.send_modify(|log| log.add(Event::Failed(STOPPING.into())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Sink, Status, Task};

    /// Ends every task at once with one event.
    struct Ending(Event);

    impl Client for Ending {
        fn submit_all(&self, tasks: Vec<(Task, Sink)>) -> Vec<Ticket> {
            let mut tickets = Vec::new();
            for (_, mut sink) in tasks {
                sink(self.0.clone());
                tickets.push(Ticket::new(|_| {}));
            }
            tickets
        }

        fn status(&self) -> Status {
            Status::default()
        }

        fn is_alive(&self) -> bool {
            true
        }
    }

    #[test]
    fn a_retry_gets_a_refusal_from_the_memo_and_starts_afresh_after_a_failure() {
        for (ending, joins) in
            [(Event::Refused("no".into()), true), (Event::Failed("no".into()), false)]
        {
            let limits = RequestLimits { queue: 0, memo_entries: 1, memo_bytes: 1 << 20 };
            let in_flight = Arc::new(InFlight::new(Arc::new(Ending(ending)), limits));
            let ask = || in_flight.start(vec![(Generation::default(), Some([1; 32]))], false);
            assert!(!ask().unwrap()[0].has_joined);
            let retry = ask().unwrap().remove(0);
            assert_eq!([retry.has_joined, retry.has_joined_refusal()], [joins; 2]);
        }
    }
}
