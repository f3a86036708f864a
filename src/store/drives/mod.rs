//! A model as it lies on this machine's drives, and what we record about it.

pub mod checksums;
pub mod default_root;
mod derived;
pub mod drafters;
mod drive_set;
mod holders;
pub mod manifest;
pub mod pinned;
pub mod source;
mod survey;
mod sustained;
#[cfg(test)]
pub mod tests;
pub mod usage;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use crate::checkpoint::vision::VisionPlaces;
use crate::checkpoint::{Checkpoint, ExpertDirectory, Pieces};
use crate::os::Paces;
pub use derived::Derived;
pub use drive_set::DriveSet;
pub use holders::{Drive, Drives};
pub use sustained::sustained_rate;

/// Where to look for a model's files.
#[derive(Clone, Default)]
pub struct Locations {
    pub root: PathBuf,
    /// Further directories of experts, besides those that `place` has recorded.
    pub drives: Vec<PathBuf>,
    /// The drives after this many are left out.
    pub most_drives: Option<usize>,
    pub paces: Paces,
    /// The place for derived files that cannot sit beside the model.
    pub home: Option<PathBuf>,
    /// Set by commands that fetch or count missing experts. An install that streams may always lack
    /// some.
    pub may_lack_experts: bool,
}

impl Locations {
    /// The further directories, as far as they are known before the install is complete.
    pub fn all_drives(&self) -> Vec<PathBuf> {
        let derived = Checkpoint::open(&self.root, &self.drives)
            .and_then(|checkpoint| Derived::new(&checkpoint, self.home.as_deref()));
        self.drives.iter().cloned().chain(derived.iter().flat_map(manifest::remembered)).collect()
    }
}

/// The folder of derived files that holds vision shards which a model lacks.
pub const VISION: &str = "vision";

#[derive(Clone)]
pub struct Install {
    pub checkpoint: Arc<Checkpoint>,
    pub derived: Derived,
    pub drives: Arc<Drives>,
    pub paces: Paces,
    /// Where missing experts come from, after `setup --stream`.
    pub streams_from: Option<source::Source>,
}

impl Install {
    /// Vision weights lie with the model, in one of its `further` directories, or where `setup` has put them
    /// for a model that is read in place.
    pub fn vision_places(&self, further: &[PathBuf]) -> VisionPlaces {
        let mut directories = vec![self.checkpoint.directory().to_owned()];
        let further = further.iter().cloned().chain(manifest::remembered(&self.derived));
        directories.extend(further.map(|given| ExpertDirectory::resolve(&given)));
        directories.extend(self.derived.paths(VISION));
        VisionPlaces::new(self.checkpoint.meta_directory(), directories)
    }

    /// Finds the trunk and every expert, and measures the drives.
    pub fn open(locations: &Locations) -> Result<Self> {
        let checkpoint = Checkpoint::open(&locations.root, &locations.drives)?;
        let pieces = Pieces::new(&checkpoint.config);
        Self::with_pieces(checkpoint, pieces, locations)
    }

    pub fn with_pieces(
        checkpoint: Checkpoint,
        pieces: Pieces,
        locations: &Locations,
    ) -> Result<Self> {
        let checkpoint = Arc::new(checkpoint);
        let derived = Derived::new(&checkpoint, locations.home.as_deref())?;
        let drives = survey::survey(&checkpoint, &derived, pieces, locations)?;
        let source = source::Source::recorded(checkpoint.directory())?;
        if let Some(source) = source.as_ref().filter(|_| !locations.may_lack_experts) {
            check_download(source, checkpoint.directory(), &drives)?;
        }
        let has_own = drives.list.first().is_some_and(|first| first.is_primary);
        let streams_from =
            source.filter(|source| source.streams && has_own && drives.missing().next().is_some());
        if streams_from.is_none() && !locations.may_lack_experts {
            survey::check_complete(&drives)?;
        }
        for fault in &drives.faults {
            tracing::warn!("{}", fault.replace('\n', " "));
        }
        let read = drives.list.iter().map(Drive::path).chain([checkpoint.directory()]);
        let ours = derived.paths("");
        if let Some(unused) = locations.paces.unused(read.chain(ours.iter().map(PathBuf::as_path)))
        {
            tracing::warn!(
                "--max-read-rate names {}, but nothing is read from it",
                unused.display()
            );
        }
        Ok(Self { checkpoint, derived, drives, paces: locations.paces.clone(), streams_from })
    }
}

/// Weights that are known to be wrong never run.
pub fn refuse_failed_shards(source: &source::Source, root: &Path) -> Result<()> {
    if let Some(shard) = source.shards().find(|shard| shard.has_failed(root)) {
        anyhow::bail!(
            "{} differs from its published hash, so no answer could be trusted.\nRun `millrace setup --full`, which fetches again only what is bad.",
            shard.name
        );
    }
    Ok(())
}

fn check_download(source: &source::Source, root: &Path, drives: &Drives) -> Result<()> {
    refuse_failed_shards(source, root)?;
    if !source.streams
        && drives.checksums.count() + drives.missing().count() < drives.config.expert_count()
    {
        tracing::warn!(
            "not all shards have been checked against their hashes; `millrace setup --full` finishes that"
        );
    }
    Ok(())
}

/// An error's cause without its remedy, for a note about a fault that was survived.
pub fn cause_of(message: &str) -> &str {
    message.lines().next().unwrap_or_default().trim_end_matches('.')
}

/// The same for every spelling of a directory, as far as can be told.
pub fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.to_owned())
}
