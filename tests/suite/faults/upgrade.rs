//! Upgrades three hosts from the last release by the steps in docs/deploy.md, while producers enqueue.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::Path;

use fastrand::Rng;
use nix::sys::signal::Signal;

use crate::faults::chaos::CONFIG;
use crate::faults::inbox_producers::InboxProducers;
use crate::faults::invariants::{list_tag_violations, list_violated_invariants, wait_for_drain};
use crate::support::guide::{read_backup_commands, run_script_successfully};
use crate::support::*;

/// A shallow checkout cannot build the release, so `SHIFTBOSS_TEST_EVERYTHING` does not require it.
const RELEASE: Prerequisite = Prerequisite::from_host(
    "the last release, which .ci/build-last-release builds from the git history",
    "test -x target/releases/878be65/bin/shiftboss",
);
const RELEASE_BINARY: &str = "target/releases/878be65/bin/shiftboss";

register_tests! {
    ALL_DATABASES => [upgrades_fleet_from_last_release_under_load if RELEASE],
}

/// Dispatches one job at a time with the binary of `$HOST`, until the gate `stop` opens. Appends the
/// job's tag to `$HOST/acknowledged`, or the error to `$HOST/errors`.
const DISPATCH_LOOP: &str = r#"
    until [ -e stop.gate ]; do
        tag=dispatch-$HOST-$((index += 1))
        $HOST/shiftboss --quiet dispatch act --payload "{\"tag\":\"$tag\",\"ms\":2}" \
            2>> $HOST/errors && echo $tag >> $HOST/acknowledged
        sleep 0.02
    done"#;

/// A host has its own binary and TMPDIR, in the directory `name`.
struct Host<'a> {
    env: &'a TestEnvironment,
    name: &'static str,
}

impl Host<'_> {
    /// Replaces the binary atomically, as a package manager does.
    fn install_binary(&self, binary: &Path) {
        let directory = self.env.get_path(self.name);
        std::fs::create_dir_all(&directory).unwrap();
        symlink(binary, directory.join("next")).unwrap();
        std::fs::rename(directory.join("next"), directory.join("shiftboss")).unwrap();
    }

    fn start_script(&self, script: &str) -> ChildProcess {
        let mut command = self.env.build_shell_command(script);
        command.env("HOST", self.name).env("TMPDIR", self.env.get_path(self.name));
        self.env.spawn_process(command)
    }

    fn start_supervisor(&self) -> ChildProcess {
        let process = self.start_script("exec $HOST/shiftboss work --workers 3 -- ./test-worker");
        process.wait_for_log("pool ");
        process
    }

    #[track_caller]
    fn dispatch_jobs(&self, count: usize, arguments: &str, payload: Value) -> i64 {
        self.env.write_file("jobs.jsonl", format!("{payload}\n").repeat(count));
        let script = format!("{}/shiftboss dispatch {arguments} --from jobs.jsonl", self.name);
        run_script_successfully(self.env, &script);
        count as i64
    }

    /// Enqueues jobs that fail once, limited jobs, delayed jobs and fast-path jobs, and returns
    /// their count.
    fn dispatch_backlog(&self) -> i64 {
        self.dispatch_jobs(30, "act", json!({ "ms": 2, "fail": true, "first_attempts": 1 }))
            + self.dispatch_jobs(60, "other --key 0", json!({ "ms": 20, "partition": [0, 3, 1] }))
            + self.dispatch_jobs(30, "act --delay 2s", json!({ "ms": 2 }))
            + self.dispatch_jobs(300, "act", json!({ "ms": 20 }))
    }

    fn read_lines(&self, file_name: &str) -> Vec<String> {
        self.env.read_file(&format!("{}/{file_name}", self.name)).lines().map(Into::into).collect()
    }

    #[track_caller]
    fn wait_for_new_line(&self, file_name: &str) {
        let line_count = self.read_lines(file_name).len();
        wait_until(&format!("a new line in {}/{file_name}", self.name), || {
            self.read_lines(file_name).len() > line_count
        });
    }
}

fn upgrades_fleet_from_last_release_under_load(env: &TestEnvironment) {
    env.write_config(&format!("grace = '1s'\n{CONFIG}"));
    let hosts = ["host0", "host1", "host2"].map(|name| Host { env, name });
    hosts.iter().for_each(|host| host.install_binary(&get_repository_root().join(RELEASE_BINARY)));
    let mut supervisors = hosts.each_ref().map(Host::start_supervisor);
    let mut dispatchers = hosts.each_ref().map(|host| host.start_script(DISPATCH_LOOP));
    let inbox_producers = InboxProducers::start_threads(env, Rng::new());
    // These jobs outlast `grace`. Their only attempt must not be counted when they are stopped.
    let mut job_count =
        hosts[0].dispatch_jobs(3, "act --max-attempts 1", json!({ "gate": "end", "tag": "long" }));
    let count_starts =
        |prefix| env.list_starts().iter().filter(|start| start.tag.starts_with(prefix)).count();
    wait_until("the release to start jobs of every producer", || {
        count_starts("long") == 3 && count_starts("inbox") > 0 && count_starts("dispatch") > 0
    });
    job_count += hosts[0].dispatch_backlog();

    supervisors.iter().for_each(|supervisor| supervisor.send_signal(Signal::SIGTERM));
    assert_eq!(supervisors.each_mut().map(ChildProcess::wait_for_exit_code), [0; 3]);
    job_count += hosts[0].dispatch_backlog();
    inbox_producers.wait_for_commit_and_rollback();
    let [back_up, _] = read_backup_commands(env.db);
    run_script_successfully(env, &back_up);
    assert_eq!(hosts.each_ref().map(|host| host.read_lines("errors")), [[""; 0]; 3]);

    // The first host's supervisor and dispatcher race to migrate, while the other hosts dispatch.
    for (index, host) in hosts.iter().enumerate() {
        host.install_binary(Path::new(BINARY));
        supervisors[index] = host.start_supervisor();
        host.wait_for_new_line("acknowledged");
        hosts[index + 1..].iter().for_each(|host| host.wait_for_new_line("errors"));
        inbox_producers.wait_for_commit_and_rollback();
    }
    wait_until("the long jobs to start again", || count_starts("long") >= 6);
    env.open_gate("end");
    env.open_gate("stop");
    assert_eq!(dispatchers.each_mut().map(ChildProcess::wait_for_exit_code), [0; 3]);

    let inbox_report = inbox_producers.stop_threads(env);
    let dispatched_tags =
        BTreeSet::from_iter(hosts.iter().flat_map(|host| host.read_lines("acknowledged")));
    job_count += inbox_report.count_committed_rows() + dispatched_tags.len() as i64;
    wait_for_drain(env, job_count);
    supervisors.iter_mut().for_each(ChildProcess::stop_gracefully);
    let mut unexpected_errors = hosts.each_ref().map(|host| host.read_lines("errors")).concat();
    unexpected_errors.retain(|error| !error.contains("upgrade it"));
    let violations = [
        list_violated_invariants(env, job_count),
        list_tag_violations(env, "dispatch-", &dispatched_tags),
        inbox_report.list_violations(env),
        inbox_report.errors,
        unexpected_errors,
    ];
    assert_eq!(violations.concat(), [""; 0]);
    assert_eq!(count_starts("long"), 6);
}
