//! The schedule ticker. Several may run concurrently, because a tick is a conditional write.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use shiftboss_shared::model::{JobId, Moment, Name, Schedule};
use shiftboss_shared::store::{self, Store, Tick, TickResult};
use tokio::{sync::Notify, task::JoinSet};

use super::context::TaskContext;
use crate::state::{Event, Task};

/// Bounds the delay until a schedule that another process added or changed is read.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long this host skips a schedule that it cannot tick.
const INVALID_RETRY_INTERVAL: Duration = Duration::from_secs(60);

type Schedules = BTreeMap<Name, Schedule>;

pub(crate) struct Ticker {
    notifier: Arc<Notify>,
    /// Aborts the task on drop.
    _task: JoinSet<()>,
}

impl Ticker {
    /// `declared` are the config's schedules. While the store has no schedule, the task waits for
    /// `notify_task`.
    pub(crate) fn new(context: TaskContext, declared: Schedules) -> Self {
        let (notifier, mut task) = (Arc::new(Notify::new()), JoinSet::new());
        task.spawn(run_ticker(context, declared, Arc::clone(&notifier)));
        Self { notifier, _task: task }
    }

    /// Wakes the task, because the store may have schedules.
    pub(crate) fn notify_task(&self) {
        self.notifier.notify_one();
    }
}

async fn run_ticker(context: TaskContext, declared: Schedules, notifier: Arc<Notify>) {
    let names: Vec<Name> = declared.keys().cloned().collect();
    let (mut is_stored, mut invalid) = (false, BTreeMap::<Name, Moment>::new());
    loop {
        invalid.retain(|_, since| since.elapsed() < INVALID_RETRY_INTERVAL);
        let excluded = Vec::from_iter(invalid.keys().cloned());
        let round = async {
            if !is_stored {
                store::schedules::declare_schedules(&context.store, &declared).await?;
                is_stored = true;
            }
            store::schedules::tick_schedules(&context.store, &names, &excluded).await
        };
        let delay = match round.await {
            Ok(result) => {
                let job_ids = result.ticks.iter().flat_map(|(name, tick)| log_tick(name, tick));
                let has_enqueued = job_ids.count() > 0;
                invalid.extend(list_invalid_schedules(&result).map(|name| (name, Moment::now())));
                context.send_event(Event::TaskSucceeded(Task::Tick));
                has_enqueued.then(|| context.send_event(Event::Wakeup));
                result.next_due
            }
            Err(error) => {
                context.report_failure(Task::Tick, error);
                Some(POLL_INTERVAL)
            }
        };
        tokio::time::sleep(delay.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL)).await;
        if delay.is_none() {
            notifier.notified().await;
        }
    }
}

/// Ticks the due schedules once, and returns each enqueued job with its schedule's name.
pub(crate) async fn tick_due_schedules(
    store: &Store,
    declared: &Schedules,
) -> store::Result<Vec<(Name, JobId)>> {
    store::schedules::declare_schedules(store, declared).await?;
    let (names, mut jobs) = (declared.keys().cloned().collect::<Vec<_>>(), Vec::new());
    let (mut seen_names, mut invalid) = (std::collections::BTreeSet::new(), Vec::new());
    loop {
        let seen_count = seen_names.len();
        let result = store::schedules::tick_schedules(store, &names, &invalid).await?;
        invalid.extend(list_invalid_schedules(&result));
        for (name, tick) in &result.ticks {
            jobs.extend(log_tick(name, tick).iter().map(|id| (name.clone(), *id)));
            seen_names.insert(name.clone());
        }
        // Stops if a round ticks no new schedule, because a frequent one may always be due.
        if result.next_due != Some(Duration::ZERO)
            || (seen_names.len() == seen_count && !result.ticks.is_empty())
        {
            return Ok(jobs);
        }
    }
}

fn list_invalid_schedules(result: &TickResult) -> impl Iterator<Item = Name> {
    let invalid = result.ticks.iter().filter(|(_, tick)| matches!(tick, Tick::Invalid(_)));
    invalid.map(|(name, _)| name.clone())
}

/// Logs `tick`, and returns the ids of its jobs.
fn log_tick<'a>(name: &Name, tick: &'a Tick) -> &'a [JobId] {
    let schedule = &**name;
    match tick {
        Tick::Enqueued(ids) => {
            match ids[..] {
                [id] => tracing::info!(schedule, job = id.0, "schedule {name} enqueued job {id}"),
                _ => tracing::info!(schedule, "schedule {name} enqueued {} jobs", ids.len()),
            }
            return ids;
        }
        Tick::Skipped(cause) => tracing::info!(schedule, "schedule {name} skipped a tick: {cause}"),
        Tick::Invalid(error) => tracing::error!(schedule, "schedule {name} cannot tick: {error}"),
    }
    &[]
}
