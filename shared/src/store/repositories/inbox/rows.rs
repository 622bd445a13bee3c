//! Inspects and deletes the rows that are not admitted yet, and resolves receipts.

use std::time::Duration;

use crate::model::inbox::InboxEntry;
use crate::model::{JobId, JobRef, Name, Status, Timestamp};
use crate::store::commit::{commit_transaction, write_transaction};
use crate::store::engine::{Session, Store, Transaction, values};
use crate::store::tables::{inbox::load_entries, receipts::find_admitted_job};
use crate::store::types::{InboxRecord, Result};

const DELETE_BATCH_SIZE: usize = 10_000;
const LOCK_PROBE_COUNT: u32 = 4;
const SELECT_HELD_IDS: &str = "SELECT id FROM @inbox WHERE held_for = ? ORDER BY id DESC";
const COUNT_ROWS_BY_ROUTE: &str = "SELECT min(id), count(*), CAST(min(created_at) AS bigint)
    FROM @inbox WHERE handler IS NOT NULL GROUP BY handler, queue";

/// Returns whether another transaction keeps an admissible row locked for `duration`.
pub async fn has_locked_inbox_row(store: &Store, duration: Duration) -> Result<bool> {
    let sql = "SELECT id FROM @inbox {by inbox_order} WHERE held_for = '' ORDER BY id LIMIT 100";
    let mut ids: Vec<i64> = Session::open_reader(store).await?.fetch_all(sql, &[]).await?;
    for _ in 0..LOCK_PROBE_COUNT {
        if ids.is_empty() {
            break;
        }
        let mut transaction = Transaction::begin_write(store).await?;
        let sql = "SELECT id FROM @inbox {by key} WHERE id IN ? FOR UPDATE SKIP LOCKED";
        let unlocked_ids: Vec<i64> = transaction.fetch_all(sql, &values![&ids]).await?;
        ids = transaction.fetch_all("SELECT id FROM @inbox WHERE id IN ?", &values![&ids]).await?;
        commit_transaction(transaction).await?;
        ids.retain(|id| !unlocked_ids.contains(id));
        tokio::time::sleep(duration / LOCK_PROBE_COUNT * u32::from(!ids.is_empty())).await;
    }
    Ok(!ids.is_empty())
}

/// Returns `Ok` with the job that was created from inbox row `row_id`, `Err` with the row if it is
/// not admitted yet, or `None` if neither exists.
pub async fn resolve_receipt(
    store: &Store,
    row_id: i64,
) -> Result<Option<Result<JobId, InboxRecord>>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let job_id = find_admitted_job(&mut transaction, row_id).await?;
    let record = load_entries(&mut transaction, &[row_id]).await?.pop().map(|entry| InboxRecord {
        id: JobRef::Inbox(entry.id).to_string(),
        queue: transaction.policy.resolve_queue(&entry.job, &transaction.policy).clone(),
        handler: entry.job.handler,
        status: Status::Pending,
        created_at: entry.created_at,
        payload: entry.job.payload,
        result: (),
        attempts: Vec::new(),
        error: entry.error,
    });
    transaction.end_read().await?;
    Ok(job_id.map(Ok).or(record.map(Err)))
}

/// Returns the ids of the rows that are held because `queue` is paused, newest first.
pub(crate) async fn list_held_inbox_rows(store: &Store, queue: &Name) -> Result<Vec<i64>> {
    Session::open_reader(store).await?.fetch_all(SELECT_HELD_IDS, &values![queue]).await
}

/// Deletes the rows that are held for `queue` and satisfy `is_selected`, and returns their count.
pub(crate) async fn delete_held_inbox_rows(
    store: &Store,
    queue: &Name,
    is_selected: impl Fn(i64) -> bool,
) -> Result<usize> {
    write_transaction!(store, |transaction| {
        transaction.acquire_locks(&["inbox"]).await?;
        let mut ids: Vec<i64> = transaction.fetch_all(SELECT_HELD_IDS, &values![queue]).await?;
        ids.retain(|id| is_selected(*id));
        ids.reverse();
        for chunk in ids.chunks(DELETE_BATCH_SIZE) {
            transaction.delete_rows("@inbox", "id", chunk).await?;
        }
        transaction.changes.audited_count = ids.len();
        ids.len()
    })
}

/// Returns `(queue, row_count, oldest_created_at)` for each distinct handler and queue.
pub(crate) async fn count_inbox_rows(
    transaction: &mut Transaction,
) -> Result<Vec<(Name, i64, Timestamp)>> {
    let groups = transaction.fetch_all(COUNT_ROWS_BY_ROUTE, &[]).await?;
    let mut counts = Vec::new();
    for (first_id, row_count, oldest_created_at) in groups {
        for InboxEntry { job, .. } in load_entries(transaction, &[first_id]).await? {
            let queue = transaction.policy.resolve_queue(&job, &transaction.policy).clone();
            counts.push((queue, row_count, oldest_created_at));
        }
    }
    Ok(counts)
}
