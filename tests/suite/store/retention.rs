//! Pruning of finished jobs and metrics.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        applies_retention_per_job_status,
        prefers_published_retention_to_default,
        restores_default_retention_after_setting_is_deleted,
        prunes_under_sustained_load,
        downsamples_and_expires_metrics,
    ],
}

fn applies_retention_per_job_status(env: &TestEnvironment) {
    let keyed = env.dispatch_job("act --idempotency-key k", json!({ "progress": 1 }));
    let buried = env.dispatch_job("act", json!({ "permanent": true }));
    let waiting = env.dispatch_job("act --backoff 1h", json!({ "fail": true }));
    env.run_successfully(&format!("cancel {}", env.dispatch_job("act", json!({}))));
    env.connect_sql().run_sql("INSERT INTO shiftboss_inbox (handler) VALUES ('act')");
    env.write_config("retention = 0");
    env.assert_exit_code(3, "flush -- ./test-worker");
    assert_eq!(
        env.connect_sql().run_sql("SELECT id FROM shiftboss_jobs ORDER BY id"),
        [buried, waiting].map(|id| id.to_string())
    );
    assert_eq!(
        ["completed", "cancelled", "buried"].map(|status| env.count_jobs(status)),
        [0, 0, 1]
    );
    assert_eq!(["attempts", "progress", "receipts"].map(|table| env.count_rows(table)), [2, 0, 0]);
    assert_eq!(
        env.dispatch_job("act --idempotency-key k", json!({})),
        keyed,
        "the idempotency key must remain after its job is pruned"
    );

    env.write_config("retention = 0\nburied_retention = 0");
    env.run_successfully("flush -- ./test-worker");
    assert_eq!((env.count_rows("jobs"), env.count_jobs("buried")), (1, 0));
}

fn prefers_published_retention_to_default(env: &TestEnvironment) {
    env.write_config("retention = '30d'");
    env.dispatch_job("act", json!({}));
    env.run_successfully("flush -- ./test-worker");
    let count_after_aging = |days: i64| {
        let sql = format!(
            "UPDATE shiftboss_completions SET finished_at = finished_at - {}",
            days * 86_400_000_000
        );
        env.connect_sql().run_sql(&sql);
        env.write_file("other.toml", "");
        env.run_successfully("flush --config other.toml -- ./test-worker");
        env.count_jobs("completed")
    };
    assert_eq!([count_after_aging(29), count_after_aging(2)], [1, 0]);
    env.write_config("retention = 30");
    env.assert_command_fails(2, "status", "\"30d\"");
}

fn prunes_under_sustained_load(env: &TestEnvironment) {
    env.dispatch_jobs(30_000, "echo", json!(null));
    env.run_successfully("flush --workers 2 -- ./test-worker");
    env.write_config("retention = 0\nburied_retention = '1h'");
    let mut supervisor = env.start_supervisor("--workers 2");
    for _ in 0..4 {
        env.dispatch_jobs(4500, "echo", json!(null));
        env.dispatch_jobs(500, "act", json!({ "permanent": true }));
    }
    wait_until("only buried jobs to remain", || {
        env.count_rows("jobs") == 2000 && env.count_jobs("buried") == 2000
    });
    assert_eq!(
        (env.count_rows("attempts"), env.count_rows("completions"), env.count_jobs("completed")),
        (2000, 0, 0)
    );
    supervisor.stop_gracefully();
}

fn restores_default_retention_after_setting_is_deleted(env: &TestEnvironment) {
    let count_jobs_after_flush = |flags: &str| {
        env.dispatch_job("act", json!({}));
        env.dispatch_job("act", json!({ "permanent": true }));
        env.assert_exit_code(3, &format!("flush {flags} -- ./test-worker"));
        env.count_rows("jobs")
    };
    env.write_config("retention = 0\nburied_retention = 0");
    assert_eq!(count_jobs_after_flush(""), 0);
    env.write_config("");
    env.write_file("other.toml", env.read_file("shiftboss.toml"));
    assert_eq!([count_jobs_after_flush("--config other.toml"), count_jobs_after_flush("")], [0, 2]);
}

fn downsamples_and_expires_metrics(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 / 60;
    let hour = (now / 60 - 30) * 60;
    let minutes = [now - 9 * 1440, hour, hour + 1, hour + 59, now - 20, now - 10];
    let format_writer_rows = |minute: i64| {
        [0, 1].map(|writer| {
            format!("(0, {}, 'h', {writer}, 40, 3, 1, 4000, 0, 0)", minute * 60_000_000)
        })
    };
    let values = minutes.map(format_writer_rows).concat().join(",");
    env.connect_sql().run_sql(&format!("INSERT INTO shiftboss_metrics VALUES {values}"));
    let read_metrics =
        || [15, 1440, 10_080].map(|minutes| env.run_json(&format!("metrics --minutes {minutes}")));
    let before = read_metrics();
    assert_eq!(before.each_ref().map(|metrics| &metrics[0]["completed"]), [6, 12, 30]);
    let _supervisors = ["a", "b"].map(|host| env.start_supervisor_on_host(host, "--workers 1"));
    wait_until("the rows to be summed", || {
        env.connect_sql().run_sql("SELECT concat(grain, '') FROM shiftboss_metrics ORDER BY grain")
            == ["1", "1", "2"]
    });
    assert_eq!(read_metrics(), before);
}
