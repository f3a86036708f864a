//! The 8-bit products of a wide pass, handed to a GPU. The CPU quantises their inputs, and makes any product that
//! the GPU declines.

use std::sync::atomic::Ordering;

use rayon::prelude::*;

use super::experts::{Job, Outputs};
use super::rows::Rows;
use super::{Cpu, TILE_ROWS, rowwise};
use crate::compute::wgpu::{Gpu, Product, Reach, TermPair, Weights, has_usual_scales};
use crate::compute::{Assignment, BLOCK, Expert, Held, Matrix, Precision, Widths};

/// The most experts in one submission. Two submissions take turns, so that the GPU has work while the CPU prepares
/// the other.
pub const JOBS_AT_ONCE: usize = 8;

impl Cpu {
    /// The GPU, if the present pass is wide enough for it.
    pub fn gpu_in_use(&self) -> Option<&Gpu> {
        let is_wide = self.pass_rows.load(Ordering::Relaxed) > Reach::NARROW_PASS;
        self.gpu.as_deref().filter(|gpu| is_wide && !gpu.is_given_up())
    }

    pub(super) fn trunk_products_on_gpu<const N: usize>(
        &self,
        all: [&Matrix; N],
        x: &Rows,
    ) -> Option<[Rows; N]> {
        let gpu = self.gpu_in_use()?;
        let outputs: usize = all.iter().map(|matrix| matrix.rows()).sum();
        let is_worth_it =
            x.count() >= gpu.reach.trunk_rows && outputs * x.values().len() >= gpu.reach.least_work;
        let can_take = |matrix: &&Matrix| {
            assert_eq!(matrix.columns(), x.width());
            matrix.precision() == Precision::Int8 && gpu.can_reach(Weights::Trunk(matrix))
        };
        if !(is_worth_it && all.iter().all(can_take)) {
            return None;
        }
        let products =
            all.map(|matrix| Product { weights: Weights::Trunk(matrix), rows: 0..x.count() });
        let rows = Vec::from_iter(x.values().chunks(x.width()));
        gpu.multiply(
            &products,
            |pairs| self.fill_terms(pairs, &rows),
            |results| {
                std::array::from_fn(|index| {
                    let width = all[index].rows();
                    self.new_rows(x.count(), width, |row, out| {
                        out.copy_from_slice(&results[index][row * width..][..width]);
                    })
                })
            },
        )
    }

    fn fill_terms(&self, pairs: &mut [TermPair], rows: &[&[f32]]) -> bool {
        let fill = |scratch: &mut Vec<u32>, (pairs, row): (&mut [TermPair], &&[f32])| {
            self.kernels.vectorize(
                #[inline(always)]
                || TermPair::fill(pairs, row, scratch),
            )
        };
        let rows = pairs.par_chunks_mut(rows[0].len() / BLOCK).zip(rows);
        rows.map_init(Vec::new, fill).all(|is_within| is_within)
    }

    pub(super) fn suits_gpu(&self, gpu: &Gpu, &(work, rows): &Job) -> bool {
        let Expert { gate, up, down } = expert_of(&(work, rows));
        let can_take = |matrix| {
            gpu.can_reach(Weights::Expert(matrix))
                && self.kernels.vectorize(
                    #[inline(always)]
                    || has_usual_scales(matrix),
                )
        };
        work.precision == Precision::Int8
            && rows.len() >= gpu.reach.expert_rows
            && 3 * gate.rows() * gate.columns() * rows.len() >= gpu.reach.least_work
            && [gate, up, down].into_iter().all(can_take)
    }

    /// Returns whether the GPU has done the jobs. If not, no output has been touched.
    pub(super) fn run_jobs_on_gpu(
        &self,
        gpu: &Gpu,
        jobs: &[Job],
        inputs: &[&Rows],
        outputs: &Outputs,
    ) -> bool {
        let mut end = 0;
        let ranges = Vec::from_iter(jobs.iter().map(|(_, rows)| {
            end += rows.len();
            end - rows.len()..end
        }));
        let product = |matrix, job: usize| Product {
            weights: Weights::Expert(matrix),
            rows: ranges[job].clone(),
        };
        let experts = || jobs.iter().map(expert_of).enumerate();
        let widening = experts()
            .flat_map(|(job, Expert { gate, up, .. })| [product(gate, job), product(up, job)]);
        let narrowing = experts().map(|(job, expert)| product(&expert.down, job));

        let assigned = jobs.iter().flat_map(|(_, rows)| *rows);
        let z = Vec::from_iter(assigned.map(|at| inputs[at.tile].row(at.row)));
        let activate = |results: &[&[f32]]| -> Vec<Rows> {
            let each = jobs.par_iter().zip(results.par_chunks(2));
            each.map(|(job, results)| self.activate(job, results[0], results[1])).collect()
        };
        let fill = |pairs: &mut _| self.fill_terms(pairs, &z);
        let Some(inner) = gpu.multiply(&Vec::from_iter(widening), fill, activate) else {
            return false;
        };
        let inner =
            Vec::from_iter(inner.iter().flat_map(|rows| rows.values().chunks(rows.width())));
        let scatter = |results: &[&[f32]]| {
            jobs.par_iter().zip(results).for_each(|((_, rows), y)| {
                let rows_of_y = y.par_chunks(y.len() / rows.len());
                rows_of_y.zip(*rows).for_each(|(y, at): (_, &Assignment)| outputs.write(at, y));
            });
        };
        let fill = |pairs: &mut _| self.fill_terms(pairs, &inner);
        gpu.multiply(&Vec::from_iter(narrowing), fill, scatter).is_some()
    }

    fn activate(&self, (work, rows): &Job, gate: &[f32], up: &[f32]) -> Rows {
        let width = gate.len() / rows.len();
        self.new_rows(
            rows.len(),
            width,
            #[inline(always)]
            |row, out| {
                out.copy_from_slice(&gate[row * width..][..width]);
                rowwise::situ(out, &up[row * width..][..width], work.situ);
            },
        )
    }

    /// What a GPU adds to the scratch memory of a pass: a second tile's products, and its experts' inner rows. Its
    /// workspaces are resident before memory is planned.
    pub fn bytes_for_gpu(widths: &Widths) -> usize {
        let floats = widths.passing + 2 * JOBS_AT_ONCE * widths.expert[1];
        TILE_ROWS * floats * size_of::<f32>()
    }
}

fn expert_of<'a>((work, _): &Job<'a>) -> &'a Expert<'a> {
    let Held::Host(expert) = &work.expert else { unreachable!("a card keeps its own") };
    expert
}
