//! Behaviour specific to the Rust library. The fixture is `support/library_fixture.rs`.

use crate::support::*;

register_tests! {
    SQLITE => [
        completes_job_with_oversized_result,
        clamps_retry_delay_to_maximum,
        fails_only_job_that_panics_before_future,
        replaces_worker_after_panic,
    ],
}

fn install_worker(env: &TestEnvironment, kind: &str) {
    let program = std::env::current_exe().unwrap();
    env.write_script(
        "worker",
        &format!("exec '{}' {} {kind}", program.display(), library_fixture::ARGUMENT),
    );
}

fn completes_job_with_oversized_result(env: &TestEnvironment) {
    for kind in ["worker", "async-worker"] {
        install_worker(env, kind);
        let id = env.dispatch_job("act", json!({ "do": "oversized" }));
        env.run_successfully("flush -- ./worker");
        assert_eq!([env.get_outcomes(id), env.get_outcomes(id + 1)], ["completed", "completed"]);
        assert_contains(
            env.get_job(id)["attempts"][0]["error"]["message"].as_str().unwrap(),
            "8 MiB",
        );
    }
}

fn clamps_retry_delay_to_maximum(env: &TestEnvironment) {
    install_worker(env, "worker");
    let id = env.dispatch_job("act", json!({ "do": "retry_never" }));
    env.run_cli("flush -- ./worker");
    assert_eq!(
        (&*env.get_outcomes(id), &env.get_job(id)["error"]["type"]),
        ("failed", &json!("Later"))
    );
}

fn fails_only_job_that_panics_before_future(env: &TestEnvironment) {
    install_worker(env, "async-worker");
    let unrelated_id = env.dispatch_job("wait", json!({ "ms": 300 }));
    let panic_id = env.dispatch_job("panic --max-attempts 1", json!({}));
    assert_eq!(env.start_cli("flush --workers 1 -- ./worker").wait_for_exit_code(), 3);
    assert_eq!(
        [env.get_outcomes(unrelated_id), env.get_outcomes(panic_id)],
        ["completed", "failed"]
    );
    assert_eq!(env.get_job(panic_id)["error"]["message"], "before the future");
}

/// A panic poisons the mutexes that the handler held, which would fail every later job.
fn replaces_worker_after_panic(env: &TestEnvironment) {
    env.dispatch_jobs(300, "act", json!({}));
    let panic_id = env.dispatch_job("act --max-attempts 1", json!({ "panic": true }));
    env.dispatch_jobs(20, "act", json!({}));
    assert_eq!(env.start_cli("flush --workers 1 -- ./test-worker").wait_for_exit_code(), 3);
    assert_eq!(env.count_jobs("completed"), 320);
    let starts = env.list_starts();
    let panic_index = starts.iter().position(|start| start.job == panic_id).unwrap();
    assert!(starts[panic_index + 1..].iter().all(|start| start.pid != starts[panic_index].pid));
}
