//! Each completed step is compensated once, and reruns only after it was compensated.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        compensates_failed_child_run,
        compensates_partial_step_discarded_by_rewind,
    ],
    SQLITE => [
        compensates_finished_branches_only_in_fork_source,
        compensates_job_with_rejected_result,
        resumes_cancelled_children_on_retry,
    ],
}

const BRANCHES: &str = "parallel = [{ run = 'a', compensate = 'undo_a' }, 'b']";

fn build_state_with_failing_b() -> Value {
    json!({ "b": { "broken": "g" } })
}

fn flush_with_one_worker(env: &TestEnvironment) {
    env.run_cli("flush --workers 1 -- ./test-worker");
}

fn compensates_failed_child_run(env: &TestEnvironment) {
    env.define_workflow(
        "k",
        "",
        &["run = 'a', compensate = 'undo_a'", "run = 'b'", "run = 'clean_up'"],
    );
    let steps = ["run = 'c', compensate = 'undo_b'", "workflow = 'k'"];
    env.define_workflow("w", "compensate_on_failure = true", &steps);
    env.flush_and_get_run(3, env.start_workflow("w", build_state_with_failing_b()));
    env.open_gate("g");
    env.run_successfully("retry-buried");
    flush_with_one_worker(env);
    assert_eq!(env.format_started_steps(), "c a b undo_a undo_b");
}

fn compensates_partial_step_discarded_by_rewind(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'c'", BRANCHES]);
    env.start_workflow("w", build_state_with_failing_b());
    for command in ["status 1", "rewind 1 0", "cancel 1"] {
        env.run_successfully(&format!("workflow {command}"));
        flush_with_one_worker(env);
    }
    assert_eq!(env.format_started_steps(), "c a b a b undo_a undo_a");
    assert_eq!([6, 7].map(|job| env.get_job(job)["payload"]["trail"].take()), ["ca", "ca"]);
}

fn compensates_finished_branches_only_in_fork_source(env: &TestEnvironment) {
    env.define_workflow("w", "", &[BRANCHES]);
    env.start_workflow("w", build_state_with_failing_b());
    for command in ["status 1", "fork 1", "cancel 2"] {
        env.run_successfully(&format!("workflow {command}"));
        flush_with_one_worker(env);
    }
    assert_eq!(env.format_started_steps(), "a b");
    env.run_successfully("workflow cancel 1");
    flush_with_one_worker(env);
    assert_eq!(env.format_started_steps(), "a b undo_a");
}

fn compensates_job_with_rejected_result(env: &TestEnvironment) {
    env.define_workflow("w", "compensate_on_failure = true", &["run = 'a', compensate = 'undo_a'"]);
    let run = env.flush_and_get_run(3, env.start_workflow("w", json!({ "a": { "result": 42 } })));
    assert_eq!(
        json!([run["error"]["type"], env.format_started_steps()]),
        json!(["invalid_result", "a undo_a"])
    );
}

fn resumes_cancelled_children_on_retry(env: &TestEnvironment) {
    env.define_workflow("k", "", &["run = 'a'", "wait_for = 'approval'"]);
    env.define_workflow("w", "", &["for_each = 'list', workflow = 'k'"]);
    env.flush_and_get_run(0, env.start_workflow("w", json!({ "list": ["x", "y"] })));
    env.run_successfully("workflow reject 2");
    assert_eq!(
        get_column(&env.run_json("workflow list"), "status"),
        json!(["cancelled", "failed", "failed"])
    );
    for command in ["retry 1", "approve 2", "approve 3"] {
        env.run_successfully(&format!("workflow {command}"));
    }
    assert_eq!(
        (&env.flush_and_get_run(0, 1)["status"], env.list_starts().len()),
        (&json!("completed"), 2)
    );
}
