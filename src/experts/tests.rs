use std::fs;

use proptest::prelude::*;

use super::*;
use crate::checkpoint::fixtures::{miniature, truncate, write};
use crate::io::ReaderKind;
use crate::kernels::testing::seeded;

fn open(root: &std::path::Path, kind: ReaderKind) -> Experts {
    Experts::new(Arc::new(Checkpoint::open(root).unwrap()), Reader::new(kind).unwrap())
}

/// The experts delivered, in ascending order, each checked against the bytes of its shard.
fn fetch(store: &mut Experts, layer: usize, wanted: &[usize]) -> Result<Vec<usize>> {
    let checkpoint = Arc::clone(&store.checkpoint);
    let shard = fs::read(checkpoint.expert(layer, 0)[0].file.path()).unwrap();
    let mut delivery = store.deliver(layer, &Vec::from_iter(wanted.iter().copied().zip(0..)))?;
    let mut delivered = Vec::new();
    while let Some(batch) = delivery.next_batch()? {
        for (number, expert) in batch {
            for (part, matrix) in [(0, expert.gate), (2, expert.down), (4, expert.up)] {
                let stored = &shard[checkpoint.expert(layer, number)[part].start as usize..];
                assert!(stored.starts_with(matrix.codes().as_flattened()), "expert {number}");
            }
            delivered.push(number);
        }
    }
    delivered.sort_unstable();
    Ok(delivered)
}

#[test]
fn only_what_the_cache_lacks_is_read() {
    let model = write(miniature(), 1);
    let mut store = open(model.path(), ReaderKind::Auto);
    store.resize_cache(2 * 4);
    let mut reads = |layer, wanted: &[usize]| {
        let before = store.counts();
        fetch(&mut store, layer, wanted).unwrap();
        (store.counts() - before).reads
    };
    assert_eq!(reads(1, &[0, 1, 2, 3, 4, 5, 6, 7, 8]), 9);
    assert_eq!(reads(2, &[5, 6, 7]), 3, "each layer has its own share");
    assert_eq!(reads(1, &[8, 7, 6, 5]), 0, "the last rows' experts stayed");
    assert_eq!(reads(1, &[0]), 1);
    assert_eq!(reads(1, &[5, 6, 7, 8]), 1, "only the least recent one went");
}

#[test]
fn a_failed_read_names_its_expert_and_leaves_the_store_usable() {
    for kind in [ReaderKind::Auto, ReaderKind::Threads] {
        let model = write(miniature(), 1);
        let mut store = open(model.path(), kind);
        store.resize_cache(4);
        let all = Vec::from_iter(0..11);
        let restore = truncate(&model.path().join("model-00002-of-000004.safetensors"));
        let message = format!("{:#}", fetch(&mut store, 1, &all).unwrap_err());
        assert!(message.contains("of layer 1") && message.contains("model-00002"), "{message}");
        restore();
        assert_eq!(fetch(&mut store, 1, &all).unwrap(), all);
    }
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn each_wanted_expert_comes_once_and_buffers_stay_within_the_plan(
        threads: bool,
        passes in prop::collection::vec((0..25usize, 1..3usize, prop::sample::subsequence(Vec::from_iter(0..11), 1..=11)), 30),
    ) {
        let model = write(miniature(), 1);
        let mut store = open(model.path(), if threads { ReaderKind::Threads } else { ReaderKind::Auto });
        for (slots, layer, wanted) in passes {
            store.resize_cache(slots);
            store.reserve(wanted[0], &|_| {}).unwrap();
            prop_assert_eq!(fetch(&mut store, layer, &wanted).unwrap(), wanted);
            let cached = store.shelves.iter().flat_map(|shelf| &shelf.experts).flatten().count();
            prop_assert!(cached <= slots && store.buffers <= slots + store.reads_at_once);
            prop_assert_eq!(cached + store.spare.len(), store.buffers);
        }
    }
}
