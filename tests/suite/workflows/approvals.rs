//! Approvals, rejections and inputs, each of which is bound to one wait.

use std::{io::Write, process::Stdio, sync::Barrier};

use crate::support::*;

const APPROVAL_STEP: &str = "wait_for = 'approval'";
const JOB_STEP: &str = "run = 'a'";

register_tests! {
    ALL_DATABASES => [
        rejects_duplicate_approval_before_later_step,
        accepts_one_of_concurrent_approvals_on_adjacent_steps,
        continues_run_stored_without_wait_ids,
    ],
    POSTGRES => [
        requires_wait_id_when_response_is_ambiguous,
        rejects_duplicate_response_through_api_and_mcp,
    ],
    SQLITE => [
        accepts_one_response_while_paused,
        binds_early_response_to_first_wait,
        creates_new_wait_on_loop_retry_and_rewind,
        rejects_response_that_does_not_match_open_wait,
        discards_unconsumed_response_with_its_wait,
        buffers_ordinary_signals,
        rejects_run_command_with_stale_revision,
    ],
}

fn start_run(env: &TestEnvironment, steps: &[&str]) -> i64 {
    env.define_workflow("w", "", steps);
    env.start_workflow("w", json!({}))
}

#[track_caller]
fn get_wait_id(env: &TestEnvironment, run: i64) -> u64 {
    env.get_run(run)["waiting_for"]["id"].as_u64().unwrap()
}

/// Rewrites the stored record of `run`.
fn edit_run_record(env: &TestEnvironment, run: i64, edit: impl FnOnce(&mut Value)) {
    let mut sql = env.connect_sql();
    let rows = sql.run_sql(&format!("SELECT record FROM shiftboss_runs WHERE id = {run}"));
    let mut record: Value = rows[0].parse().unwrap();
    edit(&mut record);
    sql.run_sql(&format!("UPDATE shiftboss_runs SET record = '{record}' WHERE id = {run}"));
}

/// Shifts the previous wait's end and the open wait's start by `hours`, so that no test depends on
/// the duration of its commands.
fn shift_wait_times(env: &TestEnvironment, run: i64, hours: i64) {
    edit_run_record(env, run, |record| {
        for pointer in ["/previous_wait/completed_at", "/phase/waiting/began"] {
            let field = record.pointer_mut(pointer).unwrap();
            let time: jiff::Timestamp = field.as_str().unwrap().parse().unwrap();
            *field = (time + jiff::SignedDuration::from_hours(hours)).to_string().into();
        }
    });
}

fn rejects_duplicate_approval_before_later_step(env: &TestEnvironment) {
    let run = start_run(env, &[APPROVAL_STEP, JOB_STEP, APPROVAL_STEP]);
    env.run_successfully(&format!("workflow approve {run}"));
    for command in ["approve", "reject", "input"] {
        env.assert_command_fails(1, &format!("workflow {command} {run}"), "has no open wait");
    }
    let status = env.flush_and_get_run(0, run);
    assert_eq!(json!([status["step"], status["signals"]]), json!([2, []]));
    assert_eq!(env.run_json(&format!("workflow approve {run}"))["status"], "completed");
    assert_eq!(
        get_column(&env.run_json("audit"), "action"),
        json!(["workflow approve", "workflow approve"])
    );
}

fn accepts_one_of_concurrent_approvals_on_adjacent_steps(env: &TestEnvironment) {
    let run = start_run(env, &[APPROVAL_STEP, APPROVAL_STEP]);
    let mut commands = [(); 4].map(|()| env.start_cli(&format!("workflow approve {run}")));
    let mut exit_codes = commands.each_mut().map(ChildProcess::wait_for_exit_code);
    exit_codes.sort_unstable();
    let status = env.get_run(run);
    assert_eq!(json!([status["status"], status["step"]]), json!(["waiting_for_signal", 1]));
    assert_eq!(exit_codes, [0, 1, 1, 1]);
    let wait = get_wait_id(env, run);
    assert_contains(
        &env.run_successfully(&format!("workflow status {run}")),
        &format!("approval (wait {wait})"),
    );
    assert_eq!(
        env.run_json(&format!("workflow approve {run} --wait {wait}"))["status"],
        "completed"
    );
}

fn continues_run_stored_without_wait_ids(env: &TestEnvironment) {
    let remove_new_fields = |record: &mut Value| {
        for field in ["revision", "has_waited", "previous_wait"] {
            record.as_object_mut().unwrap().remove(field);
        }
        if let Some(Value::Object(waiting)) = record.pointer_mut("/phase/waiting") {
            waiting.remove("id");
        }
    };
    let run = start_run(env, &[APPROVAL_STEP, JOB_STEP, APPROVAL_STEP]);
    edit_run_record(env, run, remove_new_fields);
    let first_wait = get_wait_id(env, run);
    env.run_successfully(&format!("workflow pause {run}"));
    env.run_successfully(&format!("workflow resume {run}"));
    env.run_successfully(&format!("workflow approve {run} --wait {first_wait}"));
    edit_run_record(env, run, remove_new_fields);
    env.assert_command_fails(1, &format!("workflow approve {run}"), "has no open wait");
    env.flush_and_get_run(0, run);
    edit_run_record(env, run, remove_new_fields);
    env.assert_command_fails(
        1,
        &format!("workflow approve {run} --wait {first_wait}"),
        "is not at wait",
    );
    assert_eq!(env.run_json(&format!("workflow approve {run}"))["status"], "completed");
}

fn accepts_one_response_while_paused(env: &TestEnvironment) {
    for (first, final_status) in [("approve", "waiting_for_signal"), ("reject", "failed")] {
        let run = start_run(env, &[APPROVAL_STEP, APPROVAL_STEP]);
        let wait = get_wait_id(env, run);
        env.run_successfully(&format!("workflow pause {run}"));
        env.run_successfully(&format!("workflow {first} {run}"));
        for second in ["approve", "reject"] {
            env.assert_command_fails(
                1,
                &format!("workflow {second} {run}"),
                "has already received",
            );
            env.assert_command_fails(
                1,
                &format!("workflow {second} {run} --wait {wait}"),
                "already received",
            );
        }
        let status = env.run_json(&format!("workflow resume {run}"));
        assert_eq!(json!([status["status"], status["signals"]]), json!([final_status, []]));
    }
}

fn binds_early_response_to_first_wait(env: &TestEnvironment) {
    let run = start_run(env, &[JOB_STEP, APPROVAL_STEP, JOB_STEP, APPROVAL_STEP]);
    env.assert_command_fails(1, &format!("workflow approve {run} --wait 2"), "it has no open wait");
    env.assert_command_fails(
        1,
        &format!("workflow input {run}"),
        "has no step that waits for input",
    );
    env.run_successfully(&format!("workflow approve {run}"));
    env.assert_command_fails(
        1,
        &format!("workflow approve {run}"),
        "has already received approval",
    );
    env.assert_command_fails(1, &format!("workflow reject {run}"), "has already received approval");
    let status = env.flush_and_get_run(0, run);
    assert_eq!(json!([status["status"], status["step"]]), json!(["waiting_for_signal", 3]));
}

fn creates_new_wait_on_loop_retry_and_rewind(env: &TestEnvironment) {
    let steps = [
        JOB_STEP,
        "name = 'review', wait_for = 'approval'",
        "repeat = 'review', max_iterations = 9",
    ];
    let run = start_run(env, &steps);
    env.flush_and_get_run(0, run);
    let mut waits = vec![get_wait_id(env, run)];
    for commands in
        [&["approve {} --wait WAIT"][..], &["reject {} --wait WAIT", "retry {}"], &["rewind {} 0"]]
    {
        let wait = waits.last().unwrap().to_string();
        for command in commands {
            env.run_successfully(&format!(
                "workflow {}",
                command.replace("{}", &run.to_string()).replace("WAIT", &wait)
            ));
        }
        let new_wait = get_wait_id(env, run);
        for closed_wait in &waits {
            let cause = format!("is not at wait {closed_wait}: its open wait is {new_wait}");
            env.assert_command_fails(
                1,
                &format!("workflow approve {run} --wait {closed_wait}"),
                &cause,
            );
        }
        waits.push(new_wait);
    }
    env.run_successfully(&format!("workflow approve {run}"));
    let audit = env.run_json("audit");
    assert_eq!(audit[4]["selector"], format!("{run} approval wait={}", waits[0]));
}

fn requires_wait_id_when_response_is_ambiguous(env: &TestEnvironment) {
    // A buffered signal completes the middle wait immediately, so the approval steps are adjacent
    // too.
    let adjacent = start_run(env, &[APPROVAL_STEP, "wait_for = 'paid'", APPROVAL_STEP]);
    env.run_successfully(&format!("workflow signal {adjacent} paid"));
    env.run_successfully(&format!("workflow approve {adjacent}"));
    let approved_by_other_user = start_run(env, &[APPROVAL_STEP, JOB_STEP, APPROVAL_STEP]);
    let (api, token) =
        (env.start_api_server("serve {}"), env.create_token("alice --role operator"));
    let request = format!("POST /v1/workflows/{approved_by_other_user}/signals/approval");
    assert_eq!(api.call_with_token(&token, &request, "").status, 200);
    let timed_out = start_run(
        env,
        &[
            "wait_for = 'approval', timeout = '1ms', on_timeout = 'escalated'",
            "name = 'escalated', wait_for = 'approval'",
        ],
    );
    wait_until("the first wait to time out", || env.flush_and_get_run(0, timed_out)["step"] == 1);

    for run in [adjacent, approved_by_other_user, timed_out] {
        shift_wait_times(env, run, 1);
        let hint = format!("add --wait {}", get_wait_id(env, run));
        env.assert_command_fails(1, &format!("workflow approve {run}"), &hint);
        env.assert_command_fails(1, &format!("workflow reject {run}"), &hint);
        shift_wait_times(env, run, -2);
        assert_eq!(env.run_json(&format!("workflow approve {run}"))["status"], "completed");
    }
}

fn rejects_response_that_does_not_match_open_wait(env: &TestEnvironment) {
    let run = start_run(env, &["wait_for = ['legal', 'approval']", "wait_for = 'input'"]);
    env.assert_command_fails(
        1,
        &format!("workflow input {run}"),
        "expects legal, approval, not input",
    );
    env.run_successfully(&format!("workflow approve {run} --signal legal"));
    env.assert_command_fails(
        1,
        &format!("workflow approve {run} --signal legal"),
        "already received legal",
    );
    assert_eq!(env.run_json(&format!("workflow approve {run}"))["step"], 1);
    env.assert_command_fails(1, &format!("workflow reject {run}"), "expects input, not rejected");
    assert_eq!(env.run_json(&format!("workflow input {run}"))["status"], "completed");

    let steps = [
        "wait_for = 'approval', timeout = '1ms', on_timeout = 'late'",
        "name = 'late', wait_for = 'approval'",
    ];
    let expired = start_run(env, &steps);
    let timeout_at = parse_epoch_seconds(&env.get_run(expired)["waiting_for"]["until"]);
    wait_until("the timeout to pass", || {
        parse_epoch_seconds(&json!(jiff::Timestamp::now().to_string())) > timeout_at + 0.01
    });
    env.assert_command_fails(
        1,
        &format!("workflow approve {expired}"),
        "whose `timeout` has passed",
    );
}

fn discards_unconsumed_response_with_its_wait(env: &TestEnvironment) {
    let run = start_run(env, &[JOB_STEP, APPROVAL_STEP]);
    env.flush_and_get_run(0, run);
    env.run_successfully(&format!("workflow pause {run}"));
    env.run_successfully(&format!("workflow approve {run}"));
    let status = env.run_json(&format!("workflow rewind {run} 0"));
    assert_eq!(json!([status["status"], status["signals"]]), json!(["waiting_for_signal", []]));

    let steps = [
        "wait_for = ['legal', 'approval'], on_reject = 'redo'",
        "name = 'redo', wait_for = 'legal'",
    ];
    let run = start_run(env, &steps);
    env.run_successfully(&format!("workflow approve {run} --signal legal"));
    let status = env.run_json(&format!("workflow reject {run}"));
    assert_eq!(json!([status["status"], status["signals"]]), json!(["waiting_for_signal", []]));
}

fn buffers_ordinary_signals(env: &TestEnvironment) {
    let run = start_run(env, &[APPROVAL_STEP, JOB_STEP, APPROVAL_STEP, APPROVAL_STEP]);
    for _ in 0..3 {
        env.run_successfully(&format!("workflow signal {run} approval"));
    }
    assert_eq!(env.get_run(run)["signals"], json!(["approval", "approval"]));
    assert_eq!(env.flush_and_get_run(0, run)["status"], "completed");
}

fn rejects_duplicate_response_through_api_and_mcp(env: &TestEnvironment) {
    let run = start_run(env, &[APPROVAL_STEP, JOB_STEP, APPROVAL_STEP]);
    let (api, wait) = (env.start_api_server("serve {}"), get_wait_id(env, run));
    let post_signal = |signal: &str, body: Value| {
        api.call_as_admin(&format!("POST /v1/workflows/{run}/signals/{signal}"), &body.to_string())
            .status
    };
    let barrier = Barrier::new(4);
    let mut statuses = std::thread::scope(|scope| {
        let post_approval = || {
            barrier.wait();
            post_signal("approval", json!({ "wait": wait }))
        };
        [(); 4].map(|()| scope.spawn(post_approval)).map(|thread| thread.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 409, 409, 409]);
    assert_eq!(
        ["approval", "rejected", "input"].map(|signal| post_signal(signal, json!({}))),
        [409; 3]
    );
    assert_eq!(post_signal("paid", json!({ "wait": wait })), 409);
    assert_eq!(post_signal("paid", json!({ "wait": wait, "buffer": true })), 400);
    assert_eq!(
        [post_signal("paid", json!({})), post_signal("input", json!({ "buffer": true }))],
        [200; 2]
    );

    let arguments = json!({ "id": run, "signal": "approval" });
    assert_contains(&call_mcp_tool(env, "workflow_signal", &arguments), "has no open wait");
    env.flush_and_get_run(0, run);
    let arguments = json!({ "id": run, "signal": "approval", "wait": wait });
    assert_contains(&call_mcp_tool(env, "workflow_signal", &arguments), "is not at wait");
    let arguments = json!({ "id": run, "signal": "approval", "wait": get_wait_id(env, run) });
    assert_contains(&call_mcp_tool(env, "workflow_signal", &arguments), r#""status":"completed""#);
}

/// Returns the text of the tool's result.
fn call_mcp_tool(env: &TestEnvironment, name: &str, arguments: &Value) -> String {
    let client = json!({ "name": "test", "version": "1" });
    let handshake =
        json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
    let call = json!({ "name": name, "arguments": arguments });
    let messages = [
        json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": handshake }),
        json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
        json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call }),
    ];
    let mut command = env.build_cli_command("mcp start --allow-write");
    command.stdin(Stdio::piped());
    let mut server = env.spawn_process(command);
    for message in messages {
        writeln!(server.child.stdin.as_mut().unwrap(), "{message}").unwrap();
    }
    wait_for_value("the tool's result", || {
        let log = server.read_log();
        let reply = log
            .lines()
            .filter_map(|line| line.parse::<Value>().ok())
            .find(|message| message["id"] == 2)?;
        Some(reply["result"]["content"][0]["text"].as_str().unwrap().to_owned())
    })
}

fn rejects_run_command_with_stale_revision(env: &TestEnvironment) {
    let run = start_run(env, &[APPROVAL_STEP, JOB_STEP, JOB_STEP]);
    let get_revision = || env.get_run(run)["revision"].clone();
    // Each pair of commands restores the run's previous status.
    for (setup, concurrent_commands, command) in [
        (None, ["pause", "resume"], "pause"),
        (None, ["reject", "retry"], "cancel"),
        (Some("reject"), ["retry", "reject"], "retry"),
    ] {
        setup.into_iter().for_each(|setup_command| {
            drop(env.run_successfully(&format!("workflow {setup_command} {run}")))
        });
        let revision = get_revision();
        for other in concurrent_commands {
            env.run_successfully(&format!("workflow {other} {run}"));
        }
        let stale_command = format!("workflow {command} {run} --if-revision {revision}");
        env.assert_command_fails(
            1,
            &stale_command,
            &format!("has changed since revision {revision}"),
        );
    }
    env.run_successfully(&format!("workflow retry {run} --if-revision {}", get_revision()));
    env.run_successfully(&format!("workflow approve {run}"));
    let revision = get_revision();
    env.run_successfully("work --max-jobs 1 -- ./test-worker");
    let status = env.run_json(&format!("workflow cancel {run} --if-revision {revision}"));
    assert_eq!(json!([status["status"], status["step"]]), json!(["cancelled", 2]));
}
