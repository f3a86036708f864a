//! A made-up checkpoint as the release's shards.

use std::cmp::Reverse;

use anyhow::Result;
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Map, json};

use super::Output;
use crate::checkpoint::Config;
use crate::checkpoint::tensors::{self, Tensor};
use crate::checkpoint::vision::{self, VisionConfig};

pub(super) fn write(output: &Output) -> Result<()> {
    let config = &output.synth.config;
    let vision = output.synth.vision.as_ref();
    let count = config.num_hidden_layers + 1 + if vision.is_some() { 2 } else { 0 };
    let mut weight_map = Map::new();
    for shard in 0..count {
        let name = shard_name(shard, count);
        let tensors = shard_tensors(config, vision, shard);
        output.write(&name, &header(&tensors)?, &tensors)?;
        weight_map.extend(tensors.into_iter().map(|tensor| (tensor.name, name.clone().into())));
    }
    let index =
        json!({ "metadata": { "total_size": output.synth.bytes() }, "weight_map": weight_map });
    output.write("model.safetensors.index.json", format!("{index:#}").as_bytes(), &[])
}

fn shard_name(shard: usize, count: usize) -> String {
    format!("model-{:05}-of-{count:06}.safetensors", shard + 1)
}

/// A shard for each layer, one for the ends, and two for vision; the widest type first, then by name.
pub fn shard_tensors(config: &Config, vision: Option<&VisionConfig>, shard: usize) -> Vec<Tensor> {
    if let Some(after_text) = shard.checked_sub(config.num_hidden_layers + 1) {
        let mut shards = vision.into_iter().flat_map(vision::tensors::shards);
        return shards.nth(after_text).unwrap_or_default();
    }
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
    tensors.sort_by(|a, b| (Reverse(a.dtype), &a.name).cmp(&(Reverse(b.dtype), &b.name)));
    tensors
}

/// The length and the padded JSON that start a shard. `safetensors::serialize` would need all the
/// shard's tensors in memory.
pub fn header(tensors: &[Tensor]) -> Result<Vec<u8>> {
    let mut entries = Vec::new();
    let mut start = 0;
    for tensor in tensors {
        let end = start + tensor.bytes();
        let info = TensorInfo {
            dtype: tensor.dtype,
            shape: tensor.shape.clone(),
            data_offsets: (start, end),
        };
        entries.push((tensor.name.clone(), info));
        start = end;
    }
    let mut json = serde_json::to_vec(&Metadata::new(None, entries)?)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}
