//! Made-up checkpoints of any shape, in either file layout.

mod files;
pub(super) mod shards;
mod values;
mod vocabulary;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use super::deltafin::{EXPERTS, META, RESIDENT};
use super::locate::CONFIG;
use super::tensors::{self, Tensor};
use super::vision::{self, PREPROCESSOR, VisionConfig};
use super::{Config, meta_directory};
use crate::os::system::{free_disk_bytes, show_bytes};
use crate::os::{remove_abandoned_parts, write_atomically};
use values::Values;

/// Marks a directory as ours to overwrite, and its weights as made up.
const MARKER: &str = "millrace-synth.json";
const WRITE_ELEMENTS: usize = 1 << 23;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preset {
    /// 22 MB: every part of K3 at toy widths
    Tiny,
    /// 23 GB: five layers at K3's real widths, with 224 experts each
    Slice,
    /// 23 GB: K3's whole shape, by hard links; in deltafin's layout only
    Full,
}

impl Preset {
    pub fn document(self) -> Value {
        let text = match self {
            Self::Tiny => include_str!("presets/tiny.config.json"),
            Self::Slice | Self::Full => include_str!("presets/slice.config.json"),
        };
        let mut document: Value = serde_json::from_str(text).expect("the presets are valid");
        if self == Self::Full {
            let (mla, kda): (Vec<_>, Vec<_>) = (1..=93).partition(|n| n % 4 == 0 || *n == 93);
            let text = &mut document["text_config"];
            text["num_hidden_layers"] = 93.into();
            text["num_experts"] = 896.into();
            text["vocab_size"] = 163_840.into();
            text["linear_attn_config"]["full_attn_layers"] = mla.into();
            text["linear_attn_config"]["kda_layers"] = kda.into();
        }
        document
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Moonshot's safetensors shards
    Shards,
    /// A file for each expert and for each other tensor
    Deltafin,
}

/// Whether `directory` holds a whole checkpoint that [`Synth::write`] made.
pub fn is_made_up(directory: &Path) -> bool {
    directory.join(MARKER).exists() && meta_directory(directory).join(CONFIG).exists()
}

pub struct Synth {
    document: Value,
    config: Config,
    seed: u64,
    layout: Layout,
    linked: bool,
    vision: Option<VisionConfig>,
    /// The `media_proc_cfg` of a checkpoint that sees.
    preprocessor: Value,
}

impl Synth {
    /// `document` is a whole `config.json`, which `source` names in errors.
    pub fn new(document: Value, source: &Path, seed: u64, layout: Layout) -> Result<Self> {
        let config = Config::from_document(&document, source)?;
        Ok(Self {
            config,
            document,
            seed,
            layout,
            linked: false,
            vision: None,
            preprocessor: Value::Null,
        })
    }

    /// Makes only a limited number of distinct files, and hard-links the other names to them.
    pub fn linked(self) -> Self {
        Self { layout: Layout::Deltafin, linked: true, ..self }
    }

    /// Adds what pictures need. A `media_proc_cfg` in the config overrides the release's settings.
    pub fn seeing(mut self) -> Result<Self> {
        let vision = VisionConfig::from_document(&self.document).map_err(|error| {
            anyhow!("the config cannot see: {error:#}.\nCorrect it, or leave out --vision.")
        })?;
        let mut preprocessor = vision::released_settings();
        let own = self.document.as_object_mut().and_then(|all| all.shift_remove("media_proc_cfg"));
        for (name, value) in own.iter().flat_map(Value::as_object).flatten() {
            preprocessor[name] = value.clone();
        }
        Ok(Self { vision: Some(vision), preprocessor, ..self })
    }

    fn vision_tensors(&self) -> Vec<Tensor> {
        self.vision.iter().flat_map(vision::tensors::all).collect()
    }

    /// The size of all distinct tensors.
    pub fn bytes(&self) -> u64 {
        let size = |tensor: &Tensor| tensor.bytes() as u128;
        let expert: u128 = tensors::expert(&self.config, 0, 0).iter().map(size).sum();
        let trunk: u128 = self.trunk_groups().iter().map(|group| size(&group[0])).sum();
        let vision: u128 = self.vision_tensors().iter().map(size).sum();
        (trunk + vision + self.distinct_experts() as u128 * expert).try_into().unwrap_or(u64::MAX)
    }

    /// Tells `progress` each number of tensor bytes written.
    pub fn write(&self, directory: &Path, progress: impl Fn(u64)) -> Result<()> {
        let tokenizer = vocabulary::files(self.config.vocab_size, self.vision.is_some())?;
        self.claim(directory)?;
        let output = Output { synth: self, directory, progress: &progress };
        let marker = json!({ "version": 1, "seed": self.seed });
        output.write(MARKER, marker.to_string().as_bytes(), &[])?;
        let meta = match self.layout {
            Layout::Shards => shards::write(&output).map(|()| ".")?,
            Layout::Deltafin => files::write(&output).map(|()| META)?,
        };
        if self.vision.is_some() {
            let text = format!("{:#}", json!({ "media_proc_cfg": self.preprocessor }));
            output.write(&format!("{meta}/{PREPROCESSOR}"), text.as_bytes(), &[])?;
        }
        // The config comes last, so that an unfinished checkpoint never opens.
        let texts = tokenizer.into_iter().chain([(CONFIG, format!("{:#}", self.document))]);
        for (name, text) in texts {
            output.write(&format!("{meta}/{name}"), text.as_bytes(), &[])?;
        }
        Ok(())
    }

    /// Never overwrites weights that we did not make: they may have taken days to download.
    fn claim(&self, directory: &Path) -> Result<()> {
        let failed = |error| cannot_write(directory, &error);
        fs::create_dir_all(directory).map_err(failed)?;
        remove_abandoned_parts(directory);
        let list = |name| fs::read_dir(directory.join(name)).into_iter().flatten().flatten();
        let shards = list(".")
            .filter(|entry| entry.path().extension().is_some_and(|end| end == "safetensors"));
        let old: Vec<PathBuf> =
            shards.chain(list(RESIDENT)).chain(list(EXPERTS)).map(|entry| entry.path()).collect();
        // A download brings the small files first.
        let has_model =
            !old.is_empty() || meta_directory(directory).join("tiktoken.model").exists();
        ensure!(
            !has_model || directory.join(MARKER).exists(),
            "{} already holds a model's files that `millrace synth` did not make.\nChoose a new or empty directory.",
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
        if old.is_empty() {
            return Ok(());
        }
        let settings = [CONFIG, PREPROCESSOR].map(|name| meta_directory(directory).join(name));
        let stale = settings.into_iter().chain(old);
        for path in stale.filter(|path| path.exists()) {
            fs::remove_file(path).map_err(failed)?;
        }
        // Left behind empty, this directory would be taken for the place of the experts.
        let _ = fs::remove_dir(directory.join(EXPERTS));
        Ok(())
    }
}

struct Output<'a> {
    synth: &'a Synth,
    directory: &'a Path,
    progress: &'a dyn Fn(u64),
}

impl Output<'_> {
    /// A file of `start`, and then the made-up values of `tensors`.
    fn write(&self, name: &str, start: &[u8], tensors: &[Tensor]) -> Result<()> {
        let path = self.directory.join(name);
        let mut buffer = Vec::new();
        let fill = |out: &mut dyn Write| {
            out.write_all(start)?;
            for tensor in tensors {
                let values = Values::new(tensor, self.synth.seed);
                for first in (0..tensor.elements()).step_by(WRITE_ELEMENTS) {
                    let elements = WRITE_ELEMENTS.min(tensor.elements() - first);
                    buffer.resize(elements * tensor.element_bytes(), 0);
                    values.fill(first, &mut buffer);
                    out.write_all(&buffer)?;
                    (self.progress)(buffer.len() as u64);
                }
            }
            Ok(())
        };
        write_atomically(&path, fill).map_err(|error| cannot_write(&path, &error))
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot write {}: {error}.\nChoose a writable directory with room.", path.display())
}
