//! Where a patch lies, and the two ways in which the tower is told: a learnt table, and turns of its heads.

use crate::checkpoint::vision::{TOKEN_PATCHES, VisionConfig};
use crate::pictures::Size;

const TURN_BASE: f64 = 10_000.0;

#[derive(Clone, Copy)]
pub struct Place {
    pub row: usize,
    pub column: usize,
}

impl Place {
    /// The four patches of a token are neighbours, so joining them moves nothing.
    pub fn of(patch: usize, grid: Size) -> Self {
        let token = patch / TOKEN_PATCHES;
        let tokens_across = grid.width / 2;
        Self {
            row: token / tokens_across * 2 + patch / 2 % 2,
            column: token % tokens_across * 2 + patch % 2,
        }
    }
}

/// The two of `entries` that lie around `index` of `count`, each with its weight.
fn neighbours(index: usize, count: usize, entries: usize) -> [(usize, f32); 2] {
    let place = ((index as f64 + 0.5) * entries as f64 / count as f64 - 0.5).max(0.0);
    let before = place as usize;
    let fraction = place.fract() as f32;
    [(before, 1.0 - fraction), ((before + 1).min(entries - 1), fraction)]
}

/// Adds the learnt table, stretched over the grid, to one patch's row.
pub fn add_table(out: &mut [f32], table: &[f32], config: &VisionConfig, grid: Size, place: Place) {
    let width = config.init_pos_emb_width;
    for (row, down) in neighbours(place.row, grid.height, config.init_pos_emb_height) {
        for (column, across) in neighbours(place.column, grid.width, width) {
            let entry = &table[(row * width + column) * out.len()..];
            for (out, value) in out.iter_mut().zip(entry) {
                *out += down * across * value;
            }
        }
    }
}

/// For each row or column number, the cosine and sine at each frequency.
pub struct Turns(Vec<Vec<[f32; 2]>>);

impl Turns {
    /// The platform's own functions would differ in their last bit.
    pub fn new(grid: Size, head_dim: usize) -> Self {
        let turn = |number: usize, frequency: usize| {
            let exponent = -4.0 * frequency as f64 / head_dim as f64;
            let angle = number as f64 * libm::pow(TURN_BASE, exponent);
            [libm::cos(angle) as f32, libm::sin(angle) as f32]
        };
        let of_number =
            |number| (0..head_dim / 4).map(|frequency| turn(number, frequency)).collect();
        Self((0..grid.width.max(grid.height)).map(of_number).collect())
    }

    /// As wide as a head. The column turns its even pairs, and the row its odd ones.
    pub fn at(&self, place: Place) -> impl Iterator<Item = f32> {
        let pairs = self.0[place.column].iter().zip(&self.0[place.row]);
        pairs.flat_map(|(across, down)| [*across, *down]).flatten()
    }
}
