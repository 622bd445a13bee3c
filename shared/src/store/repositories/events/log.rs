//! Searching and streaming the event log. An `events` row lists job ids, and `attempts` has each
//! job's details.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use super::attempt_texts::add_attempt_texts;
use crate::model::{
    Event, Invalid, JobError, JobId, LogEntry, Name, Outcome, RunId, Timestamp, count_fitting_items,
};
use crate::store::engine::{
    FromRow, Row, Session, Store, Transaction, Value, define_row, to_json, values,
};
use crate::store::lifecycle::events::build_job_entry;
use crate::store::subscribers::event_log::{LOG_WRITER_COUNT, get_row_keys};
use crate::store::tables::columns::build_equality_conditions;
use crate::store::tables::jobs::load_jobs_without_payloads;
use crate::store::tables::workflows::{load_entries, load_run};
use crate::store::types::{Result, parse_id_list};

/// A position is an `events` row id shifted left by this many bits, plus an offset within the row.
const ROW_OFFSET_BITS: u32 = 20;
/// Rows are in commit order, which differs from timestamp order by less than this.
const MAX_COMMIT_DELAY: Duration = Duration::from_secs(10);
/// A job that has been claimed for this long has started, because it would otherwise be released.
const MIN_STARTED_CLAIM_AGE: Duration = Duration::from_millis(150);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A cursor reads at most this many rows, bytes of id lists and jobs at a time.
const PAGE_SIZE: usize = 500;
const MAX_ID_LIST_BYTES: usize = 16 << 10;
const MAX_PAGE_JOBS: usize = 1000;

/// Has no `ORDER BY`, with which PostgreSQL would scan the whole log in id order.
const SELECT_JOB_EVENTS: &str = "SELECT {columns} FROM @events WHERE job_id IN ?";
const SELECT_EVENTS: &str = "SELECT {columns} FROM @events WHERE id IN ?";
const SELECT_ATTEMPT_TIMES: &str = "SELECT {columns} FROM @attempts WHERE job_id IN ?";
const SELECT_JOB_ATTEMPTS: &str = "SELECT {columns} FROM @attempts JOIN @jobs ON id = job_id
    WHERE job_id IN ? ORDER BY job_id, number";

/// A log entry with its position, which increases through the log.
type PositionedEntry = (i64, LogEntry);

define_row! {
    struct EventRow<'r> {
        id: i64,
        at: Timestamp,
        attempt: i64,
        job_id: Option<i64>,
        event: Event,
        queue: Name,
        handler: Name,
        id_list: &'r str = "jobs",
        error: Option<JobError>,
    }
}

define_row! {
    struct AttemptRow {
        number: i64,
        outcome: Outcome,
        queue: Name,
        handler: Name,
        number_if_output: Option<i64> = "CASE WHEN output IS NOT NULL THEN number END",
        id: JobId,
    }
}

define_row! {
    struct AttemptTimesRow {
        job_id: i64,
        number: i64,
        started_at: Timestamp,
        finished_at: Timestamp,
    }
}

impl EventRow<'_> {
    /// Returns an entry without attempt details for each job or run, in order. Positions are even,
    /// so that `add_attempt_times` can split an entry into a start and an end.
    fn into_entries(self) -> Vec<PositionedEntry> {
        let template = LogEntry {
            attempt: Some(self.attempt).filter(|number| *number > 0),
            error: self.error,
            ..LogEntry::new(self.at, self.event, self.handler)
        };
        let queue = Some(self.queue);
        let build_entry = |id| match self.event.is_workflow_event() {
            true => LogEntry { workflow: Some(RunId(id)), ..template.clone() },
            false => LogEntry { job: Some(JobId(id)), queue: queue.clone(), ..template.clone() },
        };
        let ids = parse_id_list(self.id_list).chain(self.job_id);
        (self.id << ROW_OFFSET_BITS..).step_by(2).zip(ids.map(build_entry)).collect()
    }
}

/// Runs `sql`, whose `{columns}` are those of `EventRow`, and sorts the rows by id.
async fn fetch_sorted_event_rows(
    session: &mut Session,
    sql: &str,
    values: &[Value<'_>],
) -> Result<Vec<Row>> {
    let mut rows = session.fetch_rows(&EventRow::expand_columns(sql), values).await?;
    rows.sort_by_key(|row| row.decode::<i64>().ok());
    Ok(rows)
}

/// Each item of `jobs` is a job id and the position to assign to that job's first entry.
async fn load_job_entries(
    transaction: &mut Transaction,
    jobs: &[(i64, i64)],
) -> Result<Vec<PositionedEntry>> {
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let (ids, mut entries) = (Vec::from_iter(jobs.iter().map(|(id, _)| *id)), Vec::new());
    for row in transaction.fetch_all::<AttemptRow>(SELECT_JOB_ATTEMPTS, &values![&ids]).await? {
        let (job, queue, attempt) = (Some(row.id), Some(row.queue), Some(row.number));
        let template =
            LogEntry::new(transaction.now, Event::from_outcome(row.outcome), row.handler);
        let entry = LogEntry { job, queue, attempt, ..template };
        if row.number_if_output.is_some() {
            entries.push((0, LogEntry { event: Event::Debug, ..entry.clone() }));
        }
        entries.push((0, entry));
    }
    let mut next_positions = BTreeMap::from_iter(jobs.iter().copied());
    let keys = Vec::from_iter(BTreeSet::from_iter(ids.into_iter().flat_map(get_row_keys)));
    for row in fetch_sorted_event_rows(transaction, SELECT_JOB_EVENTS, &values![&keys]).await? {
        entries.extend(
            row.decode::<EventRow>()?
                .into_entries()
                .into_iter()
                .filter(|(_, entry)| next_positions.contains_key(&entry.get_subject_id())),
        );
    }
    let mut entries = add_attempt_times(transaction, entries).await?;
    entries.sort_by_key(|(_, entry)| entry.at);
    for (position, entry) in &mut entries {
        let next_position = next_positions.entry(entry.get_subject_id()).or_default();
        (*position, *next_position) = (*next_position, *next_position + 1);
    }
    Ok(entries)
}

/// Adds each attempt's times, and inserts its `Started` entry. An entry whose attempt was deleted
/// gets neither.
async fn add_attempt_times(
    session: &mut Session,
    entries: Vec<PositionedEntry>,
) -> Result<Vec<PositionedEntry>> {
    let with_attempts = entries.iter().filter(|(_, entry)| entry.attempt.is_some());
    let job_ids = BTreeSet::from_iter(with_attempts.map(|(_, entry)| entry.get_subject_id()));
    let rows: Vec<AttemptTimesRow> =
        session.fetch_all(SELECT_ATTEMPT_TIMES, &values![&Vec::from_iter(job_ids)]).await?;
    let attempts = BTreeMap::from_iter(rows.iter().map(|row| ((row.job_id, row.number), row)));
    let mut detailed = Vec::new();
    for (position, mut entry) in entries {
        let key = entry.attempt.map(|number| (entry.get_subject_id(), number));
        if let Some(attempt) = key.and_then(|key| attempts.get(&key)) {
            let AttemptTimesRow { started_at, finished_at, .. } = **attempt;
            entry.at = finished_at;
            if entry.event != Event::Debug {
                let start = LogEntry { at: started_at, event: Event::Started, ..entry.clone() };
                detailed.push((position, start));
                entry.seconds = Some(finished_at.duration_since(started_at).as_secs_f64());
            }
        }
        detailed.extend((entry.event != Event::Started).then_some((position + 1, entry)));
    }
    Ok(detailed)
}

#[derive(Debug, Clone, Default)]
pub struct LogFilter {
    pub job: Option<JobId>,
    pub workflow: Option<RunId>,
    pub handler: Option<Name>,
    pub queue: Option<Name>,
    pub event: Option<Event>,
    pub since: Option<Timestamp>,
}

impl LogFilter {
    pub fn matches_entry(&self, entry: &LogEntry) -> bool {
        (self.job.is_none() || self.job == entry.job)
            && self.handler.as_ref().is_none_or(|handler| *handler == entry.handler)
            && (self.queue.is_none() || self.queue == entry.queue)
            && self.event.is_none_or(|event| event == entry.event)
            && self.since.is_none_or(|since| since <= entry.at)
    }

    fn matches_entry_before_position(
        &self,
        (position, entry): &PositionedEntry,
        end_position: i64,
    ) -> bool {
        *position < end_position && self.matches_entry(entry)
    }
}

/// Returns the newest `limit` matching entries before `end_position`, each with its position. They
/// lack the errors and output of attempts, which `complete_log_page` adds.
pub async fn search_log(
    store: &Store,
    filter: &LogFilter,
    end_position: i64,
    limit: usize,
) -> Result<Vec<(i64, LogEntry)>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let mut filter = filter.clone();
    filter.since = filter.since.max(transaction.policy.log_begins);
    let mut entries = match (filter.workflow, filter.job) {
        (Some(run_id), _) => {
            Box::pin(search_run_log(&mut transaction, run_id, &filter, end_position, limit)).await?
        }
        (_, Some(job_id)) => load_job_entries(&mut transaction, &[(job_id.0, 0)]).await?,
        _ => scan_events(&mut transaction, &filter, end_position, limit).await?,
    };
    entries.retain(|entry| filter.matches_entry_before_position(entry, end_position));
    entries.sort_unstable_by_key(|(position, _)| -position);
    entries.truncate(limit);
    transaction.end_read().await.map(|()| entries)
}

/// Returns at least the newest `limit` matches, if that many exist.
async fn scan_events(
    session: &mut Session,
    filter: &LogFilter,
    mut end_position: i64,
    limit: usize,
) -> Result<Vec<PositionedEntry>> {
    let (mut conditions, filter_values) = build_equality_conditions([
        ("event", filter.event.filter(|event| *event != Event::Started).map(Event::as_str)),
        ("handler", filter.handler.as_deref()),
        ("queue", filter.queue.as_deref()),
    ]);
    conditions += if filter.event == Some(Event::Started) { "attempt > 0 AND" } else { "" };
    let sql = format!(
        "SELECT {{columns}} FROM @events WHERE {conditions} id <= ? ORDER BY id DESC LIMIT 200"
    );
    let (sql, mut matches) = (EventRow::expand_columns(&sql), Vec::new());
    while matches.len() < limit {
        let values = [&filter_values[..], &values![(end_position - 1) >> ROW_OFFSET_BITS]].concat();
        let mut page = Vec::new();
        for row in session.fetch_rows(&sql, &values).await? {
            let entries = row.decode::<EventRow>()?.into_entries().into_iter().rev();
            page.extend(entries.filter(|(position, _)| *position < end_position));
            if page.len() > limit {
                break;
            }
        }
        page.truncate(limit + 1);
        let Some(&(oldest_position, LogEntry { at: oldest_time, .. })) = page.last() else { break };
        let entries = add_attempt_times(session, page).await?.into_iter();
        matches.extend(
            entries.filter(|entry| filter.matches_entry_before_position(entry, end_position)),
        );
        if filter.since.is_some_and(|since| oldest_time + MAX_COMMIT_DELAY < since) {
            break;
        }
        end_position = oldest_position;
    }
    Ok(matches)
}

/// Returns at least the newest `limit` matches among the events of a run and its jobs. From its high
/// bits down, a position has a timeline entry id, the index of a job that the entry started (16
/// bits), and the index of that job's event (16 bits).
async fn search_run_log(
    transaction: &mut Transaction,
    run_id: RunId,
    filter: &LogFilter,
    end_position: i64,
    limit: usize,
) -> Result<Vec<PositionedEntry>> {
    let Some((run, plan)) = load_run(transaction, run_id).await? else { return Ok(Vec::new()) };
    let (mut last_id, mut matches) = (run.entries.min((end_position >> 32) as u32), Vec::new());
    while last_id > 0 && matches.len() < limit {
        let first_id = last_id.saturating_sub(2000) + 1;
        let page = load_entries(transaction, run_id, first_id..=last_id, false).await?;
        for entry in page.into_iter().rev() {
            let start_position = i64::from(entry.id) << 32;
            let run_entry = entry.event.to_log_event().map(|event| {
                let template = LogEntry::new(entry.at, event, plan.get_name().clone());
                (start_position, LogEntry { error: entry.error.clone(), ..template })
            });
            let positions = (start_position..end_position).step_by(1 << 16);
            let jobs = Vec::from_iter(entry.jobs.iter().map(|(_, job_id)| *job_id).zip(positions));
            let entries = run_entry.into_iter().chain(load_job_entries(transaction, &jobs).await?);
            let entries = entries
                .map(|(position, entry)| (position, LogEntry { workflow: Some(run_id), ..entry }));
            matches.extend(
                entries.filter(|entry| filter.matches_entry_before_position(entry, end_position)),
            );
            if matches.len() >= limit {
                break;
            }
        }
        last_id = first_id - 1;
    }
    Ok(matches)
}

pub struct LogCursor {
    store: Store,
    /// For each log writer, the id of the last row that was read.
    last_ids: Vec<i64>,
    /// The position of the first unread job of a row that did not fit in one page.
    partial_position: Option<i64>,
    opened_at: Timestamp,
    /// The jobs whose start was emitted but whose end was not. Such a job may have been released.
    running_ids: HashSet<i64>,
    is_lagging: bool,
}

/// Returns a cursor at the current end of the log.
pub async fn open_log_cursor(store: &Store) -> Result<LogCursor> {
    let subqueries = (0..LOG_WRITER_COUNT)
        .map(|writer| format!("(SELECT max(id) FROM @events WHERE writer = {writer})"));
    let sql = format!("SELECT {}", Vec::from_iter(subqueries).join(", "));
    let mut transaction = Transaction::begin_read(store).await?;
    let last_ids: [Option<i64>; LOG_WRITER_COUNT as usize] =
        transaction.fetch_one(&sql, &[]).await?;
    let (last_ids, opened_at) = (last_ids.map(Option::unwrap_or_default).into(), transaction.now);
    transaction.end_read().await?;
    let (store, running_ids) = (store.clone(), HashSet::new());
    Ok(LogCursor {
        store,
        last_ids,
        partial_position: None,
        opened_at,
        running_ids,
        is_lagging: false,
    })
}

impl LogCursor {
    /// Returns the position as text that `set_position` accepts.
    pub fn get_position(&self) -> String {
        to_json(&Vec::from_iter(self.last_ids.iter().chain(&self.partial_position)))
    }

    /// Resumes from another cursor's `position`. The start of a job that was running at that
    /// position is emitted again.
    pub fn set_position(&mut self, position: &str) -> Result<(), Invalid> {
        let writer_count = self.last_ids.len();
        self.last_ids = serde_json::from_str::<Vec<i64>>(position)
            .ok()
            .filter(|numbers| (writer_count..=writer_count + 1).contains(&numbers.len()))
            .ok_or_else(|| Invalid(format!("{position:.200?} is not a valid event id")))?;
        self.partial_position = self.last_ids.split_off(writer_count).pop();
        Ok(())
    }

    /// Calls `read_entries` after `POLL_INTERVAL`, or immediately if the cursor is lagging.
    pub async fn wait_for_entries(&mut self) -> Result<Vec<LogEntry>> {
        if !std::mem::take(&mut self.is_lagging) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        self.read_entries().await
    }

    /// Returns the entries since the last successful call, oldest first and each exactly once. A
    /// `Started` entry is emitted while its job runs, or with the job's end if the job is short.
    async fn read_entries(&mut self) -> Result<Vec<LogEntry>> {
        let mut transaction = Transaction::begin_read(&self.store).await?;
        let (rows, has_more_rows) = self.list_next_rows(&mut transaction).await?;
        let (page, next_position) = self.load_page(&mut transaction, &rows).await?;
        let next_row_id = next_position.map(|position| position >> ROW_OFFSET_BITS);
        let completed_rows = rows.into_iter().take_while(|(_, id)| Some(*id) != next_row_id);
        let is_lagging = has_more_rows || next_position.is_some();
        let mut entries = Vec::from_iter(page.into_iter().map(|(_, entry)| entry));
        let mut running_ids = self.running_ids.clone();
        entries.retain(|entry| {
            entry.event != Event::Started || !running_ids.remove(&entry.get_subject_id())
        });
        // While the cursor lags, the current claims are newer than the events that it has read.
        if !is_lagging {
            entries.extend(self.load_new_starts(&mut transaction, &mut running_ids).await?);
        }
        transaction.end_read().await?;
        for (writer, id) in completed_rows {
            self.last_ids[writer] = id;
        }
        (self.partial_position, self.running_ids) = (next_position, running_ids);
        self.is_lagging = is_lagging;
        entries.sort_by_key(|entry| entry.at);
        Ok(entries)
    }

    /// Returns the writer and id of the next rows, starting with the partially read one, and whether
    /// more rows may follow.
    async fn list_next_rows(&self, session: &mut Session) -> Result<(Vec<(usize, i64)>, bool)> {
        let subqueries = (0..LOG_WRITER_COUNT).map(|writer| {
            format!(
                "SELECT * FROM (
                     SELECT writer, id, CAST(coalesce(octet_length(jobs), 0) AS bigint) AS size FROM @events
                     WHERE writer = {writer} AND id > ? ORDER BY id LIMIT {PAGE_SIZE}) AS part"
            )
        });
        let sql = Vec::from_iter(subqueries).join(" UNION ALL ");
        let values = Vec::from_iter(self.last_ids.iter().map(|id| Value::from(*id)));
        let mut rows: Vec<(usize, i64, usize)> = session.fetch_all(&sql, &values).await?;
        let partial_id = self.partial_position.map(|position| position >> ROW_OFFSET_BITS);
        rows.sort_by_key(|(_, id, _)| (Some(*id) != partial_id, *id));
        let sizes = rows.iter().take(PAGE_SIZE).map(|(.., size)| *size);
        let row_count = count_fitting_items(sizes, MAX_ID_LIST_BYTES);
        let keys = rows[..row_count].iter().map(|(writer, id, _)| (*writer, *id)).collect();
        Ok((keys, row_count < rows.len() || row_count == PAGE_SIZE))
    }

    /// Returns the leading unread entries of `rows`, and the position of the first job that did not
    /// fit, if any.
    async fn load_page(
        &self,
        session: &mut Session,
        rows: &[(usize, i64)],
    ) -> Result<(Vec<PositionedEntry>, Option<i64>)> {
        if rows.is_empty() {
            return Ok((Vec::new(), None));
        }
        let (ids, mut page) = (Vec::from_iter(rows.iter().map(|(_, id)| *id)), Vec::new());
        let mut rows = fetch_sorted_event_rows(session, SELECT_EVENTS, &values![&ids]).await?;
        rows.sort_by_key(|row| row.decode().ok() != Some(ids[0]));
        let start = self.partial_position.unwrap_or(0);
        let read_positions = (start >> ROW_OFFSET_BITS << ROW_OFFSET_BITS)..start;
        for row in rows {
            let entries = row.decode::<EventRow>()?.into_entries().into_iter();
            page.extend(entries.filter(|(position, _)| !read_positions.contains(position)));
            if page.len() > MAX_PAGE_JOBS {
                break;
            }
        }
        let mut next_position = page.get(MAX_PAGE_JOBS).map(|(position, _)| *position);
        page.truncate(MAX_PAGE_JOBS);
        let mut page = add_attempt_times(session, page).await?;
        let entry_count = add_attempt_texts(session, &mut page).await?;
        if let Some(&(end_position, _)) = page.get(entry_count) {
            // An attempt's start is emitted on the same page as its end.
            next_position = Some(end_position & !1);
            page.truncate(entry_count);
            page.pop_if(|(position, _)| Some(*position) == next_position);
        }
        Ok((page, next_position))
    }

    /// Returns a `Started` entry for each running job that is not in `running_ids`, and adds its id.
    async fn load_new_starts(
        &self,
        transaction: &mut Transaction,
        running_ids: &mut HashSet<i64>,
    ) -> Result<Vec<LogEntry>> {
        let values = values![self.opened_at, transaction.now - MIN_STARTED_CLAIM_AGE];
        let mut claim_times = BTreeMap::new();
        let sql = "SELECT claimed_at, jobs FROM @claims WHERE claimed_at >= ? AND claimed_at < ?";
        for row in transaction.fetch_rows(sql, &values).await? {
            let (claimed_at, id_list): (Timestamp, &str) = row.decode()?;
            claim_times.extend(parse_id_list(id_list).map(|id| (id, claimed_at)));
        }
        let new_ids = claim_times.keys().copied().filter(|id| running_ids.insert(*id));
        let jobs = load_jobs_without_payloads(transaction, &Vec::from_iter(new_ids)).await?;
        let starts = jobs.into_iter().map(|job| LogEntry {
            attempt: Some(job.get_attempt_number().into()),
            ..build_job_entry(claim_times[&job.id.0], Event::Started, &job)
        });
        Ok(starts.collect())
    }
}
