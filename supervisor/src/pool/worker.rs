//! The state of one worker and of the jobs that were sent to it.

use std::collections::{HashMap, VecDeque};
use std::{num::NonZeroUsize, rc::Rc, sync::Arc, time::Duration};

use shiftboss_shared::model::{
    AttemptResult, Job, JobError, Moment, Name, OnDisconnect, Span, Tail,
};
use shiftboss_shared::protocol::{Seq, SlotGroup};

use super::{handler_registry::HandlerRegistry, types::PoolSettings};

/// A worker that fails before this uptime is assumed to have failed at startup.
pub(super) const MIN_STABLE_UPTIME: Duration = Duration::from_secs(10);
/// A worker with more unread input receives no job, so that it cannot exhaust its pool's budget.
const MAX_UNSENT_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Booting,
    Serving,
    /// The worker accepts no more jobs. Its input is closed when it has none.
    Retiring,
    /// The worker's input is closed. It is stopped unless it exits by this deadline.
    Closed(Moment),
    /// The process tree is being terminated. Jobs are settled only after all of it has exited.
    Stopping,
}

/// Handlers that may use only some of a worker's slots, such as the synchronous handlers of an
/// asynchronous worker.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Group {
    index: usize,
    pub(super) slot_count: usize,
    is_blocking: bool,
}

#[derive(Default)]
pub(super) struct Worker {
    pub(super) stage: Stage,
    pub(super) generation: u32,
    /// A canary receives no job until its generation is accepted.
    pub(super) is_canary: bool,
    pub(super) spawned_at: Moment,
    pub(super) boot_deadline: Moment,
    pub(super) handlers: Rc<HandlerRegistry>,
    /// The maximum number of concurrent jobs, or `None` for a sequential worker.
    pub(super) slots: Option<usize>,
    /// The `concurrency` of the worker's own generation, which caps `slots`.
    pub(super) concurrency: Option<NonZeroUsize>,
    /// By handler.
    pub(super) slot_groups: HashMap<Name, Group>,
    /// The running job of a blocking slot group, and its start time.
    pub(super) blocked_by: Option<(Seq, Moment)>,
    /// An isolation worker runs only suspects, and does not count toward the pool's size.
    pub(super) is_isolated: bool,
    /// True if the worker shares the supervisor's clock, which `start_by` requires.
    pub(super) can_pipeline: bool,
    /// Jobs that were sent and have no result yet, oldest first.
    pub(super) in_flight: VecDeque<InFlightJob>,
    pub(super) in_flight_bytes: usize,
    /// The size of the buffer of messages that the worker has not read completely.
    pub(super) unsent_bytes: usize,
    /// Set while the supervisor does not read the worker's responses. Any job in `in_flight` may
    /// then have started or ended, so none is revoked and none times out.
    pub(super) paused_at: Option<Moment>,
    /// The number of `in_flight` entries that were revoked. The worker must `skip` each.
    pub(super) revoked_count: usize,
    /// Jobs that ended without completing during `Stage::Stopping`. Their processes may still run.
    pub(super) aborted: Vec<InFlightJob>,
    pub(super) idle_since: Moment,
    pub(super) has_responded: bool,
    /// Output that cannot be attributed to exactly one job.
    pub(super) unattributed_output: Tail,
    pub(super) printed_at: Option<Moment>,
    /// The number of further jobs after which the worker is recycled.
    pub(super) remaining_jobs: u64,
    pub(super) recycle_at: Option<Moment>,
    pub(super) memory: u64,
}

#[derive(Default)]
pub(super) struct InFlightJob {
    pub(super) seq: Seq,
    /// `None` after the job was revoked.
    pub(super) job: Option<Arc<Job>>,
    pub(super) bytes: usize,
    pub(super) start_by: Option<Moment>,
    pub(super) started_at: Moment,
    pub(super) deadline: Option<Moment>,
    /// Cancellation also moves `deadline` to the current time.
    pub(super) is_cancelled: bool,
    /// True after `deadline` has passed and a stop was requested.
    pub(super) is_stopping: bool,
    /// The attempt's result, unless its stopping worker completes it first.
    pub(super) fallback_result: Option<Box<AttemptResult>>,
    pub(super) output: Option<Box<JobOutput>>,
}

#[derive(Default)]
pub(super) struct JobOutput {
    pub(super) printed: Tail,
    /// Output that the worker captured and sent in a protocol message.
    pub(super) captured: Option<String>,
}

impl InFlightJob {
    pub(super) fn start_timeout(&mut self, handlers: &HandlerRegistry, now: Moment) {
        self.started_at = now;
        self.deadline = self.get_timeout(handlers).map(|timeout| now + timeout);
    }

    fn get_timeout(&self, handlers: &HandlerRegistry) -> Option<Duration> {
        let job = self.job.as_ref()?;
        job.resolve_settings(handlers.get_settings(&job.handler)).get_timeout()
    }

    /// Returns false while the different job `blocked_by` suspends this job's timeout.
    pub(super) fn is_timeout_active(&self, blocked_by: Option<(Seq, Moment)>) -> bool {
        self.is_cancelled || blocked_by.is_none_or(|(seq, _)| seq == self.seq)
    }

    /// Returns the result of a job that `is_stopping`.
    pub(super) fn build_stop_result(&self, handlers: &HandlerRegistry) -> AttemptResult {
        if self.is_cancelled {
            return AttemptResult::Cancelled;
        }
        let timeout = Span(self.get_timeout(handlers).unwrap_or_default());
        let message = format!("the job ran past its `timeout` of {timeout}");
        AttemptResult::TimedOut(JobError::new("timeout", message))
    }
}

impl Worker {
    pub(super) fn set_slots(&mut self, announced: Option<NonZeroUsize>, groups: &[SlotGroup]) {
        self.slots = announced.map(|slots| self.concurrency.unwrap_or(slots).min(slots).get());
        self.slot_groups.clear();
        for (index, SlotGroup { handlers, slots, blocking }) in groups.iter().enumerate() {
            let group = Group { index, slot_count: slots.get(), is_blocking: *blocking };
            self.slot_groups.extend(handlers.iter().map(|name| (name.clone(), group)));
        }
    }

    pub(super) fn is_blocking(&self, handler: &Name) -> bool {
        self.slot_groups.get(handler).is_some_and(|group| group.is_blocking)
    }

    /// Returns whether the worker counts toward the pool's size.
    pub(super) fn is_active(&self) -> bool {
        let is_regular = !self.is_canary && !self.is_isolated;
        is_regular && matches!(self.stage, Stage::Booting | Stage::Serving)
    }

    pub(super) fn is_accepting_jobs(&self) -> bool {
        self.is_active() && self.stage == Stage::Serving
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.in_flight.is_empty() || !self.aborted.is_empty()
    }

    /// Returns whether the worker is idle, or started its newest job less than `window` ago.
    pub(super) fn is_responsive(&self, now: Moment, window: Duration) -> bool {
        let is_recent = |entry: &InFlightJob| now.duration_since(entry.started_at) < window;
        self.is_accepting_jobs()
            && self.revoked_count == 0
            && self.paused_at.is_none()
            && self.list_running_jobs().last().is_none_or(is_recent)
    }

    /// Returns whether all of the worker's jobs have `on_disconnect = "continue"`.
    pub(super) fn can_outlast_lease(&self) -> bool {
        let can_continue = |job: &Job| {
            self.handlers.get_settings(&job.handler).on_disconnect == Some(OnDisconnect::Continue)
        };
        self.stage != Stage::Stopping && self.list_jobs().all(can_continue)
    }

    pub(super) fn get_capacity(&self) -> usize {
        self.slots.unwrap_or(1)
    }

    pub(super) fn count_free_slots(&self) -> usize {
        let is_backlogged = self.unsent_bytes > MAX_UNSENT_BYTES;
        if !self.is_accepting_jobs() || self.blocked_by.is_some() || is_backlogged {
            return 0;
        }
        self.get_capacity().saturating_sub(self.in_flight.len()).min(self.remaining_jobs as usize)
    }

    /// Returns the free slots in the group of `handler`, or `usize::MAX` if it has no group.
    pub(super) fn count_free_group_slots(&self, handler: &Name) -> usize {
        let Some(group) = self.slot_groups.get(handler) else { return usize::MAX };
        let is_in_group = |job: &&Job| self.slot_groups.get(&job.handler) == Some(group);
        group.slot_count.saturating_sub(self.list_jobs().filter(is_in_group).count())
    }

    pub(super) fn count_jobs(&self) -> usize {
        self.in_flight.len() - self.revoked_count + self.aborted.len()
    }

    pub(super) fn count_pipelined_jobs(&self) -> usize {
        let running_count = self.list_running_jobs().filter(|entry| entry.job.is_some()).count();
        self.in_flight.len() - self.revoked_count - running_count
    }

    /// Returns the lowest concurrency limit among the worker's suspects.
    pub(super) fn get_isolation_limit(&self) -> Option<usize> {
        self.list_jobs().filter_map(|job| job.retry_state.get_isolation_limit()).min()
    }

    fn list_jobs(&self) -> impl Iterator<Item = &Job> {
        self.in_flight.iter().filter_map(|entry| entry.job.as_deref())
    }

    /// Yields the entries of `in_flight` that may be running. The remaining ones are pipelined.
    pub(super) fn list_running_jobs(&self) -> impl ExactSizeIterator<Item = &InFlightJob> {
        self.in_flight.iter().take(self.get_capacity())
    }

    pub(super) fn list_running_jobs_mut(&mut self) -> impl Iterator<Item = &mut InFlightJob> {
        let capacity = self.get_capacity();
        self.in_flight.iter_mut().take(capacity)
    }

    pub(super) fn list_deadlines(&self, settings: &PoolSettings) -> [Option<Moment>; 4] {
        let stage = match self.stage {
            Stage::Booting => Some(self.boot_deadline),
            Stage::Serving if !self.is_busy() => Some(self.idle_since + settings.idle_grace),
            Stage::Closed(deadline) => Some(deadline),
            _ => None,
        };
        let timed =
            self.list_running_jobs().filter(|entry| entry.is_timeout_active(self.blocked_by));
        let timeout = timed.filter_map(|entry| entry.deadline).min();
        let mut pipelined = self.in_flight.iter().skip(self.get_capacity());
        let start_by = pipelined.find(|entry| entry.job.is_some()).and_then(|entry| entry.start_by);
        let revoke_at = start_by.map(|start_by| Moment(start_by.0 + 1));
        [stage, timeout, revoke_at, self.recycle_at]
    }

    /// Removes `in_flight[index]` after its response. A sequential worker then starts its next job.
    pub(super) fn remove_job(&mut self, index: usize, now: Moment) -> InFlightJob {
        let entry = self.in_flight.remove(index).expect("`index` is within `in_flight`");
        self.clear_block(entry.seq, now);
        self.in_flight_bytes -= entry.bytes;
        self.revoked_count -= usize::from(entry.job.is_none());
        (self.idle_since, self.has_responded) = (now, true);
        if let Some(next) = self.in_flight.front_mut().filter(|_| self.slots.is_none()) {
            next.start_timeout(&self.handlers, now);
        }
        entry
    }

    /// Clears `paused_at`, and extends the jobs' deadlines by the duration of the pause.
    pub(super) fn clear_pause(&mut self, now: Moment) {
        let Some(paused_at) = self.paused_at.take() else { return };
        for entry in &mut self.in_flight {
            if entry.is_stopping || !entry.is_cancelled {
                let duration = now.duration_since(paused_at.max(entry.started_at));
                entry.deadline = entry.deadline.map(|deadline| deadline + duration);
            }
        }
    }

    /// Clears `blocked_by` if it is job `seq`, and extends the other jobs' deadlines by the time
    /// for which they were blocked.
    pub(super) fn clear_block(&mut self, seq: Seq, now: Moment) {
        let Some((_, since)) = self.blocked_by.take_if(|block| block.0 == seq) else { return };
        for entry in &mut self.in_flight {
            if entry.seq != seq && !entry.is_stopping && !entry.is_cancelled {
                entry.deadline =
                    entry.deadline.map(|deadline| deadline + now.duration_since(since));
            }
        }
    }
}
