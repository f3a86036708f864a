pub mod chat;
mod guides;
mod schemas;

use std::fs;
use std::sync::LazyLock;

use proptest::prelude::*;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::*;
use crate::checkpoint::fixtures::{changed, miniature, write};
use crate::checkpoint::hex;
use crate::compute::testing::{seeded, shared};

/// Bytes, all printable pairs and some triples; control ids start at 9744.
static MADE_UP: LazyLock<(Vocabulary, Tokenizer)> = LazyLock::new(|| {
    let model = write(changed(miniature(), serde_json::json!({ "vocab_size": 10_000 })), 1);
    let vocabulary = Vocabulary::load(model.path(), 10_000).unwrap();
    let tokenizer = Tokenizer::new(&vocabulary).unwrap();
    (vocabulary, tokenizer)
});

fn with_schema(schema: &Value) -> Conversation {
    Conversation { format: ResponseFormat::JsonSchema(schema.clone()), ..Conversation::default() }
}

fn with_tools(tools: Vec<Value>, tool_choice: ToolChoice) -> Conversation {
    Conversation { tools, tool_choice, ..Conversation::default() }
}

fn without_thinking(conversation: Conversation) -> Conversation {
    Conversation { effort: Effort::None, ..conversation }
}

fn made_up_codec(size: usize) -> Codec {
    let model = write(changed(miniature(), serde_json::json!({ "vocab_size": size })), 1);
    codec_of(model.path(), size)
}

pub fn real_codec() -> Codec {
    codec_of(&shared("k3"), 163_840)
}

pub fn codec_of(directory: &std::path::Path, size: usize) -> Codec {
    let vocabulary = Arc::new(Vocabulary::load(directory, size).unwrap());
    Codec::new(vocabulary, crate::pictures::fixtures::reader(directory)).unwrap()
}

/// Reasoning, content and calls, from ids that come one at a time.
pub fn parse(codec: &Codec, thinking: bool, ids: &[u32]) -> (String, String, Vec<Call>) {
    let mut parser = ReplyParser::new(&codec.vocabulary, thinking).unwrap();
    let mut parts = <(String, String, Vec<_>)>::default();
    for delta in Vec::from_iter(ids.iter().flat_map(|&id| parser.push(id)))
        .into_iter()
        .chain(parser.finish())
    {
        match delta {
            Delta::Reasoning(text) => parts.0 += &text,
            Delta::Content(text) => parts.1 += &text,
            Delta::Call(call) => parts.2.push(call),
        }
    }
    parts
}

fn decode(vocabulary: &Vocabulary, ids: &[u32]) -> String {
    let mut decoder = Decoder::default();
    ids.iter().map(|&id| decoder.push(vocabulary.bytes(id))).collect::<String>() + &decoder.finish()
}

pub fn cases(file: &str) -> Vec<Value> {
    let text = fs::read_to_string(shared(&format!("conformance/text/{file}"))).unwrap();
    let cases: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!cases.is_empty());
    cases
}

#[test]
#[ignore = "needs ../shared"]
fn shared_tokenizer_goldens_pass() {
    let vocabulary = Vocabulary::load(&shared("k3"), 163_840).unwrap();
    let tokenizer = Tokenizer::new(&vocabulary).unwrap();
    assert_eq!(
        Vec::from_iter((0..163_840).filter(|&id| vocabulary.is_stop(id))),
        [163_585, 163_586]
    );
    for case in cases("tokenize.jsonl") {
        let name = &case["name"];
        let text = case["text"].as_str().unwrap();
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(Value::from(ids.clone()), case["ids"], "{name}");
        assert_eq!(decode(&vocabulary, &ids), text, "{name}");
        let with_controls = Value::from(tokenizer.encode_with_controls(text).unwrap());
        assert_eq!(&with_controls, case.get("ids_special").unwrap_or(&case["ids"]), "{name}");
    }
    for case in cases("tokenize_long.jsonl") {
        let parts: Vec<(String, usize)> = serde_json::from_value(case["parts"].clone()).unwrap();
        let text: String = parts.iter().map(|(part, repeats)| part.repeat(*repeats)).collect();
        for ids in
            [tokenizer.encode(&text).unwrap(), tokenizer.encode_with_controls(&text).unwrap()]
        {
            assert_eq!(ids.len(), case["count"], "{}", case["name"]);
            assert_eq!(
                hex(&Sha256::digest(bytemuck::cast_slice(&ids))),
                case["sha256"],
                "{}",
                case["name"]
            );
        }
    }
}

#[test]
fn only_a_raw_prompt_turns_spellings_into_control_ids() {
    let (_, tokenizer) = &*MADE_UP;
    let text = "a<|open|>\n<|reserved_token_9999|>";
    assert_eq!(tokenizer.encode_with_controls(text).unwrap(), [97, 9747, 10, 9999]);
    assert!(tokenizer.encode(text).unwrap().iter().all(|&id| id < 9744));
}

#[test]
fn the_pair_with_the_lowest_rank_merges_first() {
    let pair = |a: u8, b: u8| 256 + u32::from(a - 32) * 95 + u32::from(b - 32);
    assert_eq!(MADE_UP.1.encode("cab").unwrap(), [99, pair(b'a', b'b')]);
    assert_eq!(MADE_UP.1.encode("aaa").unwrap(), [pair(b'a', b'a'), 97]);
}

#[test]
fn long_runs_and_long_texts_are_cut_by_characters() {
    let lengths =
        |text: &str| Vec::from_iter(cut::parts(text).iter().map(|part| part.chars().count()));
    assert_eq!(lengths(&"é".repeat(25_000)), [25_000]);
    assert_eq!(lengths(&format!("a {}", "é".repeat(50_001))), [25_002, 25_000, 1]);
    assert_eq!(lengths(&"ab ".repeat(140_000)), [400_000, 20_000]);
}

#[test]
fn a_damaged_vocabulary_is_refused_with_the_cause() {
    let model = write(miniature(), 1);
    let path = model.path().join("tiktoken.model");
    let clean = fs::read_to_string(&path).unwrap();
    let cases = [
        (clean.replacen("AA== 0\n", "", 1), "258 tokens"),
        (clean.replacen("AQ== 1", "AQ== 0", 1), "ranks repeat"),
        (clean.replacen("AQ== 1", "AA== 1", 1), "a token twice"),
        (clean.replacen("AQ== 1", "AQE= 1", 1), "lacks a token for some byte"),
        (clean.replacen("AQ== 1", "<html>", 1), "line 2"),
    ];
    for (text, expected) in cases {
        fs::write(&path, text).unwrap();
        let message = Vocabulary::load(model.path(), 515).err().unwrap().to_string();
        assert!(message.contains(expected) && message.contains("Restore"), "{message}");
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_text_comes_back_from_its_ids(text in "(?s)(.|[ a-c\n']){0,60}") {
        let (vocabulary, tokenizer) = &*MADE_UP;
        prop_assert_eq!(decode(vocabulary, &tokenizer.encode(&text).unwrap()), text);
    }

    #[test]
    fn streamed_text_equals_the_whole(tokens in prop::collection::vec(prop::collection::vec(0x70..=0xf8u8, 0..4), 0..30)) {
        let mut decoder = Decoder::default();
        let streamed = tokens.iter().map(|token| decoder.push(token)).collect::<String>() + &decoder.finish();
        prop_assert_eq!(streamed, String::from_utf8_lossy(&tokens.concat()).into_owned());
    }
}
