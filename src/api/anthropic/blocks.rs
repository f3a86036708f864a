//! The blocks of a message's content.

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;

use crate::api::content::Piece;
use crate::api::data_url;
use crate::api::json::{Json, JsonArray, Object, Parts, Text};
use crate::pictures::PictureFile;
use crate::text::{Call, invalid, spaced_json};

#[derive(Deserialize)]
#[serde(try_from = "Object<BlockFields>")]
pub enum Block {
    Piece(Piece),
    /// A document that is made of blocks, or a search result.
    Group(Vec<Block>),
    Thinking(String),
    Call(Call),
    Result {
        id: String,
        content: Vec<Block>,
    },
    /// The name of a deferred tool that the model may call from here on.
    ToolReference(String),
}

pub fn blocks(content: Parts<Block>) -> Vec<Block> {
    match content {
        Parts::Text(text) => vec![Block::Piece(Piece::Text(text))],
        Parts::List(blocks) => blocks,
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BlockFields {
    r#type: Json,
    text: Option<Text>,
    thinking: Option<Text>,
    id: Option<Text>,
    name: Option<Text>,
    input: Value,
    tool_use_id: Option<Text>,
    tool_name: Option<Text>,
    content: JsonArray<Block>,
    /// An object, or a search result's address.
    source: Json<SourceFields>,
    title: Option<Text>,
    context: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SourceFields {
    r#type: Json,
    data: Option<Text>,
    content: Option<Parts<Block>>,
}

fn text(text: String) -> Block {
    Block::Piece(Piece::Text(text))
}

impl TryFrom<Object<BlockFields>> for Block {
    type Error = anyhow::Error;

    fn try_from(Object(block): Object<BlockFields>) -> Result<Self> {
        Ok(match block.r#type.as_str() {
            Some("text") => text(block.text.context("has no `text`.")?.0),
            // What another server has redacted cannot be read.
            Some("thinking" | "redacted_thinking") => {
                Self::Thinking(Text::or_empty(block.thinking))
            }
            Some("image") => {
                let bytes = bytes(source(block.source))?.into();
                Self::Piece(Piece::Picture(PictureFile { name: String::new(), bytes }))
            }
            Some("document") => document(block)?,
            Some("search_result") => {
                let source = block.source.as_str().unwrap_or_default();
                let heading = text(format!("{} ({source})\n", Text::or_empty(block.title)));
                Self::Group([heading].into_iter().chain(inner(block.content)?).collect())
            }
            Some("tool_use") => Self::Call(Call {
                id: Text::or_empty(block.id),
                name: Text::required(block.name, "name")?,
                arguments: if block.input.is_null() {
                    String::new()
                } else {
                    spaced_json(&block.input)
                },
            }),
            Some("tool_result") => Self::Result {
                id: Text::or_empty(block.tool_use_id),
                content: inner(block.content)?,
            },
            Some("tool_reference") => {
                Self::ToolReference(Text::required(block.tool_name, "tool_name")?)
            }
            _ => bail!(
                "is of a type that is not supported.\nSend text, images, documents, thinking, and uses of tools with their results."
            ),
        })
    }
}

fn inner(content: JsonArray<Block>) -> Result<Vec<Block>> {
    match content {
        Json::Null => Ok(Vec::new()),
        other => Parts::try_from(other).map(blocks).map_err(|message| invalid("content", message)),
    }
}

fn source(source: Json<SourceFields>) -> SourceFields {
    if let Json::Object(fields) = source { fields } else { SourceFields::default() }
}

fn bytes(source: SourceFields) -> Result<Vec<u8>> {
    match (source.r#type.as_str(), source.data) {
        (Some("text"), Some(Text(text))) => Ok(text.into_bytes()),
        (Some("base64"), Some(Text(encoded))) => {
            data_url::decode(&encoded).ok_or_else(|| invalid("source.data", "is not valid base64."))
        }
        _ => Err(invalid(
            "source",
            "has no `data`, and millrace fetches nothing.\nSend the file itself, with the type base64.",
        )),
    }
}

fn document(block: BlockFields) -> Result<Block> {
    let mut source = source(block.source);
    let name = Text::or_empty(block.title);
    let mut group = Vec::from_iter(block.context.map(|context| text(format!("{}\n", context.0))));
    match source.content.take() {
        Some(content) => {
            group.extend((!name.is_empty()).then(|| text(format!("{name}\n"))));
            group.extend(blocks(content));
        }
        None => group.push(Block::Piece(Piece::File { name, bytes: bytes(source)? })),
    }
    Ok(Block::Group(group))
}
