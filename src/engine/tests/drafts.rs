//! No drafter changes a bit of any answer.

use std::collections::HashMap;
use std::sync::Mutex;

use serde_json::json;

use super::batching::{drain, submit, varied};
use super::*;
use crate::compute::Device;
use crate::compute::testing::read_tensor;
use crate::engine::draft::scripted::Scripted;
use crate::engine::draft::{
    self, Chain, Context, DEEPEST, DraftCache, DraftSettings, Drafter, Footprint, Guess,
    NewPositions, Rule, Speculator, Target,
};
use crate::text::{Conversation, Effort, Guide, Message, ResponseFormat, Role};

pub fn employ(
    engine: &mut Engine,
    drafter: impl Drafter + 'static,
    deepest: usize,
    takes_all: bool,
) {
    engine.speculator = Speculator::new(deepest);
    engine.speculator.add("test", Box::new(drafter), Footprint::default());
    engine.speculator.takes_all = takes_all;
}

/// Guesses three tokens at every place, of which any one may be right. Its wrong paths go on too.
pub struct Branching {
    pub texts: Vec<Vec<u32>>,
}

impl Rule for Branching {
    fn guess(&self, text: &[u32], _: Option<&mut Guide>, _: Class) -> Vec<Guess> {
        let whole = self.texts.iter().find(|whole| whole.starts_with(text));
        let right = whole.and_then(|whole| whole.get(text.len())).map_or(7, |&id| id);
        let guess = |(rank, chance)| Guess { id: right ^ ((text.len() + rank) % 3) as u32, chance };
        [0.5, 0.3, 0.15].into_iter().enumerate().map(guess).collect()
    }
}

fn texts(request: &Generation, reply: &Reply) -> Vec<Vec<u32>> {
    reply.answers.iter().map(|answer| [request.prompt.ids.clone(), answer.ids()].concat()).collect()
}

/// Alone and all together, with drafters that are always wrong, right at random and always right.
fn assert_unchanged(root: &Path, options: &Options, requests: &dyn Fn() -> Vec<Generation>) {
    let mut engine = load(root, options.clone());
    let expected = Vec::from_iter(
        requests().into_iter().map(|request| generate(&mut engine, request).unwrap()),
    );
    let texts = Vec::from_iter(
        requests().iter().zip(&expected).flat_map(|(request, reply)| self::texts(request, reply)),
    );
    let cases =
        [(0, 5, true), (70, 9, true), (100, DEEPEST, true), (80, DEEPEST, false), (30, 12, true)];
    for (acceptance, deepest, takes_all) in cases {
        let mut engine = load(root, options.clone());
        employ(&mut engine, Scripted { texts: texts.clone(), acceptance }, deepest, takes_all);
        if acceptance == 30 {
            engine.speculator.add_rule(Box::new(Branching { texts: texts.clone() }));
        }
        let mut together = HashMap::new();
        let mut drafts = Drafts::default();
        let ids = Vec::from_iter(
            requests().into_iter().map(|request| submit(&mut engine, &mut together, request)),
        );
        drain(&mut engine, &mut together, |_, _| {});
        for ((request, id), expected) in requests().into_iter().zip(ids).zip(&expected) {
            for found in
                [together.remove(&id).unwrap().unwrap(), generate(&mut engine, request).unwrap()]
            {
                assert!(
                    found.answers == expected.answers
                        && found.prompt_scores == expected.prompt_scores,
                    "request {id} at {acceptance} %"
                );
                drafts.add(found.drafts);
            }
        }
        assert_eq!(drafts, engine.totals().drafts);
        assert!(
            !takes_all || (drafts.proposed > 0 && (drafts.accepted > 0) == (acceptance > 0)),
            "{drafts:?}"
        );
    }
}

#[test]
fn greedy_or_sampled_alone_or_in_a_batch() {
    let model = write(miniature(), 1);
    for (spine, keeping) in SPINES.into_iter().zip([Keeping::Memory, Keeping::Off]) {
        // The long ones take their drafts across the edge of a tile, and past the indexer's limit.
        let long = |seed| request(&random_ids(seed, 100), 90);
        assert_unchanged(model.path(), &Options { keeping, ..options(spine) }, &|| {
            (0..20).map(varied).chain((0..3).map(long)).collect()
        });
    }
}

#[test]
fn a_stop_inside_an_accepted_run_cuts_the_text_and_the_state_there() {
    let model = write(miniature(), 1);
    let options = Options { keeping: Keeping::Memory, ..options(Precision::Int8) };
    let mut engine = load(model.path(), options.clone());
    let end = engine.tasks.vocabulary.markers().unwrap().end;
    let letters = |end_bias| Generation {
        sampling: Sampling {
            temperature: 2.0,
            seed: 3,
            logit_bias: [(97, 100.0), (98, 100.0), (end, end_bias)].into(),
            ..Sampling::default()
        },
        ..request(&random_ids(1, 10), 60)
    };
    let whole = generate(&mut engine, letters(0.0)).unwrap();
    let stopped =
        || Generation { stops: vec![whole.answers[0].content[20..28].into()], ..letters(0.0) };
    let ends_midway = |bias: &f32| {
        (5..60).contains(&generate(&mut engine, letters(*bias)).unwrap().answers[0].tokens.len())
    };
    let end_bias = (90_u8..=100).map(f32::from).find(ends_midway).unwrap();
    assert_unchanged(model.path(), &options, &|| vec![stopped(), letters(end_bias)]);

    // The drafter knows the text beyond the stop, so the stop falls within what is accepted.
    let mut drafting = load(model.path(), options);
    employ(
        &mut drafting,
        Scripted { texts: texts(&letters(0.0), &whole), acceptance: 100 },
        DEEPEST,
        true,
    );
    let cut = generate(&mut drafting, stopped()).unwrap();
    assert!(
        cut.answers == generate(&mut engine, stopped()).unwrap().answers
            && drafting.totals().passes == 2
    );
    let sequel = [texts(&stopped(), &cut).remove(0), vec![1, 2, 3]].concat();
    let resumed = generate(&mut drafting, request(&sequel, 2)).unwrap();
    assert_eq!(resumed.cached_tokens, sequel.len() - 4);
    assert_eq!(
        resumed.answers,
        generate(&mut load(model.path(), self::options(Precision::Int8)), request(&sequel, 2))
            .unwrap()
            .answers
    );
}

#[test]
fn a_state_that_has_just_accepted_drafts_is_saved_whole_even_if_the_trunk_streams() {
    let model = write(miniature(), 1);
    let prompt = random_ids(1, 20);
    let mut plain = load(model.path(), options(Precision::Int8));
    let reply = generate(&mut plain, request(&prompt, 12)).unwrap();
    let texts = texts(&request(&prompt, 12), &reply);
    let sequel = [&texts[0][..], &[1, 2, 3]].concat();

    let saving = Options { keeping: Keeping::Disk, ..options(Precision::Int8) };
    let mut engine = load(model.path(), saving.clone());
    employ(&mut engine, Scripted { texts, acceptance: 100 }, DEEPEST, true);
    let mut replies = HashMap::new();
    submit(&mut engine, &mut replies, request(&prompt, 12));
    drain(&mut engine, &mut replies, |engine, _| engine.runner.trunk.resize(0).unwrap());
    assert_eq!(engine.totals().drafts.accepted, 10);
    drop(engine);
    let resumed = generate(&mut load(model.path(), saving), request(&sequel, 2)).unwrap();
    assert_eq!(resumed.cached_tokens, 31);
    assert_eq!(resumed.answers, generate(&mut plain, request(&sequel, 2)).unwrap().answers);
}

#[test]
fn under_a_grammar_and_with_its_forced_tokens_as_drafts() {
    let model = write(miniature(), 1);
    let mut engine = load(model.path(), options(Precision::Int8));
    let codec = engine.codec();
    let fields = json!({ "the_first_long_name": { "enum": ["alpha", "omega"] }, "another_long_name": { "type": "boolean" } });
    let schema = json!({ "type": "object", "properties": fields, "required": ["the_first_long_name", "another_long_name"], "additionalProperties": false });
    let ask = |effort: Effort| {
        let messages = vec![Message::new(Role::User, "Go")];
        let conversation = Conversation {
            messages,
            format: ResponseFormat::JsonSchema(schema.clone()),
            effort,
            ..Conversation::default()
        };
        Generation {
            mode: Mode::Chat { thinking: effort.thinks() },
            guide: codec.guide(&conversation, Some(5), None).unwrap(),
            sampling: Sampling {
                logit_bias: [9, 10, 13, 32].map(|space| (space, -100.0)).into(),
                ..Sampling::default()
            },
            ..request(&random_ids(1, 20), 200)
        }
    };
    assert_unchanged(model.path(), &options(Precision::Int8), &|| {
        vec![ask(Effort::None), ask(Effort::Low)]
    });

    let expected = generate(&mut engine, ask(Effort::Low)).unwrap();
    let drafts = DraftSettings { deepest: DEEPEST, ..DraftSettings::NONE };
    let mut forcing = load(model.path(), Options { drafts, ..options(Precision::Int8) });
    forcing.speculator.takes_all = true;
    let found = generate(&mut forcing, ask(Effort::Low)).unwrap();
    assert!(
        found.answers == expected.answers
            && found.answers[0].end.as_ref().unwrap().finish == Finish::StopToken
    );
    assert!(3 * forcing.totals().passes < engine.totals().passes, "{:?}", forcing.totals());
}

#[test]
fn one_that_fails_is_dropped_and_nonsense_is_ignored() {
    struct Unruly(Arc<Mutex<usize>>);
    impl Drafter for Unruly {
        fn propose(&mut self, _: &Target, _: &[Context]) -> Result<Vec<Chain>> {
            let mut calls = self.0.lock().unwrap();
            *calls += 1;
            anyhow::ensure!(*calls < 3, "it broke");
            let nonsense = [Guess { id: u32::MAX, chance: 1.0 }, Guess { id: 1, chance: f32::NAN }];
            Ok(vec![vec![vec![nonsense[*calls - 1]]]])
        }
    }
    let model = write(miniature(), 1);
    let calls = Arc::default();
    let mut engine = load(model.path(), options(Precision::Int8));
    let expected = generate(&mut engine, request(&[1], 9)).unwrap();
    employ(&mut engine, Unruly(Arc::clone(&calls)), DEEPEST, true);
    assert_eq!(generate(&mut engine, request(&[1], 9)).unwrap().answers, expected.answers);
    assert_eq!((*calls.lock().unwrap(), engine.totals().drafts.proposed), (3, 0));
}

#[test]
fn the_taps_are_the_running_sums_of_the_trace_and_of_accepted_rows_only() {
    const TAPS: [usize; 5] = [0, 2, 3, 5, 7];
    struct Spy(Arc<Mutex<[Vec<f32>; 5]>>, Scripted);
    impl Drafter for Spy {
        fn propose(&mut self, target: &Target, contexts: &[Context]) -> Result<Vec<Chain>> {
            self.1.propose(target, contexts)
        }
        fn taps(&self) -> &[usize] {
            &TAPS
        }
        fn observe(&self, taps: &[Vec<f32>], added: &[NewPositions], _: &mut [DraftCache]) {
            let mut seen = self.0.lock().unwrap();
            assert_eq!(added[0].first_position * 256, seen[0].len());
            for (seen, tap) in seen.iter_mut().zip(taps) {
                seen.extend(added[0].rows.iter().flat_map(|row| &tap[row * 256..][..256]));
            }
        }
    }
    let (model, trace) = (write(document("tiny"), 1), test_data("model/tiny.trace.safetensors"));
    let ids = read_tensor::<u32>(&trace, "ids");
    let golden = read_tensor::<f32>(&trace, "layer_out");
    let mut engine = load(model.path(), Options { pass_rows: Some(5), ..options(Precision::Bf16) });
    let mut watch = |texts| {
        let seen = Arc::default();
        employ(&mut engine, Spy(Arc::clone(&seen), Scripted { texts, acceptance: 60 }), 4, true);
        let reply = generate(&mut engine, request(&ids, 16)).unwrap();
        (reply, seen.lock().unwrap().clone())
    };
    let (reply, plain) = watch(Vec::new());
    for (tap, layer) in plain.iter().zip(TAPS) {
        let expected = &golden[layer * ids.len() * 256..][..ids.len() * 256];
        assert!(
            tap.len() > expected.len()
                && tap.iter().zip(expected).all(|(a, b)| (a - b).abs() <= 1e-3),
            "layer {layer}"
        );
    }
    let (drafted, taps) = watch(texts(&request(&ids, 0), &reply));
    assert!(taps == plain && (1..drafted.drafts.proposed).contains(&drafted.drafts.accepted));
}

fn with_dspark(keeping: Keeping) -> Options {
    let drafts = DraftSettings {
        deepest: DEEPEST,
        directory: Some(test_data("drafters/dspark")),
        ..DraftSettings::NONE
    };
    Options { keeping, drafts, ..options(Precision::Int8) }
}

/// The reply, and the drafter's cache as the first decode pass begins.
fn reply_and_cache(engine: &mut Engine, ids: &[u32]) -> (Reply, Vec<Vec<f32>>) {
    let mut replies = HashMap::new();
    let mut cache = None;
    engine.speculator.takes_all = true;
    let id = submit(engine, &mut replies, request(ids, 5));
    drain(engine, &mut replies, |engine, _| {
        for sequence in engine.states.all().filter(|sequence| sequence.positions() == ids.len()) {
            let DraftCache { layers, positions, .. } = &sequence.draft_cache;
            let export =
                |layer| engine.runner.processor.export_history(layer, 0..*positions).unwrap();
            cache = Some(layers.iter().map(export).collect());
        }
    });
    (replies.remove(&id).unwrap().unwrap(), cache.unwrap())
}

#[test]
fn dsparks_cache_comes_back_with_a_saved_state_and_either_can_do_without_the_other() {
    let model = write(document("tiny"), 1);
    let ids = random_ids(1, 1060);
    let run = |options, ids| reply_and_cache(&mut load(model.path(), options), ids);
    let plain = || Options { keeping: Keeping::Disk, ..options(Precision::Int8) };
    let (expected, whole) = run(with_dspark(Keeping::Off), &ids);
    assert!(expected.drafts.proposed > 0 && whole.len() == 5 && whole[0].len() == 1060 * 48);

    run(with_dspark(Keeping::Disk), &ids[..1040]);
    let (resumed, cache) = run(with_dspark(Keeping::Disk), &ids[..1050]);
    assert!(
        resumed.cached_tokens >= 1039
            && cache.iter().zip(&whole).all(|(cache, whole)| *cache == whole[..1050 * 48])
    );
    let (without, cache) = run(plain(), &ids[..1059]);
    assert!(without.cached_tokens >= 1049 && cache.is_empty());
    let (again, cache) = run(with_dspark(Keeping::Disk), &ids);
    assert!(
        again.answers == expected.answers
            && again.cached_tokens >= 1058
            && cache[4] == whole[4][again.cached_tokens * 48..]
    );
}

#[test]
fn a_drafter_gives_its_memory_to_a_request_that_needs_it() {
    let model = write(document("tiny"), 1);
    let mut engine = load(model.path(), with_dspark(Keeping::Off));
    let expected = generate(&mut engine, request(&[1, 2, 3], 9)).unwrap();
    assert!(engine.runner.plan.drafters.fixed > 0);
    let spare = engine.runner.plan.spare_bytes(crate::plan::load::Load::of(5), 1).unwrap();
    engine.runner.plan.set_aside(spare);
    assert_eq!(generate(&mut engine, request(&[1, 2, 3], 9)).unwrap().answers, expected.answers);
    assert_eq!(engine.runner.plan.drafters, draft::Footprint::default());
}
