//! Passes worker output to the pools, and pool actions to the worker processes.

use shiftboss_shared::{model::Moment, protocol};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::event_loop::Runtime;
use crate::log::Console;
use crate::pool::{Action, WorkerId};
use crate::process::wire::{self, WorkerMessage};
use crate::process::{self, ChildEvent, WorkerKey};
use crate::state::{ManagedPool, SupervisorState};

impl Runtime {
    /// Reads every pipe, reaps children and handles signals. Returns whether output may remain.
    pub(super) fn read_workers(&mut self, now: Moment) -> bool {
        let result = self
            .children
            .poll_events(now, build_event_handler(&mut self.state, &self.console, now));
        for signal in result.signals {
            match signal {
                SIGTERM | SIGINT | SIGQUIT => self.state.handle_stop_signal(signal == SIGQUIT, now),
                SIGHUP => self.state.reload.is_requested = true,
                _ => {}
            }
        }
        result.has_more
    }

    /// Applies backpressure to the workers' responses. Returns whether a paused worker was resumed.
    pub(super) fn update_read_limits(&mut self, now: Moment) -> bool {
        let limits = self.state.get_read_limits();
        let on_event = build_event_handler(&mut self.state, &self.console, now);
        self.children.set_read_limits(limits, now, on_event)
    }

    /// Reads a killed worker's remaining output and removes it. Returns false if it is not reaped yet.
    pub(super) fn remove_worker(&mut self, key: WorkerKey, now: Moment) -> bool {
        let Some(managed) = self.state.pools.get_mut(&key.pool) else { return false };
        self.children.remove_worker(key, |event| {
            handle_child_event(managed, key.worker, event, &self.console, now)
        })
    }

    /// `actions` is empty between iterations, and is reused for its capacity.
    pub(super) fn execute_pool_actions(&mut self, actions: &mut Vec<Action>, now: Moment) {
        // A failed spawn produces further actions.
        while let Some(pool_id) = self.state.poll_pool_actions(actions) {
            actions.drain(..).for_each(|action| self.execute_pool_action(pool_id, action, now));
        }
        self.children.flush_inputs(build_event_handler(&mut self.state, &self.console, now));
    }

    fn execute_pool_action(&mut self, pool_id: u32, action: Action, now: Moment) {
        let children = &mut self.children;
        let to_key = |worker| WorkerKey { pool: pool_id, worker };
        match action {
            Action::Send { worker, seq, job, start_by } => {
                let watched_seq = start_by.is_none().then_some(seq);
                children.write_message(to_key(worker), watched_seq, |buffer| {
                    protocol::write_job(buffer, seq, &job, start_by)
                });
            }
            Action::Settle(settlement) => self.state.handle_settlement(settlement, now),
            Action::Cancel { worker, seq } => {
                let serialize = |buffer: &mut _| protocol::write_cancel(buffer, seq);
                children.write_message(to_key(worker), None, serialize);
            }
            Action::Close(worker) => children.close_input(to_key(worker)),
            Action::Stop { worker, kill_timeout } => {
                children.stop_worker(to_key(worker), kill_timeout)
            }
            Action::Spawn { worker, is_canary } => {
                // Flushed first, so that the fork does not delay jobs that are already assigned.
                children.flush_inputs(build_event_handler(&mut self.state, &self.console, now));
                let Some(managed) = self.state.pools.get_mut(&pool_id) else { return };
                let plan =
                    managed.next_plan.as_ref().filter(|_| is_canary).unwrap_or(&managed.plan);
                if let Err(error) = children.spawn_worker(to_key(worker), &plan.launch) {
                    let message = plan.launch.describe_spawn_error(&error);
                    // A program that is missing at the first spawn is a config error, not transient.
                    let is_first = !is_canary && worker == WorkerId(1);
                    if is_first && process::is_program_unavailable(&error) {
                        self.state.shutdown.fatal_error = Some(message.clone());
                    }
                    managed.pool.handle_spawn_failure(worker, message, now);
                }
            }
            Action::Notify(notice) => self.state.handle_notice(pool_id, notice, now),
        }
    }
}

fn build_event_handler(
    state: &mut SupervisorState,
    console: &Console,
    now: Moment,
) -> impl FnMut(WorkerKey, ChildEvent) {
    move |key, event| {
        if let Some(managed) = state.pools.get_mut(&key.pool) {
            handle_child_event(managed, key.worker, event, console, now);
        }
    }
}

fn handle_child_event(
    ManagedPool { pool, plan, .. }: &mut ManagedPool,
    worker: WorkerId,
    event: ChildEvent,
    console: &Console,
    now: Moment,
) {
    let mut handle_message = |message| match message {
        Ok(WorkerMessage::Response(seq, response)) => {
            pool.handle_response(worker, seq, response, now)
        }
        Ok(WorkerMessage::Ready(ready, slots)) => {
            pool.handle_ready(worker, &ready, &slots.slot_groups, Moment::now())
        }
        Ok(WorkerMessage::Slots(slots)) => pool.update_slots(worker, &slots, now),
        Ok(WorkerMessage::Retire) => pool.retire_worker(worker),
        Ok(WorkerMessage::WorkerLog(text)) => {
            let pool = &*plan.launch.pool;
            for line in text.lines().filter(|_| console.check_capacity()) {
                tracing::warn!(pool, "[{pool}] {line}");
            }
        }
        Ok(WorkerMessage::Empty) => {}
        Err(violation) => pool.handle_protocol_error(worker, violation, now),
    };
    match event {
        ChildEvent::Line(line) => handle_message(wire::parse_line(line)),
        ChildEvent::OversizedLine(prefix) => handle_message(wire::parse_oversized_line(prefix)),
        ChildEvent::Output(bytes) => pool.record_output(worker, bytes, now),
        ChildEvent::OutputLine(pid, line) if console.check_capacity() => {
            let (pool, line) = (&*plan.launch.pool, String::from_utf8_lossy(line));
            tracing::info!(pool, pid = pid.as_raw(), "[{pool} {pid}] {}", line.trim_end());
        }
        ChildEvent::OutputLine(..) => {}
        ChildEvent::UnsentBytes(bytes) => pool.record_unsent_bytes(worker, bytes),
        ChildEvent::ReadPaused => pool.handle_read_pause(worker, now),
        ChildEvent::ReadResumed => pool.handle_read_resume(worker, now),
        ChildEvent::Exited { exit, unread } => {
            pool.handle_exit(worker, exit.to_job_error("worker"), unread, now);
        }
    }
}
