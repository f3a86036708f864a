//! How much a request wants the model to think.

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::json::{Deferred, Flag, IfObject, Json, Text, first_of, read_body};
use crate::text::{Effort, invalid};

/// `usual` holds unless the request names an effort.
pub fn read(body: &Value, usual: Effort) -> Result<Effort> {
    read_body::<EffortFields>(body)?.effort(usual)
}

/// The ways in which APIs and servers spell how much to think.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EffortFields {
    reasoning_effort: Option<Deferred<Text>>,
    enable_thinking: Option<Deferred<Flag>>,
    thinking: Json<Thinking>,
    reasoning: IfObject<Reasoning>,
    output_config: IfObject<Reasoning>,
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
            ("output_config.effort", self.output_config.0.effort),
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
