mod accuracy;
mod batching;
mod cards;
mod drafts;
mod drives;
mod faults;
mod files;
mod gpus;
mod jobs;
mod pictures;
mod same_bits;
mod saved_states;

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use super::*;
use crate::checkpoint::fixtures::*;
use crate::checkpoint::{hex, tensors};
use crate::compute::testing::Random;
use crate::compute::{Kernels, Precision, Processor};
use crate::model::{Extension, Pass, Role, Sequence, Start};
use crate::os::reader::ReaderKind;
use crate::store::drives::Locations;
use crate::store::experts::{Experts, Room};
use crate::text::Prompt;

const SPINES: [Precision; 2] = [Precision::Int8, Precision::Bf16];

fn options(spine: Precision) -> Options {
    Options { spine, threads: 2, ..Options::default() }
}

fn request(ids: &[u32], max_new: usize) -> Generation {
    let prompt = Prompt::raw(ids.to_vec());
    Generation { prompt, max_new: Some(max_new), ..Generation::default() }
}

fn try_load(root: &Path, options: Options) -> Result<Engine> {
    try_load_from(&Locations { root: root.into(), ..Locations::default() }, options)
}

/// With no cache, until a request sizes it.
fn try_load_from(locations: &Locations, options: Options) -> Result<Engine> {
    let mut engine =
        Opened::new(locations, options)?.plan_for(&request(&[0], 1))?.load(|_| {}, |_| {})?;
    resize_cache(&mut engine, 0);
    Ok(engine)
}

fn resize_cache(engine: &mut Engine, slots: usize) {
    engine.runner.experts.resize(Room { slots, ring: Experts::least_ring(engine.config()) });
}

fn load(root: &Path, options: Options) -> Engine {
    try_load(root, options).unwrap()
}

fn generate(engine: &mut Engine, request: Generation) -> Result<Reply> {
    engine.generate(request, &AtomicBool::new(false), |_, _| Ok(())).map(|run| run.reply)
}

fn logits_sha256(engine: &mut Engine, prompt: &[u32]) -> String {
    hex(&generate(engine, request(prompt, 3)).unwrap().answers[0]
        .end
        .as_ref()
        .unwrap()
        .logits_sha256)
}

/// Ordinary ids of the smallest vocabulary.
fn random_ids(seed: u64, count: usize) -> Vec<u32> {
    Random::new(seed).bytes(count, 0..=255).into_iter().map(u32::from).collect()
}

fn extension(start: Start<Processor>, ids: &[u32]) -> Extension<'_, Processor> {
    Extension { start, ids, logits: ids.len(), role: Role::Lasting }
}

fn fresh(engine: &Engine) -> Start<Processor> {
    Start::From(engine.runner.model.new_sequence())
}

/// Each extension's logits end to end, and its sequence.
type Passed = (Vec<Vec<f32>>, Vec<Sequence<Processor>>);

fn start_pass(engine: &Engine, extensions: Vec<Extension<Processor>>) -> Result<Pass<Processor>> {
    let runner = &engine.runner;
    let ids = Vec::from_iter(extensions.iter().flat_map(|extension| extension.ids).copied());
    Ok(Pass::new(
        &runner.model,
        &runner.processor,
        extensions,
        runner.embed(&Vec::from_iter(ids.into_iter().map(inputs::Input::Token)))?,
    ))
}

fn try_pass(engine: &mut Engine, extensions: Vec<Extension<Processor>>) -> Result<Passed> {
    let mut all = vec![Vec::new(); extensions.len()];
    let mut pass = start_pass(engine, extensions)?;
    let runner = &mut engine.runner;
    (0..runner.config().num_hidden_layers).try_for_each(|_| runner.advance(&mut pass))?;
    pass.read_logits(&runner.model, &runner.processor, |index, _, logits| {
        all[index].extend(logits)
    })?;
    let sequences = pass.finish(&runner.model, &runner.processor, &[]);
    Ok((all, sequences))
}

fn pass(engine: &mut Engine, extensions: Vec<Extension<Processor>>) -> Passed {
    try_pass(engine, extensions).unwrap()
}

fn logits_alone(engine: &mut Engine, ids: &[u32]) -> Vec<f32> {
    let extension = extension(fresh(engine), ids);
    pass(engine, vec![extension]).0.remove(0)
}
