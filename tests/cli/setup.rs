//! `setup` on K3 at its real size: sparse files with the release's headers, under its hashes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;

use millrace::checkpoint::synth::Preset;
use millrace::checkpoint::{Config, released_header};
use millrace::store::drives::pinned;

use super::*;

const FOLDER: &str = "hub/models--moonshotai--Kimi-K3";

/// The snapshot has every shard, and a config that is not the release's to the byte.
fn write_snapshot(fixture: &Fixture) -> PathBuf {
    let folder = fixture.path(FOLDER);
    let snapshot = folder.join("snapshots/f831ab66814297da540d832a5235f8e904f29d06");
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir(folder.join("blobs")).unwrap();
    let document = Preset::Full.document();
    let config = Config::from_document(&document, "preset".as_ref()).unwrap();
    fs::write(snapshot.join("config.json"), document.to_string()).unwrap();
    for (number, shard) in pinned::k3().shards().enumerate() {
        let mut blob = File::create(folder.join("blobs").join(&shard.hash)).unwrap();
        blob.write_all(&released_header(&config, number).unwrap()).unwrap();
        blob.set_len(shard.bytes).unwrap();
        symlink(format!("../../blobs/{}", shard.hash), snapshot.join(&shard.name)).unwrap();
    }
    snapshot
}

#[test]
fn k3_under_a_later_commit_needs_no_weights_downloaded_and_setup_offers_its_drafter() {
    let fixture = Fixture::empty();
    let snapshot = write_snapshot(&fixture);
    let setup = |flags: &[&str]| {
        let mut command = fixture.millrace();
        command.arg("setup").args(flags).env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", "hub");
        String::from_utf8(succeed(&mut command).stdout).unwrap()
    };
    let plan = setup(&["--full", "--dry-run"]);
    let bytes_of = |label: &str| {
        let line = plan.lines().find(|line| line.trim().starts_with(label)).expect(&plan);
        line.split_whitespace().nth_back(1).unwrap().parse::<u64>().unwrap()
    };
    assert_eq!(bytes_of("Experts"), 0);
    assert_eq!(bytes_of("Vision"), 894_717_952);
    assert_eq!(bytes_of("To copy"), bytes_of("Trunk") + bytes_of("Vision"));
    assert_eq!(bytes_of("To download"), bytes_of("Drafters"));

    for name in ["tiktoken.model", "tokenizer_config.json"] {
        fs::write(snapshot.join(name), "").unwrap();
    }
    let adopted = setup(&["--model-root", FOLDER]);
    assert!(adopted.contains("Nothing needs") && adopted.contains("--include-dspark"), "{adopted}");
    let plan = setup(&["--include-dspark", "--dry-run"]);
    assert!(plan.contains("Kimi-K3-DSpark: 7.1 GB, into"), "{plan}");

    fs::remove_file(snapshot.join("model-00096-of-000096.safetensors")).unwrap();
    let plan = setup(&[]);
    assert!(plan.contains("Only its vision") && plan.contains("894.7 MB, into"), "{plan}");
}
