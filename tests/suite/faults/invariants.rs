//! Compares the store and the execution log with the jobs that a test enqueued.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::*;

fn count_unfinished_jobs(env: &TestEnvironment) -> [i64; 4] {
    ["pending", "delayed", "processing", "failed"].map(|status| env.count_jobs(status))
}

/// Waits until `job_count` jobs are completed, or no job is unfinished.
pub fn wait_for_drain(env: &TestEnvironment, job_count: i64) {
    let mut previous_count = 0;
    while let completed = env.count_jobs("completed")
        && completed < job_count
    {
        wait_until("progress", || {
            env.count_jobs("completed") > previous_count || count_unfinished_jobs(env) == [0; 4]
        });
        if std::mem::replace(&mut previous_count, completed) == completed
            && count_unfinished_jobs(env) == [0; 4]
        {
            break;
        }
    }
}

/// Returns a message for each violation. The supervisors must have drained the store and stopped.
pub fn list_violated_invariants(env: &TestEnvironment, job_count: i64) -> Vec<String> {
    let mut violations: Vec<_> = env
        .list_violations()
        .iter()
        .map(|entry| format!("{}: job {}", entry.event, entry.job))
        .collect();
    let mut check_count = |description: &str, count: i64, expected: i64| {
        violations
            .extend((count != expected).then(|| format!("{description}: {count}, not {expected}")));
    };
    let finished_ids: BTreeSet<i64> =
        env.list_events("end").iter().map(|entry| entry.job).collect();
    let mut sql = env.connect_sql();
    let mut count_rows = |from_clause: &str| {
        sql.query_integer(&format!("SELECT count(*) FROM shiftboss_{from_clause}"))
    };
    check_count("jobs stored", count_rows("jobs"), job_count);
    check_count("jobs that a handler finished", finished_ids.len() as i64, job_count);
    check_count("jobs counted as completed", env.count_jobs("completed"), job_count);
    check_count(
        "completions recorded",
        count_rows("attempts WHERE outcome = 'completed'"),
        job_count,
    );
    let completed = "(SELECT job_id FROM shiftboss_attempts WHERE outcome = 'completed')";
    check_count(
        "jobs without a completed attempt",
        count_rows(&format!("jobs LEFT JOIN {completed} AS c ON job_id = id WHERE job_id IS NULL")),
        0,
    );
    check_count(
        "jobs counted as unfinished",
        count_unfinished_jobs(env).iter().map(|count| count.abs()).sum(),
        0,
    );
    check_count("remaining claims and permits", count_rows("claims") + count_rows("permits"), 0);
    check_count("remaining inbox rows", count_rows("inbox"), 0);
    println!(
        "{}: {} jobs, {} starts, {} attempts",
        env.db.as_str(),
        job_count,
        env.list_starts().len(),
        count_rows("attempts")
    );
    violations
}

/// Checks that each of `expected_tags` ran to its end as exactly one job, and that no other tag that
/// starts with `prefix` started.
pub fn list_tag_violations(
    env: &TestEnvironment,
    prefix: &str,
    expected_tags: &BTreeSet<String>,
) -> Vec<String> {
    let mut job_ids_by_tag = BTreeMap::<String, BTreeSet<i64>>::new();
    for start in env.list_starts().into_iter().filter(|start| start.tag.starts_with(prefix)) {
        job_ids_by_tag.entry(start.tag).or_default().insert(start.job);
    }
    let finished_tags = BTreeSet::from_iter(env.list_events("end").into_iter().map(|end| end.tag));
    let lost = expected_tags.difference(&finished_tags).map(|tag| format!("{tag} did not finish"));
    let unexpected = job_ids_by_tag.iter().filter_map(|(tag, job_ids)| {
        let expected_count = usize::from(expected_tags.contains(tag));
        (job_ids.len() != expected_count)
            .then(|| format!("{tag} started as jobs {job_ids:?}; expected {expected_count} jobs"))
    });
    lost.chain(unexpected).collect()
}
