//! The `buried` and `cancelled` tables, and `burials`, which counts buried jobs by cause.

use super::jobs::load_jobs_without_payloads;
use crate::model::Name;
use crate::store::engine::{Conflict, Transaction, build_locking_condition, values};
use crate::store::types::Result;

const BURIALS_TABLE: &str = "@burials (queue, handler, error_type, shard, jobs)";

/// Removes those of `ids` that are buried, and returns them.
pub(crate) async fn remove_buried_jobs(
    transaction: &mut Transaction,
    ids: &[i64],
) -> Result<Vec<i64>> {
    let (condition, values) =
        build_locking_condition(transaction, "@buried", &[], "job_id", ids).await?;
    let sql = format!(
        "SELECT job_id, queue, handler, error_type FROM @buried {{by key}}
         WHERE {condition} FOR UPDATE"
    );
    let rows = transaction.fetch_all(&sql, &values).await?;
    let mut removed_ids = Vec::new();
    for (id, queue, handler, error_type) in rows {
        adjust_burial_count(transaction, (queue, handler, error_type), -1);
        removed_ids.push(id);
    }
    transaction.delete_rows("@buried", "job_id", &removed_ids).await?;
    Ok(removed_ids)
}

/// `cause` is `(queue, handler, error_type)`.
pub(crate) fn adjust_burial_count(
    transaction: &mut Transaction,
    cause: (Name, Name, String),
    delta: i64,
) {
    transaction.get_count_deltas(&cause.0).buried += delta;
    *transaction.changes.burials.entry(cause).or_default() += delta;
}

pub(crate) async fn write_burial_counts(transaction: &mut Transaction) -> Result<()> {
    let (burials, shard) = (std::mem::take(&mut transaction.changes.burials), transaction.shard);
    let rows = Vec::from_iter(burials.iter().map(|((queue, handler, error_type), delta)| {
        values![queue, handler, error_type, shard, *delta]
    }));
    transaction.insert_rows(BURIALS_TABLE, &rows, Conflict::Add(4)).await
}

/// Removes those of `ids` that are cancelled, and returns them.
pub(crate) async fn remove_cancelled_jobs(
    transaction: &mut Transaction,
    ids: &[i64],
) -> Result<Vec<i64>> {
    let sql = "SELECT job_id FROM @cancelled {by key} WHERE job_id IN ? FOR UPDATE";
    let removed_ids: Vec<i64> = transaction.fetch_all(sql, &values![ids]).await?;
    for job in load_jobs_without_payloads(transaction, &removed_ids).await? {
        transaction.get_count_deltas(&job.queue).cancelled -= 1;
    }
    transaction.delete_rows("@cancelled", "job_id", &removed_ids).await?;
    Ok(removed_ids)
}
