//! The memory that the model takes, worked out from its config before anything is loaded.

use super::kda;
use crate::checkpoint::Config;
use crate::checkpoint::tensors::{self, Role, Tensor};
use crate::compute::{KernelShape, Precision, SEGMENT_ENTRIES, Widths};

/// The precision at which a tensor is held as a matrix, if it is one.
pub fn matrix_precision(tensor: &Tensor, spine: Precision) -> Option<Precision> {
    match tensor.role {
        Role::Spine => Some(spine),
        Role::Exact => Some(Precision::Bf16),
        Role::Vector | Role::Streamed => None,
    }
}

/// What one of the trunk's tensors takes in memory.
pub fn tensor_bytes(tensor: &Tensor, spine: Precision) -> usize {
    match matrix_precision(tensor, spine) {
        Some(precision) => precision.matrix_bytes(tensor.shape[0], tensor.shape[1]),
        None if tensor.role == Role::Vector => tensor.elements() * size_of::<f32>(),
        None => 0,
    }
}

pub fn trunk_bytes(config: &Config, spine: Precision) -> usize {
    tensors::trunk(config).map(|tensor| tensor_bytes(&tensor, spine)).sum()
}

pub fn kernel_shape(config: &Config) -> KernelShape {
    let matrices = tensors::trunk(config).filter(|tensor| tensor.role == Role::Spine);
    let widest_input =
        matrices.map(|tensor| tensor.shape[1]).fold(config.moe_intermediate_size, usize::max);
    KernelShape {
        head_dim: config.linear_attn_config.head_dim,
        stream_parts: stream_parts(config),
        widest_input,
    }
}

fn stream_parts(config: &Config) -> usize {
    config.num_hidden_layers.div_ceil(config.attn_res_block_size) + 1
}

/// What loading holds for a while beyond the trunk: `kv_b_proj` in f32, read, split and packed.
pub fn loading_bytes(config: &Config) -> usize {
    let elements = config.num_attention_heads
        * (config.qk_nope_head_dim + config.v_head_dim)
        * config.kv_lora_rank;
    3 * elements * size_of::<f32>()
}

/// The widths of a layer's attention entries and of its index keys; 0 where it has none.
pub(super) fn history_widths(config: &Config, layer: usize) -> [usize; 2] {
    let entry =
        if config.is_mla(layer) { config.kv_lora_rank + config.qk_rope_head_dim } else { 0 };
    [entry, config.indexer(layer).map_or(0, |indexer| indexer.index_head_dim)]
}

/// The state of one sequence that has reached `positions`.
pub fn sequence_bytes(config: &Config, positions: usize) -> usize {
    let shape = kda::shape(config);
    let floats = |layer| {
        if !config.is_mla(layer) {
            return shape.heads * shape.state_per_head();
        }
        // The newest part of a history has room to grow.
        (positions + SEGMENT_ENTRIES) * history_widths(config, layer).iter().sum::<usize>()
    };
    (0..config.num_hidden_layers).map(floats).sum::<usize>() * size_of::<f32>()
}

/// What each further position adds to it.
pub fn position_bytes(config: &Config) -> usize {
    sequence_bytes(config, 1) - sequence_bytes(config, 0)
}

/// What a draft holds besides its row: what enters each KDA layer, and its attention entries.
pub fn draft_row_bytes(config: &Config) -> usize {
    let layers = (0..config.num_hidden_layers).filter(|&layer| !config.is_mla(layer)).count();
    layers * config.hidden_size * size_of::<f32>() + position_bytes(config)
}

/// The copies of one layer's state that so many drafts advance. A branch's largest fork comes last and takes
/// over its copy, so they grow with the logarithm.
pub fn draft_copy_bytes(config: &Config, drafts: usize) -> usize {
    let shape = kda::shape(config);
    let copies = drafts.checked_ilog2().map_or(0, |log| 1 + log as usize);
    copies * shape.heads * shape.state_per_head() * size_of::<f32>()
}

/// The part of a sequence's state that does not grow: its KDA states.
pub fn delta_bytes(config: &Config) -> usize {
    sequence_bytes(config, 0) - SEGMENT_ENTRIES * position_bytes(config)
}

/// The tiles that the layers make, each width as often as it is alive at once.
pub fn widths(config: &Config) -> Widths {
    let hidden = config.hidden_size;
    let latent = config.routed_expert_hidden_size;
    let kda = kda::shape(config);
    let heads = config.num_attention_heads;
    let channels = kda.heads * kda.head_dim;
    let values = heads * config.v_head_dim;
    let dense = config.intermediate_size;
    let shared = config.moe_intermediate_size * config.num_shared_experts;
    let entry = config.kv_lora_rank + config.qk_rope_head_dim;
    let query = config.qk_nope_head_dim + config.qk_rope_head_dim;
    let index =
        config.dsa_config.as_ref().map(|indexer| [indexer.index_num_heads, indexer.index_head_dim]);

    let stream = stream_parts(config) * hidden;
    // With pending drafts: their inputs among the others, and the outputs without theirs.
    let in_kda = 7 * channels + kda.head_dim + kda.heads + hidden;
    let in_mla =
        3 * entry + 2 * config.q_lora_rank + 2 * heads * (query + config.kv_lora_rank) + 2 * values;
    let in_indexer = index.map_or(0, |[heads, dim]| heads * dim + heads + 2 * dim);
    let in_feed_forward = 2 * (dense + shared + latent) + config.num_experts;
    Widths {
        lasting: stream + hidden + (1 + config.num_experts_per_token) * latent,
        passing: 3 * hidden + in_kda + in_mla + in_indexer + in_feed_forward,
        logits: config.vocab_size,
        quantized: hidden
            + channels
            + kda.head_dim
            + config.q_lora_rank
            + values
            + dense
            + shared
            + latent,
        expert: [latent, config.moe_intermediate_size],
        attention: [[heads, entry]].into_iter().chain(index).collect(),
    }
}
