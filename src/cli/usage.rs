//! The help that fits a screen, and flags that are typed before their command.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Command};

const HEAD: &str = "\
millrace runs the whole Kimi K3 on one machine, by streaming its experts from SSDs.

Common flags:
  --demo            Use the tiny built-in model, which needs no download
  --model-root DIR  Where the model is, if `setup` did not put it there
  --memory SIZE     The most memory to use, such as 96GB
  --help            After a command, list all its flags. --version prints the version

Commands:";

/// An example of each command, and what it is for.
const EXAMPLES: [(&str, &str); 18] = [
    ("doctor", "Check the machine, and forecast"),
    ("setup --dry-run", "Download or repair the model"),
    ("chat --demo", "Talk to the model"),
    ("run --chat \"Who are you?\"", "Answer once; the default command"),
    ("serve --port 8000", "Serve the page and the APIs"),
    ("samples month-end", "Write papers to try the jobs on"),
    ("classify bank.csv --labels a,b -o out.csv", "Label rows or documents"),
    ("extract bills/ --fields total -o out.xlsx", "Fill a table from documents"),
    ("batch requests.jsonl -o answers.jsonl", "Answer a file of requests"),
    ("read lease.pdf", "Show what the model would read"),
    ("status", "List the running servers"),
    ("states --erase", "List or erase the kept text"),
    ("place --drive /mnt/second", "Copy experts to more drives"),
    ("benchmark", "Measure the speed"),
    ("fetch-weights --layers 1-3", "Fetch part of the model"),
    ("warm-expert-cache", "Fetch the most used experts"),
    ("synth --preset tiny made-up", "Write made-up weights"),
    ("completions bash", "Print a shell's completions"),
];

/// `--help` gives a line to each flag, as `-h` does. `millrace help COMMAND` has the long form.
pub fn with_short_help(command: Command) -> Command {
    let lines = EXAMPLES.map(|(example, purpose)| format!("\n  millrace {example:<43}{purpose}"));
    let help =
        Arg::new("help").short('h').long("help").action(ArgAction::HelpShort).help("Print help");
    command
        .override_help(format!("{HEAD}{}\n", lines.concat()))
        .disable_help_flag(true)
        .arg(help.global(true))
}

/// Takes `--demo chat` for `chat --demo`. A line that is right as it stands keeps its meaning.
pub fn parse(command: &Command, words: &[OsString]) -> Result<ArgMatches, clap::Error> {
    let parse = |words: &[OsString]| command.clone().try_get_matches_from(words);
    let mut outcome = parse(words);
    let starts_with_flag =
        words.get(1).is_some_and(|word| word.as_encoded_bytes().starts_with(b"-"));
    for place in (2..words.len())
        .filter(|&place| starts_with_flag && command.find_subcommand(&words[place]).is_some())
    {
        if outcome.as_ref().is_err_and(clap::Error::use_stderr) {
            let mut moved = words.to_vec();
            moved[1..=place].rotate_right(1);
            outcome = parse(&moved);
        }
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command_of(line: &str) -> Option<String> {
        let words = shlex::split(&format!("millrace {line}")).unwrap();
        let words = Vec::from_iter(words.into_iter().map(OsString::from));
        let matches =
            parse(&crate::cli::command(), &words).unwrap_or_else(|error| panic!("{line}: {error}"));
        matches.subcommand_name().map(Into::into)
    }

    #[test]
    fn the_help_fits_a_screen_and_has_a_sound_example_of_every_command() {
        let mut command = crate::cli::command();
        let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
        let mut names = Vec::from_iter(shown.map(|it| it.get_name().to_owned()));
        let mut examples = EXAMPLES.map(|(example, _)| command_of(example).unwrap());
        names.sort();
        examples.sort();
        assert_eq!(names, examples);
        assert!(command.render_long_help().to_string().lines().count() <= 30);
    }

    #[test]
    fn flags_may_come_before_their_command() {
        assert_eq!(command_of("--demo chat").unwrap(), "chat");
        assert_eq!(command_of("--model-root chat --port 1 serve").unwrap(), "serve");
        assert_eq!(command_of("--demo --prompt chat"), None);
    }
}
