//! A job's output file, with the journal, the receipt and the cache beside it. A file in their place that
//! is not millrace's own, unchanged, is kept under another name.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use super::{Cache, Job, Journal};
use crate::checkpoint::read_json;
use crate::documents::hashing::{Hashing, sha256_of};
use crate::os::{
    is_same_file, keep_aside, remove_abandoned_parts, sync_directory_of, write_atomically,
    write_checked,
};

const VERSION_KEY: &str = "millrace_receipt";
const VERSION: u64 = 1;
const FOREIGN: &str = "was not written by millrace";

pub struct Destination {
    pub output: PathBuf,
    pub journal: PathBuf,
    pub receipt: PathBuf,
    pub cache: PathBuf,
}

/// All of a receipt that is known beforehand.
fn heading(job: &dyn Job) -> Value {
    let mut heading = job.terms();
    heading[VERSION_KEY] = VERSION.into();
    heading["presentation"] = job.presentation();
    heading
}

fn file_sha256(path: &Path) -> Option<String> {
    File::open(path).and_then(sha256_of).ok()
}

fn has_content(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}

impl Destination {
    /// `inputs` are all the files that the job reads.
    pub fn new(output: &Path, inputs: &[&Path]) -> Result<Self> {
        let name = output.display();
        ensure!(
            output.is_file() || !output.exists(),
            "--output {name} is not a file.\nName a file, such as results.csv."
        );
        // The results are written through a symbolic link, and not over it.
        let output = fs::canonicalize(output).or_else(|_| path::absolute(output))?;
        ensure!(
            output.parent().is_some_and(Path::is_dir),
            "the directory of --output {name} does not exist.\nMake it, or name another."
        );
        let journal = output.with_added_extension("journal");
        let receipt = output.with_added_extension("receipt.json");
        let cache = output.with_added_extension("cache");
        let paths = [
            ("", &output),
            ("'s journal", &journal),
            ("'s receipt", &receipt),
            ("'s cache", &cache),
        ];
        for (role, path) in paths {
            if let Some(input) = inputs.iter().find(|input| is_same_file(input, path)) {
                anyhow::bail!(
                    "--output {name}{role} is the input {}, which would be lost.\nName another file.",
                    input.display()
                );
            }
        }
        Ok(Self { output, journal, receipt, cache })
    }

    /// Whether `file` is one that this job has put beside its output, or is that output.
    pub fn has_written(&self, file: &Path) -> bool {
        let stem = self.output.file_stem().unwrap_or_default().to_string_lossy();
        let is_kept = file
            .file_name()
            .is_some_and(|name| name.to_string_lossy().starts_with(&format!("{stem}.kept-")))
            && file.canonicalize().is_ok_and(|file| file.parent() == self.output.parent());
        let own = [&self.output, &self.journal, &self.receipt, &self.cache];
        let is_own = is_kept || own.iter().any(|path| is_same_file(file, path));
        is_own && (self.journal.exists() || self.read_receipt().is_some())
    }

    fn read_receipt(&self) -> Option<Value> {
        read_json(&self.receipt).ok().filter(|receipt| receipt.get(VERSION_KEY).is_some())
    }

    /// The number of failed items, if the output is already what this job would write.
    pub fn finished(&self, job: &dyn Job) -> Option<usize> {
        let mut receipt = self.read_receipt()?;
        let failed = receipt["failed"].as_u64()? as usize;
        if receipt["items"] != job.items().len() {
            return None;
        }
        let results_sha256 = receipt["results_sha256"].take();
        let members = receipt.as_object_mut()?;
        for outcome in ["header_bytes", "results_sha256", "items", "failed", "version"] {
            members.remove(outcome);
        }
        let is_current = receipt == heading(job) && results_sha256 == file_sha256(&self.output)?;
        (is_current && (failed == 0 || !job.follows_its_input())).then_some(failed)
    }

    /// Why the file at the output's path must not be replaced, if there is such a file.
    pub fn reason_to_keep_output(&self) -> Option<&'static str> {
        if !has_content(&self.output) {
            return None;
        }
        let Some(receipt) = self.read_receipt() else { return Some(FOREIGN) };
        let is_unchanged =
            file_sha256(&self.output).is_some_and(|sha256| receipt["results_sha256"] == sha256);
        (!is_unchanged).then_some("has changed since millrace wrote it")
    }

    /// With its cache. The journal's lock guards both.
    pub fn open_journal(&self, job: &dyn Job, restarts: bool) -> Result<Journal> {
        let make_way = |path: &Path, is_ours: fn(&Path) -> bool, reason| {
            if has_content(path) && !is_ours(path) {
                keep_aside(path, reason).map_err(|error| {
                    anyhow!(
                        "cannot move {} aside: {error}.\nChoose another --output.",
                        path.display()
                    )
                })?;
            }
            anyhow::Ok(())
        };
        make_way(&self.journal, Journal::is_at, "is not a millrace journal")?;
        let terms = job.terms();
        let has_other_input = |old: Value| {
            let differs = |(key, value): &(&String, &Value)| old[key.as_str()] != **value;
            terms
                .as_object()
                .into_iter()
                .flatten()
                .filter(differs)
                .map(|(key, _)| key)
                .eq(["input_sha256"])
        };
        // The cache has all that such a journal has finished.
        let is_outdated = job.follows_its_input()
            && Journal::terms_at(&self.journal)?.is_some_and(has_other_input);
        let mut journal =
            Journal::open(&self.journal, &terms, job.items(), restarts || is_outdated)?;
        make_way(&self.cache, Cache::is_at, "is not a cache of this millrace's")?;
        if restarts && has_content(&self.cache) {
            fs::remove_file(&self.cache).map_err(|error| self.cannot_use_cache(&error))?;
        }
        journal.cache = self.open_cache()?;
        Ok(journal)
    }

    pub fn open_cache(&self) -> Result<Cache> {
        Cache::open(&self.cache).map_err(|error| self.cannot_use_cache(&error))
    }

    fn cannot_use_cache(&self, error: &io::Error) -> anyhow::Error {
        anyhow!(
            "cannot use {}: {error}.\nMake it writable, or delete it and have its results computed again.",
            self.cache.display()
        )
    }

    /// The journal goes last, so that a stop at any point loses nothing.
    pub fn publish(&self, job: &dyn Job, journal: Journal) -> Result<()> {
        self.write_files(job, &journal).map_err(|error| {
            anyhow!(
                "cannot write {}: {error}.\nMake room on that disk and run the same command; the work is kept.",
                self.output.display()
            )
        })?;
        sync_directory_of(&self.output);
        journal.remove();
        Ok(())
    }

    fn write_files(&self, job: &dyn Job, journal: &Journal) -> io::Result<()> {
        if let Some(directory) = self.output.parent() {
            remove_abandoned_parts(directory);
        }
        let mut receipt = heading(job);
        let fill = |out: &mut dyn Write| {
            let mut out = Hashing::new(BufWriter::new(out));
            let header_bytes = job.write(journal, &mut out).map_err(io::Error::other)?;
            receipt["header_bytes"] = header_bytes.into();
            receipt["results_sha256"] = out.finish()?.into();
            Ok(())
        };
        write_checked(&self.output, fill, |results| self.make_way_for(results))?;

        let progress = journal.progress(0.0);
        receipt["items"] = json!(progress.done);
        receipt["failed"] = json!(progress.failed);
        receipt["version"] = json!(env!("CARGO_PKG_VERSION"));
        if has_content(&self.receipt) && self.read_receipt().is_none() {
            keep_aside(&self.receipt, FOREIGN)?;
        }
        write_atomically(&self.receipt, |out| writeln!(out, "{receipt:#}"))
    }

    fn make_way_for(&self, results: &Path) -> io::Result<()> {
        let Some(reason) = self.reason_to_keep_output() else { return Ok(()) };
        // A run that was killed before its receipt has left these very results.
        let is_same = file_sha256(&self.output) == Some(sha256_of(File::open(results)?)?);
        if !is_same {
            keep_aside(&self.output, reason)?;
        }
        Ok(())
    }
}
