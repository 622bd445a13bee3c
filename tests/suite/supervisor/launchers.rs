//! Workers that are started through another program, which may not pass descriptors 3 and 4.

use std::path::Path;

use nix::sys::signal::Signal;

use crate::support::*;

register_tests! {
    SQLITE => [
        starts_worker_through_npm_run if NODE,
        starts_worker_through_npx_tsx if NODE,
        starts_worker_through_node_run if NODE,
        starts_worker_through_node_watch if NODE,
        detects_crash_under_node_watch if NODE,
        loads_edited_code_under_node_watch if NODE,
        opens_pipes_by_path_in_node_worker if NODE,
        opens_pipes_by_path_in_rust_worker,
        opens_pipes_by_path_in_protocol_example,
        allows_launcher_to_switch_user if ROOT,
        falls_back_to_descriptor_when_path_is_missing if NODE,
        detects_crash_when_launcher_never_reaps,
        allows_launcher_cleanup_after_worker_exit,
        ignores_pid_outside_process_tree,
        creates_unique_pipe_paths_and_removes_them,
    ],
}

const ROOT: Prerequisite = Prerequisite::from_host("root", "setpriv --reuid 65534 true");
/// Runs its arguments as a subprocess. Python closes every descriptor above 2 by default.
const CLOSING_LAUNCHER: &str =
    "python3 -c 'import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))'";

fn write_node_project(env: &TestEnvironment, version: u32) {
    let library = get_repository_root().join("worker/node");
    env.write_file(
        "package.json",
        json!({ "type": "module", "scripts": { "worker": "node worker.ts" } }).to_string(),
    );
    env.write_file(
        "worker.ts",
        format!(
            r#"import {{ type Job, Worker }} from "{}/dist/index.js";
            await new Worker()
              .handler("echo", (job: Job) => job.payload)
              .handler("act", () => process.exit(9))
              .handler("version", () => {version})
              .run();"#,
            library.display()
        ),
    );
}

fn get_rust_worker_command(kind: &str) -> String {
    format!("'{}' {} {kind}", std::env::current_exe().unwrap().display(), library_fixture::ARGUMENT)
}

/// Checks `discover`, `doctor`, a completed job and a crash with `command` as the worker program.
fn assert_launcher_works(env: &TestEnvironment, command: &str) {
    env.write_script(
        "launcher",
        &format!("export HOME=$TEST_DIRECTORY npm_config_offline=true; exec {command}"),
    );
    env.write_config("[pools.app]\nworker = ['./launcher']\nworkers = 1");
    assert_contains(&env.run_successfully("discover"), "echo");
    let echo_id = env.dispatch_job("echo", json!({ "n": 1 }));
    env.run_successfully("flush");
    assert_eq!(env.get_job(echo_id)["result"], json!({ "n": 1 }));
    env.run_successfully("doctor");

    let crash_id = env.dispatch_job("act --max-attempts 1", json!({ "do": "crash" }));
    env.assert_exit_code(3, "flush");
    assert_eq!(env.get_outcomes(crash_id), "crashed");
}

fn starts_worker_through_npm_run(env: &TestEnvironment) {
    write_node_project(env, 1);
    assert_launcher_works(env, "npm run worker");
}

fn starts_worker_through_npx_tsx(env: &TestEnvironment) {
    write_node_project(env, 1);
    let modules = get_repository_root().join("worker/node/node_modules");
    std::os::unix::fs::symlink(modules, env.get_path("node_modules")).unwrap();
    assert_launcher_works(env, "npx tsx worker.ts");
}

fn starts_worker_through_node_run(env: &TestEnvironment) {
    write_node_project(env, 1);
    assert_launcher_works(env, "node --run worker");
}

fn starts_worker_through_node_watch(env: &TestEnvironment) {
    write_node_project(env, 1);
    assert_launcher_works(env, "node --watch worker.ts");
}

fn detects_crash_under_node_watch(env: &TestEnvironment) {
    write_node_project(env, 1);
    let crash_id = env.dispatch_job("act --max-attempts 1", json!({}));
    let mut supervisor = env.start_cli("work --workers 1 -- node --watch worker.ts");
    let error_type = env.wait_for_status(crash_id, "buried")["error"]["type"].take();
    // Linux before 6.15 does not keep the status of a reaped process.
    assert!(error_type == "exit:9" || error_type == "exit:unknown", "{error_type}");
    env.wait_for_status(env.dispatch_job("echo", json!({})), "completed");
    supervisor.stop_gracefully();
}

fn loads_edited_code_under_node_watch(env: &TestEnvironment) {
    write_node_project(env, 1);
    let mut supervisor = env.start_cli("work --workers 1 -- node --watch worker.ts");
    let get_version = || {
        let id = env.dispatch_job("version --backoff 0", json!({}));
        env.wait_for_status(id, "completed")["result"].take()
    };
    assert_eq!(get_version(), 1);
    write_node_project(env, 2);
    wait_until("the edited handler to run", || get_version() == 2);
    supervisor.stop_gracefully();
}

fn opens_pipes_by_path_in_node_worker(env: &TestEnvironment) {
    write_node_project(env, 1);
    assert_launcher_works(env, &format!("{CLOSING_LAUNCHER} node worker.ts"));
}

fn opens_pipes_by_path_in_rust_worker(env: &TestEnvironment) {
    let [sync_worker, async_worker] = ["worker", "async-worker"].map(get_rust_worker_command);
    assert_launcher_works(env, &format!("{CLOSING_LAUNCHER} {sync_worker}"));
    // The worker's pipe ends are briefly closed in every process, and descriptors 3 and 4 refer to
    // other files.
    assert_launcher_works(env, &format!("{async_worker} 3</dev/null 4>/dev/null"));
}

fn opens_pipes_by_path_in_protocol_example(env: &TestEnvironment) {
    env.write_file("text", "two words");
    let id = env.dispatch_job("count_words", json!({ "path": "text" }));
    let example = get_repository_root().join("examples/protocol/worker.py");
    env.run_successfully(&format!("flush -- {CLOSING_LAUNCHER} python3 '{}'", example.display()));
    assert_eq!(env.get_job(id)["result"], 2);
}

fn allows_launcher_to_switch_user(env: &TestEnvironment) {
    let worker = r#"exec 3<"$SHIFTBOSS_JOBS_PIPE" 4>"$SHIFTBOSS_ANSWERS_PIPE"
        echo '{"type":"ready","protocol":1}' >&4
        read job <&3 && echo '{"type":"done","seq":1,"result":'$(id -u)'}' >&4
        read end <&3"#;
    env.write_file("worker.sh", worker);
    env.write_script(
        "launcher",
        r#"exec setpriv --reuid 65534 --regid 65534 --clear-groups sh -c "$(cat worker.sh)" 3<&- 4>&-"#,
    );
    let id = env.dispatch_job("any", json!({}));
    env.run_successfully("flush --workers 1 -- ./launcher");
    assert_eq!(env.get_job(id)["result"], 65534);
}

fn falls_back_to_descriptor_when_path_is_missing(env: &TestEnvironment) {
    write_node_project(env, 1);
    let variables =
        "SHIFTBOSS_JOBS_PIPE=$TEST_DIRECTORY/absent SHIFTBOSS_ANSWERS_PIPE=$TEST_DIRECTORY/absent";
    for worker in ["node worker.ts".into(), get_rust_worker_command("worker")] {
        assert_launcher_works(env, &format!("env {variables} {worker}"));
    }
}

fn detects_crash_when_launcher_never_reaps(env: &TestEnvironment) {
    env.write_script(
        "launcher",
        &format!("{} & exec sleep 600", get_rust_worker_command("worker")),
    );
    let id = env.dispatch_job("act --max-attempts 2 --backoff 0", json!({ "do": "crash" }));
    env.assert_exit_code(3, "flush --workers 1 -- ./launcher");
    assert_eq!(env.get_outcomes(id), "crashed crashed");
    assert_eq!(env.get_job(id)["error"]["type"], "exit:9");
}

fn allows_launcher_cleanup_after_worker_exit(env: &TestEnvironment) {
    env.write_script(
        "launcher",
        &format!("{}; echo $? > status", get_rust_worker_command("worker")),
    );
    env.dispatch_job("echo", json!({}));
    env.run_successfully("flush --workers 1 -- ./launcher");
    assert_eq!(env.read_file("status"), "0\n");
}

fn ignores_pid_outside_process_tree(env: &TestEnvironment) {
    let mut unrelated_process = env.spawn_process(env.build_shell_command("exec sleep 600"));
    let ready = json!({ "type": "ready", "protocol": 1, "pid": unrelated_process.get_pid() });
    env.write_script(
        "worker",
        &format!(
            r#"echo '{ready}' >&4; read job <&3; touch started
            until [ -e gate ]; do sleep 0.02; done
            echo '{{"type":"done","seq":1}}' >&4; read end <&3"#
        ),
    );
    let id = env.dispatch_job("any", json!({}));
    let mut supervisor = env.start_cli("work --workers 1 -- ./worker");
    wait_until("the job to start", || env.get_path("started").exists());
    unrelated_process.kill_process();
    assert_holds_for(Duration::from_millis(300), "the job is running", || {
        env.get_job(id)["status"] == "processing"
    });
    env.write_file("gate", "");
    env.wait_for_status(id, "completed");
    assert_eq!(env.get_outcomes(id), "completed");
    supervisor.stop_gracefully();
}

fn creates_unique_pipe_paths_and_removes_them(env: &TestEnvironment) {
    env.write_script(
        "worker",
        r#"echo "$SHIFTBOSS_JOBS_PIPE" >> paths; echo $$ > pid
        echo '{"type":"ready","protocol":1}' >&4; read end <&3"#,
    );
    let wait_for_path = |index: usize| {
        wait_for_value("a worker to start", || {
            env.read_file("paths").lines().nth(index).map(str::to_owned)
        })
    };
    let mut supervisor = env.start_cli("work --workers 1 -- ./worker");
    let first_path = wait_for_path(0);
    send_signal(
        wait_for_value("the pid", || env.read_file("pid").trim().parse().ok()),
        Signal::SIGKILL,
    );
    let second_path = wait_for_path(1);
    assert!(!Path::new(&first_path).exists() && Path::new(&second_path).exists());

    supervisor.kill_process();
    let stale_directory = Path::new(&second_path).parent().unwrap();
    let mut supervisor = env.start_cli("work --workers 1 -- ./worker");
    let third_path = wait_for_path(2);
    wait_until("the stale directory to be removed", || !stale_directory.exists());
    supervisor.stop_gracefully();
    assert!(!Path::new(&third_path).parent().unwrap().exists());
}
