//! A connection to PostgreSQL, either direct or through a pooler.

use std::time::Duration;

use async_trait::async_trait;
use sqlx::{Connection as _, PgConnection};

use super::{bulk_load, connect, dialect::translate_sql, inspection};
use crate::store::engine::{
    Connection, ConnectionMode, ConnectionRole, Row, Store, TableNames, Value,
};
use crate::store::location::{Database, Location};
use crate::store::types::{Error, Result};

const POOLER_DETECTION_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct PostgresConnection {
    inner: PgConnection,
    /// Only a direct connection has the session settings and keeps statements prepared.
    is_direct: bool,
}

impl PostgresConnection {
    pub(super) async fn open(database: &Database, is_direct: bool) -> Result<Box<dyn Connection>> {
        let inner = connect::open_connection(connect::get_options(database), is_direct).await;
        let inner = inner.map_err(|error| error.into_store_error(database))?;
        Ok(Box::new(Self { inner, is_direct }))
    }
}

#[async_trait]
impl Connection for PostgresConnection {
    async fn inspect_server(&mut self, location: &Location) -> Result<TableNames> {
        inspection::inspect_server(&mut self.inner, location).await
    }

    async fn fetch_rows(
        &mut self,
        names: &TableNames,
        sql: &str,
        values: Option<&[Value<'_>]>,
    ) -> sqlx::Result<Vec<Row>> {
        let sql = translate_sql(names, sql);
        let rows = match values {
            None => sqlx::raw_sql(sql).fetch_all(&mut self.inner).await?,
            Some(values) => {
                let query = sqlx::query(sql).persistent(self.is_direct);
                let query = values.iter().fold(query, |query, value| match *value {
                    Value::Int(number) => query.bind(number),
                    Value::Text(text) => query.bind(text),
                    Value::Ints(numbers) => query.bind(numbers),
                    Value::Texts(texts) => query.bind(texts),
                });
                query.fetch_all(&mut self.inner).await?
            }
        };
        Ok(rows.into_iter().map(Row::Postgres).collect())
    }

    async fn append_rows(
        &mut self,
        names: &TableNames,
        table: &str,
        column_count: usize,
        values: &[Value<'_>],
        allows_copy: bool,
    ) -> sqlx::Result<()> {
        let rows = bulk_load::BulkRows { names, table, column_count, values };
        match allows_copy {
            true => rows.copy_binary(&mut self.inner).await,
            false => rows.insert_arrays(&mut self.inner, self.is_direct).await,
        }
    }

    fn requires_transaction(&self) -> bool {
        !self.is_direct
    }

    async fn close(self: Box<Self>) -> sqlx::Result<()> {
        self.inner.close().await
    }
}

/// Connects with startup parameters, which a pooler rejects or ignores. If they apply, that connection
/// replaces the store's idle ones.
pub(super) async fn detect_connection_mode(store: &Store) -> Result<ConnectionMode> {
    let mut connection = match PostgresConnection::open(&store.location().database, true).await {
        Err(Error::Unreachable { cause, .. }) if cause.contains("startup parameter") => {
            return Ok(ConnectionMode::Pooled);
        }
        result => result?,
    };
    let sql = "SELECT 1 WHERE current_setting('enable_seqscan') = 'off'";
    let query = connection.fetch_rows(store.table_names(), sql, None);
    let rows = tokio::time::timeout(POOLER_DETECTION_TIMEOUT, query).await;
    if rows.map_err(|_| Error::Timeout(POOLER_DETECTION_TIMEOUT))??.is_empty() {
        return Ok(ConnectionMode::Pooled);
    }
    store.close().await;
    store.pool().return_connection(ConnectionRole::Write, connection);
    Ok(ConnectionMode::Direct)
}
