//! The jobs that the page runs: `classify` and `extract` on uploaded files, each job in a directory of its own.

mod record;
mod routes;
mod runner;
mod upload;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use serde_json::{Value, json};

use super::{ApiError, Server};
use crate::documents::folder;
use crate::jobs::review::Review;
use crate::jobs::{Basis, Tabular};
use crate::os::write_durably;
use record::{Record, VERSION};
pub(super) use routes::routes;
pub(super) use runner::start;

const RECORD: &str = "job.json";
const FILES: &str = "files";
/// The commands' messages name flags, for which the page has fields.
const FIELD_NAMES: [(&str, &str); 12] = [
    (
        ", choose another --output, or add --restart to discard the work",
        ", or cancel the job and take the rows that are done",
    ),
    ("Give --sheet one of", "Choose one of"),
    ("with --sheet", "under Sheet"),
    ("add --header-line N or --no-header", "set the header line"),
    ("--header-line", "the header line"),
    ("--no-header", "0 as the header line"),
    ("Give --column", "Choose as a column"),
    ("such as --labels", "such as"),
    ("--labels has", "the list has"),
    ("--fields has", "the list has"),
    ("--instructions", "the instructions"),
    ("Run the same command again", "Resume the job"),
];

/// How the running job is getting on.
#[derive(Clone)]
struct Active {
    id: String,
    done: usize,
    share: f64,
    seconds_left: Option<f64>,
}

pub struct Jobs {
    /// Absent if there is no home directory.
    directory: Option<PathBuf>,
    basis: Basis,
    /// The memory for the rows in flight.
    own_bytes: usize,
    /// The oldest first. Each is as it is on disk.
    records: Mutex<BTreeMap<String, Record>>,
    active: Mutex<Option<Active>>,
    correcting: Mutex<()>,
}

impl Jobs {
    pub fn new(directory: Option<PathBuf>, basis: Basis, own_bytes: usize) -> Self {
        let mut records = BTreeMap::new();
        for entry in directory.iter().flat_map(fs::read_dir).flatten().flatten() {
            let id = entry.file_name().to_string_lossy().into_owned();
            let text = fs::read(entry.path().join(RECORD)).unwrap_or_default();
            match serde_json::from_slice::<Record>(&text)
                .ok()
                .filter(|it| it.millrace_job == VERSION && it.id == id)
            {
                Some(record) => drop(records.insert(id, record)),
                None if id.starts_with(upload::UNFINISHED_PREFIX) => {
                    drop(fs::remove_dir_all(entry.path()))
                }
                None if id.starts_with('.') => {}
                None => tracing::warn!(
                    "{} is no job that this millrace can read; it stays",
                    entry.path().display()
                ),
            }
        }
        Self {
            directory,
            basis,
            own_bytes,
            records: Mutex::new(records),
            active: Mutex::default(),
            correcting: Mutex::default(),
        }
    }

    fn records(&self) -> MutexGuard<'_, BTreeMap<String, Record>> {
        self.records.lock().expect("no holder panics")
    }

    fn active(&self) -> MutexGuard<'_, Option<Active>> {
        self.active.lock().expect("no holder panics")
    }

    /// `id` must be a record's.
    fn path(&self, id: &str) -> PathBuf {
        self.directory.clone().unwrap_or_default().join(id)
    }

    fn review(&self, id: &str) -> Review {
        Review(self.path(id))
    }

    fn files(&self, id: &str) -> Result<Vec<PathBuf>> {
        folder::list(&[self.path(id).join(FILES)])
    }

    fn get(&self, id: &str) -> Result<Record, ApiError> {
        self.records().get(id).cloned().ok_or_else(no_such_job)
    }

    /// Nothing changes unless the new record is safely stored.
    fn update(
        &self,
        id: &str,
        change: impl FnOnce(&mut Record) -> Result<(), ApiError>,
    ) -> Result<Record, ApiError> {
        let mut records = self.records();
        let own = records.get_mut(id).ok_or_else(no_such_job)?;
        let mut record = own.clone();
        change(&mut record)?;
        write_record(self.path(id), &record).map_err(ApiError::cannot_store)?;
        own.clone_from(&record);
        Ok(record)
    }

    fn shown(&self, record: &Record) -> Value {
        let mut shown = json!(record);
        let active = self.active().clone().filter(|active| active.id == record.id);
        shown["active"] = active.is_some().into();
        shown["share"] = record.share().into();
        if let Some(Active { done, share, seconds_left, .. }) = active {
            shown["done"] = done.into();
            shown["share"] = share.into();
            shown["seconds_left"] = seconds_left.into();
        }
        shown
    }

    /// An error in the page's words, and without the path of the job's files.
    fn explain(&self, id: &str, error: &anyhow::Error) -> String {
        let message =
            format!("{error:#}").replace(&format!("{}/", self.path(id).join(FILES).display()), "");
        FIELD_NAMES
            .iter()
            .fold(message.replace('\n', " "), |message, (flag, field)| message.replace(flag, field))
    }
}

fn no_such_job() -> ApiError {
    ApiError::not_found("there is no such job. It may have been deleted.")
}

fn write_record(directory: PathBuf, record: &Record) -> std::io::Result<()> {
    write_durably(&directory.join(RECORD), &serde_json::to_vec(record)?)
}

/// The readers' notes name a user's files and quote them, which the server's log must not do.
fn quietly<T>(work: impl FnOnce() -> T) -> T {
    tracing::dispatcher::with_default(&tracing::Dispatch::none(), work)
}

fn open<'a>(server: &'a Server, record: &Record) -> Result<Box<dyn Tabular + 'a>> {
    let Server { jobs, intake, .. } = server;
    record.order.open(jobs.files(&record.id)?, &intake.codec, &jobs.basis, intake.context)
}
