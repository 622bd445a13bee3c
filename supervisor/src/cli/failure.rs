//! Command errors, and their exit statuses: 2 for invalid usage, 1 for other failures.

use std::{io, io::Write, process::ExitCode};

use shiftboss_shared::{model::Invalid, operations, store};

use crate::log::escape_controls;

pub(super) type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// Invalid usage, config or input.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("the reader closed standard output")]
    BrokenPipe,
}

impl Failure {
    pub(super) fn report_error(self, uses_color: bool) -> ExitCode {
        let status = match self {
            Self::Usage(_) => 2,
            Self::Failed(_) | Self::Store(_) => 1,
            Self::BrokenPipe => return ExitCode::SUCCESS,
        };
        let message = self.to_string();
        let label = if uses_color { "\x1b[1;31merror:\x1b[0m" } else { "error:" };
        let lines: Vec<_> = message.lines().map(escape_controls).collect();
        let _ = writeln!(io::stderr(), "{label} {}", lines.join("\n"));
        ExitCode::from(status)
    }
}

/// Fails with one line per message, unless `messages` is empty.
pub(super) fn fail_on_errors(messages: impl Iterator<Item = String>) -> Result<()> {
    let text = Vec::from_iter(messages).join("\n");
    if text.is_empty() { Ok(()) } else { Err(Failure::Failed(text)) }
}

impl From<Invalid> for Failure {
    fn from(error: Invalid) -> Self {
        Self::Usage(error.0)
    }
}

impl From<operations::Error> for Failure {
    fn from(error: operations::Error) -> Self {
        match error {
            operations::Error::Invalid(invalid) => invalid.into(),
            error => Self::Failed(error.to_string()),
        }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self::BrokenPipe,
            _ => Self::Failed(error.to_string()),
        }
    }
}
