//! A made-up tokenizer of any size, in the release's files.

use anyhow::{Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value, json};

const CONTROL_IDS: usize = 256;
const CONTROL_NAMES: [&str; 6] =
    ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"];
const MEDIA_NAMES: [&str; 4] =
    ["<|media_begin|>", "<|media_content|>", "<|media_end|>", "<|media_pad|>"];
/// Their place among the control ids, as in the release.
const FIRST_MEDIA: usize = 18;
const PRINTABLE: usize = 95;

/// Each file's name and text. The tokens are all bytes, then printable pairs, triples and so on.
pub fn files(vocab_size: usize, sees: bool) -> Result<[(&'static str, String); 3]> {
    ensure!(
        vocab_size >= 256 + CONTROL_IDS,
        "vocab_size is {vocab_size}, too few for all bytes and the control tokens.\nSet it to 512 or more."
    );
    let ordinary = vocab_size - CONTROL_IDS;
    let bytes = (0..=u8::MAX).map(|byte| vec![byte]);
    let words = (2..).flat_map(|length| {
        let letter = |index: usize, place| b' ' + (index / PRINTABLE.pow(place) % PRINTABLE) as u8;
        (0..PRINTABLE.pow(length))
            .map(move |index| (0..length).rev().map(|place| letter(index, place)).collect())
    });
    let tokens = bytes.chain(words).take(ordinary).enumerate();
    let ranks = tokens.map(|(rank, token)| format!("{} {rank}\n", BASE64_STANDARD.encode(token)));
    let media = (ordinary + FIRST_MEDIA..).zip(MEDIA_NAMES).filter(|_| sees);
    let names = (ordinary..)
        .zip(CONTROL_NAMES)
        .chain(media)
        .map(|(id, name)| (id.to_string(), json!({ "content": name })));
    Ok([
        ("tiktoken.model", ranks.collect()),
        (
            "tokenizer_config.json",
            json!({ "added_tokens_decoder": names.collect::<Map<String, Value>>() }).to_string(),
        ),
        (
            "generation_config.json",
            json!({ "max_length": 1 << 20, "eos_token_id": ordinary + 2 }).to_string(),
        ),
    ])
}
