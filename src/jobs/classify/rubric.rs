//! The prompt around each item, and the labels as tokens.

use anyhow::{Result, ensure};

use crate::compute::math::exp;
use crate::engine::{Labels, common_prefix};
use crate::text::{Codec, Conversation, Effort, Message, Part, Role};

const MOST_LABELS: usize = 1000;
const LONGEST_LABEL_BYTES: usize = 200;
pub const TOO_LARGE: &str = "its text does not fit in this machine's memory.";
const USUAL_INSTRUCTIONS: &str = "Classify the user's text.";

pub struct Rubric {
    pub names: Vec<String>,
    /// The system message.
    pub text: String,
    /// The ids before an item, and after it.
    pub prefix: Vec<u32>,
    suffix: Vec<u32>,
    pub labels: Vec<Vec<u32>>,
    /// The rows that the labels add to each item.
    pub label_rows: usize,
    /// The most ids in an item with its suffix.
    room: usize,
}

impl Rubric {
    pub fn new(
        codec: &Codec,
        context: usize,
        names: &[String],
        instructions: Option<&str>,
    ) -> Result<Self> {
        let names = Vec::from_iter(
            names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()),
        );
        ensure!(
            (2..=MOST_LABELS).contains(&names.len()),
            "--labels has {} labels.\nGive from 2 to {MOST_LABELS}, such as --labels yes,no.",
            names.len()
        );
        for (at, name) in names.iter().enumerate() {
            ensure!(!names[..at].contains(name), "--labels has \"{name}\" twice.\nGive each once.");
            ensure!(
                name.len() <= LONGEST_LABEL_BYTES && !name.contains('\n'),
                "a label is longer than {LONGEST_LABEL_BYTES} bytes or one line.\nExplain it in --instructions instead."
            );
        }
        let instructions = instructions
            .map(str::trim)
            .filter(|text| !text.is_empty())
            .unwrap_or(USUAL_INSTRUCTIONS);
        let text = format!(
            "{instructions}\nAnswer with one of these labels and nothing else: {}",
            names.join(", ")
        );
        let render =
            |item: &str| codec.render(&Self::chat(&text, vec![Part::Text(item.into())]), context);
        let mut prefix = render("")?.ids;
        let suffix = prefix.split_off(common_prefix(&prefix, &render("x")?.ids));

        let ids =
            names.iter().map(|name| codec.tokenizer.encode(name)).collect::<Result<Vec<_>>>()?;
        let close = codec.vocabulary.markers()?.close;
        // A label that begins another is told from it by the end of the answer.
        let closed = |own: &Vec<u32>| {
            let is_beginning =
                ids.iter().any(|other| other.len() > own.len() && other.starts_with(own));
            own.iter().copied().chain(is_beginning.then_some(close)).collect()
        };
        let labels = Vec::from_iter(ids.iter().map(closed));
        let label_rows = Labels::new(&labels).rows();
        let room = context.saturating_sub(prefix.len() + label_rows);
        ensure!(
            room > suffix.len(),
            "the instructions and labels fill the model's context of {context} tokens.\nShorten them."
        );
        Ok(Self { names, text, prefix, suffix, labels, label_rows, room })
    }

    pub fn chat(system: &str, item: Vec<Part>) -> Conversation {
        let item = Message { content: item, ..Message::new(Role::User, "") };
        let messages = vec![Message::new(Role::System, system), item];
        Conversation { messages, effort: Effort::None, ..Conversation::default() }
    }

    /// The ids that follow the prefix, or why there are none. `most_ids` is what memory allows.
    pub fn ids(
        &self,
        codec: &Codec,
        item: &str,
        most_ids: usize,
    ) -> Result<Result<Vec<u32>, String>> {
        let cause = if most_ids < self.room {
            TOO_LARGE
        } else {
            "its text is longer than the model's context."
        };
        let most_ids = most_ids.min(self.room);
        // No text takes 16 bytes a token, so a huge one is refused without being encoded.
        if item.len() / 16 > most_ids {
            return Ok(Err(cause.into()));
        }
        let mut ids = codec.tokenizer.encode(item)?;
        ids.extend(&self.suffix);
        Ok(if ids.len() <= most_ids { Ok(ids) } else { Err(cause.into()) })
    }
}

/// From the labels' log-probabilities to their shares among themselves.
pub fn shares(logprobs: &[f32]) -> Vec<f32> {
    let best = logprobs.iter().copied().fold(f32::MIN, f32::max);
    let weights = Vec::from_iter(logprobs.iter().map(|logprob| exp(logprob - best)));
    let total: f32 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}
