//! The conversations that `chat` keeps by itself, each in a file of its own, so that a closed
//! terminal, a crash or a second chat costs none of them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::transcript::Version;
use crate::api::transcript::fresh_name;
use crate::os::{is_same_file, remove_abandoned_parts, write_durably};

/// A link to the conversation that was kept last, for scripts.
const LATEST: &str = "last.json";

pub struct Archive {
    directory: PathBuf,
    /// The file that the open conversation goes on in.
    current: Option<Version>,
    /// A failure is told once, until a write succeeds again.
    is_failing: bool,
}

impl Archive {
    pub fn new(directory: PathBuf) -> Self {
        remove_abandoned_parts(&directory);
        Self { directory, current: None, is_failing: false }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing
    }

    /// The other conversations and when each was kept, the latest first.
    pub fn list(&self) -> Vec<(SystemTime, PathBuf)> {
        let is_current =
            |path: &Path| self.current.as_ref().is_some_and(|own| is_same_file(&own.path, path));
        let mut kept = Vec::new();
        for entry in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            let path = entry.path();
            let is_json = path.extension().is_some_and(|extension| extension == "json");
            let Ok(file) = entry.metadata() else { continue };
            if file.is_file() && is_json && !is_current(&path) {
                kept.push((file.modified().unwrap_or(SystemTime::UNIX_EPOCH), path));
            }
        }
        kept.sort_by(|one, other| other.cmp(one));
        kept
    }

    pub fn begin_anew(&mut self) {
        self.current = None;
    }

    /// A conversation goes on in the file that it came from only if that is one of the archive's.
    pub fn go_on_from(&mut self, loaded: &Version) {
        let is_own =
            loaded.path.parent().is_some_and(|folder| is_same_file(folder, &self.directory));
        self.current = (is_own && !loaded.path.ends_with(LATEST)).then(|| loaded.clone());
    }

    pub fn keep(&mut self, transcript: &str) {
        let outcome = self.write(transcript);
        if let (Err(error), false) = (&outcome, self.is_failing) {
            tracing::warn!(
                "cannot keep this conversation in {}: {error}; make room there, or /save it elsewhere",
                self.directory.display()
            );
        }
        self.is_failing = outcome.is_err();
    }

    fn write(&mut self, transcript: &str) -> io::Result<()> {
        // Another chat may have loaded the same file. Some filesystems have no locks.
        let lock = File::open(&self.directory)?;
        let _ = lock.lock();
        let own = self.current.as_ref().filter(|current| current.is_unchanged());
        let path = own.map_or_else(|| self.new_path(), |own| own.path.clone());
        write_durably(&path, transcript.as_bytes())?;
        self.current = Some(Version::new(&path, transcript.as_bytes()));
        // The link is a convenience, and some filesystems have none.
        let _ = self.link_as_latest(&path);
        Ok(())
    }

    fn new_path(&self) -> PathBuf {
        self.directory.join(format!("{}.json", fresh_name()))
    }

    fn link_as_latest(&self, path: &Path) -> io::Result<()> {
        let latest = self.directory.join(LATEST);
        match latest.symlink_metadata() {
            // Version 0.1.0 kept a conversation itself under this name.
            Ok(file) if file.is_file() => fs::rename(&latest, self.new_path())?,
            _ => {}
        }
        let link = latest.with_extension("link");
        let _ = fs::remove_file(&link);
        symlink(path.file_name().unwrap_or_default(), &link)?;
        fs::rename(link, latest)
    }
}
