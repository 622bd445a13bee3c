//! Stores with large data, and assertions on peak RSS.

use crate::support::*;

pub const BASE_MIB: u64 = 64;
pub const DEFAULT_BUDGET_MIB: u64 = 128;
/// The length of the string whose JSON has the maximum size.
pub const MAX_TEXT_LENGTH: usize = (8 << 20) - 2;
/// The length of the output and of the trace of the worker's handler `fail`.
pub const ERROR_TEXT_LENGTH: usize = 250_000;

/// Returns the flags for a worker that ends no job until `start_count` jobs have started.
pub fn format_worker_flags(start_count: usize) -> String {
    let script = get_repository_root().join("tests/libraries/payload_worker.py");
    format!("-- python3 '{}' {start_count}", script.display())
}

/// Returns an SQL expression for a JSON string of `length` characters. The database builds it much
/// faster than a debug build parses it.
pub fn format_json_expression(env: &TestEnvironment, length: usize) -> String {
    match env.db {
        Db::Sqlite => format!("'\"' || printf('%.*c', {length}, 'x') || '\"'"),
        _ => format!("concat('\"', repeat('x', {length}), '\"')"),
    }
}

/// Enqueues `count` jobs with payloads of the maximum size.
pub fn dispatch_large_jobs(env: &TestEnvironment, count: usize, arguments: &str) {
    env.dispatch_jobs(count, arguments, json!({}));
    let payload = format_json_expression(env, MAX_TEXT_LENGTH);
    env.connect_sql().run_sql(&format!("UPDATE shiftboss_jobs SET payload = {payload}"));
}

/// Runs `job_count` jobs, each of which fails `attempt_count` times with a long output and trace.
pub fn run_failing_jobs(env: &TestEnvironment, job_count: usize, attempt_count: usize) {
    env.dispatch_jobs(
        job_count,
        &format!("fail --max-attempts {attempt_count} --backoff 0"),
        json!({}),
    );
    let mut supervisor = env.start_cli(&format!("work {}", format_worker_flags(0)));
    wait_for_rows(env, "buried", job_count);
    assert_peak_rss(&supervisor, BASE_MIB + DEFAULT_BUDGET_MIB);
    supervisor.stop_gracefully();
}

/// Waits until `table` has `row_count` rows. The timeout restarts whenever an attempt is stored.
pub fn wait_for_rows(env: &TestEnvironment, table: &str, row_count: usize) {
    while env.count_rows(table) < row_count as i64 {
        let attempt_count = env.count_rows("attempts");
        wait_until(&format!("more rows in {table}"), || {
            env.count_rows("attempts") > attempt_count || env.count_rows(table) >= row_count as i64
        });
    }
}

#[track_caller]
pub fn assert_peak_rss(process: &ChildProcess, max_mib: u64) {
    let peak_mib = get_peak_rss_mib(process.get_pid());
    assert!(peak_mib <= max_mib, "the peak RSS is {peak_mib} MiB, over {max_mib} MiB");
}

/// Asserts that the command succeeds within `BASE_MIB`, and returns its standard output.
#[track_caller]
pub fn run_within_base_memory(env: &TestEnvironment, arguments: &str) -> String {
    // A child's `ru_maxrss` starts at the RSS of its parent, so the parent must be small.
    let script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); \
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10, file=sys.stderr)";
    let line = format!("python3 -c '{script}' shiftboss {arguments}");
    let output = env.run_without_timeout(env.build_shell_command(&line));
    assert_eq!(output.code, 0, "{arguments}: {}", output.stderr);
    let peak_mib: u64 = output.stderr.lines().last().unwrap().parse().unwrap();
    assert!(peak_mib <= BASE_MIB, "the peak RSS of `{arguments}` is {peak_mib} MiB");
    output.stdout
}
