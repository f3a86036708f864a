//! The command line: flags in, terminal output out.

mod chat;
mod events;
mod interrupt;
mod model_flags;
mod place;
mod printer;
mod reply_flags;
mod report;
mod run;
mod serve;
mod size;
mod states;
mod synth;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::io::system;

/// Runs the whole Kimi K3 on one machine: the trunk stays in memory, and experts stream from SSDs.
///
/// With no command, `run` is meant. Try `millrace run --demo`.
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
    /// Continue a prompt, or answer it once
    Run(run::Flags),
    /// Talk to the model
    Chat(chat::Flags),
    /// Serve OpenAI's API, and a page to chat on
    Serve(serve::Flags),
    /// List or erase the saved states, which hold your text
    States(states::Flags),
    /// Copy experts to further drives, so that all of them read together
    Place(place::Flags),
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
        Command::Chat(flags) => chat::run(&flags),
        Command::Serve(flags) => serve::run(&flags),
        Command::States(flags) => states::run(&flags),
        Command::Place(flags) => place::run(&flags),
        Command::Synth(flags) => synth::run(&flags),
    };
    outcome.unwrap_or_else(|error| {
        terminal::say(&format!("millrace: {error:#}"));
        ExitCode::FAILURE
    })
}
