//! `doctor`'s findings on graphics cards.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::Findings;
use crate::cli::terminal::show;
use crate::compute::wgpu::{self, Candidate, Kind, Rate, Reach, Trials, Verdict};
use crate::compute::{Cpu, Processor};
use crate::engine::Options;
use crate::os::system::show_bytes;

pub fn examine(options: &Options, findings: &mut Findings) {
    findings.json["portable_gpus"] = json!([]);
    let outcome = Cpu::new(options.kernels, 1).map(Arc::new).and_then(|cpu| {
        if !examine_card(&cpu, findings)? {
            findings.add("gpu", "no NVIDIA card with CUDA".into(), json!([]));
            examine_portable(&cpu, findings)?;
        }
        Ok(())
    });
    if let Err(error) = outcome {
        if findings.json["gpu"].is_null() {
            findings.add("gpu", "none that can be used".into(), json!([]));
        }
        findings.advice.push(format!(
            "the card cannot be used: {error:#}.\nUpdate its driver; until then the CPU computes."
        ));
    }
}

/// Returns whether there is an NVIDIA card.
fn examine_card(cpu: &Arc<Cpu>, findings: &mut Findings) -> Result<bool> {
    let processor = Processor::best(cpu, Trials::Here)?;
    let Some(card) = processor.card() else { return Ok(false) };
    let spare = show_bytes(card.spare_bytes()? as u64);
    let line = format!("{}: {spare} to spare, and it gives the CPU's bits", card.name());
    findings.add("gpu", line, json!([card.name()]));
    Ok(true)
}

/// Each trial is run afresh, so that one on a busy machine can be put right.
fn examine_portable(cpu: &Cpu, findings: &mut Findings) -> Result<()> {
    let mut entries = Vec::new();
    let mut is_one_chosen = false;
    for mut candidate in wgpu::candidates(Trials::InChild)? {
        if candidate.is_worth_a_trial() {
            candidate.try_now(Trials::InChild, cpu)?;
        }
        let reach = candidate.verdict.as_ref().and_then(Reach::proved).filter(|_| !is_one_chosen);
        is_one_chosen |= reach.is_some();
        for (index, line) in describe(&candidate, reach).iter().enumerate() {
            if !findings.is_quiet {
                show(&format!("{:<10}{line}", if index == 0 { "gpu" } else { "" }));
            }
        }
        let Candidate { ordinal, identity, verdict } = candidate;
        if let Some(Verdict::Refused(cause)) = &verdict
            && identity.kind != Kind::Software
        {
            findings.advice.push(format!(
                "the {} is refused: {cause}.\nUpdate its driver; until then the CPU computes.",
                identity.name
            ));
        }
        entries.push(json!({
            "device": format!("gpu:{ordinal}"), "name": identity.name, "driver": identity.driver, "kind": identity.kind,
            "trial": verdict, "used_by_auto": reach.is_some(),
        }));
    }
    findings.json["portable_gpus"] = Value::Array(entries);
    Ok(())
}

/// `reach` is what `--device auto` would give it.
fn describe(
    Candidate { ordinal, identity, verdict }: &Candidate,
    reach: Option<Reach>,
) -> Vec<String> {
    let kind = match identity.kind {
        Kind::Discrete => "a card with its own memory",
        Kind::Unified => "shares the CPU's memory",
        Kind::Software => "software",
    };
    let mut lines = vec![format!("gpu:{ordinal}, {} ({kind}), {}", identity.name, identity.driver)];
    match verdict {
        None => lines.push("tried only if --device names it".into()),
        Some(Verdict::Refused(cause)) => lines.push(format!("refused: {cause}")),
        Some(Verdict::Passed { kernel, trunk, experts }) => lines.extend([
            format!(
                "gives the CPU's bits with {}; G multiply-adds a second, against the CPU's:",
                kernel.name()
            ),
            format!("trunk:   {}", rates(trunk)),
            format!("experts: {}", rates(experts)),
            match reach {
                Some(Reach { trunk_rows, expert_rows, .. }) => format!(
                    "--device auto uses it: for the trunk {}, for an expert {}",
                    from_rows(trunk_rows),
                    from_rows(expert_rows)
                ),
                None => "--device auto does not use it".into(),
            },
        ]),
    }
    lines
}

fn rates(all: &[Rate]) -> String {
    let one = |Rate { rows, gpu, cpu }: &Rate| {
        format!("{:.0} against {:.0} at {rows} rows", gpu / 1e9, cpu / 1e9)
    };
    Vec::from_iter(all.iter().map(one)).join(", ")
}

fn from_rows(rows: usize) -> String {
    if rows == usize::MAX { "never".into() } else { format!("from {rows} rows") }
}
