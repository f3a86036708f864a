//! `/v1/chat/completions` and `/v1/completions`

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{ConnectInfo, Request, State};
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::future::select_all;
use serde_json::Value;
use tokio::time::{Instant, timeout_at};
use tracing::Span;

use super::connections::{Connection, Waiting};
use super::in_flight::Subscription;
use super::{ApiError, Server, Shared, json_response, unix_time};
use crate::api::openai::{Asked, Chunks, Head, Kind, finish_reason};
use crate::engine::{Event, Reply, fresh_seed};
use crate::plan::picture_pace::describe;
use crate::store::drives::cause_of;

/// The longest that a stream stays silent.
const KEEP_ALIVE: Duration = Duration::from_secs(1);

pub async fn answer(
    kind: Kind,
    State(server): Shared,
    ConnectInfo(connection): ConnectInfo<Connection>,
    request: Request,
) -> Result<Response, ApiError> {
    let body = server.bodies.receive(request).await?;
    let waiting = connection.await_tokens()?;
    let Asked { requests, style } =
        server.with_body(body, move |intake, body| intake.read(kind, body)).await?;
    let head = Head {
        id: format!("{:014x}", fresh_seed()),
        created: unix_time(),
        model: server.model.clone(),
    };
    for placed in requests.iter().flat_map(|(request, _)| &request.prompt.pictures) {
        let cost = describe(&placed.picture, server.picture_pace.as_ref());
        tracing::info!(target: "picture", "{}: {cost}", head.id);
    }
    let subscriptions = server.in_flight.start(requests, !style.streams)?;
    // A stream's status is sent at once, so it can tell only of a refusal that is known by now.
    let is_refused = subscriptions.iter().any(Subscription::has_joined_refusal);
    let prompt_tokens = style.prompts.iter().map(Vec::len).sum();
    let mut exchange = Exchange {
        id: head.id.clone(),
        span: tracing::info_span!("completion", id = %head.id, prompt_tokens, style.streams),
        started: Instant::now(),
        prompt_tokens,
        replies: vec![Reply::new(style.choices); subscriptions.len()],
        cursors: vec![0; subscriptions.len()],
        subscriptions,
        fault: None,
        server,
        _waiting: waiting,
    };
    if !style.streams || is_refused {
        while !exchange.is_complete() {
            exchange.next().await?;
        }
        return Ok(json_response(&style.whole(&head, &exchange.replies)));
    }
    let chunks = Chunks::new(style, head);
    let ready = chunks.opening().iter().map(data).collect();
    let stream = Stream { chunks, ready, exchange: Some(exchange) };
    let events = Sse::new(futures_util::stream::unfold(stream, Stream::next));
    // Without this header, nginx holds the stream back.
    Ok(([("x-accel-buffering", "no")], events).into_response())
}

/// Why an exchange has ended without its answer.
enum Fault {
    Refused,
    Failed(String),
}

/// One client's view of its requests, one for each prompt. The exchange is dropped when the client
/// leaves.
struct Exchange {
    id: String,
    span: Span,
    started: Instant,
    prompt_tokens: usize,
    subscriptions: Vec<Subscription>,
    /// For each prompt, the number of its events that are in `replies`.
    cursors: Vec<usize>,
    replies: Vec<Reply>,
    fault: Option<Fault>,
    server: Arc<Server>,
    _waiting: Waiting,
}

impl Exchange {
    fn is_complete(&self) -> bool {
        self.replies.iter().all(Reply::is_complete)
    }

    /// The next event with its prompt, once the event has been added to `replies`.
    async fn next(&mut self) -> Result<(usize, Event), ApiError> {
        loop {
            if let Some((prompt, event)) = self.take_unread() {
                self.record(prompt, &event)?;
                return Ok((prompt, event));
            }
            let changes = self.subscriptions.iter_mut().map(|it| Box::pin(it.log.changed()));
            let _ = select_all(changes).await;
        }
    }

    fn take_unread(&mut self) -> Option<(usize, Event)> {
        for (prompt, subscription) in self.subscriptions.iter_mut().enumerate() {
            let log = subscription.log.borrow_and_update();
            if let Some(event) = log.events.get(self.cursors[prompt]) {
                self.cursors[prompt] += 1;
                return Some((prompt, event.clone()));
            }
        }
        None
    }

    fn record(&mut self, prompt: usize, event: &Event) -> Result<(), ApiError> {
        if let Event::Refused(message) = event {
            self.fault = Some(Fault::Refused);
            return Err(ApiError::refused(message));
        }
        self.replies[prompt].record(event).map_err(|error| {
            self.fault = Some(Fault::Failed(error.to_string()));
            ApiError::failure(error.to_string())
        })
    }

    fn progress(&self) -> f64 {
        let total: f64 = self.subscriptions.iter().map(|it| it.log.borrow().progress).sum();
        total / self.subscriptions.len() as f64
    }
}

/// The log has counts, and never text.
impl Drop for Exchange {
    fn drop(&mut self) {
        let answers = || self.replies.iter().flat_map(|reply| &reply.answers);
        let cached: usize = self.replies.iter().map(|reply| reply.cached_tokens).sum();
        let has_joined = self.subscriptions.iter().all(|subscription| subscription.has_joined);
        let outcome = match &self.fault {
            // A refusal's cause may quote the request's schema.
            Some(Fault::Refused) => "refused".into(),
            Some(Fault::Failed(message)) => {
                format!("failed: {}", cause_of(&message.replace(".\n", ": ")))
            }
            None if self.is_complete() => {
                answers().find_map(finish_reason).unwrap_or_default().into()
            }
            None => "the client left".into(),
        };
        let has_failed = matches!(self.fault, Some(Fault::Failed(_)));
        self.server.counters.count_exchange(self.prompt_tokens, cached, has_joined, has_failed);
        tracing::info!(
            target: "request",
            parent: &self.span,
            "{}: {} prompt tokens ({cached} cached{}), {} generated, {:.1} s, {outcome}",
            self.id,
            self.prompt_tokens,
            if has_joined { ", joined an identical request" } else { "" },
            answers().map(|answer| answer.tokens.len()).sum::<usize>(),
            self.started.elapsed().as_secs_f64()
        );
    }
}

fn data(value: &Value) -> sse::Event {
    sse::Event::default().data(value.to_string())
}

/// The events of a streamed reply. `Sse`'s own keep-alive is a fixed text, and ours has progress.
struct Stream {
    chunks: Chunks,
    ready: VecDeque<sse::Event>,
    /// `None` once the last event is in `ready`.
    exchange: Option<Exchange>,
}

impl Stream {
    async fn next(mut self) -> Option<(Result<sse::Event, Infallible>, Self)> {
        let deadline = Instant::now() + KEEP_ALIVE;
        while self.ready.is_empty() {
            let exchange = self.exchange.as_mut()?;
            if exchange.is_complete() {
                self.ready.extend(self.chunks.closing(&exchange.replies).iter().map(data));
                self.ready.push_back(sse::Event::default().data("[DONE]"));
                self.exchange = None;
                break;
            }
            let chunk = match timeout_at(deadline, exchange.next()).await {
                Ok(Ok((prompt, event))) => self.chunks.of(&exchange.replies, prompt, &event),
                Ok(Err(error)) => {
                    self.exchange = None;
                    Some(error.json())
                }
                Err(_) => Some(self.chunks.keep_alive(&exchange.replies, exchange.progress())),
            };
            self.ready.extend(chunk.iter().map(data));
        }
        self.ready.pop_front().map(|event| (Ok(event), self))
    }
}
