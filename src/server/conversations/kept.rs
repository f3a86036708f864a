//! A conversation as its file has it: the messages that the model sees, and their other versions.
//!
//! Messages form a tree. Each is known by a hash of itself and of all before it, so `chat` need not know of keys.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::api::transcript::{self, VERSION};
use crate::os::checksum;
use crate::text::Effort;

/// The key of what comes before the first message.
const ROOT: &str = "";
const TITLE_CHARACTERS: usize = 60;
const FILE_TAG: &str = "<file name=\"";

/// A message that is not on the chosen path.
#[derive(Deserialize, Serialize)]
struct Other {
    parent: String,
    message: Value,
}

/// What a server needs to finish a reply after a restart.
#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Answering {
    pub model: String,
    /// The sampling, with its seed.
    pub fields: Value,
    /// What the reply had when this run began. The limit on tokens counts from there.
    #[serde(default)]
    pub earlier_tokens: usize,
    /// It tells one run from the next.
    pub token: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Kept {
    millrace_chat: u64,
    reasoning_effort: String,
    pub title: Option<String>,
    pub sampling: Map<String, Value>,
    pub answering: Option<Answering>,
    other_messages: Vec<Other>,
    pub messages: Vec<Value>,
}

fn key_after(parent: &str, message: &Value) -> String {
    let said = format!(
        "{parent}{}{}{}",
        message["role"], message["content"], message["reasoning_content"]
    );
    format!("{:016x}", checksum(said.as_bytes()))
}

pub fn parts(message: &Value) -> &[Value] {
    message["content"].as_array().map_or(&[], Vec::as_slice)
}

/// What was typed or said. Attached files come before it.
pub fn text(message: &Value) -> &str {
    let last_part = || parts(message).last()?["text"].as_str();
    message["content"].as_str().or_else(last_part).unwrap_or_default()
}

pub fn pictures(message: &Value) -> impl Iterator<Item = &str> {
    parts(message).iter().filter_map(|part| part["image_url"]["url"].as_str())
}

fn file_names(message: &Value) -> impl Iterator<Item = &str> {
    parts(message).iter().filter_map(|part| {
        Some(part["text"].as_str()?.strip_prefix(FILE_TAG)?.split_once("\">\n")?.0)
    })
}

fn is_answer(message: &Value) -> bool {
    message["role"] == "assistant"
        && (!text(message).is_empty() || !message["tool_calls"].is_null())
}

impl Kept {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let kept: Self =
            serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))?;
        ensure!(kept.millrace_chat <= VERSION, "it is from a later millrace");
        ensure!(
            kept.millrace_chat > 0 && kept.messages.iter().all(Value::is_object),
            "it is no conversation"
        );
        Ok(kept)
    }

    pub fn render(&self) -> String {
        let members = [
            ("title", json!(self.title)),
            ("sampling", json!((!self.sampling.is_empty()).then_some(&self.sampling))),
            ("answering", json!(self.answering)),
            (
                "other_messages",
                json!((!self.other_messages.is_empty()).then_some(&self.other_messages)),
            ),
        ];
        let members = members
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.into(), value));
        transcript::render(self.effort(), &members.collect(), &self.messages)
    }

    pub fn effort(&self) -> Effort {
        Effort::parse(&self.reasoning_effort).unwrap_or_default()
    }

    pub fn set_effort(&mut self, effort: Effort) {
        self.reasoning_effort = effort.name().into();
    }

    /// The place of the first message after the system prompt, which is no part of the tree.
    fn start(&self) -> usize {
        usize::from(self.messages.first().is_some_and(|first| first["role"] == "system"))
    }

    pub fn system(&self) -> &str {
        self.messages[..self.start()].first().map_or("", text)
    }

    pub fn set_system(&mut self, text: &str) {
        let message =
            (!text.trim().is_empty()).then(|| json!({ "role": "system", "content": text }));
        self.messages.splice(..self.start(), message);
    }

    pub fn path(&self) -> &[Value] {
        &self.messages[self.start()..]
    }

    pub fn shown_title(&self) -> String {
        let first = self.path().first();
        let typed = first.map(text).filter(|text| !text.trim().is_empty());
        let opening = typed.or_else(|| file_names(first?).next()).unwrap_or("Untitled");
        let words = Vec::from_iter(opening.split_whitespace().take(TITLE_CHARACTERS)).join(" ");
        self.title.clone().unwrap_or_else(|| format!("{words:.TITLE_CHARACTERS$}"))
    }

    /// `wanted` is in lower case.
    pub fn mentions(&self, wanted: &str) -> bool {
        let all =
            self.messages.iter().chain(self.other_messages.iter().map(|other| &other.message));
        let mut texts = all.flat_map(|message| {
            parts(message).iter().filter_map(|part| part["text"].as_str()).chain([text(message)])
        });
        self.shown_title().to_lowercase().contains(wanted)
            || texts.any(|text| text.to_lowercase().contains(wanted))
    }

    /// The root's key, and then that of each message on the path.
    fn keys(&self) -> Vec<String> {
        let mut keys = vec![ROOT.to_owned()];
        for message in self.path() {
            keys.push(key_after(&keys[keys.len() - 1], message));
        }
        keys
    }

    pub fn place_of(&self, key: &str) -> Option<usize> {
        self.keys()[1..].iter().position(|own| own == key)
    }

    /// Moves all but the first `length` messages of the path to the other versions.
    pub fn branch_at(&mut self, length: usize) {
        let parents = self.keys().into_iter().skip(length);
        let tail = self.messages.split_off(self.start() + length);
        self.other_messages
            .extend(parents.zip(tail).map(|(parent, message)| Other { parent, message }));
    }

    /// The length of the path without a last question that has no answer.
    pub fn answered_length(&self) -> usize {
        self.path().iter().rposition(is_answer).map_or(0, |last| last + 1)
    }

    /// An equal version gives way to it.
    pub fn push(&mut self, message: Value) {
        let parent = self.keys().pop().unwrap_or_default();
        let key = key_after(&parent, &message);
        self.other_messages
            .retain(|other| other.parent != parent || key_after(&parent, &other.message) != key);
        self.messages.push(message);
    }

    /// Puts the version with this key on the path. Returns whether there is one.
    pub fn choose(&mut self, key: &str) -> bool {
        let is_wanted = |other: &Other| key_after(&other.parent, &other.message) == key;
        let Some(place) = self.other_messages.iter().position(is_wanted) else { return false };
        let Some(length) =
            self.keys().iter().position(|own| *own == self.other_messages[place].parent)
        else {
            return false;
        };
        let chosen = self.other_messages.remove(place).message;
        self.branch_at(length);
        self.messages.push(chosen);
        self.follow_to_the_end();
        true
    }

    /// Lengthens the path by the versions that were last on it.
    pub fn follow_to_the_end(&mut self) {
        let mut parent = self.keys().pop().unwrap_or_default();
        while let Some(place) = self.other_messages.iter().rposition(|other| other.parent == parent)
        {
            let message = self.other_messages.remove(place).message;
            parent = key_after(&parent, &message);
            self.messages.push(message);
        }
    }

    /// The path as the page shows it.
    pub fn shown_messages(&self) -> Vec<Value> {
        let order = |parent: &str, message: &Value| {
            (message["created"].as_u64(), key_after(parent, message))
        };
        let mut versions = HashMap::<&str, Vec<_>>::new();
        for Other { parent, message } in &self.other_messages {
            versions.entry(parent).or_default().push(order(parent, message));
        }
        let keys = self.keys();
        let shown = |(message, pair): (&Value, &[String])| {
            let mut versions = versions.remove(pair[0].as_str()).unwrap_or_default();
            versions.push((message["created"].as_u64(), pair[1].clone()));
            versions.sort();
            json!({
                "key": pair[1],
                "versions": Vec::from_iter(versions.into_iter().map(|(_, key)| key)),
                "role": message["role"],
                "text": text(message),
                "reasoning": message["reasoning_content"].as_str().unwrap_or_default(),
                "files": Vec::from_iter(file_names(message)),
                "pictures": pictures(message).count(),
                "ending": message["ending"],
                "error": message["error"],
                "usage": message["usage"],
            })
        };
        self.path().iter().zip(keys.windows(2)).map(shown).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::compute::testing::seeded;

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn no_edit_or_choice_loses_a_message(steps in prop::collection::vec((0..8usize, any::<bool>()), 1..30)) {
            let mut kept = Kept::default();
            kept.set_system("Be brief.");
            for (count, (place, chooses)) in steps.into_iter().enumerate() {
                kept.branch_at(place.min(kept.path().len()));
                kept.push(json!({ "role": "user", "content": count.to_string(), "created": count }));
                let shown = kept.shown_messages();
                let first = shown[place % shown.len()]["versions"][0].as_str().unwrap();
                if chooses && kept.choose(first) {
                    prop_assert_eq!(kept.place_of(first), Some(place % shown.len()));
                }
                kept = Kept::parse(kept.render().as_bytes()).unwrap();
                prop_assert_eq!(kept.path().len() + kept.other_messages.len(), count + 1);
                prop_assert_eq!(kept.system(), "Be brief.");
            }
        }
    }
}
