//! One row, lock, connection or host must not block the store, and `doctor` reports the cause.

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [buries_only_job_with_rejected_settlement],
    SERVER_DATABASES => [
        continues_despite_locked_inbox_rows,
        resumes_queue_despite_locked_inbox_row,
        continues_despite_failing_maintenance_task,
        releases_locks_of_stopped_supervisor,
        reconnects_after_server_closes_connection,
    ],
    MYSQL => [
        fits_many_keyed_follow_ups_in_default_packet_size,
        continues_during_uncommitted_inbox_copy,
    ],
    POSTGRES => [
        continues_despite_locked_inbox_table,
        buries_only_inbox_row_with_invalid_utf8,
        continues_flush_after_failed_claim,
        runs_jobs_under_publication_of_all_tables,
    ],
}

/// Creates a trigger that rejects each insert into `table` whose row satisfies `condition`.
fn reject_inserts(env: &TestEnvironment, table: &str, condition: &str) {
    let trigger =
        format!("CREATE TRIGGER reject_{table} BEFORE INSERT ON shiftboss_{table} FOR EACH ROW");
    env.connect_sql().run_sql(&match env.db {
        Db::Sqlite => format!("{trigger} WHEN {condition} BEGIN SELECT RAISE(ABORT, 'forbidden row'); END"),
        Db::Mysql => format!("{trigger} IF {condition} THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'forbidden row'; END IF"),
        Db::Postgres => format!(
            "CREATE OR REPLACE FUNCTION reject_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''forbidden row''; END';
             {trigger} WHEN ({condition}) EXECUTE FUNCTION reject_row()"
        ),
    });
}

/// Asserts that a fast-path job, a delayed job and the cancellation of a running job all take
/// effect.
#[track_caller]
fn assert_other_work_proceeds(env: &TestEnvironment) {
    let start_count = env.list_starts().len();
    let running = env.dispatch_job("act", json!({ "gate": "never" }));
    env.wait_for_starts(start_count + 1);
    env.run_successfully(&format!("cancel {running}"));
    env.wait_for_status(running, "cancelled");
    env.wait_for_status(env.dispatch_job("act --delay 200ms", json!({})), "completed");
}

fn buries_only_job_with_rejected_settlement(env: &TestEnvironment) {
    env.dispatch_jobs(20, "act", json!({}));
    let parent = env.dispatch_job("act", json!({ "dispatch": [{ "handler": "forbidden" }] }));
    let with_result = env.dispatch_job("echo", json!("forbidden"));
    env.dispatch_jobs(20, "act", json!({}));
    reject_inserts(env, "jobs", "NEW.handler = 'forbidden'");
    reject_inserts(env, "attempts", r#"NEW.result = '"forbidden"'"#);
    env.assert_exit_code(3, "flush --workers 2 -- ./test-worker");
    assert_eq!(
        [env.count_jobs("completed"), env.count_jobs("buried"), env.count_jobs("processing")],
        [41, 1, 0]
    );
    for (id, status) in [(parent, "buried"), (with_result, "completed")] {
        let job = env.get_job(id);
        assert_eq!(json!([job["status"], job["error"]["type"]]), json!([status, "rejected"]));
        assert_contains(job["error"]["message"].as_str().unwrap(), "forbidden row");
    }
}

fn fits_many_keyed_follow_ups_in_default_packet_size(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&["--max-allowed-packet=16M"]);
    let build_job = |index| json!({ "handler": "act", "queue": "later", "idempotency_key": format!("{index:0195}") });
    let response =
        json!({ "type": "done", "seq": 1, "dispatch": Vec::from_iter((0..42_000).map(build_job)) });
    env.write_file("answer.json", format!("{response}\n"));
    env.write_script(
        "worker",
        r#"echo '{"type":"ready","protocol":1}' >&4; read job <&3; cat answer.json >&4; cat <&3"#,
    );
    env.dispatch_job("parent", json!({}));
    assert_eq!(env.run_without_timeout(env.build_cli_command("flush -- ./worker")).code, 0);
    assert_eq!([env.count_jobs("completed"), env.count_jobs("pending")], [1, 42_000]);
}

fn continues_despite_locked_inbox_rows(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let (mut application, insert) =
        (env.connect_sql(), "INSERT INTO shiftboss_inbox (handler) VALUES ('other')");
    application.run_sql(insert);
    application.run_sql("BEGIN; UPDATE shiftboss_inbox SET priority = 1 WHERE id = 1");
    let supervisor = env.start_supervisor("");
    assert_other_work_proceeds(env);
    env.connect_sql().run_sql(insert);
    wait_until("the second row's job", || env.run_json("inspect i2")["status"] == "completed");
    supervisor.wait_for_log("failed to admit inbox rows");
    env.wait_for_doctor_problem("locked inbox rows");

    application.run_sql("COMMIT");
    wait_until("the first row's job", || env.run_json("inspect i1")["status"] == "completed");
    assert_eq!(env.run_json("inspect i1")["priority"], 1);
    supervisor.wait_for_log("the database works again");
}

fn resumes_queue_despite_locked_inbox_row(env: &TestEnvironment) {
    let (_supervisor, mut application) = (env.start_supervisor(""), env.connect_sql());
    env.run_successfully("pause default --mode all");
    application.run_sql("INSERT INTO shiftboss_inbox (handler) VALUES ('act'), ('act')");
    wait_until("the rows to wait", || {
        env.connect_sql()
            .query_integer("SELECT count(*) FROM shiftboss_inbox WHERE held_for = 'default'")
            == 2
    });
    application.run_sql("BEGIN; UPDATE shiftboss_inbox SET priority = 1 WHERE id = 1");
    env.run_successfully("resume default");
    env.wait_for_job_count("completed", 1);
    application.run_sql("COMMIT");
    env.wait_for_job_count("completed", 2);
}

fn continues_during_uncommitted_inbox_copy(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let mut application = env.connect_sql();
    application.run_sql("CREATE TABLE copies (handler text); INSERT INTO shiftboss_inbox (handler) VALUES ('other')");
    application.run_sql("BEGIN; INSERT INTO copies SELECT handler FROM shiftboss_inbox");
    let _supervisor = env.start_supervisor("");
    assert_other_work_proceeds(env);
    env.wait_for_doctor_problem("locked inbox rows");
    application.run_sql("COMMIT");
    env.wait_for_job_count("completed", 2);
}

fn continues_despite_locked_inbox_table(env: &TestEnvironment) {
    let (supervisor, mut application) = (env.start_supervisor(""), env.connect_sql());
    application.run_sql("BEGIN; LOCK TABLE shiftboss_inbox");
    assert_other_work_proceeds(env);
    supervisor.wait_for_log("locked the inbox table");
    application.run_sql("INSERT INTO shiftboss_inbox (handler) VALUES ('act'); COMMIT");
    env.wait_for_job_count("completed", 2);
    supervisor.wait_for_log("the database works again");
}

fn continues_despite_failing_maintenance_task(env: &TestEnvironment) {
    env.run_successfully("migrate");
    reject_inserts(env, "receipts", "NEW.id > 0");
    env.connect_sql().run_sql("INSERT INTO shiftboss_inbox (handler) VALUES ('act')");
    let _supervisor = env.start_supervisor("");
    assert_other_work_proceeds(env);
    env.wait_for_doctor_problem("cannot admit inbox rows: the database failed: forbidden row");
}

fn buries_only_inbox_row_with_invalid_utf8(env: &TestEnvironment) {
    let server = DatabaseServer::new(env.db).into_started();
    let url = server.create_database();
    SqlConnection::try_connect(env.db, &url)
        .unwrap()
        .run_sql("CREATE DATABASE legacy ENCODING 'SQL_ASCII' TEMPLATE template0");
    env.set_database_url(format!("{}/legacy", url.rsplit_once('/').unwrap().0));
    env.run_successfully("migrate");
    env.connect_sql().run_sql(
        r#"INSERT INTO shiftboss_inbox (handler, payload) VALUES ('act', E'"Zo\xEB"'), (E'caf\xE9', '{}'), ('act', '{}')"#,
    );
    assert_eq!(env.count_jobs("pending"), 3);
    env.run_successfully("flush -- ./test-worker");
    assert_eq!([env.count_jobs("completed"), env.count_jobs("buried")], [1, 2]);
    assert_contains(&env.run_successfully("inspect i1"), "`payload`: it is not UTF-8");
    env.run_successfully("retry i1");
    env.assert_exit_code(3, "flush -- ./test-worker");
    assert_eq!(env.run_json("inspect i1")["error"]["type"], "undecodable");
}

/// A trigger records the server's idle timeout in each transaction that acquires a permit. That
/// timeout bounds how long a stopped supervisor holds the limit's lock.
fn releases_locks_of_stopped_supervisor(env: &TestEnvironment) {
    env.write_config("[limits.loose]\nconcurrency = 100\n[defaults]\nlimit = 'loose'");
    let supervisors = ["a", "b"].map(|host| env.start_supervisor_on_host(host, ""));
    let mut sql = env.connect_sql();
    sql.run_sql(match env.db {
        Db::Mysql => "CREATE TABLE timeouts (ms bigint);
            CREATE TRIGGER record_timeout BEFORE INSERT ON shiftboss_permits FOR EACH ROW INSERT INTO timeouts VALUES (@@wait_timeout * 1000)",
        _ => "CREATE TABLE timeouts (ms bigint);
            CREATE FUNCTION record_timeout() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO timeouts
                VALUES (extract(epoch FROM current_setting(''idle_in_transaction_session_timeout'')::interval) * 1000); RETURN NEW; END';
            CREATE TRIGGER record_timeout BEFORE INSERT ON shiftboss_permits FOR EACH ROW EXECUTE FUNCTION record_timeout()",
    });
    env.dispatch_jobs(400, "act", json!({ "ms": 2 }));
    env.wait_for_starts(20);
    supervisors[0].send_signal(Signal::SIGSTOP);
    env.wait_for_job_count("pending", 0);
    supervisors[0].send_signal(Signal::SIGCONT);
    env.wait_for_job_count("completed", 400);
    assert_eq!(env.list_events("end").len(), 400);
    let count_timeouts = |condition: &str| {
        env.connect_sql().query_integer(&format!("SELECT count(*) FROM timeouts WHERE {condition}"))
    };
    assert!(count_timeouts("ms <= 1000") > count_timeouts("ms > 1000"));

    let local = env.start_supervisor("--queue idle");
    local.send_signal(Signal::SIGSTOP);
    env.wait_for_doctor_problem("stopped by a signal");
}

fn terminate_other_connections(env: &TestEnvironment) {
    let mut sql = env.connect_sql();
    if env.db == Db::Postgres {
        sql.run_sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()");
        return;
    }
    for id in sql.run_sql("SELECT id FROM information_schema.processlist WHERE db = DATABASE() AND id <> CONNECTION_ID() AND command = 'Sleep' AND time >= 1") {
        sql.run_sql(&format!("KILL {id}"));
    }
}

fn reconnects_after_server_closes_connection(env: &TestEnvironment) {
    let api = env.start_api_server("serve {}");
    for round in 1..=2 {
        assert_eq!(api.call_as_admin("GET /v1/status", "").status, 200, "round {round}");
        let reply = api.call_as_admin("POST /v1/jobs", r#"{"handler":"act"}"#);
        assert!(reply.status < 300, "round {round}: {}", reply.text);
        std::thread::sleep(Duration::from_millis(1500));
        terminate_other_connections(env);
    }
    let reply = api.call_as_admin("POST /v1/jobs", r#"{"handler":"act"}"#);
    assert!(reply.status < 300, "{}", reply.text);
    assert_eq!(env.count_jobs("pending"), 3);
}

fn continues_flush_after_failed_claim(env: &TestEnvironment) {
    env.write_config("lease = '4s'");
    let id = env.dispatch_job("act --backoff 1h", json!({ "fail": true, "first_attempts": 1 }));
    let mut flush = env.start_cli("flush --wait -- ./test-worker");
    env.wait_for_status(id, "failed");
    let mut lock_connection = env.connect_sql();
    lock_connection.run_sql("BEGIN; LOCK TABLE shiftboss_ready");
    let terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock' AND query LIKE '%claim(%'";
    wait_until("a claim to be terminated", || {
        !env.connect_sql()
            .run_sql(&format!(r#"NOTIFY "public.shiftboss_jobs"; {terminate}"#))
            .is_empty()
    });
    lock_connection.run_sql("COMMIT");
    flush.wait_for_log("failed to claim jobs");
    assert_holds_for(Duration::from_secs(6), "`flush` is running", || flush.is_running());
    env.connect_sql().run_sql("UPDATE shiftboss_waiting SET due_at = 0");
    assert_eq!(flush.wait_for_exit_code(), 0);
}

fn runs_jobs_under_publication_of_all_tables(env: &TestEnvironment) {
    env.connect_sql().run_sql("CREATE PUBLICATION everything FOR ALL TABLES");
    env.dispatch_jobs(500, "act", json!({}));
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.count_jobs("completed"), 500);

    env.dispatch_job("act", json!({}));
    env.connect_sql().run_sql("ALTER TABLE shiftboss_ready REPLICA IDENTITY DEFAULT");
    let _supervisor = env.start_supervisor("");
    env.wait_for_doctor_problem("replica identity");
}
