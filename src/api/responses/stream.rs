//! A response as a stream of events.

use std::mem::{discriminant, take};

use serde_json::{Value, json};

use super::reply::{Item, Response, status};
use crate::api::openai::error_json;
use crate::api::{Failure, Frames, Head};
use crate::engine::{Event, Reply};
use crate::text::{Call, Delta};

pub struct Events {
    response: Response,
    head: Head,
    /// The items that are done.
    output: Vec<Value>,
    /// The text that is being written.
    open: Option<Item>,
    /// The tokens whose log-probabilities have been sent.
    sent_tokens: usize,
    sequence_number: usize,
    ready: Vec<Value>,
}

impl Events {
    pub fn new(response: Response, head: Head) -> Self {
        Self {
            response,
            head,
            output: Vec::new(),
            open: None,
            sent_tokens: 0,
            sequence_number: 0,
            ready: Vec::new(),
        }
    }

    fn send(&mut self, kind: &str, fields: Value) {
        let mut event = json!({ "type": kind, "sequence_number": self.sequence_number });
        for (key, value) in fields.as_object().into_iter().flatten() {
            event[key] = value.clone();
        }
        self.sequence_number += 1;
        self.ready.push(event);
    }

    /// An event about the item that is being written.
    fn send_about(&mut self, item: &Value, kind: &str, mut fields: Value) {
        fields["item_id"] = item["id"].clone();
        fields["output_index"] = self.output.len().into();
        if item.get("content").is_some() {
            fields["content_index"] = 0.into();
        }
        self.send(kind, fields);
    }

    fn json(&self, item: &Item, status: &str) -> Value {
        self.response.item(&self.head, self.output.len(), item, status)
    }

    /// Announces `item` with nothing under `key`.
    fn add(&mut self, item: &Value, key: &str, nothing: Value) {
        let mut added = item.clone();
        added[key] = nothing;
        self.send(
            "response.output_item.added",
            json!({ "output_index": self.output.len(), "item": added }),
        );
    }

    fn finish(&mut self, item: Value) {
        self.send(
            "response.output_item.done",
            json!({ "output_index": self.output.len(), "item": item }),
        );
        self.output.push(item);
    }

    /// `empty` is an item of the kind that the text belongs to.
    fn write(&mut self, empty: Item, more: &str, scores: Vec<Value>) {
        let is_open =
            self.open.as_ref().is_some_and(|open| discriminant(open) == discriminant(&empty));
        if !is_open {
            self.close("completed");
        }
        let json = self.json(&empty, "in_progress");
        if !is_open {
            self.add(&json, "content", json!([]));
            self.send_about(
                &json,
                "response.content_part.added",
                json!({ "part": json["content"][0] }),
            );
        }
        let (kind, fields) = match self.open.get_or_insert(empty) {
            Item::Message { text, logprobs } => {
                *text += more;
                logprobs.extend(scores.iter().cloned());
                ("response.output_text.delta", json!({ "delta": more, "logprobs": scores }))
            }
            Item::Reasoning(text) => {
                *text += more;
                ("response.reasoning_text.delta", json!({ "delta": more }))
            }
            Item::Call(_) => unreachable!("a call is sent whole"),
        };
        self.send_about(&json, kind, fields);
    }

    fn close(&mut self, status: &str) {
        let Some(item) = self.open.take() else { return };
        let json = self.json(&item, status);
        let part = &json["content"][0];
        if let Item::Message { logprobs, .. } = item {
            self.send_about(
                &json,
                "response.output_text.done",
                json!({ "text": part["text"], "logprobs": logprobs }),
            );
        } else {
            self.send_about(&json, "response.reasoning_text.done", json!({ "text": part["text"] }));
        }
        self.send_about(&json, "response.content_part.done", json!({ "part": part }));
        self.finish(json);
    }

    fn call(&mut self, call: &Call) {
        self.close("completed");
        let call = Item::Call(call.clone());
        let json = self.json(&call, "completed");
        let key = if json.get("input").is_some() { "input" } else { "arguments" };
        let kind = format!("response.{}_{key}", json["type"].as_str().unwrap_or_default());
        self.add(&self.json(&call, "in_progress"), key, "".into());
        self.send_about(&json, &format!("{kind}.delta"), json!({ "delta": json[key] }));
        self.send_about(
            &json,
            &format!("{kind}.done"),
            json!({ key: json[key], "name": json["name"] }),
        );
        self.finish(json);
    }
}

impl Frames for Events {
    fn opening(&mut self) -> Vec<Value> {
        for kind in ["response.created", "response.in_progress"] {
            self.send(kind, json!({ "response": self.response.begun(&self.head) }));
        }
        take(&mut self.ready)
    }

    fn of(&mut self, replies: &[Reply], _: usize, event: &Event) -> Vec<Value> {
        let Event::Output(output) = event else { return Vec::new() };
        let tokens = &replies[0].answers[0].tokens;
        for delta in &output.deltas {
            match delta {
                Delta::Reasoning(text) => {
                    self.write(Item::Reasoning(String::new()), text, Vec::new())
                }
                Delta::Content(text) => {
                    let scores = self.response.logprobs(&tokens[self.sent_tokens..]);
                    self.sent_tokens = tokens.len();
                    self.write(
                        Item::Message { text: String::new(), logprobs: Vec::new() },
                        text,
                        scores,
                    );
                }
                Delta::Call(call) => self.call(call),
            }
        }
        take(&mut self.ready)
    }

    /// Codex takes no comment for a sign of life. The tools are left out, since they may be large.
    fn keep_alive(&mut self, _: &[Reply], _: f64) -> Vec<Value> {
        self.send("response.in_progress", json!({ "response": self.response.bare(&self.head) }));
        take(&mut self.ready)
    }

    fn closing(&mut self, replies: &[Reply]) -> Vec<Value> {
        let status = status(&replies[0].answers[0]);
        self.close(status);
        let response = self.response.ended(&self.head, &replies[0], take(&mut self.output));
        self.send(&format!("response.{status}"), json!({ "response": response }));
        take(&mut self.ready)
    }

    /// Codex reads the first event, and OpenAI's libraries raise an error only at the second.
    fn failure(&mut self, failure: &Failure) -> Vec<Value> {
        let error = error_json(failure)["error"].take();
        let code = if failure.status < 500 { "invalid_prompt" } else { "server_error" };
        let mut response = self.response.begun(&self.head);
        response["status"] = "failed".into();
        response["error"] = json!({ "code": code, "message": error["message"] });
        response["output"] = take(&mut self.output).into();
        self.send("response.failed", json!({ "response": response }));
        self.send("error", json!({ "code": code, "message": error["message"], "param": error["param"], "error": error }));
        take(&mut self.ready)
    }
}
