//! The heartbeat, which renews the lease of all the supervisor's jobs, and the recovery of peers
//! whose leases have expired.

use std::{mem, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shiftboss_shared::model::{ClaimNumber, InstanceId, InstanceReport, Moment};
use shiftboss_shared::operations::FailureDetector;
use shiftboss_shared::store::{self, Registration, instances};
use tokio::sync::Notify;

use super::context::TaskContext;
use crate::state::{Event, Task};

/// After this long an abandoned claim cannot commit, because the server has closed its connection.
const ABANDONED_CLAIM_TTL: Duration = Duration::from_hours(1);

/// Shared by the event loop, the heartbeat task and the recovery task.
pub(crate) struct Heartbeat {
    context: TaskContext,
    registration: Registration,
    state: Mutex<HeartbeatState>,
    /// Triggers an immediate heartbeat.
    notifier: Notify,
}

#[derive(Default)]
struct HeartbeatState {
    /// `None` between a revocation and the next registration.
    instance: Option<InstanceId>,
    report: InstanceReport,
    abandoned_claims: Vec<(ClaimNumber, Moment)>,
    reload_result: Option<(i64, Option<String>)>,
    /// A heartbeat has failed since the last recovery scan.
    has_failed: bool,
}

impl Heartbeat {
    pub(crate) fn new(
        context: TaskContext,
        registration: Registration,
        instance: InstanceId,
    ) -> Self {
        let state = HeartbeatState { instance: Some(instance), ..HeartbeatState::default() };
        Self { context, registration, state: Mutex::new(state), notifier: Notify::new() }
    }

    /// Sets the next heartbeat's report. Sends it immediately unless only `cpu` or `memory` changed.
    pub(crate) fn set_report(&self, report: InstanceReport) {
        let mut state = self.state.lock();
        if state.report.pools != report.pools
            || state.report.jobs_done != report.jobs_done
            || state.report.problems != report.problems
        {
            self.notifier.notify_one();
        }
        state.report = report;
    }

    pub(crate) fn abandon_claim(&self, number: ClaimNumber) {
        self.state.lock().abandoned_claims.push((number, Moment::now()));
        self.notifier.notify_one();
    }

    pub(crate) fn acknowledge_reload(&self, request: i64, error: Option<String>) {
        self.state.lock().reload_result = Some((request, error));
        self.notifier.notify_one();
    }

    /// Returns the id under which the supervisor is registered.
    pub(crate) fn get_instance(&self) -> Option<InstanceId> {
        self.state.lock().instance
    }

    pub(crate) async fn recover_instances(self: Arc<Self>) {
        let mut detector = FailureDetector::default();
        loop {
            if mem::take(&mut self.state.lock().has_failed) {
                detector.reset_observation();
            }
            let started_at = Moment::now();
            match detector.scan_instances(&self.context.store, self.get_instance()).await {
                Ok(scan) => self.context.send_event(Event::RecoveryScanned(scan, started_at)),
                Err(error) => self.context.report_failure(Task::Recovery, error),
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    pub(crate) async fn run_loop(self: Arc<Self>) {
        let lease = self.registration.lease;
        let interval = (lease / 4).min(Duration::from_secs(10));
        loop {
            let _ = tokio::time::timeout(interval, self.notifier.notified()).await;
            while let Err(error) = self.send_heartbeat(interval.min(Duration::from_secs(5))).await {
                self.state.lock().has_failed = true;
                self.context.report_failure(Task::Heartbeat, error);
                tokio::time::sleep((lease / 16).min(Duration::from_secs(1))).await;
            }
        }
    }

    async fn send_heartbeat(&self, timeout: Duration) -> store::Result<()> {
        let (store, sent_at) = (&self.context.store, Moment::now());
        let report = self.state.lock().report.clone();
        let instance = match self.get_instance() {
            Some(id) if instances::renew_lease(store, id, &report, timeout).await? => id,
            _ => {
                if self.state.lock().instance.take().is_some() {
                    self.context.send_event(Event::LeaseRevoked);
                }
                let id = instances::register_instance(store, &self.registration).await?;
                self.state.lock().instance = Some(id);
                id
            }
        };
        self.context.send_event(Event::LeaseRenewed(instance, sent_at));
        // These writes must not delay the next heartbeat, which retries them after a timeout.
        tokio::time::timeout(timeout, self.write_pending_updates(instance)).await.unwrap_or(Ok(()))
    }

    async fn write_pending_updates(&self, instance: InstanceId) -> store::Result<()> {
        let store = &self.context.store;
        let (claim_numbers, reload_result) = {
            let mut state = self.state.lock();
            state.abandoned_claims.retain(|(_, since)| since.elapsed() < ABANDONED_CLAIM_TTL);
            let numbers = Vec::from_iter(state.abandoned_claims.iter().map(|(number, _)| *number));
            (numbers, state.reload_result.clone())
        };
        if !claim_numbers.is_empty() {
            store::claims::release_claims(store, instance, &claim_numbers).await?;
        }
        if let Some(result @ (request, error)) = &reload_result {
            instances::acknowledge_reload(store, instance, *request, error.as_deref()).await?;
            self.state.lock().reload_result.take_if(|latest| latest == result);
        }
        Ok(())
    }
}
