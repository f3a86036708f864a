//! The operations that only drafters need.

use anyhow::Result;
use rayon::prelude::*;

use super::{Cpu, History, Rows};
use crate::compute::math::{dot, exp, highest, sigmoid, sum_of};
use crate::compute::{DrafterOps, GroupedShape, Past};

impl DrafterOps for Cpu {
    fn swiglu(&self, mut gate: Rows, up: &Rows) -> Rows {
        self.each_row(
            &mut gate,
            #[inline(always)]
            |row, gates| {
                for (gate, up) in gates.iter_mut().zip(up.row(row)) {
                    *gate *= sigmoid(*gate) * up;
                }
            },
        );
        gate
    }

    fn attend_grouped(&self, queries: &Rows, pasts: &[Past<History>], shape: GroupedShape) -> Rows {
        let GroupedShape { heads, groups, head_dim } = shape;
        let scale = 1.0 / (head_dim as f32).sqrt();
        let mut out = self.unset_rows(pasts.len(), queries.width());
        self.each_part(
            &mut out,
            head_dim,
            #[inline(always)]
            |row, head, out| {
                let query = &queries.row(row)[head * head_dim..][..head_dim];
                let key = head / (heads / groups) * head_dim;
                let value = key + groups * head_dim;
                let entries = || pasts[row].entries.iter().take(pasts[row].positions);
                let mut weights = Vec::with_capacity(pasts[row].positions);
                for entry in entries() {
                    weights.push(scale * dot(query, &entry[key..][..head_dim]));
                }
                let top = weights.iter().copied().fold(f32::MIN, f32::max);
                for weight in &mut weights {
                    *weight = exp(*weight - top);
                }
                let total: f32 = weights.iter().sum();
                out.fill(0.0);
                for (weight, entry) in weights.iter().zip(entries()) {
                    for (out, value) in out.iter_mut().zip(&entry[value..]) {
                        *out += weight / total * value;
                    }
                }
            },
        );
        out
    }

    fn likeliest(&self, logits: &Rows) -> Result<Vec<[(u32, f32); 2]>> {
        let of_row = |logits: &[f32]| {
            let best = highest(logits, 2);
            let top = logits[best[0] as usize];
            let total = sum_of(logits, |logit| exp(logit - top) + 0.0 * logit);
            [best[0], best[best.len() - 1]].map(|id| (id, exp(logits[id as usize] - top) / total))
        };
        Ok(logits.values().par_chunks(logits.width()).map(of_row).collect())
    }
}
