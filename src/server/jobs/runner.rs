//! Works through the jobs that are due, the oldest first, on a thread of its own.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::record::{Record, State};
use super::{Active, FILES, open, quietly};
use crate::jobs::{Journal, Progress, Room, Tabular};
use crate::os::Awake;
use crate::server::background::{Background, Stopping};
use crate::server::{Server, unix_time};

const POLL: Duration = Duration::from_millis(100);
/// A job that a fault has stopped keeps its work, and is tried again after this time.
const RETRY_SECONDS: u64 = 60;
/// The forecast counts for as much as this share of the job's real work.
const FORECAST_WEIGHT: f64 = 0.05;

pub fn start(server: &Arc<Server>) -> Result<Background> {
    let server = Arc::clone(server);
    Background::start("jobs", move |stopping| {
        let mut awake = None;
        while !stopping.is_asked() {
            // A job that is to start tonight needs the machine awake until then.
            let has_work = server.jobs.records().values().any(|record| record.is_due(u64::MAX));
            awake = has_work.then(|| awake.take().unwrap_or_else(Awake::hold));
            if let Some(record) = take_next(&server) {
                attempt(&server, &record, &stopping);
                *server.jobs.active() = None;
            }
            thread::sleep(POLL);
        }
    })
}

fn take_next(server: &Server) -> Option<Record> {
    let now = unix_time();
    let id = server.jobs.records().values().find(|record| record.is_due(now))?.id.clone();
    let begun = server.jobs.update(&id, |record| {
        // It may have been paused meanwhile.
        if record.is_due(now) {
            record.state = State::Running;
            record.error = None;
        }
        Ok(())
    });
    let record = begun.ok().filter(|record| record.state == State::Running)?;
    *server.jobs.active() =
        Some(Active { id, done: record.done, share: record.share(), seconds_left: None });
    Some(record)
}

fn attempt(server: &Server, record: &Record, stopping: &Stopping) {
    let jobs = &server.jobs;
    let mut counts = None;
    let mut reviewable = None;
    let outcome = quietly(|| {
        let job = open(server, record)?;
        let path = jobs.path(&record.id).join("journal");
        let open_on = |terms| Journal::open(&path, &terms, job.items(), false);
        let (journal, outcome) = match open_on(job.terms()) {
            Ok(mut journal) => {
                let outcome = work(server, record, &*job, &mut journal, stopping);
                (journal, outcome)
            }
            // Work on other terms cannot go on, but its rows are still the user's.
            Err(refusal) => match Journal::terms_at(&path)?.map(open_on) {
                Some(Ok(journal)) => (journal, Err(refusal)),
                _ => return Err(refusal),
            },
        };
        let progress = *counts.insert(journal.progress(0.0));
        if progress.done > record.reviewable && !stopping.is_asked() {
            jobs.review(&record.id).save_rows(
                &*job,
                &journal,
                &jobs.path(&record.id).join(FILES),
            )?;
            reviewable = Some(progress.done);
        }
        outcome
    });
    let stored = jobs.update(&record.id, |record| {
        if let Some(Progress { done, failed, .. }) = counts {
            record.done = done;
            record.failed = failed;
        }
        record.reviewable = reviewable.unwrap_or(record.reviewable);
        record.error = outcome
            .as_ref()
            .err()
            .filter(|_| !stopping.is_asked())
            .map(|error| jobs.explain(&record.id, error));
        if record.reviewable == record.items {
            record.state = State::Done;
        } else if record.error.is_some() && record.state == State::Running {
            record.state = State::Waiting;
            record.start_at = unix_time() + RETRY_SECONDS;
        }
        Ok(())
    });
    match stored {
        Ok(Record { id, error: Some(_), .. }) => {
            tracing::warn!("job {id} has stopped, and will be tried again; the page has the cause")
        }
        Ok(Record { id, done, items, .. }) => {
            tracing::info!(target: "request", "job {id}: {done} of {items} items are done")
        }
        Err(error) => tracing::warn!("job {}: {}", record.id, error.failure.message),
    }
}

/// Until the job is complete, paused or cancelled, or the server stops.
fn work(
    server: &Server,
    record: &Record,
    job: &dyn Tabular,
    journal: &mut Journal,
    stopping: &Stopping,
) -> Result<()> {
    let Server { jobs, client, intake, .. } = server;
    let items = record.items.max(1) as f64;
    let share_before = journal.progress(0.0).done as f64 / items;
    let forecast = record.forecast.as_ref().and_then(|forecast| forecast.seconds);
    let started = Instant::now();
    let room = Room { context: intake.context, own_bytes: jobs.own_bytes };
    job.run(&**client, room, journal, &mut |Progress { done, begun, .. }| {
        let share = (done as f64 + begun) / items;
        let whole = seconds_in_all(forecast, share - share_before, started.elapsed().as_secs_f64());
        let seconds_left = whole.map(|whole| whole * (1.0 - share).max(0.0));
        *jobs.active() = Some(Active { id: record.id.clone(), done, share, seconds_left });
        let is_wanted =
            jobs.records().get(&record.id).is_some_and(|own| own.state == State::Running);
        is_wanted && !stopping.is_asked()
    })
}

/// What the whole job takes, if `share` of it has taken `seconds`. The forecast gives way to the real pace.
fn seconds_in_all(forecast: Option<f64>, share: f64, seconds: f64) -> Option<f64> {
    let weight = if forecast.is_some() { FORECAST_WEIGHT } else { 0.0 };
    (share + weight > 0.0).then(|| (seconds + weight * forecast.unwrap_or(0.0)) / (share + weight))
}
