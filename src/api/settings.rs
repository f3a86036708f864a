//! The fields that all kinds of request have: limits, sampling and the form of the reply.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Kind;
use super::json::{
    Count, Deferred, Flag, IfObject, Integer, Json, JsonArray, List, Number, Object, Text,
    first_of, read_body,
};
use crate::engine::{Sampling, fresh_seed};
use crate::text::invalid;

pub const MOST_CHOICES: usize = 128;
const MOST_LOGPROBS: usize = 20;
const LONGEST_MODEL_BYTES: usize = 256;

/// What a request asks for besides its prompt, with the spellings and defaults resolved.
pub struct Settings {
    pub model: Option<String>,
    pub streams: bool,
    pub includes_usage: bool,
    pub echo: bool,
    pub choices: usize,
    pub max_new: Option<usize>,
    pub thinking_budget: Option<usize>,
    pub stops: Vec<String>,
    /// How many of the likeliest tokens to report at each position, if scores are wanted.
    pub scores: Option<usize>,
    pub sampling: Sampling,
    /// Whether the request is greedy or seeded, so that an equal one gets an equal answer.
    pub is_deterministic: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReplyFields {
    model: Option<Text>,
    stream: Option<Flag>,
    stream_options: Object<StreamOptions>,
    echo: Option<Flag>,
    n: Option<Count<1, MOST_CHOICES>>,
    best_of: Option<Count<1>>,
    max_completion_tokens: Option<Deferred<Integer>>,
    max_tokens: Option<Deferred<Integer>>,
    max_output_tokens: Option<Deferred<Integer>>,
    thinking_budget: Option<Deferred<Count<0>>>,
    thinking_token_budget: Option<Deferred<Count<0>>>,
    thinking: IfObject<ThinkingBudget>,
    reasoning: IfObject<ReasoningBudget>,
    stop: Option<Stops>,
    /// A flag, or in a completion request a count.
    logprobs: Option<Json>,
    top_logprobs: Option<Count<0, MOST_LOGPROBS>>,
}

#[derive(Deserialize)]
struct StopSequences {
    stop_sequences: Option<Stops>,
}

#[derive(Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<Flag>,
}

#[derive(Default, Deserialize)]
struct ThinkingBudget {
    budget_tokens: Option<Deferred<Count<0>>>,
}

#[derive(Default, Deserialize)]
struct ReasoningBudget {
    max_tokens: Option<Deferred<Count<0>>>,
}

impl Settings {
    pub fn read(kind: Kind, body: &Value) -> Result<Self> {
        refuse_unsupported(body, kind)?;
        let fields: ReplyFields = read_body(body)?;
        let limit = first_of([
            ("max_output_tokens", fields.max_output_tokens.filter(|_| kind == Kind::Response)),
            ("max_completion_tokens", fields.max_completion_tokens),
            ("max_tokens", fields.max_tokens),
        ])?;
        // A completion with no new tokens still scores its prompt.
        let fewest_new = usize::from(kind != Kind::Completion);
        let max_new = match limit {
            Some((field, limit)) => limit.limit(fewest_new).map_err(|why| invalid(field, why))?,
            None => None,
        };
        let thinking_budget = first_of([
            ("thinking_budget", fields.thinking_budget),
            ("thinking_token_budget", fields.thinking_token_budget),
            ("thinking.budget_tokens", fields.thinking.0.budget_tokens),
            ("reasoning.max_tokens", fields.reasoning.0.max_tokens),
        ])?;
        let choices = fields.n.map_or(1, |n| n.0);
        ensure!(
            fields.best_of.is_none_or(|best_of| best_of.0 == choices),
            invalid("best_of", "is not supported.")
        );
        let stops = match kind {
            Kind::Message => read_body::<StopSequences>(body)?.stop_sequences.or(fields.stop),
            _ => fields.stop,
        };
        let top = fields.top_logprobs.map_or(0, |top| top.0);
        let mut included = body["include"].as_array().into_iter().flatten();
        let scores = match kind {
            Kind::Response => {
                included.any(|name| name == "message.output_text.logprobs").then_some(top)
            }
            _ => scores(kind, fields.logprobs, top)?,
        };
        let sampling: SamplingFields = read_body(body)?;
        let has_seed = sampling.seed.is_some();
        let sampling = sampling.resolve()?;
        Ok(Self {
            model: fields.model.map(|name| name.0).filter(|name| name.len() <= LONGEST_MODEL_BYTES),
            streams: fields.stream == Some(Flag(true)),
            includes_usage: fields.stream_options.0.include_usage == Some(Flag(true)),
            echo: fields.echo == Some(Flag(true)),
            choices,
            max_new,
            thinking_budget: thinking_budget.map(|(_, budget)| budget.0),
            stops: stops.map(|stops| stops.0).unwrap_or_default(),
            scores,
            is_deterministic: sampling.temperature == 0.0 || has_seed,
            sampling,
        })
    }
}

fn scores(kind: Kind, logprobs: Option<Json>, top: usize) -> Result<Option<usize>> {
    let name_field = |message| invalid("logprobs", message);
    if kind == Kind::Completion && !matches!(logprobs, Some(Json::Bool(_))) {
        let count = logprobs.map(Count::<0, MOST_LOGPROBS>::try_from).transpose();
        return Ok(count.map_err(name_field)?.map(|count| count.0));
    }
    let flag = logprobs.map(Flag::try_from).transpose().map_err(name_field)?;
    let is_wanted = flag == Some(Flag(true));
    ensure!(is_wanted || top == 0, invalid("top_logprobs", "needs `logprobs` to be true."));
    Ok(is_wanted.then_some(top))
}

#[derive(Deserialize)]
#[serde(try_from = "JsonArray<Option<Text>>")]
struct Stops(Vec<String>);

impl TryFrom<JsonArray<Option<Text>>> for Stops {
    type Error = &'static str;

    fn try_from(stop: JsonArray<Option<Text>>) -> Result<Self, Self::Error> {
        Ok(Self(match stop {
            Json::String(only) => vec![only],
            several => List::try_from(several)?.0.into_iter().map(Text::or_empty).collect(),
        }))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SamplingFields {
    temperature: Option<Number>,
    top_k: Option<Integer>,
    top_p: Option<Number>,
    min_p: Option<Number>,
    presence_penalty: Option<Number>,
    frequency_penalty: Option<Number>,
    repetition_penalty: Option<Deferred<Number>>,
    repeat_penalty: Option<Deferred<Number>>,
    logit_bias: Object<Map<String, Value>>,
    seed: Option<Integer>,
}

impl SamplingFields {
    fn resolve(self) -> Result<Sampling> {
        let usual = Sampling::default();
        let or = |given: Option<Number>, usual| given.map_or(usual, |number| number.0);
        let temperature = or(self.temperature, usual.temperature);
        let top_k = match self.top_k {
            Some(top_k) => top_k.limit(0).map_err(|why| invalid("top_k", why))?.unwrap_or(0),
            None => usual.top_k,
        };
        let repetition_penalty = first_of([
            ("repetition_penalty", self.repetition_penalty),
            ("repeat_penalty", self.repeat_penalty),
        ])?;
        let repetition_penalty = repetition_penalty.map(|(_, penalty)| penalty);
        let bias = |(id, bias): (&String, &Value)| {
            let parsed = id.parse().ok().zip(bias.as_f64().map(|bias| bias as f32));
            parsed.ok_or_else(|| invalid("logit_bias", "must map token ids to numbers."))
        };
        let seed = self.seed.map_or_else(fresh_seed, |seed| seed.0 as u64);
        Ok(Sampling {
            temperature,
            top_k,
            top_p: or(self.top_p, usual.top_p),
            min_p: or(self.min_p, usual.min_p),
            presence_penalty: or(self.presence_penalty, usual.presence_penalty),
            frequency_penalty: or(self.frequency_penalty, usual.frequency_penalty),
            repetition_penalty: or(repetition_penalty, usual.repetition_penalty),
            logit_bias: self.logit_bias.0.iter().map(bias).collect::<Result<_>>()?,
            seed: if temperature == 0.0 { usual.seed } else { seed },
        })
    }
}

/// Fields of OpenAI's and of other servers that would change the answer, and that we do not act on.
/// Each is accepted only when empty, or with the value that changes nothing.
fn unsupported() -> Value {
    json!({
        "suffix": null, "audio": null, "modalities": ["text"], "web_search_options": null,
        "functions": null, "function_call": "none", "verbosity": "medium",
        "min_tokens": 0, "ignore_eos": false, "stop_token_ids": null, "bad_words": null,
        "allowed_token_ids": null, "include_stop_str_in_output": false, "truncate_prompt_tokens": null,
        "chat_template": null,
        "documents": null, "prompt_logprobs": null, "use_beam_search": false, "length_penalty": 1,
        "guided_json": null, "guided_regex": null, "guided_choice": null, "guided_grammar": null,
        "structured_outputs": null, "grammar": null, "json_schema": null,
        "typical_p": 1, "tfs_z": 1, "top_a": 0, "mirostat": 0, "dry_multiplier": 0, "xtc_probability": 0,
    })
}

fn refuse_unsupported(body: &Value, kind: Kind) -> Result<()> {
    let of_this_kind = match kind {
        Kind::Chat => json!({ "echo": false }),
        Kind::Completion => json!({
            "tools": null, "response_format": { "type": "text" },
            "continue_final_message": false, "add_generation_prompt": true,
        }),
        Kind::Response => json!({
            "echo": false, "n": 1, "response_format": null, "messages": null,
            "background": false, "conversation": null, "prompt": null,
        }),
        Kind::Message => {
            json!({ "echo": false, "n": 1, "response_format": null, "logprobs": false })
        }
    };
    let unsupported = unsupported();
    for (key, harmless) in
        [&unsupported, &of_this_kind].into_iter().filter_map(Value::as_object).flatten()
    {
        let value = &body[key];
        let is_empty = value.is_null() || *value == "" || *value == json!([]);
        let is_harmless =
            value == harmless || (value.is_number() && value.as_f64() == harmless.as_f64());
        ensure!(
            is_empty || is_harmless,
            invalid(
                key,
                "is not supported here, and ignoring it would change the answer.\nLeave it out."
            )
        );
    }
    Ok(())
}
