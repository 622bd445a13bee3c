//! The `spans` table: a sparse index of the handlers and queues in each range of job ids.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use super::columns::build_equality_conditions;
use crate::model::{JobId, Name};
use crate::store::engine::{Conflict, Session, Transaction, values};
use crate::store::types::{JobFilter, Result};

pub(crate) const ID_RANGE_SIZE: i64 = 1024;
/// Delay until retention next checks whether a range is empty.
pub(crate) const ID_RANGE_CHECK_DELAY: Duration = Duration::from_secs(86_400);

const ID_RANGES_TABLE: &str = "@spans (span, shard, handler, queue, check_at)";
const SELECT_NEXT_JOB_AND_LAST_RANGE: &str =
    "SELECT (SELECT min(id) FROM @jobs WHERE id >= ?), (SELECT max(span) FROM @spans)";
const UPDATE_CHECK_TIME: &str = "UPDATE @spans SET check_at = ? WHERE span = ?";

/// Records the range of each `(id, handler, queue)` in `jobs`, for [`write_id_ranges`].
pub(crate) fn record_id_ranges<'a>(
    transaction: &mut Transaction,
    jobs: impl Iterator<Item = (JobId, &'a Name, &'a Name)>,
) {
    let mut ranges =
        Vec::from_iter(jobs.map(|(id, handler, queue)| (id.0 / ID_RANGE_SIZE, handler, queue)));
    ranges.dedup();
    for (index, handler, queue) in ranges {
        transaction.changes.id_ranges.insert((index, handler.clone(), queue.clone()));
    }
}

pub(crate) async fn write_id_ranges(transaction: &mut Transaction) -> Result<()> {
    let ranges = std::mem::take(&mut transaction.changes.id_ranges);
    let (shard, check_at) = (transaction.shard, transaction.now + ID_RANGE_CHECK_DELAY);
    let rows = ranges
        .iter()
        .map(|(index, handler, queue)| values![*index, shard, handler, queue, check_at]);
    transaction.insert_rows(ID_RANGES_TABLE, &Vec::from_iter(rows), Conflict::Keep).await
}

/// Returns the next page of id ranges below `before_id` that may match `filter`, highest first.
pub(crate) async fn find_candidate_ranges(
    session: &mut Session,
    filter: &JobFilter,
    before_id: i64,
) -> Result<Vec<Range<i64>>> {
    let filters = [("handler", filter.handler.as_deref()), ("queue", filter.queue.as_deref())];
    let (conditions, mut values) = build_equality_conditions(filters);
    if values.is_empty() {
        return Ok(Vec::from_iter((before_id > 0).then_some(0..before_id)));
    }
    values.extend(values![before_id / ID_RANGE_SIZE + i64::from(before_id % ID_RANGE_SIZE > 0)]);
    let sql = format!(
        "SELECT span FROM @spans WHERE {conditions} span < ? ORDER BY span DESC LIMIT 1000"
    );
    let indexes: Vec<i64> = session.fetch_all(&sql, &values).await?;
    let ranges = indexes.chunk_by(|higher, lower| higher - lower <= 1).map(|chunk| {
        chunk[chunk.len() - 1] * ID_RANGE_SIZE..((chunk[0] + 1) * ID_RANGE_SIZE).min(before_id)
    });
    Ok(ranges.collect())
}

/// Deletes the ranges in `indexes` that contain no job, except the highest stored range, which may
/// still receive jobs.
pub(crate) async fn prune_id_ranges(
    transaction: &mut Transaction,
    indexes: Vec<i64>,
) -> Result<()> {
    for index in BTreeSet::from_iter(indexes) {
        let values = values![index * ID_RANGE_SIZE];
        let [next_job_id, last_index]: [Option<i64>; 2] =
            transaction.fetch_one(SELECT_NEXT_JOB_AND_LAST_RANGE, &values).await?;
        if next_job_id.is_some_and(|id| id / ID_RANGE_SIZE == index) || last_index == Some(index) {
            let check_at = transaction.now + ID_RANGE_CHECK_DELAY;
            transaction.execute(UPDATE_CHECK_TIME, &values![check_at, index]).await?;
        } else {
            transaction.delete_rows("@spans", "span", &[index]).await?;
        }
    }
    Ok(())
}
