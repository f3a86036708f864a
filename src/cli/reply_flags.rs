//! The flags that shape a reply, for `run` and `chat`.

use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::engine::{Generation, Mode, Sampling, fresh_seed};
use crate::text::{Codec, Conversation, Effort};

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Reply")]
pub struct ReplyFlags {
    /// The most tokens to generate [default: until a stop token; 1024 with --demo]
    #[arg(long, value_name = "N")]
    pub max_new: Option<usize>,
    /// In a chat: the system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// In a chat: how much to think [default: $K3_REASONING_EFFORT, else max]
    #[arg(long, value_name = "EFFORT", alias = "effort")]
    pub reasoning_effort: Option<Effort>,
    /// In a chat: end the thinking after this many tokens, and leave a quarter of --max-new to the answer
    #[arg(long, value_name = "N")]
    pub thinking_budget: Option<usize>,
    /// 0 is greedy; Moonshot uses 1 with --top-p 0.95
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f32,
    /// Sample from the likeliest tokens that make up this share
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,
    /// Sample from this many tokens; 0 is all
    #[arg(long, value_name = "N", default_value_t = 0)]
    top_k: usize,
    /// Leave out tokens less likely than this share of the likeliest
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    min_p: f32,
    /// The same seed gives the same reply [default: a new one each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Taken off the logit of each token that the reply already has
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// The same, for each time that it has it
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// Scales down the logits of tokens in the prompt or the reply
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    repetition_penalty: f32,
    /// Add to a token's logit, such as 17374=-100; repeatable
    #[arg(long, value_name = "ID=BIAS", value_parser = parse_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// End the answer before this text; repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
}

/// The flags that a chat can change as it goes.
pub const SETTINGS: [&str; 9] = [
    "temperature",
    "top-p",
    "top-k",
    "min-p",
    "seed",
    "max-new",
    "presence-penalty",
    "frequency-penalty",
    "repetition-penalty",
];

/// So small a model may lose its way, and never reach a stop token.
const DEMO_MAX_NEW: usize = 1024;

fn parse_bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parsed = text.split_once('=').and_then(|(id, bias)| id.parse().ok().zip(bias.parse().ok()));
    parsed.ok_or("expected a token id, `=` and a number, such as 17374=-100")
}

/// The effort that deltafin's variables name, for a command whose flags name none.
pub fn usual_effort() -> Result<Effort> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    if variable("K3_CHAT_THINKING").is_some_and(|value| value == "0") {
        return Ok(Effort::None);
    }
    let Some(name) = variable("K3_REASONING_EFFORT") else { return Ok(Effort::default()) };
    Effort::parse(&name).ok_or_else(|| {
        anyhow::anyhow!("K3_REASONING_EFFORT is {name}.\nUse none, low, high or max.")
    })
}

impl ReplyFlags {
    pub fn effort(&self) -> Result<Effort> {
        self.reasoning_effort.map_or_else(usual_effort, Ok)
    }

    /// `off` takes a seed or a limit away. The result may still be out of range.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        fn number<T: FromStr>(text: &str) -> Result<T> {
            text.parse().ok().with_context(|| {
                format!(
                    "\"{text}\" is not a number that this setting takes.\nTry /set temperature 0.7."
                )
            })
        }
        let is_off = text == "off";
        match name.trim_start_matches('-').replace('_', "-").as_str() {
            "temperature" => self.temperature = number(text)?,
            "top-p" => self.top_p = number(text)?,
            "top-k" => self.top_k = number(text)?,
            "min-p" => self.min_p = number(text)?,
            "seed" => self.seed = (!is_off).then(|| number(text)).transpose()?,
            "max-new" => self.max_new = (!is_off).then(|| number(text)).transpose()?,
            "presence-penalty" => self.presence_penalty = number(text)?,
            "frequency-penalty" => self.frequency_penalty = number(text)?,
            "repetition-penalty" => self.repetition_penalty = number(text)?,
            _ => bail!("there is no setting \"{name}\".\nUse one of: {}.", SETTINGS.join(", ")),
        }
        Ok(())
    }

    /// Each of [`SETTINGS`] with its value.
    pub fn describe(&self) -> String {
        let or_off = |value: Option<String>| value.unwrap_or_else(|| "off".into());
        let values = [
            self.temperature.to_string(),
            self.top_p.to_string(),
            self.top_k.to_string(),
            self.min_p.to_string(),
            or_off(self.seed.map(|seed| seed.to_string())),
            or_off(self.max_new.map(|most| most.to_string())),
            self.presence_penalty.to_string(),
            self.frequency_penalty.to_string(),
            self.repetition_penalty.to_string(),
        ];
        Vec::from_iter(SETTINGS.iter().zip(values).map(|(name, value)| format!("{name} {value}")))
            .join(", ")
    }

    /// A raw request without its prompt.
    pub fn request(&self, is_demo: bool) -> Generation {
        let sampling = Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            repetition_penalty: self.repetition_penalty,
            logit_bias: self.logit_bias.iter().copied().collect(),
            seed: self.seed.unwrap_or_else(fresh_seed),
        };
        let max_new = self.max_new.or(is_demo.then_some(DEMO_MAX_NEW));
        Generation {
            max_new,
            sampling,
            stops: self.stop.clone(),
            supersedes: true,
            ..Generation::default()
        }
    }

    pub fn chat_request(
        &self,
        is_demo: bool,
        codec: &Codec,
        conversation: &Conversation,
        context: usize,
    ) -> Result<Generation> {
        let request = self.request(is_demo);
        Ok(Generation {
            prompt: codec.render(conversation, context)?,
            mode: Mode::Chat { thinking: conversation.starts_by_thinking() },
            guide: codec.guide(conversation, self.thinking_budget, request.max_new)?,
            ..request
        })
    }
}
