//! The supervisor's decisions as a pure state machine: events and the time in, actions out.

mod autoscaler;
mod claims;
mod database;
mod event;
mod handlers;
mod inbox;
mod managed_pool;
mod outage;
mod reload;
mod selector;
mod settlements;
mod shutdown;
mod summary;
mod supervisor;
#[cfg(test)]
mod tests;

pub(crate) use database::Lease;
pub(crate) use event::{Action, Event, PollResult, ResourceSample, StateInputs};
pub(crate) use inbox::InboxRead;
pub(crate) use managed_pool::ManagedPool;
pub(crate) use outage::{OutageTracker, Task};
pub(crate) use shutdown::ExitConditions;
pub(crate) use summary::{ExitReport, Summary};
pub(crate) use supervisor::SupervisorState;
