//! Divides the host's capacity among the pools.

use super::resource_model::ResourceEstimate;
use crate::host::HostReading;

/// The capacity to leave free for other programs.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Reserve {
    pub(crate) cores: f64,
    /// Defaults to 10% of total memory, at most 1 GiB.
    pub(crate) memory: Option<u64>,
}

/// A pool's current resource use, and its target worker count.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PoolAllocation {
    pub(crate) cores: f64,
    pub(crate) memory: u64,
    pub(crate) target: usize,
    pub(crate) estimate: Option<ResourceEstimate>,
}

/// The host capacity that is available to one pool, including the pool's current use. A field is
/// `None` if its reading is unavailable.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct AvailableCapacity {
    /// The cores that CPU affinity and quotas allow.
    pub(crate) usable_cores: Option<f64>,
    /// The part of `usable_cores` that is not used or reserved elsewhere.
    pub(crate) free_cores: Option<f64>,
    pub(crate) cpu_pressure: bool,
    pub(crate) free_memory: Option<u64>,
    pub(crate) memory_pressure: bool,
}

impl AvailableCapacity {
    /// Also subtracts the planned growth of `others`, which `host` does not show yet.
    pub(crate) fn from_reading(
        host: &HostReading,
        reserve: Reserve,
        pool: &PoolAllocation,
        others: &[PoolAllocation],
    ) -> Self {
        let (mut cores, mut memory) = (reserve.cores, 0);
        for other in others {
            if let Some(estimate) = other.estimate {
                cores += (estimate.cores * other.target as f64 - other.cores).max(0.0);
                memory += (estimate.memory * other.target as u64).saturating_sub(other.memory);
            }
        }
        memory += reserve.memory.unwrap_or((host.total_memory.unwrap_or(0) / 10).min(1 << 30));
        let get_unused =
            |usable: f64| host.idle_cores.map_or(usable, |idle| usable.min(idle + pool.cores));
        Self {
            usable_cores: host.usable_cores.map(|usable| (usable - reserve.cores).max(0.0)),
            free_cores: host.usable_cores.map(|usable| (get_unused(usable) - cores).max(0.0)),
            cpu_pressure: host.cpu_pressure,
            free_memory: host.free_memory.map(|free| (free + pool.memory).saturating_sub(memory)),
            memory_pressure: host.memory_pressure,
        }
    }
}
