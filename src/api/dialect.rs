//! What every API provides: its kinds of request, and a way to write replies, whole or as a stream.

use serde_json::Value;

use crate::engine::{Event, Reply};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Completion,
    /// OpenAI's Responses API.
    Response,
    /// Anthropic's Messages API.
    Message,
}

impl Kind {
    pub const BATCH_URLS: &str = "/v1/chat/completions, /v1/completions or /v1/responses";

    /// The kinds that a batch may have.
    pub fn of_batch_url(url: &str) -> Option<Self> {
        match url.strip_prefix("/v1").unwrap_or(url) {
            "/chat/completions" => Some(Self::Chat),
            "/completions" => Some(Self::Completion),
            "/responses" => Some(Self::Response),
            _ => None,
        }
    }

    /// Whether each event of a stream is named by its `type`. Other streams end in `[DONE]`.
    pub fn names_its_events(self) -> bool {
        matches!(self, Self::Response | Self::Message)
    }
}

/// What tells one reply from another.
#[derive(Clone)]
pub struct Head {
    pub id: String,
    pub created: u64,
    /// The model's name for a request that gives none.
    pub model: String,
}

/// An error, before an API has given it its shape.
#[derive(Clone, Debug)]
pub struct Failure {
    /// As in HTTP.
    pub status: u16,
    pub code: &'static str,
    pub message: String,
    /// The field that is at fault.
    pub param: Option<String>,
}

/// How a request wants its reply. `replies` has one for each prompt.
pub trait Style: Send + Sync {
    fn whole(&self, head: &Head, replies: &[Reply]) -> Value;
    fn stream(self: Box<Self>, head: Head) -> Box<dyn Frames>;
}

/// Turns a request's events into those of a stream.
pub trait Frames: Send {
    fn opening(&mut self) -> Vec<Value>;
    /// `event` has been added to `replies[prompt]` already.
    fn of(&mut self, replies: &[Reply], prompt: usize, event: &Event) -> Vec<Value>;
    /// What keeps this API's clients waiting. `done` is the share of the uncached prompt that is processed.
    fn keep_alive(&mut self, replies: &[Reply], done: f64) -> Vec<Value>;
    fn closing(&mut self, replies: &[Reply]) -> Vec<Value>;
    fn failure(&mut self, failure: &Failure) -> Vec<Value>;
}
