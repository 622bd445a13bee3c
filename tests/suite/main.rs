//! Tests of the real binary, with real processes, signals and databases.
//!
//! Each test takes a [`support::TestEnvironment`], and runs once for each database that its module
//! registers it for. This executable is also the worker that the tests supervise.

// A failed `unwrap` is a failed test.
#![allow(clippy::unwrap_used, unreachable_pub)]

#[macro_use]
mod support;

mod architecture;
mod faults;
mod interfaces;
mod jobs;
mod libraries;
mod memory;
mod store;
mod supervisor;
mod workflows;

use std::process::ExitCode;

use support::{library_fixture, scripted_worker};

fn main() -> ExitCode {
    match std::env::args().nth(1).as_deref() {
        Some(scripted_worker::ARGUMENT) => return scripted_worker::run_worker(),
        Some(library_fixture::ARGUMENT) => return library_fixture::run_fixture(),
        _ => {}
    }
    let trials = [
        architecture::list_trials(),
        faults::list_trials(),
        interfaces::list_trials(),
        jobs::list_trials(),
        libraries::list_trials(),
        memory::list_trials(),
        store::list_trials(),
        supervisor::list_trials(),
        workflows::list_trials(),
    ];
    let mut arguments = libtest_mimic::Arguments::from_args();
    // Tests spend most of their time waiting, so run more threads than cores.
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    arguments.test_threads.get_or_insert((2 * core_count).min(8));
    let conclusion = libtest_mimic::run(&arguments, trials.into_iter().flatten().collect());
    support::stop_shared_servers();
    conclusion.exit_code()
}
