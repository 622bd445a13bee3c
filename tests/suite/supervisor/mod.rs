//! The supervisor's processes, scaling, reloads and shutdown.

mod deploys;
mod exit_conditions;
mod isolation;
mod launchers;
mod processes;
mod scaling;
mod shutdown;
mod systemd;

pub fn list_trials() -> Vec<libtest_mimic::Trial> {
    [
        deploys::list_trials(),
        exit_conditions::list_trials(),
        isolation::list_trials(),
        launchers::list_trials(),
        processes::list_trials(),
        scaling::list_trials(),
        shutdown::list_trials(),
        systemd::list_trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
