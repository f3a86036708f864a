//! One client's view of its requests, and their line in the log.

use std::sync::Arc;

use futures_util::future::select_all;
use tokio::time::Instant;
use tracing::Span;

use super::connections::Waiting;
use super::in_flight::Subscription;
use super::{ApiError, Server};
use crate::api::Identity;
use crate::api::openai::finish_reason;
use crate::engine::{Event, Generation, Reply};
use crate::store::drives::cause_of;

/// Why an exchange has ended without its answer.
enum Fault {
    Refused,
    Failed(String),
}

/// It has a request for each prompt, and is dropped when the client leaves.
pub struct Exchange {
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
    pub fn start(
        server: Arc<Server>,
        id: &str,
        requests: Vec<(Generation, Identity)>,
        expects_retry: bool,
        waiting: Waiting,
    ) -> Result<Self, ApiError> {
        let prompt_tokens = requests.iter().map(|(request, _)| request.prompt.ids.len()).sum();
        let replies =
            requests.iter().map(|(request, _)| Reply::new(1 + request.more_choices)).collect();
        let subscriptions = server.in_flight.start(requests, expects_retry)?;
        Ok(Self {
            id: id.into(),
            span: tracing::info_span!("completion", id, prompt_tokens),
            started: Instant::now(),
            prompt_tokens,
            replies,
            cursors: vec![0; subscriptions.len()],
            subscriptions,
            fault: None,
            server,
            _waiting: waiting,
        })
    }

    pub fn replies(&self) -> &[Reply] {
        &self.replies
    }

    pub fn is_known_to_be_refused(&self) -> bool {
        self.subscriptions.iter().any(Subscription::has_joined_refusal)
    }

    pub fn is_complete(&self) -> bool {
        self.replies.iter().all(Reply::is_complete)
    }

    /// The next event with its prompt, once the event has been added to `replies`.
    pub async fn next(&mut self) -> Result<(usize, Event), ApiError> {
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

    pub fn progress(&self) -> f64 {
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
