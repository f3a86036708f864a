//! The thread that writes states, and keeps their directory under its cap.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};

use super::Catalog;
use crate::checkpoint::Config;
use crate::compute::Processor;
use crate::model::{Sequence, footprint};
use crate::os::system::{free_disk_bytes, show_bytes};
use crate::os::{create_private_dir, remove_abandoned_parts};

/// Left free on the drive, unless a state is small beside what is free.
const SPARE_BYTES: u64 = 1 << 30;
/// A job's states take at most this part of the cap, so that they cannot push out all conversations.
const BULK_DIVISOR: u64 = 4;

pub enum Order {
    Write {
        ticket: u64,
        ids: Arc<[u32]>,
        sequence: Arc<Sequence<Processor>>,
        is_bulk: bool,
    },
    Erase(Arc<[u32]>),
    MarkAllOnTheWay(Arc<[u32]>),
    /// Dropped once all before it is done.
    Flush(Sender<()>),
}

pub struct Written {
    pub ticket: u64,
    pub succeeded: bool,
}

pub struct Writer {
    catalog: Catalog,
    processor: Processor,
    config: Config,
    most_bytes: u64,
    /// The states that were written for jobs, each with its size; the oldest first.
    bulk: VecDeque<(Arc<[u32]>, u64)>,
}

impl Writer {
    pub fn new(catalog: Catalog, processor: Processor, config: Config, most_bytes: u64) -> Self {
        Self { catalog, processor, config, most_bytes, bulk: VecDeque::new() }
    }

    pub fn run(mut self, orders: &Receiver<Order>, reports: &Sender<Written>) {
        remove_abandoned_parts(&self.catalog.files.directory);
        let mut has_noted = false;
        for order in orders {
            match order {
                Order::Write { ticket, ids, sequence, is_bulk } => {
                    let outcome = self.write(&ids, &sequence, is_bulk);
                    // The engine counts on the memory as soon as it hears of the write.
                    drop(sequence);
                    if let Err(error) = &outcome
                        && !std::mem::replace(&mut has_noted, true)
                    {
                        let directory = self.catalog.files.directory.display();
                        tracing::warn!(
                            "cannot save a state in {directory} ({error}); its text may have to be processed again"
                        );
                    }
                    let _ = reports.send(Written { ticket, succeeded: outcome.is_ok() });
                }
                Order::Erase(ids) => {
                    self.bulk.retain(|(other, _)| *other != ids);
                    self.catalog.erase(&ids);
                }
                Order::MarkAllOnTheWay(ids) => {
                    self.catalog.refresh();
                    let all = self.catalog.states.values();
                    for state in all.filter(|state| ids.starts_with(&state.ids)) {
                        self.catalog.touch(&state.ids);
                    }
                }
                Order::Flush(done) => drop(done),
            }
        }
    }

    /// Older states make room only once the new one is safe, unless the drive cannot hold both.
    fn write(
        &mut self,
        ids: &Arc<[u32]>,
        sequence: &Sequence<Processor>,
        is_bulk: bool,
    ) -> io::Result<()> {
        let paths = self.catalog.files.paths(ids);
        if paths.iter().all(|path| path.exists()) {
            self.catalog.touch(ids);
            return Ok(());
        }
        // The directory may have been erased while we ran.
        create_private_dir(&self.catalog.files.directory)?;
        let bytes =
            footprint::sequence_bytes(&self.config, ids.len()) + sequence.draft_cache.bytes();
        let bytes = (bytes + size_of_val(&**ids)) as u64;
        let room = self
            .most_bytes
            .checked_sub(bytes)
            .ok_or_else(|| too_large(bytes, "--states-size allows"))?;
        self.clear_drive(ids, bytes, &paths)?;
        self.catalog.files.write(&self.processor, ids, sequence)?;
        if is_bulk {
            self.count_bulk(ids, bytes);
        }
        self.catalog.trim(room, &paths);
        Ok(())
    }

    /// Frees room for `bytes` on a drive that is nearly full. The state that this one follows on stays.
    fn clear_drive(&mut self, ids: &[u32], bytes: u64, paths: &[PathBuf]) -> io::Result<()> {
        let Some(free) = free_disk_bytes(&self.catalog.files.directory) else { return Ok(()) };
        let lacking = (bytes + SPARE_BYTES.min(100 * bytes)).saturating_sub(free);
        if lacking == 0 {
            return Ok(());
        }
        self.catalog.refresh();
        let earlier = self.catalog.states.values().filter(|state| ids.starts_with(&state.ids));
        let predecessor = earlier.max_by_key(|state| state.ids.len());
        let spared = [paths, predecessor.map_or(&[], |state| &state.paths)].concat();
        let room = self.catalog.bytes_besides(&spared).checked_sub(lacking);
        self.catalog.trim(room.ok_or_else(|| too_large(bytes, "the drive has room for"))?, &spared);
        Ok(())
    }

    fn count_bulk(&mut self, ids: &Arc<[u32]>, bytes: u64) {
        self.bulk.push_back((Arc::clone(ids), bytes));
        while self.bulk.len() > 1
            && self.bulk.iter().map(|(_, bytes)| bytes).sum::<u64>()
                > self.most_bytes / BULK_DIVISOR
        {
            let (oldest, _) = self.bulk.pop_front().expect("there are several");
            self.catalog.erase(&oldest);
        }
    }
}

fn too_large(bytes: u64, limit: &str) -> io::Error {
    io::Error::other(format!("it takes {}, which is more than {limit}", show_bytes(bytes)))
}
