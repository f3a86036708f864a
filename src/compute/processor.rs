//! The back end that was chosen at the start. It only hands each operation on.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::cuda::{self, Card};
use super::{
    Accelerator, Choice, Cpu, DeltaInputs, DeltaShape, DeltaWeights, Device, DrafterOps,
    ExpertWork, GroupedShape, IndexQueries, Matrix, Past, PatchHeads, Queries, Router, RowOf, Situ,
    VisionOps, Weights, cpu,
};

pub enum Either<OnCpu, OnCard> {
    Cpu(OnCpu),
    Card(OnCard),
}

impl<OnCpu: Clone, OnCard: Clone> Clone for Either<OnCpu, OnCard> {
    fn clone(&self) -> Self {
        match self {
            Self::Cpu(value) => Self::Cpu(value.clone()),
            Self::Card(value) => Self::Card(value.clone()),
        }
    }

    /// Reuses the memory.
    fn clone_from(&mut self, source: &Self) {
        match self {
            Self::Cpu(value) => value.clone_from(on_cpu::of(source)),
            Self::Card(value) => value.clone_from(on_card::of(source)),
        }
    }
}

pub type Processor = Either<Arc<Cpu>, Arc<Card>>;
type Rows = Either<cpu::Rows, cuda::Rows>;
type Vector = Either<Vec<f32>, cuda::Memory>;
type DeltaState = Either<Vec<f32>, cuda::DeltaState>;

/// An empty one belongs to no back end yet, so it has both halves.
#[derive(Clone, Default)]
pub struct History {
    on_cpu: cpu::History,
    on_card: cuda::History,
}

/// A module that wraps and unwraps the values of one back end.
macro_rules! side {
    ($side:ident, $variant:ident, $own:ident, $history:ty) => {
        mod $side {
            use super::*;

            pub fn wrap<OnCpu, OnCard>(value: $own) -> Either<OnCpu, OnCard> {
                Either::$variant(value)
            }

            pub fn take<OnCpu, OnCard>(either: Either<OnCpu, OnCard>) -> $own {
                let Either::$variant(value) = either else { unreachable!("back ends do not mix") };
                value
            }

            pub fn of<OnCpu, OnCard>(either: &Either<OnCpu, OnCard>) -> &$own {
                let Either::$variant(value) = either else { unreachable!("back ends do not mix") };
                value
            }

            pub fn of_mut<OnCpu, OnCard>(either: &mut Either<OnCpu, OnCard>) -> &mut $own {
                let Either::$variant(value) = either else { unreachable!("back ends do not mix") };
                value
            }

            pub fn all<'a, OnCpu, OnCard>(list: &[&'a Either<OnCpu, OnCard>]) -> Vec<&'a $own> {
                list.iter().map(|either| of(either)).collect()
            }

            pub fn history(history: &History) -> &$history {
                &history.$side
            }

            pub fn pasts<'a>(pasts: &[Past<'a, History>]) -> Vec<Past<'a, $history>> {
                let own = |past: &Past<'a, History>| Past {
                    entries: history(past.entries),
                    index_keys: history(past.index_keys),
                    positions: past.positions,
                };
                pasts.iter().map(own).collect()
            }

            pub fn history_mut(history: &mut History) -> &mut $history {
                &mut history.$side
            }
        }
    };
}

side!(on_cpu, Cpu, OnCpu, cpu::History);
side!(on_card, Card, OnCard, cuda::History);

/// Evaluates `body` with the back end as `d`, and its module as `side`.
macro_rules! either {
    ($processor:expr, |$d:ident, $side:ident| $body:expr) => {
        match $processor {
            Either::Cpu($d) => {
                use on_cpu as $side;
                $body
            }
            Either::Card($d) => {
                use on_card as $side;
                $body
            }
        }
    };
}

fn on_host(weights: &Weights) -> &Matrix {
    let Weights::Host(matrix) = weights else { unreachable!("there is no card") };
    matrix
}

impl Processor {
    pub fn cpu(&self) -> &Arc<Cpu> {
        match self {
            Self::Cpu(cpu) => cpu,
            Self::Card(card) => card.cpu(),
        }
    }

    pub fn card(&self) -> Option<&dyn Accelerator> {
        match self {
            Self::Cpu(_) => None,
            Self::Card(card) => Some(&**card),
        }
    }

    /// The card, for a caller that keeps it.
    pub fn shared_card(&self) -> Option<Arc<dyn Accelerator>> {
        match self {
            Self::Cpu(_) => None,
            Self::Card(card) => Some(card.clone()),
        }
    }

    /// The back end as `--device` spells it.
    pub fn name(&self) -> String {
        let gpu = self.cpu().gpu().map(|gpu| gpu.flag_value());
        self.card().map(Accelerator::flag_value).or(gpu).unwrap_or_else(|| "cpu".into())
    }

    /// Sizes the CPU's buffers for its part in a pass of `rows`.
    pub fn prepare(&self, rows: usize) {
        let most_rows = self.card().map_or(rows, |card| card.profile().most_cpu_rows);
        self.cpu().prepare(rows.min(most_rows));
    }

    /// A matrix that stays in the host's memory, even if there is a card.
    pub fn host_matrix(&self, packed: Matrix) -> Weights {
        match self {
            Self::Cpu(cpu) => Weights::Host(cpu.matrix(packed)),
            Self::Card(card) => card.host_matrix(packed),
        }
    }

    /// The same back end, for work between passes that is not to disturb their buffers.
    pub fn sibling(&self) -> Self {
        match self {
            Self::Cpu(cpu) => Self::Cpu(Arc::new(cpu.sibling())),
            Self::Card(_) => self.clone(),
        }
    }
}

impl DrafterOps for Processor {
    fn swiglu(&self, gate: Rows, up: &Rows) -> Rows {
        either!(self, |d, side| side::wrap(d.swiglu(side::take(gate), side::of(up))))
    }

    fn attend_grouped(&self, queries: &Rows, pasts: &[Past<History>], shape: GroupedShape) -> Rows {
        either!(self, |d, side| {
            side::wrap(d.attend_grouped(side::of(queries), &side::pasts(pasts), shape))
        })
    }

    fn likeliest(&self, logits: &Rows) -> Result<Vec<[(u32, f32); 2]>> {
        either!(self, |d, side| d.likeliest(side::of(logits)))
    }
}

impl VisionOps for Processor {
    fn map_tiles<T: Send, R: Send>(&self, tiles: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
        match self {
            Self::Cpu(cpu) => cpu.map_tiles(tiles, work),
            Self::Card(card) => card.map_tiles(tiles, work),
        }
    }

    fn gelu_tanh(&self, x: Rows) -> Rows {
        either!(self, |d, side| side::wrap(d.gelu_tanh(side::take(x))))
    }

    fn join(&self, x: Rows, width: usize) -> Rows {
        either!(self, |d, side| side::wrap(d.join(side::take(x), width)))
    }

    fn patch_heads(&self, heads: usize, head_dim: usize, patches: usize) -> PatchHeads<Vector> {
        either!(self, |d, side| d.patch_heads(heads, head_dim, patches).map(side::wrap))
    }

    fn store_heads(
        &self,
        heads: PatchHeads<&mut Vector>,
        first: usize,
        keys: &Rows,
        values: &Rows,
    ) {
        either!(self, |d, side| {
            d.store_heads(heads.map(side::of_mut), first, side::of(keys), side::of(values));
        });
    }

    fn attend_all(&self, queries: &[&Rows], heads: PatchHeads<&Vector>) -> Vec<Rows> {
        either!(self, |d, side| {
            let tiles = d.attend_all(&side::all(queries), heads.map(side::of));
            tiles.into_iter().map(side::wrap).collect()
        })
    }
}

impl Device for Processor {
    type Rows = Rows;
    type Matrix = Weights;
    type Vector = Vector;
    type DeltaState = DeltaState;
    type History = History;

    fn tile_rows(&self) -> usize {
        match self {
            Self::Cpu(cpu) => cpu.tile_rows(),
            Self::Card(card) => card.tile_rows(),
        }
    }

    fn compute<R: Send>(&self, rows: usize, work: impl FnOnce() -> R + Send) -> R {
        match self {
            Self::Cpu(cpu) => cpu.compute(rows, work),
            Self::Card(card) => card.compute(rows, work),
        }
    }

    fn waits_for_products(&self) -> bool {
        matches!(self, Self::Cpu(cpu) if cpu.waits_for_products())
    }

    fn beside<S: Send, M>(
        &self,
        side: impl FnOnce() -> S + Send,
        main: impl FnOnce() -> M,
    ) -> (S, M) {
        match self {
            Self::Cpu(cpu) => cpu.beside(side, main),
            Self::Card(card) => card.beside(side, main),
        }
    }

    fn matrix(&self, packed: Matrix) -> Weights {
        match self {
            Self::Cpu(cpu) => Weights::Host(cpu.matrix(packed)),
            Self::Card(card) => card.matrix(packed),
        }
    }

    fn vector(&self, values: Vec<f32>) -> Vector {
        either!(self, |d, side| side::wrap(d.vector(values)))
    }

    fn upload(&self, values: &[f32], width: usize) -> Rows {
        either!(self, |d, side| side::wrap(d.upload(values, width)))
    }

    fn download(&self, x: &Rows, visit: impl FnMut(usize, &[f32])) -> Result<()> {
        either!(self, |d, side| d.download(side::of(x), visit))
    }

    fn zeros(&self, rows: usize, width: usize) -> Rows {
        either!(self, |d, side| side::wrap(d.zeros(rows, width)))
    }

    fn gather(&self, rows: &[(&Rows, usize)]) -> Rows {
        either!(self, |d, side| {
            side::wrap(
                d.gather(&Vec::from_iter(rows.iter().map(|&(tile, row)| (side::of(tile), row)))),
            )
        })
    }

    fn splice(&self, rows: &[RowOf<Rows, History>]) -> Rows {
        either!(self, |d, side| {
            let rows = rows.iter().map(|row| match *row {
                RowOf::Tile(tile, row) => RowOf::Tile(side::of(tile), row),
                RowOf::History(history, at) => RowOf::History(side::history(history), at),
            });
            side::wrap(d.splice(&Vec::from_iter(rows)))
        })
    }

    fn slice(&self, x: &Rows, piece: usize, columns: Range<usize>) -> Rows {
        either!(self, |d, side| side::wrap(d.slice(side::of(x), piece, columns)))
    }

    fn linear_each<const N: usize>(&self, weights: [&Weights; N], x: &Rows) -> [Rows; N] {
        match self {
            Self::Cpu(cpu) => cpu.linear_each(weights.map(on_host), on_cpu::of(x)).map(Either::Cpu),
            Self::Card(card) => card.linear_each(weights, on_card::of(x)).map(Either::Card),
        }
    }

    fn linear_by_head(&self, weights: &Weights, x: &Rows, heads: usize) -> Rows {
        match self {
            Self::Cpu(cpu) => {
                Either::Cpu(cpu.linear_by_head(on_host(weights), on_cpu::of(x), heads))
            }
            Self::Card(card) => Either::Card(card.linear_by_head(weights, on_card::of(x), heads)),
        }
    }

    fn rms_norm(&self, x: &Rows, weight: &Vector, epsilon: f32) -> Rows {
        either!(self, |d, side| side::wrap(d.rms_norm(side::of(x), side::of(weight), epsilon)))
    }

    fn layer_norm(&self, x: &Rows, weight: &Vector, bias: &Vector, epsilon: f32) -> Rows {
        either!(self, |d, side| side::wrap(d.layer_norm(
            side::of(x),
            side::of(weight),
            side::of(bias),
            epsilon
        )))
    }

    fn add(&self, sum: &mut Rows, x: &Rows) {
        either!(self, |d, side| d.add(side::of_mut(sum), side::of(x)));
    }

    fn gate(&self, x: Rows, gate: &Rows) -> Rows {
        either!(self, |d, side| side::wrap(d.gate(side::take(x), side::of(gate))))
    }

    fn situ(&self, gate: Rows, up: &Rows, situ: Situ) -> Rows {
        either!(self, |d, side| side::wrap(d.situ(side::take(gate), side::of(up), situ)))
    }

    fn rotate(&self, x: Rows, turns: &Rows, pairs_neighbours: bool) -> Rows {
        either!(self, |d, side| {
            side::wrap(d.rotate(side::take(x), side::of(turns), pairs_neighbours))
        })
    }

    fn mix(&self, parts: &[&Rows], query: &Vector, epsilon: f32) -> Rows {
        either!(self, |d, side| side::wrap(d.mix(&side::all(parts), side::of(query), epsilon)))
    }

    fn delta_state(&self, shape: DeltaShape) -> DeltaState {
        either!(self, |d, side| side::wrap(d.delta_state(shape)))
    }

    fn scratch_delta(&self, state: &DeltaState) -> DeltaState {
        either!(self, |d, side| side::wrap(d.scratch_delta(side::of(state))))
    }

    fn delta_rule(
        &self,
        weights: &DeltaWeights<&Vector>,
        inputs: &DeltaInputs<&Rows>,
        rows: Range<usize>,
        state: &mut DeltaState,
        out: &mut Rows,
    ) {
        either!(self, |d, side| {
            let weights = weights.map(|vector| side::of(vector));
            let inputs = inputs.map(|input| side::of(input));
            d.delta_rule(&weights, &inputs, rows, side::of_mut(state), side::of_mut(out));
        });
    }

    fn scratch_history(&self, history: &History) -> History {
        let mut fork = History::default();
        either!(self, |d, side| {
            *side::history_mut(&mut fork) = d.scratch_history(side::history(history));
        });
        fork
    }

    fn remember(&self, history: &mut History, parts: &[&Rows], rows: Range<usize>) {
        either!(self, |d, side| d.remember(side::history_mut(history), &side::all(parts), rows));
    }

    fn recall(&self, history: &History, positions: Range<usize>) -> Rows {
        either!(self, |d, side| side::wrap(d.recall(side::history(history), positions)))
    }

    fn forget(&self, history: &mut History, positions: usize) {
        either!(self, |d, side| d.forget(side::history_mut(history), positions));
    }

    fn attend(&self, queries: &Queries<Rows>, pasts: &[Past<History>]) -> Rows {
        let Queries { heads, latent, shared, scale, ref index } = *queries;
        either!(self, |d, side| {
            let index = index.as_ref().map(|index| IndexQueries {
                queries: side::of(index.queries),
                head_weights: side::of(index.head_weights),
                top_k: index.top_k,
            });
            let queries =
                Queries { heads, latent: side::of(latent), shared: side::of(shared), scale, index };
            side::wrap(d.attend(&queries, &side::pasts(pasts)))
        })
    }

    fn export_delta(&self, state: &DeltaState) -> Result<Vec<f32>> {
        either!(self, |d, side| d.export_delta(side::of(state)))
    }

    fn import_delta(&self, values: Vec<f32>) -> DeltaState {
        either!(self, |d, side| side::wrap(d.import_delta(values)))
    }

    fn export_history(&self, history: &History, positions: Range<usize>) -> Result<Vec<f32>> {
        either!(self, |d, side| d.export_history(side::history(history), positions))
    }

    fn import_history(&self, history: &mut History, values: &[f32], width: usize) {
        either!(self, |d, side| d.import_history(side::history_mut(history), values, width));
    }

    fn distinct_entries<'a>(&self, histories: impl Iterator<Item = &'a History>) -> usize {
        either!(self, |d, side| d.distinct_entries(histories.map(side::history)))
    }

    fn route(
        &self,
        router: &Router<&Weights, &Vector>,
        x: &Rows,
        meanwhile: impl FnOnce(),
    ) -> Result<Vec<Vec<Choice>>> {
        let Router { gate, bias, rule } = *router;
        match self {
            Self::Cpu(cpu) => cpu.route(
                &Router { gate: on_host(gate), bias: on_cpu::of(bias), rule },
                on_cpu::of(x),
                meanwhile,
            ),
            Self::Card(card) => card.route(
                &Router { gate, bias: on_card::of(bias), rule },
                on_card::of(x),
                meanwhile,
            ),
        }
    }

    fn apply_experts(&self, experts: &[ExpertWork], inputs: &[&Rows], outputs: &mut [&mut Rows]) {
        either!(self, |d, side| {
            let mut outputs = Vec::from_iter(outputs.iter_mut().map(|tile| side::of_mut(tile)));
            d.apply_experts(experts, &side::all(inputs), &mut outputs);
        });
    }

    fn combine(&self, outputs: &Rows, choices: &[Vec<Choice>]) -> Rows {
        either!(self, |d, side| side::wrap(d.combine(side::of(outputs), choices)))
    }
}
