//! When the supervisor claims, polls and writes settlements.

use super::simulation::{Simulation, build_plan, parse_name};
use crate::state::{Event, ExitConditions, Task};

fn start_supervisor(worker_count: usize, job_count: usize) -> Simulation {
    Simulation::with_jobs(worker_count, job_count, ExitConditions::default())
}

#[test]
fn claims_only_as_many_slow_jobs_as_there_are_free_slots() {
    let mut simulation = start_supervisor(3, 10);
    assert_eq!(simulation.history.started_ids, [1, 2, 3]);
    simulation.complete_jobs(1);
    simulation.run_for_millis(1000);
    assert_eq!(simulation.history.started_ids, [1, 2, 3, 4]);
    let claims = simulation.history.claims.iter().map(|claim| (claim.number.0, claim.limit));
    assert_eq!(Vec::from_iter(claims), [(1, 3), (2, 1)]);
}

#[test]
fn does_not_claim_from_empty_queues_until_wakeup() {
    let mut simulation = start_supervisor(2, 0);
    simulation.run_for_millis(60_010);
    assert_eq!(simulation.history.claims.len(), 1);
    simulation.enqueue_jobs("a", 1);
    simulation.send_event(Event::Wakeup);
    assert_eq!(simulation.history.started_ids, [1]);
}

#[test]
fn finds_job_without_wakeup_at_next_poll() {
    for (has_wakeups, interval) in [(true, 250), (false, 100)] {
        let mut simulation = Simulation::new(build_plan(&["a"], 1), ExitConditions::default());
        simulation.inputs.has_wakeups = has_wakeups;
        simulation.run_for_millis(1000);
        simulation.enqueue_jobs("a", 1);
        let poll_time = simulation.history.poll_times.last().unwrap() + interval;
        simulation.run_for_millis(poll_time - 1001);
        assert!(simulation.history.started_ids.is_empty());
        simulation.run_for_millis(1);
        assert_eq!(simulation.history.started_ids, [1]);
    }
}

#[test]
fn limits_poll_rate_during_continuous_wakeups() {
    let mut simulation = start_supervisor(1, 0);
    simulation.history.poll_times.clear();
    for _ in 0..200 {
        simulation.send_event(Event::Wakeup);
        simulation.run_for_millis(1);
    }
    let times = &simulation.history.poll_times;
    assert_eq!(Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0])), [20; 9]);
}

#[test]
fn keeps_one_claim_in_flight_and_records_concurrent_wakeup() {
    let mut simulation = start_supervisor(2, 0);
    simulation.stalled_tasks.extend([Task::Claim, Task::Poll]);
    simulation.send_event(Event::Wakeup);
    simulation.send_event(Event::Wakeup);
    simulation.run_for_millis(1000);
    assert_eq!(simulation.history.claims.len(), 2);
    simulation.stalled_tasks.remove(&Task::Claim);
    simulation.run_for_millis(0);
    assert_eq!(simulation.history.claims.len(), 3);
}

#[test]
fn defers_claims_until_settings_are_published() {
    assert_claims_wait_for(Task::Publish, false, true);
}

#[test]
fn defers_claims_until_first_poll_only_under_limits() {
    assert_claims_wait_for(Task::Poll, true, true);
    assert_claims_wait_for(Task::Poll, false, false);
}

fn assert_claims_wait_for(task: Task, has_limits: bool, is_wait_expected: bool) {
    let mut simulation = Simulation::new(build_plan(&["a"], 1), ExitConditions::default());
    simulation.inputs.has_limits = has_limits;
    simulation.stalled_tasks.insert(task);
    simulation.enqueue_jobs("a", 1);
    simulation.run_for_millis(5000);
    assert_eq!(simulation.history.claims.is_empty(), is_wait_expected);
    simulation.stalled_tasks.clear();
    simulation.run_for_millis(0);
    assert_eq!(simulation.history.started_ids, [1]);
}

#[test]
fn rotates_queues_only_if_config_does_not_list_them() {
    for (follows_routes, expected_ids) in [(false, [1, 2, 3, 4]), (true, [1, 3, 2, 4])] {
        let mut plan = build_plan(&["a"], 1);
        plan.pools[0].queues.push(parse_name("b"));
        plan.pools[0].follows_routes = follows_routes;
        let mut simulation = Simulation::new(plan, ExitConditions::default());
        simulation.enqueue_jobs("a", 2);
        simulation.enqueue_jobs("b", 2);
        for _ in 0..4 {
            simulation.run_for_millis(1000);
            simulation.complete_jobs(1);
        }
        assert_eq!(simulation.history.started_ids, expected_ids);
    }
}

#[test]
fn groups_completions_until_no_job_remains_claimed() {
    let mut simulation = start_supervisor(4, 4);
    for delay in [5, 5, 20, 0] {
        simulation.complete_jobs(1);
        simulation.run_for_millis(delay);
    }
    assert_eq!(simulation.history.writes, [(1000, 1), (1025, 2), (1030, 1)]);
}

#[test]
fn keeps_one_settlement_write_in_flight() {
    let mut simulation = start_supervisor(3, 3);
    simulation.stalled_tasks.insert(Task::Settle);
    for _ in 0..3 {
        simulation.complete_jobs(1);
        simulation.run_for_millis(100);
    }
    simulation.stalled_tasks.clear();
    simulation.run_for_millis(0);
    assert_eq!(simulation.history.writes, [(1000, 1), (1300, 2)]);
    assert_eq!(simulation.history.completed_ids, [1, 2, 3]);
}
