use std::fs;

use super::*;

const SHORT: [&str; 4] = ["--ids", "1,2", "--max-new", "2"];

#[test]
fn a_missing_short_or_damaged_shard_is_named() {
    let fixture = Fixture::tiny();
    let shard = fixture.shard(4);
    let name = "model-00004-of-000010.safetensors";
    let clean = fs::read(&shard).unwrap();
    let cases = [
        (clean[..clean.len() - 1].to_vec(), "cut short"),
        (clean[..100].to_vec(), "cut short"),
        (Vec::new(), "cut short"),
        (vec![0; clean.len()], "is damaged"),
        ([&clean[..], b"more"].concat(), "is damaged"),
        ([&clean[..50], b"\0\0\0\0", &clean[54..]].concat(), "is damaged"),
        (b"<html>Too many requests</html>".to_vec(), "is damaged"),
    ];
    for (content, cause) in cases {
        fs::write(&shard, content).unwrap();
        assert_refused(&mut fixture.run(&SHORT), cause, "Download or copy that file again");
        assert_refused(&mut fixture.run(&SHORT), name, "again");
    }
    fs::write(&shard, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(&mut fixture.run(&SHORT), "Git LFS pointer", "git lfs pull");
    fs::copy(fixture.shard(3), &shard).unwrap();
    assert_refused(&mut fixture.run(&SHORT), "stored twice", "Download");
    fs::remove_file(&shard).unwrap();
    assert_refused(
        &mut fixture.run(&SHORT),
        &format!("missing 1 of its 10 shards: {name}"),
        "Download",
    );
}

#[test]
fn a_wrong_shape_or_architecture_is_refused() {
    let fixture = Fixture::tiny();
    fixture.configure("/text_config/intermediate_size", 416);
    assert_refused(
        &mut fixture.run(&SHORT),
        "shape [256, 384], but config.json calls for BF16 [256, 416]",
        "same release",
    );
    fixture.configure("/architectures/0", "LlamaForCausalLM");
    assert_refused(
        &mut fixture.run(&SHORT),
        "unknown architecture LlamaForCausalLM",
        "--model-root",
    );
    fs::write(fixture.path("model/config.json"), "{").unwrap();
    assert_refused(&mut fixture.run(&SHORT), "not valid JSON", "Restore");
    assert_refused(fixture.millrace().arg("run"), "holds no model", "--demo");
}

#[test]
fn a_bad_request_is_refused_before_the_trunk_is_loaded() {
    let fixture = Fixture::tiny();
    fixture.configure("/text_config/max_position_embeddings", 4);
    let cases: [(&[&str], _, _); 12] = [
        (&["--ids", "1,512"], "id 512 is out of range", "0 to 511"),
        (&["--ids", "-1"], "\"-1\" in --ids", "whole numbers"),
        (&["--ids", "99999999999"], "out of range", "whole numbers"),
        (&["--ids", ""], "the prompt is empty", "Give it"),
        (&["--prompt", ""], "the prompt is empty", "Give it"),
        (&["--prompt-file", "absent.txt"], "cannot read absent.txt", "Check the path"),
        (&["--prompt-file", "/dev/zero"], "larger than the limit", "Check"),
        (&["--ids", "1,2,3,4,5"], "5 tokens, and the model's context is 4", "Shorten"),
        (&["--ids", "1", "--json", "--top", "513"], "--top is 513", "fewer"),
        (&["--ids", "1", "--device", "cuda"], "no NVIDIA card", "--device cpu"),
        (&["--ids", "1", "--device", "gpu:x"], "does not know", "gpu:N"),
        (&["--ids", "1", "--memory", "10MB"], "too little memory", "Raise --memory"),
    ];
    for (flags, cause, remedy) in cases {
        assert_refused(&mut fixture.run(flags), cause, remedy);
    }
    assert!(!fixture.path("model/millrace").exists());
}

#[test]
fn non_finite_logits_end_the_run_with_an_error_and_an_event() {
    let fixture = Fixture::tiny();
    // Finite weights whose product is not: the final norm's, at the largest BF16.
    let mut shard = fs::read(fixture.shard(10)).unwrap();
    let (header_bytes, header) = safetensors::SafeTensors::read_metadata(&shard).unwrap();
    let (start, end) = header.info("language_model.model.norm.weight").unwrap().data_offsets;
    shard[8 + header_bytes..][start..end].fill(0x7f);
    fs::write(fixture.shard(10), shard).unwrap();
    for spine in ["int8", "bf16"] {
        let flags = ["--spine", spine, "--json", "--events-jsonl", "events"];
        assert_refused(
            fixture.run(&SHORT).args(flags),
            "non-finite logits",
            "download the bad ones again",
        );
        let events = fs::read_to_string(fixture.path("events")).unwrap();
        let last: Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
        assert_eq!([&last["event"], &last["phase"]], ["run_error", "prefill"]);
    }
}
