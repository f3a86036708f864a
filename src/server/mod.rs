//! The HTTP server: OpenAI's and Anthropic's routes, a page, and what a monitor needs.

mod access;
mod answer;
mod background;
mod batches;
mod body;
mod call;
mod connections;
mod conversations;
mod download;
mod error;
mod event_log;
mod exchange;
mod in_flight;
mod jobs;
mod machine;
mod metrics;
mod page;
mod responses;
mod shelf;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tower_http::set_header::SetResponseHeaderLayer;

use crate::api::{Client, Intake, Kind};
use crate::engine::Service;
use crate::jobs::Forecaster;
use crate::plan::picture_pace::PicturePace;
pub use access::Access;
pub use batches::Batches;
pub use body::Bodies;
use body::Body;
use connections::{Connection, Connections};
pub use conversations::Conversations;
use error::ApiError;
use in_flight::InFlight;
pub use in_flight::RequestLimits;
pub use jobs::Jobs;
pub use machine::Machine;
pub use responses::Responses;
pub use shelf::Shelf;

/// The time that clients get to hear that their request has failed, before the process ends.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
const HEALTH_INTERVAL: Duration = Duration::from_millis(500);

pub struct Settings {
    /// The name that `/v1/models` lists. A request may give any name.
    pub model: String,
    pub is_made_up: bool,
    pub is_demo: bool,
    pub access: Access,
    pub bodies: Bodies,
    pub limits: RequestLimits,
    pub batches: Batches,
    pub responses: Responses,
    pub conversations: Conversations,
    pub jobs: Jobs,
    pub machine: Machine,
    pub forecaster: Forecaster,
    pub picture_pace: Option<PicturePace>,
}

struct Server {
    model: String,
    is_made_up: bool,
    is_demo: bool,
    started: u64,
    access: Access,
    bodies: Bodies,
    intake: Intake,
    client: Arc<dyn Client>,
    in_flight: Arc<InFlight>,
    batches: Batches,
    responses: Responses,
    conversations: Conversations,
    jobs: Jobs,
    machine: Machine,
    forecaster: Forecaster,
    picture_pace: Option<PicturePace>,
    counters: metrics::Counters,
}

type Shared = State<Arc<Server>>;

/// Serves until SIGTERM or Ctrl-C, then stops `service`. `ready` is called once those signals are
/// caught.
pub fn serve(
    listener: TcpListener,
    service: impl Into<Arc<Service>>,
    intake: Intake,
    settings: Settings,
    ready: impl FnOnce(),
) -> Result<()> {
    let service: Arc<Service> = service.into();
    let client: Arc<dyn Client> = service.clone();
    let server = Arc::new(Server {
        model: settings.model,
        is_made_up: settings.is_made_up,
        is_demo: settings.is_demo,
        started: unix_time(),
        access: settings.access,
        bodies: settings.bodies,
        intake,
        in_flight: Arc::new(InFlight::new(Arc::clone(&client), settings.limits)),
        client,
        batches: settings.batches,
        responses: settings.responses,
        conversations: settings.conversations,
        jobs: settings.jobs,
        machine: settings.machine,
        forecaster: settings.forecaster,
        picture_pace: settings.picture_pace,
        counters: metrics::Counters::default(),
    });
    let outcome = run(listener, server, ready);
    service.stop();
    outcome
}

fn run(listener: TcpListener, server: Arc<Server>, ready: impl FnOnce()) -> Result<()> {
    let _threads =
        [batches::start(&server)?, jobs::start(&server)?, conversations::start(&server)?];
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .max_blocking_threads(8)
        .enable_all()
        .build();
    let runtime = runtime.context("cannot start the server's threads; raise the process limit")?;
    let outcome = runtime.block_on(listen(listener, server, ready));
    runtime.shutdown_background();
    outcome
}

async fn listen(listener: TcpListener, server: Arc<Server>, ready: impl FnOnce()) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = Connections::new(tokio::net::TcpListener::from_std(listener)?);
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let routes = routes(Arc::clone(&server)).into_make_service_with_connect_info::<Connection>();
    let serving =
        axum::serve(listener, routes).with_graceful_shutdown(async { drop(stopped.await) });
    let serving = tokio::spawn(serving.into_future());
    tokio::spawn(machine::watch(Arc::clone(&server)));
    ready();
    let engine_dies = async {
        while server.client.is_alive() {
            tokio::time::sleep(HEALTH_INTERVAL).await;
        }
    };
    let was_asked = tokio::select! {
        _ = terminate.recv() => true,
        _ = interrupt.recv() => true,
        () = engine_dies => false,
    };
    drop(stop);
    server.in_flight.close();
    let _ = tokio::time::timeout(SHUTDOWN_GRACE, serving).await;
    ensure!(
        was_asked,
        "the engine has stopped, as the message above says.\nStart the server again."
    );
    Ok(())
}

fn routes(server: Arc<Server>) -> Router {
    let answering = |kind| {
        post(move |server, connection, request| answer::answer(kind, server, connection, request))
    };
    let counting = |kind| post(move |server, request| count_tokens(kind, server, request));
    let api = Router::new()
        .route("/chat/completions", answering(Kind::Chat))
        .route("/completions", answering(Kind::Completion))
        .route("/responses", answering(Kind::Response))
        .route("/responses/input_tokens", counting(Kind::Response))
        .route("/responses/{id}", get(responses::show).delete(responses::delete))
        .route("/messages", answering(Kind::Message))
        .route("/messages/count_tokens", counting(Kind::Message))
        .route(
            "/models",
            get(|State(server): Shared| async move {
                json_response(
                    &json!({ "object": "list", "data": [server.model_json(&server.model)], "has_more": false }),
                )
            }),
        )
        .route("/models/{*name}", get(model))
        .merge(batches::routes())
        .route("/tokenize", post(tokenize))
        .route("/health", get(|| async { json_response(&json!({ "status": "ok" })) }));
    // A browser must not keep users' texts in its cache.
    let uncached = SetResponseHeaderLayer::overriding(
        header::CACHE_CONTROL,
        HeaderValue::from_static("no-store"),
    );
    let app = conversations::routes()
        .merge(jobs::routes())
        .route("/machine", get(machine::show))
        .layer(uncached);
    Router::new()
        .nest("/v1", api.clone())
        .merge(api)
        .route("/metrics", get(metrics::prometheus))
        .route("/status", get(metrics::status))
        .nest("/app", app)
        .merge(page::routes())
        .fallback(|| async {
            ApiError::new(
                StatusCode::NOT_FOUND,
                "unknown_url",
                "there is no such route. Use /v1/chat/completions, /v1/completions, /v1/responses, /v1/messages or /v1/models.",
            )
        })
        .method_not_allowed_fallback(|| async {
            ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                "this route takes another method.",
            )
        })
        // A request meets the last layer first.
        .layer(from_fn_with_state(Arc::clone(&server), access::require_key))
        .layer(access::cors())
        .layer(SetResponseHeaderLayer::overriding(
            header::X_CONTENT_TYPE_OPTIONS,
            HeaderValue::from_static("nosniff"),
        ))
        .layer(from_fn_with_state(Arc::clone(&server), access::require_source))
        .layer(from_fn(error::reshape_for_anthropic))
        .layer(from_fn_with_state(Arc::clone(&server), metrics::observe))
        .with_state(server)
}

impl Server {
    fn model_json(&self, name: &str) -> Value {
        let started = jiff::Timestamp::from_second(self.started as i64).unwrap_or_default();
        json!({
            "id": name, "object": "model", "created": self.started, "owned_by": "millrace", "max_model_len": self.intake.context,
            // Anthropic's clients want these.
            "type": "model", "display_name": name, "created_at": started.to_string(),
        })
    }

    /// Parses a request's JSON and works on it away from the threads that serve.
    async fn with_body<T: Send + 'static>(
        self: &Arc<Self>,
        body: Body,
        work: impl FnOnce(&Self, Value) -> Result<T> + Send + 'static,
    ) -> Result<T, ApiError> {
        self.in_background(move |server| Ok(work(server, body.parse()?)?)).await
    }

    async fn in_background<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let server = Arc::clone(self);
        let span = tracing::Span::current();
        let done = tokio::task::spawn_blocking(move || span.in_scope(|| work(&server)));
        done.await.unwrap_or_else(|_| {
            Err(ApiError::failure("reading the request has failed. Please report it."))
        })
    }
}

async fn model(
    State(server): Shared,
    name: Result<axum::extract::Path<String>, axum::extract::rejection::PathRejection>,
) -> Response {
    json_response(&server.model_json(name.as_ref().map_or(&server.model, |name| &name.0)))
}

async fn tokenize(State(server): Shared, request: Request) -> Result<Response, ApiError> {
    #[derive(Serialize)]
    struct Tokenized {
        count: usize,
        max_model_len: usize,
        tokens: Vec<u32>,
    }
    let body = server.bodies.receive(request).await?;
    let tokens =
        server.with_body(body, |server, body| server.intake.tokenize(Kind::Chat, &body)).await?;
    let max_model_len = server.intake.context;
    Ok(json_response(&Tokenized { count: tokens.len(), max_model_len, tokens }))
}

async fn count_tokens(
    kind: Kind,
    State(server): Shared,
    request: Request,
) -> Result<Response, ApiError> {
    let count = move |server: &Server, body: Value| {
        let count = |body: &Value| Ok(server.intake.tokenize(kind, body)?.len());
        Ok(match kind {
            Kind::Response => {
                json!({ "object": "response.input_tokens", "input_tokens": server.responses.read(body, count)?.0 })
            }
            _ => json!({ "input_tokens": count(&body)? }),
        })
    };
    let body = server.bodies.receive(request).await?;
    Ok(json_response(&server.with_body(body, count).await?))
}

fn json_response(value: &impl Serialize) -> Response {
    let text = serde_json::to_string(value).expect("replies have only strings as keys");
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}

fn unix_time() -> u64 {
    unix_milliseconds() / 1000
}

fn unix_milliseconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
