//! The vision tower and its projector, which turn a picture into embeddings. They are exact at any `--spine`.

mod cost;
mod encoding;
mod positions;
#[cfg(test)]
mod tests;

use anyhow::Result;
use rayon::prelude::*;

use crate::checkpoint::vision::tensors::{PROJECTOR, TOWER, block_prefix};
use crate::checkpoint::vision::{PATCH_VALUES, VisionConfig};
use crate::compute::{BLOCK, Kernels, Matrix, PatchHeads, Precision, VisionOps, bf16_to_f32};
pub use cost::{TowerCost, embedding_bytes, tower_bytes};
pub use encoding::Encoding;

/// PyTorch's default, since no config states one.
const EPSILON: f32 = f32::EPSILON;
/// A patch is filled up with zeros to whole blocks.
const PATCH_COLUMNS: usize = PATCH_VALUES.next_multiple_of(BLOCK);

pub struct Tower<D: VisionOps> {
    config: VisionConfig,
    patch_projection: D::Matrix,
    /// `[row][column][channel]`
    position_table: Vec<f32>,
    blocks: Vec<Block<D>>,
    final_norm: D::Vector,
    projector: [D::Matrix; 2],
    post_norm: D::Vector,
}

struct Block<D: VisionOps> {
    attention_norm: D::Vector,
    qkv: [D::Matrix; 3],
    output: D::Matrix,
    mlp_norm: D::Vector,
    mlp: [D::Matrix; 2],
}

/// Gives a tensor's finite BF16 values by its full name.
type Read<'a> = &'a dyn Fn(&str) -> Result<Vec<u8>>;

struct Weights<'a, D> {
    d: &'a D,
    read: Read<'a>,
    prefix: String,
}

impl<D: VisionOps> Weights<'_, D> {
    fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        (self.read)(&format!("{}{name}.weight", self.prefix))
    }

    fn floats(&self, name: &str) -> Result<Vec<f32>> {
        Ok(self.bytes(name)?.as_chunks().0.iter().copied().map(bf16_to_f32).collect())
    }

    fn vector(&self, name: &str) -> Result<D::Vector> {
        Ok(self.d.vector(self.floats(name)?))
    }

    fn matrix(&self, name: &str, columns: usize) -> Result<D::Matrix> {
        self.pack(&self.bytes(name)?, columns)
    }

    fn pack(&self, bf16: &[u8], columns: usize) -> Result<D::Matrix> {
        let mut matrix = Matrix::zeros(Precision::Bf16, bf16.len() / 2 / columns, columns)?;
        assert!(matrix.fill(Kernels::fastest(), bf16), "the reader has checked the values");
        Ok(self.d.matrix(matrix))
    }
}

impl<D: VisionOps> Tower<D> {
    pub fn load(d: &D, config: &VisionConfig, read: Read) -> Result<Self> {
        let within = |prefix: &str| Weights { d, read, prefix: prefix.into() };
        let tower = within(TOWER);
        let projector = within(PROJECTOR);
        let mut patch_rows = Vec::new();
        for row in tower.bytes("patch_embed.proj")?.chunks(2 * PATCH_VALUES) {
            patch_rows.extend(row);
            patch_rows.extend([0; 2 * (PATCH_COLUMNS - PATCH_VALUES)]);
        }
        let block = |index| Block::load(&within(&block_prefix(index)), config);
        let joined = config.joined_size();
        Ok(Self {
            config: config.clone(),
            patch_projection: tower.pack(&patch_rows, PATCH_COLUMNS)?,
            position_table: tower.floats("patch_embed.pos_emb")?,
            blocks: (0..config.vt_num_hidden_layers).map(block).collect::<Result<_>>()?,
            final_norm: tower.vector("encoder.final_layernorm")?,
            projector: [projector.matrix("proj.0", joined)?, projector.matrix("proj.2", joined)?],
            post_norm: projector.vector("post_norm")?,
        })
    }

    /// Appends the embeddings of a tile, whose patches are in the order of their tokens. `values` is scratch.
    fn project(
        &self,
        d: &D,
        x: &D::Rows,
        values: &mut Vec<f32>,
        embeddings: &mut Vec<f32>,
    ) -> Result<()> {
        let joined = self.config.joined_size();
        let tokens = d.join(d.rms_norm(x, &self.final_norm, EPSILON), joined);
        values.clear();
        // This is so little work that the host does it for every back end.
        d.download(&d.linear(&self.projector[0], &tokens), |_, row| values.extend(row))?;
        values.par_iter_mut().with_min_len(joined).for_each(|value| *value = gelu_erf(*value));
        let outer = d.linear(&self.projector[1], &d.upload(values, joined));
        let normed = d.rms_norm(&outer, &self.post_norm, self.config.projector_ln_eps);
        d.download(&normed, |_, row| embeddings.extend(row))
    }
}

fn gelu_erf(u: f32) -> f32 {
    0.5 * u * (1.0 + libm::erff(u * std::f32::consts::FRAC_1_SQRT_2))
}

/// Some patches on their way through the tower.
struct Tile<D: VisionOps> {
    x: D::Rows,
    /// The cosine and sine for each pair of a head.
    turns: D::Rows,
}

impl<D: VisionOps> Block<D> {
    fn load(weights: &Weights<D>, config: &VisionConfig) -> Result<Self> {
        let hidden = config.vt_hidden_size;
        let qkv = weights.bytes("wqkv")?;
        let third =
            |index: usize| weights.pack(&qkv[index * qkv.len() / 3..][..qkv.len() / 3], hidden);
        Ok(Self {
            attention_norm: weights.vector("norm0")?,
            qkv: [third(0)?, third(1)?, third(2)?],
            output: weights.matrix("wo", config.qkv_hidden_size)?,
            mlp_norm: weights.vector("norm1")?,
            mlp: [
                weights.matrix("mlp.fc0", hidden)?,
                weights.matrix("mlp.fc1", config.vt_intermediate_size)?,
            ],
        })
    }

    /// Stores the keys and values of tiles that start at patch `first`.
    fn offer(&self, d: &D, tiles: &[Tile<D>], first: usize, heads: &mut PatchHeads<D::Vector>) {
        let offers = d.map_tiles(tiles.iter().collect(), |tile| {
            let x = d.rms_norm(&tile.x, &self.attention_norm, EPSILON);
            let [keys, values] = d.linear_each([&self.qkv[1], &self.qkv[2]], &x);
            [d.rotate(keys, &tile.turns, true), values]
        });
        for ([keys, values], first) in offers.iter().zip((first..).step_by(d.tile_rows())) {
            d.store_heads(heads.borrowed_mut(), first, keys, values);
        }
    }

    /// Once all tiles have made their offer. Queries are made only now, so that they need not be held.
    fn finish(&self, d: &D, tiles: &mut [Tile<D>], heads: &PatchHeads<D::Vector>) {
        let queries = d.map_tiles(tiles.iter().collect(), |tile| {
            let x = d.rms_norm(&tile.x, &self.attention_norm, EPSILON);
            d.rotate(d.linear(&self.qkv[0], &x), &tile.turns, true)
        });
        let attended = d.attend_all(&Vec::from_iter(&queries), heads.borrowed());
        d.map_tiles(tiles.iter_mut().zip(attended).collect(), |(Tile { x, .. }, attended)| {
            d.add(x, &d.linear(&self.output, &attended));
            let inner = d.linear(&self.mlp[0], &d.rms_norm(x, &self.mlp_norm, EPSILON));
            d.add(x, &d.linear(&self.mlp[1], &d.gelu_tanh(inner)));
        });
    }
}
