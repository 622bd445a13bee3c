//! A pool with its plan, its claim scheduler and its scaling state.

use std::collections::BTreeMap;

use indicatif::HumanCount;
use shiftboss_shared::model::{Moment, Name, Policy, PoolReport};

use super::claims::ClaimScheduler;
use crate::config::PoolPlan;
use crate::pool::{Pool, PoolSettings};
use crate::process::Program;
use crate::scaling::{PoolAllocation, Reason, ResourceModel};

/// By pool id.
pub(super) type Pools = BTreeMap<u32, ManagedPool>;

pub(super) fn has_claimed_jobs(pools: &Pools) -> bool {
    pools.values().any(|managed| managed.pool.count_claimed_jobs() > 0)
}

pub(crate) struct ManagedPool {
    pub(crate) pool: Pool,
    pub(crate) plan: PoolPlan,
    /// The plan of the canary worker, during a reload.
    pub(crate) next_plan: Option<PoolPlan>,
    /// False for a pool that a reload has removed, or has added but not yet accepted.
    pub(super) is_active: bool,
    /// A worker has announced its handlers.
    pub(super) is_announced: bool,
    pub(crate) claims: ClaimScheduler,
    pub(super) resource_model: ResourceModel,
    pub(super) allocation: PoolAllocation,
    pub(crate) scaling_reason: Reason,
}

impl ManagedPool {
    pub(super) fn new(plan: &PoolPlan, settings: PoolSettings, is_active: bool) -> Self {
        let mut claims = ClaimScheduler::default();
        claims.apply_plan(plan);
        Self {
            pool: Pool::new(settings, fastrand::u64(..)),
            plan: plan.clone(),
            next_plan: None,
            is_active,
            is_announced: false,
            claims,
            resource_model: ResourceModel::default(),
            allocation: PoolAllocation::default(),
            scaling_reason: Reason::Minimum,
        }
    }

    pub(crate) fn get_name(&self) -> &Name {
        &self.plan.launch.pool
    }

    pub(super) fn is_cpu_bound(&self) -> bool {
        matches!(self.scaling_reason, Reason::Cpu { .. } | Reason::CpuPressure)
    }

    /// Whether the pool's handlers and queues are unknown until a worker boots.
    pub(crate) fn is_awaiting_announcement(&self) -> bool {
        self.is_active && !self.is_announced && !self.plan.launch.is_built_in()
    }

    /// Leaves `pids` empty.
    pub(crate) fn build_report(&self, policy: &Policy, now: Moment) -> PoolReport {
        let Self { pool, claims, .. } = self;
        let load = pool.compute_load(now);
        let is_paused = || claims.queues.iter().all(|queue| policy.paused.contains_key(queue));
        let reason = match pool.get_failure_streak() {
            Some(streak) => streak.message.clone(),
            None if load.busy == 0 && is_paused() => "its queues are paused".into(),
            None if claims.backlog == 0 && claims.blocked_count > 0 => {
                format!("limits block {} due", HumanCount(claims.blocked_count as u64))
            }
            None if load.workers > self.allocation.target => {
                format!("{}; idle workers exit after idle_grace", self.scaling_reason)
            }
            None => self.scaling_reason.to_string(),
        };
        PoolReport {
            name: self.get_name().clone(),
            queues: claims.queues.clone(),
            handlers: match &self.plan.launch.program {
                Program::Runner(commands) => Some(commands.keys().cloned().collect()),
                _ if !self.is_announced && pool.get_failure_streak().is_some() => Some(Vec::new()),
                _ => pool.list_handlers(),
            },
            workers: load.workers + load.draining,
            busy: load.busy,
            target: self.allocation.target,
            reason,
            generation: pool.get_generation(),
            draining: load.outdated,
            restarts: pool.restart_count,
            pids: Vec::new(),
        }
    }
}
