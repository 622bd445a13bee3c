//! Enqueueing, limiting, scheduling and mutating jobs.

mod command_handlers;
mod confirmations;
mod control;
mod dispatching;
mod handlers;
mod inbox;
mod input_files;
mod job_mutations;
mod limits;
mod schedules;

pub fn list_trials() -> Vec<libtest_mimic::Trial> {
    [
        command_handlers::list_trials(),
        confirmations::list_trials(),
        control::list_trials(),
        dispatching::list_trials(),
        handlers::list_trials(),
        inbox::list_trials(),
        input_files::list_trials(),
        job_mutations::list_trials(),
        limits::list_trials(),
        schedules::list_trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
