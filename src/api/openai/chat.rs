//! The fields of a chat request that make its prompt.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::messages::message;
use super::tools::{Choice, Tool, declarations};
use crate::api::content::Files;
use crate::api::json::{Flag, List, Object, Text, read, read_body, within};
use crate::api::{effort, tools};
use crate::text::{Conversation, Effort, ResponseFormat, ToolChoice, invalid};

#[derive(Default, Deserialize)]
#[serde(default)]
struct ChatFields {
    /// Each message is read on its own, since its role says which fields it has.
    #[serde(rename = "messages")]
    _messages: List<IgnoredAny>,
    tools: List<Tool>,
    tool_choice: Option<Choice>,
    parallel_tool_calls: Option<Flag>,
    response_format: Option<Format>,
    continue_final_message: Option<Flag>,
    add_generation_prompt: Option<Flag>,
}

/// `usual_effort` holds unless the request names one.
pub fn conversation(body: &Value, usual_effort: Effort) -> Result<Conversation> {
    let fields: ChatFields = read_body(body)?;
    let values = body["messages"].as_array().map_or(&[][..], Vec::as_slice);
    let mut files = Files::default();
    let mut messages = Vec::new();
    for (index, value) in values.iter().enumerate() {
        let field = format!("messages[{index}]");
        let (mut message, pieces) = message(value).map_err(|error| within(&field, error))?;
        message.content = files.parts(pieces, &format!("{field}.content"))?;
        messages.push(message);
    }
    let mut conversation = Conversation {
        messages,
        tools: declarations(fields.tools),
        tool_choice: fields.tool_choice.map_or(ToolChoice::Auto, |choice| choice.0),
        one_call_only: fields.parallel_tool_calls == Some(Flag(false)),
        format: fields.response_format.map_or(ResponseFormat::Text, |format| format.0),
        effort: effort::read(body, usual_effort)?,
        continues: false,
    };
    if fields.continue_final_message == Some(Flag(true)) {
        conversation.continue_last("continue_final_message")?;
    } else if values.last().is_some_and(|last| last["partial"] == true) {
        conversation.continue_last(&format!("messages[{}].partial", values.len() - 1))?;
    }
    ensure!(
        conversation.continues || fields.add_generation_prompt != Some(Flag(false)),
        invalid("add_generation_prompt", "can be false only with `continue_final_message`.")
    );
    tools::check(&conversation)?;
    Ok(conversation)
}

#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct Format(ResponseFormat);

#[derive(Default, Deserialize)]
struct FormatFields {
    r#type: Option<Text>,
}

impl TryFrom<Value> for Format {
    type Error = anyhow::Error;

    fn try_from(format: Value) -> Result<Self> {
        let Object(FormatFields { r#type }) = read(&format)?;
        let is_empty = format.as_object().is_some_and(|members| members.is_empty());
        Ok(Self(match r#type.as_ref().map(|kind| kind.0.as_str()) {
            None if is_empty => ResponseFormat::Text,
            Some("text") => ResponseFormat::Text,
            Some("json_object") if format["schema"].is_null() => ResponseFormat::JsonObject,
            Some("json_schema" | "json_object") => ResponseFormat::JsonSchema(take_schema(format)?),
            _ => return Err(invalid("type", "must be text, json_object or json_schema.")),
        }))
    }
}

/// OpenAI puts a schema under `json_schema`, and llama.cpp beside `type`.
fn take_schema(mut format: Value) -> Result<Value> {
    for (field, pointer) in [("json_schema.schema", "/json_schema/schema"), ("schema", "/schema")] {
        let schema = format.pointer_mut(pointer).map(Value::take).unwrap_or_default();
        if schema.is_null() {
            continue;
        }
        tools::check_schema(&schema, field)?;
        return Ok(schema);
    }
    Err(invalid("json_schema.schema", "is missing."))
}
