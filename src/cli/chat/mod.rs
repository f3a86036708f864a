//! `millrace chat`

mod archive;
mod commands;
mod completion;
mod input;
mod loading;
mod transcript;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::document_flags::DocumentFlags;
use super::interrupt::{ChatSignals, INTERRUPTED};
use super::loading::load;
use super::printer::Printer;
use super::reply_flags::ReplyFlags;
use super::report::rate;
use super::sharing::{self, SharingFlags, Source};
use super::terminal::say;
use super::text_flags::TextFlags;
use crate::api::Client;
use crate::bench::forecast::picture_pace;
use crate::checkpoint::Config;
use crate::engine::{Answer, Event, Finish, Generation, Keeping, Run, Service};
use crate::os::create_private_dir;
use crate::os::system::{self, show_bytes};
use crate::plan::picture_pace::PicturePace;
use crate::text::{Codec, Conversation, Message, Part, Role, Turn};
use archive::Archive;
use commands::Next;
use input::{Entry, Input};

/// The memory for the conversation's text, the line editor, and encoding a large file.
const OWN_BYTES: usize = 32 << 20;
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);
/// A kill or a power cut loses at most this much of a reply.
const KEEP_INTERVAL: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Flags {
    /// Go on from a conversation that /save wrote
    #[arg(long, value_name = "FILE", conflicts_with = "system")]
    load: Option<PathBuf>,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    documents: DocumentFlags,
    #[command(flatten)]
    reply: ReplyFlags,
    #[command(flatten)]
    sharing: SharingFlags,
}

struct Chat<'a> {
    flags: &'a Flags,
    /// As `/set` has left them.
    reply: ReplyFlags,
    codec: Codec,
    config: Config,
    context: usize,
    conversation: Conversation,
    /// Files that go with the next message.
    attachments: Vec<Part>,
    picture_pace: Option<PicturePace>,
    archive: Option<Archive>,
    /// The kept conversations, as `/load` last numbered them.
    listed: Vec<PathBuf>,
    /// The file that this conversation was last loaded from or saved to.
    source: Option<transcript::Version>,
    page_members: transcript::PageMembers,
}

/// Where the line history and the conversations are kept.
pub fn private_directory() -> Option<PathBuf> {
    system::home().map(|home| home.join("chat"))
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let Source { opened, server, demo_files: _demo_files } = flags.sharing.open(Keeping::Disk)?;
    let spine = opened.options.spine;
    let config = opened.config().clone();
    flags.reply.request(false).sampling.check(config.vocab_size)?;
    let keeps_text = opened.options.keeping == Keeping::Disk && !flags.sharing.model.demo;
    let private =
        private_directory().filter(|directory| keeps_text && create_private_dir(directory).is_ok());
    let system = flags.reply.system.iter().map(|text| Message::new(Role::System, text));
    let mut chat = Chat {
        flags,
        reply: flags.reply.clone(),
        codec: opened.codec()?,
        context: 0,
        config,
        conversation: Conversation {
            messages: system.collect(),
            effort: flags.reply.effort()?,
            ..Conversation::default()
        },
        attachments: Vec::new(),
        picture_pace: None,
        archive: private.clone().map(Archive::new),
        listed: Vec::new(),
        source: None,
        page_members: transcript::PageMembers::new(),
    };
    if let Some(path) = &flags.load {
        chat.load(path)?;
        chat.conversation.effort = flags.reply.reasoning_effort.unwrap_or(chat.conversation.effort);
    }
    let client: Box<dyn Client> = match server {
        Some(server) => {
            sharing::join(&server, opened.options.keeping)?;
            chat.context = server.description.setup.context;
            chat.picture_pace = server.description.picture_pace.clone();
            Box::new(server)
        }
        None => {
            let planned = opened.plan(OWN_BYTES, false)?;
            chat.context = planned.summary().context;
            chat.picture_pace = picture_pace(&planned);
            Box::new(Service::start(load(planned, spine)?)?)
        }
    };

    let history = private.map(|directory| directory.join("history"));
    let mut input = Input::new(history, flags.text.reader())?;
    if input.is_terminal() {
        say(&format!(
            "[chat] effort {}, {} trunk. /help lists the commands.",
            chat.conversation.effort.name(),
            spine.name()
        ));
    }
    let signals = ChatSignals::catch()?;
    while let Some(entry) = input.next()? {
        signals.begin_turn();
        let outcome = match entry {
            Entry::Message(text) => chat.ask(text, &*client, &signals),
            Entry::Command(line) => match chat.command(&line) {
                Ok(Next::Quit) => break,
                Ok(Next::Answer) => {
                    chat.request().and_then(|request| chat.answer(request, &*client, &signals))
                }
                other => other.map(drop),
            },
        };
        if signals.end_turn(!input.is_terminal()) {
            return Ok(INTERRUPTED.into());
        }
        match outcome {
            // A script's later lines would build on what did not happen.
            Err(error) if !input.is_terminal() => return Err(error),
            // A conversation that is not on disk stays open, for /save.
            Err(error) if !client.is_alive() && chat.is_kept() => return Err(error),
            Err(error) => say(&format!("millrace: {error:#}")),
            Ok(()) => {}
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Chat<'_> {
    fn request(&self) -> Result<Generation> {
        let request = self.reply.chat_request(
            self.flags.sharing.model.demo,
            &self.codec,
            &self.conversation,
            self.context,
        )?;
        request.check(&self.config, self.context).map(|()| request)
    }

    /// A message that cannot be answered at all is not kept.
    fn ask(&mut self, text: String, client: &dyn Client, signals: &ChatSignals) -> Result<()> {
        let content = self.attachments.drain(..).chain([Part::Text(text)]).collect();
        self.conversation.messages.push(Message { content, ..Message::new(Role::User, "") });
        let request = self.request().inspect_err(|_| drop(self.conversation.messages.pop()))?;
        self.keep();
        self.answer(request, client, signals)
    }

    /// Whatever has been generated joins the conversation, also after a signal or a fault.
    fn answer(
        &mut self,
        request: Generation,
        client: &dyn Client,
        signals: &ChatSignals,
    ) -> Result<()> {
        let prompt_tokens = request.prompt.ids.len();
        let started = Instant::now();
        let mut run = Run::new(1);
        let mut printer = Printer::new(prompt_tokens, true);
        let mut token_times = None;
        let (sender, events) = mpsc::channel();
        let ticket = client.submit(request, move |event| drop(sender.send(event)));
        let mut kept_at = started;
        let mut follow = || {
            while !run.reply.is_complete() && !signals.is_raised() {
                match events.recv_timeout(INTERRUPT_INTERVAL) {
                    Ok(event) => {
                        run.record(&event)?;
                        printer.show(&event)?;
                        if let Event::Output(_) = event {
                            token_times.get_or_insert([started.elapsed(); 2])[1] =
                                started.elapsed();
                            if kept_at.elapsed() >= KEEP_INTERVAL {
                                self.keep_unfinished(&run.reply.answers[0]);
                                kept_at = Instant::now();
                            }
                        }
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => {
                        let remedy = match self.is_kept() {
                            true => "Start the chat again, and /load",
                            false => "/save this conversation, start the chat again, and /load it",
                        };
                        bail!("{}.\n{remedy}.", client.why_stopped())
                    }
                }
            }
            Ok(())
        };
        let outcome = follow();
        drop(ticket);
        let Run { reply, totals, .. } = run;
        let printed = printer.finish(outcome.is_ok() && reply.is_complete());
        self.add_turn(&reply.answers[0]);
        outcome.and(printed)?;

        let answer = &reply.answers[0];
        let ending = match answer.end.as_ref().map(|end| end.finish) {
            None => "; stopped",
            Some(Finish::MaxNew) => "; cut off at --max-new",
            Some(Finish::ContextFull) => "; the context is full",
            Some(_) => "",
        };
        let Some([first, last]) = token_times else {
            say("\n[chat] stopped; your message stays, unless you /undo it");
            return Ok(());
        };
        say(&format!(
            "[{} new of {prompt_tokens} prompt tokens in {:.1} s; {} tokens at {:.2} tok/s steady; read {}, cache hits {:.0} %{ending}]",
            prompt_tokens - reply.cached_tokens,
            first.as_secs_f64(),
            answer.tokens.len(),
            rate(answer.tokens.len().saturating_sub(1), last - first),
            show_bytes(totals.experts.bytes + totals.trunk_bytes),
            100.0 * totals.experts.hits as f64
                / (totals.experts.hits + totals.experts.reads).max(1) as f64,
        ));
        Ok(())
    }

    fn add_turn(&mut self, answer: &Answer) {
        if answer.tokens.is_empty() {
            return;
        }
        let thinking = self.conversation.effort.thinks();
        let own_ids =
            self.codec.own_turn(&answer.ids(), thinking, &answer.reasoning, &answer.content);
        let turn = Turn {
            reasoning: answer.reasoning.clone(),
            calls: answer.calls.clone(),
            own_ids: own_ids.map(|ids| (thinking, ids)),
        };
        self.conversation.messages.push(Message::new(Role::Assistant(turn), &answer.content));
        self.keep();
    }

    fn keep_unfinished(&mut self, answer: &Answer) {
        let finished = self.conversation.messages.len();
        self.add_turn(answer);
        self.conversation.messages.truncate(finished);
    }

    /// Whether the conversation is on disk as it stands.
    fn is_kept(&self) -> bool {
        self.archive.as_ref().is_some_and(|archive| !archive.is_failing())
    }

    fn keep(&mut self) {
        if let Some(archive) = &mut self.archive {
            archive.keep(&transcript::render(&self.conversation, &self.page_members));
        }
    }
}
