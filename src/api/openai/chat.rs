//! The fields of a chat request that make its prompt.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::json::{
    Deferred, Flag, IfObject, Json, List, Object, Text, first_of, read, read_body, within,
};
use super::messages::message;
use super::tools::{Choice, Tool, declarations};
use crate::text::{Conversation, Effort, Part, ResponseFormat, ToolChoice, invalid};

/// The limit on all tools together, and on a response format.
const LARGEST_SCHEMA_BYTES: usize = 1 << 20;
const MOST_TOOLS: usize = 256;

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
}

/// `effort` holds unless the request names one.
pub fn conversation(body: &Value, effort: Effort) -> Result<Conversation> {
    let fields: ChatFields = read_body(body)?;
    let mut messages = Vec::new();
    for (index, value) in body["messages"].as_array().into_iter().flatten().enumerate() {
        let name_place = |error| within(&format!("messages[{index}]"), error);
        let mut message = message(value).map_err(name_place)?;
        for (place, part) in message.content.iter_mut().enumerate() {
            if let Part::Picture(file) = part {
                file.name = format!("messages[{index}].content[{place}]");
            }
        }
        messages.push(message);
    }
    let conversation = Conversation {
        messages,
        tools: declarations(fields.tools),
        tool_choice: fields.tool_choice.map_or(ToolChoice::Auto, |choice| choice.0),
        one_call_only: fields.parallel_tool_calls == Some(Flag(false)),
        format: fields.response_format.map_or(ResponseFormat::Text, |format| format.0),
        effort: read_body::<EffortFields>(body)?.effort(effort)?,
    };
    check_tools(&conversation)?;
    Ok(conversation)
}

fn check_tools(conversation: &Conversation) -> Result<()> {
    let functions = Vec::from_iter(conversation.functions());
    let bytes: usize = functions.iter().map(|function| function.to_string().len()).sum();
    ensure!(
        functions.len() <= MOST_TOOLS && bytes <= LARGEST_SCHEMA_BYTES,
        invalid(
            "tools",
            format!("is past the limit of {MOST_TOOLS} tools and 1 MiB.\nDeclare fewer.")
        )
    );
    let can_be_met = match &conversation.tool_choice {
        ToolChoice::Required => !functions.is_empty(),
        ToolChoice::Named(name) => functions.iter().any(|function| function["name"] == *name),
        ToolChoice::Auto | ToolChoice::None => true,
    };
    ensure!(
        can_be_met,
        invalid("tool_choice", "asks for a function that `tools` does not declare.")
    );
    Ok(())
}

/// The ways in which APIs and servers spell how much to think.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EffortFields {
    reasoning_effort: Option<Deferred<Text>>,
    enable_thinking: Option<Deferred<Flag>>,
    thinking: Json<Thinking>,
    reasoning: IfObject<Reasoning>,
    chat_template_kwargs: IfObject<TemplateArguments>,
}

#[derive(Deserialize)]
struct Thinking {
    r#type: Option<Text>,
    effort: Option<Deferred<Text>>,
}

#[derive(Default, Deserialize)]
struct Reasoning {
    effort: Option<Deferred<Text>>,
    enabled: Option<Deferred<Flag>>,
}

#[derive(Default, Deserialize)]
struct TemplateArguments {
    thinking: Option<Deferred<Flag>>,
    enable_thinking: Option<Deferred<Flag>>,
}

impl EffortFields {
    fn effort(self, usual: Effort) -> Result<Effort> {
        let switch = self.thinking_switch()?;
        let other_switch = first_of([
            ("chat_template_kwargs.thinking", self.chat_template_kwargs.0.thinking),
            ("chat_template_kwargs.enable_thinking", self.chat_template_kwargs.0.enable_thinking),
            ("enable_thinking", self.enable_thinking),
            ("reasoning.enabled", self.reasoning.0.enabled),
        ])?;
        let thinking_effort = match self.thinking {
            Json::Object(thinking) => thinking.effort,
            _ => None,
        };
        let named = first_of([
            ("thinking.effort", thinking_effort),
            ("reasoning_effort", self.reasoning_effort),
            ("reasoning.effort", self.reasoning.0.effort),
        ])?;
        let parse = |(field, Text(name))| {
            Effort::parse(&name).ok_or_else(|| invalid(field, "must be none, low, high or max."))
        };
        let effort = named.map(parse).transpose()?;
        let switches = [switch, other_switch.map(|(_, flag)| flag.0)];
        Ok(if switches.contains(&Some(false)) {
            Effort::None
        } else if switches.contains(&Some(true)) && !usual.thinks() {
            effort.unwrap_or_default()
        } else {
            effort.unwrap_or(usual)
        })
    }

    /// Whether `thinking` turns thinking on or off, if it does either.
    fn thinking_switch(&self) -> Result<Option<bool>> {
        match &self.thinking {
            Json::Null | Json::Object(Thinking { r#type: None, .. }) => Ok(None),
            Json::Bool(is_on) => Ok(Some(*is_on)),
            Json::Object(Thinking { r#type: Some(Text(kind)), .. }) => match kind.as_str() {
                "disabled" => Ok(Some(false)),
                "enabled" | "adaptive" => Ok(Some(true)),
                _ => Err(invalid("thinking.type", "must be enabled or disabled.")),
            },
            _ => Err(invalid("thinking", "must be true or false.")),
        }
    }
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
        ensure!(schema.is_object(), invalid(field, "must be an object."));
        ensure!(
            schema.to_string().len() <= LARGEST_SCHEMA_BYTES,
            invalid(field, "is past the limit of 1 MiB.")
        );
        return Ok(schema);
    }
    Err(invalid("json_schema.schema", "is missing."))
}
