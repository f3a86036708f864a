//! Tools as the Responses API has them. To the model each is a function with one flat name.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::api::json::{Flag, List, Object, Text, read, within};
use crate::api::tools::{function, note_left_out};
use crate::text::{ToolChoice, invalid};

/// The one argument of a custom tool, which takes free text.
pub const CUSTOM_ARGUMENT: &str = "input";

/// A tool as its client knows it.
pub struct Callee {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

#[derive(Default)]
pub struct Toolset {
    pub declarations: Vec<Value>,
    /// By their flat names.
    pub callees: HashMap<String, Callee>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ToolFields {
    r#type: Option<Text>,
    name: Option<Text>,
    description: Option<Text>,
    strict: Option<Flag>,
    #[serde(rename = "parameters")]
    _parameters: Object<IgnoredAny>,
}

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

/// Whether the model is told of the tool.
pub fn is_offered(tool: &Value) -> bool {
    tool["type"].as_str().is_none_or(|kind| ["function", "custom", "namespace"].contains(&kind))
}

impl Toolset {
    pub fn read(tools: &Value, field: &str) -> Result<Self> {
        let mut toolset = Self::default();
        toolset.add_all(tools, None).map_err(|error| within(field, error))?;
        Ok(toolset)
    }

    fn add_all(&mut self, tools: &Value, namespace: Option<&str>) -> Result<()> {
        read::<List<IgnoredAny>>(tools)?;
        for (index, tool) in tools.as_array().into_iter().flatten().enumerate() {
            self.add(tool, namespace).map_err(|error| within(&format!("[{index}]"), error))?;
        }
        Ok(())
    }

    fn add(&mut self, tool: &Value, namespace: Option<&str>) -> Result<()> {
        if !is_offered(tool) {
            note_left_out(tool["type"].as_str().unwrap_or_default());
            return Ok(());
        }
        let Object(ToolFields { r#type, name, description, strict, .. }) = read(tool)?;
        let kind = Text::or_empty(r#type);
        let name = Text::required(name, "name")?;
        let description = description.map(|text| text.0);
        if kind == "namespace" {
            ensure!(namespace.is_none(), invalid("type", "must be function or custom."));
            return self.add_namespace(&name, description, &tool["tools"]);
        }
        let is_custom = kind == "custom";
        let parameters =
            if is_custom { custom_parameters(tool) } else { tool["parameters"].clone() };
        let flat = flat_name(namespace, &name);
        self.declarations.push(function(
            &flat,
            description,
            parameters,
            strict == Some(Flag(true)),
        ));
        self.callees.insert(flat, Callee { namespace: namespace.map(Into::into), name, is_custom });
        Ok(())
    }

    /// The format has no place for a namespace's description, so its first tool carries that.
    fn add_namespace(
        &mut self,
        name: &str,
        description: Option<String>,
        tools: &Value,
    ) -> Result<()> {
        let first = self.declarations.len();
        self.add_all(tools, Some(name)).map_err(|error| within("tools", error))?;
        if let (Some(tool), Some(shared)) = (self.declarations.get_mut(first), description) {
            let own = &mut tool["function"]["description"];
            *own = format!("{shared}\n\n{}", own.as_str().unwrap_or_default()).trim().into();
        }
        Ok(())
    }
}

fn custom_parameters(tool: &Value) -> Value {
    let mut input = json!({ "type": "string" });
    if let Some(grammar) = tool["format"]["definition"].as_str() {
        input["description"] = format!("It must follow this grammar:\n{grammar}").into();
    }
    json!({ "type": "object", "properties": { CUSTOM_ARGUMENT: input }, "required": [CUSTOM_ARGUMENT] })
}

fn chosen_name(tool: &Value) -> Option<String> {
    Some(flat_name(tool["namespace"].as_str(), tool["name"].as_str()?))
}

/// A list of allowed tools takes the others out of each of `toolsets`.
pub fn choice<'a>(
    choice: &Value,
    toolsets: impl Iterator<Item = &'a mut Vec<Value>>,
) -> Result<ToolChoice> {
    let refusal =
        || invalid("tool_choice", "must be auto, none, required, one function or allowed_tools.");
    match (choice.as_str(), choice["type"].as_str()) {
        _ if choice.is_null() => Ok(ToolChoice::Auto),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some("function" | "custom")) => {
            chosen_name(choice).map(ToolChoice::Named).ok_or_else(refusal)
        }
        (_, Some("allowed_tools")) => {
            let listed = choice["tools"].as_array().ok_or_else(refusal)?;
            let allowed = HashSet::<String>::from_iter(listed.iter().filter_map(chosen_name));
            let is_allowed = |name: &str| allowed.contains(name);
            for tools in toolsets {
                tools.retain(|tool| tool["function"]["name"].as_str().is_some_and(is_allowed));
            }
            Ok(if choice["mode"] == "required" { ToolChoice::Required } else { ToolChoice::Auto })
        }
        _ => Err(refusal()),
    }
}
