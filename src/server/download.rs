//! A file as a response, a piece at a time.

use std::fs::File;
use std::io::{self, Read, Seek};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use tokio::task::block_in_place;

use super::ApiError;

const PIECE_BYTES: u64 = 1 << 20;

pub fn download(file: io::Result<File>) -> Result<Response, ApiError> {
    let opened = file.and_then(|mut file| Ok((file.rewind()?, file.metadata()?.len(), file)));
    let ((), bytes, file) =
        opened.map_err(|error| ApiError::failure(format!("the file cannot be read: {error}.")))?;
    let pieces = std::iter::from_fn(move || {
        let mut piece = Vec::new();
        let read = block_in_place(|| (&file).take(PIECE_BYTES).read_to_end(&mut piece));
        read.map(|count| (count > 0).then_some(piece)).transpose()
    });
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, bytes.to_string()),
    ];
    Ok((headers, Body::from_stream(futures_util::stream::iter(pieces))).into_response())
}
