//! `millrace states`

use std::fs;
use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::{Result, bail};
use indicatif::HumanDuration;

use super::chat::private_directory;
use super::model_flags::LocationFlags;
use super::serve::responses_directory;
use super::terminal::{harmless, show};
use crate::checkpoint::Checkpoint;
use crate::engine::catalogs;
use crate::os::system::show_bytes;
use crate::store::drives::Derived;
use crate::text::Vocabulary;

const PREVIEW_CHARACTERS: usize = 40;

#[derive(clap::Args)]
pub struct Flags {
    /// Delete them all, and also the kept conversations, the line history of `chat` and the server's stored responses
    #[arg(long)]
    erase: bool,
    #[command(flatten)]
    location: LocationFlags,
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let locations = flags.location.locations()?;
    let checkpoint = Checkpoint::open(&locations.root, &locations.drives)?;
    let catalogs =
        catalogs(&Derived::new(&checkpoint, locations.home.as_deref())?, &checkpoint.config);
    let total = show_bytes(catalogs.iter().map(|(_, catalog)| catalog.bytes()).sum());
    if flags.erase {
        let directories = catalogs.into_iter().map(|(_, catalog)| catalog.files.directory);
        for directory in directories.chain(private_directory()).chain(responses_directory()) {
            match fs::remove_dir_all(&directory) {
                Err(error)
                    if ![ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) =>
                {
                    bail!("cannot erase {}: {error}.\nRun this as its owner.", directory.display())
                }
                _ => {}
            }
        }
        show(&format!("Erased {total} of saved states."));
        return Ok(ExitCode::SUCCESS);
    }

    let vocabulary = Vocabulary::load(&checkpoint.meta_directory(), checkpoint.config.vocab_size)?;
    let mut count = 0;
    for (spine, mut catalog) in catalogs {
        catalog.refresh();
        if !catalog.states.is_empty() {
            show(&format!(
                "{} ({})\n{:>8} {:>9} {:>12}  Ends with",
                catalog.files.directory.display(),
                spine.name(),
                "Tokens",
                "Size",
                "Unused for"
            ));
        }
        for (used, bytes, state) in catalog.by_age() {
            let age = HumanDuration(used.elapsed().unwrap_or_default()).to_string();
            show(&format!(
                "{:>8} {:>9} {age:>12}  {}",
                state.ids.len(),
                show_bytes(bytes),
                ending(&vocabulary, &state.ids)
            ));
            count += 1;
        }
    }
    show(&format!("{count} saved states take {total}."));
    Ok(ExitCode::SUCCESS)
}

/// The last words outside the chat format's tags.
fn ending(vocabulary: &Vocabulary, ids: &[u32]) -> String {
    let markers = vocabulary.markers().ok();
    let mut is_in_tag = false;
    let mut bytes = Vec::new();
    for &id in ids.iter().filter(|&&id| (id as usize) < vocabulary.size()) {
        if vocabulary.is_control(id) {
            is_in_tag = markers.is_some_and(|markers| id == markers.open || id == markers.close);
            bytes.push(b' ');
        } else if !is_in_tag {
            bytes.extend(vocabulary.bytes(id));
        }
    }
    let words =
        harmless(&Vec::from_iter(String::from_utf8_lossy(&bytes).split_whitespace()).join(" "));
    words.chars().skip(words.chars().count().saturating_sub(PREVIEW_CHARACTERS)).collect()
}
