//! The names and shapes of the vision weights. All are BF16.

use safetensors::Dtype;

use super::{PATCH, VisionConfig};
use crate::checkpoint::tensors::{Role, Tensor};

pub const PROJECTOR: &str = "mm_projector.";
pub const TOWER: &str = "vision_tower.";

pub fn is_for_vision(name: &str) -> bool {
    name.starts_with(PROJECTOR) || name.starts_with(TOWER)
}

pub fn block_prefix(block: usize) -> String {
    format!("{TOWER}encoder.blocks.{block}.")
}

fn tensor(prefix: &str, name: &str, shape: &[usize]) -> Tensor {
    let name = format!("{prefix}{name}.weight");
    Tensor { name, dtype: Dtype::BF16, shape: shape.to_vec(), role: Role::Exact }
}

/// The tensors of the release's last two shards, each in its order.
pub fn shards(config: &VisionConfig) -> [Vec<Tensor>; 2] {
    [projector(config), tower(config)].map(|mut tensors| {
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        tensors
    })
}

pub fn all(config: &VisionConfig) -> Vec<Tensor> {
    shards(config).concat()
}

fn projector(config: &VisionConfig) -> Vec<Tensor> {
    let joined = config.joined_size();
    vec![
        tensor(PROJECTOR, "proj.0", &[joined, joined]),
        tensor(PROJECTOR, "proj.2", &[config.text_hidden_size, joined]),
        tensor(PROJECTOR, "post_norm", &[config.text_hidden_size]),
    ]
}

fn tower(config: &VisionConfig) -> Vec<Tensor> {
    let hidden = config.vt_hidden_size;
    let inner = config.vt_intermediate_size;
    let qkv = config.qkv_hidden_size;
    let table = [config.init_pos_emb_height, config.init_pos_emb_width, hidden];
    let mut tensors = vec![
        tensor(TOWER, "patch_embed.proj", &[hidden, 3, PATCH, PATCH]),
        tensor(TOWER, "patch_embed.pos_emb", &table),
        tensor(TOWER, "encoder.final_layernorm", &[hidden]),
    ];
    for block in (0..config.vt_num_hidden_layers).map(block_prefix) {
        tensors.extend([
            tensor(&block, "norm0", &[hidden]),
            tensor(&block, "wqkv", &[3 * qkv, hidden]),
            tensor(&block, "wo", &[hidden, qkv]),
            tensor(&block, "norm1", &[hidden]),
            tensor(&block, "mlp.fc0", &[inner, hidden]),
            tensor(&block, "mlp.fc1", &[hidden, inner]),
        ]);
    }
    tensors
}
