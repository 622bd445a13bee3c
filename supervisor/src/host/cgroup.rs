//! Reads the limits that cgroups v1 and v2 impose on this process.
//!
//! An ancestor's limit also applies, so every cgroup up to the visible root is read.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use procfs::{FromRead, ProcessCGroups, process::MountInfos};

/// cgroups v1 represents "no limit" as a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

/// For each hierarchy, the directory of this process's cgroup, followed by its ancestors.
#[derive(Debug, Default)]
pub(super) struct Cgroups {
    unified: Vec<PathBuf>,
    cpu: Vec<PathBuf>,
    cpuacct: Vec<PathBuf>,
    memory: Vec<PathBuf>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct CpuQuota {
    pub(super) cores: f64,
    /// The total CPU time of the cgroup's processes.
    pub(super) used: Option<Duration>,
}

impl Cgroups {
    pub(super) fn from_root(root: &Path) -> Self {
        let groups = ProcessCGroups::from_file(root.join("proc/self/cgroup"));
        let mounts = MountInfos::from_file(root.join("proc/self/mountinfo"));
        let (Ok(groups), Ok(mounts)) = (groups, mounts) else { return Self::default() };
        let list_ancestors = |controller: Option<&str>| -> Option<Vec<PathBuf>> {
            let group = groups.0.iter().find(|group| match controller {
                Some(name) => group.controllers.iter().any(|listed| listed == name),
                None => group.hierarchy == 0,
            })?;
            mounts.iter().find_map(|mount| {
                let is_match = match controller {
                    Some(name) => {
                        mount.fs_type == "cgroup" && mount.super_options.contains_key(name)
                    }
                    None => mount.fs_type == "cgroup2",
                };
                // A container's mount may expose only a subtree of the hierarchy.
                let subpath = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
                let mount_point = root.join(mount.mount_point.strip_prefix("/").ok()?);
                is_match.then(|| subpath.ancestors().map(|path| mount_point.join(path)).collect())
            })
        };
        let [unified, cpu, cpuacct, memory] = [None, Some("cpu"), Some("cpuacct"), Some("memory")]
            .map(|name| list_ancestors(name).unwrap_or_default());
        Self { unified, cpu, cpuacct, memory }
    }

    pub(super) fn read_cpu_quotas(&self) -> Vec<CpuQuota> {
        let version_2 = self.unified.iter().filter_map(|group| {
            let text = fs::read_to_string(group.join("cpu.max")).ok()?;
            let (quota, period) = text.trim().split_once(' ')?;
            let used = sum_fields(group, "cpu.stat", &["usage_usec"]).map(Duration::from_micros);
            Some(CpuQuota { cores: quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?, used })
        });
        let version_1 = self.cpu.iter().enumerate().filter_map(|(depth, group)| {
            let cores = read_number(group, "cpu.cfs_quota_us")? as f64
                / read_number(group, "cpu.cfs_period_us")? as f64;
            // `cpuacct` may be a separate hierarchy, which is usable only if it has the same depth.
            let accounting =
                self.cpuacct.get(depth).filter(|_| self.cpuacct.len() == self.cpu.len());
            let used = accounting.and_then(|group| read_number(group, "cpuacct.usage"));
            Some(CpuQuota { cores, used: used.map(Duration::from_nanos) })
        });
        version_2.chain(version_1).collect()
    }

    /// Returns each limit and the free bytes under it. File pages and inodes count as free, because
    /// they are reclaimed on demand. Shared memory does not.
    pub(super) fn read_memory_limits(&self) -> Vec<(u64, u64)> {
        let read_limit = |group: &PathBuf, limits: &[&str], usage, cache: &[&str]| {
            // In v1, this field includes the limits of ancestors that a container hides.
            let inherited = sum_fields(group, "memory.stat", &["hierarchical_memory_limit"]);
            let direct = limits.iter().filter_map(|file| read_number(group, file));
            let limit = direct.chain(inherited.filter(|&limit| limit > 0)).min();
            let limit = limit.filter(|&limit| limit < UNLIMITED)?;
            let used = read_number(group, usage)?
                .saturating_sub(sum_fields(group, "memory.stat", cache).unwrap_or(0));
            Some((limit, limit.saturating_sub(used)))
        };
        let version_2 = self.unified.iter().filter_map(|group| {
            let cache = &["active_file", "inactive_file", "slab_reclaimable"];
            read_limit(group, &["memory.max", "memory.high"], "memory.current", cache)
        });
        let version_1 = self.memory.iter().filter_map(|group| {
            let cache = &["total_active_file", "total_inactive_file"];
            read_limit(group, &["memory.limit_in_bytes"], "memory.usage_in_bytes", cache)
        });
        version_2.chain(version_1).collect()
    }

    /// Returns the percentage of the last 10 seconds in which this cgroup's tasks were stalled on
    /// `resource`. `extent` is `some` or `full`.
    pub(super) fn read_pressure(&self, resource: &str, extent: &str) -> Option<f64> {
        let text =
            fs::read_to_string(self.unified.first()?.join(format!("{resource}.pressure"))).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix(extent))?;
        line.split_whitespace().find_map(|token| token.strip_prefix("avg10="))?.parse().ok()
    }
}

/// Also returns `None` for `max` and `-1`, which mean no limit.
fn read_number(group: &Path, file: &str) -> Option<u64> {
    fs::read_to_string(group.join(file)).ok()?.trim().parse().ok()
}

/// Sums the fields `names` in a file of `name value` lines.
fn sum_fields(group: &Path, file: &str, names: &[&str]) -> Option<u64> {
    let text = fs::read_to_string(group.join(file)).ok()?;
    let fields = text.lines().filter_map(|line| line.split_once(' '));
    let selected = fields.filter(|(name, _)| names.contains(name));
    selected.map(|(_, value)| value.parse::<u64>().ok()).sum()
}
