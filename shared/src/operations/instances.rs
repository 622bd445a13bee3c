//! Lists, removes and reloads supervisors.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Error, Result};
use crate::model::{InstanceId, InstanceReport, Timestamp};
use crate::store::{self, Instance, RecoveryResult, Store, events::with_audit_action};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct InstanceView {
    pub id: InstanceId,
    pub host: String,
    pub pid: i64,
    pub alive: bool,
    pub config: Option<String>,
    pub started_at: Timestamp,
    pub heartbeat_at: Timestamp,
    #[serde(flatten)]
    pub report: InstanceReport,
}

impl From<Instance> for InstanceView {
    fn from(instance: Instance) -> Self {
        Self {
            id: instance.id,
            alive: instance.is_alive(),
            host: instance.registration.host,
            pid: instance.registration.pid,
            config: Some(instance.registration.config).filter(|path| !path.is_empty()),
            started_at: instance.started_at,
            heartbeat_at: instance.heartbeat_at,
            report: instance.report,
        }
    }
}

pub async fn list_instances(store: &Store) -> Result<Vec<InstanceView>> {
    Ok(store::instances::list_instances(store).await?.into_iter().map(InstanceView::from).collect())
}

pub async fn get_instance(store: &Store, id: InstanceId) -> Result<InstanceView> {
    Ok(require_instance(store, id).await?.into())
}

async fn find_instance(store: &Store, id: InstanceId) -> Result<Option<Instance>> {
    let instances = store::instances::list_instances(store).await?;
    Ok(instances.into_iter().find(|instance| instance.id == id))
}

async fn require_instance(store: &Store, id: InstanceId) -> Result<Instance> {
    let instance = find_instance(store, id).await?;
    instance.ok_or_else(|| Error::NotFound(format!("there is no instance {id}")))
}

/// Removes a dead instance and recovers its jobs.
pub async fn remove_instance(store: &Store, id: InstanceId) -> Result<RecoveryResult> {
    let instance = require_instance(store, id).await?;
    let store = with_audit_action(store, "instance remove", id);
    if !instance.is_alive()
        && let Some(recovered) = store::instances::recover_instance(&store, &instance).await?
    {
        return Ok(recovered);
    }
    let (pid, host) = (instance.registration.pid, &instance.registration.host);
    Err(Error::Refused(format!("instance {id} is alive; stop pid {pid} on {host} instead")))
}

/// Selects the supervisors to reload.
#[derive(Debug, Clone)]
pub enum ReloadScope {
    Instance(InstanceId),
    /// Every supervisor on `host`, or only the one with `pid`.
    Host {
        host: String,
        pid: Option<i64>,
    },
    All,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Reloaded {
    pub id: InstanceId,
    pub host: String,
    pub pid: i64,
    /// The reason that the reload failed, leaving the previous generation active.
    pub error: Option<String>,
}

/// Requests a reload, and waits until each supervisor has booted its new workers or failed to.
pub async fn reload_instances(store: &Store, scope: &ReloadScope) -> Result<Vec<Reloaded>> {
    let mut selected = store::instances::list_instances(store).await?;
    selected.retain(|instance| {
        let registration = &instance.registration;
        instance.is_alive()
            && match scope {
                ReloadScope::Instance(id) => instance.id == *id,
                ReloadScope::Host { host, pid } => {
                    registration.host == *host && pid.is_none_or(|pid| registration.pid == pid)
                }
                ReloadScope::All => true,
            }
    });
    if selected.is_empty() {
        let message = "no such supervisor is running; `shiftboss instances` lists those that are";
        return Err(Error::NotFound(message.into()));
    }
    let mut requests = Vec::new();
    for instance in &selected {
        let store = with_audit_action(store, "reload", instance.id);
        let request = store::instances::request_reload(&store, instance.id).await?;
        requests.push(request.unwrap_or(i64::MAX));
    }
    let mut replies = Vec::new();
    for (Instance { id, registration, .. }, request) in selected.into_iter().zip(requests) {
        let error = loop {
            match find_instance(store, id).await? {
                Some(current) if current.reloads_completed >= request => {
                    break current.reload_error;
                }
                Some(current) if current.is_alive() && !current.is_lease_expired() => {}
                _ => break Some("it stopped before it responded".into()),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        };
        replies.push(Reloaded { id, host: registration.host, pid: registration.pid, error });
    }
    Ok(replies)
}
