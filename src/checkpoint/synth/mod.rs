//! Made-up checkpoints of any shape, in the release's file layout.

mod values;
mod vocabulary;

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Map, Value, json};

use super::tensors::{self, Tensor};
use super::{Config, locate};
use crate::io::system::{free_disk_bytes, show_bytes};
use crate::io::{remove_abandoned_parts, write_atomically};
use values::Values;

/// Marks a directory as ours to overwrite, and its weights as made up.
const MARKER: &str = "millrace-synth.json";
const WRITE_ELEMENTS: usize = 1 << 23;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Preset {
    /// 22 MB: every part of K3 at toy widths
    Tiny,
    /// 23 GB: five layers at K3's real widths, with 224 experts each
    Slice,
}

impl Preset {
    pub fn document(self) -> Value {
        let text = match self {
            Self::Tiny => include_str!("presets/tiny.config.json"),
            Self::Slice => include_str!("presets/slice.config.json"),
        };
        serde_json::from_str(text).expect("the presets are valid")
    }
}

/// Whether `directory` holds a whole checkpoint that [`Synth::write`] made.
pub fn is_made_up(directory: &Path) -> bool {
    directory.join(MARKER).exists() && directory.join(locate::CONFIG).exists()
}

pub struct Synth {
    document: Value,
    config: Config,
    seed: u64,
}

impl Synth {
    /// `document` is a whole `config.json`, which `source` names in errors.
    pub fn new(document: Value, source: &Path, seed: u64) -> Result<Self> {
        Ok(Self { config: Config::from_document(&document, source)?, document, seed })
    }

    /// The size of all tensors.
    pub fn bytes(&self) -> u64 {
        let size = |tensor: Tensor| tensor.bytes() as u128;
        let expert: u128 = tensors::expert(&self.config, 0, 0).map(size).iter().sum();
        let experts = (self.config.expert_layers().len() * self.config.num_experts) as u128;
        (tensors::trunk(&self.config).map(size).sum::<u128>() + experts * expert)
            .try_into()
            .unwrap_or(u64::MAX)
    }

    /// Tells `progress` each number of tensor bytes written.
    pub fn write(&self, directory: &Path, progress: impl Fn(u64)) -> Result<()> {
        let tokenizer = vocabulary::files(self.config.vocab_size)?;
        self.claim(directory)?;
        let write = |name: &str, fill: &mut dyn FnMut(&mut dyn Write) -> io::Result<()>| {
            let path = directory.join(name);
            write_atomically(&path, fill).map_err(|error| cannot_write(&path, &error))
        };
        let write_text =
            |name: &str, text: &str| write(name, &mut |out| out.write_all(text.as_bytes()));
        write_text(MARKER, &json!({ "version": 1, "seed": self.seed }).to_string())?;

        let count = self.config.num_hidden_layers + 1;
        let mut weight_map = Map::new();
        for shard in 0..count {
            let (name, tensors) = (shard_name(shard, count), shard_tensors(&self.config, shard));
            write(&name, &mut |out| self.write_shard(&tensors, out, &progress))?;
            weight_map.extend(tensors.into_iter().map(|tensor| (tensor.name, name.clone().into())));
        }
        let index = json!({ "metadata": { "total_size": self.bytes() }, "weight_map": weight_map });
        write_text("model.safetensors.index.json", &format!("{index:#}"))?;
        tokenizer.iter().try_for_each(|(name, text)| write_text(name, text))?;
        // Last, so that an unfinished checkpoint never opens.
        write_text(locate::CONFIG, &format!("{:#}", self.document))
    }

    /// Never overwrites weights that we did not make: they may have taken days to download.
    fn claim(&self, directory: &Path) -> Result<()> {
        let failed = |error| cannot_write(directory, &error);
        fs::create_dir_all(directory).map_err(failed)?;
        remove_abandoned_parts(directory);
        let paths = fs::read_dir(directory).map_err(failed)?.flatten().map(|entry| entry.path());
        let mut old: Vec<_> =
            paths.filter(|path| path.extension().is_some_and(|end| end == "safetensors")).collect();
        ensure!(
            old.is_empty() || directory.join(MARKER).exists(),
            "{} already holds weights that `millrace synth` did not make.\nChoose a new or empty directory.",
            directory.display()
        );
        let reclaimed: u64 = old.iter().flat_map(fs::metadata).map(|metadata| metadata.len()).sum();
        if let Some(free) = free_disk_bytes(directory) {
            ensure!(
                free + reclaimed >= self.bytes(),
                "the checkpoint takes {}, and {} has {} free.\nMake room, or choose another directory.",
                show_bytes(self.bytes()),
                directory.display(),
                show_bytes(free)
            );
        }
        if !old.is_empty() {
            old.insert(0, directory.join(locate::CONFIG));
        }
        old.iter().filter(|path| path.exists()).try_for_each(fs::remove_file).map_err(failed)
    }

    fn write_shard(
        &self,
        tensors: &[Tensor],
        out: &mut dyn Write,
        progress: &impl Fn(u64),
    ) -> io::Result<()> {
        out.write_all(&header(tensors))?;
        let mut buffer = Vec::new();
        for tensor in tensors {
            let values = Values::new(tensor, self.seed);
            for first in (0..tensor.elements()).step_by(WRITE_ELEMENTS) {
                buffer.resize(
                    WRITE_ELEMENTS.min(tensor.elements() - first) * tensor.dtype.bytes(),
                    0,
                );
                values.fill(first, &mut buffer);
                out.write_all(&buffer)?;
                progress(buffer.len() as u64);
            }
        }
        Ok(())
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {error}.\nChoose a writable directory with room.", path.display())
}

pub(super) fn shard_name(shard: usize, count: usize) -> String {
    format!("model-{:05}-of-{count:06}.safetensors", shard + 1)
}

/// A shard for each layer, then one for the ends; the widest type first, then by name.
pub(super) fn shard_tensors(config: &Config, shard: usize) -> Vec<Tensor> {
    let mut tensors = if shard < config.num_hidden_layers {
        tensors::layer(config, shard)
    } else {
        tensors::ends(config)
    };
    if config.expert_layers().contains(&shard) {
        tensors.extend(
            (0..config.num_experts).flat_map(|expert| tensors::expert(config, shard, expert)),
        );
    }
    tensors.sort_by(|a, b| (a.dtype, &a.name).cmp(&(b.dtype, &b.name)));
    tensors
}

/// The length and the padded JSON that start a shard.
pub(super) fn header(tensors: &[Tensor]) -> Vec<u8> {
    let mut end = 0;
    let entries = tensors.iter().map(|tensor| {
        let start = end;
        end += tensor.bytes();
        let entry = json!({ "dtype": tensor.dtype.name(), "shape": tensor.shape, "data_offsets": [start, end] });
        (tensor.name.clone(), entry)
    });
    let mut text = Value::Object(entries.collect()).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}
