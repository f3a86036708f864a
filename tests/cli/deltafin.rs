//! deltafin's command lines and variables.

use super::*;

#[test]
fn its_tuning_flags_and_variables_change_nothing_and_say_what_replaces_them() {
    let fixture = Fixture::tiny();
    let expected = succeed(&mut fixture.run(&["--max-new", "4"])).stdout;
    let flags = [
        "--max-new",
        "4",
        "--expert-backend",
        "metal",
        "--spine-read-threads",
        "4",
        "--layer-profile",
        "--spine",
        "auto",
    ];
    let variables = [
        ("K3_UNHEARD_OF", "1"),
        ("K3_EXPERT_PIN_GB", "20"),
        ("K3_MOE_TOP_K", "16"),
        ("K3_DTYPE", "fp32"),
        ("K3_APPROX", "0"),
    ];
    let output = succeed(
        fixture
            .run(&flags)
            .args(["--router-trace-mode", "off", "--router-trace", "t"])
            .envs(variables),
    );
    let notes = stderr(&output);
    assert_eq!(output.stdout, expected);
    assert!(
        ["--device", "measured rate", "millrace benchmark", "--memory"]
            .iter()
            .all(|word| notes.contains(word)),
        "{notes}"
    );
    assert!(notes.lines().all(|line| line.is_empty() || line.starts_with('[')), "{notes}");
}

#[test]
fn what_would_lower_quality_or_not_be_done_is_refused() {
    let fixture = Fixture::tiny();
    for (name, value) in [("K3_MOE_TOP_K", "8"), ("K3_DTYPE", "fp16"), ("K3_APPROX", "1")] {
        assert_refused(fixture.run(&["--max-new", "1"]).env(name, value), name, "Unset it");
    }
    let lines: [(&[&str], &str); 10] = [
        (&["setup-k3", "--check"], "millrace setup"),
        (&["setup-dspark"], "millrace setup"),
        (&["setup-qwen"], "--include-qwen"),
        (&["convert-spine-int8"], "int8 trunk"),
        (&["pack-spine", "--spine", "bf16"], "int8 trunk"),
        (&["convert-experts-scale4"], "as released"),
        (&["upgrade"], "Install"),
        (&["setup", "--check"], "doctor"),
        (&["warm-expert-cache", "--convert-npz"], "setup --full"),
        (&["--router-trace", "t", "--model-root", "model"], "records which experts"),
    ];
    for (words, replacement) in lines {
        assert_refused(fixture.millrace().args(words), "", replacement);
    }
}
