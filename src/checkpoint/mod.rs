//! A model's files: its config and where every tensor lies. Nothing here changes them.

mod config;
#[cfg(test)]
pub mod fixtures;
mod header;
mod locate;
mod shards;
pub mod synth;
pub mod tensors;
#[cfg(test)]
pub mod tests;

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use rayon::prelude::*;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::io::DirectFile;
use crate::kernels::bf16_to_f32;
pub use config::{Config, IndexerConfig};
use shards::Shards;
use tensors::{Dtype, Tensor};

/// Where a tensor starts.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a Arc<DirectFile>,
    pub start: u64,
}

impl Place<'_> {
    /// The error for a tensor whose values cannot be right.
    pub fn damaged(&self, name: &str, cause: &str) -> anyhow::Error {
        anyhow!(
            "{} is damaged: {name} {cause}.\n{}",
            self.file.path().display(),
            header::FETCH_AGAIN
        )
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

pub struct Checkpoint {
    pub config: Config,
    directory: PathBuf,
    shards: Shards,
}

impl Checkpoint {
    /// Reads the config and the shards' headers, and checks that they agree.
    pub fn open(root: &Path) -> Result<Self> {
        let directory = locate::model_directory(root)?;
        let path = directory.join(locate::CONFIG);
        let config = Config::from_document(&read_json(&path)?, &path)?;
        let shards = Shards::open(&directory, &config)?;
        Ok(Self { config, directory, shards })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Whether our own files may sit beside the model.
    pub fn welcomes_derived_files(&self) -> bool {
        !locate::is_hub_snapshot(&self.directory)
    }

    /// `name` is one of [`tensors::trunk`].
    pub fn tensor(&self, name: &str) -> (&Tensor, Place<'_>) {
        self.shards.tensor(name)
    }

    /// In the order of [`tensors::EXPERT_PARTS`].
    pub fn expert(&self, layer: usize, expert: usize) -> [Place<'_>; 6] {
        self.shards.expert(layer, expert)
    }

    /// Some elements of a float tensor, widened, and checked to be finite.
    pub fn read_floats(&self, name: &str, elements: std::ops::Range<usize>) -> Result<Vec<f32>> {
        let (tensor, place) = self.tensor(name);
        assert!(elements.end <= tensor.elements());
        let width = tensor.dtype.bytes();
        let bytes = place
            .file
            .read_vec(place.start + (elements.start * width) as u64, elements.len() * width)?;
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

    /// SHA-256 of the config's values, then of the first 4 KiB of the embedding and of each layer's
    /// attention output matrix, then of the head's.
    pub fn identity(&self) -> Result<Identity> {
        let layers = (0..self.config.num_hidden_layers)
            .map(|layer| tensors::prefix(Some(layer)) + "self_attn.o_proj.weight");
        let names: Vec<String> = [tensors::EMBEDDING.into()]
            .into_iter()
            .chain(layers)
            .chain([tensors::HEAD.into()])
            .collect();
        let sample = |name: &String| {
            let (tensor, place) = self.tensor(name);
            place.file.read_vec(place.start, tensor.bytes().min(4096))
        };
        let mut hash = Sha256::new_with_prefix(serde_json::to_vec(&self.config)?);
        names
            .par_iter()
            .map(sample)
            .collect::<Result<Vec<_>>>()?
            .iter()
            .for_each(|sample| hash.update(sample));
        Ok(Identity(hash.finalize().into()))
    }
}

/// Reads one of a model's small JSON files, however an editor saved it.
pub fn read_json(path: &Path) -> Result<Value> {
    const LARGEST_BYTES: u64 = 16 << 20;
    let remedy = "Restore it from the model's release.";
    ensure!(fs::metadata(path).is_ok(), "{} is missing.\n{remedy}", path.display());
    let text = crate::io::read_text(path, LARGEST_BYTES)?;
    serde_json::from_str(&text)
        .map_err(|error| anyhow!("{} is not valid JSON: {error}.\n{remedy}", path.display()))
}
