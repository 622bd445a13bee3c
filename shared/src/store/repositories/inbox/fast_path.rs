//! Admits plain rows in two calls: a read without locks, and the backend's fast-path enqueue, which
//! can also claim the jobs. A pickup then costs the supervisor one commit.

use crate::store::backends::get_backend;
use crate::store::engine::{Session, Store};
use crate::store::lifecycle::enqueue::{build_fast_path_job, has_fast_path};
use crate::store::tables::inbox::{HeadQuery, read_head_rows};
use crate::store::types::{
    Claim, ClaimRequest, ClaimedRows, FastPathBatch, FastPathJob, InboxHead, PlainInboxRow, Result,
};

/// A larger batch is admitted faster in blocks.
const MAX_ROW_COUNT: usize = 256;
const MAX_PAYLOAD_BYTES: i64 = 16 << 10;

/// Reads the rows after `after_id`, which skips the index entries of admitted rows. A transaction may
/// commit a lower id later, so with `expects_row` an empty read is repeated from the start.
pub async fn read_inbox_head(store: &Store, after_id: i64, expects_row: bool) -> Result<InboxHead> {
    let mut query = HeadQuery {
        // With a single writer, there are no dead index entries.
        after_id: if store.is_networked() { after_id } else { 0 },
        limit: MAX_ROW_COUNT + 1,
        max_payload_bytes: MAX_PAYLOAD_BYTES,
        should_lock: false,
    };
    let mut session = Session::open_reader(store).await?;
    let mut rows = read_head_rows(&mut session, &query).await?;
    if rows.is_empty() && expects_row && query.after_id > 0 {
        query.after_id = 0;
        rows = read_head_rows(&mut session, &query).await?;
    }
    let (row_count, policy) = (rows.len(), store.cached_policy());
    let (last_id, has_more) = (rows.last().map_or(0, |row| row.id), row_count > MAX_ROW_COUNT);
    let plain_rows = rows.into_iter().map(|row| {
        let (entry, version) =
            row.plain.filter(|_| !has_more && has_fast_path(store, row_count))?;
        build_fast_path_job(&entry.job, &policy, &policy)?;
        Some(PlainInboxRow { id: row.id, version, job: entry.job })
    });
    let rows = plain_rows.collect::<Option<Vec<_>>>().unwrap_or_default();
    let mut queues = rows.iter().map(|row| policy.resolve_queue(&row.job, &policy));
    let queue = queues.next().filter(|first| queues.all(|queue| queue == *first));
    let queue = queue.filter(|queue| policy.allows_claims(queue)).cloned();
    Ok(InboxHead { row_count, last_id, has_more, queue, rows, policy })
}

/// Admits those rows of `head` that no other transaction has taken, and returns their count. With
/// `request`, which needs `head.queue`, it also claims them. Returns `None` if the rows need
/// [`admit_inbox_batch`](super::admit_inbox_batch). After an error the claim may still have committed.
pub async fn admit_inbox_head(
    store: &Store,
    head: &InboxHead,
    request: Option<&ClaimRequest>,
) -> Result<Option<(usize, Claim)>> {
    let jobs = Vec::from_iter(head.rows.iter().filter_map(|row| {
        let job = build_fast_path_job(&row.job, &head.policy, &head.policy)?;
        Some(FastPathJob { inbox_row: Some((row.id, &row.version)), ..job })
    }));
    if jobs.is_empty() {
        return Ok(None);
    }
    let batch = FastPathBatch { policy_version: head.policy.version, jobs: &jobs, claim: request };
    let Some((claimed_at, ids)) = get_backend(store).enqueue_fast_path(store, &batch).await? else {
        return Ok(None);
    };
    let admitted = Vec::from_iter(ids.into_iter().zip(&head.rows).filter(|(id, _)| *id > 0));
    let mut claim = Claim::default();
    if let Some((request, queue)) = request.zip(head.queue.as_ref()) {
        let mut claimed =
            ClaimedRows { number: request.number, claimed_at, ..ClaimedRows::default() };
        for (id, PlainInboxRow { job, .. }) in &admitted {
            let integers = [*id, job.priority.into(), claimed_at.0];
            claimed.push_job(queue, integers, job.handler.clone(), job.payload.clone());
        }
        claim.jobs = claimed.jobs;
        claim.jobs.sort_by_key(|job| std::cmp::Reverse(job.priority));
    }
    Ok(Some((admitted.len(), claim)))
}
