//! Process cleanup, crashes and timeouts.

use std::collections::HashSet;

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        leaves_no_orphans_after_supervisor_kill,
        buries_poison_jobs_and_completes_others,
        retries_only_job_of_killed_worker,
    ],
    SQLITE => [
        kills_process_tree_on_timeout_before_retry,
        leaks_no_zombies_or_descriptors,
        runs_as_pid_1 if PID_NAMESPACES,
        keeps_workers_after_idle_thread_exit,
        kills_all_workers_when_killed_during_spawn,
        retries_worker_boot_with_backoff,
        replaces_killed_keeper,
    ],
}

const PID_NAMESPACES: Prerequisite =
    Prerequisite::from_host("PID namespaces", "unshare -r --pid --fork --mount-proc true");

/// Starts one process that ignores SIGTERM and one in a new session, and appends their pids to
/// `pids`.
const PROCESS_TREE_SCRIPT: &str = r#"
    sh -c 'trap "" TERM; echo $$ >> pids; exec sleep 600' &
    (setsid sh -c 'echo $$ >> pids; exec sleep 600' &)
    wait"#;

fn wait_for_pids(env: &TestEnvironment, count: usize) -> Vec<i32> {
    wait_for_value("the subprocesses", || {
        let pids: Vec<i32> =
            env.read_file("pids").lines().map(|pid| pid.parse().unwrap()).collect();
        (pids.len() >= count).then_some(pids)
    })
}

fn leaves_no_orphans_after_supervisor_kill(env: &TestEnvironment) {
    env.dispatch_jobs(4, "act", json!({ "shell": PROCESS_TREE_SCRIPT, "first_attempts": 1 }));
    env.dispatch_jobs(100, "act", json!({}));
    let mut first = env.start_supervisor("--workers 4");
    let old_pids = [wait_for_pids(env, 8), first.list_worker_pids()].concat();
    first.kill_process();

    // The lease is one minute, so only the file lock can trigger recovery before the test's
    // timeout.
    env.run_successfully("flush --wait --workers 4 -- ./test-worker");
    assert!(!old_pids.iter().any(|&pid| is_alive(pid)));
    assert!(env.list_starts()[4..].iter().all(|entry| !old_pids.contains(&entry.pid)));
    assert_eq!((env.count_jobs("completed"), &*env.get_outcomes(1)), (104, "lost completed"));
    assert_eq!(env.get_job(1)["attempts_spent"], 0);
}

fn buries_poison_jobs_and_completes_others(env: &TestEnvironment) {
    env.write_config("[defaults]\nbackoff = '200ms'");
    let poison_jobs = [("SIGSEGV", 30), ("SIGKILL", 70)];
    let mut lines = vec![json!({}).to_string(); 103];
    poison_jobs.iter().for_each(|(name, id)| lines[id - 1] = json!({ "signal": name }).to_string());
    env.write_file("jobs.jsonl", lines.join("\n"));
    env.run_successfully("dispatch act --from jobs.jsonl");
    env.connect_sql().run_sql("UPDATE shiftboss_jobs SET payload = '{torn' WHERE id = 50");

    env.assert_exit_code(3, "flush --wait --workers 2 -- ./test-worker");
    assert_eq!([env.count_jobs("completed"), env.count_jobs("buried")], [100, 3]);
    for (name, id) in poison_jobs {
        let job = env.get_job(id as i64);
        assert_eq!(job["error"]["type"], format!("signal:{name}"));
        // The first crash is not attributed to a pipelined job.
        let outcomes = env.get_outcomes(id as i64);
        assert_eq!(outcomes.trim_start_matches("interrupted "), "crashed crashed crashed");
    }
    assert_eq!(env.get_job(50)["error"]["type"], "undecodable");
    let crash_count_query = "SELECT count(*) FROM shiftboss_attempts WHERE outcome = 'crashed'";
    assert_eq!(env.connect_sql().query_integer(crash_count_query), 6);
}

fn retries_only_job_of_killed_worker(env: &TestEnvironment) {
    env.dispatch_jobs(4, "act", json!({ "gate": "go" }));
    let mut supervisor = env.start_supervisor("--workers 4");
    let killed = env.wait_for_starts(4).remove(0);
    send_signal(killed.pid, Signal::SIGKILL);
    assert_eq!(env.wait_for_starts(5)[4].job, killed.job);
    env.open_gate("go");
    env.wait_for_job_count("completed", 4);
    for id in 1..=4 {
        let outcomes = if id == killed.job { "crashed completed" } else { "completed" };
        assert_eq!(env.get_outcomes(id), outcomes);
    }
    assert_contains(&env.run_successfully(&format!("inspect {}", killed.job)), "memory ran out");
    supervisor.stop_gracefully();
}

fn kills_process_tree_on_timeout_before_retry(env: &TestEnvironment) {
    let record_survivors =
        "for pid in $(cat pids); do kill -0 $pid && echo $pid >> survivors; done; true";
    let body = format!(
        "if [ -e pids ]; then {record_survivors}; else echo begun; {PROCESS_TREE_SCRIPT}; fi"
    );
    env.write_script("spawn-tree", &body);
    env.write_config(
        "[defaults]\ntimeout = '1s'\nbackoff = 0\n[handlers.run]\ncommand = ['./spawn-tree']",
    );
    let cases = [("run", "flush"), ("act", "flush -- ./test-worker")];
    for (handler, flush) in cases {
        let id = env.dispatch_job(handler, json!({ "shell": "./spawn-tree" }));
        env.run_successfully(flush);
        assert_eq!(env.get_outcomes(id), "timeout completed");
        assert_eq!(env.get_job(id)["attempts"][0]["output"], "begun\n");
        assert_eq!((wait_for_pids(env, 2).len(), &*env.read_file("survivors")), (2, ""));
        std::fs::remove_file(env.get_path("pids")).unwrap();
    }
}

/// Runs jobs that time out, crash or double-fork, and checks each job's error type and the
/// supervisor's descriptor count.
fn run_failing_jobs(env: &TestEnvironment, get_supervisor_pid: impl Fn() -> i32) {
    let cases = [
        ("--timeout 20ms", "exec sleep 600", "timeout"),
        ("", "kill -KILL $$", "signal:SIGKILL"),
        ("", "(sh -c \"exit 9\" &); exit 7", "exit:7"),
        ("", "(sleep 0.01 &); kill -KILL $PPID", "signal:SIGKILL"),
    ];
    let count_descriptors =
        || std::fs::read_dir(format!("/proc/{}/fd", get_supervisor_pid())).unwrap().count();
    let mut counts = Vec::new();
    for round in 1..=2 {
        for (index, (flags, line, _)) in cases.iter().enumerate() {
            env.dispatch_jobs(25, &format!("sh{index} {flags}"), json!({ "line": line }));
        }
        env.wait_for_job_count("buried", 100 * round);
        env.wait_for_pool("a full pool", |pool| pool["pids"].as_array().unwrap().len() == 4);
        counts.push(count_descriptors());
    }
    assert!(counts[1] <= counts[0] + 6, "{counts:?}");
    for job in env.run_json("list --all").as_array().unwrap() {
        let index: usize = job["handler"].as_str().unwrap()[2..].parse().unwrap();
        assert_eq!(job["error"]["type"], cases[index].2, "{job}");
    }
}

fn configure_failing_jobs(env: &TestEnvironment) {
    let format_handler =
        |index| format!("[handlers.sh{index}]\ncommand = ['sh', '-c', '{{line}}']\n");
    env.write_config(&format!(
        "[defaults]\nmax_attempts = 1\n{}",
        [0, 1, 2, 3].map(format_handler).concat()
    ));
    env.run_successfully("migrate");
}

fn leaks_no_zombies_or_descriptors(env: &TestEnvironment) {
    configure_failing_jobs(env);
    let mut supervisor = env.start_cli("work --workers 4");
    run_failing_jobs(env, || supervisor.get_pid());
    wait_until("only the workers and the keeper", || supervisor.list_descendants().len() == 5);
    supervisor.stop_gracefully();
}

fn runs_as_pid_1(env: &TestEnvironment) {
    configure_failing_jobs(env);
    let line = "exec unshare -r --pid --fork --kill-child --mount-proc shiftboss work --workers 4";
    let mut container = env.spawn_process(env.build_shell_command(line));
    let init =
        wait_for_value("PID 1", || container.list_descendants().first().map(|stat| stat.pid));
    run_failing_jobs(env, || init);
    assert_eq!(env.run_json("instances")[0]["pid"], 1);
    wait_until("no zombie", || container.list_descendants().len() == 6);
    send_signal(init, Signal::SIGTERM);
    assert_eq!(container.wait_for_exit_code(), 0);
}

fn keeps_workers_after_idle_thread_exit(env: &TestEnvironment) {
    let mut supervisor = env.start_supervisor("--max-workers 6");
    env.dispatch_jobs(6, "act", json!({ "gate": "go" }));
    let starts = env.wait_for_starts(6);
    // Tokio terminates a blocking thread after ten idle seconds.
    assert_holds_for(Duration::from_secs(12), "every worker is running", || {
        starts.iter().all(|start| is_alive(start.pid))
    });
    env.open_gate("go");
    env.wait_for_job_count("completed", 6);
    assert_eq!(env.list_starts().len(), 6);
    supervisor.stop_gracefully();
}

fn kills_all_workers_when_killed_during_spawn(env: &TestEnvironment) {
    env.write_script("slow", "echo $$ >> pids; sleep 600 & echo $! >> pids; wait");
    for pid_count in [1, 10, 30] {
        let mut supervisor = env.start_cli("work --workers 40 -- ./slow");
        wait_for_pids(env, pid_count);
        supervisor.kill_process();
        wait_until("the keeper to finish", || env.run_json("recover")["instances"] == 1);
        assert!(!wait_for_pids(env, 1).into_iter().any(is_alive));
        env.write_file("pids", "");
    }
}

fn retries_worker_boot_with_backoff(env: &TestEnvironment) {
    env.write_script("app", "echo $$ >> pids; echo 'No module named foo' >&2; exit 1");
    env.dispatch_jobs(100, "act --max-attempts 1", json!({}));
    let mut supervisor = env.start_cli("work --workers 4 -- ./app");
    supervisor.wait_for_log("starting another in 1.6s");
    assert!(wait_for_pids(env, 1).into_iter().collect::<HashSet<_>>().len() <= 10);
    env.wait_for_pool("the boot error in the pool's reason", |pool| {
        pool["reason"].as_str().unwrap().contains("No module")
    });
    assert_eq!(env.count_jobs("pending"), 100);

    env.write_script("app", "exec ./test-worker");
    env.wait_for_job_count("completed", 100);
    supervisor.wait_for_workers(4);
    supervisor.stop_gracefully();
}

fn replaces_killed_keeper(env: &TestEnvironment) {
    env.dispatch_job("act", json!({ "shell": PROCESS_TREE_SCRIPT }));
    let mut supervisor = env.start_supervisor("");
    let pids = wait_for_pids(env, 2);
    let keeper =
        supervisor.list_descendants().into_iter().find(|stat| stat.comm == "keeper").unwrap();
    send_signal(keeper.pid, Signal::SIGKILL);
    supervisor.wait_for_log("has been replaced");
    supervisor.kill_process();
    wait_until("the process tree to exit", || !pids.iter().any(|&pid| is_alive(pid)));
}
