//! The PHP library: isolation between jobs, class settings, results and traces.

use crate::{libraries::scenarios, support::*};

const MYSQLI: Prerequisite = Prerequisite::from_package("PHP with mysqli", "php --ri mysqli");

register_tests! {
    SQLITE => [
        restores_process_state_after_job if PHP,
        replaces_worker_after_irreversible_change if PHP,
        completes_jobs_despite_retained_memory if PHP,
        reads_settings_from_class_properties_and_methods if PHP,
        omits_arguments_from_trace if PHP,
        encodes_common_result_types if PHP,
        completes_job_with_invalid_result if PHP,
        fails_only_job_with_invalid_delay if PHP,
        parses_durations_like_cli if PHP,
        interprets_zoneless_times_as_local if PHP,
        raises_on_invalid_enqueue_options if PHP,
        runs_worker_under_launcher if PHP,
    ],
    ALL_DATABASES => [rolls_back_open_transaction if PHP],
    SERVER_DATABASES => [
        fails_at_most_one_job_after_disconnect if PHP,
        preserves_text_with_any_connection_charset if PHP,
    ],
    MYSQL => [rolls_back_failed_mysqli_transaction if MYSQLI],
}

/// Writes the script `fixture`. `arguments` starts with a file in `tests/libraries/php`.
fn install_fixture(env: &TestEnvironment, arguments: &str) {
    let directory = get_repository_root().join("tests/libraries/php");
    scenarios::install_fixture(env, &format!("php '{}'/{arguments}", directory.display()));
}

fn restores_process_state_after_job(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    let calls = ["change_state", "return_in_forked_child"].map(|name| (name, json!({})));
    let jobs = scenarios::assert_state_is_restored(env, &calls);
    assert_eq!(jobs[0]["attempts"][0]["output"], "buffered\n");
}

fn replaces_worker_after_irreversible_change(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    let calls = ["lock_output_buffer", "read_state", "close_stdout", "read_state"];
    let jobs = scenarios::run_jobs(env, &calls.map(|name| (name, json!({}))));
    jobs.iter().for_each(scenarios::assert_completed_once);
    for job in [&jobs[1], &jobs[3]] {
        assert_contains(job["attempts"][0]["output"].as_str().unwrap(), "printed\n");
    }
}

fn completes_jobs_despite_retained_memory(env: &TestEnvironment) {
    install_fixture(env, "worker.php 32M");
    env.dispatch_jobs(40, "retain_memory --max-attempts 1", json!({}));
    env.run_successfully("flush --max-workers 1 -- ./fixture");
    assert_eq!(env.count_jobs("completed"), 40);
}

fn reads_settings_from_class_properties_and_methods(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    let handlers = env.run_json("discover -- ./fixture");
    let get_settings = |name: &str| {
        &handlers.as_array().unwrap().iter().find(|entry| entry["handler"] == name).unwrap()["settings"]
    };
    assert_eq!(get_settings("Properties")["backoff"], json!([7.0, 60.0]));
    assert_eq!(get_settings("Properties")["max_attempts"], 4);
    assert_eq!(get_settings("Methods")["backoff"], json!([5.0]));

    env.run_successfully("migrate");
    assert_eq!(env.run_command(env.build_shell_command("./fixture enqueue")).code, 0);
    env.assert_exit_code(3, "flush -- ./fixture");
    let [default, slow] = [1, 2].map(|id| env.get_job(id));
    assert_eq!((&default["priority"], &default["status"]), (&json!(2), &json!("buried")));
    assert_eq!(
        default["settings"]["timeout"],
        Value::Null,
        "a class default must not override the config file"
    );
    assert_eq!(slow["settings"]["timeout"], 90.0);
}

fn omits_arguments_from_trace(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    let job = scenarios::run_jobs(env, &[("log_in", json!({}))]).remove(0);
    let trace = job["error"]["trace"].as_str().unwrap();
    assert!(!job.to_string().contains("hunter2"), "{trace}");
    assert_contains(trace, "Caused by RuntimeException: login failed");
    assert_contains(trace, "logIn()");
}

fn encodes_common_result_types(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    let expected = json!(["2020-01-02T03:04:05.000000+01:00", "Red", "a/b", { "items": [1, 2] }]);
    let jobs = scenarios::run_jobs(env, &[("return_common_types", json!({}))]);
    assert_eq!(jobs[0]["result"], expected);
}

fn completes_job_with_invalid_result(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    scenarios::assert_invalid_results_complete(env);
}

fn fails_only_job_with_invalid_delay(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    scenarios::assert_invalid_delays_fail(env);
}

fn parses_durations_like_cli(env: &TestEnvironment) {
    install_fixture(env, "producer.php");
    scenarios::assert_durations_match_the_command_line(env);
}

fn interprets_zoneless_times_as_local(env: &TestEnvironment) {
    install_fixture(env, "producer.php");
    scenarios::assert_times_are_local(env);
}

fn raises_on_invalid_enqueue_options(env: &TestEnvironment) {
    install_fixture(env, "producer.php");
    scenarios::assert_invalid_options_raise(env);
}

fn runs_worker_under_launcher(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    scenarios::assert_runs_under_a_launcher(env);
}

fn rolls_back_open_transaction(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    scenarios::assert_transactions_are_rolled_back(env, "query");
}

fn rolls_back_failed_mysqli_transaction(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    env.connect_sql().run_sql("CREATE TABLE items (n integer)");
    let statements = [
        json!(["BEGIN", "INSERT INTO items VALUES (1)", "SELECT * FROM missing_table"]),
        json!(["SELECT count(*) FROM items"]),
    ];
    let jobs = scenarios::run_jobs(env, &statements.map(|payload| ("query_mysqli", payload)));
    assert_eq!([&jobs[0]["status"], &jobs[1]["result"]], ["buried", "0"]);
}

fn fails_at_most_one_job_after_disconnect(env: &TestEnvironment) {
    install_fixture(env, "worker.php");
    assert!(scenarios::count_failures_after_disconnect(env, "query") <= 1);
}

fn preserves_text_with_any_connection_charset(env: &TestEnvironment) {
    install_fixture(env, "producer.php");
    scenarios::assert_text_is_unaltered(env, "charset", 1);
}
