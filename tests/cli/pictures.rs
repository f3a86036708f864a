use std::fs;
use std::process::Stdio;

use serde_json::json;

use super::*;

fn data(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/vision").join(name)
}

fn seeing() -> Fixture {
    let fixture = Fixture::empty();
    let mut synth = fixture.millrace();
    succeed(
        synth.args(["synth", "--vision", "--config"]).arg(data("seeing.config.json")).arg("model"),
    );
    fs::copy(data("pictures/large.png"), fixture.path("reçu 1.dat")).unwrap();
    fixture
}

fn floats(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

#[test]
fn synth_writes_the_golden_shards_and_a_batch_gives_the_golden_chats() {
    use sha2::{Digest, Sha256};

    let fixture = seeing();
    let golden = read_json(&data("seeing.golden.json"));
    for (shard, expected) in golden["shard_sha256"].as_object().unwrap() {
        let hash = Sha256::digest(fs::read(fixture.path("model").join(shard)).unwrap());
        assert_eq!(millrace::checkpoint::hex(&hash), *expected, "{shard}");
    }

    let cases = golden["cases"].as_array().unwrap();
    let line = |case: &Value| {
        format!(
            "{}\n",
            json!({ "custom_id": case["name"], "url": "/v1/chat/completions", "body": case["request"] })
        )
    };
    fs::write(fixture.path("in.jsonl"), String::from_iter(cases.iter().map(line))).unwrap();
    let batch = |flags: &[&str]| {
        let mut command = fixture.millrace();
        command.args([
            "batch",
            "in.jsonl",
            "-o",
            "out.jsonl",
            "--model-root",
            "model",
            "--spine",
            "bf16",
        ]);
        String::from_utf8(succeed(command.args(flags)).stdout).unwrap()
    };
    let plan = batch(&["--dry-run"]);
    assert!(plan.contains("Pictures "), "{plan}");
    batch(&[]);
    let output = fs::read_to_string(fixture.path("out.jsonl")).unwrap();
    assert_eq!(output.lines().count(), cases.len());
    for (line, case) in output.lines().zip(cases) {
        let body = &serde_json::from_str::<Value>(line).unwrap()["response"]["body"];
        assert_eq!(body["usage"]["prompt_tokens"], case["prompt_tokens"], "{line}");
        for (index, step) in case["steps"].as_array().unwrap().iter().enumerate() {
            let top = body["choices"][0]["logprobs"]["content"][index]["top_logprobs"].as_array();
            for (rank, expected) in floats(&step["top_logprobs"]).into_iter().enumerate() {
                let found = top.unwrap().iter().find(|it| it["bytes"] == step["top_bytes"][rank]);
                let error = (found.unwrap()["logprob"].as_f64().unwrap() - expected).abs();
                assert!(error <= case["tolerance"].as_f64().unwrap(), "{}: {error}", case["name"]);
            }
        }
    }
}

#[test]
fn run_and_chat_say_a_pictures_cost_and_a_saved_chat_keeps_it() {
    let fixture = seeing();
    let flags =
        ["--file", "reçu 1.dat", "--prompt", "Total?", "--effort", "none", "--max-new", "2"];
    let output = succeed(&mut fixture.run(&flags));
    let cost =
        "[picture] reçu 1.dat: 263x417, shrunk to 145x230, 54 tokens, modelled to take about";
    assert!(stderr(&output).contains(cost), "{}", stderr(&output));
    let small = stderr(&succeed(fixture.run(&flags).args(["--picture-tokens", "6"])));
    assert!(small.contains(", 6 tokens"), "{small}");

    let chat = |script: &str| {
        fs::write(fixture.path("script"), script).unwrap();
        let mut command = fixture.millrace();
        command.args(["chat", "--model-root", "model"]).args(&flags[4..]);
        succeed(command.stdin(Stdio::from(fs::File::open(fixture.path("script")).unwrap())))
    };
    let first = chat("/file 'reçu 1.dat'\nTotal?\n/save kept.json\n");
    assert!(stderr(&first).contains(cost), "{}", stderr(&first));
    assert_eq!(first.stdout, output.stdout);
    fs::remove_file(fixture.path("reçu 1.dat")).unwrap();
    assert_eq!(chat("/load kept.json\n/retry\n").stdout, output.stdout);
}

#[test]
fn a_picture_that_cannot_be_used_is_refused_by_name_and_text_still_works() {
    let fixture = seeing();
    let picture = fs::read(fixture.path("reçu 1.dat")).unwrap();
    fs::write(fixture.path("cut.png"), &picture[..picture.len() / 2]).unwrap();
    fs::write(fixture.path("IMG_1.jpg"), b"\0\0\0\x18ftypheic\0\0\0\0mif1heic").unwrap();
    let run = |file: &str| fixture.run(&["--file", file, "--max-new", "1"]);
    assert_refused(&mut run("cut.png"), "`cut.png` is damaged", "Copy it again");
    assert_refused(&mut run("IMG_1.jpg"), "`IMG_1.jpg` is a HEIC picture", "Convert it to JPEG");

    let part = json!({ "type": "image_url", "image_url": { "url": "file:///reçu 1.dat" } });
    fs::write(fixture.path("m.json"), json!([{ "role": "user", "content": [part] }]).to_string())
        .unwrap();
    let mut by_url = fixture.run(&["--messages", "m.json"]);
    assert_refused(
        &mut by_url,
        "`messages[0].content[0]` has no `data:` URL",
        "Send the picture itself",
    );

    fs::remove_file(fixture.path("model/model-00011-of-000012.safetensors")).unwrap();
    assert_refused(&mut run("reçu 1.dat"), "vision weights are missing", "millrace setup");
    fixture.configure("/vision_config/norm_type", "layernorm");
    assert_refused(&mut run("reçu 1.dat"), "norm_type is \"layernorm\"", "Use the file that came");
    fs::write(fixture.path("notes.txt"), "BMW, November\r\n").unwrap();
    succeed(&mut run("notes.txt"));
}
