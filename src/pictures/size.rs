//! The size to which a picture is shrunk, and the tokens that it then has.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::checkpoint::vision::{PATCH, PatchLimits, TOKEN_PATCHES};

/// The side of a token, in pixels.
const TOKEN: usize = 2 * PATCH;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}x{}", self.width, self.height)
    }
}

impl Size {
    pub fn area(self) -> usize {
        self.width * self.height
    }

    /// In patches, once it is padded to whole tokens.
    pub fn grid(self) -> Self {
        Self { width: 2 * self.width.div_ceil(TOKEN), height: 2 * self.height.div_ceil(TOKEN) }
    }

    pub fn tokens(self) -> usize {
        self.grid().area() / TOKEN_PATCHES
    }

    /// Moonshot's rule. The order of the operations decides the last pixel.
    pub fn within(self, limits: PatchLimits) -> Self {
        let patches = (self.width / PATCH).max(1) * (self.height / PATCH).max(1);
        let side = (PATCH * limits.on_one_side) as f64;
        let scale = (limits.in_all as f64 / patches as f64).sqrt().min(1.0);
        self.scaled(scale.min(side / self.width as f64).min(side / self.height as f64))
    }

    /// The model's limits leave out the padding, so they are lowered until the tokens fit.
    pub fn within_tokens(self, limits: PatchLimits, most_tokens: usize) -> Self {
        let usual = self.within(limits);
        if usual.tokens() <= most_tokens {
            return usual;
        }
        let highest = limits.in_all.min(TOKEN_PATCHES * most_tokens);
        // A thin strip is all padding, which only the limit on a side cuts down.
        let on_one_side = limits.on_one_side.min(2 * most_tokens);
        let mut sizes =
            (1..=highest).rev().map(|in_all| self.within(PatchLimits { in_all, on_one_side }));
        let one_token = self.within(PatchLimits { in_all: 1, on_one_side: 2 });
        sizes.find(|size| size.tokens() <= most_tokens).unwrap_or(one_token)
    }

    fn scaled(self, scale: f64) -> Self {
        let scaled = |side: usize| ((side as f64 * scale) as usize).max(1);
        Self { width: scaled(self.width), height: scaled(self.height) }
    }
}
