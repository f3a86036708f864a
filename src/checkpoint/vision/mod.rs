//! The part of a checkpoint that sees. It is looked for only when a picture comes, so text needs none of it.

mod config;
pub mod tensors;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::deltafin::RESIDENT;
use super::header::Header;
use super::locate::{CONFIG, list_shards};
use super::tensors::Tensor;
use super::{Place, TrunkTable, read_json, shards};
use crate::compute::bf16_to_f32;
use crate::os::DirectFile;
pub use config::*;

/// Where a model's vision weights may be.
pub struct VisionPlaces {
    meta_directory: PathBuf,
    directories: Vec<PathBuf>,
    /// A failure is not remembered, so that a running server finds what `setup` has fetched meanwhile.
    found: OnceLock<Arc<Vision>>,
}

impl VisionPlaces {
    /// Each of `directories` may have the shards, or deltafin's files.
    pub fn new(meta_directory: PathBuf, directories: Vec<PathBuf>) -> Self {
        Self { meta_directory, directories, found: OnceLock::new() }
    }

    pub fn open(&self) -> Result<Arc<Vision>> {
        if let Some(found) = self.found.get() {
            return Ok(Arc::clone(found));
        }
        let vision = Arc::new(Vision::open(&self.meta_directory, &self.directories)?);
        Ok(Arc::clone(self.found.get_or_init(|| vision)))
    }
}

pub struct Vision {
    pub config: VisionConfig,
    pub limits: PatchLimits,
    tensors: TrunkTable,
}

impl Vision {
    fn open(meta_directory: &Path, directories: &[PathBuf]) -> Result<Self> {
        let path = meta_directory.join(CONFIG);
        let document = read_json(&path)?;
        ensure!(
            document.get("vision_config").is_some(),
            "this model reads only text.\nUse Kimi K3 for pictures."
        );
        let config = VisionConfig::from_document(&document).map_err(unsupported(&path))?;
        let path = meta_directory.join(PREPROCESSOR);
        let preprocessor = if path.exists() { read_json(&path)? } else { Value::Null };
        let limits = PatchLimits::from_settings(&preprocessor["media_proc_cfg"]);
        let limits = limits.map_err(unsupported(&path))?;
        Ok(Self { tensors: find(tensors::all(&config), directories)?, config, limits })
    }

    /// A tensor's BF16 values, checked to be finite.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (tensor, place) = &self.tensors[name];
        let bytes = place.read(tensor.bytes())?;
        let values = bytes.as_chunks().0.iter().copied().map(bf16_to_f32);
        let is_finite = values.fold(true, |is_finite, value| is_finite & value.is_finite());
        ensure!(is_finite, place.damaged(name, "holds non-finite values"));
        Ok(bytes)
    }

    pub fn path_of(&self, name: &str) -> &Path {
        &self.tensors[name].1.path
    }
}

fn unsupported(path: &Path) -> impl FnOnce(anyhow::Error) -> anyhow::Error {
    move |error| anyhow!("{}: {error:#}.\nUse the file that came with the weights.", path.display())
}

fn find(wanted: Vec<Tensor>, directories: &[PathBuf]) -> Result<TrunkTable> {
    let mut missing = HashMap::from_iter(wanted.into_iter().map(|it| (it.name.clone(), it)));
    let mut found = TrunkTable::new();
    let mut faults = Vec::new();
    for directory in directories {
        take_files(directory, &mut missing, &mut found);
        // The release has them last, and its other headers are large.
        let shards = list_shards(directory).map(|shards| shards.present).unwrap_or_default();
        for shard in shards.iter().rev().take(2) {
            faults.extend(take_from_shard(shard, &mut missing, &mut found).err());
        }
        if missing.is_empty() {
            return Ok(found);
        }
    }
    match faults.into_iter().next() {
        Some(fault) => Err(fault),
        None => bail!(
            "the model's vision weights are missing.\nRun `millrace setup`, which fetches them."
        ),
    }
}

fn take_files(root: &Path, missing: &mut HashMap<String, Tensor>, found: &mut TrunkTable) {
    let path = |name: &str| root.join(RESIDENT).join(name);
    let is_there = |name: &String, tensor: &mut Tensor| {
        fs::metadata(path(name)).is_ok_and(|file| file.len() == tensor.bytes() as u64)
    };
    for (name, tensor) in missing.extract_if(is_there) {
        let place = Place { path: path(&name).into(), start: 0 };
        found.insert(name, (tensor, place));
    }
}

fn take_from_shard(
    path: &Path,
    missing: &mut HashMap<String, Tensor>,
    found: &mut TrunkTable,
) -> Result<()> {
    for entry in Header::read(&DirectFile::open(path)?)?.entries() {
        let Some(expected) = missing.get(&entry.name) else { continue };
        shards::check(&entry, expected).with_context(|| path.display().to_string())?;
        let place = Place { path: path.into(), start: entry.range.start };
        found.extend(missing.remove(&entry.name).map(|tensor| (entry.name, (tensor, place))));
    }
    Ok(())
}
