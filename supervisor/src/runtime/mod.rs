//! The event loop, which connects the state machine to the clock, the workers and the tasks.

mod event_loop;
mod lifecycle;
mod standalone_ticker;
mod status;
mod workers;

pub(crate) use lifecycle::{Error, SupervisorOptions, run_supervisor};
pub(crate) use standalone_ticker::run_standalone_ticker;
pub(crate) use status::extend_start_timeout;
