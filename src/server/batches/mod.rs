//! OpenAI's Batch API: `/v1/files` and `/v1/batches`.

mod files;
mod records;
mod runner;
mod store;

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::Router;
use axum::extract::{DefaultBodyLimit, Path, Request, State};
use axum::http::Uri;
use axum::response::Response;
use axum::routing::{get, post};
use serde_json::json;

use super::{ApiError, Server, Shared, json_response, unix_time};
use crate::api::openai::NewBatch;
use crate::jobs::Basis;
use records::{BatchRecord, FileRecord, Record, Transition};
pub(super) use runner::start;
use store::{Store, fresh_id};

pub struct Batches {
    store: Store,
    basis: Basis,
    /// The memory for the lines in flight.
    own_bytes: usize,
    /// Whether a batch has been made or cancelled since the runner last looked.
    has_changes: AtomicBool,
}

impl Batches {
    /// Files and batches go in the first of `directories` that exists or can be made.
    pub fn new(directories: Vec<PathBuf>, basis: Basis, own_bytes: usize) -> Self {
        Self {
            store: Store::new(directories),
            basis,
            own_bytes,
            has_changes: AtomicBool::new(true),
        }
    }

    fn find<R: Record>(&self, id: &str) -> Result<R, ApiError> {
        self.store.get(id).ok_or_else(|| {
            let message =
                format!("there is no {} with that id. List them to see which there are.", R::NOUN);
            ApiError::not_found(message)
        })
    }
}

pub(super) fn routes() -> Router<Arc<Server>> {
    let upload_limit = DefaultBodyLimit::max(files::LARGEST_BYTES);
    Router::new()
        .route("/files", get(list::<FileRecord>).post(files::upload).layer(upload_limit))
        .route("/files/{id}", get(show::<FileRecord>).delete(files::delete))
        .route("/files/{id}/content", get(files::content))
        .route("/batches", get(list::<BatchRecord>).post(create))
        .route("/batches/{id}", get(show::<BatchRecord>))
        .route("/batches/{id}/cancel", post(cancel))
}

/// One page of records: the newest first, unless the query has `order=asc`.
async fn list<R: Record>(State(server): Shared, uri: Uri) -> Response {
    let pairs = uri.query().unwrap_or_default().split('&');
    let query: HashMap<_, _> = pairs.filter_map(|pair| pair.split_once('=')).collect();
    let is_ascending = query.get("order") == Some(&"asc");
    let mut records = server.batches.store.list::<R>();
    if let Some(&purpose) = query.get("purpose") {
        records.retain(|record| record.purpose() == Some(purpose));
    }
    if let Some(&after) = query.get("after") {
        records
            .retain(|record| if is_ascending { record.id() > after } else { record.id() < after });
    }
    if !is_ascending {
        records.reverse();
    }
    let limit = query.get("limit").and_then(|limit| limit.parse().ok());
    let limit = limit.unwrap_or(R::USUAL_PAGE).max(1);
    let has_more = records.len() > limit;
    records.truncate(limit);
    json_response(&json!({
        "object": "list",
        "data": records,
        "first_id": records.first().map(R::id),
        "last_id": records.last().map(R::id),
        "has_more": has_more,
    }))
}

async fn show<R: Record>(
    State(server): Shared,
    Path(id): Path<String>,
) -> Result<Response, ApiError> {
    Ok(json_response(&server.batches.find::<R>(&id)?))
}

async fn create(State(server): Shared, request: Request) -> Result<Response, ApiError> {
    let body = server.bodies.receive(request).await?;
    let request = server.with_body(body, |_, body| NewBatch::read(&body)).await?;
    let batch = BatchRecord::new(fresh_id::<BatchRecord>(), request, unix_time());
    let batches = &server.batches;
    batches.find::<FileRecord>(&batch.input_file_id)?;
    // The batch gets a link of its own, so that the file may be deleted while the batch runs.
    let upload = batches.store.path(&batch.input_file_id, "content");
    let input = batches.store.path(&batch.id, "input");
    if fs::hard_link(&upload, &input).is_err() {
        fs::copy(&upload, &input).map_err(ApiError::cannot_store)?;
    }
    batches.store.put(&batch).map_err(ApiError::cannot_store)?;
    batches.has_changes.store(true, Ordering::Relaxed);
    Ok(json_response(&batch))
}

async fn cancel(State(server): Shared, Path(id): Path<String>) -> Result<Response, ApiError> {
    server.batches.find::<BatchRecord>(&id)?;
    let batch =
        server.batches.store.apply(&id, Transition::Cancel).map_err(ApiError::cannot_store)?;
    server.batches.has_changes.store(true, Ordering::Relaxed);
    Ok(json_response(&batch))
}
