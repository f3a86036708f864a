//! JSON Lines as a table: an object on each line, or a string.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Row, TEXT};
use crate::jobs::Input;
use crate::jobs::input::Line;

const MOST_COLUMNS: usize = 1000;

/// Every key, in order of first use.
pub fn columns(input: &Input) -> Result<Vec<String>> {
    let (mut columns, name) = (Vec::<String>::new(), input.path.display());
    for line in input.lines() {
        let keys = match line?.1.ok().and_then(|text| serde_json::from_str(&text).ok()) {
            Some(Value::Object(members)) => members.keys().cloned().collect(),
            Some(Value::String(_)) if columns.is_empty() => vec![TEXT.into()],
            _ => Vec::new(),
        };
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
        Err(cause) => return Row { line, cells: Err(cause), source: None },
    };
    // Numbers stay as they were typed.
    let cell = |value: &&RawValue| {
        serde_json::from_str::<Option<String>>(value.get())
            .map_or_else(|_| value.get().into(), Option::unwrap_or_default)
    };
    let cells = serde_json::from_str::<HashMap<String, &RawValue>>(&text)
        .map(|members| {
            columns.iter().map(|key| members.get(key).map(cell).unwrap_or_default()).collect()
        })
        .map_err(|error| {
            format!(
                "it is not a JSON object: {}.",
                error.to_string().replace(" at line 1 column", " at column")
            )
        });
    Row { line, source: cells.is_ok().then_some(text), cells }
}
