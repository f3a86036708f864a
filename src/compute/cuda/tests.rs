//! These tests need a card, or the made-up driver of `tests/cuda`.

use proptest::prelude::*;

use super::trial::{Sizes, compare};
use super::*;
use crate::compute::testing::{Random, bits, packed, seeded};
use crate::compute::{
    Assignment, Expert, Held, IndexQueries, Kernels, Mxfp4Runs, Precision, Routing,
};

fn card() -> Card {
    Card::open(None, &Arc::new(Cpu::new(Kernels::fastest(), 2).unwrap())).unwrap().expect("a card")
}

fn values<D: Device>(d: &D, rows: &D::Rows) -> Vec<u32> {
    let mut values = Vec::new();
    d.download(rows, |_, row| values.extend(bits(row))).unwrap();
    values
}

#[test]
#[ignore = "needs a card"]
fn cuda_operations_of_any_size_give_the_cpus_bits() {
    let card = card();
    let rows = prop_oneof![1..10usize, 1..=128usize];
    let heads = prop_oneof![3 => 1..4usize, 1 => 31..35usize];
    let shapes =
        (rows, 1..40usize, 1..=4usize, 1..150usize, heads, 1..6usize, 0..300usize, 1..300usize);
    proptest!(seeded(14), |(seed: u64, is_spilled: bool, can_pin: bool, (rows, blocks, dim, outputs, heads, taps, positions, top_k) in shapes)| {
        card.set_limits(1 << 30, if is_spilled { 0 } else { usize::MAX });
        card.limit_pinning(if can_pin { usize::MAX } else { 0 });
        // Many rows go with narrow ones, so that a made-up driver keeps up.
        let width = 32 * blocks.min(2 + 150 / rows);
        let head_dim = 32 * dim;
        compare(&card, &[Sizes { seed, rows, width, head_dim, outputs, heads, taps, positions, top_k }]).unwrap();
    });
}

#[test]
#[ignore = "needs a card"]
fn cuda_products_keep_extreme_values_wherever_the_weights_are() {
    let card = card();
    let columns = 128;
    let mut random = Random::new(1);
    let weights = random.weights(40 * columns);
    let mut x = Vec::new();
    for factor in [0.0, 1e-45, 1e-42, 1e-38, 1e30, f32::INFINITY, f32::NAN] {
        x.extend(random.floats(columns).iter().map(|value| value * factor));
        x.extend(
            random
                .floats(columns)
                .iter()
                .enumerate()
                .map(|(at, value)| if at == 40 { factor } else { *value }),
        );
        x.extend((0..columns).map(|at| if at == 70 { factor } else { 0.0 }));
    }
    for precision in [Precision::Int8, Precision::Bf16] {
        let matrix = || packed(Kernels::fastest(), precision, &weights, columns);
        let both = [&card.matrix(matrix()), &Weights::Host(matrix())];
        for x in x.chunks(3 * columns).chain([&x[..]]) {
            let expected = card.cpu.linear(&matrix(), &card.cpu.upload(x, columns));
            for found in
                card.compute(x.len() / columns, || card.linear_each(both, &card.upload(x, columns)))
            {
                assert_eq!(values(&card, &found), bits(expected.values()), "{precision:?}");
            }
        }
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_experts_take_every_scale_and_more_rows_than_one_launch() {
    fn apply<D: Device>(
        d: &D,
        expert: Held,
        precision: Precision,
        z: &[f32],
        tiles: usize,
    ) -> Vec<u32> {
        let z = d.upload(z, 32);
        let mut outputs = Vec::from_iter((0..tiles).map(|_| d.zeros(128, 32)));
        let rows = Vec::from_iter((0..tiles * 128).map(|at| Assignment {
            tile: at / 128,
            row: at % 128,
            rank: 0,
        }));
        let work = ExpertWork {
            expert,
            rows: &rows,
            precision,
            situ: Situ { gate_beta: 4.0, up_beta: 25.0 },
        };
        d.apply_experts(&[work], &vec![&z; tiles], &mut Vec::from_iter(&mut outputs));
        outputs.iter().flat_map(|tile| values(d, tile)).collect()
    }
    let card = card();
    let mut random = Random::new(2);
    let codes = random.bytes(512, 0..=255);
    let z = random.floats(128 * 32);
    for (first, tiles) in (0..=255).step_by(32).zip([1, 1, 1, 33, 1, 1, 1, 1]) {
        let scales = Vec::from_iter(first..=first + 31);
        let matrix = |scales| Mxfp4Runs::new(vec![&codes], scales, 32);
        let expert =
            || Expert { gate: matrix(&[125; 32]), up: matrix(&[126; 32]), down: matrix(&scales) };
        for precision in [Precision::Int8, Precision::Bf16] {
            let found =
                apply(&card, Held::Card(&card.receive(card.send(&expert()))), precision, &z, tiles);
            assert!(
                found == apply(&*card.cpu, Held::Host(expert()), precision, &z, tiles),
                "{first} {precision:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_attention_merges_waves_and_breaks_the_indexers_ties_as_the_cpu_does() {
    fn attend<D: Device>(d: &D, top_k: usize) -> Vec<u32> {
        let rows = 128;
        let positions = 1100;
        let mut random = Random::new(3);
        let mut whole = |count| Vec::from_iter(random.floats(count).into_iter().map(f32::round));
        let [entries, index_keys] = [33, 1].map(|width| {
            let mut history = D::History::default();
            d.import_history(&mut history, &whole(positions * width), width);
            history
        });
        let [latent, shared, queries, head_weights] =
            [32, 1, 1, 1].map(|width| d.upload(&whole(rows * width), width));
        let past = |row| Past {
            entries: &entries,
            index_keys: &index_keys,
            positions: if row % 40 == 0 { positions - row } else { row },
        };
        let index = Some(IndexQueries { queries: &queries, head_weights: &head_weights, top_k });
        let queries = Queries { heads: 1, latent: &latent, shared: &shared, scale: 0.3, index };
        values(d, &d.attend(&queries, &Vec::from_iter((0..rows).map(past))))
    }
    let card = card();
    for top_k in [100, 1050] {
        assert!(attend(&card, top_k) == attend(&*card.cpu, top_k), "{top_k}");
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_routing_breaks_ties_by_index_and_refuses_what_is_not_finite() {
    let card = card();
    let weights = Vec::from_iter((0..70 * 32).map(|at| f32::from(at == 50 * 32)));
    let gate = &card.matrix(packed(Kernels::fastest(), Precision::Bf16, &weights, 32));
    let router = Router {
        gate,
        bias: &card.vector(vec![0.0; 70]),
        rule: Routing { top_k: 40, scaling: 1.0 },
    };
    let route = |value: f32| card.route(&router, &card.upload(&[value; 32], 32), || {});
    assert!(
        route(1.0).unwrap()[0].iter().map(|choice| choice.expert).eq([50].into_iter().chain(0..39))
    );
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        assert!(route(bad).unwrap_err().to_string().contains("non-finite"));
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_gives_no_value_back_once_anything_has_failed() {
    let card = card();
    let x = card.upload(&[1.0], 1);
    let state = card.import_delta(vec![1.0]);
    drop(Memory::new(&card.driver, 1 << 50));
    let message = card.download(&x, |_, _| panic!("a value came back")).unwrap_err().to_string();
    assert!(message.contains("out of memory") && message.contains("--device cpu"), "{message}");
    assert!(card.export_delta(&state).is_err());
}

#[test]
#[ignore = "needs a card"]
fn cuda_pins_only_up_to_its_limit_and_a_state_beyond_it_keeps_its_values() {
    let card = card();
    card.set_limits(1 << 30, 0);
    card.limit_pinning(3 << 19);
    let values = Random::new(4).floats(1 << 18);
    let [pinned, pageable] = [(); 2].map(|()| card.import_delta(values.clone()));
    assert!(!pinned.0.is_pageable() && pageable.0.is_pageable());
    drop(pinned);
    let copy = pageable.clone();
    assert!(!copy.0.is_pageable(), "what was unpinned can be pinned again");
    for state in [&pageable, &copy] {
        assert!(card.export_delta(state).unwrap() == values);
    }
}

#[test]
#[ignore = "needs a card"]
fn cuda_attends_over_several_pageable_histories_in_one_tile() {
    fn attend<D: Device>(d: &D) -> Vec<u32> {
        let mut random = Random::new(5);
        let mut history = |width: usize| {
            let mut history = D::History::default();
            for positions in [30, 1, 9] {
                d.import_history(&mut history, &random.floats(positions * width), width);
            }
            history
        };
        let sequences = [(); 3].map(|()| [33, 2].map(&mut history));
        let rows = [(0, 39), (0, 40), (1, 5), (2, 31), (2, 32), (0, 20)];
        let pasts = rows.map(|(sequence, positions)| {
            let [entries, index_keys]: &[_; 2] = &sequences[sequence];
            Past { entries, index_keys, positions }
        });
        let [latent, shared, queries, head_weights] =
            [32, 1, 2, 1].map(|width| d.upload(&random.floats(rows.len() * width), width));
        let index = Some(IndexQueries { queries: &queries, head_weights: &head_weights, top_k: 8 });
        let queries = Queries { heads: 1, latent: &latent, shared: &shared, scale: 0.3, index };
        values(d, &d.attend(&queries, &pasts))
    }
    let card = card();
    card.set_limits(1 << 30, 0);
    card.limit_pinning(0);
    assert!(attend(&card) == attend(&*card.cpu));
}
