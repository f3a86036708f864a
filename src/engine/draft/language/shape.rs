//! The config of a Qwen3 or Llama model, and what follows from it.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::TensorFiles;
use crate::compute::Precision;
use crate::engine::draft::parts::{
    FeedForward, MOST_LAYERS, TILE_ROWS, Table, check_sizes, loaded_bytes, table,
};

pub const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

#[derive(Deserialize)]
pub struct Shape {
    pub hidden_size: usize,
    intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub vocab_size: usize,
    pub rms_norm_eps: f32,
    pub rope_theta: f64,
    pub has_head_norms: bool,
    pub head_name: String,
}

impl Shape {
    pub fn new(mut config: Value, files: &TensorFiles) -> Result<Self> {
        let is_plain = |rope: &Value| rope.is_null() || rope["rope_type"] == "default";
        ensure!(
            is_plain(&config["rope_scaling"]) && is_plain(&config["rope_parameters"]),
            "it has a rope_scaling, which is not implemented"
        );
        ensure!(
            config["use_sliding_window"] != true
                && config["hidden_act"].as_str().is_none_or(|name| name == "silu"),
            "it has a sliding window or an activation other than SiLU"
        );
        let heads = config["num_attention_heads"].clone();
        let theta = &config["rope_parameters"]["rope_theta"];
        let head_dim = config["hidden_size"]
            .as_u64()
            .zip(heads.as_u64())
            .and_then(|(hidden, heads)| hidden.checked_div(heads));
        let defaults = [
            ("rope_theta", theta.as_f64().unwrap_or(10_000.0).into()),
            ("head_dim", head_dim.into()),
            ("num_key_value_heads", heads),
        ];
        for (key, value) in defaults {
            if config[key].is_null() {
                config[key] = value;
            }
        }
        config["has_head_norms"] = (config["model_type"] == "qwen3").into();
        let is_tied = config["tie_word_embeddings"] == true
            || (config["tie_word_embeddings"].is_null() && !files.has(HEAD));
        config["head_name"] = if is_tied { EMBEDDING } else { HEAD }.into();

        let shape: Self = serde_json::from_value(config).context("its config cannot be read")?;
        let heads = shape.num_attention_heads;
        let groups = shape.num_key_value_heads;
        check_sizes(
            &[shape.hidden_size, shape.intermediate_size, heads.saturating_mul(shape.head_dim)],
            &[shape.num_hidden_layers, groups, shape.vocab_size],
        )?;
        ensure!(
            shape.num_hidden_layers <= MOST_LAYERS
                && heads.is_multiple_of(groups)
                && shape.head_dim.is_multiple_of(2),
            "its config cannot be right"
        );
        let mut expected = shape.table();
        expected.push((EMBEDDING.into(), vec![shape.vocab_size, shape.hidden_size]));
        files.require(&expected, |name| name == HEAD || name.ends_with("inv_freq"))?;
        Ok(shape)
    }

    /// The width of a position's keys, and of its values.
    pub fn key_width(&self) -> usize {
        self.num_key_value_heads * self.head_dim
    }

    /// What is loaded. The embedding is read row by row.
    fn table(&self) -> Table {
        let hidden = self.hidden_size;
        let queries = self.num_attention_heads * self.head_dim;
        let keys = self.key_width();
        let mut all = table("", &[("model.norm", &[hidden])]);
        all.push((self.head_name.clone(), vec![self.vocab_size, hidden]));
        for prefix in (0..self.num_hidden_layers).map(|layer| format!("model.layers.{layer}.")) {
            all.extend(FeedForward::table(&prefix, hidden, self.intermediate_size));
            all.extend(table(
                &prefix,
                &[
                    ("input_layernorm", &[hidden]),
                    ("self_attn.q_proj", &[queries, hidden]),
                    ("self_attn.k_proj", &[keys, hidden]),
                    ("self_attn.v_proj", &[keys, hidden]),
                    ("self_attn.o_proj", &[hidden, queries]),
                ],
            ));
            if self.has_head_norms {
                all.extend(table(
                    &prefix,
                    &[
                        ("self_attn.q_norm", &[self.head_dim]),
                        ("self_attn.k_norm", &[self.head_dim]),
                    ],
                ));
            }
        }
        all
    }

    /// With a cache of so many positions.
    pub fn bytes(&self, precision: Precision, positions: usize) -> usize {
        let tile = self.vocab_size
            + 3 * self.intermediate_size
            + 8 * self.hidden_size
            + 8 * self.num_attention_heads * self.head_dim;
        let floats = TILE_ROWS * tile + 2 * positions * self.num_hidden_layers * self.key_width();
        loaded_bytes(self.table().iter(), precision) + floats * size_of::<f32>()
    }
}
