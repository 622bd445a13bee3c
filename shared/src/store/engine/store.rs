//! The handle that every repository function takes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::dialect::{Capabilities, Dialect, TableNames};
use super::driver::{Connection, ConnectionMode, Driver};
use super::pool::{ConnectionPool, ConnectionRole};
use crate::store::location::Location;
use crate::store::types::{Actor, Error, FinishedRunCounts, Result, VersionedPolicy};
use crate::workflow::Plan;

const SERVER_INSPECTION_TIMEOUT: Duration = Duration::from_secs(10);

/// A handle to one installation. Clones share connections and caches.
#[derive(Clone)]
pub struct Store {
    pub(super) shared: Arc<SharedState>,
    actor: Actor,
}

pub(super) struct SharedState {
    location: Location,
    pub(super) driver: &'static dyn Driver,
    table_names: TableNames,
    pool: ConnectionPool,
    pub(super) policy: Mutex<VersionedPolicy>,
    plan_cache: Mutex<HashMap<String, Arc<Plan>>>,
    pub(super) finished_runs: Mutex<FinishedRunCounts>,
}

impl Store {
    /// Opens the first connection. The store's tables need not exist.
    pub(crate) async fn connect(location: Location, driver: &'static dyn Driver) -> Result<Self> {
        let mode = ConnectionMode::Unknown;
        let mut connection = driver.open_connection(&location.database, mode).await?;
        let inspection = connection.inspect_server(&location);
        let table_names = (tokio::time::timeout(SERVER_INSPECTION_TIMEOUT, inspection).await)
            .map_err(|_| Error::Timeout(SERVER_INSPECTION_TIMEOUT))??;
        let pool = ConnectionPool::new(driver.get_dialect().capabilities.is_networked);
        pool.return_connection(ConnectionRole::Write, connection);
        let (policy, plan_cache, finished_runs, actor) = Default::default();
        let shared =
            SharedState { location, driver, table_names, pool, policy, plan_cache, finished_runs };
        Ok(Self { shared: shared.into(), actor })
    }

    pub(super) async fn open_connection(&self) -> Result<Box<dyn Connection>> {
        self.shared.driver.open_connection(&self.location().database, self.connection_mode()).await
    }

    /// Closes the idle connections. Closing SQLite's last one checkpoints its write-ahead log.
    pub async fn close(&self) {
        self.pool().close_connections().await;
    }

    /// Returns a handle whose changes are audited under `actor`.
    pub(crate) fn with_actor(&self, actor: Actor) -> Self {
        Self { shared: Arc::clone(&self.shared), actor }
    }

    pub(crate) fn actor(&self) -> &Actor {
        &self.actor
    }

    pub fn location(&self) -> &Location {
        &self.shared.location
    }

    pub(crate) fn table_names(&self) -> &TableNames {
        &self.shared.table_names
    }

    pub(crate) fn pool(&self) -> &ConnectionPool {
        &self.shared.pool
    }

    pub(crate) fn get_dialect(&self) -> &'static Dialect {
        self.shared.driver.get_dialect()
    }

    pub(crate) fn get_capabilities(&self) -> Capabilities {
        self.get_dialect().capabilities
    }

    /// Whether the database is a server, which other hosts may reach while this one cannot.
    pub fn is_networked(&self) -> bool {
        self.get_capabilities().is_networked
    }

    pub(crate) fn connection_mode(&self) -> ConnectionMode {
        *self.pool().mode.lock()
    }

    /// Whether a connection pooler such as PgBouncer was detected.
    pub fn is_pooled(&self) -> bool {
        self.connection_mode() == ConnectionMode::Pooled
    }

    /// Whether commits notify listeners. A pooler does not forward notifications.
    pub fn has_wakeups(&self) -> bool {
        self.location().wakeups && self.get_capabilities().has_notifications && !self.is_pooled()
    }

    /// The last policy that was read. A statement that depends on it must check its version.
    pub(crate) fn cached_policy(&self) -> VersionedPolicy {
        self.shared.policy.lock().clone()
    }

    /// Workflow plans by hash.
    pub(crate) fn plan_cache(&self) -> &Mutex<HashMap<String, Arc<Plan>>> {
        &self.shared.plan_cache
    }

    /// The number of workflow runs that this process has finished.
    pub fn finished_runs(&self) -> FinishedRunCounts {
        *self.shared.finished_runs.lock()
    }
}
