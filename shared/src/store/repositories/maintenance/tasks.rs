//! Maintenance tasks, and the poll that reads their due times and the queue counts in one statement.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use self::MaintenanceTask::*;
use crate::model::{JobId, Name, Policy, Timestamp};
use crate::store::commit::write_transaction;
use crate::store::engine::{Session, Store, define_row, load_policy};
use crate::store::lifecycle::finalization::bury_expired_jobs;
use crate::store::lifecycle::inbox::release_held_rows;
use crate::store::lifecycle::placement::promote_due_jobs;
use crate::store::repositories::inbox::admit_inbox_batch;
use crate::store::repositories::jobs::{process_cancel_requests, reroute_jobs};
use crate::store::subscribers::workflows::wake_due_runs;
use crate::store::tables::counts::build_counts_query;
use crate::store::tables::partition_queues::reopen_due_partitions;
use crate::store::types::{Counts, Error, MAX_PARKED_DURATION, PARKED_QUEUE, Result};

const DUE_TIME_QUERIES: [(MaintenanceTask, &str); 6] = [
    (Expire, "SELECT min(expires_at) FROM @expiries"),
    (Promote, "SELECT min(due_at) FROM @waiting"),
    (Reopen, "SELECT min(opens_at) FROM @lines WHERE opens_at > 0"),
    (Admit, "SELECT -min(id) FROM @inbox WHERE held_for = ''"),
    (Unpark, "SELECT CAST(min(created_at) AS bigint) FROM @inbox WHERE held_for = ','"),
    (Wake, "SELECT min(wake_at) FROM @runs WHERE wake_at IS NOT NULL"),
];

/// Listed in execution order. Each execution processes a bounded batch in its own transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum MaintenanceTask {
    #[strum(to_string = "bury expired jobs")]
    Expire,
    #[strum(to_string = "promote delayed jobs")]
    Promote,
    #[strum(to_string = "release rate-limited jobs")]
    Reopen,
    #[strum(to_string = "admit inbox rows")]
    Admit,
    #[strum(to_string = "refuse inbox rows of unknown workflows")]
    Unpark,
    #[strum(to_string = "release the inbox rows of a resumed queue")]
    Release,
    #[strum(to_string = "resume workflow runs")]
    Wake,
    #[strum(to_string = "move jobs to their handlers' queues")]
    Reroute,
    #[strum(to_string = "cancel jobs")]
    Cancel,
}

#[derive(Debug, Default)]
pub struct MaintenanceResult {
    /// The task could not lock any overdue row.
    pub is_blocked: bool,
    /// The sorted ids of the claimed jobs to stop. Only [`MaintenanceTask::Cancel`] sets it.
    pub cancelled_job_ids: Vec<JobId>,
}

pub async fn run_maintenance_task(
    store: &Store,
    task: MaintenanceTask,
) -> Result<MaintenanceResult> {
    let (mut is_blocked, mut cancelled_job_ids) = (false, Vec::new());
    match task {
        Cancel => cancelled_job_ids = process_cancel_requests(store).await?,
        Reroute => Box::pin(reroute_jobs(store)).await?,
        Admit => is_blocked = admit_inbox_batch(store).await? == 0,
        _ => is_blocked = run_batch(store, task).await? == 0,
    }
    Ok(MaintenanceResult { is_blocked, cancelled_job_ids })
}

/// Returns the number of processed rows.
async fn run_batch(store: &Store, task: MaintenanceTask) -> Result<usize> {
    write_transaction!(store, |transaction| match task {
        Promote => promote_due_jobs(transaction).await?,
        Expire => bury_expired_jobs(transaction).await?,
        Reopen => reopen_due_partitions(transaction).await?,
        Wake => wake_due_runs(transaction).await?,
        Unpark => usize::from(release_held_rows(transaction, PARKED_QUEUE).await?),
        Release => {
            let mut released_count = 0;
            for queue in &transaction.policy.clone().inbox_releases {
                released_count += usize::from(release_held_rows(transaction, queue).await?);
            }
            released_count
        }
        Admit | Cancel | Reroute => unreachable!("{task:?} begins its own transactions"),
    })
}

define_row! {
    /// A row of `build_poll_query`. Only `queue` and `counts` differ between rows.
    struct PollRow {
        now: Timestamp,
        policy_version: Option<i64>,
        first_cancelled_id: Option<JobId>,
        schedule_wake_at: Option<Timestamp>,
        due_times: [Option<Timestamp>; DUE_TIME_QUERIES.len()],
        queue: Option<Name>,
        counts: Counts,
    }
}

/// The result of a poll.
#[derive(Debug, Clone, Default)]
pub struct StoreSnapshot {
    pub queues: BTreeMap<Name, Counts>,
    pub policy: Arc<Policy>,
    /// The minimum of `due_in`.
    pub next_due: Option<Duration>,
    /// The time until each task is due. Zero if it is overdue, as when one batch did not clear its
    /// backlog.
    pub due_in: BTreeMap<MaintenanceTask, Duration>,
    /// For each overdue task, a value that identifies its oldest row.
    pub oldest_rows: BTreeMap<MaintenanceTask, i64>,
    pub has_cancels: bool,
    pub has_schedules: bool,
}

impl StoreSnapshot {
    pub fn list_overdue_tasks(&self) -> impl Iterator<Item = MaintenanceTask> {
        let overdue = self.due_in.iter().filter(|(_, delay)| delay.is_zero());
        overdue.map(|(task, _)| *task).chain(self.has_cancels.then_some(Cancel))
    }

    pub fn get_oldest_inbox_id(&self) -> Option<i64> {
        self.oldest_rows.get(&Admit).map(|negated_id| -negated_id)
    }

    pub fn sum_counts<'a>(&self, queues: impl IntoIterator<Item = &'a Name>) -> Counts {
        queues.into_iter().filter_map(|queue| self.queues.get(queue)).sum()
    }

    pub fn sum_unpaused_counts<'a>(&self, queues: impl IntoIterator<Item = &'a Name>) -> Counts {
        self.sum_counts(queues.into_iter().filter(|queue| !self.policy.paused.contains_key(*queue)))
    }
}

/// Polls, runs one batch of each overdue task in order, and returns an up-to-date snapshot.
pub async fn run_overdue_tasks(store: &Store) -> Result<StoreSnapshot> {
    let snapshot = poll_store(store, true).await?;
    let overdue_tasks = Vec::from_iter(snapshot.list_overdue_tasks());
    for &task in &overdue_tasks {
        run_maintenance_task(store, task).await?;
    }
    if overdue_tasks.is_empty() { Ok(snapshot) } else { poll_store(store, true).await }
}

/// If `reads_inbox` is false, a lock on the inbox table cannot block the poll.
pub async fn poll_store(store: &Store, reads_inbox: bool) -> Result<StoreSnapshot> {
    let sql = build_poll_query(reads_inbox);
    let mut session = Session::open_reader(store).await?;
    let rows: Vec<PollRow> = session.fetch_all(&sql, &[]).await?;
    let row = rows.first().ok_or(Error::Corrupt("policy"))?;
    let policy = load_policy(&mut session, row.policy_version).await?.policy;
    let (mut due_in, mut oldest_rows) = (BTreeMap::new(), BTreeMap::new());
    for ((task, _), due_at) in DUE_TIME_QUERIES.into_iter().zip(row.due_times) {
        let Some(due_at) = due_at.filter(|due_at| due_at.0 < i64::MAX) else { continue };
        let due_at = if task == Unpark { due_at + MAX_PARKED_DURATION } else { due_at };
        due_in.insert(task, due_at.duration_since(row.now));
        oldest_rows.extend((due_at <= row.now).then_some((task, due_at.0)));
    }
    due_in.extend(policy.list_due_reroutes().next().map(|_| (Reroute, Duration::ZERO)));
    due_in.extend(policy.inbox_releases.first().map(|_| (Release, Duration::ZERO)));
    Ok(StoreSnapshot {
        has_cancels: row.first_cancelled_id.is_some(),
        has_schedules: row.schedule_wake_at.is_some(),
        queues: rows.into_iter().filter_map(|row| Some((row.queue?, row.counts))).collect(),
        policy,
        next_due: due_in.values().min().copied(),
        due_in,
        oldest_rows,
    })
}

fn build_poll_query(reads_inbox: bool) -> String {
    let due_times = DUE_TIME_QUERIES.map(|(_, sql)| match reads_inbox || !sql.contains("@inbox") {
        true => format!("({sql})"),
        false => "CAST(NULL AS bigint)".into(),
    });
    format!(
        "SELECT {{now}}, version, (SELECT min(job_id) FROM @cancels), (SELECT min(wake_at) FROM @schedules), {}, sums.*
         FROM @policy LEFT JOIN ({}) AS sums ON 1 = 1",
        due_times.join(", "),
        build_counts_query()
    )
}
