//! Retries and deletes jobs that are not running, for an operator or a workflow run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::deduplication::{reacquire_unique_keys, release_unique_keys};
use super::events::{record_deletions, record_event};
use super::finalization::{Finalization, finalize_jobs};
use super::placement::{dequeue_jobs, place_jobs};
use crate::model::{Event, Job, JobId, RetryState, Status};
use crate::store::engine::{Session, Transaction, build_id_condition, values};
use crate::store::tables::buried::{remove_buried_jobs, remove_cancelled_jobs};
use crate::store::tables::jobs::{collect_job_ids, delete_job_rows, write_retry_states};
use crate::store::types::{Placement, Result, format_id_list, parse_id_list};

const CLEAR_EXPIRY: &str = "UPDATE @jobs SET expires_at = NULL WHERE id IN ?";
const SELECT_COMPLETIONS_SINCE: &str = "SELECT id, jobs FROM @completions {by completions_age}
    WHERE finished_at >= ? AND queue = ? ORDER BY finished_at LIMIT ?";
const LOCK_COMPLETION: &str = "SELECT jobs FROM @completions WHERE id = ? FOR UPDATE";
const UPDATE_COMPLETION: &str = "UPDATE @completions SET jobs = ? WHERE id = ?";
const SUPERSEDE_ATTEMPTS: &str =
    "UPDATE @attempts SET outcome = 'superseded' WHERE job_id IN ? AND outcome = 'completed'";

/// Requeues those of `jobs` that have one of `statuses`, and returns their ids in ascending order.
/// Skips a job whose unique key has another owner.
pub(crate) async fn retry_jobs(
    transaction: &mut Transaction,
    mut jobs: Vec<Arc<Job>>,
    statuses: &[Status],
) -> Result<Vec<JobId>> {
    let previous_owners = reacquire_unique_keys(transaction, &mut jobs).await?;
    let mut skipped_jobs = jobs.clone();
    let mut jobs = remove_from_state_tables(transaction, jobs, statuses).await?;
    jobs.sort_unstable_by_key(|job| job.id);
    let ids = collect_job_ids(&jobs);
    // Releases only the keys that were acquired above for jobs that are not requeued.
    skipped_jobs.retain(|job| {
        ids.binary_search(&job.id.0).is_err() && !previous_owners.contains(&job.id.0)
    });
    release_unique_keys(transaction, &Vec::from_iter(skipped_jobs.iter().map(Arc::as_ref))).await?;

    let (condition, values) = build_id_condition("job_id", &ids);
    let sql =
        format!("SELECT job_id, max(number) FROM @attempts WHERE {condition} GROUP BY job_id");
    let rows = transaction.fetch_all(&sql, &values).await?;
    let attempt_counts = BTreeMap::<JobId, u32>::from_iter(rows);
    let retry_states = jobs.iter().map(|job| {
        let attempts = attempt_counts.get(&job.id).copied().unwrap_or(0);
        let redrives = job.retry_state.redrives + 1;
        (job.id, RetryState { attempts, redrives, ..RetryState::default() })
    });
    write_retry_states(transaction, retry_states.collect()).await?;
    let expiring_ids =
        Vec::from_iter(jobs.iter().filter(|job| job.expires_at.is_some()).map(|job| job.id.0));
    transaction.execute(CLEAR_EXPIRY, &values![&expiring_ids]).await?;
    // A cancel request that arrived after the job was finalized must not apply to the retry.
    transaction.delete_rows("@cancels", "job_id", &ids).await?;

    let (policy, now) = (transaction.policy.clone(), transaction.now);
    let mut placements = Vec::with_capacity(jobs.len());
    for job in &jobs {
        record_event(transaction, Event::Retried, job, None);
        placements.push(Placement { is_retry: false, ..Placement::new(job, &policy, now) });
    }
    place_jobs(transaction, &placements).await?;
    Ok(jobs.iter().map(|job| job.id).collect())
}

/// Removes `jobs` from the state tables of `statuses`, and returns those that were found.
async fn remove_from_state_tables(
    transaction: &mut Transaction,
    mut jobs: Vec<Arc<Job>>,
    statuses: &[Status],
) -> Result<Vec<Arc<Job>>> {
    let mut removed_jobs = Vec::new();
    for status in statuses {
        let ids = collect_job_ids(&jobs);
        let removed_ids = BTreeSet::from_iter(match status {
            _ if jobs.is_empty() => break,
            Status::Processing => continue,
            Status::Pending | Status::Failed => {
                collect_job_ids(&dequeue_jobs(transaction, jobs.clone()).await?)
            }
            Status::Buried => remove_buried_jobs(transaction, &ids).await?,
            Status::Cancelled => remove_cancelled_jobs(transaction, &ids).await?,
            Status::Completed => remove_completed_jobs(transaction, &jobs).await?,
        });
        removed_jobs.extend(jobs.extract_if(.., |job| removed_ids.contains(&job.id.0)));
    }
    Ok(removed_jobs)
}

/// Removes those of `jobs` that are completed from their `completions` rows, so that retention does
/// not delete them, and returns their ids.
async fn remove_completed_jobs(
    transaction: &mut Transaction,
    jobs: &[Arc<Job>],
) -> Result<Vec<i64>> {
    let mut removed_ids = Vec::new();
    for job in jobs {
        let Some(row_id) = find_completion_row(transaction, job).await? else { continue };
        let row = transaction.fetch_optional::<String>(LOCK_COMPLETION, &values![row_id]).await?;
        let Some(id_list) = row else { continue };
        let (matching_ids, other_ids): (Vec<i64>, Vec<i64>) =
            parse_id_list(&id_list).partition(|id| *id == job.id.0);
        let id_list = format_id_list(other_ids);
        transaction.execute(UPDATE_COMPLETION, &values![&id_list, row_id]).await?;
        transaction.get_count_deltas(&job.queue).completed -= matching_ids.len() as i64;
        removed_ids.extend(matching_ids);
    }
    transaction.execute(SUPERSEDE_ATTEMPTS, &values![&removed_ids]).await?;
    transaction.delete_rows("@progress", "job_id", &removed_ids).await?;
    Ok(removed_ids)
}

/// Returns the id of the `completions` row that lists `job`. That row is written soon after the
/// attempt's `finished_at`, except after an outage, so the page size starts at 64 and grows by a factor of 8.
async fn find_completion_row(session: &mut Session, job: &Job) -> Result<Option<i64>> {
    let sql = "SELECT finished_at FROM @attempts WHERE job_id = ? AND outcome = 'completed'";
    let finish_times = session.fetch_all::<i64>(sql, &values![job.id]).await?;
    let Some(finished_at) = finish_times.last() else { return Ok(None) };
    for page_size in (2..20).map(|exponent| 8i64.pow(exponent)) {
        let values = values![finished_at - 1_000_000, &job.queue, page_size];
        let rows: Vec<(i64, String)> = session.fetch_all(SELECT_COMPLETIONS_SINCE, &values).await?;
        let row = rows.iter().find(|(_, id_list)| parse_id_list(id_list).any(|id| id == job.id.0));
        if row.is_some() || (rows.len() as i64) < page_size {
            return Ok(row.map(|(row_id, _)| *row_id));
        }
    }
    Ok(None)
}

/// Deletes those of `jobs` that have `status`, and returns their ids in ascending order.
pub(crate) async fn delete_jobs(
    transaction: &mut Transaction,
    jobs: Vec<Arc<Job>>,
    status: Option<Status>,
) -> Result<Vec<JobId>> {
    let jobs = remove_from_state_tables(transaction, jobs, status.as_slice()).await?;
    if status.is_some_and(Status::is_final) {
        record_deletions(transaction, &Vec::from_iter(jobs.iter().map(Arc::as_ref)));
    } else {
        let deletions = Vec::from_iter(jobs.iter().map(|job| (&**job, Finalization::Deleted)));
        finalize_jobs(transaction, &deletions).await?;
    }
    let mut ids = collect_job_ids(&jobs);
    ids.sort_unstable();
    delete_job_rows(transaction, &ids).await?;
    Ok(ids.into_iter().map(JobId).collect())
}
