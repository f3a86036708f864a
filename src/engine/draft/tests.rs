//! The controller on modelled machines, and what the drafters' tests share.

use std::time::Duration;

use serde_json::Value;

use super::scripted::Scripted;
use super::*;
use crate::compute::testing::Random;
use crate::compute::{DeviceChoice, Precision};
use crate::plan::scheduler::Timing;

pub fn cpu() -> Processor {
    crate::compute::testing::cpu().sibling()
}

pub fn card() -> Processor {
    DeviceChoice::Card(None)
        .open(cpu().cpu().clone(), crate::compute::wgpu::Trials::Here, |_| Ok(()))
        .unwrap()
        .0
}

pub fn floats(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (found, expected) in found.iter().zip(expected) {
        assert!((found - expected).abs() <= tolerance, "{what}: {found} for {expected}");
    }
}

pub fn context<'a>(ids: &'a [u32], draft_cache: &'a DraftCache) -> Context<'a> {
    Context { ids, draft_cache: Some(draft_cache), guide: None, is_raw: true, most: DEEPEST }
}

const K3_SHARE: f64 = 16.0 / 896.0;

fn accepted(tree: &Tree, coming: &[u32]) -> usize {
    let mut last = None;
    let stands = |&&id: &&u32| {
        last = (0..tree.ids.len()).find(|&row| tree.parents[row] == last && tree.ids[row] == id);
        last.is_some()
    };
    coming.iter().take_while(stands).count()
}

/// A pass's seconds by its rows.
type Machine = fn(f64) -> f64;

/// A trunk that streams; one in memory, with experts that stream; and arithmetic that binds.
const MACHINES: [Machine; 3] =
    [|rows| 1.0 + 0.05 * rows, |rows| 0.2 + 0.8 * rows.powf(0.75), |rows| 0.05 + 0.95 * rows];

/// The modelled seconds for all of `text`, and the deepest draft. Passes vary by a tenth and drift,
/// and the first is slow.
fn simulate(speculator: &mut Speculator, text: &[u32], machine: Machine) -> (f64, usize) {
    let head = crate::compute::Matrix::zeros(Precision::Int8, 1 << 12, 32).unwrap();
    let draft_cache = DraftCache::default();
    let target = Target {
        is_stop: &|_| false,
        head: &crate::compute::Weights::Host(head),
        embed: &|_| unreachable!(),
    };
    let mut known = 20;
    let mut total = 0.0;
    let mut deepest = 0;
    let mut random = Random::new(1);
    while known < text.len() {
        let contexts =
            [Context { most: speculator.deepest, ..context(&text[..known], &draft_cache) }];
        let proposal = speculator.draft(&target, &contexts, Class::Interactive, 1, 1000).remove(0);
        let drafts = &proposal.tree.ids;
        let seconds = machine(1.0 + drafts.len() as f64);
        let cold = if known == 20 { 1.0 } else { 0.0 };
        let noise =
            cold + 0.1 * f64::from(random.floats(1)[0]) + 0.3 * (known as f64 / 100.0).sin();
        let elapsed = Duration::from_secs_f64(seconds * noise.exp());
        let timing = Timing { elapsed, waiting: elapsed.mul_f64(0.5) };
        speculator.learn_cost(Class::Interactive, K3_SHARE, 1 + drafts.len(), timing);
        let first_new = known;
        known += 1 + accepted(&proposal.tree, &text[known..]);
        speculator.learn_text(
            Class::Interactive,
            &proposal,
            &text[..known.min(text.len())],
            first_new,
        );
        total += seconds;
        deepest = deepest.max(drafts.len());
    }
    (total, deepest)
}

fn scripted(text: &[u32], acceptance: usize, deepest: usize) -> Speculator {
    let mut speculator = Speculator::new(deepest);
    speculator.add(
        "scripted",
        Box::new(Scripted { texts: vec![text.to_vec()], acceptance }),
        Footprint::default(),
    );
    speculator
}

#[test]
fn the_depth_comes_close_to_the_best_fixed_one_on_any_machine() {
    let text = Vec::from_iter(0..500);
    for (number, machine) in MACHINES.into_iter().enumerate() {
        for acceptance in [0, 30, 70, 90, 100] {
            let fixed = |depth| {
                let mut speculator = scripted(&text, acceptance, depth);
                speculator.takes_all = true;
                simulate(&mut speculator, &text, machine).0
            };
            let best = [0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64]
                .map(fixed)
                .into_iter()
                .fold(f64::MAX, f64::min);
            let loss =
                simulate(&mut scripted(&text, acceptance, DEEPEST), &text, machine).0 / best - 1.0;
            let bound = if acceptance == 0 { 0.015 } else { 0.1 };
            assert!(loss < bound, "machine {number} at {acceptance} %: {loss}");
        }
    }
}

#[test]
fn a_copy_that_goes_well_earns_the_longest_drafts() {
    let text = Vec::from_iter((0..400).chain(0..400));
    let mut speculator = Speculator::new(DEEPEST);
    speculator.add_rule(Box::new(lookup::Lookup));
    let (seconds, deepest) = simulate(&mut speculator, &text, MACHINES[0]);
    assert!(deepest == DEEPEST && seconds < 1.05 * 380.0 + 40.0, "{deepest} {seconds}");
}

#[test]
fn the_better_of_two_drafters_is_taken() {
    let text = Vec::from_iter(0..500);
    let alone = simulate(&mut scripted(&text, 90, DEEPEST), &text, MACHINES[0]).0;
    let mut both = scripted(&text, 20, DEEPEST);
    both.add(
        "good",
        Box::new(Scripted { texts: vec![text.clone()], acceptance: 90 }),
        Footprint::default(),
    );
    assert!(simulate(&mut both, &text, MACHINES[0]).0 < 1.05 * alone);
}

/// The modelled tokens a second of 128 sequences over their first passes after that of their prompts.
/// The reads follow the published counts of distinct experts.
fn job_rate(speculator: &mut Speculator, texts: &[Vec<u32>], row_seconds: f64) -> f64 {
    let head = crate::compute::Matrix::zeros(Precision::Int8, 1 << 20, 32).unwrap();
    let head = crate::compute::Weights::Host(head);
    let target = Target { head: &head, embed: &|_| unreachable!(), is_stop: &|_| false };
    let draft_cache = DraftCache::default();
    let pass = |speculator: &mut Speculator, rows: usize| {
        let reading = 40.0 * (1.0 - 0.235_f64.powf((rows as f64 / 128.0).powf(0.7)));
        let busy = row_seconds * rows as f64;
        let elapsed = Duration::from_secs_f64(reading.max(busy) + 0.1 * reading.min(busy));
        let timing = Timing { elapsed, waiting: elapsed - Duration::from_secs_f64(busy) };
        speculator.learn_cost(Class::Bulk, K3_SHARE, rows, timing);
        elapsed.as_secs_f64()
    };
    pass(speculator, 2 * texts.len());
    let mut known = vec![2; texts.len()];
    let mut seconds = 0.0;
    for _ in 0..30 {
        let contexts =
            texts.iter().zip(&known).map(|(text, &known)| context(&text[..known], &draft_cache));
        let proposals =
            speculator.draft(&target, &Vec::from_iter(contexts), Class::Bulk, texts.len(), 4000);
        let drafts: usize = proposals.iter().map(|proposal| proposal.tree.ids.len()).sum();
        seconds += pass(speculator, texts.len() + drafts);
        for ((text, known), proposal) in texts.iter().zip(&mut known).zip(&proposals) {
            let first_new = *known;
            *known += 1 + accepted(&proposal.tree, &text[first_new..]);
            speculator.learn_text(Class::Bulk, proposal, &text[..*known], first_new);
        }
    }
    known.iter().map(|known| (known - 2) as f64).sum::<f64>() / seconds
}

#[test]
fn a_job_fills_the_time_of_its_reads_with_drafts_and_a_wrong_drafter_costs_it_under_3_percent() {
    let texts =
        Vec::from_iter((0..128).map(|first| Vec::from_iter(1000 * first..1000 * first + 900)));
    let rate = |acceptance, deepest, takes_all, row_seconds| {
        let mut speculator = Speculator::new(deepest);
        let drafter = Scripted { texts: texts.clone(), acceptance };
        speculator.add("scripted", Box::new(drafter), Footprint::default());
        speculator.takes_all = takes_all;
        job_rate(&mut speculator, &texts, row_seconds)
    };
    // A card, a Mac, and a CPU for which the sequences' own rows are already too many.
    for row_seconds in [0.007, 0.04, 0.4] {
        let fixed = [0, 1, 3, 5, 7, 11].map(|depth| rate(75, depth, true, row_seconds));
        let best = fixed.into_iter().fold(0.0, f64::max);
        let found = rate(75, 16, false, row_seconds);
        assert!(found > 0.9 * best, "{found} of {best} at {row_seconds}");
        let wrong = rate(0, 16, false, row_seconds);
        assert!(wrong > 0.97 * fixed[0], "{wrong} of {} at {row_seconds}", fixed[0]);
    }
}

#[test]
fn a_slow_drafter_that_is_never_right_is_seldom_asked() {
    struct Slow(std::sync::mpsc::Sender<()>);
    impl Drafter for Slow {
        fn propose(&mut self, _: &Target, _: &[Context]) -> Result<Vec<Chain>> {
            std::thread::sleep(Duration::from_millis(2));
            self.0.send(())?;
            Ok(vec![vec![vec![Guess { id: 0, chance: 0.9 }]]])
        }
    }
    let ((asked, count), mut speculator) = (std::sync::mpsc::channel(), Speculator::new(DEEPEST));
    speculator.add("slow", Box::new(Slow(asked)), Footprint { fixed: 1, ..Footprint::default() });
    simulate(&mut speculator, &Vec::from_iter(0..1000), |rows| 0.002 * (1.0 + rows));
    assert!((4..40).contains(&count.try_iter().count()));
}

#[test]
fn the_remedy_for_a_missing_dspark_is_a_command_that_fetches_it() {
    let drafts =
        DraftSettings { deepest: 1, dspark: Switch::On, is_explicit: true, ..DraftSettings::NONE };
    let root = tempfile::tempdir().unwrap();
    let k3 = crate::checkpoint::fixtures::release_config();
    let refusal =
        drafts.find(&[root.path().into()], &k3, Precision::Int8, false).err().unwrap().to_string();
    assert!(refusal.contains("`millrace setup --include-dspark`"), "{refusal}");
}
