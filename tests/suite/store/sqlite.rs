//! Sharing one SQLite file with other programs.

use std::process::Stdio;

use crate::support::*;

const STRACE: Prerequisite = Prerequisite::from_host("strace and ptrace", "strace true");

register_tests! {
    SQLITE => [
        supports_many_concurrent_writers,
        grants_group_write_only_in_shared_directory,
        keeps_claims_during_long_external_lock,
        bounds_wal_size_and_truncates_after_external_reader,
        syncs_commit_with_fdatasync if STRACE,
        builds_without_cargo_config,
    ],
}

fn supports_many_concurrent_writers(env: &TestEnvironment) {
    env.dispatch_jobs(20_000, "echo", json!(null));
    let mut supervisors =
        [env.start_supervisor("--workers 8"), env.start_supervisor("--workers 8")];
    let producer = "for n in $(seq 10); do shiftboss dispatch act || exit 1; done";
    let mut producers: Vec<_> =
        (0..8).map(|_| env.spawn_process(env.build_shell_command(producer))).collect();
    assert!(producers.iter_mut().all(|producer| producer.wait_for_exit_code() == 0));
    env.wait_for_job_count("completed", 20_080);
    for supervisor in &mut supervisors {
        supervisor.stop_gracefully();
        assert!(!supervisor.read_log().contains("warn"), "{}", supervisor.read_log());
    }
}

fn keeps_claims_during_long_external_lock(env: &TestEnvironment) {
    env.write_config("lease = '1s'");
    let ids = ["during", "after"].map(|gate| env.dispatch_job("act", json!({ "gate": gate })));
    let mut supervisors =
        [env.start_supervisor("--workers 2"), env.start_supervisor("--workers 2")];
    env.wait_for_starts(2);
    let mut external_connection = env.connect_sql();
    external_connection.run_sql("BEGIN IMMEDIATE");
    env.open_gate("during");
    assert_holds_for(Duration::from_secs(3), "both jobs are claimed", || {
        env.count_jobs("processing") == 2
    });
    external_connection.run_sql("COMMIT");

    env.wait_for_status(ids[0], "completed");
    assert_holds_for(Duration::from_secs(2), "no job starts again", || {
        env.list_starts().len() == 2
    });
    env.open_gate("after");
    env.wait_for_status(ids[1], "completed");
    assert_eq!(ids.map(|id| env.get_outcomes(id)), ["completed", "completed"]);
    supervisors.iter_mut().for_each(ChildProcess::stop_gracefully);
}

fn bounds_wal_size_and_truncates_after_external_reader(env: &TestEnvironment) {
    let get_wal_mib = || env.get_path("shiftboss.db-wal").metadata().unwrap().len() >> 20;
    let mut completed_count = 0;
    let mut write_48_mib = || {
        for _ in 0..6 {
            env.dispatch_jobs(1000, "echo", json!("x".repeat(4000)));
            completed_count += 1000;
            env.wait_for_job_count("completed", completed_count);
        }
    };
    let mut supervisor = env.start_supervisor("--workers 2");
    env.dispatch_jobs(5000, "echo --delay 1d", json!(null));
    let child = env.build_cli_command("list --all --json").stdout(Stdio::piped()).spawn().unwrap();
    let mut blocked_list = ChildProcess { child, log_path: env.get_path("none") };
    write_48_mib();
    assert!(blocked_list.is_running() && get_wal_mib() <= 32);
    assert!(!supervisor.read_log().contains("write-ahead log"));

    let mut external_connection = env.connect_sql();
    external_connection.run_sql("BEGIN; SELECT count(*) FROM shiftboss_jobs");
    write_48_mib();
    supervisor.wait_for_log("another program keeps a read transaction open");
    external_connection.run_sql("COMMIT");
    wait_until("the write-ahead log to shrink", || get_wal_mib() <= 32);
    supervisor.stop_gracefully();
}

fn grants_group_write_only_in_shared_directory(env: &TestEnvironment) {
    let line = "umask 022; mkdir own; mkdir -m 2770 shared
                for directory in own shared; do shiftboss -q migrate --database $directory/db >&2; stat -c %a $directory/db; done";
    assert_eq!(env.run_command(env.build_shell_command(line)).stdout, "640\n660\n");
}

fn syncs_commit_with_fdatasync(env: &TestEnvironment) {
    env.dispatch_job("act", json!({}));
    // Another open connection prevents the checkpoint at exit, which would also sync.
    let mut sql = env.connect_sql();
    sql.run_sql("INSERT INTO shiftboss_inbox (handler) VALUES ('act')");
    let line = "strace --follow-forks --decode-fds --trace=fsync,fdatasync shiftboss dispatch act";
    let CommandOutput { code, stderr: trace, .. } = env.run_command(env.build_shell_command(line));
    let syncs_wal = |call: &str| call.contains("fdatasync(") && call.contains("shiftboss.db-wal>");
    assert!(code == 0 && trace.lines().any(syncs_wal) && !trace.contains("fsync("), "{trace}");
}

/// `cargo install --git` ignores `.cargo`, so a setting there would apply to only some builds.
fn builds_without_cargo_config(_: &TestEnvironment) {
    assert!(!get_repository_root().join(".cargo").exists());
}
