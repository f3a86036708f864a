//! JSON Lines, with an object for each row.

use std::collections::HashSet;
use std::io::Write;

use anyhow::Result;
use serde_json::json;

use super::{Cell, Line};

/// The columns' names as JSON, each different from the others.
pub fn names(columns: &[String]) -> Vec<String> {
    let mut taken = HashSet::new();
    let unique = |mut name: String| {
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        json!(name).to_string()
    };
    columns.iter().cloned().map(unique).collect()
}

fn member((name, cell): (&String, &Cell)) -> String {
    let value = match cell {
        Cell::Empty => "null".into(),
        Cell::Review(flag) => flag.to_string().into(),
        Cell::Text(text) | Cell::Untyped(text) | Cell::Date(text) => json!(text).to_string().into(),
        Cell::Number(_) | Cell::Boolean(_) | Cell::Json(_) | Cell::Probability(_) => cell.spelled(),
    };
    format!("{name}:{value}")
}

pub fn write(names: &[String], out: &mut dyn Write, Line { cells, source }: &Line) -> Result<()> {
    let (object, covered) =
        source.as_ref().map_or(("{}", 0), |(object, covered)| (object, *covered));
    let open = object[..object.len() - 1].trim_end();
    let comma = if open.ends_with('{') { "" } else { "," };
    let members = Vec::from_iter(names.iter().zip(cells).skip(covered).map(member));
    Ok(writeln!(out, "{open}{comma}{}}}", members.join(","))?)
}
