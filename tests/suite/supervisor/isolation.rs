//! One job, handler or queue must not block the other jobs of a pool.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        leaves_unknown_handler_to_peer_supervisor,
        runs_other_handlers_when_slot_group_is_full,
        runs_other_handlers_when_limited_slot_group_is_full,
    ],
    SQLITE => [
        isolates_crashed_job_in_dedicated_worker,
        reruns_jobs_of_killed_worker_concurrently,
        attributes_crash_to_one_job_by_bisection,
        applies_slot_increase_during_job,
        completes_job_with_unstorable_result,
        shares_pool_among_unlisted_queues_and_orders_listed_queues,
    ],
}

/// Returns the arguments that run `threaded_worker.py` with `ready_fields` in its `ready` message.
fn build_worker_arguments(ready_fields: Value) -> String {
    let program = get_repository_root().join("tests/libraries/threaded_worker.py");
    format!("-- python3 '{}' '{ready_fields}'", program.display())
}

fn start_threaded_supervisor(
    env: &TestEnvironment,
    flags: &str,
    ready_fields: Value,
) -> ChildProcess {
    let supervisor =
        env.start_cli(&format!("work {flags} {}", build_worker_arguments(ready_fields)));
    supervisor.wait_for_log("pool ");
    supervisor
}

fn leaves_unknown_handler_to_peer_supervisor(env: &TestEnvironment) {
    let _new = start_threaded_supervisor(env, "", json!({ "handlers": { "new_task": {} } }));
    let old = start_threaded_supervisor(env, "", json!({ "handlers": { "old_task": {} } }));
    env.dispatch_jobs(40, "new_task", json!({ "gate": "go" }));
    env.wait_for_starts(1);
    env.wait_for_status(env.dispatch_job("old_task", json!({})), "completed");
    assert_holds_for(Duration::from_secs(3), "no job is deferred", || {
        env.count_jobs("delayed") == 0
    });
    env.open_gate("go");
    env.wait_for_job_count("completed", 41);
    assert!(!old.read_log().contains("new_task"), "{}", old.read_log());

    // A handler that no supervisor has is still deferred.
    env.dispatch_job("unknown_task", json!({}));
    env.wait_for_job_count("delayed", 1);
    env.wait_for_doctor_problem("unknown_task: no live pool has");
}

fn runs_other_handlers_when_slot_group_is_full(env: &TestEnvironment) {
    let groups = json!([{ "handlers": ["sync_a", "sync_b"], "slots": 1 }]);
    env.dispatch_jobs(350, "sync_a", json!({ "gate": "go" }));
    env.dispatch_jobs(50, "sync_b", json!({ "gate": "go" }));
    env.dispatch_jobs(30, "async", json!({ "gate": "go" }));
    let _supervisor = start_threaded_supervisor(
        env,
        "--workers 2",
        json!({ "slots": 100, "slot_groups": groups }),
    );
    env.wait_for_starts(32);
    env.wait_for_job_count("processing", 32);
    env.wait_for_status(env.dispatch_job("async", json!({})), "completed");
    env.open_gate("go");
    // Each remaining job requires a separate claim, which can exceed one wait's timeout under load.
    for count in [100, 200, 300, 431] {
        wait_until("more completed jobs", || env.count_jobs("completed") >= count);
    }
    let mut running_pids = BTreeSet::new();
    for entry in env.read_execution_log().iter().filter(|entry| entry.tag != "async") {
        assert!(running_pids.insert(entry.pid) == (entry.event == "start"), "{entry:?}");
        running_pids.retain(|pid| *pid != entry.pid || entry.event == "start");
    }
}

fn runs_other_handlers_when_limited_slot_group_is_full(env: &TestEnvironment) {
    env.write_config("[limits.l]\nconcurrency = 50\n[handlers.sync_a]\nlimit = 'l'\n[handlers.sync_b]\nlimit = 'l'");
    runs_other_handlers_when_slot_group_is_full(env);
}

fn isolates_crashed_job_in_dedicated_worker(env: &TestEnvironment) {
    let crashing = env.dispatch_job("act --max-attempts 3 --backoff 1h", json!({ "crash": true }));
    let _supervisor = start_threaded_supervisor(env, "--workers 2", json!({ "slots": 100 }));
    wait_until("two crashes", || env.get_outcomes(crashing) == "crashed crashed");
    env.wait_for_pool("two workers", |pool| pool["workers"] == 2);
    env.dispatch_jobs(2, "long", json!({ "gate": "never" }));
    env.wait_for_starts(4);
    env.connect_sql().run_sql("UPDATE shiftboss_waiting SET due_at = 0");
    env.dispatch_jobs(400, "short", json!({}));
    env.wait_for_job_count("completed", 400);
    env.wait_for_status(crashing, "buried");
    assert_eq!(env.get_outcomes(crashing), "crashed crashed crashed");
    assert_eq!(env.list_starts().iter().filter(|entry| entry.tag == "long").count(), 2);
}

fn reruns_jobs_of_killed_worker_concurrently(env: &TestEnvironment) {
    env.dispatch_jobs(20, "act", json!({ "gate": "go" }));
    let _supervisor = start_threaded_supervisor(env, "", json!({ "slots": 100 }));
    send_signal(env.wait_for_starts(20)[0].pid, Signal::SIGKILL);
    env.wait_for_starts(40);
    env.wait_for_status(env.dispatch_job("act", json!({})), "completed");
    env.open_gate("go");
    env.wait_for_job_count("completed", 21);
    assert_eq!(env.get_outcomes(7), "interrupted completed");
    env.wait_for_pool("the isolation workers to exit", |pool| {
        pool["pids"].as_array().unwrap().len() == 1
    });
}

fn attributes_crash_to_one_job_by_bisection(env: &TestEnvironment) {
    env.dispatch_jobs(15, "act --max-attempts 1", json!({ "gate": "finish" }));
    let crashing =
        env.dispatch_job("act --max-attempts 1", json!({ "gate": "crash", "crash": true }));
    let _supervisor = start_threaded_supervisor(env, "", json!({ "slots": 100 }));
    env.wait_for_starts(16);
    env.open_gate("crash");
    wait_until("a second worker crash", || env.get_outcomes(crashing).starts_with("interrupted "));
    env.open_gate("finish");
    env.wait_for_job_count("completed", 15);
    let attempt_count = env.wait_for_status(crashing, "buried")["attempt_count"].as_i64().unwrap();
    assert!(
        attempt_count <= 5 && env.get_outcomes(crashing).ends_with("crashed"),
        "{}",
        env.get_outcomes(crashing)
    );
}

fn applies_slot_increase_during_job(env: &TestEnvironment) {
    env.dispatch_jobs(10, "act", json!({ "gate": "go", "slots": 4 }));
    let _supervisor = start_threaded_supervisor(env, "", json!({}));
    env.wait_for_starts(4);
    env.open_gate("go");
    env.wait_for_job_count("completed", 10);
    assert_eq!(env.get_max_concurrency(), 4);
}

fn completes_job_with_unstorable_result(env: &TestEnvironment) {
    let follow_up = json!([{ "handler": "next" }]);
    let error = json!({ "type": "invalid_result", "message": "a socket is not JSON" });
    let reported = env.dispatch_job(
        "act",
        json!({ "response": { "result_error": error, "dispatch": follow_up } }),
    );
    env.write_script(
        "deep",
        &format!(
            r#"echo '{{"type":"ready","protocol":1}}' >&4; read job <&3
echo '{{"type":"done","seq":1,"result":{}{}}}' >&4; cat <&3"#,
            "[".repeat(129),
            "]".repeat(129)
        ),
    );
    env.run_successfully(&format!("flush {}", build_worker_arguments(json!({}))));
    assert_eq!(
        (env.count_jobs("completed"), &env.get_job(reported)["error"]["message"]),
        (2, &error["message"])
    );

    let rejected = env.dispatch_job("act", json!({}));
    env.run_successfully("flush -- ./deep");
    let job = env.get_job(rejected);
    assert_eq!(
        json!([job["status"], job["attempts"][0]["error"]["type"]]),
        json!(["completed", "invalid_result"])
    );

    env.define_workflow("w", "", &["name = 's', run = 'act'"]);
    let run = env.start_workflow("w", json!({ "response": { "result_error": error } }));
    env.assert_exit_code(3, &format!("flush {}", build_worker_arguments(json!({}))));
    assert_eq!(env.get_run(run)["error"]["type"], "invalid_result");
}

fn shares_pool_among_unlisted_queues_and_orders_listed_queues(env: &TestEnvironment) {
    env.write_config("[handlers.other]\nqueue = 'mail'");
    for (flags, expected_indexes) in [("", 0..2), ("--queue default,mail", 60..61)] {
        env.write_file(execution_log::FILE_NAME, "");
        let mail = env.dispatch_job("other", json!({}));
        env.dispatch_jobs(60, "act", json!({ "ms": 1 }));
        env.run_successfully(&format!("flush {flags} -- ./test-worker"));
        let index = env.list_started_ids().iter().position(|id| *id == mail).unwrap();
        assert!(expected_indexes.contains(&index), "{flags}: {index}");
    }
}
