//! Cancels, buries, retries or deletes jobs by id. If any is missing or has the wrong status, none
//! is changed.

use std::{collections::BTreeSet, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Inspected, Result, inspect_job};
use crate::model::{Invalid, JobId, JobRef, Moment, Status};
use crate::store::events::with_audit_action;
use crate::store::jobs::{cancel_jobs, cancel_matching_jobs, load_job_details};
use crate::store::{self, JobFilter, JobMutation, Store};

/// The maximum wait for a running job to stop.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Cancel,
    Bury,
    Retry,
    Delete,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Changed {
    pub id: JobId,
    /// `None` if the job was deleted, and `processing` if it has not stopped yet.
    pub status: Option<Status>,
    /// The reason that the job was not changed.
    pub error: Option<String>,
}

/// The state that the caller last observed for the jobs.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct Precondition {
    /// Refuse unless each job still has this status.
    pub if_status: Option<Status>,
    /// With `if_status`, refuse unless each job's `redrives` is still this. It detects a job that
    /// was retried and has returned to the same status.
    pub if_redrives: Option<u32>,
}

impl Precondition {
    fn describe_mismatch(self, status: Status, redrive_count: u32) -> Option<String> {
        match (self.if_status, self.if_redrives) {
            (Some(expected), _) if expected != status => {
                Some(format!("is now {status}, not {expected}"))
            }
            (_, Some(expected)) if expected != redrive_count => {
                Some(format!("has been retried: its `redrives` is {redrive_count}, not {expected}"))
            }
            _ => None,
        }
    }
}

/// Job ids, grouped by the status in which they were read.
#[derive(Default)]
struct StatusGroups(Vec<(JobFilter, Vec<JobId>)>);

impl StatusGroups {
    fn insert(&mut self, status: Status, id: JobId) {
        match self.0.iter_mut().find(|(filter, _)| filter.status == Some(status)) {
            Some((_, ids)) => ids.push(id),
            None => {
                self.0.push((JobFilter { status: Some(status), ..Default::default() }, vec![id]))
            }
        }
    }

    /// In ascending order, without duplicates.
    fn list_ids(&self) -> Vec<JobId> {
        let ids = self.0.iter().flat_map(|(_, ids)| ids).copied();
        BTreeSet::from_iter(ids).into_iter().collect()
    }

    fn has_status(&self, id: JobId, status: Status) -> bool {
        self.0.iter().any(|(filter, ids)| filter.status == Some(status) && ids.contains(&id))
    }
}

impl Change {
    fn as_str(self) -> &'static str {
        ["cancel", "bury", "retry", "delete"][self as usize]
    }

    fn find_conflict(self, status: Status) -> Option<String> {
        match (self, status) {
            (Self::Retry | Self::Delete, Status::Processing) => {
                Some("is running; cancel it first".into())
            }
            (Self::Cancel, Status::Completed | Status::Buried)
            | (Self::Bury, Status::Completed | Status::Cancelled) => {
                Some(format!("is already {status}"))
            }
            _ => None,
        }
    }
}

pub(super) fn format_job_refs(jobs: &[JobRef]) -> String {
    jobs.iter().map(JobRef::to_string).collect::<Vec<_>>().join(" ")
}

/// A job is retried or deleted only in the status in which this call first read it. Without a
/// `precondition`, it is cancelled or buried even if it starts or fails in the meantime.
pub async fn change_jobs(
    store: &Store,
    change: Change,
    jobs: &[JobRef],
    precondition: Precondition,
) -> Result<Vec<Changed>> {
    let Precondition { if_status, if_redrives } = precondition;
    if if_redrives.is_some() && if_status.is_none() {
        return Err(Invalid("--if-redrives requires --if-status".into()).into());
    }
    let (mut groups, mut rows) = (StatusGroups::default(), Vec::new());
    for &job in jobs {
        let conflict = match (inspect_job(store, job).await?, job) {
            (Inspected::Job(record), _) => {
                groups.insert(record.status, record.id);
                let mismatch = precondition.describe_mismatch(record.status, record.redrives);
                mismatch.or_else(|| change.find_conflict(record.status))
            }
            (_, JobRef::Inbox(_)) if change == Change::Retry => {
                Some("is still in the inbox".into())
            }
            (_, JobRef::Inbox(row)) => {
                rows.push(row);
                precondition.describe_mismatch(Status::Pending, 0)
            }
            (Inspected::Row(_), JobRef::Job(_)) => {
                unreachable!("only an inbox reference resolves to a row")
            }
        };
        if let Some(cause) = conflict {
            return Err(Error::Refused(format!("job {job} {cause}, so nothing was changed")));
        }
    }
    let store = &with_audit_action(store, change.as_str(), format_job_refs(jobs));
    store::jobs::bury_orphaned_jobs(store, &groups.list_ids()).await?;
    let final_status = if change == Change::Bury { Status::Buried } else { Status::Cancelled };
    for row in rows {
        store::inbox::cancel_inbox_row(store, row, change == Change::Bury).await?;
        if let Inspected::Job(job) = inspect_job(store, JobRef::Inbox(row)).await? {
            // If a supervisor admitted the row first, it is expected to be a pending job.
            let has_ended = job.status == final_status;
            groups.insert(if has_ended { final_status } else { Status::Pending }, job.id);
        }
    }
    match change {
        Change::Cancel | Change::Bury => {
            stop_jobs(store, &groups, precondition, final_status).await
        }
        Change::Retry => mutate_jobs(store, JobMutation::Retry, &groups, if_redrives).await,
        Change::Delete => mutate_jobs(store, JobMutation::Delete, &groups, if_redrives).await,
    }
}

fn describe_concurrent_change(status: Option<Status>) -> String {
    status.map_or("it was deleted concurrently".into(), |status| {
        format!("it changed concurrently, and is now {status}")
    })
}

async fn mutate_jobs(
    store: &Store,
    mutation: JobMutation,
    groups: &StatusGroups,
    redrive_count: Option<u32>,
) -> Result<Vec<Changed>> {
    let mutated_ids = store::jobs::mutate_jobs(store, mutation, &groups.0, redrive_count).await?;
    let mutated_ids = BTreeSet::from_iter(mutated_ids);
    let is_retry = mutation == JobMutation::Retry;
    let mut replies = Vec::new();
    for id in groups.list_ids() {
        if mutated_ids.contains(&id) {
            replies.push(Changed { id, status: is_retry.then_some(Status::Pending), error: None });
            continue;
        }
        let job = load_job_details(store, id).await?;
        let status = job.as_ref().map(|job| job.status);
        let unchanged_job = job.filter(|job| {
            groups.has_status(id, job.status)
                && redrive_count.is_none_or(|expected| expected == job.redrives)
        });
        let cause = match unchanged_job.filter(|job| is_retry && job.status.is_final()) {
            None => describe_concurrent_change(status),
            Some(job) => job.workflow.map_or("another job has its unique key".into(), |run| {
                format!("its workflow run {run} no longer needs it")
            }),
        };
        replies.push(Changed { id, status, error: Some(cause) });
    }
    Ok(replies)
}

async fn stop_jobs(
    store: &Store,
    groups: &StatusGroups,
    precondition: Precondition,
    expected: Status,
) -> Result<Vec<Changed>> {
    let (ids, is_burial) = (groups.list_ids(), expected == Status::Buried);
    let requested = BTreeSet::from_iter(match precondition.if_status {
        Some(_) => {
            cancel_matching_jobs(store, &groups.0, precondition.if_redrives, is_burial).await?
        }
        None => cancel_jobs(store, &ids, is_burial).await.map(|()| ids.clone())?,
    });
    let (started_at, mut replies) = (Moment::now(), Vec::new());
    for id in ids {
        if !requested.contains(&id) {
            let status = load_job_details(store, id).await?.map(|job| job.status);
            replies.push(Changed { id, status, error: Some(describe_concurrent_change(status)) });
            continue;
        }
        let status = loop {
            // A job that retention has deleted in the meantime must have finished.
            match load_job_details(store, id).await?.map_or(expected, |job| job.status) {
                status if status.is_final() || started_at.elapsed() > STOP_TIMEOUT => break status,
                _ => tokio::time::sleep(Duration::from_millis(25)).await,
            }
        };
        let error =
            (status.is_final() && status != expected).then(|| format!("it was {status} first"));
        replies.push(Changed { id, status: Some(status), error });
    }
    Ok(replies)
}
