//! Job transitions inside a transaction. They record their effects in its `ChangeSet`.

pub(crate) mod cancellation;
pub(crate) mod deduplication;
pub(crate) mod enqueue;
pub(crate) mod events;
pub(crate) mod finalization;
pub(crate) mod inbox;
pub(crate) mod mutations;
pub(crate) mod placement;
pub(crate) mod settlement;
