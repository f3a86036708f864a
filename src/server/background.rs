//! A thread that works beside the routes until the server stops.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

/// Tells a thread that the server is stopping.
#[derive(Clone, Default)]
pub struct Stopping(Arc<AtomicBool>);

impl Stopping {
    pub fn is_asked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Dropping it stops the thread, and waits for it.
pub struct Background {
    stopping: Stopping,
    thread: Option<JoinHandle<()>>,
}

impl Background {
    pub fn start(name: &str, work: impl FnOnce(Stopping) + Send + 'static) -> Result<Self> {
        let stopping = Stopping::default();
        let own = stopping.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || work(own));
        let thread = thread.context("cannot start a thread; raise the process limit")?;
        Ok(Self { stopping, thread: Some(thread) })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.stopping.0.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
