//! Database restarts, failovers, network partitions and lost responses.

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    SERVER_DATABASES => [
        rejects_late_result_from_frozen_host,
        stops_job_on_partitioned_host_before_reassignment,
        continues_job_on_disconnect_when_configured,
        saves_results_across_database_restart,
        replaces_read_only_connections,
        replaces_unresponsive_connections,
        runs_job_once_after_lost_commit_response,
        bounds_shutdown_during_partition,
        leaves_no_open_transaction_after_delayed_begin,
        saves_results_after_server_disk_full,
    ],
    POSTGRES => [recovers_host_partitioned_during_bulk_write, cancels_lock_wait_of_killed_client],
    SQLITE => [saves_results_after_local_disk_full if Prerequisite::from_package("prlimit", "prlimit --version")],
}

/// Returns a payload whose first attempt blocks at the gate `go`. Later attempts complete
/// immediately.
fn build_blocking_payload() -> Value {
    json!({ "gate": "go", "first_attempts": 1 })
}

fn rejects_late_result_from_frozen_host(env: &TestEnvironment) {
    env.expects_violations.set(true);
    env.write_config("lease = '3s'");
    let id =
        env.dispatch_job("act", json!({ "gate": "go", "first_attempts": 1, "permanent": true }));
    let mut frozen = env.start_supervisor_on_host("a", "");
    env.wait_for_starts(1);
    let tree: Vec<i32> =
        frozen.list_descendants().iter().map(|stat| stat.pid).chain([frozen.get_pid()]).collect();
    tree.iter().for_each(|pid| send_signal(*pid, Signal::SIGSTOP));

    let mut other = env.start_supervisor_on_host("b", "");
    env.wait_for_status(id, "completed");
    other.stop_gracefully();
    env.open_gate("go");
    tree.iter().for_each(|pid| send_signal(*pid, Signal::SIGCONT));
    frozen.wait_for_log("already settled or recovered");
    assert_eq!((&*env.get_outcomes(id), env.count_jobs("buried")), ("lost completed", 0));
    env.wait_for_status(env.dispatch_job("act", json!({})), "completed");
    frozen.stop_gracefully();
}

fn stops_job_on_partitioned_host_before_reassignment(env: &TestEnvironment) {
    env.write_config("lease = '4s'");
    let (id, proxy) = (
        env.dispatch_job("act", build_blocking_payload()),
        FaultProxy::new(env.get_database_url()),
    );
    let mut first = env.start_supervisor_on_host("a", &proxy.format_database_flag());
    env.wait_for_starts(1);
    let mut second = env.start_supervisor_on_host("b", "");
    proxy.set_blackhole(true);
    env.wait_for_status(id, "completed");
    assert_eq!(env.get_outcomes(id), "lost completed");
    second.stop_gracefully();

    proxy.set_blackhole(false);
    proxy.close_connections();
    env.wait_for_status(env.dispatch_job("act", json!({})), "completed");
    first.stop_gracefully();
}

fn continues_job_on_disconnect_when_configured(env: &TestEnvironment) {
    env.write_config("lease = '3s'\n[handlers.act]\non_disconnect = 'continue'");
    let (continuing_id, interrupted_id) = (
        env.dispatch_job("act", build_blocking_payload()),
        env.dispatch_job("other", build_blocking_payload()),
    );
    let proxy = FaultProxy::new(env.get_database_url());
    let mut supervisor =
        env.start_supervisor(&format!("--workers 2 {}", proxy.format_database_flag()));
    let get_worker_pid =
        |id| env.wait_for_starts(2).iter().find(|start| start.job == id).unwrap().pid;
    let interrupted_pid = get_worker_pid(interrupted_id);
    proxy.set_blackhole(true);
    wait_until("the other job to be stopped", || !is_alive(interrupted_pid));
    proxy.set_blackhole(false);
    proxy.close_connections();
    env.wait_for_status(interrupted_id, "completed");
    env.open_gate("go");
    env.wait_for_status(continuing_id, "completed");
    assert_eq!(
        [env.get_outcomes(continuing_id), env.get_outcomes(interrupted_id)],
        ["completed", "interrupted completed"]
    );
    supervisor.stop_gracefully();
}

fn saves_results_across_database_restart(env: &TestEnvironment) {
    let mut server = env.start_dedicated_server(&[]);
    env.write_config("lease = '6s'");
    let finishing_id = env.dispatch_job("act", json!({ "gate": "finish" }));
    let (crashing_id, blocked_id) = (
        env.dispatch_job("act", build_blocking_payload()),
        env.dispatch_job("act", build_blocking_payload()),
    );
    let mut supervisors = vec![env.start_supervisor_on_host("a", "--workers 3")];
    let starts = env.wait_for_starts(3);
    supervisors.push(env.start_supervisor_on_host("b", "--queue idle"));

    server.kill_process();
    env.open_gate("finish");
    send_signal(starts.iter().find(|start| start.job == crashing_id).unwrap().pid, Signal::SIGKILL);
    supervisors[0].wait_for_log("could not renew its `lease`");
    assert_holds_for(Duration::from_secs(3), "the supervisors are running", || {
        supervisors.iter_mut().all(ChildProcess::is_running)
    });
    server.start_process();

    env.wait_for_job_count("completed", 3);
    let outcomes = [finishing_id, crashing_id, blocked_id].map(|id| env.get_outcomes(id));
    assert_eq!(outcomes, ["completed", "crashed completed", "interrupted completed"]);
    supervisors[0].wait_for_log("the database works again");
    supervisors.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn replaces_read_only_connections(env: &TestEnvironment) {
    let _server = env.start_dedicated_server(&[]);
    let (mut admin, name) = (env.connect_sql(), env.get_database_url().rsplit('/').next().unwrap());
    // The statements make open sessions read-only, while new sessions remain writable.
    let (url, statements) = if env.db == Db::Mysql {
        admin
            .run_sql(&format!("CREATE USER app@localhost; GRANT ALL ON {name}.* TO app@localhost"));
        let statements =
            ["GRANT ALL ON *.* TO app@localhost".into(), "SET GLOBAL read_only = 1".into()];
        (env.get_database_url().replace("root@", "app@"), statements.to_vec())
    } else {
        let statements = [
            format!("ALTER DATABASE {name} SET default_transaction_read_only = off"),
            "ALTER SYSTEM SET default_transaction_read_only = on".into(),
            "SELECT pg_reload_conf()".into(),
        ];
        (env.get_database_url().into(), statements.to_vec())
    };
    env.dispatch_jobs(2, "act", json!({ "gate": "go" }));
    let mut supervisor = env.start_supervisor(&format!("--workers 2 --database {url}"));
    env.wait_for_starts(2);
    statements.iter().for_each(|sql: &String| drop(admin.run_sql(sql)));
    env.dispatch_jobs(20, "act", json!({}));
    env.open_gate("go");
    env.wait_for_job_count("completed", 22);
    assert_eq!(env.connect_sql().query_integer("SELECT count(*) FROM shiftboss_attempts"), 22);
    supervisor.stop_gracefully();
}

fn replaces_unresponsive_connections(env: &TestEnvironment) {
    env.write_config("lease = '10s'");
    env.dispatch_jobs(1500, "act", json!({ "ms": 1 }));
    let proxy = FaultProxy::new(env.get_database_url());
    let mut supervisor =
        env.start_supervisor(&format!("--workers 2 {}", proxy.format_database_flag()));
    env.wait_for_starts(200);
    proxy.blackhole_open_connections();
    supervisor.wait_for_log("did not respond");
    env.wait_for_job_count("completed", 1500);
    assert_eq!(env.list_events("end").len(), 1500);
    if env.db == Db::Postgres {
        // The first listener's session remains, because the server never received its disconnect.
        let listeners = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
                         AND query LIKE 'SELECT setval(%NOT BETWEEN%'";
        wait_until("a new listener", || env.connect_sql().query_integer(listeners) >= 2);
    }
    supervisor.stop_gracefully();
}

fn runs_job_once_after_lost_commit_response(env: &TestEnvironment) {
    env.write_config("lease = '10s'");
    env.run_successfully("migrate");
    let proxy = FaultProxy::new(env.get_database_url());
    proxy.inject_fault(Some(InjectedFault::DropCommitResponse));
    let child = json!({ "dispatch": [{ "handler": "act" }] });
    let mut producer = env
        .start_cli(&format!("dispatch act --payload '{child}' {}", proxy.format_database_flag()));
    env.wait_for_job_count("pending", 1);
    proxy.close_connections();
    assert_eq!((producer.wait_for_exit_code(), producer.read_log().trim()), (0, "1"));

    proxy.inject_fault(Some(InjectedFault::DropCommitResponse));
    let mut supervisor = env.start_supervisor(&proxy.format_database_flag());
    env.wait_for_job_count("completed", 2);
    supervisor.wait_for_log("the database works again");
    supervisor.stop_gracefully();
    assert_eq!(
        (proxy.get_trigger_count(), env.list_starts().len(), env.count_jobs("pending")),
        (2, 2, 0)
    );
}

fn bounds_shutdown_during_partition(env: &TestEnvironment) {
    let (id, proxy) =
        (env.dispatch_job("act", json!({ "gate": "go" })), FaultProxy::new(env.get_database_url()));
    let mut supervisor = env.start_supervisor(&proxy.format_database_flag());
    env.wait_for_starts(1);
    proxy.set_blackhole(true);
    supervisor.send_signal(Signal::SIGTERM);
    env.open_gate("go");
    assert_eq!(supervisor.wait_for_exit_code(), 1);
    assert_contains(&supervisor.read_log(), "could not be saved");
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(env.get_outcomes(id), "lost completed");
}

fn leaves_no_open_transaction_after_delayed_begin(env: &TestEnvironment) {
    env.write_config("lease = '10s'");
    env.dispatch_jobs(1500, "act", json!({ "ms": 1 }));
    let proxy = FaultProxy::new(env.get_database_url());
    let mut supervisor =
        env.start_supervisor(&format!("--workers 2 {}", proxy.format_database_flag()));
    env.wait_for_starts(200);
    proxy.inject_fault(Some(InjectedFault::DelayBeginResponses(Duration::from_secs(6))));
    supervisor.wait_for_log("did not respond");
    proxy.inject_fault(None);
    env.wait_for_job_count("completed", 1500);
    let open_transactions_query = match env.db {
        Db::Mysql => "SELECT count(*) FROM information_schema.innodb_trx
                      JOIN information_schema.processlist ON id = trx_mysql_thread_id WHERE db = DATABASE()",
        _ => "SELECT count(*) FROM pg_stat_activity
              WHERE datname = current_database() AND state LIKE 'idle in transaction%'",
    };
    wait_until("no transaction to be open", || {
        env.connect_sql().query_integer(open_transactions_query) == 0
    });
    assert_eq!(env.list_events("end").len(), 1500);
    supervisor.stop_gracefully();
}

fn saves_results_after_server_disk_full(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let (create_trigger, drop_trigger) = match env.db {
        Db::Mysql => (
            "CREATE TRIGGER disk_full_error BEFORE INSERT ON shiftboss_attempts FOR EACH ROW
             SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = 1114, MESSAGE_TEXT = 'The disk is full'",
            "DROP TRIGGER disk_full_error",
        ),
        _ => (
            "CREATE FUNCTION disk_full_error() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN RAISE disk_full USING MESSAGE = ''The disk is full''; END';
             CREATE TRIGGER disk_full_error BEFORE INSERT ON shiftboss_attempts EXECUTE FUNCTION disk_full_error()",
            "DROP FUNCTION disk_full_error CASCADE",
        ),
    };
    env.connect_sql().run_sql(create_trigger);
    env.dispatch_jobs(5, "act", json!({}));
    let mut supervisor = env.start_supervisor("");
    supervisor.wait_for_log("The disk is full");
    env.connect_sql().run_sql(drop_trigger);
    env.wait_for_job_count("completed", 5);
    assert_eq!(env.list_starts().len(), 5);
    supervisor.stop_gracefully();
}

fn saves_results_after_local_disk_full(env: &TestEnvironment) {
    env.dispatch_jobs(5, "act", json!({ "gate": "go" }));
    let mut supervisor = env.spawn_process(
        env.build_shell_command("trap '' XFSZ; exec shiftboss work -- ./test-worker"),
    );
    env.wait_for_starts(1);
    let set_file_size_limit = |bytes: &str| {
        let limit = format!("prlimit --pid {} --fsize={bytes}:", supervisor.get_pid());
        assert_eq!(env.run_command(env.build_shell_command(&limit)).code, 0);
    };
    // The limit is enough for the log, but not for another database page.
    set_file_size_limit("4000");
    env.open_gate("go");
    supervisor.wait_for_log("will keep trying");
    set_file_size_limit("unlimited");
    env.wait_for_job_count("completed", 5);
    assert_eq!(env.list_starts().len(), 5);
    supervisor.stop_gracefully();
}

fn recovers_host_partitioned_during_bulk_write(env: &TestEnvironment) {
    env.write_config("lease = '3s'");
    env.dispatch_jobs(20_000, "echo", json!(null));
    let proxy = FaultProxy::new(env.get_database_url());
    proxy.inject_fault(Some(InjectedFault::BlackholeOnBulkWrite));
    let _partitioned =
        env.start_supervisor_on_host("a", &format!("--workers 2 {}", proxy.format_database_flag()));
    wait_until("the bulk write", || proxy.get_trigger_count() == 1);
    let mut other = env.start_supervisor_on_host("b", "--workers 2");
    other.wait_for_log("is dead");
    other.stop_gracefully();
    let [completed, pending, processing] =
        ["completed", "pending", "processing"].map(|status| env.count_jobs(status));
    assert_eq!((completed + pending, processing), (20_000, 0));
}

fn cancels_lock_wait_of_killed_client(env: &TestEnvironment) {
    env.run_successfully("migrate");
    let mut external_connection = env.connect_sql();
    external_connection.run_sql("BEGIN; LOCK shiftboss_counts");
    let count_lock_waits = || {
        env.connect_sql().query_integer("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
    };
    let mut producer = env.start_cli("dispatch h");
    wait_until("the producer to block on the lock", || count_lock_waits() == 1);
    producer.kill_process();
    wait_until("the server to end the wait", || count_lock_waits() == 0);
}
