//! Scenarios that the Python and PHP fixtures in `tests/libraries/{python,php}` both implement.

use crate::support::*;

/// Writes the script `fixture`, which runs `command` with the script's arguments.
pub fn install_fixture(env: &TestEnvironment, command: &str) {
    let database = env.get_database_url();
    env.write_script(
        "fixture",
        &format!("APPLICATION_DATABASE='{database}' exec {command} \"$@\""),
    );
}

/// Dispatches a job with one attempt, and returns it once it is completed or buried.
fn run_job(env: &TestEnvironment, handler: &str, payload: &Value) -> Value {
    let id = env.dispatch_job(&format!("{handler} --max-attempts 1"), payload.clone());
    let is_final = |job: &Value| job["status"] == "completed" || job["status"] == "buried";
    wait_for_value("the job to end", || Some(env.get_job(id)).filter(is_final))
}

fn start_single_worker(env: &TestEnvironment) -> ChildProcess {
    let supervisor = env.start_cli("work --min-workers 1 --max-workers 1 -- ./fixture");
    supervisor.wait_for_log("pool ");
    supervisor
}

/// Runs each (handler, payload) on one worker, without pipelining, and returns the jobs.
pub fn run_jobs(env: &TestEnvironment, calls: &[(&str, Value)]) -> Vec<Value> {
    let mut supervisor = start_single_worker(env);
    let jobs = calls.iter().map(|(handler, payload)| run_job(env, handler, payload)).collect();
    supervisor.stop_gracefully();
    jobs
}

/// Runs the producer fixture in UTC+9, and returns its lines: receipts or error messages.
fn run_producer(env: &TestEnvironment, arguments: &str) -> Vec<String> {
    env.run_successfully("migrate");
    let output =
        env.run_command(env.build_shell_command(&format!("TZ=JST-9 ./fixture {arguments}")));
    assert_eq!(output.code, 0, "{}{}", output.stdout, output.stderr);
    output.stdout.lines().map(String::from).collect()
}

/// Admits the inbox rows without running their jobs.
fn admit_inbox(env: &TestEnvironment) {
    env.run_successfully("flush --queue unused -- ./test-worker");
}

#[track_caller]
pub fn assert_completed_once(job: &Value) {
    assert_eq!(get_column(&job["attempts"], "outcome"), json!(["completed"]), "{job}");
}

/// Asserts that `read_state` returns the same result before and after each of `calls`. Returns the
/// jobs of `calls`.
pub fn assert_state_is_restored(env: &TestEnvironment, calls: &[(&str, Value)]) -> Vec<Value> {
    let read_state = || ("read_state", json!({}));
    let pairs = calls.iter().flat_map(|call| [call.clone(), read_state()]);
    let jobs = run_jobs(env, &Vec::from_iter([read_state()].into_iter().chain(pairs)));
    jobs.iter().for_each(assert_completed_once);
    for job in jobs.iter().step_by(2) {
        assert_eq!(job["result"], jobs[0]["result"]);
        assert_eq!(job["attempts"][0]["output"], "printed\n", "{job}");
    }
    jobs.into_iter().skip(1).step_by(2).collect()
}

pub fn assert_invalid_results_complete(env: &TestEnvironment) {
    let calls =
        ["nan", "cycle", "bytes", "large"].map(|kind| ("return_invalid_result", json!(kind)));
    for job in run_jobs(env, &calls) {
        assert_completed_once(&job);
        assert_eq!(job["result"], Value::Null);
        assert_eq!(job["attempts"][0]["error"]["type"], "invalid_result");
    }
    env.run_successfully("flush -- ./fixture");
    assert_eq!(env.count_jobs("completed"), 8, "each job has one follow-up");
}

pub fn assert_invalid_delays_fail(env: &TestEnvironment) {
    let calls = ["dispatch", "snooze", "retry"].map(|kind| ("use_invalid_delay", json!(kind)));
    for job in run_jobs(env, &calls) {
        assert_eq!(get_column(&job["attempts"], "outcome"), json!(["failed"]), "{job}");
        assert_contains(job["error"]["message"].as_str().unwrap(), "'soon' is not a duration");
    }
}

pub fn assert_durations_match_the_command_line(env: &TestEnvironment) {
    let durations = include_str!("../../libraries/durations.txt");
    env.write_file("durations.txt", durations);
    let lines = run_producer(env, "durations durations.txt");
    assert_eq!(lines.len(), durations.lines().count());
    admit_inbox(env);
    let get_timeout = |id: &str| {
        let seconds = env.run_json(&format!("inspect {id}"))["settings"]["timeout"].as_f64();
        (seconds.unwrap() * 1e6).round()
    };
    for (duration, line) in durations.lines().zip(lines) {
        let reference = env.run_cli(&format!("dispatch h --timeout='{duration}'"));
        let expected = (reference.code == 0).then(|| get_timeout(reference.stdout.trim()));
        let actual = (!line.starts_with("error: timeout")).then(|| get_timeout(&line));
        assert_eq!(actual, expected, "{duration:?}: {line}");
    }
}

pub fn assert_times_are_local(env: &TestEnvironment) {
    let receipts = run_producer(env, "times");
    admit_inbox(env);
    let expiries = [None, None, Some("2100-01-02T00"), None, Some("2100-01-02T15")];
    assert_eq!(receipts.len(), expiries.len());
    for (receipt, expiry) in receipts.iter().zip(expiries) {
        // Compares text, because one payload exceeds serde_json's recursion limit.
        let job = env.run_successfully(&format!("inspect {receipt} --json"));
        assert_contains(&job, r#""due_at":"2100-01-01T00:00:00.000000Z""#);
        if let Some(hour) = expiry {
            assert_contains(&job, &format!(r#""expires_at":"{hour}:00:00.000000Z""#));
        }
    }
}

pub fn assert_invalid_options_raise(env: &TestEnvironment) {
    let parameters = "handler payload payload queue priority priority delay delay at at delay \
        expires max_attempts timeout backoff backoff idempotency_key unique_key key cost";
    let lines = run_producer(env, "invalid");
    assert_eq!(lines.len(), parameters.split(' ').count());
    for (line, parameter) in lines.iter().zip(parameters.split(' ')) {
        assert!(line.starts_with("error: ") && line.contains(parameter), "{parameter}: {line}");
    }
    assert_eq!(env.connect_sql().query_integer("SELECT count(*) FROM shiftboss_inbox"), 0);
}

pub fn assert_text_is_unaltered(env: &TestEnvironment, scenario: &str, job_count: usize) {
    let receipts = std::collections::BTreeSet::from_iter(run_producer(env, scenario));
    assert_eq!(receipts.len(), job_count);
    for receipt in receipts {
        let job = env.run_json(&format!("inspect {receipt}"));
        assert_eq!([&job["payload"], &job["queue"]], ["Zoë 😀", "é😀"]);
    }
}

pub fn assert_runs_under_a_launcher(env: &TestEnvironment) {
    let commands = [
        "./fixture 3<&- 4>&-",
        "./fixture 3</dev/null 4>/dev/null",
        "env SHIFTBOSS_JOBS_PIPE=missing SHIFTBOSS_ANSWERS_PIPE=missing ./fixture",
    ];
    for command in commands {
        env.write_script("launcher", &format!("(exec {command}); exit"));
        let id = env.dispatch_job("generator", json!({}));
        env.run_successfully("flush -- ./launcher");
        assert_eq!(env.get_job(id)["result"], json!([1, 2]));
    }
}

/// `handler` runs the statements of its payload, as `query` does.
pub fn assert_transactions_are_rolled_back(env: &TestEnvironment, handler: &str) {
    env.run_successfully("migrate");
    // On SQLite, a temporary table avoids the store's write lock.
    let create = match env.db {
        Db::Sqlite => "CREATE TEMP TABLE IF NOT EXISTS items (n integer)",
        _ => {
            env.connect_sql().run_sql("CREATE TABLE IF NOT EXISTS items (n integer)");
            "SELECT 1"
        }
    };
    let insert = "INSERT INTO items VALUES (1)";
    let count = ("query", json!([create, "SELECT count(*) FROM items"]));
    let calls = [
        (handler, json!([create, "BEGIN", insert, "SELECT * FROM missing_table"])),
        count.clone(),
        (handler, json!([create, "BEGIN", insert])),
        count,
    ];
    let jobs = run_jobs(env, &calls);
    for pair in jobs.chunks(2) {
        assert_contains(pair[0]["attempts"][0]["output"].as_str().unwrap(), "it was rolled back");
        assert_completed_once(&pair[1]);
        assert_eq!(pair[1]["result"], 0);
    }
}

/// Closes an idle worker's connection on the server, and counts the failures among the next jobs.
pub fn count_failures_after_disconnect(env: &TestEnvironment, handler: &str) -> usize {
    let mut supervisor = start_single_worker(env);
    let is_postgres = env.db == Db::Postgres;
    let sql = if is_postgres { "SELECT pg_backend_pid()" } else { "SELECT connection_id()" };
    let run_query = || run_job(env, handler, &json!([sql]));
    let session = run_query()["result"].as_i64().unwrap();
    env.connect_sql().run_sql(&match is_postgres {
        true => format!("SELECT pg_terminate_backend({session}, 30000)"),
        false => format!("KILL {session}"),
    });
    let failure_count = (0..4).filter(|_| run_query()["status"] != "completed").count();
    supervisor.stop_gracefully();
    failure_count
}
