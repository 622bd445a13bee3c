//! Reloading a running supervisor.

use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [follows_release_symlink_and_rejects_broken_release],
    SQLITE => [
        reloads_without_waiting_for_long_job,
        rereads_config_and_env_file_on_sighup,
    ],
}

fn deploy_release(env: &TestEnvironment, name: &str, worker: &str) {
    env.write_script(&format!("{name}/worker"), &format!("export RELEASE={name}; {worker}"));
    symlink(name, env.get_path("next")).unwrap();
    std::fs::rename(env.get_path("next"), env.get_path("current")).unwrap();
}

/// Runs `shell_command` in a new job, and returns its output.
fn capture_job_output(env: &TestEnvironment, shell_command: &str) -> String {
    let job = env
        .wait_for_status(env.dispatch_job("act", json!({ "shell": shell_command })), "completed");
    job["attempts"][0]["output"].as_str().unwrap().trim().into()
}

fn follows_release_symlink_and_rejects_broken_release(env: &TestEnvironment) {
    let config = "[pools.app]\nworker = ['./worker']\ndirectory = 'current'\nworkers = 2";
    let print_release = "echo $RELEASE $(basename $(pwd -P))";
    env.write_config(config);
    deploy_release(env, "r1", "exec ../test-worker");
    env.run_successfully("migrate");
    let mut supervisor = env.start_cli("work");
    assert_eq!(capture_job_output(env, print_release), "r1 r1");

    deploy_release(env, "r2", "exec ../test-worker");
    assert_contains(&env.run_successfully("reload"), "Reloaded instance 1");
    std::fs::remove_dir_all(env.get_path("r1")).unwrap();
    assert_eq!(capture_job_output(env, print_release), "r2 r2");
    env.wait_for_pool("two new workers", |pool| pool["generation"] == 2 && pool["workers"] == 2);
    supervisor.wait_for_workers(2);

    deploy_release(env, "r3", "echo SyntaxError; exit 1");
    env.assert_command_fails(1, "reload --all", "SyntaxError");
    env.write_config(&format!("{config}\nwrokers = 3"));
    env.write_file("good.toml", "");
    env.assert_command_fails(1, "reload 1 --config good.toml", "wrokers");
    env.write_config(config);
    assert_eq!(capture_job_output(env, print_release), "r2 r2");
    supervisor.stop_gracefully();
    env.assert_command_fails(1, "reload", "no such supervisor");
}

fn reloads_without_waiting_for_long_job(env: &TestEnvironment) {
    let long_job_id = env.dispatch_job("act", json!({ "gate": "go" }));
    env.dispatch_jobs(150, "act", json!({ "ms": 10 }));
    let mut supervisor = env.start_supervisor("--workers 3");
    let old_pids = supervisor.wait_for_workers(3);
    env.wait_for_starts(10);
    env.run_successfully("reload");
    env.dispatch_jobs(50, "act", json!({ "ms": 10, "tag": "after" }));
    env.wait_for_job_count("completed", 200);
    env.wait_for_pool("one old worker", |pool| pool["draining"] == 1);
    assert!(
        env.list_starts()
            .iter()
            .all(|entry| entry.tag.is_empty() || !old_pids.contains(&entry.pid))
    );

    env.open_gate("go");
    env.wait_for_status(long_job_id, "completed");
    assert_eq!((env.list_starts().len(), env.get_max_concurrency()), (201, 3));
    wait_until("the old workers to exit", || !old_pids.iter().any(|&pid| is_alive(pid)));
    supervisor.stop_gracefully();
}

fn rereads_config_and_env_file_on_sighup(env: &TestEnvironment) {
    let format_pool = |name: &str| format!("[pools.{name}]\nworker = ['./test-worker']\n");
    env.write_file("env", "COLOR=red");
    env.write_config(&format!("env_file = 'env'\n{}", format_pool("first")));
    env.run_successfully("migrate");
    let mut supervisor = env.start_cli("work");
    assert_eq!(capture_job_output(env, "echo $COLOR $SHIFTBOSS_POOL"), "red first");

    env.write_file("env", "COLOR=blue");
    env.write_config(&format!("env_file = 'env'\n{}workers = 2", format_pool("second")));
    supervisor.send_signal(Signal::SIGHUP);
    supervisor.wait_for_log("reloaded");
    assert_eq!(capture_job_output(env, "echo $COLOR $SHIFTBOSS_POOL"), "blue second");
    env.wait_for_pool("only the new pool", |pool| pool["name"] == "second" && pool["workers"] == 2);
    supervisor.stop_gracefully();
}
