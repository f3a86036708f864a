//! What all jobs share: their flags, and the steps of a job from forecast to receipt.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyhow::Result;
use jiff::civil::{DateTime, Time};
use jiff::{Timestamp, ZonedDateTime};

use super::interrupt::{INTERRUPTED, catch_interrupts};
use super::job_forecast;
use super::loading::load;
use super::sharing::{self, SharingFlags, Source};
use super::terminal::{Progress, say};
use super::text_flags::TextFlags;
use crate::api::Client;
use crate::api::remote::Remote;
use crate::engine::{Keeping, Opened, Planned, Service, Totals};
use crate::jobs::{self, Cache, Destination, Forecast, Job, Journal, Room, Shard};
use crate::os::Awake;
use crate::os::system::show_bytes;

/// The output is complete, and some of its items are errors.
pub const SOME_FAILED: u8 = 3;
const PAST_DEADLINE: u8 = 4;
const MOST_OWN_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Job")]
pub struct JobFlags {
    /// Where the results go, once all are there. The journal and the receipt go beside it
    #[arg(long, short, value_name = "FILE")]
    pub output: PathBuf,
    /// Check the input, forecast the time, bytes and memory, and do nothing
    #[arg(long)]
    dry_run: bool,
    /// Stop at this local time, such as 07:00 or "2027-01-04 07:00"; the same command goes on from there
    #[arg(long, value_name = "TIME", value_parser = |text: &str| deadline(text, &ZonedDateTime::now()))]
    until: Option<Timestamp>,
    /// Do only the I-th of N consecutive parts, counted from 1
    #[arg(long, value_name = "I/N", default_value = "1/1")]
    pub shard: Shard,
    /// Discard the work done so far, and compute every item again
    #[arg(long)]
    restart: bool,
    #[command(flatten)]
    pub text: TextFlags,
}

/// A time of day is the next such time.
fn deadline(text: &str, now: &ZonedDateTime) -> Result<Timestamp, &'static str> {
    let at = |moment: DateTime| {
        moment.to_zoned_datetime(now.time_zone().clone()).ok().map(|moment| moment.timestamp())
    };
    let of_day = || {
        let time: Time =
            format!("{}{text}", if text.find(':')? == 1 { "0" } else { "" }).parse().ok()?;
        [now.date(), now.date().tomorrow().ok()?]
            .into_iter()
            .filter_map(|date| at(date.to_datetime(time)))
            .find(|&moment| moment > now.timestamp())
    };
    let found = text.parse().ok().or_else(|| text.parse().map_or_else(|_| of_day(), at));
    found.ok_or("expected a time on the 24-hour clock, such as 07:00 or \"2027-01-04 07:00\"")
}

fn status(failed: usize) -> ExitCode {
    if failed == 0 { ExitCode::SUCCESS } else { SOME_FAILED.into() }
}

/// A job, with what its engine must be ready for.
pub struct JobSpec<'a> {
    pub job: &'a dyn Job,
    pub destination: Destination,
    pub may_be_raw: bool,
    pub only_scores: bool,
}

impl JobFlags {
    pub fn open(&self, sharing: &SharingFlags, usual_keeping: Keeping) -> Result<Source> {
        // A forecast measures this process's drives and device.
        sharing.open_unless(usual_keeping, self.dry_run.then_some("--dry-run"))
    }

    pub fn execute(&self, source: Source, spec: &JobSpec) -> Result<ExitCode> {
        let Source { opened, server, demo_files: _demo_files } = source;
        if self.dry_run {
            let (planned, room) = plan(opened, spec)?;
            let destination = &spec.destination;
            let cache = if self.restart {
                Cache::empty(&destination.cache)
            } else {
                destination.open_cache()?
            };
            return job_forecast::dry_run(spec.job, &planned, room, &cache).map(status);
        }
        let JobSpec { job, destination, .. } = spec;
        let items = job.items().len();
        let output = self.output.display();
        let finished =
            destination.finished(*job).filter(|_| !self.restart && !destination.journal.exists());
        if let Some(failed) = finished {
            say(&format!(
                "[job] {output} is already complete: {items} items, {failed} failed. --restart does it again"
            ));
            if failed > 0 && destination.cache.exists() {
                say(
                    "[job] to try only the failed items again, move the output away and repeat the command",
                );
            }
            return Ok(status(failed));
        }
        let mut journal = destination.open_journal(*job, self.restart)?;
        if let Some(reason) = destination.reason_to_keep_output() {
            say(&format!("[job] {output} {reason}, and will be kept under another name"));
        }
        let before = journal.progress(0.0).done;
        say(&format!(
            "[job] {items} items{}",
            if before > 0 { format!(", resuming with {before} done") } else { String::new() }
        ));
        if !journal.cache.is_empty() {
            job.reuse(&mut journal)?;
            journal.sync()?;
        }
        let reused = journal.progress(0.0).done - before;
        if reused > 0 {
            say(&format!("[job] {reused} items need no work, since earlier results are reused"));
        }
        let mut was_interrupted = false;
        if !journal.is_complete() && !self.is_late() {
            let _awake = Awake::hold();
            let (backend, room) = Backend::start(opened, server, spec, &journal)?;
            was_interrupted = self.work(&backend, room, spec, &mut journal)?;
        }
        let jobs::Progress { done, failed, .. } = journal.progress(0.0);
        if !journal.is_complete() {
            let cause = if was_interrupted { "interrupted" } else { "stopped at the deadline" };
            say(&format!(
                "[job] {cause} with {done} of {items} items done; the same command resumes"
            ));
            return Ok(if was_interrupted { INTERRUPTED } else { PAST_DEADLINE }.into());
        }
        destination.publish(*job, journal)?;
        say(&format!("[job] wrote {output} and its receipt: {items} items, {failed} failed"));
        Ok(status(failed))
    }

    fn is_late(&self) -> bool {
        self.until.is_some_and(|until| Timestamp::now() >= until)
    }

    /// Until the journal is complete, the deadline or a signal. Returns whether a signal came.
    fn work(
        &self,
        backend: &Backend,
        room: Room,
        spec: &JobSpec,
        journal: &mut Journal,
    ) -> Result<bool> {
        let interrupt = catch_interrupts()?;
        let before = journal.progress(0.0).done;
        let left = spec.job.items().len() - before;
        let bar = Progress::new(format!("[job] {left} items"));
        let started = Instant::now();
        spec.job.run(backend.client(), room, journal, &mut |progress| {
            let share = ((progress.done - before) as f64 + progress.begun) / left as f64;
            let elapsed = started.elapsed().as_secs_f64();
            if let Some(seconds_left) = backend.seconds_left(share, elapsed) {
                let now = ZonedDateTime::now();
                bar.set_with(
                    share,
                    &job_forecast::pace(left, elapsed + seconds_left, seconds_left, &now),
                );
            }
            !interrupt.load(Ordering::Relaxed) && !self.is_late()
        })?;
        drop(bar);
        let totals = backend.finish();
        say(&format!(
            "[job] {:.1} s, {} passes, {} rows, {} read",
            started.elapsed().as_secs_f64(),
            totals.passes,
            totals.rows,
            show_bytes(totals.experts.bytes + totals.trunk_bytes),
        ));
        Ok(interrupt.load(Ordering::Relaxed))
    }
}

/// Where a job's items are computed.
enum Backend {
    Alone(Service, Option<Box<Forecast>>),
    Server(Box<Remote>),
}

impl Backend {
    fn start(
        opened: Opened,
        server: Option<Remote>,
        spec: &JobSpec,
        journal: &Journal,
    ) -> Result<(Self, Room)> {
        let Some(server) = server else {
            let spine = opened.options.spine;
            let (planned, room) = plan(opened, spec)?;
            let left = spec.job.items().len() - journal.progress(0.0).done;
            let forecast =
                job_forecast::for_progress(spec.job, left, &planned, room, &journal.cache)?;
            let service = Service::start(load(planned, spine)?)?;
            return Ok((Self::Alone(service, forecast.map(Box::new)), room));
        };
        sharing::join(&server, opened.options.keeping)?;
        let description = &server.description;
        let room = Room { context: description.setup.context, own_bytes: description.job_bytes };
        Ok((Self::Server(Box::new(server)), room))
    }

    fn client(&self) -> &dyn Client {
        match self {
            Self::Alone(service, _) => service,
            Self::Server(server) => &**server,
        }
    }

    /// A server's other work cannot be foreseen, so there the pace so far is taken to last.
    fn seconds_left(&self, share: f64, elapsed_seconds: f64) -> Option<f64> {
        match self {
            Self::Alone(_, Some(forecast)) => Some(forecast.seconds_left(share, elapsed_seconds)),
            _ => (share > 0.0).then(|| elapsed_seconds * (1.0 / share - 1.0)),
        }
    }

    /// Stops an engine of the job's own, and returns what the job's passes have cost.
    fn finish(&self) -> Totals {
        match self {
            Self::Alone(service, _) => {
                service.stop();
                self.client().status().totals
            }
            Self::Server(server) => server.own_totals(),
        }
    }
}

fn plan(opened: Opened, spec: &JobSpec) -> Result<(Planned, Room)> {
    let own_bytes = opened.options.share_for_requests().min(MOST_OWN_BYTES);
    let opened = if spec.only_scores { opened.for_scoring()? } else { opened };
    let planned = opened.plan(own_bytes, spec.may_be_raw)?;
    let context = planned.summary().context;
    Ok((planned, Room { context, own_bytes }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_of_day_is_the_next_one_in_the_local_zone_even_across_a_clock_change() {
        let zone = jiff::tz::TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = jiff::civil::date(2027, 3, 27).at(22, 0, 0, 0).to_zoned_datetime(zone).unwrap();
        let minutes = |text| {
            deadline(text, &now).map(|moment| moment.duration_since(now.timestamp()).as_mins()).ok()
        };
        assert_eq!(
            ["07:00", "7:00", "22:30:00", "2027-03-27 21:00", "2027-03-27T22:00Z"].map(minutes),
            [480, 480, 30, -60, 60].map(Some)
        );
        assert_eq!(["25:00", "7am", "7", ""].map(minutes), [None; 4]);
    }
}
