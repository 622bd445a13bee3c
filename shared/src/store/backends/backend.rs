//! The operations that cannot be written once in the shared dialect. Methods with a default are optional.

use std::time::Duration;

use async_trait::async_trait;

use crate::model::{Moment, Timestamp};
use crate::store::engine::{ConnectionMode, Driver, Session, Store};
use crate::store::location::Location;
use crate::store::types::{
    ClaimQuery, ClaimedRows, FastPathBatch, OldSnapshot, PinnedLog, Result, Wakeup,
};

/// The current store format, which is the number of migrations.
pub const FORMAT: i64 = 2;

/// The statements that create, inspect and drop a store.
pub(crate) struct AdminStatements {
    pub(crate) migrations: [&'static str; FORMAT as usize],
    /// Returns a row if the schema `?` has the table `?`.
    pub(crate) find_table: &'static str,
    /// `None` if the database has neither schemas nor concurrent writers.
    pub(crate) schema: Option<SchemaStatements>,
    /// Drops the objects other than tables. It is empty or ends with `;`.
    pub(crate) drop_functions: &'static str,
    /// Returns the database's name and version.
    pub(crate) select_version: &'static str,
    /// The settings that durable commits need: a name, a value, and an expression that is 1 if it holds.
    pub(crate) durability_checks: &'static [(&'static str, &'static str, &'static str)],
}

pub(crate) struct SchemaStatements {
    /// One lock covers the whole server, because installations may race to create a schema.
    pub(crate) lock_migrations: &'static str,
    /// `None` if the commit releases the lock.
    pub(crate) unlock_migrations: Option<&'static str>,
    pub(crate) quote_identifier: fn(&str) -> String,
}

#[async_trait]
pub(crate) trait Backend: Driver {
    fn get_admin_statements(&self) -> &'static AdminStatements;

    /// Claims jobs from `ready` with the database's fastest statement. Returns `None` if the
    /// version of `query.policy` is stale.
    async fn claim_fast_path(
        &self,
        store: &Store,
        query: &ClaimQuery<'_>,
    ) -> Result<Option<ClaimedRows>>;

    /// Returns `count` ascending ids that `sequence` has never returned. `count` is positive.
    async fn allocate_ids(
        &self,
        session: &mut Session,
        sequence: &str,
        count: usize,
    ) -> Result<Vec<i64>>;

    /// Enqueues `batch` in one call, and returns the time and each job's id, which is 0 if another
    /// transaction has taken its inbox row. Returns `None` if it stored nothing, as when the policy
    /// version is stale. Required if the capability `max_fast_path_jobs` is positive.
    async fn enqueue_fast_path(
        &self,
        _store: &Store,
        _batch: &FastPathBatch<'_>,
    ) -> Result<Option<(Timestamp, Vec<i64>)>> {
        unreachable!("`max_fast_path_jobs` is 0")
    }

    /// Stops the [`Wakeup::Inbox`] wake-ups for `duration`.
    async fn suspend_inbox_wakeups(&self, store: &Store, duration: Duration) -> Result<()> {
        *store.pool().wakeups_resume_at.lock() = Moment::now() + duration;
        Ok(())
    }

    /// Required if the backend has the capability `has_notifications`.
    async fn listen_for_wakeups(&self, _store: &Store) -> Result<Box<dyn WakeupListener>> {
        unreachable!("`has_notifications` is false")
    }

    async fn detect_connection_mode(&self, _store: &Store) -> Result<ConnectionMode> {
        Ok(ConnectionMode::Direct)
    }

    /// Called before connecting. Fails if the database is missing and `may_create` is false.
    fn ensure_database(&self, _location: &Location, _may_create: bool) -> Result<()> {
        Ok(())
    }

    /// Applies the database's persistent settings. Called before migrating, even if no migration is due.
    async fn configure_database(&self, _store: &Store) -> Result<()> {
        Ok(())
    }

    async fn run_migration(&self, session: &mut Session, script: &str) -> Result<()> {
        session.run_script(script).await.map(drop)
    }

    /// Returns the oldest transaction that has blocked vacuum for at least `min_age`.
    async fn find_old_snapshot(
        &self,
        _store: &Store,
        _min_age: Duration,
    ) -> Result<Option<OldSnapshot>> {
        Ok(None)
    }

    /// Truncates an oversized write-ahead log, or returns its size if a reader prevents that.
    async fn truncate_wal(&self, _store: &Store) -> Result<Option<PinnedLog>> {
        Ok(None)
    }
}

/// Receives notifications of enqueued jobs. They only reduce latency: polling finds every job.
#[async_trait]
pub trait WakeupListener: Send {
    /// Returns [`Wakeup::Jobs`] also when notifications may have been missed. Tests the connection
    /// every `check_interval`, which must not exceed 30 s.
    async fn wait_for_wakeup(&mut self, check_interval: Duration) -> Result<Wakeup>;
}
