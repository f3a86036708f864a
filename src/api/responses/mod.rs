//! OpenAI's Responses API.

mod input;
mod reply;
mod request;
mod stream;
mod tools;

pub use input::as_items;
pub use reply::{Response, response_id_of};
pub use request::conversation;
