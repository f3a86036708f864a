//! How callers ask for work: the client of an engine, and the dialects of the HTTP APIs.

pub mod anthropic;
#[cfg(test)]
mod chat_format_tests;
mod client;
mod content;
pub mod data_url;
mod dialect;
mod effort;
mod intake;
mod json;
pub mod openai;
pub mod remote;
pub mod responses;
mod settings;
mod tools;
pub mod transcript;

pub use client::Client;
pub use dialect::{Failure, Frames, Head, Kind, Style};
pub use intake::{Asked, Identity, Intake};
