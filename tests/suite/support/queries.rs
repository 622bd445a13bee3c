//! `TestEnvironment` methods that create, read and wait for jobs, workflow runs and log entries.

use serde_json::Value;

use super::environment::TestEnvironment;
use super::execution_log::LogEntry;
use super::wait::{wait_for_value, wait_until};

impl TestEnvironment {
    /// Enqueues a job, and returns its id. `arguments` is the handler name and any flags.
    #[track_caller]
    pub fn dispatch_job(&self, arguments: &str, payload: Value) -> i64 {
        self.write_file("payload.json", payload.to_string());
        self.run_successfully(&format!("dispatch {arguments} --payload @payload.json"))
            .trim()
            .parse()
            .unwrap()
    }

    #[track_caller]
    pub fn dispatch_jobs(&self, count: usize, arguments: &str, payload: Value) {
        self.write_file("jobs.jsonl", format!("{payload}\n").repeat(count));
        self.run_successfully(&format!("dispatch {arguments} --from jobs.jsonl"));
    }

    #[track_caller]
    pub fn get_job(&self, id: i64) -> Value {
        self.run_json(&format!("inspect {id}"))
    }

    /// Returns the outcomes of a job's attempts, joined by spaces.
    #[track_caller]
    pub fn get_outcomes(&self, id: i64) -> String {
        let job = self.get_job(id);
        let attempts = job["attempts"].as_array().unwrap().iter();
        attempts.map(|attempt| attempt["outcome"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    pub fn wait_for_status(&self, id: i64, status: &str) -> Value {
        wait_for_value(&format!("job {id} to be {status}"), || {
            Some(self.get_job(id)).filter(|job| job["status"] == status)
        })
    }

    /// Returns the number of jobs with `status`, over all queues.
    #[track_caller]
    pub fn count_jobs(&self, status: &str) -> i64 {
        let reply = self.run_json("status");
        reply["queues"]
            .as_array()
            .unwrap()
            .iter()
            .map(|queue| queue[status].as_i64().unwrap())
            .sum()
    }

    #[track_caller]
    pub fn wait_for_job_count(&self, status: &str, count: i64) {
        wait_until(&format!("{count} {status} jobs"), || self.count_jobs(status) == count);
    }

    /// Waits until the first supervisor's first pool satisfies `condition`, and returns the pool.
    #[track_caller]
    pub fn wait_for_pool(&self, description: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait_for_value(description, || {
            let pool = self.run_json("instances")[0]["pools"][0].clone();
            (!pool.is_null() && condition(&pool)).then_some(pool)
        })
    }

    /// Returns the row count of `shiftboss_{table}`.
    pub fn count_rows(&self, table: &str) -> i64 {
        self.connect_sql().query_integer(&format!("SELECT count(*) FROM shiftboss_{table}"))
    }

    /// Waits until `doctor` fails and its output contains `cause`.
    #[track_caller]
    pub fn wait_for_doctor_problem(&self, cause: &str) {
        wait_until(&format!("doctor to report {cause:?}"), || {
            let findings: Value = self.run_cli("doctor --json").stdout.parse().unwrap();
            let mut problems =
                findings.as_array().unwrap().iter().filter(|finding| finding["ok"] == false);
            problems.any(|finding| finding["finding"].as_str().unwrap().contains(cause))
        });
    }

    pub fn list_events(&self, event: &str) -> Vec<LogEntry> {
        self.read_execution_log().into_iter().filter(|entry| entry.event == event).collect()
    }

    pub fn list_starts(&self) -> Vec<LogEntry> {
        self.list_events("start")
    }

    /// Returns the job ids in start order.
    pub fn list_started_ids(&self) -> Vec<i64> {
        self.list_starts().iter().map(|entry| entry.job).collect()
    }

    #[track_caller]
    pub fn wait_for_starts(&self, count: usize) -> Vec<LogEntry> {
        wait_for_value(&format!("{count} starts"), || {
            Some(self.list_starts()).filter(|starts| starts.len() >= count)
        })
    }

    /// Returns the peak number of concurrent jobs. A job without an `end` event counts as running.
    pub fn get_max_concurrency(&self) -> i32 {
        let running = self.read_execution_log().into_iter().scan(0, |running, entry| {
            *running += i32::from(entry.event == "start") - i32::from(entry.event == "end");
            Some(*running)
        });
        running.max().unwrap_or(0)
    }

    /// Unblocks the jobs that wait for `gate`.
    pub fn open_gate(&self, gate: &str) {
        self.write_file(&format!("{gate}.gate"), "");
    }

    /// Writes `workflows/{name}.toml` with top-level `settings`. Each step is an inline table body.
    pub fn define_workflow(&self, name: &str, settings: &str, steps: &[&str]) {
        let steps: Vec<_> = steps.iter().map(|step| format!("  {{ {step} }},\n")).collect();
        self.write_file(
            &format!("workflows/{name}.toml"),
            format!("{settings}\nsteps = [\n{}]\n", steps.concat()),
        );
    }

    #[track_caller]
    pub fn start_workflow(&self, name: &str, state: Value) -> i64 {
        self.write_file("state.json", state.to_string());
        self.run_json(&format!("workflow start {name} --payload @state.json"))["id"]
            .as_i64()
            .unwrap()
    }

    #[track_caller]
    pub fn get_run(&self, id: i64) -> Value {
        self.run_json(&format!("workflow status {id}"))
    }

    #[track_caller]
    pub fn wait_for_run(&self, id: i64, status: &str) -> Value {
        let is_final = |run: &Value| {
            !["failed", "cancelled"].contains(&status) || !run["finished_at"].is_null()
        };
        wait_for_value(&format!("run {id} to be {status}"), || {
            Some(self.get_run(id)).filter(|run| run["status"] == status && is_final(run))
        })
    }

    /// Asserts that `flush` exits with `code`, and returns the run `id`.
    #[track_caller]
    pub fn flush_and_get_run(&self, code: i32, id: i64) -> Value {
        self.assert_exit_code(code, "flush -- ./test-worker");
        self.get_run(id)
    }

    /// Returns the started steps' handlers, each with its `for_each` index, joined by spaces.
    pub fn format_started_steps(&self) -> String {
        self.list_starts().iter().map(|entry| &*entry.tag).collect::<Vec<_>>().join(" ")
    }
}
