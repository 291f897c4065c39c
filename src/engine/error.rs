//! What a caller can be told. Each dialect renders it in its own form.

use std::{io, sync::Arc};

use crate::{domain::limits::TooLarge, store};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Unauthorized(String),
    #[error("{0}")]
    Forbidden(String),
    /// Also for what exists but is another user's.
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    OverLimit(String),
    /// The same request may succeed later.
    #[error("{0}")]
    Unavailable(String),
    /// For the server's log, never the caller.
    #[error("{0:#}")]
    Internal(Arc<anyhow::Error>),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn missing(thing: &str, id: impl std::fmt::Display) -> Self {
        Self::NotFound(format!("there is no {thing} {id}"))
    }

    /// Something that a field refers to is missing, which is a fault in the request's body and not in its path.
    pub fn in_field(self, field: &str) -> Self {
        match self {
            Self::NotFound(message) => Self::Invalid(format!("`{field}`: {message}")),
            other => other,
        }
    }
}

impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        Self::Internal(error.into())
    }
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        if error.is_passing() {
            return Self::Unavailable(format!("the database is unavailable; try again shortly ({error})"));
        }
        anyhow::Error::from(error).into()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use rustix::io::Errno;
        match Errno::from_io_error(&error) {
            Some(Errno::NOSPC | Errno::DQUOT) => {
                Self::Unavailable(format!("the server's data folder is full ({error}); free some space and try again"))
            }
            Some(Errno::MFILE | Errno::NFILE) => Self::Unavailable(format!("{error}; try again shortly")),
            _ => anyhow::Error::from(error).into(),
        }
    }
}

impl From<TooLarge> for Error {
    fn from(TooLarge(message): TooLarge) -> Self {
        Self::TooLarge(message)
    }
}
