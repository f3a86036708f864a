//! A reply on the terminal as it grows: the answer on stdout, and thinking, dimmed, on stderr.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, anyhow};
use serde_json::json;

use super::terminal::{Progress, harmless};
use crate::engine::Event;
use crate::text::Delta;

pub struct Printer {
    prompt_tokens: usize,
    shows_text: bool,
    progress: Option<Progress>,
    /// The number of the picture that is in the tower, and its bar.
    tower: Option<(usize, Progress)>,
    /// Whether a line of thinking, and one of the answer, have been begun.
    is_thinking: bool,
    has_answer: bool,
}

impl Printer {
    pub fn new(prompt_tokens: usize, shows_text: bool) -> Self {
        Self {
            prompt_tokens,
            shows_text,
            progress: None,
            tower: None,
            is_thinking: false,
            has_answer: false,
        }
    }

    pub fn show(&mut self, event: &Event) -> Result<()> {
        match event {
            Event::Picture { number, done } => {
                self.tower.take_if(|(shown, _)| shown != number);
                let bar = || {
                    (
                        *number,
                        Progress::new(format!("[picture] vision tower, picture {}", number + 1)),
                    )
                };
                self.tower.get_or_insert_with(bar).1.set(*done);
            }
            Event::Prompt { cached, done } => {
                self.tower = None;
                let label =
                    || Progress::new(format!("[prompt] {} tokens", self.prompt_tokens - cached));
                self.progress.get_or_insert_with(label).set(*done);
            }
            Event::Output(output) => {
                self.progress = None;
                let deltas = if self.shows_text { &output.deltas[..] } else { &[] };
                for delta in deltas {
                    self.show_delta(delta)?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn show_delta(&mut self, delta: &Delta) -> Result<()> {
        let text = match delta {
            Delta::Reasoning(text) => {
                let start =
                    if std::mem::replace(&mut self.is_thinking, true) { "" } else { "[thinking] " };
                let dims = io::stderr().is_terminal()
                    && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
                let _ = match dims {
                    true => write!(io::stderr(), "\x1b[2m{start}{}\x1b[0m", harmless(text)),
                    // In a log, each line keeps the mark that tells it from the answer.
                    false => write!(
                        io::stderr(),
                        "{start}{}",
                        harmless(text).replace('\n', "\n[thinking] ")
                    ),
                };
                return Ok(());
            }
            Delta::Content(text) => text.clone(),
            Delta::Call(call) => {
                let start = if self.has_answer { "\n" } else { "" };
                format!("{start}{}", json!({ "name": call.name, "arguments": call.arguments }))
            }
        };
        self.end_thinking();
        self.has_answer = true;
        print(&text)
    }

    fn end_thinking(&mut self) {
        if std::mem::take(&mut self.is_thinking) {
            let _ = writeln!(io::stderr());
        }
    }

    /// Ends the lines that are open. A reply that `succeeded` always has one.
    pub fn finish(mut self, succeeded: bool) -> Result<()> {
        self.progress = None;
        self.tower = None;
        self.end_thinking();
        if self.shows_text && (succeeded || self.has_answer) { print("\n") } else { Ok(()) }
    }
}

/// A file or a pipe gets the text exactly.
fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    let shown = if out.is_terminal() { &harmless(text) } else { text };
    out.write_all(shown.as_bytes()).and_then(|()| out.flush()).map_err(cannot_print)
}

pub fn cannot_print(error: io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write the reply to standard output: {error}.\nSend it to a file or a program that takes all of it."
    )
}
