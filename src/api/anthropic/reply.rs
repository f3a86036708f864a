//! A message and an error as Anthropic's API gives them.

use std::sync::Arc;

use serde_json::{Value, json};

use super::stream::Events;
use crate::api::settings::Settings;
use crate::api::{Failure, Frames, Head, Style};
use crate::engine::{Answer, Finish, Reply};
use crate::text::{Call, Vocabulary};

/// Some clients drop thinking that has no signature. Ours is not checked.
pub(super) const SIGNATURE: &str = "bWlsbHJhY2U=";

pub fn error_json(failure: &Failure) -> Value {
    let kind = match failure.status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Claude Code compacts its conversation when it meets these words.
    let opening =
        if failure.code == "context_length_exceeded" { "prompt is too long: " } else { "" };
    let message = format!("{opening}{}", failure.message.replace('\n', " "));
    json!({ "type": "error", "error": { "type": kind, "message": message } })
}

pub struct Message {
    model: Option<String>,
    stops: Vec<String>,
    prompt_tokens: usize,
    /// Whether the reply starts within its thinking.
    pub(super) thinks: bool,
    vocabulary: Arc<Vocabulary>,
}

impl Message {
    pub fn new(
        settings: &Settings,
        prompt_tokens: usize,
        thinks: bool,
        vocabulary: Arc<Vocabulary>,
    ) -> Self {
        Self {
            model: settings.model.clone(),
            stops: settings.stops.clone(),
            prompt_tokens,
            thinks,
            vocabulary,
        }
    }

    /// It has no content, and no end unless `reply` has one.
    pub(super) fn envelope(&self, head: &Head, reply: &Reply) -> Value {
        let answer = &reply.answers[0];
        json!({
            "id": format!("msg_{}", head.id),
            "type": "message",
            "role": "assistant",
            "model": self.model.as_ref().unwrap_or(&head.model),
            "content": [],
            "stop_reason": stop_reason(answer),
            "stop_sequence": self.stop_sequence(answer),
            "usage": {
                // This API does not count cached tokens as input.
                "input_tokens": self.prompt_tokens - reply.cached_tokens,
                "cache_read_input_tokens": reply.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": answer.tokens.len(),
            },
        })
    }

    /// The content ends where the stop string begins, and the tokens go on to its end.
    fn stop_sequence(&self, answer: &Answer) -> Option<&String> {
        answer.end.as_ref().filter(|end| end.finish == Finish::StopString)?;
        let content = answer.tokens.iter().filter(|token| token.is_content);
        let bytes =
            Vec::from_iter(content.flat_map(|token| self.vocabulary.bytes(token.id)).copied());
        let text = String::from_utf8_lossy(&bytes);
        let rest = text.get(answer.content.len()..)?;
        self.stops
            .iter()
            .filter(|stop| !stop.is_empty() && rest.starts_with(*stop))
            .min_by_key(|stop| stop.len())
    }
}

fn stop_reason(answer: &Answer) -> Option<&'static str> {
    answer.end.as_ref().map(|end| match end.finish {
        Finish::StopToken if !answer.calls.is_empty() => "tool_use",
        Finish::StopToken => "end_turn",
        Finish::StopString => "stop_sequence",
        Finish::MaxNew | Finish::Interrupted => "max_tokens",
        Finish::ContextFull => "model_context_window_exceeded",
    })
}

/// Input must be an object. Any other is handed over under a key that no tool takes, so that the model hears of it.
pub(super) fn tool_use(head: &Head, number: usize, call: &Call) -> Value {
    let input = serde_json::from_str(&call.arguments).ok().filter(Value::is_object);
    let input = input.unwrap_or_else(|| json!({ "INVALID_JSON": call.arguments }));
    json!({ "type": "tool_use", "id": format!("toolu_{}_{number}", head.id), "name": call.name, "input": input })
}

impl Style for Message {
    fn whole(&self, head: &Head, replies: &[Reply]) -> Value {
        let Answer { reasoning, content, calls, .. } = &replies[0].answers[0];
        let mut blocks = Vec::new();
        if self.thinks || !reasoning.is_empty() {
            blocks
                .push(json!({ "type": "thinking", "thinking": reasoning, "signature": SIGNATURE }));
        }
        if !content.is_empty() {
            blocks.push(json!({ "type": "text", "text": content }));
        }
        blocks.extend(calls.iter().enumerate().map(|(number, call)| tool_use(head, number, call)));
        let mut message = self.envelope(head, &replies[0]);
        message["content"] = blocks.into();
        message
    }

    fn stream(self: Box<Self>, head: Head) -> Box<dyn Frames> {
        Box::new(Events::new(*self, head))
    }
}
