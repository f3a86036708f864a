//! Memory, files and reads: everything that talks to the operating system.

mod atomic;
mod direct;
mod pages;
mod reader;
pub mod system;
mod text_file;

pub use atomic::{create_private_dir, remove_abandoned_parts, write_atomically};
pub use direct::{ALIGNMENT, DirectFile, Extent};
pub use pages::Pages;
pub use reader::{Completion, Reader, ReaderKind, Request};
pub use text_file::read_text;
