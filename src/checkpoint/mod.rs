//! A model's files: its config and where every tensor lies. Nothing here changes them.

mod config;
pub mod deltafin;
pub mod demo;
mod expert_directory;
#[cfg(test)]
pub mod fixtures;
mod header;
pub mod locate;
mod pieces;
mod shards;
pub mod synth;
mod tensor_files;
pub mod tensors;
#[cfg(test)]
pub mod tests;
pub mod vision;

use std::collections::HashMap;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use rayon::prelude::*;
use safetensors::Dtype;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::compute::bf16_to_f32;
use crate::os::DirectFile;
pub use config::{Config, IndexerConfig};
pub use expert_directory::ExpertDirectory;
pub use header::{LONGEST_HEADER, spans_in_header};
pub use pieces::{ExpertId, Piece, Pieces};
use shards::Shards;
pub use tensor_files::TensorFiles;
use tensors::Tensor;

/// Each tensor as it is stored, by name.
type TrunkTable = HashMap<String, (Tensor, Place)>;

/// Where a tensor, or a part of one, starts.
#[derive(Clone)]
pub struct Place {
    pub path: Arc<Path>,
    pub start: u64,
}

impl Place {
    pub fn after(&self, bytes: usize) -> Self {
        Self { path: Arc::clone(&self.path), start: self.start + bytes as u64 }
    }

    /// Reads `bytes` from here into a new vector. Meant for small reads.
    pub fn read(&self, bytes: usize) -> Result<Vec<u8>> {
        DirectFile::open(&self.path)?.read_vec(self.start, bytes)
    }

    /// Whether its filesystem lets a read pass the system's cache.
    pub fn is_read_directly(&self) -> bool {
        DirectFile::open(&self.path)
            .is_ok_and(|file| file.read_vec(self.start, 1).is_ok() && file.is_direct())
    }

    fn sample(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        self.read(tensor.bytes().min(4096))
    }

    /// The error for a tensor whose values cannot be right.
    pub fn damaged(&self, name: &str, cause: &str) -> anyhow::Error {
        anyhow!("{} is damaged: {name} {cause}.\n{}", self.path.display(), header::FETCH_AGAIN)
    }
}

/// Tells models apart, whatever their paths, times or file layout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Identity(pub [u8; 32]);

impl fmt::Display for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&hex(&self.0))
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The config and the trunk. Experts may lie in many directories: see [`ExpertDirectory`].
pub struct Checkpoint {
    pub config: Config,
    directory: PathBuf,
    trunk: TrunkTable,
    /// The shards in `directory`; none in deltafin's layout.
    shards: Option<Arc<Shards>>,
}

impl Checkpoint {
    /// Reads the config and finds the trunk, and checks that they agree. Shards that `root` lacks
    /// may be in `further` directories.
    pub fn open(root: &Path, further: &[PathBuf]) -> Result<Self> {
        let directory = locate::model_directory(root)?;
        let meta = meta_directory(&directory);
        let path = meta.join(locate::CONFIG);
        let config = Config::from_document(&read_json(&path)?, &path)?;
        let (trunk, shards) = if meta == directory {
            let further: Vec<_> =
                further.iter().map(|given| ExpertDirectory::resolve(given)).collect();
            let (trunk, shards) = shards::open_trunk(&directory, &further, &config)?;
            (trunk, Some(Arc::new(shards)))
        } else {
            (deltafin::open_trunk(&directory, &config)?, None)
        };
        Ok(Self { config, directory, trunk, shards })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Where the config and the tokenizer's files are.
    pub fn meta_directory(&self) -> PathBuf {
        meta_directory(&self.directory)
    }

    /// Where the model's own experts are.
    pub fn expert_directory(&self) -> PathBuf {
        match self.shards {
            Some(_) => self.directory.clone(),
            None => self.directory.join(deltafin::EXPERTS),
        }
    }

    /// Whether our own files may sit beside the model.
    pub fn allows_derived_files(&self) -> bool {
        !locate::is_hub_snapshot(&self.directory)
    }

    /// `name` is one of [`tensors::trunk`].
    pub fn tensor(&self, name: &str) -> &(Tensor, Place) {
        &self.trunk[name]
    }

    /// Some elements of a float tensor, widened, and checked to be finite.
    pub fn read_floats(&self, name: &str, elements: std::ops::Range<usize>) -> Result<Vec<f32>> {
        let (tensor, place) = self.tensor(name);
        assert!(elements.end <= tensor.elements());
        let width = tensor.element_bytes();
        let bytes = place.after(elements.start * width).read(elements.len() * width)?;
        let values: Vec<f32> = match tensor.dtype {
            Dtype::F32 => bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            _ => bytes.as_chunks().0.iter().copied().map(bf16_to_f32).collect(),
        };
        ensure!(
            values.iter().all(|value| value.is_finite()),
            place.damaged(name, "holds non-finite values")
        );
        Ok(values)
    }

    /// The embedding, each layer's attention output matrix, and the head.
    fn sampled_names(&self) -> Vec<String> {
        let layers = (0..self.config.num_hidden_layers)
            .map(|layer| tensors::prefix(Some(layer)) + "self_attn.o_proj.weight");
        [tensors::EMBEDDING.into()]
            .into_iter()
            .chain(layers)
            .chain([tensors::HEAD.into()])
            .collect()
    }

    /// SHA-256 of the config's values, then of the first 4 KiB of each sampled tensor.
    pub fn identity(&self) -> Result<Identity> {
        let sample = |name: &String| {
            let (tensor, place) = self.tensor(name);
            place.sample(tensor)
        };
        let samples = self.sampled_names().par_iter().map(sample).collect::<Result<Vec<_>>>()?;
        let mut hash = Sha256::new_with_prefix(serde_json::to_vec(&self.config)?);
        for sample in &samples {
            hash.update(sample);
        }
        Ok(Identity(hash.finalize().into()))
    }
}

fn meta_directory(directory: &Path) -> PathBuf {
    let meta = directory.join(deltafin::META);
    if meta.join(locate::CONFIG).exists() { meta } else { directory.to_owned() }
}

/// The first bytes of a shard as the release has them, which its config implies.
pub fn released_header(config: &Config, shard: usize) -> Result<Vec<u8>> {
    let vision = vision::VisionConfig::from_document(&synth::Preset::Full.document())?;
    synth::shards::header(&synth::shards::shard_tensors(config, Some(&vision), shard))
}

/// Reads one of a model's small JSON files, however an editor saved it.
pub fn read_json(path: &Path) -> Result<Value> {
    const LARGEST_BYTES: u64 = 16 << 20;
    let remedy = "Restore it from the model's release.";
    ensure!(fs::metadata(path).is_ok(), "{} is missing.\n{remedy}", path.display());
    let text = crate::os::read_text(path, LARGEST_BYTES)?;
    serde_json::from_str(&text)
        .map_err(|error| anyhow!("{} is not valid JSON: {error}.\n{remedy}", path.display()))
}
