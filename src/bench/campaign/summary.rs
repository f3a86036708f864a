//! The spread of the figures over several runs.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use super::divergence::Divergence;
use super::figures::{DriveFigures, Record};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub count: usize,
    pub median: f64,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    /// The median distance from the median.
    pub mad: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdev: Option<f64>,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let middle = |values: &mut [f64]| {
            values.sort_by(f64::total_cmp);
            (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
        };
        let mut values = Some(Vec::from_iter(values.filter(|value| value.is_finite())))
            .filter(|values| !values.is_empty())?;
        let count = values.len();
        let median = middle(&mut values);
        let mean = values.iter().sum::<f64>() / count as f64;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Some(Self {
            count,
            median,
            min: values[0],
            max: values[count - 1],
            mean,
            mad: middle(&mut Vec::from_iter(values.iter().map(|value| (value - median).abs()))),
            stdev: (count > 1).then(|| (squares / (count - 1) as f64).sqrt()),
        })
    }
}

/// deltafin's scripts expect these metrics even where they are null.
const ALWAYS_LISTED: [&str; 7] = [
    "wall_s",
    "prefill_s",
    "inference_s",
    "decode_tps",
    "steady_tps",
    "steady_s_per_token",
    "draft_acceptance_rate",
];

/// One workload under one arm. Only valid runs count.
#[derive(Serialize)]
pub struct Config {
    pub attempted_runs: usize,
    pub valid_runs: usize,
    invalid_runs: usize,
    all_exact_output_match: bool,
    metrics: BTreeMap<&'static str, Option<Spread>>,
    /// Medians.
    pub drives: Vec<DriveFigures>,
    /// This arm's steady rate over that of the workload's first arm.
    relative_to_first_config: Option<f64>,
    run_numbers: Vec<usize>,
}

impl Config {
    fn new(name: &str, records: &[Record]) -> Self {
        let runs = Vec::from_iter(records.iter().filter(|record| record.config_name == name));
        let valid = Vec::from_iter(runs.iter().filter(|run| run.valid).flat_map(|run| &run.parsed));
        let keys = valid.iter().flat_map(|run| run.metrics.keys().copied()).chain(ALWAYS_LISTED);
        let spread =
            |key| (key, Spread::of(valid.iter().flat_map(|run| run.metrics.get(key).copied())));
        let drive = |first: &DriveFigures| {
            let same = || {
                valid.iter().flat_map(|run| &run.drives).filter(|drive| drive.path == first.path)
            };
            let median = |figure: fn(&DriveFigures) -> f64| {
                Spread::of(same().map(figure)).map_or(f64::NAN, |spread| spread.median)
            };
            DriveFigures {
                path: first.path.clone(),
                share: median(|drive| drive.share),
                median_latency_s: median(|drive| drive.median_latency_s),
                p99_latency_s: median(|drive| drive.p99_latency_s),
            }
        };
        let steady = |name: &str| {
            let runs = records
                .iter()
                .filter(|record| record.valid && record.config_name == name)
                .flat_map(|run| &run.parsed);
            Spread::of(runs.flat_map(|run| run.metrics.get("steady_tps").copied()))
                .map(|spread| spread.median)
        };
        let first = runs
            .first()
            .and_then(|run| records.iter().find(|other| other.workload == run.workload));
        Self {
            attempted_runs: runs.len(),
            valid_runs: valid.len(),
            invalid_runs: runs.len() - valid.len(),
            all_exact_output_match: !runs.is_empty()
                && runs.iter().all(|run| run.output_match == Some(true)),
            metrics: keys.map(spread).collect(),
            drives: valid.iter().take(1).flat_map(|run| &run.drives).map(drive).collect(),
            relative_to_first_config: first
                .and_then(|first| Some(steady(name)? / steady(&first.config_name)?)),
            run_numbers: runs.iter().map(|run| run.run_number).collect(),
        }
    }

    pub fn metric(&self, key: &str) -> Option<Spread> {
        *self.metrics.get(key)?
    }
}

#[derive(Serialize)]
pub struct Failure {
    pub run_number: usize,
    pub config_name: String,
    pub errors: Vec<String>,
}

#[derive(Serialize)]
pub struct Summary {
    pub attempted_runs: usize,
    pub valid_runs: usize,
    pub all_runs_valid: bool,
    pub all_outputs_exact: bool,
    pub stopped_early: bool,
    /// Each precision and device that a run used.
    pub computed_with: Vec<String>,
    #[serde(serialize_with = "as_object")]
    pub configs: Vec<(String, Config)>,
    pub errors: Vec<Failure>,
    pub divergence: Option<Divergence>,
}

fn as_object<S: Serializer>(
    configs: &[(String, Config)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(configs.iter().map(|(name, config)| (name, config)))
}

impl Summary {
    pub fn new(
        names: impl Iterator<Item = String>,
        records: &[Record],
        stopped_early: bool,
        divergence: Option<Divergence>,
    ) -> Self {
        let failure = |run: &Record| Failure {
            run_number: run.run_number,
            config_name: run.config_name.clone(),
            errors: run.errors.clone(),
        };
        let errors = Vec::from_iter(records.iter().filter(|run| !run.valid).map(failure));
        let ways = records
            .iter()
            .flat_map(|run| &run.parsed)
            .map(|run| format!("{} on {}", run.spine, run.device));
        Self {
            attempted_runs: records.len(),
            valid_runs: records.len() - errors.len(),
            all_runs_valid: errors.is_empty(),
            all_outputs_exact: records.iter().all(|run| run.output_match == Some(true)),
            stopped_early,
            computed_with: std::collections::BTreeSet::from_iter(ways).into_iter().collect(),
            configs: names.map(|name| (name.clone(), Config::new(&name, records))).collect(),
            errors,
            divergence,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spread_of_an_even_count_has_its_median_between() {
        let expected = Spread {
            count: 4,
            median: 3.0,
            min: 1.0,
            max: 9.0,
            mean: 4.0,
            mad: 1.5,
            stdev: Some((38.0_f64 / 3.0).sqrt()),
        };
        assert_eq!(Spread::of([9.0, 1.0, f64::NAN, 4.0, 2.0].into_iter()), Some(expected));
    }
}
