//! `millrace read`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use indicatif::HumanCount;

use super::document_flags::DocumentFlags;
use super::job::SOME_FAILED;
use super::model_flags::ModelFlags;
use super::terminal::{say, show};
use super::text_flags::TextFlags;
use crate::documents::{Reader, folder};
use crate::engine::Keeping;
use crate::pictures::{Picture, PictureFile};
use crate::text::{Codec, Part};

/// Of ordinary English.
const BYTES_A_TOKEN: usize = 4;

#[derive(clap::Args)]
pub struct Flags {
    /// Documents, or folders of them
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    documents: DocumentFlags,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten, next_help_heading = "Model")]
    model: ModelFlags,
}

/// Counts tokens as the model would, if there is one.
struct Counter {
    codec: Option<Codec>,
    picture_tokens: Option<usize>,
}

impl Counter {
    fn text(&self, text: &str) -> Result<usize> {
        let Some(codec) = &self.codec else { return Ok(text.len().div_ceil(BYTES_A_TOKEN)) };
        Ok(codec.tokenizer.encode(text)?.len())
    }

    /// Where no model sees, a picture is measured as K3 would.
    fn picture(&self, file: &PictureFile) -> Result<Picture> {
        match self.codec.as_ref().map(|codec| codec.read_picture(file)) {
            Some(Ok(picture)) => Ok(picture),
            _ => Picture::as_released(file, self.picture_tokens)
                .map_err(|error| anyhow!("{} {error}", file.name)),
        }
    }

    /// Returns the document's tokens.
    fn show(&self, path: &Path, reader: &Reader) -> Result<usize> {
        let mut tokens = 0;
        let mut shown = Vec::new();
        for part in reader.document(path)?.trimmed() {
            match part {
                Part::Text(text) => {
                    tokens += self.text(&text)?;
                    shown.push(text);
                }
                Part::Picture(file) => {
                    let picture = self.picture(&file)?;
                    tokens += picture.tokens();
                    shown.push(format!(
                        "[picture] {}",
                        crate::plan::picture_pace::describe(&picture, None)
                    ));
                }
            }
        }
        show(&format!(
            "==> {}: {} <==\n{}\n",
            path.display(),
            self.spell(tokens),
            shown.join("\n")
        ));
        Ok(tokens)
    }

    fn spell(&self, tokens: usize) -> String {
        let about = if self.codec.is_some() { "" } else { "about " };
        format!("{about}{} tokens", HumanCount(tokens as u64))
    }
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let files = folder::list(&flags.paths)?;
    let reader = flags.documents.reader(&flags.text);
    let model = match flags.model.open_as_client(Keeping::Off) {
        Ok(model) => Some(model),
        Err(error) if flags.model.is_named() => return Err(error),
        Err(_) => {
            tracing::warn!("no model is installed, so tokens are estimated from the text's length");
            None
        }
    };
    let codec = model.as_ref().map(|(opened, _)| opened.codec()).transpose()?;
    let counter = Counter { codec, picture_tokens: flags.model.picture_tokens() };
    if let [only] = &files[..] {
        return counter.show(only, &reader).map(|_| ExitCode::SUCCESS);
    }
    let mut tokens = 0;
    let mut failed = 0;
    for path in &files {
        match counter.show(path, &reader) {
            Ok(own) => tokens += own,
            Err(error) => {
                failed += 1;
                say(&format!("[read] {error:#}").replace('\n', " "));
            }
        }
    }
    say(&format!(
        "[read] {} files, {failed} failed, {} in all",
        files.len(),
        counter.spell(tokens)
    ));
    Ok(if failed == 0 { ExitCode::SUCCESS } else { SOME_FAILED.into() })
}
