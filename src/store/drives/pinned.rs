//! The releases that are known by commit, size and hash, and so need no listing.

use super::source::{K3, RemoteFile, Source};
use crate::checkpoint::Config;

/// The commits of K3 that have the same shards. Downloads use the first.
const K3_COMMITS: [&str; 2] =
    ["c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721", "f831ab66814297da540d832a5235f8e904f29d06"];

fn file((name, bytes, hash): (&str, u64, &str)) -> RemoteFile {
    RemoteFile { name: name.into(), bytes, hash: hash.into(), header_sha256: None }
}

const K3_LICENSE: (&str, u64, &str) =
    ("LICENSE", 3065, "20c797ce19af0c17de52c6afb144644768a591c521655f5ebf5712c9850f2887");

pub fn k3() -> Source {
    let small = [
        ("config.json", 7006, "9710e121a58d03ac92c8d6da287a19541994319afbbe6d6202af001ffd379213"),
        (
            "generation_config.json",
            53,
            "c6648c25e9705af7fba8847e243840d21b5cc63ddeb6297f750a7ddbb6a02836",
        ),
        (
            "tokenizer_config.json",
            3478,
            "5d0803c94db9cd78763499e0956c95fd5a225c14a727e5a6cf5db3f96f010a6e",
        ),
        (
            "tiktoken.model",
            2_795_286,
            "b6c497a7469b33ced9c38afb1ad6e47f03f5e5dc05f15930799210ec050c5103",
        ),
        K3_LICENSE,
    ];
    let shard = |line: &str| {
        let [name, bytes, hash, header] = line.split('\t').collect::<Vec<_>>()[..] else {
            unreachable!("the table has four columns")
        };
        RemoteFile {
            header_sha256: Some(header.into()),
            ..file((name, bytes.parse().expect("a size"), hash))
        }
    };
    let shards = include_str!("k3-shards.tsv").lines().skip(1).map(shard);
    Source::new(K3, K3_COMMITS[0], small.map(file).into_iter().chain(shards).collect())
}

/// Whether `commit` is known to have the shards of `source`.
pub fn has_same_shards(source: &Source, commit: &str) -> bool {
    K3_COMMITS.contains(&source.commit.as_str()) && K3_COMMITS.contains(&commit)
}

/// Whether [`dspark`] can draft for this model. K3.1 has K3's sizes, but other hidden states.
pub fn dspark_suits(config: &Config) -> bool {
    let sizes = [config.num_hidden_layers, config.hidden_size, config.vocab_size];
    config.dsa_config.is_none() && sizes == [93, 7168, 163_840]
}

/// The DSpark drafter's release, with deltafin's name for its directory.
pub fn dspark() -> (&'static str, Source) {
    let files = [
        ("config.json", 1251, "5a3c2f4f91c965ed93b14de5f12a4e9c17fd98d8c99916ed2deb26ce8702f970"),
        (
            "model.safetensors",
            7_124_633_450,
            "f9972a636d92a11994cdcfc88fd4c5b5d50d6eb2a89af016031593b8c65c2053",
        ),
        K3_LICENSE,
    ];
    (
        "k3-draft-dspark",
        Source::new(
            "Inferact/Kimi-K3-DSpark",
            "cf6b8244620e7ea4b0651d214f28e89eac75bed6",
            files.map(file).into(),
        ),
    )
}

pub fn qwen() -> [(&'static str, Source); 2] {
    let files = |config, bytes, weights| {
        let files = [
            ("config.json", 727, config),
            ("model.safetensors", bytes, weights),
            (
                "tokenizer.json",
                7_031_645,
                "c0382117ea329cdf097041132f6d735924b697924d6f6fc3945713e96ce87539",
            ),
            ("LICENSE", 11_343, "832dd9e00a68dd83b3c3fb9f5588dad7dcf337a0db50f7d9483f310cd292e92e"),
        ];
        files.map(file).into()
    };
    let small = files(
        "504a6b58c4271583724e66584b6b7698aea18450209df6b2f7582df0e89cee59",
        1_192_135_096,
        "cd2a512003e2f9f3cd3c32a9c3573f820bb28c940f73c57b1ddaa983d9223eba",
    );
    let large = files(
        "1bb33a92c3548fbc68b889b490e810440435253598835bd71dff0396060c12db",
        3_441_185_608,
        "6df85b39330e5a425ee36253d0f894e4387e4f0a15b9c53cb467d668e6b3a841",
    );
    [
        (
            "k3-draft-qwen3-0.6b-base",
            Source::new("Qwen/Qwen3-0.6B-Base", "da87bfb608c14b7cf20ba1ce41287e8de496c0cd", small),
        ),
        (
            "k3-draft-qwen3-1.7b-base",
            Source::new("Qwen/Qwen3-1.7B-Base", "ea980cb0a6c2ae4b936e82123acc929f1cec04c1", large),
        ),
    ]
}
