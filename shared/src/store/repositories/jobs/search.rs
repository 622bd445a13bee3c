//! Finds the newest jobs that match a [`JobFilter`], through the indexes of the state tables.

use std::{collections::HashSet, ops::Range, sync::Arc};

use crate::model::{Job, JobId, Name, Status, Timestamp};
use crate::store::engine::{
    Session, Store, Transaction, Value, build_id_condition, build_locking_condition, values,
};
use crate::store::tables::claims::load_claimed_ids;
use crate::store::tables::counts::load_counts;
use crate::store::tables::id_ranges::find_candidate_ranges;
use crate::store::tables::jobs::load_jobs_without_payloads;
use crate::store::tables::ready::{expand_job_ids, list_priority_ranks};
use crate::store::types::{Counts, JobFilter, Result};

const SCAN_PAGE_SIZE: usize = 20_000;
const READY_PAGE_SIZE: usize = 2000;

const SELECT_COMPLETED_IDS: &str =
    "SELECT job_id FROM @attempts WHERE job_id IN ? AND outcome = 'completed' ORDER BY job_id";
const SELECT_READY_PAGE: &str = "SELECT {columns} FROM @ready
    WHERE queue = ? AND tier = ? AND retry = ? AND job_id >= ? AND job_id < ?
    ORDER BY job_id DESC LIMIT ?";

/// Returns the conditions of `filter` on the rows of `table`, each starting with `AND`, and their
/// values. `id_column` is the qualified name of the table's job id column.
fn build_conditions<'a>(
    filter: &'a JobFilter,
    table: &str,
    id_column: &str,
) -> (String, Vec<Value<'a>>) {
    let format_job_column = |column: &str| match table {
        "jobs" | "buried" => column.into(),
        _ => format!("(SELECT {column} FROM @jobs WHERE id = {id_column})"),
    };
    let time_column = match table {
        "buried" | "cancelled" => "finished_at".into(),
        _ => format_job_column("created_at"),
    };
    let schedule_column = format!("(SELECT name FROM @ticks WHERE job_id = {id_column})");
    let error_type = filter.error_type.as_ref().filter(|_| table == "buried");
    let comparisons = [
        (format_job_column("queue"), "=", filter.queue.as_ref().map(Value::from)),
        (format_job_column("handler"), "=", filter.handler.as_ref().map(Value::from)),
        (schedule_column, "=", filter.schedule.as_ref().map(Value::from)),
        ("error_type".into(), "=", error_type.map(Value::from)),
        (time_column.clone(), ">=", filter.from.map(Value::from)),
        (time_column, "<", filter.to.map(Value::from)),
    ];
    let format_condition = |(column, operator, value): (String, &str, Option<Value<'a>>)| {
        Some((format!(" AND {column} {operator} ?"), value?))
    };
    comparisons.into_iter().filter_map(format_condition).unzip()
}

/// Returns the ids of the newest `limit` jobs that match `filter`.
pub async fn find_job_ids(store: &Store, filter: &JobFilter, limit: usize) -> Result<Vec<JobId>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let claimed_ids = load_claimed_ids(&mut transaction).await?;
    let ids = find_matching_ids(&mut transaction, filter, &claimed_ids, limit).await?;
    transaction.end_read().await.map(|()| ids.into_iter().map(JobId).collect())
}

/// Passes the ids that match each of `filters` to `visit_page`, in descending pages, all from one
/// transaction. Returns the latest `finished_at` of any buried or cancelled job.
pub(crate) async fn scan_job_ids(
    store: &Store,
    filters: &[JobFilter],
    mut visit_page: impl FnMut(&JobFilter, &[i64]),
) -> Result<Timestamp> {
    let mut transaction = Transaction::begin_read(store).await?;
    let claimed_ids = load_claimed_ids(&mut transaction).await?;
    for mut filter in filters.iter().cloned() {
        while let ids @ [.., oldest_id] =
            &find_matching_ids(&mut transaction, &filter, &claimed_ids, SCAN_PAGE_SIZE).await?[..]
        {
            visit_page(&filter, ids);
            filter.before = Some(JobId(*oldest_id));
        }
    }
    let sql =
        "SELECT (SELECT max(finished_at) FROM @buried), (SELECT max(finished_at) FROM @cancelled)";
    let [buried_at, cancelled_at]: [Option<Timestamp>; 2] = transaction.fetch_one(sql, &[]).await?;
    transaction.end_read().await.map(|()| buried_at.max(cancelled_at).unwrap_or_default())
}

pub async fn count_buried_jobs(store: &Store, filter: &JobFilter) -> Result<usize> {
    let (conditions, values) = build_conditions(filter, "buried", "candidate.job_id");
    let sql = format!("SELECT count(*) FROM @buried AS candidate WHERE 1 = 1 {conditions}");
    Session::open_reader(store).await?.fetch_one(&sql, &values).await
}

/// Locks and returns those of `ids` that still match `filter` and, if `redrive_count` is set, have
/// been retried that many times. The lock keeps their attempt counters constant, but does not
/// prevent a claim: only `dequeue_jobs` establishes that a pending or failed job is unclaimed.
pub(super) async fn lock_matching_jobs(
    session: &mut Session,
    filter: &JobFilter,
    ids: &[JobId],
    redrive_count: Option<u32>,
) -> Result<Vec<Arc<Job>>> {
    let (table, id_column) = match filter.status {
        Some(Status::Buried) => ("buried", "@buried.job_id"),
        Some(Status::Cancelled) => ("cancelled", "@cancelled.job_id"),
        _ => ("jobs", "@jobs.id"),
    };
    let (conditions, filter_values) = build_conditions(filter, table, id_column);
    let ids = Vec::from_iter(ids.iter().map(|id| id.0));
    let (id_condition, id_values) =
        build_locking_condition(session, &format!("@{table}"), &[], id_column, &ids).await?;
    let sql = format!(
        "SELECT {id_column} FROM @{table} {{by key}}
         WHERE {id_condition} {conditions} ORDER BY {id_column} FOR UPDATE"
    );
    let mut ids: Vec<i64> = session.fetch_all(&sql, &[id_values, filter_values].concat()).await?;
    if filter.status == Some(Status::Completed) {
        ids = session.fetch_all(SELECT_COMPLETED_IDS, &values![&ids]).await?;
    } else if filter.status == Some(Status::Processing) {
        let claimed_ids = load_claimed_ids(session).await?;
        ids.retain(|id| claimed_ids.contains(id));
    }
    let mut jobs = load_jobs_without_payloads(session, &ids).await?;
    jobs.retain(|job| {
        let has_status = match filter.status {
            Some(Status::Pending) => job.retry_state.counted_attempts == 0,
            Some(Status::Failed) => job.retry_state.counted_attempts > 0,
            _ => true,
        };
        has_status && redrive_count.is_none_or(|count| count == job.retry_state.redrives)
    });
    Ok(jobs)
}

/// Returns up to `limit` ids that match `filter`, in descending order.
pub(super) async fn find_matching_ids(
    session: &mut Session,
    filter: &JobFilter,
    claimed_ids: &HashSet<i64>,
    limit: usize,
) -> Result<Vec<i64>> {
    let id_range = 0..filter.before.map_or(i64::MAX, |id| id.0);
    let mut search = JobSearch { session, filter, limit, id_range, ids: Vec::new() };
    match filter.status {
        Some(Status::Buried) => search.scan_table("buried", "1 = 1", &[]).await?,
        Some(Status::Processing) => {
            let ids = Vec::from_iter(claimed_ids.iter().copied());
            search.scan_table("jobs", "id IN ?", &values![&ids]).await?;
        }
        None if let Some(schedule) = &filter.schedule => {
            search.scan_table("ticks", "name = ?", &values![schedule]).await?
        }
        _ => search.scan_id_ranges().await?,
    }
    search.ids.sort_unstable_by(|left, right| right.cmp(left));
    search.ids.truncate(limit);
    Ok(search.ids)
}

/// Accumulates in `ids` the newest `limit` matches within `id_range` from each scanned table.
struct JobSearch<'a> {
    session: &'a mut Session,
    filter: &'a JobFilter,
    limit: usize,
    id_range: Range<i64>,
    ids: Vec<i64>,
}

impl JobSearch<'_> {
    async fn scan_id_ranges(&mut self) -> Result<()> {
        let (status, mut before_id) = (self.filter.status, self.id_range.end);
        let mut queue_counts = load_counts(self.session).await?;
        queue_counts.retain(|queue, _| self.filter.queue.as_ref().is_none_or(|name| name == queue));
        let (is_retry, mut total) =
            (status == Some(Status::Failed), queue_counts.values().sum::<Counts>());
        let mut ready_ranks = Vec::new();
        if status.is_some_and(|status| !status.is_final()) {
            queue_counts.retain(|_, counts| *counts.get_due_count_mut(is_retry) > 0);
            for queue in queue_counts.keys() {
                let priority_ranks = list_priority_ranks(self.session, queue).await?;
                ready_ranks.extend(priority_ranks.into_iter().map(|rank| (queue, rank)));
            }
        }
        let retry_condition = if is_retry { "retry = 1" } else { "retry = 0" };
        let tables = match status {
            None => vec![("jobs", "1 = 1", true)],
            Some(Status::Cancelled) => vec![("cancelled", "1 = 1", total.cancelled > 0)],
            Some(Status::Completed) => {
                vec![("attempts", "outcome = 'completed'", total.completed > 0)]
            }
            _ => vec![
                ("waiting", retry_condition, *total.get_waiting_count_mut(is_retry) > 0),
                (
                    "held",
                    retry_condition,
                    total.limited.min(*total.get_due_count_mut(is_retry)) > 0,
                ),
            ],
        };
        while let ranges @ [.., lowest_range] =
            &find_candidate_ranges(self.session, self.filter, before_id).await?[..]
        {
            for range in ranges {
                self.id_range = range.clone();
                for (table, condition, _) in tables.iter().filter(|(.., has_jobs)| *has_jobs) {
                    self.scan_table(table, condition, &[]).await?;
                }
                for (queue, priority_rank) in &ready_ranks {
                    self.scan_ready_jobs(queue, *priority_rank).await?;
                }
                if self.ids.len() >= self.limit {
                    return Ok(());
                }
            }
            before_id = lowest_range.start;
        }
        Ok(())
    }

    /// Relies on `id_range.start` being a multiple of `BLOCK_SIZE`, so that no block crosses it.
    async fn scan_ready_jobs(&mut self, queue: &Name, rank: i64) -> Result<()> {
        let is_retry = self.filter.status == Some(Status::Failed);
        let target_count = self.ids.len().saturating_add(self.limit);
        let Range { start: first_id, end: mut before_id } = self.id_range;
        let mut page_size = self.limit.min(READY_PAGE_SIZE);
        while self.ids.len() < target_count {
            let values = values![queue, rank, is_retry, first_id, before_id, page_size as i64];
            let rows = self.session.fetch_all(SELECT_READY_PAGE, &values).await?;
            let mut ids = expand_job_ids(rows, page_size);
            ids.sort_unstable();
            let Some(&lowest_id) = ids.first() else { break };
            let (condition, values) = build_id_condition("id", &ids);
            self.scan_table("jobs", &condition, &values).await?;
            (before_id, page_size) = (lowest_id, READY_PAGE_SIZE);
        }
        Ok(())
    }

    async fn scan_table(
        &mut self,
        table: &str,
        condition: &str,
        values: &[Value<'_>],
    ) -> Result<()> {
        let id_column = if table == "jobs" { "candidate.id" } else { "candidate.job_id" };
        let (filter_conditions, filter_values) = build_conditions(self.filter, table, id_column);
        let sql = format!(
            "SELECT {id_column} FROM @{table} AS candidate
             WHERE {condition} {filter_conditions} AND {id_column} >= ? AND {id_column} < ?
             ORDER BY {id_column} DESC LIMIT ?"
        );
        let limit = i64::try_from(self.limit).unwrap_or(i64::MAX);
        let bounds = values![self.id_range.start, self.id_range.end, limit];
        let values = [values, &filter_values, &bounds].concat();
        self.ids.extend(self.session.fetch_all::<i64>(&sql, &values).await?);
        Ok(())
    }
}
