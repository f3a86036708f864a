//! Uploaded files and batches on disk. Each has a record, which is its object in OpenAI's API.

use std::fs;
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::records::{BatchRecord, FileRecord, Record, Transition};
use crate::checkpoint::read_json;
use crate::engine::fresh_seed;
use crate::os::{create_private_dir, write_durably};
use crate::server::unix_time;

const VERSION: u64 = 1;

/// The content of a record's file.
#[derive(Deserialize, Serialize)]
struct Stored<R> {
    millrace_record: u64,
    object: R,
}

pub struct Store {
    /// The places where the store may be, the preferred one first.
    directories: Vec<PathBuf>,
    changing: Mutex<()>,
}

/// Ids sort in the order in which they were made.
pub fn fresh_id<R: Record>() -> String {
    format!(
        "{}{:016x}{:08x}",
        R::ID_PREFIX,
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
        fresh_seed() as u32
    )
}

impl Store {
    pub fn new(directories: Vec<PathBuf>) -> Self {
        Self { directories, changing: Mutex::default() }
    }

    /// The directory is made at the first upload, so that a server which gets none writes nothing.
    pub fn writable(&self) -> io::Result<&PathBuf> {
        let is_writable = |directory: &&PathBuf| {
            create_private_dir(directory).and_then(|()| tempfile::tempfile_in(directory)).is_ok()
        };
        let found = self.existing().into_iter().chain(&self.directories).find(is_writable);
        found.ok_or_else(|| {
            io::Error::other("there is no writable directory; set MILLRACE_HOME to one")
        })
    }

    fn existing(&self) -> Option<&PathBuf> {
        self.directories.iter().find(|directory| directory.is_dir())
    }

    /// `id` must be one that has a record, or is about to get one.
    pub fn path(&self, id: &str, kind: &str) -> PathBuf {
        self.existing().cloned().unwrap_or_default().join(format!("{id}.{kind}"))
    }

    /// Any text may be given for `id`.
    pub fn get<R: Record>(&self, id: &str) -> Option<R> {
        let is_ours =
            id.strip_prefix(R::ID_PREFIX)?.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if !is_ours || self.existing().is_none() {
            return None;
        }
        let stored: Stored<R> =
            serde_json::from_value(read_json(&self.path(id, "json")).ok()?).ok()?;
        (stored.millrace_record == VERSION).then_some(stored.object)
    }

    /// All records of one kind, the oldest first.
    pub fn list<R: Record>(&self) -> Vec<R> {
        let entries = self.existing().into_iter().flat_map(fs::read_dir).flatten().flatten();
        let mut ids = Vec::from_iter(entries.filter_map(|entry| {
            Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned())
        }));
        ids.sort_unstable();
        ids.iter().filter_map(|id| self.get(id)).collect()
    }

    pub fn put(&self, record: &impl Record) -> io::Result<()> {
        let path = self.path(record.id(), "json");
        let text = serde_json::to_vec(&Stored { millrace_record: VERSION, object: record })?;
        write_durably(&path, &text)
    }

    /// Returns the batch as it is after the transition.
    pub fn apply(&self, id: &str, transition: Transition) -> io::Result<BatchRecord> {
        let _alone = self.changing.lock().expect("no holder panics");
        let mut batch: BatchRecord = self.get(id).ok_or(io::ErrorKind::NotFound)?;
        batch.apply(transition, unix_time());
        self.put(&batch)?;
        Ok(batch)
    }

    /// Makes the record of a file whose content is in place.
    pub fn put_file(&self, id: &str, name: &str, purpose: &str) -> io::Result<FileRecord> {
        let bytes = self.path(id, "content").metadata()?.len();
        let file = FileRecord::new(id, bytes, name, purpose, unix_time());
        self.put(&file)?;
        Ok(file)
    }
}
