use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::symlink;

use serde_json::json;

use super::fixtures::*;
use super::*;
use crate::compute::testing::{Random, shared};

fn sha256_of_file(path: &Path) -> String {
    let mut file = File::open(path).unwrap();
    let mut hash = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = file.read(&mut buffer).unwrap() {
        hash.update(&buffer[..count]);
    }
    hex(&hash.finalize())
}

pub fn assert_golden_shards(name: &str, directory: &Path) {
    for (shard, expected) in golden(name)["shard_sha256"].as_object().unwrap() {
        assert_eq!(sha256_of_file(&directory.join(shard)), *expected, "{name}: {shard}");
    }
}

fn refusal(root: &Path) -> String {
    format!("{:#}", Checkpoint::open(root, &[]).err().expect("it must be refused"))
}

#[test]
fn synth_reproduces_the_golden_shards() {
    for name in ["tiny", "sparse", "chat"] {
        assert_golden_shards(name, write(document(name), 1).path());
    }
}

/// The release's 96 shards as sparse files, with their own headers.
fn sparse_release() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let config = release_config();
    fs::write(directory.path().join("config.json"), release_document().to_string()).unwrap();
    let vision = vision::VisionConfig::from_document(&release_document()).unwrap();
    let table = fs::read_to_string(test_data("k3-shard-headers.tsv")).unwrap();
    for (shard, line) in table.lines().skip(1).enumerate() {
        let [name, bytes, _, header_sha256] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let tensors = synth::shards::shard_tensors(&config, Some(&vision), shard);
        let header = released_header(&config, shard).unwrap();
        let length = (header.len() + tensors.iter().map(Tensor::bytes).sum::<usize>()) as u64;
        assert_eq!(
            (hex(&Sha256::digest(&header[8..])).as_str(), length),
            (header_sha256, bytes.parse().unwrap()),
            "{name}"
        );
        let mut file = File::create(directory.path().join(name)).unwrap();
        file.write_all(&header).unwrap();
        file.set_len(length).unwrap();
    }
    directory
}

/// The test below runs this in a process of its own, where memory can be measured.
#[test]
#[ignore = "run by the_real_headers_open_in_little_memory"]
fn open_and_print_memory() {
    let root = std::env::var_os("RELEASE_ROOT").expect("set by the calling test");
    // The program's own pages count as resident too, so a small model brings them in first.
    drop(open(write(miniature(), 1).path()));
    crate::os::system::trim_heap();
    let before = crate::os::system::memory().unwrap().resident_bytes;
    let started = std::time::Instant::now();
    let threads = rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap();
    let _checkpoint = threads.install(|| Checkpoint::open(Path::new(&root), &[])).unwrap();
    println!(
        "opened in {:?}, holding bytes: {}",
        started.elapsed(),
        crate::os::system::memory().unwrap().resident_bytes - before
    );
}

#[test]
fn the_real_headers_open_in_little_memory() {
    let release = sparse_release();
    let checkpoint = Checkpoint::open(release.path(), &[]).unwrap();
    let first = expert_places(&checkpoint, 1, 0);
    assert_eq!((first[0].start, first[5].start - first[0].start), (1_268_562_960, 17_203_200));
    // Experts lie in text order, so 99 is the last.
    assert_eq!(expert_places(&checkpoint, 92, 99)[0].start + 17_547_264, 16_567_507_176);

    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child
        .args(["open_and_print_memory", "--ignored", "--nocapture"])
        .env("RELEASE_ROOT", release.path());
    let output = String::from_utf8(child.output().unwrap().stdout).unwrap();
    let line = output.lines().find(|line| line.contains("holding bytes")).expect(&output);
    println!("{line}");
    // The names alone of 497,220 tensors are 45 MB.
    assert!(line.rsplit(' ').next().unwrap().parse::<u64>().unwrap() < 20_000_000, "{line}");

    fs::remove_file(release.path().join("model-00096-of-000096.safetensors")).unwrap();
    assert!(Checkpoint::open(release.path(), &[]).is_ok(), "vision weights are not needed");
    fs::remove_file(release.path().join("model-00050-of-000096.safetensors")).unwrap();
    assert!(
        refusal(release.path())
            .contains("missing 2 of its 96 shards: model-00050-of-000096.safetensors")
    );
}

#[test]
#[ignore = "needs ../shared"]
fn shared_release_config_is_the_shape_that_the_tests_assume() {
    let path = shared("k3/config.json");
    let config = Config::from_document(&read_json(&path).unwrap(), &path).unwrap();
    assert_eq!(
        serde_json::to_value(config).unwrap(),
        serde_json::to_value(release_config()).unwrap()
    );
}

#[test]
fn a_hub_cache_opens_by_its_repository_or_its_snapshot_with_the_same_identity() {
    let model = write(miniature(), 1);
    let repository = tempfile::tempdir().unwrap();
    let snapshot = repository.path().join("snapshots/abc123");
    for directory in ["snapshots/abc123", "snapshots/older", "blobs", "refs"] {
        fs::create_dir_all(repository.path().join(directory)).unwrap();
    }
    fs::write(repository.path().join("snapshots/older/config.json"), "{}").unwrap();
    fs::write(repository.path().join("refs/main"), "abc123\n").unwrap();
    fs::write(snapshot.join("._model-00001-of-000004.safetensors"), "left by a Mac").unwrap();
    for (blob, entry) in fs::read_dir(&model).unwrap().map(Result::unwrap).enumerate() {
        fs::copy(entry.path(), repository.path().join(format!("blobs/{blob}"))).unwrap();
        symlink(format!("../../blobs/{blob}"), snapshot.join(entry.file_name())).unwrap();
    }
    let identity = |root: &Path| Checkpoint::open(root, &[]).unwrap().identity().unwrap();
    for root in [repository.path(), &snapshot] {
        assert_eq!(identity(root), identity(model.path()));
        assert!(!Checkpoint::open(root, &[]).unwrap().allows_derived_files());
    }
    assert_ne!(identity(write(miniature(), 2).path()), identity(model.path()));
    assert_ne!(
        identity(write(changed(miniature(), json!({ "rms_norm_eps": 1e-6 })), 1).path()),
        identity(model.path())
    );

    let shard = snapshot.join("model-00002-of-000004.safetensors");
    fs::remove_file(shard.canonicalize().unwrap()).unwrap();
    assert!(refusal(&snapshot).contains("missing 1 of its 4 shards"));
}

#[test]
fn any_folder_of_a_hub_cache_leads_to_the_snapshot_with_the_weights() {
    let directory = tempfile::tempdir().unwrap();
    let home = directory.path().canonicalize().unwrap();
    let add = |repository: &str, commit: &str, architecture: &str, blobs: &[&str]| {
        let folder = home.join("hub").join(repository);
        let snapshot = folder.join("snapshots").join(commit);
        fs::create_dir_all(&snapshot).unwrap();
        fs::create_dir_all(folder.join("refs")).unwrap();
        fs::write(folder.join("refs/main"), commit).unwrap();
        fs::write(snapshot.join("config.json"), architecture).unwrap();
        for (number, blob) in (1..).zip(blobs) {
            fs::write(folder.join(blob), "").unwrap();
            let shard = snapshot.join(format!("model-{number}-of-2.safetensors"));
            symlink(folder.join(blob), shard).unwrap();
        }
        snapshot
    };
    add("models--a--qwen", "main", "Qwen3", &["x", "y"]);
    let whole = add("models--b--k3", "old", "KimiK3", &["x", "y"]);
    add("models--b--k3", "tokenizer", "KimiK3", &[]);
    add("models--b--k3", "begun", "KimiK3", &["x"]);
    for root in whole.ancestors().take(5) {
        assert_eq!(locate::model_directory(root).unwrap(), whole, "{}", root.display());
    }
    let retrained = add("models--b--k3", "retrained", "KimiK3", &["z"]);
    assert_eq!(locate::model_directory(&home).unwrap(), retrained);
    add("models--b--k3.1", "main", "KimiK31", &["x", "y"]);
    assert!(refusal(&home).contains("several models"));
}

#[test]
fn the_identity_of_a_model_never_changes() {
    // Users' derived files are filed under the identity.
    let identity =
        Checkpoint::open(write(document("tiny"), 1).path(), &[]).unwrap().identity().unwrap();
    assert_eq!(
        identity.to_string(),
        "88e6ccb660bd10cebd72001ae7e0c9e07103d6aa0b979aee4d9e9c9296a048bd"
    );
}

#[test]
fn a_config_for_other_equations_or_impossible_sizes_is_refused_by_name() {
    let cases = [
        (json!({ "hidden_act": "silu" }), "hidden_act is \"silu\""),
        (json!({ "mla_use_nope": false }), "mla_use_nope"),
        (json!({ "num_expert_group": 8 }), "num_expert_group"),
        (json!({ "dsa_config": { "index_rope_dim": 64 } }), "index_rope_dim"),
        (json!({ "dsa_config": { "index_topk_freq": 4 } }), "index_topk_freq"),
        (json!({ "dsa_config": { "index_k_norm_type": "rmsnorm" } }), "index_k_norm_type"),
        (json!({ "dsa_config": { "dsa_layers": [1] } }), "dsa_layers"),
        (json!({ "dsa_config": null }), "needs a dsa_config"),
        (json!({ "hidden_size": 250 }), "hidden_size is 250"),
        (json!({ "hidden_size": "wide" }), "in text_config: hidden_size"),
        (json!({ "hidden_size": 1u64 << 62 }), "hidden_size"),
        (json!({ "attn_res_block_size": 0 }), "attn_res_block_size is 0"),
        (json!({ "num_experts_per_token": 49 }), "num_experts_per_token is 49"),
        (json!({ "num_hidden_layers": 8 }), "each of the layers 1 to 8 once"),
        (json!({ "rms_norm_eps": -1.0 }), "rms_norm_eps"),
    ];
    for (changes, expected) in cases {
        let error =
            Config::from_document(&changed(document("sparse"), changes), Path::new("c.json"))
                .unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_config_that_would_leave_weights_unused_is_refused() {
    let model = write(miniature(), 1);
    let fewer_layers =
        json!({ "num_hidden_layers": 2, "linear_attn_config": { "kda_layers": [1] } });
    let mut no_indexer = changed(miniature(), json!({ "dsa_config": null }));
    no_indexer["architectures"][0] = "KimiK3ForConditionalGeneration".into();
    for document in [changed(miniature(), fewer_layers), no_indexer] {
        fs::write(model.path().join("config.json"), document.to_string()).unwrap();
        assert!(
            refusal(model.path()).contains("which config.json does not describe"),
            "{}",
            refusal(model.path())
        );
    }
}

#[test]
fn no_damaged_header_byte_causes_a_panic_or_moves_a_tensor() {
    let model = write(miniature(), 1);
    let path = model.path().join("model-00002-of-000004.safetensors");
    let starts = |checkpoint: Checkpoint| -> Vec<u64> {
        let trunk = tensors::layer(&checkpoint.config, 1)
            .into_iter()
            .map(|tensor| checkpoint.tensor(&tensor.name).1.clone());
        trunk
            .chain((0..11).flat_map(|expert| expert_places(&checkpoint, 1, expert)))
            .map(|place| place.start)
            .collect()
    };
    let clean = fs::read(&path).unwrap();
    let expected = starts(Checkpoint::open(model.path(), &[]).unwrap());
    let has_all_experts = |checkpoint: &Checkpoint| {
        (0..22).all(|index| checkpoint.shards.as_ref().unwrap().holds(index))
    };
    let mut random = Random::new(3);
    let mut refused = 0;
    for _ in 0..300 {
        let mut damaged = clean.clone();
        damaged[random.below(*expected.iter().min().unwrap() as usize)] ^= 1 << random.below(8);
        fs::write(&path, damaged).unwrap();
        match Checkpoint::open(model.path(), &[]) {
            Ok(checkpoint) if has_all_experts(&checkpoint) => {
                assert_eq!(starts(checkpoint), expected)
            }
            _ => refused += 1,
        }
    }
    assert!(refused > 290, "{refused}");
}

#[test]
fn deltafins_layout_is_the_same_model_and_its_faults_are_named() {
    let model = write_as(synth::Layout::Deltafin, miniature(), 1);
    let files = open(model.path());
    let shards = write(miniature(), 1);
    assert_eq!(files.identity().unwrap(), open(shards.path()).identity().unwrap());
    let expert = fs::read(model.path().join("k3-experts/L2-E10.bin")).unwrap();
    assert_eq!(expert, expert_places(&open(shards.path()), 2, 10)[0].read(expert.len()).unwrap());

    let resident = model.path().join(deltafin::RESIDENT);
    for stray in ["vision_tower.patch.weight", "._left_by_a_mac", "half.part"] {
        fs::write(resident.join(stray), "x").unwrap();
    }
    open(model.path());
    fs::write(resident.join(tensors::HEAD), "short").unwrap();
    assert!(refusal(model.path()).contains("lm_head.weight has 5 bytes and not 98880"));
    fs::remove_file(resident.join(tensors::EMBEDDING)).unwrap();
    assert!(
        refusal(model.path())
            .contains("embed_tokens.weight is missing. Missing or of the wrong size in all: 2 of")
    );
    fs::write(resident.join("language_model.model.layers.3.mlp_res_norm.weight"), "x").unwrap();
    assert!(refusal(model.path()).contains("which config.json does not describe"));
}

#[test]
fn the_full_preset_links_matrices_and_experts_but_no_router() {
    let synth =
        synth::Synth::new(release_document(), Path::new("full"), 1, synth::Layout::Deltafin)
            .unwrap()
            .linked();
    assert_eq!(synth.bytes() / 1_000_000_000, 19);
    let routers =
        synth.trunk_groups().into_iter().filter(|group| group[0].name.ends_with("moe.gate.weight"));
    assert_eq!(routers.count(), 92);
}
