//! Stored responses. Each keeps only its own input and output, and names the one before it.

use std::collections::HashSet;
use std::io::{self, ErrorKind};

use anyhow::{Result, ensure};
use axum::extract::{Path, State};
use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{ApiError, Shared, Shelf, json_response};
use crate::api::responses::{as_items, response_id_of};
use crate::text::{Invalid, invalid};

const VERSION: u64 = 1;
const PREVIOUS: &str = "previous_response_id";
const NOT_STORED: &str = "It may have been deleted, or sent with `store` false, or the server may keep none: see --states.";

#[derive(Deserialize, Serialize)]
struct Record {
    millrace_response: u64,
    input: Vec<Value>,
    response: Value,
}

/// What a request adds to its response once that has ended.
#[derive(Default)]
pub struct Unstored {
    previous: Value,
    /// `None` if the response is not to be stored.
    input: Option<Vec<Value>>,
}

/// Without a shelf, nothing is stored.
pub struct Responses(Option<Shelf>);

fn output_of(mut response: Value) -> Vec<Value> {
    serde_json::from_value(response["output"].take()).unwrap_or_default()
}

impl Responses {
    pub fn new(shelf: Option<Shelf>) -> Self {
        Self(shelf)
    }

    fn shelf(&self) -> io::Result<&Shelf> {
        self.0.as_ref().ok_or(ErrorKind::NotFound.into())
    }

    fn get(&self, id: &str) -> io::Result<Record> {
        let record: Record = serde_json::from_slice(&self.shelf()?.get(id)?)?;
        let is_known = record.millrace_response == VERSION;
        is_known.then_some(record).ok_or_else(|| io::Error::other("it is from a later millrace"))
    }

    fn needed(&self, id: &str, field: &str) -> Result<Record> {
        self.get(id).map_err(|error| {
            let cause = match error.kind() {
                ErrorKind::NotFound => format!("is not stored.\n{NOT_STORED}"),
                _ => format!("cannot be read: {error}."),
            };
            invalid(
                field,
                format!("needs a response that {cause} Send the whole conversation in `input`."),
            )
        })
    }

    /// Calls `read` on the request with all its earlier items in `input`.
    pub fn read<T>(
        &self,
        mut body: Value,
        read: impl FnOnce(&Value) -> Result<T>,
    ) -> Result<(T, Unstored)> {
        ensure!(body.is_object(), invalid("body", "must be a JSON object."));
        ensure!(
            body["store"].is_null() || body["store"].is_boolean(),
            invalid("store", "must be true or false.")
        );
        let previous = body[PREVIOUS].take();
        let mut input = as_items(&body["input"].take())?;
        for (index, item) in input.iter_mut().enumerate() {
            self.resolve(item, &format!("input[{index}].id"))?;
        }
        let mut items = self.history(&previous)?;
        let earlier = items.len();
        let kept = (self.0.is_some() && body["store"] != false).then(|| input.clone());
        items.extend(input);
        body["input"] = items.into();
        let outcome = read(&body).map_err(|error| count_from_own_input(error, earlier))?;
        Ok((outcome, Unstored { previous, input: kept }))
    }

    /// Replaces a reference with the item of output that it names.
    fn resolve(&self, item: &mut Value, field: &str) -> Result<()> {
        let is_bare_id = item["type"].is_null() && item["role"].is_null() && item["id"].is_string();
        if item["type"] == "item_reference" || is_bare_id {
            let id = item["id"].as_str().and_then(response_id_of).unwrap_or_default();
            let found = output_of(self.needed(&id, field)?.response)
                .into_iter()
                .find(|it| it["id"] == item["id"]);
            *item = found.ok_or_else(|| invalid(field, "names no item of its response."))?;
        }
        Ok(())
    }

    fn history(&self, last: &Value) -> Result<Vec<Value>> {
        ensure!(last.is_null() || last.is_string(), invalid(PREVIOUS, "must be a string."));
        let mut turns = Vec::new();
        let mut seen = HashSet::new();
        let mut next = last.as_str().map(str::to_owned);
        while let Some(id) = next.filter(|id| seen.insert(id.clone())) {
            let Record { input, response, .. } = self.needed(&id, PREVIOUS)?;
            next = response[PREVIOUS].as_str().map(str::to_owned);
            turns.extend([output_of(response), input]);
        }
        Ok(turns.into_iter().rev().flatten().collect())
    }

    /// The answer has taken minutes, so it is given even if it cannot be stored. Its `store` tells which.
    pub fn store(&self, Unstored { previous, input }: Unstored, response: &mut Value) {
        response[PREVIOUS] = previous;
        let Some((shelf, input)) = self.0.as_ref().zip(input) else { return };
        response["store"] = true.into();
        let record = Record { millrace_response: VERSION, input, response: response.clone() };
        let bytes = serde_json::to_vec(&record).expect("JSON has only strings as keys");
        shelf.make_room(bytes.len());
        if let Err(error) = shelf.put(response["id"].as_str().unwrap_or_default(), &bytes) {
            tracing::warn!("cannot store a response: {error}; make room in MILLRACE_HOME");
            response["store"] = false.into();
        }
    }
}

fn count_from_own_input(mut error: anyhow::Error, earlier: usize) -> anyhow::Error {
    if let Some(Invalid { field, .. }) = error.downcast_mut()
        && let Some((index, rest)) = field.strip_prefix("input[").and_then(|it| it.split_once(']'))
        && let Ok(index) = index.parse::<usize>()
    {
        *field = index
            .checked_sub(earlier)
            .map_or_else(|| PREVIOUS.into(), |own| format!("input[{own}]{rest}"));
    }
    error
}

fn refusal(error: io::Error) -> ApiError {
    match error.kind() {
        ErrorKind::NotFound => {
            ApiError::not_found(format!("there is no response with that id. {NOT_STORED}"))
        }
        _ => ApiError::failure(format!("that response's file cannot be used: {error}.")),
    }
}

pub async fn show(State(server): Shared, Path(id): Path<String>) -> Result<Response, ApiError> {
    Ok(json_response(&block_in_place(|| server.responses.get(&id)).map_err(refusal)?.response))
}

pub async fn delete(State(server): Shared, Path(id): Path<String>) -> Result<Response, ApiError> {
    server.responses.shelf().and_then(|shelf| shelf.remove(&id)).map_err(refusal)?;
    Ok(json_response(&json!({ "id": id, "object": "response", "deleted": true })))
}
