//! Works through the unfinished batches, the oldest first, on a thread of its own.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::records::{
    BatchRecord, Counts, Defaults, Errors, FileRecord, Record, Results, Status, Transition,
};
use super::store::Store;
use crate::api::{Intake, Kind};
use crate::jobs::batch::Batch;
use crate::jobs::{Input, Job, Journal, Progress, Room, Shard};
use crate::os::{Awake, write_atomically};
use crate::server::Server;
use crate::server::background::{Background, Stopping};
use crate::text::Effort;

const POLL: Duration = Duration::from_millis(100);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// A batch that a fault has stopped keeps its work, and is tried again after this time.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// When the server stops, so does the running batch, which the next server resumes.
pub fn start(server: &Arc<Server>) -> Result<Background> {
    let server = Arc::clone(server);
    Background::start("batches", move |stopping| Worker { server, stopping }.run())
}

struct Worker {
    server: Arc<Server>,
    stopping: Stopping,
}

/// A batch's results go in two files.
#[derive(Clone, Copy)]
enum ResultFile {
    Output,
    Error,
}

/// A cancelled batch does no more work, so it hands over its results on whatever terms they were made.
fn open_journal(path: &Path, batch: &Batch, is_cancelled: bool) -> Result<Journal> {
    if is_cancelled {
        let recorded = Journal::terms_at(path)?;
        let is_unusable = recorded.is_none();
        let terms = recorded.unwrap_or_else(|| batch.terms());
        return Journal::open(path, &terms, batch.items(), is_unusable);
    }
    Journal::open(path, &batch.terms(), batch.items(), false).map_err(|error| {
        // The journal's own remedies name flags that only the `batch` command has.
        let message = error.to_string();
        let cause = message.lines().next().unwrap_or_default();
        anyhow!(
            "{cause}\nPut that right and the batch goes on, or cancel it to get its results so far."
        )
    })
}

impl Worker {
    fn is_stopping(&self) -> bool {
        self.stopping.is_asked()
    }

    fn store(&self) -> &Store {
        &self.server.batches.store
    }

    fn take_changes(&self) -> bool {
        self.server.batches.has_changes.swap(false, Ordering::Relaxed)
    }

    fn run(&self) {
        let mut looked = Instant::now();
        while !self.is_stopping() {
            if self.take_changes() || looked.elapsed() >= RETRY_INTERVAL {
                for record in self.store().list::<BatchRecord>() {
                    if record.status().is_open() && !self.is_stopping() {
                        self.attempt(&record.id);
                    }
                }
                looked = Instant::now();
            }
            thread::sleep(POLL);
        }
    }

    fn attempt(&self, id: &str) {
        let _span = tracing::info_span!("batch", id).entered();
        if let Err(error) = self.work(id) {
            tracing::warn!(
                "{id} has stopped, and will be tried again: {}",
                format!("{error:#}").replace('\n', " ")
            );
            let _ = self.store().apply(id, Transition::Stall(Errors::new("stopped", &error)));
        }
    }

    fn work(&self, id: &str) -> Result<()> {
        let store = self.store();
        let input = store.path(id, "input");
        // Another server may have finished the batch meanwhile.
        let Some(record) = store.get::<BatchRecord>(id).filter(|_| input.exists()) else {
            return Ok(());
        };
        let intake = self.intake(record.defaults.as_ref());
        let mut batch = match self.open(&input, &intake) {
            Ok(batch) => batch,
            Err(error) if record.status() == Status::InProgress => return Err(error),
            Err(error) => {
                return self.close(id, Transition::Reject(Errors::new("invalid_file", &error)));
            }
        };
        batch.only = Kind::of_batch_url(&record.endpoint);
        let mut journal = open_journal(&store.path(id, "journal"), &batch, is_cancelling(&record))?;
        let counts = |journal: &Journal| Counts::new(batch.items().len(), journal.progress(0.0));

        let defaults =
            Defaults { reasoning_effort: intake.effort.name().into(), max_tokens: intake.most_new };
        let record = store.apply(id, Transition::Start(defaults, counts(&journal)))?;
        let is_cancelled = is_cancelling(&record) || self.run_lines(id, &batch, &mut journal)?;
        if !journal.is_complete() && !is_cancelled {
            store.apply(id, Transition::Advance(counts(&journal)))?;
            return Ok(());
        }
        let results = Results {
            output_file_id: self.write_results(id, &batch, &journal, ResultFile::Output)?,
            error_file_id: self.write_results(id, &batch, &journal, ResultFile::Error)?,
            counts: counts(&journal),
        };
        if is_cancelled {
            self.close(id, Transition::ConfirmCancel(results))
        } else {
            self.close(id, Transition::Complete(results))
        }
    }

    /// A batch keeps the defaults that it began with.
    fn intake(&self, defaults: Option<&Defaults>) -> Intake {
        let own = &self.server.intake;
        let effort = defaults.and_then(|defaults| Effort::parse(&defaults.reasoning_effort));
        Intake {
            codec: Arc::clone(&own.codec),
            config: own.config.clone(),
            context: own.config.max_position_embeddings,
            most_new: defaults.map_or(own.most_new, |defaults| defaults.max_tokens),
            effort: effort.unwrap_or(own.effort),
        }
    }

    fn open<'a>(&'a self, input: &Path, intake: &'a Intake) -> Result<Batch<'a>> {
        let Server { model, batches, .. } = &*self.server;
        let input = Input::open(input)?;
        Batch::new(input, intake, model, &batches.basis, Shard::WHOLE, batches.own_bytes)
    }

    /// Runs until the batch is complete or cancelled, or the server stops. Returns whether the batch
    /// was cancelled.
    fn run_lines(&self, id: &str, batch: &Batch, journal: &mut Journal) -> Result<bool> {
        let Server { client, intake, batches, .. } = &*self.server;
        let _awake = Awake::hold();
        let room = Room { context: intake.context, own_bytes: batches.own_bytes };
        let mut is_cancelled = false;
        let mut reported_at = Instant::now();
        let mut reported_done = 0;
        batch.run(&**client, room, journal, &mut |progress| {
            if self.take_changes() {
                self.close_cancelled(id);
                is_cancelled = self.store().get(id).is_some_and(|record| is_cancelling(&record));
            }
            if reported_at.elapsed() >= REPORT_INTERVAL && progress.done != reported_done {
                let counts = Counts::new(batch.items().len(), progress);
                if let Ok(record) = self.store().apply(id, Transition::Advance(counts)) {
                    is_cancelled = is_cancelling(&record);
                }
                reported_at = Instant::now();
                reported_done = progress.done;
            }
            !is_cancelled && !self.is_stopping()
        })?;
        // The changes that were taken above may have been new batches.
        batches.has_changes.store(true, Ordering::Relaxed);
        Ok(is_cancelled)
    }

    /// Queued batches need not wait for their turn to be cancelled.
    fn close_cancelled(&self, running: &str) {
        for record in self.store().list::<BatchRecord>() {
            if is_cancelling(&record) && record.id != running {
                self.attempt(&record.id);
            }
        }
    }

    /// Returns the file's id, or `None` if the file would have no line.
    fn write_results(
        &self,
        id: &str,
        batch: &Batch,
        journal: &Journal,
        file: ResultFile,
    ) -> Result<Option<String>> {
        let Progress { done, failed, .. } = journal.progress(0.0);
        let (name, lines) = match file {
            ResultFile::Output => ("output", done - failed),
            ResultFile::Error => ("error", failed),
        };
        if lines == 0 {
            return Ok(None);
        }
        let digits = id.trim_start_matches(BatchRecord::ID_PREFIX);
        let file_id = format!("{}{digits}{name}", FileRecord::ID_PREFIX);
        write_atomically(&self.store().path(&file_id, "content"), |out| {
            let mut out = BufWriter::new(out);
            for item in batch.items() {
                let result = journal.result(item).map_err(io::Error::other)?;
                if let (ResultFile::Output, Some(Ok(json))) | (ResultFile::Error, Some(Err(json))) =
                    (file, result)
                {
                    writeln!(out, "{json}")?;
                }
            }
            out.flush()
        })?;
        self.store().put_file(&file_id, &format!("{id}_{name}.jsonl"), "batch_output")?;
        Ok(Some(file_id))
    }

    /// The input and the journal are deleted only once the record says that the batch has ended.
    fn close(&self, id: &str, ending: Transition) -> Result<()> {
        let status = self.store().apply(id, ending)?.status();
        if !status.is_open() {
            for kind in ["input", "journal"] {
                let _ = fs::remove_file(self.store().path(id, kind));
            }
            tracing::info!(target: "request", "{id}: {}", status.name());
        }
        Ok(())
    }
}

fn is_cancelling(record: &BatchRecord) -> bool {
    record.status() == Status::Cancelling
}
