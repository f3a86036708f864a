//! One picture on its way through the tower. It goes a few tiles at a time, and may be put aside in between.

use std::ops::Range;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::positions::{Place, Turns, add_table};
use super::{PATCH_COLUMNS, Tile, Tower, TowerCost};
use crate::checkpoint::vision::{PATCH_VALUES, TOKEN_PATCHES};
use crate::compute::math::largest_magnitude;
use crate::compute::{PatchHeads, VisionOps, non_finite};
use crate::pictures::{Pixels, Size};

/// Their heads are enough work items for many cores, or for a large card.
const TILES_AT_ONCE: usize = 4;
/// A last tile joins the others, since alone it would leave most of a card idle.
pub(super) const MOST_TILES_AT_ONCE: usize = TILES_AT_ONCE + 1;

/// Every tile goes through a stage before any goes through the next.
enum Stage {
    Embed(Pixels, Turns),
    Offer { block: usize },
    Finish { block: usize },
    Project,
    Done,
}

pub struct Encoding<D: VisionOps> {
    grid: Size,
    stage: Stage,
    /// The tiles that have been through the stage.
    tiles_done: usize,
    tiles: Vec<Tile<D>>,
    heads: PatchHeads<D::Vector>,
    embeddings: Vec<f32>,
    cost: TowerCost,
    multiply_adds_done: f64,
}

impl<D: VisionOps> Encoding<D> {
    pub fn new(tower: &Tower<D>, d: &D, pixels: Pixels) -> Self {
        let config = &tower.config;
        let grid = pixels.size.grid();
        Self {
            grid,
            tiles_done: 0,
            tiles: Vec::new(),
            heads: d.patch_heads(config.vt_num_attention_heads, config.head_dim(), grid.area()),
            embeddings: Vec::with_capacity(pixels.size.tokens() * config.text_hidden_size),
            stage: Stage::Embed(pixels, Turns::new(grid, config.head_dim())),
            cost: TowerCost::of(config),
            multiply_adds_done: 0.0,
        }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.stage, Stage::Done)
    }

    pub fn share_done(&self) -> f64 {
        (self.multiply_adds_done / self.cost.of_tokens(self.grid.area() / TOKEN_PATCHES)).min(1.0)
    }

    /// A row for each token, end to end.
    pub fn into_embeddings(self) -> Vec<f32> {
        assert!(self.is_done());
        self.embeddings
    }

    /// After an error it cannot go on.
    pub fn advance(&mut self, tower: &Tower<D>, d: &D) -> Result<()> {
        let count = self.grid.area().div_ceil(d.tile_rows());
        let left = count - self.tiles_done;
        let at_once = if left <= MOST_TILES_AT_ONCE { left } else { TILES_AT_ONCE };
        let tiles = self.tiles_done..self.tiles_done + at_once;
        d.compute(d.tile_rows(), || self.carry(tower, d, tiles.clone()))?;
        self.tiles_done = tiles.end % count;
        if tiles.end < count {
            return Ok(());
        }
        self.stage = match self.stage {
            Stage::Embed(..) => Stage::Offer { block: 0 },
            Stage::Offer { block } => Stage::Finish { block },
            Stage::Finish { block } if block + 1 < tower.blocks.len() => {
                Stage::Offer { block: block + 1 }
            }
            Stage::Finish { .. } => Stage::Project,
            Stage::Project | Stage::Done => Stage::Done,
        };
        Ok(())
    }

    fn carry(&mut self, tower: &Tower<D>, d: &D, tiles: Range<usize>) -> Result<()> {
        let all_patches = self.grid.area();
        let patches = tiles.start * d.tile_rows()..all_patches.min(tiles.end * d.tile_rows());
        let TowerCost { embed, offer, finish, pair, project, .. } = self.cost;
        let per_patch = match &self.stage {
            Stage::Embed(pixels, turns) => {
                let mut scratch = Vec::new();
                for first in patches.clone().step_by(d.tile_rows()) {
                    let own = first..patches.end.min(first + d.tile_rows());
                    self.tiles.push(embed_tile(tower, d, pixels, turns, own, &mut scratch));
                }
                embed
            }
            Stage::Offer { block } => {
                tower.blocks[*block].offer(d, &self.tiles[tiles], patches.start, &mut self.heads);
                offer
            }
            Stage::Finish { block } => {
                tower.blocks[*block].finish(d, &mut self.tiles[tiles], &self.heads);
                finish + pair * all_patches as f64
            }
            Stage::Project => {
                let first = self.embeddings.len();
                let mut scratch = Vec::new();
                for tile in &self.tiles[tiles] {
                    tower.project(d, &tile.x, &mut scratch, &mut self.embeddings)?;
                }
                let is_finite = largest_magnitude(&self.embeddings[first..]).is_finite();
                ensure!(is_finite, non_finite("embeddings of a picture"));
                project
            }
            Stage::Done => 0.0,
        };
        self.multiply_adds_done += per_patch * patches.len() as f64;
        Ok(())
    }
}

fn embed_tile<D: VisionOps>(
    tower: &Tower<D>,
    d: &D,
    pixels: &Pixels,
    turns: &Turns,
    patches: Range<usize>,
    scratch: &mut Vec<f32>,
) -> Tile<D> {
    let config = &tower.config;
    let grid = pixels.size.grid();
    let mut upload = |width: usize, fill: &(dyn Fn(&mut [f32], Place) + Sync)| {
        scratch.clear();
        scratch.resize(patches.len() * width, 0.0);
        let rows = scratch.par_chunks_mut(width).zip(patches.clone());
        rows.for_each(|(row, patch)| fill(row, Place::of(patch, grid)));
        d.upload(scratch, width)
    };
    let table = &tower.position_table;
    let positions =
        upload(config.vt_hidden_size, &|row, place| add_table(row, table, config, grid, place));
    let inputs = upload(PATCH_COLUMNS, &|row, place| {
        row[..PATCH_VALUES].copy_from_slice(&pixels.patch(place.row, place.column));
    });
    let turns = upload(config.head_dim(), &|row, place| {
        row.iter_mut().zip(turns.at(place)).for_each(|(value, turn)| *value = turn);
    });
    let mut x = d.linear(&tower.patch_projection, &inputs);
    d.add(&mut x, &positions);
    Tile { x, turns }
}
