//! A response, and the items of its output.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::stream::Events;
use super::tools::{CUSTOM_ARGUMENT, Callee, Toolset, is_offered};
use crate::api::openai::chat_logprobs;
use crate::api::settings::Settings;
use crate::api::{Frames, Head, Style};
use crate::engine::{Answer, Finish, Reply, Token};
use crate::text::{Call, Vocabulary};

/// Some clients send back only `encrypted_content`. Ours is the thinking in base64, and hides nothing.
const REASONING_PREFIX: &str = "millrace1.";
/// The request's fields that a response repeats as they came.
const ECHOED: [&str; 9] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "top_p",
];

pub(super) fn unwrap_reasoning(wrapped: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(wrapped.strip_prefix(REASONING_PREFIX)?).ok()?).ok()
}

/// The response whose output has the item with this id.
pub fn response_id_of(item_id: &str) -> Option<String> {
    item_id.split('_').nth(1).map(|id| format!("resp_{id}"))
}

pub(super) enum Item {
    Reasoning(String),
    Message { text: String, logprobs: Vec<Value> },
    Call(Call),
}

pub struct Response {
    model: Option<String>,
    echo: Value,
    callees: HashMap<String, Callee>,
    wraps_reasoning: bool,
    prompt_tokens: usize,
    vocabulary: Arc<Vocabulary>,
}

impl Response {
    pub fn new(
        body: &Value,
        settings: &Settings,
        prompt_tokens: usize,
        vocabulary: Arc<Vocabulary>,
    ) -> Result<Self> {
        let offered =
            body["tools"].as_array().into_iter().flatten().filter(|tool| is_offered(tool));
        let mut echo = json!({
            "tools": Value::from_iter(offered.cloned()),
            "parallel_tool_calls": true,
            "tool_choice": "auto",
            "metadata": {},
            "temperature": 0.0,
            "top_p": 1.0,
            "previous_response_id": null,
            "store": false,
        });
        for key in ECHOED.into_iter().filter(|&key| !body[key].is_null()) {
            echo[key] = body[key].clone();
        }
        let mut callees = Toolset::read(&body["tools"], "tools")?.callees;
        let items = body["input"].as_array().into_iter().flatten();
        for item in items.filter(|item| item["type"] == "additional_tools") {
            callees.extend(Toolset::read(&item["tools"], "input")?.callees);
        }
        let mut included = body["include"].as_array().into_iter().flatten();
        Ok(Self {
            model: settings.model.clone(),
            echo,
            callees,
            wraps_reasoning: included.any(|name| name == "reasoning.encrypted_content"),
            prompt_tokens,
            vocabulary,
        })
    }

    /// The least that is a response.
    pub(super) fn bare(&self, head: &Head) -> Value {
        json!({
            "id": format!("resp_{}", head.id),
            "object": "response",
            "created_at": head.created,
            "model": self.model.as_ref().unwrap_or(&head.model),
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
            "tools": [],
            "parallel_tool_calls": true,
            "tool_choice": "auto",
        })
    }

    pub(super) fn begun(&self, head: &Head) -> Value {
        let mut response = self.bare(head);
        for (key, value) in self.echo.as_object().into_iter().flatten() {
            response[key] = value.clone();
        }
        response
    }

    pub(super) fn ended(&self, head: &Head, reply: &Reply, output: Vec<Value>) -> Value {
        let answer = &reply.answers[0];
        let mut response = self.begun(head);
        response["status"] = status(answer).into();
        if status(answer) == "incomplete" {
            response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
        }
        response["output"] = output.into();
        response["usage"] = json!({
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": { "cached_tokens": reply.cached_tokens, "cache_write_tokens": 0 },
            "output_tokens": answer.tokens.len(),
            "output_tokens_details": { "reasoning_tokens": answer.tokens.iter().filter(|token| token.is_reasoning).count() },
            "total_tokens": self.prompt_tokens + answer.tokens.len(),
        });
        response
    }

    pub(super) fn logprobs(&self, tokens: &[Token]) -> Vec<Value> {
        chat_logprobs(&self.vocabulary, tokens)
    }

    /// The item at `index` of the output.
    pub(super) fn item(&self, head: &Head, index: usize, item: &Item, status: &str) -> Value {
        let id = |prefix: &str| format!("{prefix}_{}_{index}", head.id);
        match item {
            Item::Reasoning(text) => {
                let content = [json!({ "type": "reasoning_text", "text": text })];
                let mut item = json!({ "type": "reasoning", "id": id("rs"), "summary": [], "content": content });
                if self.wraps_reasoning {
                    item["encrypted_content"] =
                        format!("{REASONING_PREFIX}{}", BASE64_STANDARD.encode(text)).into();
                }
                item
            }
            Item::Message { text, logprobs } => {
                let content = [
                    json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": logprobs }),
                ];
                json!({ "type": "message", "id": id("msg"), "status": status, "role": "assistant", "content": content })
            }
            Item::Call(call) => {
                let callee = self.callees.get(&call.name);
                let mut item = if callee.is_some_and(|callee| callee.is_custom) {
                    json!({ "type": "custom_tool_call", "id": id("ctc"), "input": custom_input(call) })
                } else {
                    json!({ "type": "function_call", "id": id("fc"), "status": status, "arguments": call.arguments })
                };
                item["call_id"] = id("call").into();
                item["name"] = callee.map_or(&call.name, |callee| &callee.name).as_str().into();
                if let Some(namespace) = callee.and_then(|callee| callee.namespace.as_deref()) {
                    item["namespace"] = namespace.into();
                }
                item
            }
        }
    }
}

fn custom_input(call: &Call) -> String {
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
    arguments[CUSTOM_ARGUMENT].as_str().unwrap_or(&call.arguments).into()
}

/// Of the response, and of the text that it ends in.
pub(super) fn status(answer: &Answer) -> &'static str {
    match answer.end.as_ref().map(|end| end.finish) {
        Some(Finish::StopToken | Finish::StopString) => "completed",
        _ => "incomplete",
    }
}

impl Style for Response {
    fn whole(&self, head: &Head, replies: &[Reply]) -> Value {
        let answer = &replies[0].answers[0];
        let Answer { reasoning, content, calls, tokens, .. } = answer;
        let mut items =
            Vec::from_iter((!reasoning.is_empty()).then(|| Item::Reasoning(reasoning.clone())));
        if !content.is_empty() {
            items.push(Item::Message { text: content.clone(), logprobs: self.logprobs(tokens) });
        }
        items.extend(calls.iter().cloned().map(Item::Call));
        let status = if calls.is_empty() { status(answer) } else { "completed" };
        let output =
            items.iter().enumerate().map(|(index, item)| self.item(head, index, item, status));
        self.ended(head, &replies[0], output.collect())
    }

    fn stream(self: Box<Self>, head: Head) -> Box<dyn Frames> {
        Box::new(Events::new(*self, head))
    }
}
