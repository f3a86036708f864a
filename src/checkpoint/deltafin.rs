//! deltafin's directory: a file for each expert and for each other tensor, without headers.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use rayon::prelude::*;

use super::tensors::{self, Tensor};
use super::{Config, ExpertId, Place, TrunkTable};

pub const META: &str = "k3-meta";
pub const EXPERTS: &str = "k3-experts";
pub const RESIDENT: &str = "k3-resident/tensors";

pub fn expert_file_name(ExpertId { layer, number }: ExpertId) -> String {
    format!("L{layer}-E{number}.bin")
}

pub fn parse_expert_file_name(name: &str) -> Option<ExpertId> {
    let (layer, number) = name.strip_prefix('L')?.strip_suffix(".bin")?.split_once("-E")?;
    let id = ExpertId { layer: layer.parse().ok()?, number: number.parse().ok()? };
    (expert_file_name(id) == name).then_some(id)
}

/// A file's size tells all that the inventory would, and that takes 108 MB.
pub fn open_trunk(root: &Path, config: &Config) -> Result<TrunkTable> {
    const REMEDY: &str = "Run `millrace setup`, which fetches only those";
    let directory = root.join(RESIDENT);
    let entries = fs::read_dir(&directory)
        .map_err(|error| anyhow!("cannot list {}: {error}.\n{REMEDY}.", directory.display()))?;
    for name in entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()) {
        if tensors::is_left_out(config, &name) {
            return Err(tensors::undescribed(&name)).context(directory.display().to_string());
        }
    }
    let find = |expected: Tensor| {
        let path = directory.join(&expected.name);
        let bytes = fs::metadata(&path).map_err(|_| format!("{} is missing", expected.name))?.len();
        let mut forms = tensors::accepted_forms(config, &expected);
        let stored = forms.find(|form| form.bytes() as u64 == bytes).ok_or_else(|| {
            format!("{} has {bytes} bytes and not {}", expected.name, expected.bytes())
        })?;
        Ok((expected.name, (stored, Place { path: path.into(), start: 0 })))
    };
    let found: Vec<Result<_, String>> =
        Vec::from_iter(tensors::trunk(config)).into_par_iter().map(find).collect();
    let faults: Vec<&String> = found.iter().filter_map(|found| found.as_ref().err()).collect();
    if let Some(first) = faults.first() {
        bail!(
            "in {}, {first}. Missing or of the wrong size in all: {} of {} tensors.\n{REMEDY}.",
            directory.display(),
            faults.len(),
            found.len()
        );
    }
    Ok(found.into_iter().flatten().collect())
}
