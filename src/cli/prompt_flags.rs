//! Where `run` gets its prompt: a flag, an argument, a file or a pipe.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::documents::Reader;
use crate::os::TextReader;
use crate::os::system::has_unread_stdin;

const STDIN: &str = "-";
/// A pipe that is silent for this long may never have been meant as the prompt.
const NOTE_AFTER: Duration = Duration::from_secs(3);

#[derive(clap::Args, Clone)]
pub struct PromptFlags {
    /// The text to continue, or with --chat to answer [default: what is piped in, else "The capital of France is"]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file with that text, or - for standard input. A --prompt follows it after an empty line
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
}

impl PromptFlags {
    /// The `words` of `millrace run WORDS` stand for `--prompt`, and a lone `-` for `--prompt-file -`.
    pub fn take_words(&mut self, words: &[String]) {
        match words {
            [] => {}
            [only] if only == STDIN && self.prompt_file.is_none() => {
                self.prompt_file = Some(STDIN.into());
            }
            words => self.prompt = Some(words.join(" ")),
        }
    }

    pub fn file(&self) -> Option<&Path> {
        self.prompt_file.as_deref()
    }

    /// The prompt that the flags give, if they give one.
    pub fn read(&self, reader: &Reader) -> Result<Option<String>> {
        let Some(path) = self.file() else { return Ok(self.prompt.clone()) };
        let text =
            if path == Path::new(STDIN) { read_stdin(reader.text)? } else { reader.text(path)? };
        // White space alone is a raw prompt like any other, but no document to ask about.
        let is_empty = if self.prompt.is_some() { text.trim().is_empty() } else { text.is_empty() };
        ensure!(
            !is_empty,
            "--prompt-file {} is empty.\nCheck that it is the right file, or leave the flag out.",
            path.display()
        );
        let Some(prompt) = &self.prompt else { return Ok(Some(text)) };
        Ok(Some(format!("{}\n\n{prompt}", text.trim_end_matches('\n'))))
    }
}

/// What is piped in, if anything is.
pub fn read_piped(reader: TextReader) -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(None);
    }
    Ok(Some(read_stdin(reader)?).filter(|text| !text.is_empty()))
}

/// Standard input is left alone when there is another prompt, because a script's loop may be reading
/// it. Whoever piped a document in must not believe that the model has seen it.
pub fn note_unread_stdin() {
    if has_unread_stdin() {
        tracing::warn!("standard input is not part of the prompt; --prompt-file - makes it so");
    }
}

/// Reads standard input, without the line end that `echo` adds.
fn read_stdin(reader: TextReader) -> Result<String> {
    let (reading, done) = mpsc::channel::<()>();
    thread::spawn(move || {
        if done.recv_timeout(NOTE_AFTER) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!("waiting for the end of the prompt on standard input");
        }
    });
    let text = reader.stream(io::stdin(), &"standard input")?;
    drop(reading);
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
