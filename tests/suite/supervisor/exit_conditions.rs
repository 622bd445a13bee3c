//! `flush`, and the exit conditions of `work`.

use std::fs::File;

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        flushes_due_jobs_and_reports_remaining_jobs,
        retries_with_backoff_then_buries,
        runs_exactly_max_jobs,
        exits_when_exclusive_instance_is_running,
        runs_checksum_example,
    ],
    SQLITE => [
        writes_working_config_on_init,
        runs_one_job_per_worker_with_once,
        finishes_running_jobs_after_max_time,
        exits_0_with_stop_when_empty_despite_failures,
        exits_3_when_flush_is_interrupted,
        defers_unknown_handler_without_counting_attempt,
        shows_progress_bar_on_terminal,
        summarizes_high_job_volume_in_json_log,
    ],
}

fn flushes_due_jobs_and_reports_remaining_jobs(env: &TestEnvironment) {
    env.dispatch_job("act", json!({ "dispatch": [{ "handler": "act" }] }));
    let retried =
        env.dispatch_job("act --backoff 3s", json!({ "fail": true, "first_attempts": 1 }));
    env.dispatch_job("act", json!({ "permanent": true }));
    env.dispatch_job("act --delay 1d", json!({}));

    let summary = env.assert_exit_code(3, "flush --workers 2 -- ./test-worker");
    assert_contains(&summary, "Completed 2 jobs");
    assert_contains(&summary, "1 buried, 1 awaiting a retry");
    assert_contains(&summary, "1 delayed");
    assert_contains(&summary, "--status buried");

    assert_contains(&env.run_successfully("flush --wait -- ./test-worker"), "Completed 1 job");
    assert_eq!(env.get_outcomes(retried), "failed completed");
    let unreachable = format!("postgres://127.0.0.1:{}/jobs", find_free_port());
    env.assert_command_fails(
        1,
        &format!("flush --database {unreachable} -- ./test-worker"),
        "cannot open",
    );
}

fn retries_with_backoff_then_buries(env: &TestEnvironment) {
    env.write_config(
        "[defaults]\nmax_attempts = 9\n[handlers.act]\nbackoff = [\"100ms\", \"400ms\"]",
    );
    let failing_id = env.dispatch_job("act --max-attempts 3", json!({ "fail": true }));
    let payload = json!({ "snooze_ms": 10, "first_attempts": 2, "progress": { "row": 7 } });
    let snoozing_id = env.dispatch_job("act --max-attempts 1", payload);
    let panicking_id = env.dispatch_job("act --max-attempts 1", json!({ "panic": true }));
    let invalid_payload_id = env.dispatch_job("act", json!({ "ms": "many" }));
    let mut supervisor = env.start_supervisor("");

    let job = env.wait_for_status(failing_id, "buried");
    assert_eq!(
        job["error"],
        json!({ "type": "Scripted", "message": "scripted failure", "trace": null })
    );
    let attempts = job["attempts"].as_array().unwrap();
    let backoffs = attempts.windows(2).map(|pair| {
        parse_epoch_seconds(&pair[1]["started_at"]) - parse_epoch_seconds(&pair[0]["finished_at"])
    });
    assert!(
        matches!(backoffs.collect::<Vec<_>>()[..], [first, second] if first >= 0.09 && second >= 0.39),
        "{attempts:?}"
    );

    // The handler returns the stored progress as its result.
    assert_eq!(env.wait_for_status(snoozing_id, "completed")["result"], json!({ "row": 7 }));
    assert_eq!(env.get_outcomes(snoozing_id), "snoozed snoozed completed");
    assert_eq!(env.wait_for_status(panicking_id, "buried")["error"]["type"], "panic");
    assert_eq!(
        env.wait_for_status(invalid_payload_id, "buried")["error"]["type"],
        "invalid_payload"
    );
    supervisor.stop_gracefully();
}

fn runs_exactly_max_jobs(env: &TestEnvironment) {
    env.dispatch_jobs(2000, "act", json!({}));
    env.run_successfully("work --workers 3 --max-jobs 777 -- ./test-worker");
    assert_eq!(env.list_starts().len(), 777);
    assert_eq!([env.count_jobs("completed"), env.count_jobs("pending")], [777, 1223]);
}

fn exits_when_exclusive_instance_is_running(env: &TestEnvironment) {
    let mut first = env.start_supervisor("--exclusive");
    env.assert_command_fails(
        0,
        "work --exclusive -- ./test-worker",
        &format!("as pid {}", first.get_pid()),
    );
    first.stop_gracefully();
    env.dispatch_job("act", json!({}));
    assert_contains(&env.run_successfully("flush --exclusive -- ./test-worker"), "Completed 1 job");
}

fn runs_checksum_example(env: &TestEnvironment) {
    let script = get_repository_root().join("examples/checksum/run");
    let output = env.run_command(
        env.build_shell_command(&format!("SHIFTBOSS=shiftboss '{}'", script.display())),
    );
    assert_eq!(output.code, 0, "{}", output.stderr);
    assert!(env.count_jobs("completed") > 50);
    let job = env.get_job(1);
    let path = get_repository_root().join(job["payload"]["path"].as_str().unwrap());
    let checksum = env
        .run_command(env.build_shell_command(&format!("sha256sum < '{}'", path.display())))
        .stdout;
    assert_contains(job["attempts"][0]["output"].as_str().unwrap(), &checksum[..64]);
}

fn writes_working_config_on_init(env: &TestEnvironment) {
    env.assert_command_fails(1, "init", "already exists");
    std::fs::remove_file(env.get_path("shiftboss.toml")).unwrap();
    let instructions = env.run_successfully("init");
    let steps = instructions.lines().filter_map(|line| line.strip_prefix("  shiftboss "));
    assert_contains(
        &steps.map(|step| env.run_successfully(step)).collect::<String>(),
        "Hello, world!",
    );
}

fn runs_one_job_per_worker_with_once(env: &TestEnvironment) {
    env.run_successfully("work --once --workers 3 -- ./test-worker");
    env.dispatch_jobs(10, "act", json!({}));
    env.run_successfully("work --once --workers 3 -- ./test-worker");
    let pids: std::collections::HashSet<_> =
        env.list_starts().iter().map(|entry| entry.pid).collect();
    assert_eq!((pids.len(), env.count_jobs("completed"), env.count_jobs("pending")), (3, 3, 7));
}

fn finishes_running_jobs_after_max_time(env: &TestEnvironment) {
    env.dispatch_jobs(2, "act", json!({ "ms": 3000 }));
    env.run_successfully("work --max-time 2s --grace 0 -- ./test-worker");
    assert_eq!([env.get_outcomes(1), env.get_outcomes(2)], ["completed", ""]);
}

fn exits_0_with_stop_when_empty_despite_failures(env: &TestEnvironment) {
    env.dispatch_job("act", json!({ "permanent": true }));
    assert_contains(&env.run_successfully("work --stop-when-empty -- ./test-worker"), "1 buried");
}

fn exits_3_when_flush_is_interrupted(env: &TestEnvironment) {
    env.dispatch_jobs(2, "act", json!({ "gate": "go" }));
    let mut flush = env.start_cli("flush -- ./test-worker");
    env.wait_for_starts(1);
    flush.send_signal(Signal::SIGINT);
    flush.wait_for_log("stopping");
    env.open_gate("go");
    assert_eq!(flush.wait_for_exit_code(), 3);
    assert_contains(&flush.read_log(), "1 pending");
}

fn defers_unknown_handler_without_counting_attempt(env: &TestEnvironment) {
    let id = env.dispatch_job("newer --max-attempts 1", json!({}));
    env.assert_command_fails(3, "flush -- ./test-worker", "no handler named \"newer\"");
    assert_eq!((env.get_job(id)["status"].as_str(), &*env.get_outcomes(id)), (Some("pending"), ""));
    env.write_config("[handlers.newer]\ncommand = [\"true\"]");
    let mut supervisor = env.start_cli("work");
    env.wait_for_status(id, "completed");
    supervisor.stop_gracefully();
}

fn shows_progress_bar_on_terminal(env: &TestEnvironment) {
    env.dispatch_jobs(10, "act", json!({ "ms": 60 }));
    let size = nix::pty::Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let mut command = env.build_cli_command("flush -- ./test-worker");
    command.env("TERM", "xterm").stdout(terminal.slave.try_clone().unwrap()).stderr(terminal.slave);
    let mut child = command.spawn().unwrap();
    let (mut screen, mut master) = (Vec::new(), File::from(terminal.master));
    wait_until("the summary", || {
        let mut buffer = [0; 4096];
        let byte_count = std::io::Read::read(&mut master, &mut buffer).unwrap();
        screen.extend(&buffer[..byte_count]);
        String::from_utf8_lossy(&screen).contains("Completed 10 jobs")
    });
    assert!(child.wait().unwrap().success());
    assert_contains(&String::from_utf8_lossy(&screen), "/10 ");
}

fn summarizes_high_job_volume_in_json_log(env: &TestEnvironment) {
    env.dispatch_jobs(3000, "act", json!({}));
    let log = env.run_cli("flush --log-format json -- ./test-worker").stderr;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.len() < 200);
    assert!(lines.iter().any(|line| line["job"] == 1 && line["outcome"] == "completed"));
    assert!(lines.iter().any(|line| line["completed"].as_i64() > Some(20)));
}
