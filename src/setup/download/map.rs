//! How a shard's bytes become files in deltafin's layout.

use std::collections::HashSet;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::checkpoint::deltafin::RESIDENT;
use crate::checkpoint::vision::tensors::is_for_vision;
use crate::checkpoint::{
    Config, ExpertId, LONGEST_HEADER, Place, hex, released_header, spans_in_header, tensors,
};
use crate::store::drives::source::{RemoteFile, is_plain_name};

#[derive(Clone, Debug, PartialEq)]
pub enum Content {
    Tensor(String),
    /// An expert, by its index.
    Expert(usize),
}

/// One file, and its range of the shard.
#[derive(Clone, Debug)]
pub struct Item {
    pub content: Content,
    pub range: Range<u64>,
}

impl Item {
    pub fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// The header, and the items that follow it in order, are the whole shard.
pub struct ShardMap {
    pub file: RemoteFile,
    pub items: Vec<Item>,
    /// Whether the shard has any weight that text needs, and any that pictures do.
    pub is_needed: bool,
    pub has_vision: bool,
}

pub fn tensor_path(root: &Path, name: &str) -> PathBuf {
    root.join(RESIDENT).join(name)
}

fn is_pinned_header(file: &RemoteFile, header: &[u8]) -> Option<bool> {
    file.header_sha256
        .as_ref()
        .map(|pinned| header.get(8..).is_some_and(|json| hex(&Sha256::digest(json)) == *pinned))
}

/// The header that we have kept, or for the pinned release the one that the config implies.
pub fn known_header(root: &Path, file: &RemoteFile, config: &Config) -> Option<Vec<u8>> {
    let kept = fs::read(file.note_path(root, "header"))
        .ok()
        .filter(|header| is_pinned_header(file, header) != Some(false));
    let number = file
        .name
        .strip_prefix("model-")
        .and_then(|rest| rest.split('-').next()?.parse::<usize>().ok()?.checked_sub(1));
    let rebuilt = || {
        file.header_sha256
            .as_ref()
            .and(number)
            .and_then(|shard| released_header(config, shard).ok())
    };
    kept.or_else(|| rebuilt().filter(|header| is_pinned_header(file, header) == Some(true)))
}

impl ShardMap {
    pub fn new(file: &RemoteFile, header: &[u8], config: &Config) -> Result<Self> {
        let spans = spans_in_header(&file.name, header, file.bytes)?;
        ensure!(
            is_pinned_header(file, header) != Some(false),
            "the header of {} differs from its pinned hash.\nCheck HF_ENDPOINT.",
            file.name
        );
        let wanted: HashSet<String> = tensors::trunk(config).map(|tensor| tensor.name).collect();
        let parts = tensors::expert(config, 0, 0).map(|tensor| tensor.bytes() as u64);
        let mut items = Vec::new();
        let mut rest = &spans[..];
        while let [(name, range), ..] = rest {
            let Some((layer, number, _)) = tensors::parse_expert_name(name) else {
                ensure!(
                    is_plain_name(name),
                    "{} has a tensor whose name is no file name.\nChoose another repository.",
                    file.name
                );
                ensure!(!tensors::is_left_out(config, name), tensors::undescribed(name));
                items.push(Item { content: Content::Tensor(name.clone()), range: range.clone() });
                rest = &rest[1..];
                continue;
            };
            let id = ExpertId { layer, number };
            let is_in_place = |part: usize| {
                rest.get(part).is_some_and(|(name, range)| {
                    tensors::parse_expert_name(name) == Some((layer, number, part))
                        && range.end - range.start == parts[part]
                })
            };
            if !config.has_expert(id) || !(0..6).all(is_in_place) {
                bail!(
                    "in {}, {id} does not lie as in Moonshot's release, so it cannot be fetched alone.\nDownload that repository with the Hub's own tools, and point --model-root at it.",
                    file.name
                );
            }
            items.push(Item {
                content: Content::Expert(config.expert_index(id)),
                range: range.start..rest[5].1.end,
            });
            rest = &rest[6..];
        }
        let is_needed = items
            .iter()
            .any(|item| !matches!(&item.content, Content::Tensor(name) if !wanted.contains(name)));
        let has_vision = spans.iter().any(|(name, _)| is_for_vision(name));
        Ok(Self { file: file.clone(), items, is_needed, has_vision })
    }

    /// The map from the header of a copy of the whole shard.
    pub fn of_copy(path: &Path, file: &RemoteFile, config: &Config) -> Result<Self> {
        let start = Place { path: path.into(), start: 0 };
        let length = u64::from_le_bytes(start.read(8)?.try_into().expect("eight bytes"));
        Self::new(file, &start.read(8 + length.min(LONGEST_HEADER) as usize)?, config)
    }

    /// The map from a header that is known without the network.
    pub fn known(root: &Path, file: &RemoteFile, config: &Config) -> Result<Self> {
        let header = known_header(root, file, config);
        let header = header.with_context(|| {
            format!("the header of {} has not been kept.\nRun `millrace setup` again.", file.name)
        })?;
        Self::new(file, &header, config)
    }

    pub fn experts(&self) -> impl Iterator<Item = (usize, &Item)> {
        self.items.iter().filter_map(|item| match item.content {
            Content::Expert(index) => Some((index, item)),
            Content::Tensor(_) => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::fixtures::release_config;

    #[test]
    fn the_pinned_release_maps_without_a_network() {
        let source = crate::store::drives::pinned::k3();
        let config = release_config();
        let second =
            ShardMap::known("/absent".as_ref(), source.shards().nth(1).unwrap(), &config).unwrap();
        let (_, two) = second.experts().find(|(index, _)| *index == 2).unwrap();
        assert_eq!(
            (two.range.start, two.bytes(), second.experts().count()),
            (1_268_562_960 + 112 * 17_547_264, 17_547_264, 896)
        );
    }
}
