//! The results of the database's health checks.

use super::Result;

#[derive(Debug)]
pub struct Health {
    /// The database's name and version.
    pub engine: String,
    /// The name and required value of a setting under which an acknowledged commit can be lost.
    pub non_durable_setting: Option<(&'static str, &'static str)>,
    /// The result of a test write that uses `SKIP LOCKED`.
    pub write_result: Result<()>,
    /// The result of waiting for that write's wake-up, or `None` if the store has no wake-ups.
    pub wakeup_result: Option<Result<()>>,
    /// This host's clock minus the database's, in microseconds.
    pub clock_skew: i64,
}

/// A long-running transaction that prevents vacuum from removing dead rows.
#[derive(Debug, Clone)]
pub struct OldSnapshot {
    pub pid: i64,
    pub user: String,
    pub application: String,
    /// The number of transactions that have begun since.
    pub transaction_count: i64,
}

/// A write-ahead log that cannot be checkpointed, because a reader uses its old pages.
#[derive(Debug, Clone, Copy)]
pub struct PinnedLog {
    pub bytes: u64,
}
