//! A job with a row for each document. What is asked of each is up to its [`Study`].

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::cache::Key;
use super::replies::{self, Asker};
use super::{
    BadItems, Basis, Cache, Extent, Job, Journal, Keys, Progress, Room, Shard, Tabular, Workload,
    review,
};
use crate::api::Client;
use crate::checkpoint::hex;
use crate::documents::hashing::sha256_of;
use crate::documents::input::unreadable;
use crate::documents::output::{Cell, Format, Line, Writer};
use crate::documents::unpack::LARGEST_FILE_BYTES;
use crate::documents::{Document, Reader};
use crate::engine::{Generation, Reply};
use crate::text::TooLong;

pub const FILE: &str = "file";
pub const ERROR: &str = "error";

/// What a job asks of each document, and how the answer becomes cells.
pub trait Study {
    const COMMAND: &str;

    /// All that shapes a result besides the model and the document.
    fn settings(&self) -> Value;
    /// The columns between `file` and `error`.
    fn columns(&self) -> Vec<String>;
    fn review_below(&self) -> Option<f32>;
    /// What a forecast takes a reply's length to be.
    fn usual_tokens(&self) -> usize;
    fn ask(&self, document: &Document, context: usize) -> Result<Vec<Generation>>;
    /// The result as the journal keeps it, or why there is none.
    fn result(&self, shown: &Shown, replies: &[Reply]) -> Result<Value, String>;
    /// `result` is `None` for a document that has failed.
    fn cells(&self, result: Option<&str>) -> Result<Vec<Cell<'_>>>;
}

/// What the model has been shown of a document.
pub struct Shown {
    pub text: String,
    pub has_pictures: bool,
}

pub struct Settings<'a> {
    pub reader: Reader,
    pub output: &'a Path,
    pub has_decimal_comma: bool,
    pub shard: Shard,
}

struct Paper {
    path: PathBuf,
    /// The SHA-256 of its bytes, or why it has none.
    content: Result<String, String>,
}

fn content_of(path: &Path) -> Result<String> {
    let metadata = path.metadata().map_err(|error| unreadable(path, error))?;
    ensure!(
        metadata.is_file(),
        "{} is not a file, or is a folder that cannot be listed.\nSave it to a file, or move it away.",
        path.display()
    );
    // One that is too large is refused when it is read.
    let start = File::open(path).map(|file| std::io::Read::take(file, LARGEST_FILE_BYTES + 1));
    start.and_then(sha256_of).map_err(|error| unreadable(path, error))
}

pub struct Papers<S> {
    study: S,
    papers: Vec<Paper>,
    reader: Reader,
    writer: Writer,
    terms: Value,
    keys: Keys,
    items: Range<usize>,
}

impl<S: Study> Papers<S> {
    pub fn new(study: S, files: Vec<PathBuf>, basis: &Basis, settings: Settings) -> Result<Self> {
        let Settings { reader, output, has_decimal_comma, shard } = settings;
        let writer = Writer {
            format: Format::of_name(
                output,
                Format::Delimited(if has_decimal_comma { b';' } else { b',' }),
            )?,
            columns: [vec![FILE.into()], study.columns(), vec![ERROR.into()]].concat(),
            has_mark: false,
            has_decimal_comma,
        };
        let items = shard.of(files.len());
        writer.check_room(items.len())?;
        let paper = |path: PathBuf| Paper {
            content: content_of(&path).map_err(|error| error.to_string()),
            path,
        };
        let papers = Vec::from_iter(files.into_iter().map(paper));
        let mut listing = Sha256::new();
        for Paper { path, content } in &papers {
            listing.update(path.as_os_str().as_encoded_bytes());
            listing.update(format!("\0{}\n", content.as_deref().unwrap_or_default()));
        }
        let mut asked = study.settings();
        asked["documents"] = json!(reader.options);
        asked["documents"]["encoding"] =
            reader.text.encoding.map(|encoding| encoding.name()).into();
        Ok(Self {
            keys: basis.keys(S::COMMAND, &asked),
            terms: basis.terms(S::COMMAND, &hex(&listing.finalize()), shard, asked),
            study,
            papers,
            reader,
            writer,
            items,
        })
    }

    fn own_papers(&self) -> impl Iterator<Item = (usize, &Paper)> {
        self.items().zip(&self.papers[self.items()])
    }

    /// Records the paper's result if it needs no computing. Otherwise returns its key.
    fn settle(&self, item: usize, paper: &Paper, journal: &mut Journal) -> Result<Option<Key>> {
        let key = match &paper.content {
            Ok(content) => self.keys.of(content),
            Err(cause) => return journal.record(item, &Err(cause.as_str().into())).map(|()| None),
        };
        match journal.cache.get(key) {
            Some(result) => journal.record_known(item, &result).map(|()| None),
            None => Ok(Some(key)),
        }
    }

    fn generations(
        &self,
        Paper { path, content }: &Paper,
        context: usize,
    ) -> Result<(Vec<Generation>, Shown)> {
        let name = path.display();
        let document = self.reader.document(path)?;
        ensure!(
            content_of(path).ok().as_ref() == content.as_ref().ok(),
            "{name} has changed while the job ran.\nRun the same command again."
        );
        let explain = |error: anyhow::Error| match error.downcast() {
            Ok(TooLong { tokens, context, .. }) => anyhow!(
                "{name} takes about {tokens} tokens or more, and there is room for {context}.\nSplit it, or raise --memory."
            ),
            Err(error) => error,
        };
        let generations = self.study.ask(&document, context).map_err(explain)?;
        let tokens = generations.iter().map(|it| it.prompt.ids.len()).max().unwrap_or(0);
        ensure!(tokens <= context, explain(TooLong { tokens, at_least: false, context }.into()));
        Ok((generations, Shown { text: document.text(), has_pictures: document.has_pictures() }))
    }

    /// `result` is the journal's.
    fn cells(
        &self,
        paper: &Paper,
        result: Option<&Result<String, String>>,
    ) -> Result<Vec<Cell<'_>>> {
        let mut cells = vec![Cell::Text(paper.path.display().to_string().into())];
        cells.extend(self.study.cells(result.and_then(|it| it.as_deref().ok()))?);
        cells.push(match result {
            Some(Err(json)) => {
                Cell::Text(serde_json::from_str::<String>(json)?.replace('\n', " ").into())
            }
            _ => Cell::Empty,
        });
        Ok(cells)
    }
}

/// A question and its name are both the paper's number.
impl<S: Study> Asker for Papers<S> {
    type Question = usize;
    type Name = usize;
    type Notes = Shown;

    fn name(item: usize) -> usize {
        item
    }

    fn ask(&self, item: &usize, context: usize) -> Result<(Vec<Generation>, Shown), Value> {
        self.generations(&self.papers[*item], context).map_err(|error| format!("{error:#}").into())
    }

    fn answered(&self, item: &usize, shown: &Shown, replies: &[Reply]) -> Result<Value, Value> {
        self.study.result(shown, replies).map_err(|cause| self.refused(item, &cause))
    }

    fn refused(&self, item: &usize, cause: &str) -> Value {
        format!("{}: {cause}", self.papers[*item].path.display()).into()
    }

    fn usual_tokens(&self) -> usize {
        self.study.usual_tokens()
    }
}

impl<S: Study> Job for Papers<S> {
    fn terms(&self) -> Value {
        self.terms.clone()
    }

    fn items(&self) -> Range<usize> {
        self.items.clone()
    }

    fn presentation(&self) -> Value {
        super::presentation(&self.writer, self.study.review_below())
    }

    fn follows_its_input(&self) -> bool {
        true
    }

    fn reuse(&self, journal: &mut Journal) -> Result<()> {
        for (item, paper) in self.own_papers() {
            if journal.lacks(item) {
                self.settle(item, paper, journal)?;
            }
        }
        Ok(())
    }

    fn workload(&self, room: Room, cache: &Cache, extent: Extent) -> Result<Workload> {
        let mut work = Workload::default();
        let mut bad_items = BadItems::for_extent(extent);
        for (_, paper) in self.own_papers() {
            if extent == Extent::Sample && work.is_sample_full() {
                break;
            }
            let key = match &paper.content {
                Ok(content) => self.keys.of(content),
                Err(cause) => {
                    bad_items.add(cause);
                    continue;
                }
            };
            if work.knows(cache, key) {
                continue;
            }
            match self.generations(paper, room.context) {
                Ok((all, _)) => {
                    work.add_replies(key, &all, self.study.usual_tokens(), room.context)
                }
                Err(error) => bad_items.add(&format!("{error:#}")),
            }
        }
        work.failed = bad_items.count;
        Ok(work)
    }

    fn run(
        &self,
        client: &dyn Client,
        room: Room,
        journal: &mut Journal,
        on_progress: &mut dyn FnMut(Progress) -> bool,
    ) -> Result<()> {
        let mut papers = self.own_papers();
        let next = |journal: &mut Journal| {
            for (item, paper) in &mut papers {
                if journal.lacks(item)
                    && let Some(key) = self.settle(item, paper, journal)?
                {
                    return Ok(Some((item, key, item)));
                }
            }
            Ok(None)
        };
        replies::run(self, next, client, room, journal, on_progress)
    }

    fn write(&self, journal: &Journal, out: &mut dyn Write) -> Result<usize> {
        let mut bad_items = BadItems::default();
        let line = |(item, paper): (usize, &Paper)| {
            let result = journal.result(item)?.context("a document has no result")?;
            let cells = self.cells(paper, Some(&result))?;
            if let (Err(_), Some(Cell::Text(cause))) = (result, cells.last()) {
                bad_items.add(cause);
            }
            Ok(Line { cells, source: None })
        };
        self.writer.write(out, self.own_papers().map(line))
    }
}

impl<S: Study> Tabular for Papers<S> {
    fn writer(&self) -> &Writer {
        &self.writer
    }

    fn first_answer(&self) -> usize {
        1
    }

    fn rows_so_far<'a>(
        &'a self,
        journal: &'a Journal,
    ) -> Box<dyn Iterator<Item = Result<review::Row<'a>>> + 'a> {
        Box::new(self.own_papers().map(|(item, paper)| {
            let result = journal.result(item)?;
            Ok(review::Row::new(self.cells(paper, result.as_ref())?, result))
        }))
    }
}
