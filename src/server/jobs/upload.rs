//! A new job's files.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use axum::extract::multipart::{MultipartError, MultipartRejection};
use axum::extract::{Multipart, State};
use axum::http::StatusCode;
use axum::response::Response;
use tokio::task::block_in_place;

use super::record::{Record, VERSION};
use super::{FILES, write_record};
use crate::documents::folder;
use crate::engine::fresh_seed;
use crate::os::{create_private_dir, sync_directory_of, sync_file};
use crate::server::{ApiError, Shared, json_response, unix_milliseconds, unix_time};

pub const LARGEST_BYTES: usize = 4_000_000_000;
pub const UNFINISHED_PREFIX: &str = ".upload-";
const MOST_FILES: usize = 20_000;
const LONGEST_NAME_BYTES: usize = 200;

fn broken(error: MultipartError) -> ApiError {
    match error.status() {
        StatusCode::PAYLOAD_TOO_LARGE => ApiError::new(
            error.status(),
            "request_too_large",
            "the files are past the limit of 4 GB. Make several jobs.",
        ),
        _ => ApiError::refused("the upload has stopped before its end. Send it again."),
    }
}

/// A name is one plain component. It keeps its end, which tells a table's format, and gets a number if it is taken.
fn create_file(folder: &Path, given: &str) -> io::Result<File> {
    let name = given.rsplit(['/', '\\']).next().unwrap_or_default().replace(char::is_control, " ");
    let name = &name[name.ceil_char_boundary(name.len().saturating_sub(LONGEST_NAME_BYTES))..];
    let name = if name.trim_matches('.').is_empty() { "file" } else { name };
    let (stem, extension) = name.split_at(name.rfind('.').unwrap_or(name.len()));
    let names = [name.to_owned()]
        .into_iter()
        .chain((2..).map(|number| format!("{stem} ({number}){extension}")));
    let mut attempts = names.map(|name| File::create_new(folder.join(name)));
    attempts
        .find(|it| !it.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists))
        .expect("the names never end")
}

pub async fn upload(
    State(server): Shared,
    form: Result<Multipart, MultipartRejection>,
) -> Result<Response, ApiError> {
    let mut form = form.map_err(|_| {
        ApiError::refused("the body must be multipart/form-data, with a part for each file.")
    })?;
    let jobs = &server.jobs;
    let begin = || {
        let home = jobs
            .directory
            .as_ref()
            .ok_or_else(|| io::Error::other("there is no home directory; set MILLRACE_HOME"))?;
        create_private_dir(home)?;
        let unfinished = tempfile::Builder::new().prefix(UNFINISHED_PREFIX).tempdir_in(home)?;
        create_private_dir(&unfinished.path().join(FILES))?;
        Ok(unfinished)
    };
    let unfinished = begin().map_err(ApiError::cannot_store)?;
    let folder = unfinished.path().join(FILES);
    let mut count = 0;
    while let Some(mut field) = form.next_field().await.map_err(broken)? {
        let Some(name) = field.file_name() else { continue };
        count += 1;
        if count > MOST_FILES {
            return Err(ApiError::refused(format!(
                "a job may have {MOST_FILES} files. Make several jobs."
            )));
        }
        let mut file = create_file(&folder, name).map_err(ApiError::cannot_store)?;
        while let Some(piece) = field.chunk().await.map_err(broken)? {
            block_in_place(|| file.write_all(&piece)).map_err(ApiError::cannot_store)?;
        }
        block_in_place(|| sync_file(&file)).map_err(ApiError::cannot_store)?;
    }
    let files = folder::list(&[folder]).unwrap_or_default();
    let first = files.first().ok_or_else(|| {
        ApiError::refused(
            "there are no files but hidden ones. Choose a spreadsheet or some documents.",
        )
    })?;
    let record = Record {
        millrace_job: VERSION,
        id: format!("{:012x}{:08x}", unix_milliseconds(), fresh_seed() as u32),
        name: first.file_name().unwrap_or_default().to_string_lossy().into(),
        files: files.len(),
        created: unix_time(),
        ..Record::default()
    };
    let keep = || {
        sync_directory_of(first);
        write_record(unfinished.path().into(), &record)?;
        fs::rename(unfinished.path(), jobs.path(&record.id))?;
        sync_directory_of(&jobs.path(&record.id));
        Ok(())
    };
    block_in_place(keep).map_err(ApiError::cannot_store)?;
    jobs.records().insert(record.id.clone(), record.clone());
    Ok(json_response(&jobs.shown(&record)))
}
