//! Reloads, and their canary workers.

use std::time::Duration;

use super::simulation::{BootBehavior, Simulation, build_plan, parse_name};
use crate::state::{Event, ExitConditions};

/// Returns the name and generation of each pool.
fn list_pools(simulation: &Simulation) -> Vec<(&str, u32)> {
    let pools = simulation.state.pools.values();
    pools.map(|managed| (&**managed.get_name(), managed.pool.get_generation())).collect()
}

fn list_worker_ids(simulation: &Simulation) -> Vec<u32> {
    simulation.workers.keys().map(|(_, worker)| worker.0).collect()
}

#[test]
fn replaces_workers_after_canary_boots_without_interrupting_jobs() {
    let mut simulation = Simulation::with_jobs(2, 1, ExitConditions::default());
    simulation.boot_behavior = BootBehavior::Hang;
    simulation.request_reload(1);
    simulation.run_for_millis(5000);
    assert_eq!(list_worker_ids(&simulation), [1, 2, 3]);
    assert!(simulation.history.reload_results.is_empty());

    simulation.boot_behavior = BootBehavior::Succeed;
    simulation.run_for_millis(1000);
    assert_eq!(simulation.history.reload_results, [(1, None)]);
    assert_eq!(simulation.history.applied_plan_count, 1);
    assert_eq!(list_worker_ids(&simulation), [2, 3, 4]);
    simulation.complete_jobs(1);
    assert_eq!(list_worker_ids(&simulation), [3, 4]);
    assert_eq!(simulation.history.completed_ids, [1]);
}

#[test]
fn keeps_old_plan_and_workers_if_canary_fails() {
    let mut simulation = Simulation::with_jobs(1, 0, ExitConditions::default());
    simulation.inputs.next_plan = Ok(build_plan(&["a", "b"], 3));
    simulation.boot_behavior = BootBehavior::Crash;
    simulation.request_reload(1);
    simulation.run_for_millis(1000);
    let error = "pool a: the worker exited before it was ready";
    assert_eq!(simulation.history.reload_results, [(1, Some(error.into()))]);
    assert_eq!(simulation.history.applied_plan_count, 0);
    assert_eq!((list_pools(&simulation), list_worker_ids(&simulation)), (vec![("a", 1)], vec![1]));
}

#[test]
fn claims_for_added_pool_only_after_reload_and_drains_removed_pool() {
    let mut simulation = Simulation::with_jobs(1, 2, ExitConditions::default());
    simulation.inputs.next_plan = Ok(build_plan(&["b"], 1));
    simulation.enqueue_jobs("b", 1);
    simulation.boot_behavior = BootBehavior::Hang;
    simulation.request_reload(1);
    simulation.run_for_millis(1000);
    assert_eq!(simulation.history.started_ids, [1]);
    simulation.boot_behavior = BootBehavior::Succeed;
    simulation.run_for_millis(1000);
    assert_eq!(list_pools(&simulation), [("a", 1), ("b", 2)]);
    simulation.complete_jobs(2);
    simulation.run_for_millis(1000);
    assert_eq!(simulation.history.completed_ids, [1, 3]);
    assert_eq!(simulation.history.started_ids, [1, 3]);
    assert_eq!(list_pools(&simulation), [("b", 2)]);
}

#[test]
fn settles_interrupted_job_before_dropping_removed_pool() {
    let mut simulation = Simulation::with_jobs(1, 1, ExitConditions::default());
    simulation.inputs.next_plan = Ok(build_plan(&["b"], 1));
    simulation.request_reload(1);
    simulation.send_event(Event::LeaseRevoked);
    simulation.run_for_millis(1000);
    assert_eq!(list_pools(&simulation), [("b", 2)]);
    assert_eq!(simulation.history.requeued_ids, [1]);
}

#[test]
fn rejects_invalid_config_and_lease_change_without_spawning() {
    let mut plan = build_plan(&["a"], 1);
    plan.lease += Duration::from_secs(1);
    for (next_plan, expected) in [(Err("invalid".into()), "invalid"), (Ok(plan), "needs a restart")]
    {
        let mut simulation = Simulation::with_jobs(1, 0, ExitConditions::default());
        simulation.inputs.next_plan = next_plan;
        simulation.request_reload(1);
        assert!(simulation.history.reload_results[0].1.as_ref().unwrap().ends_with(expected));
        assert_eq!(list_worker_ids(&simulation), [1]);
    }
}

#[test]
fn runs_each_request_once_and_queues_request_during_reload() {
    let mut simulation = Simulation::with_jobs(1, 0, ExitConditions::default());
    simulation.boot_behavior = BootBehavior::Hang;
    for number in [1, 1, 2] {
        simulation.request_reload(number);
    }
    simulation.boot_behavior = BootBehavior::Succeed;
    simulation.run_for_millis(1000);
    simulation.request_reload(2);
    assert_eq!(simulation.history.reload_results, [(1, None), (2, None)]);
    assert_eq!(list_pools(&simulation), [("a", 3)]);
}

#[test]
fn fails_reload_during_shutdown() {
    let mut simulation = Simulation::with_jobs(1, 1, ExitConditions::default());
    simulation.boot_behavior = BootBehavior::Hang;
    simulation.request_reload(1);
    simulation.send_signal(false);
    simulation.request_reload(2);
    let error = Some("the supervisor is stopping".to_owned());
    assert_eq!(simulation.history.reload_results, [(1, error.clone()), (2, error)]);
    assert_eq!(list_worker_ids(&simulation), [1]);
}

#[test]
fn keeps_old_queues_only_if_both_plans_follow_routes() {
    for follows_routes in [[true, true], [true, false], [false, true]] {
        let (mut plan, mut next_plan) = (build_plan(&["a"], 1), build_plan(&["a"], 1));
        next_plan.pools[0].queues = vec![parse_name("b")];
        [plan.pools[0].follows_routes, next_plan.pools[0].follows_routes] = follows_routes;
        let mut simulation = Simulation::new(plan, ExitConditions::default());
        simulation.inputs.next_plan = Ok(next_plan);
        simulation.run_for_millis(1000);
        simulation.request_reload(1);
        let queues = &simulation.history.claims.last().unwrap().queues;
        assert_eq!(queues[0], parse_name("b"));
        assert_eq!(queues.contains(&parse_name("a")), follows_routes == [true, true]);
    }
}
