//! Recording events, metrics and webhook deliveries in the transaction's `ChangeSet`. Events of
//! similar jobs are grouped, so that a whole batch is written as a few rows.

use crate::model::{Event, Job, JobError, LogEntry, Settlement, Timestamp};
use crate::store::engine::Transaction;

const MAX_INDEXED_DELETIONS: usize = 100;

pub(crate) fn record_attempts(transaction: &mut Transaction, settlements: &[&Settlement]) {
    let classify_attempt = |settlement: &Settlement| {
        let attempt = settlement.attempt.as_ref()?;
        Some((Event::from_outcome(attempt.outcome), settlement.job.get_attempt_number()))
    };
    let is_same_group = |left: &&Settlement, right: &&Settlement| {
        classify_attempt(left) == classify_attempt(right)
            && (&left.job.handler, &left.job.queue) == (&right.job.handler, &right.job.queue)
    };
    for group in settlements.chunk_by(is_same_group) {
        let Some((event, attempt_number)) = classify_attempt(group[0]) else { continue };
        let (job, attempts) = (&group[0].job, &mut transaction.changes.events.attempts);
        let build_key = |event| (event, job.queue.clone(), job.handler.clone(), attempt_number);
        let job_ids = group.iter().map(|settlement| settlement.job.id.0);
        attempts.entry(build_key(event)).or_default().extend(job_ids);
        for settlement in group {
            if settlement.get_details().is_some_and(|details| details.output.is_some()) {
                attempts.entry(build_key(Event::Debug)).or_default().push(settlement.job.id.0);
            }
        }
        if matches!(event, Event::Completed | Event::Failed) {
            record_metrics(transaction, group, event == Event::Failed);
        }
        if transaction.policy.webhooks.iter().any(|webhook| webhook.event == event) {
            let attempt = Some(attempt_number.into());
            for settlement in group {
                let error = settlement.get_details().and_then(|details| details.error.as_ref());
                let error = error.map(JobError::to_truncated);
                let entry = build_job_entry(transaction.now, event, &settlement.job);
                record_deliveries(transaction, &LogEntry { attempt, error, ..entry });
            }
        }
    }
}

/// All of `settlements` must have the same handler.
fn record_metrics(transaction: &mut Transaction, settlements: &[&Settlement], is_failed: bool) {
    let handler = &settlements[0].job.handler;
    let mut histogram = transaction.changes.events.histograms.remove(handler).unwrap_or_default();
    for Settlement { job, attempt, .. } in settlements {
        let Some(attempt) = attempt else { continue };
        let run_time = attempt.finished.0.saturating_sub(attempt.started.0);
        let wait_time = (job.retry_state.attempts == 0)
            .then(|| (transaction.to_database_time(attempt.started).0 - job.due_at.0).max(0));
        histogram.record_attempt(is_failed, run_time, wait_time);
    }
    transaction.changes.events.histograms.insert(handler.clone(), histogram);
}

/// Records a job event that is not part of an attempt.
pub(crate) fn record_event(
    transaction: &mut Transaction,
    event: Event,
    job: &Job,
    error: Option<&JobError>,
) {
    let entry = build_job_entry(transaction.now, event, job);
    record_log_entry(transaction, LogEntry { error: error.map(JobError::to_truncated), ..entry });
}

/// Records that an operator deleted `jobs`. A large batch is listed in few rows, which a search
/// by job id does not read. A workflow step always has its own row, for its run's log.
pub(crate) fn record_deletions(transaction: &mut Transaction, jobs: &[&Job]) {
    for job in jobs {
        if jobs.len() <= MAX_INDEXED_DELETIONS || job.get_branch().is_some() {
            record_event(transaction, Event::Deleted, job, None);
        } else {
            let key = (Event::Deleted, job.queue.clone(), job.handler.clone(), 0);
            transaction.changes.events.attempts.entry(key).or_default().push(job.id.0);
        }
    }
}

pub(crate) fn record_log_entry(transaction: &mut Transaction, entry: LogEntry) {
    record_deliveries(transaction, &entry);
    let changes = &mut transaction.changes;
    changes.finished_runs.completed += u64::from(entry.event == Event::WorkflowCompleted);
    changes.finished_runs.failed += u64::from(entry.event == Event::WorkflowFailed);
    match (entry.workflow, &entry.error) {
        (Some(run_id), None) => {
            changes.events.runs.entry((entry.event, entry.handler)).or_default().push(run_id.0)
        }
        _ => changes.events.entries.push(entry),
    }
}

pub(crate) fn build_job_entry(at: Timestamp, event: Event, job: &Job) -> LogEntry {
    let queue = Some(job.queue.clone());
    LogEntry { job: Some(job.id), queue, ..LogEntry::new(at, event, job.handler.clone()) }
}

fn record_deliveries(transaction: &mut Transaction, entry: &LogEntry) {
    let (policy, deliveries) = (&transaction.policy, &mut transaction.changes.events.deliveries);
    let webhooks = policy.webhooks.iter().filter(|webhook| webhook.event == entry.event);
    deliveries.extend(webhooks.map(|webhook| (webhook.id, entry.format_webhook_body())));
}
