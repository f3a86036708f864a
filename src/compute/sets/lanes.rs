//! The f32 kernels of every SIMD set. Lanes hold different outputs, so their number cannot change
//! a result, and one text serves all widths.

use super::{DeltaStep, FloatLoops};
use crate::compute::formats::{
    BLOCK, Bf16Column, F32Panel, Floats, Mxfp4, PANEL, ScaleWords, Sums,
};

/// Activation rows in a register tile; each takes two vectors of sums.
const TILE_ROWS: usize = 6;
/// The most vectors that a panel's 32 outputs take.
const MOST_VECTORS: usize = 4;

/// A vector unit with 8 or 16 lanes. Loads and stores use the start of their slice.
pub trait Lanes: Copy {
    type Vector: Copy;
    const WIDTH: usize;

    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32]) -> Self::Vector;
    fn store(self, vector: Self::Vector, values: &mut [f32]);
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a b + c`, rounded once.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// The BF16 values in the low halves of `words`, and those in the high halves.
    fn widen_bf16(self, words: &[u32]) -> [Self::Vector; 2];
    /// [`E2M1_X2`](crate::compute::formats::E2M1_X2) of the four bits from `shift` on.
    fn decode_e2m1(self, words: &[u32], shift: u32) -> Self::Vector;
    /// [`Mxfp4::half_scale`] of the eight bits from `shift` on.
    fn decode_scale(self, words: &[u32], shift: u32) -> Self::Vector;
    /// A hint only: the address need not be valid.
    fn prefetch(self, address: *const u8);
}

/// A stretch of a panel's columns.
trait Weights<L: Lanes> {
    /// The weights of rows `lane..` and of rows `16 + lane..`.
    fn column(&self, lanes: L, column: usize, lane: usize) -> [L::Vector; 2];
}

impl<L: Lanes> Weights<L> for &[Bf16Column] {
    #[inline(always)]
    fn column(&self, lanes: L, column: usize, lane: usize) -> [L::Vector; 2] {
        lanes.prefetch(self.as_ptr().wrapping_add(column + 32).cast());
        lanes.widen_bf16(&self[column].0[lane..])
    }
}

impl<L: Lanes> Weights<L> for F32Panel<'_> {
    #[inline(always)]
    fn column(&self, lanes: L, column: usize, lane: usize) -> [L::Vector; 2] {
        let values = &self.values[column * self.stride..][..PANEL];
        [lanes.load(&values[lane..]), lanes.load(&values[16 + lane..])]
    }
}

/// One block of an MXFP4 panel, with its rows side by side.
struct Mxfp4Block {
    words: [[u32; PANEL]; BLOCK / 8],
    scales: [f32; PANEL],
}

impl<L: Lanes> Weights<L> for Mxfp4Block {
    #[inline(always)]
    fn column(&self, lanes: L, column: usize, lane: usize) -> [L::Vector; 2] {
        let words = &self.words[column / 8];
        let shift = column as u32 % 8 * 4;
        let low = lanes.decode_e2m1(&words[lane..], shift);
        let high = lanes.decode_e2m1(&words[16 + lane..], shift);
        [
            lanes.mul(low, lanes.load(&self.scales[lane..])),
            lanes.mul(high, lanes.load(&self.scales[16 + lane..])),
        ]
    }
}

/// Adds the product to `sums`, a tile at a time.
#[inline(always)]
fn add_product<L: Lanes>(lanes: L, weights: &impl Weights<L>, x: Floats, sums: &mut [Sums]) {
    for (index, sums) in sums.chunks_mut(TILE_ROWS).enumerate() {
        let x = Floats { values: &x.values[x.index(index * TILE_ROWS, 0)..], ..x };
        match sums.len() {
            1 => add_tile::<L, 1>(lanes, weights, x, sums),
            2 => add_tile::<L, 2>(lanes, weights, x, sums),
            3 => add_tile::<L, 3>(lanes, weights, x, sums),
            4 => add_tile::<L, 4>(lanes, weights, x, sums),
            5 => add_tile::<L, 5>(lanes, weights, x, sums),
            _ => add_tile::<L, TILE_ROWS>(lanes, weights, x, sums),
        }
    }
}

#[inline(always)]
fn add_tile<L: Lanes, const ROWS: usize>(
    lanes: L,
    weights: &impl Weights<L>,
    x: Floats,
    sums: &mut [Sums],
) {
    // With few rows there are registers for the whole panel, which then is swept only once.
    if L::WIDTH == 16 {
        sweep::<L, ROWS, 1, 0>(lanes, weights, x, sums);
    } else if ROWS <= 2 {
        sweep::<L, ROWS, 2, 0>(lanes, weights, x, sums);
    } else {
        sweep::<L, ROWS, 1, 0>(lanes, weights, x, sums);
        sweep::<L, ROWS, 1, 8>(lanes, weights, x, sums);
    }
}

/// Runs through all columns with `ROWS × PAIRS × 2` vectors of sums in registers.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds are what unrolls into registers")]
fn sweep<L: Lanes, const ROWS: usize, const PAIRS: usize, const FIRST_LANE: usize>(
    lanes: L,
    weights: &impl Weights<L>,
    x: Floats,
    sums: &mut [Sums],
) {
    assert!(x.index(ROWS - 1, x.columns - 1) < x.values.len());
    let lane = |pair: usize| FIRST_LANE + pair * L::WIDTH;
    let mut tile = [[[lanes.splat(0.0); 2]; PAIRS]; ROWS];
    for row in 0..ROWS {
        for pair in 0..PAIRS {
            for half in 0..2 {
                tile[row][pair][half] = lanes.load(&sums[row].0[16 * half + lane(pair)..]);
            }
        }
    }
    for column in 0..x.columns {
        for pair in 0..PAIRS {
            let weights = weights.column(lanes, column, lane(pair));
            for row in 0..ROWS {
                // SAFETY: the index is at most the one asserted above.
                let x = lanes.splat(unsafe { *x.values.get_unchecked(x.index(row, column)) });
                for half in 0..2 {
                    tile[row][pair][half] = lanes.mul_add(weights[half], x, tile[row][pair][half]);
                }
            }
        }
    }
    for row in 0..ROWS {
        for pair in 0..PAIRS {
            for half in 0..2 {
                lanes.store(tile[row][pair][half], &mut sums[row].0[16 * half + lane(pair)..]);
            }
        }
    }
}

#[inline(always)]
fn mxfp4_product<L: Lanes>(lanes: L, panel: Mxfp4, x: Floats, sums: &mut [Sums]) {
    let codes = panel.codes();
    let mut scales = ScaleWords::new();
    let mut turned = Mxfp4Block { words: [[0; PANEL]; BLOCK / 8], scales: [0.0; PANEL] };
    for block in 0..panel.blocks() {
        for line in panel.lines_ahead(block) {
            lanes.prefetch(line);
        }
        for row in 0..PANEL {
            let words = codes[row * panel.blocks() + block].as_chunks().0;
            for (turned, &word) in turned.words.iter_mut().zip(words) {
                turned[row] = u32::from_le_bytes(word);
            }
        }
        scales.advance(&panel, block);
        let (words, shift) = scales.of_block(block);
        for lane in (0..PANEL).step_by(L::WIDTH) {
            lanes.store(lanes.decode_scale(&words[lane..], shift), &mut turned.scales[lane..]);
        }
        let x = Floats { values: &x.values[x.index(0, block * BLOCK)..], columns: BLOCK, ..x };
        add_product(lanes, &turned, x, sums);
    }
}

#[inline(always)]
fn delta_step<L: Lanes>(
    lanes: L,
    state: &mut [[f32; PANEL]],
    step: DeltaStep,
    v: &[f32; PANEL],
) -> Sums {
    let vectors = PANEL / L::WIDTH;
    let mut recalled = [lanes.splat(0.0); MOST_VECTORS];
    // The decayed state is not stored but computed again below: a multiply is cheaper than a store.
    for ((row, &decay), &k) in state.iter().zip(step.decay).zip(step.k) {
        for (at, recalled) in recalled[..vectors].iter_mut().enumerate() {
            let decayed = lanes.mul(lanes.load(&row[at * L::WIDTH..]), lanes.splat(decay));
            *recalled = lanes.mul_add(lanes.splat(k), decayed, *recalled);
        }
    }
    let mut update = recalled;
    for (at, update) in update[..vectors].iter_mut().enumerate() {
        let error = lanes.mul_add(*update, lanes.splat(-1.0), lanes.load(&v[at * L::WIDTH..]));
        *update = lanes.mul(lanes.splat(step.beta), error);
    }
    let mut output = [lanes.splat(0.0); MOST_VECTORS];
    for (((row, &decay), &k), &q) in state.iter_mut().zip(step.decay).zip(step.k).zip(step.q) {
        for (at, output) in output[..vectors].iter_mut().enumerate() {
            let values = &mut row[at * L::WIDTH..];
            let decayed = lanes.mul(lanes.load(values), lanes.splat(decay));
            let updated = lanes.mul_add(lanes.splat(k), update[at], decayed);
            lanes.store(updated, values);
            *output = lanes.mul_add(lanes.splat(q), updated, *output);
        }
    }
    let mut sums = Sums::default();
    for (at, &output) in output[..vectors].iter().enumerate() {
        lanes.store(output, &mut sums.0[at * L::WIDTH..]);
    }
    sums
}

impl<L: Lanes> FloatLoops for L {
    fn bf16(&self, panel: &[Bf16Column], x: Floats, sums: &mut [Sums]) {
        sums.fill(Sums::default());
        self.vectorize(
            #[inline(always)]
            move || add_product(*self, &panel, x, sums),
        );
    }

    fn add_f32(&self, panel: F32Panel, x: Floats, sums: &mut [Sums]) {
        self.vectorize(
            #[inline(always)]
            move || add_product(*self, &panel, x, sums),
        );
    }

    fn mxfp4_exact(&self, panel: Mxfp4, x: Floats, sums: &mut [Sums]) {
        sums.fill(Sums::default());
        self.vectorize(
            #[inline(always)]
            move || mxfp4_product(*self, panel, x, sums),
        );
    }

    fn delta_step(&self, state: &mut [[f32; PANEL]], step: DeltaStep, v: &[f32; PANEL]) -> Sums {
        self.vectorize(
            #[inline(always)]
            move || delta_step(*self, state, step, v),
        )
    }
}
