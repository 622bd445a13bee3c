//! Webhook delivery to a local endpoint.

use std::collections::BTreeSet;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        delivers_each_event_once_with_signature if PYTHON,
        retries_failed_delivery_without_following_redirect,
        isolates_unresponsive_endpoint,
        delivers_final_workflow_events,
        stops_delivery_after_webhook_removal,
        validates_masks_and_removes_webhooks,
        delivers_despite_hanging_requests,
        releases_pending_delivery_on_flush_exit,
        disables_webhook_on_410,
    ],
    SQLITE => [
        releases_pending_delivery_on_shutdown,
        delays_retry_by_retry_after,
        pauses_webhook_on_429_with_retry_after,
        reads_secret_env_without_storing_it if PYTHON,
        reveals_no_other_variable_through_secret_env,
    ],
}

fn delivers_each_event_once_with_signature(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    let mut hosts = ["a", "b"].map(|host| env.start_supervisor_on_host(host, "--workers 1"));
    let added = ["completed", "failed", "buried"]
        .map(|event| env.run_json(&format!("webhook add job.{event} {}/{event}", endpoint.url)));
    env.dispatch_jobs(40, "echo", json!({}));
    let id = env.dispatch_job("act --max-attempts 2 --backoff 0", json!({ "fail": true }));
    let buried = endpoint.wait_for_requests("/buried", 1).remove(0);
    endpoint.wait_for_requests("/completed", 40);
    endpoint.wait_for_requests("/failed", 2);
    wait_until("all deliveries to complete", || {
        get_column(&env.run_json("webhook list"), "pending") == json!([0, 0, 0])
    });
    hosts.iter_mut().for_each(ChildProcess::stop_gracefully);
    assert_eq!(endpoint.requests.lock().len(), 43);

    let body: Value = serde_json::from_str(&buried.body).unwrap();
    assert_eq!((&body["type"], &body["data"]["id"]), (&json!("job.buried"), &json!(id)));
    assert_contains(body["text"].as_str().unwrap(), "was buried: Scripted: scripted failure");
    assert_signature(env, &buried, added[2]["secret"].as_str().unwrap());
}

fn assert_signature(env: &TestEnvironment, request: &WebhookRequest, secret: &str) {
    let [id, time, signature] =
        ["id", "timestamp", "signature"].map(|name| &request.headers[&format!("webhook-{name}")]);
    let mut receiver = env.build_program_command("python3");
    receiver.args([
        "-c",
        "import base64, hmac, sys
key = base64.b64decode(sys.argv[1].removeprefix('whsec_'))
print('v1,' + base64.b64encode(hmac.digest(key, sys.argv[2].encode(), 'sha256')).decode())",
        secret,
        &format!("{id}.{time}.{}", request.body),
    ]);
    assert_eq!(env.run_command(receiver).stdout.trim(), signature);
}

fn retries_failed_delivery_without_following_redirect(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    env.run_successfully(&format!("webhook add job.completed {}/moving", endpoint.url));
    env.dispatch_job("echo", json!({}));
    let output = env.run_cli("flush -- ./test-worker");
    assert_contains(&output.stderr, "302");
    assert!(!output.stderr.contains("moving"));
    let mut supervisor = env.start_supervisor("");
    let requests = endpoint.wait_for_requests("/moving", 2);
    assert_eq!(
        (&requests[0].headers["webhook-id"], &requests[0].body),
        (&requests[1].headers["webhook-id"], &requests[1].body)
    );
    supervisor.stop_gracefully();
    assert_eq!(endpoint.requests.lock().len(), 2);
}

fn isolates_unresponsive_endpoint(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    for path in ["silent", "fine"] {
        env.run_successfully(&format!("webhook add job.completed {}/{path}", endpoint.url));
    }
    let mut supervisor = env.start_supervisor("");
    env.dispatch_job("echo", json!({}));
    endpoint.wait_for_requests("/silent", 1);
    env.dispatch_jobs(299, "echo", json!({}));
    env.wait_for_job_count("completed", 300);
    endpoint.wait_for_requests("/fine", 300);
    supervisor.stop_gracefully();
    assert_eq!(env.run_json("webhook list")[0]["pending"], 300);
}

fn validates_masks_and_removes_webhooks(env: &TestEnvironment) {
    let origin = format!("127.0.0.1:{}", find_free_port());
    env.assert_command_fails(2, &format!("webhook add job.done http://{origin}"), "choose from");
    env.assert_command_fails(2, "webhook add job.buried ftp://127.0.0.1", "must start with");
    let added = env
        .run_json(&format!("webhook add job.buried 'http://me:s3cret@{origin}/s3cret?k=s3cret'"));
    let listed = json!({ "id": added["id"], "event": "job.buried", "url": format!("http://{origin}/…"), "pending": 0 });
    assert_eq!(env.run_json("webhook list"), json!([listed]));
    assert!(!env.run_successfully("audit").contains("s3cret"));
    env.assert_command_fails(1, "webhook remove 99", "no webhook 99");
    assert_eq!(env.run_json(&format!("webhook remove {}", added["id"])), listed);
    assert_eq!(env.run_json("webhook list"), json!([]));
    assert_eq!(
        get_column(&env.run_json("audit"), "action"),
        json!(["webhook remove", "webhook add"])
    );
}

fn delivers_final_workflow_events(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    env.define_workflow("w", "", &["run = 'a'"]);
    for (event, state) in [("completed", json!({})), ("failed", json!({ "a": { "broken": "g" } }))]
    {
        env.run_successfully(&format!("webhook add workflow.{event} {}/{event}", endpoint.url));
        let id = env.start_workflow("w", state);
        env.run_cli("flush -- ./test-worker");
        let body: Value =
            endpoint.wait_for_requests(&format!("/{event}"), 1)[0].body.parse().unwrap();
        assert_eq!(
            (&body["type"], &body["data"]["id"]),
            (&json!(format!("workflow.{event}")), &json!(id))
        );
    }
}

fn stops_delivery_after_webhook_removal(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    env.run_successfully(&format!("webhook add job.completed {}/slow", endpoint.url));
    env.dispatch_jobs(5000, "echo", json!({}));
    let _supervisor = env.start_supervisor("");
    env.wait_for_job_count("completed", 5000);
    endpoint.wait_for_requests("/slow", 1);
    env.run_successfully("webhook remove 1");
    wait_until("the requests to stop", || {
        let request_count = endpoint.requests.lock().len();
        std::thread::sleep(Duration::from_secs(1));
        endpoint.requests.lock().len() == request_count
    });
    assert!(endpoint.requests.lock().len() < 5000);
}

fn count_pending_deliveries(env: &TestEnvironment) -> i64 {
    env.run_json("webhook list")[0]["pending"].as_i64().unwrap()
}

/// If each hanging request delayed the others by its timeout, this would take over eight minutes.
fn delivers_despite_hanging_requests(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    env.run_successfully(&format!("webhook add job.completed {}/hanging", endpoint.url));
    env.dispatch_jobs(1000, "echo", json!({}));
    let mut supervisor = env.start_supervisor("");
    endpoint.wait_for_requests("/hanging", 1000);
    supervisor.stop_gracefully();
    wait_until("`flush` to send the remaining deliveries", || {
        env.run_successfully("flush -- ./test-worker");
        count_pending_deliveries(env) == 0
    });
    let requests = endpoint.requests.lock();
    let acknowledged = requests.iter().enumerate().filter(|(index, _)| !index.is_multiple_of(20));
    let acknowledged_ids =
        BTreeSet::from_iter(acknowledged.map(|(_, request)| &request.headers["webhook-id"]));
    assert_eq!(acknowledged_ids.len(), 1000);
}

/// Asserts that the next `flush` resends the first delivery without waiting for its lease.
fn assert_delivery_is_released(env: &TestEnvironment, endpoint: &WebhookEndpoint, log: &str) {
    assert_contains(log, "had not responded to 1 of its requests at shutdown");
    assert_eq!(count_pending_deliveries(env), 1);
    env.run_successfully("flush -- ./test-worker");
    let requests = endpoint.wait_for_requests("/hanging", 2);
    assert_eq!(requests[0].headers["webhook-id"], requests[1].headers["webhook-id"]);
    assert_eq!(count_pending_deliveries(env), 0);
}

fn releases_pending_delivery_on_flush_exit(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    env.run_successfully(&format!("webhook add job.completed {}/hanging", endpoint.url));
    env.dispatch_job("echo", json!({}));
    let output = env.run_cli("flush -- ./test-worker");
    assert_eq!(output.code, 0);
    assert_delivery_is_released(env, &endpoint, &output.stderr);
}

fn releases_pending_delivery_on_shutdown(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    env.run_successfully(&format!("webhook add job.completed {}/hanging", endpoint.url));
    env.dispatch_job("echo", json!({}));
    let mut supervisor = env.start_supervisor("");
    endpoint.wait_for_requests("/hanging", 1);
    supervisor.stop_gracefully();
    assert_delivery_is_released(env, &endpoint, &supervisor.read_log());
}

fn disables_webhook_on_410(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    for path in ["gone", "fine"] {
        env.run_successfully(&format!("webhook add job.completed {}/{path}", endpoint.url));
    }
    env.dispatch_job("echo", json!({}));
    let mut supervisor = env.start_supervisor("");
    supervisor.wait_for_log("is disabled: it responded with 410 Gone");
    wait_until("the webhook to be disabled", || {
        env.run_json("webhook list")[0]["disabled_at"].is_string()
    });
    env.dispatch_job("echo", json!({}));
    endpoint.wait_for_requests("/fine", 2);
    supervisor.stop_gracefully();
    assert_eq!(endpoint.wait_for_requests("/gone", 1).len(), 1);
    assert_eq!(
        env.connect_sql()
            .query_integer("SELECT count(*) FROM shiftboss_deliveries WHERE webhook = 1"),
        0
    );
    let table = env.run_successfully("webhook list");
    assert_contains(&table, "disabled by 410 Gone at ");
    assert_contains(&table, "enabled");
    assert_eq!(env.run_json("audit")[0]["action"], "webhook disable");
}

fn delays_retry_by_retry_after(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    for path in ["retry-seconds", "retry-date", "retry-soon"] {
        env.run_successfully(&format!("webhook add job.completed {}/{path}", endpoint.url));
    }
    env.dispatch_job("echo", json!({}));
    let _supervisor = env.start_supervisor("");
    let requests = endpoint.wait_for_requests("/retry-soon", 2);
    let get_time =
        |request: &WebhookRequest| request.headers["webhook-timestamp"].parse::<i64>().unwrap();
    assert!(get_time(&requests[1]) - get_time(&requests[0]) >= 3);
    let sql = "SELECT count(*) FROM shiftboss_deliveries
               WHERE tries = 1 AND (due_at - created_at) / 1000000 BETWEEN 7199 AND 7800";
    wait_until("two retries to be due in two hours", || env.connect_sql().query_integer(sql) == 2);
}

fn pauses_webhook_on_429_with_retry_after(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    for path in ["retry-seconds", "fine"] {
        env.run_successfully(&format!("webhook add job.completed {}/{path}", endpoint.url));
    }
    env.dispatch_job("echo", json!({}));
    let mut supervisor = env.start_supervisor("");
    supervisor.wait_for_log("429 Too Many Requests; retrying in 2h");
    env.dispatch_jobs(50, "echo", json!({}));
    endpoint.wait_for_requests("/fine", 51);
    supervisor.stop_gracefully();
    assert_eq!(
        (endpoint.wait_for_requests("/retry-seconds", 1).len(), count_pending_deliveries(env)),
        (1, 51)
    );
}

fn reads_secret_env_without_storing_it(env: &TestEnvironment) {
    let (endpoint, secret) =
        (WebhookEndpoint::start_server(), format!("whsec_{}", "c2Vj".repeat(8)));
    env.write_file("env", "");
    env.write_config("env_file = 'env'");
    let url = format!("{}/fine", endpoint.url);
    let added = env.run_json(&format!("webhook add job.completed {url} --secret-env HOOK_SECRET"));
    assert_eq!((added.get("secret"), &added["secret_env"]), (None, &json!("HOOK_SECRET")));
    assert_contains(&env.run_successfully("webhook list"), "$HOOK_SECRET");

    let mut supervisor = env.start_supervisor("");
    env.wait_for_status(env.dispatch_job("echo", json!({})), "completed");
    supervisor.wait_for_log("the variable HOOK_SECRET is not set");
    assert_contains(
        &env.run_cli("flush -- ./test-worker").stderr,
        "the variable HOOK_SECRET is not set",
    );
    assert_eq!(
        env.connect_sql()
            .query_integer("SELECT count(*) FROM shiftboss_deliveries WHERE tries = 0"),
        1
    );
    assert!(endpoint.requests.lock().is_empty());

    env.write_file("env", format!("HOOK_SECRET={secret}\n"));
    supervisor.send_signal(nix::sys::signal::Signal::SIGHUP);
    assert_signature(env, &endpoint.wait_for_requests("/fine", 1)[0], &secret);
    supervisor.stop_gracefully();
    assert_eq!(supervisor.read_log().matches("HOOK_SECRET is not set").count(), 1);
    assert!(
        !env.connect_sql()
            .run_sql("SELECT document FROM shiftboss_policy")
            .concat()
            .contains("whsec_")
    );
}

fn reveals_no_other_variable_through_secret_env(env: &TestEnvironment) {
    let (endpoint, password) =
        (WebhookEndpoint::start_server(), "aHVzaGh1c2hodXNoaHVzaGh1c2hodXNo");
    env.write_file("env", format!("PASSWORD={password}\n"));
    env.write_config("env_file = 'env'");
    let add = format!("webhook add job.completed {}/fine --secret-env", endpoint.url);
    let [set, unset] = ["PASSWORD", "UNSET"].map(|name| {
        let mut reply = env.run_json(&format!("{add} {name}"));
        (reply["id"], reply["secret_env"]) = (Value::Null, Value::Null);
        reply
    });
    assert_eq!(set, unset);
    env.assert_command_fails(
        2,
        &format!("{add} whsec_{password}"),
        "name of an environment variable",
    );
    assert!(!env.read_file("stderr.txt").contains(password));

    env.dispatch_job("echo", json!({}));
    let log = env.run_cli("flush -- ./test-worker").stderr;
    assert_contains(&log, "the variable PASSWORD must hold whsec_");
    assert!(!log.contains(password) && endpoint.requests.lock().is_empty());
}
