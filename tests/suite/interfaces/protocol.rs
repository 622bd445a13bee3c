//! Workers that implement the protocol directly, including invalid implementations.

use std::process::Stdio;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [reassigns_prefetched_jobs_behind_long_job],
    SQLITE => [
        runs_python_example,
        treats_stdout_messages_as_output,
        keeps_job_pending_on_boot_timeout,
        counts_no_attempt_on_protocol_violation,
        buries_job_with_oversized_response,
        runs_jobs_concurrently_in_worker_slots,
        continues_when_log_reader_stalls,
    ],
}

const READY: &str = r#"echo '{"type":"ready","protocol":1}' >&4"#;

fn reassigns_prefetched_jobs_behind_long_job(env: &TestEnvironment) {
    let mut supervisors = [env.start_supervisor(""), env.start_supervisor("")];
    let short_jobs = "{}\n".repeat(1500);
    env.write_file("jobs.jsonl", format!("{short_jobs}{{\"gate\":\"go\"}}\n{}", "{}\n".repeat(20)));
    env.run_successfully("dispatch act --from jobs.jsonl");
    env.wait_for_job_count("completed", 1520);
    env.open_gate("go");
    env.wait_for_job_count("completed", 1521);
    assert_eq!(env.list_starts().len(), 1521);
    supervisors.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn runs_python_example(env: &TestEnvironment) {
    env.write_file("text", "three little words");
    env.dispatch_job("count_words", json!({ "path": "text" }));
    env.dispatch_job("count_words --max-attempts 1", json!({ "path": "nowhere" }));
    let example = get_repository_root().join("examples/protocol/worker.py");
    env.assert_exit_code(3, &format!("flush -- python3 '{}'", example.display()));
    assert_eq!(env.get_job(1)["result"], 3);
    assert_eq!(env.get_job(2)["error"]["type"], "FileNotFoundError");
}

fn treats_stdout_messages_as_output(env: &TestEnvironment) {
    env.write_script("verbose", "echo booting; printf 'no line end'; exec ./test-worker");
    let forged = r#"{"type":"fail","seq":1}"#;
    let line = format!("echo '{forged}'; printf partial >&2; cat; echo '{forged}' >&4 || true");
    let id = env.dispatch_job("act", json!({ "shell": line }));
    assert_contains(&env.run_cli("flush -- ./verbose").stderr, "booting");
    assert_eq!(env.get_outcomes(id), "completed");
    let job = env.get_job(id);
    assert_contains(job["attempts"][0]["output"].as_str().unwrap(), &format!("{forged}\npartial"));
}

fn keeps_job_pending_on_boot_timeout(env: &TestEnvironment) {
    env.write_config("[pools.a]\nworker = ['sleep', '600']\nboot_timeout = '100ms'");
    env.dispatch_job("act", json!({}));
    env.assert_command_fails(1, "flush", "boot_timeout");
    assert_eq!((env.count_jobs("pending"), &*env.get_outcomes(1)), (1, ""));
}

fn counts_no_attempt_on_protocol_violation(env: &TestEnvironment) {
    let id = env.dispatch_job("act --max-attempts 1", json!({}));
    for (script, expected_error) in [
        ("echo hello >&4".into(), "\"hello\""),
        (READY.replace(":1", ":2"), "protocol 2"),
        (format!("{READY}; read job <&3; echo '{{\"type\":\"done\"}}' >&4"), "no `seq`"),
    ] {
        env.write_script("broken", &format!("{script}; exec sleep 600"));
        env.assert_command_fails(1, "flush -- ./broken", expected_error);
    }
    env.assert_command_fails(1, "flush --concurrency 4 -- ./test-worker", "slots");
    assert_eq!(env.get_job(id)["attempts_spent"], 0);
    let mut supervisor = env.start_supervisor("");
    env.wait_for_status(id, "completed");
    supervisor.stop_gracefully();
}

fn buries_job_with_oversized_response(env: &TestEnvironment) {
    let response = r#"printf '{"type":"done","seq":%s,"result":"' $seq; head -c $size /dev/zero | tr '\0' a; echo '"}'"#;
    env.write_script("w", &format!("{READY}; seq=1; for size in 80000000 1; do read job <&3; ({response}) >&4; seq=2; done; read end <&3"));
    env.dispatch_jobs(2, "h", json!({}));
    env.assert_exit_code(3, "flush --workers 1 -- ./w");
    assert_contains(env.get_job(1)["error"]["message"].as_str().unwrap(), "limit of 32 MiB");
    assert_eq!(json!([env.get_outcomes(1), env.get_job(2)["result"]]), json!(["failed", "a"]));
}

fn runs_jobs_concurrently_in_worker_slots(env: &TestEnvironment) {
    // The worker responds in reverse order once it has three jobs, and fails a job on `cancel`.
    env.write_file(
        "slots.py",
        r#"
import json, os
def send_message(**message): os.write(4, json.dumps(message).encode() + b"\n")
send_message(type="ready", protocol=1, slots=8)
pending = []
for message in map(json.loads, open(3)):
    if message["type"] == "cancel":
        send_message(type="fail", seq=message["seq"])
    elif message["handler"] == "grouped":
        pending.append(message["seq"])
        while len(pending) == 3:
            [send_message(type="done", seq=pending.pop(), result=os.getpid()) for _ in range(3)]
"#,
    );
    let timeout_id = env.dispatch_job("stuck --timeout 300ms --max-attempts 1", json!({}));
    env.dispatch_jobs(6, "grouped", json!({}));
    env.assert_exit_code(3, "flush --concurrency 3 -- python3 slots.py");
    assert_eq!(env.get_outcomes(timeout_id), "timeout");
    assert_eq!(env.count_jobs("completed"), 6);
    assert_eq!(
        env.get_job(2)["result"],
        env.get_job(7)["result"],
        "the timeout must not kill the worker"
    );
}

fn continues_when_log_reader_stalls(env: &TestEnvironment) {
    env.write_config("lease = '1s'");
    env.dispatch_jobs(20, "act", json!({ "shell": "yes $(seq 200) | head -n 3000" }));
    let mut command = env.build_cli_command("work -- ./test-worker");
    let child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut supervisor = ChildProcess { child, log_path: env.get_path("none") };
    env.wait_for_job_count("completed", 20);
    let get_heartbeat_time = || env.run_json("instances")[0]["heartbeat_at"].take();
    let previous_time = get_heartbeat_time();
    wait_until("another heartbeat", || get_heartbeat_time() != previous_time);
    assert!(get_peak_rss_mib(supervisor.get_pid()) < 100);
    supervisor.stop_gracefully();
}
