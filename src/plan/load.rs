//! What memory is planned for, on the host and on a card.

use std::ops::Range;

use crate::pictures::Digest;

/// Past this, arithmetic sets the pace and a wider pass only takes the cache's memory.
pub const WIDEST_PASS: usize = 4096;
/// The widest pass with a card.
pub const WIDEST_ON_CARD: usize = 32_768;
/// The most tokens by which a pass guesses ahead.
pub const DEEPEST: usize = 64;

/// What the streams hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Load {
    /// The positions of the longest sequence.
    pub positions: usize,
    /// All else: further sequences, saved states, results.
    pub other_bytes: usize,
    /// How many whole states those bytes are known to include. A card may hold some of them.
    pub states: usize,
    /// Rows of drafts, which the bytes leave out.
    pub drafts: usize,
    /// What the vision tower holds on the card if there is one, and else on the host.
    pub tower_bytes: usize,
}

impl Load {
    pub const LEAST: Self = Self::of(1);

    /// One sequence.
    pub const fn of(positions: usize) -> Self {
        Self { positions, other_bytes: 0, states: 0, drafts: 0, tower_bytes: 0 }
    }

    #[must_use]
    pub fn with(self, more_bytes: usize) -> Self {
        Self { other_bytes: self.other_bytes + more_bytes, ..self }
    }

    /// With a tower at work on each of these pictures in turn. Their embeddings are left out.
    #[must_use]
    pub fn with_tower<'a>(self, pictures: impl IntoIterator<Item = &'a PictureLoad>) -> Self {
        let mut host_bytes = 0;
        let mut tower_bytes = 0;
        for picture in pictures {
            host_bytes = host_bytes.max(picture.host_bytes);
            tower_bytes = tower_bytes.max(picture.tower_bytes);
        }
        Self { tower_bytes: self.tower_bytes + tower_bytes, ..self.with(host_bytes) }
    }

    /// With all that a prompt's pictures may take at once.
    #[must_use]
    pub fn with_pictures(self, pictures: &[PictureLoad]) -> Self {
        self.with_tower(pictures).with(pictures.iter().map(|picture| picture.embedding_bytes).sum())
    }
}

/// A picture in a prompt, and its memory.
#[derive(Clone)]
pub struct PictureLoad {
    pub digest: Digest,
    pub rows: Range<usize>,
    /// Held until its last row has been processed.
    pub embedding_bytes: usize,
    /// Held while it is in the tower: on the host, and on the device.
    pub host_bytes: usize,
    pub tower_bytes: usize,
}

/// A drafter's memory in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Footprint {
    pub fixed: usize,
    /// The part of `fixed` that stays on the host if there is a card.
    pub on_host: usize,
    /// Bytes for each row of a pass.
    pub per_row: usize,
    /// Bytes for each position of a sequence.
    pub per_position: usize,
}

impl Footprint {
    #[must_use]
    pub fn plus(self, other: Self) -> Self {
        Self {
            fixed: self.fixed + other.fixed,
            on_host: self.on_host + other.on_host,
            per_row: self.per_row + other.per_row,
            per_position: self.per_position + other.per_position,
        }
    }
}
