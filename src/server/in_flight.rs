//! Requests in flight, and the memo of those that have ended.
//!
//! A client that stops reading holds up nobody. An identical retry joins the work, collects its answer, or goes
//! on from its tokens.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::watch;

use super::ApiError;
use super::event_log::{EventLog, State};
use crate::api::{Client, Identity};
use crate::engine::{Event, Generation, Ticket};

/// The limit on the prompt tokens of all open requests, each counted as often as it has choices.
const MOST_OPEN_TOKENS: usize = 4 << 20;
/// Pictures' files wait in memory too, and count against that limit at this rate.
const FILE_BYTES_A_TOKEN: usize = 32;
/// How long a request goes on for a client that has left and may retry. Clients do so within this time.
const RETRY_GRACE: Duration = Duration::from_secs(3);
const STOPPING: &str = "the server is shutting down. Send the request again once it is back.";

pub struct RequestLimits {
    /// Open requests besides the first.
    pub queue: usize,
    pub memo_entries: usize,
    pub memo_bytes: usize,
}

/// One prompt's task in the engine.
struct SharedRequest {
    identity: Identity,
    seed: u64,
    tokens: usize,
    log: watch::Sender<EventLog>,
    interest: Mutex<Interest>,
}

/// Who wants a request's answer.
#[derive(Default)]
struct Interest {
    /// With those that have left within [`RETRY_GRACE`].
    clients: usize,
    /// Whether its last client has left without the answer. Only then may a request with no seed take it over.
    awaits_retry: bool,
    /// Dropping it cancels what is left of the task.
    ticket: Option<Ticket>,
}

impl SharedRequest {
    fn state(&self) -> State {
        self.log.borrow().state
    }

    fn interest(&self) -> MutexGuard<'_, Interest> {
        self.interest.lock().expect("no holder panics")
    }

    fn is_of_use(&self) -> bool {
        self.identity.is_deterministic || self.interest().awaits_retry
    }
}

/// One client's hold on a request.
pub struct Subscription {
    request: Arc<SharedRequest>,
    pub log: watch::Receiver<EventLog>,
    /// Whether the client has joined work that another client began.
    pub has_joined: bool,
    expects_retry: bool,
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
        let state = request.state();
        request.interest().awaits_retry = self.expects_retry && state != State::Answered;
        match tokio::runtime::Handle::try_current() {
            Ok(runtime) if self.expects_retry && state.is_open() => {
                runtime.spawn(async move {
                    tokio::time::sleep(RETRY_GRACE).await;
                    in_flight.release(&request);
                });
            }
            _ => in_flight.release(&request),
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
    /// Every request that a client or the memo holds, the oldest first.
    known: Vec<Weak<SharedRequest>>,
    /// Requests that have ended and that a retry can use, the oldest first.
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

    /// Admits all of one client's prompts, or none.
    pub fn start(
        self: &Arc<Self>,
        prompts: Vec<(Generation, Identity)>,
        expects_retry: bool,
    ) -> Result<Vec<Subscription>, ApiError> {
        let mut table = self.table();
        if table.is_closed {
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "shutting_down", STOPPING));
        }
        table.known.retain(|request| request.strong_count() > 0);
        let known = Vec::from_iter(table.known.iter().filter_map(Weak::upgrade));
        let earlier = |identity: Identity| {
            known.iter().rev().find(|it| it.identity == identity && it.is_of_use())
        };
        let can_be_joined = |request: &&Arc<SharedRequest>| request.state() != State::BrokenOff;
        let new = prompts
            .iter()
            .filter(|(_, identity)| earlier(*identity).filter(can_be_joined).is_none());
        self.check_room(&known, new.map(|(generation, _)| counted_tokens(generation)).sum())?;

        let mut subscriptions = Vec::new();
        for (generation, identity) in prompts {
            let earlier = earlier(identity).inspect(|it| it.interest().awaits_retry = false);
            let joined = earlier.filter(can_be_joined).cloned();
            let has_joined = joined.is_some();
            let request = joined
                .unwrap_or_else(|| self.submit(generation, identity, earlier.map(Arc::as_ref)));
            if !has_joined {
                table.known.push(Arc::downgrade(&request));
            }
            request.interest().clients += 1;
            let log = request.log.subscribe();
            let in_flight = Arc::clone(self);
            subscriptions.push(Subscription { request, log, has_joined, expects_retry, in_flight });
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

    fn submit(
        &self,
        mut generation: Generation,
        identity: Identity,
        broken_off: Option<&SharedRequest>,
    ) -> Arc<SharedRequest> {
        let tokens = counted_tokens(&generation);
        let seed = broken_off.map_or(generation.sampling.seed, |earlier| earlier.seed);
        generation.sampling.seed = seed;
        let log = watch::Sender::new(match broken_off {
            Some(earlier) => earlier.log.borrow().resume(&mut generation),
            None => EventLog::new(1 + generation.more_choices),
        });
        let writer = log.clone();
        let sink = move |event| writer.send_modify(|log| log.add(event));
        let ticket = Some(self.client.submit(generation, sink));
        let interest = Mutex::new(Interest { ticket, ..Interest::default() });
        Arc::new(SharedRequest { identity, seed, tokens, log, interest })
    }

    /// With its last client gone, a request is cancelled and goes into the memo.
    fn release(&self, request: &Arc<SharedRequest>) {
        let memo = &mut self.table().memo;
        let mut interest = request.interest();
        interest.clients -= 1;
        if interest.clients > 0 {
            return;
        }
        interest.ticket = None;
        drop(interest);
        request.log.send_modify(|log| log.add(Event::Failed("its clients have left".into())));
        memo.retain(|known| known.identity != request.identity);
        memo.extend(request.is_of_use().then(|| Arc::clone(request)));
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
    fn a_retry_gets_a_refusal_from_the_memo_and_starts_again_after_a_failure() {
        for (ending, joins) in
            [(Event::Refused("no".into()), true), (Event::Failed("no".into()), false)]
        {
            let limits = RequestLimits { queue: 0, memo_entries: 1, memo_bytes: 1 << 20 };
            let in_flight = Arc::new(InFlight::new(Arc::new(Ending(ending)), limits));
            let identity = Identity { key: [1; 32], is_deterministic: true };
            let ask = || in_flight.start(vec![(Generation::default(), identity)], false);
            assert!(!ask().unwrap()[0].has_joined);
            let retry = ask().unwrap().remove(0);
            assert_eq!([retry.has_joined, retry.has_joined_refusal()], [joins; 2]);
        }
    }
}
