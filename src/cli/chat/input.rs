//! What the user says: typed with line editing, or piped in.

use std::collections::VecDeque;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};

use crate::cli::run::LARGEST_TEXT_BYTES;
use crate::cli::terminal::say;
use crate::io::text_of;

/// On a line of its own, it begins and ends a message of several lines.
const FENCE: &str = "\"\"\"";
const HISTORY_LINES: usize = 1000;

pub enum Entry {
    Message(String),
    /// Without its slash.
    Command(String),
}

pub enum Input {
    Terminal {
        editor: Box<DefaultEditor>,
        history: Option<PathBuf>,
    },
    /// With lines that have been read and not yet taken.
    Pipe(VecDeque<String>),
}

impl Input {
    pub fn new(history: Option<PathBuf>) -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe(VecDeque::new()));
        }
        // On the terminal itself, so that a redirected stdout holds only replies.
        let config = Config::builder()
            .behavior(Behavior::PreferTerm)
            .max_history_size(HISTORY_LINES)?
            .build();
        let mut editor = Box::new(DefaultEditor::with_config(config)?);
        history.iter().for_each(|path| drop(editor.load_history(path)));
        Ok(Self::Terminal { editor, history })
    }

    pub fn is_terminal(&self) -> bool {
        matches!(self, Self::Terminal { .. })
    }

    /// `None` at the end of the input.
    pub fn next(&mut self) -> Result<Option<Entry>> {
        let mut block: Option<Vec<String>> = None;
        loop {
            let line = match self.line(if block.is_some() { "… " } else { "> " }) {
                Err(error) if matches!(error.downcast_ref(), Some(ReadlineError::Interrupted)) => {
                    say("[chat] Ctrl-D or /quit leaves");
                    block = None;
                    continue;
                }
                line => line?,
            };
            let Some(line) = line else {
                return Ok(block.map(|lines| Entry::Message(lines.join("\n"))));
            };
            match &mut block {
                Some(lines) if line.trim() == FENCE => {
                    return Ok(Some(Entry::Message(lines.join("\n"))));
                }
                Some(lines) => lines.push(line),
                None if line.trim() == FENCE => block = Some(Vec::new()),
                None if line.trim().is_empty() => {}
                None => return Ok(Some(entry(line))),
            }
        }
    }

    fn line(&mut self, prompt: &str) -> Result<Option<String>> {
        match self {
            Self::Terminal { editor, history } => match editor.readline(prompt) {
                Err(ReadlineError::Eof) => Ok(None),
                line => {
                    let line = line?;
                    let _ = editor.add_history_entry(&line);
                    history.iter().for_each(|path| drop(editor.append_history(path)));
                    Ok(Some(line))
                }
            },
            Self::Pipe(lines) => {
                if lines.is_empty() {
                    lines.extend(read_piped()?.lines().map(str::to_owned));
                }
                Ok(lines.pop_front())
            }
        }
    }
}

/// A pasted path or comment also starts with a slash, so only a word of letters makes a command.
fn entry(line: String) -> Entry {
    let is_command = |rest: &&str| {
        rest.split(char::is_whitespace).next().is_some_and(|word| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphabetic() || c == '?')
        })
    };
    match line.strip_prefix('/').filter(is_command) {
        Some(command) => Entry::Command(command.into()),
        None => Entry::Message(line),
    }
}

/// The next line, or all of the input if that is UTF-16, which has no line ends in single bytes.
fn read_piped() -> Result<String> {
    let (mut input, mut bytes) = (io::stdin().lock().take(LARGEST_TEXT_BYTES + 1), Vec::new());
    let failed =
        |error| anyhow!("cannot read standard input: {error}.\nPipe in text, or use a terminal.");
    input.read_until(b'\n', &mut bytes).map_err(failed)?;
    if bytes.starts_with(&[0xff, 0xfe]) || bytes.starts_with(&[0xfe, 0xff]) {
        input.read_to_end(&mut bytes).map_err(failed)?;
    }
    ensure!(
        bytes.len() as u64 <= LARGEST_TEXT_BYTES,
        "a line of the input is over the limit of 16 MB.\nCheck that it is the right file."
    );
    text_of(&bytes, &"the input")
}
