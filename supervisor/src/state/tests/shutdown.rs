//! Stop signals and exit conditions.

use std::time::Duration;

use shiftboss_shared::{model::Moment, operations::RecoveryScan};

use super::simulation::{BootBehavior, GRACE_MILLIS, LEASE_MILLIS, Simulation, build_plan};
use crate::state::{Event, ExitConditions, Task};

#[test]
fn finishes_running_jobs_after_signal_and_claims_no_more() {
    let mut simulation = Simulation::with_jobs(2, 5, ExitConditions::default());
    simulation.send_signal(false);
    for _ in 0..2 {
        simulation.run_for_millis(1000);
        simulation.complete_jobs(1);
    }
    assert_eq!(simulation.history.exited_at, Some(3000));
    assert_eq!(simulation.history.started_ids, [1, 2]);
    assert_eq!(simulation.history.completed_ids, [1, 2]);
}

#[test]
fn requeues_job_that_outlasts_grace() {
    let mut simulation = Simulation::with_jobs(1, 1, ExitConditions::default());
    simulation.run_for_millis(7);
    simulation.send_signal(false);
    simulation.run_for_millis(2 * GRACE_MILLIS);
    assert_eq!(simulation.history.exited_at, Some(1007 + GRACE_MILLIS));
    assert_eq!(simulation.history.requeued_ids, [1]);
}

#[test]
fn skips_grace_after_second_or_forced_signal() {
    for signals in [&[false, false][..], &[true]] {
        let mut simulation = Simulation::with_jobs(1, 1, ExitConditions::default());
        signals.iter().for_each(|&is_forced| simulation.send_signal(is_forced));
        assert_eq!(simulation.history.exited_at, Some(1000));
        assert_eq!(simulation.history.requeued_ids, [1]);
    }
}

#[test]
fn bounds_wait_for_last_write_by_signal_count() {
    for (signal_count, timeout) in [(0, LEASE_MILLIS), (1, 10_000), (2, 2000)] {
        let conditions = ExitConditions { max_jobs: Some(1), ..ExitConditions::default() };
        let mut simulation = Simulation::with_jobs(1, 1, conditions);
        simulation.stalled_tasks.insert(Task::Settle);
        simulation.complete_jobs(1);
        (0..signal_count).for_each(|_| simulation.send_signal(false));
        simulation.run_for_millis(timeout - 1);
        assert_eq!(simulation.history.exited_at, None);
        simulation.run_for_millis(1);
        assert_eq!(simulation.history.exited_at, Some(1000 + timeout));
    }
}

#[test]
fn shares_max_jobs_among_pools() {
    let conditions = ExitConditions { max_jobs: Some(3), ..ExitConditions::default() };
    let mut simulation = Simulation::new(build_plan(&["a", "b"], 2), conditions);
    simulation.enqueue_jobs("a", 5);
    simulation.enqueue_jobs("b", 5);
    for _ in 0..3 {
        simulation.run_for_millis(1000);
        simulation.complete_jobs(1);
    }
    assert_eq!(simulation.history.started_ids, [1, 2, 6]);
    assert_eq!(simulation.history.exited_at, Some(3000));
}

#[test]
fn runs_one_job_per_worker_with_once() {
    for (job_count, expected_ids) in [(5, &[1, 2][..]), (1, &[1])] {
        let conditions = ExitConditions { once: true, ..ExitConditions::default() };
        let mut simulation = Simulation::with_jobs(2, job_count, conditions);
        simulation.complete_jobs(2);
        assert_eq!(simulation.history.started_ids, expected_ids);
        assert_eq!(simulation.history.exited_at, Some(1000));
    }
}

#[test]
fn stops_claiming_at_max_time_without_interrupting_jobs() {
    let max_time = Some(Duration::from_millis(1234));
    let conditions = ExitConditions { max_time, ..ExitConditions::default() };
    let mut idle = Simulation::with_jobs(1, 0, conditions.clone());
    idle.run_for_millis(1000);
    assert_eq!(idle.history.exited_at, Some(1234));

    let mut busy = Simulation::with_jobs(1, 2, conditions);
    busy.run_for_millis(2 * GRACE_MILLIS);
    busy.complete_jobs(1);
    assert_eq!(busy.history.completed_ids, [1]);
    assert_eq!(busy.history.exited_at, Some(1000 + 2 * GRACE_MILLIS));
}

#[test]
fn requires_poll_after_last_write_before_exiting_on_empty_queues() {
    let conditions = ExitConditions { until_empty: true, ..ExitConditions::default() };
    let mut simulation = Simulation::with_jobs(2, 1, conditions);
    // Simulates a follow-up job, which the last poll cannot have counted.
    simulation.enqueue_jobs("a", 1);
    simulation.complete_jobs(1);
    assert_eq!(simulation.history.started_ids, [1, 2]);
    simulation.run_for_millis(1000);
    simulation.complete_jobs(1);
    assert_eq!(simulation.history.exited_at, Some(2000));
    assert_eq!(simulation.state.shutdown.fatal_error, None);
}

#[test]
fn waits_for_recovery_before_exiting_on_empty_queues() {
    let conditions = ExitConditions { until_empty: true, ..ExitConditions::default() };
    let mut simulation = Simulation::new(build_plan(&["a"], 1), conditions);
    let scan = RecoveryScan { suspect_count: 1, ..RecoveryScan::default() };
    simulation.send_event(Event::RecoveryScanned(scan, Moment(0)));
    simulation.run_for_millis(5000);
    simulation.send_event(Event::RecoveryScanned(RecoveryScan::default(), Moment(0)));
    assert_eq!(simulation.history.exited_at, Some(5000));
}

#[test]
fn exits_after_repeated_boot_failures_only_in_one_shot_mode() {
    // The fourth failure follows backoff delays of 100, 200 and 400 ms.
    for (until_empty, exited_at) in [(true, Some(700)), (false, None)] {
        let conditions = ExitConditions { until_empty, ..ExitConditions::default() };
        let mut simulation = Simulation::new(build_plan(&["a"], 1), conditions);
        simulation.boot_behavior = BootBehavior::Crash;
        simulation.enqueue_jobs("a", 1);
        simulation.run_for_millis(LEASE_MILLIS);
        assert_eq!(simulation.history.exited_at, exited_at);
        assert_eq!(simulation.state.shutdown.fatal_error.is_some(), until_empty);
    }
}
