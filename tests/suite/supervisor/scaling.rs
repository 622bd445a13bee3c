//! Scaling of real pools. The scaling policy has unit tests in virtual time.

use std::collections::HashSet;

use crate::support::*;

register_tests! {
    ALL_DATABASES => [scales_to_max_workers_under_backlog],
    POSTGRES => [reads_few_rows_to_count_and_claim],
    SQLITE => [
        reads_few_pages_to_count_and_claim,
        keeps_busy_worker_on_scale_down,
        scales_from_zero_only_for_due_jobs,
        assigns_idle_workers_to_any_queue,
        bounds_usable_cores_by_affinity,
        reads_cgroup_limits if CGROUPS,
        recycles_workers_over_memory_limit_between_jobs,
        counts_subprocess_memory_of_idle_worker,
        recycles_workers_by_job_count_and_age,
        runs_all_pools_or_one_selected_pool,
    ],
}

const CGROUPS: Prerequisite = Prerequisite::from_host(
    "writable version 1 cgroups",
    "for c in cpu memory; do test -w /sys/fs/cgroup/$c$(grep -E \"[:,]$c[:,]\" /proc/self/cgroup \
     | cut -d: -f3)/cgroup.procs || exit 1; done",
);

fn scales_to_max_workers_under_backlog(env: &TestEnvironment) {
    env.dispatch_jobs(200, "act", json!({ "gate": "go" }));
    let mut supervisor = env.start_supervisor("--min-workers 3 --max-workers 15");
    env.wait_for_pool("15 busy workers, with the reason", |pool| {
        pool["busy"] == 15 && pool["reason"] == "at max_workers, with 185 waiting"
    });
    assert_contains(&env.run_successfully("instances"), "15/15");
    assert_contains(&env.run_successfully("instance 1"), "at max_workers");
    assert_eq!(supervisor.list_worker_pids().len(), 15);
    env.open_gate("go");
    supervisor.stop_gracefully();
}

/// Scales, claims, counts and lists. The benchmark times these commands on millions of jobs.
const SAMPLE_WORKLOAD: &str = "shiftboss work --max-workers 4 --max-jobs 20 -- ./test-worker \
                             && shiftboss status && shiftboss list --status pending";

fn populate_store(env: &TestEnvironment, job_count: usize) {
    env.dispatch_jobs(2 * job_count, "echo", json!(null));
    env.dispatch_jobs(job_count, "echo --delay 1d", json!(null));
    env.run_successfully(&format!("work --workers 2 --max-jobs {job_count} -- ./test-worker"));
}

fn reads_few_rows_to_count_and_claim(env: &TestEnvironment) {
    populate_store(env, 20_000);
    env.connect_sql().run_sql("VACUUM");
    let count_rows_read = || {
        let connections_query = "SELECT count(*) FROM pg_stat_activity
                    WHERE datname = current_database() AND application_name = 'shiftboss'";
        wait_until("closed sessions to flush their statistics", || {
            env.connect_sql().query_integer(connections_query) == 0
        });
        env.connect_sql().query_integer(
            "SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)
                  + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)",
        )
    };
    let before = count_rows_read();
    assert_eq!(env.run_command(env.build_shell_command(SAMPLE_WORKLOAD)).code, 0);
    let rows = count_rows_read() - before;
    let by_table = "SELECT relname, seq_tup_read, idx_tup_fetch FROM pg_stat_user_tables";
    assert!(rows < 5000, "{rows} rows: {:?}", env.connect_sql().run_sql(by_table));
}

fn reads_few_pages_to_count_and_claim(env: &TestEnvironment) {
    // SQLite reads each 4 KiB page in one system call. A process's `rchar` includes its reaped
    // children.
    let count_pages_read = || {
        let counts = env.run_command(
            env.build_shell_command(&format!("{SAMPLE_WORKLOAD} && grep rchar /proc/$$/io")),
        );
        counts.stdout.split_whitespace().last().unwrap().parse::<i64>().unwrap() / 4096
    };
    populate_store(env, 100);
    let small_store_pages = count_pages_read();
    populate_store(env, 100_000);
    let large_store_pages = count_pages_read();
    // The smallest of the large tables has 500 pages.
    assert!(
        large_store_pages < small_store_pages + 400,
        "{small_store_pages} pages, then {large_store_pages}"
    );
}

fn keeps_busy_worker_on_scale_down(env: &TestEnvironment) {
    let long = env.dispatch_job("act", json!({ "gate": "go" }));
    env.dispatch_jobs(200, "act", json!({ "ms": 30 }));
    let mut supervisor = env.start_supervisor("--max-workers 8 --idle-grace 200ms");
    env.wait_for_job_count("completed", 200);
    assert!(env.get_max_concurrency() > 2);
    assert_eq!(supervisor.wait_for_workers(1), [env.list_starts()[0].pid]);
    env.open_gate("go");
    env.wait_for_status(long, "completed");
    assert_eq!(env.get_outcomes(long), "completed");
    supervisor.stop_gracefully();
}

fn scales_from_zero_only_for_due_jobs(env: &TestEnvironment) {
    env.dispatch_jobs(200, "act --delay 1d", json!({}));
    let mut supervisor = env.start_supervisor("--min-workers 0 --max-workers 8 --idle-grace 200ms");
    for _ in 0..2 {
        supervisor.wait_for_workers(0);
        let pool = env.wait_for_pool("no workers", |pool| pool["pids"] == json!([]));
        assert_eq!(pool["reason"], "no job is waiting");
        assert_holds_for(Duration::from_millis(600), "there is no worker", || {
            supervisor.list_worker_pids().is_empty()
        });
        env.wait_for_status(env.dispatch_job("act", json!({})), "completed");
    }
    supervisor.stop_gracefully();
}

fn assigns_idle_workers_to_any_queue(env: &TestEnvironment) {
    env.dispatch_job("act --queue a", json!({ "gate": "go" }));
    env.dispatch_jobs(50, "act --queue a", json!({ "ms": 10 }));
    let mut supervisor = env.start_supervisor("--queue a,b --max-workers 5");
    env.wait_for_job_count("completed", 50);
    env.dispatch_jobs(100, "act --queue b", json!({ "gate": "go", "tag": "b" }));
    wait_until("four jobs of b", || {
        env.list_starts().iter().filter(|entry| entry.tag == "b").count() == 4
    });
    env.open_gate("go");
    supervisor.stop_gracefully();
}

fn bounds_usable_cores_by_affinity(env: &TestEnvironment) {
    env.dispatch_jobs(30, "act", json!({ "burn_ms": 50 }));
    let core = "$(taskset -cp $$ | sed 's/.*[ ,-]//')";
    let line = format!("taskset -c {core} shiftboss flush --max-workers 32 -- ./test-worker");
    assert_contains(&env.run_command(env.build_shell_command(&line)).stderr, "host: 1 usable core");
    assert!(env.get_max_concurrency() <= 2);
}

/// The quota is on the parent group, and the jobs fill the memory limit with page cache.
fn reads_cgroup_limits(env: &TestEnvironment) {
    let cache = "/var/tmp/$GROUP.$$";
    let fill_cache =
        format!("head -c 40M /dev/zero > {cache}; sync {cache}; cat {cache} > /dev/null");
    env.dispatch_jobs(6, "act", json!({ "shell": fill_cache }));
    env.write_script(
        "confined",
        r#"set -e
        export GROUP=$(basename "$TEST_DIRECTORY")
        get_cgroup() { echo /sys/fs/cgroup/$1$(grep -E "[:,]$1[:,]" /proc/self/cgroup | cut -d: -f3); }
        cpu=$(get_cgroup cpu)/$GROUP memory=$(get_cgroup memory)/$GROUP
        mkdir -p $cpu/inner $memory
        trap 'rm -f /var/tmp/$GROUP.*; rmdir $cpu/inner $cpu $memory' EXIT
        echo 50000 > $cpu/cpu.cfs_quota_us
        echo 160M > $memory/memory.limit_in_bytes
        run_in_cgroup() {
            sh -c "echo \$\$ > $cpu/inner/cgroup.procs; echo \$\$ > $memory/cgroup.procs; exec $1"
        }
        run_in_cgroup 'shiftboss flush -- ./test-worker'
        # The job keeps the supervisor running until it has logged its first reading.
        shiftboss dispatch act --payload '{"shell": "until grep -q usable scaled.log; do sleep 0.05; done"}'
        run_in_cgroup 'shiftboss flush --max-workers 4 -- ./test-worker 2> scaled.log'
        cat scaled.log >&2"#,
    );
    let output = env.run_command(env.build_shell_command("./confined"));
    assert_eq!((output.code, env.count_jobs("completed")), (0, 7), "{}", output.stderr);
    let (_, free) = output.stderr.split_once("host: 0.5 usable cores; ").expect(&output.stderr);
    assert_contains(free, " MiB of 160.0 MiB memory free");
    assert!(free.split(' ').next().unwrap().parse::<f64>().unwrap() > 110.0, "{free}");
}

fn recycles_workers_over_memory_limit_between_jobs(env: &TestEnvironment) {
    env.write_config("[pools.app]\nworkers = 3\nrecycle = { memory = '50MiB' }");
    env.dispatch_jobs(90, "act", json!({ "leak_mib": 10, "ms": 30 }));
    assert_contains(&env.run_cli("flush -- ./test-worker").stderr, "recycle.memory");
    let starts = env.list_starts();
    assert_eq!((starts.len(), env.count_jobs("completed")), (90, 90));
    assert!(starts.iter().map(|entry| entry.pid).collect::<HashSet<_>>().len() >= 6);
}

fn counts_subprocess_memory_of_idle_worker(env: &TestEnvironment) {
    env.write_config("[pools.app]\nrecycle = { memory = '50MiB' }");
    let leak =
        "python3 -c 'import time; time.sleep(1); x = b\"x\" * (80 << 20); time.sleep(600)' &";
    let id = env.dispatch_job("act", json!({ "shell": leak }));
    let mut supervisor = env.start_supervisor("");
    let first = env.wait_for_starts(1)[0].pid;
    wait_until("a replacement", || !is_alive(first) && supervisor.list_worker_pids().len() == 1);
    assert_eq!(env.get_outcomes(id), "completed");
    supervisor.stop_gracefully();
}

fn recycles_workers_by_job_count_and_age(env: &TestEnvironment) {
    env.write_config("[pools.app]\nworkers = 2\nrecycle = { jobs = 50, age = '2s' }");
    env.dispatch_jobs(500, "act", json!({}));
    let mut supervisor = env.start_supervisor("");
    env.wait_for_job_count("completed", 500);
    let starts = env.list_starts();
    let count_worker_jobs = |pid| starts.iter().filter(|entry| entry.pid == pid).count();
    assert!(starts.len() == 500 && starts.iter().all(|entry| count_worker_jobs(entry.pid) <= 50));
    let idle = supervisor.wait_for_workers(2);
    wait_until("the workers to reach `recycle.age`", || !idle.iter().any(|&pid| is_alive(pid)));
    supervisor.wait_for_workers(2);
    supervisor.stop_gracefully();
}

fn runs_all_pools_or_one_selected_pool(env: &TestEnvironment) {
    env.write_config(
        "[pools.app]\nworker = ['./test-worker']\nqueues = ['app']\n[pools.scripts]\n\
         [handlers.title]\ncommand = 'tr \"\\0\" \" \" < /proc/$PPID/cmdline'",
    );
    env.dispatch_job("act --queue app", json!({}));
    let title = env.dispatch_job("title", json!({}));
    env.assert_command_fails(2, "flush --workers 2", "--pool");
    assert_contains(&env.run_successfully("flush --pool app --workers 2"), "Completed 1 job");
    env.dispatch_job("act --queue app", json!({}));
    assert_contains(&env.run_successfully("flush"), "Completed 2 jobs");
    assert_contains(
        env.get_job(title)["attempts"][0]["output"].as_str().unwrap(),
        "of pool scripts",
    );
}
