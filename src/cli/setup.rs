//! `millrace setup`, and deltafin's two commands for fetching some of the weights.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::model_flags::LocationFlags;
use super::setup_plan::{Needs, show_forecast};
use super::size::parse_size;
use super::terminal::{Progress, confirm, say, show};
use crate::checkpoint::deltafin::META;
use crate::checkpoint::synth::Preset;
use crate::checkpoint::{Config, ExpertDirectory, read_json};
use crate::install::download::{self, Fetcher, ShardMap};
use crate::install::hub::{Hub, cached_snapshot};
use crate::install::source::{K3, K3_1, SMALL_FILES, Source, is_plain_name};
use crate::install::{
    DriveSet, Install, Locations, copier, default_root, pinned, real_path, targets,
};
use crate::io::Awake;
use crate::io::system::{self, show_bytes};

const PRIVACY: &str = "experts will be fetched as prompts need them, so the host can see which experts \
    each prompt picks. Streamed data has no published hash until its shard is complete; `millrace \
    setup --full` completes and checks it";

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkFlags {
    /// Connections at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..=16))]
    workers: u8,
    /// Give up after so many seconds without progress
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    patience: u64,
}

#[derive(clap::Args)]
pub struct Flags {
    /// Download everything now [default, if there is room]
    #[arg(long, conflicts_with = "stream")]
    full: bool,
    /// Download the trunk only, and experts when they are needed
    #[arg(long)]
    stream: bool,
    /// With --stream: the most that fetched experts may take; the longest unused are deleted
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "stream")]
    max_size: Option<u64>,
    /// k3, k3.1, or OWNER/REPO of this architecture [default: the install's, else k3]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Also fetch the Qwen drafters
    #[arg(long)]
    include_qwen: bool,
    /// Go ahead without asking
    #[arg(long, short)]
    yes: bool,
    /// Show sizes, room and a forecast, and stop
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    location: LocationFlags,
}

impl NetworkFlags {
    pub fn hub(&self) -> Result<Hub> {
        Hub::new(self.workers.into(), Duration::from_secs(self.patience))
    }

    pub fn fetcher<'a>(
        &self,
        hub: &'a Hub,
        source: &'a Source,
        progress: &'a (dyn Fn(u64) + Sync),
    ) -> Fetcher<'a> {
        Fetcher { hub, source, workers: self.workers.into(), resumes: true, progress }
    }
}

/// A bar over `total` bytes, with their rate.
pub fn byte_progress(label: &str, total: u64) -> impl Fn(u64) + Sync + use<> {
    let (progress, done) =
        (Progress::of_bytes(format!("{label} {}", show_bytes(total)), total), AtomicU64::new(0));
    move |bytes| {
        progress.set(
            ((done.fetch_add(bytes, Ordering::Relaxed) + bytes) as f64 / total.max(1) as f64)
                .min(1.0),
        )
    }
}

/// What `name` stands for now. Only an unpinned one needs the network.
pub fn resolve(hub: &Hub, name: &str) -> Result<Source> {
    if name.eq_ignore_ascii_case("k3") {
        return Ok(pinned::k3());
    }
    let repository = repository_of(name)?;
    let commit = hub.latest_commit(repository)?;
    let mut files = hub.list(repository, &commit)?;
    files.retain(|file| {
        file.is_shard() || (SMALL_FILES.contains(&file.name.as_str()) && file.bytes < 64 << 20)
    });
    files.sort_by(|a, b| a.name.cmp(&b.name));
    let source = Source::new(repository, &commit, files);
    match SMALL_FILES[..3].iter().find(|name| source.file(name).is_none()) {
        Some(name) => bail!(
            "{repository} has no {name}, so it is not a model of K3's architecture.\nCheck --model."
        ),
        None => Ok(source),
    }
}

fn repository_of(name: &str) -> Result<&str> {
    match name.to_lowercase().as_str() {
        "k3" => Ok(K3),
        "k3.1" => Ok(K3_1),
        _ if name.split_once('/').is_some_and(|(owner, repository)| {
            is_plain_name(owner) && is_plain_name(repository)
        }) =>
        {
            Ok(name)
        }
        _ => bail!("--model is {name}.\nUse k3, k3.1, or a repository as OWNER/REPO."),
    }
}

/// The pinned release's shape is known, so a dry run of it needs no network.
fn config_of(fetcher: &Fetcher, root: &Path) -> Result<Config> {
    let (file, path) = (
        fetcher.source.file("config.json").context("the install's record has no config.json")?,
        root.join(META).join("config.json"),
    );
    let is_there =
        download::has_size(&path, file.bytes) && download::hash_file(file, &path)? == file.hash;
    let document = if is_there {
        read_json(&path)?
    } else if pinned::k3().files.contains(file) {
        Preset::Full.document()
    } else {
        let directory = tempfile::tempdir()
            .context("cannot make a temporary directory; set TMPDIR to a writable one")?;
        fetcher.whole(file, &directory.path().join("config.json"))?;
        read_json(&directory.path().join("config.json"))?
    };
    let config = Config::from_document(
        &document,
        Path::new(&format!("{}/config.json", fetcher.source.repository)),
    )?;
    let ours = serde_json::to_value(&config)?;
    let is_other = read_json(&path)
        .and_then(|found| Config::from_document(&found, &path))
        .is_ok_and(|found| serde_json::to_value(found).is_ok_and(|found| found != ours));
    ensure!(
        !is_other,
        "{} holds another model than {}.\nName its own with --model, or choose another --model-root.",
        root.display(),
        fetcher.source.repository
    );
    Ok(config)
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let (hub, name) = (flags.network.hub()?, flags.model.as_deref().unwrap_or("k3"));
    let mut locations = flags.location.locations()?;
    locations.root = flags.root(&locations, repository_of(name)?)?;
    let (root, recorded) = (&locations.root, Source::recorded(&locations.root)?);
    if root.join("config.json").exists() {
        Install::open(&locations)?;
        return adopt(root, "It holds Moonshot's shards, which are read in place", flags.dry_run);
    }
    let is_new = recorded.is_none();
    let mut source = recorded.map_or_else(|| resolve(&hub, name), Ok)?;
    ensure!(
        flags.model.is_none() || source.repository == repository_of(name)?,
        "{} holds {}.\nChoose another --model-root for {name}.",
        root.display(),
        source.repository
    );
    let snapshot = cached_snapshot(&source.repository, &source.commit);
    let is_whole = |snapshot: &&PathBuf| {
        Install::open(&Locations {
            root: snapshot.into(),
            home: locations.home.clone(),
            ..Locations::default()
        })
        .is_ok()
    };
    if let Some(snapshot) = snapshot.as_ref().filter(|_| !root.join(META).exists()).filter(is_whole)
    {
        return adopt(
            snapshot,
            "The Hub's cache already holds the whole model, and it is read in place",
            flags.dry_run,
        );
    }
    locations.drives.extend(snapshot.clone());

    let config = config_of(&flags.network.fetcher(&hub, &source, &|_| {}), root)?;
    let mut drafters =
        Vec::from_iter([K3, K3_1].contains(&source.repository.as_str()).then(pinned::dspark));
    drafters.extend(pinned::qwen().into_iter().filter(|_| flags.include_qwen));
    let needs = Needs::new(&locations, &flags.location.drives, &config, &drafters);
    let streams = flags.stream || (!flags.full && (source.streams || needs.check(false).is_err()));
    show(&format!(
        "{} at commit {}, in {}",
        source.repository,
        &source.commit[..12],
        root.display()
    ));
    needs.show(streams);
    let download_bytes = needs.download_bytes(streams);
    if download_bytes > 0 {
        show_forecast(&config, &needs.rates(), streams);
    }
    if streams {
        tracing::warn!("{PRIVACY}");
    }
    if flags.dry_run {
        needs.check(streams).err().iter().for_each(|shortage| show(&format!("{shortage}")));
        return Ok(ExitCode::SUCCESS);
    }
    needs.check(streams)?;
    if download_bytes > 0 && !flags.yes && !confirm("Go ahead?")? {
        return Ok(ExitCode::SUCCESS);
    }

    flags.location.drives.iter().try_for_each(|drive| targets::create(drive))?;
    let (_lock, _awake) = (download::lock(root)?, Awake::hold());
    let progress = byte_progress("[setup]", download_bytes);
    let maps = {
        let fetcher = flags.network.fetcher(&hub, &source, &progress);
        let maps = fetcher.shard_maps(root, &config)?;
        if is_new {
            fetcher.check_same_model(root, &maps)?;
        }
        maps
    };
    // A streaming install goes on streaming until it is complete.
    (source.streams, source.most_expert_bytes) = (
        streams || source.streams,
        flags.max_size.or(source.most_expert_bytes).filter(|_| streams),
    );
    source.record(root)?;
    let fetcher = flags.network.fetcher(&hub, &source, &progress);
    fetcher.small_files(root)?;
    fetcher.trunk(root, &maps)?;
    let passed = fetch_experts(
        &fetcher,
        &locations,
        &flags.location.drives,
        &maps,
        needs.int8_bytes,
        &|_| !streams,
    )?;
    if !streams {
        let mut complete = source.clone();
        complete.streams = false;
        complete.record(root)?;
    }
    default_root::remember(root);
    for (directory, drafter) in &drafters {
        fs::create_dir_all(root.join(directory))?;
        let fetcher = flags.network.fetcher(&hub, drafter, &progress);
        let fetched = drafter
            .files
            .iter()
            .try_for_each(|file| fetcher.whole(file, &root.join(directory).join(&file.name)));
        fetched.with_context(|| {
            format!("the model is ready, but its drafter {} is not", drafter.repository)
        })?;
    }
    drop(progress);
    say(&format!(
        "[setup] done: {passed} of {} shards are complete and match their published hashes. Try `millrace chat`.",
        maps.len()
    ));
    Ok(ExitCode::SUCCESS)
}

/// Of the further directories, only those `named` get new experts. Returns how many shards have passed.
pub fn fetch_experts<'a>(
    fetcher: &Fetcher<'a>,
    locations: &Locations,
    named: &[PathBuf],
    maps: &'a [ShardMap],
    reserved_bytes: u64,
    is_wanted: &dyn Fn(usize) -> bool,
) -> Result<usize> {
    let mut install = Install::open(&Locations { may_lack_experts: true, ..locations.clone() })?;
    ensure!(
        install.drives.list.first().is_some_and(|first| first.is_primary),
        "the model's own directory of experts cannot be used, as the note above says.\nMend that first."
    );
    let find = |directory: &PathBuf| {
        targets::find(&install, &targets::Target { directory: directory.clone(), most_bytes: None })
    };
    let changing: DriveSet = named.iter().map(find).collect::<Result<_>>()?;
    let is_named = |path: &Path| {
        named.iter().any(|named| real_path(&ExpertDirectory::resolve(named)) == real_path(path))
    };
    copier::claim(&install, changing)?;
    let passed = fetcher.experts(&mut install, maps, reserved_bytes, &is_named, is_wanted)?;
    copier::claim(&install, changing)?;
    // Shards in the Hub's cache serve where they lie.
    let snapshot = cached_snapshot(&fetcher.source.repository, &fetcher.source.commit);
    snapshot.map_or(Ok(()), |snapshot| {
        crate::install::manifest::also_remember(&install.derived, real_path(&snapshot))
    })?;
    Ok(passed)
}

fn adopt(root: &Path, why: &str, is_dry: bool) -> Result<ExitCode> {
    show(&format!(
        "{}: {why}. Nothing needs downloading; `millrace doctor --verify` checks it.",
        root.display()
    ));
    if !is_dry {
        default_root::remember(root);
    }
    Ok(ExitCode::SUCCESS)
}

impl Flags {
    /// Unless one is named: the install that commands would use, if it is of this model; else a new one.
    fn root(&self, locations: &Locations, repository: &str) -> Result<PathBuf> {
        let is_this = |source: Source| self.model.is_none() || source.repository == repository;
        let holds_it = default_root::holds_model(&locations.root)
            && Source::recorded(&locations.root)?.map_or(self.model.is_none(), is_this);
        if self.location.named_root().is_some() || holds_it {
            return Ok(locations.root.clone());
        }
        let home = system::home()
            .context("there is no home directory to install in.\nName one with --model-root.")?;
        Ok(home.join("installs").join(repository.replace('/', "--")))
    }
}
