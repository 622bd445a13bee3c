//! Reports the state of queues, and pauses or resumes them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Result;
use crate::model::{InstanceId, Name, PauseMode};
use crate::store::events::with_audit_action;
use crate::store::policy::load_policy;
use crate::store::{self, Instance, QueueState, Store};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StatusReply {
    pub queues: Vec<QueueStatus>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QueueStatus {
    pub name: Name,
    pub paused: bool,
    pub pause_mode: Option<PauseMode>,
    pub pending: i64,
    /// The number of pending and failed jobs that a limit blocks.
    pub limited: i64,
    /// The limits that block them.
    #[serde(default)]
    pub limited_by: Vec<Name>,
    pub delayed: i64,
    pub processing: i64,
    pub failed: i64,
    pub completed: i64,
    pub buried: i64,
    pub cancelled: i64,
    pub oldest_pending_seconds: Option<f64>,
}

/// Reports every queue that has held a job or, if `queue` is set, only that one, even if unused.
pub async fn get_status(store: &Store, queue: Option<Name>) -> Result<StatusReply> {
    let mut queues = store::queues::list_queues(store).await?;
    if let Some(selected) = queue {
        queues.retain(|name, _| *name == selected);
        queues.entry(selected).or_default();
    }
    let queues = queues.into_iter().map(|(name, state)| QueueStatus::from_state(name, state));
    Ok(StatusReply { queues: queues.collect() })
}

impl QueueStatus {
    fn from_state(name: Name, state: QueueState) -> Self {
        let QueueState { counts, paused, oldest_pending, limits } = state;
        Self {
            name,
            paused: paused.is_some(),
            pause_mode: paused,
            pending: counts.pending,
            limited: counts.limited - counts.startable,
            limited_by: limits,
            delayed: counts.postponed,
            processing: counts.processing,
            failed: counts.get_failed_count(),
            completed: counts.completed,
            buried: counts.buried,
            cancelled: counts.cancelled,
            oldest_pending_seconds: oldest_pending.map(|age| age.as_secs_f64()),
        }
    }

    pub fn count_unfinished_jobs(&self) -> i64 {
        self.pending + self.delayed + self.processing + self.failed
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Paused {
    pub queue: Name,
    pub paused: bool,
    pub mode: Option<PauseMode>,
    /// False if the queue was already in the requested state.
    pub changed: bool,
    /// False if the queue has never held a job, which may indicate a misspelled name.
    pub known: bool,
}

/// Pauses `queue` on every host, or resumes it if `mode` is `None`. Running jobs finish.
pub async fn set_pause_mode(store: &Store, queue: Name, mode: Option<PauseMode>) -> Result<Paused> {
    let known = store::queues::list_queues(store).await?.contains_key(&queue);
    let store = with_audit_action(store, if mode.is_some() { "pause" } else { "resume" }, &queue);
    let changed = store::queues::set_pause_mode(&store, &queue, mode).await? != mode;
    Ok(Paused { queue, paused: mode.is_some(), mode, changed, known })
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct QueueView {
    #[serde(flatten)]
    pub status: QueueStatus,
    pub limit: Option<Name>,
    /// The live supervisors that have a pool for the queue. `workers` counts those pools' workers.
    pub instances: Vec<InstanceId>,
    pub workers: usize,
}

/// Lists every queue that has held a job or that a pool serves.
pub async fn list_queues(store: &Store) -> Result<Vec<QueueView>> {
    let mut states = store::queues::list_queues(store).await?;
    let policy = load_policy(store).await?;
    let mut instances = store::instances::list_instances(store).await?;
    instances.retain(Instance::is_alive);
    let pools = || {
        instances
            .iter()
            .flat_map(|instance| instance.report.pools.iter().map(|pool| (instance.id, pool)))
    };
    for queue in pools().flat_map(|(_, pool)| &pool.queues) {
        states.entry(queue.clone()).or_default();
    }
    let views = states.into_iter().map(|(name, state)| {
        let serving = || pools().filter(|(_, pool)| pool.queues.contains(&name));
        let mut instances: Vec<_> = serving().map(|(id, _)| id).collect();
        instances.dedup();
        let limit = policy.queues.get(&name).cloned();
        let workers = serving().map(|(_, pool)| pool.workers).sum();
        QueueView { limit, instances, workers, status: QueueStatus::from_state(name, state) }
    });
    Ok(views.collect())
}
