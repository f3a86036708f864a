//! `doctor`'s forecast, for an installed model or for K3 before its download.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use super::Findings;
use crate::bench::forecast::{Forecast, PROMPT_TOKENS};
use crate::checkpoint::Config;
use crate::checkpoint::synth::Preset;
use crate::cli::model_flags::usual_options;
use crate::cli::setup_plan::{Cached, Needs, combined_rate};
use crate::os::system::show_bytes;
use crate::setup::targets;
use crate::store::drives::{Install, Locations};

pub fn of_install(install: &mut Install, findings: &mut Findings) -> Result<()> {
    let mut situation = targets::situation(install, &[])?;
    if install.drives.list.iter().all(|drive| drive.bytes_per_second == 0.0) {
        return Ok(());
    }
    for holders in situation.present.iter_mut().filter(|holders| holders.is_empty()) {
        *holders = holders.with(0);
    }
    let combined = situation.combined_rate(&situation.present);
    report(&install.checkpoint.config, &situation.rates, combined, findings)
}

/// `locations` are where `setup` would put it.
pub fn of_k3(locations: &Locations, findings: &mut Findings) -> Result<()> {
    let config = Config::from_document(&Preset::Full.document(), Path::new("K3"))?;
    let needs = Needs::new(locations, &locations.drives, &config, &[], &Cached::default());
    let rates = needs.rates();
    for ((directory, free), (rate, _)) in needs.rooms.iter().zip(&rates) {
        let room = free.map_or("an unknown amount".into(), show_bytes);
        let line = format!(
            "{}: {room} free, {}/s sustained",
            directory.display(),
            show_bytes(*rate as u64)
        );
        findings.add("drive", line, json!({ "path": directory.to_string_lossy(), "free_bytes": free, "bytes_per_s": rate.round() }));
    }
    if let Some(shortage) = needs.shortage() {
        findings.advice.push(format!("K3 does not fit: {shortage}.\nAdd a drive of 2 TB first, and name a directory on it with --model-root."));
    }
    rates.first().context("no drive could be written to, and so measured.\nName a writable directory with --model-root.")?;
    report(
        &config,
        &Vec::from_iter(rates.iter().map(|(rate, _)| *rate)),
        combined_rate(&rates),
        findings,
    )
}

/// The model's own drive has the first of `rates`.
fn report(config: &Config, rates: &[f64], combined: f64, findings: &mut Findings) -> Result<()> {
    let Forecast { tokens_per_second, first_token_s, streamed_bytes, judgement } =
        Forecast::new(config, &usual_options(), rates.len(), rates[0], combined)?;
    let line = format!(
        "modelled: {tokens_per_second:.2} tokens a second, and {first_token_s:.0} s to the first token after {PROMPT_TOKENS}"
    );
    findings.add("forecast", line, json!({ "tokens_per_s": tokens_per_second, "first_token_s": first_token_s, "prompt_tokens": PROMPT_TOKENS, "streamed_bytes": streamed_bytes }));
    if let Some(judgement) = judgement {
        findings.add(
            "limit",
            format!("{}.\n{:<10}{}", judgement.bound_by, "", judgement.advice()),
            json!(judgement),
        );
    }
    Ok(())
}
