//! Listing, pausing and removing queues.

use std::{collections::BTreeMap, time::Duration};

use super::inbox::count_inbox_rows;
use crate::model::{Name, PauseMode, Timestamp};
use crate::store::commit::write_transaction;
use crate::store::engine::{Session, Store, Transaction, values};
use crate::store::lifecycle::inbox::release_held_rows;
use crate::store::tables::counts::load_counts;
use crate::store::tables::policy::change_policy;
use crate::store::types::{Counts, Result};

const SELECT_JOB_DUE_TIME: &str =
    "SELECT CASE WHEN run_at > created_at THEN run_at ELSE created_at END FROM @jobs";
const SELECT_BLOCKING_LIMITS: &str =
    "SELECT DISTINCT limit_name FROM @lines WHERE queue = ? AND room < jobs ORDER BY limit_name";
/// Reads few rows while a supervisor runs, because it promotes them. `retry + 0` prevents every
/// query planner from using the index on `retry`.
const COUNT_OVERDUE_JOBS: &str = "SELECT queue, count(*), min(due_at) FROM @waiting
    WHERE due_at <= ? AND retry + 0 = 0 GROUP BY queue";
const LOCK_COUNT_SHARDS: &str = "SELECT shard FROM @counts {by key} WHERE queue = ? FOR UPDATE";
const DELETE_COUNT_SHARDS: &str = "DELETE FROM @counts WHERE queue = ? AND shard IN ?";

#[derive(Debug, Clone, Default)]
pub struct QueueState {
    /// The limits that block some of the queue's due jobs.
    pub limits: Vec<Name>,
    /// `pending` includes inbox rows, and delayed jobs whose due time has passed.
    pub counts: Counts,
    pub paused: Option<PauseMode>,
    /// How long the oldest pending job has been due.
    pub oldest_pending: Option<Duration>,
}

impl QueueState {
    fn update_oldest_pending(&mut self, due_at: Option<Timestamp>, now: Timestamp) {
        let age = due_at.map(|due_at| now.duration_since(due_at));
        self.oldest_pending = self.oldest_pending.max(age);
    }
}

/// Returns the database's time, and the sum of all queues' counts.
pub async fn load_total_counts(store: &Store) -> Result<(Timestamp, Counts)> {
    let mut transaction = Transaction::begin_read(store).await?;
    let total = (transaction.now, load_counts(&mut transaction).await?.values().sum());
    transaction.end_read().await.map(|()| total)
}

pub async fn list_queues(store: &Store) -> Result<BTreeMap<Name, QueueState>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let (now, mut queues) = (transaction.now, BTreeMap::<Name, QueueState>::new());
    for (queue, counts) in load_counts(&mut transaction).await? {
        let mut state = QueueState { counts, ..QueueState::default() };
        if counts.pending > 0 && counts.get_ready_count() > 0 {
            let due_at = find_oldest_ready_time(&mut transaction, &queue).await?;
            state.update_oldest_pending(due_at, now);
        }
        if counts.pending > 0 && counts.limited > 0 {
            let due_at = find_oldest_held_time(&mut transaction, &queue).await?;
            state.update_oldest_pending(due_at, now);
        }
        if counts.limited > counts.startable {
            state.limits = transaction.fetch_all(SELECT_BLOCKING_LIMITS, &values![&queue]).await?;
        }
        queues.insert(queue, state);
    }
    let overdue: Vec<(Name, i64, Option<Timestamp>)> =
        transaction.fetch_all(COUNT_OVERDUE_JOBS, &values![now]).await?;
    for (queue, job_count, due_at) in overdue {
        let state = queues.entry(queue).or_default();
        state.counts.postponed -= job_count;
        state.counts.pending += job_count;
        state.update_oldest_pending(due_at, now);
    }
    for (queue, row_count, created_at) in count_inbox_rows(&mut transaction).await? {
        let state = queues.entry(queue).or_default();
        state.counts.pending += row_count;
        state.update_oldest_pending(Some(created_at), now);
    }
    for (queue, mode) in &transaction.policy.paused {
        queues.entry(queue.clone()).or_default().paused = Some(*mode);
    }
    transaction.end_read().await.map(|()| queues)
}

async fn find_oldest_ready_time(session: &mut Session, queue: &Name) -> Result<Option<Timestamp>> {
    let sql = format!(
        "{} SELECT min(({SELECT_JOB_DUE_TIME} WHERE id = (
             SELECT job_id FROM @ready WHERE queue = tiers.queue AND tier = tiers.tier AND retry = 0
             ORDER BY job_id LIMIT 1)))
         FROM tiers",
        session.get_dialect().select_priority_ranks
    );
    session.fetch_one(&sql, &values![queue]).await
}

async fn find_oldest_held_time(session: &mut Session, queue: &Name) -> Result<Option<Timestamp>> {
    let sql = format!(
        "SELECT ({SELECT_JOB_DUE_TIME} WHERE id = (SELECT min(job_id) FROM @lines WHERE queue = ?))"
    );
    session.fetch_one(&sql, &values![queue]).await
}

/// Returns the highest priority among the due jobs of `queue` that have no limit.
pub async fn find_top_priority(store: &Store, queue: &Name) -> Result<Option<i16>> {
    let sql = "SELECT min(tier) FROM @ready WHERE queue = ?";
    let rank: Option<i64> =
        Session::open_reader(store).await?.fetch_one(sql, &values![queue]).await?;
    Ok(rank.map(|rank| -rank as i16))
}

/// Pauses `queue`, or resumes it if `mode` is `None`. Returns the previous mode.
pub async fn set_pause_mode(
    store: &Store,
    queue: &Name,
    mode: Option<PauseMode>,
) -> Result<Option<PauseMode>> {
    write_transaction!(store, |transaction| {
        let previous_mode = change_policy(transaction, |policy| match mode {
            Some(mode) => policy.paused.insert(queue.clone(), mode),
            None => policy.paused.remove(queue),
        })
        .await?;
        if previous_mode == Some(PauseMode::All) {
            release_held_rows(transaction, queue).await?;
        }
        transaction.changes.audited_count = usize::from(previous_mode != mode);
        previous_mode
    })
}

/// Returns false, and changes nothing, if `queue` contains a job.
pub async fn remove_queue(store: &Store, queue: &Name) -> Result<bool> {
    write_transaction!(store, |transaction| {
        change_policy(transaction, |policy| policy.paused.remove(queue)).await?;
        let shards: Vec<i64> = transaction.fetch_all(LOCK_COUNT_SHARDS, &values![queue]).await?;
        let queues = load_counts(transaction).await?;
        if queues.get(queue).is_some_and(|counts| *counts != Counts::default()) {
            return Ok(false);
        }
        transaction.execute(DELETE_COUNT_SHARDS, &values![queue, &shards]).await?;
        transaction.changes.audited_count = 1;
        true
    })
}
