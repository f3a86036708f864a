//! Files in and out, a piece at a time.

use std::fs::{self, File};
use std::io::Write;

use axum::extract::multipart::MultipartRejection;
use axum::extract::{Multipart, Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::json;
use tokio::task::block_in_place;

use super::records::FileRecord;
use super::store::fresh_id;
use crate::os::{new_part, remove_abandoned_parts, sync_file};
use crate::server::download::download;
use crate::server::{ApiError, Shared, json_response};
use crate::text::invalid;

/// OpenAI's limit on an upload.
pub const LARGEST_BYTES: usize = 200 << 20;

pub async fn upload(
    State(server): Shared,
    form: Result<Multipart, MultipartRejection>,
) -> Result<Response, ApiError> {
    let refuse = |field: &str, cause: &str| ApiError::invalid_request(invalid(field, cause));
    let broken = |error: axum::extract::multipart::MultipartError| match error.status() {
        StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
            error.status(),
            "request_too_large",
            "the file is past the limit of 200 MiB. Split it.",
        ),
        _ => refuse("body", "is not a complete form. Send it again."),
    };
    let mut form = form
        .map_err(|_| refuse("body", "must be multipart/form-data, with `file` and `purpose`."))?;
    let store = &server.batches.store;
    let mut received = None;
    let mut purpose = Vec::<u8>::new();
    while let Some(mut field) = form.next_field().await.map_err(broken)? {
        if field.name() == Some("file") {
            let directory = store.writable().map_err(ApiError::cannot_store)?;
            remove_abandoned_parts(directory);
            let mut part = new_part(directory).map_err(ApiError::cannot_store)?;
            while let Some(piece) = field.chunk().await.map_err(broken)? {
                block_in_place(|| part.write_all(&piece)).map_err(ApiError::cannot_store)?;
            }
            let name = field.file_name().unwrap_or("input.jsonl");
            received = Some((part, String::from_iter(name.chars().take(255))));
        } else if field.name() == Some("purpose") {
            while let Some(piece) = field.chunk().await.map_err(broken)? {
                purpose.extend(piece.iter().take(16_usize.saturating_sub(purpose.len())));
            }
        }
    }
    let (part, name) = received.ok_or_else(|| refuse("file", "is missing."))?;
    if purpose != b"batch" {
        return Err(refuse("purpose", "must be \"batch\"."));
    }
    let id = fresh_id::<FileRecord>();
    let keep = || {
        sync_file(part.as_file())?;
        part.persist(store.path(&id, "content"))?;
        store.put_file(&id, &name, "batch")
    };
    Ok(json_response(&block_in_place(keep).map_err(ApiError::cannot_store)?))
}

pub async fn content(State(server): Shared, Path(id): Path<String>) -> Result<Response, ApiError> {
    server.batches.find::<FileRecord>(&id)?;
    download(File::open(server.batches.store.path(&id, "content")))
}

pub async fn delete(State(server): Shared, Path(id): Path<String>) -> Result<Response, ApiError> {
    server.batches.find::<FileRecord>(&id)?;
    let _ = fs::remove_file(server.batches.store.path(&id, "content"));
    fs::remove_file(server.batches.store.path(&id, "json")).map_err(ApiError::cannot_store)?;
    Ok(json_response(&json!({ "id": id, "object": "file", "deleted": true })))
}
