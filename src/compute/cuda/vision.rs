//! The vision tower's own operations.

use super::driver::arguments;
use super::{Card, Memory, Rows, TILE_ROWS};
use crate::compute::{PatchHeads, VisionOps};

/// What a thread block takes, as in `source/vision.cuh`.
const BLOCK_QUERIES: usize = 128;
const BLOCK_CHANNELS: usize = 128;

impl VisionOps for Card {
    fn map_tiles<T: Send, R: Send>(&self, tiles: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
        tiles.into_iter().map(work).collect()
    }

    fn gelu_tanh(&self, mut x: Rows) -> Rows {
        let count = x.values();
        self.driver.launch_over("gelu_tanh", count, arguments![x.row_mut(0), count]);
        x
    }

    fn join(&self, x: Rows, width: usize) -> Rows {
        Rows::new(x.memory, width)
    }

    fn patch_heads(&self, heads: usize, head_dim: usize, patches: usize) -> PatchHeads<Memory> {
        let table = || Memory::floats(&self.driver, heads * patches * head_dim);
        PatchHeads { keys: table(), values: table(), head_dim, patches }
    }

    fn store_heads(
        &self,
        heads: PatchHeads<&mut Memory>,
        first: usize,
        keys: &Rows,
        values: &Rows,
    ) {
        let PatchHeads { head_dim, patches, .. } = heads;
        for (table, rows) in [(heads.keys, keys), (heads.values, values)] {
            let count = rows.values();
            let start = table.at(first * head_dim);
            let arguments = arguments![&rows.memory, start, rows.width, head_dim, patches, count];
            self.driver.launch_over("store_heads", count, arguments);
        }
    }

    fn attend_all(&self, queries: &[&Rows], heads: PatchHeads<&Memory>) -> Vec<Rows> {
        let PatchHeads { keys, values, head_dim, patches } = heads;
        let outs =
            Vec::from_iter(queries.iter().map(|tile| self.unset_rows(tile.count, tile.width)));
        let mut blocks = Vec::with_capacity(queries.len() * TILE_ROWS / BLOCK_QUERIES);
        for (tile, out) in queries.iter().zip(&outs) {
            for first in (0..tile.count).step_by(BLOCK_QUERIES) {
                let rows = BLOCK_QUERIES.min(tile.count - first);
                blocks.push([tile.row(first), out.row(first), rows as u64]);
            }
        }
        let grid = [blocks.len(), queries[0].width / head_dim, head_dim.div_ceil(BLOCK_CHANNELS)];
        let blocks = Memory::holding(&self.driver, &blocks);
        let arguments = arguments![&blocks, keys, values, head_dim, patches, heads.scale()];
        self.driver.launch("attend_all", grid, 256, arguments);
        outs
    }
}
