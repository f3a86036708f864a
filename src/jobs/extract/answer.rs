//! A reply's JSON, field by field.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::evidence::Evidence;
use super::fields::{Field, Fields};
use crate::compute::math::exp;
use crate::documents::output::Cell;
use crate::engine::Answer;
use crate::jobs::papers::Shown;
use crate::text::Vocabulary;
use crate::text::json::mend_surrogates;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// JSON on one line. A number keeps the model's spelling, such as `310.00`.
    value: String,
    /// `None` if the reply has left the field out.
    pub probability: Option<f32>,
    /// `None` if the text cannot tell: for no value, for a boolean, and for what may be in a picture.
    pub is_found: Option<bool>,
}

impl Finding {
    pub fn cell(&self, field: &Field) -> Cell<'static> {
        match serde_json::from_str(&self.value) {
            Ok(Value::Null) => Cell::Empty,
            Ok(Value::Bool(flag)) => Cell::Boolean(flag),
            Ok(Value::String(text)) if field.is_date => Cell::Date(text.into()),
            Ok(Value::String(text)) => Cell::Text(text.into()),
            Ok(Value::Array(_) | Value::Object(_)) => Cell::Json(self.value.clone().into()),
            Ok(Value::Number(_)) | Err(_) => Cell::Number(self.value.clone().into()),
        }
    }

    pub fn is_doubtful(&self, least: f32) -> bool {
        self.is_found == Some(false)
            || self.probability.is_some_and(|own| Cell::as_written(own) < least)
    }
}

/// `None` unless the reply is a whole JSON object.
pub fn read(
    fields: &Fields,
    answer: &Answer,
    vocabulary: &Vocabulary,
    shown: &Shown,
) -> Option<Vec<Finding>> {
    let content = answer.tokens.iter().filter(|token| token.is_content);
    let token = |token: &crate::engine::Token| {
        Some((vocabulary.bytes(token.id), token.score.as_ref()?.logprob?))
    };
    findings(fields, &content.map(token).collect::<Option<Vec<_>>>()?, shown)
}

/// A field's probability is that of all the `tokens` that spell a part of its value.
fn findings(fields: &Fields, tokens: &[(&[u8], f32)], shown: &Shown) -> Option<Vec<Finding>> {
    let json =
        String::from_utf8(tokens.iter().flat_map(|(bytes, _)| *bytes).copied().collect()).ok()?;
    let members: HashMap<String, &RawValue> = serde_json::from_str(&json).ok()?;
    let evidence = Evidence::new(&shown.text);
    let finding = |field: &Field| {
        let Some(raw) = members.get(&field.name).map(|raw| raw.get()) else {
            return Finding { value: "null".into(), probability: None, is_found: None };
        };
        let start = raw.as_ptr().addr() - json.as_ptr().addr();
        let mut end = 0;
        let is_within = |(bytes, _): &&(&[u8], f32)| {
            end += bytes.len();
            start < end && end - bytes.len() < start + raw.len()
        };
        let logprob: f32 = tokens.iter().filter(is_within).map(|(_, logprob)| logprob).sum();
        // A line end in JSON is only ever spacing.
        let value = mend_surrogates(raw).replace(['\n', '\r'], " ");
        let is_found = evidence.has(&serde_json::from_str(&value).unwrap_or_default());
        Finding {
            value,
            probability: Some(exp(logprob)),
            is_found: is_found.filter(|&it| it || !shown.has_pictures),
        }
    };
    Some(fields.list.iter().map(finding).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_has_the_probability_of_its_own_tokens_and_a_picture_leaves_its_absence_open() {
        let fields =
            Fields::from_words(&["who", "total:number", "due:date"].map(String::from)).unwrap();
        let tokens = [
            ("{\"who\"", 0.1),
            (": \"", 0.5),
            ("Acme\"", 0.5),
            (", \"total\": ", 0.1),
            ("31", 0.9),
            ("0.00", 1.0),
            (", \"due\":", 0.1),
            (" null}", 0.8),
        ];
        let tokens =
            tokens.map(|(text, probability): (&str, f32)| (text.as_bytes(), probability.ln()));
        let read = |has_pictures| {
            findings(&fields, &tokens, &Shown { text: "ACME, 301.00".into(), has_pictures })
                .unwrap()
        };
        let found = read(false);
        let cells =
            Vec::from_iter(found.iter().zip(&fields.list).map(|(it, field)| it.cell(field)));
        assert_eq!(cells, [Cell::Text("Acme".into()), Cell::Number("310.00".into()), Cell::Empty]);
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| Cell::as_written(it.probability.unwrap()))),
            [0.25, 0.9, 0.8]
        );
        assert_eq!(Vec::from_iter(found.iter().map(|it| it.is_doubtful(0.5))), [true, true, false]);
        assert_eq!(
            Vec::from_iter(read(true).iter().map(|it| it.is_found)),
            [Some(true), None, None]
        );
        assert_eq!(
            findings(&fields, &tokens[..7], &Shown { text: String::new(), has_pictures: false }),
            None
        );
    }
}
