//! Reads that run in the background while the caller computes.

#[cfg(test)]
mod tests;
mod threads;
#[cfg(target_os = "linux")]
mod uring;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::{Context, Result};

use super::{DirectFile, Extent, Pages};

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum ReaderKind {
    /// io_uring where the system allows it, else threads
    #[default]
    Auto,
    Uring,
    Threads,
}

/// Extents to read into one buffer, their spans end to end. The reader owns the buffer until it
/// is full, so nobody can see or reuse it half filled.
pub struct Request {
    pub tag: usize,
    pub extents: Vec<(Arc<DirectFile>, Extent)>,
    pub buffer: Pages,
}

pub struct Completion {
    pub request: Request,
    pub outcome: Result<()>,
}

/// Starts requests in order, and sends one completion for each.
trait Queue: Send {
    fn push(&self, request: Request);
    fn name(&self) -> &'static str;
}

pub struct Reader {
    queue: Box<dyn Queue>,
    completions: Receiver<Completion>,
    in_flight: usize,
}

impl Reader {
    pub fn new(kind: ReaderKind) -> Result<Self> {
        let (sender, completions) = mpsc::channel();
        let queue = match kind {
            ReaderKind::Threads => threads::start(sender)?,
            ReaderKind::Uring => start_uring(sender)
                .context("this system refuses io_uring. Use --reader threads or --reader auto")?,
            ReaderKind::Auto => start_uring(sender.clone()).or_else(|error| {
                if cfg!(target_os = "linux") {
                    tracing::warn!("io_uring is not available ({error}); reading with threads");
                }
                threads::start(sender)
            })?,
        };
        Ok(Self { queue, completions, in_flight: 0 })
    }

    pub fn name(&self) -> &'static str {
        self.queue.name()
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn submit(&mut self, request: Request) {
        let bytes: usize = request.extents.iter().map(|(_, extent)| extent.span_bytes()).sum();
        assert!(bytes <= request.buffer.len(), "a request's buffer holds all its extents");
        self.in_flight += 1;
        self.queue.push(request);
    }

    /// A finished request, if there is one already.
    pub fn poll(&mut self) -> Option<Completion> {
        self.completions.try_recv().ok().inspect(|_| self.in_flight -= 1)
    }

    /// Sleeps until a request finishes. `None` if none is in flight.
    pub fn wait(&mut self) -> Option<Completion> {
        self.in_flight = self.in_flight.checked_sub(1)?;
        Some(self.completions.recv().expect("the queue lives as long as the reader"))
    }
}

#[cfg(target_os = "linux")]
use uring::start as start_uring;

#[cfg(not(target_os = "linux"))]
fn start_uring(_completions: Sender<Completion>) -> Result<Box<dyn Queue>> {
    anyhow::bail!("only Linux has it")
}

/// Reports a request as finished. A reader that is gone no longer cares.
fn complete(completions: &Sender<Completion>, request: Request, outcome: Result<()>) {
    let _ = completions.send(Completion { request, outcome });
}
