//! Errors, each in the shape of the API that was asked.

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::json_response;
use crate::api::{Failure, anthropic, openai};
use crate::text::{Invalid, TooLong};

#[derive(Clone, Debug)]
pub struct ApiError {
    pub failure: Failure,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self {
            failure: Failure {
                status: status.as_u16(),
                code,
                message: message.into(),
                param: None,
            },
        }
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub fn cannot_store(error: std::io::Error) -> Self {
        let message = format!("the server cannot store that: {error}. Make room on its disk.");
        Self::new(StatusCode::INSUFFICIENT_STORAGE, "storage_error", message)
    }

    /// A 400 for a request that would fail again.
    pub fn refused(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", message)
    }

    /// A 400 for a request that could not be read, with the field that is at fault.
    pub fn invalid_request(error: anyhow::Error) -> Self {
        let code = if error.is::<TooLong>() { "context_length_exceeded" } else { "invalid_value" };
        let param = error.downcast_ref::<Invalid>().map(|invalid| invalid.field.clone());
        Self { failure: Failure { status: 400, code, message: format!("{error:#}"), param } }
    }

    /// A 500 for a fault on our side, which clients retry.
    pub fn failure(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "engine_error", message)
    }

    pub fn busy(message: impl Into<String>) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "server_busy", message)
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        Self::invalid_request(error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.failure.status).expect("it was a status");
        let mut response =
            (status, json_response(&openai::error_json(&self.failure))).into_response();
        response.extensions_mut().insert(self);
        let advice = match status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        if let Some((name, value)) = advice {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }
}

/// Errors come from every layer in OpenAI's shape. Anthropic's clients get them in their own.
pub async fn reshape_for_anthropic(request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let is_theirs = path.trim_start_matches("/v1").starts_with("/messages")
        || request.headers().contains_key("anthropic-version");
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| is_theirs) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = anthropic::error_json(&error.failure).to_string().into();
    }
    response
}
