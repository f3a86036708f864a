//! These need the made-up driver of `tests/cuda`, which can be told to fail.

use super::*;

const FLAGS: [&str; 7] = ["--demo", "--ids", "1,2,3", "--max-new", "6", "--draft", "off"];

fn with_card(fixture: &Fixture, words: &[&str]) -> Command {
    let mut command = fixture.millrace();
    command.args(words).env("LD_LIBRARY_PATH", std::env::var_os("LD_LIBRARY_PATH").unwrap());
    command
}

fn run(fixture: &Fixture, flags: &[&str]) -> Command {
    with_card(fixture, &[&["run", "--json"], &FLAGS[..], flags].concat())
}

pub fn hash_and_notes(command: &mut Command) -> (Value, String) {
    let output = succeed(command);
    (
        serde_json::from_slice::<Value>(&output.stdout).unwrap()["logits_sha256"].take(),
        stderr(&output),
    )
}

#[test]
#[ignore = "needs the made-up driver"]
fn cuda_is_chosen_only_if_it_fits_and_gives_the_cpus_bits() {
    let fixture = Fixture::empty();
    let (expected, notes) = hash_and_notes(&mut run(&fixture, &["--device", "cpu"]));
    assert!(notes.contains("[device] cpu"), "{notes}");
    let (found, notes) = hash_and_notes(&mut run(&fixture, &[]));
    assert!(found == expected && notes.contains("[device] cuda:0, made-up card"), "{notes}");

    let faults: [(&[&str], &str, &str); 2] = [
        (&[], "gate", "CPU's bits in an activation"),
        (&["--gpu-memory", "0.5GB"], "", "--gpu-memory allows"),
    ];
    for (flags, skipped, cause) in faults {
        let faulty = |device| {
            let mut command = run(&fixture, flags);
            command
                .args(["--device", device])
                .envs((!skipped.is_empty()).then_some(("MADE_UP_CARD_SKIPS", skipped)));
            command
        };
        let (found, notes) = hash_and_notes(&mut faulty("auto"));
        assert!(
            found == expected && notes.contains(cause) && notes.contains("[device] cpu"),
            "{notes}"
        );
        assert_refused(&mut faulty("cuda"), cause, "--device cpu");
    }
    assert_refused(&mut run(&fixture, &["--device", "cuda:1"]), "no card 1", "--device cpu");
}

#[test]
#[ignore = "needs the made-up driver"]
fn cuda_failing_at_any_point_changes_no_bit_and_a_card_that_keeps_failing_is_given_up() {
    let fixture = Fixture::empty();
    let (expected, _) = hash_and_notes(&mut run(&fixture, &["--device", "cpu"]));
    let failing = |device, launches| {
        let mut command = run(&fixture, &["--device", device]);
        command.env("MADE_UP_CARD_FAILS_AFTER", launches);
        command
    };
    assert_refused(&mut failing("cuda", "0"), "has failed", "--device cpu");
    for launches in ["400", "700", "1000"] {
        let (found, notes) = hash_and_notes(&mut failing("cuda", launches));
        assert!(found == expected && notes.contains("Loading the model again;"), "{notes}");
    }
    let (found, notes) =
        hash_and_notes(failing("auto", "400").env("MADE_UP_CARD_FAILS_AGAIN", "1"));
    assert!(found == expected && notes.contains("again for the CPU"), "{notes}");
    assert_refused(
        failing("cuda", "400").env("MADE_UP_CARD_FAILS_AGAIN", "1"),
        "has failed",
        "--device cpu",
    );
}

#[test]
#[ignore = "needs the made-up driver"]
fn cuda_failing_within_a_job_loses_nothing() {
    let fixture = Fixture::empty();
    let line = |id| {
        format!(
            r#"{{"custom_id":"{id}","method":"POST","url":"/v1/completions","body":{{"prompt":"{id}","max_tokens":8}}}}"#
        )
    };
    std::fs::write(fixture.path("in.jsonl"), [line("a"), line("b")].join("\n")).unwrap();
    let batch = |output, device| {
        with_card(
            &fixture,
            &["batch", "in.jsonl", "--demo", "--output", output, "--device", device],
        )
    };
    let recovered =
        succeed(batch("recovered.jsonl", "cuda").env("MADE_UP_CARD_FAILS_AFTER", "1000"));
    assert!(stderr(&recovered).contains("Loading the model again"), "{}", stderr(&recovered));
    let faults = [("MADE_UP_CARD_FAILS_AFTER", "400"), ("MADE_UP_CARD_FAILS_AGAIN", "1")];
    let failed = batch("resumed.jsonl", "cuda").envs(faults).output().unwrap();
    assert!(
        failed.status.code() == Some(1) && stderr(&failed).contains("has failed"),
        "{}",
        stderr(&failed)
    );
    let [recovered, resumed, whole] =
        ["recovered.jsonl", "resumed.jsonl", "whole.jsonl"].map(|name| {
            succeed(&mut batch(name, "cpu"));
            let choices = |line| {
                serde_json::from_str::<Value>(line).unwrap()["response"]["body"]["choices"].take()
            };
            Vec::from_iter(
                std::fs::read_to_string(fixture.path(name)).unwrap().lines().map(choices),
            )
        });
    assert!(recovered == whole && resumed == whole && resumed.len() == 2 && resumed[0].is_array());
}

#[test]
#[ignore = "needs the made-up driver"]
fn cuda_cache_gives_way_when_allocations_take_more_than_they_ask_for() {
    let fixture = Fixture::tiny();
    let flags =
        ["run", "--json", "--model-root", "model", "--ids", "1,2,3,4,5,6", "--max-new", "2"];
    // The model's 106 matrices, 170 vectors and 350 experts would take 1.3 GB.
    let card = [("MADE_UP_CARD_BYTES", "1200000000"), ("MADE_UP_CARD_GRAIN", "2097152")];
    let (found, _) =
        hash_and_notes(with_card(&fixture, &flags).args(["--device", "cuda"]).envs(card));
    assert_eq!(found, hash_and_notes(fixture.millrace().args(flags)).0);
}

#[test]
#[ignore = "needs the made-up driver"]
fn cuda_goes_on_when_the_driver_pins_little_and_states_must_spill() {
    let fixture = Fixture::empty();
    let (expected, _) = hash_and_notes(&mut run(&fixture, &["--device", "cpu"]));
    for pins in ["0", "100000"] {
        let mut command = run(&fixture, &["--device", "cuda", "--gpu-memory", "0.81GB"]);
        let (found, notes) = hash_and_notes(command.env("MADE_UP_CARD_PINS", pins));
        assert!(found == expected && notes.contains("cannot pin more memory"), "{notes}");
    }
}
