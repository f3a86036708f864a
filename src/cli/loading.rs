//! Loads a model, and tells the user how it goes.

use std::sync::Mutex;

use anyhow::Result;

use super::terminal::{Progress, say};
use crate::compute::Precision;
use crate::engine::{Engine, Planned};
use crate::os::Awake;
use crate::os::system::show_bytes;

pub fn load(planned: Planned, spine: Precision) -> Result<Engine> {
    let _awake = Awake::hold();
    announce(&planned);
    // Each bar begins when its work does, and ends with it.
    let bar = |label: String| {
        let progress = Mutex::new(None);
        move |done: f64| {
            let mut progress = progress.lock().expect("no holder panics");
            progress.get_or_insert_with(|| Progress::new(label.clone())).set(done);
            progress.take_if(|_| done >= 1.0);
        }
    };
    planned.load(
        bar(format!("[load] {} trunk", spine.name())),
        bar("[load] memory for the expert cache".into()),
    )
}

/// Says how memory will be used and what the drives hold, before the minutes of loading.
fn announce(planned: &Planned) {
    let plan = planned.summary();
    let drives = planned.drives();
    let size = |bytes| show_bytes(bytes as u64);
    let streams = match plan.streamed_bytes {
        0 => String::new(),
        bytes => format!(" ({} of it read for each token)", size(bytes)),
    };
    let experts = drives.config.expert_count();
    say(&format!(
        "[plan] {} of memory: trunk {}{streams}, cache {} ({} of {experts} experts), context up to {} tokens",
        size(plan.limit_bytes),
        size(plan.trunk_bytes),
        size(plan.cache_bytes),
        plan.cache_slots,
        plan.context,
    ));
    let processor = planned.processor();
    say(&match processor.card().zip(plan.card) {
        Some((card, plan)) => format!(
            "[device] {}, {}, with {}: trunk {}, cache {} experts",
            processor.name(),
            card.name(),
            size(plan.limit_bytes),
            size(plan.trunk_bytes),
            plan.cache_slots
        ),
        None => {
            let cpu = processor.cpu();
            let threads = format!("{} threads of {}", cpu.threads(), cpu.kernels().name());
            match cpu.gpu() {
                Some(gpu) => format!(
                    "[device] {}, {}, with {} in wide passes, beside {threads}",
                    processor.name(),
                    gpu.identity.name,
                    gpu.kernel().name()
                ),
                None => format!("[device] cpu, {threads}"),
            }
        }
    });
    for found in planned.drafters() {
        say(&format!("[draft] {}: {}", found.directory.display(), size(found.footprint.fixed)));
    }
    for (number, drive) in drives.list.iter().enumerate() {
        let path = drive.path().display();
        let held = drives.experts_on(number).count();
        say(&format!(
            "[drive] {path}: {held} experts, {}/s",
            show_bytes(drive.bytes_per_second as u64)
        ));
    }
    match drives.missing().count() {
        0 => {}
        missing => tracing::warn!(
            "{missing} experts are fetched when needed, so their host can see which a prompt picks"
        ),
    }
    if drives.list.len() > 1 && drives.checksums.count() < experts {
        tracing::warn!(
            "{} experts have no checksums, so a damaged copy could pass; `millrace place --checksums` records them",
            experts - drives.checksums.count()
        );
    }
}
