//! The pool's handlers for workers' protocol messages, output and exits.

use std::{rc::Rc, sync::Arc, time::Duration};

use shiftboss_shared::model::{
    AttemptResult, Job, JobError, JobTransition, Limit, Moment, Settlement, Tail,
};
use shiftboss_shared::protocol::{Ready, Seq, SlotGroup, Slots, VERSION};

use super::Pool;
use super::attempts::{build_interruption, is_stop_signal};
use super::handler_registry::{HandlerRegistry, apply_overrides};
use super::termination::{attribute_crash, stop_worker};
use super::types::{CanaryStatus, KILL_TIMEOUT, Notice, WorkerId, WorkerResponse};
use super::worker::{InFlightJob, MIN_STABLE_UPTIME, Stage};

/// The retry delay after a protocol error that no job caused. It lets other jobs run first.
const PROTOCOL_ERROR_DELAY: Duration = Duration::from_secs(1);

impl Pool {
    pub(crate) fn handle_ready(
        &mut self,
        id: WorkerId,
        ready: &Ready,
        slot_groups: &[SlotGroup],
        now: Moment,
    ) {
        let workers = &mut self.workers;
        let Some(worker) = workers.by_id.get_mut(&id) else { return };
        let canary = workers.canary.as_ref().filter(|_| worker.is_canary);
        let settings = canary.map_or(&workers.settings, |(settings, _)| settings);
        let handlers = ready.handlers.as_ref().map_or_default(|map| apply_overrides(settings, map));
        let mut limits = handlers.values().filter_map(|handler| handler.limit.as_ref());
        let violation = if worker.stage != Stage::Booting {
            Some("sent `ready` twice".into())
        } else if ready.protocol != VERSION {
            Some(format!("uses protocol {}, but this shiftboss uses {VERSION}", ready.protocol))
        } else if ready.slots.is_none() && settings.concurrency.is_some_and(|max| max.get() > 1) {
            Some("announces no `slots`, so `concurrency` cannot apply; add workers instead".into())
        } else if let Some(name) =
            limits.find(|name| ***name != *Limit::NONE && !settings.limits.contains(name))
        {
            let hint = format!("add a [limits.{name}] section");
            Some(format!("names the limit {name}, which is not defined; {hint}"))
        } else {
            None
        };
        if let Some(violation) = violation {
            return self.handle_protocol_error(id, violation, now);
        }
        worker.stage = Stage::Serving;
        worker.handlers = Rc::new(HandlerRegistry::new(settings, ready.handlers.as_ref()));
        worker.set_slots(ready.slots, slot_groups);
        // On a shared clock, `ready.clock` is between `spawned_at` and `now`, within 1 ms.
        let clock_range = worker.spawned_at.0 as f64 - 1e3..now.0 as f64 + 1e3;
        worker.can_pipeline =
            worker.slots.is_none() && ready.clock.is_some_and(|clock| clock_range.contains(&clock));
        worker.unattributed_output = Tail::default();
        // The first worker gets no `idle_grace`: it may have been spawned only to list handlers.
        worker.idle_since = if workers.boot_time.is_none() { Moment(0) } else { now };
        workers.boot_time = Some(now.duration_since(worker.spawned_at));

        if let Some((_, status)) = workers.canary.as_mut().filter(|_| worker.is_canary) {
            *status = CanaryStatus::Passed(handlers);
            return;
        }
        workers.failure_streak.take_if(|streak| streak.is_boot_failure);
        if workers.handlers.replace(Rc::clone(&worker.handlers)).is_none() {
            workers.emit_notice(Notice::HandlersAnnounced(handlers));
        }
    }

    /// Applies a `slots` line. The worker skips the jobs that were pipelined behind its current one.
    pub(crate) fn update_slots(&mut self, id: WorkerId, slots: &Slots, now: Moment) {
        let Some(worker) = self.workers.by_id.get_mut(&id) else { return };
        if worker.stage == Stage::Booting {
            return self.handle_protocol_error(id, "sent `slots` before `ready`".into(), now);
        } else if worker.stage == Stage::Stopping {
            return;
        }
        let pipelined =
            worker.in_flight.iter_mut().skip(1).filter(|entry| entry.start_by.is_some());
        let revoked = Vec::from_iter(pipelined.filter_map(|entry| entry.job.take()));
        worker.revoked_count += revoked.len();
        worker.set_slots(slots.slots, &slots.slot_groups);
        worker.can_pipeline = false;
        let is_blocking = |job: &Job| worker.is_blocking(&job.handler);
        let blocking =
            worker.in_flight.iter().find(|entry| entry.job.as_deref().is_some_and(is_blocking));
        match (worker.blocked_by, blocking) {
            (Some((seq, _)), None) => worker.clear_block(seq, now),
            (None, Some(entry)) => worker.blocked_by = Some((entry.seq, now)),
            _ => {}
        }
        worker.is_isolated |= worker.get_isolation_limit().is_some();
        self.buffer.requeue_jobs(revoked, now);
    }

    /// Applies a `retire` line: the worker finishes its jobs, receives no more, and is replaced.
    pub(crate) fn retire_worker(&mut self, id: WorkerId) {
        let worker = self.workers.by_id.get_mut(&id);
        if let Some(worker) = worker.filter(|worker| worker.stage == Stage::Serving) {
            worker.stage = Stage::Retiring;
        }
    }

    pub(crate) fn handle_response(
        &mut self,
        id: WorkerId,
        seq: Seq,
        response: WorkerResponse,
        now: Moment,
    ) {
        use WorkerResponse::{Ended, Log, Output, Progress, Skip};

        let Some(worker) = self.workers.by_id.get_mut(&id) else { return };
        let running_index = worker.list_running_jobs().position(|entry| entry.seq == seq);
        let entry = match running_index {
            Some(index) => Some(&mut worker.in_flight[index]),
            None => worker.aborted.iter_mut().find(|entry| entry.seq == seq),
        };
        match (response, entry, running_index) {
            (Log(line), Some(entry), _) => {
                let tail = &mut entry.output.get_or_insert_default().printed;
                tail.push_bytes(line.as_bytes());
                tail.push_bytes(b"\n");
            }
            (Output(text), Some(entry), _) => {
                entry.output.get_or_insert_default().captured = Some(text)
            }
            (Progress(data), Some(InFlightJob { job: Some(job), .. }), _) => {
                let (job, transition) = (Arc::clone(job), JobTransition::Progress(data));
                self.workers.emit_settlement(Settlement { job, attempt: None, transition });
            }
            // A thread that the handler started can send these after its job has ended.
            (Log(_) | Output(_) | Progress(_), ..) => {}
            (Skip, Some(InFlightJob { start_by: None, .. }), _) => {
                self.handle_protocol_error(id, "skipped a job that had no `start_by`".into(), now);
            }
            (Ended(..), Some(InFlightJob { job: None, .. }), _) => {
                self.handle_protocol_error(id, "ran a job after its `start_by`".into(), now);
            }
            (Skip, _, Some(index)) => {
                self.buffer.requeue_jobs(Vec::from_iter(worker.remove_job(index, now).job), now);
            }
            (Ended(result, output), _, Some(index)) => {
                let mut entry = worker.remove_job(index, now);
                let handlers = Rc::clone(&worker.handlers);
                self.demand.throughput.record_job(entry.started_at, now, entry.bytes);
                self.workers.failure_streak.take_if(|streak| !streak.is_boot_failure);
                self.workers.has_job_result = true;
                if output.is_some() {
                    entry.output.get_or_insert_default().captured = output;
                }
                let is_completed =
                    matches!(result, AttemptResult::Done { .. }) && !entry.is_stopping;
                if worker.stage == Stage::Stopping && !is_completed {
                    return worker.aborted.push(entry);
                }
                let result =
                    if entry.is_stopping { entry.build_stop_result(&handlers) } else { result };
                self.settler.settle_attempt(&mut self.workers, entry, &handlers, result, now);
            }
            _ => {
                let violation = format!("answered `seq` {seq}, which it is not running");
                self.handle_protocol_error(id, violation, now);
            }
        }
    }

    /// Records `bytes` that worker `id` wrote to stdout or stderr.
    pub(crate) fn record_output(&mut self, id: WorkerId, bytes: &[u8], now: Moment) {
        let Some(worker) = self.workers.by_id.get_mut(&id) else { return };
        if worker.stage != Stage::Booting {
            worker.printed_at = Some(now);
        }
        let has_one_job = worker.count_jobs() == 1;
        match worker.aborted.first_mut().or(worker.in_flight.front_mut()).filter(|_| has_one_job) {
            Some(entry) => entry.output.get_or_insert_default().printed.push_bytes(bytes),
            None => worker.unattributed_output.push_bytes(bytes),
        }
    }

    pub(crate) fn record_unsent_bytes(&mut self, id: WorkerId, bytes: usize) {
        self.workers.by_id.entry(id).and_modify(|worker| worker.unsent_bytes = bytes);
    }

    /// Records that the responses of worker `id` are no longer read.
    pub(crate) fn handle_read_pause(&mut self, id: WorkerId, now: Moment) {
        self.workers.by_id.entry(id).and_modify(|worker| worker.paused_at = Some(now));
    }

    /// The responses of worker `id` must be read before the next [`Pool::run_step`].
    pub(crate) fn handle_read_resume(&mut self, id: WorkerId, now: Moment) {
        self.workers.by_id.entry(id).and_modify(|worker| worker.clear_pause(now));
    }

    /// `bytes` includes the memory of the worker's subprocesses.
    pub(crate) fn record_worker_memory(&mut self, id: WorkerId, bytes: u64) {
        self.workers.by_id.entry(id).and_modify(|worker| worker.memory = bytes);
    }

    pub(crate) fn handle_spawn_failure(&mut self, id: WorkerId, message: String, now: Moment) {
        self.workers.record_failure(id, message, now);
        self.workers.by_id.remove(&id);
    }

    /// Stops worker `id`. `violation` completes a sentence that starts with "the worker".
    pub(crate) fn handle_protocol_error(&mut self, id: WorkerId, violation: String, now: Moment) {
        if self.workers.by_id.get(&id).is_none_or(|worker| worker.stage == Stage::Stopping) {
            return;
        }
        let error = JobError::new("protocol", format!("the worker {violation}"));
        // The error is attributed to a job only if the program has sent a valid result before.
        let has_job_result = self.workers.has_job_result;
        self.workers.record_failure(id, error.message.clone(), now);
        stop_worker(&mut self.workers, id, KILL_TIMEOUT, |entry, count| match has_job_result {
            true => attribute_crash(&error, entry, count),
            false => {
                AttemptResult::Interrupted { error: error.clone(), delay: PROTOCOL_ERROR_DELAY }
            }
        });
    }

    /// Handles the exit of worker `id`. All of its messages and output must be reported first.
    /// `unread` is a job message of which the worker read no byte.
    pub(crate) fn handle_exit(
        &mut self,
        id: WorkerId,
        error: JobError,
        unread: Option<Seq>,
        now: Moment,
    ) {
        let Some(worker) = self.workers.by_id.get_mut(&id) else { return };
        if let Some(index) = worker.in_flight.iter().position(|entry| Some(entry.seq) == unread) {
            let unstarted = worker.in_flight.drain(index..).filter_map(|entry| entry.job);
            self.buffer.requeue_jobs(unstarted.collect(), now);
            worker.revoked_count =
                worker.in_flight.iter().filter(|entry| entry.job.is_none()).count();
        }
        let (stage, is_idle) = (worker.stage, worker.count_jobs() == 0);
        let is_new =
            !worker.has_responded && now.duration_since(worker.spawned_at) < MIN_STABLE_UPTIME;
        let was_serving = matches!(stage, Stage::Serving | Stage::Retiring);
        self.restart_count += usize::from(matches!(stage, Stage::Booting | Stage::Serving));
        if stage == Stage::Booting {
            self.workers.record_failure(id, format!("{} before it was ready", error.message), now);
        } else if was_serving && is_idle && is_new {
            self.workers.record_failure(id, format!("{} before it ran a job", error.message), now);
        }
        // After a crash a timeout would delay the retry. After a stop it lets subprocesses clean up.
        let timeout =
            if was_serving && !is_stop_signal(&error) { Duration::ZERO } else { KILL_TIMEOUT };
        let attribute = |entry: &InFlightJob, count| attribute_crash(&error, entry, count);
        stop_worker(&mut self.workers, id, timeout, attribute);
    }

    /// Removes worker `id` and settles its jobs, after its whole process tree has exited.
    pub(crate) fn remove_worker(&mut self, id: WorkerId, now: Moment) {
        let Some(mut worker) = self.workers.by_id.remove(&id) else { return };
        let running_count = worker.list_running_jobs().len();
        let pipelined = worker.in_flight.drain(running_count..).filter_map(|entry| entry.job);
        self.buffer.requeue_jobs(pipelined.collect(), now);
        let mut last_output = worker.unattributed_output.take_text();
        for mut entry in worker.aborted.into_iter().chain(worker.in_flight) {
            // The worker's last output is the best available diagnostic.
            if entry.output.is_none() {
                entry.output.get_or_insert_default().captured = last_output.take();
            }
            let result = match entry.fallback_result.take() {
                Some(result) => *result,
                // The job started after its worker entered `Stage::Stopping`.
                None => build_interruption("neighbour", "it received another job's stop signal"),
            };
            self.settler.settle_attempt(&mut self.workers, entry, &worker.handlers, result, now);
        }
    }
}
