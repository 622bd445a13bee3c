//! Runs mixed load with faults, reloads and retention for `SOAK_MINUTES`. Resource use and round
//! duration must not grow.

use std::{collections::BTreeSet, time::Instant};

use procfs::process::Process;

use crate::faults::chaos::{CONFIG, Cluster, Fault};
use crate::support::*;

register_tests! {
    ALL_DATABASES => [keeps_resource_use_and_throughput_stable if Prerequisite::from_host("SOAK_MINUTES", "test -n \"$SOAK_MINUTES\"")],
}

/// Each entry is a metric's name, a factor and an offset. The median of the last third of the
/// rounds may not exceed `factor * median + offset` of the middle third.
const METRICS: [(&str, f64, f64); 6] = [
    ("memory, MiB", 1.1, 2.0),
    ("descriptors", 1.0, 4.0),
    ("database, MiB", 1.2, 2.0),
    ("tables under retention, MiB", 1.1, 0.1),
    ("rows under retention", 1.05, 0.0),
    ("seconds a round", 1.2, 0.0),
];

/// Tables whose rows are kept for hours or longer, regardless of `retention`.
const LONG_LIVED_TABLES: [&str; 3] = ["audit", "metrics", "spans"];
/// A server that crashes every two minutes never reaches its default checkpoint and autovacuum
/// intervals, so it never records free pages. These flags shorten the intervals, like `retention`.
const MAINTENANCE_FLAGS: [&str; 2] = ["--checkpoint_timeout=30s", "--autovacuum_naptime=5s"];

/// Returns the database size in MiB, and the MiB and row count of the tables that retention prunes.
fn measure_database(env: &TestEnvironment) -> [f64; 3] {
    let schema = include_str!("../../../migrations/postgres/001_jobs.sql");
    let tables = schema
        .split("CREATE TABLE @")
        .skip(1)
        .filter_map(|definition| definition.split(' ').next());
    let tables = tables
        .filter(|table| !LONG_LIVED_TABLES.contains(table))
        .map(|table| format!("shiftboss_{table}"));
    let counts =
        Vec::from_iter(tables.clone().map(|table| format!("(SELECT count(*) FROM {table})")));
    let (bytes, name, source) = match env.db {
        Db::Sqlite => ("pgsize", "tbl_name", "dbstat JOIN sqlite_schema USING (name)"),
        Db::Postgres => ("pg_total_relation_size(relid)", "relname", "pg_stat_user_tables"),
        Db::Mysql => (
            "data_length + index_length",
            "table_name",
            "(SELECT * FROM information_schema.tables WHERE table_schema = database()) AS own",
        ),
    };
    let total_size = match env.db {
        Db::Sqlite => {
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size".into()
        }
        Db::Postgres => "SELECT pg_database_size(current_database())".into(),
        Db::Mysql => format!("SELECT sum({bytes}) FROM {source}"),
    };
    let names = Vec::from_iter(tables).join("','");
    let retained_size = format!("SELECT sum({bytes}) FROM {source} WHERE {name} IN ('{names}')");
    let mut sql = env.connect_sql();
    let [total_size, retained_size] = [total_size, retained_size]
        .map(|query| sql.query_integer(&query) as f64 / f64::from(1 << 20));
    [total_size, retained_size, sql.query_integer(&format!("SELECT {}", counts.join(" + "))) as f64]
}

/// Rotates the execution log to bound its size. Each segment is read one rotation later, when it
/// has no writer.
#[derive(Default)]
struct ExecutionLogReader {
    finished_ids: BTreeSet<i64>,
    violations: Vec<String>,
}

impl ExecutionLogReader {
    fn rotate_log(&mut self, env: &TestEnvironment) {
        for line in env.read_file("execution.log.old").lines() {
            match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
                ["end", job, ..] => drop(self.finished_ids.insert(job.parse().unwrap())),
                ["start", ..] => {}
                _ => self.violations.push(line.into()),
            }
        }
        let _ = std::fs::rename(
            env.get_path(execution_log::FILE_NAME),
            env.get_path("execution.log.old"),
        );
    }
}

fn keeps_resource_use_and_throughput_stable(env: &TestEnvironment) {
    let duration =
        Duration::from_secs(60 * std::env::var("SOAK_MINUTES").unwrap().parse::<u64>().unwrap());
    env.define_workflow(
        "w",
        "",
        &["run = 'a'", "for_each = 'list', run = 'b', into = 'out'", "sleep = '10ms'", "run = 'c'"],
    );
    let flags = if env.db == Db::Postgres { &MAINTENANCE_FLAGS[..] } else { &[] };
    let mut cluster = Cluster::new(env, &format!("retention = '20s'\n{CONFIG}"), flags);
    let monitored_process = Process::new(cluster.protect_first_host()).unwrap();
    let (started_at, mut log_reader, mut rounds) =
        (Instant::now(), ExecutionLogReader::default(), Vec::new());
    let has_unfinished_jobs = || {
        ["pending", "delayed", "processing", "failed"].map(|status| env.count_jobs(status))
            != [0; 4]
    };
    while started_at.elapsed() < duration {
        let (round, start) = (rounds.len(), Instant::now());
        cluster.enqueue_load(40);
        env.start_workflow("w", json!({ "list": [1, 2, 3] }));
        cluster.job_count += 5;
        match round % 6 {
            0 => cluster.inject_fault(Fault::list_supported_faults(env.db)[round / 6 % 6]),
            2 => drop(env.run_cli("reload --all")),
            4 => drop(env.run_successfully("log purge --older-than 30s")),
            _ => {}
        }
        wait_until("the round's jobs to end", || !has_unfinished_jobs());
        let round_duration = start.elapsed();
        let memory = monitored_process.status().unwrap().rssanon.unwrap() as f64 / 1024.0;
        let (descriptors, [total_size, retained_size, rows]) =
            (monitored_process.fd_count().unwrap() as f64, measure_database(env));
        rounds.push([
            memory,
            descriptors,
            total_size,
            retained_size,
            rows,
            round_duration.as_secs_f64(),
        ]);
        log_reader.rotate_log(env);
        std::thread::sleep(Duration::from_secs(4).saturating_sub(round_duration));
    }
    wait_until("the last run to end", || {
        env.run_json("workflow list --status running") == json!([]) && !has_unfinished_jobs()
    });
    (0..2).for_each(|_| log_reader.rotate_log(env));
    println!(
        "{}: {} jobs, {} faults",
        env.db.as_str(),
        cluster.job_count,
        rounds.len().div_ceil(6)
    );
    assert_eq!(
        (log_reader.finished_ids.len() as i64, log_reader.violations),
        (cluster.job_count, vec![])
    );
    assert_eq!(
        (env.count_jobs("buried"), env.run_json("workflow list --status failed")),
        (0, json!([]))
    );

    let thirds = Vec::from_iter(rounds.chunks(rounds.len().div_ceil(3)));
    let regressions =
        METRICS.iter().enumerate().filter(|&(metric_index, (name, factor, offset))| {
            let [first, middle, last] = [0, 1, 2].map(|third| {
                let mut values =
                    Vec::from_iter(thirds[third].iter().map(|round| round[metric_index]));
                values.sort_by(f64::total_cmp);
                values[values.len() / 2]
            });
            println!(
                "{}: median {name} of each third: {first:.2}, {middle:.2}, {last:.2}",
                env.db.as_str()
            );
            last > middle * factor + offset
        });
    assert_eq!(Vec::from_iter(regressions.map(|(_, (name, ..))| *name)), [""; 0]);
}
