//! Each type of workflow step, and the causes of run failure.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        overwrites_state_and_jumps_to_named_step,
        merges_branches_in_definition_order,
        retries_only_unsuccessful_items,
        cancels_branches_once_step_is_decided,
        processes_long_list_in_bounded_window,
        buffers_signals_and_consumes_each_once,
        ends_waits_on_timer_and_deadline,
        starts_and_signals_runs_from_inbox,
        accepts_timely_signal_behind_inbox_backlog,
    ],
    SQLITE => [
        jumps_or_fails_on_rejection,
        repeats_loop_within_bounds,
        fails_run_on_invalid_result_or_exceeded_budget,
        collects_branch_results_as_list,
        accepts_awaited_signal_when_buffer_is_full,
        runs_command_step_with_settings,
    ],
}

fn overwrites_state_and_jumps_to_named_step(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'", "run = 'b'", "name = 'last', run = 'c'"]);
    let exact = r#"{"big":123456789012345678901234567890,"n":1.50}"#;
    assert_eq!(
        env.run_successfully(&format!("workflow start w --payload '{exact}' --idempotency-key k")),
        "1\n"
    );
    assert_eq!(
        env.run_json("workflow start w --idempotency-key k"),
        json!({ "id": 1, "deduplicated": true })
    );
    let jumping =
        env.start_workflow("w", json!({ "a": { "result": { "_next_step": "last", "a": 1 } } }));
    assert_contains(&env.run_successfully("flush -- ./test-worker"), "Workflow runs: 2 completed.");
    let state = format!("{},\"long\":true,\"trail\":\"abc\"}}\n", exact.trim_end_matches('}'));
    assert_eq!(env.run_successfully("workflow state-at 1 last"), state);
    let run = env.get_run(jumping);
    assert_eq!((&run["status"], &run["step"]), (&json!("completed"), &json!(3)));
    assert_eq!(run["state"], json!({ "a": 1, "long": false, "trail": "c" }));
    assert_eq!(env.get_job(1)["workflow"], 1);
}

fn merges_branches_in_definition_order(env: &TestEnvironment) {
    env.define_workflow("w", "", &["parallel = ['a', { run = 'b' }]"]);
    let slow = json!({ "gate": "g", "result": { "who": "a", "first": 1 } });
    let id = env.start_workflow("w", json!({ "a": slow, "b": { "result": { "who": "b" } } }));
    let _supervisor = env.start_supervisor("--workers 2");
    wait_until("one branch to end", || env.get_run(id)["waiting_for"]["succeeded"] == 1);
    env.open_gate("g");
    let state = &env.wait_for_run(id, "completed")["state"];
    assert_eq!((&state["who"], &state["first"]), (&json!("b"), &json!(1)));
}

fn retries_only_unsuccessful_items(env: &TestEnvironment) {
    env.define_workflow("w", "", &["for_each = 'list', run = 'a', into = 'out'"]);
    let id = env
        .start_workflow("w", json!({ "list": [1, 2, { "broken": "g", "result": 0 }], "kept": 7 }));
    let failed = env.flush_and_get_run(3, id);
    assert_eq!(failed["error"]["message"], "item 2: a is broken");
    assert_eq!(
        env.get_job(2)["payload"],
        json!({ "state": { "kept": 7 }, "item": 2, "index": 1, "count": 3 })
    );
    env.open_gate("g");
    env.run_successfully(&format!("workflow retry {id}"));
    assert_eq!(env.flush_and_get_run(0, id)["state"]["out"], json!([2, 4, 0]));
    assert_eq!((&*env.format_started_steps(), env.count_jobs("buried")), ("a0 a1 a2 a2", 0));
    assert_eq!(env.get_outcomes(3), "failed completed");
}

fn cancels_branches_once_step_is_decided(env: &TestEnvironment) {
    env.define_workflow("any", "", &["for_each = 'list', run = 'a', need = 'any', into = 'out'"]);
    env.define_workflow("two", "", &["for_each = 'list', run = 'a', need = 2"]);
    let (never, broken) = (json!({ "gate": "never" }), json!({ "broken": "never" }));
    let _supervisor = env.start_supervisor("--workers 3");
    let id = env.start_workflow("any", json!({ "list": [never, broken, 4] }));
    assert_eq!(env.wait_for_run(id, "completed")["state"]["out"], json!([null, null, 8]));
    env.wait_for_status(1, "cancelled");
    let id = env.start_workflow("two", json!({ "list": [never, broken, broken] }));
    assert_eq!(env.wait_for_run(id, "failed")["error"]["type"], "Broken");
    assert_eq!(env.get_job(4)["status"], "cancelled");
}

fn processes_long_list_in_bounded_window(env: &TestEnvironment) {
    env.define_workflow(
        "w",
        "",
        &[
            "for_each = 'list', run = 'a', into = 'out'",
            "for_each = 'none', run = 'b', into = 'none'",
        ],
    );
    let id = env.start_workflow("w", json!({ "list": Vec::from_iter(0..4500), "none": [] }));
    assert_eq!(env.count_jobs("pending"), 4096);
    assert_eq!(
        env.flush_and_get_run(0, id)["state"]["out"],
        json!(Vec::from_iter((0..9000).step_by(2)))
    );
    assert_eq!(env.count_jobs("completed"), 4500);
}

fn buffers_signals_and_consumes_each_once(env: &TestEnvironment) {
    let steps = [
        "run = 'a'",
        "wait_for = ['approval', 'paid']",
        "wait_for = ['paid', 'input'], need = 'any'",
    ];
    env.define_workflow("w", "", &steps);
    let id = env.start_workflow("w", json!({}));
    env.run_successfully(&format!("workflow signal {id} paid --data 5"));
    let run = env.flush_and_get_run(0, id);
    assert_eq!((&run["status"], &run["signals"]), (&json!("waiting_for_signal"), &json!(["paid"])));
    assert_eq!(env.run_json(&format!("workflow approve {id}"))["step"], 2);
    assert_eq!(env.run_json(&format!("workflow input {id} --data null"))["status"], "completed");
    let state = json!({ "trail": "a", "long": false, "paid": 5, "approval": {}, "input": null });
    assert_eq!(env.get_run(id)["state"], state);
    env.assert_command_fails(
        1,
        &format!("workflow approve {id}"),
        "is completed, and must be running, paused or waiting",
    );
}

fn jumps_or_fails_on_rejection(env: &TestEnvironment) {
    let steps = [
        "wait_for = 'approval', on_reject = 'no'",
        "run = 'a', then = 'end'",
        "name = 'no', run = 'b'",
    ];
    env.define_workflow("jumps", "", &steps);
    env.define_workflow("fails", "", &["wait_for = 'approval'"]);
    let [approved, rejected, failing] =
        ["jumps", "jumps", "fails"].map(|name| env.start_workflow(name, json!({})));
    env.run_successfully(&format!("workflow approve {approved}"));
    env.run_successfully(&format!("workflow reject {rejected} --data '\"dark\"'"));
    assert_eq!(env.flush_and_get_run(0, approved)["state"]["trail"], "a");
    assert_eq!(
        env.get_run(rejected)["state"],
        json!({ "rejected": "dark", "trail": "b", "long": false })
    );
    assert_eq!(env.run_json(&format!("workflow reject {failing}"))["error"]["type"], "rejected");
    assert_eq!(env.run_json(&format!("workflow retry {failing}"))["status"], "waiting_for_signal");
}

fn ends_waits_on_timer_and_deadline(env: &TestEnvironment) {
    let steps = [
        "sleep = '300ms'",
        "wait_for = 'x', timeout = '50ms', on_timeout = 'late'",
        "run = 'a'",
        "name = 'late', run = 'b'",
    ];
    env.define_workflow("jumps", "", &steps);
    env.define_workflow("fails", "", &["wait_for = 'x', timeout = '50ms'"]);
    env.define_workflow("ends", "deadline = '300ms'", &["wait_for = 'x'"]);
    let [jumping_run, failing_run, deadline_run] =
        ["jumps", "fails", "ends"].map(|name| env.start_workflow(name, json!({})));
    assert_eq!(
        (&env.get_run(jumping_run)["waiting_for"]["type"], env.count_jobs("pending")),
        (&json!("sleep"), 0)
    );
    let _supervisor = env.start_supervisor("");
    assert_eq!(env.wait_for_run(jumping_run, "completed")["state"]["trail"], "b");
    assert!(
        env.run_json(&format!("workflow timeline {jumping_run}"))[2]["seconds"].as_f64().unwrap()
            >= 0.3
    );
    assert_eq!(env.wait_for_run(failing_run, "failed")["error"]["type"], "timeout");
    assert_eq!(env.wait_for_run(deadline_run, "failed")["error"]["type"], "deadline_exceeded");
    assert_eq!(
        get_column(&env.run_json("log --event workflow_deadline_exceeded"), "workflow"),
        json!([deadline_run])
    );
}

fn repeats_loop_within_bounds(env: &TestEnvironment) {
    let cases = [
        ("until = 'long'", "completed", "aaa"),
        ("while = 'long'", "completed", "a"),
        ("max_iterations = 1", "completed", "aa"),
        ("until = 'never', max_iterations = 3", "failed", "aaaa"),
    ];
    for (rule, status, trail) in cases {
        env.define_workflow(
            "w",
            "",
            &["name = 'top', run = 'a'", &format!("repeat = 'top', {rule}")],
        );
        let run = env.flush_and_get_run(
            if status == "failed" { 3 } else { 0 },
            env.start_workflow("w", json!({})),
        );
        assert_eq!(
            (&run["status"], &run["state"]["trail"]),
            (&json!(status), &json!(trail)),
            "{rule}"
        );
    }
}

fn fails_run_on_invalid_result_or_exceeded_budget(env: &TestEnvironment) {
    let build_state = |result: Value| json!({ "a": { "result": result } });
    let (for_each_step, list) =
        ("for_each = 'list', run = 'a', into = 'out'", json!({ "list": [1, 2, 3], "k": 1 }));
    let cases = [
        (
            "",
            "run = 'a'",
            build_state(json!([1])),
            "invalid_result",
            "must be a JSON object, and is a list",
        ),
        ("", "run = 'a'", build_state(json!({ "_next_step": "x" })), "unknown_step", "\"x\""),
        (
            "",
            for_each_step,
            json!({ "list": "x" }),
            "not_a_list",
            "must be a list, and is a string",
        ),
        ("", for_each_step, json!({}), "not_a_list", "is missing"),
        ("", "for_each = 'list', run = 'a', need = 4", list.clone(), "need", "the list has 3"),
        ("max_items = 2", for_each_step, list.clone(), "max_items", "has 3 items"),
        ("max_fan_out_bytes = 20", for_each_step, list.clone(), "max_fan_out_bytes", "`with`"),
        ("max_state_bytes = 25", for_each_step, list, "max_state_bytes", "takes 36 bytes"),
        (
            "max_transitions = 5",
            "name = 'x', run = 'a', then = 'x'",
            json!({}),
            "max_transitions",
            "of 5",
        ),
        ("max_child_runs = 3", "workflow = 'w'", json!({}), "max_child_runs", "would start"),
    ];
    for (settings, step, state, error_type, expected_error) in cases {
        env.define_workflow("w", settings, &[step]);
        let id = env.start_workflow("w", state);
        env.run_cli("flush -- ./test-worker");
        let run = env.get_run(id);
        assert_eq!((&run["status"], &run["error"]["type"]), (&json!("failed"), &json!(error_type)));
        assert_contains(run["error"]["message"].as_str().unwrap(), expected_error);
        env.run_successfully(&format!("workflow retry {id}"));
        assert_contains(
            &env.run_successfully(&format!("workflow timeline {id}")),
            "workflow_retried",
        );
    }
    env.assert_command_fails(2, "workflow start w --payload [1]", "must be a JSON object");
    env.assert_command_fails(1, "workflow start nothing", "there is no workflow nothing");
}

fn runs_command_step_with_settings(env: &TestEnvironment) {
    env.write_config("[handlers.note]\nqueue = 'notes'\ncommand = 'shiftboss workflow artifact $SHIFTBOSS_WORKFLOW_ID seen --put -'");
    env.define_workflow("w", "", &["run = 'note', priority = 4, max_attempts = 9"]);
    env.start_workflow("w", json!({ "k": 1 }));
    let job = env.get_job(1);
    assert_eq!(
        json!([job["queue"], job["priority"], job["settings"]]),
        json!(["notes", 4, { "max_attempts": 9 }])
    );
    env.run_successfully("flush");
    assert_eq!(env.run_successfully("workflow artifact 1 seen"), r#"{"k":1}"#);
}

fn starts_and_signals_runs_from_inbox(env: &TestEnvironment) {
    env.run_successfully("migrate");
    env.connect_sql().run_sql(
        "INSERT INTO shiftboss_inbox (workflow, idempotency_key, workflow_run, workflow_signal, payload) VALUES
         ('w', 'k', NULL, NULL, '{\"n\":1}'), ('w', 'k', NULL, NULL, '{\"n\":2}'),
         (NULL, NULL, 'i2', 'x', '3'), ('w', 'k', NULL, 'y', NULL), ('w', NULL, NULL, NULL, '[5]'),
         ('typo', NULL, NULL, NULL, NULL)",
    );
    env.run_successfully("flush -- ./test-worker");
    env.assert_command_fails(1, "workflow status i1", "still in the inbox");
    assert_contains(&env.run_cli("doctor").stdout, "wait for the workflow typo");
    assert_contains(
        env.run_json("inspect i5")["error"]["message"].as_str().unwrap(),
        "must be a JSON object",
    );

    env.define_workflow("w", "", &["wait_for = ['x', 'y']"]);
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.run_json("workflow status i1")["state"], json!({ "n": 1, "x": 3, "y": {} }));
    assert_eq!(get_column(&env.run_json("workflow list"), "status"), json!(["completed"]));

    env.connect_sql().run_sql("UPDATE shiftboss_inbox SET created_at = 0");
    env.connect_sql().run_sql("INSERT INTO shiftboss_inbox (workflow_run, workflow_signal, payload) VALUES ('i1', 'x', '9')");
    env.run_successfully("flush -- ./test-worker");
    assert_contains(
        env.run_json("inspect i6")["error"]["message"].as_str().unwrap(),
        "no workflow typo",
    );
    let late = env.run_json("inspect i7");
    assert_eq!((&late["status"], &late["payload"]), (&json!("buried"), &json!(9)));
}

fn accepts_timely_signal_behind_inbox_backlog(env: &TestEnvironment) {
    env.define_workflow("w", "", &["wait_for = ['x', 'y'], timeout = '1s'"]);
    let id = env.start_workflow("w", json!({}));
    let format_signal_row = |name| format!("(NULL, NULL, '{id}', '{name}')");
    let rows = [
        format_signal_row("x"),
        vec!["('h', 'later', NULL, NULL)"; 9000].join(","),
        format_signal_row("y"),
    ]
    .join(",");
    env.connect_sql().run_sql(&format!(
        "INSERT INTO shiftboss_inbox (handler, queue, workflow_run, workflow_signal) VALUES {rows};
         UPDATE shiftboss_inbox SET created_at = 1"
    ));
    let timeout_at = env.connect_sql().query_integer("SELECT wake_at FROM shiftboss_runs") as u128;
    wait_until("the timeout to pass", || {
        std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() > timeout_at
    });
    assert_eq!(env.flush_and_get_run(0, id)["status"], "completed");
}

fn collects_branch_results_as_list(env: &TestEnvironment) {
    let steps =
        ["parallel = ['a'], into = 'one'", "parallel = ['b', 'a'], need = 'any', into = 'any'"];
    env.define_workflow("w", "", &steps);
    let id = env.start_workflow("w", json!({ "a": { "result": 42 }, "b": { "broken": "g" } }));
    env.run_cli("flush -- ./test-worker");
    let state = &env.get_run(id)["state"];
    assert_eq!(json!([state["one"], state["any"]]), json!([[42], [null, 42]]));
}

fn accepts_awaited_signal_when_buffer_is_full(env: &TestEnvironment) {
    env.define_workflow("w", "", &["wait_for = 'go'"]);
    env.start_workflow("w", json!({}));
    let rows = vec!["('1', 'x')"; 1000].join(",");
    env.connect_sql().run_sql(&format!(
        "INSERT INTO shiftboss_inbox (workflow_run, workflow_signal) VALUES {rows}"
    ));
    env.flush_and_get_run(0, 1);
    env.assert_command_fails(1, "workflow signal 1 y", "holds 1000 unconsumed signals");
    assert_eq!(env.run_json("workflow signal 1 go")["status"], "completed");
}
