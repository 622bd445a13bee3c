//! The supervisor stays within 64 MiB plus `payload_budget`.

use super::fixture::*;
use crate::support::*;

const MAX_PEAK_MIB: u64 = BASE_MIB + DEFAULT_BUDGET_MIB;
/// Their payloads alone exceed `MAX_PEAK_MIB`.
const LARGE_JOB_COUNT: usize = 26;

register_tests! {
    ALL_DATABASES => [
        runs_more_large_payloads_at_once_than_fit_in_budget if PYTHON,
        stores_large_results_of_many_workers if PYTHON,
        enqueues_missed_ticks_in_chunks,
    ],
    SQLITE => [
        runs_maximum_job_with_minimum_budget if PYTHON,
        spends_no_rate_limit_on_payloads_that_do_not_fit if PYTHON,
        counts_stored_progress_toward_budget if PYTHON,
        pauses_results_while_database_is_locked if PYTHON,
        enqueues_many_small_and_large_follow_ups if PYTHON,
        enqueues_burial_hooks_in_chunks,
        rejects_budget_below_minimum,
    ],
}

/// Runs the enqueued jobs, which must all complete at their first attempt.
#[track_caller]
fn assert_completes_within(env: &TestEnvironment, flags: &str, job_count: usize, max_mib: u64) {
    let supervisor = env.start_cli(&format!("work {flags}"));
    wait_for_rows(env, "attempts", job_count);
    assert_eq!(env.count_jobs("completed"), job_count as i64);
    assert_peak_rss(&supervisor, max_mib);
}

fn runs_more_large_payloads_at_once_than_fit_in_budget(env: &TestEnvironment) {
    dispatch_large_jobs(env, LARGE_JOB_COUNT, "consume");
    assert_completes_within(
        env,
        &format_worker_flags(LARGE_JOB_COUNT),
        LARGE_JOB_COUNT,
        MAX_PEAK_MIB,
    );
    let expected_sizes = format!("{MAX_TEXT_LENGTH} 0\n").repeat(LARGE_JOB_COUNT);
    assert_eq!(env.read_file("payload_sizes.log"), expected_sizes);
}

fn runs_maximum_job_with_minimum_budget(env: &TestEnvironment) {
    env.write_config("payload_budget = '32MiB'");
    dispatch_large_jobs(env, 1, "return_result");
    assert_completes_within(env, &format_worker_flags(0), 1, BASE_MIB + 32);
}

fn spends_no_rate_limit_on_payloads_that_do_not_fit(env: &TestEnvironment) {
    env.write_config("[limits.api]\nrate = '6/1h'\n[handlers.consume]\nlimit = 'api'");
    dispatch_large_jobs(env, 6, "consume");
    assert_completes_within(env, &format_worker_flags(6), 6, MAX_PEAK_MIB);
}

fn counts_stored_progress_toward_budget(env: &TestEnvironment) {
    env.dispatch_jobs(LARGE_JOB_COUNT, "consume", json!({}));
    let progress = format_json_expression(env, MAX_TEXT_LENGTH);
    env.connect_sql().run_sql(&format!(
        "UPDATE shiftboss_jobs SET tally = '{{}}';
         INSERT INTO shiftboss_progress SELECT id, {progress} FROM shiftboss_jobs"
    ));
    assert_completes_within(env, &format_worker_flags(0), LARGE_JOB_COUNT, MAX_PEAK_MIB);
    let expected_sizes = format!("0 {MAX_TEXT_LENGTH}\n").repeat(LARGE_JOB_COUNT);
    assert_eq!(env.read_file("payload_sizes.log"), expected_sizes);
}

fn stores_large_results_of_many_workers(env: &TestEnvironment) {
    env.dispatch_jobs(LARGE_JOB_COUNT, "return_result", json!({}));
    let flags = format!("--workers 13 --concurrency 2 {}", format_worker_flags(0));
    assert_completes_within(env, &flags, LARGE_JOB_COUNT, MAX_PEAK_MIB);
    let sql = "SELECT min(length(result)) FROM shiftboss_attempts";
    assert_eq!(env.connect_sql().query_integer(sql), 8 << 20);
}

fn pauses_results_while_database_is_locked(env: &TestEnvironment) {
    env.write_config("payload_budget = '32MiB'");
    env.dispatch_jobs(12, "return_result", json!({}));
    let supervisor = env.start_cli(&format!("work {}", format_worker_flags(12)));
    wait_until("all jobs to start", || env.read_file("payload_sizes.log").lines().count() == 12);
    let mut connection = env.connect_sql();
    connection.run_sql("BEGIN IMMEDIATE");
    std::thread::sleep(Duration::from_secs(15));
    connection.run_sql("COMMIT");
    wait_for_rows(env, "attempts", 12);
    assert_eq!(env.count_jobs("completed"), 12);
    assert_peak_rss(&supervisor, BASE_MIB + 32);
}

fn enqueues_many_small_and_large_follow_ups(env: &TestEnvironment) {
    env.dispatch_jobs(1, "dispatch_small", json!({}));
    env.dispatch_jobs(6, "dispatch_large", json!({}));
    assert_completes_within(env, &format_worker_flags(7), 7, MAX_PEAK_MIB);
    assert_eq!(env.count_jobs("pending"), 600_000 + 6 * 3);
}

fn enqueues_burial_hooks_in_chunks(env: &TestEnvironment) {
    env.write_config("[handlers.act]\non_buried = 'hook'\n[handlers.hook]\nqueue = 'hooks'");
    env.dispatch_jobs(16, "act --queue unserved --expires 1ms", json!({}));
    let payload = format_json_expression(env, 8_000_000);
    env.connect_sql().run_sql(&format!("UPDATE shiftboss_jobs SET payload = {payload}"));
    let supervisor = env.start_supervisor("--queue default");
    wait_for_rows(env, "buried", 16);
    assert_peak_rss(&supervisor, MAX_PEAK_MIB);
    let sql = "SELECT count(*) FROM shiftboss_jobs WHERE queue = 'hooks' AND length(payload) > 8e6";
    assert_eq!(env.connect_sql().query_integer(sql), 16);
}

fn enqueues_missed_ticks_in_chunks(env: &TestEnvironment) {
    env.write_file("payload.json", json!("x".repeat(10_000)).to_string());
    for index in 0..20 {
        let flags = "--every 1h --missed all --overlap allow --queue unserved";
        env.run_successfully(&format!(
            "schedule add act --name s{index} {flags} --payload @payload.json"
        ));
    }
    env.connect_sql().run_sql("UPDATE shiftboss_schedules SET next_at = 0, wake_at = 0");
    let supervisor = env.start_supervisor("--queue default");
    wait_for_rows(env, "ticks", 20_000);
    assert_peak_rss(&supervisor, MAX_PEAK_MIB);
    let sql = "SELECT count(*) FROM shiftboss_ticks GROUP BY name";
    assert_eq!(env.connect_sql().run_sql(sql), ["1000"; 20]);
}

fn rejects_budget_below_minimum(env: &TestEnvironment) {
    env.write_config("payload_budget = '1MiB'");
    env.assert_command_fails(2, "status", "`payload_budget` must be at least 32MiB");
}
