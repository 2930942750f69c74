//! Why a request failed, and how each API says so.

use std::fmt::{self, Display};

use axum::Extension;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug)]
pub struct Error {
    pub status: StatusCode,
    message: String,
    /// The field of the request that is at fault.
    param: Option<String>,
    /// OpenAI's name for the cause.
    code: Option<&'static str>,
}

impl Error {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: format!("{message:#}"), param: None, code: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    /// `why` goes on from the field's name.
    pub fn in_field(field: &str, why: impl Display) -> Self {
        Self::invalid(format_args!("'{field:.100}' {why}")).about(field)
    }

    pub fn unsupported(field: &str) -> Self {
        Self::in_field(field, "is not supported").coded("unsupported_parameter")
    }

    pub fn about(self, field: &str) -> Self {
        Self { param: Some(field.into()), ..self }
    }

    pub fn coded(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn for_openai(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    pub fn for_ollama(&self) -> Value {
        json!({"error": self.message})
    }
}

/// The [`guard`](crate::guard) writes the body, since it knows the request's API.
impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Runs work that may take milliseconds, away from the thread that all streams share.
pub async fn aside<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}
