//! Measures the CPU and memory that are available to the supervisor, and what its workers use.

mod cgroup;
#[cfg(test)]
mod tests;

use std::{path::Path, time::Duration};

use cgroup::Cgroups;
use nix::sched::sched_getaffinity;
use nix::unistd::{Pid, getpid};
use procfs::process::{Process, Stat};
use shiftboss_shared::model::Moment;
use shiftboss_worker::tree::{ProcessSnapshot, ProcessTreeSelector};
use sysinfo::{MINIMUM_CPU_UPDATE_INTERVAL, System};

/// The threshold for the percentage of recent time in which some task waited for a core.
const CPU_PRESSURE_LIMIT: f64 = 40.0;
/// The threshold for the percentage of recent time in which all tasks waited for memory.
const MEMORY_PRESSURE_LIMIT: f64 = 10.0;

pub(crate) fn get_host_name() -> String {
    System::host_name().unwrap_or_else(|_| "localhost".into())
}

/// A field is `None` if its reading is unavailable.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct HostReading {
    /// The cores that CPU affinity and the lowest quota allow.
    pub(crate) usable_cores: Option<f64>,
    /// The part of `usable_cores` that no process uses, including the workers.
    pub(crate) idle_cores: Option<f64>,
    pub(crate) cpu_pressure: bool,
    /// Free bytes under the strictest limit. The page cache counts as free.
    pub(crate) free_memory: Option<u64>,
    pub(crate) total_memory: Option<u64>,
    pub(crate) memory_pressure: bool,
}

/// The total resource use of a set of processes.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct ResourceUsage {
    /// CPU time since process start, including reaped children.
    pub(crate) cpu_time: Duration,
    pub(crate) runnable: usize,
    /// Resident bytes that are not file-backed.
    pub(crate) memory: u64,
}

#[derive(Default)]
pub(crate) struct Host {
    system: Option<System>,
    cgroups: Cgroups,
    cores: Vec<usize>,
    cpu_read_at: Moment,
    /// The CPU time of each cgroup with a quota, at `cpu_read_at`.
    cgroup_cpu_times: Vec<Option<Duration>>,
    idle_cores: Option<f64>,
}

impl Host {
    pub(crate) fn new() -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).ok();
        let cores = (0..nix::sched::CpuSet::count())
            .filter(|&core| allowed.is_some_and(|set| set.is_set(core) == Ok(true)));
        Self::from_root(Path::new("/"), cores.collect())
    }

    fn from_root(root: &Path, cores: Vec<usize>) -> Self {
        let (system, cgroups) = (System::new().ok(), Cgroups::from_root(root));
        Self { system, cgroups, cores, ..Self::default() }
    }

    pub(crate) fn read_resources(&mut self, now: Moment) -> HostReading {
        let quotas = self.cgroups.read_cpu_quotas();
        let affinity = (!self.cores.is_empty()).then_some(self.cores.len() as f64);
        let usable_cores = quotas.iter().map(|quota| quota.cores).chain(affinity).reduce(f64::min);
        if now.duration_since(self.cpu_read_at) > MINIMUM_CPU_UPDATE_INTERVAL {
            self.read_idle_cores(&quotas, now);
        }
        let mut limits = self.cgroups.read_memory_limits();
        if let Some(system) = &mut self.system {
            system.refresh_memory();
            let total = system.total_memory();
            limits.extend((total > 0).then(|| (total, system.available_memory())));
        }
        HostReading {
            usable_cores,
            idle_cores: self.idle_cores,
            cpu_pressure: self.cgroups.read_pressure("cpu", "some") > Some(CPU_PRESSURE_LIMIT),
            free_memory: limits.iter().map(|(_, free)| *free).min(),
            total_memory: limits.iter().map(|(total, _)| *total).min(),
            memory_pressure: self.cgroups.read_pressure("memory", "full")
                > Some(MEMORY_PRESSURE_LIMIT),
        }
    }

    /// Ignores the load average, which counts other containers' tasks and tasks blocked on I/O.
    fn read_idle_cores(&mut self, quotas: &[cgroup::CpuQuota], now: Moment) {
        let elapsed = now.duration_since(self.cpu_read_at);
        let is_first_reading = std::mem::replace(&mut self.cpu_read_at, now) == Moment(0);
        let on_host = self.system.as_mut().and_then(|system| {
            system.refresh_cpu_usage();
            let allowed_cpus = system.cpus().iter().filter(|cpu| {
                let index = cpu.name().trim_start_matches("cpu").parse();
                index.is_ok_and(|index| self.cores.contains(&index))
            });
            allowed_cpus.map(|cpu| 1.0 - f64::from(cpu.usage()) / 100.0).reduce(std::ops::Add::add)
        });
        let cpu_times = quotas.iter().map(|quota| quota.used).collect();
        let previous = std::mem::replace(&mut self.cgroup_cpu_times, cpu_times);
        let in_cgroups = quotas.iter().zip(previous).filter_map(|(quota, previous)| {
            Some(quota.cores - quota.used?.saturating_sub(previous?).div_duration_f64(elapsed))
        });
        let idle = in_cgroups.chain(on_host).reduce(f64::min);
        self.idle_cores = idle.filter(|_| !is_first_reading).map(|idle| idle.max(0.0));
    }
}

/// Returns the usage of each tree in `selectors`, and that of the supervisor and its descendants.
pub(crate) fn measure_usage<'a>(
    selectors: impl Iterator<Item = &'a ProcessTreeSelector>,
) -> (Vec<ResourceUsage>, ResourceUsage) {
    let snapshot = ProcessSnapshot::from_procfs();
    let per_tree = selectors.map(|selector| sum_usage(snapshot.list_members(selector))).collect();
    let mut all = snapshot.list_members(&ProcessTreeSelector::from_subreaper(getpid()));
    let supervisor_stat = Process::myself().and_then(|process| process.stat());
    all.extend(supervisor_stat.as_ref());
    (per_tree, sum_usage(all))
}

fn sum_usage(processes: Vec<&Stat>) -> ResourceUsage {
    let mut usage = ResourceUsage::default();
    for stat in processes {
        let ticks = stat.utime + stat.stime + (stat.cutime + stat.cstime) as u64;
        usage.cpu_time += Duration::from_secs_f64(ticks as f64 / procfs::ticks_per_second() as f64);
        usage.runnable += usize::from(stat.state == 'R');
        let pages = Process::new(stat.pid).and_then(|process| process.statm());
        usage.memory += pages.map_or(0, |pages| pages.resident.saturating_sub(pages.shared))
            * procfs::page_size();
    }
    usage
}
