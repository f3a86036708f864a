//! OpenAI's chat completions, completions and batches.

mod batch;
mod chat;
mod messages;
mod prompts;
mod reply;
#[cfg(test)]
mod tests;
mod tools;

pub use batch::NewBatch;
pub use chat::conversation;
pub use messages::message_json;
pub use reply::{Completion, chat_logprobs, error_json, finish_reason};
