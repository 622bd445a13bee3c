//! Samples the backlog and the pool sizes of the last hour, because the store retains neither.

use std::{cell::RefCell, collections::VecDeque, rc::Rc, time::Duration};

use schemars::JsonSchema;
use serde::Serialize;
use shiftboss_shared::model::{InstanceId, Name, Timestamp};
use shiftboss_shared::store::{self, Store};

use crate::api::Route;

pub(super) const ROUTE: Route = Route::new_get("history", "/history");
const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_SAMPLES: usize = 720;

/// Samples are ordered oldest first.
#[derive(Default, Serialize, JsonSchema)]
pub(super) struct History {
    backlog: VecDeque<Backlog>,
    pools: Vec<PoolHistory>,
}

#[derive(Serialize, JsonSchema)]
struct Backlog {
    at: Timestamp,
    due: i64,
    processing: i64,
}

#[derive(Serialize, JsonSchema)]
struct PoolHistory {
    instance: InstanceId,
    name: Name,
    /// One sample for each change in size.
    sizes: VecDeque<Size>,
}

#[derive(Serialize, JsonSchema)]
struct Size {
    at: Timestamp,
    workers: usize,
    reason: String,
}

fn push_sample<T>(samples: &mut VecDeque<T>, sample: T) {
    samples.drain(..samples.len().saturating_sub(MAX_SAMPLES - 1));
    samples.push_back(sample);
}

pub(super) async fn run_sampler(store: Store, history: Rc<RefCell<History>>) {
    loop {
        // No sample is recorded while the database is unavailable.
        let _ = record_sample(&store, &history).await;
        tokio::time::sleep(SAMPLE_INTERVAL).await;
    }
}

async fn record_sample(store: &Store, history: &RefCell<History>) -> store::Result<()> {
    let (at, total) = store::queues::load_total_counts(store).await?;
    let instances = store::instances::list_instances(store).await?;
    let history = &mut *history.borrow_mut();
    let backlog = Backlog { at, due: total.get_due_count(), processing: total.processing };
    push_sample(&mut history.backlog, backlog);
    let mut previous_pools = std::mem::take(&mut history.pools);
    for instance in instances {
        for pool in instance.report.pools {
            let key = (instance.id, &pool.name);
            let previous =
                previous_pools.extract_if(.., |old| (old.instance, &old.name) == key).next();
            let mut sizes = previous.map(|previous| previous.sizes).unwrap_or_default();
            if sizes.back().is_none_or(|last| last.workers != pool.workers) {
                push_sample(&mut sizes, Size { at, workers: pool.workers, reason: pool.reason });
            }
            history.pools.push(PoolHistory { instance: instance.id, name: pool.name, sizes });
        }
    }
    Ok(())
}
