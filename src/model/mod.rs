//! Kimi K3's equations, written once for every device.

#![forbid(unsafe_code)]

mod attention;
mod draft_cache;
mod expert_source;
mod feed_forward;
pub mod footprint;
mod kda;
mod kda_rows;
mod mla;
mod pass;
mod residual;
pub mod script;
mod sequence;
mod snapshot;
mod source;
mod spine;
pub mod vision;

use std::sync::Arc;

use anyhow::Result;

use crate::checkpoint::{Config, tensors};
use crate::compute::{Device, Precision};
use attention::Attention;
pub use draft_cache::DraftCache;
pub use expert_source::{Demand, ExpertDelivery, ExpertSource};
use feed_forward::{Mlp, Moe};
use kda::Kda;
use mla::Mla;
pub use pass::{Accepted, Embedded, Extension, Pass, Start};
use residual::Tap;
pub use sequence::{Role, Sequence};
use source::Weights;
pub use source::{Source, transposed};
pub use spine::{Spine, spine_tensors};

pub struct Model<D: Device> {
    config: Config,
    layers: Vec<Layer<D>>,
    output: Tap<D>,
    lm_head: D::Matrix,
    pub script: Option<Arc<script::Script>>,
}

struct Layer<D: Device> {
    attention_input: Tap<D>,
    attention: Attention<D>,
    feed_forward_input: Tap<D>,
    feed_forward: FeedForward<D>,
}

enum FeedForward<D: Device> {
    Dense(Mlp),
    Experts(Moe<D>),
}

impl<D: Device> Model<D> {
    pub fn load(
        device: &D,
        config: &Config,
        precision: Precision,
        source: &dyn Source,
    ) -> Result<Self> {
        let slots =
            &spine_tensors(config).into_iter().map(|(_, tensor)| tensor.name).zip(0..).collect();
        let weights =
            |layer| Weights { device, config, source, slots, prefix: tensors::prefix(layer) };
        let layer = |index| Layer::new(&weights(Some(index)), index, precision);
        Ok(Self {
            config: config.clone(),
            layers: (0..config.num_hidden_layers).map(layer).collect::<Result<_>>()?,
            output: Tap::new(&weights(None), "output_attn_res", "norm")?,
            lm_head: device.matrix(source.matrix(tensors::HEAD)?),
            script: None,
        })
    }

    pub fn head(&self) -> &D::Matrix {
        &self.lm_head
    }

    pub fn new_sequence(&self) -> Sequence<D> {
        Sequence::new(&self.config)
    }

    /// Lets a KDA layer's state take in the accepted drafts that it has pending. The next pass would do so
    /// on its way; this is for a sequence that is to be saved instead.
    pub fn settle(&self, d: &D, w: &Spine<D>, layer: usize, sequence: &mut Sequence<D>) {
        if let Attention::Kda(kda) = &self.layers[layer].attention {
            let state = &mut sequence.layers[layer];
            d.compute(state.pending, || kda.settle(d, w, state));
        }
    }
}

impl<D: Device> Layer<D> {
    fn new(weights: &Weights<D>, index: usize, precision: Precision) -> Result<Self> {
        let attention = if weights.config.is_mla(index) {
            Attention::Mla(Mla::new(&weights.within("self_attn"), index)?)
        } else {
            Attention::Kda(Kda::new(&weights.within("self_attn"))?)
        };
        let feed_forward = if weights.config.expert_layers().contains(&index) {
            FeedForward::Experts(Moe::new(&weights.within("block_sparse_moe"), index, precision)?)
        } else {
            FeedForward::Dense(Mlp::new(&weights.within("mlp")))
        };
        Ok(Self {
            attention_input: Tap::new(weights, "self_attention_res", "input_layernorm")?,
            attention,
            feed_forward_input: Tap::new(weights, "mlp_res", "post_attention_layernorm")?,
            feed_forward,
        })
    }
}
