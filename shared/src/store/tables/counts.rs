//! The `counts` table. Every job transition updates it, so no query needs to count rows.

use std::collections::BTreeMap;

use crate::model::Name;
use crate::store::engine::{Conflict, Session, Transaction, Value, impl_column};
use crate::store::types::{Counts, Result};

const COUNTS_TABLE: &str = "@counts (queue, shard, pending, retrying, postponed, backing_off,
    processing, completed, buried, cancelled, limited, startable)";
const KEY_COLUMN_COUNT: usize = 2;
/// Up to this many queues, claiming from each is faster than reading the counts first.
const MAX_UNFILTERED_QUEUES: usize = 2;

// NULL, from an outer join, is read as 0.
impl_column!(reader: Counts => {
    let mut counts = Self::default();
    for count in counts.as_mut_array() {
        *count = reader.read::<Option<i64>>()?.unwrap_or(0);
    }
    counts
});

/// Builds a query with one `(Name, Counts)` row per queue.
pub(crate) fn build_counts_query() -> String {
    let columns = COUNTS_TABLE.trim_end_matches(')').split(',').skip(KEY_COLUMN_COUNT);
    let sums = columns.map(|column| format!("CAST(sum({0}) AS bigint) AS {0}", column.trim()));
    format!("SELECT queue, {} FROM @counts GROUP BY queue", Vec::from_iter(sums).join(", "))
}

pub(crate) async fn load_counts(session: &mut Session) -> Result<BTreeMap<Name, Counts>> {
    Ok(session.fetch_all::<(Name, Counts)>(&build_counts_query(), &[]).await?.into_iter().collect())
}

/// Returns the `queues` that may have a ready job.
pub(crate) async fn filter_nonempty_queues<'a>(
    session: &mut Session,
    queues: &[&'a Name],
) -> Result<Vec<&'a Name>> {
    let mut queues = queues.to_vec();
    if queues.len() > MAX_UNFILTERED_QUEUES {
        let counts = load_counts(session).await?;
        queues
            .retain(|&queue| counts.get(queue).is_some_and(|counts| counts.get_ready_count() > 0));
    }
    Ok(queues)
}

/// Writes the count deltas and commits, without running subscribers. `sql` and `values` are as for
/// [`Transaction::send_commit`].
pub(crate) async fn commit_counts(
    mut transaction: Transaction,
    mut sql: String,
    values: Vec<Value<'_>>,
) -> Result<()> {
    let deltas = std::mem::take(&mut transaction.changes.counts);
    let changed_queues = deltas.iter().filter(|(_, counts)| **counts != Counts::default());
    let rows = Vec::from_iter(changed_queues.map(|(queue, &(mut counts))| {
        let counts = counts.as_mut_array();
        std::array::from_fn::<_, { KEY_COLUMN_COUNT + Counts::COLUMN_COUNT }, _>(
            |index| match index {
                0 => queue.into(),
                1 => transaction.shard.into(),
                _ => Value::from(*counts[index - KEY_COLUMN_COUNT]),
            },
        )
    }));
    let (mut values, conflict): (Vec<Value>, _) = (values, Conflict::Add(KEY_COLUMN_COUNT));
    if transaction.get_capabilities().has_parameterized_scripts && (1..8).contains(&rows.len()) {
        sql += &(transaction.get_dialect().build_insert(COUNTS_TABLE, rows.len(), conflict) + ";");
        values.extend(rows.as_flattened());
    } else {
        transaction.insert_rows(COUNTS_TABLE, &rows, conflict).await?;
    }
    transaction.send_commit(&sql, &values).await
}
