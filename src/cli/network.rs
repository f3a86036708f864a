//! What the commands that reach the Hub have in common.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::terminal::Progress;
use crate::checkpoint::ExpertDirectory;
use crate::os::system::show_bytes;
use crate::setup::download::{Fetcher, ShardMap};
use crate::setup::hub::Hub;
use crate::setup::{copier, targets};
use crate::store::drives::source::{K3, K3_1, SMALL_FILES, Source, is_plain_name};
use crate::store::drives::{DriveSet, Install, Locations, manifest, pinned, real_path};

pub const USUAL_PATIENCE: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkFlags {
    /// Connections at once
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = clap::value_parser!(u8).range(1..=16))]
    workers: u8,
    /// Give up after so many seconds without progress [default: 3600; 5 in a dry run, or if the host
    /// has never answered]
    #[arg(long, value_name = "SECONDS")]
    patience: Option<u64>,
}

impl NetworkFlags {
    pub fn hub(&self) -> Result<Hub> {
        self.hub_with(USUAL_PATIENCE)
    }

    pub fn hub_with(&self, usual_patience: Duration) -> Result<Hub> {
        let workers = self.workers.into();
        match self.patience.map(Duration::from_secs) {
            Some(patience) => Ok(Hub::new(workers, patience)?.waiting_for_network()),
            None => Hub::new(workers, usual_patience),
        }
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
    let progress = Progress::of_bytes(format!("{label} {}", show_bytes(total)), total);
    let done = AtomicU64::new(0);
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

pub fn repository_of(name: &str) -> Result<&str> {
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

pub fn fetch_drafter(fetcher: &Fetcher, directory: &Path) -> Result<()> {
    let fetch = || -> Result<()> {
        fs::create_dir_all(directory)?;
        for file in &fetcher.source.files {
            fetcher.whole(file, &directory.join(&file.name))?;
        }
        Ok(())
    };
    fetch().with_context(|| {
        format!("the model is ready, but its drafter {} is not", fetcher.source.repository)
    })
}

/// Fetches experts, and returns how many shards have passed their check. Of the further
/// directories, only those `named` get new experts.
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
    for snapshot in fetcher.hub.cache.snapshots(fetcher.source) {
        manifest::also_remember(&install.derived, real_path(&snapshot.path))?;
    }
    Ok(passed)
}
