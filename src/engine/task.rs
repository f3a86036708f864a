//! What is asked of the engine.

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::logits::Score;
use super::sampling::Sampling;
use crate::checkpoint::Config;
use crate::plan::load::Load;
use crate::plan::scheduler::Class;
use crate::text::{Guide, Prompt, TooLong, invalid};

const MOST_STOPS: usize = 32;
const LONGEST_STOP_BYTES: usize = 256;

pub struct Task {
    pub class: Class,
    pub work: Work,
}

pub enum Work {
    Generate(Box<Generation>),
    Score(Scoring),
}

impl Task {
    pub fn bulk(task: impl Into<Self>) -> Self {
        Self { class: Class::Bulk, ..task.into() }
    }
}

impl From<Generation> for Task {
    fn from(generation: Generation) -> Self {
        Self { class: Class::Interactive, work: Work::Generate(Box::new(generation)) }
    }
}

impl From<Scoring> for Task {
    fn from(scoring: Scoring) -> Self {
        Self { class: Class::Interactive, work: Work::Score(scoring) }
    }
}

/// Asks for each label's log-probability after the prefix and each text.
#[derive(Serialize, Deserialize)]
pub struct Scoring {
    pub prefix: Vec<u32>,
    pub labels: Vec<Vec<u32>>,
    pub texts: Vec<Vec<u32>>,
}

impl Scoring {
    pub fn check(&self, config: &Config) -> Result<()> {
        let parts = [&self.prefix].into_iter().chain(&self.labels).chain(&self.texts);
        ensure!(
            !self.labels.is_empty()
                && !self.texts.is_empty()
                && parts.clone().all(|ids| !ids.is_empty()),
            "there is nothing to score.\nGive a prefix, labels and texts, each of at least one id."
        );
        for ids in parts {
            check_ids(ids, config.vocab_size)?;
        }
        Ok(())
    }
}

fn check_ids(ids: &[u32], vocabulary: usize) -> Result<()> {
    if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
        bail!(
            "id {id} is out of range for this model's vocabulary.\nUse ids from 0 to {}.",
            vocabulary - 1
        );
    }
    Ok(())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Mode {
    /// All that is generated is content.
    #[default]
    Raw,
    Chat {
        thinking: bool,
    },
}

#[derive(Default)]
pub struct Generation {
    pub prompt: Prompt,
    pub mode: Mode,
    pub max_new: Option<usize>,
    /// Replies besides the first.
    pub more_choices: usize,
    pub sampling: Sampling,
    /// Stop strings end the content, and are not looked for in the reasoning.
    pub stops: Vec<String>,
    pub guide: Option<Guide>,
    /// Asks for a [`Score`] with so many of the likeliest ids after each prompt position.
    pub prompt_scores: Option<usize>,
    /// Asks for a [`Score`] with so many of the likeliest ids for each token of the reply.
    pub scores: Option<usize>,
    /// If there are any, those scores hold these ids instead of the likeliest.
    pub watched: Vec<u32>,
    /// Whether a pass that only cancelled tasks are in may be dropped for this one.
    pub supersedes: bool,
    /// For each choice, tokens that an earlier run generated. They are reported again, and processed
    /// like a prompt.
    pub known: Vec<Vec<(u32, Option<Score>)>>,
}

impl Generation {
    /// `context` is the most positions that a sequence may have.
    pub fn check(&self, config: &Config, context: usize) -> Result<()> {
        let tokens = self.prompt.ids.len();
        let vocabulary = config.vocab_size;
        ensure!(
            tokens > 0,
            "the prompt is empty, so there is nothing to continue.\nGive it some text or at least one id."
        );
        check_ids(&self.prompt.ids, vocabulary)?;
        check_ids(&self.watched, vocabulary)?;
        ensure!(tokens <= context, TooLong { tokens, at_least: false, context });
        if let Some(top) = self.prompt_scores.filter(|&top| top > vocabulary) {
            bail!("--top is {top}, but the vocabulary has {vocabulary} ids.\nAsk for fewer.");
        }
        ensure!(
            self.stops.len() <= MOST_STOPS
                && self.stops.iter().all(|stop| stop.len() <= LONGEST_STOP_BYTES),
            invalid(
                "stop",
                format!(
                    "is too large.\nGive up to {MOST_STOPS} strings of up to {LONGEST_STOP_BYTES} bytes."
                )
            )
        );
        self.sampling.check(vocabulary)
    }

    /// The memory that the generation takes alone, once its prompt is processed.
    pub fn load(&self) -> Load {
        let positions = self.prompt.ids.len();
        let score_bytes = positions * self.prompt_scores.map_or(0, Score::bytes);
        Load::of(positions).with(score_bytes + self.prompt.file_bytes())
    }
}
