//! Converts finished attempts into settlements.

use std::{collections::VecDeque, rc::Rc, sync::Arc, time::Duration};

use shiftboss_shared::model::{
    AttemptExecution, AttemptResult, Failure, Job, JobError, Moment, Settlement,
};

use super::{handler_registry::HandlerRegistry, worker::InFlightJob, worker_set::WorkerSet};

/// A signal sent to a process tree is delivered to one process at a time. This bounds the delay
/// between its delivery to a job and to the supervisor.
const MAX_SIGNAL_DELAY: Duration = Duration::from_millis(250);

/// An attempt that a stop signal ended. It counts as a failure, unless the supervisor starts to
/// shut down before `settle_at`.
pub(super) struct DeferredSettlement {
    pub(super) settle_at: Moment,
    job: Arc<Job>,
    handlers: Rc<HandlerRegistry>,
    result: AttemptResult,
    execution: AttemptExecution,
}

#[derive(Default)]
pub(super) struct AttemptSettler {
    pub(super) deferred: VecDeque<DeferredSettlement>,
    pub(super) is_shutting_down: bool,
}

impl AttemptSettler {
    /// Settles the attempt `entry`, all of whose processes have exited.
    pub(super) fn settle_attempt(
        &mut self,
        workers: &mut WorkerSet,
        entry: InFlightJob,
        handlers: &Rc<HandlerRegistry>,
        result: AttemptResult,
        now: Moment,
    ) {
        let output = entry
            .output
            .and_then(|mut output| output.captured.or_else(|| output.printed.take_text()));
        let execution = AttemptExecution { started: entry.started_at, finished: now, output };
        let Some(job) = entry.job else { return };
        match result {
            AttemptResult::Failed(Failure { error, .. })
                if error.kind == JobError::UNKNOWN_HANDLER =>
            {
                workers.emit_deferral(job, error);
            }
            AttemptResult::Failed(Failure { ref error, .. })
            | AttemptResult::Crashed(ref error)
                if is_stop_signal(error) =>
            {
                let (settle_at, handlers) = (now + MAX_SIGNAL_DELAY, Rc::clone(handlers));
                let deferred = DeferredSettlement { settle_at, job, handlers, result, execution };
                self.deferred.push_back(deferred);
            }
            result => settle_job(workers, job, handlers, result, execution),
        }
    }

    pub(super) fn settle_deferred_attempts(&mut self, workers: &mut WorkerSet, now: Moment) {
        while let Some(DeferredSettlement { job, handlers, mut result, execution, .. }) =
            self.deferred.pop_front_if(|entry| self.is_shutting_down || entry.settle_at <= now)
        {
            if self.is_shutting_down {
                let message = "the signal that stopped the supervisor also stopped the job";
                result = build_interruption("shutdown", message);
            }
            settle_job(workers, job, &handlers, result, execution);
        }
    }
}

fn settle_job(
    workers: &mut WorkerSet,
    job: Arc<Job>,
    handlers: &HandlerRegistry,
    result: AttemptResult,
    execution: AttemptExecution,
) {
    let settings = handlers.get_settings(&job.handler);
    let settlement =
        Settlement::from_attempt(job, settings, result, execution, || workers.rng.f64());
    workers.emit_settlement(settlement);
}

pub(super) fn build_interruption(kind: &str, message: &str) -> AttemptResult {
    AttemptResult::Interrupted { error: JobError::new(kind, message), delay: Duration::ZERO }
}

/// Also matches exit status 128 + N, which a shell returns if signal N killed its child.
pub(super) fn is_stop_signal(error: &JobError) -> bool {
    ["signal:SIGTERM", "signal:SIGINT", "exit:143", "exit:130"].contains(&&*error.kind)
}
