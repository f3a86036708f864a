//! Routed experts: their products on the card or on the CPU.

use rayon::prelude::*;

use super::Card;
use super::driver::{Queue, arguments};
use super::linear::{GROUP, MOST_PRODUCTS, Operands, Product, TERM_BLOCK_BYTES};
use super::memory::Memory;
use super::rows::Rows;
use super::transfer::LoadedExpert;
use crate::compute::{Assignment, CardExpert, Device, ExpertWork, Held, Precision};

/// The most rows in one launch, over all its experts. Their table stays under the 64 KB that the driver copies
/// without waiting for the queue.
pub const MOST_ROWS: usize = 3072;

type Job<'a> = (&'a LoadedExpert, &'a [Assignment]);

impl Card {
    /// Runs each expert where it is held.
    pub(super) fn run_experts(
        &self,
        experts: &[ExpertWork],
        inputs: &[&Rows],
        outputs: &mut [&mut Rows],
    ) {
        let is_for_cpu = |work: &&ExpertWork| matches!(work.expert, Held::Host(_));
        let for_cpu = Vec::from_iter(experts.iter().filter(is_for_cpu));
        // The CPU gets its inputs before the card's share is queued, or it would wait for that too.
        let on_host =
            for_cpu.first().map(|_| Vec::from_iter(inputs.iter().map(|x| self.on_host(x))));
        let mut jobs = Vec::new();
        let mut rows = 0;
        for work in experts {
            let Held::Card(CardExpert::Cuda(expert)) = work.expert else { continue };
            for assigned in work.rows.chunks(MOST_ROWS / 2) {
                if 2 * jobs.len() == MOST_PRODUCTS || rows + assigned.len() > MOST_ROWS {
                    self.run_jobs(&std::mem::take(&mut jobs), work, inputs, outputs);
                    rows = 0;
                }
                jobs.push((expert, assigned));
                rows += assigned.len();
            }
        }
        if !jobs.is_empty() {
            self.run_jobs(&jobs, &experts[0], inputs, outputs);
        }
        if let Some(on_host) = on_host {
            let apply = |work: &&ExpertWork| self.cpu.run_expert(work, work.rows, &on_host);
            let results: Vec<_> = self.cpu.install(|| for_cpu.par_iter().map(apply).collect());
            let values = Vec::from_iter(results.iter().map(|y| y.values())).concat();
            let latent = inputs[0].width;
            let assigned = for_cpu.iter().flat_map(|work| work.rows);
            let places = Vec::from_iter(assigned.map(|at| place(at, latent, outputs)));
            let places = Memory::holding(&self.driver, &places);
            self.scatter(&self.upload(&values, latent), places.address);
        }
    }

    /// `places` is the address of each row's address.
    fn scatter(&self, y: &Rows, places: u64) {
        self.driver.launch("scatter", [y.count, 1, 1], 256, arguments![&y.memory, places, y.width]);
    }

    /// All jobs have the precision and the activation of `like`.
    fn run_jobs(
        &self,
        jobs: &[Job],
        like: &ExpertWork,
        inputs: &[&Rows],
        outputs: &mut [&mut Rows],
    ) {
        let latent = inputs[0].width;
        let inner = jobs[0].0.inner;
        let assigned = || jobs.iter().flat_map(|(_, rows)| *rows);
        let mut table = Vec::from_iter(assigned().map(|at| inputs[at.tile].row(at.row)));
        let rows = table.len();
        table.extend(assigned().map(|at| place(at, latent, outputs)));
        // Each expert's terms start a group of their own.
        let mut sources = Vec::<u32>::new();
        let mut starts = Vec::new();
        let mut first = 0;
        for (_, assigned) in jobs {
            starts.push((first, sources.len() / GROUP));
            sources.extend(first as u32..(first + assigned.len()) as u32);
            sources.resize(sources.len().next_multiple_of(GROUP), u32::MAX);
            first += assigned.len();
        }
        table.extend(sources.chunks(2).map(|pair| u64::from(pair[0]) | u64::from(pair[1]) << 32));
        let table = Memory::holding(&self.driver, &table);
        let groups = sources.len() / GROUP;
        let word = |index: usize| table.address + (index * size_of::<u64>()) as u64;

        // `outs` pairs the number of a matrix with the rows that take its products.
        let multiply = |x: &Rows, outs: &[(usize, &Rows)]| {
            let terms = (like.precision == Precision::Int8)
                .then(|| self.quantize(x, word(2 * rows), groups));
            let mut products = Vec::new();
            for ((expert, assigned), &(first, group)) in jobs.iter().zip(&starts) {
                let of_group = |terms: &Memory| terms.address + (group * TERM_BLOCK_BYTES) as u64;
                products.extend(outs.iter().map(|(matrix, out)| Product {
                    weights: expert.memory.address + (matrix * expert.memory.bytes / 3) as u64,
                    x: terms.as_ref().map_or(x.row(first), of_group),
                    out: out.row(first),
                    rows: assigned.len(),
                    outputs: out.width,
                }));
            }
            let operands =
                if terms.is_some() { Operands::Mxfp4 { groups } } else { Operands::Mxfp4Exact };
            self.multiply(Queue::Compute, &products, x.width, operands);
        };
        let z = self.gather_from(word(0), rows, latent);
        let [gate, up, y] = [inner, inner, latent].map(|width| self.unset_rows(rows, width));
        multiply(&z, &[(0, &gate), (1, &up)]);
        multiply(&self.situ(gate, &up, like.situ), &[(2, &y)]);
        self.scatter(&y, word(rows));
    }
}

/// Where an expert's result for a row belongs.
fn place(at: &Assignment, latent: usize, outputs: &mut [&mut Rows]) -> u64 {
    outputs[at.tile].row_mut(at.row) + (at.rank * latent * size_of::<f32>()) as u64
}
