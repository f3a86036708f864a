//! Runs the whole Kimi K3 on one machine: the trunk stays in memory, and experts stream from SSDs.
//!
//! The command line is the interface; `docs/architecture.md` explains the parts behind it.

#[cfg(not(all(target_endian = "little", any(target_os = "linux", target_os = "macos"))))]
compile_error!("millrace runs on little-endian Linux and macOS");

mod api;
mod bench;
#[doc(hidden)]
pub mod checkpoint;
mod cli;
mod compute;
mod documents;
mod engine;
#[cfg(not(test))]
#[doc(hidden)]
pub mod internals;
mod jobs;
mod model;
mod os;
mod pictures;
mod plan;
mod server;
mod setup;
#[doc(hidden)]
pub mod store;
mod text;

pub use cli::main;
