//! Checks files against the hash of the shard that they came from, by reading them in its order.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};

use super::map::{Content, Item, ShardMap, known_header, tensor_path};
use crate::checkpoint::Place;
use crate::os::{DirectFile, Extent, Pages, checksum, write_atomically};
use crate::store::drives::Drives;
use crate::store::drives::checksums::Checksums;
use crate::store::drives::source::{FAILED, RemoteFile};

const READ_BYTES: usize = 30 << 20;

/// Each expert's index, with the checksums of its pieces.
pub type Sums = Vec<(usize, Vec<u64>)>;

/// Shows `visit` so many bytes from `place`, from the drive itself, `step` at a time.
fn read(
    place: &Place,
    bytes: u64,
    step: usize,
    buffer: &mut Pages,
    mut visit: impl FnMut(&[u8]),
) -> Result<()> {
    let file = DirectFile::open(&place.path)?;
    for at in (0..bytes).step_by(step) {
        let extent = Extent::covering(place.start + at, step.min((bytes - at) as usize));
        file.read(extent, buffer)?;
        visit(&buffer[extent.wanted()]);
    }
    Ok(())
}

pub fn hash_file(file: &RemoteFile, path: &Path) -> Result<String> {
    let mut hasher = file.hasher();
    let mut buffer = Pages::for_reads(Extent::room_for(READ_BYTES.min(file.bytes as usize)))?;
    read(&Place { path: path.into(), start: 0 }, file.bytes, READ_BYTES, &mut buffer, |bytes| {
        hasher.update(bytes)
    })?;
    Ok(hasher.finish())
}

/// One shard of an install.
pub struct Check<'a> {
    pub root: &'a Path,
    pub drives: &'a Drives,
    pub map: &'a ShardMap,
}

impl Check<'_> {
    /// The shard itself, if one of the directories has it.
    fn as_file(&self) -> Option<std::path::PathBuf> {
        let in_root = self.root.join(&self.map.file.name);
        let others = self.drives.list.iter().map(|drive| drive.path().join(&self.map.file.name));
        let has_tensors = self.root.join(crate::checkpoint::deltafin::RESIDENT).exists();
        [in_root].into_iter().chain(others).find(|path| !has_tensors && path.exists())
    }

    /// Where an item's first copy starts; `None` for an expert that no drive has.
    pub fn place(&self, item: &Item) -> Option<Place> {
        match (&item.content, self.as_file()) {
            (_, Some(shard)) => Some(Place { path: shard.into(), start: item.range.start }),
            (Content::Tensor(name), None) => {
                Some(Place { path: tensor_path(self.root, name).into(), start: 0 })
            }
            (Content::Expert(index), None) => self
                .drives
                .holders(*index)
                .iter()
                .next()
                .map(|drive| self.drives.locate(drive, *index, 0).0),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.map.experts().all(|(index, _)| !self.drives.holders(index).is_empty())
    }

    /// Whether the bytes have the shard's hash, and the experts' checksums as they were read.
    pub fn run(&self, progress: &(dyn Fn(u64) + Sync)) -> Result<(bool, Sums)> {
        let ShardMap { file, items, .. } = self.map;
        let pieces = &self.drives.pieces;
        let header = match self.as_file() {
            Some(shard) => Place { path: shard.into(), start: 0 }
                .read(items.first().map_or(file.bytes, |first| first.range.start) as usize)?,
            None => known_header(self.root, file, &self.drives.config)
                .context("its header has not been kept")?,
        };
        // An expert comes in one step, so that its pieces can be summed.
        let step = READ_BYTES.max(pieces.expert_bytes());
        let mut hasher = file.hasher();
        let mut sums = Sums::new();
        let mut buffer = Pages::for_reads(Extent::room_for(step.min(file.bytes as usize)))?;
        hasher.update(&header);
        for item in items {
            read(
                &self.place(item).context("an expert is missing")?,
                item.bytes(),
                step,
                &mut buffer,
                |bytes| {
                    hasher.update(bytes);
                    if let Content::Expert(index) = item.content {
                        sums.push((
                            index,
                            pieces
                                .list
                                .iter()
                                .map(|piece| Checksums::of(&bytes[piece.in_file.clone()]))
                                .collect(),
                        ));
                    }
                    progress(bytes.len() as u64);
                },
            )?;
        }
        Ok((hasher.finish() == file.hash, sums))
    }

    /// A stamp that changes when any of the shard's files does.
    fn stamp(&self) -> String {
        let of = |item: &Item| {
            self.place(item)
                .and_then(|place| fs::metadata(place.path).ok())
                .map_or([0; 3], |file| [file.len() as i64, file.mtime(), file.mtime_nsec()])
        };
        let times = Vec::from_iter(self.map.items.iter().map(of));
        format!("1 {} {:016x}\n", self.map.file.hash, checksum(bytemuck::cast_slice(&times)))
    }

    /// Whether it has passed, and none of its files has been touched since.
    pub fn has_passed(&self) -> bool {
        let is_recorded = self.map.experts().all(|(index, _)| self.drives.checksums.covers(index));
        is_recorded
            && fs::read_to_string(self.map.file.note_path(self.root, "verified"))
                .is_ok_and(|stamp| stamp == self.stamp())
    }

    /// A record that cannot be written only costs another check.
    pub fn record(&self, passed: bool) {
        // Moonshot's own layout is not ours to write in.
        if self.as_file().is_some() {
            return;
        }
        let path = self.map.file.note_path(self.root, "verified");
        let text = if passed { self.stamp() } else { FAILED.into() };
        let _ = fs::create_dir_all(path.parent().unwrap_or(self.root))
            .and_then(|()| write_atomically(&path, |out| out.write_all(text.as_bytes())));
    }
}
