//! A message as a stream of events. A block stays open until the next begins, so that empty deltas can go into it.

use std::mem::take;

use serde_json::{Value, json};

use super::reply::{Message, SIGNATURE, error_json, tool_use};
use crate::api::{Failure, Frames, Head};
use crate::engine::{Event, Reply};
use crate::text::{Call, Delta};

/// After so many pings, a reply that does not think gets a text block for the deltas, though that may stay empty.
const MOST_BARE_PINGS: usize = 60;

#[derive(Clone, Copy, PartialEq)]
enum Block {
    Thinking,
    Text,
    Call,
}

pub struct Events {
    message: Message,
    head: Head,
    open: Option<Block>,
    /// The blocks that have been stopped.
    index: usize,
    calls: usize,
    pings: usize,
    ready: Vec<Value>,
}

impl Events {
    pub fn new(message: Message, head: Head) -> Self {
        Self { message, head, open: None, index: 0, calls: 0, pings: 0, ready: Vec::new() }
    }

    fn start(&mut self, block: Block, json: Value) {
        self.stop();
        self.open = Some(block);
        self.ready.push(
            json!({ "type": "content_block_start", "index": self.index, "content_block": json }),
        );
    }

    fn stop(&mut self) {
        let Some(block) = self.open.take() else { return };
        if block == Block::Thinking {
            self.send_delta(json!({ "type": "signature_delta", "signature": SIGNATURE }));
        }
        self.ready.push(json!({ "type": "content_block_stop", "index": self.index }));
        self.index += 1;
    }

    fn send_delta(&mut self, delta: Value) {
        self.ready
            .push(json!({ "type": "content_block_delta", "index": self.index, "delta": delta }));
    }

    /// Starts a block of thinking or text, unless it is open.
    fn enter(&mut self, block: Block) {
        match block {
            _ if self.open == Some(block) => {}
            Block::Thinking => {
                self.start(block, json!({ "type": "thinking", "thinking": "", "signature": "" }))
            }
            Block::Text | Block::Call => {
                self.start(Block::Text, json!({ "type": "text", "text": "" }))
            }
        }
    }

    fn write(&mut self, block: Block, text: &str) {
        self.enter(block);
        self.send_delta(match block {
            Block::Thinking => json!({ "type": "thinking_delta", "thinking": text }),
            Block::Text => json!({ "type": "text_delta", "text": text }),
            Block::Call => json!({ "type": "input_json_delta", "partial_json": text }),
        });
    }

    fn call(&mut self, call: &Call) {
        let mut block = tool_use(&self.head, self.calls, call);
        let input = std::mem::replace(&mut block["input"], json!({}));
        self.calls += 1;
        self.start(Block::Call, block);
        self.write(Block::Call, &input.to_string());
    }
}

impl Frames for Events {
    fn opening(&mut self) -> Vec<Value> {
        let message = self.message.envelope(&self.head, &Reply::new(1));
        self.ready.push(json!({ "type": "message_start", "message": message }));
        if self.message.thinks {
            self.enter(Block::Thinking);
        }
        take(&mut self.ready)
    }

    fn of(&mut self, _: &[Reply], _: usize, event: &Event) -> Vec<Value> {
        let Event::Output(output) = event else { return Vec::new() };
        for delta in &output.deltas {
            match delta {
                Delta::Reasoning(text) => self.write(Block::Thinking, text),
                Delta::Content(text) => self.write(Block::Text, text),
                Delta::Call(call) => self.call(call),
            }
        }
        take(&mut self.ready)
    }

    /// Claude Code gives up on a stream that has had only pings for ten minutes.
    fn keep_alive(&mut self, _: &[Reply], _: f64) -> Vec<Value> {
        self.pings += 1;
        self.ready.push(json!({ "type": "ping" }));
        if let Some(block) = self.open.or((self.pings > MOST_BARE_PINGS).then_some(Block::Text)) {
            self.write(block, "");
        }
        take(&mut self.ready)
    }

    fn closing(&mut self, replies: &[Reply]) -> Vec<Value> {
        self.stop();
        let message = self.message.envelope(&self.head, &replies[0]);
        let delta = json!({ "stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"] });
        self.ready
            .push(json!({ "type": "message_delta", "delta": delta, "usage": message["usage"] }));
        self.ready.push(json!({ "type": "message_stop" }));
        take(&mut self.ready)
    }

    fn failure(&mut self, failure: &Failure) -> Vec<Value> {
        vec![error_json(failure)]
    }
}
