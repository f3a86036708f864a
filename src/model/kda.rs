//! Kimi Delta Attention: a gated delta rule over a state of fixed size.

use anyhow::Result;

use super::kda_rows::KdaRows;
use super::sequence::{LayerState, Role, Runs};
use super::source::{Weights, transposed};
use super::spine::{Slot, Spine};
use crate::checkpoint::Config;
use crate::compute::{DeltaInputs, DeltaShape, DeltaWeights, Device};

pub struct Kda<D: Device> {
    qkv_proj: [Slot; 3],
    f_a_proj: Slot,
    f_b_proj: Slot,
    b_proj: Slot,
    pub(super) rule: DeltaWeights<D::Vector>,
    o_norm: D::Vector,
    g_proj: Slot,
    o_proj: Slot,
    epsilon: f32,
}

/// What a tile's rows give without any sequence's state.
pub struct Prepared<D: Device> {
    x: D::Rows,
    inputs: Option<DeltaInputs<D::Rows>>,
    gate: D::Rows,
}

pub fn shape(config: &Config) -> DeltaShape {
    let kda = &config.linear_attn_config;
    DeltaShape { heads: kda.num_heads, head_dim: kda.head_dim, taps: kda.short_conv_kernel_size }
}

impl<D: Device> Kda<D> {
    pub fn new(weights: &Weights<D>) -> Result<Self> {
        let shape = shape(weights.config);
        let convolution = |input: &str| -> Result<D::Vector> {
            let by_channel = weights.floats(&format!("{input}_conv1d.weight"), None)?;
            Ok(weights.device.vector(transposed(&by_channel, shape.taps).collect()))
        };
        Ok(Self {
            qkv_proj: [weights.slot("q_proj"), weights.slot("k_proj"), weights.slot("v_proj")],
            f_a_proj: weights.slot("f_a_proj"),
            f_b_proj: weights.slot("f_b_proj"),
            b_proj: weights.slot("b_proj"),
            rule: DeltaWeights {
                shape,
                convolutions: [convolution("q")?, convolution("k")?, convolution("v")?],
                // `A_log` is stored as wide as a head, but it is per head and the rest is padding.
                a_log: weights.device.vector(weights.floats("A_log", Some(0..shape.heads))?),
                dt_bias: weights.vector("dt_bias")?,
                gate_lower_bound: weights.config.linear_attn_config.gate_lower_bound,
            },
            o_norm: weights.vector("o_norm.weight")?,
            g_proj: weights.slot("g_proj"),
            o_proj: weights.slot("o_proj"),
            epsilon: weights.config.rms_norm_eps,
        })
    }

    /// With `has_pending` drafts, rows are projected later, in the order in which the states take them.
    pub fn prepare(&self, d: &D, w: &Spine<D>, x: D::Rows, has_pending: bool) -> Prepared<D> {
        let inputs = (!has_pending).then(|| self.project(d, w, &x));
        Prepared { inputs, gate: d.linear(&w[self.g_proj], &x), x }
    }

    pub fn finish(&self, d: &D, w: &Spine<D>, prepared: Prepared<D>, mut runs: Runs<D>) -> D::Rows {
        let Prepared { ref x, inputs, gate } = prepared;
        let rule = self.rule.borrowed();
        let project = |x: &D::Rows| self.project(d, w, x);
        let mut rows = KdaRows::new(d, x, inputs, &mut runs, self.channels(), &project);
        runs.advance(d, |run, state| {
            if run.role == Role::Draft {
                d.remember(&mut state.entries, &[x], run.rows.clone());
            }
            let count = std::mem::take(&mut state.pending) + run.rows.len();
            let delta = state.delta.get_or_insert_with(|| d.delta_state(rule.shape));
            rows.take(count, |inputs, rows, o| {
                d.delta_rule(&rule, &inputs.borrowed(), rows, delta, o)
            });
        });
        let o = d.rms_norm(&rows.finish(), &self.o_norm, self.epsilon);
        d.linear(&w[self.o_proj], &d.gate(o, &gate))
    }

    fn channels(&self) -> usize {
        self.rule.shape.heads * self.rule.shape.head_dim
    }

    fn project(&self, d: &D, w: &Spine<D>, x: &D::Rows) -> DeltaInputs<D::Rows> {
        let [q_proj, k_proj, v_proj] = self.qkv_proj;
        let [f_a, beta, q, k, v] = d.linear_each(
            [self.f_a_proj, self.b_proj, q_proj, k_proj, v_proj].map(|slot| &w[slot]),
            x,
        );
        DeltaInputs { qkv: [q, k, v], f: d.linear(&w[self.f_b_proj], &f_a), beta }
    }

    /// Takes in the pending drafts, outside a pass.
    pub(super) fn settle(&self, d: &D, w: &Spine<D>, state: &mut LayerState<D>) {
        let rows = 0..std::mem::take(&mut state.pending);
        let x = d.recall(&std::mem::take(&mut state.entries), rows.clone());
        let inputs = self.project(d, w, &x);
        let delta = state.delta.as_mut().expect("drafts follow a position");
        let mut unused = d.zeros(rows.len(), self.channels());
        d.delta_rule(&self.rule.borrowed(), &inputs.borrowed(), rows, delta, &mut unused);
    }
}
