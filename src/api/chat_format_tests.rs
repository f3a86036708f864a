//! K3's chat format from end to end: OpenAI's requests to ids, and ids to OpenAI's replies.

use anyhow::Result;
use serde_json::{Value, json};

use super::openai::{self, finish_reason};
use crate::checkpoint::read_json;
use crate::compute::testing::shared;
use crate::engine::{Answer, End, Finish};
use crate::pictures::PictureReader;
use crate::pictures::fixtures::{places, seeing};
use crate::text::tests::chat::{CODEC, CONTEXT, spelled};
use crate::text::tests::{cases, parse, real_codec};
use crate::text::{Codec, Conversation, Effort, Invalid, Prompt};

fn conversation(request: &Value) -> Result<Conversation> {
    openai::conversation(request, Effort::Max)
}

fn render(request: Value) -> Prompt {
    CODEC.render(&conversation(&request).unwrap(), CONTEXT).unwrap()
}

#[test]
#[ignore = "needs ../shared"]
fn shared_chat_and_reply_goldens_pass() {
    let codec = real_codec();
    for case in cases("chat.jsonl") {
        let prompt = conversation(&case["request"])
            .and_then(|conversation| codec.render(&conversation, CONTEXT));
        match prompt {
            Ok(prompt) => assert_eq!(Value::from(prompt.ids), case["ids"], "{}", case["name"]),
            Err(error) => {
                assert!(case["error"] == true && error.is::<Invalid>(), "{}: {error}", case["name"])
            }
        }
    }
    for case in cases("replies.jsonl") {
        let ids: Vec<u32> = serde_json::from_value(case["ids"].clone()).unwrap();
        let (reasoning, content, calls) = parse(&codec, case["thinking"] == true, &ids);
        let finish = if ids.last().is_some_and(|&id| codec.vocabulary.is_stop(id)) {
            Finish::StopToken
        } else {
            Finish::MaxNew
        };
        let answer = Answer {
            calls,
            end: Some(End { finish, logits_sha256: [0; 32] }),
            ..Answer::default()
        };
        let calls = Value::from_iter(
            answer
                .calls
                .iter()
                .map(|call| json!({ "name": call.name, "arguments": call.arguments })),
        );
        let found = json!({ "reasoning_content": reasoning, "content": content, "tool_calls": calls, "finish_reason": finish_reason(&answer) });
        assert_eq!(found, case["expect"], "{}", case["name"]);
    }
}

#[test]
#[ignore = "needs ../shared"]
fn shared_prompts_with_pictures_give_the_golden_ids() {
    let model = seeing();
    // Without this file, the limits are the release's.
    std::fs::remove_file(model.path().join("preprocessor_config.json")).unwrap();
    let codec = Codec::new(
        real_codec().vocabulary,
        PictureReader::new(places(model.path()), None, 1 << 30),
    );
    let goldens: Value = read_json(&shared("conformance/vision/release.json")).unwrap();
    let codec = codec.unwrap();
    for case in goldens["prompts"].as_array().unwrap() {
        let prompt = codec.render(&conversation(&case["request"]).unwrap(), 1 << 20).unwrap();
        assert_eq!(Value::from(prompt.ids), case["ids"], "{}", case["name"]);
    }
}

#[test]
fn a_round_of_tool_calls_rclosers_in_call_order_with_its_boundaries() {
    let call = |id, arguments| json!({ "id": id, "function": { "name": format!("f{id}"), "arguments": arguments } });
    let prompt = render(json!({
        "reasoning_effort": "none",
        "tool_choice": "none",
        "messages": [
            { "role": "developer", "content": "Be brief." },
            { "role": "user", "name": "A \"&\" B", "content": [{ "type": "text", "text": "Go" }] },
            { "role": "assistant", "tool_calls": [call("a", r#"{"z": "x\ny", "n": 1e2}"#), call("b", "[")] },
            { "role": "tool", "tool_call_id": "b", "content": "second" },
            { "role": "tool", "tool_call_id": "a", "content": "first" },
        ],
    }));
    let parts = [
        r#"<message role="system">Be brief.</message>¶"#,
        r#"<message role="user" name="A &quot;&amp;&quot; B">Go</message>¶"#,
        "<message role=\"assistant\"><response></response><tools><call tool=\"fa\" index=\"1\">\
         <argument key=\"z\" type=\"string\">x\ny</argument><argument key=\"n\" type=\"number\">1e2</argument></call>\
         <call tool=\"fb\" index=\"2\"><json type=\"object\">[</json></call></tools></message>¶",
        r#"<message role="tool" tool="fa" index="1">first</message>¶<message role="tool" tool="fb" index="2">second</message>¶"#,
    ];
    let before = |boundary: usize| spelled(&prompt.ids[..prompt.boundaries[boundary]]);
    assert_eq!([0, 1, 2].map(before), [4, 1, 3].map(|count| parts[..count].concat()));
    assert!(
        spelled(&prompt.ids)
            .ends_with(r#"next message.</message>¶<message role="assistant"><response>"#)
    );
}
