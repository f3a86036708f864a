//! `/app/jobs`

use std::fs;
use std::io::{BufWriter, Write};
use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Path};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use serde::Deserialize;
use serde_json::{Value, json};

use super::record::{Estimate, Record, State};
use super::{open, quietly, upload};
use crate::api::data_url;
use crate::jobs::order::Order;
use crate::jobs::{Cache, Extent, Forecast, Room};
use crate::server::call::{Call, Fields};
use crate::server::download::download;
use crate::server::{ApiError, Server};
use crate::text::{Part, invalid};

const USUAL_ROWS: usize = 50;
const MOST_ROWS: usize = 1000;
/// How much of a document is shown beside its row.
const SOURCE_CHARACTERS: usize = 200_000;
const SOURCE_PARTS: usize = 20;

type Outcome<T = Value> = Result<T, ApiError>;

pub fn routes() -> Router<Arc<Server>> {
    let on = |work: fn(&Server, Record, Fields) -> Outcome| {
        move |Path(id): Path<String>, call: Call| {
            call.json(move |server, fields| quietly(|| work(server, server.jobs.get(&id)?, fields)))
        }
    };
    let upload_limit = DefaultBodyLimit::max(upload::LARGEST_BYTES);
    Router::new()
        .route("/jobs", get(|call: Call| call.json(list)).post(upload::upload).layer(upload_limit))
        .route(
            "/jobs/{id}",
            get(on(|server, record, _| Ok(server.jobs.shown(&record)))).delete(on(delete)),
        )
        .route("/jobs/{id}/preview", post(on(preview)))
        .route("/jobs/{id}/order", post(on(order)))
        .route("/jobs/{id}/start", post(on(start)))
        .route(
            "/jobs/{id}/pause",
            post(on(|server, record, _| halt(server, &record, State::Paused))),
        )
        .route(
            "/jobs/{id}/cancel",
            post(on(|server, record, _| halt(server, &record, State::Cancelled))),
        )
        .route("/jobs/{id}/rows", get(on(rows)).post(on(correct)))
        .route("/jobs/{id}/source", get(on(source)))
        .route("/jobs/{id}/result", get(result))
}

fn conflict(message: &str) -> ApiError {
    ApiError::new(StatusCode::CONFLICT, "wrong_state", message)
}

fn refusal(server: &Server, record: &Record) -> impl Fn(anyhow::Error) -> ApiError {
    |error| ApiError::refused(server.jobs.explain(&record.id, &error))
}

fn list(server: &Server, _: Fields) -> Outcome {
    let records = Vec::from_iter(server.jobs.records().values().rev().cloned());
    Ok(json!({ "jobs": Value::from_iter(records.iter().map(|record| server.jobs.shown(record))) }))
}

/// A table that cannot be read yet is no error here, since its sheets are needed to put that right.
fn preview(server: &Server, record: Record, fields: Fields) -> Outcome {
    let mut order: Order = fields.read()?;
    let files = server.jobs.files(&record.id).map_err(refusal(server, &record))?;
    let sheets = if let [only] = &files[..] {
        order.reader().sheets(only).unwrap_or_default()
    } else {
        Vec::new()
    };
    if sheets.len() > 1 && order.sheet.is_none() {
        order.sheet = sheets.first().cloned();
    }
    let table = order.preview(&files).map_err(|error| server.jobs.explain(&record.id, &error));
    let names = files
        .iter()
        .take(USUAL_ROWS)
        .map(|file| file.file_name().unwrap_or_default().to_string_lossy());
    Ok(json!({
        "names": Vec::from_iter(names), "sheets": sheets, "sheet": order.sheet,
        "table": table.as_ref().ok(), "problem": table.as_ref().err(),
    }))
}

/// Checks a draft's order, and forecasts it.
fn order(server: &Server, mut record: Record, fields: Fields) -> Outcome {
    record.order = fields.read::<Order>()?.tidied();
    let forecast = || {
        let job = open(server, &record)?;
        let room = Room { context: server.intake.context, own_bytes: server.jobs.own_bytes };
        let work =
            job.workload(room, &Cache::nameless_in(&server.jobs.path(&record.id)), Extent::Sample)?;
        let items = job.items().len();
        let forecast = Forecast::new(&work, work.new_among(items), &server.forecaster);
        anyhow::Ok((
            items,
            Estimate { seconds: forecast.ok().map(|it| it.seconds()), will_fail: work.failed },
        ))
    };
    let (items, estimate) = forecast().map_err(refusal(server, &record))?;
    let ordered = server.jobs.update(&record.id, |own| {
        if own.state != State::Draft {
            return Err(conflict(
                "the job has been started, so its order cannot change. Make a new job.",
            ));
        }
        own.order = record.order.clone();
        own.items = items;
        own.forecast = Some(estimate);
        Ok(())
    });
    Ok(server.jobs.shown(&ordered?))
}

#[derive(Deserialize)]
struct Start {
    at: Option<u64>,
}

fn start(server: &Server, record: Record, fields: Fields) -> Outcome {
    let Start { at } = fields.read()?;
    let started = server.jobs.update(&record.id, |record| match record.state {
        _ if record.forecast.is_none() => {
            Err(conflict("the job has no labels or fields yet. Give it its order first."))
        }
        State::Cancelled | State::Done => Err(conflict("the job has ended. Make a new one.")),
        State::Draft | State::Waiting | State::Running | State::Paused => {
            record.start_at = at.unwrap_or(0);
            if record.state != State::Running || at.is_some() {
                record.state = State::Waiting;
            }
            Ok(())
        }
    });
    Ok(server.jobs.shown(&started?))
}

fn halt(server: &Server, record: &Record, state: State) -> Outcome {
    let halted = server.jobs.update(&record.id, |record| match record.state {
        State::Draft | State::Cancelled | State::Done => {
            Err(conflict("the job has not been started, or has ended."))
        }
        State::Waiting | State::Running | State::Paused => {
            record.state = state;
            Ok(())
        }
    });
    Ok(server.jobs.shown(&halted?))
}

fn delete(server: &Server, record: Record, _: Fields) -> Outcome {
    let jobs = &server.jobs;
    let mut records = jobs.records();
    let is_active = jobs.active().as_ref().is_some_and(|active| active.id == record.id);
    if is_active || records.get(&record.id).is_some_and(|own| own.state == State::Running) {
        return Err(conflict("the job is running. Cancel it first."));
    }
    fs::remove_dir_all(jobs.path(&record.id))
        .map_err(|error| ApiError::failure(format!("the job cannot be deleted: {error}.")))?;
    records.remove(&record.id);
    Ok(json!({ "id": record.id, "deleted": true }))
}

fn rows(server: &Server, record: Record, fields: Fields) -> Outcome {
    let count = fields.text("count").parse().unwrap_or(USUAL_ROWS).min(MOST_ROWS);
    let from = fields.text("from").parse().unwrap_or(0);
    server
        .jobs
        .review(&record.id)
        .page(fields.text("only") == "doubtful", from, count)
        .map_err(refusal(server, &record))
}

#[derive(Deserialize)]
struct Correction {
    number: usize,
    values: Option<Vec<String>>,
}

fn correct(server: &Server, record: Record, fields: Fields) -> Outcome {
    let Correction { number, values } = fields.read()?;
    if number >= record.items || record.reviewable == 0 {
        return Err(invalid("number", "is that of no row among the job's results.").into());
    }
    let _alone = server.jobs.correcting.lock().expect("no holder panics");
    server
        .jobs
        .review(&record.id)
        .correct(&record.order, number, values.clone())
        .map_err(refusal(server, &record))?;
    Ok(json!({ "number": number, "checked": values }))
}

/// What the model was shown of the document with this number.
fn source(server: &Server, record: Record, fields: Fields) -> Outcome {
    let files = server.jobs.files(&record.id).map_err(refusal(server, &record))?;
    let file = fields.text("number").parse().ok().and_then(|number: usize| files.get(number));
    let file =
        file.ok_or_else(|| ApiError::not_found("the job has no document with that number."))?;
    let parts = record.order.reader().document(file).map_err(refusal(server, &record))?.parts;
    let is_long =
        |part: &Part| part.text().is_some_and(|text| text.chars().count() > SOURCE_CHARACTERS);
    let shown = |part: &Part| match part {
        Part::Text(text) => {
            json!({ "text": String::from_iter(text.chars().take(SOURCE_CHARACTERS)) })
        }
        Part::Picture(file) => json!({ "picture": data_url::write(file) }),
    };
    let is_cut = parts.len() > SOURCE_PARTS || parts.iter().any(is_long);
    Ok(
        json!({ "parts": Value::from_iter(parts.iter().take(SOURCE_PARTS).map(shown)), "cut": is_cut }),
    )
}

async fn result(Path(id): Path<String>, call: Call) -> Outcome<Response> {
    let write = move |server: &Server, fields: Fields| {
        let record = server.jobs.get(&id)?;
        let as_workbook = match fields.text("format") {
            "xlsx" => true,
            "csv" => false,
            _ => return Err(invalid("format", "must be xlsx or csv.").into()),
        };
        let file = tempfile::tempfile_in(server.jobs.path(&id)).map_err(ApiError::cannot_store)?;
        let mut out = BufWriter::new(&file);
        server
            .jobs
            .review(&id)
            .write(&record.order, as_workbook, &mut out)
            .map_err(refusal(server, &record))?;
        out.flush().map_err(ApiError::cannot_store)?;
        drop(out);
        Ok(file)
    };
    download(Ok(call.run(write).await?))
}
