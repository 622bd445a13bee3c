//! Stopping workers, and attributing their failures to jobs.
//!
//! Attribution happens when a worker exits or is stopped. Its jobs are settled only after its whole
//! process tree has exited, so that a retry never overlaps the previous attempt.

use std::time::Duration;

use shiftboss_shared::model::{AttemptResult, JobError, Moment, Span};

use super::attempts::build_interruption;
use super::types::{Action, KILL_TIMEOUT, WorkerId};
use super::worker::{InFlightJob, Stage};
use super::worker_set::WorkerSet;

/// Attributes a crash to `entry` only if it is the sole running job and has certainly started.
pub(super) fn attribute_crash(
    error: &JobError,
    entry: &InFlightJob,
    running: usize,
) -> AttemptResult {
    match running == 1 && entry.start_by.is_none() {
        true => AttemptResult::Crashed(error.clone()),
        false => AttemptResult::Suspected { error: error.clone(), suspect_count: running },
    }
}

/// Cancels overdue jobs, and stops the workers that missed a boot, exit or job deadline.
pub(super) fn enforce_deadlines(workers: &mut WorkerSet, now: Moment) {
    let is_overdue = |entry: &InFlightJob| entry.deadline.is_some_and(|deadline| deadline <= now);
    let mut overdue_ids = Vec::new();
    for (&id, worker) in &mut workers.by_id {
        match worker.stage {
            Stage::Booting if worker.boot_deadline <= now => overdue_ids.push(id),
            Stage::Closed(deadline) if deadline <= now => overdue_ids.push(id),
            _ if worker.paused_at.is_some() => {}
            Stage::Serving | Stage::Retiring if worker.slots.is_some() => {
                let overdue = worker.in_flight.iter_mut().filter(|entry| is_overdue(entry));
                for entry in overdue.filter(|entry| entry.is_timeout_active(worker.blocked_by)) {
                    if entry.is_stopping {
                        overdue_ids.push(id);
                        break;
                    }
                    (entry.is_stopping, entry.deadline) = (true, Some(now + KILL_TIMEOUT));
                    workers.actions.push(Action::Cancel { worker: id, seq: entry.seq });
                }
            }
            Stage::Serving | Stage::Retiring => {
                if let Some(entry) = worker.in_flight.front_mut().filter(|entry| is_overdue(entry))
                {
                    entry.is_stopping = true;
                    overdue_ids.push(id);
                }
            }
            _ => {}
        }
    }
    for id in overdue_ids {
        let worker = &workers.by_id[&id];
        if worker.stage == Stage::Booting {
            let timeout = Span(worker.boot_deadline.duration_since(worker.spawned_at));
            let message = format!(
                "the worker did not write its `ready` line to descriptor 4 within `boot_timeout` ({timeout})"
            );
            workers.record_failure(id, message, now);
        }
        let message = "its worker was stopped to end another job";
        stop_worker(workers, id, KILL_TIMEOUT, |_, _| build_interruption("neighbour", message));
    }
}

/// Terminates worker `id`. `attribute` receives each job that may be running and the count of such
/// jobs, and returns that job's `fallback_result`.
pub(super) fn stop_worker(
    workers: &mut WorkerSet,
    id: WorkerId,
    kill_timeout: Duration,
    attribute: impl Fn(&InFlightJob, usize) -> AttemptResult,
) {
    let Some(worker) = workers.by_id.get_mut(&id) else { return };
    workers.actions.push(Action::Stop { worker: id, kill_timeout });
    if std::mem::replace(&mut worker.stage, Stage::Stopping) == Stage::Stopping {
        return;
    }
    let running_count = worker.list_running_jobs().len();
    for entry in worker.in_flight.iter_mut().take(running_count) {
        entry.fallback_result = Some(Box::new(match entry.is_stopping {
            true => entry.build_stop_result(&worker.handlers),
            false => attribute(entry, running_count),
        }));
    }
}
