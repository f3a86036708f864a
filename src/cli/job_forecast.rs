//! What a job will take, as `--dry-run` and the progress bar say it.

use std::time::Duration;

use anyhow::Result;
use indicatif::{HumanCount, HumanDuration};
use jiff::ZonedDateTime;

use super::terminal::show;
use crate::bench::forecast::is_worth_modelling;
use crate::engine::Planned;
use crate::jobs::{Cache, Extent, Forecast, Forecaster, Job, Room};
use crate::os::system::show_bytes;

const LONGEST_SECONDS: f64 = 1e10;

/// The pace of `items` that take `seconds` in all, and when they end if `seconds_left` remain at `now`.
pub fn pace(items: usize, seconds: f64, seconds_left: f64, now: &ZonedDateTime) -> String {
    let left = Duration::from_secs_f64(seconds_left.clamp(0.0, LONGEST_SECONDS));
    let end = (now.timestamp() + left).to_zoned_datetime(now.time_zone().clone());
    let day = if end.date() == now.date() { String::new() } else { format!(" on {}", end.date()) };
    let per_hour = 3600.0 * items as f64 / seconds.max(1.0);
    let per_hour = if per_hour < 10.0 {
        format!("{per_hour:.1}")
    } else {
        HumanCount(per_hour as u64).to_string()
    };
    format!("{per_hour} items an hour, until about {:02}:{:02}{day}", end.hour(), end.minute())
}

/// The forecast behind the progress bar, for `items` that are left.
pub fn for_progress(
    job: &dyn Job,
    items: usize,
    planned: &Planned,
    room: Room,
    cache: &Cache,
) -> Result<Option<Forecast>> {
    if !is_worth_modelling(&planned.drives().config) {
        return Ok(None);
    }
    let work = job.workload(room, cache, Extent::Sample)?;
    let is_whole = work.new + work.known + work.failed >= job.items().len();
    let forecaster = Forecaster::new(planned, work.pictures > 0);
    // The job goes on without a forecast.
    Ok(Forecast::new(&work, if is_whole { work.new } else { items }, &forecaster).ok())
}

/// Returns how many items will fail.
pub fn dry_run(job: &dyn Job, planned: &Planned, room: Room, cache: &Cache) -> Result<usize> {
    let work = job.workload(room, cache, Extent::Whole)?;
    let forecast = Forecast::new(&work, work.new, &Forecaster::new(planned, work.pictures > 0))?;
    let size = |bytes: usize| show_bytes(bytes as u64);
    let seconds = forecast.seconds().clamp(1.0, LONGEST_SECONDS);
    show(&format!("Items    {}, of which {} will fail", job.items().len(), work.failed));
    if work.known > 0 {
        show(&format!(
            "Known    {} need no work: they equal others, or have been computed before",
            work.known
        ));
    }
    show(&format!(
        "Work     {} prompt rows and {} new tokens, in about {} passes",
        work.rows,
        work.new_tokens,
        forecast.passes()
    ));
    if work.pictures > 0 {
        show(&format!("Pictures {}, with {} tokens in all", work.pictures, work.picture_tokens));
    }
    show(&format!(
        "Time     about {} after loading",
        HumanDuration(Duration::from_secs_f64(seconds))
    ));
    show(&format!("Pace     {}", pace(work.new, seconds, seconds, &ZonedDateTime::now())));
    show(&format!("Reading  about {}", show_bytes(forecast.bytes() as u64)));
    let sequences = if work.sequences > 0 {
        format!("{} sequences at once, ", forecast.at_once())
    } else {
        String::new()
    };
    let plan = &forecast.plan;
    show(&format!(
        "Memory   up to {}: {sequences}{} of trunk held, {} of cache",
        size(plan.limit_bytes),
        size(plan.trunk_bytes - plan.streamed_bytes),
        size(plan.cache_bytes)
    ));
    show("This forecast is modelled from this machine's measured rates, for a start now.");
    if work.sequences > 0 {
        show(&format!("Each reply is taken to reach its limit, or {} tokens.", work.usual_tokens));
        show(if planned.has_dspark() {
            "DSpark is taken to be right as often as its authors report. Other drafts are not counted."
        } else {
            "Drafts are not counted. A reply that copies its input or follows a schema ends sooner."
        });
    }
    Ok(work.failed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_end_is_a_local_time_of_day_with_its_date_if_that_is_not_today() {
        let zone = jiff::tz::TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = jiff::civil::date(2027, 3, 27).at(22, 0, 0, 0).to_zoned_datetime(zone).unwrap();
        assert_eq!(pace(3000, 7200.0, 1860.0, &now), "1,500 items an hour, until about 22:31");
        assert_eq!(
            pace(20, 28_800.0, 28_800.0, &now),
            "2.5 items an hour, until about 07:00 on 2027-03-28"
        );
    }
}
