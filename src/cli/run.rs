//! `millrace run`

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;

use super::document_flags::DocumentFlags;
use super::events::{EventLog, nanoseconds};
use super::interrupt::{INTERRUPTED, catch_interrupts};
use super::loading::load;
use super::printer::{Printer, cannot_print};
use super::prompt_flags::{PromptFlags, note_unread_stdin, read_piped};
use super::reply_flags::ReplyFlags;
use super::report::{Report, native_line, stats_line, step_event};
use super::sharing::{self, SharingFlags, Source};
use super::terminal::say;
use super::text_flags::TextFlags;
use crate::api::remote::{DriveFigures, Remote, Setup};
use crate::api::{Client, openai};
use crate::bench::campaign::workloads::FRANCE;
use crate::bench::forecast::picture_pace;
use crate::engine::{Engine, Event, Finish, Generation, Keeping, Opened, Output, Run};
use crate::os::Awake;
use crate::plan::picture_pace::{PicturePace, describe};
use crate::text::{Conversation, Message, Part, Prompt, ResponseFormat, Role};

/// Between looks at the signals while a server works.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    pub prompt: PromptFlags,
    /// The prompt as token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", allow_hyphen_values = true, conflicts_with_all = ["chat", "file", "messages", "prompt", "prompt_file"])]
    ids: Option<String>,
    /// Answer the prompt as a user's message, once
    #[arg(long)]
    chat: bool,
    /// A document or a picture that goes before the prompt, in a chat; repeatable
    #[arg(long, value_name = "PATH")]
    file: Vec<PathBuf>,
    /// Answer this conversation: JSON with OpenAI's `messages`, `tools`, `tool_choice` and `response_format`
    #[arg(long, value_name = "FILE")]
    messages: Option<PathBuf>,
    /// In a chat: enforce the JSON Schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// Print one JSON object at the end instead of streaming the text
    #[arg(long)]
    json: bool,
    /// With --json, add the N likeliest ids after each prompt position
    #[arg(long, value_name = "N", requires = "json")]
    top: Option<usize>,
    /// With --json, add each generated token's log-probability and the N likeliest ids in its place
    #[arg(long, value_name = "N", requires = "json")]
    logprobs: Option<usize>,
    /// Print the set-up, and a line of statistics after each token, on stderr
    #[arg(long)]
    stats: bool,
    /// Write a JSON line for each step to this file
    #[arg(long, value_name = "PATH")]
    events_jsonl: Option<PathBuf>,
    #[command(flatten)]
    text: TextFlags,
    #[command(flatten)]
    documents: DocumentFlags,
    #[command(flatten)]
    reply: ReplyFlags,
    #[command(flatten)]
    sharing: SharingFlags,
}

enum Input {
    Text(String),
    Ids(Vec<u32>),
    Chat(Conversation),
}

struct Invocation<'a> {
    flags: &'a Flags,
    started: Instant,
    events: EventLog,
    /// What the command is doing, for the event that reports a failure.
    phase: &'static str,
    /// The last line of statistics is held back, because scripts expect it at the very end.
    last_stats: Option<String>,
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let started = Instant::now();
    let mut invocation = Invocation {
        flags,
        started,
        events: EventLog::create(flags.events_jsonl.as_deref(), &flags.input_files(), started)?,
        phase: "open",
        last_stats: None,
    };
    invocation.execute().inspect_err(|error| {
        let message = format!("{error:#}");
        let duration_ns = nanoseconds(started.elapsed());
        let fields = json!({ "phase": invocation.phase, "error_type": "error", "message": message, "duration_ns": duration_ns });
        invocation.events.record("run_error", || fields);
    })
}

impl Invocation<'_> {
    fn execute(&mut self) -> Result<ExitCode> {
        let flags = self.flags;
        let input = flags.read_input()?;
        // A raw prompt is often a benchmark, which a saved state would falsify.
        let Source { opened, server, demo_files: _demo_files } =
            flags.sharing.open(if flags.is_chat() { Keeping::Disk } else { Keeping::Off })?;
        let device = match &server {
            Some(server) => server.description.setup.device.clone(),
            None => opened.processor.name(),
        };
        let request = self.start(input, &opened, &device)?;

        note_unread_stdin();

        self.phase = "load";
        let _awake = Awake::hold();
        let spine = opened.options.spine;
        let config = opened.config().clone();
        let (mut backend, setup, reader) = match server {
            Some(server) => Backend::join(server, &opened, &request)?,
            None => Backend::load(opened, &request)?,
        };
        let load_time = self.started.elapsed();
        if flags.stats {
            say(&native_line(spine, &setup, &config, &reader));
        }

        self.phase = "prefill";
        let prompt_ids = request.prompt.ids.clone();
        let sampling = request.sampling.clone();
        let mut printer = Printer::new(prompt_ids.len(), !flags.json);
        let generated = backend.generate(request, &*catch_interrupts()?, |event, run| {
            printer.show(event)?;
            if let Event::Output(Output { token: Some(_), end, .. }) = event {
                self.phase = "decode";
                if run.tokens_to_come == 0 {
                    let (event, fields) = step_event(run);
                    self.events.record(event, || fields);
                }
                if flags.stats {
                    let line = stats_line(run, &config, self.started.elapsed());
                    match end {
                        Some(_) => self.last_stats = Some(line),
                        None => say(&format!("\n{line}")),
                    }
                }
            }
            Ok(())
        });
        let printed = printer.finish(generated.is_ok());
        let run = generated?;
        printed?;
        self.end(&Report {
            prompt_ids: &prompt_ids,
            is_chat: flags.is_chat(),
            seed: (sampling.temperature > 0.0).then_some(sampling.seed),
            run: &run,
            drives: backend.drives(),
            used_server: matches!(backend, Backend::Server(_)),
            load_time,
            spine,
            elapsed: self.started.elapsed(),
        })
    }

    fn start(&mut self, input: Input, opened: &Opened, device: &str) -> Result<Generation> {
        let flags = self.flags;
        let context = opened.config().max_position_embeddings;
        let is_demo = flags.sharing.model.demo;
        let codec = || opened.codec();
        let raw = |ids| Generation { prompt: Prompt::raw(ids), ..flags.reply.request(is_demo) };
        let (request, text) = match input {
            Input::Ids(ids) => (raw(ids), None),
            Input::Text(text) => (raw(codec()?.encode_raw(&text, context)?), Some(text)),
            Input::Chat(conversation) => (
                flags.reply.chat_request(is_demo, &codec()?, &conversation, context)?,
                conversation.messages.last().map(Message::text),
            ),
        };
        let config = json!({ "spine": opened.options.spine.name(), "device": device });
        self.events.record("run_start", || json!({ "prompt": text, "chat": flags.is_chat(), "max_new": request.max_new, "input_token_ids": request.prompt.ids, "config": config }));
        Ok(Generation {
            prompt_scores: flags.top.filter(|&top| top > 0),
            scores: flags.logprobs,
            ..request
        })
    }

    fn end(&mut self, report: &Report) -> Result<ExitCode> {
        if self.flags.json {
            let mut out = BufWriter::new(io::stdout().lock());
            let written = serde_json::to_writer(&mut out, &report.json()).map_err(io::Error::from);
            written
                .and_then(|()| writeln!(out))
                .and_then(|()| out.flush())
                .map_err(cannot_print)?;
        }
        if self.flags.stats {
            say(&report.speed_line());
            if let Some(line) = &self.last_stats {
                say(line);
            }
        }
        self.events.record("run_end", || report.run_end());
        match report.finish() {
            Finish::Interrupted => {
                tracing::warn!("interrupted; the reply is unfinished");
                return Ok(INTERRUPTED.into());
            }
            Finish::ContextFull => tracing::warn!("the context is full, so the reply ends here"),
            Finish::MaxNew if self.flags.is_chat() => {
                tracing::warn!("the reply was cut off at --max-new")
            }
            Finish::StopToken | Finish::StopString | Finish::MaxNew => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Where the reply is computed.
enum Backend {
    Alone(Box<Engine>),
    Server(Box<Remote>),
}

impl Backend {
    /// Also returns the engine's set-up, and its reader's name.
    fn load(opened: Opened, request: &Generation) -> Result<(Self, Setup, String)> {
        let options = opened.options.clone();
        let planned = opened.plan_for(request)?;
        let setup = Setup::of(&planned, &options);
        if !request.prompt.pictures.is_empty() {
            announce_pictures(&request.prompt, picture_pace(&planned).as_ref());
        }
        let engine = load(planned, options.spine)?;
        let reader = engine.reader_name().into();
        Ok((Self::Alone(Box::new(engine)), setup, reader))
    }

    /// As [`Backend::load`]. A request that cannot run is refused before any wait for the server.
    fn join(
        server: Remote,
        opened: &Opened,
        request: &Generation,
    ) -> Result<(Self, Setup, String)> {
        let setup = server.description.setup.clone();
        request.check(opened.config(), setup.context)?;
        let room = setup.context + 1 - request.prompt.ids.len();
        if request.max_new.is_some_and(|max_new| max_new > room) {
            tracing::warn!(
                "the context has room for only {room} new tokens; the reply ends there at the latest"
            );
        }
        announce_pictures(&request.prompt, server.description.picture_pace.as_ref());
        let reader = sharing::join(&server, opened.options.keeping)?.reader;
        Ok((Self::Server(Box::new(server)), setup, reader))
    }

    /// `report` sees each event after it has been added to the run.
    fn generate(
        &mut self,
        request: Generation,
        interrupt: &AtomicBool,
        mut report: impl FnMut(&Event, &Run) -> Result<()>,
    ) -> Result<Run> {
        let client: &dyn Client = match self {
            Self::Alone(engine) => return engine.generate(request, interrupt, report),
            Self::Server(server) => &**server,
        };
        let mut run = Run::new(1 + request.more_choices);
        let (sender, events) = mpsc::channel();
        let ticket = client.submit(request, move |event| drop(sender.send(event)));
        let mut is_interrupted = false;
        while !run.reply.is_complete() {
            if !is_interrupted && interrupt.load(Ordering::Relaxed) {
                ticket.interrupt();
                is_interrupted = true;
            }
            match events.recv_timeout(INTERRUPT_INTERVAL) {
                Ok(event) => {
                    run.record(&event)?;
                    report(&event, &run)?;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    bail!("{}.\nRun the same command again.", client.why_stopped())
                }
            }
        }
        Ok(run)
    }

    fn drives(&self) -> Vec<DriveFigures> {
        match self {
            Self::Alone(engine) => {
                let figures = engine.drive_reports().map(|(drive, report)| {
                    let path = drive.path().to_string_lossy().into();
                    DriveFigures::new(path, drive.bytes_per_second, &report)
                });
                figures.collect()
            }
            Self::Server(server) => {
                server.fetch_state().engine.map(|engine| engine.drives).unwrap_or_default()
            }
        }
    }
}

fn announce_pictures(prompt: &Prompt, pace: Option<&PicturePace>) {
    for placed in &prompt.pictures {
        say(&format!("[picture] {}", describe(&placed.picture, pace)));
    }
}

pub fn parse_ids(ids: &str, flag: &str) -> Result<Vec<u32>> {
    let words = ids.split([',', ' ', '\n', '\t', '[', ']']).filter(|word| !word.is_empty());
    let parse = |word: &str| {
        word.parse().map_err(|_| anyhow!("\"{word}\" in {flag} is not a token id, or is out of range.\nGive whole numbers within the vocabulary, such as {flag} 1,2,3."))
    };
    words.map(parse).collect()
}

impl Flags {
    fn is_chat(&self) -> bool {
        self.chat || self.messages.is_some() || !self.file.is_empty()
    }

    fn input_files(&self) -> Vec<&Path> {
        let named = [self.prompt.file(), self.messages.as_deref(), self.schema.as_deref()];
        let attached = self.file.iter().map(PathBuf::as_path);
        named.into_iter().flatten().chain(attached).chain([Path::new("/dev/stdin")]).collect()
    }

    fn read_input(&self) -> Result<Input> {
        let mut text = self.prompt.read(&self.documents.reader(&self.text))?;
        if text.is_none() && self.ids.is_none() && self.messages.is_none() {
            text = read_piped(self.text.reader())?;
        }
        if self.is_chat() {
            return self.conversation(text).map(Input::Chat);
        }
        let reply = &self.reply;
        ensure!(
            self.schema.is_none() && reply.system.is_none() && reply.thinking_budget.is_none(),
            "--schema, --system and --thinking-budget belong to a chat.\nAdd --chat."
        );
        let Some(ids) = &self.ids else {
            return Ok(Input::Text(text.unwrap_or(FRANCE.into())));
        };
        parse_ids(ids, "--ids").map(Input::Ids)
    }

    /// `text` follows whatever `--messages` holds.
    fn conversation(&self, text: Option<String>) -> Result<Conversation> {
        let effort = self.reply.effort()?;
        let mut conversation = Conversation { effort, ..Conversation::default() };
        if let Some(path) = &self.messages {
            let body = self.text.read_json(path)?;
            let body = if body.is_array() { json!({ "messages": body }) } else { body };
            conversation =
                openai::conversation(&body, effort).with_context(|| path.display().to_string())?;
            conversation.effort = self.reply.reasoning_effort.unwrap_or(conversation.effort);
        }
        let reader = self.documents.reader(&self.text);
        let attached = self.file.iter().map(|path| reader.attachment(path));
        let mut content = attached.collect::<Result<Vec<_>>>()?.concat();
        let has_no_input = content.is_empty() && self.messages.is_none();
        content.extend(text.or_else(|| has_no_input.then(|| FRANCE.into())).map(Part::Text));
        if !content.is_empty() {
            conversation.messages.push(Message { content, ..Message::new(Role::User, "") });
        }
        ensure!(
            !conversation.messages.is_empty(),
            "--messages holds no `messages`.\nAdd some, or give --prompt too."
        );
        conversation
            .messages
            .splice(..0, self.reply.system.iter().map(|text| Message::new(Role::System, text)));
        if let Some(path) = &self.schema {
            let schema = self.text.read_json(path)?;
            ensure!(
                schema.is_object(),
                "{} is not a JSON Schema.\nIt must be an object, such as {{\"type\": \"object\"}}.",
                path.display()
            );
            conversation.format = ResponseFormat::JsonSchema(schema);
        }
        Ok(conversation)
    }
}
