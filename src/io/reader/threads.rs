//! The portable reader: blocking reads on a few threads.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::{Context, Result};

use super::{Completion, Queue, Request, complete};

/// One for each expert that a token uses in a layer.
const THREADS: usize = 16;
const STACK_BYTES: usize = 256 << 10;

struct Threads(Sender<Request>);

pub fn start(completions: Sender<Completion>) -> Result<Box<dyn Queue>> {
    let (sender, requests) = mpsc::channel::<Request>();
    let requests = Arc::new(Mutex::new(requests));
    for _ in 0..THREADS {
        let (requests, completions) = (Arc::clone(&requests), completions.clone());
        let next = move || requests.lock().expect("no holder panics").recv().ok();
        let serve = move || {
            while let Some(mut request) = next() {
                let outcome = read(&mut request);
                complete(&completions, request, outcome);
            }
        };
        let thread = thread::Builder::new().name("reader".into()).stack_size(STACK_BYTES);
        thread.spawn(serve).context("cannot start a reader thread; raise the process limit")?;
    }
    Ok(Box::new(Threads(sender)))
}

fn read(request: &mut Request) -> Result<()> {
    let mut at = 0;
    for (file, extent) in &request.extents {
        file.read(*extent, &mut request.buffer[at..])?;
        at += extent.span_bytes();
    }
    Ok(())
}

impl Queue for Threads {
    fn push(&self, request: Request) {
        self.0.send(request).expect("reader threads live as long as their queue");
    }

    fn name(&self) -> &'static str {
        "threads"
    }
}
