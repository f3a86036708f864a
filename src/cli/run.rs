//! `millrace run`

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, anyhow};
use serde_json::json;

use super::events::{Events, nanoseconds};
use super::interrupt::{INTERRUPTED, catch_interrupts};
use super::model_flags::{ModelFlags, announce};
use super::report::{Report, stats_line, step_event};
use super::terminal::{Progress, say};
use crate::engine::{Finish, Request, Step};
use crate::io::read_text;
use crate::text::{Decoder, Tokenizer, Vocabulary};

/// deltafin's.
const DEFAULT_PROMPT: &str = "The capital of France is";
/// Made-up weights seldom reach a stop token.
const DEMO_MAX_NEW: usize = 32;
/// Several times what K3's context holds of ordinary text.
const LARGEST_PROMPT_FILE_BYTES: u64 = 16_000_000;

#[derive(clap::Args)]
pub struct Flags {
    /// The text to continue [default: "The capital of France is"]
    #[arg(long, group = "input", value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A file with that text, in UTF-8 or UTF-16
    #[arg(long, group = "input", value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// The prompt as token ids, such as 1,2,3
    #[arg(long, group = "input", value_name = "IDS", allow_hyphen_values = true)]
    ids: Option<String>,
    /// The most tokens to generate [default: until a stop token; 32 with --demo]
    #[arg(long, value_name = "N")]
    max_new: Option<usize>,
    /// Print one JSON object at the end instead of streaming the text
    #[arg(long)]
    json: bool,
    /// With --json, add the N likeliest ids after each prompt position
    #[arg(long, value_name = "N", requires = "json")]
    top: Option<usize>,
    /// Print the set-up, and a line of statistics after each token, on stderr
    #[arg(long)]
    stats: bool,
    /// Write a JSON line for each step to this file
    #[arg(long, value_name = "PATH")]
    events_jsonl: Option<PathBuf>,
    #[command(flatten)]
    model: ModelFlags,
}

enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

struct Run<'a> {
    flags: &'a Flags,
    started: Instant,
    events: Events,
    /// What was going on, should it fail.
    phase: &'static str,
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let started = Instant::now();
    let mut run = Run {
        flags,
        started,
        events: Events::create(flags.events_jsonl.as_deref(), started)?,
        phase: "open",
    };
    run.execute().inspect_err(|error| {
        let (message, duration_ns) = (format!("{error:#}"), nanoseconds(started.elapsed()));
        let fields = json!({ "phase": run.phase, "error_type": "error", "message": message, "duration_ns": duration_ns });
        run.events.record("run_error", || fields);
    })
}

impl Run<'_> {
    fn execute(&mut self) -> Result<ExitCode> {
        let flags = self.flags;
        let prompt = flags.read_prompt()?;
        let (opened, _demo_files) = flags.model.open()?;
        let vocabulary = opened.vocabulary();
        let request = self.start(prompt, &vocabulary)?;

        self.phase = "load";
        let planned = opened.plan(&request)?;
        announce(&planned);
        let loading = Progress::new(format!("[load] {} trunk", flags.model.spine.name()));
        let mut engine = planned.load(move |done| loading.set(done))?;
        let reserving = Progress::new("[load] memory for the expert cache".into());
        engine.reserve_for(&request, move |done| reserving.set(done))?;
        let (load_time, config) = (self.started.elapsed(), engine.config().clone());
        if flags.stats {
            let setup: String = engine
                .describe(&request)
                .iter()
                .map(|(name, value)| format!(" {name}={value}"))
                .collect();
            // Opening has found every expert, so none is left to download.
            say(&format!("[native]{setup} lazy-missing=0"));
        }

        self.phase = "prefill";
        let mut prefill = Some(Progress::new(format!("[prompt] {} tokens", request.prompt.len())));
        let mut text =
            Text { decoder: Decoder::default(), whole: String::new(), streams: !flags.json };
        let generated = engine.generate(&request, &*catch_interrupts()?, |step| {
            match step {
                Step::Prompt(done) => prefill.iter().for_each(|progress| progress.set(done)),
                Step::Token(reply, took) => {
                    (prefill, self.phase) = (None, "decode");
                    let id = reply.ids[reply.ids.len() - 1];
                    if !vocabulary.is_stop(id) {
                        text.push(vocabulary.bytes(id))?;
                    }
                    let (event, fields) = step_event(reply, took);
                    self.events.record(event, || fields);
                    if flags.stats {
                        say(&format!("\n{}", stats_line(reply, &config, self.started.elapsed())));
                    }
                }
            }
            Ok(())
        });
        drop(prefill);
        let text = text.finish(generated.is_ok());
        let (reply, finish) = generated?;
        self.end(&Report {
            request: &request,
            reply: &reply,
            finish,
            text: &text?,
            drives: engine.drive_reports().collect(),
            load_time,
            elapsed: self.started.elapsed(),
        })
    }

    fn start(&mut self, prompt: Prompt, vocabulary: &Vocabulary) -> Result<Request> {
        let flags = self.flags;
        let (ids, text) = match prompt {
            Prompt::Ids(ids) => (ids, None),
            Prompt::Text(text) => {
                (Tokenizer::new(vocabulary)?.encode_with_controls(&text)?, Some(text))
            }
        };
        let max_new = flags.max_new.or(flags.model.demo.then_some(DEMO_MAX_NEW));
        let config = json!({ "spine": flags.model.spine.name(), "device": "cpu" });
        self.events.record("run_start", || json!({ "prompt": text, "chat": false, "max_new": max_new, "input_token_ids": ids, "config": config }));
        Ok(Request { prompt: ids, max_new, top: flags.top.unwrap_or(0) })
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
        self.events.record("run_end", || report.run_end());
        match report.finish {
            Finish::Interrupted => {
                tracing::warn!("interrupted; the reply is unfinished");
                return Ok(INTERRUPTED.into());
            }
            Finish::ContextFull => tracing::warn!("the context is full, so the reply ends here"),
            Finish::StopToken | Finish::MaxNew => {}
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Flags {
    fn read_prompt(&self) -> Result<Prompt> {
        if let Some(path) = &self.prompt_file {
            return read_text(path, LARGEST_PROMPT_FILE_BYTES).map(Prompt::Text);
        }
        let Some(ids) = &self.ids else {
            return Ok(Prompt::Text(self.prompt.as_deref().unwrap_or(DEFAULT_PROMPT).into()));
        };
        let words = ids.split([',', ' ', '\n', '\t', '[', ']']).filter(|word| !word.is_empty());
        let parse = |word: &str| {
            word.parse().map_err(|_| anyhow!("\"{word}\" in --ids is not a token id, or is out of range.\nGive whole numbers within the vocabulary, such as --ids 1,2,3."))
        };
        words.map(parse).collect::<Result<_>>().map(Prompt::Ids)
    }
}

/// The reply's text, printed as it grows if it `streams`.
struct Text {
    decoder: Decoder,
    whole: String,
    streams: bool,
}

impl Text {
    fn push(&mut self, token: &[u8]) -> Result<()> {
        let piece = self.decoder.push(token);
        self.whole += &piece;
        self.print(&piece)
    }

    fn finish(mut self, succeeded: bool) -> Result<String> {
        let rest = std::mem::take(&mut self.decoder).finish();
        self.whole += &rest;
        if succeeded || !self.whole.is_empty() {
            self.print(&(rest + "\n"))?;
        }
        Ok(self.whole)
    }

    fn print(&self, piece: &str) -> Result<()> {
        if !self.streams {
            return Ok(());
        }
        let mut out = io::stdout().lock();
        // A terminal would obey control characters; a file or a pipe gets the text exactly.
        let obeyed = |character: char| character.is_control() && !"\n\t".contains(character);
        let shown = if out.is_terminal() { &piece.replace(obeyed, "\u{fffd}") } else { piece };
        out.write_all(shown.as_bytes()).and_then(|()| out.flush()).map_err(cannot_print)
    }
}

fn cannot_print(error: io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write the reply to standard output: {error}.\nSend it to a file or a program that takes all of it."
    )
}
