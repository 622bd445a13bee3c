//! The peak RSS of the supervisor, the server and the commands, with data that exceeds their limits.

mod commands;
mod fixture;
mod server;
mod supervisor;

pub fn list_trials() -> Vec<libtest_mimic::Trial> {
    [commands::list_trials(), server::list_trials(), supervisor::list_trials()]
        .into_iter()
        .flatten()
        .collect()
}
