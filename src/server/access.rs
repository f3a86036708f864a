//! Who may ask: the key, and the checks that keep other sites' pages out.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sha2::{Digest, Sha256};

use super::{ApiError, Shared};

/// These hold nothing private, and a browser or a probe asks for them without a key.
const OPEN_PATHS: [&str; 5] = ["/", "/page.js", "/page.css", "/health", "/v1/health"];

pub struct Access {
    pub key: Option<String>,
    /// `*` is any.
    pub origins: Vec<String>,
    /// On loopback: names besides its own. Any other `Host` is a page that has pointed its own name at
    /// this machine. `None` on other addresses.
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
        let given = given
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, key)| key.trim());
        // The time that comparing hashes takes says nothing about the key.
        if self.key.as_ref().is_some_and(|key| Sha256::digest(key) != Sha256::digest(given)) {
            return Err(ApiError::new(
                StatusCode::UNAUTHORIZED,
                "invalid_api_key",
                "the API key is missing or wrong. Send the server's as `Authorization: Bearer KEY`.",
            ));
        }
        Ok(())
    }
}

pub async fn guard(State(server): Shared, request: Request, next: Next) -> Response {
    let headers = request.headers();
    if let Err(refusal) = server.access.check_source(headers) {
        server.counters.count_response(StatusCode::FORBIDDEN);
        return refusal.into_response();
    }
    let mut added = HeaderMap::from_iter(
        [(header::VARY, "origin"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")]
            .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    added.extend(
        headers
            .get(header::ORIGIN)
            .map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone())),
    );
    let mut response = if request.method() == Method::OPTIONS {
        added.insert(
            header::ACCESS_CONTROL_ALLOW_METHODS,
            HeaderValue::from_static("GET, POST, DELETE"),
        );
        let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS);
        added.extend(asked.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone())));
        StatusCode::NO_CONTENT.into_response()
    } else {
        match server.access.check_key(headers) {
            Err(refusal) if !OPEN_PATHS.contains(&request.uri().path()) => refusal.into_response(),
            _ => next.run(request).await,
        }
    };
    response.headers_mut().extend(added);
    server.counters.count_response(response.status());
    response
}
