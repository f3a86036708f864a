//! Replies that the server finishes by itself, with no page open and across restarts.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::kept::{Answering, Kept};
use crate::api::{Failure, transcript};
use crate::engine::{Answer, Event, Finish, Generation, Reply, Ticket, fresh_seed};
use crate::server::background::Stopping;
use crate::server::{ApiError, Server, unix_milliseconds};
use crate::text::Role;

const MOST_AT_ONCE: usize = 16;
const TICK: Duration = Duration::from_millis(100);
/// After a kill, the tokens of at most this time are generated again.
const KEEP_INTERVAL: Duration = Duration::from_secs(10);

/// What the engine has reported of a reply.
struct Heard {
    reply: Reply,
    /// The share of the uncached prompt that is processed.
    progress: f64,
    fault: Option<String>,
    /// When the first and the latest of its new tokens came.
    token_times: Option<[Instant; 2]>,
    is_stopped: bool,
}

pub struct Live {
    answering: Answering,
    prompt_tokens: usize,
    known_tokens: usize,
    created: u64,
    heard: Arc<Mutex<Heard>>,
    ticket: Option<Ticket>,
    kept_at: Instant,
    /// Why the reply could not be stored at the last try.
    problem: Option<String>,
}

impl Heard {
    fn hear(&mut self, event: &Event, known_tokens: usize) {
        if let Event::Prompt { done, .. } = event {
            self.progress = *done;
        }
        if let Err(error) = self.reply.record(event) {
            self.fault = Some(error.to_string());
        }
        if matches!(event, Event::Output(_)) && self.answer().tokens.len() > known_tokens {
            self.token_times.get_or_insert([Instant::now(); 2])[1] = Instant::now();
        }
    }

    fn answer(&self) -> &Answer {
        &self.reply.answers[0]
    }

    /// `None` while the reply goes on.
    fn ending(&self) -> Option<&'static str> {
        match self.answer().end.as_ref().map(|end| end.finish) {
            Some(Finish::StopToken | Finish::StopString) => Some("complete"),
            Some(_) => Some("cut off"),
            None if self.fault.is_some() => Some("failed"),
            None => self.is_stopped.then_some("stopped"),
        }
    }
}

impl Live {
    fn heard(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock().expect("no holder panics")
    }

    fn usage(&self, heard: &Heard) -> Value {
        let tokens = heard.answer().tokens.len();
        let seconds = heard
            .token_times
            .map(|[first, last]| (last - first).as_secs_f64())
            .filter(|&it| it > 0.0);
        json!({
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": heard.reply.cached_tokens,
            "tokens": tokens,
            "tokens_per_second": seconds.map(|seconds| (tokens - self.known_tokens - 1) as f64 / seconds),
        })
    }

    /// For the page. Its `said` is null while the engine has not yet repeated the tokens that the file has.
    pub fn shown(&self) -> Value {
        let heard = self.heard();
        let Answer { reasoning, content, tokens, .. } = heard.answer();
        let said = (tokens.len() >= self.known_tokens)
            .then(|| json!({ "reasoning": reasoning, "text": content }));
        json!({ "said": said, "progress": heard.progress, "usage": self.usage(&heard), "problem": self.problem })
    }

    pub fn stop(&mut self) {
        self.ticket = None;
        self.heard().is_stopped = true;
    }

    /// The reply as a stored message. `None` if it has no token beyond those that the file has.
    fn message(&self, heard: &Heard, thinking: bool, server: &Server) -> Option<Value> {
        let Answer { reasoning, content, .. } = heard.answer();
        let ids = heard.answer().ids();
        // The last ids may be part of a character, which is not in the text yet.
        let mut lengths = (1..=ids.len()).rev().take(4);
        let sound = lengths.find(|&length| {
            server.intake.codec.own_turn(&ids[..length], thinking, reasoning, content).is_some()
        });
        let generated = sound.map(|length| json!({ "thinking": thinking, "ids": ids[..length] }));
        (ids.len() > self.known_tokens).then(|| {
            json!({
                "role": "assistant", "reasoning_content": reasoning, "content": content, "generated": generated,
                "created": self.created, "usage": self.usage(heard),
            })
        })
    }
}

/// A last message of the assistant's is continued, from its own ids.
fn generation(server: &Server, kept: &Kept, fields: &Value) -> Result<Generation> {
    let body = json!({ "messages": kept.messages });
    let mut conversation = transcript::read(&body, &server.intake.codec, kept.effort())?;
    let mut known = Vec::new();
    if let Some(last) = conversation.messages.pop_if(|last| matches!(last.role, Role::Assistant(_)))
    {
        let is_sound = matches!(last.role, Role::Assistant(turn) if turn.own_ids.is_some());
        let stored = kept.messages.last().and_then(transcript::generated).filter(|_| is_sound);
        let (thinking, ids) = stored.context("this reply cannot be continued, since its text is not this model's own.\nRegenerate it.")?;
        ensure!(
            thinking == kept.effort().thinks(),
            "this reply began with another level of thinking.\nSet that level again, or regenerate the reply."
        );
        known.extend(ids.into_iter().map(|id| (id, None)));
    }
    let mut generation = server.intake.reply_to(&conversation, fields)?;
    generation.known = vec![known];
    Ok(generation)
}

/// Stores the conversation, and starts the reply to its last message. Nothing is stored if that is refused.
/// The caller holds the lock on changes.
pub fn start(server: &Server, id: &str, kept: &mut Kept, fields: Value) -> Result<(), ApiError> {
    start_or_resume(server, id, kept, fields, None)
}

/// `earlier_tokens` is given for a run that a restart has interrupted.
fn start_or_resume(
    server: &Server,
    id: &str,
    kept: &mut Kept,
    mut fields: Value,
    earlier_tokens: Option<usize>,
) -> Result<(), ApiError> {
    let conversations = &server.conversations;
    if conversations.live().len() >= MOST_AT_ONCE {
        return Err(ApiError::busy(format!(
            "{MOST_AT_ONCE} conversations are being answered. Wait for one, or stop it."
        )));
    }
    if fields["seed"].is_null() {
        fields["seed"] = fresh_seed().into();
    }
    let mut generation = generation(server, kept, &fields)?;
    let known_tokens = generation.known[0].len();
    let earlier_tokens = earlier_tokens.unwrap_or(known_tokens);
    generation.max_new = generation.max_new.map(|most| most.saturating_add(earlier_tokens));
    let model = conversations.model.clone();
    let answering = Answering { model, fields, earlier_tokens, token: fresh_seed() };
    kept.answering = Some(answering.clone());
    mark_last(kept, None, None);
    conversations.store(id, kept)?;

    let heard = Heard {
        reply: Reply::new(1),
        progress: 0.0,
        fault: None,
        token_times: None,
        is_stopped: false,
    };
    let heard = Arc::new(Mutex::new(heard));
    let listener = Arc::clone(&heard);
    let prompt_tokens = generation.prompt.ids.len();
    let sink = move |event| listener.lock().expect("no holder panics").hear(&event, known_tokens);
    let ticket = Some(server.client.submit(generation, sink));
    let created = unix_milliseconds();
    let live = Live {
        answering,
        prompt_tokens,
        known_tokens,
        created,
        heard,
        ticket,
        kept_at: Instant::now(),
        problem: None,
    };
    conversations.live().insert(id.into(), live);
    Ok(())
}

fn mark_last(kept: &mut Kept, ending: Option<&str>, error: Option<&str>) {
    let Some(last) = kept.messages.last_mut().and_then(Value::as_object_mut) else { return };
    for (key, value) in [("ending", ending.filter(|&it| it != "complete")), ("error", error)] {
        match value {
            Some(value) => last.insert(key.into(), value.into()),
            None => last.shift_remove(key),
        };
    }
}

/// Writes what has been said so far. A reply that has ended is forgotten only once it is stored.
pub fn keep(server: &Server, id: &str) {
    let conversations = &server.conversations;
    let _changing = conversations.lock();
    let outcome = conversations.load(id).and_then(|mut kept| {
        let (is_ours, has_ended) = add_reply(server, id, &mut kept);
        if is_ours {
            conversations.store(id, &kept)?;
        }
        Ok(has_ended || !is_ours)
    });
    let mut all = conversations.live();
    match outcome {
        // A conversation that has been erased needs no reply.
        Ok(true) | Err(ApiError { failure: Failure { status: 404, .. } }) => {
            all.remove(id).inspect(|live| log(server, live));
        }
        outcome => {
            if let Some(live) = all.get_mut(id) {
                live.problem = outcome.err().map(|error| error.failure.message);
                live.kept_at = Instant::now();
            }
        }
    }
}

/// Returns whether the conversation still waits for this reply, which it does not if `chat` has taken it over,
/// and whether the reply has ended.
fn add_reply(server: &Server, id: &str, kept: &mut Kept) -> (bool, bool) {
    let all = server.conversations.live();
    let Some(live) = all.get(id).filter(|live| kept.answering.as_ref() == Some(&live.answering))
    else {
        return (false, false);
    };
    let heard = live.heard();
    let ending = heard.ending();
    if let Some(message) = live.message(&heard, kept.effort().thinks(), server) {
        kept.messages.pop_if(|last| last["role"] == "assistant");
        if ending.is_some() { kept.push(message) } else { kept.messages.push(message) }
    }
    if ending.is_some() {
        kept.answering = None;
        mark_last(kept, ending, heard.fault.as_deref());
        // A regeneration that has said nothing gives way to the earlier answer.
        kept.follow_to_the_end();
    }
    (true, ending.is_some())
}

fn log(server: &Server, live: &Live) {
    let heard = live.heard();
    let cached = heard.reply.cached_tokens;
    server.counters.count_exchange(live.prompt_tokens, cached, false, heard.fault.is_some());
    tracing::info!(
        target: "request",
        "a kept conversation: {} prompt tokens ({cached} cached), {} generated, {}",
        live.prompt_tokens,
        heard.answer().tokens.len().saturating_sub(live.known_tokens),
        heard.ending().unwrap_or("dropped")
    );
}

/// Takes up the replies that the last server of this model has left unfinished.
pub fn resume_all(server: &Server) {
    let conversations = &server.conversations;
    let _changing = conversations.lock();
    for (id, _) in conversations.shelf.list() {
        let Ok(mut kept) = conversations.load(&id) else { continue };
        let Some(answering) = kept.answering.take_if(|it| it.model == conversations.model) else {
            continue;
        };
        let Answering { fields, earlier_tokens, .. } = answering;
        if let Err(error) = start_or_resume(server, &id, &mut kept, fields, Some(earlier_tokens)) {
            kept.answering = None;
            mark_last(&mut kept, Some("failed"), Some(&error.failure.message));
            // It is tried again at the next start if this fails.
            let _ = conversations.store(&id, &kept);
        }
    }
}

pub fn keep_until_stopped(server: &Server, stopping: &Stopping) {
    loop {
        let is_last = stopping.is_asked();
        let is_due = |live: &Live| {
            let has_ended = live.heard().ending().is_some() && live.problem.is_none();
            is_last || has_ended || live.kept_at.elapsed() >= KEEP_INTERVAL
        };
        let due = Vec::from_iter(
            server
                .conversations
                .live()
                .iter()
                .filter(|(_, live)| is_due(live))
                .map(|(id, _)| id.clone()),
        );
        for id in due {
            keep(server, &id);
        }
        if is_last {
            return;
        }
        thread::sleep(TICK);
    }
}
