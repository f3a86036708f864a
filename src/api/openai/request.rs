//! From a request's body to what the engine is asked.

use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::chat::conversation;
use super::json::{Text, read_body};
use super::reply::Style;
use super::settings::Settings;
use crate::checkpoint::Config;
use crate::engine::{Generation, Mode};
use crate::text::{Codec, Conversation, Effort, Invalid, Prompt, TooLong, invalid};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Completion,
}

impl Kind {
    pub fn of_url(url: &str) -> Option<Self> {
        match url.strip_prefix("/v1").unwrap_or(url) {
            "/chat/completions" => Some(Self::Chat),
            "/completions" => Some(Self::Completion),
            _ => None,
        }
    }
}

pub struct Asked {
    /// One for each prompt, with a key that equal requests share if their answer is certain to be equal.
    pub requests: Vec<(Generation, Option<[u8; 32]>)>,
    pub style: Style,
}

/// What is needed to read and check requests away from the engine.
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
    /// Any error is the request's fault.
    pub fn read(&self, kind: Kind, body: &Value) -> Result<Asked> {
        let mut settings = Settings::read(kind, body)?;
        settings.max_new = Some(settings.max_new.unwrap_or(usize::MAX).min(self.most_new));
        let conversation = (kind == Kind::Chat).then(|| self.conversation(body)).transpose()?;
        let conversation = conversation.as_ref();
        let prompts = match conversation {
            Some(conversation) => vec![self.codec.render(conversation, self.context)?],
            None => self.prompts(&body["prompt"], settings.choices)?,
        };
        let style = Style {
            kind,
            model: settings.model.clone(),
            streams: settings.streams,
            includes_usage: settings.includes_usage,
            echo: settings.echo,
            has_logprobs: settings.scores.is_some(),
            choices: settings.choices,
            prompts: prompts.iter().map(|prompt| prompt.ids.clone()).collect(),
            vocabulary: Arc::clone(&self.codec.vocabulary),
        };
        let mut requests = Vec::new();
        for prompt in prompts {
            let request = self.generation(prompt, &settings, conversation)?;
            let key = memo_key(&request, &settings, conversation);
            requests.push((request, key));
        }
        Ok(Asked { requests, style })
    }

    /// The ids of a raw `prompt`, or of a chat request's whole prompt.
    pub fn tokenize(&self, body: &Value) -> Result<Vec<u32>> {
        match read_body::<TokenizeFields>(body)?.prompt {
            Some(Text(text)) => self.codec.encode_raw(&text, self.context),
            None => Ok(self.codec.render(&self.conversation(body)?, self.context)?.ids),
        }
    }

    fn conversation(&self, body: &Value) -> Result<Conversation> {
        let conversation = conversation(body, self.effort)?;
        ensure!(!conversation.messages.is_empty(), invalid("messages", "is missing or empty."));
        Ok(conversation)
    }

    fn generation(
        &self,
        prompt: Prompt,
        settings: &Settings,
        conversation: Option<&Conversation>,
    ) -> Result<Generation> {
        let mut request = Generation {
            prompt,
            mode: conversation.map_or(Mode::Raw, |it| Mode::Chat { thinking: it.effort.thinks() }),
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

/// A hash of all that shapes the answer. `None` if chance shapes it too.
fn memo_key(
    request: &Generation,
    settings: &Settings,
    conversation: Option<&Conversation>,
) -> Option<[u8; 32]> {
    if !settings.is_deterministic {
        return None;
    }
    let Settings { max_new, choices, sampling, stops, scores, echo, thinking_budget, .. } =
        settings;
    // All else that shapes the guide is in the prompt.
    let calls = conversation.map(|it| (&it.tool_choice, it.one_call_only));
    let shape =
        (request.mode, max_new, choices, sampling, stops, scores, echo, thinking_budget, calls);
    let hash =
        Sha256::new_with_prefix(format!("{shape:?}"))
            .chain_update(bytemuck::cast_slice::<_, u8>(&request.prompt.keys()));
    Some(hash.finalize().into())
}
