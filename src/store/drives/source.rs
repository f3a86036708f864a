//! Where an install comes from: a repository at one commit, with each file's size and hash.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use sha2::Digest;

use crate::checkpoint::deltafin::META;
use crate::checkpoint::vision::PREPROCESSOR;
use crate::checkpoint::{hex, read_json};
use crate::os::write_atomically;

pub const K3: &str = "moonshotai/Kimi-K3";
pub const K3_1: &str = "moonshotai/Kimi-K3.1-Pro";
const RECORD: &str = "millrace-source.json";
const VERSION: u64 = 1;
/// All that is needed besides the shards. The last three may be absent.
pub const SMALL_FILES: [&str; 6] = [
    "config.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "generation_config.json",
    "LICENSE",
    PREPROCESSOR,
];

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct RemoteFile {
    pub name: String,
    pub bytes: u64,
    /// SHA-256, or for a small file its Git blob id.
    pub hash: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub header_sha256: Option<String>,
}

pub fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Fit to be one part of a path or of an address, and nothing more.
pub fn is_plain_name(name: &str) -> bool {
    (1..=240).contains(&name.len())
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl RemoteFile {
    pub fn is_sound(&self) -> bool {
        is_plain_name(&self.name) && (is_hash(&self.hash, 64) || is_hash(&self.hash, 40))
    }

    pub fn is_shard(&self) -> bool {
        self.name.starts_with("model") && self.name.ends_with(".safetensors")
    }

    pub fn hasher(&self) -> Hasher {
        match self.hash.len() {
            40 => Hasher::Blob(sha1::Sha1::new_with_prefix(format!("blob {}\0", self.bytes))),
            _ => Hasher::Sha256(sha2::Sha256::new()),
        }
    }
}

pub enum Hasher {
    Sha256(sha2::Sha256),
    Blob(sha1::Sha1),
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hash) => hash.update(bytes),
            Self::Blob(hash) => hash.update(bytes),
        }
    }

    pub fn finish(self) -> String {
        match self {
            Self::Sha256(hash) => hex(&hash.finalize()),
            Self::Blob(hash) => hex(&hash.finalize()),
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Source {
    version: u64,
    pub repository: String,
    pub commit: String,
    /// Whether missing experts are fetched when they are needed.
    pub streams: bool,
    /// The most bytes that the experts fetched on demand may take.
    pub most_expert_bytes: Option<u64>,
    pub files: Vec<RemoteFile>,
}

/// What the record of a shard's check holds after a failure.
pub const FAILED: &str = "1 failed\n";

impl RemoteFile {
    /// Where we keep a shard's first bytes, with `header`, and the record of its check, with `verified`.
    pub fn note_path(&self, root: &Path, kind: &str) -> PathBuf {
        root.join(META).join("millrace-shards").join(format!("{}.{kind}", self.name))
    }

    /// Whether the shard's last check found that it differs from its hash.
    pub fn has_failed(&self, root: &Path) -> bool {
        fs::read_to_string(self.note_path(root, "verified")).is_ok_and(|record| record == FAILED)
    }
}

pub fn has_size(path: &Path, bytes: u64) -> bool {
    fs::metadata(path).is_ok_and(|file| file.len() == bytes)
}

impl Source {
    pub fn new(repository: &str, commit: &str, files: Vec<RemoteFile>) -> Self {
        Self {
            version: VERSION,
            repository: repository.into(),
            commit: commit.into(),
            streams: false,
            most_expert_bytes: None,
            files,
        }
    }

    pub fn file(&self, name: &str) -> Option<&RemoteFile> {
        self.files.iter().find(|file| file.name == name)
    }

    pub fn shards(&self) -> impl Iterator<Item = &RemoteFile> {
        self.files.iter().filter(|file| file.is_shard())
    }

    /// Takes the files of the same commit that an earlier release left out of its record.
    pub fn complete_from(&mut self, whole: &Self) {
        if (&self.repository, &self.commit) == (&whole.repository, &whole.commit) {
            let absent = whole.files.iter().filter(|file| self.file(&file.name).is_none());
            self.files.extend(Vec::from_iter(absent.cloned()));
        }
    }

    fn path(root: &Path) -> PathBuf {
        root.join(META).join(RECORD)
    }

    /// What `setup` has recorded in the install at `root`, if it made it.
    pub fn recorded(root: &Path) -> Result<Option<Self>> {
        let path = Self::path(root);
        let read = || {
            let source: Self = serde_json::from_value(read_json(&path)?)?;
            ensure!(source.version <= VERSION, "it is from a later millrace");
            let is_sound =
                source.repository.split('/').all(is_plain_name) && is_hash(&source.commit, 40);
            ensure!(
                is_sound && source.files.iter().all(RemoteFile::is_sound),
                "it has been changed"
            );
            Ok(source)
        };
        let explain = |error: anyhow::Error| {
            anyhow!(
                "cannot use {}: {}.\nUpgrade, or delete it and run `millrace setup` again.",
                path.display(),
                super::cause_of(&error.to_string())
            )
        };
        path.exists().then(|| read().map_err(explain)).transpose()
    }

    pub fn record(&self, root: &Path) -> Result<()> {
        let path = Self::path(root);
        let text = serde_json::to_vec_pretty(self)?;
        write_atomically(&path, |out| out.write_all(&text))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
