//! The conversations that the server keeps for the page. On disk they are those of `chat`.

mod kept;
mod replies;
mod routes;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use axum::http::StatusCode;
use serde_json::{Value, json};

use super::background::Background;
use super::{ApiError, Server, Shelf};
use crate::api::transcript::LARGEST_BYTES;
use kept::Kept;
use replies::Live;
pub(super) use routes::routes;

pub struct Conversations {
    shelf: Shelf,
    /// The identity of this server's model.
    model: String,
    /// Held from reading a conversation to writing it.
    changing: Mutex<()>,
    live: Mutex<HashMap<String, Live>>,
    /// Each file's title, with its time of change. A list would otherwise read every picture again.
    titles: Mutex<HashMap<String, (SystemTime, String)>>,
}

impl Conversations {
    pub fn new(shelf: Shelf, model: String) -> Self {
        Self {
            shelf,
            model,
            changing: Mutex::default(),
            live: Mutex::default(),
            titles: Mutex::default(),
        }
    }

    pub fn are_on_disk(&self) -> bool {
        self.shelf.is_on_disk()
    }

    fn lock(&self) -> MutexGuard<'_, ()> {
        self.changing.lock().expect("no holder panics")
    }

    fn live(&self) -> MutexGuard<'_, HashMap<String, Live>> {
        self.live.lock().expect("no holder panics")
    }

    fn load(&self, id: &str) -> Result<Kept, ApiError> {
        match self.shelf.get(id) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(ApiError::not_found("there is no such conversation. It may have been deleted."))
            }
            read => read
                .map_err(anyhow::Error::from)
                .and_then(|bytes| Kept::parse(&bytes))
                .map_err(|error| {
                    ApiError::failure(format!(
                        "the conversation's file cannot be read: {error}. It stays as it is."
                    ))
                }),
        }
    }

    fn store(&self, id: &str, kept: &Kept) -> Result<(), ApiError> {
        let text = kept.render();
        if text.len() as u64 > LARGEST_BYTES {
            return Err(ApiError::refused(
                "the conversation is past the limit of 400 MB. Start a new one.",
            ));
        }
        self.shelf.put(id, text.as_bytes()).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => ApiError::new(
                StatusCode::INSUFFICIENT_STORAGE,
                "storage_error",
                "the memory for conversations is full. Export and delete some, or start the server with --states disk.",
            ),
            _ => ApiError::cannot_store(error),
        })
    }

    /// Those that mention `wanted`, the latest first.
    fn list(&self, wanted: &str) -> Vec<Value> {
        let wanted = wanted.trim().to_lowercase();
        let mut files = self.shelf.list();
        files.sort_by(|one, other| (other.1, &other.0).cmp(&(one.1, &one.0)));
        files.retain(|(id, _)| {
            wanted.is_empty() || self.load(id).is_ok_and(|kept| kept.mentions(&wanted))
        });
        let summary = |(id, changed): (String, SystemTime)| {
            let seconds =
                changed.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
            let title = self.title(&id, changed);
            json!({ "title": title, "changed": seconds, "answering": self.live().contains_key(&id), "id": id })
        };
        files.into_iter().map(summary).collect()
    }

    fn title(&self, id: &str, changed: SystemTime) -> String {
        let mut titles = self.titles.lock().expect("no holder panics");
        if let Some((_, title)) = titles.get(id).filter(|(time, _)| *time == changed) {
            return title.clone();
        }
        let title =
            self.load(id).map_or_else(|_| format!("Unreadable: {id}"), |kept| kept.shown_title());
        titles.insert(id.into(), (changed, title.clone()));
        title
    }
}

/// Takes up unfinished replies, and keeps all replies as they grow.
pub(super) fn start(server: &Arc<Server>) -> anyhow::Result<Background> {
    replies::resume_all(server);
    let server = Arc::clone(server);
    Background::start("conversations", move |stopping| {
        replies::keep_until_stopped(&server, &stopping)
    })
}
