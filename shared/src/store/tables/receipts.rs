//! The `receipts` table: the job that each admitted inbox row became. Most of a large batch is stored
//! in blocks, as in `ready`. A block is deleted with the last of its jobs.

use std::collections::BTreeSet;

use super::ready::BLOCK_SIZE;
use crate::model::JobId;
use crate::store::engine::{Conflict, Session, values};
use crate::store::types::Result;

const SELECT_PRECEDING_RECEIPT: &str =
    "SELECT id, job_id, size FROM @receipts WHERE id <= ? ORDER BY id DESC LIMIT 1";
const SELECT_RECEIPTS: &str = "SELECT id, job_id, size FROM @receipts WHERE job_id IN ?";
const LOCK_RECEIPTS: &str =
    "SELECT id FROM @receipts {by key} WHERE id IN ? ORDER BY id FOR UPDATE";
const MAX_BLOCKS_PER_QUERY: usize = 1024;

/// The first row id, the first job id, and the number of rows.
type ReceiptRow = (i64, i64, i64);

pub(crate) fn get_block_start(job_id: i64) -> i64 {
    job_id - job_id % BLOCK_SIZE
}

/// `receipts` are pairs of a row id and a job id, in row order.
pub(crate) async fn insert_receipts(
    session: &mut Session,
    mut receipts: &[(i64, i64)],
) -> Result<()> {
    let mut rows = Vec::new();
    while let Some(&(row_id, job_id)) = receipts.first() {
        let block = (0..BLOCK_SIZE).map(|offset| (row_id + offset, job_id + offset));
        let is_block = job_id % BLOCK_SIZE == 0
            && block.eq(receipts.iter().copied().take(BLOCK_SIZE as usize));
        let size = if is_block { BLOCK_SIZE } else { 1 };
        rows.push(values![row_id, job_id, size]);
        receipts = &receipts[size as usize..];
    }
    session.insert_rows("@receipts (id, job_id, size)", &rows, Conflict::Replace(1)).await
}

/// The job may have been deleted, if its receipt is a block.
pub(crate) async fn find_admitted_job(session: &mut Session, row_id: i64) -> Result<Option<JobId>> {
    let row: Option<ReceiptRow> =
        session.fetch_optional(SELECT_PRECEDING_RECEIPT, &values![row_id]).await?;
    Ok(row.and_then(|(first_row_id, first_job_id, size)| {
        (row_id - first_row_id < size).then(|| JobId(first_job_id + (row_id - first_row_id)))
    }))
}

/// Deletes the receipts that have no job left, after the deletion of the sorted `job_ids`.
pub(crate) async fn delete_receipts(session: &mut Session, job_ids: &[i64]) -> Result<()> {
    let keys = job_ids.iter().flat_map(|&job_id| [job_id, get_block_start(job_id)]);
    let keys = Vec::from_iter(BTreeSet::from_iter(keys));
    let rows: Vec<ReceiptRow> = session.fetch_all(SELECT_RECEIPTS, &values![&keys]).await?;
    let is_deleted = |job_id: i64| job_ids.binary_search(&job_id).is_ok();
    let (mut unused_ids, mut partial_blocks) = (Vec::new(), Vec::new());
    for (row_id, job_id, size) in rows {
        if (job_id..job_id + size).all(is_deleted) {
            unused_ids.push(row_id);
        } else if size > 1 {
            partial_blocks.push((row_id, job_id));
        }
    }
    for blocks in partial_blocks.chunks(MAX_BLOCKS_PER_QUERY) {
        // The lock makes the second of two transactions that empty a block see the first's deletions.
        let row_ids = Vec::from_iter(blocks.iter().map(|(row_id, _)| *row_id));
        session.execute(LOCK_RECEIPTS, &values![&row_ids]).await?;
        let member_ids = blocks.iter().flat_map(|&(_, job_id)| job_id..job_id + BLOCK_SIZE);
        let member_ids = Vec::from_iter(member_ids.filter(|&job_id| !is_deleted(job_id)));
        let sql = "SELECT id FROM @jobs WHERE id IN ?";
        let remaining_ids: Vec<i64> = session.fetch_all(sql, &values![&member_ids]).await?;
        let used_blocks = BTreeSet::from_iter(remaining_ids.into_iter().map(get_block_start));
        let unused_blocks = blocks.iter().filter(|(_, job_id)| !used_blocks.contains(job_id));
        unused_ids.extend(unused_blocks.map(|(row_id, _)| row_id));
    }
    session.delete_rows("@receipts", "id", &unused_ids).await
}
