//! What the user says: typed with line editing, or piped in.

use std::collections::VecDeque;
use std::io::{self, BufRead, IsTerminal, Read};
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use rustyline::error::ReadlineError;
use rustyline::history::DefaultHistory;
use rustyline::{Behavior, CompletionType, Config, Editor};

use super::completion::Completion;
use crate::cli::terminal::say;
use crate::os::TextReader;

/// On a line of its own, this mark begins and ends a message of several lines.
const FENCE: &str = "\"\"\"";
const HISTORY_LINES: usize = 1000;

pub enum Entry {
    Message(String),
    /// A command, without its slash.
    Command(String),
}

pub enum Input {
    Terminal {
        editor: Box<Editor<Completion, DefaultHistory>>,
        history: Option<PathBuf>,
    },
    Pipe {
        reader: TextReader,
        /// The lines that have been read and not yet taken.
        lines: VecDeque<String>,
    },
}

impl Input {
    pub fn new(history: Option<PathBuf>, reader: TextReader) -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Pipe { reader, lines: VecDeque::new() });
        }
        // On the terminal itself, so that a redirected stdout holds only replies.
        let config = Config::builder()
            .behavior(Behavior::PreferTerm)
            .completion_type(CompletionType::List)
            .max_history_size(HISTORY_LINES)?
            .build();
        let mut editor = Box::new(Editor::with_config(config)?);
        editor.set_helper(Some(Completion::default()));
        if let Some(path) = &history {
            let _ = editor.load_history(path);
        }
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
                    if let Some(path) = history {
                        let _ = editor.append_history(path);
                    }
                    Ok(Some(line))
                }
            },
            Self::Pipe { reader, lines } => {
                if lines.is_empty() {
                    lines.extend(read_piped(*reader)?.lines().map(str::to_owned));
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

/// The next line, so that a program can converse through the pipe. Input that is not UTF-8 is read to
/// its end, since one line is too little to tell its encoding, and UTF-16 has no one-byte line ends.
fn read_piped(reader: TextReader) -> Result<String> {
    let mut stdin = io::stdin().lock();
    let mut line = Vec::new();
    let read = stdin.by_ref().take(reader.largest_bytes + 1).read_until(b'\n', &mut line);
    read.map_err(|error| {
        anyhow!("cannot read standard input: {error}.\nPipe in text, or use a terminal.")
    })?;
    let is_utf8 = !line.contains(&0) && str::from_utf8(&line).is_ok();
    let rest = stdin.take(if is_utf8 { 0 } else { u64::MAX });
    reader.stream(line.chain(rest), &"standard input")
}
