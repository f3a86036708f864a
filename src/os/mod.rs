//! Memory, files and reads: everything that talks to the operating system.
//!
//! `linux.rs` and `macos.rs` hold the calls that differ between the systems, under the same names.

mod atomic;
mod awake;
#[cfg(target_os = "linux")]
mod cgroup;
mod descriptors;
mod direct;
pub mod encoding;
mod file_size_limit;
mod indexers;
pub mod interrupts;
mod keep;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(any(target_os = "macos", test))]
mod mac_memory;
#[cfg(target_os = "macos")]
mod macos;
mod pace;
mod pages;
pub mod reader;
mod sync;
pub mod system;
mod text_file;
mod watch;

#[cfg(target_os = "linux")]
use linux as platform;
#[cfg(target_os = "macos")]
use macos as platform;

pub use atomic::{
    create_private_dir, new_part, remove_abandoned_parts, write_atomically, write_checked,
    write_durably,
};
pub use awake::Awake;
pub use descriptors::is_out_of_descriptors;
pub use direct::{ALIGNMENT, DirectFile, Extent};
pub use file_size_limit::survive_file_size_limit;
pub use indexers::exclude_from_indexing;
pub use keep::{is_same_file, keep_aside};
pub use pace::{Pace, Paces};
pub use pages::Pages;
pub use platform::{bypass_cache, forget_cached};
pub use sync::{sync_directory_of, sync_file};
pub use text_file::{TextReader, read_text, unreadable};
pub use watch::{PATIENCE, Pulse, Watched, silent_drive};

/// XXH3, for our own checks against damage.
pub fn checksum(bytes: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes)
}
