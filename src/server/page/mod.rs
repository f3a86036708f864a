//! The page's own files, which are built into the program.

use std::sync::Arc;

use axum::Router;
use axum::http::header;
use axum::routing::get;

use super::Server;

/// Even if markup did get into the page, it could run nothing and reach nowhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'";

macro_rules! files {
    ($($name:literal),*) => {
        &[("/", include_str!("index.html")), $((concat!("/", $name), include_str!($name))),*]
    };
}

/// Each file's path and text.
const FILES: &[(&str, &str)] = files!(
    "page.css",
    "page.js",
    "api.js",
    "dom.js",
    "words.js",
    "markdown.js",
    "sidebar.js",
    "chat.js",
    "composer.js",
    "messages.js",
    "settings.js",
    "jobs.js",
    "order.js",
    "review.js",
    "machine.js",
    "vendor/marked.js",
    "vendor/purify.js"
);

pub fn has_file(path: &str) -> bool {
    FILES.iter().any(|(own, _)| *own == path)
}

pub(super) fn routes() -> Router<Arc<Server>> {
    FILES.iter().fold(Router::new(), |router, &(path, text)| {
        let kind = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(move || async move { (headers, text) }))
    })
}
