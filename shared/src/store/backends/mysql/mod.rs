//! The MySQL and MariaDB backend.

mod connect;
mod connection;
mod dialect;
mod fast_path;
mod handshake;
mod translation;

use async_trait::async_trait;
use sqlx::error::DatabaseError;

use super::backend::{AdminStatements, Backend};
use crate::store::engine::{Connection, ConnectionMode, Dialect, Driver, Row, Session, Store};
use crate::store::location::Database;
use crate::store::types::{ClaimQuery, ClaimedRows, QueryErrorKind, Result};

pub(super) struct MysqlBackend;

#[async_trait]
impl Driver for MysqlBackend {
    fn get_dialect(&self) -> &'static Dialect {
        &dialect::DIALECT
    }

    async fn open_connection(
        &self,
        database: &Database,
        _mode: ConnectionMode,
    ) -> Result<Box<dyn Connection>> {
        let Database::Mysql { options, .. } = database else { unreachable!("expected MySQL") };
        let connection = connect::open_connection(options).await;
        Ok(Box::new(connection.map_err(|error| error.into_store_error(database))?) as _)
    }

    fn classify_error(&self, error: &dyn DatabaseError) -> QueryErrorKind {
        dialect::classify_error(error)
    }
}

#[async_trait]
impl Backend for MysqlBackend {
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

    /// No row of `sequence` outlives its transaction, so the visible rows are this session's.
    async fn allocate_ids(
        &self,
        session: &mut Session,
        sequence: &str,
        count: usize,
    ) -> Result<Vec<i64>> {
        let sql = format!(
            "INSERT INTO {sequence} VALUES {};
             SELECT id FROM {sequence} WHERE id >= LAST_INSERT_ID() ORDER BY id",
            vec!["()"; count].join(",")
        );
        let rows = session.run_script(&sql).await?;
        let ids: Vec<i64> = rows.iter().map(Row::decode).collect::<Result<_>>()?;
        session.delete_rows(sequence, "id", &ids).await.map(|()| ids)
    }

    /// DDL is not transactional, so an earlier process may have applied part of `script`. Each of its
    /// statements must end a line.
    async fn run_migration(&self, session: &mut Session, script: &str) -> Result<()> {
        for statement in script.split_terminator(";\n") {
            match session.run_script(statement).await {
                Err(error)
                    if error.as_database_error().is_some_and(dialect::is_duplicate_column) => {}
                result => drop(result?),
            }
        }
        Ok(())
    }
}
