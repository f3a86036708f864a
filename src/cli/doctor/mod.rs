//! `millrace doctor`

mod gpus;
mod prospects;
mod verify;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::loading::load;
use super::model_flags::{LocationFlags, usual_options, write_demo};
use super::network::{NetworkFlags, resolve};
use super::setup::usual_root;
use super::terminal::show;
use crate::bench::forecast::is_worth_modelling;
use crate::checkpoint::{locate, synth};
use crate::compute::Kernels;
use crate::engine::{Generation, Opened, Options};
use crate::os::Awake;
use crate::os::system::{self, show_bytes};
use crate::setup::download::hash_file;
use crate::store::drives::source::has_size;
use crate::store::drives::source::{K3, Source};
use crate::store::drives::{Install, Locations, default_root, pinned, refuse_failed_shards};
use crate::text::Prompt;
use verify::verify;

/// "The capital of France is", and " Paris".
const FRANCE: ([u32; 5], u32) = ([1008, 10484, 318, 15383, 387], 17374);
/// A drive whose slowest reads take this long, and ten times its usual, holds up most layers.
const LONG_TAIL_S: f64 = 0.05;

#[derive(clap::Args)]
pub struct Flags {
    /// Check every byte against the shards' published hashes, and then record checksums
    #[arg(long)]
    verify: bool,
    /// For --verify on an install that `setup` did not make: k3, k3.1 or OWNER/REPO [default: k3]
    #[arg(long, value_name = "NAME", requires = "verify")]
    model: Option<String>,
    /// On the real K3, load it and check that "The capital of France is" goes on with " Paris"
    #[arg(long)]
    paris: bool,
    /// Look at the machine only, not at a model
    #[arg(long, conflicts_with_all = ["verify", "paris"])]
    runtime_only: bool,
    /// Look at the tiny built-in model, which is not K3
    #[arg(long, conflicts_with_all = ["verify", "paris", "model_root", "drives"])]
    demo: bool,
    /// Print one JSON object, for bug reports
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    location: LocationFlags,
}

struct Findings {
    is_quiet: bool,
    json: Value,
    /// Each problem is a cause, a line break and a remedy. So is advice, which leaves the exit
    /// status alone.
    problems: Vec<String>,
    advice: Vec<String>,
}

impl Findings {
    fn add(&mut self, key: &str, line: String, value: Value) {
        if !self.is_quiet {
            show(&format!("{key:<10}{line}"));
        }
        match &mut self.json[key] {
            Value::Array(list) => list.push(value),
            slot => *slot = value,
        }
    }
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let json = json!({ "version": env!("CARGO_PKG_VERSION"), "system": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH), "drive": [] });
    let mut findings =
        Findings { is_quiet: flags.json, json, problems: Vec::new(), advice: Vec::new() };
    machine(&mut findings);
    if !flags.runtime_only
        && let Err(error) = model(flags, &mut findings)
    {
        findings.problems.push(format!("{error:#}"));
    }
    let Findings { mut json, problems, advice, .. } = findings;
    for (kind, list) in [("advice", &advice), ("problems", &problems)] {
        let split = |text: &String| {
            text.rsplit_once('\n').map_or((text.clone(), String::new()), |(cause, remedy)| {
                (cause.replace('\n', " "), remedy.into())
            })
        };
        json[kind] = list
            .iter()
            .map(split)
            .map(|(cause, remedy)| json!({ "cause": cause, "remedy": remedy }))
            .collect();
        let label = if kind == "advice" { "advice" } else { "PROBLEM" };
        for (cause, remedy) in list.iter().map(split).filter(|_| !flags.json) {
            show(&format!("{label:<10}{cause}\n{:<10}{remedy}", ""));
        }
    }
    show(&if flags.json {
        json.to_string()
    } else {
        format!("Problems found: {}.", problems.len())
    });
    Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn machine(findings: &mut Findings) {
    let options = Options::default();
    let sets = Vec::from_iter(Kernels::available().into_iter().map(Kernels::name));
    findings.add(
        "cpu",
        format!("{} threads; kernels: {}", options.threads, sets.join(", ")),
        json!({ "threads": options.threads, "kernels": sets }),
    );
    if sets.len() == 1 {
        findings.advice.push("this CPU has neither AVX2 nor NEON's dot products, so it is very slow.\nIn a virtual machine, pass the host's CPU through.".into());
    }
    gpus::examine(&options, findings);
    let usable = system::memory().map(|memory| memory.usable_bytes);
    let line = usable.map_or("unknown".into(), |bytes| format!("{} free", show_bytes(bytes)));
    findings.add("memory", line, json!({ "usable_bytes": usable }));
}

fn model(flags: &Flags, findings: &mut Findings) -> Result<()> {
    let mut locations = flags.location.locations()?;
    let demo = flags.demo.then(write_demo).transpose()?;
    if let Some(demo) = &demo {
        locations.root = demo.path().to_owned();
        locations.drives.clear();
    }
    if let Err(absence) = locate::model_directory(&locations.root)
        && !default_root::holds_model(&locations.root)
    {
        return without_model(flags, locations, absence, findings);
    }
    let mut install = Install::open(&Locations { may_lack_experts: true, ..locations.clone() })?;
    measure_drives(&mut install, findings);
    let root = install.checkpoint.directory().to_owned();
    let config = install.checkpoint.config.clone();
    let source = Source::recorded(&root)?;
    let drives = &install.drives;
    let count = config.expert_count();
    let missing = drives.missing().count();
    let summed = drives.checksums.count();
    findings.add(
        "model",
        format!("{}: {} of {count} experts, {summed} with checksums", root.display(), count - missing),
        json!({
            "root": root.to_string_lossy(), "identity": install.derived.identity.to_string(), "made_up": synth::is_made_up(&root),
            "repository": source.as_ref().map(|source| &source.repository), "experts": count, "missing": missing, "with_checksums": summed,
        }),
    );
    // --verify is about to judge each shard afresh.
    if let Some(Err(error)) =
        source.as_ref().filter(|_| !flags.verify).map(|source| refuse_failed_shards(source, &root))
    {
        findings.problems.push(error.to_string());
    }
    let lacking = format!(
        "{missing} experts are on no drive.\nConnect their drive, or run `millrace setup --full`, which fetches only those."
    );
    match source.as_ref().is_some_and(|source| source.streams) {
        _ if missing == 0 => {}
        true => findings.advice.push(lacking),
        false => findings.problems.push(lacking),
    }
    findings.problems.extend(drives.faults.iter().map(|fault| {
        if fault.contains('\n') {
            fault.clone()
        } else {
            format!("{fault}\nConnect or mend it, or run `millrace place --forget` on it.")
        }
    }));
    if summed + missing < count && !flags.verify && !flags.demo {
        findings.advice.push("some experts have no checksums, so damage to them would pass unnoticed.\nRun `millrace doctor --verify`.".into());
    }
    for (number, drive) in drives.list.iter().enumerate() {
        let path = drive.path().display();
        let held = drives.experts_on(number).count();
        let [median, tail] = drive.latencies;
        let is_direct = drives
            .experts_on(number)
            .next()
            .map(|expert| drives.locate(number, expert, 0).0.is_read_directly());
        let line = format!(
            "{path}: {held} experts, {}/s, {:.1} ms a read and {:.1} ms at the 99th percentile",
            show_bytes(drive.bytes_per_second as u64),
            1e3 * median,
            1e3 * tail
        );
        findings.add("drive", line, json!({
            "path": path.to_string(), "experts": held, "bytes_per_s": drive.bytes_per_second.round(), "median_latency_s": median, "p99_latency_s": tail, "direct_io": is_direct,
        }));
        if is_direct == Some(false) {
            findings.advice.push(format!("{path} does not allow direct I/O, which costs speed and memory.\nUse a filesystem that does, such as ext4, XFS or APFS."));
        }
        if tail > LONG_TAIL_S.max(10.0 * median) {
            findings.advice.push(format!("{path} has reads that stall.\nCheck its cooling and its cable, or give it a mirror with `millrace place`."));
        }
    }
    prospects::of_install(&mut install, findings)
        .unwrap_or_else(|error| findings.problems.push(format!("{error:#}")));
    let _awake = (flags.verify || flags.paris).then(Awake::hold);
    if flags.verify {
        let hub = flags.network.hub()?;
        let source =
            source.map_or_else(|| resolve(&hub, flags.model.as_deref().unwrap_or("k3")), Ok)?;
        verify(&mut install, &flags.network.fetcher(&hub, &source, &|_| {}), findings)?;
    }
    if flags.paris { paris(&install, &locations, findings) } else { Ok(()) }
}

/// The machine is judged for K3, on the drive that `setup` would fill.
fn without_model(
    flags: &Flags,
    mut locations: Locations,
    absence: anyhow::Error,
    findings: &mut Findings,
) -> Result<()> {
    let is_expected = flags.location.named_root().is_some() || default_root::remembered().is_some();
    if is_expected {
        findings.problems.push(format!("{absence:#}"));
    } else {
        findings.problems.push("no model is installed yet.\nRun `millrace setup`, name one with --model-root, or try `millrace doctor --demo`.".into());
        locations.root = usual_root(K3)?;
    }
    findings.add("model", "none, so the forecast is for Kimi K3".into(), Value::Null);
    prospects::of_k3(&locations, findings)
}

/// Replaces the rates of the start's short look with sustained ones.
fn measure_drives(install: &mut Install, findings: &mut Findings) {
    if !is_worth_modelling(&install.checkpoint.config) {
        return;
    }
    let drives = Arc::make_mut(&mut install.drives);
    for number in 0..drives.list.len() {
        if drives.experts_on(number).next().is_none() {
            continue;
        }
        match drives.sustained_rate(number) {
            Ok(rate) => drives.list[number].bytes_per_second = rate,
            Err(error) => findings.problems.push(format!(
                "{} has failed a read: {error:#}.\nCheck its cable, and run `millrace doctor --verify`.",
                drives.list[number].path().display()
            )),
        }
    }
}

fn paris(install: &Install, locations: &Locations, findings: &mut Findings) -> Result<()> {
    let path = install.checkpoint.meta_directory().join("config.json");
    let k3 = pinned::k3();
    let config = k3.file("config.json").context("the pinned release has a config")?;
    let is_k3 = has_size(&path, config.bytes) && hash_file(config, &path)? == config.hash;
    ensure!(is_k3, "this is not {K3}, so its answer is not known.\nLeave out --paris.");
    let request = Generation {
        prompt: Prompt::raw(FRANCE.0.into()),
        max_new: Some(1),
        ..Generation::default()
    };
    let opened = Opened::new(locations, usual_options())?;
    let spine = opened.options.spine;
    let run = load(opened.plan_for(&request)?, spine)?.generate(
        request,
        &AtomicBool::new(false),
        |_, _| Ok(()),
    )?;
    let answer = &run.reply.answers[0];
    findings.add(
        "paris",
        format!("The capital of France is{}", answer.content),
        json!({ "text": answer.content }),
    );
    ensure!(
        answer.ids() == [FRANCE.1],
        "the model did not say \" Paris\".\nRun `millrace doctor --verify`; if that passes, please report it."
    );
    Ok(())
}
