//! What a download needs and what to expect of it, worked out before it begins.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::model_flags::usual_options;
use super::terminal::show;
use crate::bench::forecast::{Forecast, PROMPT_TOKENS};
use crate::checkpoint::deltafin::{EXPERTS, expert_file_name};
use crate::checkpoint::vision::{self, VisionConfig};
use crate::checkpoint::{Config, ExpertDirectory, Pieces, tensors};
use crate::compute::Precision;
use crate::os::Paces;
use crate::os::system::{free_disk_bytes, show_bytes, takes_file_of};
use crate::setup::download::{Content, ShardMap, tensor_path};
use crate::setup::hub::Cache;
use crate::setup::probe;
use crate::store::drives::Locations;
use crate::store::drives::drafters::{self, Drafter};
use crate::store::drives::source::Source;
use crate::store::drives::source::has_size;

/// What the Hub's cache spares a download.
#[derive(Default)]
pub struct Cached {
    copied_tensors: HashSet<String>,
    /// The experts of a snapshot that also has other weights, and so cannot be read in place.
    copied_experts: HashSet<usize>,
    experts_in_place: HashSet<usize>,
}

impl Cached {
    pub fn new(cache: &Cache, source: &Source, config: &Config) -> Self {
        let snapshots = cache.snapshots(source);
        let mut cached = Self::default();
        for file in source.shards() {
            let Some(path) = cache.find(source, file) else { continue };
            let Ok(map) = ShardMap::of_copy(&path, file, config) else { continue };
            let is_in_place = snapshots.iter().any(|snapshot| snapshot.shards.contains(&file));
            for item in map.items {
                match item.content {
                    Content::Tensor(name) => cached.copied_tensors.insert(name),
                    Content::Expert(index) if is_in_place => cached.experts_in_place.insert(index),
                    Content::Expert(index) => cached.copied_experts.insert(index),
                };
            }
        }
        cached
    }
}

/// All sizes are of what is still missing.
pub struct Needs {
    trunk_bytes: u64,
    expert_bytes: u64,
    pub vision_bytes: u64,
    drafter_bytes: u64,
    /// The parts of the trunk and of the experts that are copied from the Hub's cache.
    copied_trunk_bytes: u64,
    copied_expert_bytes: u64,
    pub int8_bytes: u64,
    largest_file_bytes: u64,
    /// For each filesystem, the model's own first: a directory that exists, and its free bytes.
    pub rooms: Vec<(PathBuf, Option<u64>)>,
    paces: Paces,
}

/// Room that cannot be determined is taken to be there.
fn free(room: &(PathBuf, Option<u64>)) -> u64 {
    room.1.unwrap_or(u64::MAX >> 8)
}

impl Needs {
    /// Experts may go to the root and to the `named` directories.
    pub fn new(
        locations: &Locations,
        named: &[PathBuf],
        config: &Config,
        drafters: &[Drafter],
        cached: &Cached,
    ) -> Self {
        let root = &locations.root;
        let lacks = |path: PathBuf, bytes: u64| if has_size(&path, bytes) { 0 } else { bytes };
        let directories = Vec::from_iter(
            [root.join(EXPERTS)]
                .into_iter()
                .chain(locations.all_drives())
                .map(|path| ExpertDirectory::resolve(&path)),
        );
        let one = Pieces::new(config).expert_bytes() as u64;
        let expert = |index| {
            if cached.experts_in_place.contains(&index) {
                return 0;
            }
            directories
                .iter()
                .map(|directory| {
                    lacks(directory.join(expert_file_name(config.expert_at(index))), one)
                })
                .min()
                .unwrap_or(one)
        };
        let spine = tensors::trunk(config).filter(|tensor| {
            tensor.role == tensors::Role::Spine
                && !root.join("millrace/trunk-int8").join(&tensor.name).exists()
        });
        let drafter_files =
            drafters.iter().flat_map(|drafter| drafters::missing_sizes(drafter, root));
        let tensor =
            |tensor: tensors::Tensor| lacks(tensor_path(root, &tensor.name), tensor.bytes() as u64);
        let copied_tensors =
            tensors::trunk(config).filter(|tensor| cached.copied_tensors.contains(&tensor.name));

        let mut rooms = Vec::new();
        let mut filesystems = Vec::new();
        for path in [root]
            .into_iter()
            .chain(named)
            .map(|path| std::path::absolute(path).unwrap_or_else(|_| path.clone()))
        {
            let existing =
                path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(Path::new("/"));
            let filesystem = fs::metadata(existing).map(|directory| directory.dev()).ok();
            if !filesystems.contains(&filesystem) {
                filesystems.push(filesystem);
                rooms.push((existing.to_owned(), free_disk_bytes(existing)));
            }
        }
        let trunk_files = Vec::from_iter(tensors::trunk(config).map(tensor));
        Self {
            largest_file_bytes: trunk_files
                .iter()
                .copied()
                .chain(drafter_files.clone())
                .max()
                .unwrap_or(0),
            trunk_bytes: trunk_files.iter().sum(),
            expert_bytes: (0..config.expert_count()).map(expert).sum(),
            vision_bytes: 0,
            drafter_bytes: drafter_files.sum(),
            copied_trunk_bytes: copied_tensors.map(tensor).sum(),
            copied_expert_bytes: cached.copied_experts.iter().copied().map(expert).sum(),
            int8_bytes: spine
                .map(|tensor| Precision::Int8.matrix_bytes(tensor.shape[0], tensor.shape[1]) as u64)
                .sum(),
            rooms,
            paces: locations.paces.clone(),
        }
    }

    pub fn add_vision(&mut self, root: &Path, config: &VisionConfig, cached: &Cached) {
        for tensor in vision::tensors::all(config) {
            let bytes = tensor.bytes() as u64;
            if !has_size(&tensor_path(root, &tensor.name), bytes) {
                self.vision_bytes += bytes;
                self.copied_trunk_bytes +=
                    bytes * u64::from(cached.copied_tensors.contains(&tensor.name));
            }
        }
    }

    pub fn missing_bytes(&self, streams: bool) -> u64 {
        self.trunk_bytes
            + self.vision_bytes
            + self.drafter_bytes
            + if streams { 0 } else { self.expert_bytes }
    }

    pub fn show(&self, streams: bool) {
        let row = |what: &str, bytes: u64| {
            show(&format!("  {what:<42}{:>10} {bytes:>16} bytes", show_bytes(bytes)))
        };
        row("Trunk", self.trunk_bytes);
        row(
            if streams { "Experts, fetched only when needed" } else { "Experts" },
            self.expert_bytes,
        );
        row("Vision tower, for pictures", self.vision_bytes);
        row("Drafters", self.drafter_bytes);
        let copied_bytes =
            self.copied_trunk_bytes + if streams { 0 } else { self.copied_expert_bytes };
        if copied_bytes > 0 {
            row("To copy from the Hub's cache", copied_bytes);
        }
        row("To download now", self.missing_bytes(streams) - copied_bytes);
        row("Int8 trunk, made at the first start", self.int8_bytes);
        row("Disk space needed", self.missing_bytes(streams) + self.int8_bytes);
        for (directory, free) in &self.rooms {
            show(&format!(
                "  Free in {}: {}",
                directory.display(),
                free.map_or("unknown".into(), show_bytes)
            ));
        }
    }

    pub fn check(&self, streams: bool) -> Result<()> {
        let own = self.missing_bytes(true) + self.int8_bytes;
        ensure!(
            self.missing_bytes(true) == 0 || free(&self.rooms[0]) >= own,
            "the trunk needs {} in {}, which has {} free.\nMake room, or choose another --model-root.",
            show_bytes(own),
            self.rooms[0].0.display(),
            show_bytes(free(&self.rooms[0]))
        );
        ensure!(
            takes_file_of(&self.rooms[0].0, self.largest_file_bytes),
            "the filesystem of {} cannot hold a file of {}.\nChoose a --model-root on one that can, such as ext4, exFAT or APFS.",
            self.rooms[0].0.display(),
            show_bytes(self.largest_file_bytes)
        );
        match self.shortage().filter(|_| !streams) {
            Some(shortage) => bail!("{shortage}.\nAdd a --drive, make room, or use --stream."),
            None => Ok(()),
        }
    }

    /// Why the drives cannot hold the whole model, if they cannot.
    pub fn shortage(&self) -> Option<String> {
        let needed = self.missing_bytes(false) + self.int8_bytes;
        let in_all: u64 = self.rooms.iter().map(free).sum();
        let sizes = || {
            format!(
                "the install needs {}, and its drives have {} free",
                show_bytes(needed),
                show_bytes(in_all)
            )
        };
        (self.missing_bytes(false) > 0 && in_all < needed).then(sizes)
    }

    /// Each drive's rate, and its share of the experts, which follows its room.
    pub fn rates(&self) -> Vec<(f64, f64)> {
        let free = |room: &(PathBuf, Option<u64>)| room.1.unwrap_or(1 << 40) as f64;
        let all: f64 = self.rooms.iter().map(free).sum();
        let measure = |room: &(PathBuf, _)| {
            let bytes = (self.expert_bytes + self.trunk_bytes).min(free(room) as u64 / 4) as usize;
            let pieces = (bytes / probe::PIECE_BYTES).clamp(1, probe::MOST_PIECES);
            Some((
                probe::rate(&room.0, self.paces.of(&room.0).as_deref(), pieces).ok()?,
                free(room) / all,
            ))
        };
        self.rooms.iter().map(measure).collect::<Option<_>>().unwrap_or_default()
    }
}

/// With one copy of each expert, the drive that is slowest for its share sets the pace.
pub fn combined_rate(drives: &[(f64, f64)]) -> f64 {
    drives.iter().map(|(rate, share)| rate / share).fold(f64::INFINITY, f64::min)
}

pub fn show_forecast(config: &Config, drives: &[(f64, f64)], streams: bool) {
    let Some(&(own_rate, _)) = drives.first() else {
        return show("No forecast: a drive could not be written to, and so not measured.");
    };
    let combined = combined_rate(drives);
    match Forecast::new(config, &usual_options(), drives.len(), own_rate, combined) {
        Ok(forecast) => show(&format!(
            "Modelled for this machine{}, with drives of {}/s: {:.2} tokens a second, and {:.0} s to the first token after {PROMPT_TOKENS}.{}",
            if streams { " once its experts are on disk" } else { "" },
            show_bytes(combined as u64),
            forecast.tokens_per_second,
            forecast.first_token_s,
            forecast.judgement.map_or_else(String::new, |it| format!(
                "\n{}.\n{}",
                it.bound_by,
                it.advice()
            ))
        )),
        Err(error) => show(&format!("This machine could not run it as it is: {error:#}")),
    }
}
