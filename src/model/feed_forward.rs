//! The dense MLP, and the mixture of experts.

use anyhow::Result;

use super::source::Weights;
use crate::experts::Experts;
use crate::kernels::{Assignment, Choice, Device, ExpertWork, Precision, Routing, Situ};

pub struct Mlp<D: Device> {
    gate_proj: D::Matrix,
    up_proj: D::Matrix,
    down_proj: D::Matrix,
    situ: Situ,
}

impl<D: Device> Mlp<D> {
    pub fn new(weights: &Weights<D>) -> Result<Self> {
        Ok(Self {
            gate_proj: weights.matrix("gate_proj")?,
            up_proj: weights.matrix("up_proj")?,
            down_proj: weights.matrix("down_proj")?,
            situ: Situ {
                gate_beta: weights.config.activation_situ_beta,
                up_beta: weights.config.activation_situ_linear_beta,
            },
        })
    }

    pub fn forward(&self, d: &D, x: &D::Rows) -> D::Rows {
        let inner = d.situ(d.linear(&self.gate_proj, x), &d.linear(&self.up_proj, x), self.situ);
        d.linear(&self.down_proj, &inner)
    }
}

pub struct Moe<D: Device> {
    gate: D::Matrix,
    e_score_correction_bias: D::Vector,
    routed_expert_down_proj: D::Matrix,
    routed_expert_norm: D::Vector,
    routed_expert_up_proj: D::Matrix,
    shared_experts: Mlp<D>,
    routing: Routing,
    precision: Precision,
    layer: usize,
    experts: usize,
    latent: usize,
    epsilon: f32,
}

impl<D: Device> Moe<D> {
    pub fn new(weights: &Weights<D>, layer: usize, precision: Precision) -> Result<Self> {
        let config = weights.config;
        Ok(Self {
            gate: weights.matrix("gate")?,
            e_score_correction_bias: weights.vector("gate.e_score_correction_bias")?,
            routed_expert_down_proj: weights.matrix("routed_expert_down_proj")?,
            routed_expert_norm: weights.vector("routed_expert_norm.weight")?,
            routed_expert_up_proj: weights.matrix("routed_expert_up_proj")?,
            shared_experts: Mlp::new(&weights.within("shared_experts"))?,
            routing: Routing {
                top_k: config.num_experts_per_token,
                scaling: config.routed_scaling_factor,
            },
            precision,
            layer,
            experts: config.num_experts,
            latent: config.routed_expert_hidden_size,
            epsilon: config.rms_norm_eps,
        })
    }

    /// Takes all tiles of a pass, so that each expert is read once for all its rows. `input` makes a
    /// tile's input, and the results come one by one; only expert outputs are held for all rows.
    pub fn forward<'a>(
        &'a self,
        d: &'a D,
        tiles: usize,
        input: &dyn Fn(usize) -> D::Rows,
        experts: &mut Experts,
    ) -> Result<impl Iterator<Item = D::Rows> + use<'a, D>> {
        let route = |tile| {
            d.route(
                &d.linear(&self.gate, &input(tile)),
                &self.e_score_correction_bias,
                self.routing,
            )
        };
        let choices = (0..tiles).map(route).collect::<Result<Vec<_>>>()?;
        let assignments = self.assign(&choices);
        let last_row = |(expert, rows): (usize, &Vec<Assignment>)| {
            rows.last().map(|last| (expert, last.tile * d.tile_rows() + last.row))
        };
        let uses: Vec<_> = assignments.iter().enumerate().filter_map(last_row).collect();
        let mut delivery = experts.deliver(self.layer, &uses)?;

        // All that needs no routed expert runs while the reads are in flight.
        let (z, shared): (Vec<_>, Vec<_>) = (0..tiles)
            .map(input)
            .map(|x| {
                (d.linear(&self.routed_expert_down_proj, &x), self.shared_experts.forward(d, &x))
            })
            .unzip();
        let mut outputs: Vec<_> = choices
            .iter()
            .map(|tile| d.zeros(tile.len(), self.routing.top_k * self.latent))
            .collect();
        while let Some(batch) = delivery.next_batch()? {
            let (precision, situ) = (self.precision, self.shared_experts.situ);
            let work = batch.into_iter().map(|(number, expert)| ExpertWork {
                expert,
                rows: &assignments[number],
                precision,
                situ,
            });
            d.apply_experts(&work.collect::<Vec<_>>(), &z, &mut outputs);
        }

        Ok(outputs.into_iter().zip(choices).zip(shared).map(move |((outputs, choices), shared)| {
            let y =
                d.rms_norm(&d.combine(&outputs, &choices), &self.routed_expert_norm, self.epsilon);
            let mut out = d.linear(&self.routed_expert_up_proj, &y);
            d.add(&mut out, &shared);
            out
        }))
    }

    /// For each expert, the rows that chose it.
    fn assign(&self, choices: &[Vec<Vec<Choice>>]) -> Vec<Vec<Assignment>> {
        let mut assignments = vec![Vec::new(); self.experts];
        for (tile, rows) in choices.iter().enumerate() {
            for (row, choices) in rows.iter().enumerate() {
                for (rank, choice) in choices.iter().enumerate() {
                    assignments[choice.expert].push(Assignment { tile, row, rank });
                }
            }
        }
        assignments
    }
}
