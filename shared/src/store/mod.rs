//! The database. Each module imports only those before it: `types`, `network`, `location`, `engine`,
//! `tables`, `backends`, `lifecycle`, `subscribers`, `commit`, `repositories`.
//!
//! A statement is written once, in the dialect that `engine::dialect` describes. Only `backends`
//! distinguishes the databases.
//!
//! A transaction acquires its locks in one order: the policy, a named task, an instance, its claims,
//! the rows of jobs and keys, runs, the limits, the event log, and last the counts.

mod backends;
mod commit;
mod engine;
mod lifecycle;
mod location;
mod network;
mod repositories;
mod subscribers;
mod tables;
mod types;

pub use backends::{FORMAT, WakeupListener};
pub(crate) use engine::retry_on_deadlock;
pub use engine::{Liveness, RunLock, Store};
pub use location::{Database, Location};
pub use repositories::declarations::PublisherIdentity;
pub use repositories::events::{
    AuditRecord, Distribution, HandlerTotals, LogFilter, MinuteThroughput,
};
pub use repositories::jobs::EnqueueTransaction;
pub use repositories::maintenance::{MaintenanceResult, MaintenanceTask, StoreSnapshot};
pub use repositories::queues::QueueState;
pub use repositories::schedules::{ScheduleRecord, Tick, TickResult};
pub use repositories::schema::{Access, MigrationReport, open_store};
pub use repositories::webhooks::Delivery;
pub use repositories::workflows::{RunCopy, RunFilter, RunRecord};
pub use repositories::*;
pub use tables::instances::{Instance, Registration};
pub use types::*;
