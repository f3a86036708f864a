//! Named JSON documents that hold users' text: in a private directory, or in memory where `--states` says so.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use crate::os::{create_private_dir, remove_abandoned_parts, write_durably};

pub struct Shelf {
    directory: Option<PathBuf>,
    /// Without a directory. The longest unused is the first.
    held: Mutex<Vec<Held>>,
    most_bytes: usize,
}

struct Held {
    name: String,
    bytes: Vec<u8>,
    changed: SystemTime,
}

/// A name may come from a URL.
fn is_plain(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    (1..=200).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(is_allowed)
}

impl Shelf {
    /// Without a directory it holds up to `most_bytes` in memory.
    pub fn new(directory: Option<PathBuf>, most_bytes: usize) -> Self {
        directory.iter().for_each(|directory| remove_abandoned_parts(directory));
        Self { directory, held: Mutex::default(), most_bytes }
    }

    pub fn is_on_disk(&self) -> bool {
        self.directory.is_some()
    }

    /// Each name with its time of change. Links are left out.
    pub fn list(&self) -> Vec<(String, SystemTime)> {
        let Some(directory) = &self.directory else {
            return self.held().iter().map(|it| (it.name.clone(), it.changed)).collect();
        };
        let listed = |entry: fs::DirEntry| {
            let name = entry.file_name().to_str()?.strip_suffix(".json")?.to_owned();
            let file = entry.metadata().ok().filter(|file| file.is_file() && is_plain(&name))?;
            Some((name, file.modified().ok()?))
        };
        fs::read_dir(directory).into_iter().flatten().flatten().filter_map(listed).collect()
    }

    fn held(&self) -> MutexGuard<'_, Vec<Held>> {
        self.held.lock().expect("no holder panics")
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        self.directory.as_ref().map(|directory| directory.join(format!("{name}.json")))
    }

    pub fn get(&self, name: &str) -> io::Result<Vec<u8>> {
        if let Some(path) = self.path(name).filter(|_| is_plain(name)) {
            return fs::read(path);
        }
        let mut held = self.held();
        let place = held.iter().position(|it| it.name == name).ok_or(ErrorKind::NotFound)?;
        let bytes = held[place].bytes.clone();
        held[place..].rotate_left(1);
        Ok(bytes)
    }

    /// Memory that is full gives [`ErrorKind::OutOfMemory`].
    pub fn put(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        if let Some((directory, path)) = self.directory.as_ref().zip(self.path(name)) {
            // The directory may have been erased while we ran.
            create_private_dir(directory)?;
            return write_durably(&path, bytes);
        }
        let mut held = self.held();
        let others: usize = held.iter().filter(|it| it.name != name).map(|it| it.bytes.len()).sum();
        if others + bytes.len() > self.most_bytes {
            return Err(ErrorKind::OutOfMemory.into());
        }
        held.retain(|it| it.name != name);
        held.push(Held { name: name.into(), bytes: bytes.into(), changed: SystemTime::now() });
        Ok(())
    }

    /// Drops the longest unused from memory until `bytes` more would fit.
    pub fn make_room(&self, bytes: usize) {
        let Some(room) = self.most_bytes.checked_sub(bytes) else { return };
        let mut held = self.held();
        let mut total: usize = held.iter().map(|it| it.bytes.len()).sum();
        while total > room {
            total -= held.remove(0).bytes.len();
        }
    }

    pub fn remove(&self, name: &str) -> io::Result<()> {
        if let Some(path) = self.path(name).filter(|_| is_plain(name)) {
            return fs::remove_file(path);
        }
        let mut held = self.held();
        let place = held.iter().position(|it| it.name == name).ok_or(ErrorKind::NotFound)?;
        held.remove(place);
        Ok(())
    }
}
