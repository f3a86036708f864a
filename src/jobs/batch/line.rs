//! One line of a batch file, and its line of output. Nothing in the output depends on the run.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::api::{Asked, Head, Intake, Kind, Style};
use crate::checkpoint::hex;
use crate::documents::input::Line;
use crate::engine::Reply;
use crate::jobs::cache::{Key, Keys};
use crate::text::json::mend_surrogates;
use crate::text::{JsonSize, TooLong};

/// The fields around a line's body, read without building the body.
pub struct Envelope {
    pub custom_id: String,
    pub kind: Option<Kind>,
    /// The body's limit on the reply, if that is a plain number.
    pub max_tokens: Option<usize>,
}

impl Envelope {
    pub fn read(text: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Fields<'a> {
            #[serde(borrow)]
            custom_id: &'a RawValue,
            url: Option<&'a RawValue>,
            body: Option<&'a RawValue>,
        }
        #[derive(Deserialize)]
        struct Limits {
            max_completion_tokens: Option<usize>,
            max_tokens: Option<usize>,
            max_output_tokens: Option<usize>,
        }
        let string = |raw: &RawValue| serde_json::from_str::<String>(raw.get()).ok();
        let text = mend_surrogates(text);
        let fields: Fields = serde_json::from_str(&text).ok()?;
        let url = fields.url.and_then(string);
        let limits = fields.body.and_then(|body| serde_json::from_str::<Limits>(body.get()).ok());
        Some(Self {
            max_tokens: limits
                .and_then(|it| it.max_completion_tokens.or(it.max_tokens).or(it.max_output_tokens)),
            custom_id: string(fields.custom_id)?,
            kind: url.as_deref().and_then(Kind::of_batch_url),
        })
    }
}

/// What names a line in the output.
pub struct Name {
    number: usize,
    custom_id: Value,
    /// The hash of the line's JSON, however that was spaced or saved.
    digest: [u8; 32],
}

impl Name {
    fn output(&self, response: Value, error: Value) -> Value {
        json!({ "id": format!("batch_req_{}", hex(&self.digest[..12])), "custom_id": self.custom_id, "response": response, "error": error })
    }

    pub fn failure(&self, code: &str, cause: &str) -> Value {
        let message = format!("line {}: {}", self.number, cause.replace('\n', " "));
        self.output(Value::Null, json!({ "code": code, "message": message, "line": self.number }))
    }

    /// The line's output, given the output of one whose request is equal. They differ only in their ids,
    /// all of which are made from the digest. `None` if `other` is no such output.
    pub fn success_like(&self, other: &str) -> Option<Value> {
        let other: Value = serde_json::from_str(other).ok()?;
        let other_id = other["id"].as_str()?.strip_prefix("batch_req_")?;
        let response = other["response"].to_string().replace(other_id, &hex(&self.digest[..12]));
        Some(self.output(serde_json::from_str(&response).ok()?, Value::Null))
    }

    pub fn success(&self, style: &dyn Style, model: &str, replies: &[Reply]) -> Value {
        let id = hex(&self.digest[..12]);
        let mut body =
            style.whole(&Head { id: id.clone(), created: 0, model: model.into() }, replies);
        forget_the_run(&mut body["usage"]);
        self.output(
            json!({ "status_code": 200, "request_id": format!("req_{id}"), "body": body }),
            Value::Null,
        )
    }
}

/// Takes out the counts of cached tokens and drafts. A response must have the first, so there it is 0.
fn forget_the_run(usage: &mut Value) {
    if let Some(details) = usage.get_mut("completion_tokens_details") {
        *details = json!({ "reasoning_tokens": details["reasoning_tokens"] });
    }
    if let Some(details) = usage.get_mut("input_tokens_details") {
        details["cached_tokens"] = 0.into();
    }
    if let Some(usage) = usage.as_object_mut() {
        usage.shift_remove("prompt_tokens_details");
    }
}

/// Fails a line that would take more than `memory_bytes` to parse, with its output.
pub fn check_size((number, text): &Line, memory_bytes: usize) -> Result<(), Value> {
    let Ok(text) = text else { return Ok(()) };
    JsonSize::of(text).check(memory_bytes).map_err(|cause| {
        let name = Name {
            number: *number,
            custom_id: Envelope::read(text).map(|envelope| envelope.custom_id).into(),
            digest: Sha256::new_with_prefix(format!("{number} "))
                .chain_update(text)
                .finalize()
                .into(),
        };
        name.failure("context_length_exceeded", &cause)
    })
}

/// A sound line, whose body is not checked yet.
pub struct Request {
    pub name: Name,
    /// The same for all lines that must get the same reply.
    pub key: Key,
    kind: Kind,
    body: Value,
}

/// The request, or the line's output if it is bad. `is_repeat` says that an earlier line has its
/// `custom_id`, and `only` is the one kind allowed, if there is one.
pub fn read(
    keys: &Keys,
    (number, text): Line,
    is_repeat: bool,
    only: Option<Kind>,
) -> Result<Request, Value> {
    let parse = |text: String| {
        serde_json::from_str::<Value>(&mend_surrogates(&text)).map_err(|error| {
            let cause = error.to_string().replace(" at line 1 column", " at column");
            format!(
                "it is not valid JSON: {cause}.\nWrite each request as one JSON object on one line."
            )
        })
    };
    let parsed = text.and_then(parse);
    let line = parsed.as_ref().unwrap_or(&Value::Null);
    // Bad lines may be alike, so their number tells them apart.
    let place = if line["custom_id"].is_string() && !is_repeat { 0 } else { number };
    let name = Name {
        number,
        custom_id: line["custom_id"].clone(),
        digest: Sha256::digest(format!("{place} {line}")).into(),
    };
    let mut line = parsed.map_err(|cause| name.failure("invalid_json_line", &cause))?;
    let kind = line["url"].as_str().and_then(Kind::of_batch_url);
    let checks = [
        (
            line["custom_id"].is_string(),
            "missing_required_parameter",
            "`custom_id` is missing or not a string.",
        ),
        (!is_repeat, "duplicate_custom_id", "an earlier line has the same `custom_id`."),
        (
            line["method"].is_null()
                || line["method"]
                    .as_str()
                    .is_some_and(|method| method.eq_ignore_ascii_case("POST")),
            "invalid_method",
            "`method` must be POST.",
        ),
        (
            only.is_none() || only == kind,
            "mismatched_endpoint",
            "`url` is not the batch's `endpoint`.",
        ),
        (
            line["body"].is_object(),
            "missing_required_parameter",
            "`body` is missing or not an object.",
        ),
    ];
    if let Some((_, code, cause)) = checks.into_iter().find(|(holds, ..)| !holds) {
        return Err(name.failure(code, cause));
    }
    let kind = kind.ok_or_else(|| {
        name.failure("invalid_url", &format!("`url` must be {}.", Kind::BATCH_URLS))
    })?;
    let mut body = line["body"].take();
    let is_greedy = body["temperature"].is_null() || body["temperature"].as_f64() == Some(0.0);
    if body["seed"].is_null() && !is_greedy {
        body["seed"] = (bytemuck::pod_read_unaligned::<u64>(&name.digest[24..]) >> 11).into();
    }
    // Caches know the first two kinds by these words.
    let word = match kind {
        Kind::Chat => "true",
        Kind::Completion => "false",
        Kind::Response | Kind::Message => "response",
    };
    let key = keys.of(&format!("{word} {body}"));
    Ok(Request { name, key, kind, body })
}

impl Request {
    /// The line's output if it is bad. `context` is what memory allows.
    pub fn ask(&self, intake: &Intake, context: usize) -> Result<Asked, Value> {
        let too_long = |cause: &str| self.name.failure("context_length_exceeded", cause);
        match intake.read(self.kind, &self.body) {
            Ok(asked) if asked.requests.iter().all(|(it, _)| it.prompt.ids.len() <= context) => {
                Ok(asked)
            }
            Ok(_) => Err(too_long(
                "the prompt does not fit in this machine's memory. Shorten it, or raise --memory.",
            )),
            Err(error) if error.is::<TooLong>() => Err(too_long(&error.to_string())),
            Err(error) => Err(self.name.failure("invalid_request", &format!("{error:#}"))),
        }
    }
}
