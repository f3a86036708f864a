//! What a reply may say next: thinking ends within its budget, and the answer follows its grammar.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use llguidance::Matcher;
use llguidance::toktrie::TokTrie;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::compile::reason;
use super::sets::Sets;
use super::{
    Codec, Conversation, Effort, Message, ResponseFormat, Role, Tokenizer, ToolChoice, Turn,
    invalid,
};

/// With a token limit, thinking leaves at least this share of it to the answer.
const ANSWER_SHARE: usize = 4;

/// What usually stands between the parts of a JSON text, the longer first.
const JOINTS: [&str; 8] = [": \"", ": ", ", \"", ", ", "{\"", " \"", "\"", "}"];
const ONLY_IN_STRINGS: &str = "~";

pub struct Guide {
    /// While the model thinks: the tokens that it may still spend on that.
    thinking: Option<usize>,
    first_control: usize,
    /// The ids that close the thinking. Once the first is chosen or forced, the rest follow.
    end_of_thinking: Vec<u32>,
    forced: VecDeque<u32>,
    matcher: Option<Matcher>,
    sets: Option<Sets>,
    tokenizer: Arc<Tokenizer>,
    source: Arc<GuideSource>,
}

/// All that a guide is built from, so that another process can build the same one.
///
/// Schemas are kept as text, which is smaller than their values and adds nothing to a message's depth.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct GuideSource {
    functions: Vec<String>,
    tool_choice: ToolChoice,
    one_call_only: bool,
    format: FormatSource,
    effort: Effort,
    begun_answer: String,
    budget: Option<usize>,
    max_new: Option<usize>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum FormatSource {
    Text,
    JsonObject,
    JsonSchema(String),
}

impl GuideSource {
    fn new(conversation: &Conversation, budget: Option<usize>, max_new: Option<usize>) -> Self {
        Self {
            functions: conversation.functions().map(Value::to_string).collect(),
            tool_choice: conversation.tool_choice.clone(),
            one_call_only: conversation.one_call_only,
            format: match &conversation.format {
                ResponseFormat::Text => FormatSource::Text,
                ResponseFormat::JsonObject => FormatSource::JsonObject,
                ResponseFormat::JsonSchema(schema) => FormatSource::JsonSchema(schema.to_string()),
            },
            effort: conversation.effort,
            begun_answer: conversation.begun_answer(),
            budget,
            max_new,
        }
    }

    /// The conversation has no finished messages, since those constrain nothing.
    fn conversation(&self) -> Result<Conversation> {
        let tool = |function: &String| Ok(json!({ "function": function.parse::<Value>()? }));
        Ok(Conversation {
            messages: vec![Message::new(Role::Assistant(Turn::default()), &self.begun_answer)],
            continues: true,
            tools: self.functions.iter().map(tool).collect::<Result<_>>()?,
            tool_choice: self.tool_choice.clone(),
            one_call_only: self.one_call_only,
            format: match &self.format {
                FormatSource::Text => ResponseFormat::Text,
                FormatSource::JsonObject => ResponseFormat::JsonObject,
                FormatSource::JsonSchema(schema) => ResponseFormat::JsonSchema(schema.parse()?),
            },
            effort: self.effort,
        })
    }
}

impl Codec {
    /// A guide as it was before its first token.
    pub fn guide_from(&self, source: &GuideSource) -> Result<Option<Guide>> {
        self.guide(&source.conversation()?, source.budget, source.max_new)
    }

    /// `None` if nothing constrains the reply.
    pub fn guide(
        &self,
        conversation: &Conversation,
        budget: Option<usize>,
        max_new: Option<usize>,
    ) -> Result<Option<Guide>> {
        let thinks = conversation.starts_by_thinking();
        let end_of_thinking = self.end_of_thinking()?;
        let (matcher, set_schemas) = self.compile(conversation)?.unzip();
        let sets = Sets::new(set_schemas.unwrap_or_default(), &self.vocabulary)?;
        let room = max_new.map_or(usize::MAX, |most| {
            (most - most / ANSWER_SHARE).saturating_sub(end_of_thinking.len())
        });
        let budget = budget.filter(|_| thinks).map(|budget| budget.min(room));
        if matcher.is_none() && budget.is_none() {
            return Ok(None);
        }
        let mut guide = Guide {
            thinking: thinks.then_some(budget.unwrap_or(usize::MAX)),
            first_control: self.vocabulary.ordinary().len(),
            end_of_thinking,
            forced: VecDeque::new(),
            matcher,
            sets,
            tokenizer: Arc::clone(&self.tokenizer),
            source: Arc::new(GuideSource::new(conversation, budget, max_new)),
        };
        for id in self.tokenizer.encode(&conversation.begun_answer())? {
            ensure!(
                guide.allows(id),
                invalid(
                    "messages",
                    "ends in a reply that does not fit the format or `tool_choice`.\nContinue it with the settings that it began with."
                )
            );
            guide.accept(id)?;
        }
        Ok(Some(guide))
    }
}

fn gave_up(error: anyhow::Error) -> anyhow::Error {
    anyhow!(
        "the schema could not be enforced any further: {}.\nSimplify the schema.",
        reason(&error)
    )
}

impl Guide {
    pub fn source(&self) -> &GuideSource {
        &self.source
    }

    /// A copy that goes its own way from here.
    pub fn fork(&self) -> Self {
        self.with_matcher(self.matcher.as_ref().map(Matcher::deep_clone))
    }

    /// A cheaper copy, which shares its lexer with this one. If either runs out of fuel, both may fail.
    pub fn branch(&self) -> Self {
        self.with_matcher(self.matcher.clone())
    }

    fn with_matcher(&self, matcher: Option<Matcher>) -> Self {
        Self {
            end_of_thinking: self.end_of_thinking.clone(),
            forced: self.forced.clone(),
            matcher,
            sets: self.sets.clone(),
            tokenizer: Arc::clone(&self.tokenizer),
            source: Arc::clone(&self.source),
            ..*self
        }
    }

    /// Sets the logits of what may not come next to minus infinity.
    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<()> {
        let mut allow = |allowed: &dyn Fn(usize) -> bool| {
            let others = logits.iter_mut().enumerate().filter(|(id, _)| !allowed(*id));
            for (_, logit) in others {
                *logit = f32::NEG_INFINITY;
            }
        };
        let close = self.end_of_thinking[0] as usize;
        match (self.forced.front(), self.thinking, &mut self.matcher) {
            (Some(&forced), ..) => allow(&|id| id == forced as usize),
            (None, Some(left), _) => {
                allow(&|id| id == close || (left > 0 && id < self.first_control))
            }
            (None, None, Some(matcher)) => {
                let mut mask = matcher.compute_mask_or_eos().map_err(gave_up)?;
                if let Some(sets) = &self.sets {
                    sets.restrict(&mut mask, matcher).map_err(gave_up)?;
                }
                allow(&|id| mask.is_allowed(id as u32));
            }
            (None, None, None) => {}
        }
        Ok(())
    }

    /// What must come next, and how many of those ids are certain. The text of the others is certain
    /// too, but the model may cut it differently.
    pub fn foregone(&mut self) -> (Vec<u32>, usize) {
        let mut ids = match self.thinking {
            Some(0) => self.end_of_thinking.clone(),
            Some(_) => return (Vec::new(), 0),
            None => self.forced.iter().copied().collect(),
        };
        let certain = ids.len();
        let bytes = self.matcher.as_mut().map(Matcher::compute_ff_bytes);
        // A control token is spelled as the mark and `[id]`.
        let bytes = bytes.unwrap_or_default();
        for (index, part) in bytes.split(|&byte| byte == TokTrie::SPECIAL_TOKEN_MARKER).enumerate()
        {
            let mut text = part.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            if index > 0 {
                let control = text.strip_prefix('[').and_then(|text| text.split_once(']'));
                let Some((Ok(id), rest)) = control.map(|(id, rest)| (id.parse::<u32>(), rest))
                else {
                    break;
                };
                ids.push(id);
                text = rest;
            }
            ids.extend(self.tokenizer.encode(text).unwrap_or_default());
        }
        (ids, certain)
    }

    /// What comes next if JSON is spaced as most models space it, on one line. Empty within a string, where
    /// nothing is usual.
    pub fn usual(&mut self) -> Vec<u32> {
        let is_answering = self.thinking.is_none() && self.forced.is_empty();
        let Some(matcher) = self.matcher.as_mut().filter(|_| is_answering) else {
            return Vec::new();
        };
        let Ok(forced) = String::from_utf8(matcher.compute_ff_bytes()) else { return Vec::new() };
        let mut allowed_with = |more: &str| {
            let ids = self.tokenizer.encode(&[&forced, more].concat()).ok()?;
            matcher.validate_tokens(&ids).is_ok_and(|count| count == ids.len()).then_some(ids)
        };
        if allowed_with(ONLY_IN_STRINGS).is_some() {
            return Vec::new();
        }
        JOINTS.into_iter().find_map(allowed_with).unwrap_or_default()
    }

    /// Whether `id` is not known to break the grammar.
    pub fn allows(&mut self, id: u32) -> bool {
        match (self.forced.front(), self.thinking, &mut self.matcher) {
            (Some(&forced), ..) => id == forced,
            (None, Some(left), _) => {
                id == self.end_of_thinking[0] || (left > 0 && (id as usize) < self.first_control)
            }
            (None, None, Some(matcher)) => {
                matcher.validate_tokens(&[id]).is_ok_and(|count| count == 1)
            }
            (None, None, None) => true,
        }
    }

    /// Advances past a chosen token other than the stop token.
    pub fn accept(&mut self, id: u32) -> Result<()> {
        match (self.forced.pop_front(), &mut self.thinking, &mut self.matcher) {
            (Some(_), ..) | (None, None, None) => {}
            (None, Some(_), _) if id == self.end_of_thinking[0] => {
                self.forced.extend(&self.end_of_thinking[1..]);
                self.thinking = None;
            }
            (None, Some(left), _) => *left -= 1,
            (None, None, Some(matcher)) => {
                matcher.consume_token(id).map_err(gave_up)?;
                if let Some(sets) = &mut self.sets {
                    sets.accept(id);
                }
            }
        }
        Ok(())
    }
}
