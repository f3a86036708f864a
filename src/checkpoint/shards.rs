//! Where each tensor lies in Moonshot's shards, checked against the config.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rayon::prelude::*;

use super::header::{Entry, FETCH_AGAIN, Span, visit_entries};
use super::locate::{ShardList, list_shards};
use super::tensors::{self, Dtype, Tensor};
use super::{Config, Place};
use crate::io::DirectFile;

/// A [`Place`] in twelve bytes; there are six for each of 82,432 experts.
#[derive(Clone, Copy, PartialEq)]
#[repr(C, packed(4))]
struct Slot {
    start: u64,
    shard: u32,
}

const ABSENT: Slot = Slot { start: 0, shard: u32::MAX };

pub struct Shards {
    files: Vec<Arc<DirectFile>>,
    tables: Tables,
    experts_per_layer: usize,
}

struct Tables {
    trunk: HashMap<String, (Tensor, Slot)>,
    /// By layer, then expert.
    experts: Vec<[Slot; 6]>,
}

impl Shards {
    pub fn open(directory: &Path, config: &Config) -> Result<Self> {
        let ShardList { present, missing } = list_shards(directory)?;
        let open = |path: &std::path::PathBuf| {
            let file = DirectFile::open(path).map(Arc::new);
            file.map_err(|error| {
                anyhow!(
                    "cannot open {}: {error}.\nCheck its permissions, its drive and `ulimit -n`.",
                    path.display()
                )
            })
        };
        let files = present.iter().map(open).collect::<Result<Vec<_>>>()?;
        let expected: HashMap<_, _> =
            tensors::trunk(config).map(|tensor| (tensor.name.clone(), tensor)).collect();
        let experts = vec![[ABSENT; 6]; config.num_hidden_layers * config.num_experts];
        let tables = Mutex::new(Tables { trunk: HashMap::new(), experts });
        let scanner =
            Scanner { config, expected, expert_parts: tensors::expert(config, 0, 0), tables };
        let scans: Vec<_> = files
            .par_iter()
            .enumerate()
            .map(|(shard, file)| scanner.scan(shard as u32, file))
            .collect();
        let mut faults = scans.into_iter().filter_map(Result::err);
        if let Some(first) = faults.next() {
            match faults.count() {
                0 => return Err(first),
                more => bail!("{first:#}\nShards with a fault besides this one: {more}."),
            }
        }
        let tables = scanner.tables.into_inner().expect("no holder panics");
        let shards = Self { files, tables, experts_per_layer: config.num_experts };
        shards.check_complete(directory, config, &missing)?;
        Ok(shards)
    }

    /// Shards that hold only vision weights may be missing.
    fn check_complete(&self, directory: &Path, config: &Config, missing: &[String]) -> Result<()> {
        let mut experts = config
            .expert_layers()
            .flat_map(|layer| (0..config.num_experts).map(move |expert| (layer, expert)));
        let absent = tensors::trunk(config)
            .find(|tensor| !self.tables.trunk.contains_key(&tensor.name))
            .or_else(|| {
                experts.find_map(|(layer, expert)| {
                    let part =
                        self.expert_slots(layer, expert).iter().position(|slot| *slot == ABSENT)?;
                    Some(tensors::expert(config, layer, expert)[part].clone())
                })
            });
        let Some(Tensor { name, .. }) = absent else { return Ok(()) };
        let directory = directory.display();
        ensure!(
            !missing.is_empty(),
            "no shard in {directory} has the tensor {name}, which its config.json calls for.\nThe \
             config and the shards must come from the same release; download them again."
        );
        let more = if missing.len() > 8 { ", …" } else { "" };
        bail!(
            "{directory} is missing {} of its {} shards: {}{more}.\nDownload or copy the missing files into it.",
            missing.len(),
            missing.len() + self.files.len(),
            missing[..missing.len().min(8)].join(", ")
        )
    }

    fn expert_slots(&self, layer: usize, expert: usize) -> &[Slot; 6] {
        &self.tables.experts[layer * self.experts_per_layer + expert]
    }

    fn place(&self, slot: Slot) -> Place<'_> {
        Place { file: &self.files[slot.shard as usize], start: slot.start }
    }

    /// `name` is one of [`tensors::trunk`].
    pub fn tensor(&self, name: &str) -> (&Tensor, Place<'_>) {
        let (tensor, slot) = &self.tables.trunk[name];
        (tensor, self.place(*slot))
    }

    pub fn expert(&self, layer: usize, expert: usize) -> [Place<'_>; 6] {
        self.expert_slots(layer, expert).map(|slot| self.place(slot))
    }
}

struct Scanner<'a> {
    config: &'a Config,
    expected: HashMap<String, Tensor>,
    expert_parts: [Tensor; 6],
    tables: Mutex<Tables>,
}

impl Scanner<'_> {
    fn scan(&self, shard: u32, file: &DirectFile) -> Result<()> {
        let (mut trunk, mut experts, mut fault) = (Vec::new(), Vec::new(), Ok(()));
        visit_entries(file, |name, entry, span| {
            let slot = Slot { start: span.start, shard };
            let checked = if let Some((layer, expert, part)) = tensors::parse_expert_name(name) {
                experts.push((layer, expert, part, slot));
                check(name, entry, span, &self.expert_parts[part]).map(drop)
            } else if let Some(expected) = self.expected.get(name) {
                self.check_trunk(entry, span, expected).map(|tensor| trunk.push((tensor, slot)))
            } else if self.is_left_out(name) {
                Err(undescribed(name))
            } else {
                Ok(())
            };
            if fault.is_ok() {
                fault = checked;
            }
        })?;
        fault
            .and_then(|()| self.record(trunk, experts))
            .with_context(|| file.path().display().to_string())
    }

    /// Whether an unexpected tensor shows that the config describes less than the weights are: fewer
    /// layers, or K3.1 without its indexer. Others, such as the vision tower's, are skipped.
    fn is_left_out(&self, name: &str) -> bool {
        let beyond = tensors::parse_layer(name)
            .is_some_and(|(layer, _)| layer >= self.config.num_hidden_layers);
        beyond || (self.config.dsa_config.is_none() && name.contains(".self_attn.indexer."))
    }

    /// Returns the tensor as it is stored.
    fn check_trunk(&self, entry: &Entry, span: Span, expected: &Tensor) -> Result<Tensor> {
        let mut stored = expected.clone();
        if expected.role == tensors::Role::Vector {
            // Vectors are widened anyway, so either float type will do.
            let float =
                [Dtype::F32, Dtype::Bf16].into_iter().find(|dtype| dtype.name() == entry.dtype);
            stored.dtype = float.unwrap_or(expected.dtype);
        }
        let heads = self.config.linear_attn_config.num_heads;
        if expected.name.ends_with("A_log") && entry.shape == [heads] {
            stored.shape = vec![heads];
        }
        check(&expected.name, entry, span, &stored).map(|()| stored)
    }

    fn record(
        &self,
        trunk: Vec<(Tensor, Slot)>,
        experts: Vec<(usize, usize, usize, Slot)>,
    ) -> Result<()> {
        let twice = |what: String| {
            anyhow!(
                "{what} is stored twice, so a shard is under the wrong name.\nDownload the shards again."
            )
        };
        let mut tables = self.tables.lock().expect("no holder panics");
        for (tensor, slot) in trunk {
            if let Some((tensor, _)) = tables.trunk.insert(tensor.name.clone(), (tensor, slot)) {
                return Err(twice(tensor.name));
            }
        }
        for (layer, expert, part, slot) in experts {
            let described =
                self.config.expert_layers().contains(&layer) && expert < self.config.num_experts;
            ensure!(described, undescribed(&format!("expert {expert} of layer {layer}")));
            let place = &mut tables.experts[layer * self.config.num_experts + expert][part];
            ensure!(
                std::mem::replace(place, slot) == ABSENT,
                twice(format!("expert {expert} of layer {layer}"))
            );
        }
        Ok(())
    }
}

fn check(name: &str, entry: &Entry, span: Span, expected: &Tensor) -> Result<()> {
    ensure!(
        entry.shape == expected.shape && entry.dtype == expected.dtype.name(),
        "{name} has type {} and shape {:?}, but config.json calls for {} {:?}.\nThe config and the \
         shards must come from the same release, unconverted; download them again.",
        entry.dtype,
        entry.shape,
        expected.dtype.name(),
        expected.shape
    );
    ensure!(
        span.bytes == expected.bytes() as u64,
        "its header is damaged: {name} takes {} bytes, not the {} of its shape.\n{FETCH_AGAIN}",
        span.bytes,
        expected.bytes()
    );
    Ok(())
}

/// Running without such weights would cut the model.
fn undescribed(what: &str) -> anyhow::Error {
    anyhow!(
        "it holds {what}, which config.json does not describe.\nUse the config.json that came with these weights."
    )
}
