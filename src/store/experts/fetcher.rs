//! Joins the dispatcher to the real readers and the real clock.
//!
//! The fetcher has no thread of its own: whichever reader thread finishes a piece checks it and starts
//! the next reads, so the drives stay busy while the caller computes. Fast drives finish 40,000 pieces a
//! second, so the readers do not queue for the dispatcher: one of them hands in the pieces of all.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::buffers::Buffer;
use super::dispatcher::{Dispatcher, Faults, Notice, Read};
use crate::os::reader::{Reader, Request};
use crate::os::{Pages, silent_drive, system};
use crate::store::drives::{Drives, cause_of};

/// Reads in flight on one drive, stragglers included.
pub const MOST_READS: usize = 64;
/// Descriptors left for all else.
const OTHER_FILES: usize = 128;
/// The rate of a drive that could not be measured.
const ASSUMED_RATE: f64 = 1e9;
/// Notes about one drive, after which its faults are only counted.
const MOST_NOTES: usize = 3;
/// A longer gap between two looks at the clock was idleness or suspension, not a slow drive.
const LONGEST_STEP: Duration = Duration::from_secs(1);

pub struct Fetcher(Arc<Shared>);

struct Shared {
    drives: Arc<Drives>,
    state: Mutex<State>,
    /// A reader for each drive; none once the fetcher is gone.
    readers: Mutex<Vec<Box<dyn Reader>>>,
    inbox: Mutex<Inbox>,
    completed: Condvar,
}

#[derive(Default)]
struct Inbox {
    reads: Vec<FinishedRead>,
    /// Whether a thread is handing reads in, and will look here again.
    is_served: bool,
}

struct FinishedRead {
    drive: usize,
    id: u64,
    pages: Pages,
    outcome: Result<usize, String>,
}

struct State {
    dispatcher: Dispatcher,
    is_closed: bool,
    is_awaited: bool,
    notes: Vec<usize>,
    now: f64,
    looked: Instant,
}

impl Fetcher {
    pub fn new(drives: Arc<Drives>, readers: Vec<Box<dyn Reader>>) -> Self {
        let measured = drives.list.iter().map(|drive| drive.bytes_per_second);
        let rates =
            Vec::from_iter(measured.map(|rate| if rate > 0.0 { rate } else { ASSUMED_RATE }));
        let files = system::open_file_limit().saturating_sub(OTHER_FILES) / rates.len().max(1);
        let dispatcher = Dispatcher::new(&drives.pieces, &rates, files.clamp(4, MOST_READS));
        let state = State {
            dispatcher,
            is_closed: false,
            is_awaited: false,
            notes: vec![0; rates.len()],
            now: 0.0,
            looked: Instant::now(),
        };
        Self(Arc::new(Shared {
            drives,
            state: Mutex::new(state),
            readers: Mutex::new(readers),
            inbox: Mutex::default(),
            completed: Condvar::new(),
        }))
    }

    /// Lets `change` work on the dispatcher, then starts whatever reads that allows.
    pub fn with<R>(&self, change: impl FnOnce(&mut Dispatcher) -> R) -> R {
        let mut state = self.0.lock();
        let result = change(&mut state.dispatcher);
        self.0.start_reads(state);
        result
    }

    /// The next needed expert that has completed. With `wait`, one must be on its way.
    pub fn next(&self, wait: bool) -> Option<(usize, Result<Buffer>)> {
        let mut state = self.0.lock();
        while wait && !state.dispatcher.has_completed() {
            let timeout = Duration::from_secs_f64(state.dispatcher.timeout(state.now));
            state.is_awaited = true;
            state = self.0.completed.wait_timeout(state, timeout).expect("no holder panics").0;
            state.is_awaited = false;
            if !state.dispatcher.has_completed() {
                state.tick();
                self.0.start_reads(state);
                state = self.0.lock();
            }
        }
        let (expert, outcome) = state.dispatcher.take_completed()?;
        Some((expert, outcome.map_err(|faults| self.0.no_good_copy(expert, faults))))
    }
}

impl Drop for Fetcher {
    fn drop(&mut self) {
        // Reads in flight own their memory, and end on their own.
        self.0.lock().is_closed = true;
        self.0.readers.lock().expect("no holder panics").clear();
    }
}

impl State {
    fn tick(&mut self) {
        let looked = std::mem::replace(&mut self.looked, Instant::now());
        self.now += (self.looked - looked).min(LONGEST_STEP).as_secs_f64();
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().expect("no holder panics");
        state.tick();
        state
    }

    fn start_reads(self: &Arc<Self>, mut state: MutexGuard<State>) {
        if state.is_closed {
            return;
        }
        let now = state.now;
        let reads = state.dispatcher.start_reads(now);
        self.tell_notices(&mut state);
        let wakes_caller = state.is_awaited && state.dispatcher.has_completed();
        // The readers are locked before the dispatcher is let go, so that reads start in its order.
        let readers = (!reads.is_empty()).then(|| self.readers.lock().expect("no holder panics"));
        drop(state);
        if wakes_caller {
            self.completed.notify_one();
        }
        let Some(mut readers) = readers else { return };
        for read in reads {
            readers[read.drive].submit(self.request(read));
        }
    }

    fn hand_in(self: &Arc<Self>, read: FinishedRead) {
        let lock_inbox = || self.inbox.lock().expect("no holder panics");
        let mut inbox = lock_inbox();
        inbox.reads.push(read);
        if std::mem::replace(&mut inbox.is_served, true) {
            return;
        }
        while !inbox.reads.is_empty() {
            let reads = std::mem::take(&mut inbox.reads);
            drop(inbox);
            let mut state = self.lock();
            let now = state.now;
            for FinishedRead { drive, id, pages, outcome } in reads {
                state.dispatcher.finish(now, drive, id, pages, outcome);
            }
            self.start_reads(state);
            inbox = lock_inbox();
        }
        inbox.is_served = false;
    }

    fn tell_notices(&self, state: &mut State) {
        for (drive, notice) in state.dispatcher.notices.drain(..) {
            state.notes[drive] += 1;
            let directory = self.drives.list[drive].path().display();
            match notice {
                _ if state.notes[drive] > MOST_NOTES + 1 => {}
                _ if state.notes[drive] > MOST_NOTES => {
                    tracing::warn!(
                        "{directory} has further faults, which are routed around without a note"
                    );
                }
                Notice::Survived(cause) => {
                    tracing::warn!("{}; another read made up for it", cause_of(&cause))
                }
                Notice::Silent => tracing::warn!(
                    "{directory} is not answering; using other copies where there are any"
                ),
            }
        }
    }

    fn request(self: &Arc<Self>, Read { id, drive, expert, piece, pages }: Read) -> Request {
        let (place, extent) = self.drives.locate(drive, expert, piece);
        let shared = Arc::clone(self);
        let path = place.path.to_path_buf();
        let done = move |pages: Pages, outcome: Result<()>| {
            let checked = outcome
                .and_then(|()| shared.drives.check(expert, piece, &place, &pages[extent.wanted()]));
            let outcome = checked.map(|()| extent.lead).map_err(|error| format!("{error:#}"));
            shared.hand_in(FinishedRead { drive, id, pages, outcome });
        };
        Request { path, extent, buffer: pages, done: Box::new(done) }
    }

    fn no_good_copy(&self, expert: usize, faults: Faults) -> anyhow::Error {
        let explain = |(drive, cause): (usize, String)| match cause.is_empty() {
            true => silent_drive(self.drives.list[drive].path()).to_string(),
            false => cause,
        };
        let causes = Vec::from_iter(faults.into_iter().map(explain)).join("\n");
        anyhow!("no drive has a good copy of {}.\n{causes}", self.drives.config.expert_at(expert))
    }
}
