//! deltafin's `fetch-weights` and `warm-expert-cache`: part of the weights, for an install that
//! `setup` has begun.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};

use super::model_flags::LocationFlags;
use super::network::{NetworkFlags, byte_progress, fetch_experts};
use super::terminal::show;
use crate::checkpoint::deltafin::{META, expert_file_name};
use crate::checkpoint::{Config, ExpertId, read_json};
use crate::os::Awake;
use crate::os::system::show_bytes;
use crate::setup::download;
use crate::store::drives::source::Source;
use crate::store::drives::{Install, Locations, usage};

#[derive(clap::Args)]
pub struct WeightsFlags {
    /// Only the trunk
    #[arg(long, conflicts_with_all = ["experts_only", "layers"])]
    spine_only: bool,
    /// Only experts
    #[arg(long)]
    experts_only: bool,
    /// Only these layers' experts, such as 1-40,45
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_layers)]
    layers: Vec<RangeInclusive<usize>>,
    /// Only say what is missing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    location: LocationFlags,
}

#[derive(clap::Args)]
pub struct WarmFlags {
    /// Rank by this router trace, JSON lines with `layer` and `ids`, as well as by recorded use; repeatable
    #[arg(long, value_name = "PATH")]
    trace: Vec<PathBuf>,
    /// Fetch the N most used of the missing experts
    #[arg(long, value_name = "N", default_value_t = 0)]
    fetch: usize,
    /// List so many of them
    #[arg(long, value_name = "N", default_value_t = 20)]
    show: usize,
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    location: LocationFlags,
}

fn parse_layers(text: &str) -> Result<RangeInclusive<usize>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let bounds = first
        .trim()
        .parse()
        .ok()
        .zip(last.trim().parse().ok())
        .filter(|(first, last)| first <= last);
    bounds.map(|(first, last)| first..=last).ok_or("expected layers such as 1-40,45")
}

fn source_of(locations: &Locations) -> Result<Source> {
    let root = &locations.root;
    Source::recorded(root)?.with_context(|| {
        format!(
            "{} has no record of where it came from.\nRun `millrace setup --stream` on it first.",
            root.display()
        )
    })
}

fn open(locations: &Locations) -> Result<Install> {
    Install::open(&Locations { may_lack_experts: true, ..locations.clone() })
}

fn fetch(
    network: &NetworkFlags,
    location: &LocationFlags,
    install: &Install,
    experts: &HashSet<usize>,
) -> Result<()> {
    let locations = location.locations()?;
    let source = source_of(&locations)?;
    let hub = network.hub()?;
    let _lock = download::lock(&locations.root)?;
    let _awake = Awake::hold();
    let progress =
        byte_progress("[fetch]", (experts.len() * install.drives.pieces.expert_bytes()) as u64);
    let fetcher = network.fetcher(&hub, &source, &progress);
    let maps = fetcher.shard_maps(&locations.root, &install.checkpoint.config)?;
    fetch_experts(&fetcher, &locations, &location.drives, &maps, 0, &|index| {
        experts.contains(&index)
    })
    .map(drop)
}

pub fn weights(flags: &WeightsFlags) -> Result<ExitCode> {
    let locations = flags.location.locations()?;
    let root = &locations.root;
    let source = source_of(&locations)?;
    let _awake = (!flags.dry_run).then(Awake::hold);
    if !flags.experts_only && !flags.dry_run {
        let hub = flags.network.hub()?;
        let _lock = download::lock(root)?;
        let path = root.join(META).join("config.json");
        let fetcher = flags.network.fetcher(&hub, &source, &|_| {});
        fetcher.small_files(root)?;
        let maps = fetcher.shard_maps(root, &Config::from_document(&read_json(&path)?, &path)?)?;
        fetcher.trunk(root, &maps)?;
    }
    let install = open(&locations)?;
    let config = &install.checkpoint.config;
    let is_chosen = |layer: usize| {
        !flags.spine_only
            && (flags.layers.is_empty()
                || flags.layers.iter().any(|layers| layers.contains(&layer)))
    };
    let missing: HashSet<usize> = install
        .drives
        .missing()
        .filter(|&index| is_chosen(config.expert_at(index).layer))
        .collect();
    show(&format!(
        "{} experts to fetch, {}",
        missing.len(),
        show_bytes((missing.len() * install.drives.pieces.expert_bytes()) as u64)
    ));
    if !flags.dry_run {
        fetch(&flags.network, &flags.location, &install, &missing)?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn warm(flags: &WarmFlags) -> Result<ExitCode> {
    let install = open(&flags.location.locations()?)?;
    let config = &install.checkpoint.config;
    let mut uses = usage::load(&install.derived, &install.checkpoint);
    for path in &flags.trace {
        let unreadable = |cause: &dyn std::fmt::Display| {
            anyhow!(
                "cannot read {}: {cause}.\nGive a router trace: JSON lines with `layer` and `ids`.",
                path.display()
            )
        };
        for (number, line) in BufReader::new(File::open(path).map_err(|error| unreadable(&error))?)
            .lines()
            .enumerate()
        {
            let line = line.map_err(|error| unreadable(&error))?;
            let line = line.trim_start_matches('\u{feff}').trim();
            let record: Value = serde_json::from_str(if line.is_empty() { "{}" } else { line })
                .map_err(|_| unreadable(&format_args!("line {} is not JSON", number + 1)))?;
            // A list for each row, or one flat list.
            let rows = record["ids"].as_array().into_iter().flatten();
            let numbers = rows
                .flat_map(|row| row.as_array().map_or(std::slice::from_ref(row), Vec::as_slice));
            let ids = numbers.filter_map(|number| {
                Some(ExpertId {
                    layer: record["layer"].as_u64()? as usize,
                    number: number.as_u64()? as usize,
                })
            });
            for id in ids.filter(|&id| config.has_expert(id)) {
                uses[config.expert_index(id)] += 1.0;
            }
        }
    }
    let mut missing = Vec::from_iter(install.drives.missing());
    missing.sort_by(|&a, &b| uses[b].total_cmp(&uses[a]));
    let listed = missing
        .iter()
        .take(flags.show)
        .map(|&index| (expert_file_name(config.expert_at(index)), uses[index]));
    let chosen: HashSet<usize> = missing.iter().take(flags.fetch).copied().collect();
    if !chosen.is_empty() {
        fetch(&flags.network, &flags.location, &install, &chosen)?;
    }
    if flags.json {
        let top =
            Value::from_iter(listed.map(|(file, uses)| json!({ "file": file, "uses": uses })));
        show(&json!({ "missing": missing.len(), "fetched": chosen.len(), "top": top }).to_string());
    } else {
        for (file, uses) in listed {
            show(&format!("{file:<16}{uses:>10.0} uses"));
        }
        show(&format!(
            "{} experts were missing, and {} have been fetched.",
            missing.len(),
            chosen.len()
        ));
    }
    Ok(ExitCode::SUCCESS)
}
