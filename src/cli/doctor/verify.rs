//! `doctor --verify`

use anyhow::{Result, ensure};
use serde_json::json;

use super::Findings;
use crate::cli::network::byte_progress;
use crate::setup::copier::{Chore, carry_out};
use crate::setup::download::{Check, Fetcher, ShardMap, hash_file, record_checksums};
use crate::store::drives::source::SMALL_FILES;
use crate::store::drives::source::has_size;
use crate::store::drives::{DriveSet, Install};

/// Checksums are recorded only for shards that pass.
pub(super) fn verify(
    install: &mut Install,
    fetcher: &Fetcher,
    findings: &mut Findings,
) -> Result<()> {
    let source = fetcher.source;
    let root = install.checkpoint.directory().to_owned();
    let meta = install.checkpoint.meta_directory();
    let config = install.checkpoint.config.clone();
    let remedy = if meta == root {
        "Download it again."
    } else {
        "Run `millrace setup --full`, which fetches again only what is bad."
    };
    for file in SMALL_FILES[..3].iter().filter_map(|name| source.file(name)) {
        let path = meta.join(&file.name);
        let is_right = has_size(&path, file.bytes) && hash_file(file, &path)? == file.hash;
        ensure!(
            is_right,
            "{} differs from that of {}.\nIf this is another model, name it with --model; otherwise restore the file.",
            path.display(),
            source.repository
        );
    }
    let progress = byte_progress("[verify]", source.shards().map(|file| file.bytes).sum());
    let mut passed = 0;
    let mut incomplete = 0;
    let mut failed = 0;
    for file in source.shards() {
        let as_file = install
            .drives
            .list
            .iter()
            .map(|drive| drive.path().join(&file.name))
            .find(|path| meta == root && path.exists());
        let map = match as_file {
            Some(path) => ShardMap::of_copy(&path, file, &config),
            // Opening has found the whole trunk, so this one held only vision weights.
            None if meta == root => continue,
            None => fetcher.shard_map(&root, file, &config),
        };
        let outcome = map.and_then(|map| {
            let check = Check { root: &root, drives: &install.drives, map: &map };
            let outcome = ((map.is_needed || map.has_vision) && check.is_complete())
                .then(|| check.run(&progress));
            incomplete += usize::from(map.is_needed && outcome.is_none());
            if let Some(outcome) = &outcome {
                check.record(matches!(outcome, Ok((true, _))));
            }
            outcome.transpose()
        });
        let cause = match outcome {
            Ok(None) => continue,
            Ok(Some((true, sums))) => {
                passed += 1;
                record_checksums(install, &sums)?;
                continue;
            }
            Ok(Some((false, _))) => "its bytes differ from the published hash".into(),
            Err(error) => crate::store::drives::cause_of(&format!("{error:#}")).to_owned(),
        };
        failed += 1;
        findings.problems.push(format!("{}: {cause}.\n{remedy}", file.name));
    }
    drop(progress);

    // The hashes have vouched for one copy of each expert, and that one now does for the others.
    let drives = &install.drives;
    let copied = (0..config.expert_count()).filter(|&expert| {
        drives.checksums.covers(expert) && drives.holders(expert).iter().count() > 1
    });
    let chores = Vec::from_iter(copied.map(|expert| Chore {
        expert,
        verify: drives.holders(expert),
        ..Chore::default()
    }));
    findings
        .problems
        .extend(carry_out(install, DriveSet::default(), &chores, |_| true)?.into_iter().flatten());
    let line = format!(
        "{passed} shards match {}, {failed} do not, and {incomplete} are incomplete",
        source.repository
    );
    findings.add(
        "verify",
        line,
        json!({ "passed": passed, "failed": failed, "incomplete": incomplete }),
    );
    Ok(())
}
