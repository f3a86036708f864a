//! `setup` for a model that is already on this machine as Moonshot's shards, which are read in place.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

use super::network::{byte_progress, fetch_drafter, resolve};
use super::setup::Flags;
use super::terminal::{confirm, say, show};
use crate::checkpoint::locate;
use crate::os::system::{free_disk_bytes, show_bytes};
use crate::os::{Awake, create_private_dir};
use crate::setup::download::hash_file;
use crate::setup::hub::{Cache, Hub};
use crate::store::drives::drafters::{self, Drafter};
use crate::store::drives::source::{K3, SMALL_FILES, Source};
use crate::store::drives::{Install, Locations, VISION, default_root, pinned, real_path};

pub const IN_CACHE: &str = "The Hub's cache already holds the whole model, and it is read in place";

/// The model at `path`, a snapshot or any folder of a Hub cache, if it needs nothing from elsewhere.
pub fn open_whole(path: &Path, locations: &Locations) -> Option<Install> {
    let root = locate::model_directory(path).ok()?;
    if !SMALL_FILES[..3].iter().all(|name| root.join(name).exists()) {
        return None;
    }
    Install::open(&Locations { root, drives: Vec::new(), ..locations.clone() }).ok()
}

/// The whole model in the cache's folder that the user has named. As with a directory of shards, it
/// need not be a release that we know.
pub fn open_named(cache: &Cache, locations: &Locations) -> Option<Install> {
    let install = open_whole(&locations.root, locations)?;
    let snapshot = install.checkpoint.directory();
    let claims_k3 = cache.folders_of(K3).iter().any(|folder| snapshot.starts_with(folder));
    if claims_k3 && cache.has_other_shards(snapshot, &pinned::k3()) {
        tracing::warn!("the shards in {} differ from those of the K3 release", snapshot.display());
    }
    Some(install)
}

/// A whole snapshot, of whichever commit, whose files have the hashes of `source`.
pub fn open_matching(cache: &Cache, source: &Source, locations: &Locations) -> Option<Install> {
    let snapshots = cache.snapshots(source);
    let mut candidates = snapshots.iter().filter(|snapshot| snapshot.has_small_files);
    candidates.find_map(|snapshot| open_whole(&snapshot.path, locations))
}

/// Hashes the shards that a cache without links has under another commit. That reads them whole, and
/// is still far quicker than a download.
pub fn verify_plain_shards(cache: &mut Cache, source: &Source) {
    let mut verified_names = HashSet::new();
    for shards in cache.unverified(source) {
        if shards.iter().all(|(file, _)| verified_names.contains(&file.name)) {
            continue;
        }
        let total_bytes = shards.iter().map(|(file, _)| file.bytes).sum();
        let progress = byte_progress("[setup] hashing the Hub's cache,", total_bytes);
        let are_same = shards.par_iter().all(|(file, path)| {
            let is_same = hash_file(file, path).is_ok_and(|hash| hash == file.hash);
            progress(file.bytes);
            is_same
        });
        if are_same {
            for (file, path) in shards {
                verified_names.insert(&file.name);
                cache.mark_verified(path);
            }
        }
    }
}

/// Makes `install` the model that commands use, and fetches only vision weights that it lacks, and the drafters
/// that were asked for.
pub fn adopt(flags: &Flags, hub: &Hub, install: &Install, why: &str) -> Result<ExitCode> {
    let root = install.checkpoint.directory();
    let config = &install.checkpoint.config;
    let wanted = flags.drafters(config, flags.include_dspark)?;
    let places = drafters::places(install);
    let is_installed = |drafter: &Drafter| {
        places.iter().any(|place| drafters::missing_sizes(drafter, place).is_empty())
    };
    let missing = Vec::from_iter(wanted.into_iter().filter(|drafter| !is_installed(drafter)));
    let vision = missing_vision(flags, hub, install);
    let needed = match (missing.is_empty(), vision.is_none()) {
        (true, true) => "Nothing needs",
        (true, false) => "Only its vision weights need",
        (false, true) => "Only drafters need",
        (false, false) => "Only its vision weights and drafters need",
    };
    show(&format!(
        "{}: {why}. {needed} downloading; `millrace doctor --verify` checks it.",
        root.display()
    ));
    if !flags.dry_run {
        default_root::remember(root);
    }
    let dspark = pinned::dspark();
    if pinned::dspark_suits(config) && !flags.include_dspark && !is_installed(&dspark) {
        let size = show_bytes(dspark.1.files.iter().map(|file| file.bytes).sum());
        show(&format!(
            "The DSpark drafter is optional: `millrace setup --include-dspark` fetches its {size}."
        ));
    }
    if let Some(Err(error)) = vision.map(|source| add_vision(flags, hub, install, &source)) {
        tracing::warn!("text works, but pictures do not yet: {error:#}");
    }
    if !missing.is_empty() {
        // The model's own directory is not ours to fill.
        add_drafters(flags, hub, install, &missing, &places[1..])?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The last two shards of the model's release, if it lacks them and that release is known.
fn missing_vision(flags: &Flags, hub: &Hub, install: &Install) -> Option<Source> {
    let config = &install.checkpoint.config;
    if install.vision_places(&[]).open().is_ok() {
        return None;
    }
    let name = flags.model.as_deref().or(pinned::dspark_suits(config).then_some("k3"))?;
    let mut source = resolve(hub, name).ok()?;
    source.files = source.shards().skip(config.num_hidden_layers + 1).cloned().collect();
    (!source.files.is_empty()).then_some(source)
}

/// The model's own directory is not ours to fill.
fn add_vision(flags: &Flags, hub: &Hub, install: &Install, source: &Source) -> Result<()> {
    let places = install.derived.paths(VISION);
    let place = places.iter().find(|place| can_write_under(place));
    let place =
        place.context("there is no writable directory.\nSet MILLRACE_HOME to one with room.")?;
    let total_bytes = source.files.iter().map(|file| file.bytes).sum();
    show(&format!("  Vision tower: {}, into {}", show_bytes(total_bytes), place.display()));
    if flags.dry_run {
        return Ok(());
    }
    create_private_dir(place).with_context(|| format!("cannot make {}", place.display()))?;
    let _lock = install.derived.lock("setup")?;
    let _awake = Awake::hold();
    let progress = byte_progress("[setup]", total_bytes);
    let fetcher = flags.network.fetcher(hub, source, &progress);
    source.files.iter().try_for_each(|file| fetcher.whole(file, &place.join(&file.name)))
}

fn add_drafters(
    flags: &Flags,
    hub: &Hub,
    install: &Install,
    missing: &[Drafter],
    places: &[PathBuf],
) -> Result<()> {
    let place = places.iter().find(|place| can_write_under(place)).context(
        "there is no writable directory for drafters.\nSet MILLRACE_HOME to one with room.",
    )?;
    let mut total_bytes = 0;
    for drafter in missing {
        let bytes: u64 = drafters::missing_sizes(drafter, place).iter().sum();
        let directory = place.join(drafter.0);
        show(&format!(
            "  {}: {}, into {}",
            drafter.1.repository,
            show_bytes(bytes),
            directory.display()
        ));
        total_bytes += bytes;
    }
    if flags.dry_run || (!flags.yes && !confirm("Go ahead?")?) {
        return Ok(());
    }
    create_private_dir(place).with_context(|| {
        format!("cannot make {}.\nCheck its drive and its permissions.", place.display())
    })?;
    let free_bytes = free_disk_bytes(place).unwrap_or(u64::MAX);
    ensure!(
        free_bytes >= total_bytes,
        "the drafters need {} in {}, which has {} free.\nMake room there.",
        show_bytes(total_bytes),
        place.display(),
        show_bytes(free_bytes)
    );
    let _lock = install.derived.lock("setup")?;
    let _awake = Awake::hold();
    let progress = byte_progress("[setup]", total_bytes);
    for (name, source) in missing {
        fetch_drafter(&flags.network.fetcher(hub, source, &progress), &place.join(name))?;
    }
    drop(progress);
    say("[setup] done: the drafters match their published hashes. Try `millrace chat`.");
    Ok(())
}

/// Leaves nothing behind, so that a dry run may ask.
fn can_write_under(path: &Path) -> bool {
    let path = real_path(path);
    let existing = path.ancestors().find(|ancestor| ancestor.exists());
    existing.is_some_and(|directory| tempfile::tempfile_in(directory).is_ok())
}
