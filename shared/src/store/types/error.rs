//! The store's errors.

use std::time::Duration;

use crate::model::{Invalid, Name, Span};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open {store}: {cause}; {remedy}")]
    Unreachable { store: String, cause: String, remedy: &'static str },
    #[error(
        "there is no Shiftboss store in {0}; check --database, or create one with `shiftboss migrate`"
    )]
    Missing(String),
    #[error("the store is at format {found} and needs {expected}; run `shiftboss migrate`")]
    Outdated { found: i64, expected: i64 },
    #[error(
        "the store is at format {found}, but this shiftboss supports only {supported}; upgrade it"
    )]
    TooNew { found: i64, supported: i64 },
    #[error("the database did not respond within {}", Span(*.0))]
    Timeout(Duration),
    #[error("the store contains a corrupt {0}")]
    Corrupt(&'static str),
    #[error("the database failed: {}", format_driver_error(&.0.source))]
    Query(QueryError),
    #[error("cannot {action}: {source}")]
    Io { action: String, source: std::io::Error },
    /// The connection closed before `COMMIT` was sent, so the transaction can be retried.
    #[error(transparent)]
    RolledBack(Box<Error>),
    /// `COMMIT` was sent, but its result was not received.
    #[error(transparent)]
    Unconfirmed(Box<Error>),
    #[error(
        "{0}. It is not known whether the jobs were stored; with an idempotency key it is safe to try again"
    )]
    Uncertain(Box<Error>),
    #[error("the queue {0} is paused and accepts no new jobs; see `shiftboss resume`")]
    Paused(Name),
    #[error(transparent)]
    Invalid(#[from] Invalid),
}

#[derive(Debug)]
pub struct QueryError {
    pub(crate) source: sqlx::Error,
    pub(crate) kind: QueryErrorKind,
}

/// The classes of failure that the store handles. Each backend maps its error codes to them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueryErrorKind {
    /// A lock conflict rolled the transaction back.
    Deadlock,
    /// The server closed an idle connection before it read the statement.
    IdleTimeout,
    Disconnection,
    /// A constraint, a trigger or a size limit rejected the data.
    DataRejection,
    /// A prepared statement was missing or already existed, which indicates a connection pooler.
    PreparedStatementMismatch,
    Other,
}

impl QueryErrorKind {
    /// Classifies by the standard SQLSTATE codes, which PostgreSQL and MySQL share.
    pub(crate) fn from_sqlstate(code: &str) -> Self {
        match (code, code.get(..2)) {
            ("40001", _) => Self::Deadlock,
            // Data, integrity, user-defined, program limit and PL/pgSQL errors.
            (_, Some("22" | "23" | "45" | "54" | "P0")) => Self::DataRejection,
            _ => Self::Other,
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(source: sqlx::Error) -> Self {
        let kind = match source {
            sqlx::Error::Io(_) => QueryErrorKind::Disconnection,
            _ => QueryErrorKind::Other,
        };
        Self::Query(QueryError { source, kind })
    }
}

impl Error {
    pub(crate) fn as_database_error(&self) -> Option<&dyn sqlx::error::DatabaseError> {
        if let Self::Query(error) = self { error.source.as_database_error() } else { None }
    }

    pub(crate) fn has_kind(&self, kind: QueryErrorKind) -> bool {
        matches!(self, Self::Query(error) if error.kind == kind)
    }

    pub fn is_unique_violation(&self) -> bool {
        self.as_database_error().is_some_and(|error| error.is_unique_violation())
    }

    /// Whether the server closed or reset the connection.
    pub fn is_disconnection(&self) -> bool {
        matches!(self, Self::RolledBack(_))
            || self.has_kind(QueryErrorKind::Disconnection)
            || self.has_kind(QueryErrorKind::IdleTimeout)
    }

    pub fn is_data_rejection(&self) -> bool {
        self.has_kind(QueryErrorKind::DataRejection)
    }
}

/// Returns the message of `error` without the driver's prefix.
pub(crate) fn format_driver_error(error: &sqlx::Error) -> String {
    match error {
        sqlx::Error::Database(error) => error.message().to_owned(),
        sqlx::Error::Io(error) => error.to_string(),
        other => other.to_string(),
    }
}
