//! A picture as the model is shown it, and its patches.

use super::Size;
use super::resize::Raster;
use crate::checkpoint::vision::{PATCH, PATCH_VALUES};

/// The chessboard that shows through transparency.
const SQUARE: usize = 8;
const SHADES: [f32; 2] = [255.0, 180.0];

pub struct Pixels {
    pub size: Size,
    pub rgb: Vec<u8>,
}

impl From<Raster> for Pixels {
    fn from(Raster { size, channels, samples }: Raster) -> Self {
        if channels == 3 {
            return Self { size, rgb: samples };
        }
        let mut rgb = Vec::with_capacity(3 * size.area());
        for (index, [colours @ .., alpha]) in samples.as_chunks::<4>().0.iter().enumerate() {
            let shade = SHADES[(index % size.width / SQUARE + index / size.width / SQUARE) % 2];
            let alpha = f32::from(*alpha) / 255.0;
            rgb.extend(
                colours.map(|colour| (alpha * f32::from(colour) + (1.0 - alpha) * shade) as u8),
            );
        }
        Self { size, rgb }
    }
}

impl Pixels {
    /// From −1 to 1: by channel, then down, then across. What lies outside the picture is black.
    pub fn patch(&self, row: usize, column: usize) -> [f32; PATCH_VALUES] {
        std::array::from_fn(|index| {
            let channel = index / (PATCH * PATCH);
            let y = row * PATCH + index / PATCH % PATCH;
            let x = column * PATCH + index % PATCH;
            let is_inside = x < self.size.width && y < self.size.height;
            let level =
                if is_inside { self.rgb[3 * (y * self.size.width + x) + channel] } else { 0 };
            (f32::from(level) / 255.0 - 0.5) * 2.0
        })
    }
}
