//! A conversation in a file: the fields of an OpenAI request, with a version and the model's own ids.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::api::openai;
use crate::cli::text_flags::TextFlags;
use crate::os::{checksum, keep_aside, write_checked};
use crate::text::{Codec, Conversation, Effort, Message, Role, Turn};

const VERSION_KEY: &str = "millrace_chat";
const VERSION: u64 = 1;
pub const LARGEST_BYTES: u64 = 400_000_000;

/// A file as this chat last read or wrote it.
#[derive(Clone, PartialEq)]
pub struct Version {
    pub path: PathBuf,
    checksum: u64,
}

impl Version {
    pub fn new(path: &Path, bytes: &[u8]) -> Self {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        Self { path, checksum: checksum(bytes) }
    }

    pub fn read(path: &Path) -> Option<Self> {
        let bytes = path.is_file().then(|| fs::read(path))?.ok()?;
        Some(Self::new(path, &bytes))
    }

    pub fn is_unchanged(&self) -> bool {
        Self::read(&self.path).as_ref() == Some(self)
    }
}

/// A saved conversation at `path` is kept under another name, unless it is `source`, from which this
/// one has grown.
pub fn save(path: &Path, conversation: &Conversation, source: Option<&Version>) -> Result<Version> {
    let read = || TextFlags { encoding: None }.read_json_up_to(path, LARGEST_BYTES);
    ensure!(
        !path.exists() || read().is_ok_and(|old| old.get(VERSION_KEY).is_some()),
        "{} exists, and is not a saved conversation.\nChoose another name.",
        path.display()
    );
    let text = render(conversation);
    let write = || -> io::Result<Version> {
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let make_way = |_: &Path| match Version::read(&target) {
            Some(old) if Some(&old) != source && old.checksum != checksum(text.as_bytes()) => {
                keep_aside(&target, "holds another conversation, or has changed").map(drop)
            }
            _ => Ok(()),
        };
        write_checked(&target, |out| out.write_all(text.as_bytes()), make_way)?;
        Ok(Version::new(&target, text.as_bytes()))
    };
    write().map_err(|error| {
        anyhow!("cannot write {}: {error}.\nChoose a path in a writable directory.", path.display())
    })
}

pub fn render(conversation: &Conversation) -> String {
    let message = |message: &Message| {
        let mut json = openai::message_json(message);
        if let Role::Assistant(Turn { own_ids: Some((thinking, ids)), .. }) = &message.role {
            json["generated"] = json!({ "thinking": thinking, "ids": ids });
        }
        json.to_string()
    };
    // A message to a line, which keeps the ids out of a reader's way.
    format!(
        "{{\"{VERSION_KEY}\": {VERSION}, \"reasoning_effort\": \"{}\", \"messages\": [\n{}\n]}}\n",
        conversation.effort.name(),
        Vec::from_iter(conversation.messages.iter().map(message)).join(",\n")
    )
}

/// Also takes a request's body or a bare list of messages. Ids that do not say what their message
/// says are left out, so an edit of the text counts.
pub fn load(path: &Path, text: &TextFlags, codec: &Codec, effort: Effort) -> Result<Conversation> {
    let body = text.read_json_up_to(path, LARGEST_BYTES)?;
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
        let ids = &stored["generated"]["ids"];
        let thinking = stored["generated"]["thinking"] == true;
        let text = message.text();
        let has_only_text = message.content.iter().all(|part| part.text().is_some());
        if let (Role::Assistant(turn), Ok(ids)) =
            (&mut message.role, serde_json::from_value::<Vec<u32>>(Value::clone(ids)))
        {
            let own = codec.own_turn(&ids, thinking, &turn.reasoning, &text);
            turn.own_ids =
                own.filter(|_| turn.calls.is_empty() && has_only_text).map(|ids| (thinking, ids));
        }
    }
    Ok(Conversation { messages, effort: read.effort, ..Conversation::default() })
}
