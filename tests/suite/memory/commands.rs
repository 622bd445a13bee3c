//! Commands print all data within 64 MiB, from the database and through the server.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use super::fixture::*;
use crate::support::*;

/// Their output and traces alone exceed `BASE_MIB`.
const ATTEMPT_COUNT: usize = 140;

register_tests! {
    ALL_DATABASES => [
        prints_all_attempts_of_one_job if PYTHON,
        lists_jobs_and_log_with_long_errors if PYTHON,
        exports_large_run_with_its_artifacts if PYTHON,
    ],
    SQLITE => [pauses_mcp_calls_while_replies_are_unread, resumes_event_stream_inside_large_batch],
}

/// Returns the flags for direct access and, on SQLite, for access through `api`.
fn list_access_flags(env: &TestEnvironment, api: &ApiServer) -> Vec<String> {
    let remote = format!("--server {} --token {}", api.url, api.token);
    [String::new()].into_iter().chain((env.db == Db::Sqlite).then_some(remote)).collect()
}

fn download_json(api: &ApiServer, path: &str) -> Value {
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let request = agent.get(format!("{}{path}", api.url));
    let response = request.header("authorization", format!("Bearer {}", api.token)).call().unwrap();
    serde_json::from_str(&std::io::read_to_string(response.into_body().into_reader()).unwrap())
        .unwrap()
}

fn run_json(env: &TestEnvironment, arguments: &str) -> Value {
    run_within_base_memory(env, &format!("--json {arguments}")).parse().unwrap()
}

fn get_text_length(value: &Value) -> usize {
    value.as_str().unwrap().len()
}

fn prints_all_attempts_of_one_job(env: &TestEnvironment) {
    env.dispatch_job("consume", json!({ "attempts": [] }));
    run_failing_jobs(env, 1, ATTEMPT_COUNT);
    env.dispatch_job("consume", json!({}));
    let api = env.start_api_server("serve {}");
    let job = download_json(&api, "/v1/jobs/2");
    let attempts = job["attempts"].as_array().unwrap();
    assert!(
        attempts
            .iter()
            .map(|attempt| &attempt["number"])
            .eq(&Vec::from_iter((1..=ATTEMPT_COUNT).map(Value::from)))
    );
    assert!(
        attempts.iter().all(|attempt| get_text_length(&attempt["output"]) == ERROR_TEXT_LENGTH)
    );
    let page = download_json(&api, "/v1/jobs?with_attempts=true");
    assert!(page["items"][1]["attempts"] == job["attempts"]);
    assert_eq!(page["cursor"], "2");
    assert_eq!(download_json(&api, "/v1/jobs/2?paged=true")["attempts"], json!([]));
    for flags in list_access_flags(env, &api) {
        assert!(run_json(env, &format!("inspect 2 {flags}")) == job);
        let jobs = run_json(env, &format!("list --with-attempts {flags}"));
        assert_eq!(get_column(&jobs, "attempt_count"), json!([0, ATTEMPT_COUNT, 1]));
        assert!(jobs[1]["attempts"] == job["attempts"]);
    }
    let text = run_within_base_memory(env, "dlq inspect 2");
    assert_eq!(text.matches("\n\nAttempt ").count(), ATTEMPT_COUNT);
    let text = run_within_base_memory(env, "list --with-attempts");
    assert_eq!(text.matches("- failed").count(), ATTEMPT_COUNT);
    let log = run_within_base_memory(env, "--json log --job 2 --all");
    assert_eq!(log.matches(r#""event":"debug""#).count(), ATTEMPT_COUNT);
    assert_peak_rss(&api.process, BASE_MIB + DEFAULT_BUDGET_MIB);
}

fn lists_jobs_and_log_with_long_errors(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let mut listeners = Vec::from_iter(list_access_flags(env, &api).iter().map(|flags| {
        let listener = env.start_cli(&format!("--json listen {flags}"));
        listener.wait_for_log("Listening");
        listener
    }));
    run_failing_jobs(env, ATTEMPT_COUNT, 1);
    let jobs = run_json(env, "dlq list --all");
    let traces = jobs.as_array().unwrap().iter().map(|job| get_text_length(&job["error"]["trace"]));
    assert_eq!(Vec::from_iter(traces), [ERROR_TEXT_LENGTH; ATTEMPT_COUNT]);
    let identify_entry = |entry: &Value| {
        let length = entry["message"].as_str().map(str::len);
        format!("{} {} {length:?} {}", entry["job"], entry["event"], entry["error"])
    };
    let entries = run_json(env, "log --all");
    let expected = BTreeSet::from_iter(entries.as_array().unwrap().iter().map(identify_entry));
    assert_eq!(expected.len(), 4 * ATTEMPT_COUNT, "started, debug, failed and buried");
    assert!(expected.contains(&format!(r#"1 "debug" Some({ERROR_TEXT_LENGTH}) null"#)));
    for listener in &mut listeners {
        let log = wait_for_value("all entries", || {
            Some(listener.read_log()).filter(|log| log.matches("}\n").count() >= expected.len())
        });
        let lines = log.lines().filter(|line| line.starts_with('{'));
        let mut received = Vec::from_iter(lines.map(|line| identify_entry(&line.parse().unwrap())));
        received.sort();
        assert!(received.iter().eq(&expected), "{received:?}");
        assert_peak_rss(listener, BASE_MIB);
    }
}

fn resumes_event_stream_inside_large_batch(env: &TestEnvironment) {
    const JOB_COUNT: i64 = 2500;
    let api = env.start_api_server("serve {}");
    // Returns the job ids of the first batch after `last_id` that has any, and that batch's id.
    let read_batch = |last_id: &str| {
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        let request = agent.get(format!("{}/v1/events", api.url)).header("last-event-id", last_id);
        let response = request.header("authorization", format!("Bearer {}", api.token)).call();
        let mut job_ids = Vec::new();
        for line in BufReader::new(response.unwrap().into_body().into_reader()).lines() {
            match line.unwrap().split_once(": ") {
                Some(("data", json)) => {
                    job_ids.extend(json.parse::<Value>().unwrap()["job"].as_i64())
                }
                Some(("id", id)) if !job_ids.is_empty() => return (job_ids, id.to_owned()),
                _ => {}
            }
        }
        panic!("the stream ended");
    };
    env.connect_sql().run_sql(&format!(
        "INSERT INTO shiftboss_events (writer, at, attempt, event, queue, handler, jobs)
         VALUES (0, 0, 0, 'deleted', 'default', 'h', '1-{JOB_COUNT}')"
    ));
    let (mut received_ids, mut last_id) = (Vec::new(), json!(vec![0; 16]).to_string());
    while received_ids.len() < JOB_COUNT as usize {
        let (job_ids, id) = read_batch(&last_id);
        assert!(job_ids.len() <= 1000, "a batch has {} entries", job_ids.len());
        received_ids.extend(job_ids);
        last_id = id;
    }
    assert!(received_ids.into_iter().eq(1..=JOB_COUNT));
}

fn exports_large_run_with_its_artifacts(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'"; 10]);
    let id = env.start_workflow("w", json!({}));
    env.flush_and_get_run(0, id);
    env.write_file("artifact.txt", "text");
    for index in 0..10 {
        env.run_successfully(&format!("workflow artifact {id} a{index} --put artifact.txt"));
    }
    let text = format_json_expression(env, 4_000_000);
    env.connect_sql().run_sql(&format!(
        "UPDATE shiftboss_artifacts SET bytes = 4000000, content = {text};
         UPDATE shiftboss_timeline SET data = concat('{{\"text\":', {text}, '}}')
         WHERE event = 'step_completed'"
    ));
    let api = env.start_api_server("serve {}");
    let artifacts = download_json(&api, &format!("/v1/workflows/{id}/artifacts?with_content=true"));
    let lengths =
        artifacts.as_array().unwrap().iter().map(|item| get_text_length(&item["content"]));
    assert_eq!(Vec::from_iter(lengths), [4_000_000; 10]);
    assert!(run_json(env, &format!("workflow artifacts {id} --with-content")) == artifacts);
    let text = run_within_base_memory(env, &format!("workflow artifacts {id} --with-content"));
    assert_eq!(text.lines().count(), 10);
    for flags in list_access_flags(env, &api) {
        run_within_base_memory(env, &format!("workflow export {id} --output run.json {flags}"));
        let export: Value = env.read_file("run.json").parse().unwrap();
        assert!(export["artifacts"] == artifacts);
        let states =
            export["events"].as_array().unwrap().iter().map(|entry| &entry["data"]["text"]);
        assert_eq!(states.filter(|text| text.is_string()).count(), 10);
        assert_eq!(export["jobs"].as_array().unwrap().len(), 10);
    }
    assert_peak_rss(&api.process, BASE_MIB + DEFAULT_BUDGET_MIB);
}

fn pauses_mcp_calls_while_replies_are_unread(env: &TestEnvironment) {
    const CALL_COUNT: usize = 40;
    const PAYLOAD_LENGTH: usize = 2 << 20;
    env.dispatch_job("consume", json!("x".repeat(PAYLOAD_LENGTH)));
    let mut command = env.build_cli_command("mcp start");
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut server = ChildProcess { child, log_path: env.get_path("mcp.log") };
    let client = json!({ "name": "test", "version": "1" });
    let params =
        json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
    let handshake = [
        json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params }),
        json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }),
    ];
    let params = json!({ "name": "inspect", "arguments": { "id": 1 } });
    let calls = (1..=CALL_COUNT)
        .map(|id| json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params }));
    for message in handshake.into_iter().chain(calls) {
        writeln!(server.child.stdin.as_mut().unwrap(), "{message}").unwrap();
    }
    assert_holds_for(Duration::from_secs(5), "the peak RSS is within the limit", || {
        get_peak_rss_mib(server.get_pid()) <= BASE_MIB
    });
    let replies = BufReader::new(server.child.stdout.take().unwrap()).lines();
    let lengths = replies.skip(1).take(CALL_COUNT).map(|line| line.unwrap().len());
    assert_eq!(lengths.filter(|length| *length > PAYLOAD_LENGTH).count(), CALL_COUNT);
    assert_peak_rss(&server, BASE_MIB);
}
