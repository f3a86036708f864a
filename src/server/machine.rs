//! `/app/machine`: memory, the queue, and the rates of the last minutes.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};

use super::{Server, Shared, json_response};
use crate::engine::{PlanSummary, Status};
use crate::os::system;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(2);
/// Ten minutes.
const MOST_SAMPLES: usize = 301;

pub struct Machine {
    plan: PlanSummary,
    device: String,
    /// Whether missing experts are fetched from outside.
    pub streams: bool,
    samples: Mutex<VecDeque<(Instant, Status)>>,
}

impl Machine {
    pub fn new(plan: PlanSummary, device: String, streams: bool) -> Self {
        Self { plan, device, streams, samples: Mutex::default() }
    }
}

pub(super) async fn watch(server: Arc<Server>) {
    loop {
        {
            let mut samples = server.machine.samples.lock().expect("no holder panics");
            samples.push_back((Instant::now(), server.client.status()));
            if samples.len() > MOST_SAMPLES {
                samples.pop_front();
            }
        }
        tokio::time::sleep(SAMPLE_INTERVAL).await;
    }
}

pub(super) async fn show(State(server): Shared) -> Response {
    let Machine { plan, device, samples, .. } = &server.machine;
    let now = server.client.status();
    let samples = samples.lock().expect("no holder panics");
    let rates = |count: &dyn Fn(&Status) -> u64| {
        let pairs = samples.iter().zip(samples.iter().skip(1));
        Value::from_iter(pairs.map(|((then, before), (later, after))| {
            count(after).saturating_sub(count(before)) as f64 / (*later - *then).as_secs_f64()
        }))
    };
    let drives = now.drives.iter().enumerate().map(|(place, (path, report))| {
        let bytes = |status: &Status| status.drives.get(place).map_or(0, |(_, report)| report.bytes);
        json!({ "path": path, "bytes": report.bytes, "faults": report.faults, "rates": rates(&bytes) })
    });
    json_response(&json!({
        "device": device,
        "context": plan.context,
        "memory": {
            "resident_bytes": system::memory().map(|memory| memory.resident_bytes),
            "limit_bytes": plan.limit_bytes,
            "trunk_bytes": plan.trunk_bytes,
            "streamed_bytes": plan.streamed_bytes,
            "card_bytes": plan.card.as_ref().map(|card| card.limit_bytes),
        },
        "cache": {
            "bytes": plan.cache_bytes,
            "experts": plan.all_slots(),
            "of_experts": server.intake.config.expert_count(),
            "hits": now.totals.experts.hits,
            "reads": now.totals.experts.reads,
        },
        "interactive": { "active": now.interactive.active, "waiting": now.interactive.waiting },
        "bulk": { "active": now.bulk.active, "waiting": now.bulk.waiting },
        "sample_seconds": SAMPLE_INTERVAL.as_secs(),
        "token_rates": rates(&|status| status.generated_tokens),
        "drives": Value::from_iter(drives),
    }))
}
