//! A connection that is borrowed from the pool.
//!
//! Every call has a timeout, and the connection returns to the pool only if its last call succeeded
//! and no transaction is open. After an error or a cancelled future it is closed, which rolls back.

use std::{pin::Pin, sync::Arc, time::Duration};

use tokio::sync::OwnedSemaphorePermit;

use super::dialect::{Capabilities, Dialect, TableNames};
use super::driver::{Connection, ConnectionMode};
use super::pool::ConnectionRole;
use super::row::Row;
use super::store::Store;
use super::value::Value;
use super::write_lock::WriteGuard;
use crate::model::Moment;
use crate::store::types::{Error, QueryError, QueryErrorKind, Result};

/// Exceeds SQLite's busy timeout, so that a locked file is reported as locked.
const FILE_CALL_TIMEOUT: Duration = Duration::from_secs(35);
/// After this idle time, a connection is pinged before a write that cannot be retried.
const PING_AFTER_IDLE: Duration = Duration::from_secs(1);

/// Keeps a driver's large future from being copied into the future of every caller.
pub(super) type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

pub(crate) struct Session {
    pub(crate) store: Store,
    pub(crate) timeout: Duration,
    /// Whether it may use PostgreSQL's `COPY`. No server timeout ends a `COPY` whose client has
    /// stalled, so this must be false while it holds locks that supervisors need.
    pub(crate) allows_copy: bool,
    pub(super) is_in_transaction: bool,
    /// Whether a disconnection is certain to roll back all of the session's writes.
    pub(super) is_uncommitted: bool,
    /// The time of the connection's previous use, until the first call.
    idle_since: Option<Moment>,
    role: ConnectionRole,
    connection: Option<Box<dyn Connection>>,
    /// Set during a call, and after one that failed or was cancelled.
    is_poisoned: bool,
    _write_guard: Option<WriteGuard>,
    _read_permit: Option<OwnedSemaphorePermit>,
}

impl Session {
    /// Exceeds the time for which a server lets a stalled client hold locks.
    pub(crate) const MAX_NETWORK_TIMEOUT: Duration = Duration::from_secs(20);

    pub(crate) fn open(store: &Store, role: ConnectionRole) -> BoxFuture<'_, Result<Self>> {
        Box::pin(async move {
            let (pool, is_networked) = (store.pool(), store.is_networked());
            let (role, write_guard, read_permit) = match role {
                ConnectionRole::Read => {
                    (role, None, Arc::clone(&pool.read_permits).acquire_owned().await.ok())
                }
                _ if is_networked => (role, None, None),
                _ => (ConnectionRole::Write, Some(pool.write_lock.acquire_guard().await), None),
            };
            let (connection, idle_since) = match pool.take_connection(role) {
                Some((connection, since)) => (connection, is_networked.then_some(since)),
                None => (store.open_connection().await?, None),
            };
            let network_timeout = pool.call_timeout.lock().unwrap_or(Self::MAX_NETWORK_TIMEOUT);
            Ok(Self {
                store: store.clone(),
                timeout: if is_networked { network_timeout } else { FILE_CALL_TIMEOUT },
                allows_copy: false,
                is_in_transaction: false,
                is_uncommitted: false,
                idle_since,
                role,
                connection: Some(connection),
                is_poisoned: false,
                _write_guard: write_guard,
                _read_permit: read_permit,
            })
        })
    }

    pub(crate) fn open_reader(store: &Store) -> BoxFuture<'_, Result<Self>> {
        Self::open(store, ConnectionRole::Read)
    }

    pub(crate) fn get_dialect(&self) -> &'static Dialect {
        self.store.get_dialect()
    }

    pub(crate) fn get_capabilities(&self) -> Capabilities {
        self.store.get_capabilities()
    }

    /// Closes the connection instead of returning it to the pool.
    pub(crate) fn discard_connection(mut self) {
        self.connection = None;
    }

    pub(crate) fn fetch_rows<'a>(
        &'a mut self,
        sql: &'a str,
        values: &'a [Value<'_>],
    ) -> BoxFuture<'a, Result<Vec<Row>>> {
        Box::pin(async move {
            let needs_transaction = !self.is_in_transaction
                && self.connection.as_deref().is_some_and(Connection::requires_transaction);
            if !needs_transaction {
                return self.fetch_with_reconnect(sql, Some(values)).await;
            } else if values.is_empty() {
                return self.run_script(sql).await;
            }
            self.is_in_transaction = true;
            self.run_script(self.get_dialect().begin_write).await?;
            let rows = self.fetch_rows_once(sql, Some(values)).await?;
            self.run_script(self.get_dialect().commit).await?;
            self.is_in_transaction = false;
            Ok(rows)
        })
    }

    /// Runs several statements without parameters in one round trip.
    pub(crate) fn run_script<'a>(&'a mut self, sql: &'a str) -> BoxFuture<'a, Result<Vec<Row>>> {
        Box::pin(self.fetch_with_reconnect(sql, None))
    }

    /// Reconnects if this is the first call and the server has closed the idle connection.
    async fn fetch_with_reconnect(
        &mut self,
        sql: &str,
        values: Option<&[Value<'_>]>,
    ) -> Result<Vec<Row>> {
        if let Some(idle_since) = self.idle_since.take() {
            // The first call of a transaction is its BEGIN.
            let is_repeatable = self.is_in_transaction || self.role != ConnectionRole::Write;
            let needs_ping = !is_repeatable && idle_since.elapsed() >= PING_AFTER_IDLE;
            let result = match needs_ping {
                true => self.fetch_rows_once("SELECT 1", None).await,
                false => self.fetch_rows_once(sql, values).await,
            };
            match result {
                Ok(_) if needs_ping => {}
                Err(error)
                    if error.has_kind(QueryErrorKind::IdleTimeout)
                        || error.is_disconnection() && (is_repeatable || needs_ping) =>
                {
                    self.connection = Some(self.store.open_connection().await?);
                }
                result => return result,
            }
        }
        self.fetch_rows_once(sql, values).await
    }

    async fn fetch_rows_once(
        &mut self,
        sql: &str,
        values: Option<&[Value<'_>]>,
    ) -> Result<Vec<Row>> {
        self.call_driver(|connection, names| connection.fetch_rows(names, sql, values)).await
    }

    /// Applies the timeout to `call`, and classifies its error.
    pub(super) async fn call_driver<'a, T>(
        &'a mut self,
        call: impl FnOnce(&'a mut dyn Connection, &'a TableNames) -> BoxFuture<'a, sqlx::Result<T>>,
    ) -> Result<T> {
        self.is_poisoned = true;
        let connection = self.connection.as_deref_mut().expect("only `drop` takes the connection");
        let result = tokio::time::timeout(self.timeout, call(connection, self.store.table_names()));
        let result = result.await.map_err(|_| Error::Timeout(self.timeout))?;
        self.is_poisoned = result.is_err();
        result.map_err(|source| {
            let driver = self.store.shared.driver;
            let error = match source.as_database_error().map(|error| driver.classify_error(error)) {
                Some(kind) => Error::Query(QueryError { source, kind }),
                None => source.into(),
            };
            if error.has_kind(QueryErrorKind::PreparedStatementMismatch) {
                *self.store.pool().mode.lock() = ConnectionMode::Pooled;
            }
            match self.is_uncommitted && error.is_disconnection() {
                true => Error::RolledBack(error.into()),
                false => error,
            }
        })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        match self.connection.take() {
            Some(connection) if !self.is_poisoned && !self.is_in_transaction => {
                self.store.pool().return_connection(self.role, connection);
            }
            _ if self.is_poisoned && self.store.is_networked() => {
                self.store.pool().discard_suspect_connections();
            }
            _ => {}
        }
    }
}
