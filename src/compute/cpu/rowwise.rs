//! The definitions of the operations on one row. They are compiled once for each kernel set.

use crate::compute::math::{dot, exp, highest, inverse_rms, sigmoid, sum_of, tanh};
use crate::compute::{Choice, Routing, Situ};

#[inline(always)]
pub fn rms_norm(out: &mut [f32], x: &[f32], weight: &[f32], epsilon: f32) {
    for (out, x) in out.chunks_exact_mut(weight.len()).zip(x.chunks_exact(weight.len())) {
        let factor = inverse_rms(x, epsilon);
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = weight * (x * factor);
        }
    }
}

#[inline(always)]
pub fn layer_norm(out: &mut [f32], x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32) {
    let mean = sum_of(x, |x| x) / x.len() as f32;
    for (out, x) in out.iter_mut().zip(x) {
        *out = x - mean;
    }
    let factor = inverse_rms(out, epsilon);
    for ((out, weight), &bias) in out.iter_mut().zip(weight).zip(bias) {
        *out = weight.mul_add(*out * factor, bias);
    }
}

/// `sum += weight · x`
#[inline(always)]
pub fn add_scaled(sum: &mut [f32], weight: f32, x: &[f32]) {
    for (sum, &x) in sum.iter_mut().zip(x) {
        *sum = weight.mul_add(x, *sum);
    }
}

#[inline(always)]
pub fn gate(x: &mut [f32], gate: &[f32]) {
    for (x, &gate) in x.iter_mut().zip(gate) {
        *x *= sigmoid(gate);
    }
}

#[inline(always)]
pub fn situ(gate: &mut [f32], up: &[f32], Situ { gate_beta, up_beta }: Situ) {
    let gate_inverse = 1.0 / gate_beta;
    let up_inverse = 1.0 / up_beta;
    for (gate, up) in gate.iter_mut().zip(up) {
        let gated = gate_beta * tanh(*gate * gate_inverse) * sigmoid(*gate);
        // `tanh` would make an overflow look healthy; adding zero times the inputs keeps it visible.
        *gate = (*gate + up).mul_add(0.0, gated * (up_beta * tanh(up * up_inverse)));
    }
}

#[inline(always)]
pub fn rotate(heads: &mut [f32], turns: &[f32], pairs_neighbours: bool) {
    let pairs = turns.len() / 2;
    for head in heads.chunks_exact_mut(2 * pairs) {
        for (pair, [cos, sin]) in turns.as_chunks().0.iter().enumerate() {
            let [a, b] =
                if pairs_neighbours { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs] };
            [head[a], head[b]] = [head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin];
        }
    }
}

#[inline(always)]
pub fn mix(out: &mut [f32], parts: &[&[f32]], query: &[f32], epsilon: f32) {
    let mut weights = vec![0.0; parts.len()];
    for (score, part) in weights.iter_mut().zip(parts) {
        *score = dot(part, query) * inverse_rms(part, epsilon);
    }
    let top = weights.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut total = 0.0;
    for weight in &mut weights {
        *weight = exp(*weight - top);
        total += *weight;
    }
    out.fill(0.0);
    for (weight, part) in weights.iter().zip(parts) {
        add_scaled(out, weight / total, part);
    }
}

/// The bias steers the choice but not the weights. `None` if a logit is not finite.
#[inline(always)]
pub fn route(logits: &[f32], bias: &[f32], rule: Routing) -> Option<Vec<Choice>> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return None;
    }
    let mut biased = bias.to_vec();
    for (biased, &logit) in biased.iter_mut().zip(logits) {
        *biased += sigmoid(logit);
    }
    let scored =
        |expert: u32| Choice { expert: expert as usize, weight: sigmoid(logits[expert as usize]) };
    let mut choices: Vec<Choice> = highest(&biased, rule.top_k).into_iter().map(scored).collect();
    let total = choices.iter().fold(0.0, |total, choice| total + choice.weight) + 1e-20;
    for choice in &mut choices {
        choice.weight = rule.scaling * (choice.weight / total);
    }
    Some(choices)
}
