//! The command line: flags in, terminal output out.

mod batch;
mod benchmark;
mod chat;
mod classify;
mod deltafin;
mod doctor;
mod document_flags;
mod draft_flags;
mod events;
mod extract;
mod fetch;
mod gpu_trial;
mod interrupt;
mod job;
mod job_forecast;
mod loading;
mod model_flags;
mod network;
mod place;
mod printer;
mod prompt_flags;
mod read;
mod reply_flags;
mod report;
mod run;
mod samples;
mod serve;
mod setup;
mod setup_adopt;
mod setup_plan;
mod sharing;
mod size;
mod states;
mod status;
mod synth;
mod table_flags;
mod terminal;
mod text_flags;
mod usage;
mod values;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::documents::unpack;
use crate::os::{survive_file_size_limit, system};

/// Runs the whole Kimi K3 on one machine: the trunk stays in memory, and experts stream from SSDs.
#[derive(Parser)]
#[command(
    name = "millrace",
    version,
    args_conflicts_with_subcommands = true,
    args_override_self = true
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: run::Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Download a model, or complete or repair one
    Setup(setup::Flags),
    /// Continue a prompt, or answer it once
    Run {
        /// The prompt, as with --prompt; a lone - reads it from standard input
        #[arg(value_name = "PROMPT", conflicts_with_all = ["prompt", "ids"])]
        words: Vec<String>,
        #[command(flatten)]
        flags: run::Flags,
    },
    /// Talk to the model
    Chat(chat::Flags),
    /// Serve a page for chats and jobs, and OpenAI's and Anthropic's APIs
    Serve(serve::Flags),
    /// List the running servers, and what they are working on
    Status(status::Flags),
    /// Answer a file of requests in OpenAI's Batch format, resumably
    Batch(batch::Flags),
    /// Label each row of a table, or each of some documents, resumably
    Classify(classify::Flags),
    /// Fill a table with fields from each of some documents, resumably
    Extract(extract::Flags),
    /// Print what the model would be shown of some documents, and their tokens
    Read(read::Flags),
    /// Write some made-up papers, on which to try the jobs
    Samples(samples::Flags),
    /// List or erase the saved states, which hold your text
    States(states::Flags),
    /// Copy experts to further drives, so that all of them read together
    Place(place::Flags),
    /// Check this machine and the model, and forecast the speed
    Doctor(doctor::Flags),
    /// Measure the speed, in repeated runs with drafts on and off
    Benchmark(benchmark::Flags),
    /// Fetch the trunk, or some layers' experts
    FetchWeights(fetch::WeightsFlags),
    /// List or fetch the most used of the experts that are missing
    WarmExpertCache(fetch::WarmFlags),
    /// Write a checkpoint with made-up weights, for tests and benchmarks
    Synth(synth::Flags),
    /// Print the script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
    #[command(name = crate::compute::wgpu::TRIAL_COMMAND, hide = true)]
    GpuTrial(gpu_trial::Flags),
    #[command(name = unpack::COMMAND, hide = true)]
    Unpack { options: String },
}

/// The whole program: reads the process's arguments and returns its exit status.
pub fn main() -> ExitCode {
    terminal::install_logger();
    survive_file_size_limit();
    system::allow_open_files();
    system::tune_heap();
    execute().unwrap_or_else(|error| {
        terminal::say(&format!("millrace: {error:#}"));
        ExitCode::FAILURE
    })
}

fn command() -> clap::Command {
    usage::with_short_help(Cli::command())
}

fn execute() -> anyhow::Result<ExitCode> {
    let matches = usage::parse(&command(), &Vec::from_iter(std::env::args_os()))
        .map_err(|error| deltafin::explain(&error).unwrap_or_else(|| error.exit()))?;
    let cli = Cli::from_arg_matches(&matches)?;
    deltafin::note_variables();
    // Without `run` there is no PROMPT argument, so that a mistyped command is not answered as one.
    match cli.command.unwrap_or(Command::Run { words: Vec::new(), flags: cli.run }) {
        Command::Run { words, mut flags } => {
            flags.prompt.take_words(&words);
            run::run(&flags)
        }
        Command::Setup(flags) => setup::run(&flags),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::FetchWeights(flags) => fetch::weights(&flags),
        Command::WarmExpertCache(flags) => fetch::warm(&flags),
        Command::Chat(flags) => chat::run(&flags),
        Command::Serve(flags) => serve::run(&flags),
        Command::Status(flags) => status::run(&flags),
        Command::Batch(flags) => batch::run(&flags),
        Command::Classify(flags) => classify::run(&flags),
        Command::Extract(flags) => extract::run(&flags),
        Command::Read(flags) => read::run(&flags),
        Command::Samples(flags) => samples::run(&flags),
        Command::Unpack { options } => unpack::answer_parent(&options),
        Command::States(flags) => states::run(&flags),
        Command::Place(flags) => place::run(&flags),
        Command::GpuTrial(flags) => gpu_trial::run(&flags),
        Command::Synth(flags) => synth::run(&flags),
        Command::Benchmark(flags) => {
            benchmark::run(&flags, matches.subcommand().map_or(&matches, |(_, own)| own))
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "millrace", &mut script);
            terminal::show(String::from_utf8_lossy(&script).trim_end());
            Ok(ExitCode::SUCCESS)
        }
    }
}
