//! Schedules and their ticks. A tick enqueues its job in the transaction that locks the schedule's
//! row, so concurrent tickers enqueue one job per tick.

use std::{collections::BTreeMap, convert::identity, time::Duration};

use super::jobs::find_unfinished_jobs;
use crate::model::{
    JobId, Name, NewJob, Policy, Schedule, ScheduleState, Span, Timestamp, count_fitting_items,
};
use crate::store::commit::{commit_transaction, write_transaction};
use crate::store::engine::{
    Conflict, FromRow, RowReader, Session, Store, Transaction, define_row, to_json, values,
};
use crate::store::lifecycle::enqueue::enqueue_jobs;
use crate::store::types::Result;

/// How often a schedule with a pending tick checks whether its last job has finished.
const PENDING_TICK_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The maximum number of schedules that one transaction stores or ticks.
const BATCH_SIZE: usize = 256;
/// Bounds the total size of the definitions that one transaction ticks, and of the jobs that it
/// holds in memory at a time.
const MAX_BATCH_BYTES: usize = 4 << 20;

const SCHEDULES_TABLE: &str =
    "@schedules (name, definition, declared, paused, next_at, owed, last_at, last_job, wake_at)";
const LOCK_SCHEDULES: &str = "SELECT {columns} FROM @schedules {by key} WHERE name IN ? FOR UPDATE";
const SELECT_NEXT_SCHEDULES: &str = "SELECT {columns} FROM @schedules
    WHERE wake_at IS NOT NULL AND (declared = 0 OR name IN ?) AND NOT (name IN ?)
    ORDER BY wake_at LIMIT ?";

define_row! {
    struct NextSchedule {
        name: String,
        wake_at: Timestamp,
        last_job: Option<JobId>,
        now: Timestamp = "{now}",
        definition_bytes: usize = "CAST(octet_length(definition) AS bigint)",
    }
}

#[derive(Debug, Clone)]
pub struct ScheduleRecord {
    pub name: Name,
    /// The error is the reason that the schedule is unusable.
    pub schedule: Result<Schedule, String>,
    /// The schedule is from a config file, and ticks only on hosts whose config contains it.
    pub declared: bool,
    pub paused: bool,
    pub state: ScheduleState,
    pub last_at: Option<Timestamp>,
    pub last_job: Option<JobId>,
    /// The stored JSON, which is preserved even if this host cannot parse it.
    definition: String,
}

/// The outcome for a schedule that was due.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Tick {
    Enqueued(Vec<JobId>),
    Skipped(&'static str),
    Invalid(String),
}

#[derive(Debug, Clone, Default)]
pub struct TickResult {
    pub ticks: Vec<(Name, Tick)>,
    /// The time until the next schedule is due.
    pub next_due: Option<Duration>,
}

impl<'r> FromRow<'r> for ScheduleRecord {
    const COLUMNS: &'static str =
        ", name, definition, declared, paused, next_at, owed, last_at, last_job";

    fn from_row(reader: &mut RowReader<'r>) -> Result<Self> {
        let (name, bytes, declared, paused) = reader.read()?;
        let (next_at, pending_ticks, last_at, last_job) = reader.read()?;
        let schedule = serde_json::from_slice(bytes)
            .map_err(|error| format!("its stored definition is corrupt: {error}"));
        let definition = String::from_utf8_lossy(bytes).into();
        let state = ScheduleState { next_at, pending_ticks };
        Ok(Self { name, schedule, declared, paused, state, last_at, last_job, definition })
    }
}

impl ScheduleRecord {
    /// Keeps the next tick of `previous` if its timing equals that of `schedule`.
    fn new(
        previous: Option<&Self>,
        (name, schedule): (&Name, &Schedule),
        declared: bool,
        now: Timestamp,
    ) -> Result<Self> {
        schedule.validate_schedule(now)?;
        let has_same_timing = |record: &&Self| {
            record.schedule.as_ref().is_ok_and(|stored| stored.timing == schedule.timing)
        };
        let state = match previous.filter(has_same_timing) {
            Some(record) => record.state,
            None => build_initial_state(schedule, now)?,
        };
        let (paused, last_at, last_job) = previous
            .map_or((false, None, None), |record| (record.paused, record.last_at, record.last_job));
        let (name, definition, schedule) = (name.clone(), to_json(schedule), Ok(schedule.clone()));
        Ok(Self { name, schedule, declared, paused, state, last_at, last_job, definition })
    }

    /// Returns the time at which a ticker must next check this schedule.
    fn compute_wake_time(&self, now: Timestamp) -> Option<Timestamp> {
        let poll_at = (self.state.pending_ticks > 0).then_some(now + PENDING_TICK_POLL_INTERVAL);
        self.state.next_at.into_iter().chain(poll_at).min().filter(|_| !self.paused)
    }

    /// Advances `state` past the due ticks and returns their jobs, which are built on demand. If
    /// there are none, the error is
    /// the outcome to report, if any. `is_busy` means that `last_job` has not finished.
    fn advance_ticks(
        &mut self,
        now: Timestamp,
        is_busy: bool,
        policy: &Policy,
    ) -> Result<impl ExactSizeIterator<Item = NewJob> + use<>, Option<Tick>> {
        let ScheduleState { next_at, pending_ticks } = self.state;
        let advanced = self.schedule.clone().and_then(|schedule| {
            let result = schedule.advance_ticks(&mut self.state, now, is_busy);
            Ok((result.map_err(|error| error.0)?, schedule))
        });
        let (job_count, Schedule { job, jitter, .. }) = advanced.map_err(|message| {
            self.schedule = Err(message.clone());
            Tick::Invalid(message)
        })?;
        let is_rejected = policy.is_rejecting_jobs(policy.resolve_queue(&job, policy));
        let build_job = move |_| {
            let jitter = jitter.unwrap_or_default().0.mul_f64(fastrand::f64());
            NewJob { delay: Some(Span(job.delay.unwrap_or_default().0 + jitter)), ..job.clone() }
        };
        let was_due = next_at.is_some_and(|next_at| next_at <= now);
        let skip_reason = match job_count {
            // No tick was due, or the due tick became pending.
            0 if !was_due || self.state.pending_ticks > pending_ticks => return Err(None),
            0 if is_busy || pending_ticks > 0 => "its last job has not finished",
            0 => "it was missed",
            _ if is_rejected => "its queue takes no new jobs",
            _ => return Ok((0..job_count).map(build_job)),
        };
        Err(Some(Tick::Skipped(skip_reason)))
    }
}

fn build_initial_state(schedule: &Schedule, now: Timestamp) -> Result<ScheduleState> {
    Ok(ScheduleState { next_at: schedule.timing.find_first_tick(now)?, pending_ticks: 0 })
}

pub async fn list_schedules(store: &Store) -> Result<Vec<ScheduleRecord>> {
    let sql = "SELECT {columns} FROM @schedules ORDER BY name";
    Session::open_reader(store).await?.fetch_all(sql, &[]).await
}

/// Returns `None`, and stores nothing, if `name` exists and `should_replace` is false.
pub async fn put_schedule(
    store: &Store,
    name: &Name,
    schedule: &Schedule,
    should_replace: bool,
) -> Result<Option<ScheduleRecord>> {
    Ok(put_schedules(store, &[(name, schedule)], false, should_replace).await?.pop())
}

/// Stores those of a config file's `schedules` that are new or changed.
pub async fn declare_schedules(store: &Store, schedules: &BTreeMap<Name, Schedule>) -> Result<()> {
    if schedules.is_empty() {
        return Ok(());
    }
    let records = list_schedules(store).await?.into_iter().filter(|record| record.declared);
    let stored = BTreeMap::from_iter(records.map(|record| (record.name, record.definition)));
    let changed =
        schedules.iter().filter(|(name, schedule)| stored.get(*name) != Some(&to_json(schedule)));
    for batch in Vec::from_iter(changed).chunks(BATCH_SIZE) {
        put_schedules(store, batch, true, true).await?;
    }
    Ok(())
}

async fn put_schedules(
    store: &Store,
    schedules: &[(&Name, &Schedule)],
    is_declared: bool,
    should_replace: bool,
) -> Result<Vec<ScheduleRecord>> {
    write_transaction!(store, |transaction| {
        transaction.acquire_locks(&["schedules"]).await?;
        let names = schedules.iter().map(|(name, _)| &***name).collect();
        let (stored, now) = (lock_schedules(transaction, names).await?, transaction.now);
        let mut records = Vec::new();
        for &(name, schedule) in schedules {
            let previous = stored.iter().find(|record| record.name == *name);
            if should_replace || previous.is_none() {
                records.push(ScheduleRecord::new(previous, (name, schedule), is_declared, now)?);
            }
        }
        write_schedules(transaction, &records).await?;
        transaction.changes.should_wake = true;
        transaction.changes.audited_count = records.len();
        records
    })
}

/// Ticks that become due during a pause are skipped.
pub async fn set_schedule_paused(
    store: &Store,
    name: &Name,
    is_paused: bool,
) -> Result<Option<ScheduleRecord>> {
    let mut transaction = Transaction::begin_write(store).await?;
    let mut record = lock_schedules(&mut transaction, vec![name]).await?.pop();
    let now = transaction.now;
    if let Some(record) = record.as_mut().filter(|record| record.paused != is_paused) {
        record.paused = is_paused;
        let is_overdue = record.state.next_at.is_some_and(|next_at| next_at <= now);
        if let Some(schedule) = record.schedule.as_ref().ok().filter(|_| is_overdue) {
            record.state = build_initial_state(schedule, now)?;
        }
        write_schedules(&mut transaction, std::slice::from_ref(record)).await?;
        transaction.changes.should_wake = true;
        transaction.changes.audited_count = 1;
    }
    commit_transaction(transaction).await.map(|()| record)
}

pub async fn remove_schedule(store: &Store, name: &Name) -> Result<Option<ScheduleRecord>> {
    let mut transaction = Transaction::begin_write(store).await?;
    let record = lock_schedules(&mut transaction, vec![name]).await?.pop();
    transaction.execute("DELETE FROM @schedules WHERE name = ?", &values![name]).await?;
    transaction.changes.audited_count = usize::from(record.is_some());
    commit_transaction(transaction).await.map(|()| record)
}

/// Ticks a batch of the due schedules. A schedule from a config file ticks only if it is in
/// `declared`. Those in `excluded`, which this host cannot tick, stay due for other hosts.
pub async fn tick_schedules(
    store: &Store,
    declared: &[Name],
    excluded: &[Name],
) -> Result<TickResult> {
    let declared: Vec<&str> = declared.iter().map(|name| &**name).collect();
    // On MySQL an empty list is NULL, and so is its negation. No schedule has the empty name.
    let excluded: Vec<&str> = excluded.iter().map(|name| &**name).chain([""]).collect();
    let values = values![&declared, &excluded, BATCH_SIZE as i64];
    let rows: Vec<NextSchedule> =
        Session::open_reader(store).await?.fetch_all(SELECT_NEXT_SCHEDULES, &values).await?;
    let row_count =
        count_fitting_items(rows.iter().map(|row| row.definition_bytes), MAX_BATCH_BYTES);
    let due_rows = rows[..row_count].iter().take_while(|row| row.wake_at <= row.now);
    let last_jobs = BTreeMap::from_iter(due_rows.map(|row| (&*row.name, row.last_job)));
    if last_jobs.is_empty() {
        let next_due = rows.first().map(|row| row.wake_at.duration_since(row.now));
        return Ok(TickResult { ticks: Vec::new(), next_due });
    }
    let last_job_ids = Vec::from_iter(last_jobs.values().flatten().map(|id| id.0));
    let unfinished = find_unfinished_jobs(store, &last_job_ids).await?;
    write_transaction!(store, |transaction| {
        let mut records = lock_schedules(transaction, last_jobs.keys().copied().collect()).await?;
        // If another ticker has changed `last_job`, then `unfinished` is stale for that schedule.
        records.retain(|record| {
            !record.paused && last_jobs.get(&*record.name) == Some(&record.last_job)
        });
        let is_unfinished = |job_id: JobId| unfinished.contains_key(&job_id.0);
        let ticks = enqueue_due_ticks(transaction, &mut records, is_unfinished).await?;
        records.retain(|record| record.schedule.is_ok());
        write_schedules(transaction, &records).await?;
        TickResult { ticks, next_due: Some(Duration::ZERO) }
    })
}

async fn lock_schedules(session: &mut Session, names: Vec<&str>) -> Result<Vec<ScheduleRecord>> {
    session.fetch_all(LOCK_SCHEDULES, &values![&names]).await
}

async fn write_schedules(transaction: &mut Transaction, records: &[ScheduleRecord]) -> Result<()> {
    let rows = Vec::from_iter(records.iter().map(|record| {
        let ScheduleRecord { ref name, ref definition, declared, paused, last_at, .. } = *record;
        let (next_at, pending) = (record.state.next_at, i64::from(record.state.pending_ticks));
        let job_id = record.last_job.map(|id| id.0);
        let wake_at = record.compute_wake_time(transaction.now);
        values![name, definition, declared, paused, next_at, pending, last_at, job_id, wake_at]
    }));
    transaction.insert_rows(SCHEDULES_TABLE, &rows, Conflict::Replace(1)).await
}

async fn enqueue_due_ticks(
    transaction: &mut Transaction,
    records: &mut [ScheduleRecord],
    is_unfinished: impl Fn(JobId) -> bool,
) -> Result<Vec<(Name, Tick)>> {
    let now = transaction.now;
    let mut outcomes = Vec::from_iter(records.iter_mut().map(|record| {
        record.advance_ticks(now, record.last_job.is_some_and(&is_unfinished), &transaction.policy)
    }));
    let job_counts =
        Vec::from_iter(outcomes.iter().map(|jobs| jobs.as_ref().map_or(0, |jobs| jobs.len())));
    let (mut receipts, mut chunk, mut chunk_bytes) = (Vec::new(), Vec::new(), 0);
    for job in outcomes.iter_mut().flatten().flatten() {
        chunk_bytes += chunk.push_mut(job).estimate_bytes();
        if chunk_bytes >= MAX_BATCH_BYTES {
            receipts.extend(enqueue_jobs(transaction, &Vec::from_iter(&chunk)).await?);
            (chunk, chunk_bytes) = (Vec::new(), 0);
        }
    }
    receipts.extend(enqueue_jobs(transaction, &Vec::from_iter(&chunk)).await?);
    let (mut receipts, mut ticks, mut rows) = (receipts.into_iter(), Vec::new(), Vec::new());
    for ((record, outcome), job_count) in records.iter_mut().zip(outcomes).zip(job_counts) {
        let ScheduleRecord { name, last_at, last_job, .. } = record;
        let tick = outcome.map_or_else(identity, |_| {
            let enqueued =
                receipts.by_ref().take(job_count).filter(|receipt| !receipt.deduplicated);
            let ids = Vec::from_iter(enqueued.map(|receipt| receipt.id));
            let Some(&last_id) = ids.last() else {
                return Some(Tick::Skipped("its unique key is taken"));
            };
            (*last_at, *last_job) = (Some(now), Some(last_id));
            rows.extend(ids.iter().map(|id| values![*id, &*name]));
            Some(Tick::Enqueued(ids))
        });
        ticks.extend(tick.map(|tick| (name.clone(), tick)));
    }
    transaction.append_rows("@ticks (job_id, name)", &rows).await.map(|()| ticks)
}
