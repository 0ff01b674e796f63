//! Why an operation failed, and how the API reports it.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

use crate::engine::BadCall;
use crate::engine::callers::CallerError;
use crate::limiter::Unavailable;
use crate::source::csv::Fault;
use crate::source::postgres::DatabaseError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// Someone else has changed the rule.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Unavailable(String),
}

pub(super) type Result<T> = std::result::Result<T, Error>;

impl From<DatabaseError> for Error {
    fn from(error: DatabaseError) -> Self {
        match error.is_about_the_data() {
            true => Self::Invalid(error.to_string()),
            false => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<Unavailable> for Error {
    fn from(error: Unavailable) -> Self {
        Self::Unavailable(error.to_string())
    }
}

impl From<BadCall> for Error {
    fn from(error: BadCall) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<CallerError> for Error {
    fn from(error: CallerError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<Fault> for Error {
    fn from(error: Fault) -> Self {
        Self::Invalid(error.to_string())
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Failure {
    pub error: String,
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        (
            status,
            Json(Failure {
                error: self.to_string(),
            }),
        )
            .into_response()
    }
}
