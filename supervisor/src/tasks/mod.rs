//! The supervisor's database and webhook I/O. Each operation runs as a task and sends its result as
//! an event, so a slow or unreachable database never blocks the event loop.

mod background;
mod context;
mod heartbeat;
mod inbox;
mod jobs;
mod maintenance;
mod publisher;
mod ticker;
mod webhooks;

pub(crate) use background::{listen_for_wakeups, monitor_bloat, prune_expired_rows};
pub(crate) use context::TaskContext;
pub(crate) use heartbeat::Heartbeat;
pub(crate) use inbox::{admit_inbox_rows, read_inbox};
pub(crate) use jobs::{claim_jobs, write_batch};
pub(crate) use maintenance::StorePoller;
pub(crate) use publisher::{maintain_declarations, run_publisher};
pub(crate) use ticker::{Ticker, tick_due_schedules};
pub(crate) use webhooks::WebhookSender;
