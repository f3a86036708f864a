//! Elementary functions and sums with the same bits on every machine.
//!
//! They use only operations that IEEE 754 rounds exactly, and no branches, so a loop over them
//! vectorises without changing a result. NaN stays NaN throughout.

use std::f32::consts::{LOG2_E, SQRT_2};

/// Adding this rounds a small float to an integer, half to even, and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// ln 2 in two parts; the first has so few bits that its multiples are exact.
const LN2_HIGH: f32 = 355.0 / 512.0;
const LN2_LOW: f32 = -2.121_944_4e-4;
/// Partial sums kept apart in a dot product. Part of the definition.
const SUM_LANES: usize = 32;

/// Returns `(2ⁿ, eʳ − 1)` with `x = n ln 2 + r`, for `x` in −87..=88.
#[inline(always)]
fn split_exp(x: f32) -> (f32, f32) {
    let rounded = x.mul_add(LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN2_LOW, n.mul_add(-LN2_HIGH, x));
    let mut series = 1.0 / 5040.0_f32;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5] {
        series = series.mul_add(r, coefficient);
    }
    (f32::from_bits(rounded.to_bits().wrapping_add(127) << 23), (r * r).mul_add(series, r))
}

/// `eˣ`; zero below −87, where subnormal results would stall some CPUs, and infinite above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let (power, rest) = split_exp(x.clamp(-87.0, 88.0));
    let value = power.mul_add(rest, power);
    let value = if x < -87.0 { 0.0 } else { value };
    if x > 88.0 { f32::INFINITY } else { value }
}

/// The natural logarithm of a positive, normal `x`.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    // x = 2ⁿ m, with m within a factor √2 of one; ln m = 2 artanh((m − 1) / (m + 1)).
    let n = (x.to_bits() as i32).wrapping_sub((SQRT_2 / 2.0).to_bits() as i32) >> 23;
    let m = f32::from_bits(x.to_bits().wrapping_sub((n << 23) as u32));
    let s = (m - 1.0) / (m + 1.0);
    let mut series = 2.0 / 9.0_f32;
    for coefficient in [2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0] {
        series = series.mul_add(s * s, coefficient);
    }
    let n = n as f32;
    let value = n.mul_add(LN2_HIGH, s.mul_add(series, n * LN2_LOW));
    if x.is_finite() { value } else { x }
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let (power, rest) = split_exp((2.0 * x.abs()).clamp(0.0, 20.0));
    let grown = power.mul_add(rest, power - 1.0);
    (grown / (grown + 2.0)).copysign(x)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// GELU as approximated with `tanh`. The factor is `sqrt(2 / π)`.
#[inline(always)]
pub fn gelu_tanh(u: f32) -> f32 {
    0.5 * u * (1.0 + tanh(0.797_884_6 * 0.044_715_f32.mul_add(u * u * u, u)))
}

/// Rounds half to even and clamps to ±127.
#[inline(always)]
pub fn round_to_i8(x: f32) -> i8 {
    (x.clamp(-127.0, 127.0) + ROUNDER).to_bits() as i8
}

/// The largest magnitude, or NaN if there is one: as integers, NaNs are above infinity.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

/// `Σ a[i] b[i]`. Element `i` is added to partial sum `i mod 32` by a fused multiply-add; then the
/// upper half of the sums is added to the lower until one is left.
#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    let mut sums = [0.0; SUM_LANES];
    let (a, a_rest) = a.as_chunks::<SUM_LANES>();
    let (b, b_rest) = b.as_chunks::<SUM_LANES>();
    for (a, b) in a.iter().zip(b) {
        for lane in 0..SUM_LANES {
            sums[lane] = a[lane].mul_add(b[lane], sums[lane]);
        }
    }
    // The copy keeps the loop above in registers: the one below indexes by a variable.
    let mut sums = std::hint::black_box(sums);
    for ((sum, a), b) in sums.iter_mut().zip(a_rest).zip(b_rest) {
        *sum = a.mul_add(*b, *sum);
    }
    fold(sums)
}

/// `Σ map(values[i])`, in the order of [`dot`].
#[inline(always)]
pub fn sum_of(values: &[f32], map: impl Fn(f32) -> f32) -> f32 {
    let mut sums = [0.0; SUM_LANES];
    for values in values.chunks(SUM_LANES) {
        for (sum, &value) in sums.iter_mut().zip(values) {
            *sum += map(value);
        }
    }
    fold(sums)
}

#[inline(always)]
fn fold(mut sums: [f32; SUM_LANES]) -> f32 {
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    sums[0]
}

/// `1 / sqrt(mean(x²) + ε)`
#[inline(always)]
pub fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    1.0 / (dot(x, x) / x.len() as f32 + epsilon).sqrt()
}

/// The likeliest id; the lowest one on a tie.
pub fn greedy(logits: &[f32]) -> u32 {
    (0..logits.len()).fold(0, |best, id| if logits[id] > logits[best] { id } else { best }) as u32
}

/// The indices of the `count` highest of `scores`, best first; the lower index wins a tie.
pub fn highest(scores: &[f32], count: usize) -> Vec<u32> {
    // Adding zero makes −0 tie with +0.
    let score = |index: &u32| scores[*index as usize] + 0.0;
    let better = |a: &u32, b: &u32| score(b).total_cmp(&score(a)).then(a.cmp(b));
    let mut indices: Vec<u32> = (0..scores.len() as u32).collect();
    if count < indices.len() {
        indices.select_nth_unstable_by(count, better);
        indices = indices[..count].to_vec();
    }
    indices.sort_unstable_by(better);
    indices
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The worst relative error over a sweep, in units of `f32::EPSILON`.
    fn worst(
        ours: fn(f32) -> f32,
        exact: fn(f64) -> f64,
        inputs: impl Iterator<Item = f32>,
    ) -> f64 {
        let error = |x: f32| (f64::from(ours(x)) / exact(x.into()) - 1.0).abs();
        inputs.map(error).fold(0.0, f64::max) / f64::from(f32::EPSILON)
    }

    fn magnitudes(from: f32, to: f32) -> impl Iterator<Item = f32> {
        (from.to_bits()..to.to_bits()).step_by(20_011).map(f32::from_bits)
    }

    #[test]
    fn elementary_functions_are_within_a_few_roundings_of_the_truth() {
        let signed = || magnitudes(1e-20, 87.0).flat_map(|x| [x, -x]);
        assert!(worst(exp, f64::exp, signed()) < 1.0);
        assert!(worst(tanh, f64::tanh, signed()) < 2.0);
        assert!(worst(ln, f64::ln, magnitudes(1e-30, 1e30)) < 2.0);
    }

    #[test]
    fn limits_are_reached_and_nan_is_never_hidden() {
        assert_eq!([exp(0.0), exp(f32::NEG_INFINITY), exp(100.0)], [1.0, 0.0, f32::INFINITY]);
        assert_eq!([tanh(0.0), tanh(1e30), tanh(-50.0), ln(1.0)], [0.0, 1.0, -1.0, 0.0]);
        assert_eq!([sigmoid(-200.0), sigmoid(200.0)], [0.0, 1.0]);
        assert!([exp, ln, tanh, sigmoid].iter().all(|function| function(f32::NAN).is_nan()));
        assert!(largest_magnitude(&[f32::INFINITY, -f32::NAN, 1.0]).is_nan());
    }

    #[test]
    fn rounding_is_half_to_even_and_clamped() {
        assert_eq!(
            [0.5, 1.5, 2.5, -0.5, -1.5, 300.0, -128.0].map(round_to_i8),
            [0, 2, 2, 0, -2, 127, -127]
        );
    }

    #[test]
    fn ties_go_to_the_lower_index() {
        assert_eq!(highest(&[1.0, 3.0, -0.0, 3.0, 0.0, -1.0], 4), [1, 3, 0, 2]);
        assert_eq!(highest(&[1.0, 2.0], 5), [1, 0]);
    }
}
