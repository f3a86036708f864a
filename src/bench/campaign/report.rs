//! A campaign's summary as Markdown.

use serde_json::Value;

use super::summary::{Config, Spread, Summary};

/// A heading, a metric, and the factor by which it is shown.
type Column = (&'static str, &'static str, f64);

const SPEED: [Column; 5] = [
    ("Steady tok/s", "steady_tps", 1.0),
    ("Inclusive tok/s", "inclusive_tps", 1.0),
    ("First token, s", "first_token_s", 1.0),
    ("Prompt tok/s", "prefill_tps", 1.0),
    ("Tokens", "tokens", 1.0),
];
const TOKENS: [Column; 7] = [
    ("p50, ms", "token_p50_s", 1e3),
    ("p90, ms", "token_p90_s", 1e3),
    ("p99, ms", "token_p99_s", 1e3),
    ("GB a token", "bytes_per_token", 1e-9),
    ("Cache hits, %", "cache_hit_rate", 100.0),
    ("Drafts right, %", "draft_acceptance_rate", 100.0),
    ("GB for the prompt", "prefill_bytes", 1e-9),
];
const TIME: [Column; 7] = [
    ("Process", "wall_s", 1.0),
    ("Loading", "load_s", 1.0),
    ("Prompt", "prefill_s", 1.0),
    ("Reply", "decode_s", 1.0),
    ("Of both: waiting for drives", "drive_wait_s", 1.0),
    ("For the card's bus", "bus_wait_s", 1.0),
    ("Computing", "compute_s", 1.0),
];

/// To three significant digits, or whole.
pub fn figure(value: f64) -> String {
    match value {
        _ if !value.is_finite() => String::new(),
        _ if value.fract() == 0.0 => format!("{value:.0}"),
        _ => format!("{value:.*}", (2.0 - value.abs().log10().floor()).clamp(0.0, 9.0) as usize),
    }
}

/// Names and paths stay text.
fn plain(text: &str) -> String {
    let escape = |letter: char| match letter {
        '\\' | '|' | '<' | '>' | '[' | ']' | '*' | '`' | '&' | '~' => format!("\\{letter}"),
        _ if letter.is_control() => " ".into(),
        _ => letter.into(),
    };
    text.chars().map(escape).collect()
}

fn row(cells: impl IntoIterator<Item = String>) -> String {
    format!("| {} |\n", Vec::from_iter(cells).join(" | "))
}

fn heading<'a>(names: impl Iterator<Item = &'a str> + Clone) -> String {
    row(names.clone().map(String::from)) + &row(names.map(|_| "---".into()))
}

fn table(summary: &Summary, columns: &[Column], with_range: bool) -> String {
    let cell = |config: &Config, &(_, key, factor): &Column| match config.metric(key) {
        Some(Spread { median, min, max, .. }) if with_range && min < max => {
            format!(
                "{} ({}–{})",
                figure(factor * median),
                figure(factor * min),
                figure(factor * max)
            )
        }
        spread => spread.map_or(String::new(), |spread| figure(factor * spread.median)),
    };
    let line = |(name, config): &(String, Config)| {
        let first = [plain(name), format!("{} of {}", config.valid_runs, config.attempted_runs)];
        row(first
            .into_iter()
            .take(1 + usize::from(with_range))
            .chain(columns.iter().map(|column| cell(config, column))))
    };
    let first = ["", "Valid runs"].into_iter().take(1 + usize::from(with_range));
    heading(first.chain(columns.iter().map(|column| column.0)))
        + &String::from_iter(summary.configs.iter().map(line))
}

pub fn markdown(setting: &Value, summary: &Summary) -> String {
    let verdict = match (summary.all_runs_valid && summary.all_outputs_exact, summary.stopped_early)
    {
        (true, false) => "All runs are valid, and all outputs of each workload are identical.",
        (true, true) => {
            "**The campaign is unfinished.** So far all outputs of each workload are identical."
        }
        (false, _) => "**Not all runs are valid**; the figures leave those out.",
    };
    let mut text = format!(
        "# Benchmark\n\nMeasured: {}, {}. Each run is a fresh process with a cold cache.\n\n{verdict}\n",
        plain(setting["description"].as_str().unwrap_or_default()),
        summary.computed_with.join(" and "),
    );
    for failure in &summary.errors {
        text += &format!(
            "\n- Run {}, {}: {}\n",
            failure.run_number,
            plain(&failure.config_name),
            plain(&failure.errors.join("; "))
        );
    }
    text += "\n## Speed\n\nMedian (range). Steady leaves out loading, the prompt and the first token; inclusive and the first token count them.\n\n";
    text += &table(summary, &SPEED, true);
    text += "\n## Each token\n\nMedians, after the first token. The percentiles are of the wait for a token.\n\n";
    text += &table(summary, &TOKENS, false);
    text += "\n## Where the time went\n\nMedian seconds.\n\n";
    text += &table(summary, &TIME, false);
    text += "\n## Drives\n\nMedians. A read is about 1 MB, and its time includes its queue.\n\n";
    text +=
        &heading(["", "Drive", "Share of the bytes, %", "Median read, ms", "p99, ms"].into_iter());
    for (name, drive) in summary
        .configs
        .iter()
        .flat_map(|(name, config)| config.drives.iter().map(move |drive| (name, drive)))
    {
        let figures =
            [100.0 * drive.share, 1e3 * drive.median_latency_s, 1e3 * drive.p99_latency_s];
        text += &row([plain(name), plain(&drive.path)].into_iter().chain(figures.map(figure)));
    }
    if let Some(divergence) = &summary.divergence {
        text += &format!(
            "\n## int8 against bf16\n\nOver {} positions, the mean KL divergence is at least {:.2e}, and the top token is the same at {} %.\n",
            divergence.positions,
            divergence.mean_kl,
            figure(100.0 * divergence.same_top_token),
        );
    }
    text
}
