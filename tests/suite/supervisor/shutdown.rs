//! Graceful and immediate shutdown.

use std::{fs::File, io::Write};

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [
        drains_running_jobs_on_sigterm,
        requeues_interrupted_last_attempt,
    ],
    SQLITE => [
        stops_gracefully_on_first_ctrl_c_and_immediately_on_second,
        stops_immediately_on_sigquit,
        counts_no_attempt_on_sigterm_to_process_tree,
        stops_all_pools_concurrently,
    ],
}

fn drains_running_jobs_on_sigterm(env: &TestEnvironment) {
    env.dispatch_jobs(10, "act", json!({ "gate": "go" }));
    let mut supervisor = env.start_supervisor("--workers 3");
    env.wait_for_starts(3);
    supervisor.send_signal(Signal::SIGTERM);
    supervisor.wait_for_log("waiting up to 30s for 3");
    env.open_gate("go");
    assert_eq!(supervisor.wait_for_exit_code(), 0);
    assert_eq!([env.count_jobs("completed"), env.count_jobs("pending")], [3, 7]);
    assert_eq!(env.run_json("instances"), json!([]));
}

fn requeues_interrupted_last_attempt(env: &TestEnvironment) {
    env.write_config("[handlers.other]\nat_most_once = true");
    let payload = json!({ "gate": "never", "first_attempts": 1 });
    let ids = ["act", "other"]
        .map(|handler| env.dispatch_job(&format!("{handler} --max-attempts 1"), payload.clone()));
    let mut supervisor = env.start_supervisor("--workers 2 --grace 100ms");
    env.wait_for_starts(2);
    supervisor.stop_gracefully();
    env.run_successfully("flush -- ./test-worker");
    assert_eq!(ids.map(|id| env.get_outcomes(id)), ["interrupted completed", "interrupted"]);
    assert_contains(env.get_job(ids[1])["error"]["message"].as_str().unwrap(), "at_most_once");
}

fn stops_gracefully_on_first_ctrl_c_and_immediately_on_second(env: &TestEnvironment) {
    let ids = ["soon", "never"].map(|gate| env.dispatch_job("act", json!({ "gate": gate })));
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut command =
        env.build_shell_command("exec setsid --ctty shiftboss work --workers 2 -- ./test-worker");
    command.stdin(terminal.slave);
    let (mut supervisor, mut terminal_input) =
        (env.spawn_process(command), File::from(terminal.master));
    env.wait_for_starts(2);

    terminal_input.write_all(b"\x03").unwrap();
    supervisor.wait_for_log("signal again");
    env.open_gate("soon");
    env.wait_for_status(ids[0], "completed");
    terminal_input.write_all(b"\x03").unwrap();
    supervisor.wait_for_log("stopping now");
    assert_eq!(supervisor.wait_for_exit_code(), 0);
    assert_eq!(ids.map(|id| env.get_outcomes(id)), ["completed", "interrupted"]);
}

fn stops_immediately_on_sigquit(env: &TestEnvironment) {
    let id = env.dispatch_job("act", json!({ "gate": "never" }));
    let mut supervisor = env.start_supervisor("--grace 1h");
    env.wait_for_starts(1);
    supervisor.send_signal(Signal::SIGQUIT);
    assert_eq!(supervisor.wait_for_exit_code(), 0);
    assert_eq!((env.count_jobs("pending"), &*env.get_outcomes(id)), (1, "interrupted"));
}

fn counts_no_attempt_on_sigterm_to_process_tree(env: &TestEnvironment) {
    env.write_config(
        "[defaults]\nmax_attempts = 1\n[pools.app]\nworker = ['./test-worker']\nqueues = ['app']\n\
         [pools.scripts]\n[handlers.sleep]\ncommand = ['sleep', '600']",
    );
    let worker_job_id = env.dispatch_job("act --queue app", json!({ "gate": "never" }));
    let command_job_id = env.dispatch_job("sleep", json!({}));
    let mut supervisor = env.start_cli("work");
    env.wait_for_starts(1);
    let tree = wait_for_value("the command", || {
        Some(supervisor.list_descendants())
            .filter(|tree| tree.iter().any(|stat| stat.comm == "sleep"))
    });
    // Signals the newest process first, so that the supervisor receives its SIGTERM last.
    tree.iter().rev().for_each(|stat| send_signal(stat.pid, Signal::SIGTERM));
    supervisor.stop_gracefully();
    assert_eq!(
        [env.get_outcomes(worker_job_id), env.get_outcomes(command_job_id)],
        ["interrupted", "interrupted"]
    );
    assert_eq!(env.count_jobs("pending"), 2);
}

fn stops_all_pools_concurrently(env: &TestEnvironment) {
    let format_pool =
        |index| format!("[pools.p{index}]\nworker = ['./test-worker']\nqueues = ['q{index}']\n");
    let booting = "[pools.booting]\nworker = ['sleep', '600']\n";
    let retiring =
        "[pools.retiring]\nworker = ['./test-worker']\nqueues = ['q10']\nrecycle.jobs = 1\n";
    // If the pools stopped sequentially, their grace periods would exceed, in total,
    // `WAIT_TIMEOUT`.
    env.write_config(&format!(
        "grace = '7s'\n{}{booting}{retiring}",
        String::from_iter((0..10).map(format_pool))
    ));
    for queue in 0..=10 {
        env.dispatch_jobs(2, &format!("act --queue q{queue}"), json!({ "gate": "never" }));
    }
    let mut supervisor = env.start_cli("work");
    env.wait_for_starts(11);
    let tree = supervisor.list_descendants();
    supervisor.stop_gracefully();
    assert!(!tree.iter().any(|stat| is_alive(stat.pid)));
    assert_eq!((env.list_starts().len(), env.count_jobs("pending")), (11, 22));
}
