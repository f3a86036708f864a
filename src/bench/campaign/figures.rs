//! From a run's events to its figures.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
pub struct Record {
    pub run_number: usize,
    pub repetition: usize,
    pub config_name: String,
    pub workload: String,
    pub run_dir: String,
    pub command: Vec<String>,
    pub environment_delta: BTreeMap<String, String>,
    pub wall_s: f64,
    pub returncode: Option<i32>,
    pub timed_out: bool,
    pub parsed: Option<Outcome>,
    pub output_match: Option<bool>,
    pub valid: bool,
    pub errors: Vec<String>,
}

#[derive(Serialize)]
pub struct Outcome {
    pub completion_token_ids: Vec<u32>,
    pub completion_text: String,
    pub logits_sha256: String,
    pub spine: String,
    pub device: String,
    /// A metric that the run has nothing to say about is absent.
    #[serde(flatten)]
    pub metrics: BTreeMap<&'static str, f64>,
    pub drives: Vec<DriveFigures>,
}

#[derive(Clone, Serialize)]
pub struct DriveFigures {
    pub path: String,
    /// The drive's share of the experts' bytes.
    pub share: f64,
    pub median_latency_s: f64,
    pub p99_latency_s: f64,
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

/// The least value that so large a share of `sorted` does not exceed.
fn percentile(sorted: &[f64], share: f64) -> f64 {
    sorted
        .get(((share * sorted.len() as f64).ceil() as usize).saturating_sub(1))
        .copied()
        .unwrap_or(f64::NAN)
}

impl Outcome {
    /// `None` unless the run came to its end.
    pub fn read(events: &str, warmup_steps: usize, wall: Duration) -> Option<Self> {
        let events = events
            .lines()
            .map(|line| serde_json::from_str(line).ok())
            .collect::<Option<Vec<Value>>>()?;
        let all = |name: &'static str| events.iter().filter(move |event| event["event"] == name);
        let start = all("run_start").next()?;
        let prefill = all("prefill_done").next()?;
        let end = all("run_end").find(|end| end["status"] == "ok")?;
        let seconds = |event: &Value| number(&event["duration_ns"]) / 1e9;
        let count = |ids: &Value| ids.as_array().map_or(0, Vec::len) as f64;
        let steps = Vec::from_iter(
            all("decode_step").map(|step| (seconds(step), count(&step["emitted_token_ids"]))),
        );
        let sum = |steps: &[(f64, f64)]| {
            steps.iter().fold((0.0, 0.0), |sum, step| (sum.0 + step.0, sum.1 + step.1))
        };
        let steady = steps.get(warmup_steps..).unwrap_or_default();
        let (decode_s, decoded) = sum(&steps);
        let (steady_s, steady_tokens) = sum(steady);
        // The tokens of one pass come together, so all but its first wait for nothing.
        let waits = steady.iter().flat_map(|&(seconds, tokens)| {
            (0..tokens as usize).map(move |at| if at == 0 { seconds } else { 0.0 })
        });
        let mut waits = Vec::from_iter(waits);
        waits.sort_by(f64::total_cmp);

        let of_prompt = |key: &str| number(&prefill["runtime"][key]);
        let in_all = |key: &str| number(&end["runtime"][key]);
        let of_decode = |key| in_all(key) - of_prompt(key);
        let metrics = [
            ("wall_s", wall.as_secs_f64()),
            ("load_s", in_all("load_s")),
            ("first_token_s", number(&prefill["monotonic_ns"]) / 1e9),
            ("prefill_s", seconds(prefill)),
            ("decode_s", decode_s),
            ("inference_s", seconds(prefill) + decode_s),
            ("drive_wait_s", in_all("drive_wait_s")),
            ("bus_wait_s", in_all("bus_wait_s")),
            (
                "compute_s",
                seconds(prefill) + decode_s - in_all("drive_wait_s") - in_all("bus_wait_s"),
            ),
            ("tokens", count(&end["emitted_token_ids"])),
            ("prefill_tps", in_all("prefill_tps")),
            ("decode_tps", decoded / decode_s),
            ("steady_tps", steady_tokens / steady_s),
            ("steady_s_per_token", steady_s / steady_tokens),
            ("inclusive_tps", in_all("inclusive_tps")),
            ("token_p50_s", percentile(&waits, 0.5)),
            ("token_p90_s", percentile(&waits, 0.9)),
            ("token_p99_s", percentile(&waits, 0.99)),
            ("prefill_bytes", of_prompt("expert_bytes") + of_prompt("trunk_bytes")),
            ("bytes_per_token", (of_decode("expert_bytes") + of_decode("trunk_bytes")) / decoded),
            (
                "cache_hit_rate",
                of_decode("expert_hits") / (of_decode("expert_hits") + of_decode("expert_reads")),
            ),
            ("draft_acceptance_rate", in_all("drafts_accepted") / in_all("drafts_proposed")),
        ];
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let drive = |drive: &Value| {
            Some(DriveFigures {
                path: text(&drive["path"])?,
                share: number(&drive["bytes"]) / in_all("expert_bytes"),
                median_latency_s: number(&drive["median_latency_s"]),
                p99_latency_s: number(&drive["p99_latency_s"]),
            })
        };
        Some(Self {
            completion_token_ids: serde_json::from_value(end["completion_token_ids"].clone())
                .ok()?,
            completion_text: text(&end["completion_text"])?,
            logits_sha256: text(&end["logits_sha256"])?,
            spine: text(&start["config"]["spine"])?,
            device: text(&start["config"]["device"])?,
            metrics: metrics.into_iter().filter(|(_, value)| value.is_finite()).collect(),
            drives: end["runtime"]["drives"]
                .as_array()?
                .iter()
                .map(drive)
                .collect::<Option<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn figures_follow_their_definitions() {
        let step = |seconds: f64, ids: &[u32]| json!({ "event": "decode_step", "duration_ns": seconds * 1e9, "emitted_token_ids": ids });
        let totals = |bytes: u32, hits: u32, reads: u32| json!({ "expert_bytes": bytes, "trunk_bytes": 10, "expert_hits": hits, "expert_reads": reads, "drive_wait_s": 6, "bus_wait_s": 1, "drives": [] });
        let events = [
            json!({ "event": "run_start", "config": { "spine": "int8", "device": "cpu" } }),
            json!({ "event": "prefill_done", "duration_ns": 5e9, "monotonic_ns": 25e9, "runtime": totals(1000, 0, 50) }),
            step(7.0, &[2]),
            step(2.0, &[3, 4, 5]),
            step(1.0, &[6]),
            json!({ "event": "run_end", "status": "ok", "completion_token_ids": [1], "completion_text": "", "logits_sha256": "", "runtime": totals(1500, 30, 60) }),
        ];
        let read = |events: &[Value]| {
            Outcome::read(
                &String::from_iter(events.iter().map(|event| format!("{event}\n"))),
                1,
                Duration::ZERO,
            )
        };
        let metrics = read(&events).unwrap().metrics;
        let keys = [
            "first_token_s",
            "decode_tps",
            "steady_tps",
            "token_p50_s",
            "token_p99_s",
            "bytes_per_token",
            "cache_hit_rate",
            "compute_s",
        ];
        assert_eq!(
            keys.map(|key| metrics[key]),
            [25.0, 0.5, 4.0 / 3.0, 0.0, 2.0, 100.0, 0.75, 8.0]
        );
        assert!(!metrics.contains_key("draft_acceptance_rate") && read(&events[..5]).is_none());
    }
}
