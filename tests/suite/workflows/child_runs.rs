//! Child and detached runs, and their retention.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        propagates_failure_to_parent_and_cancel_to_child,
        waits_for_detached_runs,
        prunes_finished_runs,
    ],
    SQLITE => [
        retries_child_that_exceeded_run_budget,
        retains_grandchild_with_parent,
    ],
}

fn propagates_failure_to_parent_and_cancel_to_child(env: &TestEnvironment) {
    env.define_workflow(
        "child",
        "",
        &["run = 'a', compensate = 'undo_a'", "run = 'b'", "wait_for = 'go'"],
    );
    env.define_workflow("parent", "on_cancel = 'clean_up'", &["workflow = 'child'", "run = 'c'"]);
    let parent = env.start_workflow("parent", json!({ "b": { "broken": "g" } }));
    assert_eq!(env.get_run(parent)["status"], "waiting_for_workflows");
    assert_eq!(
        env.flush_and_get_run(3, parent)["error"]["message"],
        "run 2 (child) failed: b is broken"
    );
    env.open_gate("g");
    env.run_successfully(&format!("workflow retry {parent}"));
    env.run_successfully("workflow signal 2 go");
    assert_eq!(
        (&env.flush_and_get_run(0, parent)["state"]["trail"], &*env.format_started_steps()),
        (&json!("abc"), "a b b c")
    );

    let parent = env.start_workflow("parent", json!({}));
    env.flush_and_get_run(0, parent);
    env.run_successfully(&format!("workflow cancel {parent}"));
    let child = env.flush_and_get_run(0, parent + 1);
    assert_eq!((&child["status"], &child["parent"]), (&json!("cancelled"), &json!(parent)));
    assert_eq!(env.format_started_steps(), "a b b c a b undo_a clean_up");
}

fn waits_for_detached_runs(env: &TestEnvironment) {
    env.define_workflow("child", "", &["run = 'a', into = 'twice'", "wait_for = 'go'"]);
    let steps = [
        "for_each = 'list', workflow = 'child', detach = true, into = 'ids'",
        "wait_for_workflows = 'ids', need = 2, into = 'out'",
    ];
    env.define_workflow("parent", "", &steps);
    let id = env.start_workflow("parent", json!({ "list": [1, 2, 3] }));
    assert_eq!(env.flush_and_get_run(0, id)["state"]["ids"], json!([2, 3, 4]));
    env.run_successfully("workflow signal 4 go");
    assert_eq!(env.get_run(id)["status"], "waiting_for_workflows");
    env.run_successfully("workflow signal 2 go");
    assert_eq!(get_column(&env.get_run(id)["state"]["out"], "twice"), json!([2, null, 6]));
    assert_eq!(env.get_run(3)["status"], "waiting_for_signal");

    env.define_workflow("waiter", "", &["wait_for_workflows = 'id'"]);
    assert_eq!(
        env.get_run(env.start_workflow("waiter", json!({ "id": 2 })))["status"],
        "completed"
    );
    assert_eq!(
        env.get_run(env.start_workflow("waiter", json!({ "id": 99 })))["error"]["type"],
        "unknown_run"
    );
}

fn prunes_finished_runs(env: &TestEnvironment) {
    env.write_config("retention = 0");
    env.define_workflow("child", "", &["run = 'a'"]);
    env.define_workflow(
        "w",
        "",
        &[
            "workflow = 'child', detach = true, into = 'id'",
            "wait_for = 'approval'",
            "wait_for_workflows = 'id'",
        ],
    );
    let (id, failed) = (
        env.start_workflow("w", json!({})),
        env.start_workflow("child", json!({ "a": { "broken": "g" } })),
    );
    env.run_successfully(&format!("workflow artifact {id} k --put shiftboss.toml"));
    env.flush_and_get_run(3, id);
    assert_eq!(env.run_json(&format!("workflow approve {id}"))["status"], "completed");
    env.connect_sql().run_sql("UPDATE shiftboss_runs SET done_at = 0 WHERE done_at IS NOT NULL");
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(get_column(&env.run_json("workflow list"), "id"), json!([failed]));
    assert_eq!((env.count_rows("timeline"), env.count_rows("artifacts")), (4, 0));
}

fn retries_child_that_exceeded_run_budget(env: &TestEnvironment) {
    env.define_workflow("leaf", "", &["sleep = 0"]);
    env.define_workflow("k", "", &["for_each = 'item', workflow = 'leaf'"]);
    env.define_workflow("w", "max_child_runs = 6", &["for_each = 'list', workflow = 'k'"]);
    let run = env.get_run(env.start_workflow("w", json!({ "list": [[], [1, 2, 3]] })));
    assert_contains(run["error"]["message"].as_str().unwrap(), "would start 3 runs, and its share");
    assert_eq!(env.run_json("workflow retry 1")["status"], "completed");
}

fn retains_grandchild_with_parent(env: &TestEnvironment) {
    env.write_config("retention = 0");
    env.define_workflow("g", "", &["run = 'a'"]);
    env.define_workflow("k", "", &["workflow = 'g'"]);
    env.define_workflow("w", "", &["workflow = 'k'", "wait_for = 'go'"]);
    env.flush_and_get_run(0, env.start_workflow("w", json!({})));
    assert_eq!(get_column(&env.run_json("workflow list"), "id"), json!([3, 2, 1]));
}
