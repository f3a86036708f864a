//! Routed experts, each applied once to all the rows that chose it.

use std::sync::Mutex;

use rayon::prelude::*;

use super::offload::JOBS_AT_ONCE;
use super::rows::Rows;
use super::{Cpu, TILE_ROWS};
use crate::compute::{Assignment, Device, ExpertWork, Held};

/// Experts in progress at once. Several keep all threads busy across one's phases; the number
/// bounds their scratch.
pub const EXPERTS_AT_ONCE: usize = 4;

/// An expert, and up to a tile of its rows.
pub(super) type Job<'a> = (&'a ExpertWork<'a>, &'a [Assignment]);

/// The tiles that take the experts' results.
pub(super) struct Outputs<'a>(Vec<Mutex<&'a mut Rows>>);

impl Outputs<'_> {
    pub fn write(&self, &Assignment { tile, row, rank }: &Assignment, y: &[f32]) {
        let mut out = self.0[tile].lock().expect("no holder panics");
        let start = row * out.width() + rank * y.len();
        out.values_mut()[start..][..y.len()].copy_from_slice(y);
    }
}

impl Cpu {
    pub(super) fn run_experts(
        &self,
        experts: &[ExpertWork],
        inputs: &[&Rows],
        outputs: &mut [&mut Rows],
    ) {
        let outputs = Outputs(outputs.iter_mut().map(|out| Mutex::new(&mut **out)).collect());
        let jobs = experts
            .iter()
            .flat_map(|work| work.rows.chunks(TILE_ROWS).map(move |rows| (work, rows)));
        let jobs = Vec::from_iter(jobs);
        let Some(gpu) = self.gpu_in_use() else { return self.run_jobs(&jobs, inputs, &outputs) };
        let (for_gpu, for_cpu): (Vec<_>, Vec<_>) =
            jobs.into_par_iter().partition(|job| self.suits_gpu(gpu, job));
        // Returns the jobs that the GPU has declined.
        let offload = |jobs: &[_]| {
            let is_declined = |jobs: &&[Job]| !self.run_jobs_on_gpu(gpu, jobs, inputs, &outputs);
            Vec::from_iter(jobs.chunks(JOBS_AT_ONCE).filter(is_declined).flatten().copied())
        };
        let (first, second) = for_gpu.split_at(for_gpu.len() / 2);
        let (declined, ()) = rayon::join(
            || rayon::join(|| offload(first), || offload(second)),
            || self.run_jobs(&for_cpu, inputs, &outputs),
        );
        self.run_jobs(&[declined.0, declined.1].concat(), inputs, &outputs);
    }

    fn run_jobs(&self, jobs: &[Job], inputs: &[&Rows], outputs: &Outputs) {
        for jobs in jobs.chunks(EXPERTS_AT_ONCE) {
            jobs.par_iter().with_max_len(1).for_each(|&(work, rows)| {
                let y = self.run_expert(work, rows, inputs);
                for (index, at) in rows.iter().enumerate() {
                    outputs.write(at, y.row(index));
                }
            });
        }
    }

    /// Applies one expert to up to a tile of rows.
    pub fn run_expert(&self, work: &ExpertWork, rows: &[Assignment], inputs: &[&Rows]) -> Rows {
        let Held::Host(expert) = &work.expert else { unreachable!("a card keeps its own") };
        let z = self.gather(&rows.iter().map(|at| (inputs[at.tile], at.row)).collect::<Vec<_>>());
        let gate = self.expert_product(&expert.gate, &z, work.precision);
        let up = self.expert_product(&expert.up, &z, work.precision);
        self.expert_product(&expert.down, &self.situ(gate, &up, work.situ), work.precision)
    }
}
