//! These need a GPU that fuses `fma`, such as the lavapipe that `tests/vulkan/run` names.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use proptest::prelude::*;

use super::trial::{apply, compare_bits};
use super::*;
use crate::compute::testing::{MadeUpExpert, Random, bits, packed, seeded};
use crate::compute::{BLOCK, Cpu, Device, Kernels, Matrix, Precision};

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The submission ends as if all were well, with none of its tiles done.
    Skipped,
    /// Each dispatch leaves out its last tile.
    CutShort,
    DeviceLost,
}

impl Gpu {
    /// Its bindings are so small that a matrix needs several.
    pub fn for_tests(kind: Kind, kernel: Kernel) -> Arc<Self> {
        let mut gpu = Self::open_as(0, kernel, Reach::EVERYTHING, Some(kind)).unwrap();
        gpu.most_binding_bytes = 40_000;
        Arc::new(gpu)
    }

    /// Makes the submission after so many more fail.
    pub fn fail_after(&self, submissions: usize, fault: Fault) {
        self.faults.lock().unwrap().insert(self.submitted() + submissions, fault);
    }

    /// Returns how many of its workgroups a dispatch is to run.
    pub(super) fn inject_fault(&self, submission: usize, workgroups: u32) -> u32 {
        match self.faults.lock().unwrap().get(&submission) {
            None => workgroups,
            Some(Fault::Skipped) => 0,
            Some(Fault::CutShort) => workgroups - 1,
            Some(Fault::DeviceLost) => {
                self.device.destroy();
                workgroups
            }
        }
    }

    pub fn submitted(&self) -> usize {
        self.submissions.load(Relaxed)
    }

    pub fn failed(&self) -> usize {
        self.failures.load(Relaxed)
    }

    pub fn adopted_bytes(&self) -> usize {
        self.memory.held_bytes()
    }
}

fn cpu() -> Cpu {
    Cpu::new(Kernels::fastest(), 2).unwrap()
}

fn matrix(d: &Cpu, random: &mut Random, outputs: usize, columns: usize) -> Matrix {
    d.matrix(packed(d.kernels(), Precision::Int8, &random.weights(outputs * columns), columns))
}

fn products(d: &Cpu, matrices: [&Matrix; 2], x: &[f32]) -> [Vec<u32>; 2] {
    d.compute(Cpu::TILE_ROWS, || {
        d.linear_each(matrices, &d.upload(x, matrices[0].columns())).map(|out| bits(out.values()))
    })
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_kernels_give_the_cpus_bits_at_any_shape_in_both_kinds_of_memory() {
    let cpu = cpu();
    for (kind, kernel) in [Kind::Unified, Kind::Discrete]
        .into_iter()
        .flat_map(|kind| Kernel::ALL.map(|kernel| (kind, kernel)))
    {
        let gpu = Gpu::for_tests(kind, kernel);
        compare_bits(&gpu, &cpu).unwrap();
        let both = cpu.with_gpu(Arc::clone(&gpu));
        let shapes = (1..=128_usize, 1..9_usize, 1..400_usize, 1..12_usize, 1..20_usize);
        proptest!(seeded(6), |(seed: u64, (rows, blocks, outputs, panels, count) in shapes)| {
            let mut random = Random::new(seed);
            let columns = blocks * BLOCK;
            let matrices = [outputs, 33].map(|outputs| matrix(&both, &mut random, outputs, columns));
            let x = Vec::from_iter(random.floats(rows * columns).iter().map(|value| value.powi(7)));
            let before = gpu.submitted();
            assert_eq!(products(&both, matrices.each_ref(), &x), products(&cpu, matrices.each_ref(), &x));
            let experts = Vec::from_iter((0..count).map(|_| {
                let mut expert = MadeUpExpert::new(columns, panels * BLOCK).unwrap();
                expert.fill(&mut random, 116..=122);
                gpu.adopt(&mut [expert.pages_mut()]);
                expert
            }));
            let x = random.floats(rows.min(40) * columns);
            assert_eq!(bits(&apply(&both, &experts, &x, columns)), bits(&apply(&cpu, &experts, &x, columns)));
            assert!(gpu.submitted() >= before + 3 && gpu.failed() == 0, "{kind:?} {kernel:?}");
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_leaves_to_the_cpu_what_lies_outside_its_bounds_or_its_working_set() {
    let cpu = cpu();
    let gpu = Gpu::for_tests(Kind::Unified, Kernel::Packed);
    let both = cpu.with_gpu(Arc::clone(&gpu));
    let mut random = Random::new(1);
    let weights = matrix(&both, &mut random, 40, 64);
    let submissions_for = |weights: &Matrix, x: &[f32]| {
        let before = gpu.submitted();
        assert_eq!(products(&both, [weights; 2], x), products(&cpu, [weights; 2], x));
        gpu.submitted() - before
    };
    let x = random.floats(20 * 64);
    for (value, expected) in
        [(0.0, 1), (1e-15, 1), (1e-36, 0), (1e30, 0), (f32::NAN, 0), (f32::INFINITY, 0)]
    {
        let mut x = x.clone();
        x[64..96].fill(value);
        assert_eq!(submissions_for(&weights, &x), expected, "{value}");
    }

    let mut expert = MadeUpExpert::new(64, 32).unwrap();
    gpu.adopt(&mut [expert.pages_mut()]);
    let first_scale = 3 * 64 * 32 / 2;
    for (scale, codes, expected) in
        [(120, 0x21, 2), (0, 0x80, 2), (0, 0x21, 0), (87, 0x21, 0), (255, 0, 0)]
    {
        expert.fill(&mut random, 118..=122);
        expert.pages_mut()[..BLOCK / 2].fill(codes);
        expert.pages_mut()[first_scale] = scale;
        let before = gpu.submitted();
        let [found, wanted] =
            [&both, &cpu].map(|d| bits(&apply(d, std::slice::from_ref(&expert), &x, 64)));
        assert_eq!((found, gpu.submitted() - before), (wanted, expected), "{scale} {codes}");
    }

    gpu.memory.allow(0);
    assert_eq!(submissions_for(&matrix(&both, &mut random, 40, 64), &x), 0);
    drop(weights);
    assert_eq!(
        submissions_for(&matrix(&both, &mut random, 40, 64), &x),
        1,
        "its room is free again"
    );
}
