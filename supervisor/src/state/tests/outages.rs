//! Database outages, and the loss of the lease.

use std::time::Duration;

use shiftboss_shared::model::{ClaimNumber, InstanceId};

use super::simulation::{LEASE_MILLIS, Simulation, build_plan};
use crate::state::{Event, ExitConditions, Task};

const UNTIL_EMPTY: ExitConditions =
    ExitConditions { once: false, max_jobs: None, max_time: None, until_empty: true, wait: false };

#[test]
fn stops_jobs_before_lease_expires_and_resumes_after_renewal() {
    let mut simulation = Simulation::with_jobs(2, 1, ExitConditions::default());
    simulation.run_for_millis(123);
    simulation.stalled_tasks.insert(Task::Heartbeat);
    simulation.run_for_millis(2 * LEASE_MILLIS);
    let fence_time = 1123 + LEASE_MILLIS - 10_000;
    assert_eq!(simulation.history.interruptions, [(fence_time, Duration::from_secs(2))]);
    assert_eq!(simulation.history.requeued_ids, [1]);
    assert_eq!(simulation.history.started_ids, [1]);
    assert_eq!(simulation.history.claims.len(), 1);
    simulation.stalled_tasks.clear();
    simulation.run_for_millis(0);
    assert_eq!(simulation.history.started_ids, [1, 1]);
}

#[test]
fn keeps_jobs_running_through_outage_shorter_than_lease() {
    let mut simulation = Simulation::with_jobs(2, 2, ExitConditions::default());
    simulation.stalled_tasks.extend([Task::Heartbeat, Task::Settle, Task::Poll]);
    simulation.complete_jobs(1);
    simulation.run_for_millis(LEASE_MILLIS - 10_001);
    simulation.stalled_tasks.clear();
    simulation.run_for_millis(LEASE_MILLIS);
    simulation.complete_jobs(1);
    assert!(simulation.history.interruptions.is_empty());
    assert_eq!(simulation.history.completed_ids, [1, 2]);
}

#[test]
fn kills_jobs_immediately_when_lease_is_revoked() {
    let mut simulation = Simulation::with_jobs(1, 1, ExitConditions::default());
    simulation.instance = InstanceId(2);
    simulation.send_event(Event::LeaseRevoked);
    assert_eq!(simulation.history.interruptions, [(1000, Duration::ZERO)]);
    assert_eq!(simulation.history.claims.last().unwrap().instance, InstanceId(2));
}

#[test]
fn releases_claim_that_finishes_after_fence_or_under_previous_instance() {
    for is_fenced in [true, false] {
        let mut simulation = Simulation::with_jobs(1, 0, ExitConditions::default());
        simulation.stalled_tasks.extend([Task::Claim, Task::Settle]);
        simulation.enqueue_jobs("a", 1);
        simulation.send_event(Event::Wakeup);
        if is_fenced {
            simulation.stalled_tasks.insert(Task::Heartbeat);
        } else {
            simulation.instance = InstanceId(2);
        }
        simulation.run_for_millis(LEASE_MILLIS);
        simulation.stalled_tasks.remove(&Task::Claim);
        simulation.run_for_millis(0);
        assert!(simulation.history.started_ids.is_empty());
        assert_eq!(simulation.history.writes, [(1000 + LEASE_MILLIS, 1)]);
    }
}

#[test]
fn abandons_failed_claim_and_retries_after_next_poll() {
    let mut simulation = Simulation::with_jobs(1, 0, ExitConditions::default());
    simulation.failing_tasks.insert(Task::Claim);
    simulation.stalled_tasks.insert(Task::Poll);
    simulation.send_event(Event::Wakeup);
    simulation.run_for_millis(5000);
    assert_eq!(simulation.history.abandoned_claims, [ClaimNumber(2)]);
    simulation.failing_tasks.clear();
    simulation.stalled_tasks.clear();
    simulation.run_for_millis(0);
    assert_eq!(simulation.history.claims.len(), 3);
    assert!(!simulation.state.database.outages.is_failing(Task::Claim));
}

#[test]
fn exits_after_idle_outage_only_in_one_shot_mode() {
    for (conditions, exited_at) in [(UNTIL_EMPTY, Some(10_000)), (ExitConditions::default(), None)]
    {
        let mut simulation = Simulation::new(build_plan(&["a"], 1), conditions);
        simulation.failing_tasks.insert(Task::Poll);
        simulation.run_for_millis(5 * LEASE_MILLIS);
        // The timeout is checked at the next poll.
        let rounded = simulation.history.exited_at.map(|millis| millis - millis % 250);
        assert_eq!(rounded, exited_at);
        let error = simulation.state.shutdown.fatal_error;
        assert_eq!(error.is_some_and(|error| error.contains("count jobs")), exited_at.is_some());
    }
}

#[test]
fn extends_outage_timeout_to_lease_while_job_is_running() {
    let mut simulation = Simulation::with_jobs(1, 1, UNTIL_EMPTY);
    simulation.send_event(Event::TaskFailed(Task::Settle, "unreachable".into()));
    simulation.run_for_millis(LEASE_MILLIS - 1);
    assert_eq!(simulation.state.shutdown.fatal_error, None);
    simulation.run_for_millis(1);
    assert_eq!(simulation.history.exited_at, Some(1000 + LEASE_MILLIS));
    assert_eq!(simulation.history.requeued_ids, [1]);
}

#[test]
fn ignores_nonessential_failure_while_jobs_can_run() {
    let mut simulation = Simulation::with_jobs(1, 1, UNTIL_EMPTY);
    simulation.send_event(Event::TaskFailed(Task::Prune, "denied".into()));
    simulation.run_for_millis(2 * LEASE_MILLIS);
    assert_eq!(simulation.state.shutdown.fatal_error, None);
    simulation.complete_jobs(1);
    assert_eq!(simulation.history.completed_ids, [1]);
    assert!(simulation.state.shutdown.fatal_error.unwrap().contains("remove old jobs: denied"));
}
