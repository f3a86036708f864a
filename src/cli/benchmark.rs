//! `millrace benchmark`

use std::collections::HashSet;
use std::env;
use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Args};
use serde_json::{Value, json};

use super::interrupt::{INTERRUPTED, catch_interrupts};
use super::model_flags::ModelFlags;
use super::run::parse_ids;
use super::sharing::running_servers;
use super::terminal::{say, show};
use crate::bench::campaign::workloads::{self, FRANCE, USUAL, Workload};
use crate::bench::campaign::{Arm, Campaign, Directory, Record, divergence};
use crate::engine::{Keeping, Opened};
use crate::os::Awake;
use crate::os::system::{self, show_bytes};

/// As in deltafin's benchmark.
const USUAL_TOKENS: usize = 4;
const MOST_RUNS: usize = 10_000;

#[derive(clap::Args)]
pub struct Flags {
    /// FRANCE, RECORD, TG<tokens>, PP<tokens> and G1 to G10 [default: FRANCE,TG128,TG512,PP512,G1,G2,G3]
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "own")]
    workloads: Vec<String>,
    #[command(flatten)]
    own: OwnWorkload,
    /// Runs of each workload under each arm
    #[arg(long, alias = "repetitions", value_name = "N", default_value = "3")]
    reps: NonZero<usize>,
    /// Decode passes that the steady rate leaves out
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup_steps: usize,
    /// End a run after so many seconds
    #[arg(long, value_name = "SECONDS", default_value = "3600", value_parser = parse_seconds)]
    timeout: Duration,
    /// A name, then variables and flags, such as 'small=K3_DSPARK=off --memory 70GB'; repeatable [default:
    /// drafts on, off, and with --device gpu also off on the CPU]
    #[arg(long = "arm", value_name = "NAME=ENV")]
    arms: Vec<String>,
    /// Arms without their names
    #[arg(long, value_name = "ENV", num_args = 1..)]
    configs: Vec<String>,
    /// Their names
    #[arg(long, value_name = "NAME", num_args = 1.., requires = "configs")]
    names: Vec<String>,
    /// An arm for the first drive, the first two and so on, without drafts
    #[arg(long)]
    ladder: bool,
    /// Also measure how far int8 is from bf16
    #[arg(long)]
    divergence: bool,
    /// A new directory for the results [default: under bench-results/]
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Go on after a run that is not valid
    #[arg(long)]
    keep_going: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(clap::Args)]
#[group(id = "own")]
struct OwnWorkload {
    /// Run this prompt instead
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// As a user's message
    #[arg(long)]
    chat: bool,
    /// For so many tokens [default: 4]
    #[arg(long, alias = "tokens", value_name = "N")]
    max_new: Option<NonZero<usize>>,
    /// The text that it must give [default: that of the first run]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    expect_text: Option<String>,
    /// The ids that it must give, such as 1,2,3
    #[arg(long, value_name = "IDS")]
    expect_token_ids: Option<String>,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.filter(|seconds| !seconds.is_zero()).ok_or("expected a positive number")
}

impl OwnWorkload {
    fn workload(&self) -> Option<Workload> {
        let texts = [&self.prompt, &self.expect_text, &self.expect_token_ids];
        let flags = ["--prompt", self.prompt.as_deref().unwrap_or(FRANCE), "--chat"];
        (self.chat || self.max_new.is_some() || texts.iter().any(|text| text.is_some())).then(
            || {
                Workload::new(
                    "PROMPT",
                    self.max_new.map_or(USUAL_TOKENS, NonZero::get),
                    &flags[..2 + usize::from(self.chat)],
                )
            },
        )
    }
}

fn arm(name: &str, words: &str) -> Result<Arm> {
    let refusal = || {
        format!(
            "the arm \"{name}\" is not understood.\nGive NAME=, then any VARIABLE=value, then any flags, quoted as in a shell."
        )
    };
    let mut variables = shlex::split(words).filter(|_| !name.is_empty()).with_context(refusal)?;
    let flags = variables.split_off(
        variables.iter().position(|word| word.starts_with("--")).unwrap_or(variables.len()),
    );
    let pair = |word: &String| {
        word.split_once('=')
            .filter(|(key, _)| !key.is_empty())
            .map(|(key, value)| (key.into(), value.into()))
    };
    Ok(Arm {
        name: name.into(),
        variables: variables.iter().map(pair).collect::<Option<_>>().with_context(refusal)?,
        flags,
    })
}

impl Flags {
    fn arms(&self, drives: usize, has_gpu: bool) -> Result<Vec<Arm>> {
        ensure!(
            self.names.is_empty() || self.names.len() == self.configs.len(),
            "there are {} --names for {} --configs.\nGive one for each.",
            self.names.len(),
            self.configs.len()
        );
        let unnamed = self.configs.iter().enumerate().map(|(index, words)| {
            let name = self.names.get(index).unwrap_or(words);
            arm(if name.is_empty() { "defaults" } else { name }, words)
        });
        let named = self.arms.iter().map(|text| text.split_once('=').unwrap_or((text, "=")));
        let rung = |drives| {
            arm(&format!("DRIVES_{drives}"), &format!("--draft off --most-drives {drives}"))
        };
        let ladder = (1..=drives).filter(|_| self.ladder).map(rung);
        let arms = unnamed
            .chain(named.map(|(name, words)| arm(name, words)))
            .chain(ladder)
            .collect::<Result<Vec<_>>>()?;
        let mut names = HashSet::new();
        if let Some(twice) = arms.iter().find(|arm| !names.insert(&arm.name)) {
            bail!("two arms are called {}.\nGive each its own name.", twice.name);
        }
        if arms.is_empty() {
            let on_cpu = has_gpu.then(|| arm("CPU", "--draft off --device cpu"));
            [arm("ON", ""), arm("OFF", "--draft off")].into_iter().chain(on_cpu).collect()
        } else {
            Ok(arms)
        }
    }

    fn directory(&self) -> Result<Directory> {
        let stamp = jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ");
        let directory = self
            .output_dir
            .clone()
            .unwrap_or_else(|| format!("bench-results/{stamp}-{}", std::process::id()).into());
        Directory::claim(directory)
    }
}

/// The model's flags as they were typed, for each run.
fn typed_model_flags(matches: &ArgMatches) -> Vec<OsString> {
    let command = ModelFlags::augment_args(clap::Command::new(""));
    let mut words = Vec::new();
    for argument in command.get_arguments() {
        let id = argument.get_id().as_str();
        let flag = format!("--{}", argument.get_long().unwrap_or_default());
        if matches.value_source(id) != Some(ValueSource::CommandLine) {
            continue;
        }
        for value in matches.get_raw(id).into_iter().flatten() {
            let mut word = OsString::from(&flag);
            if argument.get_action().takes_values() {
                word.extend(["=".as_ref(), value]);
            }
            words.push(word);
        }
    }
    words
}

fn setting(opened: &Opened) -> Value {
    let cpu = opened.processor.cpu();
    let card = opened.processor.card().map(|card| card.name());
    let card = card.or(cpu.gpu().map(|gpu| &*gpu.identity.name));
    let memory = system::memory().map(|memory| memory.usable_bytes);
    let model = match (opened.is_made_up, opened.is_demo) {
        (true, _) => "made-up weights, not K3",
        (_, true) => "the demo model, not K3",
        _ => opened.model_name(),
    };
    let version = env!("CARGO_PKG_VERSION");
    let system = format!("{} {}", env::consts::OS, env::consts::ARCH);
    let machine = format!(
        "{system}, {} threads of {}, {} free",
        cpu.threads(),
        cpu.kernels().name(),
        memory.map_or("an unknown amount".into(), show_bytes)
    );
    let variables = env::vars_os()
        .map(|(name, value)| [name, value].map(|text| text.to_string_lossy().into_owned()));
    // Others may hold secrets.
    let ours = variables.filter(|[name, _]| name.starts_with("K3_") || name.starts_with("DS4_"));
    json!({
        "description": format!("millrace {version} with {model}, on {machine}{}", card.map_or(String::new(), |card| format!(", {card}"))),
        "version": version, "model": opened.model_name(), "identity": opened.derived().identity.to_string(),
        "system": system, "threads": cpu.threads(), "kernels": cpu.kernels().name(), "usable_bytes": memory, "card": card,
        "environment": Value::from_iter(ours.map(|[name, value]| (name, value))),
    })
}

pub fn run(flags: &Flags, matches: &ArgMatches) -> Result<ExitCode> {
    if !running_servers().is_empty() {
        tracing::warn!(
            "a benchmark always runs alone, and the running server's memory and work will lower its figures; `millrace status` names the server"
        );
    }
    let (opened, demo_files) = flags.model.open(Keeping::Off)?;
    let codec = opened.codec()?;
    let mut names = Vec::from_iter(flags.workloads.iter().map(|name| name.trim().to_uppercase()));
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    names.extend(USUAL.map(String::from).into_iter().filter(|_| flags.workloads.is_empty()));
    let workloads = match flags.own.workload() {
        Some(own) => vec![own],
        None => names.iter().map(|name| Workload::named(name, &codec)).collect::<Result<_>>()?,
    };
    let arms = flags.arms(opened.drives().list.len(), opened.processor.cpu().gpu().is_some())?;
    ensure!(
        flags.reps.get().saturating_mul(workloads.len() * arms.len()) <= MOST_RUNS,
        "that would be over {MOST_RUNS} runs.\nLower --reps."
    );
    let positions = divergence::POSITIONS.min(opened.config().max_position_embeddings);
    let campaign = Campaign {
        flags: typed_model_flags(matches),
        workloads,
        arms,
        repetitions: flags.reps.get(),
        warmup_steps: flags.warmup_steps,
        timeout: flags.timeout,
        expected_ids: flags
            .own
            .expect_token_ids
            .as_deref()
            .map(|ids| parse_ids(ids, "--expect-token-ids"))
            .transpose()?,
        expected_text: flags.own.expect_text.clone(),
        keep_going: flags.keep_going,
        divergence_ids: flags
            .divergence
            .then(|| workloads::essay(&codec, positions))
            .transpose()?,
        setting: setting(&opened),
        directory: flags.directory()?,
    };
    // The runs need the memory and the card.
    drop((opened, demo_files, codec));
    system::trim_heap();

    say(&format!(
        "[benchmark] {} runs, into {}",
        campaign.runs(),
        campaign.directory.path().display()
    ));
    let interrupt = catch_interrupts()?;
    let _awake = Awake::hold();
    let verdict = campaign.run(
        &interrupt,
        |Record { run_number, config_name, wall_s, errors, .. }| {
            let outcome = if errors.is_empty() { "valid".into() } else { errors.join("; ") };
            say(&format!(
                "[benchmark] {run_number} of {}, {config_name}: {wall_s:.1} s, {outcome}",
                campaign.runs()
            ));
        },
    )?;
    show(verdict.markdown.trim_end());
    if interrupt.load(Ordering::Relaxed) {
        return Ok(INTERRUPTED.into());
    }
    ensure!(
        verdict.is_valid,
        "not all runs are valid.\nTheir logs are in {}.",
        campaign.directory.path().display()
    );
    Ok(ExitCode::SUCCESS)
}
