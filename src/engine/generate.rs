//! One request from its prompt to its last token.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use super::Engine;
use super::logits::{Top, greedy};
use super::memory::Load;
use crate::checkpoint::Config;
use crate::experts::Counts;
use crate::kernels::Cpu;
use crate::model::{Extension, Sequence, Start};

pub struct Request {
    pub prompt: Vec<u32>,
    pub max_new: Option<usize>,
    /// How many of the likeliest ids to report after each prompt position.
    pub top: usize,
}

impl Request {
    pub(super) fn check(&self, config: &Config) -> Result<()> {
        let (length, vocabulary, context) =
            (self.prompt.len(), config.vocab_size, config.max_position_embeddings);
        ensure!(
            length > 0,
            "the prompt is empty, so there is nothing to continue.\nGive it some text or at least one id."
        );
        if let Some(id) = self.prompt.iter().find(|&&id| id as usize >= vocabulary) {
            anyhow::bail!(
                "id {id} is out of range for this model's vocabulary.\nUse ids from 0 to {}.",
                vocabulary - 1
            );
        }
        ensure!(
            length <= context,
            "the prompt has {length} tokens, and the model's context is {context}.\nShorten the prompt."
        );
        ensure!(
            self.top <= vocabulary,
            "--top is {}, but the vocabulary has {vocabulary} ids.\nAsk for fewer.",
            self.top
        );
        Ok(())
    }

    /// What it holds once its sequence has `positions`, or its whole prompt if that is more.
    pub(super) fn load(&self, positions: usize) -> Load {
        Load {
            positions: positions.max(self.prompt.len()),
            output_bytes: self.prompt.len() * Top::bytes(self.top),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    StopToken,
    MaxNew,
    ContextFull,
    Interrupted,
}

pub enum Step<'a> {
    /// The prompt is this far through the model, from 0 to 1.
    Prompt(f64),
    /// The last of the reply's ids has just been chosen, which took this long.
    Token(&'a Reply, Duration),
}

#[derive(Default)]
pub struct Reply {
    /// With the stop token, if one came.
    pub ids: Vec<u32>,
    /// For each prompt position.
    pub top: Vec<Top>,
    pub passes: usize,
    pub rows: usize,
    /// Zero unless the whole prompt was processed.
    pub prefill_time: Duration,
    pub decode_time: Duration,
    pub experts: Counts,
    pub prefill_experts: Counts,
    /// Read because the trunk does not fit.
    pub trunk_bytes: u64,
    logits_hash: Sha256,
}

impl Reply {
    /// Over the little-endian logits from which each of `ids` was chosen.
    pub fn logits_sha256(&self) -> [u8; 32] {
        self.logits_hash.clone().finalize().into()
    }
}

impl Engine {
    /// Decodes greedily. `interrupt` is looked at between layers.
    pub fn generate(
        &mut self,
        request: &Request,
        interrupt: &AtomicBool,
        mut report: impl FnMut(Step) -> Result<()>,
    ) -> Result<(Reply, Finish)> {
        request.check(self.config())?;
        let (prompt, counts_before) = (&request.prompt[..], self.experts.counts());
        let trunk_before = self.trunk.bytes_read();
        let context = self.plan.context(request.load(0).output_bytes);
        let (mut reply, mut sequence) = (Reply::default(), self.model.new_sequence());
        let mut step_started = Instant::now();
        loop {
            let start = sequence.positions();
            let in_prompt = start < prompt.len();
            let waiting =
                if in_prompt { &prompt[start..] } else { &reply.ids[start - prompt.len()..] };
            let load = request.load(start + 1);
            let rows = self.pass_rows(load, waiting.len());
            if rows == 0 || start == context {
                return Ok((reply, Finish::ContextFull));
            }
            let (ids, chooses) =
                (waiting[..rows].to_vec(), rows == waiting.len() && request.max_new != Some(0));
            let reports_top = in_prompt && request.top > 0;
            let logits = if reports_top { rows } else { usize::from(chooses) };

            self.make_room(load, rows)?;
            let extension = Extension { start: Start::From(sequence), ids: &ids, logits };
            let between_layers = |done: f64| {
                if in_prompt {
                    report(Step::Prompt(
                        (start as f64 + done * rows as f64) / prompt.len() as f64,
                    ))?;
                }
                Ok(!interrupt.load(Ordering::Relaxed))
            };
            let advanced =
                self.run_pass(vec![extension], between_layers, |_, position, logits| {
                    if reports_top {
                        reply.top.push(Top::of(logits, request.top));
                    }
                    if chooses && position + 1 == start + rows {
                        reply.logits_hash.update(bytemuck::cast_slice::<_, u8>(logits));
                        reply.ids.push(greedy(logits));
                    }
                })?;
            reply.experts = self.experts.counts() - counts_before;
            reply.trunk_bytes = self.trunk.bytes_read() - trunk_before;
            let Some(advanced): Option<Sequence<Cpu>> = advanced.and_then(|mut all| all.pop())
            else {
                return Ok((reply, Finish::Interrupted));
            };
            sequence = advanced;
            (reply.passes, reply.rows) = (reply.passes + 1, reply.rows + rows);
            if sequence.positions() < prompt.len() {
                continue;
            }

            let took = step_started.elapsed();
            step_started = Instant::now();
            if in_prompt {
                (reply.prefill_time, reply.prefill_experts) = (took, reply.experts);
            } else {
                reply.decode_time += took;
            }
            if let Some(&id) = reply.ids.last() {
                report(Step::Token(&reply, took))?;
                if self.vocabulary.is_stop(id) {
                    return Ok((reply, Finish::StopToken));
                }
            }
            if request.max_new == Some(reply.ids.len()) {
                return Ok((reply, Finish::MaxNew));
            }
        }
    }
}
