//! What a picture takes of arithmetic and of memory.

use super::PATCH_COLUMNS;
use super::encoding::MOST_TILES_AT_ONCE;
use crate::checkpoint::vision::{PATCH_VALUES, TOKEN_PATCHES, VisionConfig, tensors};
use crate::os::ALIGNMENT;

/// Multiply-adds for each patch, by stage.
#[derive(Clone, Copy)]
pub struct TowerCost {
    pub(super) embed: f64,
    pub(super) offer: f64,
    /// Without attention, which takes `pair` for each other patch.
    pub(super) finish: f64,
    pub(super) pair: f64,
    pub(super) project: f64,
    blocks: f64,
}

impl TowerCost {
    pub fn of(config: &VisionConfig) -> Self {
        let hidden = config.vt_hidden_size;
        let qkv = config.qkv_hidden_size;
        Self {
            embed: (hidden * PATCH_VALUES) as f64,
            offer: (2 * hidden * qkv) as f64,
            finish: (2 * hidden * (qkv + config.vt_intermediate_size)) as f64,
            pair: (2 * qkv) as f64,
            project: (hidden * (config.joined_size() + config.text_hidden_size)) as f64,
            blocks: config.vt_num_hidden_layers as f64,
        }
    }

    /// For each token, and for each pair of tokens.
    pub fn by_tokens(&self) -> [f64; 2] {
        let patches = TOKEN_PATCHES as f64;
        let per_patch = self.embed + self.blocks * (self.offer + self.finish) + self.project;
        [patches * per_patch, patches * patches * self.blocks * self.pair]
    }

    pub fn of_tokens(&self, tokens: usize) -> f64 {
        let [per_token, per_pair] = self.by_tokens();
        tokens as f64 * (per_token + per_pair * tokens as f64)
    }
}

pub fn embedding_bytes(config: &VisionConfig, tokens: usize) -> usize {
    tokens * config.text_hidden_size * size_of::<f32>()
}

/// A bound on what the tower holds for a picture of so many `tokens`, its weights included: on the host, and
/// on the device.
pub fn tower_bytes(config: &VisionConfig, tokens: usize, tile_rows: usize) -> [usize; 2] {
    let hidden = config.vt_hidden_size;
    let qkv = config.qkv_hidden_size;
    let sizes =
        Vec::from_iter(tensors::all(config).iter().map(|tensor| tensor.bytes() + ALIGNMENT));
    // One tensor at a time is held as it was read, and as it is copied from there.
    let loading = 2 * sizes.iter().max().unwrap_or(&0);
    let table = 4 * config.init_pos_emb_height * config.init_pos_emb_width * hidden;

    let patches = (TOKEN_PATCHES * tokens).next_multiple_of(tile_rows);
    let lasting = patches * (hidden + config.head_dim() + 2 * qkv);
    let passing = 2 * (PATCH_COLUMNS + config.joined_size() + config.text_hidden_size + 2 * hidden)
        + MOST_TILES_AT_ONCE * (2 * qkv + 2 * hidden + config.vt_intermediate_size);
    let passing_bytes = size_of::<f32>() * tile_rows * passing;
    let on_device = sizes.iter().sum::<usize>() + size_of::<f32>() * lasting + passing_bytes;
    [loading + table + passing_bytes / 2, on_device]
}
