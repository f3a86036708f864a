//! Tools as a request declares them, chooses among them, and repeats their earlier calls.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use crate::api::json::{IfObject, Json, List, Object, Text, read};
use crate::text::{Call, ToolChoice, invalid};

/// A checked declaration. The prompt shows all of it, unknown fields included.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct Tool(Value);

#[derive(Default, Deserialize)]
#[serde(default)]
struct ToolFields {
    r#type: Option<Text>,
    function: IfObject<DeclaredFunction>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DeclaredFunction {
    name: Option<Text>,
    #[serde(rename = "parameters")]
    _parameters: Object<IgnoredAny>,
}

impl TryFrom<Value> for Tool {
    type Error = anyhow::Error;

    fn try_from(declaration: Value) -> Result<Self> {
        let IfObject(ToolFields { r#type, function }) = read(&declaration)?;
        ensure!(
            r#type.is_none_or(|kind| kind.0 == "function"),
            invalid("type", "must be function.")
        );
        Text::required(function.0.name, "function.name")?;
        Ok(Self(declaration))
    }
}

pub fn declarations(tools: List<Tool>) -> Vec<Value> {
    tools.0.into_iter().map(|tool| tool.0).collect()
}

#[derive(Deserialize)]
#[serde(try_from = "Json<ChoiceFields>")]
pub struct Choice(pub ToolChoice);

#[derive(Default, Deserialize)]
#[serde(default)]
struct ChoiceFields {
    r#type: Json,
    function: IfObject<ChosenFunction>,
}

#[derive(Default, Deserialize)]
struct ChosenFunction {
    name: Option<Text>,
}

impl TryFrom<Json<ChoiceFields>> for Choice {
    type Error = anyhow::Error;

    fn try_from(choice: Json<ChoiceFields>) -> Result<Self> {
        Ok(Self(match choice {
            Json::String(word) if word == "auto" => ToolChoice::Auto,
            Json::String(word) if word == "none" => ToolChoice::None,
            Json::String(word) if word == "required" || word == "any" => ToolChoice::Required,
            Json::Object(fields) if fields.r#type.as_str() == Some("function") => {
                ToolChoice::Named(Text::required(fields.function.0.name, "function.name")?)
            }
            _ => bail!("must be auto, none, required or one function."),
        }))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "IfObject<CallFields>")]
pub struct ToolCall(pub Call);

#[derive(Default, Deserialize)]
#[serde(default)]
struct CallFields {
    id: Option<Text>,
    function: IfObject<CalledFunction>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CalledFunction {
    name: Option<Text>,
    arguments: Json<Map<String, Value>>,
}

impl TryFrom<IfObject<CallFields>> for ToolCall {
    type Error = anyhow::Error;

    fn try_from(IfObject(call): IfObject<CallFields>) -> Result<Self> {
        let function = call.function.0;
        let arguments = match function.arguments {
            Json::String(text) => text,
            Json::Object(members) => Value::Object(members).to_string(),
            Json::Null => String::new(),
            _ => return Err(invalid("function.arguments", "must be a string.")),
        };
        let name = Text::required(function.name, "function.name")?;
        Ok(Self(Call { id: Text::or_empty(call.id), name, arguments }))
    }
}

pub fn call_json(call: &Call) -> Value {
    let function = json!({ "name": call.name, "arguments": call.arguments });
    json!({ "id": call.id, "type": "function", "function": function })
}
