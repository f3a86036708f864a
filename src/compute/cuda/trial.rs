//! Runs each of the model's kernels on the card and on the CPU, and compares the bits. The driver compiles the kernels
//! anew for each card, and nothing else would notice if it got one wrong.

use anyhow::{Result, ensure};

use super::Card;
use super::linear::LEAST_TILED_ROWS;
use crate::compute::random::Random;
use crate::compute::testing::MadeUpExpert;
use crate::compute::testing::SITU;
use crate::compute::{
    Accelerator, Assignment, DeltaInputs, DeltaShape, DeltaWeights, Device, ExpertWork, Held,
    IndexQueries, Kernels, Matrix, Past, Precision, Queries, Router, Routing, VisionOps,
};

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub seed: u64,
    pub rows: usize,
    /// `width` and `head_dim` are multiples of 32.
    pub width: usize,
    pub head_dim: usize,
    /// `outputs` and the sizes below may be any number.
    pub outputs: usize,
    pub heads: usize,
    pub taps: usize,
    /// Before the first row.
    pub positions: usize,
    pub top_k: usize,
}

/// One case for the narrow kernels, and one for the wide ones.
pub const SHORT: [Sizes; 2] = [
    Sizes {
        seed: 1,
        rows: 1,
        width: 96,
        head_dim: 128,
        outputs: 40,
        heads: 2,
        taps: 4,
        positions: 200,
        top_k: 150,
    },
    Sizes {
        seed: 2,
        rows: 11,
        width: 96,
        head_dim: 32,
        outputs: 40,
        heads: 2,
        taps: 4,
        positions: 3,
        top_k: 9,
    },
];

pub fn compare(card: &Card, cases: &[Sizes]) -> Result<()> {
    let cpu = card.cpu.sibling();
    for &sizes in cases {
        let mut expert = MadeUpExpert::new(sizes.width, sizes.head_dim)?;
        expert.fill(&mut Random::new(sizes.seed), 121..=126);
        // Each way to the card gets its turn.
        if sizes.seed % 2 == 1 {
            card.pin(&mut [expert.pages_mut()]);
        }
        let on_card = card.compute(1, || card.receive(card.send(&expert.view())));
        let found = cpu.install(|| Trial::run(card, sizes, &|| Held::Card(&on_card)))?;
        let expected = Trial::run(&cpu, sizes, &|| Held::Host(expert.view()))?;
        for ((operation, found), (_, expected)) in found.iter().zip(&expected) {
            ensure!(
                found == expected,
                "the {} does not give the CPU's bits in {operation}",
                card.name()
            );
        }
    }
    Ok(())
}

struct Trial<'a, D> {
    d: &'a D,
    sizes: Sizes,
    random: Random,
    results: Vec<(&'static str, Vec<u32>)>,
}

impl<'a, D: VisionOps> Trial<'a, D> {
    fn run<'e>(
        d: &'a D,
        sizes: Sizes,
        expert: &(dyn Fn() -> Held<'e> + Sync),
    ) -> Result<Vec<(&'static str, Vec<u32>)>> {
        let mut trial = Self { d, sizes, random: Random::new(sizes.seed), results: Vec::new() };
        d.compute(sizes.rows, || {
            trial.products()?;
            trial.rowwise()?;
            trial.experts(expert)?;
            trial.delta_rule()?;
            trial.attention()?;
            trial.vision()
        })?;
        if sizes.rows > 1 {
            trial.tiled_products()?;
        }
        Ok(trial.results)
    }

    /// Random rows with a few outliers, which take second terms.
    fn rows(&mut self, count: usize, width: usize) -> D::Rows {
        let mut values = self.random.floats(count * width);
        for _ in 0..count.div_ceil(3) {
            values[self.random.below(count * width)] *= 40.0;
        }
        self.d.upload(&values, width)
    }

    fn tile(&mut self, width: usize) -> D::Rows {
        self.rows(self.sizes.rows, width)
    }

    fn vector(&mut self, count: usize) -> D::Vector {
        self.d.vector(self.random.floats(count))
    }

    fn matrix(&mut self, precision: Precision, rows: usize, columns: usize) -> Result<D::Matrix> {
        let released = Vec::from_iter(
            self.random.floats(rows * columns).iter().map(|weight| (weight.to_bits() >> 16) as u16),
        );
        let mut matrix = Matrix::zeros(precision, rows, columns)?;
        assert!(matrix.fill(Kernels::fastest(), bytemuck::cast_slice(&released)));
        Ok(self.d.matrix(matrix))
    }

    fn note_values(&mut self, operation: &'static str, values: &[f32]) {
        self.results.push((operation, values.iter().map(|value| value.to_bits()).collect()));
    }

    fn note(&mut self, operation: &'static str, rows: &D::Rows) -> Result<()> {
        self.d.download(rows, |_, row| self.note_values(operation, row))
    }

    fn products(&mut self) -> Result<()> {
        let d = self.d;
        let Sizes { width, outputs, heads, .. } = self.sizes;
        let x = self.tile(width);
        for (operation, precision) in
            [("an 8-bit product", Precision::Int8), ("an exact product", Precision::Bf16)]
        {
            let both =
                [&self.matrix(precision, outputs, width)?, &self.matrix(precision, 3, width)?];
            for out in &d.linear_each(both, &x) {
                self.note(operation, out)?;
            }
        }
        let weights = self.matrix(Precision::Bf16, heads * 32, 32)?;
        let x = self.tile(heads * 32);
        self.note("a product by heads", &d.linear_by_head(&weights, &x, heads))
    }

    /// `bf16_tiled` needs more rows than the CPU's tile holds, so each back end takes them in its own tiles.
    fn tiled_products(&mut self) -> Result<()> {
        let d = self.d;
        let Sizes { rows, outputs, .. } = self.sizes;
        for (heads, outputs) in [(1, outputs + 100), (2, 256)] {
            let weights = self.matrix(Precision::Bf16, outputs, 64)?;
            let width = heads * 64;
            let mut found = Vec::new();
            for x in
                self.random.floats((LEAST_TILED_ROWS + rows) * width).chunks(d.tile_rows() * width)
            {
                let out = d.compute(d.tile_rows(), || {
                    d.linear_by_head(&weights, &d.upload(x, width), heads)
                });
                d.download(&out, |_, row| found.extend(row))?;
            }
            self.note_values("an exact product of many rows", &found);
        }
        Ok(())
    }

    fn rowwise(&mut self) -> Result<()> {
        let d = self.d;
        let Sizes { rows, width, outputs, .. } = self.sizes;
        let [mut a, b, c] = [width; 3].map(|width| self.tile(width));
        let odd = self.tile(outputs);
        let [weight, short, odd_weight, odd_bias] =
            [width, 32, outputs, outputs].map(|count| self.vector(count));
        self.note("a norm", &d.rms_norm(&a, &weight, 1e-5))?;
        self.note("a norm", &d.rms_norm(&a, &short, 1e-5))?;
        self.note("a norm", &d.layer_norm(&odd, &odd_weight, &odd_bias, 1e-5))?;
        self.note("the residual mix", &d.mix(&[&a, &b, &c], &weight, 1e-5))?;
        self.note(
            "a copy",
            &d.gather(&[(&d.slice(&b, 32, 5..9), rows - 1), (&d.slice(&c, 16, 0..2), 0)]),
        )?;
        d.add(&mut a, &b);
        self.note("an activation", &d.situ(d.gate(a, &c), &b, SITU))
    }

    fn experts<'e>(&mut self, expert: &dyn Fn() -> Held<'e>) -> Result<()> {
        let d = self.d;
        let Sizes { rows, width, outputs, .. } = self.sizes;
        let gate = &self.matrix(Precision::Bf16, outputs, width)?;
        let bias = &self.vector(outputs);
        let z = self.tile(width);
        let top_k = outputs.min(3);
        let choices =
            d.route(&Router { gate, bias, rule: Routing { top_k, scaling: 1.5 } }, &z, || {})?;
        let flat = Vec::from_iter(
            choices.iter().flatten().flat_map(|choice| [choice.expert as f32, choice.weight]),
        );
        self.note_values("routing", &flat);
        // The first rank takes every row, the second every other, and so on.
        let of_rank = |rank| {
            Vec::from_iter((0..rows).step_by(rank + 1).map(|row| Assignment { tile: 0, row, rank }))
        };
        let assignments = Vec::from_iter((0..top_k).map(of_rank));
        for precision in [Precision::Int8, Precision::Bf16] {
            let work = assignments.iter().map(|rows| ExpertWork {
                expert: expert(),
                rows,
                precision,
                situ: SITU,
            });
            let mut outputs = d.zeros(rows, top_k * width);
            d.apply_experts(&Vec::from_iter(work), &[&z], &mut [&mut outputs]);
            self.note("an expert", &d.combine(&outputs, &choices))?;
        }
        Ok(())
    }

    fn delta_rule(&mut self) -> Result<()> {
        let d = self.d;
        let Sizes { rows, head_dim, heads, taps, .. } = self.sizes;
        let shape = DeltaShape { heads, head_dim, taps };
        let channels = heads * head_dim;
        let weights = DeltaWeights {
            shape,
            convolutions: [taps * channels; 3].map(|count| self.vector(count)),
            a_log: self.vector(heads),
            dt_bias: self.vector(channels),
            gate_lower_bound: -5.0,
        };
        let inputs = DeltaInputs {
            qkv: [channels; 3].map(|width| self.tile(width)),
            f: self.tile(channels),
            beta: self.tile(heads),
        };
        let mut state = d.delta_state(shape);
        let mut out = d.zeros(rows, channels);
        for rows in [0..rows, rows - 1..rows] {
            d.delta_rule(&weights.borrowed(), &inputs.borrowed(), rows, &mut state, &mut out);
            state = d.import_delta(d.export_delta(&state.clone())?);
        }
        self.note_values("KDA's state", &d.export_delta(&state)?);
        self.note("KDA", &out)
    }

    fn vision(&mut self) -> Result<()> {
        let d = self.d;
        let Sizes { rows, width, head_dim, heads, taps, positions, .. } = self.sizes;
        let x = self.tile(width);
        self.note("an activation", &d.gelu_tanh(x))?;
        // A head may be any multiple of four.
        let head_dim = head_dim + 4 * (taps % 4);
        let patches = positions + 1;
        let mut table = d.patch_heads(heads, head_dim, patches);
        for first in (0..patches).step_by(100) {
            let count = 100.min(patches - first);
            let [keys, values] = [heads * head_dim; 2].map(|width| self.rows(count, width));
            let turns = self.rows(count, head_dim);
            d.store_heads(table.borrowed_mut(), first, &d.rotate(keys, &turns, true), &values);
        }
        let queries = [rows, 1].map(|count| self.rows(count, heads * head_dim));
        for out in d.attend_all(&queries.each_ref(), table.borrowed()) {
            self.note("a picture's attention", &out)?;
        }
        Ok(())
    }

    fn attention(&mut self) -> Result<()> {
        let d = self.d;
        let Sizes { rows, width, heads, positions, top_k, .. } = self.sizes;
        let shared = 7;
        let index_heads = heads + 1;
        let index_dim = 9;
        let [entries, index_keys] = [width + shared, index_dim].map(|width| {
            let mut history = D::History::default();
            d.import_history(&mut history, &self.random.floats((positions + 2) * width), width);
            d.forget(&mut history, positions);
            let more = self.tile(width);
            for row in 0..rows {
                d.remember(&mut history, &[&more], row..row + 1);
            }
            history
        });
        self.note(
            "a history",
            &d.recall(&entries, positions.saturating_sub(1)..positions + rows.min(5)),
        )?;
        let [latent, shared, queries, head_weights] =
            [heads * width, heads * shared, index_heads * index_dim, index_heads]
                .map(|width| self.tile(width));
        let past = |row| Past {
            entries: &entries,
            index_keys: &index_keys,
            positions: positions + row + 1,
        };
        let pasts = Vec::from_iter((0..rows).map(past));
        let index = IndexQueries { queries: &queries, head_weights: &head_weights, top_k };
        for (operation, index) in [("attention", None), ("the indexer", Some(index))] {
            let queries = Queries { heads, latent: &latent, shared: &shared, scale: 0.1, index };
            self.note(operation, &d.attend(&queries, &pasts))?;
        }
        Ok(())
    }
}
