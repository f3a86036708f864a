//! From a request's body to what the engine is asked.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::json::{Text, read_body};
use super::settings::Settings;
use super::{Kind, Style, anthropic, openai, responses};
use crate::checkpoint::Config;
use crate::engine::{Generation, Mode, Sampling};
use crate::text::{Codec, Conversation, Effort, Invalid, Prompt, TooLong, invalid};

/// What a retry shares with its request.
#[derive(Clone, Copy, PartialEq)]
pub struct Identity {
    /// A hash of all that the request says about its answer.
    pub key: [u8; 32],
    /// Whether the request is greedy or seeded, so that an equal one gets an equal answer.
    pub is_deterministic: bool,
}

pub struct Asked {
    /// One for each prompt.
    pub requests: Vec<(Generation, Identity)>,
    pub streams: bool,
    pub style: Box<dyn Style>,
}

/// What is needed to read and check requests away from the engine. Any error is the request's fault.
pub struct Intake {
    pub codec: Arc<Codec>,
    pub config: Config,
    pub context: usize,
    pub most_new: usize,
    pub effort: Effort,
}

#[derive(Deserialize)]
struct TokenizeFields {
    prompt: Option<Text>,
}

impl Intake {
    pub fn read(&self, kind: Kind, body: &Value) -> Result<Asked> {
        let settings = self.settings(kind, body)?;
        let conversation = (kind != Kind::Completion).then(|| self.conversation(kind, body));
        let conversation = conversation.transpose()?;
        let conversation = conversation.as_ref();
        let prompts = match conversation {
            Some(conversation) => vec![self.render(kind, conversation)?],
            None => self.prompts(&body["prompt"], settings.choices)?,
        };
        let vocabulary = Arc::clone(&self.codec.vocabulary);
        let prompt_tokens = prompts[0].ids.len();
        let style: Box<dyn Style> = match kind {
            Kind::Chat | Kind::Completion => {
                Box::new(openai::Completion::new(kind, &settings, &prompts, vocabulary))
            }
            Kind::Response => {
                Box::new(responses::Response::new(body, &settings, prompt_tokens, vocabulary)?)
            }
            Kind::Message => {
                let thinks = conversation.is_some_and(Conversation::starts_by_thinking);
                Box::new(anthropic::Message::new(&settings, prompt_tokens, thinks, vocabulary))
            }
        };
        let mut requests = Vec::new();
        for prompt in prompts {
            let request = self.generation(prompt, &settings, conversation);
            let request = request.map_err(|error| respell(kind, error))?;
            let identity = identity(&request, &settings, conversation);
            requests.push((request, identity));
        }
        Ok(Asked { requests, streams: settings.streams, style })
    }

    /// One reply to `conversation`. `fields` are a chat request's, and set its sampling and its limits.
    pub fn reply_to(&self, conversation: &Conversation, fields: &Value) -> Result<Generation> {
        let settings = Settings { choices: 1, ..self.settings(Kind::Chat, fields)? };
        self.generation(self.render(Kind::Chat, conversation)?, &settings, Some(conversation))
    }

    fn settings(&self, kind: Kind, body: &Value) -> Result<Settings> {
        let mut settings = Settings::read(kind, body)?;
        settings.max_new = Some(settings.max_new.unwrap_or(usize::MAX).min(self.most_new));
        Ok(settings)
    }

    /// The ids of a raw `prompt`, or of the whole prompt of a request of this kind.
    pub fn tokenize(&self, kind: Kind, body: &Value) -> Result<Vec<u32>> {
        if kind == Kind::Chat
            && let Some(Text(text)) = read_body::<TokenizeFields>(body)?.prompt
        {
            return self.codec.encode_raw(&text, self.context);
        }
        Ok(self.render(kind, &self.conversation(kind, body)?)?.ids)
    }

    fn conversation(&self, kind: Kind, body: &Value) -> Result<Conversation> {
        let conversation = match kind {
            Kind::Chat | Kind::Completion => openai::conversation(body, self.effort)?,
            Kind::Response => responses::conversation(body, self.effort)?,
            Kind::Message => anthropic::conversation(body, self.effort)?,
        };
        ensure!(!conversation.messages.is_empty(), invalid("messages", "is missing or empty."));
        Ok(conversation)
    }

    fn render(&self, kind: Kind, conversation: &Conversation) -> Result<Prompt> {
        self.codec.render(conversation, self.context).map_err(|error| respell(kind, error))
    }

    fn generation(
        &self,
        prompt: Prompt,
        settings: &Settings,
        conversation: Option<&Conversation>,
    ) -> Result<Generation> {
        let mode = |it: &Conversation| Mode::Chat { thinking: it.starts_by_thinking() };
        let mut request = Generation {
            prompt,
            mode: conversation.map_or(Mode::Raw, mode),
            max_new: settings.max_new,
            more_choices: settings.choices - 1,
            sampling: settings.sampling.clone(),
            stops: settings.stops.clone(),
            prompt_scores: settings.scores.filter(|_| settings.echo),
            scores: settings.scores,
            ..Generation::default()
        };
        let name_field = |error: anyhow::Error| {
            if error.is::<Invalid>() || error.is::<TooLong>() {
                error
            } else {
                invalid("prompt", format!("cannot be used: {error}"))
            }
        };
        request.check(&self.config, self.context).map_err(name_field)?;
        if let Some(conversation) = conversation {
            request.guide =
                self.codec.guide(conversation, settings.thinking_budget, settings.max_new)?;
        }
        Ok(request)
    }
}

/// The layers below name a field as a chat request does.
fn respell(kind: Kind, mut error: anyhow::Error) -> anyhow::Error {
    if let Some(Invalid { field, .. }) = error.downcast_mut() {
        let own = match (kind, field.as_str()) {
            (Kind::Response, "messages") => "input",
            (Kind::Response, "response_format") => "text.format",
            (Kind::Message, "response_format") => "output_config.format",
            (Kind::Message, "stop") => "stop_sequences",
            (_, same) => same,
        };
        *field = own.into();
    }
    error
}

fn identity(
    request: &Generation,
    settings: &Settings,
    conversation: Option<&Conversation>,
) -> Identity {
    let &Settings { max_new, choices, scores, echo, thinking_budget, is_deterministic, .. } =
        settings;
    // A seed that we have drawn is no part of the request.
    let seed = if is_deterministic { settings.sampling.seed } else { 0 };
    let sampling = Sampling { seed, ..settings.sampling.clone() };
    // All else that shapes the guide is in the prompt.
    let calls = conversation.map(|it| (&it.tool_choice, it.one_call_only));
    let stops = &settings.stops;
    let shape =
        (request.mode, max_new, choices, sampling, stops, scores, echo, thinking_budget, calls);
    let hash =
        Sha256::new_with_prefix(format!("{shape:?}"))
            .chain_update(bytemuck::cast_slice::<_, u8>(&request.prompt.keys()));
    Identity { key: hash.finalize().into(), is_deterministic }
}
