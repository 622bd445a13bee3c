//! Recovery from process, network and database faults.

mod chaos;
mod inbox_producers;
mod invariants;
mod outages;
mod recovery;
mod soak;
mod stalls;
mod upgrade;

pub fn list_trials() -> Vec<libtest_mimic::Trial> {
    [
        chaos::list_trials(),
        outages::list_trials(),
        recovery::list_trials(),
        soak::list_trials(),
        stalls::list_trials(),
        upgrade::list_trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
