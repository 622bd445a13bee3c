//! Finds and terminates every process that a worker started.
//!
//! A process belongs to a worker's tree if it is in the worker's session, is an orphan with the
//! worker's name in its environment, or descends from a process that belongs.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::{Process, Stat, all_processes};
use shiftboss_shared::{model::Moment, protocol::WORKER_VARIABLE};

/// The host's processes at one point in time.
pub struct ProcessSnapshot {
    processes: Vec<(Stat, OnceCell<Option<String>>)>,
    children: HashMap<i32, Vec<usize>>,
}

/// Selects the processes of one tree.
#[derive(Debug, Clone, Default)]
pub struct ProcessTreeSelector {
    /// Selects every member of these sessions.
    pub sessions: Vec<Pid>,
    /// Selects every process whose worker name starts with this prefix.
    pub name_prefix: Option<String>,
    /// The process that adopts orphans. If `name_prefix` is set, only this process's children are
    /// checked for it. Otherwise, all of its children are selected.
    pub subreaper: Option<Pid>,
}

impl ProcessTreeSelector {
    /// Selects all descendants of `pid`.
    pub fn from_subreaper(pid: Pid) -> Self {
        Self { subreaper: Some(pid), ..Self::default() }
    }
}

impl ProcessSnapshot {
    pub fn from_procfs() -> Self {
        let stats =
            all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
        let processes: Vec<_> = stats.map(|stat| (stat, OnceCell::new())).collect();
        let mut children: HashMap<i32, Vec<usize>> = HashMap::new();
        for (index, (stat, _)) in processes.iter().enumerate() {
            children.entry(stat.ppid).or_default().push(index);
        }
        Self { processes, children }
    }

    pub fn list_members(&self, selector: &ProcessTreeSelector) -> Vec<&Stat> {
        self.find_members(selector, |_| false)
    }

    fn find_members(
        &self,
        selector: &ProcessTreeSelector,
        is_known: impl Fn(&Stat) -> bool,
    ) -> Vec<&Stat> {
        let is_root = |(stat, name): &(Stat, OnceCell<Option<String>>)| {
            let is_adopted = selector.subreaper.map(|subreaper| subreaper.as_raw() == stat.ppid);
            is_known(stat)
                || selector.sessions.contains(&Pid::from_raw(stat.session))
                || match &selector.name_prefix {
                    None => is_adopted == Some(true),
                    Some(_) if is_adopted == Some(false) => false,
                    Some(prefix) => (name.get_or_init(|| read_worker_name(stat.pid)).as_ref())
                        .is_some_and(|name| name.starts_with(prefix)),
                }
        };
        let mut pending: Vec<usize> =
            (0..self.processes.len()).filter(|&index| is_root(&self.processes[index])).collect();
        let mut visited = HashSet::new();
        while let Some(index) = pending.pop() {
            if visited.insert(index) {
                let pid = self.processes[index].0.pid;
                pending.extend(self.children.get(&pid).into_iter().flatten());
            }
        }
        let mut members: Vec<&Stat> =
            visited.into_iter().map(|index| &self.processes[index].0).collect();
        // Parents are first, so that none observes its child's exit and reports that as a job failure.
        members.sort_by_key(|stat| (stat.starttime, stat.pid));
        members
    }
}

fn read_worker_name(pid: i32) -> Option<String> {
    let mut environment = Process::new(pid).ok()?.environ().ok()?;
    environment.remove(OsStr::new(WORKER_VARIABLE))?.into_string().ok()
}

/// Terminates a process tree: sends SIGTERM once, then SIGKILL until no member remains.
#[derive(Debug, Default)]
pub struct TreeTermination {
    selector: ProcessTreeSelector,
    kill_at: Moment,
    /// The pid and start time of each member found so far. It remains a member if its parent exits.
    known_members: HashSet<(i32, u64)>,
    has_signalled: bool,
    was_empty: bool,
}

impl TreeTermination {
    pub fn new(selector: ProcessTreeSelector, kill_timeout: Duration) -> Self {
        Self { selector, kill_at: Moment::now() + kill_timeout, ..Self::default() }
    }

    /// Moves `kill_at` to at most `kill_timeout` from now.
    pub fn shorten_timeout(&mut self, kill_timeout: Duration) {
        self.kill_at = self.kill_at.min(Moment::now() + kill_timeout);
    }

    /// Signals the remaining members in `snapshot`. Returns whether the whole tree has exited.
    pub fn signal_members(&mut self, snapshot: &ProcessSnapshot) -> bool {
        let signal = match Moment::now() >= self.kill_at {
            true => Some(Signal::SIGKILL),
            false => (!self.has_signalled).then_some(Signal::SIGTERM),
        };
        self.has_signalled = true;
        let mut is_empty = true;
        let is_known = |stat: &Stat| self.known_members.contains(&(stat.pid, stat.starttime));
        for stat in snapshot.find_members(&self.selector, is_known) {
            self.known_members.insert((stat.pid, stat.starttime));
            let has_exited = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
            // A process that now runs as another user, as through sudo, cannot be signalled.
            is_empty &= has_exited || kill(Pid::from_raw(stat.pid), signal) == Err(Errno::EPERM);
        }
        // One snapshot can miss a process that forks and exits, so two consecutive snapshots must be empty.
        let is_finished = is_empty && self.was_empty;
        self.was_empty = is_empty;
        is_finished
    }

    /// Returns the delay before the next call to `signal_members`.
    pub fn get_poll_delay(&self) -> Duration {
        Duration::from_millis(if self.was_empty { 0 } else { 10 })
    }
}

/// Terminates the tree that `selector` matches, and blocks until all of it has exited.
pub fn terminate_tree(selector: ProcessTreeSelector, kill_timeout: Duration) {
    let mut termination = TreeTermination::new(selector, kill_timeout);
    while !termination.signal_members(&ProcessSnapshot::from_procfs()) {
        std::thread::sleep(termination.get_poll_delay());
    }
}
