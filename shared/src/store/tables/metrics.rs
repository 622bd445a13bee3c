//! The `metrics` table. A row's `grain` is its time resolution; old rows are summed into the next.

use std::{collections::BTreeMap, time::Duration};

use crate::model::{Name, Timestamp};
use crate::store::engine::{Conflict, FromRow, Session, Transaction, Value, impl_row, values};
use crate::store::types::{
    HandlerHistogram, METRICS_RETENTION, MINUTE_METRICS_RETENTION, MetricSums, Result,
};

pub(crate) const MINUTE_MICROS: i64 = 60_000_000;
pub(crate) const HOUR_MICROS: i64 = 60 * MINUTE_MICROS;
/// For each grain: the interval that a row covers, and how long after its end the row is rolled up.
/// Grain 0 has rows for each log writer, and is kept longer than any transaction takes to commit.
pub(crate) const GRAINS: [(i64, Duration); 3] = [
    (MINUTE_MICROS, Duration::from_mins(1)),
    (MINUTE_MICROS, MINUTE_METRICS_RETENTION),
    (HOUR_MICROS, METRICS_RETENTION),
];
/// The grain of the lifetime totals, whose `band` is a bucket index.
pub(crate) const LIFETIME_GRAIN: i64 = 3;

const METRICS_TABLE: &str = "@metrics (grain, minute, handler, writer, band, completed, failed, run_time, waits, wait_time)";

impl_row!(MetricSums {
    completed = "CAST(sum(completed) AS bigint)",
    failed = "CAST(sum(failed) AS bigint)",
    run_time = "CAST(sum(run_time) AS bigint)",
    wait_count = "CAST(sum(waits) AS bigint)",
    wait_time = "CAST(sum(wait_time) AS bigint)"
});

/// Sums the rows that match `condition`, by handler and band.
pub(crate) async fn load_metric_sums(
    session: &mut Session,
    condition: &str,
    values: &[Value<'_>],
) -> Result<BTreeMap<Name, BTreeMap<i64, MetricSums>>> {
    let sql = format!(
        "SELECT handler, band, {{columns}} FROM @metrics WHERE {condition} GROUP BY handler, band"
    );
    let mut handlers = BTreeMap::<Name, BTreeMap<i64, MetricSums>>::new();
    let rows = session.fetch_all(&MetricSums::expand_columns(&sql), values).await?;
    for (handler, band, sums) in rows {
        handlers.entry(handler).or_default().insert(band, sums);
    }
    Ok(handlers)
}

/// The caller must hold the lock of `writer`.
pub(crate) async fn write_metrics(
    transaction: &mut Transaction,
    writer: i64,
    histograms: &BTreeMap<Name, HandlerHistogram>,
) -> Result<()> {
    let minute = transaction.read_clock().0 / MINUTE_MICROS * MINUTE_MICROS;
    let mut rows = Vec::new();
    for (handler, HandlerHistogram { bands, buckets }) in histograms {
        let (minute_key, lifetime_key) =
            ((0, minute, handler, writer), (LIFETIME_GRAIN, 0, handler, writer));
        rows.extend(bands.iter().map(|(band, sums)| build_row(minute_key, *band, sums)));
        let buckets = (0..).zip(buckets).filter(|(_, sums)| **sums != MetricSums::default());
        rows.extend(buckets.map(|(bucket, sums)| build_row(lifetime_key, bucket, sums)));
    }
    transaction.insert_rows(METRICS_TABLE, &rows, Conflict::Add(5)).await
}

/// Adds the rows of one `grain` and `minute` to the next grain, if there is one, and deletes them.
pub(crate) async fn roll_up_metrics(
    transaction: &mut Transaction,
    grain: usize,
    minute: Timestamp,
) -> Result<()> {
    let interval_key = values![grain as i64, minute];
    transaction.acquire_locks(&["metrics"]).await?;
    if let Some((interval, _)) = GRAINS.get(grain + 1) {
        let sums = load_metric_sums(transaction, "grain = ? AND minute = ?", &interval_key).await?;
        let mut rows = Vec::new();
        for (handler, bands) in &sums {
            let key = (grain as i64 + 1, minute.0 / interval * interval, handler, 0);
            rows.extend(bands.iter().map(|(band, sums)| build_row(key, *band, sums)));
        }
        transaction.insert_rows(METRICS_TABLE, &rows, Conflict::Add(5)).await?;
    }
    transaction.execute("DELETE FROM @metrics WHERE grain = ? AND minute = ?", &interval_key).await
}

fn build_row<'a>(
    (grain, minute, handler, writer): (i64, i64, &'a Name, i64),
    band: i64,
    sums: &MetricSums,
) -> [Value<'a>; 10] {
    let MetricSums { completed, failed, run_time, wait_count: waits, wait_time } = *sums;
    values![grain, minute, handler, writer, band, completed, failed, run_time, waits, wait_time]
}
