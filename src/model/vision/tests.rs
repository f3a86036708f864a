use std::path::Path;

use sha2::{Digest, Sha256};

use super::*;
use crate::checkpoint::fixtures::{changed, miniature, release_document};
use crate::checkpoint::hex;
use crate::checkpoint::synth::Layout;
use crate::compute::Cpu;
use crate::pictures::fixtures::*;

fn embeddings(model: &Path, cpu: &Cpu, picture: &str) -> Vec<f32> {
    let vision = places(model).open().unwrap();
    let tower = Tower::load(cpu, &vision.config, &|name| vision.read(name)).unwrap();
    let pixels = reader(model).read(&golden_file(picture)).unwrap().pixels().unwrap();
    let mut encoding = Encoding::new(&tower, cpu, pixels);
    while !encoding.is_done() {
        let before = encoding.share_done();
        encoding.advance(&tower, cpu).unwrap();
        assert!(encoding.share_done() > before);
    }
    assert!(encoding.share_done() > 0.999_999);
    encoding.into_embeddings()
}

fn fastest() -> Cpu {
    Cpu::new(Kernels::fastest(), 2).unwrap()
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    let worst = found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(worst < 1e-4, "off by {worst}");
}

#[test]
fn the_tower_gives_the_golden_embeddings() {
    let model = seeing();
    for case in vision_json("pictures")["pictures"].as_array().unwrap() {
        let file = case["file"].as_str().unwrap();
        let expected =
            golden_tensor("pictures", &format!("{}.embeddings", &file[..file.len() - 4]));
        assert_close(&embeddings(model.path(), &fastest(), file), &expected);
    }
}

#[test]
fn a_tower_of_the_releases_shape_gives_the_golden_embeddings() {
    let changes = serde_json::json!({ "hidden_size": 7168 });
    let mut document = changed(miniature(), changes);
    document["vision_config"] = release_document()["vision_config"].take();
    let model = write_seeing(Layout::Shards, document);
    let expected = golden_tensor("release", "badge.embeddings");
    assert_close(&embeddings(model.path(), &fastest(), "badge.png"), &expected);
}

/// The picture has two tiles and four spans of keys, the last of each short.
#[test]
fn the_towers_bits_are_pinned_for_all_kernels_and_threads() {
    let mut document = miniature();
    let sizes = [
        ("vt_num_hidden_layers", 1),
        ("vt_hidden_size", 32),
        ("mm_hidden_size", 32),
        ("vt_intermediate_size", 32),
        ("qkv_hidden_size", 96),
        ("vt_num_attention_heads", 8),
        ("text_hidden_size", 96),
    ];
    for (name, size) in sizes {
        document["vision_config"][name] = size.into();
    }
    document["media_proc_cfg"] = vision_json("seeing.config")["media_proc_cfg"].take();
    let model = write_seeing(Layout::Shards, document);
    for (kernels, threads) in Kernels::available().into_iter().zip([3, 1, 2, 5]) {
        let found = embeddings(model.path(), &Cpu::new(kernels, threads).unwrap(), "large.png");
        let hash = hex(&Sha256::digest(bytemuck::cast_slice::<_, u8>(&found)));
        assert_eq!(&hash[..16], "91db26e0f47dca77", "{}", kernels.name());
    }
}

#[test]
fn a_phones_photo_needs_under_4_gb_with_the_weights() {
    let config = VisionConfig::from_document(&release_document()).unwrap();
    let bytes =
        tower_bytes(&config, 15_552, 1024).iter().sum::<usize>() + embedding_bytes(&config, 15_552);
    assert!((2_000_000_000..4_000_000_000).contains(&bytes), "{bytes}");
    let teraflop = 2.0 * TowerCost::of(&config).of_tokens(15_552) / 1e12;
    assert_eq!(teraflop.round(), 693.0);
}
