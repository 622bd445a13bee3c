//! A connection to a SQLite file.

use std::{ffi::c_int, path::Path, ptr::null_mut, sync::Once};

use async_trait::async_trait;
use libsqlite3_sys::{SQLITE_CONFIG_MEMSTATUS, SQLITE_DBCONFIG_ENABLE_QPSG};
use libsqlite3_sys::{sqlite3_busy_handler, sqlite3_config, sqlite3_db_config};
use sqlx::sqlite::{SqliteConnectOptions, SqliteSynchronous};
use sqlx::{ConnectOptions, SqliteConnection};

use super::busy_handler::{BUSY_TIMEOUT, handle_busy_lock};
use super::database_file::{MAX_WAL_BYTES, get_path};
use super::dialect::translate_sql;
use crate::store::engine::{Connection, Row, TableNames, Value, to_json};
use crate::store::location::{Database, Location};
use crate::store::types::{Error, Result, format_driver_error};

pub(super) async fn open_connection(database: &Database) -> Result<Box<dyn Connection>> {
    match open_file(get_path(database)).await {
        Ok(connection) => Ok(Box::new(connection)),
        Err(error) => Err(Error::Unreachable {
            store: database.to_string(),
            cause: format_driver_error(&error),
            remedy: "check that it is a SQLite file in a directory that this user can write",
        }),
    }
}

async fn open_file(path: &Path) -> sqlx::Result<SqliteConnection> {
    disable_memory_statistics();
    let mut connection = SqliteConnectOptions::new()
        .filename(path)
        .synchronous(SqliteSynchronous::Full)
        .busy_timeout(BUSY_TIMEOUT)
        .pragma("journal_size_limit", MAX_WAL_BYTES.to_string())
        .row_buffer_size(1024)
        .disable_statement_logging()
        .connect()
        .await?;
    configure_handle(&mut connection).await?;
    Ok(connection)
}

/// With memory statistics, every allocation in SQLite locks a global mutex. The setting has no effect
/// once the process has opened a connection.
fn disable_memory_statistics() {
    static ONCE: Once = Once::new();
    #[allow(unsafe_code)]
    // SAFETY: the setting takes one integer, and `ONCE` blocks the store's other connections until
    // the call returns.
    ONCE.call_once(|| unsafe {
        sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 0);
    });
}

/// Applies the settings that have no pragma. Without the query planner stability guarantee, a
/// statement with `LIMIT ?` is recompiled on each execution.
async fn configure_handle(connection: &mut SqliteConnection) -> sqlx::Result<()> {
    let mut guard = connection.lock_handle().await?;
    let handle = guard.as_raw_handle().as_ptr();
    #[allow(unsafe_code)]
    // SAFETY: `guard` gives exclusive access to the open handle, `handle_busy_lock` reads no pointer, and
    // the setting takes an integer and a nullable pointer.
    unsafe {
        sqlite3_busy_handler(handle, Some(handle_busy_lock), null_mut());
        sqlite3_db_config(handle, SQLITE_DBCONFIG_ENABLE_QPSG, 1, null_mut::<c_int>());
    }
    Ok(())
}

#[async_trait]
impl Connection for SqliteConnection {
    /// SQLite has no schemas, so the schema becomes part of the table prefix.
    async fn inspect_server(&mut self, location: &Location) -> Result<TableNames> {
        let prefix = match location.schema() {
            Some(schema) => format!("{schema}_{}", location.prefix()),
            None => location.prefix().to_owned(),
        };
        let names = TableNames { schema: String::new(), qualified_prefix: prefix.clone(), prefix };
        Ok(names)
    }

    async fn fetch_rows(
        &mut self,
        names: &TableNames,
        sql: &str,
        values: Option<&[Value<'_>]>,
    ) -> sqlx::Result<Vec<Row>> {
        let query = sqlx::query(translate_sql(names, sql));
        let query = values.into_iter().flatten().fold(query, |query, value| match *value {
            Value::Int(number) => query.bind(number),
            Value::Text(text) => query.bind(text),
            Value::Ints(numbers) => query.bind(to_json(&numbers)),
            Value::Texts(texts) => query.bind(to_json(&texts)),
        });
        Ok(query.fetch_all(self).await?.into_iter().map(Row::Sqlite).collect())
    }

    async fn close(self: Box<Self>) -> sqlx::Result<()> {
        sqlx::Connection::close(*self).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn collects_no_memory_statistics() {
        let _connection = open_file(Path::new(":memory:")).await.unwrap();
        #[allow(unsafe_code)]
        // SAFETY: the function takes no argument, and is thread-safe.
        let counted_bytes = unsafe { libsqlite3_sys::sqlite3_memory_used() };
        assert_eq!(counted_bytes, 0);
    }
}
