//! Conditions specific to database servers: clock skew, poolers, contention and bloat.

use std::thread;

use crate::support::*;

register_tests! {
    SERVER_DATABASES => [tolerates_clock_skew if Prerequisite::from_package("faketime", "faketime -f +1m true")],
    POSTGRES => [
        runs_jobs_once_through_pooler if Prerequisite::from_package("PgBouncer", "PATH=$PATH:/usr/sbin pgbouncer --version"),
        neither_listens_nor_notifies_without_wakeups,
        reports_long_transaction,
    ],
    MYSQL => [reports_no_deadlock_under_contention],
}

fn tolerates_clock_skew(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&[if env.db == Db::Mysql {
        "--default-time-zone=+09:00"
    } else {
        "--timezone=Asia/Tokyo"
    }]);
    env.write_config("lease = '3s'");
    let long = env.dispatch_job("act", json!({ "gate": "go" }));
    let later = env.dispatch_job("act --delay 5m", json!({}));
    env.connect_sql().run_sql("INSERT INTO shiftboss_inbox (handler, delay) VALUES ('act', '5m')");
    env.run_successfully("schedule add other --every 1s --overlap allow --missed all");
    let _supervisors =
        [("+10m", "America/Santiago"), ("-10m", "Asia/Kolkata")].map(|(skew, zone)| {
            std::fs::create_dir(env.get_path(skew)).unwrap();
            let mut command = env.build_shell_command(&format!(
                "exec faketime -f {skew} shiftboss work --workers 2 -- ./test-worker"
            ));
            command
                .env("DONT_FAKE_MONOTONIC", "1")
                .env("TZ", zone)
                .env("TMPDIR", env.get_path(skew));
            env.spawn_process(command)
        });
    wait_until("two leases to pass", || env.count_jobs("completed") >= 6);
    env.open_gate("go");
    env.wait_for_status(long, "completed");
    assert_eq!(
        (&*env.get_outcomes(long), &*env.get_outcomes(later), env.count_jobs("delayed")),
        ("completed", "", 2)
    );

    let created_at = parse_epoch_seconds(&env.get_job(long)["created_at"]);
    let ticks = env.run_json("list --schedule other");
    let ticks = ticks.as_array().unwrap();
    let elapsed_seconds = parse_epoch_seconds(&ticks[0]["created_at"]) - created_at;
    assert!(
        (elapsed_seconds - 4.0..=elapsed_seconds).contains(&(ticks.len() as f64)),
        "{} ticks in {elapsed_seconds}s",
        ticks.len()
    );
    assert!((parse_epoch_seconds(&env.get_job(long)["finished_at"]) - created_at).abs() < 120.0);
}

fn runs_jobs_once_through_pooler(env: &TestEnvironment) {
    let (server, port) = (env.start_dedicated_server(&[]), find_free_port());
    let settings = format!(
        "[databases]\n* = host=127.0.0.1 port={} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2",
        server.port
    );
    std::fs::write(server.directory.path().join("pooler.ini"), settings).unwrap();
    let _pooler = env.spawn_process(server.build_command("pgbouncer", &["pooler.ini"]));
    let url = env.get_database_url().replace(&server.port.to_string(), &port.to_string());
    wait_until("the pooler", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let database_flag = format!("--database {url}");

    env.write_config("[limits.few]\nconcurrency = 2\n[handlers.other]\nlimit = 'few'");
    let mut supervisors = ["a", "b"]
        .map(|host| env.start_supervisor_on_host(host, &format!("--workers 2 {database_flag}")));
    env.dispatch_jobs(500, &format!("act {database_flag}"), json!({}));
    env.dispatch_jobs(50, &format!("other {database_flag}"), json!({ "partition": [0, 2, 1] }));
    env.dispatch_job(&format!("act --delay 200ms --unique-key k {database_flag}"), json!({}));
    env.connect_sql().run_sql("INSERT INTO shiftboss_inbox (handler) VALUES ('act')");
    env.wait_for_job_count("completed", 552);
    assert_eq!(env.list_starts().len(), 552);
    env.run_successfully(&format!("status {database_flag}"));
    for supervisor in &mut supervisors {
        supervisor.stop_gracefully();
        assert_contains(&supervisor.read_log(), "found by polling");
        assert!(!supervisor.read_log().contains("failed to"));
    }
}

/// Inserts `job_count` jobs from each of `client_count` connections, one per transaction, and calls
/// `poll` until they finish.
fn run_producers(
    env: &TestEnvironment,
    client_count: usize,
    job_count: usize,
    mut poll: impl FnMut(),
) {
    let connections: Vec<SqlConnection> = (0..client_count).map(|_| env.connect_sql()).collect();
    thread::scope(|scope| {
        let insert = "BEGIN; INSERT INTO shiftboss_inbox (handler) VALUES ('act'); COMMIT";
        let spawn_producer = |mut sql: SqlConnection| {
            scope.spawn(move || (0..job_count).for_each(|_| drop(sql.run_sql(insert))))
        };
        let producers: Vec<_> = connections.into_iter().map(spawn_producer).collect();
        while !producers.iter().all(|producer| producer.is_finished()) {
            poll();
        }
    });
}

fn neither_listens_nor_notifies_without_wakeups(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&[]);
    for (round, wakeups) in [(1, false), (2, true)] {
        env.write_config(&format!("wakeups = {wakeups}"));
        let (mut supervisor, mut sql) = (env.start_supervisor("--workers 2"), env.connect_sql());
        let lock_count_query = "SELECT count(*) FROM pg_locks JOIN pg_stat_activity USING (pid)
                      WHERE locktype = 'object' AND application_name <> 'shiftboss'
                        AND mode = 'AccessExclusiveLock'";
        run_producers(env, 64, 15, || assert!(wakeups || sql.query_integer(lock_count_query) == 0));
        env.wait_for_job_count("completed", round * 64 * 15);
        let listeners = "SELECT count(*) FROM pg_stat_activity
                         WHERE query LIKE 'SELECT setval(%NOT BETWEEN%'";
        wait_until("the listener count to match `wakeups`", || {
            sql.query_integer(listeners) == i64::from(wakeups)
        });
        supervisor.stop_gracefully();
    }
}

fn reports_long_transaction(env: &TestEnvironment) {
    env.write_config("lease = '2s'");
    let mut supervisor = env.start_supervisor("");
    let mut long_transaction = env.connect_sql();
    let pid = long_transaction
        .query_integer("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_backend_pid()");
    env.connect_sql().run_sql(
        "DO 'BEGIN FOR i IN 1..3000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END'",
    );
    supervisor.wait_for_log(&format!("PostgreSQL backend {pid} (user test"));
    env.wait_for_status(env.dispatch_job("act", json!({})), "completed");
    supervisor.stop_gracefully();
}

fn reports_no_deadlock_under_contention(env: &TestEnvironment) {
    env.write_config("retention = '1s'");
    env.dispatch_jobs(10_000, "act --delay 2s", json!({}));
    let mut supervisors =
        ["a", "b", "c", "d"].map(|host| env.start_supervisor_on_host(host, "--workers 8"));
    env.wait_for_starts(1);
    run_producers(env, 8, 100, || drop(env.run_successfully("recover")));
    wait_until("every job to be run and pruned", || {
        env.connect_sql().query_integer(
            "SELECT (SELECT count(*) FROM shiftboss_jobs) + (SELECT count(*) FROM shiftboss_inbox)",
        ) == 0
    });
    assert_eq!(env.list_starts().len(), 10_800);
    for supervisor in &mut supervisors {
        supervisor.stop_gracefully();
        assert!(!supervisor.read_log().contains("failed to"));
    }
}
