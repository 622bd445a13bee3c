//! The interface through which the engine uses a database. `backends` implements it.

use async_trait::async_trait;
use sqlx::error::DatabaseError;

use super::dialect::{Dialect, TableNames};
use super::row::Row;
use super::value::Value;
use crate::store::location::{Database, Location};
use crate::store::types::{QueryErrorKind, Result};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ConnectionMode {
    #[default]
    Unknown,
    Direct,
    /// A pooler may run each transaction in a different server session.
    Pooled,
}

#[async_trait]
pub(crate) trait Driver: Sync {
    fn get_dialect(&self) -> &'static Dialect;

    async fn open_connection(
        &self,
        database: &Database,
        mode: ConnectionMode,
    ) -> Result<Box<dyn Connection>>;

    fn classify_error(&self, error: &dyn DatabaseError) -> QueryErrorKind;

    /// Wakes the supervisors after a commit, if `Dialect::commit_and_notify` cannot.
    fn send_wakeup(&self, _location: &Location) {}
}

#[async_trait]
pub(crate) trait Connection: Send {
    /// Checks the server's version and settings, and resolves the installation's table names.
    async fn inspect_server(&mut self, location: &Location) -> Result<TableNames>;

    /// Runs `sql` with `values`, or as a script of several statements if `values` is `None`.
    async fn fetch_rows(
        &mut self,
        names: &TableNames,
        sql: &str,
        values: Option<&[Value<'_>]>,
    ) -> sqlx::Result<Vec<Row>>;

    /// Bulk-loads `values`, which contains `column_count` values for each row.
    async fn append_rows(
        &mut self,
        _names: &TableNames,
        _table: &str,
        _column_count: usize,
        _values: &[Value<'_>],
        _allows_copy: bool,
    ) -> sqlx::Result<()> {
        unreachable!("`min_bulk_rows` is `None`")
    }

    /// Whether a statement with parameters needs a transaction, so that a pooler sends its prepare
    /// and execute messages to the same server session.
    fn requires_transaction(&self) -> bool {
        false
    }

    async fn close(self: Box<Self>) -> sqlx::Result<()>;
}
