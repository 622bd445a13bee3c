//! Leases, and recovery from dead supervisors without lost or overlapping attempts.

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        renews_lease_for_long_job,
        completes_every_job_despite_random_kills,
        recovers_only_dead_instances,
        buries_at_most_once_job_when_supervisor_dies,
    ],
    SERVER_DATABASES => [recovers_remote_supervisor_after_lease],
    SQLITE => [buries_job_after_repeated_supervisor_deaths],
}

fn renews_lease_for_long_job(env: &TestEnvironment) {
    env.write_config("lease = '3s'");
    let mut supervisors =
        [env.start_supervisor_on_host("a", ""), env.start_supervisor_on_host("b", "")];
    env.dispatch_job("act", json!({ "burn_ms": 7000 }));
    env.dispatch_job("act --delay 7s", json!({}));
    env.wait_for_job_count("completed", 2);
    assert_eq!(env.list_started_ids(), [1, 2]);
    supervisors.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn completes_every_job_despite_random_kills(env: &TestEnvironment) {
    env.write_config("[defaults]\nmax_attempts = 99\nbackoff = 0");
    env.dispatch_jobs(5000, "act", json!({ "ms": 1 }));
    let mut rng = fastrand::Rng::with_seed(22);
    let mut supervisors =
        [env.start_supervisor("--workers 3"), env.start_supervisor("--workers 3")];
    for progress in (200..4000).step_by(200) {
        wait_until("progress", || {
            env.read_file(execution_log::FILE_NAME).matches("end").count() >= progress
        });
        let supervisor = &mut supervisors[rng.usize(..2)];
        match rng.choice(supervisor.list_worker_pids()).filter(|_| rng.u8(..3) > 0) {
            Some(worker) => send_signal(worker, Signal::SIGKILL),
            None => {
                supervisor.kill_process();
                *supervisor = env.start_supervisor("--workers 3");
            }
        }
    }
    env.wait_for_job_count("completed", 5000);
    let completions_query = "SELECT count(*), count(DISTINCT job_id) FROM shiftboss_attempts
                    WHERE outcome = 'completed'";
    assert_eq!(env.connect_sql().run_sql(completions_query), ["5000|5000"]);
    let finished_ids: std::collections::HashSet<_> =
        env.list_events("end").iter().map(|entry| entry.job).collect();
    assert_eq!(finished_ids.len(), 5000);
    supervisors.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn recovers_only_dead_instances(env: &TestEnvironment) {
    let id = env.dispatch_job("act", json!({ "gate": "never" }));
    let mut supervisor = env.start_supervisor("");
    env.wait_for_starts(1);
    assert_eq!(env.run_json("recover")["instances"], 0);
    env.assert_command_fails(1, "instance remove 1", "is alive");
    env.assert_command_fails(1, "migrate --drop --yes", "in use");

    supervisor.kill_process();
    wait_until("the instance to be reported dead", || {
        env.run_json("instances")[0]["alive"] == false
    });
    assert_eq!(env.run_json("instance remove 1"), json!({ "requeued": 1, "buried": 0 }));
    assert_eq!((env.count_jobs("pending"), &*env.get_outcomes(id)), (1, "lost"));
    env.assert_command_fails(1, "instance 1", "no instance 1");
}

fn buries_at_most_once_job_when_supervisor_dies(env: &TestEnvironment) {
    env.write_config("[defaults]\nat_most_once = true");
    env.dispatch_jobs(2, "act", json!({ "gate": "go" }));
    let mut supervisor = env.start_supervisor("");
    env.wait_for_starts(1);
    supervisor.kill_process();
    env.open_gate("go");
    // The recovering command's config does not contain `at_most_once`.
    env.write_config("");
    env.run_successfully("flush --wait -- ./test-worker");
    assert_eq!((env.list_started_ids(), env.count_jobs("buried")), (vec![1, 2], 1));
}

fn recovers_remote_supervisor_after_lease(env: &TestEnvironment) {
    env.write_config("lease = '3s'");
    let id = env.dispatch_job("act", json!({ "gate": "never", "first_attempts": 1 }));
    let mut first = env.start_supervisor_on_host("a", "");
    env.wait_for_starts(1);
    first.kill_process();
    let last_heartbeat_at = parse_epoch_seconds(&env.run_json("instances")[0]["heartbeat_at"]);

    let mut second = env.start_supervisor_on_host("b", "");
    let job = env.wait_for_status(id, "completed");
    assert_eq!(env.get_outcomes(id), "lost completed");
    assert!(parse_epoch_seconds(&job["attempts"][1]["started_at"]) - last_heartbeat_at >= 3.0);
    second.stop_gracefully();
}

fn buries_job_after_repeated_supervisor_deaths(env: &TestEnvironment) {
    let id = env.dispatch_job("act", json!({ "gate": "never" }));
    for start_count in 1..=6 {
        let mut supervisor = env.start_supervisor("");
        env.wait_for_starts(start_count);
        supervisor.kill_process();
    }
    env.run_successfully("flush --wait -- ./test-worker");
    assert_eq!(
        (env.get_job(id)["error"]["type"].as_str(), env.list_starts().len()),
        (Some("lost"), 6)
    );
}
