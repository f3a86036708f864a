//! A kept conversation: the fields of a chat request, with a version and the model's own ids.

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::openai;
use crate::text::{Codec, Conversation, Effort, Message, Part, Role, Turn};

pub const VERSION_KEY: &str = "millrace_chat";
pub const VERSION: u64 = 1;
pub const LARGEST_BYTES: u64 = 400_000_000;

/// A new conversation's file name, without its extension.
pub fn fresh_name() -> String {
    format!("{:.6}-{}", Timestamp::now(), std::process::id()).replace(':', "-")
}

pub fn message_json(message: &Message) -> Value {
    let mut json = openai::message_json(message);
    if let Role::Assistant(Turn { own_ids: Some((thinking, ids)), .. }) = &message.role {
        json["generated"] = json!({ "thinking": thinking, "ids": ids });
    }
    json
}

/// Each message gets a line, which keeps the ids out of a reader's way.
pub fn render(effort: Effort, members: &Map<String, Value>, messages: &[Value]) -> String {
    let member =
        |(key, value): (&String, &Value)| format!("{}: {value}, ", Value::from(key.as_str()));
    format!(
        "{{\"{VERSION_KEY}\": {VERSION}, \"reasoning_effort\": \"{}\", {}\"messages\": [\n{}\n]}}\n",
        effort.name(),
        String::from_iter(members.iter().map(member)),
        Vec::from_iter(messages.iter().map(Value::to_string)).join(",\n")
    )
}

/// Ids that do not say what their message says are left out, so an edit of the text counts.
pub fn read(body: &Value, codec: &Codec, usual_effort: Effort) -> Result<Conversation> {
    let Conversation { mut messages, effort, .. } = openai::conversation(body, usual_effort)?;
    for (message, stored) in
        messages.iter_mut().zip(body["messages"].as_array().into_iter().flatten())
    {
        let text = message.text();
        let has_only_text = message.has_only_text();
        if let (Role::Assistant(turn), Some((thinking, ids))) =
            (&mut message.role, generated(stored))
        {
            let own = codec.own_turn(&ids, thinking, &turn.reasoning, &text);
            turn.own_ids =
                own.filter(|_| turn.calls.is_empty() && has_only_text).map(|ids| (thinking, ids));
        }
    }
    Ok(Conversation { messages, effort, ..Conversation::default() })
}

/// Whether a stored reply was thinking, and its ids.
pub fn generated(message: &Value) -> Option<(bool, Vec<u32>)> {
    let ids = serde_json::from_value(message["generated"]["ids"].clone()).ok()?;
    Some((message["generated"]["thinking"] == true, ids))
}

/// For people to read. It cannot be loaded again.
pub fn markdown(conversation: &Conversation) -> String {
    let mut sections = Vec::new();
    for message in &conversation.messages {
        let speaker = match message.role {
            Role::System | Role::Tools(_) => "System",
            Role::User => "You",
            Role::Assistant(_) => "Model",
            Role::Tool(_) => "Tool",
        };
        sections.push(format!("## {speaker}"));
        let turn = if let Role::Assistant(turn) = &message.role { Some(turn) } else { None };
        if let Some(turn) = turn.filter(|turn| !turn.reasoning.trim().is_empty()) {
            sections.push(format!(
                "> **Thinking**\n>\n> {}",
                turn.reasoning.trim().replace('\n', "\n> ")
            ));
        }
        let shown = |part: &Part| part.text().map_or("*A picture*", str::trim_end).to_owned();
        sections.extend(message.content.iter().map(shown).filter(|text| !text.is_empty()));
        let calls = turn.iter().flat_map(|turn| &turn.calls);
        sections.extend(calls.map(|call| format!("    {}({})", call.name, call.arguments)));
    }
    sections.join("\n\n") + "\n"
}
