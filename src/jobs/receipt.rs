//! A job's output file, with the journal and the receipt beside it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Job, Journal};
use crate::checkpoint::{hex, read_json};
use crate::io::{remove_abandoned_parts, sync_directory_of, write_atomically};

const VERSION: u64 = 1;

pub struct Destination {
    pub output: PathBuf,
    pub journal: PathBuf,
    pub receipt: PathBuf,
}

struct Hashing<W>(W, Sha256);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).inspect(|&count| self.1.update(&bytes[..count]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// All of a receipt that is known beforehand.
fn heading(job: &dyn Job) -> Value {
    let mut heading = job.terms();
    heading["millrace_receipt"] = VERSION.into();
    heading["presentation"] = job.presentation();
    heading
}

impl Destination {
    pub fn new(output: &Path, input: &Path) -> Result<Self> {
        let name = output.display();
        if let Ok(there) = output.metadata() {
            ensure!(
                there.is_file(),
                "--output {name} is not a file.\nName a file, such as results.csv."
            );
            let is_input = input
                .metadata()
                .is_ok_and(|input| (input.dev(), input.ino()) == (there.dev(), there.ino()));
            ensure!(
                !is_input,
                "--output {name} is the input, which would be lost.\nName another file."
            );
        }
        // Through a link, and not over it.
        let output = fs::canonicalize(output).or_else(|_| path::absolute(output))?;
        ensure!(
            output.parent().is_some_and(Path::is_dir),
            "the directory of --output {name} does not exist.\nMake it, or name another."
        );
        Ok(Self {
            journal: output.with_added_extension("journal"),
            receipt: output.with_added_extension("receipt.json"),
            output,
        })
    }

    /// If the output is what this job would write: how many of its items failed.
    pub fn finished(&self, job: &dyn Job) -> Option<usize> {
        let receipt = read_json(&self.receipt).ok()?;
        heading(job).as_object()?.iter().all(|(key, value)| receipt[key] == *value).then_some(())?;
        let mut hashing = Hashing(io::sink(), Sha256::new());
        io::copy(&mut File::open(&self.output).ok()?, &mut hashing).ok()?;
        (receipt["results_sha256"] == hex(&hashing.1.finalize()))
            .then_some(receipt["failed"].as_u64()? as usize)
    }

    /// The journal goes last, so that a stop at any point loses nothing.
    pub fn publish(&self, job: &dyn Job, journal: Journal) -> Result<()> {
        let (mut receipt, progress) = (heading(job), journal.progress(0.0));
        let cannot_write = |error: io::Error| {
            anyhow!(
                "cannot write {}: {error}.\nMake room on that disk and run the same command; the work is kept.",
                self.output.display()
            )
        };
        self.output.parent().into_iter().for_each(remove_abandoned_parts);
        write_atomically(&self.output, |out| {
            let mut out = Hashing(BufWriter::new(out), Sha256::new());
            receipt["header_bytes"] =
                job.write(&journal, &mut out).map_err(io::Error::other)?.into();
            out.flush()?;
            receipt["results_sha256"] = hex(&out.1.finalize()).into();
            Ok(())
        })
        .map_err(cannot_write)?;
        for (key, value) in [
            ("items", json!(progress.done)),
            ("failed", json!(progress.failed)),
            ("version", json!(env!("CARGO_PKG_VERSION"))),
        ] {
            receipt[key] = value;
        }
        write_atomically(&self.receipt, |out| writeln!(out, "{receipt:#}"))
            .map_err(cannot_write)?;
        sync_directory_of(&self.output);
        journal.remove();
        Ok(())
    }
}
