//! The Python library: isolation between jobs, handler classification and database connections.

use crate::{libraries::scenarios, support::*};

const DJANGO: Prerequisite = Prerequisite::from_package(
    "Django and psycopg",
    "target/python/bin/python -c 'import django, psycopg'",
);

register_tests! {
    SQLITE => [
        restores_process_state_after_job,
        fails_only_job_that_raises_base_exception,
        resets_signal_handlers_and_pipes_in_child_processes,
        isolates_leaked_task_from_later_job,
        keeps_event_loop_running_after_leaked_callback,
        isolates_leaked_timer_from_later_job,
        allows_timer_to_terminate_its_own_job,
        runs_wrapped_async_handlers_concurrently,
        completes_wrappers_that_return_value_or_future,
        serializes_sync_handlers_in_mixed_worker,
        runs_sync_handlers_on_requested_threads,
        runs_finally_blocks_on_cancel_in_mixed_worker,
        encodes_common_result_types,
        completes_job_with_invalid_result,
        fails_only_job_with_invalid_delay,
        parses_durations_like_cli,
        interprets_zoneless_times_as_local,
        raises_on_invalid_enqueue_options,
        runs_worker_under_launcher,
    ],
    ALL_DATABASES => [rolls_back_open_transaction if PYTHON_DRIVERS],
    SERVER_DATABASES => [
        fails_at_most_one_job_after_disconnect if PYTHON_DRIVERS,
        enqueues_with_every_cursor_type_and_charset if PYTHON_DRIVERS,
    ],
    POSTGRES => [
        reconnects_django_automatically if DJANGO,
        rolls_back_django_transaction_after_job if DJANGO,
        resets_django_session_settings_after_job if DJANGO,
        uses_one_connection_in_mixed_django_worker if DJANGO,
    ],
}

/// Writes the script `fixture`. `arguments` starts with a file in `tests/libraries/python`.
fn install_fixture(env: &TestEnvironment, arguments: &str) {
    let directory = get_repository_root().join("tests/libraries/python");
    let command = format!("{} '{}'/{arguments}", get_python_command(), directory.display());
    scenarios::install_fixture(env, &command);
}

fn restores_process_state_after_job(env: &TestEnvironment) {
    for mode in ["sync", "mixed"] {
        install_fixture(env, &format!("isolation.py {mode}"));
        let calls = [
            ("change_state", json!({})),
            ("reconfigure_streams", json!({})),
            ("invalidate_stdout", json!("wrap")),
            ("invalidate_stdout", json!("reopen")),
            ("invalidate_stdout", json!("close")),
            ("reconfigure_streams", json!({})),
        ];
        scenarios::assert_state_is_restored(env, &calls);
        let calls = ["close_event_loop", "use_event_loop"].map(|name| (name, json!({})));
        assert_eq!(scenarios::run_jobs(env, &calls)[1]["result"], false);
    }
}

fn fails_only_job_that_raises_base_exception(env: &TestEnvironment) {
    for mode in ["sync", "mixed", "serve"] {
        install_fixture(env, &format!("isolation.py {mode}"));
        let mut calls =
            Vec::from(["exit", "interrupt"].map(|kind| ("raise_base_exception", json!(kind))));
        calls.extend((mode != "sync").then_some(("exit_async", json!({}))));
        let jobs = scenarios::run_jobs(env, &calls);
        for (job, expected) in jobs.iter().zip(["SystemExit", "KeyboardInterrupt", "SystemExit"]) {
            assert_eq!(get_column(&job["attempts"], "outcome"), json!(["failed"]), "{job}");
            assert_eq!(job["error"]["type"], expected);
        }
    }
}

fn resets_signal_handlers_and_pipes_in_child_processes(env: &TestEnvironment) {
    for mode in ["sync", "mixed"] {
        install_fixture(env, &format!("isolation.py {mode}"));
        let calls =
            ["fork_pool", "spawn_pool", "return_in_forked_child"].map(|name| (name, json!({})));
        let jobs = Value::from(scenarios::run_jobs(env, &calls));
        assert_eq!(get_column(&jobs, "result"), json!([[true, "/dev/null"], 7, 0]), "{jobs}");
    }
}

fn isolates_leaked_task_from_later_job(env: &TestEnvironment) {
    for mode in ["mixed", "serve"] {
        install_fixture(env, &format!("isolation.py {mode}"));
        let mut supervisor = env.start_cli("work --max-workers 1 -- ./fixture");
        let origin = env.dispatch_job("leak_task", json!({}));
        env.wait_for_status(origin, "completed");
        let later = env.dispatch_job("wait_after_task", json!({}));
        assert_eq!(env.wait_for_status(later, "completed")["result"], 1000);
        assert_eq!(env.get_outcomes(later), "completed");
        supervisor.wait_for_log(&format!("of job {origin} (leak_task)"));
        supervisor.stop_gracefully();
        std::fs::remove_file(env.get_path("gate")).unwrap();
    }
}

fn keeps_event_loop_running_after_leaked_callback(env: &TestEnvironment) {
    for (mode, action) in
        [("mixed", "exit"), ("mixed", "stop"), ("serve", "exit"), ("serve", "stop")]
    {
        install_fixture(env, &format!("isolation.py {mode}"));
        let mut supervisor = env.start_cli("work --max-workers 1 -- ./fixture");
        let origin = env.dispatch_job("leak_callback", json!(action));
        let pid = env.wait_for_status(origin, "completed")["result"].clone();
        let later = env.dispatch_job("wait_after_callback", json!({}));
        assert_eq!(env.wait_for_status(later, "completed")["result"], pid, "{mode} {action}");
        supervisor.wait_for_log(&format!("job {origin} (leak_callback)"));
        supervisor.stop_gracefully();
    }
}

fn isolates_leaked_timer_from_later_job(env: &TestEnvironment) {
    for mode in ["sync", "mixed", "serve"] {
        install_fixture(env, &format!("isolation.py {mode}"));
        for action in ["exit", "interrupt", "flush"] {
            let mut supervisor = env.start_cli("work --max-workers 1 -- ./fixture");
            let origin = env.dispatch_job("leak_timer", json!(action));
            let pid = env.wait_for_status(origin, "completed")["result"].clone();
            let later = env.dispatch_job("wait_after_timer", json!({}));
            if action != "flush" {
                supervisor.wait_for_log("a timer that outlived its job");
                env.write_file("gate", "");
            }
            assert_eq!(env.wait_for_status(later, "completed")["result"], pid, "{mode} {action}");
            let next =
                env.wait_for_status(env.dispatch_job("wait_after_timer", json!({})), "completed");
            assert_eq!(next["result"] == pid, action == "flush", "{mode} {action}");
            supervisor.stop_gracefully();
            for name in ["started", "gate"] {
                std::fs::remove_file(env.get_path(name)).unwrap();
            }
        }
    }
}

fn allows_timer_to_terminate_its_own_job(env: &TestEnvironment) {
    for mode in ["sync", "mixed"] {
        install_fixture(env, &format!("isolation.py {mode}"));
        let mut supervisor = env.start_cli("work --max-workers 1 -- ./fixture");
        env.wait_for_status(env.dispatch_job("exit_from_timer", json!({})), "buried");
        supervisor.stop_gracefully();
    }
}

fn runs_wrapped_async_handlers_concurrently(env: &TestEnvironment) {
    let cases = [
        ("", "", "lambda"),
        ("", "", "task"),
        ("", "--concurrency 20", "decorated"),
        ("mixed", "", "decorated"),
        ("mixed", "", "partial"),
        ("mixed", "", "object"),
    ];
    for (index, (mode, flags, handler)) in (1..).zip(cases) {
        install_fixture(env, &format!("handlers.py {mode}"));
        env.dispatch_jobs(20, handler, json!(20));
        let last = env.dispatch_job("use_main_thread", json!({}));
        env.run_successfully(&format!("flush --max-workers 1 {flags} -- ./fixture"));
        assert_eq!(env.count_jobs("completed"), 21 * index);
        assert_eq!(env.get_job(last - 1)["result"], handler);
    }
}

fn completes_wrappers_that_return_value_or_future(env: &TestEnvironment) {
    install_fixture(env, "handlers.py");
    let calls = ["synchronized", "generator", "gather", "gather", "synchronized", "generator"];
    let jobs = Value::from(scenarios::run_jobs(env, &calls.map(|name| (name, json!({})))));
    let expected = json!(["synchronized", [1, 2], [7], [7], "synchronized", [1, 2]]);
    assert_eq!(get_column(&jobs, "result"), expected, "{jobs}");
}

/// Asserts that exactly `thread_count` of five blocking jobs start, while an async job completes.
fn assert_thread_count(env: &TestEnvironment, mode: &str, thread_count: i64) {
    install_fixture(env, &format!("handlers.py {mode}"));
    env.dispatch_jobs(5, "wait_for_gate", json!({}));
    let mut supervisor = env.start_cli("work --max-workers 1 -- ./fixture");
    let has_started = |id: i64| env.get_path(&format!("started-{id}")).exists();
    wait_until("the jobs to start", || (1..=thread_count).all(has_started));
    if mode == "mixed" {
        env.wait_for_status(env.dispatch_job("object", json!(1)), "completed");
    }
    // The remaining jobs stay pending, so other workers can claim them.
    env.wait_for_job_count("pending", 5 - thread_count);
    assert!(!has_started(thread_count + 1));
    env.write_file("gate", "");
    let get_thread = |id| env.wait_for_status(id, "completed")["result"].to_string();
    let threads = std::collections::BTreeSet::from_iter((1..=5).map(get_thread));
    assert_eq!(threads.len() as i64, thread_count);
    supervisor.stop_gracefully();
}

fn serializes_sync_handlers_in_mixed_worker(env: &TestEnvironment) {
    assert_thread_count(env, "mixed", 1);
}

fn runs_sync_handlers_on_requested_threads(env: &TestEnvironment) {
    assert_thread_count(env, "threads=3", 3);
}

fn runs_finally_blocks_on_cancel_in_mixed_worker(env: &TestEnvironment) {
    install_fixture(env, "isolation.py mixed");
    let id = env.dispatch_job("wait_for_cancel", json!({}));
    let mut supervisor = env.start_cli("work -- ./fixture");
    wait_until("the job to start", || env.get_path("started").exists());
    env.run_cli(&format!("cancel {id}"));
    env.wait_for_status(id, "cancelled");
    assert!(env.get_path("finally-ran").exists());
    supervisor.stop_gracefully();
}

fn encodes_common_result_types(env: &TestEnvironment) {
    install_fixture(env, "handlers.py");
    let expected = json!([
        "0.10", "2020-01-02T03:04:05+00:00", "2020-01-02", 60.0,
        { "00000000-0000-0000-0000-000000000001": ["red"] }, "a/b", { "total": "5" },
    ]);
    let jobs = scenarios::run_jobs(env, &[("return_common_types", json!({}))]);
    assert_eq!(jobs[0]["result"], expected);
}

fn completes_job_with_invalid_result(env: &TestEnvironment) {
    install_fixture(env, "handlers.py");
    scenarios::assert_invalid_results_complete(env);
}

fn fails_only_job_with_invalid_delay(env: &TestEnvironment) {
    install_fixture(env, "handlers.py");
    scenarios::assert_invalid_delays_fail(env);
}

fn parses_durations_like_cli(env: &TestEnvironment) {
    install_fixture(env, "producer.py");
    scenarios::assert_durations_match_the_command_line(env);
}

fn interprets_zoneless_times_as_local(env: &TestEnvironment) {
    install_fixture(env, "producer.py");
    scenarios::assert_times_are_local(env);
}

fn raises_on_invalid_enqueue_options(env: &TestEnvironment) {
    install_fixture(env, "producer.py");
    scenarios::assert_invalid_options_raise(env);
}

fn runs_worker_under_launcher(env: &TestEnvironment) {
    install_fixture(env, "handlers.py");
    scenarios::assert_runs_under_a_launcher(env);
}

fn rolls_back_open_transaction(env: &TestEnvironment) {
    for mode in ["dbapi", "dbapi mixed"] {
        install_fixture(env, &format!("databases.py {mode}"));
        scenarios::assert_transactions_are_rolled_back(env, "query");
    }
}

fn fails_at_most_one_job_after_disconnect(env: &TestEnvironment) {
    install_fixture(env, "databases.py dbapi");
    assert!(scenarios::count_failures_after_disconnect(env, "query") <= 1);
    install_fixture(env, "databases.py dbapi mixed");
    assert!(scenarios::count_failures_after_disconnect(env, "query") <= 1);
}

fn enqueues_with_every_cursor_type_and_charset(env: &TestEnvironment) {
    install_fixture(env, "producer.py");
    scenarios::assert_text_is_unaltered(env, "cursors", 10);
}

fn reconnects_django_automatically(env: &TestEnvironment) {
    let cases = [
        ("django", "query"),
        ("django-persistent", "query"),
        ("django-persistent mixed", "query"),
        ("django-persistent mixed", "query_async"),
    ];
    for (mode, handler) in cases {
        install_fixture(env, &format!("databases.py {mode}"));
        assert_eq!(scenarios::count_failures_after_disconnect(env, handler), 0, "{mode}");
    }
}

fn rolls_back_django_transaction_after_job(env: &TestEnvironment) {
    for mode in ["django", "django-persistent"] {
        install_fixture(env, &format!("databases.py {mode}"));
        for handler in ["query", "leak_atomic_block"] {
            scenarios::assert_transactions_are_rolled_back(env, handler);
        }
    }
}

fn resets_django_session_settings_after_job(env: &TestEnvironment) {
    let cases = [("", "query"), ("mixed", "query_async"), ("mixed", "query_in_thread")];
    for (mode, handler) in cases {
        install_fixture(env, &format!("databases.py django-persistent {mode}"));
        let mut supervisor = env.start_cli("work --max-workers 1 -- ./fixture");
        let run_query = |statement: &str| {
            let id = env.dispatch_job(handler, json!([statement]));
            env.wait_for_status(id, "completed")["result"].clone()
        };
        for statement in [
            "SET default_transaction_read_only = on",
            "SELECT 1; /* comment */ set session default_transaction_read_only = on",
            "SELECT set_config('default_transaction_read_only', 'on', false)",
        ] {
            run_query(statement);
            assert_eq!(run_query("SHOW transaction_read_only"), "off", "{handler}: {statement}");
        }
        let backend_pid = run_query("SELECT pg_backend_pid()");
        run_query("BEGIN; SET LOCAL lock_timeout = 1; COMMIT");
        assert_eq!(run_query("SELECT pg_backend_pid()"), backend_pid, "{handler}");
        supervisor.stop_gracefully();
    }
}

fn uses_one_connection_in_mixed_django_worker(env: &TestEnvironment) {
    install_fixture(env, "databases.py django-persistent mixed");
    env.dispatch_jobs(200, "run_slow_query", json!(["SELECT pg_backend_pid()"]));
    env.run_successfully("flush --max-workers 4 -- ./fixture");
    let jobs = env.run_json("list --limit 200");
    let get_result = |job: &Value| env.get_job(job["id"].as_i64().unwrap())["result"].as_i64();
    let sample = jobs.as_array().unwrap().iter().step_by(8);
    let backends = std::collections::BTreeSet::from_iter(sample.map(get_result));
    assert!(backends.len() <= 4 && !backends.contains(&None), "{backends:?}");
}
