//! Polling, maintenance tasks and retention.

mod retention;
mod tasks;

pub use retention::*;
pub use tasks::*;
