//! The directory of saved states: what it holds, and keeping it under its cap. Several processes may
//! share it, so the files are the only truth.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::file::{Files, SPAN, STATE, is_damage};

/// Whatever their size: each is compared with every prompt.
const MOST_STATES: usize = 1000;
/// A span without a state may belong to one that another process is still writing.
const GRACE: Duration = Duration::from_secs(600);

pub struct Stored {
    pub ids: Arc<[u32]>,
    /// Its spans, then its own file.
    pub paths: Vec<PathBuf>,
}

pub struct Catalog {
    pub files: Files,
    pub states: HashMap<PathBuf, Stored>,
}

fn last_used(path: &Path) -> SystemTime {
    fs::metadata(path).and_then(|file| file.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

fn size(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |file| file.len())
}

impl Catalog {
    pub fn new(files: Files) -> Self {
        Self { files, states: HashMap::new() }
    }

    fn list(&self, kind: &str) -> io::Result<HashSet<PathBuf>> {
        let mut paths = HashSet::new();
        for entry in fs::read_dir(&self.files.directory)? {
            let entry = entry?;
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            if !is_hidden && entry.path().extension().is_some_and(|end| end == kind) {
                paths.insert(entry.path());
            }
        }
        Ok(paths)
    }

    /// Reads the ids of new files, and drops those that are damaged or foreign on two reads. Returns
    /// whether every state is known; until then, no span may be taken for unused.
    pub fn refresh(&mut self) -> bool {
        let listing = self.list(STATE);
        let mut knows_all = listing.is_ok();
        let present = listing.unwrap_or_default();
        self.states.retain(|path, _| present.contains(path));
        for path in present {
            if self.states.contains_key(&path) {
                continue;
            }
            let first = self.files.read_ids(&path);
            let was_damaged = first.as_ref().is_err_and(is_damage);
            match first.or_else(|_| self.files.read_ids(&path)) {
                Ok(ids) => {
                    drop(self.states.insert(path, Stored { paths: self.files.paths(&ids), ids }))
                }
                Err(error) if was_damaged && is_damage(&error) => self.discard(&path),
                Err(_) => knows_all = false,
            }
        }
        knows_all
    }

    /// Removes the state after `ids`, and the spans that no other state needs.
    pub fn erase(&mut self, ids: &[u32]) {
        let mut paths = self.files.paths(ids);
        let _ = paths.pop().map(fs::remove_file);
        if !self.refresh() {
            return;
        }
        for span in paths {
            if !self.states.values().any(|state| state.paths.contains(&span)) {
                let _ = fs::remove_file(span);
            }
        }
    }

    /// Removes a bad file, and the states that need it.
    pub fn discard(&mut self, bad: &Path) {
        if fs::remove_file(bad).is_ok() {
            tracing::warn!(
                "{} is damaged or belongs to other weights; its text is processed again",
                bad.display()
            );
        }
        for (path, _) in
            self.states.extract_if(|_, state| state.paths.iter().any(|path| path == bad))
        {
            let _ = fs::remove_file(path);
        }
    }

    pub fn touch(&self, ids: &[u32]) {
        let file = self.files.paths(ids).pop().and_then(|path| File::open(path).ok());
        let _ = file.map(|file| file.set_modified(SystemTime::now()));
    }

    /// Each with when it was last used and its size with its spans; the longest unused first.
    pub fn by_age(&self) -> Vec<(SystemTime, u64, &Stored)> {
        let entry = |(path, state): (&PathBuf, _)| (last_used(path), state);
        let mut states: Vec<(_, &Stored)> = self.states.iter().map(entry).collect();
        states.sort_by_key(|(used, state)| (*used, state.ids.len()));
        states
            .into_iter()
            .map(|(used, state)| (used, state.paths.iter().map(|path| size(path)).sum(), state))
            .collect()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes_besides(&[])
    }

    pub fn bytes_besides(&self, spared: &[PathBuf]) -> u64 {
        let paths = [STATE, SPAN].into_iter().flat_map(|kind| self.list(kind).unwrap_or_default());
        paths.filter(|path| !spared.contains(path)).map(|path| size(&path)).sum()
    }

    /// Removes the longest unused until the files take at most `most_bytes`. Those in `spared` stay,
    /// and do not count.
    pub fn trim(&mut self, most_bytes: u64, spared: &[PathBuf]) {
        let knows_all = self.refresh();
        let mut kept = HashSet::<&PathBuf>::from_iter(spared);
        let mut bytes = 0;
        let states = self.by_age();
        for (newer, (.., state)) in states.iter().rev().enumerate() {
            let own = state.paths.iter().filter(|path| !kept.contains(path));
            let with_it = bytes + own.map(|path| size(path)).sum::<u64>();
            if with_it > most_bytes || newer + 1 >= MOST_STATES {
                break;
            }
            bytes = with_it;
            kept.extend(&state.paths);
        }
        // States before their spans, so that a kill leaves none incomplete.
        let used = states.iter().flat_map(|(.., state)| state.paths.iter().rev().cloned());
        let is_old = |path: &PathBuf| {
            bytes + size(path) > most_bytes
                || last_used(path).elapsed().is_ok_and(|age| age > GRACE)
        };
        let unused = self.list(SPAN).unwrap_or_default().into_iter().filter(is_old);
        for path in used.chain(unused).filter(|path| !kept.contains(path)) {
            if knows_all || self.states.contains_key(&path) {
                let _ = fs::remove_file(path);
            }
        }
    }
}
