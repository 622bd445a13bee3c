//! The `ready` table: due jobs under no limit.
//!
//! On PostgreSQL, a row and its index entry are as expensive to write as the job itself. With
//! `has_ready_blocks`, most of a large batch is thus stored in blocks: one row for 64 consecutive
//! job ids, the first a multiple of 64. Removing part of a block splits it into single rows.

use std::collections::BTreeSet;

use crate::model::Name;
use crate::store::engine::{
    Session, Transaction, Value, build_locking_condition, define_row, values,
};
use crate::store::types::{Placement, Result};

pub(crate) const BLOCK_SIZE: i64 = 64;
/// A batch starts with this many single rows, so that hosts that claim concurrently can each lock
/// different rows.
const LEADING_SINGLE_ROWS: usize = 256;

const READY_TABLE: &str = "@ready (job_id, tier, retry, size, queue)";
const SELECT_RANK_BOUNDS: &str = "SELECT (SELECT min(tier) FROM @ready WHERE queue = ?),
    (SELECT max(tier) FROM @ready WHERE queue = ?)";
const DELETE_BLOCKS: &str = "DELETE FROM @ready
    WHERE queue = ? AND tier = ? AND job_id IN ? AND size > 1 RETURNING {columns}";

define_row! {
    /// Represents the `size` consecutive job ids that start at `job_id`.
    #[derive(Clone, Copy)]
    pub(crate) struct ReadyRow { job_id: i64, size: i64 }
}

/// Returns the job ids of `rows`, stopping after the row that reaches `target_count` ids.
pub(crate) fn expand_job_ids(
    rows: impl IntoIterator<Item = ReadyRow>,
    target_count: usize,
) -> Vec<i64> {
    let mut ids = Vec::new();
    for ReadyRow { job_id, size } in rows {
        ids.extend(job_id..job_id + size);
        if ids.len() >= target_count {
            break;
        }
    }
    ids
}

fn has_leading_block(placements: &[&Placement]) -> bool {
    let Some(block @ [first, ..]) = placements.get(..BLOCK_SIZE as usize) else { return false };
    let is_in_block = |(expected_id, placement): (i64, &&Placement)| {
        (placement.id.0, placement.priority_rank, placement.is_retry, placement.queue)
            == (expected_id, first.priority_rank, false, first.queue)
    };
    first.id.0 % BLOCK_SIZE == 0 && (first.id.0..).zip(block).all(is_in_block)
}

pub(crate) async fn insert_ready_jobs(
    session: &mut Session,
    mut placements: &[&Placement<'_>],
) -> Result<()> {
    let (has_blocks, mut rows) = (session.get_capabilities().has_ready_blocks, Vec::new());
    while let Some(Placement { id, priority_rank, is_retry, queue, .. }) = placements.first() {
        let is_block =
            has_blocks && rows.len() >= LEADING_SINGLE_ROWS && has_leading_block(placements);
        let size = if is_block { BLOCK_SIZE } else { 1 };
        rows.push(values![*id, *priority_rank, *is_retry, size, *queue]);
        placements = &placements[size as usize..];
    }
    session.append_rows(READY_TABLE, &rows).await
}

/// Removes those of `ids` that are ready in `queue` at `priority_rank`, and returns them.
pub(crate) async fn remove_ready_jobs(
    transaction: &mut Transaction,
    queue: &Name,
    priority_rank: i64,
    ids: &[i64],
) -> Result<Vec<i64>> {
    let mut removed_ids = Vec::with_capacity(ids.len());
    if transaction.get_capabilities().has_ready_blocks {
        // Replaces each block that contains one of `ids` with single rows for its other jobs.
        let mut block_ids = Vec::from_iter(ids.iter().map(|id| id - id % BLOCK_SIZE));
        block_ids.dedup();
        let values = values![queue, priority_rank, &block_ids];
        let blocks = transaction.fetch_all(DELETE_BLOCKS, &values).await?;
        let (selected_ids, mut rows) = (BTreeSet::from_iter(ids), Vec::new());
        for id in expand_job_ids(blocks, usize::MAX) {
            match selected_ids.contains(&id) {
                true => removed_ids.push(id),
                false => rows.push(values![id, priority_rank, false, 1, queue]),
            }
        }
        *transaction.get_count_deltas(queue).get_due_count_mut(false) -= removed_ids.len() as i64;
        transaction.append_rows(READY_TABLE, &rows).await?;
    }
    let (condition, values) = build_row_condition(transaction, queue, priority_rank, ids).await?;
    let sql = format!(
        "SELECT job_id, retry FROM @ready {{by key}} WHERE {condition} AND size = 1 FOR UPDATE"
    );
    let rows: Vec<(i64, bool)> = transaction.fetch_all(&sql, &values).await?;
    let counts = transaction.get_count_deltas(queue);
    rows.iter().for_each(|(_, is_retry)| *counts.get_due_count_mut(*is_retry) -= 1);
    let single_ids = Vec::from_iter(rows.into_iter().map(|(id, _)| id));
    delete_ready_rows(transaction, queue, priority_rank, &single_ids).await?;
    removed_ids.extend(single_ids);
    Ok(removed_ids)
}

async fn build_row_condition<'a>(
    session: &mut Session,
    queue: &'a Name,
    priority_rank: i64,
    ids: &'a [i64],
) -> Result<(String, Vec<Value<'a>>)> {
    let key_prefix = [("queue", queue.into()), ("tier", priority_rank.into())];
    build_locking_condition(session, "@ready", &key_prefix, "job_id", ids).await
}

pub(crate) async fn delete_ready_rows(
    session: &mut Session,
    queue: &Name,
    priority_rank: i64,
    ids: &[i64],
) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    let (condition, values) = build_row_condition(session, queue, priority_rank, ids).await?;
    session.execute(&format!("DELETE FROM @ready WHERE {condition}"), &values).await
}

/// Returns the distinct priority ranks of the ready jobs in `queue`.
pub(crate) async fn list_priority_ranks(session: &mut Session, queue: &Name) -> Result<Vec<i64>> {
    // Most queues have one rank, and MariaDB may scan the whole queue for `ranks_cte`.
    let bounds: [Option<i64>; 2] =
        session.fetch_one(SELECT_RANK_BOUNDS, &values![queue, queue]).await?;
    if bounds[0] == bounds[1] {
        return Ok(Vec::from_iter(bounds[0]));
    }
    let ranks_cte = session.get_dialect().select_priority_ranks;
    let sql = format!("{ranks_cte} SELECT tier FROM tiers WHERE tier IS NOT NULL");
    session.fetch_all(&sql, &values![queue]).await
}
