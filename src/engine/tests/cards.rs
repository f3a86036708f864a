//! The card against the CPU. `cuda_` tests are small enough for the made-up driver of `tests/cuda`, and
//! `card_` tests need a real card.

use super::accuracy::assert_golden;
use super::drafts::{Branching, employ};
use super::*;
use crate::checkpoint::tests::assert_golden_shards;
use crate::compute::testing::bits;
use crate::engine::draft::scripted::Scripted;
use crate::engine::runner::Runner;
use crate::plan::card_plan::CardPlan;
use crate::plan::load::Load;
use crate::store::experts::Counts;

fn on_card(spine: Precision) -> Options {
    Options { device: DeviceChoice::Card(None), ..options(spine) }
}

/// A real card loses some memory, upon which the plan would size the caches again.
fn fix_caches(engine: &mut Engine, on_host: usize, on_card: usize) {
    engine.runner.plan.card.as_mut().unwrap().ignore_losses();
    resize_cache(engine, on_host);
    engine.runner.experts.resize_on_card(on_card, 0);
}

/// Ceilings at which the card holds little of the spine, half, most and all.
fn ceilings(config: &Config, spine: Precision, positions: usize) -> [Option<u64>; 4] {
    let plan = |bytes: usize| CardPlan::new(config, spine, Some(bytes as u64), 1 << 40).ok();
    let all = plan(1 << 39).unwrap().residency.card_bytes;
    let least_for = |tenths: usize| {
        let suits = |plan: CardPlan| {
            plan.residency.card_bytes >= all / 10 * tenths
                && plan.spare_bytes(Load::of(positions), 1).is_some()
        };
        Some(
            crate::plan::memory::largest(1 << 39, |bytes| !plan(bytes).is_some_and(suits)) as u64
                + 1,
        )
    };
    [least_for(0), least_for(5), least_for(9), None]
}

fn assert_same_hashes(name: &str, root: &Path, length: usize, pass_rows: &[usize]) {
    let prompt = random_ids(2, length);
    for spine in SPINES {
        let mut on_cpu =
            load(root, Options { threads: Options::default().threads, ..options(spine) });
        let expected = logits_sha256(&mut on_cpu, &prompt);
        let ceilings = ceilings(on_cpu.config(), spine, length + 3);
        drop(on_cpu);
        for card_bytes in ceilings {
            let mut engine = load(
                root,
                Options { card_bytes, threads: Options::default().threads, ..on_card(spine) },
            );
            let residency = engine.runner.plan.residency.clone();
            // The least card has room for narrow passes only.
            for &rows in &pass_rows[..if card_bytes == ceilings[0] { 1 } else { pass_rows.len() }] {
                engine.scheduler.settings.most_rows = rows;
                let found = logits_sha256(&mut engine, &prompt);
                let on_card = residency.on_card.len();
                let on_host = residency.order.len();
                assert!(
                    on_host > 0 || card_bytes != ceilings[0],
                    "the least card splits the trunk"
                );
                println!(
                    "{name} {spine:?}, {on_card} matrices on the card and {on_host} on the host, up to {rows} rows: {found}"
                );
                assert_eq!(found, expected);
            }
            let card = engine.runner.processor.card().unwrap();
            let peak = card.profile().driver_bytes + card.peak_bytes();
            assert!(
                card_bytes.is_none_or(|ceiling| peak as u64 <= ceiling),
                "{peak} for {card_bytes:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_no_split_or_pass_size_changes_the_hash_and_the_ceiling_holds() {
    assert_same_hashes("miniature", write(miniature(), 1).path(), 137, &[4096, 13]);
}

#[test]
#[ignore = "needs a real card"]
fn card_matches_the_goldens_and_the_cpu() {
    for name in ["tiny", "sparse"] {
        let model = write(document(name), 1);
        assert_golden(name, model.path(), on_card(Precision::Bf16));
        assert_same_hashes(name, model.path(), 40, &[4096, 3, 17]);
        // Past a tile, and past one wave of attention.
        let hash = |options| logits_sha256(&mut load(model.path(), options), &random_ids(3, 1300));
        assert_eq!(SPINES.map(on_card).map(hash), SPINES.map(options).map(hash));
    }
    assert_golden("chat", write(document("chat"), 1).path(), on_card(Precision::Bf16));
}

#[test]
#[ignore = "needs a real card, and SLICE to name a directory from `millrace synth --preset slice`"]
fn slice_on_a_card_gives_its_goldens_and_the_cpus_bits() {
    let root = PathBuf::from(std::env::var_os("SLICE").unwrap());
    assert_golden_shards("slice", &root);
    assert_golden("slice", &root, on_card(Precision::Bf16));
    assert_same_hashes("slice", &root, 20, &[4096, 7]);
}

#[test]
#[ignore = "needs a card"]
fn cuda_caches_add_up_and_hold_no_expert_twice() {
    let model = write(miniature(), 1);
    let ids = random_ids(3, 16);
    let expected = bits(&logits_alone(&mut load(model.path(), options(Precision::Int8)), &ids));
    let counts = [[0, 0], [12, 0], [6, 6], [0, 12], [0, 22]].map(|[on_host, card_slots]| {
        let mut engine = load(model.path(), on_card(Precision::Int8));
        fix_caches(&mut engine, on_host, card_slots);
        let mut start = fresh(&engine);
        let mut found = Vec::new();
        for id in ids.chunks(1) {
            let (logits, mut sequences) = pass(&mut engine, vec![extension(start, id)]);
            found.extend(bits(&logits[0]));
            start = Start::From(sequences.remove(0));
        }
        assert_eq!(found, expected);
        let [on_host, on_card, on_both] = engine.runner.experts.held();
        assert!(on_card <= card_slots && on_both == 0 && on_host + on_card <= 22);
        (on_host + on_card, engine.runner.experts.counts())
    });
    assert_eq!([counts[0].0, counts[1].0, counts[2].0, counts[3].0], [0, 12, 12, 12]);
    let [.., (_, evicting), (_, whole)] = counts;
    let hits_stay_on_the_card = evicting.hits > 0 && evicting.sent <= evicting.reads;
    assert!(whole.sent <= 22 && hits_stay_on_the_card, "{counts:?}");
}

#[test]
#[ignore = "needs a card"]
fn cuda_the_cpu_takes_experts_that_would_queue_and_a_trunk_streams_from_its_drive() {
    let document = changed(miniature(), serde_json::json!({ "num_experts_per_token": 11 }));
    let model = write(document, 1);
    let ids = random_ids(3, 30);
    let mut on_cpu = load(model.path(), options(Precision::Int8));
    for card_bytes in [None, ceilings(on_cpu.config(), Precision::Int8, 30)[1]] {
        let mut engine = load(model.path(), Options { card_bytes, ..on_card(Precision::Int8) });
        fix_caches(&mut engine, 22, 0);
        engine.runner.trunk.resize(0).unwrap();
        for ids in [&ids[..], &ids[..2]] {
            let before = engine.totals();
            assert_eq!(
                bits(&logits_alone(&mut engine, ids)),
                bits(&logits_alone(&mut on_cpu, ids))
            );
            let Totals { experts, trunk_bytes, .. } = engine.totals().since(&before);
            assert_eq!(trunk_bytes > 0, card_bytes.is_some());
            // Beside a small card, the CPU may be busy with the shared experts throughout.
            if card_bytes.is_none() || ids.len() > 2 {
                let sends_all = experts.sent == experts.hits + experts.reads;
                assert_eq!(sends_all, ids.len() > 2, "only a wide pass sends all");
            }
        }
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_experts_sent_ahead_change_no_bit_even_if_another_pass_comes_between() {
    let changes = serde_json::json!({ "num_experts": 64, "num_experts_per_token": 2 });
    let model = write(changed(miniature(), changes), 1);
    let ids = random_ids(3, 24);
    let mut on_cpu = load(model.path(), options(Precision::Int8));
    let expected = [&ids[..], &ids[..1]].map(|ids| bits(&logits_alone(&mut on_cpu, ids)));
    for (slots, ring) in [(0, 64), (0, 3), (1000, 12)] {
        let mut engine = load(model.path(), on_card(Precision::Int8));
        fix_caches(&mut engine, slots, 0);
        engine.runner.experts.resize(Room { slots, ring });
        engine.runner.experts.resize_on_card(0, 30);
        assert_eq!(bits(&logits_alone(&mut engine, &ids)), expected[0]);
        let before = engine.runner.experts.counts();
        let mut pass = start_pass(&engine, vec![extension(fresh(&engine), &ids)]).unwrap();
        for _ in 0..=engine.config().expert_layers().start {
            engine.runner.advance(&mut pass).unwrap();
        }
        // Whether a guess is read in time varies, but a cached one is always sent before its layer.
        let Counts { reads, hits, sent, .. } = engine.runner.experts.counts() - before;
        assert!(slots == 0 || sent > reads + hits, "{sent} against {reads} and {hits}");

        let begin = |ids| start_pass(&engine, vec![extension(fresh(&engine), ids)]).unwrap();
        let mut passes = [&ids[..], &ids[..1]].map(begin);
        for _ in 0..engine.config().num_hidden_layers {
            for pass in passes.iter_mut().rev() {
                engine.runner.advance(pass).unwrap();
            }
        }
        for (pass, expected) in passes.iter().zip(&expected) {
            let mut found = Vec::new();
            let Runner { model, processor, .. } = &engine.runner;
            pass.read_logits(model, processor, |_, _, logits| found.extend(bits(logits))).unwrap();
            assert_eq!(found, *expected);
        }
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_forks_and_drafts_give_the_cpus_bits_with_states_on_the_card_or_spilled() {
    let model = write(miniature(), 1);
    let prompt = random_ids(4, 20);
    let forks = |engine: &mut Engine| {
        let transient = |parent, ids| Extension {
            role: Role::Transient,
            ..extension(Start::ForkOf(parent), ids)
        };
        let all = vec![
            extension(fresh(engine), &prompt[..9]),
            transient(0, &prompt[9..]),
            transient(0, &prompt[..3]),
            transient(2, &prompt[..1]),
        ];
        bits(&pass(engine, all).0.concat())
    };
    let mut on_cpu = load(model.path(), options(Precision::Int8));
    let expected = generate(&mut on_cpu, request(&prompt, 16)).unwrap().answers.remove(0);
    for (state_bytes, pinned_bytes) in [(usize::MAX, usize::MAX), (0, usize::MAX), (0, 0)] {
        let mut engine = load(model.path(), on_card(Precision::Int8));
        engine.runner.processor.card().unwrap().set_limits(1 << 30, state_bytes);
        engine.runner.processor.card().unwrap().limit_pinning(pinned_bytes);
        assert_eq!(forks(&mut engine), forks(&mut on_cpu));
        let texts = vec![[prompt.clone(), expected.ids()].concat()];
        employ(&mut engine, Scripted { texts: texts.clone(), acceptance: 40 }, 7, true);
        engine.speculator.add_rule(Box::new(Branching { texts }));
        let reply = generate(&mut engine, request(&prompt, 16)).unwrap();
        assert!(0 < reply.drafts.accepted && reply.drafts.accepted < reply.drafts.proposed);
        assert_eq!(
            reply.answers[0].end.as_ref().unwrap().logits_sha256,
            expected.end.as_ref().unwrap().logits_sha256
        );
    }
}

/// The prompt's scores need more logits than are read at once, so a failure can come between them.
#[test]
#[ignore = "needs a card"]
fn cuda_failing_at_any_wait_repeats_and_drops_no_result() {
    let model = write(miniature(), 1);
    let results = |engine: &mut Engine| {
        let scored = Generation { prompt_scores: Some(1), ..request(&random_ids(5, 130), 2) };
        let labels = vec![vec![1], vec![2, 3]];
        let scoring = Scoring { prefix: random_ids(6, 9), labels, texts: vec![random_ids(7, 3)] };
        let tasks = [Task::bulk(request(&[7, 8], 1)), Task::bulk(scored), Task::bulk(scoring)];
        for task in tasks {
            engine.submit(task).unwrap();
        }
        let mut results = Vec::new();
        while engine.is_busy() {
            let is_result = |(_, event): &(_, Event)| {
                !matches!(event, Event::Pass { .. } | Event::Prompt { .. })
            };
            results.extend(engine.step().into_iter().filter(is_result));
        }
        results.sort_by_key(|(task, _)| *task);
        format!("{results:?}")
    };
    let mut on_cpu = load(model.path(), options(Precision::Int8));
    let expected = results(&mut on_cpu);
    // A pass waits once for each router, and then for each lot of logits.
    let routers = on_cpu.config().expert_layers().len();
    for waits in [0, routers + 1, routers + 2] {
        let mut engine = load(model.path(), on_card(Precision::Int8));
        engine.runner.processor.card().unwrap().fail_after(waits);
        assert_eq!(results(&mut engine), expected, "after {waits} waits");
        assert!(engine.card_failures == 1 && engine.runner.processor.card().is_some());
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_saved_states_move_between_card_and_cpu() {
    let model = write(miniature(), 1);
    let prompt = random_ids(5, 60);
    let expected = logits_sha256(&mut load(model.path(), options(Precision::Int8)), &prompt);
    let saving = |options| Options { keeping: Keeping::Disk, ..options };
    for (options, length, cached) in
        [(on_card as fn(_) -> _, 20, 0), (options, 40, 19), (on_card, 60, 39)]
    {
        let reply = generate(
            &mut load(model.path(), saving(options(Precision::Int8))),
            request(&prompt[..length], 3),
        )
        .unwrap();
        assert_eq!(reply.cached_tokens, cached);
        assert!(
            length < 60 || hex(&reply.answers[0].end.as_ref().unwrap().logits_sha256) == expected
        );
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_states_fill_the_card_and_the_host_together() {
    let model = write(miniature(), 1);
    let mut engine = load(model.path(), on_card(Precision::Int8));
    let delta_bytes = crate::model::footprint::delta_bytes(engine.config());
    let state_bytes = 4 * engine.runner.plan.state_bytes;
    engine.runner.plan.card.as_mut().unwrap().state_bytes = state_bytes;
    engine.runner.processor.card().unwrap().set_limits(1 << 30, state_bytes);
    let starts = (0..8).map(|_| extension(fresh(&engine), &[1, 2])).collect();
    let (_, mut sequences) = pass(&mut engine, starts);
    // The first states were the card's, and the others stay on the host when those go.
    while !sequences.is_empty() {
        engine.runner.count_spilled();
        let card = engine.runner.plan.card.as_ref().unwrap();
        let others = (sequences.len() - 1) * engine.runner.plan.state_bytes;
        let load = Load { states: sequences.len(), ..Load::of(2).with(others) };
        assert!(card.held_bytes(load) + card.spilled_delta_bytes <= sequences.len() * delta_bytes);
        assert!(card.spilled_delta_bytes < sequences.len() * delta_bytes || sequences.len() < 8);
        sequences.remove(0);
    }
    assert_eq!(engine.runner.processor.card().unwrap().spilled_delta_bytes(), 0);
}
