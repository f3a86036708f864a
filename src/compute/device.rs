//! The operations that the model is written in. A back end implements them, bit for bit.

use std::ops::Range;

use anyhow::Result;

use super::{CardExpert, Matrix, Mxfp4Runs, Precision};

/// Attention sums so many positions apart. Part of the definition.
pub const SPAN: usize = 128;
/// A history grows by so many entries at a time. A card pins spilled ones, which is too slow to do for each token.
pub const SEGMENT_ENTRIES: usize = 64;
/// The most rows whose logits are made at once.
pub const LOGIT_ROWS: usize = 128;

/// Something that holds weights, activations and state, and computes on many rows at once.
///
/// A row's result never depends on the rows beside it. Operations may run asynchronously, so only
/// those that bring values back to the host can fail.
pub trait Device: Sync {
    /// Up to [`Device::tile_rows`] rows of f32 activations, all of one width.
    type Rows: Send + Sync;
    type Matrix: Send + Sync;
    type Vector: Send + Sync;
    /// One sequence's state in one KDA layer.
    type DeltaState: Clone + Send + Sync;
    /// One entry for each position of a sequence. A clone shares the entries so far.
    type History: Clone + Default + Send + Sync;

    fn tile_rows(&self) -> usize;
    /// Runs a stretch of operations for a pass of `rows` rows.
    fn compute<R: Send>(&self, rows: usize, work: impl FnOnce() -> R + Send) -> R;
    /// Whether the threads idle during products, so that other work is best done [`Device::beside`] them.
    fn waits_for_products(&self) -> bool {
        false
    }
    /// Runs two stretches that share no rows. A back end may overlap them; if not, `side` goes first.
    fn beside<S: Send, M>(
        &self,
        side: impl FnOnce() -> S + Send,
        main: impl FnOnce() -> M,
    ) -> (S, M);

    fn matrix(&self, packed: Matrix) -> Self::Matrix;
    fn vector(&self, values: Vec<f32>) -> Self::Vector;
    fn upload(&self, values: &[f32], width: usize) -> Self::Rows;
    /// Shows `visit` each row in turn.
    fn download(&self, x: &Self::Rows, visit: impl FnMut(usize, &[f32])) -> Result<()>;
    fn zeros(&self, rows: usize, width: usize) -> Self::Rows;
    /// Rows of several tiles, gathered into one.
    fn gather(&self, rows: &[(&Self::Rows, usize)]) -> Self::Rows;
    /// Rows of tiles and entries of scratch histories, all of one width, gathered into one tile.
    fn splice(&self, rows: &[RowOf<Self::Rows, Self::History>]) -> Self::Rows;
    /// Cuts each row into pieces of `piece` values and keeps `columns` of each.
    fn slice(&self, x: &Self::Rows, piece: usize, columns: Range<usize>) -> Self::Rows;

    fn linear(&self, weights: &Self::Matrix, x: &Self::Rows) -> Self::Rows {
        let [out] = self.linear_each([weights], x);
        out
    }
    /// Several of one precision, which a back end may do together.
    fn linear_each<const N: usize>(
        &self,
        weights: [&Self::Matrix; N],
        x: &Self::Rows,
    ) -> [Self::Rows; N];
    /// Each of `heads` equal parts of a row times its own share of the weight rows.
    fn linear_by_head(&self, weights: &Self::Matrix, x: &Self::Rows, heads: usize) -> Self::Rows;

    /// Normalises each stretch of a row that is as long as `weight`.
    fn rms_norm(&self, x: &Self::Rows, weight: &Self::Vector, epsilon: f32) -> Self::Rows;
    fn layer_norm(
        &self,
        x: &Self::Rows,
        weight: &Self::Vector,
        bias: &Self::Vector,
        epsilon: f32,
    ) -> Self::Rows;
    fn add(&self, sum: &mut Self::Rows, x: &Self::Rows);
    /// `x · σ(gate)`
    fn gate(&self, x: Self::Rows, gate: &Self::Rows) -> Self::Rows;
    fn situ(&self, gate: Self::Rows, up: &Self::Rows, situ: Situ) -> Self::Rows;
    /// Turns the pairs of values in each head. A row of `turns` is as wide as a head, and has each pair's
    /// cosine and sine. A pair is two neighbours, or else a value in each half.
    fn rotate(&self, x: Self::Rows, turns: &Self::Rows, pairs_neighbours: bool) -> Self::Rows;
    /// `Σ softmax(s)[j] · parts[j]`, where `s[j]` is `parts[j]` at unit RMS, times `query`.
    fn mix(&self, parts: &[&Self::Rows], query: &Self::Vector, epsilon: f32) -> Self::Rows;

    fn delta_state(&self, shape: DeltaShape) -> Self::DeltaState;
    /// A copy that lives within one pass. It is scratch memory, which never spills.
    fn scratch_delta(&self, state: &Self::DeltaState) -> Self::DeltaState {
        state.clone()
    }
    /// Runs KDA's convolutions and recurrence over consecutive `rows` of one sequence, and writes
    /// the same rows of `out`.
    fn delta_rule(
        &self,
        weights: &DeltaWeights<&Self::Vector>,
        inputs: &DeltaInputs<&Self::Rows>,
        rows: Range<usize>,
        state: &mut Self::DeltaState,
        out: &mut Self::Rows,
    );

    /// A fork whose further entries are scratch memory, which never spills.
    fn scratch_history(&self, history: &Self::History) -> Self::History {
        history.clone()
    }
    /// Appends an entry for each of `rows`: that row of all `parts`, end to end.
    fn remember(&self, history: &mut Self::History, parts: &[&Self::Rows], rows: Range<usize>);
    /// The entries at `positions`, a row each.
    fn recall(&self, history: &Self::History, positions: Range<usize>) -> Self::Rows;
    /// Drops all entries but the first `positions`.
    fn forget(&self, history: &mut Self::History, positions: usize);
    /// Multi-head attention over latents: for each head, `Σ softmax(query · entry) · latent`.
    fn attend(&self, queries: &Queries<Self::Rows>, pasts: &[Past<Self::History>]) -> Self::Rows;

    fn export_delta(&self, state: &Self::DeltaState) -> Result<Vec<f32>>;
    fn import_delta(&self, values: Vec<f32>) -> Self::DeltaState;
    /// The entries at `positions`, end to end.
    fn export_history(&self, history: &Self::History, positions: Range<usize>) -> Result<Vec<f32>>;
    /// Appends entries of `width` values.
    fn import_history(&self, history: &mut Self::History, values: &[f32], width: usize);
    /// How many entries the histories hold, counting shared ones once.
    fn distinct_entries<'a>(&self, histories: impl Iterator<Item = &'a Self::History>) -> usize
    where
        Self::History: 'a;

    /// Each row's choice of experts, best first. Fails if a score is not finite. A back end may call
    /// `meanwhile` first, if the products that it asks for would only be queued.
    fn route(
        &self,
        router: &Router<&Self::Matrix, &Self::Vector>,
        x: &Self::Rows,
        meanwhile: impl FnOnce(),
    ) -> Result<Vec<Vec<Choice>>>;
    /// Applies each expert to its rows of `inputs`, and writes each result to that row of `outputs`,
    /// at the place of the expert's rank.
    fn apply_experts(
        &self,
        experts: &[ExpertWork],
        inputs: &[&Self::Rows],
        outputs: &mut [&mut Self::Rows],
    );
    /// Weights and adds each row's expert outputs, in order of rank.
    fn combine(&self, outputs: &Self::Rows, choices: &[Vec<Choice>]) -> Self::Rows;
}

/// The operations that only drafters need. Their bits may differ between back ends.
pub trait DrafterOps: Device {
    /// `g σ(g) · u`
    fn swiglu(&self, gate: Self::Rows, up: &Self::Rows) -> Self::Rows;
    /// Attention in which a group of query heads shares a key head. An entry is its keys, then its values.
    fn attend_grouped(
        &self,
        queries: &Self::Rows,
        pasts: &[Past<Self::History>],
        shape: GroupedShape,
    ) -> Self::Rows;
    /// Each row's two likeliest ids, with their probabilities. These are NaN if a logit is not finite.
    fn likeliest(&self, logits: &Self::Rows) -> Result<Vec<[(u32, f32); 2]>>;
}

/// The operations that only the vision tower needs. Their bits are the same on every back end.
pub trait VisionOps: Device {
    /// Works on a few tiles, in any order or at once.
    fn map_tiles<T: Send, R: Send>(&self, tiles: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R>;
    fn gelu_tanh(&self, x: Self::Rows) -> Self::Rows;
    /// The same values as rows of a multiple of their width.
    fn join(&self, x: Self::Rows, width: usize) -> Self::Rows;
    /// Room for a picture's keys and values. `head_dim` is a multiple of four.
    fn patch_heads(
        &self,
        heads: usize,
        head_dim: usize,
        patches: usize,
    ) -> PatchHeads<Self::Vector>;
    /// Stores a row of each for every patch from `first` on.
    fn store_heads(
        &self,
        heads: PatchHeads<&mut Self::Vector>,
        first: usize,
        keys: &Self::Rows,
        values: &Self::Rows,
    );
    /// For each head of each row of some tiles, `Σ softmax(query · key) · value` over all patches.
    fn attend_all(
        &self,
        queries: &[&Self::Rows],
        heads: PatchHeads<&Self::Vector>,
    ) -> Vec<Self::Rows>;
}

/// The keys and values of all patches of a picture, each `[head][patch][channel]`.
pub struct PatchHeads<Vector> {
    pub keys: Vector,
    pub values: Vector,
    pub head_dim: usize,
    pub patches: usize,
}

impl<Vector> PatchHeads<Vector> {
    pub fn scale(&self) -> f32 {
        1.0 / (self.head_dim as f32).sqrt()
    }

    pub fn map<T>(self, change: impl Fn(Vector) -> T) -> PatchHeads<T> {
        let Self { keys, values, head_dim, patches } = self;
        PatchHeads { keys: change(keys), values: change(values), head_dim, patches }
    }

    pub fn borrowed(&self) -> PatchHeads<&Vector> {
        let Self { ref keys, ref values, head_dim, patches } = *self;
        PatchHeads { keys, values, head_dim, patches }
    }

    pub fn borrowed_mut(&mut self) -> PatchHeads<&mut Vector> {
        let Self { ref mut keys, ref mut values, head_dim, patches } = *self;
        PatchHeads { keys, values, head_dim, patches }
    }
}

#[derive(Clone, Copy)]
pub struct GroupedShape {
    pub heads: usize,
    pub groups: usize,
    pub head_dim: usize,
}

/// Where a row comes from.
pub enum RowOf<'a, Rows, History> {
    Tile(&'a Rows, usize),
    History(&'a History, usize),
}

/// `β tanh(g / β) σ(g) · β' tanh(u / β')`
#[derive(Clone, Copy, Debug)]
pub struct Situ {
    pub gate_beta: f32,
    pub up_beta: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaShape {
    pub heads: usize,
    pub head_dim: usize,
    pub taps: usize,
}

impl DeltaShape {
    /// Values that a head keeps: its matrix, and the earlier inputs of three convolutions.
    pub fn state_per_head(&self) -> usize {
        self.head_dim * (self.head_dim + 3 * (self.taps - 1))
    }
}

pub struct DeltaWeights<Vector> {
    pub shape: DeltaShape,
    /// The taps for `q`, `k` and `v`; each `[tap][channel]`, the last tap for the newest input.
    pub convolutions: [Vector; 3],
    /// One value for each head.
    pub a_log: Vector,
    pub dt_bias: Vector,
    pub gate_lower_bound: f32,
}

impl<Vector> DeltaWeights<Vector> {
    pub fn map<'a, T>(&'a self, change: impl Fn(&'a Vector) -> T) -> DeltaWeights<T> {
        DeltaWeights {
            shape: self.shape,
            convolutions: self.convolutions.each_ref().map(&change),
            a_log: change(&self.a_log),
            dt_bias: change(&self.dt_bias),
            gate_lower_bound: self.gate_lower_bound,
        }
    }

    pub fn borrowed(&self) -> DeltaWeights<&Vector> {
        self.map(|vector| vector)
    }
}

/// The projections of a KDA layer's input.
pub struct DeltaInputs<Rows> {
    pub qkv: [Rows; 3],
    pub f: Rows,
    pub beta: Rows,
}

impl<Rows> DeltaInputs<Rows> {
    pub fn map<'a, T>(&'a self, change: impl Fn(&'a Rows) -> T) -> DeltaInputs<T> {
        DeltaInputs {
            qkv: self.qkv.each_ref().map(&change),
            f: change(&self.f),
            beta: change(&self.beta),
        }
    }

    pub fn borrowed(&self) -> DeltaInputs<&Rows> {
        self.map(|rows| rows)
    }
}

pub struct Queries<'a, Rows> {
    pub heads: usize,
    /// The part of each head's query that meets an entry's latent.
    pub latent: &'a Rows,
    /// The part of each head's query that meets the rest of the entry.
    pub shared: &'a Rows,
    pub scale: f32,
    pub index: Option<IndexQueries<&'a Rows>>,
}

/// Limits a row to the `top_k` positions with the highest `Σ weight[h] · relu(query[h] · key)`.
pub struct IndexQueries<Rows> {
    pub queries: Rows,
    pub head_weights: Rows,
    pub top_k: usize,
}

/// What one row may attend to: the first `positions` entries.
pub struct Past<'a, History> {
    pub entries: &'a History,
    pub index_keys: &'a History,
    pub positions: usize,
}

#[derive(Clone, Copy)]
pub struct Router<Matrix, Vector> {
    /// Exact, and on the device.
    pub gate: Matrix,
    pub bias: Vector,
    pub rule: Routing,
}

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub top_k: usize,
    pub scaling: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub expert: usize,
    pub weight: f32,
}

/// An expert's three matrices, in host memory as they were read.
pub struct Expert<'a> {
    pub gate: Mxfp4Runs<'a>,
    pub up: Mxfp4Runs<'a>,
    pub down: Mxfp4Runs<'a>,
}

pub enum Held<'a> {
    Host(Expert<'a>),
    Card(&'a CardExpert),
}

/// A row that chose an expert, and which of its choices that was.
#[derive(Clone, Copy, Debug)]
pub struct Assignment {
    pub tile: usize,
    pub row: usize,
    pub rank: usize,
}

pub struct ExpertWork<'a> {
    pub expert: Held<'a>,
    pub rows: &'a [Assignment],
    /// The activations' precision. The weights are exact either way.
    pub precision: Precision,
    pub situ: Situ,
}

/// The widths that a pass works with, from which a back end can bound its scratch memory.
#[derive(Clone)]
pub struct Widths {
    /// Tiles that live through a layer or longer, added up.
    pub lasting: usize,
    /// Tiles that live inside one step of a layer, added up.
    pub passing: usize,
    /// A row of logits.
    pub logits: usize,
    /// The inputs of 8-bit products, added up.
    pub quantized: usize,
    /// An expert's input and its inner width.
    pub expert: [usize; 2],
    /// The heads and the entry width of attention, and then of the indexer if there is one.
    pub attention: Vec<[usize; 2]>,
}

/// The error for values that have turned into NaN or infinity, with the name of what did.
pub fn non_finite(what: &str) -> anyhow::Error {
    anyhow::anyhow!(
        "the model produced non-finite {what} (NaN or infinity), so no answer can be trusted. Its \
         weights are probably damaged.\nCompare the shards with their published SHA-256 hashes and \
         download the bad ones again; if all match, test this machine's memory."
    )
}
