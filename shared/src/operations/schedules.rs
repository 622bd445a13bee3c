//! Adds, lists, pauses and removes schedules.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result};
use crate::model::{JobId, Json, Missed, Name, Overlap, Policy, Schedule, Timestamp, Timing};
use crate::store::connections::read_database_time;
use crate::store::events::with_audit_action;
use crate::store::policy::load_policy;
use crate::store::{self, ScheduleRecord, Store};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleView {
    pub name: Name,
    #[serde(flatten)]
    pub definition: Option<ScheduleDefinition>,
    pub payload: Json,
    /// The reason that the schedule cannot tick.
    pub error: Option<String>,
    pub paused: bool,
    /// Whether the schedule comes from a config file. If so, it ticks only on hosts whose config
    /// has it.
    pub declared: bool,
    pub next_run_at: Option<Timestamp>,
    pub last_run_at: Option<Timestamp>,
    pub last_job: Option<JobId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Terms")]
pub struct ScheduleDefinition {
    pub handler: Name,
    pub queue: Name,
    #[serde(flatten)]
    pub timing: Timing,
    pub overlap: Overlap,
    pub missed: Missed,
}

impl ScheduleView {
    fn from_record(record: ScheduleRecord, policy: &Policy) -> Self {
        let payload = record.schedule.as_ref().map(|schedule| schedule.job.payload.clone());
        let payload = payload.unwrap_or_default();
        let definition =
            record.schedule.map(|Schedule { job, timing, overlap, missed, .. }| {
                let queue = policy.resolve_queue(&job, policy).clone();
                ScheduleDefinition { handler: job.handler, queue, timing, overlap, missed }
            });
        let error = match &definition {
            Ok(definition) => definition.timing.validate_recurrence().err().map(|cause| cause.0),
            Err(cause) => Some(cause.clone()),
        };
        Self {
            name: record.name,
            payload,
            error,
            definition: definition.ok(),
            paused: record.paused,
            declared: record.declared,
            next_run_at: record.state.next_at.filter(|_| !record.paused),
            last_run_at: record.last_at,
            last_job: record.last_job,
        }
    }
}

pub async fn list_schedules(store: &Store, queue: Option<&Name>) -> Result<Vec<ScheduleView>> {
    let policy = load_policy(store).await?;
    let records = store::schedules::list_schedules(store).await?;
    let views = records.into_iter().map(|record| ScheduleView::from_record(record, &policy));
    let is_selected = |view: &ScheduleView| {
        queue.is_none() || view.definition.as_ref().map(|definition| &definition.queue) == queue
    };
    Ok(views.filter(is_selected).collect())
}

/// `local_policy` is the caller's config.
pub async fn add_schedule(
    store: &Store,
    local_policy: &Policy,
    name: &Name,
    mut schedule: Schedule,
    replace: bool,
) -> Result<ScheduleView> {
    let policy = load_policy(store).await?;
    let now = read_database_time(store).await?;
    schedule.validate_new_schedule(now)?;
    let queue = policy.resolve_queue(&schedule.job, local_policy).clone();
    let find_binding = |policy| schedule.job.find_limit_binding(&queue, policy);
    if let Some(binding) = find_binding(local_policy).or_else(|| find_binding(&policy)) {
        binding.validate_cost()?;
    }
    // A ticker resolves only published routes.
    if queue != *policy.resolve_queue(&schedule.job, &policy) {
        schedule.job.queue = Some(queue);
    }
    let store = with_audit_action(store, "schedule add", name);
    let record = store::schedules::put_schedule(&store, name, &schedule, replace).await?;
    let record = record.ok_or_else(|| {
        Error::Refused(format!(
            "there is already a schedule {name}; add --replace, or choose another --name"
        ))
    })?;
    Ok(ScheduleView::from_record(record, &policy))
}

pub async fn pause_schedule(store: &Store, name: &Name, paused: bool) -> Result<ScheduleView> {
    let action = if paused { "schedule pause" } else { "schedule resume" };
    let audited_store = with_audit_action(store, action, name);
    let record = store::schedules::set_schedule_paused(&audited_store, name, paused).await?;
    build_view(store, name, record).await
}

pub async fn remove_schedule(store: &Store, name: &Name) -> Result<ScheduleView> {
    let audited_store = with_audit_action(store, "schedule remove", name);
    build_view(store, name, store::schedules::remove_schedule(&audited_store, name).await?).await
}

async fn build_view(
    store: &Store,
    name: &Name,
    record: Option<ScheduleRecord>,
) -> Result<ScheduleView> {
    let record = record.ok_or_else(|| Error::NotFound(format!("there is no schedule {name}")))?;
    Ok(ScheduleView::from_record(record, &*load_policy(store).await?))
}
