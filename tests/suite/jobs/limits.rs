//! Limits across hosts, and unique keys.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        enforces_concurrency_across_hosts_in_cost_units,
        enforces_rate_across_hosts,
        applies_limit_per_key,
        preserves_key_order_across_retries,
        runs_other_jobs_without_scaling_for_limited_backlog,
        prevents_starvation_by_large_key,
        applies_changed_limit_to_waiting_jobs,
        releases_permits_of_dead_host,
        holds_unique_key_until_job_is_final,
    ],
    SQLITE => [rejects_invalid_limits, applies_limit_announced_by_worker],
}

fn start_two_hosts(env: &TestEnvironment, flags: &str) -> [ChildProcess; 2] {
    ["a", "b"].map(|host| env.start_supervisor_on_host(host, flags))
}

fn enforces_concurrency_across_hosts_in_cost_units(env: &TestEnvironment) {
    env.write_config("[limits.gpu]\nconcurrency = 4\n[handlers.act]\nlimit = 'gpu'\n[queues.heavy]\nlimit = 'gpu'");
    let mut hosts = start_two_hosts(env, "--workers 4 --queue default,heavy");
    env.dispatch_jobs(4, "act", json!({ "partition": [0, 4, 1], "gate": "go" }));
    env.wait_for_starts(4);
    env.dispatch_jobs(60, "act", json!({ "partition": [0, 4, 1], "ms": 5 }));
    env.dispatch_jobs(
        15,
        "other --queue heavy --cost 3",
        json!({ "partition": [0, 4, 3], "ms": 5 }),
    );
    env.open_gate("go");
    env.wait_for_job_count("completed", 79);
    assert_eq!(env.get_max_concurrency(), 4);
    hosts.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn enforces_rate_across_hosts(env: &TestEnvironment) {
    env.write_config("[limits.api]\nrate = '10/s'\n[defaults]\nlimit = 'api'");
    env.dispatch_jobs(35, "act", json!({}));
    let mut hosts = start_two_hosts(env, "--workers 2");
    env.wait_for_job_count("completed", 35);
    hosts.iter_mut().for_each(ChildProcess::stop_gracefully);
    let starts =
        env.connect_sql().run_sql("SELECT started_at FROM shiftboss_attempts ORDER BY started_at");
    let starts: Vec<i64> = starts.iter().map(|time| time.parse().unwrap()).collect();
    // Under load a start can lag behind its claim, so the tolerance is half a period.
    assert!(starts.windows(11).all(|window| window[10] - window[0] > 500_000), "{starts:?}");
    assert!(starts[34] - starts[0] > 2_500_000);
}

fn applies_limit_per_key(env: &TestEnvironment) {
    env.write_config(
        "[limits.tenant]\nconcurrency = 2\nper_key = true\n[handlers.act]\nlimit = 'tenant'",
    );
    for key in 0..3 {
        env.dispatch_jobs(
            10,
            &format!("act --key k{key}"),
            json!({ "partition": [key, 2, 1], "gate": "go" }),
        );
    }
    let mut hosts = start_two_hosts(env, "--workers 5");
    env.wait_for_starts(6);
    assert_eq!(env.run_json("status")["queues"][0]["limited"], 24);
    env.open_gate("go");
    env.wait_for_job_count("completed", 30);
    hosts.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn preserves_key_order_across_retries(env: &TestEnvironment) {
    env.write_config("[limits.account]\nconcurrency = 1\nper_key = true\n[defaults]\nlimit = 'account'\nbackoff = '200ms'");
    let mut hosts = start_two_hosts(env, "--workers 3 --queue default,second");
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..30 {
        let (key, queue) = (rng.i64(0..3), ["default", "second"][rng.usize(..2)]);
        let script = json!({ "tag": key.to_string(), "partition": [key, 1, 1], "ms": 10, "fail": rng.u8(..4) == 0, "first_attempts": 1 });
        env.dispatch_job(
            &format!("act --key {key} --queue {queue} --priority {}", rng.u8(..5)),
            script,
        );
    }
    env.wait_for_job_count("completed", 30);
    for key in ["0", "1", "2"] {
        let order: Vec<i64> = env
            .list_starts()
            .iter()
            .filter(|start| start.tag == key)
            .map(|start| start.job)
            .collect();
        assert!(order.is_sorted(), "{order:?}");
    }
    hosts.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn runs_other_jobs_without_scaling_for_limited_backlog(env: &TestEnvironment) {
    env.write_config("[limits.one]\nconcurrency = 1\n[handlers.act]\nlimit = 'one'");
    env.dispatch_jobs(2000, "act --priority 5", json!({ "gate": "never" }));
    let supervisor = env.start_supervisor("--max-workers 16");
    env.wait_for_pool("the scaling reason to report the limit", |pool| {
        pool["reason"] == "limits block 1,999 due"
    });
    env.wait_for_status(env.dispatch_job("other", json!({})), "completed");
    assert_holds_for(Duration::from_secs(1), "the pool has at most three workers", || {
        supervisor.list_worker_pids().len() <= 3
    });
    assert_eq!(env.run_json("list --status pending --all").as_array().unwrap().len(), 1999);
}

fn prevents_starvation_by_large_key(env: &TestEnvironment) {
    env.write_config(
        "[limits.tenant]\nconcurrency = 8\nper_key = true\n[defaults]\nlimit = 'tenant'",
    );
    env.dispatch_jobs(5000, "act --key large", json!({ "ms": 50 }));
    let small_key_ids =
        ["a", "b", "c"].map(|key| env.dispatch_job(&format!("act --key {key}"), json!({})));
    env.run_successfully("flush --queue none -- ./test-worker");
    env.run_successfully("work --max-jobs 12 --workers 2 -- ./test-worker");
    assert!(
        small_key_ids.iter().all(|id| env.list_started_ids().contains(id)),
        "{:?}",
        env.list_started_ids()
    );
}

fn applies_changed_limit_to_waiting_jobs(env: &TestEnvironment) {
    let set_limit = |concurrency| {
        env.write_config(&format!(
            "[limits.l]\nconcurrency = {concurrency}\n[handlers.act]\nlimit = 'l'"
        ))
    };
    env.dispatch_jobs(9, "act", json!({ "gate": "go" }));
    set_limit(1);
    let mut supervisor = env.start_supervisor("--workers 6");
    env.wait_for_starts(1);
    assert_holds_for(Duration::from_millis(500), "one job has started", || {
        env.list_starts().len() == 1
    });
    set_limit(3);
    env.run_successfully("reload");
    env.wait_for_starts(3);
    assert_holds_for(Duration::from_millis(500), "three jobs have started", || {
        env.list_starts().len() == 3
    });
    env.write_config("[handlers.act]\nlimit = 'none'");
    env.run_successfully("reload");
    env.wait_for_starts(6);
    env.open_gate("go");
    env.wait_for_job_count("completed", 9);
    supervisor.stop_gracefully();
}

fn releases_permits_of_dead_host(env: &TestEnvironment) {
    env.write_config("[limits.l]\nconcurrency = 1\n[defaults]\nlimit = 'l'");
    env.dispatch_jobs(3, "act", json!({ "partition": [0, 1, 1], "gate": "go" }));
    let mut supervisor = env.start_supervisor("--workers 2");
    env.wait_for_starts(1);
    supervisor.kill_process();
    env.open_gate("go");
    // The limit is published, so it applies to a host whose config does not define it.
    env.write_file("other.toml", "");
    let flushed = env.run_cli("flush --config other.toml --wait --workers 2 -- ./test-worker");
    assert_contains(&flushed.stderr, "the limit l is in force");
    assert_eq!(env.count_jobs("completed"), 3);
    assert_eq!(
        env.connect_sql()
            .run_sql("SELECT lane FROM shiftboss_permits UNION SELECT lane FROM shiftboss_lines"),
        [""; 0]
    );
}

fn holds_unique_key_until_job_is_final(env: &TestEnvironment) {
    let dispatch_unique_job =
        |script: Value| env.dispatch_job("act --unique-key k --backoff 1h", script);
    let first = dispatch_unique_job(json!({ "fail": true }));
    assert_eq!(dispatch_unique_job(json!({})), first);
    env.assert_exit_code(3, "flush -- ./test-worker");
    assert_eq!(
        dispatch_unique_job(json!({})),
        first,
        "a job that awaits a retry must hold its key"
    );
    env.run_successfully(&format!("cancel {first}"));
    let mut job_ids = vec![first];
    for (script, code) in [(json!({}), 0), (json!({ "permanent": true }), 3), (json!({}), 0)] {
        job_ids.push(dispatch_unique_job(script));
        env.assert_exit_code(code, "flush -- ./test-worker");
    }
    assert!(job_ids.is_sorted_by(|previous, next| previous < next), "{job_ids:?}");
    // A follow-up may reuse its parent's unique key.
    dispatch_unique_job(json!({ "dispatch": [{ "handler": "act", "unique_key": "k" }] }));
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.count_jobs("completed"), 4);
}

fn rejects_invalid_limits(env: &TestEnvironment) {
    for (config, cause) in [
        ("[handlers.act]\nlimit = 'nope'", "the limit nope is not defined"),
        ("[queues.q]\nlimit = 'nope'", "the limit nope is not defined"),
        ("[limits.l]\nper_key = true", "`concurrency`, a `rate`"),
        ("[limits.l]\nrate = '100'", "not a rate"),
        (
            "[limits.l]\nconcurrency = 2\n[handlers.act]\nlimit = 'l'\ncost = 3",
            "handler act: a `cost` of 3",
        ),
    ] {
        env.write_config(config);
        env.assert_command_fails(2, "work -- ./test-worker", cause);
    }
    env.write_config("");
    let early = env.dispatch_job("act --cost 3", json!({}));
    env.write_config("[limits.l]\nconcurrency = 2\n[handlers.act]\nlimit = 'l'");
    env.assert_exit_code(3, "flush -- ./test-worker");
    assert_eq!(env.get_job(early)["error"]["type"], "over_limit");
    env.write_config("");
    env.assert_command_fails(2, "dispatch act --cost 3", "of the limit l, which is 2");
}

fn applies_limit_announced_by_worker(env: &TestEnvironment) {
    let ready = r#"{"type":"ready","protocol":1,"handlers":{"act":{"limit":"l"}}}"#;
    env.write_script("worker", &format!("echo '{ready}' >&4; cat <&3"));
    env.assert_command_fails(1, "flush -- ./worker", "names the limit l, which is not defined");
    env.write_config("[limits.l]\nconcurrency = 2");
    env.run_successfully("flush -- ./worker");
    env.assert_command_fails(2, "dispatch act --cost 3", "of the limit l");
}
