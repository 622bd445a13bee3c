//! Published settings: withdrawal, their effect on waiting jobs, and keys from newer releases.

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        withdraws_deleted_limit_and_runs_its_jobs,
        keeps_setting_declared_by_live_supervisor,
        removes_renamed_schedule,
        moves_waiting_jobs_to_handler_queue,
        keeps_schedule_due_when_host_cannot_parse_it,
    ],
    SQLITE => [
        keeps_settings_published_by_other_config,
        withdraws_deleted_workflow_and_hook,
        republishes_schedules_on_sighup,
        preserves_unknown_policy_keys_on_write,
        blocks_only_jobs_of_unsupported_limit,
    ],
}

const LIMIT_CONFIG: &str =
    "[limits.one]\nconcurrency = 1\nrate = '1/1h'\n[handlers.act]\nlimit = 'one'";

fn read_policy(env: &TestEnvironment) -> Value {
    env.connect_sql().run_sql("SELECT document FROM shiftboss_policy")[0].parse().unwrap()
}

fn edit_policy(env: &TestEnvironment, edit: impl FnOnce(&mut Value)) {
    let mut policy = read_policy(env);
    edit(&mut policy);
    env.connect_sql().run_sql(&format!(
        "UPDATE shiftboss_policy SET version = version - 1, document = '{policy}'"
    ));
}

fn withdraws_deleted_limit_and_runs_its_jobs(env: &TestEnvironment) {
    env.write_config(LIMIT_CONFIG);
    env.dispatch_jobs(5, "act", json!({}));
    let mut supervisor = env.start_supervisor("");
    env.wait_for_job_count("completed", 1);
    supervisor.stop_gracefully();
    assert_contains(
        &env.run_successfully("status"),
        "Limits block 4 of the due jobs in default: one",
    );
    assert_eq!(env.get_job(3)["limit"], "one");

    env.write_config("");
    env.run_successfully("flush -- ./test-worker");
    assert_eq!((env.count_jobs("completed"), &read_policy(env)["limits"]), (5, &json!({})));
}

fn keeps_setting_declared_by_live_supervisor(env: &TestEnvironment) {
    env.write_config(LIMIT_CONFIG);
    let mut old = env.start_supervisor("--queue idle");
    env.write_config("");
    env.dispatch_jobs(3, "act", json!({}));
    let _new = env.start_supervisor("");
    env.wait_for_job_count("completed", 1);
    assert_holds_for(Duration::from_secs(1), "the limit applies", || {
        env.count_jobs("completed") == 1
    });
    old.kill_process();
    env.wait_for_job_count("completed", 3);
}

fn keeps_settings_published_by_other_config(env: &TestEnvironment) {
    env.write_file("other.toml", LIMIT_CONFIG);
    env.run_successfully("flush --config other.toml -- ./test-worker");
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(read_policy(env)["handlers"]["act"]["limit"], "one");
    std::fs::remove_file(env.get_path("other.toml")).unwrap();
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(read_policy(env)["handlers"], json!({}));
}

fn withdraws_deleted_workflow_and_hook(env: &TestEnvironment) {
    env.write_config("[defaults]\non_buried = 'echo'");
    env.define_workflow("w", "", &["name = 's', run = 'a'"]);
    env.run_successfully("flush -- ./test-worker");
    env.run_successfully("schedule run");
    assert!(read_policy(env)["workflows"]["w"].is_string());
    env.write_config("");
    std::fs::remove_file(env.get_path("workflows/w.toml")).unwrap();
    env.dispatch_job("act", json!({ "permanent": true }));
    env.assert_exit_code(3, "flush -- ./test-worker");
    assert_eq!((env.count_jobs("completed"), &read_policy(env)["workflows"]), (0, &json!({})));
    assert_eq!(env.connect_sql().query_integer("SELECT count(*) FROM shiftboss_plans"), 0);
}

fn build_schedule(name: &str) -> String {
    format!("[schedules.{name}]\nhandler = 'act'\nevery = '1h'\n")
}

fn wait_for_schedules(env: &TestEnvironment, expected: Value) {
    wait_until(&format!("the schedules {expected}"), || {
        get_column(&env.run_json("schedule list"), "name") == expected
    });
}

fn removes_renamed_schedule(env: &TestEnvironment) {
    env.write_config(&(build_schedule("before") + &build_schedule("kept")));
    env.run_successfully("schedule add act --name manual --every 1h");
    let _supervisor = env.start_supervisor("");
    wait_for_schedules(env, json!(["before", "kept", "manual"]));
    env.run_successfully("schedule pause kept");
    env.write_config(&(build_schedule("after") + &build_schedule("kept")));
    env.run_successfully("reload");
    wait_for_schedules(env, json!(["after", "kept", "manual"]));
    assert_eq!(env.run_json("schedule list")[1]["paused"], true);
}

fn republishes_schedules_on_sighup(env: &TestEnvironment) {
    env.write_config(&build_schedule("before"));
    let ticker = env.start_cli("schedule work");
    ticker.wait_for_log("ticking schedules");
    wait_for_schedules(env, json!(["before"]));
    env.write_config(&(build_schedule("after") + "[handlers.act]\nqueue = 'mail'"));
    ticker.send_signal(Signal::SIGHUP);
    wait_for_schedules(env, json!(["after"]));
    assert_eq!(read_policy(env)["handlers"]["act"]["queue"], "mail");
}

fn keeps_schedule_due_when_host_cannot_parse_it(env: &TestEnvironment) {
    env.run_successfully("schedule add act --cron @hourly --timezone Europe/Berlin");
    let mut sql = env.connect_sql();
    let set_zone = |from: &str, to: &str| {
        format!("UPDATE shiftboss_schedules SET definition = replace(definition, '{from}', '{to}')")
    };
    sql.run_sql(&format!(
        "{}, next_at = next_at - 3600000000, wake_at = 1",
        set_zone("Europe/Berlin", "Mars/Olympus")
    ));
    assert_contains(&env.run_cli("schedule run").stderr, "cannot tick");
    env.wait_for_doctor_problem("schedule act cannot tick");
    sql.run_sql(&set_zone("Mars/Olympus", "Europe/Berlin"));
    assert_contains(&env.run_successfully("schedule run"), "Enqueued 1 job");
}

fn moves_waiting_jobs_to_handler_queue(env: &TestEnvironment) {
    let build_command = |settings: Value| {
        let program = get_repository_root().join("tests/libraries/threaded_worker.py");
        format!(
            "flush -- python3 '{}' '{}'",
            program.display(),
            json!({ "handlers": { "charge": settings, "mail": {} } })
        )
    };
    let keyed = env.dispatch_job("charge --idempotency-key i --unique-key u", json!({}));
    let delayed = env.dispatch_job("charge --delay 1h", json!({}));
    let explicit = env.dispatch_job("charge --queue default", json!({}));
    let other = env.dispatch_job("mail", json!({}));
    env.dispatch_jobs(400, "charge", json!({}));
    env.connect_sql().run_sql("INSERT INTO shiftboss_inbox (handler) VALUES ('charge')");
    env.run_successfully("pause billing");
    let due_at = env.get_job(delayed)["due_at"].take();
    env.run_successfully(&build_command(json!({ "queue": "billing" })));
    assert_eq!(env.list_started_ids(), [explicit, other]);
    assert_eq!(env.run_json("status --queue billing")["queues"][0]["pending"], 402);
    assert_eq!(
        json!([env.get_job(delayed)["queue"], env.get_job(delayed)["due_at"]]),
        json!(["billing", due_at])
    );
    for flag in ["--idempotency-key i", "--unique-key u"] {
        assert_eq!(env.dispatch_job(&format!("charge {flag}"), json!({})), keyed);
    }

    env.run_successfully(&build_command(json!({})));
    assert_eq!(env.count_jobs("completed"), 2, "jobs stay in a paused queue");
    env.run_successfully("resume billing");
    env.run_successfully(&build_command(json!({})));
    assert_eq!(
        [env.count_jobs("completed"), env.count_jobs("delayed"), env.count_jobs("pending")],
        [404, 1, 0]
    );
    assert_ne!(env.dispatch_job("charge --unique-key u", json!({})), keyed);
}

fn preserves_unknown_policy_keys_on_write(env: &TestEnvironment) {
    env.write_config("[handlers.act]\nqueue = 'mail'");
    env.run_successfully("flush -- ./test-worker");
    env.create_token("restricted --role viewer");
    let future_webhook = json!({ "id": 7, "event": "future_event", "url": "", "secret": "" });
    edit_policy(env, |policy| {
        policy["future"] = json!({ "a": 1 });
        policy["handlers"]["act"]["future"] = json!(2);
        policy["paused"]["held"] = json!("future_mode");
        (policy["webhooks"], policy["last_webhook"]) = (json!([future_webhook]), json!(7));
        policy["tokens"]
            .as_object_mut()
            .unwrap()
            .values_mut()
            .for_each(|token| token["grant"]["future"] = json!(3));
    });
    env.write_config("[handlers.act]\nqueue = 'other'");
    env.dispatch_job("act --queue held", json!({}));
    env.run_successfully("flush --queue held -- ./test-worker");
    env.run_successfully("webhook add job.buried http://127.0.0.1:9/hook");
    env.create_token("second --role viewer");

    let policy = read_policy(env);
    assert_eq!(
        json!([
            policy["future"]["a"],
            policy["handlers"]["act"]["future"],
            policy["paused"]["held"]
        ]),
        json!([1, 2, "future_mode"])
    );
    assert_eq!(
        (&policy["webhooks"][0], policy["tokens"].as_object().unwrap().len()),
        (&future_webhook, 2)
    );
    assert_eq!(
        (env.count_jobs("pending"), env.run_json("token list").as_array().unwrap().len()),
        (1, 1)
    );
    env.wait_for_doctor_problem("unknown key `future`");
}

fn blocks_only_jobs_of_unsupported_limit(env: &TestEnvironment) {
    env.write_config("lease = '2s'\n[limits.l]\nconcurrency = 9\n[handlers.act]\nlimit = 'l'");
    env.run_successfully("flush -- ./test-worker");
    edit_policy(env, |policy| policy["limits"]["l"]["burst"] = json!(5));
    let [limited, unlimited] = ["act", "other"].map(|handler| env.dispatch_job(handler, json!({})));
    env.assert_command_fails(1, "flush -- ./test-worker", "unknown field `burst`");
    assert_eq!(
        json!([env.get_job(limited)["status"], env.get_job(unlimited)["status"]]),
        json!(["pending", "completed"])
    );
    assert_eq!(read_policy(env)["limits"]["l"]["burst"], 5);
}
