use serde_json::{Value, json};

use super::conversation;
use crate::api::Kind;
use crate::api::settings::Settings;
use crate::text::{Effort, Invalid};

fn read_chat(body: &Value) -> anyhow::Result<(Settings, Effort)> {
    let settings = Settings::read(Kind::Chat, body)?;
    Ok((settings, conversation(body, Effort::Max)?.effort))
}

#[test]
fn an_error_names_the_path_to_its_field_and_what_the_field_must_be() {
    let second = |message| json!({ "messages": [{ "role": "user", "content": "" }, message] });
    let part = |part| second(json!({ "role": "user", "content": ["a", part] }));
    let call = |call| second(json!({ "role": "assistant", "tool_calls": [call] }));
    let cases = [
        (json!([]), "body", "must be a JSON object."),
        (json!({ "n": 1.5 }), "n", "must be a whole number."),
        (json!({ "n": 129 }), "n", "must be from 1 to 128."),
        (json!({ "max_tokens": 0 }), "max_tokens", "must be 1 or more."),
        (json!({ "stop": ["a", 1] }), "stop[1]", "must be a string."),
        (json!({ "stream_options": [true] }), "stream_options", "must be an object."),
        (json!({ "reasoning": { "enabled": 1 } }), "reasoning.enabled", "must be true or false."),
        (json!({ "messages": {} }), "messages", "must be an array."),
        (second(json!(["user"])), "messages[1]", "must be an object."),
        (second(json!(null)), "messages[1].role", "is missing or empty."),
        (part(json!({ "type": "text" })), "messages[1].content[1].text", "is missing."),
        (call(json!({ "id": 1 })), "messages[1].tool_calls[0].id", "must be a string."),
        (call(json!(5)), "messages[1].tool_calls[0].function.name", "is missing or empty."),
        (
            json!({ "tools": [{ "function": { "name": "f", "parameters": [] } }] }),
            "tools[0].function.parameters",
            "must be an object.",
        ),
        (
            json!({ "response_format": { "type": "json_schema" } }),
            "response_format.json_schema.schema",
            "is missing.",
        ),
    ];
    for (body, field, message) in cases {
        let error = read_chat(&body).err().unwrap().downcast::<Invalid>().unwrap();
        assert_eq!([error.field, error.message], [field, message], "{body}");
    }
}

#[test]
fn nulls_whole_floats_and_fields_that_go_unused_are_accepted() {
    let body = json!({
        "messages": [{ "role": "user", "content": "Hi", "name": null, "tool_calls": 5 }],
        "n": 2.0,
        "stop": null,
        "tools": null,
        "max_completion_tokens": 1e30,
        "max_tokens": "overridden",
        "thinking": { "effort": "low", "budget_tokens": 7 },
        "reasoning_effort": false,
        "reasoning": "another server's",
        "prompt": 5,
        "unknown": [{}],
    });
    let (settings, effort) = read_chat(&body).unwrap();
    assert_eq!(settings.choices, 2);
    assert_eq!(settings.max_new, Some(usize::MAX));
    assert_eq!(settings.thinking_budget, Some(7));
    assert!(effort == Effort::Low);
}
