//! The folders of `src/` are layers, and some crates belong to one folder alone.
//!
//! Unit tests obey the same rules. A test that spans layers belongs to the highest of them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{TokenStream, TokenTree};

/// A folder uses the rows below its own, and a sibling in its row that does not use it in turn.
const ROWS: [&[&str]; 14] = [
    &["cli"],
    &["server"],
    &["jobs"],
    &["setup", "bench"],
    &["api"],
    &["documents"],
    &["engine"],
    &["plan"],
    &["store"],
    &["model", "text"],
    &["pictures"],
    &["checkpoint"],
    &["compute"],
    &["os"],
];

fn row_of(folder: &str) -> Option<usize> {
    ROWS.iter().position(|row| row.contains(&folder))
}

/// The only folder that may use `word`, which is an identifier or a literal.
fn owner_of(word: &str) -> Option<&'static str> {
    match word {
        "clap" | "clap_complete" => Some("cli"),
        "libc" | "rustix" | "signal_hook" | "io_uring" | "memmap2" | "sysinfo" => Some("os"),
        _ if word.starts_with("\"/proc/") || word.starts_with("\"/sys/") => Some("os"),
        // Messages and flags may speak of CUDA.
        _ if word.contains('"') => None,
        _ if word.to_lowercase().contains("cuda") => Some("compute"),
        _ => None,
    }
}

/// What one file names, outside its comments.
#[derive(Default)]
struct Names {
    /// The names that paths reach at the crate's root.
    imports: BTreeSet<String>,
    words: BTreeSet<String>,
}

impl Names {
    /// `depth` is the number of `super`s that lead from `tokens` to the crate's root.
    fn collect(&mut self, tokens: TokenStream, depth: usize) {
        let tokens = Vec::from_iter(tokens);
        let texts = Vec::from_iter(tokens.iter().map(text_of));
        let texts = Vec::from_iter(texts.iter().map(String::as_str));
        for (at, token) in tokens.iter().enumerate() {
            let before = &texts[..at];
            if is_at_root(before, depth) {
                self.imports.extend(first_segments(token));
            }
            if let TokenTree::Group(group) = token {
                let is_module = matches!(before, [.., "mod", _]);
                self.collect(group.stream(), depth + usize::from(is_module));
            } else if !(before.ends_with(&["fn"]) && texts[at].starts_with("cuda_")) {
                // CI picks the tests that need a driver by that prefix.
                self.words.insert(texts[at].into());
            }
        }
    }
}

fn text_of(token: &TokenTree) -> String {
    match token {
        TokenTree::Group(_) => String::new(),
        token => token.to_string(),
    }
}

/// Whether `before` ends in a path to the crate's root.
fn is_at_root(before: &[&str], depth: usize) -> bool {
    let supers = before.rchunks(3).take_while(|step| *step == ["super", ":", ":"]).count();
    before.ends_with(&["crate", ":", ":"]) || (supers > 0 && supers == depth)
}

/// `a` for the token `a`, and `a` and `c` for the group `{a::b, c}`.
fn first_segments(token: &TokenTree) -> Vec<String> {
    let TokenTree::Group(group) = token else { return vec![token.to_string()] };
    let texts = Vec::from_iter(group.stream().into_iter().map(|token| text_of(&token)));
    texts.split(|text| text == ",").filter_map(|path| path.first().cloned()).collect()
}

/// The broken rules in `sources`, each of which is a path within `src/` and its text.
fn violations(sources: &[(PathBuf, String)]) -> Vec<String> {
    let mut found = Vec::new();
    let mut imports = Vec::new();
    for (path, text) in sources {
        let file = path.display();
        let folder = path.iter().next().unwrap().to_str().unwrap();
        let mut names = Names::default();
        let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
        names.collect(text.parse().unwrap_or_else(|error| panic!("{file}: {error}")), depth);
        for word in &names.words {
            if let Some(owner) = owner_of(word).filter(|owner| *owner != folder) {
                found.push(format!("{file} names {word}, which belongs in {owner}/"));
            }
        }
        if row_of(folder).is_some() {
            imports.extend(names.imports.into_iter().map(|used| (path, folder, used)));
        } else if path.iter().count() > 1 {
            found.push(format!("{file} is in a folder that has no row"));
        }
    }
    for (path, folder, used) in &imports {
        let file = path.display();
        let is_mutual = || imports.iter().any(|(_, user, other)| user == used && other == folder);
        if row_of(used).is_some() && row_of(used) < row_of(folder) {
            found.push(format!("{file} imports {used}/, which is above it"));
        } else if row_of(used) == row_of(folder) && used != folder && is_mutual() {
            found.push(format!("{file} imports {used}/, which makes a circle"));
        }
    }
    found.sort();
    found
}

fn read_sources(root: &Path) -> Vec<(PathBuf, String)> {
    let mut sources = Vec::new();
    let mut directories = vec![root.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            if path.is_dir() {
                directories.push(path);
            } else if path.extension().is_some_and(|extension| extension == "rs") {
                let text = fs::read_to_string(&path).unwrap();
                sources.push((path.strip_prefix(root).unwrap().to_owned(), text));
            }
        }
    }
    sources
}

#[test]
fn folders_import_only_downward_and_keep_their_crates_to_themselves() {
    let sources = read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"));
    assert!(!sources.is_empty());
    let found = violations(&sources);
    assert!(found.is_empty(), "\n{}", found.join("\n"));
}

#[test]
fn each_rule_is_enforced_however_its_breach_is_spelled() {
    let cases = [
        ("os/a.rs", "use crate::cli::main;", 1),
        ("plan/a.rs", "use crate::{os::Pages, engine::{Engine, Task}, api};", 2),
        ("plan/a.rs", "fn f() { assert!(crate::engine::f()); }", 1),
        ("plan/mod.rs", "use super::engine::Engine;", 1),
        ("plan/a.rs", "mod tests { use super::super::super::engine::Engine; }", 1),
        ("plan/a.rs", "use super::engine; mod tests { use super::super::engine; }", 0),
        ("plan/a.rs", "/// See [`crate::engine`], libc and CUDA.\nconst A: &str = \"cuda\";", 0),
        ("model/a.rs", "use crate::text::Codec;", 2),
        ("setup/a.rs", "use crate::bench::forecast;", 0),
        ("engine/a.rs", "#[derive(clap::Args)] struct A;", 1),
        ("cli/a.rs", "fn f() { libc::sync(); read(\"/proc/self/status\"); }", 2),
        ("engine/a.rs", "use crate::compute::cuda::CudaDevice;", 2),
        ("engine/a.rs", "#[test] fn cuda_gives_the_same_bits() {}", 0),
        ("stray/a.rs", "", 1),
    ];
    for (path, text, count) in cases {
        let sibling = ("text/b.rs".into(), "use crate::model::Model;".into());
        let found = violations(&[(path.into(), text.into()), sibling]);
        assert_eq!(found.len(), count, "{path}: {text}: {found:?}");
    }
}
