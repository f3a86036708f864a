//! A prompt, and the keys by which work on it is reused.
//!
//! Two pictures of one size have the same ids. So whatever is found by ids is found by keys instead, in which a
//! picture's positions have its digest. A prompt without pictures has its ids as keys.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::pictures::Picture;

/// No id is so large.
const PICTURE_BIT: u32 = 1 << 31;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Prompt {
    pub ids: Vec<u32>,
    /// Positions that later prompts are likely to share, the most valuable first.
    pub boundaries: Vec<usize>,
    /// The length of its tools and system prompt, which other conversations share.
    pub opening: usize,
    pub pictures: Vec<PlacedPicture>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlacedPicture {
    pub picture: Picture,
    /// The position of the token that opens it. Its size follows as text.
    pub start: usize,
    /// The positions that take its embeddings.
    pub rows: Range<usize>,
}

impl Prompt {
    pub fn raw(ids: Vec<u32>) -> Self {
        Self { ids, ..Self::default() }
    }

    /// The digest starts with a picture's opening, so that even its first row follows 124 bits of it or more.
    pub fn keys(&self) -> Vec<u32> {
        let mut keys = self.ids.clone();
        for PlacedPicture { picture, start, rows } in &self.pictures {
            let words = picture.digest.as_chunks().0.iter().cycle();
            for (key, word) in keys[*start..rows.end].iter_mut().zip(words) {
                *key = u32::from_le_bytes(*word) | PICTURE_BIT;
            }
        }
        keys
    }

    pub fn is_id(key: u32) -> bool {
        key < PICTURE_BIT
    }

    /// The size of its pictures' files.
    pub fn file_bytes(&self) -> usize {
        self.pictures.iter().map(|placed| placed.picture.file.bytes.len()).sum()
    }
}
