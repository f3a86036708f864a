//! `/app/conversations` and `/app/estimate`

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::kept::{self, Kept};
use super::replies;
use crate::api::{openai, transcript};
use crate::jobs::{Forecast, Workload};
use crate::server::call::{Call, Fields};
use crate::server::{ApiError, Server, Shared, json_response, unix_milliseconds};
use crate::text::{Conversation, Effort, Message, Role, invalid};

const TITLE_CHARACTERS: usize = 200;

type Outcome<T = Value> = Result<T, ApiError>;

pub fn routes() -> Router<Arc<Server>> {
    let on = |work: fn(&Server, &str, Fields) -> Outcome| {
        move |Path(id): Path<String>, call: Call| {
            call.json(move |server, fields| work(server, &id, fields))
        }
    };
    Router::new()
        .route("/estimate", post(|call: Call| call.json(estimate)))
        .route(
            "/conversations",
            get(|call: Call| call.json(list)).post(|call: Call| call.json(create)),
        )
        .route("/conversations/{id}", get(on(show)).post(on(change)).delete(on(delete)))
        .route("/conversations/{id}/ask", post(on(ask)))
        .route("/conversations/{id}/regenerate", post(on(regenerate)))
        .route("/conversations/{id}/continue", post(on(go_on)))
        .route("/conversations/{id}/stop", post(on(stop)))
        .route("/conversations/{id}/choose", post(on(choose)))
        .route("/conversations/{id}/reply", get(reply))
        .route("/conversations/{id}/picture", get(on(picture)))
        .route("/conversations/{id}/export", get(on(export)))
}

#[derive(Deserialize)]
struct Settings {
    title: Option<String>,
    effort: Option<String>,
    system: Option<String>,
    sampling: Option<Map<String, Value>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Question {
    text: String,
    /// Each has `filename` and `file_data`, as in a chat request.
    files: Vec<Value>,
    /// The key of the question that this one is a new version of. Its files stay.
    replaces: Option<String>,
}

#[derive(Deserialize)]
struct Key {
    key: String,
}

impl Settings {
    fn apply(self, server: &Server, kept: &mut Kept) -> Outcome<()> {
        if let Some(title) = self.title {
            kept.title = Some(format!("{:.TITLE_CHARACTERS$}", title.trim()))
                .filter(|title| !title.is_empty());
        }
        if let Some(name) = self.effort {
            kept.set_effort(
                Effort::parse(&name)
                    .ok_or_else(|| invalid("effort", "must be none, low, high or max."))?,
            );
        }
        if let Some(system) = self.system {
            kept.set_system(&system);
        }
        if let Some(sampling) = self.sampling {
            let trial = Conversation {
                messages: vec![Message::new(Role::User, "")],
                ..Conversation::default()
            };
            server.intake.reply_to(&trial, &json!(sampling))?;
            kept.sampling = sampling;
        }
        Ok(())
    }
}

impl Question {
    /// The question with its files read, as a chat request would have it.
    fn read(self) -> Outcome<Conversation> {
        let files = self.files.into_iter().map(|file| json!({ "type": "file", "file": file }));
        let content = Value::from_iter(files.chain([json!({ "type": "text", "text": self.text })]));
        Ok(openai::conversation(
            &json!({ "messages": [{ "role": "user", "content": content }] }),
            Effort::None,
        )?)
    }

    fn into_message(self) -> Outcome {
        if self.text.trim().is_empty() && self.files.is_empty() {
            return Err(invalid("text", "is empty. Type a message, or attach a file.").into());
        }
        let mut message = openai::message_json(&self.read()?.messages[0]);
        message["created"] = unix_milliseconds().into();
        Ok(message)
    }
}

fn shown(server: &Server, id: &str, kept: &Kept) -> Value {
    let reply = server.conversations.live().get(id).map(replies::Live::shown);
    let mut messages = kept.shown_messages();
    // Another model's server has begun this reply.
    if let Some(last) = messages.last_mut().filter(|_| kept.answering.is_some() && reply.is_none())
    {
        last["ending"] = "stopped".into();
    }
    json!({
        "id": id, "title": kept.shown_title(), "effort": kept.effort().name(), "system": kept.system(),
        "sampling": kept.sampling, "messages": messages, "reply": reply,
    })
}

fn is_being_answered() -> ApiError {
    ApiError::new(
        StatusCode::CONFLICT,
        "answering",
        "this conversation is being answered. Wait for the reply, or stop it.",
    )
}

/// Lets `work` change a conversation that is not being answered, and returns it as it then is.
fn edit(server: &Server, id: &str, work: impl FnOnce(&mut Kept) -> Outcome<()>) -> Outcome {
    let _changing = server.conversations.lock();
    if server.conversations.live().contains_key(id) {
        return Err(is_being_answered());
    }
    let mut kept = server.conversations.load(id)?;
    kept.answering = None;
    work(&mut kept)?;
    Ok(shown(server, id, &kept))
}

fn place_of(kept: &Kept, key: &str, role: &str) -> Outcome<usize> {
    let place = kept.place_of(key).filter(|&place| kept.path()[place]["role"] == role);
    place.ok_or_else(no_such_message)
}

fn no_such_message() -> ApiError {
    ApiError::new(
        StatusCode::CONFLICT,
        "changed",
        "the conversation has no such message. It may have changed elsewhere, so open it again.",
    )
}

fn answer(server: &Server, id: &str, kept: &mut Kept) -> Outcome<()> {
    let fields = json!(kept.sampling);
    replies::start(server, id, kept, fields)
}

fn list(server: &Server, fields: Fields) -> Outcome {
    Ok(json!({ "conversations": server.conversations.list(fields.text("search")) }))
}

fn create(server: &Server, fields: Fields) -> Outcome {
    let mut kept = Kept::default();
    kept.set_effort(server.intake.effort);
    fields.read::<Settings>()?.apply(server, &mut kept)?;
    kept.push(fields.read::<Question>()?.into_message()?);
    let _changing = server.conversations.lock();
    let id = transcript::fresh_name();
    answer(server, &id, &mut kept)?;
    Ok(shown(server, &id, &kept))
}

fn show(server: &Server, id: &str, _: Fields) -> Outcome {
    let _changing = server.conversations.lock();
    Ok(shown(server, id, &server.conversations.load(id)?))
}

/// Only the title may change during a reply.
fn change(server: &Server, id: &str, fields: Fields) -> Outcome {
    let settings: Settings = fields.read()?;
    let _changing = server.conversations.lock();
    let shapes_replies =
        settings.effort.is_some() || settings.system.is_some() || settings.sampling.is_some();
    if shapes_replies && server.conversations.live().contains_key(id) {
        return Err(is_being_answered());
    }
    let mut kept = server.conversations.load(id)?;
    settings.apply(server, &mut kept)?;
    server.conversations.store(id, &kept)?;
    Ok(shown(server, id, &kept))
}

fn delete(server: &Server, id: &str, _: Fields) -> Outcome {
    let conversations = &server.conversations;
    let _changing = conversations.lock();
    conversations.shelf.remove(id).map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => ApiError::not_found("there is no such conversation."),
        _ => ApiError::failure(format!("the conversation cannot be deleted: {error}.")),
    })?;
    conversations.live().remove(id);
    conversations.titles.lock().expect("no holder panics").remove(id);
    Ok(json!({ "id": id, "deleted": true }))
}

/// A question that has no answer is not sent again with the next. It becomes another version of that one.
fn ask(server: &Server, id: &str, fields: Fields) -> Outcome {
    let mut question: Question = fields.read()?;
    let replaces = question.replaces.take();
    let mut message = question.into_message()?;
    edit(server, id, |kept| {
        let place = replaces.map(|key| place_of(kept, &key, "user")).transpose()?;
        if let Some((_, files @ [_, ..])) =
            place.and_then(|place| kept::parts(&kept.path()[place]).split_last())
        {
            let typed = [json!({ "type": "text", "text": kept::text(&message) })];
            let own =
                Some(kept::parts(&message)).filter(|parts| !parts.is_empty()).unwrap_or(&typed);
            message["content"] = [files, own].concat().into();
        }
        kept.branch_at(place.unwrap_or_else(|| kept.answered_length()));
        kept.push(message);
        answer(server, id, kept)
    })
}

/// A greedy reply would only repeat itself, so a second answer is sampled as Moonshot advises.
fn regenerate(server: &Server, id: &str, fields: Fields) -> Outcome {
    let Key { key } = fields.read()?;
    edit(server, id, |kept| {
        let length = place_of(kept, &key, "user")? + 1;
        let mut sampling = kept.sampling.clone();
        if kept.answered_length() > length && !sampling.contains_key("temperature") {
            sampling.insert("temperature".into(), 1.into());
            sampling.entry("top_p").or_insert(0.95.into());
        }
        kept.branch_at(length);
        replies::start(server, id, kept, sampling.into())
    })
}

fn go_on(server: &Server, id: &str, _: Fields) -> Outcome {
    edit(server, id, |kept| answer(server, id, kept))
}

fn stop(server: &Server, id: &str, fields: Fields) -> Outcome {
    let was_live = server.conversations.live().get_mut(id).map(replies::Live::stop).is_some();
    if was_live {
        replies::keep(server, id);
    }
    show(server, id, fields)
}

fn choose(server: &Server, id: &str, fields: Fields) -> Outcome {
    let Key { key } = fields.read()?;
    edit(server, id, |kept| {
        if kept.choose(&key) {
            server.conversations.store(id, kept)
        } else {
            Err(no_such_message())
        }
    })
}

/// It touches no file, so the page can ask often.
async fn reply(State(server): Shared, Path(id): Path<String>) -> Response {
    json_response(
        &json!({ "reply": server.conversations.live().get(&id).map(replies::Live::shown) }),
    )
}

fn picture(server: &Server, id: &str, fields: Fields) -> Outcome {
    let kept = server.conversations.load(id)?;
    let message = &kept.path()[place_of(&kept, fields.text("key"), "user")?];
    let url = kept::pictures(message).nth(fields.text("number").parse().unwrap_or(0));
    Ok(
        json!({ "url": url.ok_or_else(|| ApiError::not_found("the message has no such picture."))? }),
    )
}

fn export(server: &Server, id: &str, fields: Fields) -> Outcome {
    let mut kept = server.conversations.load(id)?;
    kept.answering = None;
    let text = match fields.text("format") {
        "json" => kept.render(),
        "markdown" => transcript::markdown(&openai::conversation(
            &json!({ "messages": kept.messages }),
            Effort::None,
        )?),
        _ => return Err(invalid("format", "must be json or markdown.").into()),
    };
    Ok(json!({ "title": kept.shown_title(), "text": text }))
}

/// What a question's files would add to a prompt.
fn estimate(server: &Server, fields: Fields) -> Outcome {
    let tokens = |conversation: &Conversation| {
        anyhow::Ok(server.intake.codec.render(conversation, server.intake.context)?.ids.len())
    };
    let framing = tokens(&Question::default().read()?)?;
    let generation =
        server.intake.reply_to(&fields.read::<Question>()?.read()?, &json!({ "max_tokens": 1 }))?;
    let own_tokens = generation.prompt.ids.len() - framing;
    let work = Workload::of_prompt(generation, server.intake.context);
    let seconds =
        Forecast::new(&work, 1, &server.forecaster).ok().map(|forecast| forecast.seconds());
    Ok(json!({ "tokens": own_tokens, "pictures": work.pictures, "seconds": seconds }))
}
