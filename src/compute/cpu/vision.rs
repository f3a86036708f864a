//! The vision tower's own operations. Its attention is two matrix products with queries in the SIMD lanes.
//!
//! A query takes the keys in spans of 64 from the first, with a running softmax, so no more than one span's
//! scores are ever held.

use rayon::prelude::*;

use super::rows::Strip;
use super::{Cpu, Rows};
use crate::compute::formats::{F32Panel, Floats, PANEL, Sums};
use crate::compute::math::{exp, gelu_tanh};
use crate::compute::{PatchHeads, VisionOps};

/// Both are part of the definition. Key `j` adds its weight to total `j mod 16`.
const KEY_SPAN: usize = 64;
const TOTALS: usize = 16;

/// The running softmax of up to 32 queries of one head, a query in each lane.
struct Softmax {
    /// By channel.
    queries: Vec<Sums>,
    tops: [f32; PANEL],
    totals: [Sums; TOTALS],
    /// By channel.
    sums: Vec<Sums>,
}

impl Softmax {
    fn new<'a>(head_dim: usize, rows: impl Iterator<Item = &'a [f32]>) -> Self {
        let mut queries = vec![Sums::default(); head_dim];
        for (lane, row) in rows.enumerate() {
            for (channel, &value) in queries.iter_mut().zip(row) {
                channel.0[lane] = value;
            }
        }
        Self {
            queries,
            tops: [f32::NEG_INFINITY; PANEL],
            totals: [Sums::default(); TOTALS],
            sums: vec![Sums::default(); head_dim],
        }
    }

    /// Turns a span's products into weights, and scales what was summed before to the new highest score.
    #[inline(always)]
    fn weigh(&mut self, products: &mut [Sums], scale: f32) {
        let mut tops = self.tops;
        for Sums(scores) in &mut *products {
            for (score, top) in scores.iter_mut().zip(&mut tops) {
                *score *= scale;
                *top = if *score > *top { *score } else { *top };
            }
        }
        let mut kept = self.tops;
        for (kept, top) in kept.iter_mut().zip(&tops) {
            *kept = exp(*kept - top);
        }
        self.tops = tops;
        for earlier in [&mut self.totals[..], &mut self.sums[..]] {
            for Sums(sums) in earlier {
                for (sum, kept) in sums.iter_mut().zip(&kept) {
                    *sum *= kept;
                }
            }
        }
        for (key, Sums(scores)) in products.iter_mut().enumerate() {
            let totals = &mut self.totals[key % TOTALS].0;
            for ((score, top), total) in scores.iter_mut().zip(&tops).zip(totals) {
                *score = exp(*score - top);
                *total += *score;
            }
        }
    }

    fn write(&self, lane: usize, out: &mut [f32]) {
        let mut totals = self.totals.each_ref().map(|totals| totals.0[lane]);
        for half in [8, 4, 2, 1] {
            for index in 0..half {
                totals[index] += totals[index + half];
            }
        }
        for (out, sums) in out.iter_mut().zip(&self.sums) {
            *out = sums.0[lane] / totals[0];
        }
    }
}

fn panel(lanes: &[Sums]) -> F32Panel<'_> {
    F32Panel { values: bytemuck::cast_slice(lanes), stride: PANEL }
}

impl Cpu {
    /// One head of one tile. All its queries meet a span while that is in the cache.
    fn attend_head(&self, queries: &Rows, heads: &PatchHeads<&Vec<f32>>, mut out: Strip) {
        let PatchHeads { head_dim, patches, .. } = *heads;
        let columns = out.columns();
        let own = columns.start * patches..columns.end * patches;
        let key_spans = heads.keys[own.clone()].chunks(KEY_SPAN * head_dim);
        let value_spans = heads.values[own].chunks(KEY_SPAN * head_dim);
        let start = |rows: &[f32]| {
            let rows = rows.chunks_exact(queries.width());
            Softmax::new(head_dim, rows.map(|row| &row[columns.clone()]))
        };
        let mut panels =
            Vec::from_iter(queries.values().chunks(PANEL * queries.width()).map(start));

        let loops = self.kernels.loops();
        let scale = heads.scale();
        let mut weights = [Sums::default(); KEY_SPAN];
        for (keys, values) in key_spans.zip(value_spans) {
            let count = keys.len() / head_dim;
            let weights = &mut weights[..count];
            let by_channel =
                Floats { values, columns: count, row_stride: 1, column_stride: head_dim };
            for softmax in &mut panels {
                loops.f32(
                    panel(&softmax.queries),
                    Floats::row_major(keys, head_dim, head_dim),
                    weights,
                );
                self.kernels.vectorize(
                    #[inline(always)]
                    || softmax.weigh(weights, scale),
                );
                loops.add_f32(panel(weights), by_channel, &mut softmax.sums);
            }
        }
        for row in 0..queries.count() {
            panels[row / PANEL].write(row % PANEL, out.row_mut(row));
        }
    }
}

impl VisionOps for Cpu {
    /// The tower's matrices are small. If all cores shared each product, they would mostly wait for its input.
    fn map_tiles<T: Send, R: Send>(&self, tiles: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
        tiles.into_par_iter().with_max_len(1).map(&work).collect()
    }

    fn gelu_tanh(&self, mut x: Rows) -> Rows {
        self.each_row(
            &mut x,
            #[inline(always)]
            |_, values| {
                for value in values {
                    *value = gelu_tanh(*value);
                }
            },
        );
        x
    }

    fn join(&self, x: Rows, width: usize) -> Rows {
        x.with_width(width)
    }

    fn patch_heads(&self, heads: usize, head_dim: usize, patches: usize) -> PatchHeads<Vec<f32>> {
        let table = || vec![0.0; heads * patches * head_dim];
        PatchHeads { keys: table(), values: table(), head_dim, patches }
    }

    fn store_heads(
        &self,
        heads: PatchHeads<&mut Vec<f32>>,
        first: usize,
        keys: &Rows,
        values: &Rows,
    ) {
        let PatchHeads { head_dim, patches, .. } = heads;
        for (table, rows) in [(heads.keys, keys), (heads.values, values)] {
            table.par_chunks_mut(patches * head_dim).enumerate().for_each(|(head, table)| {
                let places = table[first * head_dim..].chunks_exact_mut(head_dim);
                for (row, place) in (0..rows.count()).zip(places) {
                    place.copy_from_slice(&rows.row(row)[head * head_dim..][..head_dim]);
                }
            });
        }
    }

    fn attend_all(&self, queries: &[&Rows], heads: PatchHeads<&Vec<f32>>) -> Vec<Rows> {
        let attend_tile = |queries: &&Rows| {
            let mut out = self.unset_rows(queries.count(), queries.width());
            let strips = out.par_strips(heads.head_dim).with_max_len(1);
            strips.for_each(|strip| self.attend_head(queries, &heads, strip));
            out
        };
        queries.par_iter().with_max_len(1).map(attend_tile).collect()
    }
}
