//! The errors of every HTTP API.

use std::fmt::Display;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

use crate::token::BadToken;

pub type ApiResult<T> = Result<T, ApiError>;

/// An HTTP error: a status, and the body `{"code": ..., "message": ...}`.
#[derive(
    Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error, utoipa::ToSchema,
)]
#[error("{message}")]
pub struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    /// A name for programs to test, such as `not_found`
    pub code: String,
    /// The cause, for people
    pub message: String,
}

impl ApiError {
    /// The code is the status's name, such as `not_found`. The message has an `anyhow` error's causes.
    pub fn new(status: StatusCode, message: impl Display) -> ApiError {
        let code = status.canonical_reason().unwrap_or("error").to_lowercase().replace(' ', "_");
        ApiError { status, code, message: format!("{message:#}") }
    }

    pub fn with_code(self, code: &str) -> ApiError {
        ApiError { code: code.to_owned(), ..self }
    }

    /// Puts `what` before the message, and keeps the status and the code.
    pub fn context(self, what: impl Display) -> ApiError {
        ApiError { message: format!("{what}: {}", self.message), ..self }
    }

    pub fn bad_request(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn wrong_token() -> ApiError {
        ApiError::new(StatusCode::UNAUTHORIZED, "the token is wrong")
    }

    pub fn not_found(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::NOT_FOUND, message)
    }

    pub fn conflict(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::CONFLICT, message)
    }

    /// The status 503 means that the caller should try again, here or on another server.
    pub fn unavailable(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }

    /// An error with the status 500, which the server logs when it sends it.
    pub fn internal(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> ApiError {
        match error.downcast_ref() {
            Some(BadToken::Wrong) => ApiError::wrong_token(),
            _ => ApiError::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("request failed: {}", self.message);
        }
        (self.status, Json(self)).into_response()
    }
}
