//! Unusual or corrupt stored data is never silently changed, dropped or retained.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        compares_inbox_keys_in_full,
        reports_job_in_no_state_table_as_orphaned,
        releases_key_and_fails_run_on_undecodable_settings,
        lists_job_with_corrupt_error,
        orders_keyed_jobs_by_due_time,
        prunes_burials_plans_and_receipts,
    ],
    SQLITE => [interprets_zoneless_inbox_time_as_local],
    MYSQL => [resumes_interrupted_migration],
}

fn compares_inbox_keys_in_full(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let mut keys =
        Vec::from(["a", "b", "b"].map(|suffix| format!("'{}{suffix}'", "k".repeat(70_000))));
    if env.db != Db::Postgres {
        keys.extend(["CAST(x'6b0061' AS char)", "CAST(x'6b0062' AS char)"].map(String::from));
    }
    let mut sql = env.connect_sql();
    for key in &keys {
        sql.run_sql(&format!(
            "INSERT INTO shiftboss_inbox (handler, idempotency_key) VALUES ('act', {key})"
        ));
    }
    sql.run_sql(&format!(
        "INSERT INTO shiftboss_inbox (handler, delay) VALUES ('act', '1{}h')",
        " ".repeat(70_000)
    ));
    env.run_successfully("flush -- ./test-worker");
    assert_eq!([env.count_jobs("completed"), env.count_jobs("buried")], [keys.len() as i64 - 1, 1]);
}

fn interprets_zoneless_inbox_time_as_local(env: &TestEnvironment) {
    env.run_successfully("migrate");
    env.connect_sql().run_sql(
        "INSERT INTO shiftboss_inbox (handler, delay) VALUES ('act', '2099-01-01 09:00:00')",
    );
    assert_eq!(
        env.run_command(env.build_shell_command("TZ=Asia/Tokyo shiftboss flush -- ./test-worker"))
            .code,
        0
    );
    assert_eq!(env.run_json("inspect i1")["due_at"], "2099-01-01T00:00:00.000000Z");
}

fn reports_job_in_no_state_table_as_orphaned(env: &TestEnvironment) {
    let id = env.dispatch_job("act", json!({}));
    env.connect_sql().run_sql("DELETE FROM shiftboss_ready");
    let job = env.get_job(id);
    assert_eq!(json!([job["status"], job["error"]["type"]]), json!(["buried", "orphaned"]));
}

fn releases_key_and_fails_run_on_undecodable_settings(env: &TestEnvironment) {
    env.define_workflow("w", "", &["name = 's', run = 'a'"]);
    let (run, keyed) =
        (env.start_workflow("w", json!({})), env.dispatch_job("act --unique-key u", json!({})));
    env.connect_sql().run_sql("UPDATE shiftboss_jobs SET settings = '{oops'");
    env.assert_exit_code(3, "flush -- ./test-worker");
    let run = env.get_run(run);
    assert_eq!(json!([run["status"], run["error"]["type"]]), json!(["failed", "undecodable"]));
    assert_ne!(env.dispatch_job("act --unique-key u", json!({})), keyed);
}

fn lists_job_with_corrupt_error(env: &TestEnvironment) {
    env.dispatch_job("act", json!({ "permanent": true }));
    env.assert_exit_code(3, "flush -- ./test-worker");
    env.connect_sql().run_sql("UPDATE shiftboss_buried SET error = '{oops'; UPDATE shiftboss_attempts SET error = '{oops'");
    assert_eq!(env.run_json("list --with-attempts")[0]["error"]["type"], "undecodable");
}

fn orders_keyed_jobs_by_due_time(env: &TestEnvironment) {
    env.write_config(
        "[limits.account]\nconcurrency = 1\nper_key = true\n[defaults]\nlimit = 'account'",
    );
    env.run_successfully("flush -- ./test-worker");
    let delayed = env.dispatch_job("act --key k --delay 1h", json!({}));
    let [first, last] = [0; 2].map(|_| env.dispatch_job("act --key k", json!({})));
    let mut sql = env.connect_sql();
    let due_at =
        sql.query_integer(&format!("SELECT created_at + 1 FROM shiftboss_jobs WHERE id = {first}"));
    sql.run_sql(&format!("UPDATE shiftboss_jobs SET run_at = {due_at} WHERE id = {delayed}; UPDATE shiftboss_waiting SET due_at = {due_at}"));
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.list_started_ids(), [first, delayed, last]);
}

fn prunes_burials_plans_and_receipts(env: &TestEnvironment) {
    env.write_config("retention = 0\nburied_retention = 0");
    env.dispatch_job("act", json!({ "permanent": true }));
    env.define_workflow("w", "", &["name = 'wait', wait_for = 'go'"]);
    let run = env.start_workflow("w", json!({}));
    env.define_workflow("w", "", &["name = 's', run = 'a'"]);
    for exit_code in [3, 0] {
        env.connect_sql()
            .run_sql("INSERT INTO shiftboss_inbox (handler, idempotency_key) VALUES ('act', 'k')");
        env.assert_exit_code(exit_code, "flush -- ./test-worker");
    }
    assert_eq!(
        ["jobs", "burials", "receipts", "plans"].map(|table| env.count_rows(table)),
        [0, 0, 0, 2]
    );
    env.run_successfully(&format!("workflow signal {run} go"));
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(["runs", "plans"].map(|table| env.count_rows(table)), [0, 1]);
}

fn resumes_interrupted_migration(env: &TestEnvironment) {
    let id = env.dispatch_job("act", json!({}));
    env.connect_sql().run_sql(
        "DELETE FROM shiftboss_migrations WHERE format = 2; DROP TABLE shiftboss_declarations",
    );
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.get_outcomes(id), "completed");
}
