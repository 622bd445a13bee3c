//! The errors of operations.

use std::sync::Arc;

use crate::{model::Invalid, store};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// The request is invalid. Nothing was changed.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("{0}")]
    NotFound(String),
    /// The caller lacks permission.
    #[error("{0}")]
    Forbidden(String),
    /// The request is valid, but conflicts with the current state.
    #[error("{0}")]
    Refused(String),
    #[error(transparent)]
    Store(Arc<store::Error>),
}

impl From<store::Error> for Error {
    fn from(error: store::Error) -> Self {
        match error {
            store::Error::Invalid(invalid) => Self::Invalid(invalid),
            paused @ store::Error::Paused(_) => Self::Refused(paused.to_string()),
            other => Self::Store(other.into()),
        }
    }
}
