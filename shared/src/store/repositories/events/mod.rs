//! The event log, the audit log and the metrics.

mod attempt_texts;
mod audit;
mod log;
mod metrics;

pub use attempt_texts::complete_log_page;
pub use audit::*;
pub use log::*;
pub use metrics::*;
