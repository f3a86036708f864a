//! The directories that `place` may fill: their room and their rate.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};

use super::placement::Situation;
use super::probe;
use crate::checkpoint::ExpertDirectory;
use crate::os::ALIGNMENT;
use crate::os::system::free_disk_bytes;
use crate::store::drives::{DriveSet, Install, manifest, real_path, usage};

/// Left free on a drive: a twentieth of its room, up to this.
const MOST_SPARE_BYTES: u64 = 10_000_000_000;
/// A drive with fewer pieces than this is measured with a file written for the purpose.
const PROBE_PIECES: usize = 128;

pub struct Target {
    pub directory: PathBuf,
    pub most_bytes: Option<u64>,
}

/// Makes a new directory, but never its parents: those may be a drive that is not mounted.
pub fn create(directory: &Path) -> Result<()> {
    if directory.is_dir() {
        return Ok(());
    }
    fs::create_dir(directory).map_err(|error| {
        anyhow!(
            "cannot make {}: {error}.\nCheck that its drive is mounted and writable.",
            directory.display()
        )
    })
}

/// Only the targets may change; every other drive keeps what it has.
pub fn situation(install: &mut Install, targets: &[Target]) -> Result<Situation> {
    let numbers = targets.iter().map(|target| find(install, target)).collect::<Result<Vec<_>>>()?;
    let drives = Arc::make_mut(&mut install.drives);
    let experts = drives.config.expert_count();
    let file_bytes = drives.pieces.expert_bytes().next_multiple_of(ALIGNMENT) as u64;
    let changing: DriveSet = numbers.iter().copied().collect();
    let present: Vec<DriveSet> = (0..experts).map(|expert| drives.holders(expert)).collect();
    let fixed = |(expert, holders): (usize, &DriveSet)| {
        let stays = |&drive: &usize| {
            !changing.contains(drive) || !drives.list[drive].directory.has_file(expert)
        };
        let staying: DriveSet = holders.iter().filter(stays).collect();
        // A last copy stays where it is.
        if staying.is_empty() { holders.iter().take(1).collect() } else { staying }
    };
    let fixed: Vec<DriveSet> = present.iter().enumerate().map(fixed).collect();

    let filesystems: Vec<_> = drives
        .list
        .iter()
        .map(|drive| fs::metadata(drive.path()).map(|it| it.dev()).ok())
        .collect();
    let mut capacities = vec![0; drives.list.len()];
    for (target, &number) in targets.iter().zip(&numbers) {
        let drive = &drives.list[number];
        let sharing = |other: &usize| filesystems[*other] == filesystems[number];
        if let Some(other) = (0..number).find(sharing).filter(|_| drive.pace.is_none()) {
            tracing::warn!(
                "{} is on the same filesystem as {}, so it will probably add no speed",
                drive.path().display(),
                drives.list[other].path().display()
            );
        }
        let files = || (0..experts).filter(|&expert| drive.directory.has_file(expert));
        let free = free_disk_bytes(drive.path())
            .map(|free| free / changing.iter().filter(sharing).count() as u64);
        if free.is_none() && target.most_bytes.is_none() {
            tracing::warn!(
                "{} does not tell its free space; planning as if all fits",
                drive.path().display()
            );
        }
        let room = free.map_or(u64::MAX, |free| free + files().count() as u64 * file_bytes);
        let room =
            (room - (room / 20).min(MOST_SPARE_BYTES)).min(target.most_bytes.unwrap_or(u64::MAX));
        let pinned = files().filter(|&expert| fixed[expert].contains(number)).count();
        capacities[number] =
            ((room / file_bytes).min(experts as u64) as usize).saturating_sub(pinned);
        if drives.experts_on(number).count() * drives.pieces.list.len() < PROBE_PIECES {
            let pieces = (room as usize / probe::PIECE_BYTES).clamp(1, PROBE_PIECES);
            drives.list[number].bytes_per_second =
                probe::rate(drive.path(), drive.pace.as_deref(), pieces)?;
        }
    }
    Ok(Situation {
        rates: drives.list.iter().map(|drive| drive.bytes_per_second.max(1.0)).collect(),
        capacities,
        fixed,
        present,
        uses: usage::load(&install.derived, &install.checkpoint),
    })
}

/// The target's place in the list of drives.
pub fn find(install: &Install, target: &Target) -> Result<usize> {
    let path = real_path(&ExpertDirectory::resolve(&target.directory));
    let shown = target.directory.display();
    let drives = &install.drives;
    let number = drives
        .list
        .iter()
        .position(|drive| real_path(drive.path()) == path)
        .with_context(|| {
            format!(
                "{shown} cannot be used, as the note above says.\nChoose a new or empty directory."
            )
        })?;
    ensure!(
        !drives.list[number].is_primary,
        "{shown} is the model's own directory, which is never changed.\nName a directory on another drive."
    );
    let bare = manifest::identity_in(&path).is_none() && drives.experts_on(number).next().is_none();
    ensure!(
        !(bare && manifest::remembered(&install.derived).contains(&path)),
        "{shown} held experts and is now empty, so its drive is probably not mounted.\nMount it. If \
         it is a new drive, first run `millrace place --forget {shown}`."
    );
    Ok(number)
}
