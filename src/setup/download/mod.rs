//! Fills an install from the Hub, in deltafin's layout. Whatever is on disk is the only record of
//! progress, so any step can be cut off and run again.

mod fetch;
mod map;
mod on_demand;
#[cfg(test)]
mod tests;
mod verify;

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::checkpoint::deltafin::{EXPERTS, META, RESIDENT};
use crate::checkpoint::{Config, LONGEST_HEADER, Place, tensors};
use crate::os::system::free_disk_bytes;
use crate::os::{exclude_from_indexing, write_atomically};
use crate::store::drives::source::{RemoteFile, SMALL_FILES, has_size};
use crate::store::drives::{Derived, Drive, Drives, Install};
pub use fetch::Fetcher;
use fetch::Wanted;
pub use map::{Content, ShardMap, tensor_path};
use map::{Item, known_header};
pub use on_demand::OnDemand;
pub use verify::{Check, Sums, hash_file};

/// Makes the install's directories, and keeps other downloads out of it until it is dropped.
pub fn lock(root: &Path) -> Result<File> {
    let failed = |error| {
        anyhow!("cannot write in {}: {error}.\nChoose a writable --model-root.", root.display())
    };
    for directory in [META, RESIDENT, EXPERTS] {
        fs::create_dir_all(root.join(directory)).map_err(failed)?;
    }
    exclude_from_indexing(root);
    let lock = File::create(root.join(META).join("millrace-setup.lock")).map_err(failed)?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        bail!("another download is at work in {}.\nWait for it to end.", root.display());
    }
    Ok(lock)
}

impl<'a> Fetcher<'a> {
    pub fn small_files(&self, root: &Path) -> Result<()> {
        let files = SMALL_FILES.iter().filter_map(|name| self.source.file(name));
        for file in files {
            self.whole(file, &root.join(META).join(&file.name))?;
        }
        Ok(())
    }

    fn header(&self, root: &Path, file: &'a RemoteFile, config: &Config) -> Result<ShardMap> {
        let mut attempts = 0;
        loop {
            let fetched = || {
                let length = u64::from_le_bytes(
                    self.bytes(file, 0..8.min(file.bytes))?.try_into().unwrap_or_default(),
                );
                self.bytes(file, 0..(8 + length.min(LONGEST_HEADER)).min(file.bytes))
            };
            let header = fetched()?;
            match ShardMap::new(file, &header, config) {
                Ok(map) => {
                    let path = file.note_path(root, "header");
                    return fs::create_dir_all(path.parent().unwrap_or(root))
                        .and_then(|()| write_atomically(&path, |out| out.write_all(&header)))
                        .map(|()| map)
                        .with_context(|| format!("cannot write {}", path.display()));
                }
                Err(error) if attempts == 2 => return Err(error),
                Err(_) => {
                    self.hub.cache.distrust(file);
                    attempts += 1;
                }
            }
        }
    }

    /// The map of a shard, whose header is fetched and kept unless it is known.
    pub fn shard_map(
        &self,
        root: &Path,
        file: &'a RemoteFile,
        config: &Config,
    ) -> Result<ShardMap> {
        ShardMap::known(root, file, config).or_else(|_| self.header(root, file, config))
    }

    /// The maps of the shards that text or pictures need.
    pub fn shard_maps(&self, root: &Path, config: &Config) -> Result<Vec<ShardMap>> {
        let map = |file| self.shard_map(root, file, config);
        let mut maps = self.source.shards().map(map).collect::<Result<Vec<_>>>()?;
        maps.retain(|map| map.is_needed || map.has_vision);
        let experts: usize = maps.iter().map(|map| map.experts().count()).sum();
        ensure!(
            experts == config.expert_count(),
            "the shards of {} have {experts} experts, and its config calls for {}.\nChoose another repository.",
            self.source.repository,
            config.expert_count()
        );
        Ok(maps)
    }

    /// An install that we did not begin may hold another model under the same names. One sample can be
    /// damaged, but not most.
    pub fn check_same_model(&self, root: &Path, maps: &'a [ShardMap]) -> Result<()> {
        let present = |map: &'a ShardMap| {
            map.items.iter().find_map(|item| match &item.content {
                Content::Tensor(name)
                    if name.ends_with("o_proj.weight") || name == tensors::EMBEDDING =>
                {
                    Some((&map.file, item, tensor_path(root, name)))
                        .filter(|(.., path)| has_size(path, item.bytes()))
                }
                _ => None,
            })
        };
        let differs = |(file, item, path): (_, &Item, PathBuf)| {
            let bytes = item.bytes().min(4096);
            Ok(Place { path: path.into(), start: 0 }.read(bytes as usize)?
                != self.bytes(file, item.range.start..item.range.start + bytes)?)
        };
        let verdicts =
            maps.iter().filter_map(present).take(5).map(differs).collect::<Result<Vec<bool>>>()?;
        ensure!(
            2 * verdicts.iter().filter(|&&differs| differs).count() <= verdicts.len(),
            "{} holds other weights than those of {}.\nName its own model with --model, or choose another --model-root.",
            root.display(),
            self.source.repository
        );
        Ok(())
    }

    /// Fetches every tensor but the experts.
    pub fn trunk(&self, root: &Path, maps: &'a [ShardMap]) -> Result<()> {
        let items = maps.iter().flat_map(|map| map.items.iter().map(move |item| (map, item)));
        let absent = items.filter_map(|(map, item)| match &item.content {
            Content::Tensor(name) => Some(Wanted {
                file: &map.file,
                range: item.range.clone(),
                path: tensor_path(root, name),
            }),
            Content::Expert(_) => None,
        });
        self.all(&Vec::from_iter(
            absent.filter(|wanted| !has_size(&wanted.path, wanted.range.end - wanted.range.start)),
        ))
    }

    /// Fetches a shard's experts for which `is_wanted` holds and that no drive has. `shares` are
    /// the drives' parts of the new experts, so that every layer is spread over them all.
    fn absent_experts(
        &self,
        drives: &Drives,
        map: &'a ShardMap,
        shares: &[u64],
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let absent = Vec::from_iter(
            map.experts()
                .filter(|&(index, _)| is_wanted(index) && drives.holders(index).is_empty()),
        );
        let path = |drive: usize, index| {
            drives.list[drive].directory.file_path(drives.config.expert_at(index))
        };
        let mut given = vec![0_u128; shares.len()];
        let mut drive_of = |index| {
            let begun = (0..shares.len())
                .find(|&drive| path(drive, index).with_added_extension("part").exists());
            let is_due =
                |&drive: &usize| ((given[drive] + 1) << 64) / u128::from(shares[drive].max(1));
            let drive = begun.or((0..shares.len()).min_by_key(is_due)).unwrap_or(0);
            given[drive] += 1;
            drive
        };
        let chosen = Vec::from_iter(absent.iter().map(|&(index, _)| drive_of(index)));
        let wanted = |(&(index, item), &drive): (&(usize, &Item), _)| Wanted {
            file: &map.file,
            range: item.range.clone(),
            path: path(drive, index),
        };
        self.all(&Vec::from_iter(absent.iter().zip(&chosen).map(wanted)))?;
        for (&(index, _), drive) in absent.iter().zip(chosen) {
            drives.list[drive].directory.set_file(index, true);
        }
        Ok(())
    }

    /// Fetches the experts that `is_wanted`, to the drives that are `writable`. Each shard that is then
    /// complete is checked while the next one comes, and mended if it fails. Returns how many have passed.
    pub fn experts(
        &self,
        install: &mut Install,
        maps: &'a [ShardMap],
        reserved_bytes: u64,
        writable: &dyn Fn(&Path) -> bool,
        is_wanted: &dyn Fn(usize) -> bool,
    ) -> Result<usize> {
        let root = install.checkpoint.directory().to_owned();
        let drives = Arc::clone(&install.drives);
        let room = |drive: &Drive| match free_disk_bytes(drive.path()).unwrap_or(1 << 40) {
            free if drive.is_primary => free.saturating_sub(reserved_bytes).max(1 << 20),
            free if writable(drive.path()) => free,
            _ => 0,
        };
        let shares = Vec::from_iter(drives.list.iter().map(room));
        let (complete, to_check) = mpsc::channel::<&'a ShardMap>();
        thread::scope(|scope| {
            let checker = scope.spawn(|| {
                to_check.into_iter().try_fold(0, |passed, map| {
                    self.verify_or_refetch(install, map).map(|()| passed + 1)
                })
            });
            let fetch_all = || {
                for map in maps.iter().take_while(|_| !checker.is_finished()) {
                    self.absent_experts(&drives, map, &shares, is_wanted)?;
                    if (Check { root: &root, drives: &drives, map }).is_complete() {
                        let _ = complete.send(map);
                    }
                }
                anyhow::Ok(())
            };
            let fetched = fetch_all();
            drop(complete);
            let passed = checker.join().expect("the checker has panicked");
            fetched.and(passed)
        })
    }

    /// Checks a shard, fetching again ever more of it until it passes, and records its checksums.
    fn verify_or_refetch(&self, install: &mut Install, map: &'a ShardMap) -> Result<()> {
        let root = install.checkpoint.directory().to_owned();
        let check = Check { root: &root, drives: &install.drives, map };
        if check.has_passed() {
            return Ok(());
        }
        let mut round = 0;
        let sums = loop {
            let (passed, sums) = check.run(&|_| {}).unwrap_or_default();
            if passed {
                break sums;
            }
            check.record(false);
            self.hub.cache.distrust(&map.file);
            ensure!(
                round < 4,
                "{} still differs from its published hash after it was fetched again.\nCheck HF_ENDPOINT, any proxy, the drive and this machine's memory. The same command tries again.",
                map.file.name
            );
            self.refetch(&check, &sums, round)?;
            round += 1;
        };
        check.record(true);
        record_checksums(install, &sums)
    }

    /// Fetches parts of a shard again: in round 0 the experts that differ from their checksums, in
    /// round 1 what has no checksum, and later all of it.
    fn refetch(&self, check: &Check<'_>, sums: &Sums, round: usize) -> Result<()> {
        let recorded = &check.drives.checksums;
        let file = self.source.file(&check.map.file.name).expect("maps come from the source");
        let differs = |index: usize| {
            sums.iter().any(|(expert, sums)| {
                *expert == index
                    && (0..sums.len()).any(|piece| {
                        recorded.get(index, piece).is_some_and(|sum| sum != sums[piece])
                    })
            })
        };
        let is_suspect = |item: &&Item| match item.content {
            Content::Expert(index) if round < 2 => [differs(index), !recorded.covers(index)][round],
            _ => round > 0,
        };
        if round > 1 && known_header(check.root, file, &check.drives.config).is_some() {
            self.header(check.root, file, &check.drives.config)?;
        }
        // A copy inside somebody's shard cannot be replaced, so a file of our own takes its place.
        let own_file = |item: &Item| match (&item.content, check.place(item)) {
            (Content::Expert(index), place)
                if place.as_ref().is_none_or(|place| place.start > 0) =>
            {
                check.drives.list[0].directory.file_path(check.drives.config.expert_at(*index))
            }
            (_, place) => place.map(|place| place.path.to_path_buf()).unwrap_or_default(),
        };
        let suspects = Vec::from_iter(check.map.items.iter().filter(is_suspect));
        if !suspects.is_empty() {
            tracing::warn!(
                "{} differs from its published hash; fetching {} of its files again",
                file.name,
                suspects.len()
            );
        }
        let wanted = Vec::from_iter(suspects.iter().map(|item| Wanted {
            file,
            range: item.range.clone(),
            path: own_file(item),
        }));
        // A checksum has already said that those of round 0 are bad.
        if round == 0 { self.all(&wanted) } else { self.compare(&wanted) }?;
        for (index, _) in check.map.experts().filter(|&(index, item)| {
            has_size(
                &check.drives.list[0].directory.file_path(check.drives.config.expert_at(index)),
                item.bytes(),
            )
        }) {
            check.drives.list[0].directory.set_file(index, true);
        }
        Ok(())
    }
}

/// Records the checksums of experts whose shard has just passed its check.
pub fn record_checksums(install: &mut Install, sums: &Sums) -> Result<()> {
    if sums.is_empty() {
        return Ok(());
    }
    let drives = Arc::make_mut(&mut install.drives);
    for (expert, sums) in sums {
        drives.checksums.record(*expert, sums);
    }
    // A repaired trunk can have another identity than the damaged one had.
    install.derived = Derived::new(&install.checkpoint, crate::os::system::home().as_deref())?;
    drives.checksums.save(&install.derived)
}
