//! The request that creates a batch.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::api::Kind;
use crate::api::json::{IfObject, Json, read};
use crate::text::invalid;

const LARGEST_METADATA_BYTES: usize = 16 << 10;

pub struct NewBatch {
    /// As the client spelled it, with or without `/v1`.
    pub endpoint: String,
    pub input_file_id: String,
    pub metadata: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    endpoint: Json,
    input_file_id: Json,
    metadata: Value,
}

impl NewBatch {
    pub fn read(body: &Value) -> Result<Self> {
        let IfObject(Fields { endpoint, input_file_id, metadata }) = read(body)?;
        let Some(endpoint) = endpoint.as_str().filter(|url| Kind::of_batch_url(url).is_some())
        else {
            return Err(invalid("endpoint", format!("must be {}.", Kind::BATCH_URLS)));
        };
        let Json::String(input_file_id) = input_file_id else {
            let message = "is missing. Upload the file to /v1/files first.";
            return Err(invalid("input_file_id", message));
        };
        let is_small = metadata.is_object() && metadata.to_string().len() <= LARGEST_METADATA_BYTES;
        ensure!(
            metadata.is_null() || is_small,
            invalid("metadata", "must be an object of at most 16 KiB.")
        );
        Ok(Self { endpoint: endpoint.into(), input_file_id, metadata })
    }
}
