//! Anthropic's Messages API.

mod blocks;
mod reply;
mod request;
mod stream;

pub use reply::{Message, error_json};
pub use request::conversation;
