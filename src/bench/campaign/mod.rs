//! `benchmark`: workloads under several arms, interleaved and repeated, each run in a fresh process.
//! Its files follow deltafin's.

mod chart;
mod directory;
pub mod divergence;
mod figures;
mod report;
mod summary;
mod trial;
pub mod workloads;

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

pub use directory::Directory;
use divergence::Divergence;
pub use figures::Record;
use summary::Summary;
use workloads::Workload;

const SCHEMA: &str = "deltafin.benchmark.v1";

/// A way to run the model: variables, and then flags.
#[derive(Clone, Serialize)]
pub struct Arm {
    pub name: String,
    pub variables: Vec<(String, String)>,
    pub flags: Vec<String>,
}

pub struct Campaign {
    pub directory: Directory,
    /// The flags that every run gets.
    pub flags: Vec<OsString>,
    pub workloads: Vec<Workload>,
    pub arms: Vec<Arm>,
    pub repetitions: usize,
    pub warmup_steps: usize,
    pub timeout: Duration,
    pub expected_ids: Option<Vec<u32>>,
    pub expected_text: Option<String>,
    pub keep_going: bool,
    /// The ids on which to compare int8 with bf16, if that is wanted.
    pub divergence_ids: Option<Vec<u32>>,
    /// The model and the machine.
    pub setting: Value,
}

pub struct Verdict {
    pub is_valid: bool,
    pub markdown: String,
}

impl Campaign {
    fn name_of(&self, workload: &Workload, arm: &Arm) -> String {
        if self.workloads.len() == 1 {
            arm.name.clone()
        } else {
            format!("{}_{}", workload.name, arm.name)
        }
    }

    /// Each workload under each arm, in the order of the first repetition.
    fn configs(&self) -> Vec<(&Workload, &Arm)> {
        self.workloads
            .iter()
            .flat_map(|workload| self.arms.iter().map(move |arm| (workload, arm)))
            .collect()
    }

    pub fn runs(&self) -> usize {
        self.repetitions * self.configs().len()
    }

    /// The summary is written again after each run, so that an interrupted campaign keeps what it has.
    pub fn run(&self, interrupt: &AtomicBool, mut report: impl FnMut(&Record)) -> Result<Verdict> {
        let arguments = json!({
            "workloads": self.workloads, "arms": self.arms, "repetitions": self.repetitions,
            "names": Vec::from_iter(self.configs().into_iter().map(|(workload, arm)| self.name_of(workload, arm))),
            "warmup_steps": self.warmup_steps, "timeout_s": self.timeout.as_secs_f64(), "keep_going": self.keep_going,
            "expected_completion_token_ids": self.expected_ids, "expected_completion_text": self.expected_text,
        });
        let start = json!({ "created_at_utc": jiff::Timestamp::now().to_string(), "arguments": arguments, "system_at_start": self.setting });
        self.directory.write("campaign.json", &format!("{:#}\n", tagged("campaign", start)))?;

        // Forwards and then backwards, so that a drift favours no arm.
        let order = (1..=self.repetitions).flat_map(|repetition| {
            let mut configs = self.configs();
            if repetition.is_multiple_of(2) {
                configs.reverse();
            }
            configs.into_iter().map(move |config| (repetition, config))
        });
        let mut records = Vec::<Record>::new();
        for (repetition, (workload, arm)) in order {
            let mut record = self.trial(records.len() + 1, repetition, workload, arm, interrupt)?;
            self.compare(&mut record, &records);
            self.directory.write(
                &format!("{}/result.json", record.run_dir),
                &format!("{:#}\n", tagged("run", &record)),
            )?;
            report(&record);
            let goes_on = (record.valid || self.keep_going) && !interrupt.load(Ordering::Relaxed);
            records.push(record);
            self.summarize(&records, None)?;
            if !goes_on {
                return self.summarize(&records, None);
            }
        }
        let divergence =
            self.divergence_ids.as_ref().map(|ids| self.divergence(ids, interrupt)).transpose()?;
        self.summarize(&records, divergence)
    }

    /// Compares a run with what was given, or else with the workload's first valid run.
    fn compare(&self, record: &mut Record, earlier: &[Record]) {
        let Some(found) = &record.parsed else { return };
        let is_given = self.expected_ids.is_some() || self.expected_text.is_some();
        let same_workload =
            earlier.iter().filter(|other| other.valid && other.workload == record.workload);
        let mut outcomes = same_workload.flat_map(|other| &other.parsed);
        let first = outcomes.clone().next().filter(|_| !is_given);
        let ids = self.expected_ids.as_ref().or(first.map(|first| &first.completion_token_ids));
        let differences = [
            ("token ids", ids.is_some_and(|ids| *ids != found.completion_token_ids)),
            (
                "text",
                self.expected_text.as_ref().is_some_and(|text| *text != found.completion_text),
            ),
            (
                "logits",
                outcomes.any(|other| {
                    other.spine == found.spine && other.logits_sha256 != found.logits_sha256
                }),
            ),
        ];
        let errors = differences.iter().filter(|(_, differs)| *differs);
        let errors =
            Vec::from_iter(errors.map(|(what, _)| format!("it did not give the expected {what}")));
        record.output_match = Some(errors.is_empty());
        record.errors.extend(errors);
        record.valid = record.errors.is_empty();
    }

    fn summarize(&self, records: &[Record], divergence: Option<Divergence>) -> Result<Verdict> {
        let names = self.configs().into_iter().map(|(workload, arm)| self.name_of(workload, arm));
        let summary = Summary::new(names, records, records.len() < self.runs(), divergence);
        let lines = records.iter().map(|record| format!("{}\n", tagged("run", record)));
        self.directory.write("runs.jsonl", &String::from_iter(lines))?;
        self.directory.write("summary.json", &format!("{:#}\n", tagged("summary", &summary)))?;
        let mut links = String::new();
        for (name, title, metric) in chart::CHARTS {
            if let Some(svg) = chart::draw(&summary, title, metric)? {
                self.directory.write(name, &svg)?;
                links += &format!("\n![{title}]({name})\n");
            }
        }
        let markdown = report::markdown(&self.setting, &summary);
        self.directory.write("summary.md", &format!("{markdown}{links}"))?;
        Ok(Verdict {
            is_valid: summary.all_runs_valid && summary.all_outputs_exact && !summary.stopped_early,
            markdown,
        })
    }
}

fn tagged(kind: &str, fields: impl Serialize) -> Value {
    let mut record = json!({ "schema": SCHEMA, "record_type": kind });
    if let (Value::Object(record), Value::Object(fields)) = (&mut record, json!(fields)) {
        record.extend(fields);
    }
    record
}
