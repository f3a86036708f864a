//! The CUDA back end. Activations and state are the card's; the CPU takes on those products whose
//! weights would cost more to copy than to use where they are.

mod accelerator;
mod attention;
mod drafter;
mod driver;
mod experts;
mod footprint;
mod linear;
mod mailbox;
mod measure;
mod memory;
mod routing;
mod rows;
mod state;
#[cfg(test)]
mod tests;
mod transfer;
mod trial;
mod vision;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use super::{
    Accelerator, Choice, Cpu, DeltaInputs, DeltaShape, DeltaWeights, Device, ExpertWork, Matrix,
    Past, Queries, Router, RowOf, Situ, Weights,
};
use driver::{Driver, Queue, arguments};
pub use footprint::PROFILE;
pub use linear::LoadedMatrix;
use mailbox::Mailbox;
pub use memory::Memory;
pub use rows::Rows;
pub use state::{DeltaState, History};
pub use transfer::{ExpertCopy, LoadedExpert};

/// Enough rows to fill a large card. The tiles that live inside a layer then take 1.4 GB.
const TILE_ROWS: usize = 1024;
/// The most parts of the residual stream, as in `source/rowwise.cuh`.
const MOST_PARTS: usize = 32;

pub struct Card {
    /// The card's number, as NVIDIA's driver counts.
    ordinal: usize,
    driver: Arc<Driver>,
    cpu: Arc<Cpu>,
    mailbox: Mailbox,
    pass_rows: AtomicUsize,
    has_host_matrices: AtomicBool,
    cpu_is_busy: AtomicBool,
    /// Copies of the host's matrices for the present layer, by their address there.
    layer_copies: Mutex<HashMap<usize, Arc<LoadedMatrix>>>,
    /// Idle staging buffers, the longest idle first.
    staging: Mutex<VecDeque<transfer::StagingBuffer>>,
}

impl Card {
    /// The card of that number or else the largest, once it has given the CPU's bits in a short trial.
    /// `None` if there is no card at all.
    pub fn open(ordinal: Option<usize>, cpu: &Arc<Cpu>) -> Result<Option<Self>> {
        let count = driver::card_count()?;
        let Some(largest) = (0..count).rev().max_by_key(|&ordinal| driver::total_bytes(ordinal))
        else {
            return Ok(None);
        };
        let ordinal = ordinal.unwrap_or(largest);
        ensure!(
            ordinal < count,
            "there is no card {ordinal}; they are numbered 0 to {}",
            count - 1
        );
        let driver = Driver::open(ordinal)?;
        let card = Self {
            ordinal,
            mailbox: Mailbox::new(&driver)?,
            driver,
            cpu: Arc::clone(cpu),
            pass_rows: AtomicUsize::new(1),
            has_host_matrices: AtomicBool::new(false),
            cpu_is_busy: AtomicBool::new(false),
            layer_copies: Mutex::default(),
            staging: Mutex::default(),
        };
        trial::compare(&card, &trial::SHORT)?;
        card.staging.lock().expect("no holder panics").clear();
        Ok(Some(card))
    }

    pub fn cpu(&self) -> &Arc<Cpu> {
        &self.cpu
    }

    pub fn host_matrix(&self, mut packed: Matrix) -> Weights {
        self.has_host_matrices.store(true, Ordering::Relaxed);
        self.pin(&mut [packed.pages_mut()]);
        Weights::Host(packed)
    }

    fn unset_rows(&self, rows: usize, width: usize) -> Rows {
        Rows::new(Memory::floats(&self.driver, rows * width), width)
    }

    /// `places` is the address of each row's address.
    fn gather_from(&self, places: u64, rows: usize, width: usize) -> Rows {
        let out = self.unset_rows(rows, width);
        self.driver.launch("gather", [rows, 1, 1], 256, arguments![places, &out.memory, width]);
        out
    }
}

impl Device for Card {
    type Rows = Rows;
    type Matrix = Weights;
    type Vector = Memory;
    type DeltaState = DeltaState;
    type History = History;

    fn tile_rows(&self) -> usize {
        TILE_ROWS
    }

    fn compute<R: Send>(&self, rows: usize, work: impl FnOnce() -> R + Send) -> R {
        self.pass_rows.store(rows, Ordering::Relaxed);
        self.cpu.prepare(rows.min(PROFILE.most_cpu_rows));
        let result = work();
        self.layer_copies.lock().expect("no holder panics").clear();
        result
    }

    /// The CPU's products would otherwise keep this thread from feeding the bus.
    fn beside<S: Send, M>(
        &self,
        side: impl FnOnce() -> S + Send,
        main: impl FnOnce() -> M,
    ) -> (S, M) {
        if !(self.has_host_matrices.load(Ordering::Relaxed) && self.cpu_keeps_up()) {
            return (side(), main());
        }
        self.cpu_is_busy.store(true, Ordering::Relaxed);
        let side = || {
            let result = side();
            self.cpu_is_busy.store(false, Ordering::Relaxed);
            result
        };
        self.cpu.in_background(side, main)
    }

    fn matrix(&self, packed: Matrix) -> Weights {
        Weights::Card(self.copy_matrix(&packed))
    }

    fn vector(&self, values: Vec<f32>) -> Memory {
        Memory::holding(&self.driver, &values)
    }

    fn upload(&self, values: &[f32], width: usize) -> Rows {
        Rows::new(Memory::holding(&self.driver, values), width)
    }

    /// A large tile comes through the mailbox in pieces. New pages for all of it would cost more than the copies.
    fn download(&self, x: &Rows, mut visit: impl FnMut(usize, &[f32])) -> Result<()> {
        let at_once = ((mailbox::BYTES - 1) / (x.width * size_of::<f32>())).max(1);
        for first in (0..x.count).step_by(at_once) {
            let rows = first..x.count.min(first + at_once);
            let piece = (rows.len() < x.count)
                .then(|| self.gather(&Vec::from_iter(rows.clone().map(|row| (x, row)))));
            let values = self.mailbox.read(&piece.as_ref().unwrap_or(x).memory, Queue::Compute)?;
            for (row, values) in rows.zip(values.chunks(x.width)) {
                visit(row, values);
            }
        }
        Ok(())
    }

    fn zeros(&self, rows: usize, width: usize) -> Rows {
        Rows::new(Memory::floats(&self.driver, rows * width).zeroed(), width)
    }

    fn gather(&self, rows: &[(&Rows, usize)]) -> Rows {
        let places = Memory::holding(
            &self.driver,
            &Vec::from_iter(rows.iter().map(|(tile, row)| tile.row(*row))),
        );
        self.gather_from(places.address, rows.len(), rows[0].0.width)
    }

    fn splice(&self, rows: &[RowOf<Rows, History>]) -> Rows {
        let place = |row: &RowOf<Rows, History>| match *row {
            RowOf::Tile(tile, row) => (tile.row(row), tile.width),
            RowOf::History(history, position) => (history.entry(position), history.width),
        };
        let addresses = Vec::from_iter(rows.iter().map(|row| place(row).0));
        let places = Memory::holding(&self.driver, &addresses);
        self.gather_from(places.address, rows.len(), place(&rows[0]).1)
    }

    fn slice(&self, x: &Rows, piece: usize, columns: Range<usize>) -> Rows {
        let out = self.unset_rows(x.count, x.width / piece * columns.len());
        let width = columns.len();
        self.driver.copy_rows(
            (x.memory.at(columns.start), piece),
            (out.row(0), width),
            x.values() / piece,
            width,
        );
        out
    }

    fn linear_each<const N: usize>(&self, weights: [&Weights; N], x: &Rows) -> [Rows; N] {
        self.trunk_products(weights, x, 1)
    }

    fn linear_by_head(&self, weights: &Weights, x: &Rows, heads: usize) -> Rows {
        let [out] = self.trunk_products([weights], x, heads);
        out
    }

    fn rms_norm(&self, x: &Rows, weight: &Memory, epsilon: f32) -> Rows {
        let out = self.unset_rows(x.count, x.width);
        let length = weight.float_count();
        let arguments = arguments![&x.memory, weight, &out.memory, length, epsilon];
        let threads = if length > 512 { 256 } else { 32 };
        self.driver.launch("rms_norm", [x.values() / length, 1, 1], threads, arguments);
        out
    }

    fn layer_norm(&self, x: &Rows, weight: &Memory, bias: &Memory, epsilon: f32) -> Rows {
        let out = self.unset_rows(x.count, x.width);
        let arguments = arguments![&x.memory, weight, bias, &out.memory, x.width, epsilon];
        self.driver.launch("layer_norm", [x.count, 1, 1], 32, arguments);
        out
    }

    fn add(&self, sum: &mut Rows, x: &Rows) {
        self.driver.launch_over(
            "add",
            x.values(),
            arguments![sum.row_mut(0), &x.memory, x.values()],
        );
    }

    fn gate(&self, mut x: Rows, gate: &Rows) -> Rows {
        self.driver.launch_over(
            "gate",
            x.values(),
            arguments![x.row_mut(0), &gate.memory, x.values()],
        );
        x
    }

    fn situ(&self, mut gate: Rows, up: &Rows, Situ { gate_beta, up_beta }: Situ) -> Rows {
        let arguments = arguments![gate.row_mut(0), &up.memory, gate_beta, up_beta, up.values()];
        self.driver.launch_over("situ", up.values(), arguments);
        gate
    }

    fn rotate(&self, mut x: Rows, turns: &Rows, pairs_neighbours: bool) -> Rows {
        let count = x.values() / 2;
        let heads = x.width / turns.width;
        let pairs = turns.width / 2;
        let arguments = arguments![
            x.row_mut(0),
            &turns.memory,
            heads,
            pairs,
            usize::from(pairs_neighbours),
            count
        ];
        self.driver.launch_over("rotate_pairs", count, arguments);
        x
    }

    fn mix(&self, parts: &[&Rows], query: &Memory, epsilon: f32) -> Rows {
        let out = self.unset_rows(parts[0].count, parts[0].width);
        let mut list = [0; MOST_PARTS];
        for (address, part) in list[..parts.len()].iter_mut().zip(parts) {
            *address = part.row(0);
        }
        let arguments = arguments![&list, parts.len(), query, &out.memory, out.width, epsilon];
        self.driver.launch("mix", [out.count, 1, 1], 256, arguments);
        out
    }

    fn delta_state(&self, shape: DeltaShape) -> DeltaState {
        DeltaState(Memory::for_delta(&self.driver, shape.heads * shape.state_per_head()).zeroed())
    }

    fn scratch_delta(&self, state: &DeltaState) -> DeltaState {
        let mut copy = DeltaState(Memory::floats(&self.driver, state.0.float_count()));
        copy.clone_from(state);
        copy
    }

    fn delta_rule(
        &self,
        weights: &DeltaWeights<&Memory>,
        inputs: &DeltaInputs<&Rows>,
        rows: Range<usize>,
        state: &mut DeltaState,
        out: &mut Rows,
    ) {
        let DeltaInputs { qkv: [q, k, v], f, beta } = inputs.map(|input| input.row(rows.start));
        let DeltaWeights {
            shape,
            convolutions: [of_q, of_k, of_v],
            a_log,
            dt_bias,
            gate_lower_bound,
        } = weights.map(|vector| vector.address);
        let out = out.row_mut(rows.start);
        state.0.updating(0..state.0.float_count(), |state| {
            let operands = [q, k, v, f, beta, of_q, of_k, of_v, a_log, dt_bias, state, out];
            let arguments = arguments![&operands, rows.len(), shape.taps, gate_lower_bound];
            self.driver.launch("delta_rule", [shape.heads, 1, 1], shape.head_dim, arguments);
        });
    }

    fn scratch_history(&self, history: &History) -> History {
        History { is_scratch: true, ..history.clone() }
    }

    fn remember(&self, history: &mut History, parts: &[&Rows], rows: Range<usize>) {
        history.append(&self.driver, parts, rows);
    }

    fn recall(&self, history: &History, positions: Range<usize>) -> Rows {
        Rows::new(history.entries(&self.driver, positions), history.width)
    }

    fn forget(&self, history: &mut History, positions: usize) {
        history.truncate(positions);
    }

    fn attend(&self, queries: &Queries<Rows>, pasts: &[Past<History>]) -> Rows {
        self.attend_rows(queries, pasts)
    }

    fn export_delta(&self, state: &DeltaState) -> Result<Vec<f32>> {
        state.0.on_card().read()
    }

    fn import_delta(&self, values: Vec<f32>) -> DeltaState {
        let state = Memory::for_delta(&self.driver, values.len());
        let arrived = Memory::holding(&self.driver, &values);
        state.copy_from(arrived.address, values.len());
        DeltaState(state)
    }

    fn export_history(&self, history: &History, positions: Range<usize>) -> Result<Vec<f32>> {
        history.entries(&self.driver, positions).read()
    }

    fn import_history(&self, history: &mut History, values: &[f32], width: usize) {
        history.append(&self.driver, &[&self.upload(values, width)], 0..values.len() / width);
    }

    fn distinct_entries<'a>(&self, histories: impl Iterator<Item = &'a History>) -> usize {
        History::distinct_entries(histories)
    }

    fn route(
        &self,
        router: &Router<&Weights, &Memory>,
        x: &Rows,
        meanwhile: impl FnOnce(),
    ) -> Result<Vec<Vec<Choice>>> {
        self.route_rows(router, x, meanwhile)
    }

    fn apply_experts(&self, experts: &[ExpertWork], inputs: &[&Rows], outputs: &mut [&mut Rows]) {
        self.run_experts(experts, inputs, outputs);
    }

    fn combine(&self, outputs: &Rows, choices: &[Vec<Choice>]) -> Rows {
        let weights = Vec::from_iter(choices.iter().flatten().map(|choice| choice.weight));
        let weights = Memory::holding(&self.driver, &weights);
        let top_k = choices[0].len();
        let out = self.unset_rows(choices.len(), outputs.width / top_k);
        let arguments = arguments![&outputs.memory, &weights, &out.memory, top_k, out.width];
        self.driver.launch("combine", [out.width.div_ceil(256), out.count, 1], 256, arguments);
        out
    }
}
