//! `--events-jsonl`, in deltafin's schema.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

pub struct Events {
    file: Option<File>,
    started: Instant,
}

pub fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

impl Events {
    /// With no path, records go nowhere.
    pub fn create(path: Option<&Path>, started: Instant) -> Result<Self> {
        // Private, since it holds the prompt and the reply.
        let create = |path: &Path| {
            let file =
                OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path);
            file.map_err(|error| anyhow!("cannot write {}: {error}.\nGive --events-jsonl a path in a writable directory.", path.display()))
        };
        Ok(Self { file: path.map(create).transpose()?, started })
    }

    /// Writes a line at once. A log that fails is given up, so that the reply is not lost with it.
    pub fn record(&mut self, event: &str, fields: impl FnOnce() -> Value) {
        let Some(file) = &mut self.file else { return };
        let mut record = json!({
            "schema": "deltafin.run_event.v1",
            "event": event,
            "wall_time_ns": nanoseconds(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
            "monotonic_ns": nanoseconds(self.started.elapsed()),
        });
        if let (Value::Object(record), Value::Object(fields)) = (&mut record, fields()) {
            record.extend(fields);
        }
        if let Err(error) = file.write_all(format!("{record}\n").as_bytes()) {
            tracing::warn!("cannot write to --events-jsonl ({error}); going on without it");
            self.file = None;
        }
    }
}
