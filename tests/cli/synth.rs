use std::fs;

use super::*;

#[test]
fn weights_that_synth_did_not_make_are_never_overwritten() {
    let fixture = Fixture::tiny();
    let mut again = fixture.millrace();
    again.args(["synth", "--preset", "tiny", "--seed", "2", "model"]);
    let first = fs::read(fixture.shard(1)).unwrap();
    succeed(&mut again);
    let second = fs::read(fixture.shard(1)).unwrap();
    assert_ne!(first, second);

    fs::remove_file(fixture.path("model/millrace-synth.json")).unwrap();
    fs::write(fixture.shard(1), &first).unwrap();
    assert_refused(&mut again, "did not make", "empty directory");
    fs::create_dir(fixture.path("begun")).unwrap();
    fs::write(fixture.path("begun/tiktoken.model"), "real").unwrap();
    let words = ["synth", "--preset", "tiny", "begun"];
    assert_refused(fixture.millrace().args(words), "did not make", "empty directory");
    assert_eq!(fs::read(fixture.shard(1)).unwrap(), first);
}

#[test]
fn a_shape_that_cannot_fit_the_disk_is_refused_at_once() {
    let fixture = Fixture::tiny();
    fixture.configure("/text_config/moe_intermediate_size", 1 << 22);
    fixture.configure("/text_config/routed_expert_hidden_size", 1 << 22);
    assert_refused(
        fixture.millrace().args(["synth", "--config", "model/config.json", "huge"]),
        "10.8 PB",
        "Make room",
    );
}

#[test]
fn k3_1_says_that_it_is_unchecked() {
    let fixture = Fixture::empty();
    let config = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/model/sparse.config.json");
    succeed(fixture.millrace().args(["synth", "--config", config, "model"]));
    assert!(
        stderr(&succeed(&mut fixture.run(&["--max-new", "1"])))
            .contains("unchecked against Moonshot's own code")
    );
}
