//! An operator action applies only to the jobs and statuses that were displayed, and is audited and
//! logged.

use std::cell::OnceCell;

use shiftboss_shared::model::{JobId, Status};
use shiftboss_shared::operations::{self, Confirmation, DeadSelector};
use shiftboss_shared::store::{self, JobFilter, JobMutation};

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        excludes_jobs_buried_after_snapshot,
        excludes_jobs_buried_during_bulk_command,
        skips_new_and_changed_jobs_on_clear_with_snapshot,
        keeps_jobs_enqueued_during_clear,
        rejects_changed_job_with_precondition,
        mutates_job_only_in_expected_status,
        logs_job_deletion,
        redrives_and_purges_consecutive_jobs_in_mixed_states,
        audits_artifact_upload,
    ],
    SERVER_DATABASES => [purges_consecutive_jobs_next_to_locked_rows],
    SQLITE => [rejects_invalid_confirmation_flags, retries_or_deletes_orphaned_job],
    POSTGRES => [
        applies_filter_and_token_scope_to_snapshot,
        limits_dashboard_actions_to_displayed_jobs if BROWSER,
    ],
}

#[track_caller]
fn capture_snapshot(env: &TestEnvironment, command: &str) -> String {
    let reply = env.run_json(&format!("{command} --dry-run --with-snapshot"));
    reply["snapshot"].as_str().unwrap().into()
}

fn list_statuses<const N: usize>(env: &TestEnvironment, ids: [i64; N]) -> [String; N] {
    let jobs = env.run_json("list");
    ids.map(|id| {
        let job = jobs.as_array().unwrap().iter().find(|job| job["id"] == id);
        job.map_or("deleted", |job| job["status"].as_str().unwrap()).into()
    })
}

fn excludes_jobs_buried_after_snapshot(env: &TestEnvironment) {
    for (command, changed_status) in [("purge", "deleted"), ("redrive", "pending")] {
        let ids @ [older, counted, reburied, late_commit, newer] =
            [(); 5].map(|()| env.dispatch_job(&format!("act --queue {command}"), json!({})));
        env.run_successfully(&format!("bury {counted} {reburied}"));
        let command = format!("dlq {command} {command} --all");
        assert_contains(&env.run_successfully(&format!("{command} --dry-run")), "2 buried jobs");
        let hint = env.read_file("stderr.txt");
        let flag = hint.split_once("replace --dry-run with ").unwrap().1.trim();

        env.run_successfully(&format!("retry {reburied}"));
        env.run_successfully(&format!("bury {older} {reburied} {late_commit} {newer}"));
        // Simulates a transaction that began before the dry run and committed after it.
        env.connect_sql().run_sql(&format!(
            "UPDATE shiftboss_buried SET finished_at = finished_at - 3600000000 WHERE job_id = {late_commit}"
        ));
        let reply = env.run_json(&format!("{command} {flag}"));
        assert_eq!(reply, json!({ "count": 1, "skipped": 1, "dry_run": false }));
        assert_eq!(
            list_statuses(env, ids),
            ["buried", changed_status, "buried", "buried", "buried"]
        );
    }
}

fn excludes_jobs_buried_during_bulk_command(env: &TestEnvironment) {
    let older = env.dispatch_job("act", json!({}));
    // More than two batches, on every database.
    env.dispatch_jobs(8100, "act --queue failing", json!({}));
    env.block_on(async {
        let store = env.open_store().await;
        let filter = JobFilter { queue: Some("failing".parse().unwrap()), ..JobFilter::default() };
        store::jobs::cancel_jobs(
            &store,
            &store::jobs::find_job_ids(&store, &filter, 8100).await.unwrap(),
            true,
        )
        .await
        .unwrap();
    });
    let burial = OnceCell::new();
    let bury_older_job =
        |_| _ = burial.get_or_init(|| env.run_successfully(&format!("bury {older}")));
    let result = env.block_on(async {
        let (store, selector) =
            (env.open_store().await, DeadSelector { all: true, ..Default::default() });
        let action = ("dlq purge", JobMutation::Delete);
        operations::mutate_buried_jobs(
            &store,
            action,
            &selector,
            Confirmation::default(),
            bury_older_job,
        )
        .await
    });
    assert_eq!(result.unwrap().count, 8100);
    assert_eq!(get_column(&env.run_json("dlq list"), "id"), json!([older]));
}

fn skips_new_and_changed_jobs_on_clear_with_snapshot(env: &TestEnvironment) {
    let mut supervisor = env.start_supervisor("--workers 2");
    let running = env.dispatch_job("act", json!({ "gate": "never" }));
    env.wait_for_starts(1);
    let [waiting, started] =
        [(); 2].map(|()| env.dispatch_job("act --delay 1h", json!({ "gate": "go" })));
    assert_contains(
        &env.run_successfully("clear default --dry-run"),
        "Would remove 2 waiting jobs, and cancel 1 running",
    );
    env.write_file("snapshot.txt", capture_snapshot(env, "clear default") + "\n");
    env.assert_command_fails(2, "clear default --snapshot @snapshot.txt", "--yes");

    env.run_successfully(&format!("retry {started}"));
    env.wait_for_starts(2);
    let late = env.dispatch_job("act --delay 1h", json!({}));
    let reply = env.run_json("clear default --yes --snapshot @snapshot.txt");
    assert_eq!(reply, json!({ "removed": 1, "cancelled": 1, "skipped": 1 }));
    env.wait_for_status(running, "cancelled");
    env.open_gate("go");
    env.wait_for_status(started, "completed");
    assert_eq!(list_statuses(env, [waiting, late]), ["deleted", "pending"]);
    supervisor.stop_gracefully();

    // Rows for a queue that rejects new jobs stay in the inbox.
    env.run_successfully("pause held --mode all");
    let insert_row = || {
        env.connect_sql()
            .run_sql("INSERT INTO shiftboss_inbox (handler, queue) VALUES ('act', 'held')")
    };
    insert_row();
    let snapshot = capture_snapshot(env, "clear held");
    insert_row();
    assert_eq!(env.run_json("clear held --dry-run")["removed"], 2);
    assert_eq!(env.run_json(&format!("clear held --yes --snapshot {snapshot}"))["removed"], 1);
    assert_eq!(env.run_json("clear held --yes")["removed"], 1);
}

fn keeps_jobs_enqueued_during_clear(env: &TestEnvironment) {
    let (first, late) = (env.dispatch_job("act", json!({})), OnceCell::new());
    let dispatch_late_job = |_| _ = late.get_or_init(|| env.dispatch_job("act", json!({})));
    let result = env.block_on(async {
        let (store, queue) = (env.open_store().await, "default".parse().unwrap());
        operations::clear_queue(&store, &queue, Confirmation::default(), dispatch_late_job)
            .await
            .unwrap()
    });
    assert_eq!((result.removed, result.cancelled), (1, 0));
    assert_eq!(list_statuses(env, [first, *late.get().unwrap()]), ["deleted", "pending"]);
}

fn rejects_changed_job_with_precondition(env: &TestEnvironment) {
    let completed = env.dispatch_job("act", json!({}));
    env.run_successfully("flush -- ./test-worker");
    let pending = env.dispatch_job("act", json!({}));
    env.run_successfully(&format!("bury {pending} --if-status pending --if-redrives 0"));
    env.run_successfully(&format!("retry {pending} --if-status buried --if-redrives 0"));
    for command in ["retry", "cancel", "bury", "delete"] {
        let stale_status = format!("{command} {pending} {completed} --if-status pending");
        env.assert_command_fails(
            1,
            &stale_status,
            "is now completed, not pending, so nothing was changed",
        );
        let stale_count = format!("{command} {pending} --if-status pending --if-redrives 0");
        env.assert_command_fails(1, &stale_count, "its `redrives` is 1, not 0");
    }
    assert_eq!(list_statuses(env, [completed, pending]), ["completed", "pending"]);
    env.run_successfully(&format!("cancel {pending} --if-status pending --if-redrives 1"));
    env.run_successfully(&format!("delete {pending} --if-status cancelled --if-redrives 1"));

    env.connect_sql().run_sql("INSERT INTO shiftboss_inbox (handler) VALUES ('act')");
    env.assert_command_fails(1, "cancel i1 --if-status failed", "is now pending, not failed");
    assert_eq!(env.run_json("cancel i1 --if-status pending")[0]["status"], "cancelled");
    assert_eq!(
        get_column(&env.run_json("audit"), "action"),
        json!(["cancel", "delete", "cancel", "retry", "bury"])
    );
}

/// A job can change between the read that a command checks and its write transaction.
fn mutates_job_only_in_expected_status(env: &TestEnvironment) {
    use Status::{Buried, Cancelled, Completed, Failed, Pending, Processing};
    env.define_workflow("w", "", &["run = 'a'"]);
    env.start_workflow("w", json!({ "a": { "broken": "never" } }));
    env.assert_exit_code(3, "flush -- ./test-worker");
    let buried_step = env.run_json("dlq list")[0]["id"].as_i64().unwrap();
    let mut supervisor = env.start_supervisor("--workers 2");
    let jobs = [
        (Buried, buried_step),
        (Buried, env.dispatch_job("act", json!({ "permanent": true }))),
        (Completed, env.dispatch_job("act", json!({}))),
        (Failed, env.dispatch_job("act --backoff 1h", json!({ "fail": true }))),
        (Processing, env.dispatch_job("act", json!({ "gate": "never" }))),
        (Pending, env.dispatch_job("act --delay 1h", json!({}))),
        (Cancelled, env.dispatch_job("act --delay 1h", json!({}))),
    ];
    env.run_successfully(&format!("cancel {}", jobs[6].1));
    env.wait_for_starts(5);
    jobs.iter().for_each(|(status, id)| drop(env.wait_for_status(*id, status.as_str())));
    env.block_on(async {
        let store = env.open_store().await;
        for (actual, id) in jobs {
            for expected in [Pending, Processing, Failed, Completed, Buried, Cancelled] {
                let filter = JobFilter { status: Some(expected), ..JobFilter::default() };
                let (groups, redrive_count) =
                    ([(filter, vec![JobId(id)])], (expected == actual).then_some(1));
                let changed = [
                    store::jobs::mutate_jobs(&store, JobMutation::Retry, &groups, redrive_count)
                        .await
                        .unwrap(),
                    store::jobs::mutate_jobs(&store, JobMutation::Delete, &groups, redrive_count)
                        .await
                        .unwrap(),
                    store::jobs::cancel_matching_jobs(&store, &groups, redrive_count, false)
                        .await
                        .unwrap(),
                ];
                assert!(
                    changed.iter().all(Vec::is_empty),
                    "{actual:?} as {expected:?}: {changed:?}"
                );
            }
        }
    });
    assert_eq!(list_statuses(env, jobs.map(|job| job.1)), jobs.map(|job| job.0.as_str()));
    env.run_successfully(&format!("cancel {} --if-status processing", jobs[4].1));
    env.wait_for_status(jobs[4].1, "cancelled");
    supervisor.stop_gracefully();
}

/// A job that is in no state table is reported as buried, so mutations must accept it in that
/// status.
fn retries_or_deletes_orphaned_job(env: &TestEnvironment) {
    let ids @ [retried, redriven, deleted] = [(); 3].map(|()| env.dispatch_job("act", json!({})));
    env.connect_sql().run_sql("DELETE FROM shiftboss_ready");
    env.run_successfully(&format!("retry {retried} --if-status buried"));
    env.run_successfully(&format!("dlq redrive --id {redriven}"));
    env.run_successfully(&format!("delete {deleted}"));
    assert_eq!(list_statuses(env, ids), ["pending", "pending", "deleted"]);
}

fn logs_job_deletion(env: &TestEnvironment) {
    let [waiting, buried] = [(); 2].map(|()| env.dispatch_job("act", json!({})));
    env.run_successfully(&format!("bury {buried}"));
    env.run_successfully(&format!("delete {waiting}"));
    env.run_successfully("dlq purge --all");
    assert_eq!(get_column(&env.run_json("log --event deleted"), "job"), json!([buried, waiting]));
    assert_eq!(
        get_column(&env.run_json(&format!("log --job {buried}")), "event"),
        json!(["deleted", "buried"])
    );

    env.define_workflow("w", "", &["run = 'a'"]);
    let run = env.start_workflow("w", json!({}));
    env.dispatch_jobs(300, "act", json!({}));
    env.run_successfully("clear default --yes");
    let entries = env.run_json("log --event deleted --queue default --limit 1000");
    assert_eq!(entries.as_array().unwrap().len(), 303);
    assert_eq!(
        get_column(&env.run_json(&format!("log --workflow {run} --event deleted")), "handler"),
        json!(["a"])
    );
}

/// Consecutive ids are selected as ranges, and their events share rows.
fn redrives_and_purges_consecutive_jobs_in_mixed_states(env: &TestEnvironment) {
    env.dispatch_jobs(1000, "act", json!({}));
    env.dispatch_jobs(300, "act --delay 1h", json!({}));
    let other = env.dispatch_job("act --queue other", json!({}));
    let ids = Vec::from_iter((101..=900).map(JobId));
    env.block_on(async { store::jobs::cancel_jobs(&env.open_store().await, &ids, true).await })
        .unwrap();
    let snapshot = capture_snapshot(env, "dlq redrive --all");
    env.run_successfully("delete 500 900");
    let result = env.run_json(&format!("dlq redrive --all --snapshot {snapshot}"));
    assert_eq!(json!([result["count"], result["skipped"]]), json!([798, 2]));
    for (id, expected_events) in [
        (100, json!([])),
        (101, json!(["retried", "buried"])),
        (127, json!(["retried", "buried"])),
        (128, json!(["retried", "buried"])),
        (500, json!(["deleted", "buried"])),
        (899, json!(["retried", "buried"])),
    ] {
        let entries = env.run_json(&format!("log --job {id}"));
        assert_eq!(get_column(&entries, "event"), expected_events, "job {id}");
    }
    let expected_ids = Vec::from_iter((101..900).rev().filter(|id| *id != 500));
    assert_eq!(get_column(&env.run_json("log --event retried --all"), "job"), json!(expected_ids));

    let result = env.run_json("purge --queue default --status pending --yes");
    assert_eq!((&result["count"], env.count_jobs("pending")), (&json!(1298), 1));
    assert_eq!(get_column(&env.run_json("list"), "id"), json!([other]));
    let sql = "SELECT job_id FROM shiftboss_ready UNION ALL SELECT job_id FROM shiftboss_waiting";
    assert_eq!(env.connect_sql().run_sql(sql), [other.to_string()]);
}

fn purges_consecutive_jobs_next_to_locked_rows(env: &TestEnvironment) {
    env.dispatch_jobs(600, "act", json!({}));
    let delayed = env.dispatch_job("act --queue other --delay 1h", json!({}));
    env.dispatch_job("act --queue other", json!({}));
    let mut sql = env.connect_sql();
    sql.run_sql("BEGIN");
    sql.run_sql(&format!("SELECT id FROM shiftboss_jobs WHERE id = {delayed} FOR UPDATE"));
    sql.run_sql(&format!("SELECT 1 FROM shiftboss_waiting WHERE job_id = {delayed} FOR UPDATE"));
    sql.run_sql("SELECT 1 FROM shiftboss_ready WHERE queue = 'other' FOR UPDATE");
    assert_eq!(env.run_json("purge --queue default --status pending --yes")["count"], 600);
    sql.run_sql("ROLLBACK");
}

fn audits_artifact_upload(env: &TestEnvironment) {
    env.define_workflow("w", "", &["wait_for = 'go'"]);
    let run = env.start_workflow("w", json!({}));
    for content in ["first", "second"] {
        env.write_file("report.txt", content);
        env.run_successfully(&format!("workflow artifact {run} report --put report.txt"));
    }
    let audit = env.run_json("audit");
    assert_eq!(get_column(&audit, "action"), json!(["workflow artifact", "workflow artifact"]));
    assert_eq!(
        json!([audit[0]["selector"], audit[0]["count"]]),
        json!([format!("{run} report"), 1])
    );
}

fn rejects_invalid_confirmation_flags(env: &TestEnvironment) {
    let id = env.dispatch_job("act", json!({}));
    env.run_successfully(&format!("bury {id}"));
    let snapshot = capture_snapshot(env, "dlq purge --all");
    let truncated = &snapshot[..snapshot.len() - 3];
    for (flags, cause) in [
        (format!("--snapshot {truncated}"), "not a snapshot"),
        ("--snapshot @missing.txt".into(), "cannot read missing.txt"),
        (format!("--snapshot {snapshot} --dry-run"), "cannot be combined"),
        ("--with-snapshot".into(), "requires --dry-run"),
    ] {
        env.assert_command_fails(2, &format!("dlq purge --all {flags}"), cause);
        env.assert_command_fails(2, &format!("clear default --yes {flags}"), cause);
    }
    env.assert_command_fails(2, &format!("delete {id} --if-redrives 0"), "requires --if-status");
    assert_eq!(env.run_json(&format!("dlq purge --id {id} --snapshot {snapshot}"))["count"], 1);
}

fn applies_filter_and_token_scope_to_snapshot(env: &TestEnvironment) {
    let ids = ["act --queue mail", "other --queue mail", "act --queue billing"]
        .map(|arguments| env.dispatch_job(arguments, json!({})));
    env.run_successfully(&format!("bury {} {} {}", ids[0], ids[1], ids[2]));
    let snapshot = capture_snapshot(env, "dlq purge --all");
    let (api, token) =
        (env.start_api_server("serve {}"), env.create_token("mailer --role operator --queue mail"));
    let request = json!({ "queue": "mail", "handler": "act", "snapshot": snapshot });
    let reply =
        api.call_with_token(&token, "POST /v1/dlq/purge", &request.to_string()).parse_json();
    assert_eq!(reply, json!({ "count": 1, "skipped": 2, "dry_run": false }));
    assert_eq!(list_statuses(env, ids), ["deleted", "buried", "buried"]);
}

fn limits_dashboard_actions_to_displayed_jobs(env: &TestEnvironment) {
    let steps = ["name = 'first', wait_for = 'approval'", "name = 'second', wait_for = 'approval'"];
    env.define_workflow("two_approvals", "", &steps);
    env.write_script(
        "untyped-failure",
        r#"echo '{"type":"ready","protocol":1}' >&4
           while read -r job <&3; do
               seq=$(echo "$job" | sed -E 's/.*"seq":([0-9]+).*/\1/')
               echo '{"type":"fail","seq":'$seq',"error":{"type":"","message":"no type"}}' >&4
           done"#,
    );
    let ApiServer { url, token, .. } = &env.start_api_server("serve {}");
    let mut command = env.build_shell_command(&format!(
        "$ROOT/target/python/bin/python -B $ROOT/tests/web/dashboard_actions.py {url}/ {token}"
    ));
    command.env("ROOT", get_repository_root()).env("HOME", env.get_directory());
    let result = env.run_without_timeout(command);
    assert_eq!(result.code, 0, "{}{}", result.stdout, result.stderr);
}
