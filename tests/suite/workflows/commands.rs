//! Operator commands on workflow runs.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        holds_next_step_while_paused,
        stops_compensates_and_cleans_up_on_cancel,
        rejects_continuation_of_compensated_run,
        ignores_stale_results_after_rewind,
        runs_fork_independently,
        propagates_job_mutation_to_run,
        round_trips_artifacts,
        records_run_in_timeline_and_log,
    ],
    SERVER_DATABASES => [continues_run_exported_from_sqlite],
    SQLITE => [
        rejects_corrupt_or_newer_export,
        continues_other_runs_when_one_is_corrupt,
        renumbers_ids_in_child_state_on_replay,
        rejects_oversized_export_before_reading_it,
    ],
}

fn holds_next_step_while_paused(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'", "run = 'b'"]);
    let id = env.start_workflow("w", json!({ "a": { "gate": "g" } }));
    env.assert_command_fails(1, "workflow resume 1", "run 1 is running, and must be paused");
    env.assert_command_fails(1, "workflow retry 1", "must be failed");
    env.assert_command_fails(1, "workflow pause 9", "there is no run 9");
    for command in ["pause", "resume", "pause"] {
        env.run_successfully(&format!("workflow {command} 1"));
    }
    env.open_gate("g");
    let run = env.flush_and_get_run(0, id);
    assert_eq!(
        json!([run["status"], run["step"], env.format_started_steps()]),
        json!(["paused", 1, "a"])
    );
    assert_eq!(
        get_column(&env.run_json("workflow list --status paused --name w"), "id"),
        json!([1])
    );
    assert_eq!(env.run_json("workflow list --status running"), json!([]));
    env.run_successfully("workflow resume 1");
    assert_eq!(
        (&env.flush_and_get_run(0, id)["status"], &*env.format_started_steps()),
        (&json!("completed"), "a b")
    );
    assert_eq!(env.run_json("audit")[0]["action"], "workflow resume");
}

fn stops_compensates_and_cleans_up_on_cancel(env: &TestEnvironment) {
    let branches =
        "parallel = [{ run = 'b', compensate = 'undo_b' }, { run = 'c', compensate = 'a' }]";
    env.define_workflow(
        "w",
        "on_cancel = 'clean_up'",
        &["run = 'a', compensate = 'undo_a'", branches],
    );
    let id =
        env.start_workflow("w", json!({ "c": { "gate": "never" }, "undo_b": { "broken": "g" } }));
    let _supervisor = env.start_supervisor("");
    env.wait_for_starts(3);
    wait_until("branch b to succeed", || env.get_run(id)["waiting_for"]["succeeded"] == 1);
    assert_eq!(env.run_json("workflow cancel 1")["status"], "cancelled");
    let run = env.wait_for_run(id, "cancelled");
    assert_eq!(env.format_started_steps(), "a b c undo_b undo_a clean_up");
    assert_eq!(
        (&run["error"]["type"], &run["compensated"]),
        (&json!("compensation_failed"), &json!(true))
    );
    let trails = [4, 5].map(|job| env.get_job(job)["payload"]["trail"].clone());
    assert_eq!(
        (&env.get_job(3)["status"], json!(trails)),
        (&json!("cancelled"), json!(["ab", "a"]))
    );
    env.assert_command_fails(1, "workflow cancel 1", "is cancelled, and must be");
    env.open_gate("g");
    env.run_successfully("retry 4");
    env.wait_for_status(4, "completed");
}

fn rejects_continuation_of_compensated_run(env: &TestEnvironment) {
    env.define_workflow(
        "w",
        "compensate_on_failure = true",
        &["run = 'a', compensate = 'undo_a'", "run = 'b', compensate = 'undo_b'"],
    );
    let run = env.flush_and_get_run(3, env.start_workflow("w", json!({ "b": { "broken": "g" } })));
    assert_eq!((&run["status"], &*env.format_started_steps()), (&json!("failed"), "a b undo_a"));
    env.assert_command_fails(1, "workflow retry 1", "was compensated");
    env.assert_command_fails(1, "workflow rewind 1 0", "was compensated");
    env.assert_command_fails(1, "retry 2", "run 1 no longer needs it");
}

fn ignores_stale_results_after_rewind(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'", "run = 'b'", "run = 'c'"]);
    let id = env.start_workflow("w", json!({}));
    env.assert_command_fails(1, "workflow rewind 1 0", "has not completed step 0");
    env.assert_command_fails(2, "workflow state-at 1 3", "or 0 to 2");
    env.flush_and_get_run(0, id);
    assert_eq!(env.run_json("workflow rewind 1 0")["step"], 1);
    assert_eq!(env.get_run(id)["state"], env.run_json("workflow state-at 1 0"));
    assert_eq!(env.run_json("workflow rewind 1 2")["status"], "completed");
    assert_eq!(env.get_job(4)["status"], "cancelled");

    // Simulates a job that was running and finished before it could be cancelled.
    env.run_successfully("workflow rewind 1 0");
    env.connect_sql().run_sql("UPDATE shiftboss_jobs SET settings = (SELECT * FROM (SELECT settings FROM shiftboss_jobs WHERE id = 4) AS old) WHERE id = 5");
    let run = env.flush_and_get_run(0, id);
    assert_eq!(
        json!([run["step"], run["state"]["trail"], env.format_started_steps()]),
        json!([1, "a", "a b c b"])
    );
}

fn runs_fork_independently(env: &TestEnvironment) {
    env.define_workflow(
        "child",
        "",
        &["run = 'a', compensate = 'undo_a'", "wait_for = 'go'", "run = 'b'"],
    );
    env.define_workflow("w", "", &["workflow = 'child'", "run = 'c'"]);
    env.flush_and_get_run(0, env.start_workflow("w", json!({})));
    env.run_successfully("workflow artifact 1 k --put state.json");
    assert_eq!(env.run_successfully("workflow fork 1"), "3\n");
    env.run_successfully("workflow signal 4 go");
    assert_eq!(
        (&env.flush_and_get_run(0, 3)["state"]["trail"], &*env.format_started_steps()),
        (&json!("abc"), "a b c")
    );
    assert_eq!(env.get_run(1)["status"], "waiting_for_workflows");
    assert_eq!(env.run_successfully("workflow artifact 3 k"), "{}");

    env.run_successfully("workflow signal 2 go");
    env.run_successfully("workflow cancel $(shiftboss workflow fork 1)");
    assert_eq!(
        (&env.flush_and_get_run(0, 1)["status"], &*env.format_started_steps()),
        (&json!("completed"), "a b c b c")
    );
}

fn propagates_job_mutation_to_run(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'", "run = 'b'"]);
    for (id, command, error_type) in
        [(1, "cancel", "cancelled"), (2, "delete", "deleted"), (3, "bury", "buried")]
    {
        env.start_workflow("w", json!({}));
        env.run_successfully(&format!("{command} {id}"));
        assert_eq!(env.get_run(id)["error"]["type"], error_type);
    }
    env.run_successfully("retry 1");
    env.run_successfully("workflow retry 2");
    assert_eq!(env.run_json("dlq redrive --all")["count"], 1);
    assert_contains(&env.run_successfully("flush -- ./test-worker"), "3 completed");
    env.assert_command_fails(1, "retry 1", "no longer needs it");
    assert_eq!(env.format_started_steps(), "a a a b b b");
}

fn round_trips_artifacts(env: &TestEnvironment) {
    env.define_workflow("w", "", &["wait_for = 'x'"]);
    env.start_workflow("w", json!({}));
    env.write_file("binary", [0, 159, 255, 10]);
    env.write_file("text", "é\n");
    env.write_file("huge", vec![b'x'; (8 << 20) + 1]);
    for (key, file_name) in [("b", "text"), ("b", "binary"), ("t", "text")] {
        env.run_successfully(&format!("workflow artifact 1 {key} --put {file_name}"));
        env.run_successfully(&format!("workflow artifact 1 {key} > copy"));
        assert_eq!(
            std::fs::read(env.get_path("copy")).unwrap(),
            std::fs::read(env.get_path(file_name)).unwrap()
        );
    }
    let artifacts = env.run_json("workflow artifacts 1 --with-content");
    assert_eq!(
        [get_column(&artifacts, "content"), get_column(&artifacts, "bytes")],
        [json!(["AJ//Cg==", "é\n"]), json!([4, 3])]
    );
    assert_eq!(get_column(&env.get_run(1)["artifacts"], "content"), json!([null, null]));
    env.assert_command_fails(1, "workflow artifact 1 x", "has no artifact x");
    env.assert_command_fails(1, "workflow artifact 2 x --put text", "no run 2");
    env.assert_command_fails(2, "workflow artifact 1 x --put huge", "limit of 8 MiB");
}

fn records_run_in_timeline_and_log(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'", "run = 'b'"]);
    env.dispatch_job("echo", json!({}));
    let listener = env.start_cli("listen --json --event workflow_failed");
    listener.wait_for_log("Listening");
    env.flush_and_get_run(3, env.start_workflow("w", json!({ "b": { "broken": "g" } })));
    listener.wait_for_log(r#""workflow":1,"handler":"w""#);
    let format_events = |command: &str| {
        let events = get_column(&env.run_json(command), "event");
        Vec::from_iter(events.as_array().unwrap().iter().map(|event| event.as_str().unwrap()))
            .join(" ")
    };
    let timeline =
        "workflow_started step_started step_completed step_started branch_failed workflow_failed";
    assert_eq!(format_events("workflow timeline 1"), timeline);
    let page = env.run_json("workflow timeline 1 --offset 4 --limit 1");
    assert_eq!(
        json!([page[0]["step"], page[0]["handler"], page[0]["error"]["type"], page[1]]),
        json!([1, "b", "Broken", null])
    );
    assert_eq!(
        format_events("log --workflow 1"),
        "workflow_failed buried failed started completed started workflow_started"
    );
    assert_eq!(format_events("log --workflow 1 --offset 2 --limit 3"), "failed started completed");
    assert_eq!(format_events("log --handler w"), "workflow_failed workflow_started");
}

fn continues_run_exported_from_sqlite(env: &TestEnvironment) {
    env.define_workflow("child", "", &["run = 'a'", "wait_for = 'go'"]);
    let steps = [
        "workflow = 'child', detach = true, into = 'id'",
        "for_each = 'list', run = 'b', into = 'out'",
        "wait_for = 'approval'",
        "wait_for_workflows = 'id', into = 'child'",
    ];
    env.define_workflow("w", "", &steps);
    env.start_workflow("child", json!({}));
    env.run_successfully("workflow cancel 1");
    let database_flag = "--database file.db";
    env.run_successfully(&format!(
        "{database_flag} workflow start w --payload '{}'",
        json!({ "list": [1, 2, 3] })
    ));
    env.run_successfully(&format!("{database_flag} work --max-jobs 3 -- ./test-worker"));
    env.run_successfully(&format!("{database_flag} workflow approve 1 --data 5"));
    env.run_successfully(&format!("{database_flag} workflow artifact 1 k --put state.json"));
    env.run_successfully(&format!("{database_flag} workflow export 1 --output run.json"));
    std::fs::remove_dir_all(env.get_path("workflows")).unwrap();

    assert_eq!(env.run_successfully("workflow replay run.json"), "2\n");
    let start_count = env.list_starts().len();
    env.run_successfully("workflow signal 3 go");
    let mut replayed = env.flush_and_get_run(0, 2);
    assert_eq!(env.list_starts().len(), start_count + 1, "{}", env.format_started_steps());
    env.run_successfully(&format!("{database_flag} workflow signal 2 go"));
    env.run_successfully(&format!("{database_flag} flush -- ./test-worker"));
    assert_eq!(std::mem::replace(&mut replayed["state"]["id"], json!(2)), 3);
    let original = env.run_json(&format!("{database_flag} workflow status 1"));
    assert_eq!(
        json!(["completed", original["state"]]),
        json!([replayed["status"], replayed["state"]])
    );
    assert_eq!(env.run_successfully("workflow artifact 2 k"), "{}");
}

fn rejects_corrupt_or_newer_export(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'", "wait_for = 'x'"]);
    env.flush_and_get_run(0, env.start_workflow("w", json!({ "n": 1 })));
    let text = env.run_successfully("workflow export 1");
    let export: Value = text.parse().unwrap();
    let counts = ["jobs", "events", "logs", "waits"]
        .map(|section| export[section].as_array().unwrap().len());
    assert_eq!(counts, [1, 4, 3, 1]);
    let cases = [
        (text[..text.len() / 2].to_owned(), "is corrupt"),
        (text.replace(r#""n":1"#, r#""n":2"#), "checksum does not match"),
        (text.replacen(r#""version":1"#, r#""version":2"#, 1), "upgrade it"),
    ];
    for (text, expected_error) in cases {
        env.write_file("run.json", text);
        env.assert_command_fails(2, "--database new.db workflow replay run.json", expected_error);
    }
    assert!(!env.get_path("new.db").exists());
    env.write_file("run.json", format!("\u{feff}{}", text.replace(",\"", ",\r\n \"")));
    assert_eq!(env.run_json("workflow replay - < run.json")["id"], 2);
}

fn continues_other_runs_when_one_is_corrupt(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'"]);
    let [.., intact_run] = [(); 3].map(|()| env.start_workflow("w", json!({})));
    env.connect_sql().run_sql("UPDATE shiftboss_runs SET record = 'x' WHERE id = 1; DELETE FROM shiftboss_timeline WHERE id = 2 * 268435456 + 1");
    assert_eq!(env.flush_and_get_run(3, intact_run)["status"], "completed");
    env.assert_command_fails(1, "workflow status 1", "corrupt run");
    assert_eq!(env.run_json("workflow list --status failed")[0]["error"]["type"], "undecodable");
}

fn renumbers_ids_in_child_state_on_replay(env: &TestEnvironment) {
    env.define_workflow("k", "", &["wait_for = 'go'"]);
    let steps = [
        "workflow = 'k', detach = true, into = 'id'",
        "workflow = 'k'",
        "wait_for_workflows = 'id'",
    ];
    env.define_workflow("w", "", &steps);
    env.start_workflow("w", json!({}));
    assert_eq!(env.run_successfully("workflow export 1 | shiftboss workflow replay -"), "4\n");
    env.run_successfully("workflow signal 6 go");
    assert_eq!((&env.get_run(4)["step"], &env.get_run(4)["state"]["id"]), (&json!(2), &json!(5)));
}

fn rejects_oversized_export_before_reading_it(env: &TestEnvironment) {
    env.define_workflow("w", "", &["wait_for = 'x'"]);
    env.start_workflow("w", json!({}));
    env.run_successfully("workflow artifact 1 k --put state.json");
    env.connect_sql().run_sql("UPDATE shiftboss_artifacts SET bytes = 600000000");
    env.assert_command_fails(1, "workflow export 1", "limit of 512 MiB");
    let line = "truncate -s 513M big; ulimit -d 200000; shiftboss workflow replay big";
    assert_contains(&env.run_command(env.build_shell_command(line)).stderr, "limit of 512 MiB");
}
