//! Text to ids and back.

mod cut;
mod decoder;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;

pub use decoder::Decoder;
pub use tokenizer::Tokenizer;
pub use vocabulary::Vocabulary;
