//! JSON Lines as a table: an object on each line, or a string.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::{Row, TEXT};
use crate::documents::Input;
use crate::documents::input::Line;
use crate::text::json::mend_surrogates;

const MOST_COLUMNS: usize = 1000;

/// An object's keys in order. Its values stay unparsed, since parsed JSON takes many times its text.
fn keys(line: &str) -> Option<Vec<String>> {
    let mended = mend_surrogates(line);
    let members: HashMap<String, &RawValue> = serde_json::from_str(&mended).ok()?;
    let mut members = Vec::from_iter(members);
    members.sort_by_key(|(_, value)| value.get().as_ptr());
    Some(members.into_iter().map(|(key, _)| key).collect())
}

pub fn is_object(line: &str) -> bool {
    keys(line).is_some()
}

fn is_string(line: &str) -> bool {
    line.trim_start().starts_with('"') && serde_json::from_str::<IgnoredAny>(line).is_ok()
}

/// Every key, in order of first use.
pub fn columns(input: &Input) -> Result<Vec<String>> {
    let name = input.path.display();
    let mut columns = Vec::<String>::new();
    for line in input.lines() {
        let Ok(text) = line?.1 else { continue };
        let keys =
            if is_string(&text) { vec![TEXT.into()] } else { keys(&text).unwrap_or_default() };
        for key in keys {
            if !columns.contains(&key) {
                columns.push(key);
            }
            ensure!(
                columns.len() <= MOST_COLUMNS,
                "{name} has more than {MOST_COLUMNS} different keys.\nKeep those that matter."
            );
        }
    }
    ensure!(
        !columns.is_empty(),
        "{name} is not JSON Lines: no line is a JSON object.\nWrite one object on each line, with no list around them."
    );
    Ok(columns)
}

pub fn row((line, text): Line, columns: &[String]) -> Row {
    let text = match text {
        Ok(text) if text.trim_start().starts_with('"') => format!("{{\"{TEXT}\":{}}}", text.trim()),
        Ok(text) => text.trim().to_owned(),
        Err(cause) => return Row { line, cells: Err(cause), types: Vec::new(), source: None },
    };
    let mended = mend_surrogates(&text);
    // Numbers stay as they were typed.
    let cell = |value: &&RawValue| {
        serde_json::from_str::<Option<String>>(value.get())
            .map_or_else(|_| value.get().into(), Option::unwrap_or_default)
    };
    let cells = serde_json::from_str::<HashMap<String, &RawValue>>(&mended)
        .map(|members| {
            columns.iter().map(|key| members.get(key).map(cell).unwrap_or_default()).collect()
        })
        .map_err(|error| {
            format!(
                "it is not a JSON object: {}.",
                error.to_string().replace(" at line 1 column", " at column")
            )
        });
    Row { line, source: cells.is_ok().then(|| mended.into_owned()), cells, types: Vec::new() }
}
