//! The definitions, with their order of additions, and the fallback for any CPU.

use half::f16;

use super::{DeltaStep, FloatLoops, IntegerLoops};
use crate::compute::formats::{
    BLOCK, Bf16Column, F32Panel, Floats, Int8Block, Mxfp4, PANEL, Sums, Terms, column_at,
};

pub struct Scalar;

/// For each term in column order, one fused multiply-add adds the exact integer dot product times
/// the f32 product of the two scales. `weights(row, block)` is in the order of `column_at`.
fn integer_product(
    x: Terms,
    sums: &mut [Sums],
    weights: impl Fn(usize, usize) -> ([i8; BLOCK], f32),
) {
    for block in 0..x.blocks() {
        for output in 0..PANEL {
            let (integers, scale) = weights(output, block);
            for term in x.of_block(block) {
                let pairs = integers.iter().zip(term.integers.as_flattened());
                let dot: i32 = pairs.map(|(&w, &x)| i32::from(w) * i32::from(x)).sum();
                let sum = &mut sums[term.row as usize].0[output];
                *sum = (dot as f32).mul_add(scale * term.scale, *sum);
            }
        }
    }
}

/// Starts from +0.
fn float_product(x: Floats, sums: &mut [Sums], weight: impl Fn(usize, usize) -> f32) {
    sums.fill(Sums::default());
    add_float_product(x, sums, weight);
}

/// One fused multiply-add for each column in order.
fn add_float_product(x: Floats, sums: &mut [Sums], weight: impl Fn(usize, usize) -> f32) {
    for column in 0..x.columns {
        let weights: [f32; PANEL] = std::array::from_fn(|output| weight(output, column));
        for (row, sums) in sums.iter_mut().enumerate() {
            let x = x.values[x.index(row, column)];
            for (sum, weight) in sums.0.iter_mut().zip(weights) {
                *sum = weight.mul_add(x, *sum);
            }
        }
    }
}

impl IntegerLoops for Scalar {
    fn int8(&self, panel: &[Int8Block], x: Terms, sums: &mut [Sums]) {
        integer_product(x, sums, |row, block| {
            let Int8Block { integers, scales } = &panel[block];
            let integer = |place: usize| integers[place / 4][row][place % 4];
            (std::array::from_fn(integer), f16::from_bits(scales[row]).to_f32())
        });
    }

    fn mxfp4(&self, panel: Mxfp4, x: Terms, sums: &mut [Sums]) {
        integer_product(x, sums, |row, block| {
            let integer = |place| panel.integer(row, block * BLOCK + column_at(place));
            (std::array::from_fn(integer), panel.half_scale(row, block))
        });
    }
}

impl FloatLoops for Scalar {
    fn bf16(&self, panel: &[Bf16Column], x: Floats, sums: &mut [Sums]) {
        float_product(x, sums, |row, column| panel[column].weight(row));
    }

    fn add_f32(&self, panel: F32Panel, x: Floats, sums: &mut [Sums]) {
        add_float_product(x, sums, |row, column| panel.values[column * panel.stride + row]);
    }

    fn mxfp4_exact(&self, panel: Mxfp4, x: Floats, sums: &mut [Sums]) {
        float_product(x, sums, |row, column| panel.weight(row, column));
    }

    /// ```text
    /// S ← Diag(decay) S      S ← S + k β(v − Sᵀk)ᵀ      o = Sᵀq
    /// ```
    fn delta_step(&self, state: &mut [[f32; PANEL]], step: DeltaStep, v: &[f32; PANEL]) -> Sums {
        Sums(std::array::from_fn(|j| {
            // Decay comes first: the update corrects what the decayed state recalls for this key.
            let mut recalled = 0.0;
            for (i, row) in state.iter_mut().enumerate() {
                row[j] *= step.decay[i];
                recalled = step.k[i].mul_add(row[j], recalled);
            }
            let update = step.beta * (v[j] - recalled);
            let mut output = 0.0;
            for (i, row) in state.iter_mut().enumerate() {
                row[j] = step.k[i].mul_add(update, row[j]);
                output = step.q[i].mul_add(row[j], output);
            }
            output
        }))
    }
}
