//! Looks at what the machine has free: at the start, and then now and again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::os::system::{self, show_bytes};
use crate::plan::memory::MemoryPlan;

const INTERVAL: Duration = Duration::from_secs(1);

pub fn memory_at_start(ceiling: Option<u64>) -> Result<system::Memory> {
    let as_told = ceiling.map(|usable_bytes| system::Memory { resident_bytes: 0, usable_bytes });
    system::memory().or(as_told).context(
        "cannot tell how much memory is free.\nSet --memory, or check that /proc is mounted and \
         that `ulimit -n` allows more open files.",
    )
}

pub struct Pressure {
    checked: Instant,
}

impl Pressure {
    pub fn new() -> Self {
        Self { checked: Instant::now() }
    }

    /// Returns whether the plan cedes more or less. While memory cannot be read, nothing changes.
    pub fn heed(&mut self, plan: &mut MemoryPlan) -> bool {
        if self.checked.elapsed() < INTERVAL {
            return false;
        }
        self.checked = Instant::now();
        let Some(memory) = system::memory() else { return false };
        let was_free = plan.ceded_bytes() == 0;
        let changed = plan.heed_pressure(memory.usable_bytes as usize);
        if changed && was_free {
            let ceded = show_bytes(plan.ceded_bytes() as u64);
            tracing::warn!(
                "other programs need memory; giving up {ceded} for now rather than swap"
            );
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;
    use crate::checkpoint::Checkpoint;
    use crate::checkpoint::fixtures::{miniature, write};
    use crate::engine::Options;
    use crate::plan::load::Load;

    #[test]
    #[ignore = "run by a_lack_of_descriptors_is_no_lack_of_memory"]
    fn heed_without_descriptors() {
        let options = Options { memory_bytes: Some(1 << 30), threads: 1, ..Options::default() };
        let model = write(miniature(), 1);
        let config = Checkpoint::open(model.path(), &[]).unwrap().config;
        let mut plan =
            options.plan(&config, 1, &crate::compute::testing::cpu(), None, Load::LEAST).unwrap();
        drop(model);
        system::forbid_open_files();
        let mut pressure = Pressure { checked: Instant::now() - INTERVAL };
        assert!(!pressure.heed(&mut plan));
        assert_eq!(plan.ceded_bytes(), 0);
    }

    /// The limit holds for a whole process, so the check gets one of its own.
    #[test]
    fn a_lack_of_descriptors_is_no_lack_of_memory() {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = command.args(["--ignored", "heed_without_descriptors"]).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
    }
}
