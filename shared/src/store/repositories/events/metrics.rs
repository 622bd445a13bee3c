//! Reading the metrics. These queries use only precomputed sums, never the job history.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Name, Timestamp};
use crate::store::engine::{Session, Store, values};
use crate::store::repositories::connections::read_database_time;
use crate::store::tables::metrics::{HOUR_MICROS, LIFETIME_GRAIN, MINUTE_MICROS, load_metric_sums};
use crate::store::types::{
    HISTOGRAM_BUCKETS, HandlerMetrics, MINUTE_METRICS_RETENTION, MetricSums, Result,
};

const SELECT_THROUGHPUT: &str =
    "SELECT minute, CAST(sum(completed) AS bigint), CAST(sum(failed) AS bigint)
     FROM @metrics WHERE grain IN (0, 1) AND minute BETWEEN ? AND ? GROUP BY minute";

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Minute")]
pub struct MinuteThroughput {
    pub at: Timestamp,
    pub completed: i64,
    pub failed: i64,
}

/// A handler's attempts since the store was created.
#[derive(Debug, Clone)]
pub struct HandlerTotals {
    pub handler: Name,
    pub completed: i64,
    pub failed: i64,
    pub run_times: Distribution,
    pub wait_times: Distribution,
}

#[derive(Debug, Clone)]
pub struct Distribution {
    /// The count of each bucket, not cumulative.
    pub counts: [i64; HISTOGRAM_BUCKETS.len() + 1],
    pub total_micros: i64,
}

/// Covers the last `period`. Its start is rounded down to a minute, or to an hour if `period`
/// exceeds `MINUTE_METRICS_RETENTION`.
pub async fn load_handler_metrics(store: &Store, period: Duration) -> Result<Vec<HandlerMetrics>> {
    let interval = if period <= MINUTE_METRICS_RETENTION { MINUTE_MICROS } else { HOUR_MICROS };
    let start = (read_database_time(store).await? - period).0 / interval * interval;
    let mut session = Session::open_reader(store).await?;
    let condition = "grain IN (0, 1, 2) AND minute >= ?";
    let handlers = load_metric_sums(&mut session, condition, &values![start]).await?.into_iter();
    Ok(handlers.map(|(handler, bands)| HandlerMetrics::from_bands(handler, &bands)).collect())
}

pub async fn load_handler_totals(store: &Store) -> Result<Vec<HandlerTotals>> {
    let mut session = Session::open_reader(store).await?;
    let handlers = load_metric_sums(&mut session, "grain = ?", &values![LIFETIME_GRAIN]).await?;
    let totals = handlers.into_iter().map(|(handler, buckets)| {
        let total @ MetricSums { completed, failed, .. } = MetricSums::from_bins(&buckets);
        let build_distribution = |get_count: fn(&MetricSums) -> i64, total_micros| Distribution {
            counts: std::array::from_fn(|index| buckets.get(&(index as i64)).map_or(0, get_count)),
            total_micros,
        };
        let run_times = build_distribution(MetricSums::count_attempts, total.run_time);
        let wait_times = build_distribution(|sums| sums.wait_count, total.wait_time);
        HandlerTotals { handler, completed, failed, run_times, wait_times }
    });
    Ok(totals.collect())
}

/// Returns an item for every minute of the last `period`, including the current minute.
pub async fn load_throughput(store: &Store, period: Duration) -> Result<Vec<MinuteThroughput>> {
    let now = read_database_time(store).await?;
    let (first, last) = ((now - period).0 / MINUTE_MICROS + 1, now.0 / MINUTE_MICROS);
    let values = values![first * MINUTE_MICROS, last * MINUTE_MICROS];
    let rows = Session::open_reader(store).await?.fetch_all(SELECT_THROUGHPUT, &values).await?;
    let counts = BTreeMap::<i64, (i64, i64)>::from_iter(rows);
    let minutes = (first..=last).map(|minute| {
        let at = Timestamp(minute * MINUTE_MICROS);
        let (completed, failed) = counts.get(&at.0).copied().unwrap_or_default();
        MinuteThroughput { at, completed, failed }
    });
    Ok(minutes.collect())
}
