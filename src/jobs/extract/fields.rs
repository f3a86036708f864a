//! What is to be extracted, from `--fields` or from a schema.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::jobs::papers::{ERROR, FILE};

pub const REVIEW: &str = "review";
const MOST_FIELDS: usize = 200;
/// References in a schema may run in a circle.
const DEEPEST_REFERENCE: usize = 4;

pub struct Field {
    pub name: String,
    pub is_date: bool,
    is_list: bool,
}

pub struct Fields {
    pub list: Vec<Field>,
    pub schema: Value,
}

/// Whether `keyword` has `word` in the schema, in one of its alternatives, or in what it refers to.
fn allows(root: &Value, schema: &Value, keyword: &str, word: &str, depth: usize) -> bool {
    let own = &schema[keyword];
    let alternatives =
        ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    let referred =
        schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?));
    own == word
        || own.as_array().is_some_and(|words| words.contains(&word.into()))
        || (depth > 0
            && alternatives
                .chain(referred)
                .any(|other| allows(root, other, keyword, word, depth - 1)))
}

impl Fields {
    /// Splits `NAME:TYPE`. The type is in lower case, and `text` if none is given.
    pub fn name_and_type(word: &str) -> (&str, String) {
        let (name, own_type) = word.rsplit_once(':').unwrap_or((word, "text"));
        (name, own_type.trim().to_lowercase())
    }

    /// Each is `NAME` or `NAME:TYPE`.
    pub fn from_words(words: &[String]) -> Result<Self> {
        let mut properties = Map::new();
        for word in words.iter().map(|word| word.trim()).filter(|word| !word.is_empty()) {
            let (name, own_type) = Self::name_and_type(word);
            let schema = match own_type.as_str() {
                "text" => json!({ "type": ["string", "null"] }),
                "number" => json!({ "type": ["number", "null"] }),
                "date" => json!({ "type": ["string", "null"], "format": "date" }),
                "boolean" => json!({ "type": ["boolean", "null"] }),
                other => bail!(
                    "--fields has the unknown type \"{other}\".\nUse text, number, date or boolean."
                ),
            };
            let name = name.trim();
            ensure!(
                !name.is_empty(),
                "--fields has \"{word}\", which lacks a name.\nWrite it as in total:number."
            );
            ensure!(
                properties.insert(name.into(), schema).is_none(),
                "--fields has \"{name}\" twice.\nGive each once."
            );
        }
        let required = Vec::from_iter(properties.keys());
        Self::from_schema(
            json!({ "type": "object", "properties": properties, "required": required, "additionalProperties": false }),
        )
    }

    pub fn from_schema(mut schema: Value) -> Result<Self> {
        let properties = schema["properties"].as_object().context(
            "the schema has no `properties`.\nDescribe one object, with a property for each field; a list goes into one of them.",
        )?;
        ensure!(
            (1..=MOST_FIELDS).contains(&properties.len()),
            "there are {} fields.\nGive from 1 to {MOST_FIELDS}, such as --fields vendor,total:number.",
            properties.len()
        );
        let field = |(name, own): (&String, &Value)| {
            let has = |keyword, word| allows(&schema, own, keyword, word, DEEPEST_REFERENCE);
            Field {
                name: name.clone(),
                is_date: has("format", "date"),
                is_list: has("type", "array") || has("type", "object"),
            }
        };
        let list = properties.iter().map(field).collect();
        schema["type"] = "object".into();
        let fields = Self { list, schema };
        let mut taken = HashSet::from([FILE, ERROR, REVIEW].map(String::from));
        for name in fields.columns() {
            ensure!(
                taken.insert(name.to_lowercase()),
                "the output would have two columns called \"{name}\".\nGive that field another name."
            );
        }
        Ok(fields)
    }

    /// The values, their probabilities, and whether each stands in the text.
    pub fn columns(&self) -> Vec<String> {
        let with = |prefix: &'static str| {
            self.list.iter().map(move |field| format!("{prefix}{}", field.name))
        };
        ["", "p_", "found_"].into_iter().flat_map(with).collect()
    }

    /// The first field that may hold more than a cell does.
    pub fn first_list(&self) -> Option<&str> {
        self.list.iter().find(|field| field.is_list).map(|field| &*field.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_and_lists_are_seen_through_alternatives_and_references() {
        let fields = Fields::from_schema(json!({
            "$defs": { "Lines": { "type": "array" }, "Loop": { "$ref": "#/$defs/Loop" } },
            "properties": {
                "due": { "anyOf": [{ "type": "string", "format": "date" }, { "type": "null" }] },
                "odd": { "$ref": "#/$defs/Loop" },
                "lines": { "$ref": "#/$defs/Lines" },
            },
        }));
        let fields = fields.unwrap();
        assert_eq!(
            Vec::from_iter(fields.list.iter().map(|field| field.is_date)),
            [true, false, false]
        );
        assert_eq!(fields.first_list(), Some("lines"));
    }

    #[test]
    fn a_field_that_cannot_have_a_column_is_refused() {
        let cases = [
            ("a,a:date", "twice"),
            ("File", "two columns"),
            ("a,p_a", "two columns"),
            ("a:money", "unknown type"),
            (":date", "lacks a name"),
            (" ,", "0 fields"),
        ];
        for (words, cause) in cases {
            let error =
                Fields::from_words(&Vec::from_iter(words.split(',').map(String::from))).err();
            assert!(error.unwrap().to_string().contains(cause), "{words}");
        }
    }
}
