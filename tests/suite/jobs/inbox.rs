//! Enqueueing with an SQL `INSERT`.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        admits_row_only_after_commit,
        admits_row_committed_out_of_order,
        maps_columns_to_dispatch_options,
        buries_invalid_row_and_admits_others,
        holds_rows_while_queue_rejects_jobs,
    ],
}

fn format_insert(columns: &str, values: &str) -> String {
    format!("INSERT INTO shiftboss_inbox ({columns}) VALUES ({values})")
}

fn admits_row_only_after_commit(env: &TestEnvironment) {
    env.write_config("[handlers.echo]\nqueue = 'mail'");
    env.run_successfully("flush -- ./test-worker");
    let (mut sql, payload) = (env.connect_sql(), r#"{"z":1.50,"a":9007199254740993,"é":"🚀"}"#);
    let row = format_insert("handler, payload", &format!("'echo', '{payload}'"));
    sql.run_sql(&format!("BEGIN; {row}; ROLLBACK; BEGIN; {row}; COMMIT"));
    let receipt = format!("i{}", sql.query_integer("SELECT id FROM shiftboss_inbox"));
    assert_eq!(env.run_json("status --queue mail")["queues"][0]["pending"], 1);
    assert_eq!(env.run_json(&format!("inspect {receipt}"))["status"], "pending");

    env.run_successfully("flush -- ./test-worker");
    assert_contains(
        &env.run_successfully(&format!("inspect {receipt} --json")),
        &format!(r#""result":{payload}"#),
    );
    assert_eq!(env.count_jobs("completed"), 1);
    sql.run_sql(&row);
    assert_ne!(format!("i{}", sql.query_integer("SELECT id FROM shiftboss_inbox")), receipt);
    env.assert_command_fails(1, "inspect i99", "no job i99");
}

fn admits_row_committed_out_of_order(env: &TestEnvironment) {
    let (mut supervisor, mut slow_connection) = (env.start_supervisor(""), env.connect_sql());
    slow_connection.run_sql(&format!("BEGIN; {}", format_insert("handler", "'act'")));
    // SQLite has one writer at a time.
    let other_job_count = i64::from(env.db != Db::Sqlite);
    if other_job_count > 0 {
        env.connect_sql().run_sql(&format_insert("handler", "'other'"));
        env.wait_for_job_count("completed", 1);
    }
    slow_connection.run_sql("COMMIT");
    env.wait_for_job_count("completed", other_job_count + 1);
    supervisor.stop_gracefully();
}

fn maps_columns_to_dispatch_options(env: &TestEnvironment) {
    let due_date =
        (jiff::Timestamp::now() + Duration::from_secs(2 * 86_400)).strftime("%Y-%m-%d").to_string();
    env.run_successfully("migrate");
    let mut sql = env.connect_sql();
    for (columns, values) in [
        (
            "queue, priority, max_attempts, timeout, backoff, limit_key, cost",
            "'q', -3, 7, '5m', '1s,2s', 'k', 2",
        ),
        ("delay, expires", "'1h', '2h'"),
        ("run_at", &*format!("'{due_date} 00:00:00'")),
        ("idempotency_key, delay", "'same', 90"),
        ("idempotency_key", "'same'"),
        ("unique_key, delay", "'same', 90"),
        ("unique_key", "'same'"),
    ] {
        sql.run_sql(&format_insert(&format!("handler, {columns}"), &format!("'act', {values}")));
    }
    let inserted_at = parse_epoch_seconds(&env.run_json("inspect i2")["created_at"]);
    env.run_successfully("flush -- ./test-worker");
    let get_row_job = |row: i64| env.run_json(&format!("inspect i{row}"));
    assert_eq!((&get_row_job(1)["queue"], &get_row_job(1)["priority"]), (&json!("q"), &json!(-3)));
    let settings = json!({ "max_attempts": 7, "timeout": 300.0, "backoff": [1.0, 2.0], "key": "k", "cost": 2 });
    assert_eq!(get_row_job(1)["settings"], settings);
    let get_seconds_after_insert =
        |field: &str| (parse_epoch_seconds(&get_row_job(2)[field]) - inserted_at).round();
    assert_eq!(
        (get_seconds_after_insert("due_at"), get_seconds_after_insert("expires_at")),
        (3600.0, 7200.0)
    );
    assert_eq!(get_row_job(3)["due_at"], format!("{due_date}T00:00:00.000000Z"));
    assert_eq!(
        (&get_row_job(4)["id"], &get_row_job(6)["id"]),
        (&get_row_job(5)["id"], &get_row_job(7)["id"])
    );
    assert_eq!(env.count_jobs("delayed"), 4);
}

fn buries_invalid_row_and_admits_others(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let invalid_rows = [
        ("handler, payload", "'act', '{oops'", "`payload`"),
        ("handler", "''", "`handler`"),
        ("handler, queue", "'act', 'a,b'", "`queue`"),
        ("handler, priority", "'act', 99999", "`priority`"),
        ("handler, delay", "'act', 'soon'", "`delay`"),
        ("handler, max_attempts", "'act', 0", "`max_attempts`"),
        ("handler, unique_key", "'act', ''", "unique key"),
    ];
    let mut sql = env.connect_sql();
    invalid_rows
        .iter()
        .for_each(|(columns, values, _)| drop(sql.run_sql(&format_insert(columns, values))));
    sql.run_sql(&format_insert("handler", "'act'"));
    assert_eq!(env.count_jobs("pending"), 8);
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(
        [env.count_jobs("completed"), env.count_jobs("buried"), env.count_jobs("pending")],
        [1, 7, 0]
    );
    for (row, (.., cause)) in (1..).zip(invalid_rows) {
        assert_contains(
            env.run_json(&format!("inspect i{row}"))["error"]["message"].as_str().unwrap(),
            cause,
        );
    }
    assert_eq!(env.run_json("inspect i1")["payload"], "{oops");
}

fn holds_rows_while_queue_rejects_jobs(env: &TestEnvironment) {
    env.run_successfully("migrate");
    env.run_successfully("pause held --mode all");
    let mut sql = env.connect_sql();
    ["'act', 'held'", "'act', 'held'", "'act', 'default'"]
        .iter()
        .for_each(|row| drop(sql.run_sql(&format_insert("handler, queue", row))));
    env.run_successfully("flush --queue held,default -- ./test-worker");
    assert_eq!(
        (env.count_jobs("completed"), sql.query_integer("SELECT count(*) FROM shiftboss_inbox")),
        (1, 2)
    );
    env.run_successfully("cancel i1");
    env.run_successfully("resume held");
    env.run_successfully("flush --queue held -- ./test-worker");
    assert_eq!(
        [1, 2].map(|row| env.run_json(&format!("inspect i{row}"))["status"].take()),
        ["cancelled", "completed"]
    );
}
