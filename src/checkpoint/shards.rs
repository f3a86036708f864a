//! Where each tensor lies in a directory of Moonshot's shards, checked against the config.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;

use super::header::{Entry, Header};
use super::locate::{CONFIG, ShardList, list_shards};
use super::tensors::{self, Tensor, undescribed};
use super::{Config, ExpertId, Place, TrunkTable};
use crate::os::DirectFile;

/// A [`Place`] in twelve bytes; there are six for each of 82,432 experts.
#[derive(Clone, Copy, PartialEq)]
#[repr(C, packed(4))]
struct Slot {
    start: u64,
    shard: u32,
}

const ABSENT: Slot = Slot { start: 0, shard: u32::MAX };

/// Any subset of a checkpoint's shards.
pub struct Shards {
    directory: PathBuf,
    paths: Vec<Arc<Path>>,
    missing: Vec<String>,
    /// Why some shards could not be read. Another directory may make up for them.
    pub faults: Vec<String>,
    pub trunk: TrunkTable,
    /// Where each expert's six tensors lie, by [`Config::expert_index`].
    experts: Vec<[Slot; 6]>,
}

impl Shards {
    /// `None` if the directory has none. Shards that disagree with the config are an error.
    pub fn scan(directory: &Path, config: &Config) -> Result<Option<Self>> {
        let ShardList { present, missing } = list_shards(directory)?;
        if present.is_empty() {
            return Ok(None);
        }
        let paths: Vec<Arc<Path>> = present.into_iter().map(Arc::from).collect();
        let scanner = Scanner {
            config,
            expected: tensors::trunk(config).map(|tensor| (tensor.name.clone(), tensor)).collect(),
            expert_parts: tensors::expert(config, 0, 0),
            tables: Mutex::new((HashMap::new(), vec![[ABSENT; 6]; config.expert_count()])),
        };
        // A thread keeps some megabytes of the headers that it has parsed, so only two take part.
        let scans: Vec<_> = paths
            .par_iter()
            .with_min_len(paths.len() / 2)
            .enumerate()
            .map(|(shard, path)| scanner.scan(shard as u32, path))
            .collect();
        crate::os::system::trim_heap();
        let faults = scans.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;
        let (trunk, experts) = scanner.tables.into_inner().expect("no holder panics");
        Ok(Some(Self { directory: directory.to_owned(), paths, missing, faults, trunk, experts }))
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn holds(&self, index: usize) -> bool {
        !self.experts[index].contains(&ABSENT)
    }

    pub fn expert(&self, index: usize, part: usize) -> Place {
        let slot = self.experts[index][part];
        Place { path: Arc::clone(&self.paths[slot.shard as usize]), start: slot.start }
    }

    /// Why the tensor `name` is not here.
    fn explain_absence(&self, name: &str) -> anyhow::Error {
        let directory = self.directory.display();
        let missing = &self.missing;
        match &self.faults[..] {
            [only] => anyhow!("{only}"),
            [first, rest @ ..] => {
                anyhow!("{first}\nShards with a fault besides this one: {}.", rest.len())
            }
            [] if missing.is_empty() => anyhow!(
                "no shard in {directory} has the tensor {name}, which its config.json calls for.\n\
                 The config and the shards must come from the same release; download them again."
            ),
            [] => anyhow!(
                "{directory} is missing {} of its {} shards: {}{}.\nDownload or copy the missing \
                 files into it, or name their directory with --drive.",
                missing.len(),
                missing.len() + self.paths.len(),
                missing[..missing.len().min(8)].join(", "),
                if missing.len() > 8 { ", …" } else { "" }
            ),
        }
    }
}

/// The trunk in the shards of `directory`, and in those of `further` for what they lack. Shards that
/// hold only vision weights may be missing.
pub fn open_trunk(
    directory: &Path,
    further: &[PathBuf],
    config: &Config,
) -> Result<(TrunkTable, Shards)> {
    let Some(shards) = Shards::scan(directory, config)? else {
        bail!(
            "{} has a {CONFIG} but no model-*.safetensors shards.\nDownload the weights into it.",
            directory.display()
        );
    };
    let mut trunk = shards.trunk.clone();
    let mut further = further.iter();
    loop {
        let Some(absent) = tensors::trunk(config).find(|tensor| !trunk.contains_key(&tensor.name))
        else {
            return Ok((trunk, shards));
        };
        let other = further.next().ok_or_else(|| shards.explain_absence(&absent.name))?;
        let others = Shards::scan(other, config).ok().flatten().map(|other| other.trunk);
        trunk = others.into_iter().flatten().chain(trunk).collect();
    }
}

struct Scanner<'a> {
    config: &'a Config,
    expected: HashMap<String, Tensor>,
    expert_parts: [Tensor; 6],
    tables: Mutex<(TrunkTable, Vec<[Slot; 6]>)>,
}

impl Scanner<'_> {
    /// Returns what is wrong with the file, if it is damaged.
    fn scan(&self, shard: u32, path: &Arc<Path>) -> Result<Option<String>> {
        let header = match DirectFile::open(path).and_then(|file| Header::read(&file)) {
            Ok(header) => header,
            Err(damage) => return Ok(Some(format!("{damage:#}"))),
        };
        self.add(shard, path, &header).with_context(|| path.display().to_string())?;
        Ok(None)
    }

    /// Checks the shard's tensors against the config, and notes where they lie.
    fn add(&self, shard: u32, path: &Arc<Path>, header: &Header) -> Result<()> {
        let mut trunk = Vec::new();
        let mut experts = Vec::new();
        for entry in header.entries() {
            let start = entry.range.start;
            if let Some((layer, number, part)) = tensors::parse_expert_name(&entry.name) {
                check(&entry, &self.expert_parts[part])?;
                experts.push((ExpertId { layer, number }, part, Slot { start, shard }));
            } else if let Some(expected) = self.expected.get(&entry.name) {
                let stored = tensors::accepted_forms(self.config, expected)
                    .find(|form| has_form(&entry, form))
                    .unwrap_or_else(|| expected.clone());
                check(&entry, &stored)?;
                trunk.push((stored, Place { path: Arc::clone(path), start }));
            } else if tensors::is_left_out(self.config, &entry.name) {
                return Err(undescribed(&entry.name));
            }
        }
        self.record(trunk, experts)
    }

    fn record(
        &self,
        trunk: Vec<(Tensor, Place)>,
        experts: Vec<(ExpertId, usize, Slot)>,
    ) -> Result<()> {
        let twice = |what: String| {
            anyhow!(
                "{what} is stored twice, so a shard is under the wrong name.\nDownload the shards again."
            )
        };
        let mut tables = self.tables.lock().expect("no holder panics");
        for (tensor, place) in trunk {
            if let Some((tensor, _)) = tables.0.insert(tensor.name.clone(), (tensor, place)) {
                return Err(twice(tensor.name));
            }
        }
        for (id, part, slot) in experts {
            ensure!(self.config.has_expert(id), undescribed(&id.to_string()));
            let known = &mut tables.1[self.config.expert_index(id)][part];
            ensure!(std::mem::replace(known, slot) == ABSENT, twice(id.to_string()));
        }
        Ok(())
    }
}

fn has_form(entry: &Entry, form: &Tensor) -> bool {
    entry.info.shape == form.shape && entry.info.dtype == form.dtype
}

pub(super) fn check(entry: &Entry, expected: &Tensor) -> Result<()> {
    ensure!(
        has_form(entry, expected),
        "{} has type {} and shape {:?}, but config.json calls for {} {:?}.\nThe config and the \
         shards must come from the same release, unconverted; download them again.",
        entry.name,
        entry.info.dtype,
        entry.info.shape,
        expected.dtype,
        expected.shape
    );
    Ok(())
}
