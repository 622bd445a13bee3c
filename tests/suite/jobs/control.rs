//! `pause`, `resume` and `cancel`.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        pauses_every_host_without_stopping_running_jobs,
        cancels_job_in_every_waiting_state,
        kills_process_tree_on_cancel,
        applies_cancel_after_supervisor_dies,
    ],
}

fn pauses_every_host_without_stopping_running_jobs(env: &TestEnvironment) {
    let mut hosts = ["a", "b"]
        .map(|host| env.start_supervisor_on_host(host, "--max-workers 4 --queue default,open"));
    let running = env.dispatch_job("act", json!({ "gate": "go" }));
    env.wait_for_starts(1);
    env.run_successfully("pause default");
    env.dispatch_jobs(50, "act", json!({}));
    env.wait_for_status(env.dispatch_job("act --queue open", json!({})), "completed");
    env.open_gate("go");
    env.wait_for_status(running, "completed");
    assert_eq!(
        (env.list_starts().len(), &env.run_json("status")["queues"][0]["paused"]),
        (2, &json!(true))
    );
    env.run_successfully("flush -- ./test-worker");

    env.run_successfully("pause default --mode all");
    env.assert_command_fails(1, "dispatch act", "paused");
    env.assert_command_fails(1, "dispatch act --from jobs.jsonl", "paused");
    env.run_successfully("resume default");
    env.wait_for_job_count("completed", 52);
    assert_contains(&env.run_cli("pause defualt").stderr, "never held a job");
    hosts.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn cancels_job_in_every_waiting_state(env: &TestEnvironment) {
    env.write_config("[limits.l]\nconcurrency = 1\n[handlers.other]\nlimit = 'l'");
    let (completed, retrying) =
        (env.dispatch_job("act", json!({})), env.dispatch_job("act", json!({ "fail": true })));
    env.assert_exit_code(3, "flush -- ./test-worker");
    let [due, delayed, limited] =
        ["act", "act --delay 1h", "other"].map(|arguments| env.dispatch_job(arguments, json!({})));
    env.assert_command_fails(1, &format!("cancel {due} {completed}"), "already completed");
    env.assert_command_fails(1, &format!("cancel {due} 99"), "no job 99");
    assert_eq!(env.count_jobs("cancelled"), 0);

    env.run_successfully(&format!("cancel {retrying} {due} {delayed} {limited} {due}"));
    env.run_successfully("flush -- ./test-worker");
    let counts = ["cancelled", "pending", "delayed", "failed"].map(|status| env.count_jobs(status));
    assert_eq!((counts, env.list_starts().len()), ([4, 0, 0, 0], 2));
    assert_eq!(env.run_json("list --status cancelled").as_array().unwrap().len(), 4);
}

fn kills_process_tree_on_cancel(env: &TestEnvironment) {
    env.write_script(
        "spawner",
        "sh -c 'trap \"\" TERM; echo $$ >> pids; sleep 999' &
         setsid sh -c 'echo $$ >> pids; exec sleep 999' &
         wait",
    );
    env.write_config("[handlers.tree]\ncommand = ['./spawner']");
    let id = env.dispatch_job("tree", json!({}));
    let mut supervisor = env.start_cli("work");
    wait_until("both subprocesses to start", || env.read_file("pids").lines().count() == 2);
    env.run_successfully(&format!("cancel {id}"));
    env.wait_for_status(id, "cancelled");
    assert!(env.read_file("pids").lines().all(|pid| !is_alive(pid.parse().unwrap())));
    assert_eq!(env.get_outcomes(id), "cancelled");
    supervisor.stop_gracefully();
}

fn applies_cancel_after_supervisor_dies(env: &TestEnvironment) {
    let id = env.dispatch_job("act", json!({ "gate": "never" }));
    let mut supervisor = env.start_supervisor("");
    env.wait_for_starts(1);
    supervisor.kill_process();
    assert_contains(&env.run_successfully(&format!("cancel {id}")), "has not stopped yet");
    env.run_successfully("flush --wait -- ./test-worker");
    assert_eq!(
        (env.get_job(id)["status"].as_str(), env.list_starts().len()),
        (Some("cancelled"), 1)
    );
}
