//! Claims fast-path jobs: locks the head of each queue, deletes it, and reads its jobs.

use crate::model::Name;
use crate::store::engine::{FromRow, Store, Transaction, define_row, values};
use crate::store::tables::{claims, counts, ready};
use crate::store::types::{ClaimQuery, ClaimedRows, Result};

/// InnoDB is slow to skip locked rows, so claims of at least this many jobs are serialized.
const MIN_SERIALIZED_CLAIM_SIZE: usize = 200;

const LOCK_QUEUE_HEAD: &str = "SELECT {columns} FROM @ready {by key}
    WHERE queue = ? AND (tier > ? OR tier = ? AND job_id > ?)
    ORDER BY queue, tier, job_id LIMIT ? FOR UPDATE SKIP LOCKED";
const SELECT_JOBS: &str = "SELECT {columns} FROM @jobs WHERE id IN ?";

define_row! {
    struct ReadyRow { job_id: i64, priority_rank: i64 = "tier", is_retry: bool = "retry" }
}

define_row! {
    struct JobRow<'r> {
        id: i64,
        priority: i64,
        handler: &'r [u8],
        payload_size: Option<i64> = "octet_length(payload)",
        /// NULL unless it is a fast-path job with a small payload.
        payload: Option<&'r [u8]> = "CASE WHEN tally IS NULL AND settings IS NULL
            AND expires_at IS NULL AND octet_length(payload) <= ? THEN payload END",
        due_at: i64 = "greatest(run_at, created_at)",
    }
}

pub(super) async fn claim_jobs(
    store: &Store,
    query: &ClaimQuery<'_>,
) -> Result<Option<ClaimedRows>> {
    let mut transaction = Transaction::begin_write(store).await?;
    if transaction.policy.version != query.policy.version {
        return transaction.send_commit("", &[]).await.map(|()| None);
    }
    let mut claimed = ClaimedRows { claimed_at: transaction.now, ..ClaimedRows::new(query) };
    let mut claimed_ids = Vec::new();
    for queue in counts::filter_nonempty_queues(&mut transaction, query.queues).await? {
        if claimed_ids.len() < query.limit {
            if query.limit >= MIN_SERIALIZED_CLAIM_SIZE && claimed_ids.is_empty() {
                transaction.acquire_locks(&[&format!("claim,{queue}")]).await?;
            }
            let max_count = query.limit - claimed_ids.len();
            let ids = dequeue_head(&mut transaction, query, queue, max_count).await?;
            load_jobs(&mut transaction, query, queue, &ids, &mut claimed).await?;
            claimed_ids.extend(ids);
        }
    }
    claims::insert_claim(&mut transaction, query.request, &claimed_ids).await?;
    counts::commit_counts(transaction, String::new(), Vec::new()).await?;
    Ok(Some(claimed))
}

async fn dequeue_head(
    transaction: &mut Transaction,
    query: &ClaimQuery<'_>,
    queue: &Name,
    max_count: usize,
) -> Result<Vec<i64>> {
    let cursor = query.after.filter(|cursor| cursor.queue == *queue);
    let (rank, job_id) =
        cursor.map_or((i64::MIN, 0), |cursor| (cursor.priority_rank, cursor.job_id));
    let values = values![queue, rank, rank, job_id, max_count as i64];
    let rows: Vec<ReadyRow> = transaction.fetch_all(LOCK_QUEUE_HEAD, &values).await?;
    let deltas = transaction.get_count_deltas(queue);
    deltas.processing += rows.len() as i64;
    for row in &rows {
        *deltas.get_due_count_mut(row.is_retry) -= 1;
    }
    for group in rows.chunk_by(|row, next_row| row.priority_rank == next_row.priority_rank) {
        let ids = Vec::from_iter(group.iter().map(|row| row.job_id));
        ready::delete_ready_rows(transaction, queue, group[0].priority_rank, &ids).await?;
    }
    Ok(rows.iter().map(|row| row.job_id).collect())
}

async fn load_jobs(
    transaction: &mut Transaction,
    query: &ClaimQuery<'_>,
    queue: &Name,
    ids: &[i64],
    claimed: &mut ClaimedRows,
) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let values = values![query.request.get_small_payload_limit(), ids];
    for row in transaction.fetch_rows(&JobRow::expand_columns(SELECT_JOBS), &values).await? {
        let JobRow { id, priority, handler, payload_size, payload, due_at } = row.decode()?;
        match payload {
            Some(payload) => {
                let handler = String::from_utf8_lossy(handler);
                claimed.push_fast_path_job(queue, [id, priority, due_at], &handler, payload);
            }
            None => claimed.unloaded.push((id, payload_size)),
        }
    }
    Ok(())
}
