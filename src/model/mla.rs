//! Latent attention in its folded form, and K3.1's indexer.
//!
//! `kv_b_proj` would expand each position's latent into keys and values. Applied to the query and
//! to the output instead, it lets a position keep only its latent and its shared key.

use anyhow::Result;

use super::sequence::Runs;
use super::source::{Weights, transposed};
use super::spine::{Slot, Spine};
use crate::checkpoint::IndexerConfig;
use crate::compute::{Device, IndexQueries, Past, Queries};

/// The two inner norms do not use the config's epsilon.
const LATENT_EPSILON: f32 = 1e-6;

pub struct Mla<D: Device> {
    q_a_proj: Slot,
    q_a_layernorm: D::Vector,
    q_b_proj: Slot,
    kv_a_proj_with_mqa: Slot,
    kv_a_layernorm: D::Vector,
    /// The key rows of `kv_b_proj`, transposed within each head.
    query_to_latent: D::Matrix,
    /// The value rows of `kv_b_proj`.
    latent_to_value: D::Matrix,
    g_proj: Slot,
    o_proj: Slot,
    indexer: Option<Indexer<D>>,
    heads: usize,
    latent: usize,
    key: usize,
    shared: usize,
}

/// What a tile's rows give without any sequence's state.
pub struct Prepared<D: Device> {
    /// Each row's latent, and its shared key.
    entry: [D::Rows; 2],
    latent_queries: D::Rows,
    shared_queries: D::Rows,
    /// The indexer's keys, and its queries with the weights of their heads.
    index: Option<(D::Rows, [D::Rows; 2])>,
    gate: D::Rows,
}

impl<D: Device> Mla<D> {
    pub fn new(weights: &Weights<D>, layer: usize) -> Result<Self> {
        let config = weights.config;
        let latent = config.kv_lora_rank;
        let key = config.qk_nope_head_dim;
        let kv_b_proj = weights.floats("kv_b_proj.weight", None)?;
        let heads = || {
            kv_b_proj
                .chunks_exact((key + config.v_head_dim) * latent)
                .map(|head| head.split_at(key * latent))
        };
        let pack = |values: Vec<f32>, columns| {
            weights.source.pack_exact(&values, columns).map(|packed| weights.device.matrix(packed))
        };
        Ok(Self {
            query_to_latent: pack(
                heads().flat_map(|(keys, _)| transposed(keys, latent)).collect(),
                key,
            )?,
            latent_to_value: pack(
                heads().flat_map(|(_, values)| values).copied().collect(),
                latent,
            )?,
            q_a_proj: weights.slot("q_a_proj"),
            q_a_layernorm: weights.vector("q_a_layernorm.weight")?,
            q_b_proj: weights.slot("q_b_proj"),
            kv_a_proj_with_mqa: weights.slot("kv_a_proj_with_mqa"),
            kv_a_layernorm: weights.vector("kv_a_layernorm.weight")?,
            g_proj: weights.slot("g_proj"),
            o_proj: weights.slot("o_proj"),
            indexer: config
                .indexer(layer)
                .map(|indexer| Indexer::new(&weights.within("indexer"), indexer))
                .transpose()?,
            heads: config.num_attention_heads,
            latent,
            key,
            shared: config.qk_rope_head_dim,
        })
    }

    pub fn prepare(&self, d: &D, w: &Spine<D>, x: &D::Rows) -> Prepared<D> {
        let entry = self.latent + self.shared;
        let query = self.key + self.shared;
        let [z, u, gate] = d.linear_each(
            [self.kv_a_proj_with_mqa, self.q_a_proj, self.g_proj].map(|slot| &w[slot]),
            x,
        );
        let c =
            d.rms_norm(&d.slice(&z, entry, 0..self.latent), &self.kv_a_layernorm, LATENT_EPSILON);
        // The config calls this part "rope", but nothing is rotated.
        let r = d.slice(&z, entry, self.latent..entry);
        let u = d.rms_norm(&u, &self.q_a_layernorm, LATENT_EPSILON);
        let q = d.linear(&w[self.q_b_proj], &u);
        let of_keys = d.slice(&q, query, 0..self.key);
        Prepared {
            entry: [c, r],
            latent_queries: d.linear_by_head(&self.query_to_latent, &of_keys, self.heads),
            shared_queries: d.slice(&q, query, self.key..query),
            index: self
                .indexer
                .as_ref()
                .map(|indexer| (indexer.keys(d, x), indexer.queries(d, x, &u))),
            gate,
        }
    }

    pub fn finish(&self, d: &D, w: &Spine<D>, prepared: Prepared<D>, mut runs: Runs<D>) -> D::Rows {
        let Prepared { entry, latent_queries, shared_queries, index, gate } = &prepared;
        runs.advance(d, |run, state| {
            d.remember(&mut state.entries, &entry.each_ref(), run.rows.clone());
            if let Some((keys, _)) = index {
                d.remember(&mut state.index_keys, &[keys], run.rows.clone());
            }
        });
        let index = index.as_ref().zip(self.indexer.as_ref());
        let queries = Queries {
            heads: self.heads,
            latent: latent_queries,
            shared: shared_queries,
            scale: 1.0 / ((self.key + self.shared) as f32).sqrt(),
            index: index.map(|((_, [queries, head_weights]), indexer)| IndexQueries {
                queries,
                head_weights,
                top_k: indexer.top_k,
            }),
        };
        let pasts = runs.positions().map(|(state, position)| Past {
            entries: &state.entries,
            index_keys: &state.index_keys,
            positions: position + 1,
        });
        let latents = d.attend(&queries, &pasts.collect::<Vec<_>>());
        let o = d.linear_by_head(&self.latent_to_value, &latents, self.heads);
        d.linear(&w[self.o_proj], &d.gate(o, gate))
    }
}

/// Picks the positions that a row attends to, the same for all heads.
struct Indexer<D: Device> {
    wq_b: D::Matrix,
    wk: D::Matrix,
    k_norm_weight: D::Vector,
    k_norm_bias: D::Vector,
    weights_proj: D::Matrix,
    top_k: usize,
    epsilon: f32,
}

impl<D: Device> Indexer<D> {
    fn new(weights: &Weights<D>, config: &IndexerConfig) -> Result<Self> {
        Ok(Self {
            wq_b: weights.matrix("wq_b")?,
            wk: weights.matrix("wk")?,
            k_norm_weight: weights.vector("k_norm.weight")?,
            k_norm_bias: weights.vector("k_norm.bias")?,
            weights_proj: weights.matrix("weights_proj")?,
            top_k: config.index_topk,
            epsilon: weights.config.rms_norm_eps,
        })
    }

    fn keys(&self, d: &D, x: &D::Rows) -> D::Rows {
        d.layer_norm(&d.linear(&self.wk, x), &self.k_norm_weight, &self.k_norm_bias, self.epsilon)
    }

    /// The indexer's queries, and the weights of their heads.
    fn queries(&self, d: &D, x: &D::Rows, u: &D::Rows) -> [D::Rows; 2] {
        [d.linear(&self.wq_b, u), d.linear(&self.weights_proj, x)]
    }
}
