//! Injects a seeded sequence of faults into three supervisors while producers enqueue, and verifies
//! the handlers' execution log.
//!
//! `CHAOS_JOBS`, `CHAOS_FAULTS` and `CHAOS_SEED` set the job count, the fault count and the seed.

use std::collections::BTreeMap;

use fastrand::Rng;
use nix::sys::signal::Signal;

use crate::faults::inbox_producers::InboxProducers;
use crate::faults::invariants::{list_violated_invariants, wait_for_drain};
use crate::support::*;

register_tests! {
    ALL_DATABASES => [preserves_guarantees_under_faults, completes_workflow_runs_despite_supervisor_kills],
    POSTGRES => [detects_overlap_without_fencing],
}

pub const CONFIG: &str = "
    lease = '4s'
    [limits.few]
    concurrency = 3
    per_key = true
    [handlers.other]
    limit = 'few'
    [defaults]
    max_attempts = 999
    backoff = '50ms'";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillWorker,
    KillSupervisor,
    StopSupervisor,
    CloseConnections,
    /// A host's database traffic is dropped until its job has started on another host.
    Partition,
    RestartServer,
    HoldWriteLock,
}

impl Fault {
    pub fn list_supported_faults(db: Db) -> [Self; 6] {
        use Fault::*;
        match db {
            Db::Sqlite => [
                KillWorker,
                KillWorker,
                KillSupervisor,
                KillSupervisor,
                StopSupervisor,
                HoldWriteLock,
            ],
            _ => [
                KillWorker,
                KillSupervisor,
                StopSupervisor,
                CloseConnections,
                Partition,
                RestartServer,
            ],
        }
    }
}

pub struct Cluster<'a> {
    env: &'a TestEnvironment,
    hosts: Vec<(ChildProcess, Option<FaultProxy>)>,
    server: Option<DatabaseServer>,
    rng: Rng,
    pub job_count: i64,
    /// Faults never target the first `protected_host_count` hosts.
    protected_host_count: usize,
}

fn read_setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn start_host(env: &TestEnvironment, host: usize, proxy: Option<&FaultProxy>) -> ChildProcess {
    env.start_supervisor_on_host(
        &format!("host{host}"),
        &format!("--workers 3 {}", proxy.map(FaultProxy::format_database_flag).unwrap_or_default()),
    )
}

impl<'a> Cluster<'a> {
    pub fn new(env: &'a TestEnvironment, config: &str, server_flags: &[&str]) -> Self {
        let server = (env.db != Db::Sqlite).then(|| env.start_dedicated_server(server_flags));
        env.write_config(config);
        let hosts = (0..3).map(|host| {
            let proxy = server.as_ref().map(|_| FaultProxy::new(env.get_database_url()));
            (start_host(env, host, proxy.as_ref()), proxy)
        });
        Self {
            env,
            hosts: hosts.collect(),
            server,
            rng: Rng::with_seed(read_setting("CHAOS_SEED", 1)),
            job_count: 0,
            protected_host_count: 0,
        }
    }

    /// Excludes the first host from faults, and returns its supervisor's pid.
    pub fn protect_first_host(&mut self) -> i32 {
        self.protected_host_count = 1;
        self.hosts[0].0.get_pid()
    }

    /// Enqueues `10 * unit_count` jobs: fast-path jobs, limited jobs, jobs that fail once, and
    /// inbox rows with a follow-up.
    pub fn enqueue_load(&mut self, unit_count: usize) {
        let (env, key) = (self.env, self.rng.i64(0..2));
        env.dispatch_jobs(unit_count, "act", json!({ "ms": 2, "fail": true, "first_attempts": 1 }));
        env.dispatch_jobs(
            2 * unit_count,
            &format!("other --key {key}"),
            json!({ "ms": 2, "partition": [key, 3, 1] }),
        );
        env.dispatch_jobs(5 * unit_count, "act", json!({ "ms": 2 }));
        let row = format!("('act', '{}')", json!({ "dispatch": [{ "handler": "act" }] }));
        env.connect_sql().run_sql(&format!(
            "INSERT INTO shiftboss_inbox (handler, payload) VALUES {}",
            vec![row; unit_count].join(",")
        ));
        self.job_count += 10 * unit_count as i64;
    }

    pub fn inject_fault(&mut self, fault: Fault) {
        let (env, host) = (self.env, self.rng.usize(self.protected_host_count..3));
        let (supervisor, proxy) = &mut self.hosts[host];
        match fault {
            Fault::KillWorker => {
                send_signal(
                    wait_for_value("a worker", || self.rng.choice(supervisor.list_worker_pids())),
                    Signal::SIGKILL,
                );
            }
            Fault::KillSupervisor | Fault::StopSupervisor => {
                supervisor.send_signal(if fault == Fault::KillSupervisor {
                    Signal::SIGKILL
                } else {
                    Signal::SIGQUIT
                });
                supervisor.wait_for_exit();
                *supervisor = start_host(env, host, proxy.as_ref());
            }
            Fault::CloseConnections => proxy.iter().for_each(FaultProxy::close_connections),
            Fault::Partition => self.inject_partition(),
            Fault::RestartServer => self.server.iter_mut().for_each(|server| {
                server.kill_process();
                server.start_process();
            }),
            Fault::HoldWriteLock => {
                let mut sql = env.connect_sql();
                sql.run_sql("BEGIN IMMEDIATE");
                std::thread::sleep(Duration::from_millis(self.rng.u64(..1500)));
            }
        }
    }

    fn inject_partition(&mut self) {
        let (env, gate) = (self.env, format!("g{}", self.job_count));
        let id = env.dispatch_job("act --priority 9", json!({ "gate": gate }));
        self.job_count += 1;
        let list_job_starts =
            || env.list_starts().into_iter().filter(|start| start.job == id).collect::<Vec<_>>();
        let (start_count, proxy) = wait_for_value("the job to be running", || {
            let starts = list_job_starts();
            let pid = starts.last()?.pid;
            Some((
                starts.len(),
                self.hosts
                    .iter()
                    .find(|(host, _)| host.list_worker_pids().contains(&pid))?
                    .1
                    .as_ref()?,
            ))
        });
        proxy.set_blackhole(true);
        wait_until("the job to start on another host", || list_job_starts().len() > start_count);
        env.open_gate(&gate);
        proxy.set_blackhole(false);
        proxy.close_connections();
    }

    /// Waits for all jobs to finish, stops the supervisors, and returns the violated invariants.
    fn drain_jobs_and_list_violations(mut self) -> Vec<String> {
        wait_for_drain(self.env, self.job_count);
        self.hosts.iter_mut().for_each(|(host, _)| host.stop_gracefully());
        list_violated_invariants(self.env, self.job_count)
    }
}

fn preserves_guarantees_under_faults(env: &TestEnvironment) {
    let (job_count, fault_count) =
        (read_setting("CHAOS_JOBS", 3600), read_setting("CHAOS_FAULTS", 12));
    let mut kinds = Fault::list_supported_faults(env.db);
    let (mut cluster, mut fault_counts) = (Cluster::new(env, CONFIG, &[]), BTreeMap::new());
    let producers = InboxProducers::start_threads(env, cluster.rng.fork());
    for round in 0..fault_count as usize {
        producers.wait_for_commit_and_rollback();
        if round % kinds.len() == 0 {
            cluster.rng.shuffle(&mut kinds);
        }
        // Each fault is injected while jobs are running.
        let get_log_size = || {
            std::fs::metadata(env.get_path(execution_log::FILE_NAME)).map_or(0, |file| file.len())
        };
        cluster.enqueue_load((job_count / fault_count / 10) as usize);
        let previous_size = get_log_size();
        wait_until("the execution log to grow", || {
            get_log_size() > previous_size || env.count_jobs("pending") == 0
        });
        cluster.inject_fault(kinds[round % kinds.len()]);
        *fault_counts.entry(kinds[round % kinds.len()]).or_insert(0) += 1;
    }
    println!("{}: {fault_counts:?}", env.db.as_str());
    producers.wait_for_commit_and_rollback();
    let inbox_report = producers.stop_threads(env);
    cluster.job_count += inbox_report.count_committed_rows();
    let violations = [cluster.drain_jobs_and_list_violations(), inbox_report.list_violations(env)];
    assert_eq!(violations.concat(), [""; 0]);
}

fn detects_overlap_without_fencing(env: &TestEnvironment) {
    env.expects_violations.set(true);
    let mut cluster = Cluster::new(env, &format!("{CONFIG}\non_disconnect = 'continue'"), &[]);
    cluster.inject_fault(Fault::Partition);
    assert_eq!(cluster.drain_jobs_and_list_violations(), ["overlap: job 1"]);
}

fn completes_workflow_runs_despite_supervisor_kills(env: &TestEnvironment) {
    env.define_workflow("child", "", &["run = 'b'", "sleep = '20ms'", "run = 'c'"]);
    let steps = [
        "name = 'top', run = 'a'",
        "repeat = 'top', until = 'long'",
        "for_each = 'list', run = 'a', into = 'out'",
        "parallel = ['b', 'c']",
        "workflow = 'child', detach = true, into = 'id'",
        "workflow = 'child'",
        "wait_for = 'approval'",
        "wait_for_workflows = 'id', into = 'id'",
    ];
    env.define_workflow("w", "", &steps);
    let mut cluster = Cluster::new(env, CONFIG, &[]);
    let (round_count, mut run_count) = (read_setting("CHAOS_FAULTS", 12) / 2, 0);
    let mut start_runs = |count: usize| {
        let rows = (run_count..run_count + count).map(|key| {
            format!(
                r#"('w', '{key}', NULL, '{{"list":[1,2,3]}}'), ('w', '{key}', 'approval', NULL)"#
            )
        });
        let columns = "workflow, idempotency_key, workflow_signal, payload";
        env.connect_sql().run_sql(&format!(
            "INSERT INTO shiftboss_inbox ({columns}) VALUES {}",
            Vec::from_iter(rows).join(",")
        ));
        run_count += count;
    };
    start_runs(1);
    let baseline_run = env.wait_for_run(
        wait_for_value("a run", || env.run_json("workflow list --name w")[0]["id"].as_i64()),
        "completed",
    );
    for _ in 0..round_count {
        let start_count = env.list_starts().len() + cluster.rng.usize(1..150);
        start_runs(15);
        env.wait_for_starts(start_count);
        cluster.inject_fault(Fault::KillSupervisor);
    }
    let list_completed_runs = || env.run_json("workflow list --name w --status completed --all");
    let completed = wait_for_value("every run to end", || {
        list_completed_runs().as_array().filter(|runs| runs.len() == run_count).cloned()
    });
    let states =
        "SELECT DISTINCT data FROM shiftboss_timeline WHERE step = 7 AND event = 'step_completed'";
    let states: Vec<Value> =
        env.connect_sql().run_sql(states).iter().map(|state| state.parse().unwrap()).collect();
    assert_eq!(states, [baseline_run["state"].clone()]);
    // Each run creates 12 jobs, so this count shows that no step was duplicated.
    assert_eq!(
        env.connect_sql().query_integer("SELECT count(*) FROM shiftboss_jobs"),
        12 * completed.len() as i64
    );
}
