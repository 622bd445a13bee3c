//! Behaviour specific to the Node library. The fixtures are in `tests/libraries/node`.

use nix::sys::signal::Signal;
use shiftboss_shared::model::Span;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [returns_receipts_with_every_driver_configuration if NODE],
    SQLITE => [
        runs_wrapped_async_handlers_concurrently if NODE,
        starts_with_concurrency_and_no_async_function if NODE,
        runs_pipelined_jobs_once_after_promise_result if NODE,
        assigns_no_job_behind_blocking_job if NODE,
        isolates_async_jobs_from_blocking_job if NODE,
        isolates_uncaught_error_of_finished_job if NODE,
        records_unhandled_rejection_with_running_attempt if NODE,
        fails_only_owning_job_on_callback_exception if NODE,
        replaces_worker_after_exception_outside_jobs if NODE,
        restores_listeners_and_working_directory if NODE,
        stores_only_error_name_message_stack_and_causes if NODE,
        completes_job_with_unencodable_result if NODE,
        interprets_follow_up_time_in_worker_zone if NODE,
        validates_and_converts_options if NODE,
    ],
}

fn get_fixture_command(file: &str) -> String {
    format!("node '{}'", get_repository_root().join("tests/libraries/node").join(file).display())
}

fn install_worker(env: &TestEnvironment) {
    env.write_config("[defaults]\nmax_attempts = 1");
    env.write_script("worker", &format!("exec {} \"$@\"", get_fixture_command("worker.mjs")));
}

#[track_caller]
fn wait_for_start(env: &TestEnvironment, id: i64) {
    wait_until(&format!("job {id} to start"), || env.get_path(&format!("started-{id}")).exists());
}

fn assert_runs_concurrently(env: &TestEnvironment, flags: &str) {
    install_worker(env);
    for handler in ["arrow", "bound", "thenable"] {
        env.dispatch_jobs(6, handler, json!({}));
    }
    let mut supervisor = env.start_cli(&format!("work --workers 1 {flags} -- ./worker"));
    (1..=18).for_each(|id| wait_for_start(env, id));
    env.run_successfully("cancel 1");
    env.wait_for_status(1, "cancelled");
    env.write_file("gate", "");
    env.wait_for_job_count("completed", 17);
    assert_eq!(env.connect_sql().query_integer("SELECT count(*) FROM shiftboss_attempts"), 18);
    supervisor.stop_gracefully();
}

fn runs_wrapped_async_handlers_concurrently(env: &TestEnvironment) {
    assert_runs_concurrently(env, "");
}

fn starts_with_concurrency_and_no_async_function(env: &TestEnvironment) {
    assert_runs_concurrently(env, "--concurrency 20");
}

fn runs_pipelined_jobs_once_after_promise_result(env: &TestEnvironment) {
    install_worker(env);
    env.dispatch_jobs(500, "noop", json!({}));
    let gated_id = env.dispatch_job("arrow", json!({}));
    env.dispatch_jobs(100, "noop", json!({}));
    let mut supervisor = env.start_cli("work --workers 1 -- ./worker");
    env.wait_for_job_count("completed", 600);
    env.write_file("gate", "");
    env.wait_for_status(gated_id, "completed");
    assert_eq!(env.connect_sql().query_integer("SELECT count(*) FROM shiftboss_attempts"), 601);
    supervisor.stop_gracefully();
}

fn assigns_no_job_behind_blocking_job(env: &TestEnvironment) {
    install_worker(env);
    env.dispatch_jobs(2, "blocking", json!({}));
    let mut supervisors = [1, 2].map(|id| {
        let supervisor = env.start_cli("work --workers 1 -- ./worker mixed");
        wait_for_start(env, id);
        supervisor
    });
    env.write_file("gate", "");
    env.wait_for_job_count("completed", 2);
    supervisors.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn isolates_async_jobs_from_blocking_job(env: &TestEnvironment) {
    install_worker(env);
    let _blocked = env.start_cli("work --workers 1 -- ./worker mixed");
    let concurrent_id = env.dispatch_job("arrow --timeout 5s", json!({}));
    wait_for_start(env, concurrent_id);
    wait_for_start(env, env.dispatch_job("blocking", json!({})));
    let later = env.dispatch_job("arrow", json!({}));
    assert_holds_for(Duration::from_secs(6), "the blocked worker is sent no job", || {
        env.get_job(later)["status"] == "pending"
    });
    env.write_file("gate", "");
    env.wait_for_job_count("completed", 3);
    assert_eq!(env.get_outcomes(concurrent_id), "completed");
}

fn isolates_uncaught_error_of_finished_job(env: &TestEnvironment) {
    install_worker(env);
    let cases = [
        ("rejection", "an unhandled rejection: Error: late rejection"),
        ("timer", "an uncaught exception: Error: late exception"),
        ("exit", "an uncaught exception: Error: process.exit(3) was refused"),
    ];
    let stray_ids = cases.map(|(kind, _)| env.dispatch_job("stray", json!(kind)));
    let mut supervisor = env.start_cli("work --workers 1 -- ./worker");
    env.wait_for_job_count("completed", 3);
    let unrelated_id = env.dispatch_job("arrow", json!({}));
    wait_for_start(env, unrelated_id);
    env.write_file("trigger", "");
    for (id, (_, error)) in stray_ids.into_iter().zip(cases) {
        supervisor.wait_for_log(&format!("job {id} (stray) finished, and then caused {error}"));
    }
    env.write_file("gate", "");
    env.wait_for_status(unrelated_id, "completed");
    assert_eq!(env.get_outcomes(unrelated_id), "completed");
    assert_eq!(env.get_job(unrelated_id)["attempts"][0]["output"], Value::Null);
    assert!(!supervisor.read_log().contains("s3cret"));
    supervisor.stop_gracefully();
}

fn records_unhandled_rejection_with_running_attempt(env: &TestEnvironment) {
    install_worker(env);
    let id = env.dispatch_job("floating", json!({}));
    env.run_successfully("flush -- ./worker");
    let job = env.get_job(id);
    assert_eq!(job["result"], id);
    assert_contains(job["attempts"][0]["output"].as_str().unwrap(), "late rejection");
}

fn fails_only_owning_job_on_callback_exception(env: &TestEnvironment) {
    install_worker(env);
    let unrelated_id = env.dispatch_job("arrow", json!({}));
    let mut supervisor = env.start_cli("work --workers 1 -- ./worker");
    wait_for_start(env, unrelated_id);
    let aborted_id = env.dispatch_job("throwing_callback", json!({ "usesSignal": true }));
    assert_eq!(env.wait_for_status(aborted_id, "buried")["error"]["message"], "late exception");
    env.write_file("gate", "");
    env.wait_for_status(unrelated_id, "completed");
    assert_eq!(
        [env.get_outcomes(aborted_id), env.get_outcomes(unrelated_id)],
        ["failed", "completed"]
    );

    // This job's promise never settles, so only a worker exit stops it.
    let stuck_id = env.dispatch_job("throwing_callback", json!({}));
    let attempt = env.wait_for_status(stuck_id, "buried")["attempts"][0].take();
    assert_eq!(attempt["outcome"], "crashed");
    assert_contains(attempt["output"].as_str().unwrap(), "late exception");
    supervisor.stop_gracefully();
}

fn replaces_worker_after_exception_outside_jobs(env: &TestEnvironment) {
    install_worker(env);
    let mut supervisor = env.start_cli("work --workers 1 -- ./worker");
    let get_worker_pid = || {
        let id = env.dispatch_job("use_connection", json!({}));
        env.wait_for_status(id, "completed")["result"].as_i64().unwrap() as i32
    };
    let first_pid = get_worker_pid();
    let unrelated_id = env.dispatch_job("arrow", json!({}));
    wait_for_start(env, unrelated_id);
    send_signal(first_pid, Signal::SIGUSR2);
    supervisor.wait_for_log("outside any job caused an uncaught exception: Error: connection lost");
    env.write_file("gate", "");
    env.wait_for_status(unrelated_id, "completed");
    assert_eq!(env.get_outcomes(unrelated_id), "completed");
    assert_ne!(get_worker_pid(), first_pid);
    supervisor.stop_gracefully();
}

fn restores_listeners_and_working_directory(env: &TestEnvironment) {
    install_worker(env);
    let [before_id, _, after_id] = ["read_state", "leave_state", "read_state"]
        .map(|handler| env.dispatch_job(handler, json!({})));
    env.run_successfully("flush --workers 1 -- ./worker");
    assert_eq!(env.get_job(before_id)["result"], json!([0, 1, true, null]));
    assert_eq!(env.get_job(after_id)["result"], json!([0, 1, true, null]));
}

fn stores_only_error_name_message_stack_and_causes(env: &TestEnvironment) {
    install_worker(env);
    let cases = [
        ("error", "caused by: Error: socket closed"),
        ("aggregate", "caused by: Error: second"),
        ("object", "plain object"),
        ("response", "failed"),
        ("circular", "worker.mjs"),
        ("getter", r#""type":"Error""#),
        ("null", r#""message":"null""#),
        ("snooze", "`delay` must be a duration"),
        ("retry", "`delay` must be a duration"),
    ];
    let ids = cases.map(|(kind, _)| env.dispatch_job("throw", json!(kind)));
    let generator_id = env.dispatch_job("generator", json!({}));
    env.assert_exit_code(3, "flush -- ./worker");
    for (id, (kind, expected)) in ids.into_iter().zip(cases) {
        let job = env.get_job(id);
        assert!(!job.to_string().contains("s3cret"), "{job}");
        assert_eq!(env.get_outcomes(id), "failed", "{kind}");
        assert_contains(&job["error"].to_string(), expected);
    }
    assert_contains(&env.get_job(generator_id)["error"].to_string(), "returned a generator");
}

fn completes_job_with_unencodable_result(env: &TestEnvironment) {
    install_worker(env);
    let cases = [
        ("circular", "circular"),
        ("function", "type function"),
        ("promise", "type Promise"),
        ("oversized", "8 MiB"),
    ];
    let ids = cases.map(|(kind, _)| env.dispatch_job("return", json!(kind)));
    let common_id = env.dispatch_job("return", json!("common"));
    env.run_successfully("flush -- ./worker");
    assert_eq!(env.count_jobs("completed"), 10, "each job has one follow-up");
    for (id, (_, cause)) in ids.into_iter().zip(cases) {
        let error = env.get_job(id)["attempts"][0]["error"].take();
        assert_eq!(error["type"], "invalid_result");
        assert_contains(error["message"].as_str().unwrap(), cause);
    }
    assert_contains(
        &env.run_successfully(&format!("inspect {common_id} --json")),
        r#""result":{"map":{"a":[18446744073709551616]},"date":"1970-01-01T00:00:00.000Z"}"#,
    );
}

fn interprets_follow_up_time_in_worker_zone(env: &TestEnvironment) {
    install_worker(env);
    let options = json!({ "at": "2999-01-02", "delay": 0, "expires": "2999-01-03 09:00:00" });
    let id = env.dispatch_job("schedule", options);
    env.run_successfully("flush -- env TZ=Asia/Tokyo ./worker");
    let follow_up = env.get_job(id + 1);
    assert_eq!(follow_up["due_at"], "2999-01-01T15:00:00.000000Z");
    assert_eq!(follow_up["expires_at"], "2999-01-03T00:00:00.000000Z");
}

fn validates_and_converts_options(env: &TestEnvironment) {
    let texts = "90| 0.5 |.5|1e3|+5|500ms|1h30m|1h 30m|1 hour, 30 minutes|30 minutes|1.5h|1,5h|7d|\
        1 week|2wks 3days|10 mins|5 secs|250us|3ns|1m30.5s|01:30:00|2d 01:02:03.5|PT1H30M|P2W|pt0.5s|\
        +1h|0s||-1|-5s|soon|nan|inf|1e300|0x10|2 months|1y|P1M|5 s ago|10 mins later|30m1h|1h1h|1.5d|\
        1.5h30m|1H|h|1h30|1h,30m|1h,|1:30|36501d|2030-01-01";
    let parse_seconds = |text: &str| text.parse().ok().map(|Span(length)| length.as_secs_f64());
    let durations = Vec::from_iter(texts.split('|').map(|text| (text, parse_seconds(text))));
    env.write_file("durations.json", json!(durations).to_string());
    let command = format!("TZ=Asia/Tokyo {}", get_fixture_command("options.test.mjs"));
    let output = env.run_command(env.build_shell_command(&command));
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
}

fn returns_receipts_with_every_driver_configuration(env: &TestEnvironment) {
    install_worker(env);
    env.run_successfully("migrate");
    let command = format!("{} \"$SHIFTBOSS_DATABASE\"", get_fixture_command("producer.mjs"));
    let output = env.run_command(env.build_shell_command(&command));
    assert_eq!(output.code, 0, "{}", output.stderr);
    let payloads: serde_json::Map<_, _> = serde_json::from_str(&output.stdout).unwrap();
    env.run_successfully("flush -- ./worker");
    assert_eq!(env.count_jobs("completed"), payloads.len() as i64);
    assert!(payloads.len() >= 6);
    for (receipt, payload) in payloads {
        assert_eq!(env.run_json(&format!("inspect {receipt}"))["payload"], payload);
    }
}
