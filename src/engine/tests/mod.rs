mod accuracy;
mod drives;
mod files;
mod same_bits;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::*;
use crate::checkpoint::fixtures::*;
use crate::checkpoint::{hex, tensors};
use crate::experts::Room;
use crate::kernels::KernelChoice;
use crate::kernels::testing::Random;
use crate::model::Start;

const SPINES: [Precision; 2] = [Precision::Int8, Precision::Bf16];

fn options(spine: Precision) -> Options {
    let kernels = Kernels::choose(KernelChoice::Auto).unwrap();
    Options {
        spine,
        kernels,
        threads: 2,
        reader: ReaderKind::Auto,
        memory_bytes: None,
        pass_rows: None,
    }
}

fn request(prompt: &[u32], max_new: usize) -> Request {
    Request { prompt: prompt.to_vec(), max_new: Some(max_new), top: 0 }
}

fn try_load(root: &Path, options: Options) -> Result<Engine> {
    try_load_from(&Locations { root: root.into(), ..Locations::default() }, options)
}

fn try_load_from(locations: &Locations, options: Options) -> Result<Engine> {
    Opened::new(locations, options)?.plan(&request(&[0], 1))?.load(|_| {})
}

fn resize_cache(engine: &mut Engine, slots: usize) {
    engine.experts.resize(Room { slots, ring: Experts::least_ring(engine.config()) });
}

fn load(root: &Path, options: Options) -> Engine {
    try_load(root, options).unwrap()
}

fn generate(engine: &mut Engine, request: &Request) -> Result<Reply> {
    engine.generate(request, &AtomicBool::new(false), |_| Ok(())).map(|(reply, _)| reply)
}

fn logits_sha256(engine: &mut Engine, prompt: &[u32]) -> String {
    hex(&generate(engine, &request(prompt, 3)).unwrap().logits_sha256())
}

/// Ordinary ids of the smallest vocabulary.
fn random_ids(seed: u64, count: usize) -> Vec<u32> {
    Random::new(seed).bytes(count, 0..=255).into_iter().map(u32::from).collect()
}

fn extension(start: Start<Cpu>, ids: &[u32]) -> Extension<'_, Cpu> {
    Extension { start, ids, logits: ids.len() }
}

fn fresh(engine: &Engine) -> Start<Cpu> {
    Start::From(engine.model.new_sequence())
}

/// One pass. Returns each extension's logits end to end, and its sequence.
fn pass(
    engine: &mut Engine,
    extensions: Vec<Extension<Cpu>>,
) -> (Vec<Vec<f32>>, Vec<Sequence<Cpu>>) {
    let mut all = vec![Vec::new(); extensions.len()];
    let sequences =
        engine.run_pass(extensions, |_| Ok(true), |index, _, logits| all[index].extend(logits));
    (all, sequences.unwrap().unwrap())
}

fn logits_alone(engine: &mut Engine, ids: &[u32]) -> Vec<f32> {
    let extension = extension(fresh(engine), ids);
    pass(engine, vec![extension]).0.remove(0)
}
