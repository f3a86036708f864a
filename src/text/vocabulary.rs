//! The bytes of every id: ordinary tokens from `tiktoken.model`, then the control tokens.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::checkpoint::read_json;
use crate::os::read_text;

const CONTROL_IDS: usize = 256;
const LARGEST_FILE_BYTES: u64 = 64 << 20;
/// Four times K3's longest. Finding merges takes the square of a token's length.
const LONGEST_TOKEN_BYTES: usize = 1024;

/// The control tokens of the chat format.
#[derive(Clone, Copy)]
pub struct Markers {
    pub open: u32,
    pub close: u32,
    pub sep: u32,
    pub end: u32,
}

pub struct Vocabulary {
    tokens: Vec<Box<[u8]>>,
    stop_ids: Vec<u32>,
}

impl Vocabulary {
    /// Reads the tokenizer files in `directory`, which must account for all `size` ids.
    pub fn load(directory: &Path, size: usize) -> Result<Self> {
        let path = directory.join("tiktoken.model");
        let remedy = "Restore it from the model's release.";
        ensure!(path.exists(), "{} is missing.\n{remedy}", path.display());
        let mut tokens =
            parse_ranks(&read_text(&path, LARGEST_FILE_BYTES)?, size.saturating_sub(CONTROL_IDS))
                .map_err(|cause| {
                anyhow!("{} is damaged or another model's: {cause:#}.\n{remedy}", path.display())
            })?;

        let names = read_json(&directory.join("tokenizer_config.json"))?;
        let mut stop_ids = Vec::new();
        for id in tokens.len()..size {
            let named = names["added_tokens_decoder"][id.to_string()]["content"]
                .as_str()
                .filter(|name| !name.is_empty());
            let name = named.map_or_else(|| format!("<|reserved_token_{id}|>"), str::to_owned);
            if ["<|end_of_msg|>", "[EOS]"].contains(&name.as_str()) {
                stop_ids.push(id as u32);
            }
            tokens.push(name.into_bytes().into());
        }
        let generation = directory.join("generation_config.json");
        if generation.exists() {
            let generation = read_json(&generation)?;
            let ends = &generation["eos_token_id"];
            let ends = ends.as_array().map_or(std::slice::from_ref(ends), Vec::as_slice);
            stop_ids.extend(
                ends.iter().filter_map(Value::as_u64).filter_map(|id| u32::try_from(id).ok()),
            );
        }
        ensure!(
            !stop_ids.is_empty(),
            "{} names no token that ends a reply.\n{remedy}",
            directory.join("tokenizer_config.json").display()
        );
        Ok(Self { tokens, stop_ids })
    }

    /// A control token's bytes are its spelling.
    pub fn bytes(&self, id: u32) -> &[u8] {
        &self.tokens[id as usize]
    }

    /// SHA-256 of every token's length and bytes, and of the stop ids.
    pub fn digest(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        for token in &self.tokens {
            hash.update((token.len() as u64).to_le_bytes());
            hash.update(token);
        }
        hash.chain_update(bytemuck::cast_slice::<_, u8>(&self.stop_ids)).finalize().into()
    }

    pub fn size(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_control(&self, id: u32) -> bool {
        id as usize >= self.ordinary().len()
    }

    pub fn markers(&self) -> Result<Markers> {
        let [open, close, sep, end] =
            self.find_controls(["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"], "chat")?;
        Ok(Markers { open, close, sep, end })
    }

    /// The control tokens of a picture, in the order in which they come.
    pub fn media_markers(&self) -> Result<[u32; 4]> {
        let names = ["<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>"];
        self.find_controls(names, "a picture")
    }

    fn find_controls(&self, names: [&str; 4], purpose: &str) -> Result<[u32; 4]> {
        let mut ids = [0; 4];
        for (id, name) in ids.iter_mut().zip(names) {
            let found = self.controls().find(|(_, spelling)| *spelling == name.as_bytes());
            *id = found.map(|(id, _)| id).with_context(|| {
                format!("tokenizer_config.json does not name {name}, which {purpose} needs.\nRestore it from the model's release.")
            })?;
        }
        Ok(ids)
    }

    pub fn is_stop(&self, id: u32) -> bool {
        self.stop_ids.contains(&id)
    }

    /// The ordinary tokens by id, which is also the rank of each one's merge.
    pub(super) fn ordinary(&self) -> &[Box<[u8]>] {
        &self.tokens[..self.tokens.len() - CONTROL_IDS]
    }

    pub(super) fn controls(&self) -> impl Iterator<Item = (u32, &[u8])> {
        (self.ordinary().len() as u32..self.tokens.len() as u32).map(|id| (id, self.bytes(id)))
    }
}

/// Each line is `base64(bytes) rank`.
fn parse_ranks(text: &str, expected: usize) -> Result<Vec<Box<[u8]>>> {
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
    let parse = |(index, line): (usize, &str)| {
        let parsed = line.trim().split_once(char::is_whitespace).and_then(|(token, rank)| {
            let token = BASE64_STANDARD
                .decode(token)
                .ok()
                .filter(|token| token.len() <= LONGEST_TOKEN_BYTES)?;
            Some((rank.trim().parse::<usize>().ok()?, token.into_boxed_slice()))
        });
        parsed.with_context(|| format!("line {} is not a token and its rank", index + 1))
    };
    let mut ranked = lines.map(parse).collect::<Result<Vec<_>>>()?;
    ensure!(
        ranked.len() == expected,
        "it has {} tokens, and config.json calls for {expected}",
        ranked.len()
    );
    ranked.sort_unstable_by_key(|(rank, _)| *rank);
    ensure!(
        ranked.iter().map(|(rank, _)| *rank).eq(0..expected),
        "its ranks repeat or skip a number"
    );
    let distinct: HashSet<&[u8]> = ranked.iter().map(|(_, token)| &**token).collect();
    ensure!(distinct.len() == expected, "it lists a token twice");
    ensure!(
        (0..=u8::MAX).all(|byte| distinct.contains(&[byte][..])),
        "it lacks a token for some byte"
    );
    Ok(ranked.into_iter().map(|(_, token)| token).collect())
}
