//! What comes back from the engine.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::Totals;
use super::logits::Score;
use crate::text::{Call, Delta};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Finish {
    StopToken,
    StopString,
    MaxNew,
    ContextFull,
    Interrupted,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Token {
    pub id: u32,
    pub score: Option<Score>,
    pub is_reasoning: bool,
    pub is_content: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub finish: Finish,
    /// The hash of the little-endian logits from which each token was chosen.
    pub logits_sha256: [u8; 32],
}

/// A step of one choice.
#[derive(Clone, Debug)]
pub struct Output {
    pub choice: usize,
    pub token: Option<Token>,
    pub deltas: Vec<Delta>,
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Drafts {
    pub proposed: usize,
    pub accepted: usize,
}

impl Drafts {
    pub fn add(&mut self, more: Self) {
        self.proposed += more.proposed;
        self.accepted += more.accepted;
    }
}

/// A task is over when each choice has had its end, or each text its scores, or with `Failed` or `Refused`.
#[derive(Clone, Debug)]
pub enum Event {
    /// `cached` tokens needed no processing, and the share `done` of the others has had it.
    Prompt {
        cached: usize,
        done: f64,
    },
    /// The share `done` of the prompt's picture with this number has been through the tower.
    Picture {
        number: usize,
        done: f64,
    },
    PromptScore(Score),
    /// A pass has checked drafts of one choice. Its tokens follow: the accepted ones and one more.
    Checked(Drafts),
    Output(Output),
    /// Each label's log-probability after the text at this place. `None` if memory has no room for it.
    Scored {
        text: usize,
        logprobs: Option<Vec<f32>>,
    },
    /// A pass that the task was in has ended, and its results follow. All tasks in it hear the same.
    Pass {
        number: u64,
        cost: Box<Totals>,
    },
    /// The engine is at fault.
    Failed(String),
    /// The task is at fault, and would fail again.
    Refused(String),
}

impl Event {
    pub fn may_be_last(&self) -> bool {
        match self {
            Self::Output(output) => output.end.is_some(),
            Self::Scored { .. } | Self::Failed(_) | Self::Refused(_) => true,
            Self::Prompt { .. }
            | Self::Picture { .. }
            | Self::PromptScore(_)
            | Self::Checked(_)
            | Self::Pass { .. } => false,
        }
    }
}

/// One choice, as far as it has come.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// The tokens include the stop token, if one came.
    pub tokens: Vec<Token>,
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
    pub end: Option<End>,
}

impl Answer {
    pub fn ids(&self) -> Vec<u32> {
        self.tokens.iter().map(|token| token.id).collect()
    }
}

/// A generation's events, added up.
#[derive(Clone, Debug)]
pub struct Reply {
    pub cached_tokens: usize,
    pub drafts: Drafts,
    pub prompt_scores: Vec<Score>,
    pub answers: Vec<Answer>,
}

impl Reply {
    pub fn new(choices: usize) -> Self {
        Self {
            cached_tokens: 0,
            drafts: Drafts::default(),
            prompt_scores: Vec::new(),
            answers: vec![Answer::default(); choices],
        }
    }

    pub fn is_complete(&self) -> bool {
        self.answers.iter().all(|answer| answer.end.is_some())
    }

    /// `Failed` or `Refused` becomes the error.
    pub fn record(&mut self, event: &Event) -> Result<()> {
        match event {
            Event::Prompt { cached, .. } => self.cached_tokens = *cached,
            Event::PromptScore(score) => self.prompt_scores.push(score.clone()),
            Event::Checked(drafts) => self.drafts.add(*drafts),
            Event::Picture { .. } | Event::Pass { .. } | Event::Scored { .. } => {}
            Event::Failed(message) | Event::Refused(message) => bail!("{message}"),
            Event::Output(Output { choice, token, deltas, end }) => {
                let answer = &mut self.answers[*choice];
                answer.tokens.extend(token.clone());
                answer.end = end.clone();
                for delta in deltas {
                    match delta {
                        Delta::Reasoning(text) => answer.reasoning += text,
                        Delta::Content(text) => answer.content += text,
                        Delta::Call(call) => answer.calls.push(call.clone()),
                    }
                }
            }
        }
        Ok(())
    }
}
