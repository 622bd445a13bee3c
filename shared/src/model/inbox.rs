//! Parses an inbox row into a job or a workflow command. Every column is parsed as text, because
//! SQLite does not enforce column types.

use std::{fmt::Display, str::FromStr};

use super::option_field::parse_value;
use super::{Invalid, JOB_OPTIONS, JobError, Json, Name, NewJob, RunRef, Timestamp};

/// Exceeds `Json::MAX_BYTES`, because white space does not count toward that limit.
pub(crate) const MAX_PAYLOAD_BYTES: i64 = 2 * Json::MAX_BYTES as i64;
const MAX_COLUMN_BYTES: usize = 64 << 10;
const WORKFLOW_COLUMNS: [&str; 3] = ["workflow", "workflow_run", "workflow_signal"];

/// Yields the columns that [`InboxRow::get_column`] indexes.
pub(crate) fn list_columns() -> impl Iterator<Item = &'static str> {
    let option_columns = JOB_OPTIONS.iter().filter_map(|option| option.inbox_column);
    WORKFLOW_COLUMNS.into_iter().chain(["handler"]).chain(option_columns)
}

pub(crate) fn get_max_bytes(column: &str) -> usize {
    if column == "idempotency_key" { Json::MAX_BYTES } else { MAX_COLUMN_BYTES }
}

/// The bytes of a column, `None` for NULL, or the error from decoding it.
type RawColumn<'a> = Result<Option<&'a [u8]>, Invalid>;

pub(crate) struct InboxRow<'a, F> {
    pub(crate) id: i64,
    pub(crate) created_at: Timestamp,
    pub(crate) payload_size: Option<i64>,
    /// May be NULL if `payload_size` exceeds [`MAX_PAYLOAD_BYTES`].
    pub(crate) payload: RawColumn<'a>,
    /// Returns the column at an index of [`list_columns`].
    pub(crate) get_column: F,
}

/// Starts a run, or sends a signal to one.
#[derive(Debug, Clone)]
pub(crate) struct WorkflowCommand {
    pub(crate) row_id: i64,
    pub(crate) created_at: Timestamp,
    pub(crate) workflow: Option<Name>,
    pub(crate) idempotency_key: Option<String>,
    pub(crate) run: Option<RunRef>,
    pub(crate) signal: Option<Name>,
    pub(crate) payload: Json,
}

/// A parsed inbox row.
pub(crate) struct InboxEntry {
    pub(crate) id: i64,
    pub(crate) created_at: Timestamp,
    /// If `error` or `command` is set, a placeholder with only the row's handler and queue.
    pub(crate) job: NewJob,
    pub(crate) error: Option<JobError>,
    pub(crate) command: Option<WorkflowCommand>,
}

impl InboxEntry {
    pub(crate) fn from_row<'a>(row: &InboxRow<'a, impl Fn(usize) -> RawColumn<'a>>) -> Self {
        let (id, created_at) = (row.id, row.created_at);
        let build_entry = |job, command| Self { id, created_at, job, error: None, command };
        let entry = row.parse_command().and_then(|command| match command {
            Some(_) => Ok(build_entry(row.build_placeholder_job(), command)),
            None => row.parse_job().map(|job| build_entry(job, None)),
        });
        entry.unwrap_or_else(|error| {
            let mut entry = build_entry(row.build_placeholder_job(), None);
            entry.record_rejection(&error);
            entry
        })
    }

    /// Records `error`, and reduces `job` to its handler and queue.
    pub(crate) fn record_rejection(&mut self, error: &Invalid) {
        let message = format!("inbox row {} is refused: {error}", self.id);
        self.error = Some(JobError::new("invalid_job", message));
        let queue = self.job.queue.take();
        self.job = NewJob { queue, ..NewJob::new(self.job.handler.clone(), Json::default()) };
    }
}

/// Applies `parse` to the text of a column that is not NULL. Errors are prefixed with `name`.
fn parse_text<T>(
    name: &str,
    column: RawColumn<'_>,
    max_bytes: usize,
    parse: impl FnOnce(&str) -> Result<T, Invalid>,
) -> Result<Option<T>, Invalid> {
    let parse_bytes = |bytes: &[u8]| {
        if bytes.len() > max_bytes {
            return Err(Invalid(format!("it is over the limit of {max_bytes} bytes")));
        }
        parse(str::from_utf8(bytes).map_err(|_| Invalid("it is not UTF-8".into()))?)
    };
    let value = column.and_then(|bytes| bytes.map(parse_bytes).transpose());
    value.map_err(|error| Invalid(format!("`{name}`: {error}")))
}

impl<'a, F: Fn(usize) -> RawColumn<'a>> InboxRow<'a, F> {
    fn parse_column<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, Invalid> {
        let index = list_columns().position(|column| column == name).expect("an inbox column");
        parse_text(name, (self.get_column)(index), get_max_bytes(name), parse_value)
    }

    fn parse_payload(&self) -> Result<Json, Invalid> {
        if self.payload_size > Some(MAX_PAYLOAD_BYTES) {
            return Err(Invalid("`payload`: it is over the limit of 8 MiB".into()));
        }
        Ok(parse_text("payload", self.payload.clone(), usize::MAX, str::parse)?.unwrap_or_default())
    }

    /// Returns `None` if all [`WORKFLOW_COLUMNS`] are NULL.
    fn parse_command(&self) -> Result<Option<WorkflowCommand>, Invalid> {
        let (workflow, run) = (self.parse_column("workflow")?, self.parse_column("workflow_run")?);
        let signal = self.parse_column("workflow_signal")?;
        if workflow.is_none() && run.is_none() && signal.is_none() {
            return Ok(None);
        }
        let is_set = |name: &&str| matches!(self.parse_column::<String>(name), Ok(Some(_)));
        let job_columns = list_columns().skip(WORKFLOW_COLUMNS.len());
        if let Some(name) = job_columns.filter(|name| *name != "idempotency_key").find(is_set) {
            return Err(Invalid(format!("`{name}` is for jobs, and does not go with a workflow")));
        }
        let idempotency_key = self.parse_column::<String>("idempotency_key")?;
        NewJob::check_idempotency_key(idempotency_key.as_deref())?;
        Ok(Some(WorkflowCommand {
            row_id: self.id,
            created_at: self.created_at,
            workflow,
            idempotency_key,
            run,
            signal,
            payload: self.parse_payload()?,
        }))
    }

    fn parse_job(&self) -> Result<NewJob, Invalid> {
        let payload = self.parse_payload()?;
        let handler = self.parse_column("handler")?;
        let mut job =
            NewJob::new(handler.ok_or_else(|| Invalid("it has no `handler`".into()))?, payload);
        let options = JOB_OPTIONS.iter().filter_map(|option| Some((option.inbox_column?, option)));
        for (index, (name, option)) in (WORKFLOW_COLUMNS.len() + 1..).zip(options) {
            let parse = |text: &str| (option.parse_column)(&mut job, text);
            parse_text(name, (self.get_column)(index), get_max_bytes(name), parse)?;
        }
        // Durations are relative to the insert, not to the admission. A time in the `delay` column
        // leaves `job.delay` unset.
        job.at = job.delay.map(|_| job.get_due_time(self.created_at)).or(job.at);
        job.expires_at = job.get_expiry_time(self.created_at);
        Ok(NewJob { delay: None, expires: None, ..job })
    }

    /// Builds a job with the row's handler and queue, where those are valid.
    fn build_placeholder_job(&self) -> NewJob {
        let handler = self.parse_column("handler").unwrap_or_default();
        let handler = handler.unwrap_or_else(|| Name::from_stored("(invalid)"));
        let queue = self.parse_column("queue").unwrap_or_default();
        NewJob { queue, ..NewJob::new(handler, Json::default()) }
    }
}
