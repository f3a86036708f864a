//! Request bodies, taken in within a fixed amount of memory however many come at once.
//! Each is measured as it arrives, and its padding is dropped.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures_util::StreamExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::ApiError;
use crate::os::system::show_bytes;
use crate::text::JsonSize;
use crate::text::json::mend_surrogates;

const DEEPEST: usize = 64;
const SILENCE: Duration = Duration::from_secs(30);
/// Many clients hear no answer until they have sent everything. So a refused body is read on for up
/// to `LONGEST_DRAIN`, unless it pauses for `DRAIN_SILENCE`.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);
const DRAIN_SILENCE: Duration = Duration::from_millis(300);

pub struct Bodies {
    largest_bytes: u64,
    memory_bytes: usize,
    /// A permit for each byte.
    memory: Arc<Semaphore>,
}

pub struct Body {
    text: Vec<u8>,
    _memory: Option<OwnedSemaphorePermit>,
}

impl Body {
    pub fn is_empty(&self) -> bool {
        self.text.is_empty()
    }

    /// The parsed value's memory stays reserved until the body is dropped.
    pub fn parse(&self) -> Result<Value, ApiError> {
        let refuse = |cause: &str| {
            let message = format!("the body is not valid JSON in UTF-8: {cause}.");
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message)
        };
        let text =
            str::from_utf8(&self.text).map_err(|_| refuse("it has bytes of another encoding"))?;
        let text = mend_surrogates(text.trim_start_matches('\u{feff}'));
        serde_json::from_str(&text).map_err(|error| {
            // The padding is gone, and with it the meaning of a line and a column.
            refuse(error.to_string().split(" at line ").next().unwrap_or_default())
        })
    }
}

#[derive(Default)]
struct Scanner {
    text: Vec<u8>,
    size: JsonSize,
}

impl Scanner {
    fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.size.count(byte) {
                self.text.push(byte);
            }
        }
    }
}

impl Bodies {
    pub fn new(largest_bytes: u64, memory_bytes: usize) -> Self {
        Self { largest_bytes, memory_bytes, memory: Arc::new(Semaphore::new(memory_bytes)) }
    }

    pub async fn receive(&self, request: Request) -> Result<Body, ApiError> {
        let too_large = || {
            let message = format!(
                "the body is past the limit of {}. Send less, or raise --max-request-bytes.",
                show_bytes(self.largest_bytes)
            );
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
        };
        let stated = request
            .headers()
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
        let mut refusal = stated.filter(|&bytes| bytes > self.largest_bytes).map(|_| too_large());
        if let Some(refusal) = refusal.take_if(|_| request.headers().contains_key(header::EXPECT)) {
            return Err(refusal);
        }
        let mut chunks = request.into_body().into_data_stream();
        let mut scanner = Scanner::default();
        let mut memory = None;
        let mut received = 0;
        while refusal.is_none() {
            let chunk = match timeout(SILENCE, chunks.next()).await {
                Ok(None) => return Ok(Body { text: scanner.text, _memory: memory }),
                Ok(Some(Ok(chunk))) => chunk,
                _ => {
                    return Err(ApiError::new(
                        StatusCode::REQUEST_TIMEOUT,
                        "incomplete_body",
                        "the body stopped before its end. Send it again.",
                    ));
                }
            };
            received += chunk.len() as u64;
            scanner.push(&chunk);
            refusal = if received > self.largest_bytes {
                Some(too_large())
            } else {
                self.reserve(&scanner, &mut memory).err()
            };
        }
        drop(scanner);
        drop(memory);
        let drain = async {
            while let Ok(Some(Ok(chunk))) = timeout(DRAIN_SILENCE, chunks.next()).await {
                received += chunk.len() as u64;
            }
        };
        let _ = timeout(LONGEST_DRAIN, drain).await;
        Err(refusal.filter(|_| received <= self.largest_bytes).unwrap_or_else(too_large))
    }

    /// Reserves memory for the body so far. A reservation never waits, since two half-read bodies
    /// could wait for each other.
    fn reserve(
        &self,
        scanner: &Scanner,
        held: &mut Option<OwnedSemaphorePermit>,
    ) -> Result<(), ApiError> {
        let refuse =
            |code, message: String| Err(ApiError::new(StatusCode::BAD_REQUEST, code, message));
        if scanner.size.deepest > DEEPEST {
            return refuse(
                "invalid_json",
                format!("the JSON is nested past the limit of {DEEPEST} levels. Flatten it."),
            );
        }
        if let Err(cause) = scanner.size.check(self.memory_bytes) {
            return refuse("context_length_exceeded", cause);
        }
        let more = scanner.size.memory_bytes()
            - held.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        let permit = Arc::clone(&self.memory).try_acquire_many_owned(more as u32);
        let permit = permit.map_err(|_| {
            ApiError::busy("too many large requests are arriving at once. Try again.")
        })?;
        match held {
            Some(held) => held.merge(permit),
            None => *held = Some(permit),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::compute::testing::seeded;

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn dropping_the_padding_changes_no_meaning(text in r#"\[(1| |  |\n|,|\[|\]|"|\\|\\"|" a  b"){0,12}\]"#, cut in 0..3usize) {
            let mut scanner = Scanner::default();
            for chunk in text.as_bytes().chunks(cut + 1) {
                scanner.push(chunk);
            }
            prop_assert_eq!(serde_json::from_slice::<Value>(&scanner.text).ok(), serde_json::from_str::<Value>(&text).ok());
        }
    }
}
