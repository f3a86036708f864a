//! `millrace serve`

use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};

use super::chat::private_directory;
use super::loading::load;
use super::model_flags::ModelFlags;
use super::reply_flags::usual_effort;
use super::size::parse_size;
use super::terminal::say;
use crate::api::Intake;
use crate::api::remote::{Description, Listener, Model, Setup};
use crate::bench::forecast::picture_pace;
use crate::engine::{Keeping, Opened, Service, Sharing};
use crate::jobs::{Basis, Forecaster};
use crate::os::system;
use crate::server::{
    self, Access, Batches, Bodies, Conversations, Jobs, Machine, RequestLimits, Responses,
    Settings, Shelf,
};
use crate::text::{Codec, Effort};

/// The memory for bodies on their way in: this much, or an eighth of the memory.
const MOST_BODY_BYTES: u64 = 256 << 20;

/// The memory for stored texts, if they may not go to the disk.
const MOST_STORED_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Flags {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Require this as `Authorization: Bearer KEY` or `x-api-key: KEY`
    #[arg(long, value_name = "KEY", env = "MILLRACE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Let pages from this origin call the server, such as http://localhost:3000, or *; repeatable
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// On loopback, answer to this name too, as behind a proxy; repeatable
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// The most tokens in a reply; a request for more is clamped
    #[arg(long, value_name = "N", default_value = "1000000")]
    max_tokens: std::num::NonZero<usize>,
    /// For a request that names none [default: $K3_REASONING_EFFORT, else max]
    #[arg(long, value_name = "EFFORT")]
    reasoning_effort: Option<Effort>,
    /// How many requests may be open besides the first; more get a 429
    #[arg(long, value_name = "N", env = "K3_SERVER_QUEUE", default_value_t = 255)]
    queue: usize,
    /// The largest body
    #[arg(long, value_name = "SIZE", default_value = "128MiB", value_parser = parse_size)]
    max_request_bytes: u64,
    /// Finished answers kept for identical greedy or seeded requests
    #[arg(long, value_name = "N", default_value_t = 32)]
    response_memo_entries: usize,
    /// The memory that those may take
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
    response_memo_bytes: u64,
    #[command(flatten)]
    model: ModelFlags,
}

pub fn responses_directory() -> Option<PathBuf> {
    system::home().map(|home| home.join("responses"))
}

/// Where the server keeps its users' texts and files.
struct Stores {
    responses: Responses,
    conversations: Conversations,
    jobs: Jobs,
    /// What they need of the memory plan.
    memory_bytes: usize,
}

impl Stores {
    fn new(opened: &Opened, share_bytes: u64, job_bytes: usize) -> Self {
        let keeping = opened.options.keeping;
        let home = system::home().filter(|_| keeping == Keeping::Disk && !opened.is_demo);
        let shelf_bytes = MOST_STORED_BYTES.min(share_bytes / 8) as usize;
        let shelf = |directory: Option<PathBuf>| {
            Shelf::new(directory.filter(|_| home.is_some()), shelf_bytes)
        };
        let identity = opened.derived().identity.to_string();
        let jobs = system::home().map(|home| home.join("jobs").join(&identity));
        Self {
            responses: Responses::new(
                (keeping != Keeping::Off).then(|| shelf(responses_directory())),
            ),
            conversations: Conversations::new(shelf(private_directory()), identity),
            jobs: Jobs::new(jobs, Basis::of(opened), job_bytes),
            memory_bytes: job_bytes + if home.is_some() { 0 } else { 2 * shelf_bytes },
        }
    }
}

pub fn run(flags: &Flags) -> Result<ExitCode> {
    let is_sendable =
        |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(
        flags.api_key.iter().all(is_sendable),
        "the API key is empty, or has spaces or characters beyond ASCII.\nSet --api-key or MILLRACE_API_KEY to another."
    );
    let effort = flags.reasoning_effort.map_or_else(usual_effort, Ok)?;
    // First, so that a port in use is not found after minutes of loading. Early clients just wait.
    let listener =
        TcpListener::bind((flags.host.trim_matches(['[', ']']), flags.port)).map_err(|error| {
            anyhow!(
                "cannot listen on {} port {}: {error}.\nChoose another --port or --host.",
                flags.host,
                flags.port
            )
        })?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && flags.api_key.is_none() {
        tracing::warn!(
            "{address} can be reached from other machines, and there is no API key; set --api-key or MILLRACE_API_KEY"
        );
    }

    let (mut opened, _demo_files) = flags.model.open(Keeping::Disk)?;
    opened.options.sharing = Sharing::Shared;
    let options = opened.options.clone();
    let config = opened.config().clone();
    let is_made_up = opened.is_made_up;
    let is_demo = opened.is_demo;
    let codec = Arc::new(opened.codec()?);
    codec.prepare_grammars()?;
    let share = opened.options.share_for_requests() as u64;
    let body_bytes = MOST_BODY_BYTES.min(share) as usize;
    let memo_bytes = flags.response_memo_bytes.min(share / 4) as usize;
    let job_bytes = body_bytes / 2;
    let batches = Batches::new(opened.derived().paths("batches"), Basis::of(&opened), job_bytes);
    let model = Model::of(&opened, flags.model.path());
    let honoured = flags.model.honoured_settings(&opened)?;
    let stores = Stores::new(&opened, share, job_bytes / 2);
    // Half as much again covers the ids and replies of open requests.
    let planned =
        opened.plan(body_bytes + body_bytes / 2 + memo_bytes + stores.memory_bytes, true)?;
    let picture_pace = picture_pace(&planned);
    let setup = Setup::of(&planned, &options);
    let settings = Settings {
        picture_pace: picture_pace.clone(),
        model: model.name.clone(),
        batches,
        responses: stores.responses,
        conversations: stores.conversations,
        jobs: stores.jobs,
        machine: Machine::new(planned.summary(), setup.device.clone(), planned.is_streaming()),
        forecaster: Forecaster::lasting(&planned, picture_pace.clone()),
        is_made_up,
        is_demo,
        access: Access {
            key: flags.api_key.clone(),
            origins: flags.allow_origin.clone(),
            hosts: address.ip().is_loopback().then(|| flags.allow_host.clone()),
        },
        bodies: Bodies::new(flags.max_request_bytes, body_bytes),
        limits: RequestLimits {
            queue: flags.queue,
            memo_entries: flags.response_memo_entries,
            memo_bytes,
        },
    };
    let description = Description {
        address: format!("http://{address}"),
        model,
        settings: honoured,
        setup,
        saves_states_on_disk: options.keeping == Keeping::Disk,
        job_bytes,
        picture_pace,
    };
    // Before loading, so that other commands wait rather than load the model too.
    let socket = listen_for_commands(description, Arc::clone(&codec));
    let intake = Intake {
        codec,
        config,
        context: planned.summary().context,
        most_new: flags.max_tokens.get(),
        effort,
    };
    let engine = load(planned, options.spine)?;
    let service = match &socket {
        Some(socket) => socket.start_service(engine)?,
        None => Arc::new(Service::start(engine)?),
    };
    server::serve(listener, service, intake, settings, || {
        say(&format!("[serve] listening on http://{address}, with the API at /v1"))
    })?;
    drop(socket);
    say("[serve] stopped");
    Ok(ExitCode::SUCCESS)
}

/// HTTP works without the socket, so a failure is only a note.
fn listen_for_commands(description: Description, codec: Arc<Codec>) -> Option<Listener> {
    let home = system::home().ok_or_else(|| io::Error::other("there is no home directory"));
    let bound = home.and_then(|home| Listener::bind(&home, description, codec));
    let note = |error: &io::Error| {
        tracing::warn!(
            "other commands cannot use this server, which has no socket: {error}; set MILLRACE_HOME to a writable local directory"
        );
    };
    bound.inspect_err(note).ok()
}
