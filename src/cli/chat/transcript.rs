//! The files of `/save` and `/load`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value, json};

use crate::api::transcript::{self, LARGEST_BYTES, VERSION, VERSION_KEY};
use crate::cli::text_flags::TextFlags;
use crate::os::{checksum, keep_aside, write_checked};
use crate::text::{Codec, Conversation, Effort};

/// What the server's page keeps with a conversation. A chat only hands it on.
pub type PageMembers = Map<String, Value>;
const PAGE_KEYS: [&str; 3] = ["title", "sampling", "other_messages"];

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

pub fn is_markdown(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("md"))
}

/// Markdown or a saved conversation at `path` is kept under another name, unless it is `source`, from which this
/// one has grown.
pub fn save(path: &Path, text: &str, source: Option<&Version>) -> Result<Version> {
    let read = || TextFlags { encoding: None }.read_json_up_to(path, LARGEST_BYTES);
    ensure!(
        !path.exists()
            || is_markdown(path)
            || read().is_ok_and(|old| old.get(VERSION_KEY).is_some()),
        "{} exists, and is not a saved conversation.\nChoose another name.",
        path.display()
    );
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

pub fn render(conversation: &Conversation, members: &PageMembers) -> String {
    let messages = Vec::from_iter(conversation.messages.iter().map(transcript::message_json));
    transcript::render(conversation.effort, members, &messages)
}

/// Also takes a request's body or a bare list of messages.
pub fn load(
    path: &Path,
    text: &TextFlags,
    codec: &Codec,
    effort: Effort,
) -> Result<(Conversation, PageMembers)> {
    ensure!(
        !is_markdown(path),
        "{} is Markdown, which is only for reading.\nChoose a file that /save wrote as JSON.",
        path.display()
    );
    let body = text.read_json_up_to(path, LARGEST_BYTES)?;
    let mut body = if body.is_array() { json!({ "messages": body }) } else { body };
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
    let conversation =
        transcript::read(&body, codec, effort).with_context(|| path.display().to_string())?;
    let members =
        PAGE_KEYS.into_iter().filter_map(|key| Some((key.into(), body.get_mut(key)?.take())));
    Ok((conversation, members.collect()))
}
