//! Tools in the one form that the prompt shows, whichever API has declared them.

use std::collections::BTreeSet;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::text::{Conversation, ResponseFormat, ToolChoice, invalid};

/// The limit on all tools together, and on a response format.
const LARGEST_SCHEMA_BYTES: usize = 1 << 20;
const MOST_TOOLS: usize = 256;
const MOST_NOTED_KINDS: usize = 64;

/// A function as a chat request declares it. What is absent, or a default, is not shown.
pub fn function(
    name: &str,
    description: Option<String>,
    parameters: Value,
    is_strict: bool,
) -> Value {
    let mut function = json!({ "name": name });
    if let Some(description) = description {
        function["description"] = description.into();
    }
    if !parameters.is_null() {
        function["parameters"] = parameters;
    }
    if is_strict {
        function["strict"] = true.into();
    }
    json!({ "type": "function", "function": function })
}

/// Notes each kind once, since an agent declares its tools with every request.
pub fn note_left_out(kind: &str) {
    static NOTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_plain = |it: &char| it.is_ascii_alphanumeric() || *it == '_';
    let kind = String::from_iter(kind.chars().filter(is_plain).take(60));
    let mut noted = NOTED.lock().expect("no holder panics");
    if noted.len() < MOST_NOTED_KINDS && noted.insert(kind.clone()) {
        tracing::warn!(
            "tools of type {kind} are left out, since they need a hosted service or its models"
        );
    }
}

pub fn check(conversation: &Conversation) -> Result<()> {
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

pub fn check_schema(schema: &Value, field: &str) -> Result<()> {
    ensure!(schema.is_object(), invalid(field, "must be an object."));
    ensure!(
        schema.to_string().len() <= LARGEST_SCHEMA_BYTES,
        invalid(field, "is past the limit of 1 MiB.")
    );
    Ok(())
}

/// A format that has its `schema` beside its `type`. `field` is the path to it.
pub fn flat_format(format: &Value, field: &str) -> Result<ResponseFormat> {
    match format["type"].as_str() {
        None if format.is_null() => Ok(ResponseFormat::Text),
        Some("text") => Ok(ResponseFormat::Text),
        Some("json_object") => Ok(ResponseFormat::JsonObject),
        Some("json_schema") => {
            check_schema(&format["schema"], &format!("{field}.schema"))?;
            Ok(ResponseFormat::JsonSchema(format["schema"].clone()))
        }
        _ => Err(invalid(format!("{field}.type"), "must be text, json_object or json_schema.")),
    }
}
