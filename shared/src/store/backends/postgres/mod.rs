//! The PostgreSQL backend.

mod bulk_load;
mod connect;
mod connection;
mod dialect;
mod fast_path;
mod handshake;
mod inspection;
mod listener;

use std::time::Duration;

use async_trait::async_trait;
use connection::PostgresConnection;
use sqlx::error::DatabaseError;

use super::backend::{AdminStatements, Backend, WakeupListener};
use crate::model::Timestamp;
use crate::store::engine::{Connection, ConnectionMode, Dialect, Driver, Session, Store, values};
use crate::store::location::Database;
use crate::store::types::{
    ClaimQuery, ClaimedRows, FastPathBatch, OldSnapshot, QueryErrorKind, Result,
};

pub(super) struct PostgresBackend;

#[async_trait]
impl Driver for PostgresBackend {
    fn get_dialect(&self) -> &'static Dialect {
        &dialect::DIALECT
    }

    async fn open_connection(
        &self,
        database: &Database,
        mode: ConnectionMode,
    ) -> Result<Box<dyn Connection>> {
        PostgresConnection::open(database, mode == ConnectionMode::Direct).await
    }

    fn classify_error(&self, error: &dyn DatabaseError) -> QueryErrorKind {
        dialect::classify_error(error)
    }
}

#[async_trait]
impl Backend for PostgresBackend {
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
        let sql = format!("SELECT ARRAY(SELECT nextval('{sequence}') FROM generate_series(1, ?))");
        session.fetch_one(&sql, &values![count as i64]).await
    }

    async fn enqueue_fast_path(
        &self,
        store: &Store,
        batch: &FastPathBatch<'_>,
    ) -> Result<Option<(Timestamp, Vec<i64>)>> {
        fast_path::enqueue_jobs(store, batch).await
    }

    async fn suspend_inbox_wakeups(&self, store: &Store, duration: Duration) -> Result<()> {
        listener::suspend_inbox_wakeups(store, duration).await
    }

    async fn listen_for_wakeups(&self, store: &Store) -> Result<Box<dyn WakeupListener>> {
        listener::listen_for_wakeups(store).await
    }

    async fn detect_connection_mode(&self, store: &Store) -> Result<ConnectionMode> {
        connection::detect_connection_mode(store).await
    }

    async fn find_old_snapshot(
        &self,
        store: &Store,
        min_age: Duration,
    ) -> Result<Option<OldSnapshot>> {
        inspection::find_old_snapshot(store, min_age).await
    }
}
