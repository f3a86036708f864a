//! Text to ids and back: the tokenizer, K3's chat format, and what constrains a reply.

mod compile;
mod conversation;
mod cut;
mod decoder;
mod grammar;
mod guide;
pub mod json;
mod json_size;
mod prompt;
mod prompt_keys;
mod python_json;
mod reply;
mod schema;
mod sets;
mod stops;
#[cfg(test)]
pub mod tests;
mod tokenizer;
mod vocabulary;

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use llguidance::ParserFactory;

use crate::pictures::PictureReader;
pub use conversation::*;
pub use decoder::Decoder;
pub use guide::{Guide, GuideSource};
pub use json_size::JsonSize;
pub use prompt::TooLong;
pub use prompt_keys::{PlacedPicture, Prompt};
pub use python_json::spaced as spaced_json;
pub use reply::{Delta, ReplyParser};
pub use stops::Stops;
pub use tokenizer::Tokenizer;
pub use vocabulary::{Markers, Vocabulary};

/// Turns text and conversations into ids and guides.
pub struct Codec {
    pub vocabulary: Arc<Vocabulary>,
    pub tokenizer: Arc<Tokenizer>,
    pictures: PictureReader,
    grammars: OnceLock<ParserFactory>,
}

impl Codec {
    pub fn new(vocabulary: Arc<Vocabulary>, pictures: PictureReader) -> Result<Self> {
        Ok(Self {
            tokenizer: Arc::new(Tokenizer::new(&vocabulary)?),
            vocabulary,
            pictures,
            grammars: OnceLock::new(),
        })
    }
}

/// A request that cannot be answered as it stands, and the field that is at fault.
#[derive(Debug)]
pub struct Invalid {
    pub field: String,
    pub message: String,
}

impl std::fmt::Display for Invalid {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "`{}` {}", self.field, self.message)
    }
}

impl std::error::Error for Invalid {}

/// `message` goes on from the field's name.
pub fn invalid(field: impl Into<String>, message: impl Into<String>) -> anyhow::Error {
    Invalid { field: field.into(), message: message.into() }.into()
}
