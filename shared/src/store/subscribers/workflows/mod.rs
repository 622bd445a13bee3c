//! Advances workflow runs. The result of a step's job is queued as an input to its run. At commit,
//! each run with a pending input is locked and advanced until it has to wait.

mod branches;
mod commands;
mod driver;
mod inputs;

pub(crate) use commands::{execute_workflow_commands, start_runs};
pub(crate) use driver::{
    apply_changes, load_requested_data, update_signal_watermark, wake_due_runs,
};
pub(crate) use inputs::{apply_input, lock_runs, retry_steps};
