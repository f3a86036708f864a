//! `config.json`: every size of the model, and a refusal of what the engine does not compute.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ExpertId;
use crate::compute::BLOCK;

const K3: &str = "KimiK3ForConditionalGeneration";
const K3_1: &str = "KimiK31ForConditionalGeneration";
/// Far above any real size, and low enough that products of sizes cannot overflow.
const LARGEST_WIDTH: usize = 1 << 22;
const LARGEST_COUNT: usize = 1 << 13;
const MOST_EXPERTS: usize = 1 << 20;

/// The text model's values, under the checkpoint's own names.
///
/// The serialised config is part of a model's identity: changing a field changes every identity.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Config {
    pub num_hidden_layers: usize,
    pub hidden_size: usize,
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub attn_res_block_size: usize,
    pub activation_situ_beta: f32,
    pub activation_situ_linear_beta: f32,

    pub linear_attn_config: KdaConfig,
    pub num_attention_heads: usize,
    pub q_lora_rank: usize,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
    pub dsa_config: Option<IndexerConfig>,

    pub first_k_dense_replace: usize,
    pub intermediate_size: usize,
    pub num_experts: usize,
    pub num_experts_per_token: usize,
    pub num_shared_experts: usize,
    pub moe_intermediate_size: usize,
    pub routed_expert_hidden_size: usize,
    pub routed_scaling_factor: f32,
}

/// The config of Kimi Delta Attention. Its lists count layers from 1.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct KdaConfig {
    pub full_attn_layers: Vec<usize>,
    pub kda_layers: Vec<usize>,
    pub num_heads: usize,
    pub head_dim: usize,
    pub short_conv_kernel_size: usize,
    pub gate_lower_bound: f32,
}

/// The config of the sparse attention's indexer. Its list counts layers from 1.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct IndexerConfig {
    pub dsa_layers: Vec<usize>,
    pub index_topk: usize,
    pub index_num_heads: usize,
    pub index_head_dim: usize,
}

impl Config {
    /// Checks the whole document, which `path` names in errors.
    pub fn from_document(document: &Value, path: &Path) -> Result<Self> {
        Self::parse(document).map_err(|error| {
            anyhow::anyhow!(
                "{}: {error:#}.\nmillrace runs Kimi K3 and K3.1 as Moonshot released them. Use the \
                 config.json that came with the weights, or point --model-root at such a model.",
                path.display()
            )
        })
    }

    fn parse(document: &Value) -> Result<Self> {
        let architecture =
            document["architectures"][0].as_str().context("it names no architecture")?;
        ensure!(
            [K3, K3_1].contains(&architecture),
            "unknown architecture {architecture}; expected {K3} or {K3_1}"
        );
        let text = document.get("text_config").context("it has no text_config")?;
        refuse_other_variants(text)?;
        let config: Self = serde_path_to_error::deserialize(text).context("in text_config")?;
        ensure!(
            architecture == K3 || config.dsa_config.is_some(),
            "{K3_1} needs a dsa_config, and there is none"
        );
        config.check_sizes()?;
        config.check_layers()?;
        Ok(config)
    }

    fn check_sizes(&self) -> Result<()> {
        let kda = &self.linear_attn_config;
        let indexer = self.dsa_config.as_ref();
        let widths = [
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("moe_intermediate_size", self.moe_intermediate_size),
            ("routed_expert_hidden_size", self.routed_expert_hidden_size),
            ("q_lora_rank", self.q_lora_rank),
            ("kv_lora_rank", self.kv_lora_rank),
            ("qk_nope_head_dim", self.qk_nope_head_dim),
            ("v_head_dim", self.v_head_dim),
            ("head_dim", kda.head_dim),
        ];
        for (name, width) in widths {
            ensure!(
                width.is_multiple_of(BLOCK),
                "{name} is {width}, which is no multiple of {BLOCK}"
            );
        }
        let lengths = [
            ("vocab_size", self.vocab_size),
            ("index_topk", indexer.map_or(1, |indexer| indexer.index_topk)),
        ];
        let counts = [
            ("num_hidden_layers", self.num_hidden_layers),
            ("attn_res_block_size", self.attn_res_block_size),
            ("num_attention_heads", self.num_attention_heads),
            ("qk_rope_head_dim", self.qk_rope_head_dim),
            ("num_heads", kda.num_heads),
            ("short_conv_kernel_size", kda.short_conv_kernel_size),
            ("num_experts", self.num_experts),
            ("num_shared_experts", self.num_shared_experts),
            ("index_num_heads", indexer.map_or(1, |indexer| indexer.index_num_heads)),
            ("index_head_dim", indexer.map_or(1, |indexer| indexer.index_head_dim)),
        ];
        let within = |sizes: &[(&str, usize)], most: usize| -> Result<()> {
            match sizes.iter().find(|(_, size)| !(1..=most).contains(size)) {
                Some((name, size)) => bail!("{name} is {size}; expected 1 to {most}"),
                None => Ok(()),
            }
        };
        within(&widths, LARGEST_WIDTH)?;
        within(&lengths, LARGEST_WIDTH)?;
        within(&counts, LARGEST_COUNT)?;
        within(&[("max_position_embeddings", self.max_position_embeddings)], u32::MAX as usize)?;
        within(&[("num_experts_per_token", self.num_experts_per_token)], self.num_experts)?;
        within(
            &[("layers times experts", self.num_hidden_layers * self.num_experts)],
            MOST_EXPERTS,
        )?;
        let positive = [
            ("rms_norm_eps", self.rms_norm_eps),
            ("activation_situ_beta", self.activation_situ_beta),
            ("activation_situ_linear_beta", self.activation_situ_linear_beta),
            ("routed_scaling_factor", self.routed_scaling_factor),
            ("minus gate_lower_bound", -kda.gate_lower_bound),
        ];
        for (name, value) in positive {
            ensure!(
                value > 0.0 && value.is_finite(),
                "{name} is {value}; expected a positive number"
            );
        }
        Ok(())
    }

    fn check_layers(&self) -> Result<()> {
        let KdaConfig { full_attn_layers, kda_layers, .. } = &self.linear_attn_config;
        let mut listed = [&full_attn_layers[..], kda_layers].concat();
        listed.sort_unstable();
        ensure!(
            listed.into_iter().eq(1..=self.num_hidden_layers),
            "full_attn_layers and kda_layers do not list each of the layers 1 to {} once",
            self.num_hidden_layers
        );
        let mut indexed = self.dsa_config.iter().flat_map(|indexer| &indexer.dsa_layers);
        ensure!(
            indexed.all(|layer| full_attn_layers.contains(layer)),
            "dsa_layers lists a layer that full_attn_layers does not"
        );
        Ok(())
    }

    /// Layers count from 0 here, as in tensor names.
    pub fn is_mla(&self, layer: usize) -> bool {
        self.linear_attn_config.full_attn_layers.contains(&(layer + 1))
    }

    pub fn indexer(&self, layer: usize) -> Option<&IndexerConfig> {
        self.dsa_config.as_ref().filter(|indexer| indexer.dsa_layers.contains(&(layer + 1)))
    }

    pub fn expert_layers(&self) -> std::ops::Range<usize> {
        self.first_k_dense_replace.min(self.num_hidden_layers)..self.num_hidden_layers
    }

    pub fn expert_count(&self) -> usize {
        self.expert_layers().len() * self.num_experts
    }

    pub fn has_expert(&self, id: ExpertId) -> bool {
        self.expert_layers().contains(&id.layer) && id.number < self.num_experts
    }

    /// An expert's place in tables over all of them: by layer, then by number.
    pub fn expert_index(&self, id: ExpertId) -> usize {
        (id.layer - self.first_k_dense_replace) * self.num_experts + id.number
    }

    pub fn expert_at(&self, index: usize) -> ExpertId {
        let layer = self.first_k_dense_replace + index / self.num_experts;
        ExpertId { layer, number: index % self.num_experts }
    }
}

/// Settings that select other equations than ours. Absent ones are taken to be as released.
fn refuse_other_variants(text: &Value) -> Result<()> {
    let released = [
        ("/hidden_act", json!("situ")),
        ("/tie_word_embeddings", json!(false)),
        ("/mla_use_nope", json!(true)),
        ("/mla_use_output_gate", json!(true)),
        ("/num_key_value_heads", text["num_attention_heads"].clone()),
        ("/linear_attn_config/use_full_rank_gate", json!(true)),
        ("/latent_moe_use_norm", json!(true)),
        ("/moe_layer_freq", json!(1)),
        ("/moe_renormalize", json!(true)),
        ("/moe_router_activation_func", json!("sigmoid")),
        ("/num_expert_group", json!(1)),
        ("/topk_method", json!("noaux_tc")),
        ("/quantization_config/format", json!("mxfp4-pack-quantized")),
        ("/quantization_config/config_groups/group_0/weights/group_size", json!(BLOCK)),
        ("/dsa_config/index_k_norm_type", json!("layernorm")),
        ("/dsa_config/index_rope_dim", json!(0)),
        ("/dsa_config/index_topk_freq", json!(1)),
    ];
    for (pointer, expected) in released {
        if let Some(found) = text.pointer(pointer).filter(|found| **found != expected) {
            bail!(
                "{} is {found}, and only {expected} is supported",
                pointer[1..].replace('/', ".")
            );
        }
    }
    Ok(())
}
