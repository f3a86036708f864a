//! These need the software drivers that `tests/vulkan/run` names.

use super::*;

const PROMPT: &str = "1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20";

/// `driver` is the variable that names a driver's manifest.
fn with_gpu(fixture: &Fixture, driver: &str, words: &[&str]) -> Command {
    let mut command = fixture.millrace();
    command.args(words).env("VK_DRIVER_FILES", std::env::var_os(driver).unwrap());
    command
}

fn run(fixture: &Fixture, driver: &str, device: &str) -> Command {
    let words = ["run", "--demo", "--json", "--ids", PROMPT, "--max-new", "2", "--device", device];
    with_gpu(fixture, driver, &words)
}

fn doctor(fixture: &Fixture, driver: &str) -> Value {
    let output = succeed(&mut with_gpu(fixture, driver, &["doctor", "--runtime-only", "--json"]));
    serde_json::from_slice::<Value>(&output.stdout).unwrap()["portable_gpus"][0].take()
}

#[test]
#[ignore = "needs lavapipe"]
fn gpu_by_name_is_tried_once_and_gives_the_cpus_hash_however_slow() {
    const DRIVER: &str = "VK_DRIVER_FILES";
    let fixture = Fixture::empty();
    let hash_and_notes = |device| super::cards::hash_and_notes(&mut run(&fixture, DRIVER, device));
    let (expected, notes) = hash_and_notes("auto");
    assert!(
        notes.contains("[device] cpu") && doctor(&fixture, DRIVER)["trial"].is_null(),
        "{notes}"
    );
    for (device, is_first) in [("mps", true), ("metal", false), ("gpu", false), ("gpu:0", false)] {
        let (found, notes) = hash_and_notes(device);
        assert!(found == expected && notes.contains("[device] gpu:0, llvmpipe"), "{notes}");
        assert_eq!(notes.contains("trying the"), is_first, "{notes}");
    }
    assert_refused(&mut run(&fixture, DRIVER, "gpu:7"), "no GPU 7", "--device cpu");

    let path = fixture.path("home/gpu-trials.json");
    let uses_it_at = |gain: f64| {
        let mut file = read_json(&path);
        let verdict = file["verdicts"].as_object_mut().unwrap().values_mut().next().unwrap();
        for kind in ["trunk", "experts"] {
            for rate in verdict["passed"][kind].as_array_mut().unwrap() {
                rate["gpu"] = (gain * rate["cpu"].as_f64().unwrap()).into();
            }
        }
        std::fs::write(&path, file.to_string()).unwrap();
        doctor(&fixture, DRIVER)["used_by_auto"].take()
    };
    assert_eq!([1.0, 2.0].map(uses_it_at), [false, true]);

    let words = ["benchmark", "--demo", "--device", "gpu", "--workloads", "PP40", "--reps", "1"];
    let output = succeed(&mut with_gpu(&fixture, DRIVER, &words));
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(report.contains("| CPU") && report.contains("int8 on gpu:0"), "{report}");

    std::fs::write(&path, "{").unwrap();
    assert!(hash_and_notes("gpu").1.contains("trying the"), "a damaged record is made again");
}

#[test]
#[ignore = "needs a driver that splits fma"]
fn gpu_whose_driver_splits_a_multiply_add_is_refused() {
    const DRIVER: &str = "SPLITTING_DRIVER";
    let fixture = Fixture::empty();
    for _ in 0..2 {
        assert_refused(&mut run(&fixture, DRIVER, "gpu"), "the CPU's bits", "--device cpu");
    }
    assert!(doctor(&fixture, DRIVER)["trial"]["refused"].is_string());
}
