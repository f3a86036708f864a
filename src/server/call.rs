//! A request to one of the page's routes, whose work is done away from the threads that serve.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{ConnectInfo, FromRequest, Request};
use axum::http::Method;
use axum::response::Response;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::body::Body;
use super::connections::{Connection, Waiting};
use super::{ApiError, Server, json_response};
use crate::text::invalid;

pub struct Call {
    server: Arc<Server>,
    query: HashMap<String, String>,
    body: Option<Body>,
    /// Reading a pile of scans takes longer than a connection may be silent.
    _waiting: Waiting,
}

/// A call's fields: those of its JSON, or else those of its query, which are strings.
pub struct Fields(pub Value);

impl Fields {
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| {
            let field = if error.path().iter().len() == 0 {
                "body".into()
            } else {
                error.path().to_string()
            };
            invalid(field, format!("is wrong: {:.200}.", error.inner().to_string())).into()
        })
    }

    /// A parameter of the query.
    pub fn text(&self, name: &str) -> &str {
        self.0[name].as_str().unwrap_or_default()
    }
}

impl FromRequest<Arc<Server>> for Call {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, ApiError> {
        let connection = request.extensions().get::<ConnectInfo<Connection>>().cloned();
        let ConnectInfo(connection) = connection.expect("every request has its connection");
        let query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes());
        let query = query.into_owned().collect();
        let body = match *request.method() {
            Method::POST => {
                Some(server.bodies.receive(request).await?).filter(|body| !body.is_empty())
            }
            _ => None,
        };
        Ok(Self { server: Arc::clone(server), query, body, _waiting: connection.await_tokens()? })
    }
}

impl Call {
    pub async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce(&Server, Fields) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let Self { server, query, body, _waiting } = self;
        server
            .in_background(move |server| {
                let fields = body.as_ref().map_or_else(|| Ok(json!(query)), Body::parse)?;
                work(server, Fields(fields))
            })
            .await
    }

    pub async fn json(
        self,
        work: impl FnOnce(&Server, Fields) -> Result<Value, ApiError> + Send + 'static,
    ) -> Result<Response, ApiError> {
        Ok(json_response(&self.run(work).await?))
    }
}
