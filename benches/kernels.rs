//! The kernels at K3's widths, on all cores: `cargo bench [-- WORD...]` runs the cases whose names
//! have all the words.
//!
//! Machines are noisy, so each round is timed next to the machine's ceilings: a plain read of
//! memory, and a loop of nothing but multiply-adds. Medians are shown.

#[expect(dead_code, reason = "kernels read no disk")]
#[path = "common/ceilings.rs"]
mod ceilings;

use std::hint::black_box;
use std::time::Instant;

use millrace::internals::compute::*;
use millrace::internals::os::Pages;

const HIDDEN: usize = 7168;
const LATENT: usize = 3584;
const INNER: usize = 3072;
const HEADS: usize = 96;
const ROUNDS: usize = 9;
/// Weights are used in turn from about this many, so that they come from memory and not a cache.
const WORKING_SET_BYTES: usize = 600 << 20;

struct Bench {
    cpu: Cpu,
    words: Vec<String>,
    memory: Pages,
}

/// What one call of a case does.
struct Work {
    rows: usize,
    bytes: usize,
    multiply_adds: usize,
}

impl Bench {
    fn name(&self, case: &str) -> String {
        format!("{} {case}", self.cpu.kernels().name())
    }

    fn wants(&self, case: &str) -> bool {
        self.words.iter().all(|word| self.name(case).split(' ').any(|part| part == word))
    }

    /// `call` gets a running count, by which it picks its weights.
    fn measure(&self, case: &str, work: Work, mut call: impl FnMut(usize) + Send) {
        let mut calls = 0;
        let kernels = self.cpu.kernels();
        let unit = if case.contains("int8") { "int8" } else { "f32" };
        let mut round = || {
            let memory_rate = ceilings::memory_rate(kernels, &self.memory);
            let ceiling =
                if unit == "int8" { ceilings::int8_rate() } else { ceilings::f32_rate(kernels) };
            let first = calls;
            let started = Instant::now();
            while started.elapsed().as_millis() < 60 {
                call(calls);
                calls += 1;
            }
            let per_second = (calls - first) as f64 / started.elapsed().as_secs_f64();
            [
                per_second,
                per_second * work.bytes as f64 / memory_rate,
                per_second * work.multiply_adds as f64 / ceiling,
            ]
        };
        let rounds = self.cpu.compute(work.rows, || [(); ROUNDS].map(|()| round()));
        let [per_second, of_memory, of_ceiling] = [0, 1, 2].map(|figure| {
            let mut values = rounds.map(|round| round[figure]);
            values.sort_by(f64::total_cmp);
            values[ROUNDS / 2]
        });
        let of_ceiling = match of_ceiling.is_nan() {
            true => String::new(),
            false => format!(" {:4.0} % of {unit}", 100.0 * of_ceiling),
        };
        println!(
            "{:24} {:4} rows {:7.1} G multiply-adds/s {:6.1} GB/s {:4.0} % of memory{of_ceiling}",
            self.name(case),
            work.rows,
            per_second * work.multiply_adds as f64 / 1e9,
            per_second * work.bytes as f64 / 1e9,
            100.0 * of_memory,
        );
    }

    fn trunk(&self, case: &str, precision: Precision) {
        let cpu = &self.cpu;
        let outputs = 6144;
        let mut random = Random::new(1);
        let weights = random.weights(64 * HIDDEN).repeat(outputs / 64);
        let bytes = precision.matrix_bytes(outputs, HIDDEN);
        let matrices: Vec<_> = (0..WORKING_SET_BYTES / bytes)
            .map(|_| packed(cpu.kernels(), precision, &weights, HIDDEN))
            .collect();
        for rows in [1, 4, 16, 128] {
            let x = random.floats(rows * HIDDEN);
            self.measure(
                case,
                Work { rows, bytes, multiply_adds: rows * outputs * HIDDEN },
                |call| {
                    black_box(
                        cpu.linear(&matrices[call % matrices.len()], &cpu.upload(&x, HIDDEN)),
                    );
                },
            );
        }
    }

    fn experts(&self, case: &str, precision: Precision) {
        let cpu = &self.cpu;
        let weights = LATENT * INNER;
        let at_once = 4;
        let mut random = Random::new(2);
        let matrix =
            [random.bytes(weights / 2, 0..=255), random.bytes(weights / BLOCK, 119..=121)].concat();
        let mut stored = Pages::for_weights(WORKING_SET_BYTES).unwrap();
        for copy in stored.chunks_exact_mut(matrix.len()) {
            copy.copy_from_slice(&matrix);
        }
        let view = |index: usize, columns| {
            let index = index % (stored.len() / matrix.len());
            let (codes, scales) =
                stored[index * matrix.len()..][..matrix.len()].split_at(weights / 2);
            Mxfp4Runs::new(vec![codes], scales, columns)
        };
        for rows in [1, 2, 9, 36, 128] {
            let z = cpu.upload(&random.floats(rows * LATENT), LATENT);
            let mut outputs = cpu.zeros(rows, LATENT);
            let assigned: Vec<_> =
                (0..rows).map(|row| Assignment { tile: 0, row, rank: 0 }).collect();
            let work = Work {
                rows,
                bytes: 3 * at_once * matrix.len(),
                multiply_adds: 3 * at_once * rows * weights,
            };
            self.measure(case, work, |call| {
                let expert = |index| ExpertWork {
                    expert: Held::Host(Expert {
                        gate: view(3 * index, LATENT),
                        down: view(3 * index + 1, INNER),
                        up: view(3 * index + 2, LATENT),
                    }),
                    rows: &assigned,
                    precision,
                    situ: Situ { gate_beta: 4.0, up_beta: 25.0 },
                };
                cpu.apply_experts(
                    &Vec::from_iter((call * at_once..).take(at_once).map(expert)),
                    &[&z],
                    &mut [&mut outputs],
                );
            });
        }
    }

    fn kda(&self, case: &str) {
        let cpu = &self.cpu;
        let shape = DeltaShape { heads: HEADS, head_dim: 128, taps: 4 };
        let channels = HEADS * shape.head_dim;
        let mut random = Random::new(3);
        let weights = DeltaWeights {
            shape,
            convolutions: [(); 3].map(|()| random.floats(shape.taps * channels)),
            a_log: random.floats(HEADS),
            dt_bias: random.floats(channels),
            gate_lower_bound: -5.0,
        };
        let mut states = vec![cpu.delta_state(shape); 32];
        for rows in [1, 128] {
            let mut input = |width| cpu.upload(&random.floats(rows * width), width);
            let inputs = DeltaInputs {
                qkv: [(); 3].map(|()| input(channels)),
                f: input(channels),
                beta: input(HEADS),
            };
            let mut out = cpu.zeros(rows, channels);
            let cells = channels * shape.head_dim;
            self.measure(
                case,
                Work { rows, bytes: 2 * 4 * cells, multiply_adds: 4 * rows * cells },
                |call| {
                    cpu.delta_rule(
                        &weights.borrowed(),
                        &inputs.borrowed(),
                        0..rows,
                        &mut states[call % 32],
                        &mut out,
                    );
                },
            );
        }
    }

    fn mla(&self, case: &str) {
        let cpu = &self.cpu;
        let positions = 10_240;
        let latent = 512;
        let shared = 64;
        let mut random = Random::new(4);
        let mut entries = Default::default();
        let some = cpu.upload(&random.floats(128 * (latent + shared)), latent + shared);
        for _ in 0..positions / 128 {
            cpu.remember(&mut entries, &[&some], 0..128);
        }
        for rows in [1, 16] {
            let mut query = |width| cpu.upload(&random.floats(rows * HEADS * width), HEADS * width);
            let queries = Queries {
                heads: HEADS,
                latent: &query(latent),
                shared: &query(shared),
                scale: 0.07,
                index: None,
            };
            let pasts: Vec<_> = (0..rows)
                .map(|_| Past { entries: &entries, index_keys: &entries, positions })
                .collect();
            let multiply_adds = rows * positions * HEADS * (2 * latent + shared);
            self.measure(
                case,
                Work { rows, bytes: 4 * positions * (latent + shared), multiply_adds },
                |_| {
                    black_box(cpu.attend(&queries, &pasts));
                },
            );
        }
    }
}

fn main() {
    type Case = fn(&Bench, &str);
    let cases: [(&str, Case); 6] = [
        ("trunk int8", |bench, case| bench.trunk(case, Precision::Int8)),
        ("experts int8", |bench, case| bench.experts(case, Precision::Int8)),
        ("trunk bf16", |bench, case| bench.trunk(case, Precision::Bf16)),
        ("experts bf16", |bench, case| bench.experts(case, Precision::Bf16)),
        ("kda", Bench::kda),
        ("mla", Bench::mla),
    ];
    let words: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    // The scalar set comes first, and is a definition rather than a contender.
    for kernels in Kernels::available().into_iter().skip(1).rev() {
        let mut memory = Pages::for_weights(WORKING_SET_BYTES).unwrap();
        memory.touch();
        let bench =
            Bench { cpu: Cpu::new(kernels, threads).unwrap(), words: words.clone(), memory };
        for (case, run) in cases.iter().filter(|(case, _)| bench.wants(case)) {
            run(&bench, case);
        }
    }
}
