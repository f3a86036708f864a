//! The figures of a run, as `--json`, `--stats` and `--events-jsonl` give them.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::events::nanoseconds;
use crate::checkpoint::{Config, hex};
use crate::engine::{Finish, Reply, Request};
use crate::experts::DriveReport;
use crate::install::Drive;

/// A finished run.
pub struct Report<'a> {
    pub request: &'a Request,
    pub reply: &'a Reply,
    pub finish: Finish,
    pub text: &'a str,
    pub drives: Vec<(&'a Drive, DriveReport)>,
    pub load_time: Duration,
    pub elapsed: Duration,
}

#[derive(Serialize)]
pub struct Json<'a> {
    prompt_ids: &'a [u32],
    ids: &'a [u32],
    text: &'a str,
    finish_reason: &'static str,
    logits_sha256: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_ids: Option<Vec<&'a [u32]>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<&'a [f32]>>,
    stats: Value,
}

impl Report<'_> {
    pub fn json(&self) -> Json<'_> {
        let top = || (self.request.top > 0).then(|| self.reply.top.iter());
        Json {
            prompt_ids: &self.request.prompt,
            ids: &self.reply.ids,
            text: self.text,
            finish_reason: match self.finish {
                Finish::StopToken => "stop",
                Finish::MaxNew | Finish::ContextFull => "length",
                Finish::Interrupted => "interrupted",
            },
            logits_sha256: hex(&self.reply.logits_sha256()),
            top_ids: top().map(|top| top.map(|top| &top.ids[..]).collect()),
            top_logprobs: top().map(|top| top.map(|top| &top.logprobs[..]).collect()),
            stats: self.stats(),
        }
    }

    fn stats(&self) -> Value {
        let reply = self.reply;
        json!({
            "load_s": self.load_time.as_secs_f64(),
            "prefill_tps": rate(self.request.prompt.len(), reply.prefill_time),
            "steady_tps": rate(reply.ids.len().saturating_sub(1), reply.decode_time),
            "inclusive_tps": rate(reply.ids.len(), self.elapsed),
            "passes": reply.passes,
            "expert_reads": reply.experts.reads,
            "expert_bytes": reply.experts.bytes,
            "expert_hits": reply.experts.hits,
            "prefill_expert_reads": reply.prefill_experts.reads,
            "trunk_bytes": reply.trunk_bytes,
            "drives": Value::from_iter(self.drives.iter().map(|(drive, report)| json!({
                "path": drive.path().to_string_lossy(),
                "measured_bytes_per_s": drive.bytes_per_second.round(),
                "bytes": report.bytes,
                "median_latency_s": report.latency(0.5),
                "p99_latency_s": report.latency(0.99),
                "faults": report.faults,
                "rescues": report.rescues,
            }))),
            // Nothing drafts, so none are proposed.
            "drafts_proposed": 0,
            "drafts_accepted": 0,
        })
    }

    /// The fields of the `run_end` event.
    pub fn run_end(&self) -> Value {
        let ids = &self.reply.ids;
        json!({
            "status": if self.finish == Finish::Interrupted { "interrupted" } else { "ok" },
            "duration_ns": nanoseconds(self.elapsed),
            "prompt_token_ids": self.request.prompt,
            "emitted_token_ids": ids,
            "completion_token_ids": ids[..ids.len() - usize::from(self.finish == Finish::StopToken)],
            "completion_text": self.text,
            "runtime": self.stats(),
            "stop_reason": match self.finish {
                Finish::StopToken => "eos",
                Finish::MaxNew => "max_new",
                Finish::ContextFull => "context_full",
                Finish::Interrupted => "interrupted",
            },
        })
    }
}

/// The name and fields of the event for the reply's newest token.
pub fn step_event(reply: &Reply, took: Duration) -> (&'static str, Value) {
    let step = reply.ids.len() - 1;
    let (duration_ns, emitted) = (nanoseconds(took), &reply.ids[step..]);
    if step == 0 {
        return (
            "prefill_done",
            json!({ "duration_ns": duration_ns, "emitted_token_ids": emitted }),
        );
    }
    let fields = json!({
        "step": step,
        "duration_ns": duration_ns,
        "emitted_token_ids": emitted,
        "proposal_candidate_count": 0,
        "proposed_token_count": 0,
        "accepted_token_count": 0,
        "proposal_memory_rejected": false,
    });
    ("decode_step", fields)
}

/// deltafin's cumulative line. Its rate includes loading and the prompt.
pub fn stats_line(reply: &Reply, config: &Config, elapsed: Duration) -> String {
    let speed = rate(reply.ids.len(), elapsed);
    format!(
        "[stats] generated={} elapsed={:.3}s speed={speed:.4} token/s ({:.3} s/token) chunks={} \
         committed_rows={} verify_tx=0 drafts=0/0 layer_passes={} expert_rows={} expert_tiles={}",
        reply.ids.len(),
        elapsed.as_secs_f64(),
        1.0 / speed,
        reply.passes,
        reply.rows,
        reply.passes * config.num_hidden_layers,
        reply.rows * config.expert_layers().len(),
        reply.experts.reads + reply.experts.hits,
    )
}

/// Zero if no time was spent on it.
fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}
