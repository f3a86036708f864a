//! `/load` and `/save`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indicatif::HumanDuration;

use super::{Chat, transcript};
use crate::api::transcript::markdown;
use crate::cli::terminal::say;
use crate::text::Role;

const MOST_LISTED: usize = 20;
const PREVIEW_CHARACTERS: usize = 60;

impl Chat<'_> {
    pub(super) fn save(&mut self, path: &Path) -> Result<()> {
        if transcript::is_markdown(path) {
            return transcript::save(path, &markdown(&self.conversation), None).map(drop);
        }
        let text = transcript::render(&self.conversation, &self.page_members);
        self.source = Some(transcript::save(path, &text, self.source.as_ref())?);
        Ok(())
    }

    pub(super) fn load(&mut self, path: &Path) -> Result<String> {
        let effort = self.conversation.effort;
        (self.conversation, self.page_members) =
            transcript::load(path, &self.flags.text, &self.codec, effort)?;
        self.source = transcript::Version::read(path);
        if let Some(archive) = &mut self.archive {
            archive.begin_anew();
            if let Some(source) = &self.source {
                archive.go_on_from(source);
            }
        }
        Ok(format!(
            "loaded {} messages; the effort is {}",
            self.conversation.messages.len(),
            self.conversation.effort.name()
        ))
    }

    /// Lists the kept conversations, and goes on from the latest.
    pub(super) fn load_latest(&mut self) -> Result<String> {
        let archive = self.archive.as_ref().context("no earlier chat is kept.\nName a file.")?;
        let kept = archive.list();
        for (number, (time, path)) in (1..).zip(&kept).take(MOST_LISTED) {
            let age = HumanDuration(time.elapsed().unwrap_or_default());
            say(&format!("[chat] {number:>2}  {age} ago, {}", self.preview(path)));
        }
        if kept.len() > MOST_LISTED {
            let folder = archive.directory().display();
            say(&format!("[chat] and {} older ones in {folder}", kept.len() - MOST_LISTED));
        }
        self.listed = kept.into_iter().map(|(_, path)| path).collect();
        let latest = self.listed.first().context("no earlier chat is kept.\nName a file.")?;
        let loaded = self.load(&latest.clone())?;
        Ok(format!("{loaded}. That is number 1; /load N takes another"))
    }

    /// The kept conversation with this number in the last list, or in a new one if none was shown.
    pub(super) fn numbered(&self, number: usize) -> Result<PathBuf> {
        let kept = match &self.archive {
            Some(archive) if self.listed.is_empty() => {
                archive.list().into_iter().map(|(_, path)| path).collect()
            }
            _ => self.listed.clone(),
        };
        let path = number.checked_sub(1).and_then(|at| kept.into_iter().nth(at));
        path.with_context(|| format!("no kept chat has the number {number}.\n/load lists them."))
    }

    fn preview(&self, path: &Path) -> String {
        let effort = self.conversation.effort;
        let Ok((kept, _)) = transcript::load(path, &self.flags.text, &self.codec, effort) else {
            return format!("unreadable: {}", path.display());
        };
        let question = kept.messages.iter().find(|message| message.role == Role::User);
        // Attached files come before the typed text.
        let typed = question.and_then(|question| question.content.last()?.text());
        let words = typed.into_iter().flat_map(|text| text.split_whitespace());
        let start = Vec::from_iter(words.take(PREVIEW_CHARACTERS)).join(" ");
        format!("{} messages: {start:.PREVIEW_CHARACTERS$}", kept.messages.len())
    }
}
