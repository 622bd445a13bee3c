//! The status report that a running supervisor writes to the store.

use serde::{Deserialize, Serialize};

use super::Name;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct InstanceReport {
    pub pools: Vec<PoolReport>,
    /// Attempts finished since the supervisor started.
    pub jobs_done: u64,
    /// CPU cores in use by the supervisor and its descendants.
    pub cpu: f64,
    /// Bytes of memory in use by the same processes.
    pub memory: u64,
    /// Tasks that keep failing, each with its cause.
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
pub struct PoolReport {
    pub name: Name,
    pub queues: Vec<Name>,
    /// The handlers that the pool can run. `None` if it accepts every job, or no worker has booted.
    #[serde(default)]
    pub handlers: Option<Vec<Name>>,
    pub workers: usize,
    pub busy: usize,
    pub target: usize,
    pub reason: String,
    pub generation: u32,
    /// Workers of earlier generations that are still finishing jobs.
    pub draining: usize,
    /// The number of unexpected worker exits since the pool started.
    pub restarts: usize,
    pub pids: Vec<i32>,
}

impl PoolReport {
    pub fn can_run_job(&self, queue: &Name, handler: &Name) -> bool {
        self.queues.contains(queue)
            && self.handlers.as_ref().is_none_or(|names| names.contains(handler))
    }
}
