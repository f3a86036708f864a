//! Finds a checkpoint's directory and lists its shards.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::deltafin::META;

pub const CONFIG: &str = "config.json";

/// The directory with the model's files: `root`, or if that is a repository in a Hub cache, its
/// current snapshot.
pub fn model_directory(root: &Path) -> Result<PathBuf> {
    const REMEDY: &str = "Set --model-root to the directory that holds config.json and the \
                          .safetensors shards, or deltafin's k3-meta; or run `millrace setup`; or try --demo.";
    if root.join(CONFIG).exists() || root.join(META).join(CONFIG).exists() {
        return Ok(root.to_owned());
    }
    ensure!(root.is_dir(), "there is no directory {}.\n{REMEDY}", root.display());
    let snapshots = root.join("snapshots");
    let main =
        fs::read_to_string(root.join("refs/main")).map(|commit| snapshots.join(commit.trim()));
    let found = fs::read_dir(&snapshots).into_iter().flatten().flatten().map(|entry| entry.path());
    let found: Vec<PathBuf> = found.filter(|snapshot| snapshot.join(CONFIG).exists()).collect();
    match (main, &found[..]) {
        (Ok(main), _) if found.contains(&main) => Ok(main),
        (_, [only]) => Ok(only.clone()),
        (_, []) => bail!("{} holds no model: it has no {CONFIG}.\n{REMEDY}", root.display()),
        _ => bail!(
            "{} holds several snapshots.\nSet --model-root to one of them.",
            snapshots.display()
        ),
    }
}

/// Whether `directory` is a snapshot in a Hub cache, which belongs to another program.
pub fn is_hub_snapshot(directory: &Path) -> bool {
    let directory = directory.canonicalize().unwrap_or_else(|_| directory.to_owned());
    directory.parent().and_then(Path::file_name).is_some_and(|name| name == "snapshots")
}

pub struct ShardList {
    pub present: Vec<PathBuf>,
    /// The names that the numbering implies and the directory lacks.
    pub missing: Vec<String>,
}

/// Lists `model-N-of-M.safetensors`, or a lone `model.safetensors`. The 60 MB index is not needed:
/// the headers say the same.
pub fn list_shards(directory: &Path) -> Result<ShardList> {
    const MOST_SHARDS: usize = 100_000;
    let entries = fs::read_dir(directory)
        .with_context(|| format!("cannot list {}; check its permissions", directory.display()))?;
    let names: Vec<String> =
        entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let numbered = names.iter().filter_map(|name| {
        let (number, total) =
            name.strip_prefix("model-")?.strip_suffix(".safetensors")?.split_once("-of-")?;
        let count = total.parse::<usize>().ok().filter(|count| *count <= MOST_SHARDS)?;
        number.parse::<usize>().is_ok().then_some((count, total, number.len()))
    });
    let expected: Vec<String> = match Vec::from_iter(numbered.collect::<BTreeSet<_>>())[..] {
        [] => vec!["model.safetensors".into()],
        [(count, total, digits)] => (1..=count)
            .map(|number| format!("model-{number:0digits$}-of-{total}.safetensors"))
            .collect(),
        [(_, one, _), (_, other, _), ..] => bail!(
            "{} mixes shards of two checkpoints, \"of-{one}\" and \"of-{other}\".\nMove one set elsewhere.",
            directory.display()
        ),
    };
    // `exists` follows links, so a link to an unfinished download counts as missing.
    let (present, missing): (Vec<_>, Vec<_>) =
        expected.into_iter().partition(|name| directory.join(name).exists());
    Ok(ShardList { present: present.iter().map(|name| directory.join(name)).collect(), missing })
}
