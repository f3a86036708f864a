//! What enters a pass: a token's embedding, or a row of a picture's.

use anyhow::Result;

use super::sight::Sight;
use super::tasks::Tasks;
use crate::plan::scheduler::Span;
use crate::text::{PlacedPicture, Prompt};

#[derive(Clone, Copy)]
pub enum Input<'a> {
    Token(u32),
    Picture(&'a [f32]),
}

/// The rows of `inputs`, end to end. `embed` gives those of some ids.
pub fn rows_of(
    inputs: &[Input],
    hidden: usize,
    embed: impl Fn(&[u32]) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    let ids = token_ids(inputs);
    let embedded = embed(&ids)?;
    if ids.len() == inputs.len() {
        return Ok(embedded);
    }
    let mut of_tokens = embedded.chunks(hidden);
    let mut rows = Vec::with_capacity(inputs.len() * hidden);
    for input in inputs {
        rows.extend(match input {
            Input::Token(_) => of_tokens.next().expect("each id has a row"),
            Input::Picture(row) => row,
        });
    }
    Ok(rows)
}

pub fn token_ids(inputs: &[Input]) -> Vec<u32> {
    let id = |input: &Input| if let Input::Token(id) = input { Some(*id) } else { None };
    inputs.iter().filter_map(id).collect()
}

impl Tasks {
    /// Whether the span has keys of a picture, and its task has gone with that picture.
    pub fn has_lost_picture(&self, span: &Span) -> bool {
        self.generator(span.stream).is_none() && span.ids.iter().any(|&key| !Prompt::is_id(key))
    }

    /// The pictures that the span has rows of, each with its number in the prompt.
    pub fn pictures_in(&self, span: &Span) -> impl Iterator<Item = (usize, &PlacedPicture)> {
        let all = self.generator(span.stream).map(|own| &own.generation.prompt.pictures);
        let is_inside = |placed: &PlacedPicture| {
            placed.rows.start < span.rows.end && span.rows.start < placed.rows.end
        };
        all.into_iter().flatten().enumerate().filter(move |(_, placed)| is_inside(placed))
    }

    /// The span's pictures must have been through the tower.
    pub fn inputs_of<'a>(&self, span: &Span, sight: &'a Sight) -> Vec<Input<'a>> {
        let generator = self.generator(span.stream);
        let ids = generator.map_or(&span.ids[..], |own| &own.ids[span.rows.clone()]);
        let mut inputs = Vec::from_iter(ids.iter().copied().map(Input::Token));
        for (_, PlacedPicture { picture, rows, .. }) in self.pictures_in(span) {
            let embeddings = sight.embeddings(&picture.digest).expect("the tower has run");
            for (position, row) in
                rows.clone().zip(embeddings.chunks(embeddings.len() / rows.len()))
            {
                if span.rows.contains(&position) {
                    inputs[position - span.rows.start] = Input::Picture(row);
                }
            }
        }
        inputs
    }
}
