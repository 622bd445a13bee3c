//! `log`, `listen`, `metrics`, `status --watch` and `doctor`.

use std::collections::BTreeSet;

use crate::support::*;

register_tests! {
    MYSQL => [reports_unsynced_binary_log_in_doctor],
    ALL_DATABASES => [
        logs_job_history_and_purges_it,
        returns_each_log_entry_once_across_pages,
        streams_events_from_every_host_once,
        reports_outcome_counts_and_durations,
        finds_rare_handler_among_many_jobs,
        reports_each_doctor_problem_with_remedy,
    ],
    SQLITE => [refreshes_status_with_watch, checks_local_handlers_in_doctor],
}

fn logs_job_history_and_purges_it(env: &TestEnvironment) {
    let script = json!({ "fail": true, "shell": "echo hello" });
    let id = env.dispatch_job("act --max-attempts 2 --backoff 0", script);
    env.assert_exit_code(3, "flush --wait -- ./test-worker");
    env.run_successfully(&format!("retry {id}"));
    env.run_successfully(&format!("cancel {id}"));
    let other = env.dispatch_job("other --queue mail", json!({}));
    env.run_successfully("flush --queue mail -- ./test-worker");

    let list_events = |flags: &str| get_column(&env.run_json(&format!("log {flags}")), "event");
    let expected_events = json!([
        "cancelled",
        "retried",
        "buried",
        "failed",
        "debug",
        "started",
        "failed",
        "debug",
        "started"
    ]);
    assert_eq!(
        (list_events(&format!("--job {id}")), list_events("--handler act")),
        (expected_events.clone(), expected_events)
    );
    assert_eq!(list_events("--queue mail --since 1h"), json!(["completed", "started"]));
    assert_eq!(list_events("--since 2999-01-01"), json!([]));
    assert_eq!(get_column(&env.run_json("log --event started"), "job"), json!([other, id, id]));
    assert_eq!(get_column(&env.run_json("log --event failed"), "attempt"), json!([2, 1]));
    assert_eq!(env.run_json("log --event debug")[0]["message"], "hello\n");
    assert_contains(&env.run_successfully("log --event buried"), "scripted failure");
    env.assert_command_fails(1, "log --job 99", "no job 99");
    env.assert_command_fails(2, "log --event done", "choose from");
    env.assert_command_fails(2, "log purge", "--older-than");

    assert_eq!(env.run_json("log purge --older-than 1")["count"], 0);
    assert!(env.run_json("log purge --older-than 0")["count"].as_i64() > Some(0));
    assert_eq!((list_events(""), list_events(&format!("--job {id}"))), (json!([]), json!([])));
    assert_eq!(env.get_outcomes(id), "failed failed");
}

fn count_distinct_entries(entries: &[Value]) -> usize {
    let keys = entries
        .iter()
        .map(|entry| format!("{} {} {}", entry["job"], entry["event"], entry["attempt"]));
    BTreeSet::from_iter(keys).len()
}

fn returns_each_log_entry_once_across_pages(env: &TestEnvironment) {
    env.dispatch_jobs(1600, "echo", json!({}));
    env.run_successfully("flush -- ./test-worker");
    let Value::Array(all_entries) = env.run_json("log --all") else { panic!() };
    assert_eq!((all_entries.len(), count_distinct_entries(&all_entries)), (3200, 3200));
    let pages = ["--limit 1501", "--offset 1501 --limit 9999"]
        .map(|flags| env.run_json(&format!("log {flags}")));
    let paged = [0, 1].map(|page| &pages[page].as_array().unwrap()[..]).concat();
    assert_eq!((paged.len(), count_distinct_entries(&paged)), (3200, 3200));
}

fn streams_events_from_every_host_once(env: &TestEnvironment) {
    env.dispatch_job("echo", json!({}));
    env.run_successfully("flush -- ./test-worker");
    let listeners = ["", "--event failed --queue default"]
        .map(|flags| env.start_cli(&format!("listen --json {flags}")));
    listeners.iter().for_each(|listener| listener.wait_for_log("Listening"));
    let read_received_events = |index: usize| -> Vec<Value> {
        listeners[index]
            .read_log()
            .lines()
            .filter_map(|line| serde_json::from_str(line).ok())
            .collect()
    };
    let mut hosts = ["a", "b"].map(|host| env.start_supervisor_on_host(host, "--workers 2"));
    let slow = env.dispatch_job("act", json!({ "gate": "go" }));
    wait_until("the start event of the running job", || {
        get_column(&json!(read_received_events(0)), "job") == json!([slow])
    });
    env.dispatch_jobs(3000, "echo", json!({}));
    env.dispatch_jobs(200, "act --backoff 0", json!({ "fail": true, "first_attempts": 1 }));
    env.open_gate("go");
    env.wait_for_job_count("completed", 3202);
    hosts.iter_mut().for_each(ChildProcess::stop_gracefully);
    env.run_successfully(&format!("cancel {}", env.dispatch_job("act", json!({}))));
    wait_until("the last event", || {
        read_received_events(0).iter().any(|entry| entry["event"] == "cancelled")
    });
    wait_until("every failure", || read_received_events(1).len() == 200);

    let all_entries = read_received_events(0);
    let counts = ["started", "completed", "failed"]
        .map(|event| all_entries.iter().filter(|entry| entry["event"] == event).count());
    assert_eq!(
        (counts, count_distinct_entries(&all_entries)),
        ([3401, 3201, 200], all_entries.len())
    );
}

fn reports_outcome_counts_and_durations(env: &TestEnvironment) {
    env.dispatch_jobs(3, "act", json!({ "ms": 200 }));
    env.dispatch_job("act", json!({ "ms": 200, "permanent": true }));
    env.dispatch_jobs(500, "echo", json!({}));
    assert_eq!(env.run_json("metrics"), json!([]));
    env.assert_exit_code(3, "flush -- ./test-worker");
    let metrics = env.run_json("metrics --minutes 5");
    let get_metrics =
        |handler| metrics.as_array().unwrap().iter().find(|row| row["handler"] == handler).unwrap();
    let get_counts = |handler| {
        json!(["completed", "failed", "error_rate"].map(|field| &get_metrics(handler)[field]))
    };
    assert_eq!(
        (get_counts("act"), get_counts("echo")),
        (json!([3, 1, 0.25]), json!([500, 0, 0.0]))
    );
    for field in ["mean_seconds", "p95_seconds"] {
        assert!(
            get_metrics("act")[field].as_f64() >= Some(0.15)
                && get_metrics("act")[field].as_f64() > get_metrics("echo")[field].as_f64()
        );
    }
    assert!(get_metrics("echo")["mean_wait_seconds"].as_f64() > Some(0.0));
    env.assert_command_fails(2, "metrics --minutes 0", "--minutes");
}

fn finds_rare_handler_among_many_jobs(env: &TestEnvironment) {
    let ids = [0; 3].map(|_| {
        let id = env.dispatch_job("other --queue mail", json!({}));
        env.dispatch_jobs(2500, "echo", json!({}));
        id
    });
    for status in ["pending", "completed"] {
        for flags in
            ["--handler other", "--queue mail", &format!("--handler other --status {status}")]
        {
            assert_eq!(
                get_column(&env.run_json(&format!("list {flags}")), "id"),
                json!([ids[2], ids[1], ids[0]]),
                "{flags}"
            );
        }
        assert_eq!(env.run_json("list --handler echo --all").as_array().unwrap().len(), 7500);
        env.run_successfully("flush --queue default,mail -- ./test-worker");
    }
}

/// Returns the names of the failed `doctor` checks.
fn list_failed_checks(env: &TestEnvironment) -> Value {
    let output = env.run_cli("doctor --json");
    let mut findings: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
    // The shared test servers do not sync their commits.
    assert_eq!(output.code, i32::from(findings.iter().any(|finding| finding["ok"] == false)));
    findings.retain(|finding| {
        finding["ok"] == false && finding["check"] != "durability" && finding["check"] != "bloat"
    });
    assert!(findings.iter().all(|finding| finding["remedy"].is_string()));
    get_column(&json!(findings), "check")
}

fn reports_each_doctor_problem_with_remedy(env: &TestEnvironment) {
    assert_eq!(list_failed_checks(env), json!(["schema"]));
    env.run_successfully("migrate");
    assert_eq!(list_failed_checks(env), json!([]));
    env.dispatch_job("act", json!({ "gate": "never" }));
    assert_eq!(list_failed_checks(env), json!(["queues"]));
    env.write_config("lease = '3s'");
    let mut supervisor = env.start_supervisor("");
    env.wait_for_starts(1);
    assert_eq!(list_failed_checks(env), json!([]));
    supervisor.kill_process();
    wait_until("the instance to be dead", || list_failed_checks(env) == json!(["instances"]));
    assert_contains(&env.assert_exit_code(1, "doctor"), "Remedy: run `shiftboss recover`");
}

fn checks_local_handlers_in_doctor(env: &TestEnvironment) {
    env.run_successfully("migrate");
    env.write_config("[handlers.fine]\ncommand = ['true']");
    assert_contains(&env.run_successfully("doctor"), "SQLite 3.");
    env.write_config("[handlers.gone]\ncommand = ['./gone']");
    assert_contains(&env.assert_exit_code(1, "doctor"), "handler gone");
    env.write_config("[pools.broken]\nworker = ['false']");
    assert_contains(&env.assert_exit_code(1, "doctor"), "pool broken");
}

fn refreshes_status_with_watch(env: &TestEnvironment) {
    env.dispatch_job("act", json!({}));
    let watcher = env.start_cli("status --watch 100ms --json");
    watcher.wait_for_log("\"pending\":1");
    env.dispatch_job("act", json!({}));
    watcher.wait_for_log("\"pending\":2");
}

fn reports_unsynced_binary_log_in_doctor(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&[
        "--innodb-flush-log-at-trx-commit=1",
        "--log-bin=bin",
        "--server-id=1",
        "--sync-binlog=0",
    ]);
    env.run_successfully("migrate");
    assert_contains(&env.assert_exit_code(1, "doctor"), "sync_binlog");
    env.connect_sql().run_sql("SET GLOBAL sync_binlog = 1");
    env.run_successfully("doctor");
}
