//! What a chat prompt is made from.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::invalid;
use crate::pictures::PictureFile;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Effort {
    /// No thinking
    None,
    Low,
    High,
    #[default]
    Max,
}

impl Effort {
    pub fn parse(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "none" | "off" => Some(Self::None),
            "low" | "minimal" => Some(Self::Low),
            "high" | "medium" => Some(Self::High),
            "max" | "xhigh" => Some(Self::Max),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        ["none", "low", "high", "max"][self as usize]
    }

    pub fn thinks(self) -> bool {
        self != Self::None
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// Empty in a reply; whoever reports the call makes one up.
    pub id: String,
    pub name: String,
    pub arguments: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    pub reasoning: String,
    pub calls: Vec<Call>,
    /// The model's own ids for the whole turn, and whether it was thinking. Its text could encode to
    /// other ids, which would have to be processed anew.
    pub own_ids: Option<(bool, Vec<u32>)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    System,
    /// A system message that declares further tools.
    Tools(Vec<Value>),
    User,
    Assistant(Turn),
    /// The result of the call with this id.
    Tool(String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Text(String),
    Picture(PictureFile),
}

impl Part {
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Picture(file) => file.bytes.len(),
        }
    }

    pub fn picture(&self) -> Option<&PictureFile> {
        if let Self::Picture(file) = self { Some(file) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    pub name: String,
    /// Each part is encoded on its own.
    pub content: Vec<Part>,
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        Self { role, name: String::new(), content: vec![Part::Text(text.into())] }
    }

    /// Its parts of text, end to end.
    pub fn text(&self) -> String {
        self.content.iter().filter_map(Part::text).collect()
    }

    pub fn has_only_text(&self) -> bool {
        self.content.iter().all(|part| part.text().is_some())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

impl ToolChoice {
    pub fn allows(&self, function: &Value) -> bool {
        match self {
            Self::None => false,
            Self::Named(name) => function["name"] == *name,
            Self::Auto | Self::Required => true,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum ResponseFormat {
    #[default]
    Text,
    JsonObject,
    JsonSchema(Value),
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The tools as the client sent them, since the model is shown all their fields.
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    pub one_call_only: bool,
    pub format: ResponseFormat,
    pub effort: Effort,
    /// Whether the reply goes on from the last message, if that is the assistant's.
    pub continues: bool,
}

impl Conversation {
    /// `field` is the one that asks for this.
    pub fn continue_last(&mut self, field: &str) -> Result<()> {
        self.continues = true;
        match self.unfinished() {
            Some((message, turn)) if turn.calls.is_empty() && message.has_only_text() => Ok(()),
            Some(_) => Err(invalid(
                field,
                "would continue a reply that has calls or pictures.\nSend the calls' results after it, or only its text.",
            )),
            None => Err(invalid(field, "needs the last message to be the assistant's.")),
        }
    }

    /// The message that the reply goes on from.
    pub fn unfinished(&self) -> Option<(&Message, &Turn)> {
        let last = self.messages.last().filter(|_| self.continues)?;
        if let Role::Assistant(turn) = &last.role { Some((last, turn)) } else { None }
    }

    /// What has been said of the answer already.
    pub fn begun_answer(&self) -> String {
        self.unfinished().map(|(message, _)| message.text()).unwrap_or_default()
    }

    pub fn starts_by_thinking(&self) -> bool {
        self.effort.thinks() && self.begun_answer().is_empty()
    }

    /// The `function` of every declared tool.
    pub fn functions(&self) -> impl Iterator<Item = &Value> {
        let later = self.messages.iter().flat_map(|message| match &message.role {
            Role::Tools(tools) => &tools[..],
            _ => &[],
        });
        self.tools.iter().chain(later).map(|tool| &tool["function"])
    }
}
