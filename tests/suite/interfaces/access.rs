//! API authentication and authorization.

use std::collections::BTreeSet;

use crate::support::*;

register_tests! {
    SQLITE => [
        checks_token_role_and_queue_scope_on_every_route,
        restricts_scoped_token_to_its_queues,
        requires_credentials_and_binds_to_loopback,
        rejects_cross_origin_requests,
        rate_limits_failed_logins,
    ],
    ALL_DATABASES => [hashes_audits_and_revokes_tokens],
}

const ROLES: [&str; 4] = ["viewer", "submitter", "operator", "admin"];

/// Each entry is the request, its body, the minimum role, and whether it affects only the queue
/// `q`. Job 1 and the schedule `s` are in that queue.
const ROUTES: &[(&str, &str, &str, bool)] = &[
    ("GET /v1/jobs?queue=q", "", "viewer", true),
    ("GET /v1/jobs/{id}", "", "viewer", true),
    ("GET /v1/jobs/{id}/attempts", "", "viewer", true),
    ("GET /v1/status?queue=q", "", "viewer", true),
    ("GET /v1/dlq?queue=q", "", "viewer", true),
    ("GET /v1/dlq/summary?queue=q", "", "viewer", true),
    ("GET /v1/logs?queue=q", "", "viewer", true),
    ("GET /v1/events?queue=q", "", "viewer", true),
    ("GET /v1/schedules?queue=q", "", "viewer", true),
    ("GET /v1/queues", "", "viewer", true),
    ("GET /metrics", "", "viewer", false),
    ("GET /v1/metrics", "", "viewer", false),
    ("GET /v1/throughput", "", "viewer", false),
    ("GET /v1/history", "", "viewer", false),
    ("GET /v1/instances", "", "viewer", false),
    ("GET /v1/instances/{id}", "", "viewer", false),
    ("GET /v1/workflows", "", "viewer", false),
    ("GET /v1/workflows/{id}", "", "viewer", false),
    ("GET /v1/workflows/{id}/timeline", "", "viewer", false),
    ("GET /v1/workflows/{id}/states/{step}", "", "viewer", false),
    ("GET /v1/workflows/{id}/artifacts", "", "viewer", false),
    ("GET /v1/workflows/{id}/artifacts/{key}", "", "viewer", false),
    ("GET /v1/workflows/{id}/export", "", "viewer", false),
    ("POST /v1/jobs", r#"{"handler":"h","queue":"q"}"#, "submitter", true),
    ("POST /v1/jobs/bulk", r#"{"jobs":[{"handler":"h","queue":"q"}]}"#, "submitter", true),
    ("POST /v1/workflows", "", "submitter", false),
    ("GET /v1/audit", "", "operator", false),
    ("POST /v1/jobs/retry", r#"{"ids":[1]}"#, "operator", true),
    ("POST /v1/jobs/bury", r#"{"ids":[1]}"#, "operator", true),
    ("POST /v1/jobs/cancel", r#"{"ids":[1]}"#, "operator", true),
    ("POST /v1/jobs/delete", r#"{"ids":[1,99]}"#, "operator", true),
    ("POST /v1/jobs/purge", r#"{"queue":"q"}"#, "operator", true),
    ("POST /v1/dlq/redrive", r#"{"ids":[1]}"#, "operator", true),
    ("POST /v1/dlq/purge", r#"{"queue":"q","all":true}"#, "operator", true),
    ("POST /v1/dlq/retry-buried", r#"{"queue":"q"}"#, "operator", true),
    ("POST /v1/queues/{queue}/pause", "", "operator", true),
    ("POST /v1/queues/{queue}/resume", "", "operator", true),
    ("POST /v1/queues/{queue}/clear", "", "operator", true),
    ("DELETE /v1/queues/{queue}", "", "operator", true),
    (
        "POST /v1/schedules",
        r#"{"name":"s","every":9,"job":{"handler":"h","queue":"own"}}"#,
        "operator",
        true,
    ),
    ("POST /v1/schedules/{name}/pause", "", "operator", true),
    ("POST /v1/schedules/{name}/resume", "", "operator", true),
    ("DELETE /v1/schedules/{name}", "", "operator", true),
    ("POST /v1/workflows/{id}/signals/{signal}", "", "operator", false),
    ("POST /v1/workflows/{id}/pause", "", "operator", false),
    ("POST /v1/workflows/{id}/resume", "", "operator", false),
    ("POST /v1/workflows/{id}/retry", "", "operator", false),
    ("POST /v1/workflows/{id}/cancel", "", "operator", false),
    ("POST /v1/workflows/{id}/rewind/{step}", "", "operator", false),
    ("POST /v1/workflows/{id}/fork", "", "operator", false),
    ("PUT /v1/workflows/{id}/artifacts/{key}", "", "operator", false),
    ("POST /v1/workflows/replay", "", "operator", false),
    ("DELETE /v1/instances/{id}", "", "operator", false),
    ("POST /v1/instances/reload", "", "operator", false),
    ("POST /v1/instances/recover", "", "operator", false),
    ("POST /v1/logs/purge", "", "admin", false),
    ("GET /v1/webhooks", "", "admin", false),
    ("POST /v1/webhooks", "", "admin", false),
    ("DELETE /v1/webhooks/{id}", "", "admin", false),
    ("GET /v1/tokens", "", "admin", false),
    ("POST /v1/tokens", "", "admin", false),
    ("DELETE /v1/tokens/{name}", "", "admin", false),
];

fn checks_token_role_and_queue_scope_on_every_route(env: &TestEnvironment) {
    env.dispatch_job("h --queue q", json!({}));
    env.run_successfully("schedule add h --name s --queue q --every 1h");
    let api = env.start_api_server("serve {}");
    let tokens = ROLES.map(|role| env.create_token(&format!("{role} --role {role}")));
    let in_scope_token = env.create_token("right --role admin --queue 'q*,own'");
    let out_of_scope_token = env.create_token("wrong --role admin --queue own");
    for &(route, body, min_role, is_queue_scoped) in ROUTES {
        let substitutions = [
            ("{id}", "1"),
            ("{queue}", "q"),
            ("{name}", "s"),
            ("{step}", "0"),
            ("{key}", "k"),
            ("{signal}", "x"),
        ];
        let request = substitutions
            .iter()
            .fold(route.to_owned(), |request, (name, value)| request.replace(name, value));
        let get_status = |token: &str| api.call_with_token(token, &request, body).status;
        let anonymous = api.send_request(&request, &[], body);
        assert_eq!([anonymous.status, get_status("sbt_unknown")], [401; 2], "{route}");
        assert_eq!(anonymous.headers["content-type"], "application/problem+json");
        // The queue list is filtered to the token's scope instead of being rejected.
        assert_eq!(
            get_status(&out_of_scope_token) == 403,
            route != "GET /v1/queues",
            "{route} outside the token's queue scope"
        );
        assert_eq!(
            get_status(&in_scope_token) == 403,
            !is_queue_scoped,
            "{route} inside the token's queue scope"
        );
        let min_role = ROLES.iter().position(|role| *role == min_role).unwrap();
        for (rank, token) in tokens.iter().enumerate() {
            let status = get_status(token);
            assert!(
                status < 500 && status != 401 && (status == 403) == (rank < min_role),
                "{route} as {}: {status}",
                ROLES[rank]
            );
        }
    }

    let document = api.send_request("GET /v1/openapi.json", &[], "").parse_json();
    let documented = document["paths"].as_object().unwrap().iter().flat_map(|(path, methods)| {
        methods
            .as_object()
            .unwrap()
            .keys()
            .map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    let tested = ROUTES.iter().map(|(route, ..)| route.split('?').next().unwrap().to_owned());
    assert_eq!(
        BTreeSet::from_iter(documented),
        tested.filter(|route| route.contains("/v1/")).collect()
    );
}

fn restricts_scoped_token_to_its_queues(env: &TestEnvironment) {
    env.write_config("[handlers.routed]\nqueue = 'mail-eu'\n[handlers.refund]\nqueue = 'billing'");
    let (api, token) = (
        env.start_api_server("serve {}"),
        env.create_token("shop --role operator --queue 'mail-*'"),
    );
    env.run_successfully(&format!("bury {}", env.dispatch_job("h --queue secret", json!({}))));
    env.run_successfully("schedule add h --queue secret --every 1h");
    let call_with_scoped_token = |request, body| api.call_with_token(&token, request, body);
    assert_eq!(call_with_scoped_token("POST /v1/jobs", r#"{"handler":"routed"}"#).status, 201);
    let forbidden_requests = [
        ("POST /v1/jobs", r#"{"handler":"h"}"#),
        ("POST /v1/jobs", r#"{"handler":"refund","queue":"mail-eu"}"#),
        ("POST /v1/jobs/bulk", r#"{"jobs":[{"handler":"routed"},{"handler":"h"}]}"#),
        ("POST /v1/dlq/purge", r#"{"all":true}"#),
        ("POST /v1/dlq/purge", r#"{"queue":"mail-eu","ids":[1]}"#),
        ("POST /v1/jobs/purge", r#"{"status":"buried","yes":true}"#),
        ("GET /v1/jobs", ""),
        ("GET /v1/logs?queue=mail-eu&job=1", ""),
        ("GET /v1/events", ""),
    ];
    for (request, body) in forbidden_requests {
        assert_eq!(call_with_scoped_token(request, body).status, 403, "{request} {body}");
    }
    for request in ["GET /v1/status", "GET /v1/queues", "GET /v1/dlq/summary", "GET /v1/schedules"]
    {
        assert!(
            api.call_as_admin(request, "").text.contains("secret")
                && !call_with_scoped_token(request, "").text.contains("secret")
        );
    }
    assert_eq!((env.count_jobs("pending"), env.count_jobs("buried")), (1, 1));
}

fn hashes_audits_and_revokes_tokens(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    let added = env.run_json("token add ops --role operator");
    let token = added["token"].as_str().unwrap();
    assert_eq!([&added["name"], &added["role"]], ["ops", "operator"]);
    env.assert_command_fails(1, "token add ops --role viewer", "already a token ops");
    assert_eq!(
        api.call_with_token(token, "POST /v1/queues/a%2Fb%20c/pause", "").parse_json()["queue"],
        "a/b c"
    );
    assert_eq!(env.run_json("audit")[0]["principal"], "ops");
    let stored = env.connect_sql().run_sql("SELECT document FROM shiftboss_policy").concat();
    assert!(
        ![stored, env.run_successfully("token list --json"), env.run_successfully("audit")]
            .concat()
            .contains(token)
    );
    env.run_successfully("token remove ops");
    assert_eq!(api.call_with_token(token, "POST /v1/jobs", r#"{"handler":"h"}"#).status, 401);
    env.assert_command_fails(1, "token remove ops", "no token ops");
}

fn requires_credentials_and_binds_to_loopback(env: &TestEnvironment) {
    env.assert_command_fails(2, "serve --port 0", "no credentials are configured");
    env.assert_command_fails(
        2,
        "work --serve --port 0 -- ./test-worker",
        "no credentials are configured",
    );
    env.assert_command_fails(2, "dashboard --port 0 --root-user me", "require each other");
    env.assert_command_fails(2, "work --port 0 -- ./test-worker", "need --serve");
    assert!(!env.get_path("shiftboss.db").exists());
    let api = env.start_api_server("serve {}");
    let port = api.url.strip_prefix("http://127.0.0.1:").unwrap();
    env.assert_command_fails(1, &format!("serve --port {port}"), "cannot listen on 127.0.0.1");
}

fn rejects_cross_origin_requests(env: &TestEnvironment) {
    let api = env.start_api_server("serve {} --root-user root --root-password secret");
    let login = api.send_request("POST /session", &[], r#"{"user":"root","password":"secret"}"#);
    let cookie = login.headers["set-cookie"].to_str().unwrap();
    assert_contains(cookie, "HttpOnly; SameSite=Strict");
    let cookie = ("cookie", cookie.split(';').next().unwrap());
    let post_pause =
        |header| api.send_request("POST /v1/queues/q/pause", &[cookie, header], "").status;
    let cross_origin_headers = [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "http://127.0.0.1:1"),
        ("origin", "null"),
    ];
    assert_eq!(
        (cross_origin_headers.map(post_pause), env.run_json("audit")),
        ([403; 4], json!([]))
    );
    assert_eq!([("sec-fetch-site", "same-origin"), ("origin", &api.url)].map(post_pause), [200; 2]);
    assert!(
        !api.send_request("OPTIONS /v1/jobs", &cross_origin_headers[2..3], "")
            .headers
            .contains_key("access-control-allow-origin")
    );
    api.send_request("DELETE /session", &[cookie], "");
    assert_eq!(api.send_request("GET /v1/status", &[cookie], "").status, 401);
}

fn rate_limits_failed_logins(env: &TestEnvironment) {
    let api = env.start_api_server("serve {} --root-user root --root-password secret");
    let send_basic_auth = || {
        api.send_request("GET /v1/tokens", &[("authorization", "Basic cm9vdDpzZWNyZXQ=")], "")
            .status
    };
    assert_eq!(send_basic_auth(), 200);
    let send_invalid_login =
        |_| api.send_request("POST /session", &[], r#"{"user":"root","password":"guess"}"#).status;
    assert_eq!(Vec::from_iter((0..11).map(send_invalid_login)), [&[401; 10][..], &[429]].concat());
    assert_eq!((send_basic_auth(), api.call_as_admin("GET /v1/status", "").status), (429, 200));
}
