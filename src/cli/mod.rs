//! The command line: flags in, terminal output out.

mod batch;
mod chat;
mod classify;
mod doctor;
mod draft_flags;
mod events;
mod fetch;
mod interrupt;
mod job;
mod model_flags;
mod place;
mod printer;
mod reply_flags;
mod report;
mod run;
mod serve;
mod setup;
mod setup_plan;
mod size;
mod states;
mod synth;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::io::system;

/// Runs the whole Kimi K3 on one machine: the trunk stays in memory, and experts stream from SSDs.
///
/// With no command, `run` is meant. Try `millrace chat --demo`.
#[derive(Parser)]
#[command(name = "millrace", version, args_conflicts_with_subcommands = true)]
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
    Run(run::Flags),
    /// Talk to the model
    Chat(chat::Flags),
    /// Serve OpenAI's API, and a page to chat on
    Serve(serve::Flags),
    /// Answer a file of requests in OpenAI's Batch format, resumably
    Batch(batch::Flags),
    /// Label each row of a table or list, resumably
    Classify(classify::Flags),
    /// List or erase the saved states, which hold your text
    States(states::Flags),
    /// Copy experts to further drives, so that all of them read together
    Place(place::Flags),
    /// Check this machine and the model, and forecast the speed
    Doctor(doctor::Flags),
    /// Fetch the trunk, or some layers' experts
    FetchWeights(fetch::WeightsFlags),
    /// List or fetch the most used of the experts that are missing
    WarmExpertCache(fetch::WarmFlags),
    /// Write a checkpoint with made-up weights, for tests and benchmarks
    Synth(synth::Flags),
}

/// The whole program: reads the process's arguments and returns its exit status.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    terminal::install_logger();
    // A file-size limit should fail the write, which is handled, and not end the process.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    system::allow_open_files();
    system::tune_heap();
    let outcome = match cli.command.unwrap_or(Command::Run(cli.run)) {
        Command::Run(flags) => run::run(&flags),
        Command::Setup(flags) => setup::run(&flags),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::FetchWeights(flags) => fetch::weights(&flags),
        Command::WarmExpertCache(flags) => fetch::warm(&flags),
        Command::Chat(flags) => chat::run(&flags),
        Command::Serve(flags) => serve::run(&flags),
        Command::Batch(flags) => batch::run(&flags),
        Command::Classify(flags) => classify::run(&flags),
        Command::States(flags) => states::run(&flags),
        Command::Place(flags) => place::run(&flags),
        Command::Synth(flags) => synth::run(&flags),
    };
    outcome.unwrap_or_else(|error| {
        terminal::say(&format!("millrace: {error:#}"));
        ExitCode::FAILURE
    })
}
