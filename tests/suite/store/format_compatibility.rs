//! Every later format must read data of format 1 unchanged, and continue its jobs and runs.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [migrates_format_1_store_completely, replays_version_1_export],
    POSTGRES => [
        detects_format_1_store_despite_url_schema,
        migrates_without_deadlocking_dispatch,
        retries_migration_after_deadlock,
    ],
}

const ROWS: &str = include_str!("../../formats/1/rows.sql");

/// The timestamp of the fixture's last row, in microseconds since the Unix epoch.
const WRITTEN_AT: i64 = 1_799_083_728_097_000;

/// Moves the timestamps in `rows` forward by whole hours, so that they are recent on any date. A
/// timestamp is a 16-digit integer no earlier than one hour before `WRITTEN_AT`.
fn shift_times(rows: &str) -> String {
    const HOUR: i64 = 3_600_000_000;
    let offset = (jiff::Timestamp::now().as_microsecond() - WRITTEN_AT) / HOUR * HOUR;
    let tokens = rows
        .as_bytes()
        .chunk_by(|left, right| left.is_ascii_alphanumeric() == right.is_ascii_alphanumeric());
    let shifted = tokens.map(|token| str::from_utf8(token).unwrap()).map(|token| {
        match token.parse::<i64>() {
            Ok(time) if time >= WRITTEN_AT - HOUR && token.len() == 16 => {
                (time + offset).to_string()
            }
            _ => token.to_owned(),
        }
    });
    shifted.collect()
}

/// Creates a format 1 store with SQL only, without running the binary.
fn restore_format_1_store(env: &TestEnvironment, webhook: &str) {
    let (now, setup_sql, sequence_sql) = match env.db {
        Db::Sqlite => (
            "CAST(unixepoch('subsec') * 1000000 AS INTEGER)",
            "PRAGMA journal_mode = WAL;",
            "UPDATE @job_ids SET last = 14; UPDATE @run_ids SET last = 2",
        ),
        Db::Postgres => (
            "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint",
            "",
            "SELECT setval('@job_ids', 14), setval('@run_ids', 2),
                    setval('@instances_id_seq', 2), setval('@inbox_id_seq', 2), setval('@events_id_seq', 10)",
        ),
        Db::Mysql => (
            "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
            "SET sql_mode = 'STRICT_ALL_TABLES,NO_BACKSLASH_ESCAPES';",
            "ALTER TABLE @job_ids AUTO_INCREMENT = 15; ALTER TABLE @run_ids AUTO_INCREMENT = 3",
        ),
    };
    let expand_sql = |sql: &str| sql.replace(['@', '#'], "shiftboss_").replace("{now}", now);
    let tables = get_repository_root().join(format!("migrations/{}/001_jobs.sql", env.db.as_str()));
    if env.db == Db::Sqlite {
        std::fs::File::create(env.get_database_url()).unwrap();
    }
    let mut sql = env.connect_sql();
    sql.run_sql(&expand_sql(&std::fs::read_to_string(tables).unwrap()));
    sql.run_sql(&expand_sql(&format!(
        "{setup_sql} CREATE TABLE @migrations (format bigint PRIMARY KEY, applied_at bigint)"
    )));
    let values =
        if env.db == Db::Postgres { ") OVERRIDING SYSTEM VALUE VALUES\n" } else { ") VALUES\n" };
    sql.run_sql(
        &shift_times(ROWS).replace(") VALUES\n", values).replace("http://127.0.0.1:9", webhook),
    );
    sql.run_sql(&expand_sql(sequence_sql));
}

fn join_column(rows: Value, field: &str) -> String {
    let cells = rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap());
    Vec::from_iter(cells).join(" ")
}

fn migrates_format_1_store_completely(env: &TestEnvironment) {
    let endpoint = WebhookEndpoint::start_server();
    restore_format_1_store(env, &endpoint.url);
    env.write_config(
        "retention = 'forever'
         [limits.one]
         concurrency = 1
         per_key = true
         [handlers.hang]
         limit = 'one'",
    );
    env.run_successfully("migrate");
    assert_eq!(
        join_column(env.run_json("list"), "status"),
        "buried processing pending processing pending completed completed completed completed \
         pending cancelled failed buried completed"
    );
    assert_contains(
        &env.run_successfully("inspect 1 --json"),
        r#"{"text":"é","big":12345678901234567890123}"#,
    );
    assert_eq!(env.get_job(2)["attempts"][0]["output"], "trying\n");
    assert_eq!(env.get_job(11)["progress"], json!({ "done": 7 }));
    assert_eq!(env.run_json("inspect i1")["id"], 9);
    for (command, expected) in [
        ("status", "later (paused)"),
        ("dlq", "Broken"),
        ("audit", "workflow approve"),
        ("log --job 2", "no luck"),
        ("schedule list", "often"),
        ("instances", "old-host"),
        ("token list", "viewer"),
        ("workflow artifact 1 note", "kept"),
    ] {
        assert_contains(&env.run_successfully(command), expected);
    }
    let token = ROWS.split_whitespace().find(|word| word.starts_with("sbt_")).unwrap();
    let api = env.start_api_server("serve {}");
    assert_contains(
        &env.run_command(env.build_shell_command(&format!(
            "env -u SHIFTBOSS_DATABASE shiftboss --server {} --token {token} inspect 2",
            api.url
        )))
        .stdout,
        "no luck",
    );
    assert_eq!(env.dispatch_job("echo --idempotency-key first", json!({})), 1);
    assert_eq!(env.dispatch_job("echo --unique-key u", json!({})), 5);

    env.run_successfully("resume later");
    env.run_successfully("workflow signal 2 go");
    let _supervisor = env.start_supervisor("--queue default,later");
    assert_eq!(env.wait_for_run(1, "completed")["state"]["out"][1]["item"], 2);
    env.wait_for_status(10, "completed");
    env.wait_for_status(13, "cancelled");
    wait_until("the dead host's job to be recovered", || env.get_outcomes(11).starts_with("lost"));
    wait_until("the inbox to be read", || env.run_json("inspect i2")["result"] == json!([2]));
    assert_contains(&endpoint.wait_for_requests("/hook", 1)[0].body, "an operator buried it");
}

fn replays_version_1_export(env: &TestEnvironment) {
    env.write_file("run.json", include_str!("../../formats/1/run.json"));
    assert_eq!(env.run_json("workflow replay run.json")["id"], 1);
    env.run_successfully("workflow signal 2 go");
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.wait_for_run(1, "completed")["state"]["out"][1]["item"], 2);
}

fn detects_format_1_store_despite_url_schema(env: &TestEnvironment) {
    restore_format_1_store(env, "http://127.0.0.1:9");
    let flag = format!("--database '{}?schema=app'", env.get_database_url());
    for _ in 0..2 {
        env.assert_command_fails(1, &format!("migrate {flag}"), "kept its store in public");
        env.run_successfully(&format!("migrate {flag} --schema public"));
    }
    env.run_successfully(&format!("migrate {flag} --schema app"));
    assert_eq!(env.run_json(&format!("list {flag}")), json!([]));
}

/// A dispatch writes to `jobs` and then to `ready`.
fn migrates_without_deadlocking_dispatch(env: &TestEnvironment) {
    restore_format_1_store(env, "http://127.0.0.1:9");
    let mut dispatch_connection = env.connect_sql();
    dispatch_connection.run_sql("BEGIN; LOCK shiftboss_jobs IN ROW EXCLUSIVE MODE");
    let mut migration = env.start_cli("migrate");
    let count_waiters = "SELECT count(*) FROM pg_locks
        WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid)) AND NOT granted";
    wait_until("the migration to block", || dispatch_connection.query_integer(count_waiters) > 0);
    dispatch_connection.run_sql("LOCK shiftboss_ready IN ROW EXCLUSIVE MODE NOWAIT; COMMIT");
    assert_eq!(migration.wait_for_exit_code(), 0);
}

fn retries_migration_after_deadlock(env: &TestEnvironment) {
    restore_format_1_store(env, "http://127.0.0.1:9");
    // A sequence is not transactional, so only the first try fails.
    env.connect_sql().run_sql(
        "CREATE SEQUENCE tries;
         CREATE FUNCTION fail_first_try() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             IF nextval('tries') = 1 THEN RAISE deadlock_detected; END IF;
             RETURN NULL;
         END $$;
         CREATE TRIGGER fail_first_try AFTER INSERT ON shiftboss_migrations
             EXECUTE FUNCTION fail_first_try()",
    );
    assert_eq!(env.run_json("migrate")["format_found"], 1);
    assert!(env.connect_sql().query_integer("SELECT last_value FROM tries") > 1);
}
