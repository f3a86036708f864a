//! `/metrics` for Prometheus, `/status` for the page, and each request's span.

use axum::extract::{MatchedPath, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tracing::{Instrument, field};

use super::{Shared, json_response};
use crate::engine::Status;
use crate::os::system;
use crate::store::experts::DriveReport;

type Labelled = Family<[(&'static str, String); 1], Counter>;

#[derive(Default)]
pub struct Counters {
    responses: Labelled,
    prompt_tokens: Counter,
    cached_tokens: Counter,
    joined: Counter,
    failed: Counter,
}

impl Counters {
    fn count_response(&self, status: StatusCode) {
        self.responses.get_or_create(&[("status", status.as_str().into())]).inc();
    }

    pub fn count_exchange(
        &self,
        prompt_tokens: usize,
        cached_tokens: usize,
        has_joined: bool,
        has_failed: bool,
    ) {
        self.prompt_tokens.inc_by(prompt_tokens as u64);
        self.cached_tokens.inc_by(cached_tokens as u64);
        self.joined.inc_by(has_joined.into());
        self.failed.inc_by(has_failed.into());
    }
}

/// Runs a request in a span, and counts its response. The span has the route's pattern, since the
/// path itself may hold a user's text.
pub async fn observe(State(server): Shared, request: Request, next: Next) -> Response {
    let route = request.extensions().get::<MatchedPath>().map(MatchedPath::as_str);
    let span = tracing::info_span!("request", route, status = field::Empty);
    let response = next.run(request).instrument(span.clone()).await;
    span.record("status", response.status().as_u16());
    server.counters.count_response(response.status());
    response
}

pub async fn prometheus(State(server): Shared) -> Response {
    let status = server.client.status();
    let ours = &server.counters;
    let mut registry = Registry::with_prefix("millrace");
    registry.register("http_responses", "Responses by status", ours.responses.clone());
    let counters = [
        ("prompt_tokens", "Prompt tokens of requests that have ended", ours.prompt_tokens.get()),
        ("cached_tokens", "Those of them that needed no processing", ours.cached_tokens.get()),
        ("joined_requests", "Requests answered by an identical one's work", ours.joined.get()),
        ("failed_requests", "Requests that ended in an error of the engine", ours.failed.get()),
        ("generated_tokens", "Tokens generated", status.generated_tokens),
        ("passes", "Passes through the model", status.totals.passes as u64),
        ("rows", "Positions processed", status.totals.rows as u64),
        ("drafts_proposed", "Drafts checked in a pass", status.totals.drafts.proposed as u64),
        ("drafts_accepted", "Those of them that were right", status.totals.drafts.accepted as u64),
        ("expert_reads", "Experts read from the drives", status.totals.experts.reads),
        ("expert_hits", "Experts found in the cache", status.totals.experts.hits),
        (
            "expert_bytes",
            "Bytes of experts read, wrong guesses included",
            status.totals.experts.bytes,
        ),
        ("trunk_bytes", "Bytes of trunk read because it does not fit", status.totals.trunk_bytes),
    ];
    for (name, help, value) in counters {
        registry.register(name, help, ConstCounter::new(value));
    }
    let gauges = [
        ("active_sequences", "Sequences that share the passes", active(&status) as i64),
        (
            "waiting_sequences",
            "Sequences that wait for a pass or for memory",
            waiting(&status) as i64,
        ),
    ];
    for (name, help, value) in gauges {
        registry.register(name, help, ConstGauge::new(value));
    }
    if let Some(memory) = system::memory() {
        let bytes = ConstGauge::new(memory.resident_bytes as i64);
        registry.register("resident_bytes", "Memory that the process holds", bytes);
    }
    let mut by_drive = |name, help, value: fn(&DriveReport) -> u64| {
        let family = Labelled::default();
        for (path, report) in &status.drives {
            // The encoder does not escape.
            let label = path.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            family.get_or_create(&[("drive", label)]).inc_by(value(report));
        }
        registry.register(name, help, family);
    };
    by_drive("drive_bytes", "Bytes of experts that a drive gave", |report| report.bytes);
    by_drive("drive_faults", "Experts that a drive failed to give", |report| report.faults);

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry)
        .expect("a string takes any text");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
        .into_response()
}

pub async fn status(State(server): Shared) -> Response {
    let status = server.client.status();
    let drive = |(path, report): &(String, DriveReport)| json!({ "path": path, "bytes": report.bytes, "faults": report.faults });
    json_response(&json!({
        "model": server.model,
        "made_up": server.is_made_up,
        "demo": server.is_demo,
        "keeps_on_disk": server.conversations.are_on_disk(),
        "streams": server.machine.streams,
        "effort": server.intake.effort.name(),
        "generated_tokens": status.generated_tokens,
        "rows": status.totals.rows,
        "expert_reads": status.totals.experts.reads,
        "expert_hits": status.totals.experts.hits,
        "active": active(&status),
        "waiting": waiting(&status),
        "drives": Value::from_iter(status.drives.iter().map(drive)),
    }))
}

fn active(status: &Status) -> usize {
    status.interactive.active + status.bulk.active
}

fn waiting(status: &Status) -> usize {
    status.interactive.waiting + status.bulk.waiting
}
