//! `on_buried`, `permanent_errors`, `discover`, and pool sizing for workers with slots.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [enqueues_on_buried_hook_without_recursion],
    SQLITE => [
        buries_immediately_on_permanent_error,
        registers_discovered_executables,
        sizes_pool_by_worker_slots,
    ],
}

fn enqueues_on_buried_hook_without_recursion(env: &TestEnvironment) {
    env.write_config("[defaults]\non_buried = 'act'\n[handlers.other]\non_buried = 'echo'");
    env.run_successfully("flush -- ./test-worker");
    let expired = env.dispatch_job("other --queue q --expires 0", json!({ "tag": "late" }));
    // This job's hook cannot decode its payload, so the hook job is buried too.
    env.dispatch_job("act", json!({ "permanent": true }));
    env.assert_exit_code(3, "flush --queue default,q -- ./test-worker");
    assert_eq!((env.count_jobs("buried"), env.count_jobs("completed")), (3, 1));
    let hook_job = env.get_job(env.run_json("list --handler echo")[0]["id"].as_i64().unwrap());
    let job =
        json!({ "id": expired, "handler": "other", "queue": "q", "payload": { "tag": "late" } });
    assert_eq!(
        [&hook_job["queue"], &hook_job["result"]["job"], &hook_job["result"]["error"]["type"]],
        [&json!("q"), &job, &json!("expired")]
    );
}

fn buries_immediately_on_permanent_error(env: &TestEnvironment) {
    env.write_config("[handlers.act]\npermanent_errors = ['Scripted']\n[handlers.other]\npermanent_errors = ['Else']");
    let [listed, other] =
        ["act", "other"].map(|handler| env.dispatch_job(handler, json!({ "fail": true })));
    env.assert_exit_code(3, "flush -- ./test-worker");
    assert_eq!([listed, other].map(|id| env.get_job(id)["status"].take()), ["buried", "failed"]);
}

fn registers_discovered_executables(env: &TestEnvironment) {
    env.write_config("# Mine.\n[handlers.kept]\ncommand = ['true']");
    ["jobs/greet.sh", "jobs/kept", "jobs/two {words}"]
        .iter()
        .for_each(|name| env.write_script(name, "echo hello"));
    env.write_file("jobs/notes.txt", "");
    let get_names = |handlers: Value| {
        handlers
            .as_array()
            .unwrap()
            .iter()
            .map(|entry| entry["handler"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(get_names(env.run_json("discover jobs")), ["greet", "kept", "two {words}"]);
    assert_eq!(get_names(env.run_json("discover")), ["kept"]);

    env.run_successfully("discover jobs --register");
    let registered = env.read_file("shiftboss.toml");
    env.run_successfully("discover jobs --register");
    assert!(env.read_file("shiftboss.toml") == registered && registered.starts_with("# Mine."));
    let id = env.dispatch_job("'two {words}'", json!({}));
    env.run_successfully("flush");
    assert_eq!(env.get_job(id)["attempts"][0]["output"], "hello\n");

    env.write_script("broken", "echo no module named app; exit 1");
    env.assert_command_fails(1, "discover -- ./broken", "no module named app");
    env.assert_command_fails(2, "discover nowhere", "cannot read nowhere");
}

fn sizes_pool_by_worker_slots(env: &TestEnvironment) {
    let program = format!(
        "'{}' {} async-worker",
        std::env::current_exe().unwrap().display(),
        library_fixture::ARGUMENT
    );
    env.dispatch_jobs(25, "wait", json!({ "ms": 600_000 }));
    let supervisor = env.start_cli(&format!("work --max-workers 16 --concurrency 10 -- {program}"));
    env.wait_for_job_count("processing", 25);
    assert_holds_for(Duration::from_secs(1), "the pool has three workers", || {
        supervisor.list_worker_pids().len() == 3
    });
}
