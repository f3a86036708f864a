//! The fields of a request for a message that make its prompt.

use std::mem::take;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::blocks::{Block, blocks};
use crate::api::content::{Files, Piece};
use crate::api::json::{Flag, List, Object, Parts, Text, read, read_body, within};
use crate::api::{effort, tools};
use crate::text::{Conversation, Effort, Message, Part, Role, ToolChoice, Turn, invalid};

/// Claude Code starts its system prompt with a block that differs in each conversation, and is not for the model.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    system: Option<Parts<Block>>,
    messages: List<Object<MessageFields>>,
    #[serde(rename = "tools")]
    _tools: List<IgnoredAny>,
    tool_choice: Object<ChoiceFields>,
}

#[derive(Default, Deserialize)]
struct MessageFields {
    role: Option<Text>,
    content: Option<Parts<Block>>,
}

#[derive(Default, Deserialize)]
struct ChoiceFields {
    r#type: Option<Text>,
    name: Option<Text>,
    disable_parallel_tool_use: Option<Flag>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ToolFields {
    name: Option<Text>,
    description: Option<Text>,
    strict: Option<Flag>,
    defer_loading: Option<Flag>,
    #[serde(rename = "input_schema")]
    _input_schema: Object<IgnoredAny>,
}

/// `usual_effort` holds unless the request names one.
pub fn conversation(body: &Value, usual_effort: Effort) -> Result<Conversation> {
    let Fields { system, messages, tool_choice: Object(choice), .. } = read_body(body)?;
    ensure!(!messages.0.is_empty(), invalid("messages", "is missing or empty."));
    let one_call_only = choice.disable_parallel_tool_use == Some(Flag(true));
    let tool_choice = choice.resolve()?;
    let (tools, deferred) = declarations(&body["tools"], &tool_choice)?;
    let mut transcript = Transcript { deferred, ..Transcript::default() };
    transcript.add_system(system.map(blocks).unwrap_or_default())?;
    for (index, Object(message)) in messages.0.into_iter().enumerate() {
        transcript.add(message, &format!("messages[{index}]"))?;
    }
    let (format_field, format) = match &body["output_format"] {
        Value::Null => ("output_config.format", &body["output_config"]["format"]),
        earlier_spelling => ("output_format", earlier_spelling),
    };
    let mut conversation = Conversation {
        messages: transcript.messages,
        tools,
        tool_choice,
        one_call_only,
        format: tools::flat_format(format, format_field)?,
        effort: effort::read(body, usual_effort)?,
        continues: false,
    };
    if conversation.messages.last().is_some_and(|last| matches!(last.role, Role::Assistant(_))) {
        conversation.continue_last("messages")?;
    }
    tools::check(&conversation)?;
    Ok(conversation)
}

impl ChoiceFields {
    fn resolve(self) -> Result<ToolChoice> {
        match self.r#type.as_ref().map(|kind| kind.0.as_str()) {
            None | Some("auto") => Ok(ToolChoice::Auto),
            Some("none") => Ok(ToolChoice::None),
            Some("any") => Ok(ToolChoice::Required),
            Some("tool") => Text::required(self.name, "tool_choice.name").map(ToolChoice::Named),
            Some(_) => Err(invalid("tool_choice.type", "must be auto, any, tool or none.")),
        }
    }
}

/// The tools that the prompt starts with, and those that wait until a result refers to them.
fn declarations(tools: &Value, choice: &ToolChoice) -> Result<(Vec<Value>, Vec<Value>)> {
    let tools = tools.as_array().map_or(&[][..], Vec::as_slice);
    let hosted_kind =
        |tool: &Value| tool["type"].as_str().filter(|&kind| kind != "custom").map(str::to_owned);
    // With a hosted search left out, nothing would ever refer to a deferred tool.
    let may_defer =
        !tools.iter().filter_map(hosted_kind).any(|kind| kind.starts_with("tool_search"));
    let mut at_once = Vec::new();
    let mut deferred = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        if let Some(kind) = hosted_kind(tool) {
            tools::note_left_out(&kind);
            continue;
        }
        let place = |error| within(&format!("tools[{index}]"), error);
        let Object::<ToolFields>(fields) = read(tool).map_err(place)?;
        let name = Text::required(fields.name, "name").map_err(place)?;
        let description = fields.description.map(|text| text.0);
        let is_strict = fields.strict == Some(Flag(true));
        let mut declaration =
            tools::function(&name, description, tool["input_schema"].clone(), is_strict);
        if !tool["input_examples"].is_null() {
            declaration["function"]["input_examples"] = tool["input_examples"].clone();
        }
        let waits = may_defer
            && fields.defer_loading == Some(Flag(true))
            && *choice != ToolChoice::Named(name);
        if waits { &mut deferred } else { &mut at_once }.push(declaration);
    }
    Ok((at_once, deferred))
}

#[derive(Default)]
struct Transcript {
    messages: Vec<Message>,
    files: Files,
    deferred: Vec<Value>,
    /// The deferred tools that the message in hand has referred to.
    loaded: Vec<Value>,
}

impl Transcript {
    fn push(&mut self, role: Role, content: Vec<Part>) {
        self.messages.push(Message { role, name: String::new(), content });
    }

    fn add_system(&mut self, system: Vec<Block>) -> Result<()> {
        let mut content = Vec::new();
        for (place, mut block) in system.into_iter().enumerate() {
            if let Block::Piece(Piece::Text(text)) = &mut block
                && text.starts_with(BILLING_LINE)
            {
                *text = text.split_once('\n').map_or("", |(_, rest)| rest).into();
            }
            content.extend(self.parts(block, format!("system[{place}]"))?);
        }
        if content.iter().any(|part| part.text() != Some("")) {
            self.push(Role::System, content);
        }
        Ok(())
    }

    /// Results come first, each as a message of its own, since K3 expects them right after their calls.
    fn add(&mut self, message: MessageFields, field: &str) -> Result<()> {
        let mut role = match Text::or_empty(message.role).as_str() {
            "user" => Role::User,
            "assistant" => Role::Assistant(Turn::default()),
            "system" => Role::System,
            _ => {
                return Err(invalid(format!("{field}.role"), "must be user, assistant or system."));
            }
        };
        let given = message
            .content
            .ok_or_else(|| invalid(format!("{field}.content"), "is missing or null."))?;
        let mut content = Vec::new();
        // The API takes the assistant's messages in a row as one turn.
        let is_assistant = |role: &Role| matches!(role, Role::Assistant(_));
        if let Some(last) =
            self.messages.pop_if(|last| is_assistant(&last.role) && is_assistant(&role))
        {
            (role, content) = (last.role, last.content);
        }
        let before = self.messages.len();
        for (place, block) in blocks(given).into_iter().enumerate() {
            let field = format!("{field}.content[{place}]");
            match (block, &mut role) {
                (Block::Thinking(text), Role::Assistant(turn)) => turn.reasoning += &text,
                (Block::Call(call), Role::Assistant(turn)) => turn.calls.push(call),
                (Block::Result { id, content }, Role::User) => {
                    let content = self.parts(Block::Group(content), field)?;
                    self.push(Role::Tool(id), content);
                }
                (block, _) => content.extend(self.parts(block, field)?),
            }
        }
        let has_only_results = content.is_empty() && self.messages.len() > before;
        let loaded = take(&mut self.loaded);
        if !loaded.is_empty() {
            self.push(Role::Tools(loaded), Vec::new());
        }
        if !has_only_results {
            self.push(role, content);
        }
        Ok(())
    }

    fn parts(&mut self, block: Block, field: String) -> Result<Vec<Part>> {
        match block {
            Block::Piece(piece) => self.files.parts_of(piece, field),
            Block::Group(group) => {
                let parts = group.into_iter().map(|block| self.parts(block, field.clone()));
                Ok(parts.collect::<Result<Vec<_>>>()?.concat())
            }
            Block::ToolReference(name) => {
                self.loaded
                    .extend(self.deferred.extract_if(.., |tool| tool["function"]["name"] == name));
                Ok(vec![Part::Text(format!("{name}\n"))])
            }
            Block::Thinking(_) | Block::Call(_) | Block::Result { .. } => Err(invalid(
                field,
                "does not belong there.\nThinking and `tool_use` are the assistant's, and `tool_result` is the user's.",
            )),
        }
    }
}
