//! Statements and row structs that several modules use, by table group.

pub(crate) mod buried;
pub(crate) mod claims;
pub(crate) mod columns;
pub(crate) mod counts;
pub(crate) mod id_ranges;
pub(crate) mod inbox;
pub(crate) mod instances;
pub(crate) mod jobs;
pub(crate) mod keys;
pub(crate) mod metrics;
pub(crate) mod partition_queues;
pub(crate) mod permits;
pub(crate) mod policy;
pub(crate) mod ready;
pub(crate) mod receipts;
pub(crate) mod workflows;
