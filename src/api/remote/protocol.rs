//! What a server and its clients say to each other, a line of JSON at a time.
//!
//! The server begins with a [`Hello`] and a [`Greeting`]. From then on the client sends [`Request`]s,
//! and the server [`Response`]s.

use std::collections::BTreeSet;
use std::io::{self, BufRead, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::encoding::{EventForm, SentTask, StatusForm};
use crate::checkpoint::hex;
use crate::compute::ARITHMETIC_VERSION;
use crate::engine::{Event, Opened, Options, Planned, Status, Stop};
use crate::plan::picture_pace::PicturePace;
use crate::store::drives::real_path;
use crate::store::experts::DriveReport;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Raise it with any change to a message, or to a type that one carries.
const PROTOCOL: u64 = 2;

/// The one line that every version can read, so its fields never change.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    millrace_protocol: u64,
    arithmetic: u64,
    pub version: String,
    pub pid: u32,
}

impl Hello {
    pub fn own() -> Self {
        Self {
            millrace_protocol: PROTOCOL,
            arithmetic: ARITHMETIC_VERSION,
            version: VERSION.into(),
            pid: std::process::id(),
        }
    }

    pub fn is_own_version(&self) -> bool {
        self.millrace_protocol == PROTOCOL
            && self.arithmetic == ARITHMETIC_VERSION
            && self.version == VERSION
    }
}

#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub description: Description,
    pub state: ServerState,
}

/// What stays the same while a server runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Description {
    /// The URL of its HTTP routes.
    pub address: String,
    pub model: Model,
    /// Every flag and value that it honours.
    pub settings: BTreeSet<Setting>,
    pub setup: Setup,
    pub saves_states_on_disk: bool,
    /// The memory that its plan sets aside for the lines that a job has in flight.
    pub job_bytes: usize,
    pub picture_pace: Option<PicturePace>,
}

/// A flag that shapes the engine, and its value.
pub type Setting = (String, String);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Model {
    pub name: String,
    pub identity: String,
    pub tokenizer: String,
    /// `None` for the demo, which each process unpacks into a directory of its own.
    pub path: Option<String>,
    pub spine: String,
}

impl Model {
    pub fn of(opened: &Opened, path: Option<String>) -> Self {
        Self {
            name: opened.model_name().into(),
            identity: opened.derived().identity.to_string(),
            tokenizer: hex(&opened.vocabulary.digest()),
            path,
            spine: opened.options.spine.name().into(),
        }
    }

    /// The same for every spelling of `directory`.
    pub fn path_of(directory: &Path) -> String {
        real_path(directory).to_string_lossy().into()
    }
}

/// Where an engine computes, and how it has divided its memory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub device: String,
    pub kernels: String,
    pub threads: usize,
    pub limit_bytes: usize,
    pub trunk_bytes: usize,
    pub cache_bytes: usize,
    pub cache_slots: usize,
    pub context: usize,
    pub missing_experts: usize,
}

impl Setup {
    pub fn of(planned: &Planned, options: &Options) -> Self {
        let plan = planned.summary();
        Self {
            device: planned.processor().name(),
            kernels: options.kernels.name().into(),
            threads: options.threads,
            limit_bytes: plan.limit_bytes,
            trunk_bytes: plan.trunk_bytes,
            cache_bytes: plan.cache_bytes,
            cache_slots: plan.cache_slots,
            context: plan.context,
            missing_experts: planned.drives().missing().count(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ServerState {
    pub resident_bytes: Option<u64>,
    /// `None` while the model is loading.
    pub engine: Option<EngineState>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct EngineState {
    pub reader: String,
    #[serde(with = "StatusForm")]
    pub status: Status,
    /// What the drives have done for anyone since this client connected.
    pub drives: Vec<DriveFigures>,
}

/// An entry of `stats.drives` in `run --json`.
#[derive(Clone, Serialize, Deserialize)]
pub struct DriveFigures {
    path: String,
    measured_bytes_per_s: f64,
    bytes: u64,
    median_latency_s: Option<f64>,
    p99_latency_s: Option<f64>,
    faults: u64,
    rescues: u64,
}

impl DriveFigures {
    pub fn new(path: String, measured_bytes_per_s: f64, report: &DriveReport) -> Self {
        Self {
            path,
            measured_bytes_per_s: measured_bytes_per_s.round(),
            bytes: report.bytes,
            median_latency_s: report.latency(0.5),
            p99_latency_s: report.latency(0.99),
            faults: report.faults,
            rescues: report.rescues,
        }
    }
}

/// The client numbers its tasks.
pub type TaskNumber = u64;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// No pass starts between these tasks.
    Submit(Vec<(TaskNumber, SentTask)>),
    Stop(TaskNumber, Stop),
    State,
}

#[derive(Serialize, Deserialize)]
pub enum Response {
    Event(TaskNumber, #[serde(with = "EventForm")] Event),
    /// The task gets no further event.
    Over(TaskNumber),
    State(Box<ServerState>),
}

pub fn write_line(out: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, message)?;
    out.write_all(b"\n")
}

/// A closed connection is `UnexpectedEof`, also in the middle of a line.
pub fn read_line<T: DeserializeOwned>(input: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    input.read_until(b'\n', &mut line)?;
    if !line.ends_with(b"\n") {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    // serde's own message could quote a prompt.
    serde_json::from_slice(&line)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "a message is not understood"))
}
