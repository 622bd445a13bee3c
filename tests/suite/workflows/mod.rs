//! Workflow steps, operator commands and compensation.

mod approvals;
mod child_runs;
mod commands;
mod compensation;
mod definitions;
mod steps;

pub fn list_trials() -> Vec<libtest_mimic::Trial> {
    [
        approvals::list_trials(),
        child_runs::list_trials(),
        commands::list_trials(),
        compensation::list_trials(),
        definitions::list_trials(),
        steps::list_trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
