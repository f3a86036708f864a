//! The portable GPU against the CPU. These need a GPU that fuses `fma`, such as the lavapipe that
//! `tests/vulkan/run` names.

use std::sync::Arc;

use super::drafts::employ;
use super::*;
use crate::compute::testing::bits;
use crate::compute::wgpu::tests::Fault;
use crate::compute::wgpu::{Gpu, Kernel, Kind};
use crate::engine::draft::scripted::Scripted;

fn load_with(gpu: &Arc<Gpu>, root: &Path) -> Engine {
    let locations = Locations { root: root.into(), ..Locations::default() };
    let mut opened = Opened::new(&locations, options(Precision::Int8)).unwrap();
    opened.processor = Processor::Cpu(Arc::new(opened.processor.cpu().with_gpu(Arc::clone(gpu))));
    opened.plan_for(&request(&[0], 1)).unwrap().load(|_| {}, |_| {}).unwrap()
}

fn cpu_hash(root: &Path, prompt: &[u32]) -> String {
    logits_sha256(&mut load(root, options(Precision::Int8)), prompt)
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gives_the_cpus_hash_at_any_pass_size_with_an_evicting_cache_and_a_streamed_trunk() {
    let cases = [
        ("tiny", Kind::Unified, Kernel::Floats, 140),
        ("sparse", Kind::Unified, Kernel::Packed, 140),
        ("tiny", Kind::Discrete, Kernel::Packed, 60),
    ];
    for (name, kind, kernel, length) in cases {
        let model = write(document(name), 1);
        let prompt = random_ids(2, length);
        let expected = cpu_hash(model.path(), &prompt);
        let gpu = Gpu::for_tests(kind, kernel);
        let idle_bytes = gpu.adopted_bytes();
        let mut engine = load_with(&gpu, model.path());
        engine.runner.plan.most_cache_bytes = 20 * Experts::slot_bytes(engine.config());
        for rows in [4096, 47, 20] {
            engine.scheduler.settings.most_rows = rows;
            let before = gpu.submitted();
            assert_eq!(logits_sha256(&mut engine, &prompt), expected, "{name} {kind:?} {rows}");
            assert!(gpu.submitted() > before && gpu.failed() == 0);
        }
        // A streamed matrix is read into the pages of one that the GPU has just used.
        let resident = bits(&logits_alone(&mut engine, &prompt[..30]));
        engine.runner.trunk.resize(0).unwrap();
        assert_eq!(bits(&logits_alone(&mut engine, &prompt[..30])), resident);
        drop(engine);
        assert_eq!(gpu.adopted_bytes(), idle_bytes, "all pages are given back");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_failures_change_no_bit_and_one_that_keeps_failing_is_given_up() {
    let model = write(document("tiny"), 1);
    let prompt = random_ids(3, 24);
    let expected = cpu_hash(model.path(), &prompt);
    let faults = [Fault::Skipped, Fault::CutShort, Fault::Skipped];
    for (kind, faults) in [
        (Kind::Unified, &faults[..]),
        (Kind::Discrete, &faults),
        (Kind::Unified, &[Fault::DeviceLost]),
    ] {
        let gpu = Gpu::for_tests(kind, Kernel::Packed);
        let mut engine = load_with(&gpu, model.path());
        for (count, &fault) in faults.iter().enumerate() {
            assert_eq!((gpu.failed(), gpu.is_given_up()), (count, false));
            // Each falls on another kind of product.
            gpu.fail_after(11 + 3 * count, fault);
            assert_eq!(logits_sha256(&mut engine, &prompt), expected, "{kind:?} {fault:?}");
        }
        let before = gpu.submitted();
        assert_eq!(logits_sha256(&mut engine, &prompt), expected);
        assert!(gpu.is_given_up() && gpu.submitted() == before);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_takes_no_decode_step_and_wide_steps_with_drafts_keep_their_tokens() {
    let model = write(document("tiny"), 1);
    let gpu = Gpu::for_tests(Kind::Unified, Kernel::Packed);
    let mut engine = load_with(&gpu, model.path());
    let prompt = random_ids(4, 5);
    generate(&mut engine, request(&prompt, 4)).unwrap();
    assert_eq!(gpu.submitted(), 0);

    let sampling = Sampling { temperature: 1.0, ..Sampling::default() };
    let many =
        || Generation { more_choices: 39, sampling: sampling.clone(), ..request(&prompt, 8) };
    let expected =
        generate(&mut load(model.path(), options(Precision::Int8)), many()).unwrap().answers;
    let texts = expected.iter().map(|answer| [prompt.clone(), answer.ids()].concat()).collect();
    employ(&mut engine, Scripted { texts, acceptance: 80 }, 3, true);
    let run = engine.generate(many(), &AtomicBool::new(false), |_, _| Ok(())).unwrap();
    assert_eq!(run.reply.answers, expected);
    assert!(gpu.submitted() > 0 && run.totals.drafts.accepted > 0);
}
