//! Retention: deleting expired rows in bounded batches, and rows that nothing references.

use std::time::Duration;

use crate::model::{Name, RunId, Timestamp};
use crate::store::commit::{commit_transaction, write_transaction};
use crate::store::engine::{
    Row, Session, Store, Transaction, Value, define_row, load_policy, values,
};
use crate::store::repositories::declarations::list_published_plans;
use crate::store::tables::buried::{remove_buried_jobs, remove_cancelled_jobs};
use crate::store::tables::id_ranges::prune_id_ranges;
use crate::store::tables::jobs::delete_job_rows;
use crate::store::tables::keys::{delete_keys, schedule_key_expiry};
use crate::store::tables::metrics::{GRAINS, roll_up_metrics};
use crate::store::tables::policy::change_policy;
use crate::store::tables::workflows::{build_entry_keys, load_plan, parse_run};
use crate::store::types::{Result, parse_id_list};

/// The total `completions.weight` at which a batch ends: about 16,000 small jobs.
const MAX_BATCH_WEIGHT: i64 = 40 << 20;
const MAX_BATCH_TIMELINE_ENTRIES: usize = 20_000;
const DELIVERY_TTL: Duration = Duration::from_hours(3 * 24);
/// A log cursor has at least this long to read an event, regardless of the configured retention.
const MIN_LOG_RETENTION: Duration = Duration::from_hours(1);
const CHILD_RUN_RECHECK_DELAY: Duration = Duration::from_hours(1);

const SELECT_RUNS_WITH_PARENTS: &str =
    "SELECT id, (SELECT id FROM @runs AS parent WHERE parent.id = run.parent_id), record
     FROM @runs AS run WHERE id IN ? ORDER BY run.id";
const SELECT_EMPTY_CAUSES: &str = "SELECT queue, handler, error_type FROM @burials
    GROUP BY queue, handler, error_type HAVING sum(jobs) = 0";
const LOCK_CAUSE_SHARDS: &str = "SELECT shard, jobs FROM @burials {by key}
    WHERE queue = ? AND handler = ? AND error_type = ? FOR UPDATE";
const DELETE_CAUSE_SHARDS: &str =
    "DELETE FROM @burials WHERE queue = ? AND handler = ? AND error_type = ? AND shard IN ?";
/// A transaction that starts a run or publishes the plan holds a shared lock on this row.
const LOCK_PLAN: &str = "SELECT hash FROM @plans {by key} WHERE hash = ? FOR UPDATE SKIP LOCKED";

/// A table whose rows expire: its name, key column, time column and time index.
type RetentionTarget = [&'static str; 4];

const COMPLETED: RetentionTarget = ["completions", "id", "finished_at", "completions_age"];
const CANCELLED: RetentionTarget = ["cancelled", "job_id", "finished_at", "cancelled_age"];
const BURIED: RetentionTarget = ["buried", "job_id", "finished_at", "buried_age"];
const RUNS: RetentionTarget = ["runs", "id", "done_at", "runs_done"];
const FAILED_RUNS: RetentionTarget = ["runs", "id", "failed_at", "runs_failed"];
const EVENTS: RetentionTarget = ["events", "id", "at", "events_age"];
const DELIVERIES: RetentionTarget = ["deliveries", "id", "created_at", "deliveries_age"];
const KEYS: RetentionTarget = ["job_keys", "name", "forget_at", "job_keys_forget"];
const RATES: RetentionTarget = ["rates", "lane", "forget_at", "rates_forget"];
const ID_RANGES: RetentionTarget = ["spans", "span", "check_at", "spans_check"];
const TARGETS: [RetentionTarget; 10] =
    [COMPLETED, CANCELLED, BURIED, RUNS, FAILED_RUNS, EVENTS, DELIVERIES, KEYS, RATES, ID_RANGES];

define_row! {
    /// The row of `build_oldest_times_query`.
    struct OldestTimesRow {
        now: Timestamp,
        policy_version: Option<i64>,
        targets: [Option<Timestamp>; TARGETS.len()],
        grains: [Option<Timestamp>; GRAINS.len()],
    }
}

fn build_oldest_times_query() -> String {
    let targets = TARGETS.map(|[table, _, time_column, _]| {
        format!("(SELECT min({time_column}) FROM @{table} WHERE {time_column} IS NOT NULL)")
    });
    let grains = (0..GRAINS.len())
        .map(|grain| format!("(SELECT min(minute) FROM @metrics WHERE grain = {grain})"));
    let subqueries = Vec::from_iter(targets.into_iter().chain(grains)).join(", ");
    format!("SELECT {{now}}, version, {subqueries} FROM @policy")
}

/// Deletes a batch of expired rows from each table. Returns the number of deleted jobs, or `None` if
/// no table had an expired row.
pub async fn prune_expired_rows(store: &Store) -> Result<Option<usize>> {
    let mut session = Session::open_reader(store).await?;
    let OldestTimesRow { now, policy_version, targets, grains } =
        session.fetch_one(&build_oldest_times_query(), &[]).await?;
    let (finished_retention, buried_retention) =
        load_policy(&mut session, policy_version).await?.get_retention_periods();
    drop(session);
    let mut job_count = None;
    for (target, oldest_time) in TARGETS.into_iter().zip(targets) {
        let retention = match target {
            COMPLETED | CANCELLED | RUNS => finished_retention,
            BURIED | FAILED_RUNS => buried_retention,
            EVENTS => finished_retention.map(|retention| retention.max(MIN_LOG_RETENTION)),
            DELIVERIES => Some(DELIVERY_TTL),
            _ => Some(Duration::ZERO),
        };
        if let Some((oldest_time, retention)) = oldest_time.zip(retention)
            && oldest_time <= now - retention
            && let Some(deleted_count) = prune_batch(store, target, now - retention, None).await?
        {
            let is_job_table = matches!(target, COMPLETED | CANCELLED | BURIED);
            *job_count.get_or_insert(0) += if is_job_table { deleted_count } else { 0 };
        }
    }
    for (grain, (interval, retention)) in GRAINS.into_iter().enumerate() {
        if let Some(minute) = grains[grain]
            && minute.0 + interval <= (now - retention).0
        {
            write_transaction!(store, |transaction| roll_up_metrics(transaction, grain, minute)
                .await?)?;
            job_count.get_or_insert(0);
        }
    }
    Ok(job_count)
}

/// Deletes a batch of the jobs that completed at or before `cutoff`. Returns their count, or `None`
/// if there were none.
pub async fn purge_completed_jobs(
    store: &Store,
    queue: Option<&Name>,
    cutoff: Timestamp,
) -> Result<Option<usize>> {
    prune_batch(store, COMPLETED, cutoff, queue).await
}

/// Removes the log entries up to `cutoff`, and returns the number of deleted `events` rows.
pub async fn purge_log(store: &Store, cutoff: Timestamp) -> Result<usize> {
    let mut transaction = Transaction::begin_write(store).await?;
    let log_start = Some(cutoff.min(transaction.now));
    change_policy(&mut transaction, |policy| policy.log_begins = policy.log_begins.max(log_start))
        .await?;
    commit_transaction(transaction).await?;
    let mut total_count = 0;
    while let Some(deleted_count) = prune_batch(store, EVENTS, cutoff, None).await? {
        total_count += deleted_count;
    }
    Ok(total_count)
}

/// Returns `None` if there is no expired row that another transaction has not locked.
async fn prune_batch(
    store: &Store,
    target: RetentionTarget,
    cutoff: Timestamp,
    queue: Option<&Name>,
) -> Result<Option<usize>> {
    let [table, key_column, time_column, time_index] = target;
    let weight_column = if target == COMPLETED { ", weight" } else { "" };
    let queue_condition = queue.map_or("", |_| "AND queue = ?");
    let sql = format!(
        "SELECT {key_column}{weight_column} FROM @{table} {{by {time_index}}}
         WHERE {time_column} <= ? {queue_condition}
         ORDER BY {time_column} LIMIT 2000 FOR UPDATE SKIP LOCKED"
    );
    let values = Vec::from_iter([cutoff.into()].into_iter().chain(queue.map(Value::from)));
    write_transaction!(store, |transaction| {
        let rows = transaction.fetch_rows(&sql, &values).await?;
        let decode_ids = || rows.iter().map(Row::decode).collect::<Result<Vec<i64>>>();
        let mut job_ids = Vec::new();
        match target {
            COMPLETED => job_ids = delete_completions(transaction, &rows).await?,
            CANCELLED => job_ids = remove_cancelled_jobs(transaction, &decode_ids()?).await?,
            BURIED => job_ids = remove_buried_jobs(transaction, &decode_ids()?).await?,
            KEYS => {
                let names = rows.iter().map(Row::decode).collect::<Result<Vec<&str>>>()?;
                delete_keys(transaction, &names).await?
            }
            RUNS | FAILED_RUNS => delete_runs(transaction, &decode_ids()?, time_column).await?,
            ID_RANGES => prune_id_ranges(transaction, decode_ids()?).await?,
            _ => transaction.delete_rows(&format!("@{table}"), key_column, &decode_ids()?).await?,
        }
        job_ids.sort_unstable();
        delete_job_rows(transaction, &job_ids).await?;
        let deleted_count = if target == COMPLETED { job_ids.len() } else { rows.len() };
        transaction.changes.audited_count = deleted_count;
        (!rows.is_empty()).then_some(deleted_count)
    })
}

/// Deletes the leading `rows`, each an id and a weight, up to `MAX_BATCH_WEIGHT`. Returns their jobs.
async fn delete_completions(transaction: &mut Transaction, rows: &[Row]) -> Result<Vec<i64>> {
    let (mut row_ids, mut total_weight, mut job_ids) = (Vec::new(), 0, Vec::new());
    for row in rows {
        let (row_id, weight): (i64, i64) = row.decode()?;
        row_ids.extend((total_weight < MAX_BATCH_WEIGHT).then_some(row_id));
        total_weight += weight;
    }
    let sql = "SELECT queue, jobs FROM @completions WHERE id IN ?";
    for row in transaction.fetch_rows(sql, &values![&row_ids]).await? {
        let (queue, id_list): (Name, &str) = row.decode()?;
        let previous_count = job_ids.len();
        job_ids.extend(parse_id_list(id_list));
        transaction.get_count_deltas(&queue).completed -= (job_ids.len() - previous_count) as i64;
    }
    transaction.delete_rows("@completions", "id", &row_ids).await.map(|()| job_ids)
}

/// Deletes expired runs. A run whose parent still exists may still be awaited, so its `time_column`
/// is advanced instead.
async fn delete_runs(transaction: &mut Transaction, ids: &[i64], time_column: &str) -> Result<()> {
    let (mut deleted_ids, mut kept_ids, mut entry_keys) = (Vec::new(), Vec::new(), Vec::new());
    for row in transaction.fetch_rows(SELECT_RUNS_WITH_PARENTS, &values![ids]).await? {
        let (id, parent_id, record): (i64, Option<i64>, _) = row.decode()?;
        if parent_id.is_some_and(|parent_id| deleted_ids.binary_search(&parent_id).is_err()) {
            kept_ids.push(id);
        } else if entry_keys.len() < MAX_BATCH_TIMELINE_ENTRIES {
            let entry_count = parse_run(record).map_or(0, |run| run.entries);
            deleted_ids.push(id);
            entry_keys.extend(build_entry_keys(RunId(id), 1..=entry_count));
        }
    }
    let sql = format!("UPDATE @runs SET {time_column} = ? WHERE id IN ?");
    let values = values![transaction.now + CHILD_RUN_RECHECK_DELAY, &kept_ids];
    transaction.execute(&sql, &values).await?;
    for chunk in entry_keys.chunks(10_000) {
        transaction.delete_rows("@timeline", "id", chunk).await?;
    }
    transaction.delete_rows("@artifacts", "run_id", &deleted_ids).await?;
    transaction.delete_rows("@runs", "id", &deleted_ids).await?;
    schedule_key_expiry(transaction, &Vec::from_iter(deleted_ids.iter().map(|id| -id))).await
}

/// Deletes the burial causes whose job count is zero, and the plans that no run or workflow uses.
pub async fn prune_unreferenced_rows(store: &Store) -> Result<()> {
    let mut session = Session::open_reader(store).await?;
    let causes: Vec<(Name, Name, String)> = session.fetch_all(SELECT_EMPTY_CAUSES, &[]).await?;
    let (published, mut unused_hashes) = (list_published_plans(&mut session).await?, Vec::new());
    for hash in session.fetch_all::<String>("SELECT hash FROM @plans", &[]).await? {
        if !published.contains(&hash) && !is_plan_used_by_runs(&mut session, &hash).await? {
            unused_hashes.push(hash);
        }
    }
    drop(session);
    for cause in &causes {
        delete_empty_cause(store, cause).await?;
    }
    for hash in &unused_hashes {
        delete_unused_plan(store, hash).await?;
    }
    Ok(())
}

async fn delete_empty_cause(store: &Store, cause: &(Name, Name, String)) -> Result<()> {
    let (queue, handler, error_type) = cause;
    write_transaction!(store, |transaction| {
        let key = values![queue, handler, error_type];
        let rows: Vec<(i64, i64)> = transaction.fetch_all(LOCK_CAUSE_SHARDS, &key).await?;
        let (shards, job_counts): (Vec<i64>, Vec<i64>) = rows.into_iter().unzip();
        if job_counts.iter().sum::<i64>() == 0 {
            let values = values![queue, handler, error_type, &shards];
            transaction.execute(DELETE_CAUSE_SHARDS, &values).await?;
        }
    })
}

async fn delete_unused_plan(store: &Store, hash: &str) -> Result<()> {
    write_transaction!(store, |transaction| {
        if !transaction.fetch_rows(LOCK_PLAN, &values![hash]).await?.is_empty()
            && !list_published_plans(transaction).await?.contains(hash)
            && !is_plan_used_by_runs(transaction, hash).await?
        {
            transaction.execute("DELETE FROM @plans WHERE hash = ?", &values![hash]).await?;
        }
    })
}

/// A plan that cannot be decoded counts as used.
async fn is_plan_used_by_runs(session: &mut Session, hash: &str) -> Result<bool> {
    let Some(plan) = load_plan(session, hash).await? else { return Ok(true) };
    let sql = "SELECT id FROM @runs {by runs_workflow}
               WHERE workflow = ? AND record LIKE ? ORDER BY id LIMIT 1";
    Ok(!session.fetch_rows(sql, &values![plan.get_name(), &format!("%{hash}%")]).await?.is_empty())
}
