//! One message of a chat request.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::tools::{Tool, ToolCall, call_json, declarations};
use crate::api::content::Piece;
use crate::api::data_url;
use crate::api::json::{Deferred, Flag, IfObject, Json, List, Object, Parts, Text, first_of, read};
use crate::text::{Message, Part, Role, Turn, invalid};

/// These would change the answer, so they may only be null or false.
const UNSUPPORTED: [&str; 3] = ["prefix", "function_call", "audio"];

/// The fields of every role. Those of another role than the message's own are ignored.
#[derive(Default, Deserialize)]
struct CommonFields {
    role: Option<Text>,
    name: Option<Text>,
    content: Option<Parts<ContentPart>>,
    #[serde(rename = "partial")]
    _partial: Option<Flag>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SystemFields {
    tools: List<Tool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AssistantFields {
    reasoning_content: Option<Text>,
    reasoning: Option<Text>,
    tool_calls: List<ToolCall>,
}

#[derive(Deserialize)]
struct ToolResultFields {
    tool_call_id: Option<Text>,
    tool: Option<Text>,
}

/// The message without its content, and that content. An error's field is a path from the message.
pub fn message(value: &Value) -> Result<(Message, Vec<Piece>)> {
    let Object(CommonFields { role, mut name, content, .. }) = read(value)?;
    for key in UNSUPPORTED {
        ensure!(
            matches!(value[key], Value::Null | Value::Bool(false)),
            invalid(key, "is not supported.")
        );
    }
    let role = match Text::required(role, "role")?.as_str() {
        "system" | "developer" => {
            let tools = declarations(read::<SystemFields>(value)?.tools);
            if tools.is_empty() { Role::System } else { Role::Tools(tools) }
        }
        "user" => Role::User,
        "assistant" => {
            let fields: AssistantFields = read(value)?;
            Role::Assistant(Turn {
                reasoning: Text::or_empty(non_empty(fields.reasoning_content).or(fields.reasoning)),
                calls: fields.tool_calls.0.into_iter().map(|call| call.0).collect(),
                own_ids: None,
            })
        }
        "tool" => {
            let fields: ToolResultFields = read(value)?;
            name = non_empty(fields.tool).or(name);
            Role::Tool(Text::or_empty(fields.tool_call_id))
        }
        _ => return Err(invalid("role", "must be system, developer, user, assistant or tool.")),
    };
    let needs_content = match &role {
        Role::Tools(_) => false,
        // Some clients leave out the empty content of a reply that ended within its thinking.
        // Null is how the API itself spells an empty reply.
        Role::Assistant(turn) => {
            turn.calls.is_empty() && turn.reasoning.is_empty() && value.get("content").is_none()
        }
        Role::System | Role::User | Role::Tool(_) => true,
    };
    ensure!(
        !needs_content || content.is_some(),
        invalid(
            "content",
            "is missing or null.\nGive the message its text under exactly that key, or \"\" if it has none."
        )
    );
    let pieces = match content {
        None => Vec::new(),
        Some(Parts::Text(text)) => vec![Piece::Text(text)],
        Some(Parts::List(parts)) => parts.into_iter().map(|part| part.0).collect(),
    };
    Ok((Message { role, name: Text::or_empty(name), content: Vec::new() }, pieces))
}

fn non_empty(text: Option<Text>) -> Option<Text> {
    text.filter(|text| !text.0.is_empty())
}

#[derive(Deserialize)]
#[serde(try_from = "Json<PartFields>")]
struct ContentPart(Piece);

#[derive(Default, Deserialize)]
#[serde(default)]
struct PartFields {
    r#type: Json,
    text: Option<Deferred<Text>>,
    refusal: Option<Deferred<Text>>,
    image_url: Json<UrlFields>,
    file: IfObject<FileFields>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FileFields {
    filename: Option<Text>,
    file_data: Json,
}

#[derive(Deserialize)]
struct UrlFields {
    #[serde(default)]
    url: Json,
}

impl TryFrom<Json<PartFields>> for ContentPart {
    type Error = anyhow::Error;

    fn try_from(part: Json<PartFields>) -> Result<Self> {
        let fields = match part {
            Json::String(text) => return Ok(Self(Piece::Text(text))),
            Json::Object(fields) => fields,
            _ => PartFields::default(),
        };
        let (key, text) = match fields.r#type.as_str() {
            Some("text" | "input_text" | "output_text") => ("text", fields.text),
            Some("refusal") => ("refusal", fields.refusal),
            Some("image_url") => return picture(fields.image_url).map(Self),
            Some("file") => {
                let FileFields { filename, file_data } = fields.file.0;
                return data_url::file(Text::or_empty(filename), file_data.as_str()).map(Self);
            }
            _ => bail!("is not text, an `image_url` or a `file`, and no other part is supported."),
        };
        let (_, text) = first_of([(key, text)])?.ok_or_else(|| invalid(key, "is missing."))?;
        Ok(Self(Piece::Text(text.0)))
    }
}

/// Some clients give the URL itself in place of the object that holds it.
fn picture(image_url: Json<UrlFields>) -> Result<Piece> {
    match image_url {
        Json::String(url) | Json::Object(UrlFields { url: Json::String(url) }) => {
            data_url::picture(&url)
        }
        _ => Err(invalid("image_url.url", "is missing or not a string.")),
    }
}

fn part_json(part: &Part) -> Value {
    match part {
        Part::Text(text) => json!({ "type": "text", "text": text }),
        Part::Picture(file) => {
            json!({ "type": "image_url", "image_url": { "url": data_url::write(file) } })
        }
    }
}

/// The message as a request would have it.
pub fn message_json(Message { role, name, content }: &Message) -> Value {
    let mut message = match role {
        Role::System => json!({ "role": "system" }),
        Role::Tools(tools) => json!({ "role": "system", "tools": tools }),
        Role::User => json!({ "role": "user" }),
        Role::Assistant(turn) => {
            json!({ "role": "assistant", "reasoning_content": turn.reasoning })
        }
        Role::Tool(id) => json!({ "role": "tool", "tool_call_id": id }),
    };
    message["content"] = match &content[..] {
        [Part::Text(only)] => only.as_str().into(),
        parts => parts.iter().map(part_json).collect(),
    };
    if !name.is_empty() {
        message["name"] = name.as_str().into();
    }
    if let Role::Assistant(Turn { calls, .. }) = role
        && !calls.is_empty()
    {
        message["tool_calls"] = calls.iter().map(call_json).collect();
    }
    message
}
