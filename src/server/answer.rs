//! The routes that generate. Each keeps its client waiting in a way that the client accepts.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::header;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::unfold;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::connections::Connection;
use super::exchange::Exchange;
use super::responses::Unstored;
use super::{ApiError, Server, Shared, json_response, unix_time};
use crate::api::{Asked, Frames, Head, Kind, Style};
use crate::engine::fresh_seed;
use crate::plan::picture_pace::describe;

/// The longest that a reply stays silent once it has begun.
const KEEP_ALIVE: Duration = Duration::from_secs(1);
/// An unstreamed reply holds back its status for so long. The shortest usual time-out, httpx's, is 5 seconds.
const PATIENCE: Duration = Duration::from_secs(3);
/// Without this header, nginx holds a slow reply back.
const UNBUFFERED: (&str, &str) = ("x-accel-buffering", "no");

pub async fn answer(
    kind: Kind,
    State(server): Shared,
    ConnectInfo(connection): ConnectInfo<Connection>,
    request: Request,
) -> Result<Response, ApiError> {
    let body = server.bodies.receive(request).await?;
    let waiting = connection.await_tokens()?;
    let read = move |server: &Server, body: Value| match kind {
        Kind::Response => server.responses.read(body, |body| server.intake.read(kind, body)),
        _ => Ok((server.intake.read(kind, &body)?, Unstored::default())),
    };
    let (Asked { requests, streams, style }, unstored) = server.with_body(body, read).await?;
    let head = Head {
        id: format!("{:014x}", fresh_seed()),
        created: unix_time(),
        model: server.model.clone(),
    };
    for placed in requests.iter().flat_map(|(request, _)| &request.prompt.pictures) {
        let cost = describe(&placed.picture, server.picture_pace.as_ref());
        tracing::info!(target: "picture", "{}: {cost}", head.id);
    }
    // A chat's stream is usually left by a person who has pressed Stop, and any other by a program that will retry.
    let expects_retry = !streams || kind.names_its_events();
    let exchange =
        Exchange::start(Arc::clone(&server), &head.id, requests, expects_retry, waiting)?;
    let pending = Pending { kind, exchange, unstored, server };
    // A stream's status is sent at once, so it can tell only of a refusal that is known by now.
    if streams && !pending.exchange.is_known_to_be_refused() {
        Ok(Stream::respond(pending, style.stream(head)))
    } else {
        Whole { pending, style, head }.respond().await
    }
}

struct Pending {
    kind: Kind,
    exchange: Exchange,
    unstored: Unstored,
    server: Arc<Server>,
}

impl Pending {
    /// A response is stored before its client hears of its end, since the next request may follow at once.
    fn store(&mut self, response: &mut Value) {
        let unstored = std::mem::take(&mut self.unstored);
        tokio::task::block_in_place(|| self.server.responses.store(unstored, response));
    }
}

/// A reply that is not streamed.
struct Whole {
    pending: Pending,
    style: Box<dyn Style>,
    head: Head,
}

/// What is left to send of a reply whose status has gone out before it.
enum Late {
    Waiting(Box<Whole>),
    Failed,
    Sent,
}

impl Whole {
    async fn finish(&mut self) -> Result<Value, ApiError> {
        while !self.pending.exchange.is_complete() {
            self.pending.exchange.next().await?;
        }
        let mut whole = self.style.whole(&self.head, self.pending.exchange.replies());
        if self.pending.kind == Kind::Response {
            self.pending.store(&mut whole);
        }
        Ok(whole)
    }

    async fn respond(mut self) -> Result<Response, ApiError> {
        if let Ok(outcome) = timeout(PATIENCE, self.finish()).await {
            return Ok(json_response(&outcome?));
        }
        let headers = [(header::CONTENT_TYPE.as_str(), "application/json"), UNBUFFERED];
        Ok((headers, Body::from_stream(unfold(Late::Waiting(Box::new(self)), Late::next)))
            .into_response())
    }
}

impl Late {
    /// JSON may begin with white space. A failure is no JSON, and breaks the connection off, so that it cannot
    /// pass for an answer.
    async fn next(self) -> Option<(io::Result<String>, Self)> {
        match self {
            Self::Waiting(mut whole) => Some(match timeout(KEEP_ALIVE, whole.finish()).await {
                Err(_) => (Ok(" ".into()), Self::Waiting(whole)),
                Ok(Ok(answer)) => (Ok(answer.to_string()), Self::Sent),
                Ok(Err(error)) => (
                    Ok(format!("error: {}\n", error.failure.message.replace('\n', " "))),
                    Self::Failed,
                ),
            }),
            Self::Failed => {
                // What has not been flushed by then is dropped with the connection.
                sleep(Duration::from_millis(100)).await;
                Some((Err(io::ErrorKind::ConnectionAborted.into()), Self::Sent))
            }
            Self::Sent => None,
        }
    }
}

/// The events of a streamed reply. `Sse`'s own keep-alive is a comment, which some clients do not count.
struct Stream {
    frames: Box<dyn Frames>,
    ready: VecDeque<sse::Event>,
    /// `None` once the last event is in `ready`.
    pending: Option<Pending>,
}

fn event(kind: Kind, frame: &Value) -> sse::Event {
    let name = frame["type"].as_str().filter(|_| kind.names_its_events());
    name.map_or_else(sse::Event::default, |name| sse::Event::default().event(name))
        .data(frame.to_string())
}

impl Stream {
    fn respond(pending: Pending, mut frames: Box<dyn Frames>) -> Response {
        let ready = frames.opening().iter().map(|frame| event(pending.kind, frame)).collect();
        let stream = Self { frames, ready, pending: Some(pending) };
        ([UNBUFFERED], Sse::new(unfold(stream, Self::next))).into_response()
    }

    async fn next(mut self) -> Option<(Result<sse::Event, Infallible>, Self)> {
        let deadline = Instant::now() + KEEP_ALIVE;
        while self.ready.is_empty() {
            if let Some(pending) = self.pending.take_if(|it| it.exchange.is_complete()) {
                self.close(pending);
                break;
            }
            let &mut Pending { kind, ref mut exchange, .. } = self.pending.as_mut()?;
            let frames = match timeout_at(deadline, exchange.next()).await {
                Ok(Ok((prompt, event))) => self.frames.of(exchange.replies(), prompt, &event),
                Ok(Err(error)) => {
                    self.pending = None;
                    self.frames.failure(&error.failure)
                }
                Err(_) => self.frames.keep_alive(exchange.replies(), exchange.progress()),
            };
            self.ready.extend(frames.iter().map(|frame| event(kind, frame)));
        }
        self.ready.pop_front().map(|event| (Ok(event), self))
    }

    fn close(&mut self, mut pending: Pending) {
        let mut frames = self.frames.closing(pending.exchange.replies());
        if let Some(response) = frames.last_mut().and_then(|last| last.get_mut("response")) {
            pending.store(response);
        }
        self.ready.extend(frames.iter().map(|frame| event(pending.kind, frame)));
        if !pending.kind.names_its_events() {
            self.ready.push_back(sse::Event::default().data("[DONE]"));
        }
    }
}
