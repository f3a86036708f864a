//! The sizes of the vision tower, and the settings by which a picture becomes patches.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::compute::BLOCK;

pub const PREPROCESSOR: &str = "preprocessor_config.json";
/// The side of a patch, in pixels.
pub const PATCH: usize = 14;
/// A patch's pixels in all three channels.
pub const PATCH_VALUES: usize = 3 * PATCH * PATCH;
/// A token joins two patches by two.
pub const TOKEN_PATCHES: usize = 4;
/// Far above any real size, and low enough that products of sizes cannot overflow.
const LARGEST_SIZE: usize = 1 << 16;

/// `vision_config`, under the checkpoint's own names.
#[derive(Clone, Debug, Deserialize)]
pub struct VisionConfig {
    pub vt_num_hidden_layers: usize,
    pub vt_hidden_size: usize,
    pub vt_intermediate_size: usize,
    pub vt_num_attention_heads: usize,
    pub qkv_hidden_size: usize,
    pub init_pos_emb_height: usize,
    pub init_pos_emb_width: usize,
    pub text_hidden_size: usize,
    pub projector_ln_eps: f32,
}

impl VisionConfig {
    /// `document` is a whole `config.json`.
    pub fn from_document(document: &Value) -> Result<Self> {
        let vision = document.get("vision_config").context("it has no vision_config")?;
        let released = json!({
            "activation_func": "gelu_pytorch_tanh",
            "attn_bias": false,
            "linear_bias": false,
            "merge_kernel_size": [2, 2],
            "merge_type": "sd2_tpool",
            "mlp_type": "mlp2",
            "mm_hidden_size": vision["vt_hidden_size"],
            "mm_projector_type": "patchmergerv2",
            "norm_type": "rmsnorm",
            "patch_embed_proj_bias": false,
            "patch_size": PATCH,
            "pos_emb_interpolation_mode": "bilinear",
            "pos_emb_type": "divided_fixed",
            "projector_hidden_act": "gelu",
            "text_hidden_size": document["text_config"]["hidden_size"],
        });
        refuse_differences(vision, &released)?;
        let config: Self = serde_path_to_error::deserialize(vision).context("vision_config")?;
        config.check_sizes()?;
        Ok(config)
    }

    fn check_sizes(&self) -> Result<()> {
        let heads = self.vt_num_attention_heads;
        let sizes = [
            ("vt_num_hidden_layers", self.vt_num_hidden_layers, 1),
            ("vt_num_attention_heads", heads, 1),
            ("init_pos_emb_height", self.init_pos_emb_height, 1),
            ("init_pos_emb_width", self.init_pos_emb_width, 1),
            ("vt_hidden_size", self.vt_hidden_size, BLOCK),
            ("vt_intermediate_size", self.vt_intermediate_size, BLOCK),
            ("qkv_hidden_size", self.qkv_hidden_size, BLOCK),
            // The column and the row each turn half of a head's pairs.
            ("qkv_hidden_size", self.qkv_hidden_size, heads.saturating_mul(4)),
        ];
        for (name, size, step) in sizes {
            ensure!(
                (1..=LARGEST_SIZE).contains(&size),
                "{name} is {size}; expected 1 to {LARGEST_SIZE}"
            );
            ensure!(size.is_multiple_of(step), "{name} is {size}, which is no multiple of {step}");
        }
        ensure!(self.projector_ln_eps > 0.0, "projector_ln_eps is not positive");
        Ok(())
    }

    /// The width of a token's patches together.
    pub fn joined_size(&self) -> usize {
        TOKEN_PATCHES * self.vt_hidden_size
    }

    pub fn head_dim(&self) -> usize {
        self.qkv_hidden_size / self.vt_num_attention_heads
    }
}

/// How far a picture is shrunk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PatchLimits {
    pub in_all: usize,
    pub on_one_side: usize,
}

impl PatchLimits {
    /// `settings` are a `media_proc_cfg`. Absent ones are taken to be as released.
    pub fn from_settings(settings: &Value) -> Result<Self> {
        let mut released = released_settings();
        let mut limit = |name: &str| {
            let usual = released.as_object_mut().and_then(|all| all.shift_remove(name));
            let limit = settings.get(name).or(usual.as_ref()).and_then(Value::as_u64);
            let limit = limit.filter(|limit| (1..=1 << 24).contains(limit));
            limit.with_context(|| format!("{name} is not a whole number from 1 to {}", 1 << 24))
        };
        let in_all = limit("in_patch_limit")? as usize;
        let on_one_side = limit("patch_limit_on_one_side")? as usize;
        refuse_differences(settings, &released)?;
        Ok(Self { in_all, on_one_side })
    }
}

/// The release's `media_proc_cfg`, without the keys for video.
pub fn released_settings() -> Value {
    json!({
        "in_patch_limit": 65_536,
        "patch_limit_on_one_side": 512,
        "patch_size": PATCH,
        "merge_kernel_size": 2,
        "fixed_output_tokens": null,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "transparent_bg_config": {
            "pattern": "chessboard",
            "chessboard_square_size": 8,
            "chessboard_square_on_top_left": true,
            "chessboard_white_value": 255,
            "chessboard_gray_value": 180,
        },
        "transparent_bg_fill_stage": "after_resize",
    })
}

/// These settings select other equations than ours.
fn refuse_differences(found: &Value, released: &Value) -> Result<()> {
    for (name, expected) in released.as_object().into_iter().flatten() {
        if let Some(value) = found.get(name).filter(|value| *value != expected) {
            bail!("{name} is {value}, and only {expected} is supported");
        }
    }
    Ok(())
}
