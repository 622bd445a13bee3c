//! The set of worker processes: polling, writing, stopping and reaping.
//!
//! All pipes and the signal socket share one epoll set, so one call to [`Children::poll_events`]
//! reads everything that was written before it, except by the workers that it reports as paused.
//! Revoking pipelined jobs depends on that.

use std::{
    collections::HashMap, io, os::unix::net::UnixStream, sync::mpsc::Sender, time::Duration,
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::prctl;
use nix::unistd::{Pid, getpid, getsid};
use shiftboss_shared::model::Moment;
use shiftboss_shared::protocol::{Seq, write_line};
use shiftboss_shared::read_readiness::ReadReadiness;
use shiftboss_shared::store::RunLock;
use shiftboss_worker::child::{ReapResult, reap_child};
use shiftboss_worker::tree::{ProcessSnapshot, ProcessTreeSelector, terminate_tree};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

use super::child::{self, Child};
use super::keeper::Keeper;
use super::read_limiter::{ReadLimiter, ReadLimits};
use super::spawn::{LaunchSpec, Spawner};
use super::tree_killer;
use super::types::{ChildEvent, WorkerKey};

const SIGNALS_TOKEN: u64 = u64::MAX;
/// The time from SIGTERM to SIGKILL for processes that remain after a launcher outlived its worker.
const LAUNCHER_KILL_TIMEOUT: Duration = Duration::from_secs(2);

/// The signals that the supervisor handles. The signal handlers only queue them.
pub(crate) struct Signals(SignalDelivery<UnixStream, SignalOnly>);

impl Signals {
    pub(crate) fn install_handlers() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        let signals = [SIGCHLD, SIGTERM, SIGINT, SIGQUIT, SIGHUP];
        let delivery = SignalDelivery::with_pipe(reader, writer, SignalOnly, signals)?;
        // The inherited signal mask may block some of them.
        nix::sys::signal::SigSet::empty().thread_set_mask()?;
        Ok(Self(delivery))
    }
}

#[derive(Debug, Default)]
pub(crate) struct PollResult {
    pub(crate) signals: Vec<i32>,
    /// True if a pipe may hold more data, for which no new notification will arrive.
    pub(crate) has_more: bool,
}

pub(crate) struct Children {
    epoll: Epoll,
    readable: ReadReadiness,
    events: Vec<EpollEvent>,
    buffer: Vec<u8>,
    signals: Signals,
    children: HashMap<WorkerKey, Child>,
    /// Workers that have queued, unwritten lines.
    unflushed: Vec<WorkerKey>,
    read_limiter: ReadLimiter,
    spawner: Spawner,
    keeper: Keeper,
    tree_killer: Sender<tree_killer::Request>,
}

impl Children {
    /// `on_terminated` is called on another thread after a stopped worker's tree has exited.
    pub(crate) fn new(
        signals: Signals,
        lock: &RunLock,
        on_terminated: impl Fn(WorkerKey) + Send + 'static,
    ) -> io::Result<Self> {
        prctl::set_child_subreaper(true)?;
        let spawner = Spawner::new(lock)?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(signals.0.get_read(), EpollEvent::new(EpollFlags::EPOLLIN, SIGNALS_TOKEN))?;
        Ok(Self {
            readable: ReadReadiness::new(&epoll.0)?,
            epoll,
            events: Vec::new(),
            buffer: vec![0; child::READ_BUFFER_BYTES],
            signals,
            children: HashMap::new(),
            unflushed: Vec::new(),
            read_limiter: ReadLimiter::default(),
            spawner,
            keeper: Keeper::start_process(lock)?,
            tree_killer: tree_killer::start_thread(on_terminated)?,
        })
    }

    pub(crate) async fn wait_for_events(&self) {
        // This fails only during runtime shutdown.
        let _ = self.readable.wait_for_data().await;
    }

    /// Applies `limits` to the next poll. Returns whether that resumed a paused worker.
    pub(crate) fn set_read_limits(
        &mut self,
        limits: ReadLimits,
        now: Moment,
        mut on_event: impl FnMut(WorkerKey, ChildEvent),
    ) -> bool {
        let lines = self.children.iter().map(|(key, child)| (*key, child.count_partial_bytes()));
        self.read_limiter.update_usage(limits, lines, now);
        let mut has_resumed = false;
        for (&key, child) in self.children.iter_mut().filter(|(_, child)| child.is_paused) {
            if self.read_limiter.try_admit_read(key, child.count_partial_bytes(), now) {
                child.set_paused(false, &self.epoll, &mut |event| on_event(key, event));
                has_resumed |= !child.is_paused;
            }
        }
        has_resumed
    }

    pub(crate) fn poll_events(
        &mut self,
        now: Moment,
        mut on_event: impl FnMut(WorkerKey, ChildEvent),
    ) -> PollResult {
        let mut result = PollResult::default();
        self.events.resize(4 * self.children.len() + 1, EpollEvent::empty());
        // With a zero timeout, `wait` cannot be interrupted, and fails only on invalid arguments.
        let count = self.epoll.wait(&mut self.events, EpollTimeout::ZERO).unwrap_or(0);
        for event in &self.events[..count] {
            let key = WorkerKey::from_bits(event.data());
            if event.data() == SIGNALS_TOKEN {
                result.signals.extend(self.signals.0.pending());
            } else if let Some(child) = self.children.get_mut(&key) {
                let on_event = &mut |event: ChildEvent| on_event(key, event);
                if child.can_pause(event.data())
                    && !self.read_limiter.try_admit_read(key, child.count_partial_bytes(), now)
                {
                    child.set_paused(true, &self.epoll, on_event);
                    continue;
                }
                result.has_more |=
                    child.handle_ready_pipe(event.data(), &self.epoll, &mut self.buffer, on_event);
            }
        }
        if result.signals.contains(&SIGCHLD) {
            self.reap_children(&mut on_event);
        }
        result
    }

    /// Reaps all exited children, including adopted orphans. No other code may wait for children.
    fn reap_children(&mut self, on_event: &mut impl FnMut(WorkerKey, ChildEvent)) {
        while let ReapResult::Child(pid, exit) = reap_child() {
            let worker =
                self.children.iter_mut().find(|(_, child)| child.pid == pid && !child.is_reaped);
            if let Some((&key, child)) = worker {
                if child.is_exit_reported {
                    // An earlier `remove_worker` may have failed because the launcher was unreaped.
                    let selector = self.spawner.build_selector(key, pid);
                    let _ = self.tree_killer.send((key, selector, LAUNCHER_KILL_TIMEOUT));
                }
                child.is_reaped = true;
                let on_event = &mut |event: ChildEvent| on_event(key, event);
                child.report_exit(exit, &self.epoll, &mut self.buffer, on_event);
            } else if pid == self.keeper.pid {
                let workers = self.children.iter().map(|(key, child)| (*key, child.pid));
                self.keeper.restart_process(workers);
            }
        }
    }

    pub(crate) fn spawn_worker(&mut self, key: WorkerKey, launch: &LaunchSpec) -> io::Result<()> {
        let spawned = self.spawner.spawn_child(key, launch, &self.keeper);
        let spawned = spawned.inspect_err(|_| self.keeper.unregister_worker(key))?;
        let child = self.children.entry(key).insert_entry(spawned).into_mut();
        if let Err(error) = child.register_pipes(&self.epoll) {
            // The worker is unusable without its pipes. Its exit is reported as a boot failure.
            tracing::error!("cannot watch a worker's pipes: {error}");
            self.stop_worker(key, Duration::ZERO);
        }
        if let Some(setup) = self.spawner.build_setup(launch) {
            self.write_message(key, None, |line| write_line(line, &setup));
        }
        Ok(())
    }

    /// Queues the bytes that `serialize` appends. If the worker exits without reading any of them,
    /// `ChildEvent::Exited` reports `tracked` as `unread`.
    pub(crate) fn write_message(
        &mut self,
        key: WorkerKey,
        tracked: Option<Seq>,
        serialize: impl FnOnce(&mut Vec<u8>),
    ) {
        if let Some(child) = self.children.get_mut(&key) {
            child.queue_line(tracked, serialize);
            if self.unflushed.last() != Some(&key) {
                self.unflushed.push(key);
            }
        }
    }

    pub(crate) fn flush_inputs(&mut self, mut on_event: impl FnMut(WorkerKey, ChildEvent)) {
        for key in self.unflushed.drain(..) {
            if let Some(child) = self.children.get_mut(&key) {
                child.flush_input(&self.epoll, &mut |event| on_event(key, event));
            }
        }
    }

    pub(crate) fn close_input(&mut self, key: WorkerKey) {
        if let Some(child) = self.children.get_mut(&key) {
            child.close_input(&self.epoll);
        }
    }

    pub(crate) fn stop_worker(&mut self, key: WorkerKey, kill_timeout: Duration) {
        if let Some(child) = self.children.get(&key) {
            let selector = self.spawner.build_selector(key, child.pid);
            let _ = self.tree_killer.send((key, selector, kill_timeout));
        }
    }

    /// Removes a terminated worker. Returns false if it is not reaped yet, in which case it is
    /// stopped again after reaping.
    pub(crate) fn remove_worker(
        &mut self,
        key: WorkerKey,
        mut on_event: impl FnMut(ChildEvent),
    ) -> bool {
        if !self.children.get(&key).is_some_and(|child| child.is_reaped) {
            return false;
        }
        if let Some(child) = self.children.remove(&key) {
            child.drain_output(&self.epoll, &mut self.buffer, &mut on_event);
        }
        self.keeper.unregister_worker(key);
        true
    }

    pub(crate) fn list_pids(&self) -> impl Iterator<Item = (WorkerKey, Pid)> {
        let unreaped = self.children.iter().filter(|(_, child)| !child.is_reaped);
        unreaped.map(|(key, child)| (*key, child.pid))
    }

    pub(crate) fn list_selectors(&self) -> Vec<(WorkerKey, ProcessTreeSelector)> {
        self.list_pids().map(|(key, pid)| (key, self.spawner.build_selector(key, pid))).collect()
    }

    /// Kills the keeper and all remaining descendants, including orphans of no known worker.
    /// Children in the supervisor's own session are skipped: they were inherited through `exec`.
    pub(crate) fn terminate_all_children(self) {
        self.keeper.kill_process();
        let snapshot = ProcessSnapshot::from_procfs();
        let descendants = snapshot.list_members(&ProcessTreeSelector::from_subreaper(getpid()));
        let children = descendants.iter().filter(|stat| stat.ppid == getpid().as_raw());
        let mut sessions = Vec::from_iter(children.map(|stat| Pid::from_raw(stat.session)));
        sessions.retain(|&session| session.as_raw() > 0 && Ok(session) != getsid(None));
        if !sessions.is_empty() {
            terminate_tree(ProcessTreeSelector { sessions, ..Default::default() }, Duration::ZERO);
        }
        while let ReapResult::Child(..) = reap_child() {}
    }
}
