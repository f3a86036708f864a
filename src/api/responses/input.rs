//! The items of `input`, gathered into messages. An assistant's turn is several items.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};

use super::reply::unwrap_reasoning;
use super::tools::{CUSTOM_ARGUMENT, Toolset, flat_name};
use crate::api::content::{Files, Piece};
use crate::api::data_url;
use crate::api::json::{Json, List, Object, Parts, Text, read, within};
use crate::text::{Call, Message, Part, Role, Turn, invalid};

/// A string stands for one message of the user's.
pub fn as_items(input: &Value) -> Result<Vec<Value>> {
    match input {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => {
            Ok(vec![json!({ "type": "message", "role": "user", "content": text })])
        }
        Value::Array(items) => Ok(items.clone()),
        _ => Err(invalid("input", "must be a string or an array of items.")),
    }
}

#[derive(Default, Deserialize)]
struct ItemType {
    r#type: Option<Text>,
}

#[derive(Deserialize)]
struct MessageFields {
    role: Option<Text>,
    content: Option<Parts<ContentPart>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReasoningFields {
    content: List<Object<TextField>>,
    encrypted_content: Option<Text>,
    summary: List<Object<TextField>>,
}

#[derive(Default, Deserialize)]
struct TextField {
    text: Option<Text>,
}

#[derive(Deserialize)]
struct CallFields {
    call_id: Option<Text>,
    namespace: Option<Text>,
    name: Option<Text>,
    arguments: Option<Text>,
    input: Option<Text>,
}

#[derive(Deserialize)]
struct OutputFields {
    call_id: Option<Text>,
    output: Option<Parts<ContentPart>>,
}

#[derive(Default)]
pub struct Transcript {
    messages: Vec<Message>,
    files: Files,
}

impl Transcript {
    pub fn read(input: &Value) -> Result<Vec<Message>> {
        let mut transcript = Self::default();
        let single = if input.is_array() { Vec::new() } else { as_items(input)? };
        for (index, item) in input.as_array().unwrap_or(&single).iter().enumerate() {
            transcript.add(item, &format!("input[{index}]"))?;
        }
        Ok(transcript.messages)
    }

    fn add(&mut self, item: &Value, field: &str) -> Result<()> {
        let place = |error| within(field, error);
        let Object(ItemType { r#type }) = read(item).map_err(place)?;
        match r#type.as_ref().map_or("message", |kind| kind.0.as_str()) {
            "message" => self.add_message(read(item).map_err(place)?, field)?,
            "reasoning" => self.add_reasoning(read(item).map_err(place)?),
            "function_call" | "custom_tool_call" => {
                read(item).and_then(|call| self.add_call(call)).map_err(place)?;
            }
            "function_call_output" | "custom_tool_call_output" => {
                self.add_output(read(item).map_err(place)?, field)?;
            }
            "additional_tools" => {
                let tools = Toolset::read(&item["tools"], &format!("{field}.tools"))?.declarations;
                self.messages
                    .extend((!tools.is_empty()).then(|| Message::new(Role::Tools(tools), "")));
            }
            _ => {
                let message = "is not supported, and leaving the item out would change the answer.\nSend messages, reasoning, and calls of functions with their outputs.";
                return Err(place(invalid("type", message)));
            }
        }
        Ok(())
    }

    fn add_message(&mut self, fields: MessageFields, field: &str) -> Result<()> {
        let content_field = format!("{field}.content");
        let content =
            fields.content.ok_or_else(|| invalid(&content_field, "is missing or null."))?;
        let content = self.files.parts(pieces(content), &content_field)?;
        let role = match Text::or_empty(fields.role).as_str() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => {
                self.open_turn(false).1.extend(content);
                return Ok(());
            }
            _ => {
                let message = "must be system, developer, user or assistant.";
                return Err(invalid(format!("{field}.role"), message));
            }
        };
        self.messages.push(Message { role, name: String::new(), content });
        Ok(())
    }

    /// A client may keep any of the three fields. A summary is the last resort, since it comes from another server.
    fn add_reasoning(&mut self, fields: ReasoningFields) {
        let joined = |parts: List<Object<TextField>>| {
            let text =
                String::from_iter(parts.0.into_iter().map(|part| Text::or_empty(part.0.text)));
            (!text.is_empty()).then_some(text)
        };
        let unwrapped = || unwrap_reasoning(&fields.encrypted_content?.0);
        if let Some(text) =
            joined(fields.content).or_else(unwrapped).or_else(|| joined(fields.summary))
        {
            self.open_turn(false).0.reasoning += &text;
        }
    }

    fn add_call(&mut self, fields: CallFields) -> Result<()> {
        let namespace = fields.namespace.map(|text| text.0).filter(|text| !text.is_empty());
        let name = flat_name(namespace.as_deref(), &Text::required(fields.name, "name")?);
        let arguments = match fields.input {
            Some(Text(input)) => json!({ CUSTOM_ARGUMENT: input }).to_string(),
            None => Text::or_empty(fields.arguments),
        };
        self.open_turn(true).0.calls.push(Call {
            id: Text::or_empty(fields.call_id),
            name,
            arguments,
        });
        Ok(())
    }

    fn add_output(&mut self, fields: OutputFields, field: &str) -> Result<()> {
        let field = format!("{field}.output");
        let output = fields.output.ok_or_else(|| invalid(&field, "is missing or null."))?;
        let content = self.files.parts(pieces(output), &field)?;
        let role = Role::Tool(Text::or_empty(fields.call_id));
        self.messages.push(Message { role, name: String::new(), content });
        Ok(())
    }

    /// The turn that an assistant's item joins. After an answer, only a call stays in the same turn.
    fn open_turn(&mut self, is_call: bool) -> (&mut Turn, &mut Vec<Part>) {
        let is_open = self.messages.last().is_some_and(|last| match &last.role {
            Role::Assistant(turn) => is_call || last.content.is_empty() || !turn.calls.is_empty(),
            _ => false,
        });
        if !is_open {
            let role = Role::Assistant(Turn::default());
            self.messages.push(Message { role, name: String::new(), content: Vec::new() });
        }
        match self.messages.last_mut() {
            Some(Message { role: Role::Assistant(turn), content, .. }) => (turn, content),
            _ => unreachable!("the last message is an assistant's"),
        }
    }
}

fn pieces(content: Parts<ContentPart>) -> Vec<Piece> {
    match content {
        Parts::Text(text) => vec![Piece::Text(text)],
        Parts::List(parts) => parts.into_iter().map(|part| part.0).collect(),
    }
}

#[derive(Deserialize)]
#[serde(try_from = "Object<PartFields>")]
struct ContentPart(Piece);

#[derive(Default, Deserialize)]
#[serde(default)]
struct PartFields {
    r#type: Json,
    text: Option<Text>,
    refusal: Option<Text>,
    image_url: Option<Text>,
    filename: Option<Text>,
    file_data: Json,
}

impl TryFrom<Object<PartFields>> for ContentPart {
    type Error = anyhow::Error;

    fn try_from(Object(part): Object<PartFields>) -> Result<Self> {
        Ok(Self(match part.r#type.as_str() {
            Some("input_text" | "output_text" | "text" | "refusal") => {
                Piece::Text(part.text.or(part.refusal).context("has no `text`.")?.0)
            }
            Some("input_image") => data_url::picture(&Text::or_empty(part.image_url))?,
            Some("input_file") => {
                data_url::file(Text::or_empty(part.filename), part.file_data.as_str())?
            }
            _ => bail!(
                "is not text, an `input_image` or an `input_file`, and no other part is supported."
            ),
        }))
    }
}
