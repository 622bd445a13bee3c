//! Operations on supervisor instances.

use shiftboss_shared::model::{InstanceId, Invalid};
use shiftboss_shared::operations::{self, InstanceView, Recovery, ReloadScope, Reloaded, Result};
use shiftboss_shared::store::RecoveryResult;

use super::operation::{Call, define_operations};

define_operations!(
    /// List the supervisors and their pools.
    pub(crate) struct Instances {}
    #[route(new_get("instances", "/instances"))]
    async fn run(self, call: &Call<'_>) -> Result<Vec<InstanceView>> {
        operations::list_instances(&call.store).await
    }

    /// Show one supervisor.
    pub(crate) struct Instance {
        pub(crate) id: InstanceId,
    }
    #[route(new_get("instance", "/instances/{id}"))]
    async fn run(self, call: &Call<'_>) -> Result<InstanceView> {
        operations::get_instance(&call.store, self.id).await
    }

    /// Remove a dead supervisor, and requeue its jobs.
    pub(crate) struct RemoveInstance {
        pub(crate) id: InstanceId,
    }
    #[route(new_delete("instance_remove", "/instances/{id}"))]
    async fn run(self, call: &Call<'_>) -> Result<RecoveryResult> {
        operations::remove_instance(&call.store, self.id).await
    }

    /// Reload supervisors' config and replace their workers. Specify `id`, `host` or `all`.
    pub(crate) struct Reload {
        pub(crate) id: Option<InstanceId>,
        pub(crate) host: Option<String>,
        /// Only the supervisor with this pid on `host`.
        pub(crate) pid: Option<i64>,
        #[serde(default)]
        pub(crate) all: bool,
    }
    #[route(new_post("reload", "/instances/reload"))]
    async fn run(self, call: &Call<'_>) -> Result<Vec<Reloaded>> {
        let scope = match self {
            Self { id: Some(id), host: None, pid: None, all: false } => ReloadScope::Instance(id),
            Self { id: None, host: Some(host), pid, all: false } => ReloadScope::Host { host, pid },
            Self { id: None, host: None, pid: None, all: true } => ReloadScope::All,
            _ => return Err(Invalid("give one of `id`, `host` and `all`".into()).into()),
        };
        operations::reload_instances(&call.store, &scope).await
    }

    /// Requeue the jobs of dead supervisors.
    pub(crate) struct Recover {}
    #[route(new_post("recover", "/instances/recover"))]
    async fn run(self, call: &Call<'_>) -> Result<Recovery> {
        operations::recover_dead_instances(&call.store, call.progress).await
    }
);
