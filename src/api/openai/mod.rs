//! OpenAI's request and reply formats.

mod batch;
mod chat;
mod data_url;
mod json;
mod messages;
mod prompts;
mod reply;
mod request;
mod settings;
#[cfg(test)]
mod tests;
mod tools;

pub use batch::NewBatch;
pub use chat::conversation;
pub use messages::message_json;
pub use reply::{Chunks, Head, Style, error_json, finish_reason};
pub use request::{Asked, Intake, Kind};
