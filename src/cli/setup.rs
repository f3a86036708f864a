//! `millrace setup`: downloads a model, or adopts one that is there.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::model_flags::LocationFlags;
use super::network::{
    NetworkFlags, USUAL_PATIENCE, byte_progress, fetch_drafter, fetch_experts, repository_of,
    resolve,
};
use super::setup_adopt::{self, IN_CACHE, adopt};
use super::setup_plan::{Cached, Needs, show_forecast};
use super::size::parse_size;
use super::terminal::{confirm, say, show};
use crate::checkpoint::deltafin::META;
use crate::checkpoint::synth::Preset;
use crate::checkpoint::vision::VisionConfig;
use crate::checkpoint::{Config, locate, read_json};
use crate::os::Awake;
use crate::os::system;
use crate::setup::download::{self, Fetcher};
use crate::setup::hub::{Hub, SHORT_PATIENCE};
use crate::setup::targets;
use crate::store::drives::drafters::Drafter;
use crate::store::drives::source::{K3, Source};
use crate::store::drives::{Install, Locations, cause_of, default_root, pinned, real_path};

const PRIVACY: &str = "experts will be fetched as prompts need them, so the host can see which experts \
    each prompt picks. Streamed data has no published hash until its shard is complete; `millrace \
    setup --full` completes and checks it";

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
    pub model: Option<String>,
    /// Also fetch the DSpark drafter for a K3 that is read in place; a download of K3 includes it
    #[arg(long)]
    pub include_dspark: bool,
    /// Also fetch the Qwen drafters
    #[arg(long)]
    include_qwen: bool,
    /// Go ahead without asking
    #[arg(long, short)]
    pub yes: bool,
    /// Show sizes, room and a forecast, and stop
    #[arg(long)]
    pub dry_run: bool,
    #[command(flatten)]
    pub network: NetworkFlags,
    #[command(flatten)]
    location: LocationFlags,
}

/// The pinned release's shape is known, so a dry run of it needs no network.
fn config_of(fetcher: &Fetcher, root: &Path) -> Result<(Config, Option<VisionConfig>)> {
    let file =
        fetcher.source.file("config.json").context("the install's record has no config.json")?;
    let path = root.join(META).join("config.json");
    let is_there = crate::store::drives::source::has_size(&path, file.bytes)
        && download::hash_file(file, &path)? == file.hash;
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
    Ok((config, VisionConfig::from_document(&document).ok()))
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let patience = if flags.dry_run { SHORT_PATIENCE } else { USUAL_PATIENCE };
    let mut hub = flags.network.hub_with(patience)?;
    let name = flags.model.as_deref().unwrap_or("k3");
    let repository = repository_of(name)?;
    let mut locations = flags.location.locations()?;
    hub.cache.also_search(&locations.root);
    locations.root = flags.root(&locations, repository)?;
    if locations.root.join(locate::CONFIG).exists() {
        let why = "It holds Moonshot's shards, which are read in place";
        return adopt(flags, &hub, &Install::open(&locations)?, why);
    }
    if !locations.root.join(META).exists() {
        if flags.model.is_none()
            && let Some(install) = setup_adopt::open_named(&hub.cache, &locations)
        {
            return adopt(flags, &hub, &install, IN_CACHE);
        }
        // A repository's folder belongs to the Hub's tools, so no download may go there.
        if locate::enclosing_repository(&locations.root).is_some() {
            locations.root = usual_root(repository)?;
        }
    }
    let root = &locations.root;
    let is_begun = root.join(META).exists() && !flags.is_abandoned(&locations, repository);
    let mut source = match Source::recorded(root)?.map_or_else(|| resolve(&hub, name), Ok) {
        Ok(source) => source,
        Err(error) => {
            let folders = if is_begun { Vec::new() } else { hub.cache.folders_of(repository) };
            let cached = folders.iter().find_map(|path| setup_adopt::open_whole(path, &locations));
            let Some(install) = cached else { return Err(error) };
            let cause = format!("{error:#}");
            tracing::warn!(
                "{}; using the cached snapshot, which may not be the latest",
                cause_of(&cause)
            );
            return adopt(flags, &hub, &install, IN_CACHE);
        }
    };
    ensure!(
        flags.model.is_none() || source.repository == repository,
        "{} holds {}.\nChoose another --model-root for {name}.",
        root.display(),
        source.repository
    );
    source.complete_from(&pinned::k3());
    setup_adopt::verify_plain_shards(&mut hub.cache, &source);
    if !is_begun && let Some(install) = setup_adopt::open_matching(&hub.cache, &source, &locations)
    {
        return adopt(flags, &hub, &install, IN_CACHE);
    }
    locations.drives.extend(hub.cache.snapshots(&source).into_iter().map(|found| found.path));
    download(flags, &hub, &locations, source)
}

/// Shows the plan, asks, and fills the install at the root of `locations`.
fn download(
    flags: &Flags,
    hub: &Hub,
    locations: &Locations,
    mut source: Source,
) -> Result<ExitCode> {
    let root = &locations.root;
    let is_new = Source::recorded(root)?.is_none();
    let (config, vision) = config_of(&flags.network.fetcher(hub, &source, &|_| {}), root)?;
    let drafters = flags.drafters(&config, flags.include_dspark || source.repository == K3)?;
    let cached = Cached::new(&hub.cache, &source, &config);
    let mut needs = Needs::new(locations, &flags.location.drives, &config, &drafters, &cached);
    if let Some(vision) = vision.filter(|_| source.shards().count() > config.num_hidden_layers + 1)
    {
        needs.add_vision(root, &vision, &cached);
    }
    let streams = flags.stream || (!flags.full && (source.streams || needs.check(false).is_err()));
    show(&format!(
        "{} at commit {}, in {}",
        source.repository,
        &source.commit[..12],
        root.display()
    ));
    if streams {
        show(&streaming_plan(&needs, flags.stream));
    }
    needs.show(streams);
    let missing_bytes = needs.missing_bytes(streams);
    if missing_bytes > 0 {
        show_forecast(&config, &needs.rates(), streams);
    }
    if streams {
        tracing::warn!("{PRIVACY}");
    }
    if flags.dry_run {
        if let Err(shortage) = needs.check(streams) {
            show(&format!("{shortage}"));
        }
        return Ok(ExitCode::SUCCESS);
    }
    needs.check(streams)?;
    // Scripts that run `setup` on a complete install expect no question.
    if missing_bytes > needs.vision_bytes && !flags.yes && !confirm("Go ahead?")? {
        return Ok(ExitCode::SUCCESS);
    }

    for drive in &flags.location.drives {
        targets::create(drive)?;
    }
    let _lock = download::lock(root)?;
    let _awake = Awake::hold();
    let progress = byte_progress("[setup]", missing_bytes);
    let maps = {
        let fetcher = flags.network.fetcher(hub, &source, &progress);
        let maps = fetcher.shard_maps(root, &config)?;
        if is_new {
            fetcher.check_same_model(root, &maps)?;
        }
        maps
    };
    // A streaming install goes on streaming until it is complete.
    source.streams |= streams;
    source.most_expert_bytes = flags.max_size.or(source.most_expert_bytes).filter(|_| streams);
    source.record(root)?;
    let fetcher = flags.network.fetcher(hub, &source, &progress);
    fetcher.small_files(root)?;
    fetcher.trunk(root, &maps)?;
    let passed = fetch_experts(
        &fetcher,
        locations,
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
    for (name, drafter) in &drafters {
        fetch_drafter(&flags.network.fetcher(hub, drafter, &progress), &root.join(name))?;
    }
    drop(progress);
    say(&format!(
        "[setup] done: {passed} of {} shards are complete and match their published hashes. Try `millrace chat`.",
        maps.len()
    ));
    Ok(ExitCode::SUCCESS)
}

fn streaming_plan(needs: &Needs, was_asked_for: bool) -> String {
    let plan = "This plan streams: only the trunk is downloaded now, and a token waits for the download of each expert that it lacks.";
    match needs.shortage().filter(|_| !was_asked_for) {
        Some(shortage) => format!(
            "The whole model does not fit: {shortage}.\n{plan}\nTo hold it all, make room, or name a larger drive with --model-root or a further one with --drive."
        ),
        None => plan.into(),
    }
}

pub fn usual_root(repository: &str) -> Result<PathBuf> {
    let home = system::home()
        .context("there is no home directory to install in.\nName one with --model-root.")?;
    Ok(home.join("installs").join(repository.replace('/', "--")))
}

impl Flags {
    pub fn drafters(&self, config: &Config, with_dspark: bool) -> Result<Vec<Drafter>> {
        ensure!(
            !self.include_dspark || pinned::dspark_suits(config),
            "the DSpark drafter was trained for Kimi K3, and this is another model.\nLeave out --include-dspark."
        );
        let mut drafters = Vec::from_iter(with_dspark.then(pinned::dspark));
        if self.include_qwen {
            drafters.extend(pinned::qwen());
        }
        Ok(drafters)
    }

    /// Whether the root holds only a download that was given up before it could run, and that the user
    /// has not asked for by name. A whole model in the Hub's cache then serves better.
    fn is_abandoned(&self, locations: &Locations, repository: &str) -> bool {
        self.location.named_root().is_none()
            && usual_root(repository).is_ok_and(|usual| usual == locations.root)
            && default_root::remembered() != Some(real_path(&locations.root))
            && Install::open(locations).is_err()
    }

    /// Unless one is named: the install that commands would use, if it is of this model; else a new one.
    fn root(&self, locations: &Locations, repository: &str) -> Result<PathBuf> {
        let is_this = |source: Source| self.model.is_none() || source.repository == repository;
        let holds_it = default_root::holds_model(&locations.root)
            && Source::recorded(&locations.root)?.map_or(self.model.is_none(), is_this);
        if self.location.named_root().is_some() || holds_it {
            return Ok(locations.root.clone());
        }
        usual_root(repository)
    }
}
