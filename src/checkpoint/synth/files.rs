//! A made-up checkpoint in deltafin's layout, in which many names may share one file.

use std::collections::HashMap;
use std::fs;

use anyhow::{Result, anyhow};

use super::{Output, Synth, cannot_write};
use crate::checkpoint::deltafin::{EXPERTS, META, RESIDENT, expert_file_name};
use crate::checkpoint::tensors::{self, Role, Tensor};

/// Distinct experts in a linked checkpoint: 11 GB at K3's widths, more than a drive's own cache.
const DISTINCT_EXPERTS: usize = 640;

impl Synth {
    pub(super) fn distinct_experts(&self) -> usize {
        self.config.expert_count().min(if self.linked { DISTINCT_EXPERTS } else { usize::MAX })
    }

    /// The trunk's tensors, in groups that share the file of their first. Only matrices of one name
    /// and shape in different layers do, and never routers.
    pub fn trunk_groups(&self) -> Vec<Vec<Tensor>> {
        let mut groups = Vec::<Vec<Tensor>>::new();
        let mut known = HashMap::new();
        for tensor in tensors::trunk(&self.config) {
            let is_router = tensor.name.ends_with(".gate.weight");
            let links = self.linked && tensor.role != Role::Vector && !is_router;
            let in_layer = tensors::parse_layer(&tensor.name).filter(|_| links);
            let key = (
                in_layer.map_or(&tensor.name[..], |(_, rest)| rest).to_owned(),
                tensor.shape.clone(),
            );
            let group = *known.entry(key).or_insert(groups.len());
            groups.resize_with(groups.len().max(group + 1), Vec::new);
            groups[group].push(tensor);
        }
        groups
    }
}

pub(super) fn write(output: &Output) -> Result<()> {
    let synth = output.synth;
    let config = &output.synth.config;
    for path in [META, RESIDENT, EXPERTS].map(|name| output.directory.join(name)) {
        fs::create_dir_all(&path).map_err(|error| cannot_write(&path, &error))?;
    }
    let link = |from: &str, to: &str| {
        let to = output.directory.join(to);
        fs::hard_link(output.directory.join(from), &to).map_err(|error| {
            anyhow!("cannot link {}: {error}.\nChoose a filesystem with hard links.", to.display())
        })
    };
    let resident = |tensor: &Tensor| format!("{RESIDENT}/{}", tensor.name);
    for group in synth.trunk_groups() {
        output.write(&resident(&group[0]), &[], &group[..1])?;
        for tensor in &group[1..] {
            link(&resident(&group[0]), &resident(tensor))?;
        }
    }
    for tensor in synth.vision_tensors() {
        output.write(&resident(&tensor), &[], &[tensor])?;
    }
    let name = |index| format!("{EXPERTS}/{}", expert_file_name(config.expert_at(index)));
    for index in 0..synth.distinct_experts() {
        let id = config.expert_at(index);
        output.write(&name(index), &[], &tensors::expert(config, id.layer, id.number))?;
    }
    for index in synth.distinct_experts()..config.expert_count() {
        link(&name(index % DISTINCT_EXPERTS), &name(index))?;
    }
    Ok(())
}
