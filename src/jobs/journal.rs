//! What a job has done so far, in a file that only grows.
//!
//! Each line is `CHECKSUM KIND ITEM JSON`, so a torn or damaged one costs only its own work. The first
//! line holds the terms.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};

use super::Progress;
use super::cache::{Cache, Key};
use super::seal::{seal, unseal};
use crate::documents::input::At;
use crate::os::{sync_directory_of, sync_file};

/// The key of the number of items in the terms.
const ITEMS: &str = "items";
const VERSION: u64 = 1;
const CHECKSUM_DIGITS: usize = 16;
const REUSE_HINT: &str = " To keep the finished items that are unchanged, delete only the journal and run the same command.";
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Terms,
    /// A note on an unfinished item, from which a later run resumes the item.
    Running,
    Done,
    Failed,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Terms, Self::Running, Self::Done, Self::Failed];

    fn name(self) -> &'static str {
        match self {
            Self::Terms => "terms",
            Self::Running => "running",
            Self::Done => "done",
            Self::Failed => "failed",
        }
    }
}

/// A line whose checksum is right.
struct Entry<'a> {
    /// `None` for a kind that this version does not know.
    kind: Option<Kind>,
    item: usize,
    json: &'a str,
}

impl<'a> Entry<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let (kind, rest) = unseal(line)?.split_once(' ')?;
        let (item, json) = rest.split_once(' ')?;
        let kind = Kind::ALL.into_iter().find(|known| known.name() == kind);
        Some(Self { kind, item: item.parse().ok()?, json })
    }
}

fn parse_terms(line: &[u8]) -> Option<Value> {
    serde_json::from_str(Entry::parse(line)?.json).ok()
}

/// An item is open until [`Journal::finish`] gives it its result.
#[derive(Clone, Copy, PartialEq)]
enum ItemState {
    Open,
    /// The result's line starts at this offset, which is never 0 since the terms come first.
    Finished(NonZero<u64>),
}

pub struct Journal {
    path: PathBuf,
    file: File,
    bytes: u64,
    items: Range<usize>,
    /// One state for each of `items`.
    states: Vec<ItemState>,
    /// The notes on open items that an earlier run left, in order.
    running: HashMap<usize, Vec<String>>,
    /// The finished items, the failed ones included.
    done: usize,
    failed: usize,
    /// When the oldest line that may not be on the disk yet was written.
    unsynced: Option<Instant>,
    /// Unless the caller puts another here, it serves this run alone.
    pub cache: Cache,
}

/// What a person would call the first thing that differs.
fn difference(old: &Value, new: &Value) -> &'static str {
    let causes = [
        ("millrace_journal", "was written by a newer millrace, or is damaged"),
        ("command", "belongs to another command"),
        ("input_sha256", "was made from another input: the input file has changed"),
        ("weights", "was made with another model"),
        ("tokenizer", "was made with another model's tokenizer"),
        ("precision", "was made with another --spine"),
        ("encoding", "was made with another --encoding"),
        ("shard", "belongs to another --shard"),
        ("arithmetic", "was made with another version's arithmetic"),
    ];
    causes
        .into_iter()
        .find(|(key, _)| old[key] != new[key])
        .map_or("was made with other settings", |(_, cause)| cause)
}

impl Journal {
    /// Whether the file is a journal, even one whose first line is torn or damaged.
    pub fn is_at(path: &Path) -> bool {
        let mut start = Vec::new();
        let _ = File::open(path).and_then(|file| file.take(1 << 20).read_to_end(&mut start));
        let has_terms =
            start.get(CHECKSUM_DIGITS..).is_some_and(|rest| rest.starts_with(b" terms "));
        has_terms
            || start.split_inclusive(|&byte| byte == b'\n').any(|line| Entry::parse(line).is_some())
    }

    /// Takes up the journal at `path` if it has these terms. One with work on other terms is refused,
    /// unless `restarts`.
    pub fn open(path: &Path, terms: &Value, items: Range<usize>, restarts: bool) -> Result<Self> {
        let name = path.display();
        let file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(path);
        let file = file.map_err(|error| {
            anyhow!("cannot write {name}: {error}.\nGive --output a path in a writable directory.")
        })?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            bail!(
                "another millrace is at work on {name}.\nWait for it to end, or choose another --output."
            );
        }
        let mut journal = Self {
            path: path.to_owned(),
            file,
            bytes: 0,
            states: vec![ItemState::Open; items.len()],
            items,
            running: HashMap::new(),
            done: 0,
            failed: 0,
            unsynced: None,
            cache: Cache::nameless_in(path.parent().unwrap_or(Path::new("."))),
        };
        let mut own = json!({ "millrace_journal": VERSION });
        for (key, value) in terms.as_object().into_iter().flatten() {
            own[key] = value.clone();
        }
        // The same input may be read as one row more or fewer, which would shift every result.
        own[ITEMS] = journal.items.len().into();
        if !restarts {
            journal.load(&own)?;
        }
        journal.file.set_len(journal.bytes).map_err(|error| journal.cannot_write(error))?;
        if journal.bytes == 0 {
            journal.append(Kind::Terms, 0, &own.to_string())?;
            journal.sync()?;
            sync_directory_of(path);
        }
        Ok(journal)
    }

    /// The terms of the journal at `path`; `None` if it is absent or its first line is damaged.
    pub fn terms_at(path: &Path) -> Result<Option<Value>> {
        let mut line = Vec::new();
        match File::open(path).and_then(|file| BufReader::new(file).read_until(b'\n', &mut line)) {
            Ok(_) => Ok(parse_terms(&line)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(crate::documents::input::unreadable(path, error)),
        }
    }

    fn load(&mut self, terms: &Value) -> Result<()> {
        let file = self.file.try_clone()?;
        let path = self.path.clone();
        let mut line = Vec::new();
        let mut reader = BufReader::new(At(&file, 0));
        let mut read = |line: &mut Vec<u8>| {
            line.clear();
            reader
                .read_until(b'\n', line)
                .map_err(|error| crate::documents::input::unreadable(&path, error))
        };
        let mut end = read(&mut line)? as u64;
        let mut found = parse_terms(&line).unwrap_or_default();
        // Version 1 may leave out the number of items, and such a journal must still open.
        if let Some(members) = found.as_object_mut() {
            members.entry(ITEMS).or_insert_with(|| terms[ITEMS].clone());
        }
        if found != *terms {
            let has_work = read(&mut line)? > 0;
            anyhow::ensure!(
                !has_work,
                "{} {}, so its work cannot be used.\nGo back to that, choose another --output, or add --restart to discard the work.{}",
                self.path.display(),
                difference(&found, terms),
                if found["input_sha256"] == terms["input_sha256"] { "" } else { REUSE_HINT }
            );
            return Ok(());
        }
        while read(&mut line)? > 0 && line.ends_with(b"\n") {
            if let Some(entry) = Entry::parse(&line).filter(|entry| self.lacks(entry.item)) {
                match entry.kind {
                    Some(Kind::Running) => {
                        self.running.entry(entry.item).or_default().push(entry.json.into());
                    }
                    Some(kind @ (Kind::Done | Kind::Failed)) => self.finish(entry.item, kind, end),
                    Some(Kind::Terms) | None => {}
                }
            }
            end += line.len() as u64;
        }
        self.bytes = end;
        Ok(())
    }

    fn finish(&mut self, item: usize, kind: Kind, offset: u64) {
        let offset = NonZero::new(offset).expect("the terms come before any result");
        self.states[item - self.items.start] = ItemState::Finished(offset);
        self.running.remove(&item);
        self.done += 1;
        self.failed += usize::from(kind == Kind::Failed);
    }

    fn cannot_write(&self, error: io::Error) -> anyhow::Error {
        anyhow!(
            "cannot write {}: {error}.\nMake room on that disk and run the same command; the work so far is kept.",
            self.path.display()
        )
    }

    fn append(&mut self, kind: Kind, item: usize, json: &str) -> Result<()> {
        let line = seal(&format!("{} {item} {json}", kind.name()));
        self.file
            .write_all_at(line.as_bytes(), self.bytes)
            .map_err(|error| self.cannot_write(error))?;
        self.bytes += line.len() as u64;
        self.unsynced.get_or_insert_with(Instant::now);
        Ok(())
    }

    pub fn record(&mut self, item: usize, result: &Result<Value, Value>) -> Result<()> {
        let (kind, json) = match result {
            Ok(json) => (Kind::Done, json),
            Err(json) => (Kind::Failed, json),
        };
        let offset = self.bytes;
        self.append(kind, item, &json.to_string())?;
        self.finish(item, kind, offset);
        Ok(())
    }

    /// Keeps a result for the items that equal the one that it was computed for.
    pub fn share(&mut self, key: Key, result: &Value) -> Result<()> {
        self.cache.insert(key, &result.to_string()).map_err(|error| self.cannot_write(error))
    }

    /// Like [`Self::record`], for a result that is already JSON.
    pub fn record_known(&mut self, item: usize, json: &str) -> Result<()> {
        let offset = self.bytes;
        self.append(Kind::Done, item, json)?;
        self.finish(item, Kind::Done, offset);
        Ok(())
    }

    pub fn note_running(&mut self, item: usize, json: &str) -> Result<()> {
        self.append(Kind::Running, item, json)
    }

    pub fn take_running(&mut self, item: usize) -> Vec<String> {
        self.running.remove(&item).unwrap_or_default()
    }

    /// A sync guards against a power cut. A kill loses nothing that has been recorded.
    pub fn sync(&mut self) -> Result<()> {
        if self.unsynced.take().is_none() {
            return Ok(());
        }
        sync_file(&self.file)
            .and_then(|()| self.cache.sync())
            .map_err(|error| self.cannot_write(error))
    }

    pub fn sync_if_due(&mut self) -> Result<()> {
        if self.unsynced.is_some_and(|since| since.elapsed() >= SYNC_INTERVAL) {
            self.sync()
        } else {
            Ok(())
        }
    }

    /// Whether `item` is one of this job's items, and has no result yet.
    pub fn lacks(&self, item: usize) -> bool {
        self.items.contains(&item) && self.states[item - self.items.start] == ItemState::Open
    }

    pub fn progress(&self, begun: f64) -> Progress {
        Progress { done: self.done, failed: self.failed, begun }
    }

    pub fn is_complete(&self) -> bool {
        self.done == self.items.len()
    }

    /// An item's JSON, as `Err` if the item has failed; `None` if it has no result.
    pub fn result(&self, item: usize) -> Result<Option<Result<String, String>>> {
        let ItemState::Finished(offset) = self.states[item - self.items.start] else {
            return Ok(None);
        };
        let mut line = Vec::new();
        let mut reader = BufReader::with_capacity(1024, At(&self.file, offset.get()));
        let read = reader.read_until(b'\n', &mut line);
        let Entry { kind, json, .. } =
            read.ok().and_then(|_| Entry::parse(&line)).with_context(|| {
                format!(
                    "{} is damaged.\nRun the same command again, which redoes what was lost.",
                    self.path.display()
                )
            })?;
        Ok(Some(if kind == Some(Kind::Done) { Ok(json.into()) } else { Err(json.into()) }))
    }

    pub fn remove(self) {
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(path: &Path) -> Vec<u8> {
        let mut journal = Journal::open(path, &json!({ "weights": "a" }), 5..8, false).unwrap();
        journal.note_running(7, "[1]").unwrap();
        journal.record(6, &Ok(json!("six\n"))).unwrap();
        journal.record(5, &Err(json!("five"))).unwrap();
        fs::read(path).unwrap()
    }

    #[test]
    fn a_cut_or_a_flipped_byte_anywhere_costs_only_its_own_line() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("journal");
        let whole = written(&path);
        let ends = Vec::from_iter((1..=whole.len()).filter(|&end| whole[end - 1] == b'\n'));
        let open = || Journal::open(&path, &json!({ "weights": "a" }), 5..8, false).unwrap();
        for cut in 0..=whole.len() {
            fs::write(&path, &whole[..cut]).unwrap();
            let mut journal = open();
            assert_eq!(
                [journal.take_running(7) == ["[1]"], !journal.lacks(6), !journal.lacks(5)],
                [1, 2, 3].map(|line| cut >= ends[line])
            );
            journal.record(7, &Ok(json!(7))).unwrap();
            drop(journal);
            assert_eq!(open().result(7).unwrap(), Some(Ok("7".into())));
        }
        for at in ends[1]..ends[2] - 1 {
            let mut damaged = whole.clone();
            damaged[at] ^= 1;
            fs::write(&path, damaged).unwrap();
            assert_eq!(
                [6, 5].map(|item| open().result(item).unwrap()),
                [None, Some(Err("\"five\"".into()))]
            );
        }
    }

    #[test]
    fn work_on_another_number_of_items_is_refused_if_the_journal_states_it() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("journal");
        written(&path);
        let open = |items| Journal::open(&path, &json!({ "weights": "a" }), items, false);
        assert!(open(5..9).err().unwrap().to_string().contains("other settings"));
        let lines = [r#"terms 0 {"millrace_journal":1,"weights":"a"}"#, "done 6 6"];
        fs::write(&path, lines.map(seal).concat()).unwrap();
        assert_eq!(open(5..9).unwrap().result(6).unwrap(), Some(Ok("6".into())));
    }

    #[test]
    fn work_on_other_terms_is_kept_until_a_restart_and_a_second_user_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("journal");
        let whole = written(&path);
        let open = |restarts| Journal::open(&path, &json!({ "weights": "b" }), 5..8, restarts);
        assert!(
            open(false).err().unwrap().to_string().contains("another model")
                && fs::read(&path).unwrap() == whole
        );
        let fresh = open(true).unwrap();
        assert!(
            fresh.lacks(6) && open(true).err().unwrap().to_string().contains("another millrace")
        );
    }
}
