//! A conversation in a file: the fields of an OpenAI request, with a version and the model's own ids.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::cli::run::read_json_file;
use crate::io::write_atomically;
use crate::openai;
use crate::text::{Codec, Conversation, Effort, Message, Role, Turn};

const VERSION_KEY: &str = "millrace_chat";
const VERSION: u64 = 1;

pub fn save(path: &Path, conversation: &Conversation) -> Result<()> {
    let is_ours = || read_json_file(path).is_ok_and(|old| old.get(VERSION_KEY).is_some());
    ensure!(
        !path.exists() || is_ours(),
        "{} exists, and is not a saved conversation.\nChoose another name.",
        path.display()
    );
    let message = |message: &Message| {
        let mut json = openai::message_json(message);
        if let Role::Assistant(Turn { own_ids: Some((thinking, ids)), .. }) = &message.role {
            json["generated"] = json!({ "thinking": thinking, "ids": ids });
        }
        json.to_string()
    };
    // A message to a line, which keeps the ids out of a reader's way.
    let text = format!(
        "{{\"{VERSION_KEY}\": {VERSION}, \"reasoning_effort\": \"{}\", \"messages\": [\n{}\n]}}\n",
        conversation.effort.name(),
        Vec::from_iter(conversation.messages.iter().map(message)).join(",\n")
    );
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    write_atomically(&absolute, |out| out.write_all(text.as_bytes())).map_err(|error| {
        anyhow!("cannot write {}: {error}.\nChoose a path in a writable directory.", path.display())
    })
}

/// Also takes a request's body or a bare list of messages. Ids that do not say what their message
/// says are left out, so an edit of the text counts.
pub fn load(path: &Path, codec: &Codec, effort: Effort) -> Result<Conversation> {
    let body = read_json_file(path)?;
    let body = if body.is_array() { json!({ "messages": body }) } else { body };
    ensure!(
        body[VERSION_KEY].as_u64().is_none_or(|version| version <= VERSION),
        "{} is from a later millrace.\nUpgrade to read it.",
        path.display()
    );
    ensure!(
        body["messages"].is_array(),
        "{} has no `messages`.\nChoose a file that /save wrote.",
        path.display()
    );
    let read = openai::conversation(&body, effort).with_context(|| path.display().to_string())?;
    let mut messages = read.messages;
    for (message, stored) in
        messages.iter_mut().zip(body["messages"].as_array().into_iter().flatten())
    {
        let (ids, thinking) =
            (&stored["generated"]["ids"], stored["generated"]["thinking"] == true);
        if let (Role::Assistant(turn), Ok(ids)) =
            (&mut message.role, serde_json::from_value::<Vec<u32>>(Value::clone(ids)))
        {
            let own = codec.own_turn(&ids, thinking, &turn.reasoning, &message.content.concat());
            turn.own_ids = own.filter(|_| turn.calls.is_empty()).map(|ids| (thinking, ids));
        }
    }
    Ok(Conversation { messages, effort: read.effort, ..Conversation::default() })
}
