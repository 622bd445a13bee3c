//! The errors of connecting to a database server.

use std::io;

use crate::store::types::{Error, format_driver_error};

const DEFAULT_REMEDY: &str = "check the URL and that the server is running";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::store) enum FailureKind {
    /// The TLS negotiation, handshake or verification failed.
    Tls,
    /// `pg_hba.conf` may reject only this kind of transport.
    Authorization,
    Other,
}

#[derive(Debug)]
pub(in crate::store) struct ConnectError {
    pub(in crate::store) kind: FailureKind,
    pub(in crate::store) cause: String,
    pub(in crate::store) remedy: &'static str,
}

impl ConnectError {
    pub(in crate::store) fn new(cause: impl Into<String>, remedy: &'static str) -> Self {
        Self { kind: FailureKind::Other, cause: cause.into(), remedy }
    }

    pub(in crate::store) fn from_tls_failure(cause: impl Into<String>) -> Self {
        let remedy = "check the server's certificate and the TLS parameters";
        Self { kind: FailureKind::Tls, cause: cause.into(), remedy }
    }

    /// Appends the causes of later attempts to those of earlier ones, without repeating any.
    pub(in crate::store) fn merge_attempts(errors: Vec<Self>) -> Self {
        let merged = errors.into_iter().reduce(|mut merged, error| {
            if !merged.cause.contains(&error.cause) {
                merged.cause = format!("{}; {}", merged.cause, error.cause);
            }
            if merged.remedy == DEFAULT_REMEDY {
                merged.remedy = error.remedy;
            }
            merged
        });
        merged.unwrap_or_else(|| Self::new("the host name has no address", DEFAULT_REMEDY))
    }

    pub(in crate::store) fn into_store_error(self, database: &impl ToString) -> Error {
        Error::Unreachable { store: database.to_string(), cause: self.cause, remedy: self.remedy }
    }
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|source| source.downcast_ref::<rustls::Error>()) {
            // The verifier's own message.
            Some(rustls::Error::General(cause)) => Self::from_tls_failure(cause),
            Some(other) => Self::from_tls_failure(format!("the TLS handshake failed: {other}")),
            None => Self::new(error.to_string(), DEFAULT_REMEDY),
        }
    }
}

impl From<sqlx::Error> for ConnectError {
    fn from(error: sqlx::Error) -> Self {
        let kind = match error {
            sqlx::Error::Io(error) => return error.into(),
            sqlx::Error::Tls(error) => return Self::from_tls_failure(error.to_string()),
            sqlx::Error::Database(ref error) if error.code().as_deref() == Some("28000") => {
                FailureKind::Authorization
            }
            _ => FailureKind::Other,
        };
        Self { kind, cause: format_driver_error(&error), remedy: DEFAULT_REMEDY }
    }
}
