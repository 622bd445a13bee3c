//! Detects dead supervisors, and recovers their jobs.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Result;
use crate::model::{InstanceId, Moment};
use crate::store::{self, Instance, Liveness, RecoveryResult, Store, events::with_audit_action};

/// A disconnected supervisor retries every second. If it sends no heartbeat for this long, or for
/// its entire lease, while the database is reachable, the cause is not an outage.
const MIN_OBSERVATION_PERIOD: Duration = Duration::from_secs(10);
/// After a longer interval between two scans, the database is not assumed to have been reachable.
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(3);

/// Tracks how long the database has been continuously reachable.
#[derive(Debug, Default)]
pub struct FailureDetector {
    /// The times of the first and the latest of the consecutive successful scans.
    observed: Option<(Moment, Moment)>,
}

enum InstanceHealth {
    Alive,
    Suspect,
    Dead,
}

#[derive(Debug, Default)]
pub struct RecoveryScan {
    pub recovered: Vec<(Instance, RecoveryResult)>,
    /// The number of instances with expired leases that have not been observed for long enough.
    pub suspect_count: usize,
    pub live_instances: Vec<Instance>,
}

impl FailureDetector {
    /// Restarts the observation period. Call it after a database error.
    pub fn reset_observation(&mut self) {
        self.observed = None;
    }

    /// Recovers every dead instance except `local_id`.
    pub async fn scan_instances(
        &mut self,
        store: &Store,
        local_id: Option<InstanceId>,
    ) -> Result<RecoveryScan> {
        let observed = self.observed.take();
        let instances = store::instances::list_instances(store).await?;
        let now = Moment::now();
        let since = observed
            .filter(|(_, last)| now.duration_since(*last) <= MAX_SCAN_INTERVAL)
            .map_or(now, |period| period.0);
        let mut scan = RecoveryScan::default();
        for instance in instances {
            match classify_instance(&instance, store.is_networked(), now.duration_since(since)) {
                _ if Some(instance.id) == local_id => scan.live_instances.push(instance),
                InstanceHealth::Alive => scan.live_instances.push(instance),
                InstanceHealth::Suspect => scan.suspect_count += 1,
                InstanceHealth::Dead => {
                    let recovered = store::instances::recover_instance(store, &instance).await?;
                    scan.recovered.extend(recovered.map(|jobs| (instance, jobs)));
                }
            }
        }
        self.observed = Some((since, now));
        Ok(scan)
    }
}

fn classify_instance(
    instance: &Instance,
    is_networked: bool,
    observed: Duration,
) -> InstanceHealth {
    match instance.liveness {
        Liveness::Dead => InstanceHealth::Dead,
        // On SQLite, a supervisor does not stop its jobs when it cannot write, so it still owns
        // them.
        Liveness::Alive if !is_networked => InstanceHealth::Alive,
        _ if !instance.is_lease_expired() => InstanceHealth::Alive,
        _ if observed < instance.registration.lease.min(MIN_OBSERVATION_PERIOD) => {
            InstanceHealth::Suspect
        }
        _ => InstanceHealth::Dead,
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Recovery {
    pub instances: usize,
    #[serde(flatten)]
    pub jobs: RecoveryResult,
}

/// Recovers the jobs of every dead supervisor. Calls `on_wait` once with the number of suspects, if
/// any must be observed first.
pub async fn recover_dead_instances(
    store: &Store,
    on_wait: impl FnOnce(usize),
) -> Result<Recovery> {
    let store = &with_audit_action(store, "recover", "dead supervisors");
    let (mut detector, mut total, mut on_wait) =
        (FailureDetector::default(), Recovery::default(), Some(on_wait));
    loop {
        let scan = detector.scan_instances(store, None).await?;
        for (_, jobs) in scan.recovered {
            total.instances += 1;
            total.jobs.requeued += jobs.requeued;
            total.jobs.buried += jobs.buried;
        }
        if scan.suspect_count == 0 {
            return Ok(total);
        }
        if let Some(on_wait) = on_wait.take() {
            on_wait(scan.suspect_count);
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
