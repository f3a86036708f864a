//! A label for each document. A document may have pictures and span many passes, so it is scored as a prompt:
//! once by itself, and once with each beginning of a label after it. Those prompts share their rows.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::rubric::{Rubric, shares};
use super::verdict::Verdicts;
use crate::documents::Document;
use crate::documents::output::Cell;
use crate::engine::{Generation, Reply};
use crate::jobs::papers::{Shown, Study};
use crate::text::Codec;

pub struct Labelling<'a> {
    codec: &'a Codec,
    rubric: Rubric,
    verdicts: Verdicts,
    /// For each beginning of a label, the ids that follow it in some label.
    branches: BTreeMap<Vec<u32>, Vec<u32>>,
}

impl<'a> Labelling<'a> {
    pub fn new(codec: &'a Codec, rubric: Rubric, review_below: Option<f32>) -> Self {
        let mut branches = BTreeMap::<_, Vec<_>>::new();
        for label in &rubric.labels {
            for (length, &id) in label.iter().enumerate() {
                branches.entry(label[..length].to_vec()).or_default().push(id);
            }
        }
        let verdicts = Verdicts { labels: rubric.names.clone(), review_below };
        Self { codec, rubric, verdicts, branches }
    }
}

impl Study for Labelling<'_> {
    const COMMAND: &'static str = "classify";

    fn settings(&self) -> Value {
        json!({ "labels": self.rubric.names, "system": self.rubric.text })
    }

    fn columns(&self) -> Vec<String> {
        self.verdicts.columns()
    }

    fn review_below(&self) -> Option<f32> {
        self.verdicts.review_below
    }

    fn usual_tokens(&self) -> usize {
        1
    }

    fn ask(&self, document: &Document, context: usize) -> Result<Vec<Generation>> {
        let prompt =
            self.codec.render(&Rubric::chat(&self.rubric.text, document.trimmed()), context)?;
        let generation = |(beginning, next): (&Vec<u32>, &Vec<u32>)| {
            let mut prompt = prompt.clone();
            prompt.ids.extend(beginning);
            Generation {
                prompt,
                max_new: Some(1),
                scores: Some(0),
                watched: next.clone(),
                ..Generation::default()
            }
        };
        Ok(self.branches.iter().map(generation).collect())
    }

    fn result(&self, _: &Shown, replies: &[Reply]) -> Result<Value, String> {
        let by_beginning =
            BTreeMap::from_iter(self.branches.keys().map(Vec::as_slice).zip(replies));
        let logprob = |label: &Vec<u32>| {
            let of_id = |length: usize| {
                let score =
                    by_beginning[&label[..length]].answers[0].tokens.first()?.score.as_ref()?;
                Some(score.logprobs[score.ids.iter().position(|id| *id == label[length])?])
            };
            (0..label.len()).map(of_id).sum::<Option<f32>>()
        };
        let logprobs: Option<Vec<f32>> = self.rubric.labels.iter().map(logprob).collect();
        Ok(json!(shares(&logprobs.ok_or(super::rubric::TOO_LARGE)?)))
    }

    fn cells(&self, result: Option<&str>) -> Result<Vec<Cell<'_>>> {
        let shares: Vec<f32> = result.map_or(Ok(Vec::new()), serde_json::from_str)?;
        Ok(self.verdicts.cells(&shares))
    }
}
