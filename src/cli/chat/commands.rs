//! The commands that start with a slash.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rustyline::completion::unescape;

use super::Chat;
use crate::api::transcript::LARGEST_BYTES;
use crate::cli::terminal::say;
use crate::os::system::show_bytes;
use crate::plan::picture_pace::describe;
use crate::text::{Effort, Message, Part, Role};

pub const HELP: &str = "\
/system [TEXT]   show or set the system prompt; `/system off` removes it
/effort [LEVEL]  show or set the thinking: none, low, high or max
/set [NAME X]    show or set the sampling, as in `/set temperature 0.7`
/file PATH       add a picture or a document to your next message
/save PATH       write the conversation to a file, as Markdown if its name ends in .md
/load PATH       go on from such a file
/load [N]        list the earlier chats and go on from the latest, or from number N
/retry           answer your last message again
/undo            take back your last message and its answer
/reset           start anew, with the same system prompt
/help            show this list
/quit            leave, as Ctrl-D does
Tab completes commands and paths. Ctrl-C stops a reply.
Paste several lines at once, or put them between two lines of \"\"\".";

pub enum Next {
    Read,
    Answer,
    Quit,
}

impl Chat<'_> {
    pub(super) fn command(&mut self, line: &str) -> Result<Next> {
        let (name, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let argument = argument.trim();
        let messages = &mut self.conversation.messages;
        let has_system = messages.first().is_some_and(|first| first.role == Role::System);
        let last_question = messages.iter().rposition(|message| message.role == Role::User);
        let last_question =
            || last_question.context("there is no message of yours yet.\nType one.");
        let note = match (name.to_lowercase().as_str(), argument) {
            ("help" | "?", _) => {
                say(HELP);
                return Ok(Next::Read);
            }
            ("quit" | "exit" | "bye", _) => return Ok(Next::Quit),
            ("system", "") if has_system => {
                format!("the system prompt is: {}", messages[0].text())
            }
            ("system", "") => "there is no system prompt".into(),
            ("system", text) => {
                messages.splice(
                    ..usize::from(has_system),
                    (text != "off").then(|| Message::new(Role::System, text)),
                );
                if last_question().is_ok() {
                    self.keep();
                }
                format!(
                    "the system prompt is {}{}",
                    if text == "off" { "removed" } else { "set" },
                    self.cost_of_a_new_start()
                )
            }
            ("effort", "") => format!("the effort is {}", self.conversation.effort.name()),
            ("effort", level) => {
                self.conversation.effort = Effort::parse(level).with_context(|| {
                    format!("there is no effort \"{level}\".\nUse none, low, high or max.")
                })?;
                format!(
                    "the effort is {}{}",
                    self.conversation.effort.name(),
                    self.cost_of_a_new_start()
                )
            }
            ("set", "") => self.reply.describe(),
            ("set", setting) => self.set(setting)?,
            ("file" | "save", "") => bail!("/{name} needs a path.\nTry /{name} notes.txt."),
            ("file", typed) => self.attach(path(typed))?,
            ("save", typed) => self.save(&path(typed)).map(|()| format!("saved to {typed}"))?,
            ("load", "") => self.load_latest()?,
            ("load", typed) => match typed.parse() {
                Ok(number) if !path(typed).exists() => self.load(&self.numbered(number)?)?,
                _ => self.load(&path(typed))?,
            },
            ("retry", _) => {
                messages.truncate(last_question()? + 1);
                return Ok(Next::Answer);
            }
            ("undo", _) => {
                messages.truncate(last_question()?);
                self.keep();
                "your last message is taken back".into()
            }
            ("reset" | "clear" | "new", _) => {
                messages.truncate(usize::from(has_system));
                self.attachments.clear();
                self.source = None;
                self.page_members.clear();
                if let Some(archive) = &mut self.archive {
                    archive.begin_anew();
                }
                "a new conversation begins".into()
            }
            _ => bail!(
                "there is no command /{name}.\nSee /help. To send such a line, begin it with a space."
            ),
        };
        say(&format!("[chat] {note}"));
        Ok(Next::Read)
    }

    /// Both the system prompt and the effort stand at the very front of the prompt.
    fn cost_of_a_new_start(&self) -> &'static str {
        let has_begun = self.conversation.messages.iter().any(|message| message.role == Role::User);
        if has_begun { "; a change means processing the whole conversation again" } else { "" }
    }

    fn set(&mut self, setting: &str) -> Result<String> {
        let (name, value) = setting.split_once([' ', '=']).unwrap_or((setting, ""));
        let mut reply = self.reply.clone();
        reply.set(&name.to_lowercase(), value.trim_start_matches([' ', '=']))?;
        reply.request(false).sampling.check(self.config.vocab_size)?;
        self.reply = reply;
        Ok(self.reply.describe())
    }

    fn attach(&mut self, path: PathBuf) -> Result<String> {
        let parts = self.flags.documents.reader(&self.flags.text).attachment(&path)?;
        self.check_room_for(
            parts.iter().filter_map(Part::picture).map(|file| file.bytes.len()).sum(),
        )?;
        let mut tokens = 0;
        for part in &parts {
            tokens += match part {
                Part::Text(text) => self.codec.encode_raw(text, self.context)?.len(),
                Part::Picture(file) => {
                    let picture = self.codec.read_picture(file)?;
                    say(&format!("[picture] {}", describe(&picture, self.picture_pace.as_ref())));
                    picture.tokens()
                }
            };
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        self.attachments.extend(parts);
        Ok(format!("{name} ({tokens} tokens) goes with your next message"))
    }

    /// A kept conversation holds its pictures, and must be small enough to be loaded again.
    fn check_room_for(&self, picture_bytes: usize) -> Result<()> {
        let sent = self.conversation.messages.iter().flat_map(|message| &message.content);
        let pictures = sent.chain(&self.attachments).filter_map(Part::picture);
        let bytes = picture_bytes + pictures.map(|file| file.bytes.len()).sum::<usize>();
        ensure!(
            bytes as u64 <= LARGEST_BYTES / 2,
            "the pictures of this conversation would pass the limit of {}.\nBegin another with /reset.",
            show_bytes(LARGEST_BYTES / 2)
        );
        Ok(())
    }
}

/// A path as typed, as Tab completes it, or as a terminal writes a file that is dropped on it.
pub fn path(typed: &str) -> PathBuf {
    let unquoted =
        ['"', '\''].iter().find_map(|&quote| typed.strip_prefix(quote)?.strip_suffix(quote));
    let plain = unquoted.map_or_else(|| unescape(typed, Some('\\')).into_owned(), str::to_owned);
    let at_home = plain.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    at_home.unwrap_or_else(|| plain.into())
}
