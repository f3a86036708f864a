//! Some fields from each document, with what a person needs to check them.

mod answer;
mod evidence;
mod fields;

use anyhow::Result;
use serde_json::{Value, json};

use super::papers::{Shown, Study};
use super::replies::USUAL_REPLY;
use crate::documents::Document;
use crate::documents::output::Cell;
use crate::engine::{Finish, Generation, Mode, Reply};
use crate::text::{Codec, Conversation, Effort, Guide, Message, ResponseFormat, Role};
use answer::Finding;
pub use fields::Fields;

const TASK: &str = "Extract the fields. Use null for one that the document does not give.";
/// A field's name, its value and what joins them.
const FIELD_TOKENS: usize = 12;

pub struct Extraction<'a> {
    codec: &'a Codec,
    fields: Fields,
    /// All but the document.
    conversation: Conversation,
    /// As it is before a reply's first token.
    guide: Option<Guide>,
    most_new: usize,
    review_below: Option<f32>,
}

fn usual_tokens(fields: &Fields, effort: Effort) -> usize {
    let is_short = fields.first_list().is_none() && !effort.thinks();
    if is_short { FIELD_TOKENS * fields.list.len() } else { USUAL_REPLY }
}

impl<'a> Extraction<'a> {
    pub fn new(
        codec: &'a Codec,
        fields: Fields,
        instructions: Option<&str>,
        effort: Effort,
        most_new: Option<usize>,
        review_below: Option<f32>,
    ) -> Result<Self> {
        // An answer that runs on holds up the whole job, for a pass a token.
        let usual_limit = (10 * usual_tokens(&fields, effort)).clamp(1024, 8192);
        let most_new = most_new.unwrap_or(usual_limit);
        let system = format!("{TASK}\n{}", instructions.unwrap_or_default().trim());
        let conversation = Conversation {
            messages: vec![Message::new(Role::System, system.trim_end())],
            format: ResponseFormat::JsonSchema(fields.schema.clone()),
            effort,
            ..Conversation::default()
        };
        // With a budget, thinking leaves room for the answer.
        let guide = codec.guide(&conversation, Some(most_new), Some(most_new))?;
        Ok(Self { codec, fields, conversation, guide, most_new, review_below })
    }
}

impl Study for Extraction<'_> {
    const COMMAND: &'static str = "extract";

    fn settings(&self) -> Value {
        json!({
            "schema": self.fields.schema,
            // Results are stored in this order, and two schemas are equal in any.
            "fields": self.fields.columns(),
            "system": self.conversation.messages[0].text(),
            "reasoning_effort": self.conversation.effort.name(),
            "max_tokens": self.most_new,
        })
    }

    fn columns(&self) -> Vec<String> {
        let mut columns = self.fields.columns();
        columns.extend(self.review_below.map(|_| fields::REVIEW.into()));
        columns
    }

    fn review_below(&self) -> Option<f32> {
        self.review_below
    }

    fn usual_tokens(&self) -> usize {
        usual_tokens(&self.fields, self.conversation.effort)
    }

    fn ask(&self, document: &Document, context: usize) -> Result<Vec<Generation>> {
        let mut conversation = self.conversation.clone();
        conversation
            .messages
            .push(Message { content: document.trimmed(), ..Message::new(Role::User, "") });
        Ok(vec![Generation {
            prompt: self.codec.render(&conversation, context)?,
            mode: Mode::Chat { thinking: conversation.effort.thinks() },
            max_new: Some(self.most_new),
            guide: self.guide.as_ref().map(Guide::fork),
            scores: Some(0),
            ..Generation::default()
        }])
    }

    fn result(&self, shown: &Shown, replies: &[Reply]) -> Result<Value, String> {
        let reply = &replies[0].answers[0];
        let findings = answer::read(&self.fields, reply, &self.codec.vocabulary, shown);
        findings.map(|findings| json!(findings)).ok_or_else(|| {
            match reply.end.as_ref().map(|end| end.finish) {
                Some(Finish::MaxNew) => format!(
                    "the answer is longer than {} tokens.\nRaise --max-tokens.",
                    self.most_new
                ),
                Some(Finish::ContextFull) => {
                    "there is no room for the answer.\nSplit it, or raise --memory.".into()
                }
                _ => {
                    "the answer is not a JSON object.\nCheck that the schema describes one.".into()
                }
            }
        })
    }

    fn cells(&self, result: Option<&str>) -> Result<Vec<Cell<'_>>> {
        let findings: Vec<Finding> = result.map_or(Ok(Vec::new()), serde_json::from_str)?;
        let mut cells = Vec::from_iter(
            findings.iter().zip(&self.fields.list).map(|(it, field)| it.cell(field)),
        );
        cells.extend(
            findings.iter().map(|it| it.probability.map_or(Cell::Empty, Cell::Probability)),
        );
        cells.extend(findings.iter().map(|it| it.is_found.map_or(Cell::Empty, Cell::Boolean)));
        cells.resize(3 * self.fields.list.len(), Cell::Empty);
        let review = |least| {
            Cell::Review(result.is_none() || findings.iter().any(|it| it.is_doubtful(least)))
        };
        cells.extend(self.review_below.map(review));
        Ok(cells)
    }
}
