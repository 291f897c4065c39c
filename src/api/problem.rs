//! Errors on their way out.
//!
//! An error becomes a response with no body and a [`Problem`] attached, and the dialect that owns the route writes
//! the body. So handlers and extractors are written once for dialects whose errors differ.

use std::any::Any;

use axum::{
    body::Body,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::Value;

use crate::service::Error;

/// A message may quote any part of a request.
const MAX_MESSAGE_BYTES: usize = 16 << 10;

#[derive(Clone, Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub message: String,
}

pub type Renderer = fn(Problem) -> Value;

impl Problem {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let mut message = message.into();
        if message.len() > MAX_MESSAGE_BYTES {
            // The cause is at the start, and the advice at the end.
            let kept = MAX_MESSAGE_BYTES / 2;
            let (from, to) = (message.floor_char_boundary(kept), message.ceil_char_boundary(message.len() - kept));
            message = format!("{}...{}", &message[..from], &message[to..]);
        }
        Self { status, message }
    }

    fn internal() -> Self {
        let message = "internal error; the server's log has the details under this reply's X-Request-Id";
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match &error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Unauthorized(_) => StatusCode::UNAUTHORIZED,
            Error::Forbidden(_) => StatusCode::FORBIDDEN,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Conflict(_) => StatusCode::CONFLICT,
            Error::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Error::OverLimit(_) => StatusCode::TOO_MANY_REQUESTS,
            Error::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
            Error::Internal(cause) => {
                tracing::error!(error = format!("{cause:#}"), "request failed");
                return Self::internal();
            }
        };
        Self::new(status, error.to_string())
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "2")),
            _ => None,
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response.extensions_mut().insert(self);
        response
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        Problem::from(self).into_response()
    }
}

pub fn panicked(_: Box<dyn Any + Send>) -> Response {
    tracing::error!("a handler panicked");
    Problem::internal().into_response()
}

/// Writes the body of a problem that nothing further in has written.
pub fn render(mut response: Response, renderer: Renderer) -> Response {
    if let Some(problem) = response.extensions_mut().remove::<Problem>() {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        *response.body_mut() = Body::from(renderer(problem).to_string());
    }
    response
}
