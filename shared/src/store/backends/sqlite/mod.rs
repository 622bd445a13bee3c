//! The SQLite backend.

mod busy_handler;
mod connection;
mod database_file;
mod dialect;
mod fast_path;
mod listener;

use async_trait::async_trait;
use sqlx::error::DatabaseError;

use super::backend::{AdminStatements, Backend, WakeupListener};
use crate::model::Timestamp;
use crate::store::engine::{Connection, ConnectionMode, Dialect, Driver, Session, Store, values};
use crate::store::location::{Database, Location};
use crate::store::types::{
    ClaimQuery, ClaimedRows, FastPathBatch, PinnedLog, QueryErrorKind, Result,
};

pub(super) struct SqliteBackend;

#[async_trait]
impl Driver for SqliteBackend {
    fn get_dialect(&self) -> &'static Dialect {
        &dialect::DIALECT
    }

    async fn open_connection(
        &self,
        database: &Database,
        _mode: ConnectionMode,
    ) -> Result<Box<dyn Connection>> {
        connection::open_connection(database).await
    }

    fn classify_error(&self, error: &dyn DatabaseError) -> QueryErrorKind {
        // The primary codes SQLITE_TOOBIG, SQLITE_CONSTRAINT and SQLITE_MISMATCH.
        match error.code().unwrap_or_default().parse::<i32>().map(|code| code & 0xff) {
            Ok(18..=20) => QueryErrorKind::DataRejection,
            _ => QueryErrorKind::Other,
        }
    }

    fn send_wakeup(&self, location: &Location) {
        listener::send_wakeup(location);
    }
}

#[async_trait]
impl Backend for SqliteBackend {
    fn get_admin_statements(&self) -> &'static AdminStatements {
        &dialect::ADMIN_STATEMENTS
    }

    async fn claim_fast_path(
        &self,
        store: &Store,
        query: &ClaimQuery<'_>,
    ) -> Result<Option<ClaimedRows>> {
        fast_path::claim_jobs(store, query).await
    }

    async fn allocate_ids(
        &self,
        session: &mut Session,
        sequence: &str,
        count: usize,
    ) -> Result<Vec<i64>> {
        let sql = format!("UPDATE {sequence} SET last = last + ? RETURNING last");
        let last_id: i64 = session.fetch_one(&sql, &values![count as i64]).await?;
        Ok((last_id - count as i64 + 1..=last_id).collect())
    }

    async fn enqueue_fast_path(
        &self,
        store: &Store,
        batch: &FastPathBatch<'_>,
    ) -> Result<Option<(Timestamp, Vec<i64>)>> {
        fast_path::enqueue_single_job(store, batch).await
    }

    async fn listen_for_wakeups(&self, store: &Store) -> Result<Box<dyn WakeupListener>> {
        listener::listen_for_wakeups(store)
    }

    fn ensure_database(&self, location: &Location, may_create: bool) -> Result<()> {
        database_file::ensure_file(location, may_create)
    }

    async fn configure_database(&self, store: &Store) -> Result<()> {
        database_file::enable_wal(store).await
    }

    async fn truncate_wal(&self, store: &Store) -> Result<Option<PinnedLog>> {
        database_file::truncate_wal(store).await
    }
}
