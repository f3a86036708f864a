//! The fields of a request for a response that make its prompt.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::input::Transcript;
use super::tools::{Toolset, choice};
use crate::api::json::{Flag, Object, Text, read_body};
use crate::api::{effort, tools};
use crate::text::{Conversation, Effort, Message, Role, invalid};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    instructions: Option<Text>,
    parallel_tool_calls: Option<Flag>,
    text: Object<TextFields>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TextFields {
    format: Value,
    verbosity: Option<Text>,
}

/// `usual_effort` holds unless the request names one. Whoever stores responses has put their items into `input`.
pub fn conversation(body: &Value, usual_effort: Effort) -> Result<Conversation> {
    let fields: Fields = read_body(body)?;
    ensure!(
        body["previous_response_id"].is_null(),
        invalid(
            "previous_response_id",
            "cannot be used in a batch.\nPut the earlier items into `input`."
        )
    );
    ensure!(
        fields.text.0.verbosity.is_none_or(|level| level.0 == "medium"),
        invalid(
            "text.verbosity",
            "is not supported here, and ignoring it would change the answer.\nLeave it out."
        )
    );
    let instructions = fields.instructions.filter(|text| !text.0.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new(Role::System, text.0)));
    messages.extend(Transcript::read(&body["input"])?);
    ensure!(!messages.is_empty(), invalid("input", "is missing or empty."));
    let mut tools = Toolset::read(&body["tools"], "tools")?.declarations;
    let added = messages.iter_mut().filter_map(|message| match &mut message.role {
        Role::Tools(added) => Some(added),
        _ => None,
    });
    let tool_choice = choice(&body["tool_choice"], added.chain([&mut tools]))?;
    messages.retain(|message| !matches!(&message.role, Role::Tools(added) if added.is_empty()));
    let conversation = Conversation {
        messages,
        tool_choice,
        tools,
        one_call_only: fields.parallel_tool_calls == Some(Flag(false)),
        format: tools::flat_format(&fields.text.0.format, "text.format")?,
        effort: effort::read(body, usual_effort)?,
        continues: false,
    };
    tools::check(&conversation)?;
    Ok(conversation)
}
