//! What Tab completes: commands, their words and paths.

use rustyline::completion::{Completer, FilenameCompleter, Pair};
use rustyline::highlight::Highlighter;
use rustyline::hint::Hinter;
use rustyline::validate::Validator;
use rustyline::{Context, Helper};

use super::commands::HELP;
use crate::cli::reply_flags::SETTINGS;

#[derive(Default)]
pub struct Completion(FilenameCompleter);

impl Completion {
    /// Where the word at the end of `typed` begins, and what it may become.
    fn candidates(&self, typed: &str) -> rustyline::Result<(usize, Vec<Pair>)> {
        let words = match typed.split_once(' ') {
            Some(("/file" | "/save" | "/load", _)) => {
                return self.0.complete_path(typed, typed.len());
            }
            Some(("/effort", word)) if !word.contains(' ') => vec!["none", "low", "high", "max"],
            Some(("/set", word)) if !word.contains(' ') => SETTINGS.to_vec(),
            None if typed.starts_with('/') => {
                HELP.lines().filter_map(|line| line.split(' ').next()).collect()
            }
            _ => Vec::new(),
        };
        let start = typed.rfind(' ').map_or(0, |space| space + 1);
        let mut words =
            Vec::from_iter(words.into_iter().filter(|word| word.starts_with(&typed[start..])));
        words.dedup();
        let pair = |word: &str| Pair { display: word.into(), replacement: format!("{word} ") };
        Ok((start, words.into_iter().map(pair).collect()))
    }
}

impl Completer for Completion {
    type Candidate = Pair;

    fn complete(
        &self,
        line: &str,
        cursor: usize,
        _: &Context,
    ) -> rustyline::Result<(usize, Vec<Pair>)> {
        self.candidates(&line[..cursor])
    }
}

impl Hinter for Completion {
    type Hint = String;
}

impl Highlighter for Completion {}
impl Validator for Completion {}
impl Helper for Completion {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::chat::commands::path;

    fn completed(typed: &str) -> Vec<String> {
        let (start, pairs) = Completion::default().candidates(typed).unwrap();
        pairs.into_iter().map(|pair| format!("{}{}", &typed[..start], pair.replacement)).collect()
    }

    #[test]
    fn commands_and_their_words_are_completed_and_a_message_is_not() {
        assert_eq!(completed("/lo"), ["/load "]);
        assert_eq!(completed("/s"), ["/system ", "/set ", "/save "]);
        assert_eq!(completed("/set tem"), ["/set temperature "]);
        assert_eq!(completed("/effort m"), ["/effort max "]);
        assert!(completed("see /lo").is_empty() && completed("").is_empty());
    }

    #[test]
    fn a_completed_path_names_its_file() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("Smith & Sons' bill (2).pdf");
        std::fs::write(&file, "").unwrap();
        let line = completed(&format!("/file {}/Sm", directory.path().display())).remove(0);
        assert_eq!(path(line.trim_start_matches("/file ")), file);
    }
}
