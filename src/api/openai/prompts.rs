//! The `prompt` of a completion request: text or token ids, or a list of either.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::api::Intake;
use crate::api::json::{Integer, Json, JsonArray, read, within};
use crate::api::settings::MOST_CHOICES;
use crate::text::{Prompt, TooLong, invalid};

#[derive(Deserialize)]
#[serde(try_from = "JsonArray<TokenId>")]
enum RawPrompt {
    Text(String),
    Ids(Vec<TokenId>),
}

impl TryFrom<JsonArray<TokenId>> for RawPrompt {
    type Error = &'static str;

    fn try_from(prompt: JsonArray<TokenId>) -> Result<Self, Self::Error> {
        match prompt {
            Json::String(text) => Ok(Self::Text(text)),
            Json::Array(ids) => Ok(Self::Ids(ids)),
            _ => Err("must be a string, an array of token ids, or an array of those."),
        }
    }
}

/// An id that has not yet been checked against the vocabulary.
#[derive(Deserialize)]
#[serde(try_from = "Option<Integer>")]
struct TokenId(Integer);

impl TryFrom<Option<Integer>> for TokenId {
    type Error = &'static str;

    fn try_from(id: Option<Integer>) -> Result<Self, Self::Error> {
        id.map(Self).ok_or("is null.")
    }
}

impl Intake {
    /// The prompts together must fit the context.
    pub(in crate::api) fn prompts(&self, prompt: &Value, choices: usize) -> Result<Vec<Prompt>> {
        let is_list = prompt.get(0).is_some_and(|first| !first.is_number());
        let list = prompt.as_array().filter(|_| is_list);
        let values = list.map_or(std::slice::from_ref(prompt), Vec::as_slice);
        ensure!(
            values.len() <= MOST_CHOICES / choices,
            invalid("prompt", format!("times `n` is past the limit of {MOST_CHOICES} choices."))
        );
        let mut prompts = Vec::new();
        let mut tokens = 0;
        for (index, value) in values.iter().enumerate() {
            let field = if is_list { format!("prompt[{index}]") } else { "prompt".into() };
            let ids = match read(value).map_err(|error| within(&field, error))? {
                RawPrompt::Text(text) => self.codec.encode_raw(&text, self.context)?,
                RawPrompt::Ids(ids) => self.check_ids(&ids, &field)?,
            };
            tokens += ids.len();
            ensure!(
                tokens <= self.context,
                TooLong { tokens, at_least: false, context: self.context }
            );
            prompts.push(Prompt::raw(ids));
        }
        Ok(prompts)
    }

    fn check_ids(&self, ids: &[TokenId], field: &str) -> Result<Vec<u32>> {
        let check = |(index, id): (usize, &TokenId)| {
            let id = id.0.count(0, self.config.vocab_size - 1);
            id.map(|id| id as u32).map_err(|message| invalid(format!("{field}[{index}]"), message))
        };
        ids.iter().enumerate().map(check).collect()
    }
}
