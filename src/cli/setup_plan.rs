//! What a download needs and what to expect of it, worked out before it begins.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::terminal::show;
use crate::bench::forecast::{Forecast, PROMPT_TOKENS};
use crate::checkpoint::deltafin::{EXPERTS, expert_file_name};
use crate::checkpoint::{Config, ExpertDirectory, Pieces, tensors};
use crate::engine::Options;
use crate::install::download::{has_size, tensor_path};
use crate::install::source::Source;
use crate::install::{Locations, targets};
use crate::io::Paces;
use crate::io::system::{free_disk_bytes, show_bytes, takes_file_of};
use crate::kernels::Precision;

/// All sizes are of what is still missing.
pub struct Needs {
    trunk_bytes: u64,
    expert_bytes: u64,
    drafter_bytes: u64,
    pub int8_bytes: u64,
    largest_file_bytes: u64,
    /// One for each filesystem, the model's own first: a directory that exists, and its free bytes.
    rooms: Vec<(PathBuf, Option<u64>)>,
    paces: Paces,
}

impl Needs {
    /// Experts may go to the root and to the `named` directories.
    pub fn new(
        locations: &Locations,
        named: &[PathBuf],
        config: &Config,
        drafters: &[(&str, Source)],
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
        let drafter_files = drafters.iter().flat_map(|(directory, source)| {
            source
                .files
                .iter()
                .map(move |file| lacks(root.join(directory).join(&file.name), file.bytes))
        });

        let (mut rooms, mut filesystems) = (Vec::new(), Vec::new());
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
        let trunk_files = Vec::from_iter(
            tensors::trunk(config)
                .map(|tensor| lacks(tensor_path(root, &tensor.name), tensor.bytes() as u64)),
        );
        Self {
            largest_file_bytes: trunk_files
                .iter()
                .copied()
                .chain(drafter_files.clone())
                .max()
                .unwrap_or(0),
            trunk_bytes: trunk_files.iter().sum(),
            expert_bytes: (0..config.expert_count()).map(expert).sum(),
            drafter_bytes: drafter_files.sum(),
            int8_bytes: spine
                .map(|tensor| Precision::Int8.matrix_bytes(tensor.shape[0], tensor.shape[1]) as u64)
                .sum(),
            rooms,
            paces: locations.paces.clone(),
        }
    }

    pub fn download_bytes(&self, streams: bool) -> u64 {
        self.trunk_bytes + self.drafter_bytes + if streams { 0 } else { self.expert_bytes }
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
        row("Drafters", self.drafter_bytes);
        row("To download now", self.download_bytes(streams));
        row("Int8 trunk, made at the first start", self.int8_bytes);
        row("Disk space needed", self.download_bytes(streams) + self.int8_bytes);
        for (directory, free) in &self.rooms {
            show(&format!(
                "  Free in {}: {}",
                directory.display(),
                free.map_or("unknown".into(), show_bytes)
            ));
        }
    }

    /// Room that cannot be determined is taken to be there.
    pub fn check(&self, streams: bool) -> Result<()> {
        let free = |room: &(PathBuf, Option<u64>)| room.1.unwrap_or(u64::MAX >> 8);
        let (own, all) = (
            self.download_bytes(true) + self.int8_bytes,
            self.download_bytes(streams) + self.int8_bytes,
        );
        let in_all: u64 = self.rooms.iter().map(free).sum();
        ensure!(
            self.download_bytes(true) == 0 || free(&self.rooms[0]) >= own,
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
        ensure!(
            self.download_bytes(streams) == 0 || in_all >= all,
            "the install needs {}, and its drives have {} free.\nAdd a --drive, make room, or use --stream.",
            show_bytes(all),
            show_bytes(in_all)
        );
        Ok(())
    }

    /// Each drive's rate, and its share of the experts, which follows its room.
    pub fn rates(&self) -> Vec<(f64, f64)> {
        let free = |room: &(PathBuf, Option<u64>)| room.1.unwrap_or(1 << 40) as f64;
        let all: f64 = self.rooms.iter().map(free).sum();
        let pieces = ((self.expert_bytes + self.trunk_bytes) >> 20).clamp(1, 128) as usize;
        let measure = |room: &(PathBuf, _)| {
            Some((
                targets::probe(&room.0, self.paces.of(&room.0).as_deref(), pieces).ok()?,
                free(room) / all,
            ))
        };
        self.rooms.iter().map(measure).collect::<Option<_>>().unwrap_or_default()
    }
}

/// With one copy of each expert, the drive that is slowest for its share sets the pace.
pub fn show_forecast(config: &Config, drives: &[(f64, f64)], streams: bool) {
    let Some(&(own_rate, _)) = drives.first() else {
        return show("No forecast: a drive could not be written to, and so not measured.");
    };
    let combined = drives.iter().map(|(rate, share)| rate / share).fold(f64::INFINITY, f64::min);
    match Forecast::new(config, &Options::default(), drives.len(), own_rate, combined) {
        Ok(forecast) => show(&format!(
            "Modelled for this machine{}, with drives of {}/s: {:.2} tokens a second, and {:.0} s to the first token after {PROMPT_TOKENS}.",
            if streams { " once its experts are on disk" } else { "" },
            show_bytes(combined as u64),
            forecast.tokens_per_second,
            forecast.first_token_s
        )),
        Err(error) => show(&format!("This machine could not run it as it is: {error:#}")),
    }
}
