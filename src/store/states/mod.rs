//! Saved states on disk, found by their ids. Which are saved, and when one may go, is the scheduler's
//! business.

mod catalog;
mod file;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use crate::checkpoint::Config;
use crate::compute::{Precision, Processor};
use crate::model::Sequence;
use crate::os::create_private_dir;
use crate::store::drives::Derived;
pub use catalog::Catalog;
use file::Files;
pub use writer::Written;
use writer::{Order, Writer};

const DIRECTORY: &str = "states";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keeping {
    /// In memory, and on disk for later starts
    Disk,
    /// Until the process ends; no text reaches the disk
    Memory,
    Off,
}

/// Every place where this model may have states.
pub fn catalogs(derived: &Derived, config: &Config) -> Vec<(Precision, Catalog)> {
    let catalog = |states: &PathBuf, spine| {
        (spine, Catalog::new(Files::new(states, derived.identity, spine, config)))
    };
    let both =
        |states: PathBuf| [Precision::Int8, Precision::Bf16].map(|spine| catalog(&states, spine));
    derived.paths(DIRECTORY).into_iter().flat_map(both).collect()
}

pub struct StateStore {
    catalog: Catalog,
    orders: Sender<Order>,
    written: Receiver<Written>,
}

impl StateStore {
    /// `None`, with a note, if no place is writable.
    pub fn open(
        derived: &Derived,
        config: &Config,
        processor: &Processor,
        spine: Precision,
        most_bytes: u64,
    ) -> Option<Self> {
        let is_usable = |(precision, catalog): &(Precision, Catalog)| {
            let directory = &catalog.files.directory;
            *precision == spine
                && create_private_dir(directory)
                    .and_then(|()| tempfile::tempfile_in(directory))
                    .is_ok()
        };
        let start = |(_, catalog): (Precision, Catalog)| {
            let (orders, received) = mpsc::channel();
            let (reports, written) = mpsc::channel();
            let writer = Writer::new(
                Catalog::new(catalog.files.clone()),
                processor.clone(),
                config.clone(),
                most_bytes,
            );
            let thread = thread::Builder::new().name("states".into());
            thread.spawn(move || writer.run(&received, &reports)).ok()?;
            Some(Self { catalog, orders, written })
        };
        let store = catalogs(derived, config).into_iter().find(is_usable).and_then(start);
        if store.is_none() {
            tracing::warn!(
                "saved states stay in memory only; to keep them, set MILLRACE_HOME to a writable directory"
            );
        }
        store
    }

    /// The ids of all states, whichever process has written them.
    pub fn list(&mut self) -> Vec<Arc<[u32]>> {
        self.catalog.refresh();
        self.catalog.states.values().map(|state| Arc::clone(&state.ids)).collect()
    }

    /// Makes the state after `ids` the last to go. So is the shallowest on the way there: that is a
    /// system prompt, which the next conversation will want.
    pub fn mark_used(&self, ids: &[u32]) {
        let on_the_way = self.catalog.states.values().filter(|state| ids.starts_with(&state.ids));
        if let Some(depth) = on_the_way.map(|state| state.ids.len()).min() {
            self.catalog.touch(&ids[..depth]);
        }
        self.catalog.touch(ids);
    }

    /// A conversation starts from its own states, which would in time push out those of its opening.
    /// The writer does the marking, since states that it has yet to write would otherwise count as newer.
    pub fn mark_all_on_the_way(&self, ids: &[u32]) {
        let _ = self.orders.send(Order::MarkAllOnTheWay(ids.into()));
    }

    /// A failed read is tried again. Only a file that is damaged both times is deleted.
    pub fn read(&mut self, processor: &Processor, ids: &[u32]) -> Option<Sequence<Processor>> {
        let first = match self.catalog.files.read(processor, ids) {
            Ok(sequence) => return Some(sequence),
            Err(first) => first,
        };
        let second = match self.catalog.files.read(processor, ids) {
            Ok(sequence) => return Some(sequence),
            Err(second) => second,
        };
        if first.is_damage() && second.is_damage() && first.path == second.path {
            self.catalog.discard(&second.path);
        } else {
            tracing::warn!(
                "cannot read {} ({}); it stays, and its text is processed again",
                second.path.display(),
                second.error
            );
        }
        None
    }

    /// In the background, so that no token waits for half a gigabyte. `ticket` comes back with the result.
    pub fn write(
        &self,
        ticket: u64,
        ids: Arc<[u32]>,
        sequence: Arc<Sequence<Processor>>,
        is_bulk: bool,
    ) {
        let _ = self.orders.send(Order::Write { ticket, ids, sequence, is_bulk });
    }

    pub fn erase(&self, ids: Arc<[u32]>) {
        let _ = self.orders.send(Order::Erase(ids));
    }

    pub fn next_written(&self, patience: Duration) -> Option<Written> {
        self.written.recv_timeout(patience).ok()
    }

    /// Waits for all that has been ordered.
    pub fn flush(&self) {
        let (done, wait) = mpsc::channel();
        let _ = self.orders.send(Order::Flush(done));
        let _ = wait.recv();
    }
}

impl Drop for StateStore {
    fn drop(&mut self) {
        self.flush();
    }
}
