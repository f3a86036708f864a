//! Users' files to text, pictures and tables, and tables back to files.

pub mod folder;
pub mod hashing;
pub mod input;
mod kind;
pub mod output;
mod reader;
mod sheet;
pub mod table;
pub mod unpack;

pub use input::Input;
pub use reader::{Document, Reader};
