//! Replies as OpenAI's API gives them, whole or in chunks.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::tools::call_json;
use crate::api::settings::Settings;
use crate::api::{Failure, Frames, Head, Kind, Style};
use crate::engine::{Answer, Drafts, Event, Finish, Reply, Score, Token};
use crate::text::{Call, Prompt, Vocabulary};

/// How a chat or completion request wants its reply.
pub struct Completion {
    kind: Kind,
    model: Option<String>,
    includes_usage: bool,
    echo: bool,
    has_logprobs: bool,
    /// The number of choices for each prompt.
    choices: usize,
    prompts: Vec<Vec<u32>>,
    vocabulary: Arc<Vocabulary>,
}

pub fn error_json(Failure { status, code, message, param }: &Failure) -> Value {
    let kind = match status {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({ "error": { "message": message.replace('\n', " "), "type": kind, "param": param, "code": code } })
}

/// An entry for each of `tokens` that is content and has been scored.
pub fn chat_logprobs(vocabulary: &Vocabulary, tokens: &[Token]) -> Vec<Value> {
    let entry = |id, logprob: Option<f32>| {
        let bytes = vocabulary.bytes(id);
        json!({ "token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes })
    };
    let with_rivals = |token: &Token| {
        let score = token.score.as_ref()?;
        let rivals = score.ids.iter().zip(&score.logprobs);
        let mut own = entry(token.id, score.logprob);
        own["top_logprobs"] = rivals.map(|(&id, &logprob)| entry(id, Some(logprob))).collect();
        Some(own)
    };
    tokens.iter().filter(|token| token.is_content).filter_map(with_rivals).collect()
}

pub fn finish_reason(answer: &Answer) -> Option<&'static str> {
    answer.end.as_ref().map(|end| match end.finish {
        Finish::StopToken if !answer.calls.is_empty() => "tool_calls",
        Finish::StopToken | Finish::StopString => "stop",
        Finish::MaxNew | Finish::ContextFull => "length",
        Finish::Interrupted => "interrupted",
    })
}

/// How much of an answer has been sent.
#[derive(Clone, Copy, Default)]
struct Sent {
    is_started: bool,
    tokens: usize,
    reasoning: usize,
    content: usize,
    calls: usize,
    /// Characters in the tokens so far.
    offset: usize,
}

impl Style for Completion {
    fn whole(&self, head: &Head, replies: &[Reply]) -> Value {
        let choice = |index: usize| self.choice(head, replies, index, &mut Sent::default(), false);
        let mut whole =
            self.envelope(head, false, (0..replies.len() * self.choices).map(choice).collect());
        whole["usage"] = self.usage(replies);
        whole
    }

    fn stream(self: Box<Self>, head: Head) -> Box<dyn Frames> {
        let sent = vec![Sent::default(); self.prompts.len() * self.choices];
        Box::new(Chunks { style: *self, head, sent })
    }
}

impl Completion {
    pub fn new(
        kind: Kind,
        settings: &Settings,
        prompts: &[Prompt],
        vocabulary: Arc<Vocabulary>,
    ) -> Self {
        Self {
            kind,
            model: settings.model.clone(),
            includes_usage: settings.includes_usage,
            echo: settings.echo,
            has_logprobs: settings.scores.is_some(),
            choices: settings.choices,
            prompts: prompts.iter().map(|prompt| prompt.ids.clone()).collect(),
            vocabulary,
        }
    }

    fn envelope(&self, head: &Head, is_chunk: bool, choices: Vec<Value>) -> Value {
        let (prefix, object) = match (self.kind, is_chunk) {
            (Kind::Chat, false) => ("chatcmpl", "chat.completion"),
            (Kind::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            _ => ("cmpl", "text_completion"),
        };
        let model = self.model.as_ref().unwrap_or(&head.model);
        json!({ "id": format!("{prefix}-{}", head.id), "object": object, "created": head.created, "model": model, "choices": choices })
    }

    fn usage(&self, replies: &[Reply]) -> Value {
        let tokens =
            || replies.iter().flat_map(|reply| &reply.answers).flat_map(|answer| &answer.tokens);
        let prompt_tokens: usize = self.prompts.iter().map(Vec::len).sum();
        let mut drafts = Drafts::default();
        for reply in replies {
            drafts.add(reply.drafts);
        }
        json!({
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens().count(),
            "total_tokens": prompt_tokens + tokens().count(),
            "prompt_tokens_details": { "cached_tokens": replies.iter().map(|reply| reply.cached_tokens).sum::<usize>() },
            "completion_tokens_details": {
                "reasoning_tokens": tokens().filter(|token| token.is_reasoning).count(),
                "drafts_proposed": drafts.proposed,
                "drafts_accepted": drafts.accepted,
            },
        })
    }

    /// The part of a choice that has not been `sent`.
    fn choice(
        &self,
        head: &Head,
        replies: &[Reply],
        index: usize,
        sent: &mut Sent,
        is_chunk: bool,
    ) -> Value {
        let prompt = &self.prompts[index / self.choices];
        let reply = &replies[index / self.choices];
        let answer = &reply.answers[index % self.choices];
        let tokens = &answer.tokens[sent.tokens..];
        let content = &answer.content[sent.content..];
        let mut choice = json!({ "index": index });
        let logprobs = if self.kind == Kind::Chat {
            choice[if is_chunk { "delta" } else { "message" }] =
                message(head, index, answer, sent, is_chunk);
            json!({ "content": chat_logprobs(&self.vocabulary, tokens) })
        } else {
            let echoed = if self.echo && !sent.is_started { &prompt[..] } else { &[] };
            let bytes =
                Vec::from_iter(echoed.iter().flat_map(|&id| self.vocabulary.bytes(id)).copied());
            choice["text"] = format!("{}{content}", String::from_utf8_lossy(&bytes)).into();
            // A prompt token's score was taken at the position before it.
            let before = echoed.iter().enumerate().map(|(at, &id)| {
                (id, at.checked_sub(1).and_then(|at| reply.prompt_scores.get(at)))
            });
            let own = tokens
                .iter()
                .filter(|token| token.is_content)
                .map(|token| (token.id, token.score.as_ref()));
            self.completion_logprobs(
                before.chain(own).filter(|_| self.has_logprobs),
                &mut sent.offset,
            )
        };
        choice["logprobs"] = if self.has_logprobs { logprobs } else { Value::Null };
        choice["finish_reason"] = finish_reason(answer).into();
        *sent = Sent {
            is_started: true,
            tokens: answer.tokens.len(),
            reasoning: answer.reasoning.len(),
            content: answer.content.len(),
            calls: answer.calls.len(),
            offset: sent.offset,
        };
        choice
    }

    fn completion_logprobs<'a>(
        &self,
        scored: impl Iterator<Item = (u32, Option<&'a Score>)>,
        offset: &mut usize,
    ) -> Value {
        // Tokens are keys here, so those that are no text by themselves must stay apart.
        let spell = |id: u32| {
            let bytes = self.vocabulary.bytes(id);
            let escaped = || {
                format!(
                    "bytes:{}",
                    String::from_iter(bytes.iter().map(|byte| format!("\\x{byte:02x}")))
                )
            };
            str::from_utf8(bytes).map_or_else(|_| escaped(), str::to_owned)
        };
        let mut tokens = Vec::<Value>::new();
        let mut logprobs = Vec::<Value>::new();
        let mut tops = Vec::<Value>::new();
        let mut offsets = Vec::<Value>::new();
        for (id, score) in scored {
            let top = |score: &Score| {
                let all = score
                    .ids
                    .iter()
                    .copied()
                    .zip(score.logprobs.iter().copied())
                    .chain(score.logprob.map(|logprob| (id, logprob)));
                Map::from_iter(all.map(|(id, logprob)| (spell(id), logprob.into())))
            };
            tokens.push(spell(id).into());
            logprobs.push(score.and_then(|score| score.logprob).into());
            tops.push(score.map(top).into());
            offsets.push((*offset).into());
            *offset +=
                self.vocabulary.bytes(id).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        }
        json!({ "tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets })
    }
}

fn message(head: &Head, index: usize, answer: &Answer, sent: &Sent, is_chunk: bool) -> Value {
    let mut message = if is_chunk {
        json!({})
    } else {
        json!({ "role": "assistant", "content": answer.calls.is_empty().then_some("") })
    };
    for (key, text) in [
        ("reasoning_content", &answer.reasoning[sent.reasoning..]),
        ("content", &answer.content[sent.content..]),
    ] {
        if !text.is_empty() {
            message[key] = text.into();
        }
    }
    let call = |(number, call): (usize, &Call)| {
        let mut call =
            call_json(&Call { id: format!("call_{}_{index}_{number}", head.id), ..call.clone() });
        if is_chunk {
            call["index"] = number.into();
        }
        call
    };
    if answer.calls.len() > sent.calls {
        message["tool_calls"] =
            answer.calls.iter().enumerate().skip(sent.calls).map(call).collect();
    }
    message
}

/// Turns a request's events into the chunks of a stream.
struct Chunks {
    style: Completion,
    head: Head,
    sent: Vec<Sent>,
}

impl Chunks {
    fn blank(&self, index: usize, delta: Value) -> Value {
        let (key, value) =
            if self.style.kind == Kind::Chat { ("delta", delta) } else { ("text", "".into()) };
        self.style.envelope(
            &self.head,
            true,
            vec![json!({ "index": index, key: value, "logprobs": null, "finish_reason": null })],
        )
    }
}

impl Frames for Chunks {
    fn opening(&mut self) -> Vec<Value> {
        let choices = if self.style.kind == Kind::Chat { self.sent.len() } else { 0 };
        (0..choices)
            .map(|index| self.blank(index, json!({ "role": "assistant", "content": "" })))
            .collect()
    }

    /// An empty chunk, for clients whose watchdog ignores comments.
    fn keep_alive(&mut self, replies: &[Reply], done: f64) -> Vec<Value> {
        let open =
            replies.iter().flat_map(|reply| &reply.answers).position(|answer| answer.end.is_none());
        let mut chunk = self.blank(open.unwrap_or(0), json!({}));
        let total: usize = self.style.prompts.iter().map(Vec::len).sum();
        let cached: usize = replies.iter().map(|reply| reply.cached_tokens).sum();
        let processed = cached + (done * (total - cached) as f64) as usize;
        chunk["prompt_progress"] =
            json!({ "total": total, "cached": cached, "processed": processed });
        vec![chunk]
    }

    fn of(&mut self, replies: &[Reply], prompt: usize, event: &Event) -> Vec<Value> {
        let Event::Output(output) = event else { return Vec::new() };
        if output.deltas.is_empty() && output.end.is_none() {
            return Vec::new();
        }
        let index = prompt * self.style.choices + output.choice;
        let choice = self.style.choice(&self.head, replies, index, &mut self.sent[index], true);
        vec![self.style.envelope(&self.head, true, vec![choice])]
    }

    fn closing(&mut self, replies: &[Reply]) -> Vec<Value> {
        let mut chunk = self.style.envelope(&self.head, true, Vec::new());
        chunk["usage"] = self.style.usage(replies);
        Vec::from_iter(self.style.includes_usage.then_some(chunk))
    }

    fn failure(&mut self, failure: &Failure) -> Vec<Value> {
        vec![error_json(failure)]
    }
}
