//! The HTTP API, its limits, Prometheus metrics, MCP and the dashboard. `access` tests
//! authorization, and the tests in `OPERATOR_MODULES` also run through the API.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;

use crate::support::*;

const TOOLS: Prerequisite = Prerequisite::from_package(
    "mcp and schemathesis",
    "target/python/bin/python -c 'import mcp, schemathesis'",
);
const PROMTOOL: Prerequisite =
    Prerequisite::from_package("promtool", "test -x target/prometheus/usr/bin/promtool");

register_tests! {
    ALL_DATABASES => [
        group_commits_concurrent_jobs_and_fails_them_separately,
        stores_own_fields_for_concurrent_fast_path_jobs,
        passes_promtool_checks if PROMTOOL,
    ],
    POSTGRES => [
        returns_no_server_error_under_schemathesis if TOOLS,
        reports_database_state_in_readiness,
    ],
    SQLITE => [
        prints_same_output_with_and_without_server,
        rejects_invalid_requests_with_cause,
        disconnects_slow_client,
        serves_small_requests_despite_stalled_uploads,
        resumes_event_stream_after_server_restart,
        shortens_page_with_large_attempts,
        serves_api_from_supervisor,
        serves_tools_to_official_mcp_client if TOOLS,
        renders_dashboard_in_browser if BROWSER,
    ],
}

#[track_caller]
fn run_tool(env: &TestEnvironment, line: &str) {
    let mut command = env.build_shell_command(line);
    command.env("ROOT", get_repository_root()).env("HOME", env.get_directory());
    let output = env.run_without_timeout(command);
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
}

/// Runs `call` 200 times on 8 threads, and collects the results.
fn run_concurrent_calls(call: impl Fn(usize) -> Option<String> + Copy + Send) -> BTreeSet<String> {
    std::thread::scope(|scope| {
        let clients = [0, 1, 2, 3, 4, 5, 6, 7].map(|thread_index| {
            scope.spawn(move || Vec::from_iter((thread_index..200).step_by(8).filter_map(call)))
        });
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}

fn stores_own_fields_for_concurrent_fast_path_jobs(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let responses = run_concurrent_calls(|index| {
        let (queue, priority) = (format!("q{}", index % 3), index % 7);
        let mut job =
            json!({ "handler": "echo", "queue": queue, "priority": priority, "payload": index });
        if index % 5 == 0 {
            job["max_attempts"] = json!(9);
        }
        let id =
            api.call_as_admin("POST /v1/jobs", &job.to_string()).parse_json()["id"].as_i64()?;
        Some(format!(
            "{id}|{index}|{queue}|{priority}|{}",
            if index % 5 == 0 { "own" } else { "none" }
        ))
    });
    let stored = env.connect_sql().run_sql(
        "SELECT concat(id, ''), payload, queue, concat(priority, ''),
                CASE WHEN settings IS NULL THEN 'none' ELSE 'own' END FROM shiftboss_jobs",
    );
    assert_eq!((responses, env.count_jobs("pending")), (BTreeSet::from_iter(stored), 200));
    assert_eq!(env.run_json("list --handler echo --queue q1 --all").as_array().unwrap().len(), 67);
    assert_contains(
        &env.run_successfully("flush --queue q0,q1,q2 -- ./test-worker"),
        "Completed 200 jobs",
    );
}

fn group_commits_concurrent_jobs_and_fails_them_separately(env: &TestEnvironment) {
    let mut api = env.start_api_server("serve {}");
    env.run_successfully("pause closed --mode all");
    let post_job = |index: usize| {
        let (queue, key) = (if index.is_multiple_of(5) { "closed" } else { "open" }, index % 100);
        let job = json!({ "handler": "h", "queue": queue, "idempotency_key": key.to_string(), "payload": key });
        let reply = api.call_as_admin("POST /v1/jobs", &job.to_string());
        assert_eq!(reply.status, if queue == "closed" { 409 } else { 201 }, "{}", reply.text);
        Some(format!("{}|{key}", reply.parse_json()["id"].as_i64()?))
    };
    let responses = run_concurrent_calls(post_job);
    api.process.kill_process();
    assert_eq!(responses.len(), 80);
    assert_eq!(
        responses,
        env.connect_sql()
            .run_sql("SELECT concat(id, '|', payload) FROM shiftboss_jobs")
            .into_iter()
            .collect()
    );
    assert!(
        env.connect_sql().query_integer("SELECT count(DISTINCT created_at) FROM shiftboss_jobs")
            < 80
    );
}

fn prints_same_output_with_and_without_server(env: &TestEnvironment) {
    env.define_workflow("w", "", &["run = 'a'", "wait_for = 'x'"]);
    env.run_successfully(r#"dispatch echo --payload '{"z":1.0,"a":123456789012345678901234567890}' --key k --backoff 1,2"#);
    env.dispatch_job("act", json!({ "permanent": true, "shell": "echo é" }));
    env.flush_and_get_run(3, env.start_workflow("w", json!({ "n": 1 })));
    env.run_successfully("schedule add echo --cron @yearly --payload '[1.0]'");
    env.run_successfully("workflow artifact 1 k --put state.json");
    env.connect_sql().run_sql(
        "INSERT INTO shiftboss_inbox (handler, payload, queue) VALUES ('h', '[1.0]', 'later')",
    );
    let api = env.start_api_server("serve {} --base-path /under/here");
    let remote = format!("--server {}/ --token {}", api.url, api.token);
    let commands = "status --queue default; list --with-attempts; list --limit 1 --cursor 3; inspect 1; inspect 2;
        inspect i1; dlq; dlq list --from 1h; log; log --workflow 1; metrics; audit; schedule list; token list;
        workflow list; workflow status 1; workflow timeline 1; workflow artifacts 1 --with-content; workflow export 1";
    for command in commands.split(';').map(str::trim) {
        for format in ["table", "json"] {
            let [direct, via_server] = ["", &remote].map(|server_flags| {
                env.run_successfully(&format!("{command} --format {format} {server_flags}"))
            });
            assert_eq!(direct, via_server, "{command}");
        }
    }
    for command in ["work", "flush", "migrate", "doctor", "discover", "schedule run", "serve"] {
        env.assert_command_fails(
            2,
            &format!("{remote} {command}"),
            "does not work through --server",
        );
    }
    env.assert_command_fails(2, &format!("status --server {}", api.url), "needs --token");
    env.assert_command_fails(
        1,
        &format!("status --server {} --token wrong", api.url),
        "token is not known",
    );
    env.assert_command_fails(
        1,
        &format!("status --server http://127.0.0.1:{} --token t", find_free_port()),
        "no response from",
    );
}

fn rejects_invalid_requests_with_cause(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let cases = [
        ("POST /v1/jobs", "{", 400, "must be a JSON object"),
        ("POST /v1/jobs", "{}", 400, "missing field `handler`"),
        (
            "POST /v1/jobs",
            r#"{"handler":"h","delay":"soon"}"#,
            400,
            "`delay`: \"soon\" is not a duration",
        ),
        (
            "POST /v1/jobs/bulk",
            r#"{"jobs":[{"handler":"h"},{"handler":"h","paylod":1}]}"#,
            400,
            "job 1: there is no field \"paylod\"",
        ),
        ("POST /v1/dlq/purge", r#"{"all":true,"qeue":"q"}"#, 400, "no field \"qeue\""),
        (
            "POST /v1/schedules",
            r#"{"every":9,"job":{"handler":"h","paylod":1}}"#,
            400,
            "no field \"paylod\"",
        ),
        ("GET /v1/jobs?limit=1001", "", 400, "from 1 to 1000"),
        ("GET /v1/jobs?queue=a&queue=b", "", 400, "given twice"),
        (
            "POST /v1/dlq/purge",
            r#"{"all":true,"dry_run":true,"dry_run":false}"#,
            400,
            "given twice",
        ),
        ("GET /v1/throughput?minutes=181", "", 400, "1 to 180"),
        ("GET /v1/jobs/7", "", 404, "there is no job 7"),
        ("GET /v1/nothing", "", 404, "openapi.json"),
        ("PUT /v1/jobs", "", 405, "GET"),
    ];
    for (request, body, status, expected_detail) in cases {
        let reply = api.call_as_admin(request, body);
        assert_eq!(
            (reply.status, &reply.parse_json()["status"]),
            (status, &json!(status)),
            "{request} {body}"
        );
        assert_contains(reply.parse_json()["detail"].as_str().unwrap(), expected_detail);
    }
    assert_eq!(env.run_json("status")["queues"], json!([]));
    let head = format!(
        "POST /v1/jobs HTTP/1.1\r\nauthorization: Bearer {}\r\ncontent-length: 99000000\r\n\r\n",
        api.token
    );
    assert_contains(&send_raw_request(&api, &head), "413 Payload Too Large");
}

/// Sends `request`, and returns everything received until the server closes the connection.
fn send_raw_request(api: &ApiServer, request: &str) -> String {
    let (mut socket, mut text) =
        (TcpStream::connect(&api.url["http://".len()..]).unwrap(), String::new());
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.write_all(request.as_bytes()).and_then(|()| socket.read_to_string(&mut text)).unwrap();
    text
}

fn disconnects_slow_client(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    assert!(!send_raw_request(&api, "GET /healthz HTTP/1.1\r\nhost: ").contains("200"));
    assert_eq!(api.send_request("GET /healthz", &[], "").text, "ok\n");
}

fn serves_small_requests_despite_stalled_uploads(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let stalled = [(); 5].map(|()| {
        let mut socket = TcpStream::connect(&api.url["http://".len()..]).unwrap();
        let head = format!("authorization: Bearer {}\r\ncontent-length: 33554432", api.token);
        write!(socket, "POST /v1/jobs HTTP/1.1\r\n{head}\r\n\r\n{}", " ".repeat(70_000)).unwrap();
        socket
    });
    assert_holds_for(Duration::from_millis(300), "jobs are accepted", || {
        api.call_as_admin("POST /v1/jobs", r#"{"handler":"h"}"#).status == 201
    });
    stalled.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    assert!(
        stalled.iter().all(|socket| socket.peek(&mut [0]).is_err()),
        "the stalled uploads timed out"
    );
}

fn resumes_event_stream_after_server_restart(env: &TestEnvironment) {
    let mut api = env.start_api_server("serve {}");
    let listener = env.start_cli(&format!("listen --server {} --token {}", api.url, api.token));
    listener.wait_for_log("Listening");
    env.run_successfully(&format!("bury {}", env.dispatch_job("h", json!({}))));
    listener.wait_for_log("job 1");
    api.process.kill_process();
    env.run_successfully(&format!("bury {}", env.dispatch_job("h", json!({}))));
    let _server = env.start_cli(&format!("serve --port {}", api.url.rsplit(':').next().unwrap()));
    listener.wait_for_log("job 2");
    assert_eq!(listener.read_log().matches("job 1").count(), 1);
}

fn shortens_page_with_large_attempts(env: &TestEnvironment) {
    env.dispatch_jobs(10, "echo", json!({}));
    env.run_successfully("flush -- ./test-worker");
    env.connect_sql().run_sql("UPDATE shiftboss_attempts SET output = hex(zeroblob(600000))");
    let page = env
        .start_api_server("serve {}")
        .call_as_admin("GET /v1/jobs?with_attempts=true", "")
        .parse_json();
    assert_eq!(get_column(&page["items"], "id"), json!([10, 9, 8, 7]));
    assert_eq!(
        get_column(&env.run_json("list --with-attempts"), "id"),
        json!([10, 9, 8, 7, 6, 5, 4, 3, 2, 1])
    );
}

fn reports_database_state_in_readiness(env: &TestEnvironment) {
    let mut server = env.start_dedicated_server(&[]);
    let api = env.start_api_server("serve {}");
    let get_probe_statuses =
        || ["GET /healthz", "GET /readyz"].map(|probe| api.send_request(probe, &[], "").status);
    let post_job = || api.call_as_admin("POST /v1/jobs", r#"{"handler":"h"}"#).status;
    assert_eq!((get_probe_statuses(), post_job()), ([200, 200], 201));
    server.kill_process();
    assert_eq!((get_probe_statuses(), post_job()), ([200, 503], 503));
    server.start_process();
    assert_eq!((get_probe_statuses(), post_job(), env.count_jobs("pending")), ([200, 200], 201, 2));
}

fn serves_api_from_supervisor(env: &TestEnvironment) {
    env.write_file(
        "env",
        "SHIFTBOSS_ROOT_USER=root\nSHIFTBOSS_ROOT_PASSWORD=s3cret\nSHIFTBOSS_TOKEN=s3cret",
    );
    env.write_config("env_file = 'env'\n[handlers.env]\ncommand = ['env']\nqueue = 'routed'");
    let mut api = env.start_api_server("work --serve {}");
    let listener = env.start_cli(&format!("listen --server {} --token {}", api.url, api.token));
    listener.wait_for_log("Listening");
    assert_eq!(api.call_as_admin("POST /v1/jobs", r#"{"handler":"env"}"#).parse_json()["id"], 1);
    listener.wait_for_log("completed  job 1");
    let job = api.call_as_admin("GET /v1/jobs/1", "");
    assert!(job.text.contains("SHIFTBOSS_QUEUE=routed") && !job.text.contains("s3cret"));
    assert_eq!(
        api.call_as_admin("POST /v1/instances/reload", r#"{"all":true}"#).parse_json()[0]["error"],
        json!(null)
    );
    api.process.stop_gracefully();
    listener.wait_for_log("Will catch up");
}

fn passes_promtool_checks(env: &TestEnvironment) {
    env.dispatch_job(r#"act --queue 'a"\b' --delay 1h"#, json!({}));
    env.dispatch_job("act --max-attempts 1", json!({ "signal": "SIGKILL" }));
    env.dispatch_jobs(3, "act", json!({ "ms": 30 }));
    let api = env.start_api_server("work --serve {} -- ./test-worker");
    let expected = [
        r#"shiftboss_jobs{queue="a\"\\b",status="delayed"} 1"#,
        r#"shiftboss_jobs{queue="default",status="buried"} 1"#,
        r#"shiftboss_attempts_total{handler="act",outcome="completed"} 3"#,
        r#"shiftboss_attempts_total{handler="act",outcome="failed"} 1"#,
        r#"shiftboss_run_seconds_bucket{handler="act",le="+Inf"} 4"#,
        r#"shiftboss_wait_seconds_count{handler="act"} 4"#,
    ];
    let text = wait_for_value("the metrics", || {
        let text = api.call_as_admin("GET /metrics", "").text;
        let restarted = text.lines().any(|line| {
            line.starts_with("shiftboss_worker_restarts_total") && line.ends_with(" 1")
        });
        (restarted
            && expected.iter().all(|line| text.lines().any(|actual_line| actual_line == *line)))
        .then_some(text)
    });
    assert!(!text.contains(r#"run_seconds_bucket{handler="act",le="0.025"} 4"#));
    let rules =
        std::fs::read_to_string(get_repository_root().join("examples/prometheus/alerts.yml"))
            .unwrap();
    let words = rules.split(|character: char| !character.is_ascii_alphabetic() && character != '_');
    words
        .filter(|word| word.starts_with("shiftboss_"))
        .for_each(|name| assert_contains(&text, &format!("# TYPE {name} ")));
    env.write_file("metrics", text);
    let promtool = "$ROOT/target/prometheus/usr/bin/promtool check";
    run_tool(
        env,
        &format!(
            "{promtool} metrics < metrics && {promtool} rules $ROOT/examples/prometheus/alerts.yml"
        ),
    );
}

/// No supervisor runs, so the webhook URLs that schemathesis generates are never called.
fn returns_no_server_error_under_schemathesis(env: &TestEnvironment) {
    env.define_workflow("0", "", &["run = 'a'", "wait_for = 'x'"]);
    env.flush_and_get_run(0, env.start_workflow("0", json!({})));
    let ApiServer { url, token, .. } = &env.start_api_server("serve {}");
    let examples = std::env::var("FUZZ_EXAMPLES").unwrap_or("5".into());
    let checks = "not_a_server_error,response_schema_conformance,content_type_conformance";
    run_tool(
        env,
        &format!(
            "$ROOT/target/python/bin/schemathesis run {url}/v1/openapi.json -H 'Authorization: Bearer {token}' \
         --checks {checks} --phases fuzzing --seed 1 -n {examples} --exclude-path /v1/events --no-color"
        ),
    );
}

fn serves_tools_to_official_mcp_client(env: &TestEnvironment) {
    env.dispatch_job("echo", json!({}));
    run_tool(env, "$ROOT/target/python/bin/python $ROOT/tests/web/mcp_client.py");
    assert_contains(
        &env.run_successfully("inspect 2 --json"),
        r#"{"z":0.9856906946328695,"a":1267650600228229401496703205376}"#,
    );
    assert_contains(env.run_json("audit")[0]["principal"].as_str().unwrap(), "mcp:");
    assert_eq!(env.run_json("mcp list")[0]["name"], "dispatch");
}

/// `SCREENSHOTS=DIRECTORY` saves a screenshot of every page.
fn renders_dashboard_in_browser(env: &TestEnvironment) {
    let markup = "<img src=x onerror=alert(1)>";
    env.write_config(&format!(
        "[defaults]\nmax_attempts = 1\n[handlers.ok]\ncommand = ['true']\n\
         [pools.commands]\n[pools.failing]\nqueues = ['failing']\nworker = ['./failing']\n\
         [handlers.'{markup}']\nqueue = '{markup}'\ncommand = 'cat; exit 7'\n\
         [schedules.'{markup}']\nhandler = 'ok'\ncron = '@yearly'"
    ));
    env.write_file(
        "jobs",
        format!("{{\"text\":\"{markup}\",\"big\":12345678901234567890123}}\n").repeat(3),
    );
    env.run_successfully(&format!("dispatch '{markup}' --from jobs"));
    let failure = json!({ "type": "fail", "seq": 1, "error": { "type": markup, "message": markup, "trace": markup } });
    env.write_script("failing", &format!(r#"echo '{{"type":"ready","protocol":1}}' >&4; while read _ <&3; do echo '{failure}' >&4; done"#));
    env.dispatch_job("fails --queue failing", json!({}));
    env.define_workflow(
        "w",
        "",
        &[
            "for_each = 'list', run = 'ok'",
            &format!("name = '{markup}', wait_for = 'approval'"),
            "run = 'ok'",
        ],
    );
    let runs = [(); 2].map(|()| env.start_workflow("w", json!({ "list": [markup, 2] })));
    let api = env.start_api_server(
        "work --serve {} --base-path /under/here --root-user root --root-password secret",
    );
    env.wait_for_job_count("buried", 4);
    runs.into_iter().for_each(|id| drop(env.wait_for_run(id, "waiting_for_signal")));
    let directory = std::env::var("SCREENSHOTS").unwrap_or_default();
    run_tool(
        env,
        &format!(
            "$ROOT/target/python/bin/python $ROOT/tests/web/dashboard.py {}/ {directory}",
            api.url
        ),
    );
}
