//! Who may ask: the key, and the checks that keep other sites' pages out.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use sha2::{Digest, Sha256};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use super::{ApiError, Shared, page};

/// A probe asks for these without a key, as a browser does for the page. They hold nothing private.
const OPEN_PATHS: [&str; 2] = ["/health", "/v1/health"];

pub struct Access {
    pub key: Option<String>,
    /// Other sites whose pages may ask. `*` allows all.
    pub origins: Vec<String>,
    /// The names besides localhost that a server on loopback answers to. Any other `Host` is a page
    /// that has pointed its own name at this machine. `None` on other addresses.
    pub hosts: Option<Vec<String>>,
}

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn listed(list: &[String], name: &str) -> bool {
    list.iter().any(|entry| entry == "*" || entry.trim_end_matches('/').eq_ignore_ascii_case(name))
}

impl Access {
    fn check_source(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let host = text(headers, header::HOST).unwrap_or("localhost");
        let without_port = host
            .rsplit_once(':')
            .filter(|(_, port)| port.bytes().all(|byte| byte.is_ascii_digit()));
        let name = without_port.map_or(host, |(name, _)| name).trim_matches(['[', ']']);
        let is_local = name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        if self.hosts.as_ref().is_some_and(|hosts| !is_local && !listed(hosts, name)) {
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "host_not_allowed",
                "this server answers only to localhost. Start it with --allow-host NAME for another name.",
            ));
        }
        let is_own = |origin: &str| {
            origin
                .split_once("://")
                .is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host))
        };
        if text(headers, header::ORIGIN)
            .is_some_and(|origin| !is_own(origin) && !listed(&self.origins, origin))
        {
            return Err(ApiError::new(
                StatusCode::FORBIDDEN,
                "origin_not_allowed",
                "pages from other sites may not use this server. Start it with --allow-origin ORIGIN to allow one.",
            ));
        }
        Ok(())
    }

    fn check_key(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let given = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer =
            given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let mut given =
            bearer.into_iter().chain(text(headers, HeaderName::from_static("x-api-key")));
        // The time that comparing hashes takes says nothing about the key.
        let is_given = |key| given.any(|it| Sha256::digest(it.trim()) == Sha256::digest(key));
        if !self.key.as_ref().is_none_or(is_given) {
            return Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "the API key is missing or wrong. Send the server's as `Authorization: Bearer KEY` or `x-api-key: KEY`.",
            ));
        }
        Ok(())
    }
}

/// Refuses other sites' pages. [`cors`] alone would only hide the answer from them, after the work.
pub async fn require_source(
    State(server): Shared,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    server.access.check_source(request.headers())?;
    let is_preflight = request.method() == Method::OPTIONS;
    let mut response = next.run(request).await;
    if is_preflight {
        // `CorsLayer` answers with a 200, though it sends no content.
        *response.status_mut() = StatusCode::NO_CONTENT;
    }
    Ok(response)
}

/// Allows every origin, so it belongs behind [`require_source`].
pub fn cors() -> CorsLayer {
    CorsLayer::new()
        .allow_origin(AllowOrigin::mirror_request())
        .allow_methods([Method::GET, Method::POST, Method::DELETE])
        .allow_headers(AllowHeaders::mirror_request())
        .vary([header::ORIGIN])
}

pub async fn require_key(
    State(server): Shared,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let path = request.uri().path();
    if !OPEN_PATHS.contains(&path) && !page::has_file(path) {
        server.access.check_key(request.headers())?;
    }
    Ok(next.run(request).await)
}
