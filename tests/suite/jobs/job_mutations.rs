//! `retry`, `bury`, `delete`, `purge`, `clear`, `queue remove`, `dlq` and `audit`.

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        keeps_id_and_history_and_resets_attempts_on_retry,
        enforces_unique_key_on_retry,
        buries_waiting_and_running_jobs,
        rejects_deletion_of_running_job,
        requires_yes_to_purge_within_retention,
        keeps_dead_letters_and_other_queues_on_clear,
        rejects_removal_of_queue_in_use,
        groups_filters_and_paginates_dead_letters,
        requires_one_selector_and_redrives_only_matches,
        audits_multi_batch_redrive_once_while_workers_run,
    ],
}

/// Returns the action and the job count of the latest audit record.
fn get_last_audit_action(env: &TestEnvironment) -> Value {
    let record = &env.run_json("audit --limit 1")[0];
    assert_contains(record["principal"].as_str().unwrap(), "@");
    json!([record["action"], record["count"]])
}

fn keeps_id_and_history_and_resets_attempts_on_retry(env: &TestEnvironment) {
    let script = json!({ "fail": true, "first_attempts": 3 });
    let id = env.dispatch_job("act --max-attempts 2 --backoff 0", script);
    env.assert_exit_code(3, "flush --wait -- ./test-worker");
    env.assert_command_fails(1, &format!("retry {id} 99"), "no job 99");
    assert_eq!((env.count_jobs("buried"), env.run_json("audit")), (1, json!([])));

    let reply = env.run_json(&format!("retry {id}"));
    assert_eq!(reply, json!([{ "id": id, "status": "pending", "error": null }]));
    assert_eq!((get_last_audit_action(env), env.run_json("dlq")), (json!(["retry", 1]), json!([])));
    env.run_successfully("flush --wait -- ./test-worker");
    assert_eq!(env.get_outcomes(id), "failed failed failed completed");
    assert_eq!(env.get_job(id)["redrives"], 1);

    let [delayed, cancelled] = [0; 2].map(|_| env.dispatch_job("act --delay 1h", json!({})));
    env.run_successfully(&format!("cancel {cancelled}"));
    env.run_successfully(&format!("retry {id} {delayed} {cancelled}"));
    assert_eq!(
        ["pending", "completed", "cancelled", "delayed"].map(|status| env.count_jobs(status)),
        [3, 0, 0, 0]
    );
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.get_outcomes(id), "failed failed failed completed completed");
    assert_eq!(
        get_column(&env.run_json("list --status completed"), "id"),
        json!([cancelled, delayed, id])
    );
}

fn enforces_unique_key_on_retry(env: &TestEnvironment) {
    let first = env.dispatch_job("act --unique-key k", json!({}));
    env.run_successfully(&format!("bury {first}"));
    let second = env.dispatch_job("act --unique-key k", json!({}));
    env.assert_command_fails(1, &format!("retry {first}"), "unique key");
    assert_eq!(env.run_json("retry-buried"), json!({ "count": 0, "skipped": 1, "dry_run": false }));
    env.run_successfully(&format!("delete {second}"));
    assert_eq!(env.run_json("retry-buried --queue other")["count"], 0);
    assert_eq!(env.run_json("retry-buried")["count"], 1);
    assert_eq!(env.dispatch_job("act --unique-key k", json!({})), first);
}

fn buries_waiting_and_running_jobs(env: &TestEnvironment) {
    let mut supervisor = env.start_supervisor("--workers 1");
    let completed = env.dispatch_job("act", json!({}));
    let running = env.dispatch_job("act", json!({ "gate": "never" }));
    env.wait_for_starts(2);
    env.wait_for_status(completed, "completed");
    let delayed = env.dispatch_job("act --delay 1h", json!({}));
    env.assert_command_fails(1, &format!("bury {running} {completed}"), "already completed");
    env.assert_command_fails(1, "bury 99", "no job 99");
    env.assert_command_fails(1, &format!("retry {running}"), "is running");
    assert_eq!(
        get_column(&env.run_json(&format!("bury {running} {delayed}")), "id"),
        json!([running, delayed])
    );
    env.wait_for_job_count("buried", 2);
    assert_eq!(
        (env.get_outcomes(running), get_last_audit_action(env)),
        ("cancelled".into(), json!(["bury", 2]))
    );
    assert_eq!(get_column(&env.run_json("dlq"), "jobs"), json!([2]));
    supervisor.stop_gracefully();
}

fn rejects_deletion_of_running_job(env: &TestEnvironment) {
    env.write_config("[limits.l]\nconcurrency = 1\n[handlers.other]\nlimit = 'l'");
    let mut supervisor = env.start_supervisor("--workers 2");
    let scripts = [json!({}), json!({ "fail": true }), json!({ "permanent": true })];
    let [completed, failed, buried] =
        scripts.map(|script| env.dispatch_job("act --backoff 1h", script));
    ["completed", "failed", "buried"]
        .into_iter()
        .for_each(|status| env.wait_for_job_count(status, 1));
    let running = env.dispatch_job("other", json!({ "gate": "go" }));
    env.wait_for_starts(4);
    let [limited, next] = [0; 2].map(|_| env.dispatch_job("other", json!({})));
    env.assert_command_fails(1, &format!("delete {completed} {running}"), "is running");
    env.assert_command_fails(1, &format!("delete {completed} 99"), "no job 99");

    let reply = env.run_json(&format!("delete {completed} {failed} {buried} {limited}"));
    assert_eq!(get_column(&reply, "status"), json!([null, null, null, null]));
    env.assert_command_fails(1, &format!("inspect {completed}"), "no job");
    env.open_gate("go");
    env.wait_for_job_count("completed", 2);
    assert_eq!(get_column(&env.run_json("list"), "id"), json!([next, running]));
    assert_eq!(["pending", "failed", "buried"].map(|status| env.count_jobs(status)), [0; 3]);
    assert_eq!(
        (env.run_json("dlq"), get_last_audit_action(env)),
        (json!([]), json!(["delete", 4]))
    );
    supervisor.stop_gracefully();
}

fn requires_yes_to_purge_within_retention(env: &TestEnvironment) {
    for queue in ["default", "mail"] {
        env.dispatch_jobs(30, &format!("act --queue {queue}"), json!({}));
        env.dispatch_job(&format!("act --queue {queue}"), json!({ "permanent": true }));
    }
    env.assert_exit_code(3, "flush --queue default,mail -- ./test-worker");
    env.dispatch_job("act", json!({}));
    assert_eq!(env.run_json("purge")["count"], 0);
    assert_eq!(env.run_json("purge --older-than 1h --yes")["count"], 0);
    env.assert_command_fails(2, "purge --older-than 0", "--yes");
    env.assert_command_fails(2, "purge --status buried", "--yes");
    env.assert_command_fails(2, "purge --status processing --yes", "running");

    assert_eq!(env.run_json("purge --queue mail --status completed --yes")["count"], 30);
    assert_eq!(get_column(&env.run_json("status")["queues"], "completed"), json!([30, 0]));
    assert_eq!(env.run_json("purge --status buried --yes")["count"], 2);
    assert_eq!(env.run_json("purge --older-than 0 --yes")["count"], 30);
    assert_eq!(
        (get_column(&env.run_json("list"), "status"), get_last_audit_action(env)),
        (json!(["pending"]), json!(["purge", 30]))
    );
}

fn keeps_dead_letters_and_other_queues_on_clear(env: &TestEnvironment) {
    let mut supervisor = env.start_supervisor("--workers 1");
    env.wait_for_status(env.dispatch_job("act", json!({ "permanent": true })), "buried");
    env.wait_for_status(env.dispatch_job("act --backoff 1h", json!({ "fail": true })), "failed");
    let running = env.dispatch_job("act", json!({ "gate": "never" }));
    env.wait_for_starts(3);
    env.dispatch_jobs(20, "act --delay 1h", json!({}));
    env.dispatch_job("act --queue mail", json!({}));
    env.assert_command_fails(2, "clear default", "--yes");
    env.assert_command_fails(1, "clear defualt --yes", "no queue");

    assert_eq!(env.run_json("clear default --yes"), json!({ "removed": 21, "cancelled": 1 }));
    env.wait_for_status(running, "cancelled");
    assert_eq!(
        get_column(&env.run_json("list"), "status"),
        json!(["pending", "cancelled", "buried"])
    );
    assert_eq!(get_last_audit_action(env), json!(["clear", 22]));
    supervisor.stop_gracefully();
}

fn rejects_removal_of_queue_in_use(env: &TestEnvironment) {
    let id = env.dispatch_job("act --queue mail", json!({}));
    env.assert_command_fails(1, "queue remove post", "no queue");
    env.assert_command_fails(1, "queue remove mail", "unfinished");
    env.run_successfully(&format!("bury {id}"));
    env.assert_command_fails(1, "queue remove mail", "buried");
    env.run_successfully("retry-buried");
    let mut supervisor = env.start_supervisor("--workers 2 --queue mail,idle");
    env.wait_for_status(id, "completed");
    wait_until("both queues to have workers", || {
        get_column(&env.run_json("queues"), "workers") == json!([2, 2])
    });
    assert_eq!(get_column(&env.run_json("queues"), "name"), json!(["idle", "mail"]));
    env.assert_command_fails(1, "queue remove mail", "serves it");
    supervisor.stop_gracefully();
    assert_contains(&env.run_successfully("queues"), "unserved");
    env.assert_command_fails(2, "queue remove mail", "--yes");

    assert_eq!(env.run_json("queue remove mail --yes")["count"], 1);
    assert_eq!((env.run_json("queues"), env.run_json("list")), (json!([]), json!([])));
    env.dispatch_job("act --queue mail", json!({}));
    assert_eq!((env.count_jobs("pending"), env.count_jobs("completed")), (1, 0));
}

/// Buries five `act` jobs with one error type, then two `other` jobs and one job in `mail` with
/// another.
fn bury_sample_jobs(env: &TestEnvironment) {
    env.dispatch_jobs(5, "act", json!({ "permanent": true }));
    env.dispatch_jobs(2, "other --max-attempts 1", json!({ "fail": true }));
    env.dispatch_job("act --queue mail --max-attempts 1", json!({ "fail": true }));
    env.assert_exit_code(3, "flush --queue default,mail -- ./test-worker");
}

fn groups_filters_and_paginates_dead_letters(env: &TestEnvironment) {
    bury_sample_jobs(env);
    let waiting = env.dispatch_job("act", json!({}));
    let build_group = |queue, handler, error_type, jobs| json!({ "queue": queue, "handler": handler, "error_type": error_type, "jobs": jobs });
    let mail = build_group("mail", "act", "Scripted", 1);
    assert_eq!(
        env.run_json("dlq"),
        json!([
            build_group("default", "act", "Unrecoverable", 5),
            build_group("default", "other", "Scripted", 2),
            mail
        ])
    );
    assert_eq!(env.run_json("dlq summary mail"), json!([mail]));
    let filters = [
        "",
        "mail",
        "--handler act",
        "default --error-type Scripted",
        "--from 1h",
        "--to 1h",
        "--offset 6",
    ];
    let counts =
        filters.map(|flags| env.run_json(&format!("dlq list {flags}")).as_array().unwrap().len());
    assert_eq!(counts, [8, 1, 6, 2, 8, 0, 2]);
    env.assert_command_fails(2, "dlq list --from 1h --to 2h", "before --from");

    let dead_letters = env.run_json("dlq list");
    assert_eq!(env.run_json("dlq list --limit 5"), json!(dead_letters.as_array().unwrap()[..5]));
    let hint = env.read_file("stderr.txt");
    let cursor = hint.split_once("--cursor ").unwrap().1.split(',').next().unwrap();
    assert_eq!(
        env.run_json(&format!("dlq list --cursor {cursor}")),
        json!(dead_letters.as_array().unwrap()[5..])
    );

    let newest = env.run_json(&format!("dlq inspect {}", dead_letters[0]["id"]));
    assert_eq!(
        (&newest["payload"], &newest["attempts"][0]["outcome"]),
        (&json!({ "fail": true }), &json!("failed"))
    );
    env.assert_command_fails(1, &format!("dlq inspect {waiting}"), "not buried");
    env.assert_command_fails(1, "dlq inspect 99", "no job 99");
}

fn requires_one_selector_and_redrives_only_matches(env: &TestEnvironment) {
    bury_sample_jobs(env);
    let ids = get_column(&env.run_json("dlq list"), "id");
    for command in ["dlq redrive", "dlq purge"] {
        env.assert_command_fails(2, &format!("{command} default"), "say which jobs");
        env.assert_command_fails(2, &format!("{command} --all --handler act"), "one way only");
        env.assert_command_fails(
            1,
            &format!("{command} mail --id {}", ids[7]),
            "not buried in mail",
        );
        env.assert_command_fails(1, &format!("{command} --id {} 99", ids[7]), "no job 99");
        let reply = env.run_json(&format!("{command} --error-type Scripted --dry-run"));
        assert_eq!(reply, json!({ "count": 3, "skipped": 0, "dry_run": true }));
    }
    assert_eq!((env.count_jobs("buried"), env.run_json("audit")), (8, json!([])));

    assert_eq!(env.run_json("dlq redrive default --error-type Scripted")["count"], 2);
    assert_contains(env.run_json("audit")[0]["selector"].as_str().unwrap(), "Scripted");
    assert_eq!(
        get_column(&env.run_json("list --status pending"), "handler"),
        json!(["other", "other"])
    );
    assert_eq!(env.run_json(&format!("dlq redrive --id {},{}", ids[6], ids[7]))["count"], 2);
    assert_eq!(env.run_json("dlq purge default --all")["count"], 3);
    assert_eq!(
        (get_column(&env.run_json("dlq"), "queue"), env.count_jobs("pending")),
        (json!(["mail"]), 4)
    );
    assert_eq!(
        get_column(&env.run_json("audit"), "action"),
        json!(["dlq purge", "dlq redrive", "dlq redrive"])
    );
}

fn audits_multi_batch_redrive_once_while_workers_run(env: &TestEnvironment) {
    env.dispatch_jobs(4500, "act", json!({ "permanent": true, "first_attempts": 1 }));
    let mut supervisor = env.start_supervisor("--workers 2");
    env.wait_for_job_count("buried", 4500);
    assert_eq!(env.run_json("dlq redrive --all")["count"], 4500);
    env.wait_for_job_count("completed", 4500);
    assert_eq!((env.list_starts().len(), env.run_json("dlq")), (9000, json!([])));
    assert_eq!(get_column(&env.run_json("audit"), "count"), json!([4500]));
    supervisor.stop_gracefully();
}
