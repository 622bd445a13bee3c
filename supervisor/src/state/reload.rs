//! Reloading: every pool boots one canary worker of a new generation, and the old generation is
//! retired only if all canaries boot.

use std::mem;

use shiftboss_shared::model::Moment;

use super::managed_pool::{ManagedPool, Pools};
use super::shutdown::ShutdownState;
use crate::{config::Plan, pool::CanaryStatus};

pub(super) const STOPPING_MESSAGE: &str = "the supervisor is stopping";

#[derive(Default)]
pub(crate) struct ReloadCoordinator {
    pub(crate) is_requested: bool,
    /// The number of the latest request from the store, until its reload starts.
    pending_request: Option<i64>,
    last_request: i64,
    /// The request number of the latest reload, or `None` if a signal requested it.
    pub(super) active_request: Option<i64>,
    /// The plan whose canaries are booting.
    candidate: Option<Plan>,
    last_pool_id: u32,
}

impl ReloadCoordinator {
    pub(super) fn new(pool_count: usize) -> Self {
        Self { last_pool_id: pool_count as u32, ..Self::default() }
    }

    pub(crate) fn is_in_progress(&self) -> bool {
        self.candidate.is_some()
    }

    /// Requests a reload if the instance's row has a new, unacknowledged request.
    pub(super) fn record_counters(&mut self, requested: i64, acknowledged: i64) {
        if requested > acknowledged && requested != self.last_request {
            (self.is_requested, self.pending_request) = (true, Some(requested));
        }
        self.last_request = requested;
    }

    /// Returns whether to start a reload now.
    pub(super) fn take_request(&mut self) -> bool {
        let should_start = self.candidate.is_none() && mem::take(&mut self.is_requested);
        if should_start {
            self.active_request = self.pending_request.take();
        }
        should_start
    }

    /// Returns the new plan or the error, once every canary has booted or one has failed.
    pub(super) fn apply_canary_results(
        &mut self,
        pools: &mut Pools,
    ) -> Option<Result<Plan, String>> {
        self.candidate.as_ref()?;
        let result = check_canaries(pools)?;
        for managed in pools.values_mut() {
            match (managed.next_plan.take(), &result) {
                (Some(plan), Ok(())) => {
                    managed.pool.accept_generation();
                    managed.claims.apply_plan(&plan);
                    (managed.plan, managed.is_active) = (plan, true);
                }
                (None, Ok(())) => managed.is_active = false,
                (_, Err(_)) => managed.pool.reject_generation(),
            }
            if !managed.is_active {
                managed.pool.start_drain();
            }
        }
        self.candidate.take().map(|plan| result.and(Ok(plan)))
    }

    pub(super) fn start_canaries(
        &mut self,
        plan: Plan,
        pools: &mut Pools,
        shutdown: &ShutdownState,
        now: Moment,
    ) {
        tracing::info!("reloading: booting a worker of the new generation in each pool");
        for pool_plan in &plan.pools {
            let existing = pools.iter().find(|(_, managed)| {
                managed.is_active && *managed.get_name() == pool_plan.launch.pool
            });
            let pool_id = existing.map(|(pool_id, _)| *pool_id).unwrap_or_else(|| {
                self.last_pool_id += 1;
                self.last_pool_id
            });
            let settings = shutdown.conditions.build_pool_settings(pool_plan);
            let managed = pools
                .entry(pool_id)
                .or_insert_with(|| ManagedPool::new(pool_plan, settings.clone(), false));
            managed.pool.start_canary(settings, now);
            managed.next_plan = Some(pool_plan.clone());
        }
        self.candidate = Some(plan);
    }
}

/// Returns `None` while a canary is booting and none has failed.
fn check_canaries(pools: &Pools) -> Option<Result<(), String>> {
    let mut is_booting = false;
    for managed in pools.values().filter(|managed| managed.next_plan.is_some()) {
        match managed.pool.get_canary_status() {
            Some(CanaryStatus::Failed(cause)) => {
                return Some(Err(format!("pool {}: {cause}", managed.get_name())));
            }
            None => return Some(Err(STOPPING_MESSAGE.into())),
            Some(status) => is_booting |= *status == CanaryStatus::Booting,
        }
    }
    (!is_booting).then_some(Ok(()))
}
