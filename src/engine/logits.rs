//! What is read off a position's logits.

use crate::kernels::math::{exp, highest, ln, sum_of};

/// The likeliest id; the lowest one on a tie.
pub fn greedy(logits: &[f32]) -> u32 {
    (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best }) as u32
}

/// The likeliest next ids, best first, with their natural-log probabilities.
pub struct Top {
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
}

impl Top {
    /// `count` is at least one.
    pub fn of(logits: &[f32], count: usize) -> Self {
        let ids = highest(logits, count);
        let best = logits[ids[0] as usize];
        let normalizer = ln(sum_of(logits, |logit| exp(logit - best)));
        Self {
            logprobs: ids.iter().map(|&id| logits[id as usize] - best - normalizer).collect(),
            ids,
        }
    }

    /// A bound on the memory that one takes.
    pub fn bytes(count: usize) -> usize {
        if count == 0 { 0 } else { 8 * count + 128 }
    }
}
