//! Results by what they were computed from, so that no item is computed twice: neither an equal one of the
//! same job, nor the same one when a command is repeated.
//!
//! After the heading each line is `CHECKSUM KEY JSON`. The file only grows, and a damaged line costs only
//! its own work.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::seal::{seal, unseal};
use crate::documents::input::At;
use crate::os::sync_file;

const HEADING: &[u8] = b"millrace cache 1\n";

pub type Key = u128;

/// Makes the keys of one job's items.
pub struct Keys(Sha256);

impl Keys {
    /// `settings` are all that shapes a result besides its item. Another release may render a prompt
    /// otherwise, so it has other keys.
    pub fn new(settings: &Value) -> Self {
        Self(Sha256::new_with_prefix(format!("{} {settings}\n", env!("CARGO_PKG_VERSION"))))
    }

    pub fn of(&self, item: &str) -> Key {
        let hash = self.0.clone().chain_update(item).finalize();
        Key::from_le_bytes(*hash.first_chunk().expect("a hash has 32 bytes"))
    }
}

pub struct Cache {
    /// The file, or the directory of a nameless one that ends with the process.
    path: PathBuf,
    is_nameless: bool,
    /// Absent until there is a result.
    file: Option<File>,
    bytes: u64,
    /// Where each result's line starts.
    offsets: HashMap<Key, u64>,
}

fn parse(line: &[u8]) -> Option<(Key, &str)> {
    let (key, json) = unseal(line)?.split_once(' ')?;
    Some((Key::from_str_radix(key, 16).ok()?, json))
}

impl Cache {
    pub fn nameless_in(directory: &Path) -> Self {
        Self { is_nameless: true, ..Self::empty(directory) }
    }

    /// The first result replaces whatever is at `path`.
    pub fn empty(path: &Path) -> Self {
        Self {
            path: path.into(),
            is_nameless: false,
            file: None,
            bytes: 0,
            offsets: HashMap::new(),
        }
    }

    /// Whether the file is a cache of this version, even one whose heading was cut short.
    pub fn is_at(path: &Path) -> bool {
        let mut line = Vec::new();
        let start = File::open(path).map(|file| io::Read::take(file, HEADING.len() as u64));
        start.and_then(|start| BufReader::new(start).read_until(b'\n', &mut line)).is_ok()
            && HEADING.starts_with(&line)
    }

    /// Reads the cache at `path`, and changes nothing. It is empty if there is none.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut cache = Self::empty(path);
        if !Self::is_at(path) {
            return Ok(cache);
        }
        let file = OpenOptions::new().read(true).write(true).open(path)?;
        let mut reader = BufReader::new(At(&file, 0));
        let mut line = Vec::new();
        while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            cache.offsets.extend(parse(&line).map(|(key, _)| (key, cache.bytes)));
            cache.bytes += line.len() as u64;
            line.clear();
        }
        cache.file = Some(file).filter(|_| cache.bytes > 0);
        Ok(cache)
    }

    pub fn is_empty(&self) -> bool {
        self.offsets.is_empty()
    }

    pub fn has(&self, key: Key) -> bool {
        self.offsets.contains_key(&key)
    }

    /// A result that cannot be read counts as absent, and is computed again.
    pub fn get(&self, key: Key) -> Option<String> {
        let mut line = Vec::new();
        let at = At(self.file.as_ref()?, *self.offsets.get(&key)?);
        BufReader::with_capacity(1024, at).read_until(b'\n', &mut line).ok()?;
        parse(&line).filter(|(found, _)| *found == key).map(|(_, json)| json.into())
    }

    pub fn insert(&mut self, key: Key, json: &str) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            absent => {
                let file = if self.is_nameless {
                    tempfile::tempfile_in(&self.path)?
                } else {
                    let mut options = OpenOptions::new();
                    options
                        .read(true)
                        .write(true)
                        .create(true)
                        .truncate(true)
                        .mode(0o600)
                        .open(&self.path)?
                };
                file.write_all_at(HEADING, 0)?;
                self.bytes = HEADING.len() as u64;
                absent.insert(file)
            }
        };
        let line = seal(&format!("{key:032x} {json}"));
        file.write_all_at(line.as_bytes(), self.bytes)?;
        self.offsets.insert(key, self.bytes);
        self.bytes += line.len() as u64;
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.as_ref().filter(|_| !self.is_nameless).map_or(Ok(()), sync_file)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::os::checksum;

    #[test]
    fn version_1_opens_and_a_cut_or_a_flipped_byte_costs_only_its_own_line() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("cache");
        let mut cache = Cache::empty(&path);
        cache.insert(1, "[0.25,0.75]").unwrap();
        cache.insert(2, "\"a longer result, which a later line overwrites in part\"").unwrap();
        let whole = fs::read(&path).unwrap();
        let rest = "00000000000000000000000000000001 [0.25,0.75]";
        let first = format!("millrace cache 1\n{:016x} {rest}\n", checksum(rest.as_bytes()));
        assert!(whole.starts_with(first.as_bytes()));
        for cut in 0..=whole.len() {
            fs::write(&path, &whole[..cut]).unwrap();
            Cache::open(&path).unwrap().insert(3, "3").unwrap();
            let found = [1, 2, 3].map(|key| Cache::open(&path).unwrap().get(key).is_some());
            assert_eq!(found, [cut >= first.len(), cut == whole.len(), true], "{cut}");
        }
        for at in HEADING.len()..first.len() - 1 {
            let mut damaged = whole.clone();
            damaged[at] ^= 1;
            fs::write(&path, damaged).unwrap();
            assert_eq!([1, 2].map(|key| Cache::open(&path).unwrap().has(key)), [false, true]);
        }
    }
}
