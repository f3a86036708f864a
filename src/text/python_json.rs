//! JSON as Moonshot's encoder writes it into prompts: compact, with sorted keys and Python's floats.

use serde_json::Value;

pub fn compact(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(compact)).join(",")),
        Value::Object(members) => {
            let mut members = Vec::from_iter(members);
            members.sort_unstable_by_key(|(key, _)| *key);
            let member = |(key, value): (&String, _)| {
                format!("{}:{}", Value::from(key.as_str()), compact(value))
            };
            format!("{{{}}}", Vec::from_iter(members.into_iter().map(member)).join(","))
        }
        Value::Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

/// As Python writes JSON by default, but with the letters beyond ASCII as they are.
pub fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spaced)).join(", ")),
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| {
                format!("{}: {}", Value::from(key.as_str()), spaced(value))
            };
            format!("{{{}}}", Vec::from_iter(members.iter().map(member)).join(", "))
        }
        other => compact(other),
    }
}

fn float(value: f64) -> String {
    // Rust's shortest form changes to an exponent at the same magnitudes.
    let text = format!("{value:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => {
            format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or_default())
        }
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_sorted_and_floats_look_like_pythons() {
        let value = serde_json::from_str(
            r#"{"é": [1.0, 7, 0.0001, 0.00001, 2.5e-6, 1e15, 1e16, -1e100], "b": {"z": null, "a": "\n"}}"#,
        );
        assert_eq!(
            compact(&value.unwrap()),
            r#"{"b":{"a":"\n","z":null},"é":[1.0,7,0.0001,1e-05,2.5e-06,1000000000000000.0,1e+16,-1e+100]}"#
        );
    }
}
