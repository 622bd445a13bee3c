//! Effects that are applied from the `ChangeSet` at commit, in the order that `commit.rs` sets.

pub(crate) mod audit;
pub(crate) mod event_log;
pub(crate) mod limits;
pub(crate) mod webhooks;
pub(crate) mod workflows;
