//! The CPU back end: it shares each operation out among threads and hands the pieces to a kernel set.

mod attention;
mod delta;
mod drafter;
mod experts;
mod history;
mod linear;
mod offload;
mod rows;
mod rowwise;
mod scratch;
#[cfg(test)]
mod tests;
mod vision;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::wgpu::Gpu;
use super::{
    Choice, DeltaInputs, DeltaShape, DeltaWeights, Device, ExpertWork, Kernels, Matrix, Past,
    Precision, Queries, Router, RowOf, Situ, Widths,
};
pub use history::History;
pub use rows::Rows;
use scratch::{Buffer, Pool};

/// Rows that meet a weight together. Their sums fill half of the first cache, and a weight read
/// once for so many leaves memory far from the limit.
const TILE_ROWS: usize = 128;

pub struct Cpu {
    kernels: Kernels,
    workers: Arc<ThreadPool>,
    scratch: Pool,
    pass_rows: AtomicUsize,
    /// Takes the 8-bit products of wide passes.
    gpu: Option<Arc<Gpu>>,
}

impl Cpu {
    pub const TILE_ROWS: usize = TILE_ROWS;

    pub fn new(kernels: Kernels, threads: usize) -> Result<Self> {
        let workers =
            ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "compute".into());
        let workers = workers
            .build()
            .map(Arc::new)
            .with_context(|| format!("cannot start {threads} threads. Set a lower --threads"))?;
        Ok(Self {
            kernels,
            workers,
            scratch: Pool::default(),
            pass_rows: AtomicUsize::new(1),
            gpu: None,
        })
    }

    /// The same threads with scratch memory of their own, sized for whole tiles, so that work between
    /// passes does not disturb the passes' buffers.
    pub fn sibling(&self) -> Self {
        Self {
            kernels: self.kernels,
            workers: Arc::clone(&self.workers),
            scratch: Pool::default(),
            pass_rows: AtomicUsize::new(TILE_ROWS),
            gpu: self.gpu.clone(),
        }
    }

    /// The same threads, with a GPU beside them.
    pub fn with_gpu(&self, gpu: Arc<Gpu>) -> Self {
        Self { gpu: Some(gpu), ..self.sibling() }
    }

    pub fn without_gpu(&self) -> Self {
        Self { gpu: None, ..self.sibling() }
    }

    pub fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.gpu.as_ref()
    }

    pub fn kernels(&self) -> Kernels {
        self.kernels
    }

    pub fn threads(&self) -> usize {
        self.workers.current_num_threads()
    }

    /// Runs `work` where its parallel loops use this back end's threads.
    pub fn install<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        self.workers.install(work)
    }

    /// Runs `work` on this back end's threads, and `meanwhile` on the caller's.
    pub fn in_background<W: Send, M>(
        &self,
        work: impl FnOnce() -> W + Send,
        meanwhile: impl FnOnce() -> M,
    ) -> (W, M) {
        let mut result = None;
        let other = self.workers.in_place_scope(|scope| {
            scope.spawn(|_| result = Some(work()));
            meanwhile()
        });
        (result.expect("the scope waits for it"), other)
    }

    /// Sizes buffers for a pass of `rows`, and gives back those of a pass of another size.
    pub fn prepare(&self, rows: usize) {
        let size = |rows: usize| (tile_capacity(rows), rows.div_ceil(TILE_ROWS));
        if size(self.pass_rows.swap(rows, Ordering::Relaxed)) != size(rows) {
            self.scratch.release_idle();
        }
    }

    /// A bound on the scratch memory of a pass of `rows` that reach back over `positions`.
    pub fn scratch_bytes(widths: &Widths, threads: usize, rows: usize, positions: usize) -> usize {
        let terms = linear::Quantized::floats_per_row;
        let [latent, inner] = widths.expert;
        let expert = 2 * (latent + inner) + terms(latent + inner);
        let per_row = rows.div_ceil(TILE_ROWS) * widths.lasting
            + widths.passing
            + widths.logits
            + terms(widths.quantized)
            + experts::EXPERTS_AT_ONCE * expert;
        let attention =
            widths.attention.iter().map(|&[heads, width]| attention::scratch_floats(heads, width));
        // The indexer ranks positions with a score and an index each.
        let per_thread = attention.sum::<usize>() + 2 * positions;
        size_of::<f32>() * (tile_capacity(rows) * per_row + threads * per_thread)
    }

    #[cfg(test)]
    pub fn held_scratch_bytes(&self) -> usize {
        self.scratch.held_bytes()
    }

    /// All tiles of a pass get the same capacity, so that any can reuse another's buffer.
    fn buffer_for_rows(&self, rows: usize, width: usize) -> Buffer {
        assert!(rows <= TILE_ROWS);
        self.scratch.take(tile_capacity(self.pass_rows.load(Ordering::Relaxed).max(rows)) * width)
    }

    fn unset_rows(&self, rows: usize, width: usize) -> Rows {
        Rows::new(self.buffer_for_rows(rows, width), rows, width)
    }

    fn each_row(&self, out: &mut Rows, work: impl Fn(usize, &mut [f32]) + Sync) {
        // Waking another thread costs about as much as this many values.
        let rows_per_item = (1usize << 14).div_ceil(out.width());
        let rows = out.par_rows_mut().with_min_len(rows_per_item);
        rows.for_each(|(row, out)| {
            self.kernels.vectorize(
                #[inline(always)]
                || work(row, out),
            )
        });
    }

    /// Shares out the parts of `width` values that each row is cut into, with their row and number.
    fn each_part(
        &self,
        x: &mut Rows,
        width: usize,
        work: impl Fn(usize, usize, &mut [f32]) + Sync,
    ) {
        let parts = x.width() / width;
        x.values_mut().par_chunks_mut(width).enumerate().for_each(|(index, part)| {
            self.kernels.vectorize(
                #[inline(always)]
                || work(index / parts, index % parts, part),
            )
        });
    }

    fn new_rows(&self, rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Rows {
        let mut out = self.unset_rows(rows, width);
        self.each_row(&mut out, fill);
        out
    }
}

fn tile_capacity(pass_rows: usize) -> usize {
    pass_rows.min(TILE_ROWS).next_power_of_two()
}

impl Device for Cpu {
    type Rows = Rows;
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type DeltaState = Vec<f32>;
    type History = History;

    fn tile_rows(&self) -> usize {
        TILE_ROWS
    }

    fn compute<R: Send>(&self, rows: usize, work: impl FnOnce() -> R + Send) -> R {
        self.prepare(rows);
        let result = self.install(work);
        if let Some(gpu) = &self.gpu {
            gpu.end_layer();
        }
        result
    }

    fn waits_for_products(&self) -> bool {
        self.gpu_in_use().is_some()
    }

    fn beside<S: Send, M>(
        &self,
        side: impl FnOnce() -> S + Send,
        main: impl FnOnce() -> M,
    ) -> (S, M) {
        if self.waits_for_products() { self.in_background(side, main) } else { (side(), main()) }
    }

    fn matrix(&self, mut packed: Matrix) -> Matrix {
        if let Some(gpu) = self.gpu.as_ref().filter(|_| packed.precision() == Precision::Int8) {
            gpu.adopt(&mut [packed.pages_mut()]);
        }
        packed
    }

    fn vector(&self, values: Vec<f32>) -> Vec<f32> {
        values
    }

    fn upload(&self, values: &[f32], width: usize) -> Rows {
        self.new_rows(values.len() / width, width, |row, out| {
            out.copy_from_slice(&values[row * width..][..width])
        })
    }

    fn download(&self, x: &Rows, mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        for row in 0..x.count() {
            visit(row, x.row(row));
        }
        Ok(())
    }

    fn zeros(&self, rows: usize, width: usize) -> Rows {
        self.new_rows(rows, width, |_, out| out.fill(0.0))
    }

    fn gather(&self, rows: &[(&Rows, usize)]) -> Rows {
        self.new_rows(rows.len(), rows[0].0.width(), |row, out| {
            out.copy_from_slice(rows[row].0.row(rows[row].1))
        })
    }

    fn splice(&self, rows: &[RowOf<Rows, History>]) -> Rows {
        let width = match rows[0] {
            RowOf::Tile(tile, _) => tile.width(),
            RowOf::History(history, _) => history.width(),
        };
        self.new_rows(rows.len(), width, |row, out| match rows[row] {
            RowOf::Tile(tile, row) => out.copy_from_slice(tile.row(row)),
            RowOf::History(history, position) => history.copy_to(position..position + 1, out),
        })
    }

    fn slice(&self, x: &Rows, piece: usize, columns: Range<usize>) -> Rows {
        self.new_rows(x.count(), x.width() / piece * columns.len(), |row, out| {
            for (out, piece) in
                out.chunks_exact_mut(columns.len()).zip(x.row(row).chunks_exact(piece))
            {
                out.copy_from_slice(&piece[columns.clone()]);
            }
        })
    }

    fn linear_each<const N: usize>(&self, weights: [&Matrix; N], x: &Rows) -> [Rows; N] {
        let on_cpu = || weights.map(|weights| self.trunk_product(weights, x, 1));
        self.trunk_products_on_gpu(weights, x).unwrap_or_else(on_cpu)
    }

    fn linear_by_head(&self, weights: &Matrix, x: &Rows, heads: usize) -> Rows {
        self.trunk_product(weights, x, heads)
    }

    fn rms_norm(&self, x: &Rows, weight: &Vec<f32>, epsilon: f32) -> Rows {
        self.new_rows(
            x.count(),
            x.width(),
            #[inline(always)]
            |row, out| rowwise::rms_norm(out, x.row(row), weight, epsilon),
        )
    }

    fn layer_norm(&self, x: &Rows, weight: &Vec<f32>, bias: &Vec<f32>, epsilon: f32) -> Rows {
        self.new_rows(
            x.count(),
            x.width(),
            #[inline(always)]
            |row, out| rowwise::layer_norm(out, x.row(row), weight, bias, epsilon),
        )
    }

    fn add(&self, sum: &mut Rows, x: &Rows) {
        self.each_row(
            sum,
            #[inline(always)]
            |row, sum| rowwise::add_scaled(sum, 1.0, x.row(row)),
        );
    }

    fn gate(&self, mut x: Rows, gate: &Rows) -> Rows {
        self.each_row(
            &mut x,
            #[inline(always)]
            |row, x| rowwise::gate(x, gate.row(row)),
        );
        x
    }

    fn situ(&self, mut gate: Rows, up: &Rows, situ: Situ) -> Rows {
        self.each_row(
            &mut gate,
            #[inline(always)]
            |row, gate| rowwise::situ(gate, up.row(row), situ),
        );
        gate
    }

    fn rotate(&self, mut x: Rows, turns: &Rows, pairs_neighbours: bool) -> Rows {
        self.each_row(
            &mut x,
            #[inline(always)]
            |row, heads| rowwise::rotate(heads, turns.row(row), pairs_neighbours),
        );
        x
    }

    fn mix(&self, parts: &[&Rows], query: &Vec<f32>, epsilon: f32) -> Rows {
        self.new_rows(
            parts[0].count(),
            query.len(),
            #[inline(always)]
            |row, out| {
                let parts: Vec<&[f32]> = parts.iter().map(|part| part.row(row)).collect();
                rowwise::mix(out, &parts, query, epsilon);
            },
        )
    }

    fn delta_state(&self, shape: DeltaShape) -> Vec<f32> {
        vec![0.0; shape.heads * shape.state_per_head()]
    }

    fn delta_rule(
        &self,
        weights: &DeltaWeights<&Vec<f32>>,
        inputs: &DeltaInputs<&Rows>,
        rows: Range<usize>,
        state: &mut Vec<f32>,
        out: &mut Rows,
    ) {
        self.run_delta_rule(weights, inputs, rows, state, out);
    }

    fn remember(&self, history: &mut History, parts: &[&Rows], rows: Range<usize>) {
        for row in rows.clone() {
            history.push(&parts.iter().map(|part| part.row(row)).collect::<Vec<_>>());
            history.reserve(rows.end - row - 1);
        }
    }

    fn recall(&self, history: &History, positions: Range<usize>) -> Rows {
        self.upload(&history.entries(positions), history.width())
    }

    fn forget(&self, history: &mut History, positions: usize) {
        history.truncate(positions);
    }

    fn attend(&self, queries: &Queries<Rows>, pasts: &[Past<History>]) -> Rows {
        self.attend_rows(queries, pasts)
    }

    fn export_delta(&self, state: &Vec<f32>) -> Result<Vec<f32>> {
        Ok(state.clone())
    }

    fn import_delta(&self, values: Vec<f32>) -> Vec<f32> {
        values
    }

    fn export_history(&self, history: &History, positions: Range<usize>) -> Result<Vec<f32>> {
        Ok(history.entries(positions))
    }

    fn import_history(&self, history: &mut History, values: &[f32], width: usize) {
        history.extend(values, width);
    }

    fn distinct_entries<'a>(&self, histories: impl Iterator<Item = &'a History>) -> usize {
        History::distinct_entries(histories)
    }

    fn route(
        &self,
        router: &Router<&Matrix, &Vec<f32>>,
        x: &Rows,
        _: impl FnOnce(),
    ) -> Result<Vec<Vec<Choice>>> {
        let logits = self.linear(router.gate, x);
        let Router { bias, rule, .. } = *router;
        let route = |logits| {
            self.kernels.vectorize(
                #[inline(always)]
                || rowwise::route(logits, bias, rule),
            )
        };
        let choices: Option<_> = logits.values().par_chunks(logits.width()).map(route).collect();
        choices.ok_or_else(|| super::non_finite("router scores"))
    }

    fn apply_experts(&self, experts: &[ExpertWork], inputs: &[&Rows], outputs: &mut [&mut Rows]) {
        self.run_experts(experts, inputs, outputs);
    }

    fn combine(&self, outputs: &Rows, choices: &[Vec<Choice>]) -> Rows {
        self.new_rows(
            choices.len(),
            outputs.width() / choices[0].len(),
            #[inline(always)]
            |row, out| {
                out.fill(0.0);
                for (choice, output) in
                    choices[row].iter().zip(outputs.row(row).chunks_exact(out.len()))
                {
                    rowwise::add_scaled(out, choice.weight, output);
                }
            },
        )
    }
}
