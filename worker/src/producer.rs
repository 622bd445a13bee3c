//! Enqueueing through the application's own sqlx connection, and therefore in its transaction.

use serde::Serialize;
use shiftboss_shared::model::{
    Backoff, ColumnValue, Invalid, JOB_OPTIONS, JobRef, Json, Name, NewJob, Span, Timeout,
};
use sqlx::{Database, Encode, QueryBuilder, Type};

const RUN_COLUMNS: &str = "workflow, idempotency_key, workflow_run, workflow_signal, payload";
const MAX_STATEMENT_JOBS: usize = 500;
const MAX_STATEMENT_BYTES: usize = 2 << 20;

/// Writes inbox rows. It never commits.
#[derive(Debug, Clone)]
pub struct Producer {
    schema: Option<String>,
    prefix: String,
}

/// An sqlx connection to PostgreSQL, MySQL or SQLite. For a transaction, pass `&mut *tx`.
pub trait Connection: Send {
    #[doc(hidden)]
    fn insert_rows(
        &mut self,
        producer: &Producer,
        rows: Rows,
    ) -> impl Future<Output = sqlx::Result<Vec<i64>>> + Send;
}

#[doc(hidden)]
pub struct Rows {
    /// Comma-separated column names.
    columns: String,
    values: Vec<Vec<ColumnValue>>,
}

/// Identifies the target run of a signal.
#[derive(Debug, Clone, Copy)]
pub enum RunName<'a> {
    /// The run's id, or the receipt from `start_workflow`, such as `i42`.
    Id(&'a str),
    /// The workflow's name, and the idempotency key that the run was started with.
    Key(&'a str, &'a str),
}

/// For a store with no `schema` and the default `table_prefix`.
impl Default for Producer {
    fn default() -> Self {
        Self { schema: None, prefix: "shiftboss_".into() }
    }
}

impl Producer {
    pub fn new(schema: Option<&str>, table_prefix: &str) -> Result<Self, Invalid> {
        let is_identifier =
            |name: &&str| name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
        match schema.into_iter().chain([table_prefix]).find(|name| !is_identifier(name)) {
            Some(name) => Err(Invalid(format!("{name:?} must be made of a-z, 0-9 and _"))),
            None => Ok(Self { schema: schema.map(str::to_owned), prefix: table_prefix.into() }),
        }
    }

    /// Returns a receipt such as `i42`, which commands accept as a job id.
    pub async fn enqueue(
        &self,
        connection: &mut impl Connection,
        job: NewJob,
    ) -> sqlx::Result<JobRef> {
        self.enqueue_many(connection, &[job]).await?.pop().ok_or(sqlx::Error::RowNotFound)
    }

    /// Returns the receipts in order. The insert is atomic only in a transaction. If any job has an
    /// invalid option, none is written and the error is `sqlx::Error::Encode`.
    pub async fn enqueue_many(
        &self,
        connection: &mut impl Connection,
        mut jobs: &[NewJob],
    ) -> sqlx::Result<Vec<JobRef>> {
        jobs.iter().try_for_each(validate_job).map_err(to_encode_error)?;
        let mut receipts = Vec::with_capacity(jobs.len());
        while !jobs.is_empty() {
            let mut bytes = 0;
            let fitting_jobs = jobs.iter().take(MAX_STATEMENT_JOBS).take_while(|job| {
                bytes += job.payload.as_str().len();
                bytes <= MAX_STATEMENT_BYTES
            });
            let (statement_jobs, remaining_jobs) = jobs.split_at(fitting_jobs.count().max(1));
            let row_ids = connection.insert_rows(self, build_job_rows(statement_jobs)).await?;
            receipts.extend(row_ids.into_iter().map(JobRef::Inbox));
            jobs = remaining_jobs;
        }
        Ok(receipts)
    }

    /// Starts a run of a published workflow. Returns a receipt, which commands accept as the run id.
    pub async fn start_workflow(
        &self,
        connection: &mut impl Connection,
        workflow: &str,
        payload: &impl Serialize,
        idempotency_key: Option<&str>,
    ) -> sqlx::Result<String> {
        let names = [Some(workflow), idempotency_key, None, None];
        Ok(JobRef::Inbox(self.insert_workflow_command(connection, names, payload).await?)
            .to_string())
    }

    pub async fn signal_workflow(
        &self,
        connection: &mut impl Connection,
        run: RunName<'_>,
        signal: &str,
        data: &impl Serialize,
    ) -> sqlx::Result<()> {
        let names = match run {
            RunName::Id(id) => [None, None, Some(id), Some(signal)],
            RunName::Key(workflow, key) => [Some(workflow), Some(key), None, Some(signal)],
        };
        self.insert_workflow_command(connection, names, data).await.map(drop)
    }

    async fn insert_workflow_command(
        &self,
        connection: &mut impl Connection,
        names: [Option<&str>; 4],
        payload: &impl Serialize,
    ) -> sqlx::Result<i64> {
        validate_run_columns(names).map_err(to_encode_error)?;
        let payload = Json::from_value(payload).map_err(to_encode_error)?;
        let values = names.into_iter().chain([Some(payload.as_str())]).map(to_text_value);
        let rows = Rows { columns: RUN_COLUMNS.into(), values: vec![values.collect()] };
        connection.insert_rows(self, rows).await?.pop().ok_or(sqlx::Error::RowNotFound)
    }

    /// `qualify` formats the schema as the database's prefix for a table name.
    fn build_insert<DB: Database>(
        &self,
        qualify: fn(&str) -> String,
        Rows { columns, values }: Rows,
    ) -> QueryBuilder<DB>
    where
        for<'a> Option<String>: Encode<'a, DB> + Type<DB>,
        for<'a> Option<i64>: Encode<'a, DB> + Type<DB>,
    {
        let schema = self.schema.as_deref().map(qualify).unwrap_or_default();
        let mut query =
            QueryBuilder::new(format!("INSERT INTO {schema}{}inbox ({columns}) ", self.prefix));
        query.push_values(values, |mut row, row_values| {
            for value in row_values {
                match value {
                    ColumnValue::Text(text) => row.push_bind(text),
                    ColumnValue::Integer(number) => row.push_bind(number),
                };
            }
        });
        query
    }
}

fn to_encode_error(error: Invalid) -> sqlx::Error {
    sqlx::Error::Encode(error.into())
}

/// Rejects the values that the field types allow but that would make the supervisor bury the job.
fn validate_job(job: &NewJob) -> Result<(), Invalid> {
    job.validate_keys()?;
    let timeout = job.timeout.and_then(|Timeout(duration)| duration).map(Span);
    if timeout.is_some_and(|Span(duration)| duration.is_zero()) {
        return Err(Invalid("`timeout` cannot be 0; for no limit use `Timeout(None)`".into()));
    }
    let backoff_steps = match &job.backoff {
        Some(Backoff::Steps(steps)) if steps.is_empty() => {
            return Err(Invalid("`backoff` needs at least one duration".into()));
        }
        Some(Backoff::Steps(steps)) => &steps[..],
        _ => &[],
    };
    let durations = [("delay", job.delay), ("expires", job.expires), ("timeout", timeout)];
    let backoff = backoff_steps.iter().map(|&step| ("backoff", Some(step)));
    for (field, duration) in durations.into_iter().chain(backoff) {
        Span::from_seconds(duration.unwrap_or_default().0.as_secs_f64())
            .map_err(|error| Invalid(format!("`{field}`: {error}")))?;
    }
    Ok(())
}

/// Takes the values in the order of [`RUN_COLUMNS`].
fn validate_run_columns([workflow, key, run, signal]: [Option<&str>; 4]) -> Result<(), Invalid> {
    workflow.into_iter().chain(signal).try_for_each(|name| name.parse::<Name>().map(drop))?;
    if let Some(run) = run.filter(|run| run.parse::<JobRef>().is_err()) {
        return Err(Invalid(format!("{run:?} is not a run id or a receipt such as i42")));
    }
    NewJob::check_idempotency_key(key)
}

/// Yields each option column that a producer writes, with the function that formats its value.
fn list_option_columns() -> impl Iterator<Item = (&'static str, fn(&NewJob) -> ColumnValue)> {
    JOB_OPTIONS.iter().filter_map(|option| option.inbox_column.zip(option.format_column))
}

fn build_job_rows(jobs: &[NewJob]) -> Rows {
    let option_columns = list_option_columns().map(|(column, _)| column);
    let columns = Vec::from_iter(["handler", "payload"].into_iter().chain(option_columns));
    let rows = jobs.iter().map(|job| {
        let texts = [&job.handler, job.payload.as_str()].map(|text| to_text_value(Some(text)));
        texts.into_iter().chain(list_option_columns().map(|(_, format)| format(job))).collect()
    });
    Rows { columns: columns.join(", "), values: rows.collect() }
}

fn to_text_value(text: Option<&str>) -> ColumnValue {
    ColumnValue::Text(text.map(String::from))
}

#[cfg(feature = "postgres")]
impl Connection for sqlx::PgConnection {
    async fn insert_rows(&mut self, producer: &Producer, rows: Rows) -> sqlx::Result<Vec<i64>> {
        let mut query =
            producer.build_insert::<sqlx::Postgres>(|schema| format!("\"{schema}\"."), rows);
        query.push(" RETURNING id").build_query_scalar().fetch_all(self).await
    }
}

#[cfg(feature = "mysql")]
impl Connection for sqlx::MySqlConnection {
    async fn insert_rows(&mut self, producer: &Producer, rows: Rows) -> sqlx::Result<Vec<i64>> {
        let row_count = rows.values.len() as i64;
        let mut query = producer.build_insert::<sqlx::MySql>(|schema| format!("`{schema}`."), rows);
        let first_id = query.build().execute(&mut *self).await?.last_insert_id() as i64;
        let mut step = 1;
        if row_count != 1 {
            let sql = "SELECT CAST(@@auto_increment_increment AS SIGNED)";
            step = sqlx::query_scalar::<_, i64>(sql).fetch_one(self).await?;
        }
        Ok((0..row_count).map(|index| first_id + index * step).collect())
    }
}

#[cfg(feature = "sqlite")]
impl Connection for sqlx::SqliteConnection {
    async fn insert_rows(&mut self, producer: &Producer, rows: Rows) -> sqlx::Result<Vec<i64>> {
        let row_count = rows.values.len() as i64;
        let mut query = producer.build_insert::<sqlx::Sqlite>(|schema| format!("{schema}_"), rows);
        let last_id = query.build().execute(self).await?.last_insert_rowid();
        Ok((last_id + 1 - row_count..=last_id).collect())
    }
}
