//! A model as it lies on this machine's drives, and what we record about it.

mod checksums;
pub mod copier;
mod derived;
mod drive_set;
mod drives;
pub mod manifest;
pub mod placement;
mod survey;
pub mod targets;
#[cfg(test)]
pub mod tests;
pub mod usage;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use crate::checkpoint::{Checkpoint, Pieces};
use crate::io::Paces;
pub use derived::Derived;
pub use drive_set::DriveSet;
pub use drives::{Drive, Drives};

/// Where to look for a model's files.
#[derive(Clone, Default)]
pub struct Locations {
    pub root: PathBuf,
    /// Further directories of experts, besides those that `place` has recorded.
    pub drives: Vec<PathBuf>,
    pub paces: Paces,
    /// For derived files that cannot sit beside the model.
    pub home: Option<PathBuf>,
}

pub struct Install {
    pub checkpoint: Arc<Checkpoint>,
    pub derived: Derived,
    pub drives: Arc<Drives>,
    pub paces: Paces,
}

impl Install {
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
        let read = drives.list.iter().map(Drive::path).chain([checkpoint.directory()]);
        let ours = derived.paths("");
        if let Some(unused) = locations.paces.unused(read.chain(ours.iter().map(PathBuf::as_path)))
        {
            tracing::warn!(
                "--max-read-rate names {}, but nothing is read from it",
                unused.display()
            );
        }
        Ok(Self { checkpoint, derived, drives, paces: locations.paces.clone() })
    }
}

/// An error's cause without its remedy, for a note about a fault that was survived.
pub fn cause_of(message: &str) -> &str {
    message.lines().next().unwrap_or_default().trim_end_matches('.')
}

/// The same for every spelling of a directory, as far as can be told.
pub fn real_path(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.to_owned())
}
