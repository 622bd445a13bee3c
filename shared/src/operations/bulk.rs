//! Changes every job that matches a filter, in bounded batches. Each operation reports progress as
//! a job count, and is limited to a [`Snapshot`]: the caller's, or one that it captures first.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::job_mutations::format_job_refs;
use super::snapshot::IdSet;
use super::{
    Confirmation, Error, Inspected, Result, Snapshot, inspect_job, list_queues, list_schedules,
};
use crate::model::{Invalid, JobId, JobRef, Name, Status, TimeFilter};
use crate::store::connections::read_database_time;
use crate::store::events::with_audit_action;
use crate::store::policy::load_policy;
use crate::store::{self, JobFilter, JobMutation, Store, jobs::mutate_jobs};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Swept")]
pub struct BulkResult {
    /// The jobs that were changed or, in a dry run, would be.
    pub count: usize,
    /// Jobs whose status had changed, or whose unique keys are held by other jobs.
    pub skipped: usize,
    pub dry_run: bool,
    /// Only with `with_snapshot`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
}

/// Selects buried jobs.
#[derive(Debug, Clone, Default)]
pub struct DeadSelector {
    pub queue: Option<Name>,
    pub ids: Vec<JobRef>,
    pub all: bool,
    pub handler: Option<Name>,
    pub error_type: Option<String>,
    pub from: Option<TimeFilter>,
    pub to: Option<TimeFilter>,
}

impl DeadSelector {
    pub async fn build_filter(&self, store: &Store) -> Result<JobFilter> {
        let Self { queue, handler, error_type, from, to, .. } = self.clone();
        let now = read_database_time(store).await?;
        let [from, to] = [from, to].map(|bound| bound.map(|time| time.to_timestamp(now)));
        if from.zip(to).is_some_and(|(from, to)| to < from) {
            return Err(Invalid("--to is before --from, so nothing can match".into()).into());
        }
        if error_type.as_ref().is_some_and(|kind| kind.contains('\0')) {
            return Err(Invalid("a type of error cannot hold a NUL".into()).into());
        }
        let status = Some(Status::Buried);
        Ok(JobFilter { queue, handler, error_type, from, to, status, ..JobFilter::default() })
    }

    fn validate_selection(&self) -> Result<(), Invalid> {
        let has_filters =
            self.handler.is_some() || self.error_type.is_some() || self.from.or(self.to).is_some();
        let options = "--id, or filters (--error-type, --handler, --from, --to), or --all";
        let selections = [!self.ids.is_empty(), has_filters, self.all];
        match selections.into_iter().filter(|is_set| *is_set).count() {
            0 => Err(Invalid(format!("say which jobs: {options}"))),
            1 => Ok(()),
            _ => Err(Invalid(format!("choose the jobs in one way only: {options}"))),
        }
    }
}

/// Iterates over batches of `selected`, newest first, and skips the ranges in which no job matches
/// `filter`. The caller's transaction must check `filter` for each job of a batch.
struct BatchCursor<'a> {
    store: &'a Store,
    filter: JobFilter,
    selected: &'a IdSet,
}

impl BatchCursor<'_> {
    /// Returns ids in ascending order.
    async fn fetch_next_batch(&mut self) -> Result<Option<Vec<JobId>>> {
        // On SQLite, a batch blocks every other writer.
        let batch_size = if self.store.is_networked() { 4000 } else { 1000 };
        let Some(bounds) = self.selected.get_bounds() else { return Ok(None) };
        if self.filter.before.get_or_insert(JobId(bounds.end)).0 <= bounds.start {
            return Ok(None);
        }
        let newest = store::jobs::find_job_ids(self.store, &self.filter, 1).await?;
        let ids = newest.iter().flat_map(|id| self.selected.iter_down_from(id.0));
        let mut ids = Vec::from_iter(ids.take(batch_size).map(JobId));
        ids.reverse();
        self.filter.before = Some(*ids.first().unwrap_or(&JobId(bounds.start)));
        Ok((!ids.is_empty()).then_some(ids))
    }
}

/// Mutates the snapshot's jobs that still match `filter`, and returns their count. A snapshot may
/// come from a client, so it only narrows the filter.
async fn mutate_snapshot_jobs(
    store: &Store,
    mutation: JobMutation,
    filter: &JobFilter,
    snapshot: &Snapshot,
    progress: &impl Fn(usize),
) -> Result<usize> {
    let mut cursor = BatchCursor { store, filter: filter.clone(), selected: &snapshot.jobs };
    let mutate_batch = |ids: Option<Vec<JobId>>| async move {
        let Some(ids) = ids else { return Ok(0) };
        let groups = [(snapshot.narrow_filter(filter), ids)];
        store::jobs::mutate_jobs(store, mutation, &groups, None).await.map(|ids| ids.len())
    };
    let mut count = 0;
    while let first @ Some(_) = cursor.fetch_next_batch().await? {
        // Two batches use two cores of a server. `progress` may block, so it runs only while no
        // transaction is open.
        let second = cursor.fetch_next_batch().await?;
        let (first_count, second_count) = tokio::join!(mutate_batch(first), mutate_batch(second));
        let round_count = first_count? + second_count?;
        count += round_count;
        progress(round_count);
    }
    Ok(count)
}

/// Redrives or deletes buried jobs. `action` is the audit action.
pub async fn mutate_buried_jobs(
    store: &Store,
    (action, mutation): (&'static str, JobMutation),
    selector: &DeadSelector,
    confirmation: Confirmation,
    progress: impl Fn(usize),
) -> Result<BulkResult> {
    selector.validate_selection()?;
    confirmation.validate_flags()?;
    let filter = selector.build_filter(store).await?;
    let mut ids = Vec::new();
    for &job in &selector.ids {
        if let Inspected::Job(record) = inspect_job(store, job).await?
            && record.status == Status::Buried
            && filter.queue.as_ref().is_none_or(|queue| *queue == record.queue)
        {
            ids.push(record.id.0);
        } else {
            let location = filter.queue.map_or(String::new(), |queue| format!(" in {queue}"));
            let message = format!("job {job} is not buried{location}, so nothing was changed");
            return Err(Error::Refused(message));
        }
    }
    ids.sort_unstable();
    ids.dedup();
    let Confirmation { dry_run, with_snapshot, snapshot } = confirmation;
    if !dry_run && !ids.is_empty() {
        let job_ids = Vec::from_iter(ids.iter().copied().map(JobId));
        store::jobs::bury_orphaned_jobs(store, &job_ids).await?;
    }
    let snapshot = match snapshot {
        Some(snapshot) => snapshot,
        None if !ids.is_empty() => {
            let mut snapshot = Snapshot::capture_jobs(store, &[]).await?;
            snapshot.jobs.insert_ids(&ids);
            snapshot
        }
        None if dry_run && !with_snapshot => {
            let count = store::jobs::count_buried_jobs(store, &filter).await?;
            return Ok(BulkResult { count, dry_run, ..BulkResult::default() });
        }
        None => Snapshot::capture_jobs(store, std::slice::from_ref(&filter)).await?,
    };
    let selected_count = if ids.is_empty() { snapshot.jobs.len() } else { ids.len() };
    let count = if dry_run {
        selected_count
    } else if ids.is_empty() {
        let store = with_audit_action(store, action, &filter);
        mutate_snapshot_jobs(&store, mutation, &filter, &snapshot, &progress).await?
    } else {
        let ids = ids.into_iter().filter(|id| snapshot.jobs.contains(*id)).map(JobId).collect();
        let store = with_audit_action(store, action, format_job_refs(&selector.ids));
        mutate_jobs(&store, mutation, &[(snapshot.narrow_filter(&filter), ids)], None).await?.len()
    };
    let snapshot = with_snapshot.then_some(snapshot);
    Ok(BulkResult { count, skipped: selected_count - count, dry_run, snapshot })
}

#[derive(Debug, Clone, Default)]
pub struct Purge {
    pub queue: Option<Name>,
    /// Defaults to `Completed`.
    pub status: Option<Status>,
    /// Defaults to the retention period if `status` is also unset.
    pub older_than: Option<TimeFilter>,
    pub confirmed: bool,
}

pub async fn purge_jobs(
    store: &Store,
    request: &Purge,
    progress: impl Fn(usize),
) -> Result<BulkResult> {
    let now = read_database_time(store).await?;
    let (retention, _) = load_policy(store).await?.get_retention_periods();
    let status = request.status.unwrap_or(Status::Completed);
    let retention_cutoff = retention.map(|period| now - period);
    let to = match (request.older_than, request.status) {
        (Some(age), _) => Some(age.to_timestamp(now)),
        (None, Some(_)) => Some(now + Duration::from_millis(1)),
        (None, None) => retention_cutoff,
    };
    if status == Status::Processing {
        let message = "running jobs cannot be purged; see `cancel` and `clear`";
        return Err(Invalid(message.into()).into());
    } else if !request.confirmed && (status != Status::Completed || to > retention_cutoff) {
        let message =
            "this removes more than the completed jobs past retention; confirm with --yes";
        return Err(Invalid(message.into()).into());
    }
    let queue = request.queue.clone();
    let filter = JobFilter { queue, status: Some(status), to, ..JobFilter::default() };
    purge_matching_jobs(&with_audit_action(store, "purge", &filter), filter, &progress).await
}

async fn purge_matching_jobs(
    store: &Store,
    filter: JobFilter,
    progress: &impl Fn(usize),
) -> Result<BulkResult> {
    if filter.status != Some(Status::Completed) {
        let snapshot = Snapshot::capture_jobs(store, std::slice::from_ref(&filter)).await?;
        let count =
            mutate_snapshot_jobs(store, JobMutation::Delete, &filter, &snapshot, progress).await?;
        let skipped = snapshot.jobs.len() - count;
        return Ok(BulkResult { count, skipped, ..BulkResult::default() });
    }
    let mut result = BulkResult::default();
    while let Some(cutoff) = filter.to
        && let Some(count) =
            store::maintenance::purge_completed_jobs(store, filter.queue.as_ref(), cutoff).await?
    {
        result.count += count;
        progress(count);
    }
    Ok(result)
}

/// The counts are of the jobs that were changed or, in a dry run, would be.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Cleared {
    pub removed: usize,
    pub cancelled: usize,
    /// Only with `snapshot`: its jobs whose status had changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<usize>,
    /// Only with `with_snapshot`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
}

fn build_queue_filter(queue: &Name, status: Status) -> JobFilter {
    JobFilter { queue: Some(queue.clone()), status: Some(status), ..JobFilter::default() }
}

async fn capture_unfinished_jobs(store: &Store, queue: &Name) -> Result<Snapshot> {
    // Admit the inbox rows first. The loop is bounded, because producers may insert continuously.
    for _ in 0..1000 {
        if store::maintenance::run_overdue_tasks(store).await?.next_due != Some(Duration::ZERO) {
            break;
        }
    }
    let statuses = [Status::Pending, Status::Failed, Status::Processing];
    let filters = statuses.map(|status| build_queue_filter(queue, status));
    let mut snapshot = Snapshot::capture_jobs(store, &filters).await?;
    snapshot.inbox_rows.insert_ids(&store::inbox::list_held_inbox_rows(store, queue).await?);
    Ok(snapshot)
}

/// Removes a queue's waiting jobs, and cancels its running ones. Jobs that arrive later remain.
pub async fn clear_queue(
    store: &Store,
    queue: &Name,
    confirmation: Confirmation,
    progress: impl Fn(usize),
) -> Result<Cleared> {
    confirmation.validate_flags()?;
    find_queue(store, queue).await?;
    let (has_snapshot, snapshot) = match confirmation.snapshot {
        Some(snapshot) => (true, snapshot),
        None => (false, capture_unfinished_jobs(store, queue).await?),
    };
    let waiting_count = snapshot.jobs.len().saturating_add(snapshot.inbox_rows.len());
    let running_count = snapshot.running_jobs.len();
    if confirmation.dry_run {
        let snapshot = confirmation.with_snapshot.then_some(snapshot);
        let (removed, cancelled) = (waiting_count, running_count);
        return Ok(Cleared { removed, cancelled, skipped: None, snapshot });
    }
    let store = &with_audit_action(store, "clear", queue);
    let is_selected = |row| snapshot.inbox_rows.contains(row);
    let mut removed = store::inbox::delete_held_inbox_rows(store, queue, is_selected).await?;
    for status in [Status::Pending, Status::Failed] {
        let filter = build_queue_filter(queue, status);
        removed +=
            mutate_snapshot_jobs(store, JobMutation::Delete, &filter, &snapshot, &progress).await?;
    }
    if !has_snapshot {
        let cancelled = cancel_unfinished_jobs(store, queue, &snapshot).await?;
        return Ok(Cleared { removed, cancelled, ..Cleared::default() });
    }
    let (filter, mut cancelled) = (build_queue_filter(queue, Status::Processing), 0);
    let mut cursor =
        BatchCursor { store, filter: filter.clone(), selected: &snapshot.running_jobs };
    while let Some(ids) = cursor.fetch_next_batch().await? {
        let groups = [(filter.clone(), ids)];
        cancelled += store::jobs::cancel_matching_jobs(store, &groups, None, false).await?.len();
    }
    let skipped = Some((waiting_count - removed).saturating_add(running_count - cancelled));
    Ok(Cleared { removed, cancelled, skipped, snapshot: None })
}

/// Cancels the snapshot's unfinished jobs, including those that have started, failed or been
/// released since its capture. Returns their count.
async fn cancel_unfinished_jobs(store: &Store, queue: &Name, snapshot: &Snapshot) -> Result<usize> {
    let statuses = [Status::Processing, Status::Pending, Status::Failed];
    let filters = statuses.map(|status| build_queue_filter(queue, status));
    let mut remaining = Vec::new();
    let is_selected = |id: &i64| snapshot.jobs.contains(*id) || snapshot.running_jobs.contains(*id);
    let scan = store::jobs::scan_job_ids(store, &filters, |_, ids| {
        remaining.extend(ids.iter().copied().filter(is_selected).map(JobId));
    });
    scan.await?;
    for ids in remaining.chunks(10_000) {
        store::jobs::cancel_jobs(store, ids, false).await?;
    }
    Ok(remaining.len())
}

async fn find_queue(store: &Store, queue: &Name) -> Result<super::QueueView> {
    let view = list_queues(store).await?.into_iter().find(|view| view.status.name == *queue);
    view.ok_or_else(|| Error::NotFound(format!("there is no queue {queue}")))
}

/// Removes an unused queue. Deleting its finished jobs requires `confirmed`.
pub async fn remove_queue(
    store: &Store,
    queue: &Name,
    confirmed: bool,
    progress: impl Fn(usize),
) -> Result<BulkResult> {
    let view = find_queue(store, queue).await?;
    let reject_in_use =
        |reason: &str| Err(Error::Refused(format!("the queue {queue} is in use: {reason}")));
    if view.status.count_unfinished_jobs() > 0 {
        return reject_in_use("it has unfinished jobs; see `shiftboss clear`");
    } else if view.status.buried > 0 {
        return reject_in_use("it has buried jobs; see `shiftboss dlq`");
    } else if let Some(instance) = view.instances.first() {
        return reject_in_use(&format!("instance {instance} serves it"));
    } else if let Some(schedule) = list_schedules(store, Some(queue)).await?.first() {
        return reject_in_use(&format!("the schedule {} enqueues to it", schedule.name));
    } else if view.status.completed + view.status.cancelled > 0 && !confirmed {
        let message = "this removes the queue's finished jobs too; confirm with --yes";
        return Err(Invalid(message.into()).into());
    }
    let store = &with_audit_action(store, "queue remove", queue);
    let mut result = BulkResult::default();
    let to = Some(read_database_time(store).await? + Duration::from_millis(1));
    // Without confirmation, a job that has finished since the check above must remain.
    for status in [Status::Completed, Status::Cancelled].into_iter().filter(|_| confirmed) {
        let filter = JobFilter { to, ..build_queue_filter(queue, status) };
        result.count += purge_matching_jobs(store, filter, &progress).await?.count;
    }
    if store::queues::remove_queue(store, queue).await? {
        Ok(result)
    } else {
        reject_in_use("a job was enqueued concurrently")
    }
}
