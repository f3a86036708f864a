//! What is read off a position's logits.

use crate::compute::math::{exp, greedy, highest, ln, sum_of};

/// The model's own natural-log probabilities, before any temperature, bias or grammar.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Score {
    /// The log-probability of the id that came next, if one did.
    pub logprob: Option<f32>,
    /// The likeliest ids, best first.
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
}

/// A function from an id to its log-probability.
pub fn log_softmax(logits: &[f32]) -> impl Fn(u32) -> f32 + Copy {
    let best = logits[greedy(logits) as usize];
    let normalizer = ln(sum_of(logits, |logit| exp(logit - best)));
    move |id| logits[id as usize] - best - normalizer
}

impl Score {
    pub fn of(logits: &[f32], next: Option<u32>, count: usize) -> Self {
        Self::of_ids(logits, next, highest(logits, count))
    }

    pub fn of_ids(logits: &[f32], next: Option<u32>, ids: Vec<u32>) -> Self {
        let logprob = log_softmax(logits);
        Self {
            logprob: next.map(logprob),
            logprobs: ids.iter().copied().map(logprob).collect(),
            ids,
        }
    }

    /// A bound on the memory that a score takes.
    pub fn bytes(count: usize) -> usize {
        8 * count + 160
    }
}
