//! Work on files that takes all night, and that can be stopped at any moment and taken up again.

pub mod batch;
mod cache;
pub mod classify;
pub mod extract;
mod forecast;
mod journal;
pub mod order;
pub mod papers;
mod receipt;
mod replies;
pub mod review;
mod seal;

use std::io::Write;
use std::ops::Range;
use std::str::FromStr;

use anyhow::Result;
use serde_json::{Value, json};

use crate::api::Client;
use crate::checkpoint::hex;
use crate::compute::ARITHMETIC_VERSION;
pub use crate::documents::Input;
use crate::documents::output::Writer;
pub use crate::documents::table::{HeaderChoice, Selection};
use crate::engine::Opened;
pub use cache::Cache;
use cache::Keys;
pub use forecast::{Extent, Forecast, Forecaster, Workload};
pub use journal::Journal;
pub use receipt::Destination;
use replies::USUAL_REPLY;

/// What memory allows a job.
#[derive(Clone, Copy)]
pub struct Room {
    /// The longest sequence.
    pub context: usize,
    /// The memory for the lines or rows that the job has in flight.
    pub own_bytes: usize,
}

/// One of several consecutive parts of the items, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shard {
    number: usize,
    count: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { number: 1, count: 1 };

    fn of(self, items: usize) -> Range<usize> {
        items * (self.number - 1) / self.count..items * self.number / self.count
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text
            .split_once('/')
            .and_then(|(number, count)| number.parse::<u16>().ok().zip(count.parse::<u16>().ok()));
        let parts = parts.filter(|(number, count)| (1..=*count).contains(number));
        parts
            .map(|(number, count)| Self { number: number.into(), count: count.into() })
            .ok_or("expected I/N with I from 1 to N, such as 2/4")
    }
}

/// All about the model that shapes a result.
#[derive(Clone)]
pub struct Basis(Value);

impl Basis {
    pub fn of(opened: &Opened) -> Self {
        let mut basis = json!({
            "weights": opened.derived().identity.to_string(),
            "tokenizer": hex(&opened.vocabulary.digest()),
            "precision": opened.options.spine.name(),
            "arithmetic": ARITHMETIC_VERSION,
        });
        if let Some(tokens) = opened.options.picture_tokens {
            basis["picture_tokens"] = tokens.into();
        }
        Self(basis)
    }

    /// The keys of items on which `command` works with these settings.
    fn keys(&self, command: &str, settings: &Value) -> Keys {
        Keys::new(&json!([self.0, command, settings]))
    }

    /// A job's terms are all that shapes its results. Work done on other terms is of no use.
    fn terms(&self, command: &str, input_sha256: &str, shard: Shard, settings: Value) -> Value {
        let mut terms = self.0.clone();
        terms["command"] = command.into();
        terms["input_sha256"] = input_sha256.into();
        terms["shard"] = format!("{}/{}", shard.number, shard.count).into();
        terms["settings"] = settings;
        terms
    }

    /// The terms of a job on one file.
    fn terms_for(&self, command: &str, input: &Input, shard: Shard, settings: Value) -> Value {
        let mut terms = self.terms(command, &input.sha256, shard, settings);
        if let Some(encoding) = input.encoding_term() {
            terms["encoding"] = encoding.into();
        }
        terms
    }
}

/// How far a job has come.
#[derive(Clone, Copy)]
pub struct Progress {
    pub done: usize,
    pub failed: usize,
    /// The items in flight, each counted by its share that is done.
    pub begun: f64,
}

pub trait Job {
    fn terms(&self) -> Value;
    /// The items of the job's shard.
    fn items(&self) -> Range<usize>;
    /// What shapes the output but not the work.
    fn presentation(&self) -> Value {
        json!({})
    }
    /// Whether its input is expected to change, as a folder does. Such a job resumes from its cache after a
    /// change, and tries its failed items again when it is repeated.
    fn follows_its_input(&self) -> bool {
        false
    }
    /// Records the results that the journal's cache has. It needs no model.
    fn reuse(&self, journal: &mut Journal) -> Result<()>;
    /// What is to be computed besides the results in `cache`.
    fn workload(&self, room: Room, cache: &Cache, extent: Extent) -> Result<Workload>;
    /// Writes the results in the input's order. Returns how many bytes of that are a header.
    fn write(&self, journal: &Journal, out: &mut dyn Write) -> Result<usize>;
    /// Works until the journal is complete or `on_progress` returns false.
    fn run(
        &self,
        client: &dyn Client,
        room: Room,
        journal: &mut Journal,
        on_progress: &mut dyn FnMut(Progress) -> bool,
    ) -> Result<()>;
}

/// A job with a row of results for each item.
pub trait Tabular: Job {
    fn writer(&self) -> &Writer;
    /// The column of the label, or of the first field.
    fn first_answer(&self) -> usize;
    /// Every row, whether its item is done or not.
    fn rows_so_far<'a>(
        &'a self,
        journal: &'a Journal,
    ) -> Box<dyn Iterator<Item = Result<review::Row<'a>>> + 'a>;
}

/// What shapes a table of results but not the work.
fn presentation(writer: &Writer, review_below: Option<f32>) -> Value {
    let mut presentation = writer.describe();
    presentation["review_below"] =
        review_below.and_then(|least| least.to_string().parse::<f64>().ok()).into();
    presentation
}

/// Names the first few of a job's bad items, and counts them all.
#[derive(Default)]
struct BadItems {
    count: usize,
    is_silent: bool,
}

impl BadItems {
    const MOST_NAMED: usize = 20;

    fn for_extent(extent: Extent) -> Self {
        Self { count: 0, is_silent: extent == Extent::Sample }
    }

    fn add(&mut self, message: &str) {
        self.count += 1;
        if self.count <= Self::MOST_NAMED && !self.is_silent {
            tracing::warn!("{}", message.replace('\n', " "));
        }
    }

    fn add_line(&mut self, line: usize, cause: &str) {
        self.add(&format!("line {line}: {cause}"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_cover_the_items_once_and_in_order() {
        for (items, count) in [(0, 3), (2, 5), (100, 7)] {
            let all = (1..=count).flat_map(|number| Shard { number, count }.of(items));
            assert!(all.eq(0..items));
        }
        assert!(
            ["0/2", "3/2", "1", "1/0", "-1/2"].iter().all(|text| text.parse::<Shard>().is_err())
        );
    }
}
