//! A connection to MySQL or MariaDB.

use async_trait::async_trait;
use sqlx::{AssertSqlSafe, MySqlConnection};

use super::{dialect::quote_identifier, translation};
use crate::store::engine::{Connection, FromRow, Row, TableNames, Value, define_row};
use crate::store::location::Location;
use crate::store::types::{Error, Result};

/// Large enough for the maximum payload.
const MIN_PACKET_BYTES: i64 = 16 << 20;

define_row! {
    struct ServerRow {
        database: String = "DATABASE()",
        version: String = "VERSION()",
        max_packet_bytes: i64 = "@@max_allowed_packet",
        has_statement_binlog: bool = "@@log_bin AND @@sql_log_bin AND @@binlog_format = 'STATEMENT'",
    }
}

#[async_trait]
impl Connection for MySqlConnection {
    async fn inspect_server(&mut self, location: &Location) -> Result<TableNames> {
        let sql = AssertSqlSafe(ServerRow::expand_columns("SELECT {columns}").into_owned());
        let server: ServerRow = Row::Mysql(sqlx::raw_sql(sql).fetch_one(self).await?).decode()?;
        check_server(&server).map_err(|(cause, remedy)| Error::Unreachable {
            store: location.database.to_string(),
            cause,
            remedy,
        })?;
        let schema = location.schema().map_or(server.database, str::to_owned);
        let prefix = location.prefix().to_owned();
        let qualified_prefix = format!("{}.{prefix}", quote_identifier(&schema));
        Ok(TableNames { schema, prefix, qualified_prefix })
    }

    /// MySQL has no list parameters, so a statement with a list is sent with its values as literals.
    async fn fetch_rows(
        &mut self,
        names: &TableNames,
        sql: &str,
        values: Option<&[Value<'_>]>,
    ) -> sqlx::Result<Vec<Row>> {
        let values = values.unwrap_or_default();
        let rows = if values.is_empty() || values.iter().any(Value::is_list) {
            let sql = translation::translate_with_literals(names, sql, values);
            sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all(self).await?
        } else {
            let sql = translation::translate_with_parameters(names, sql);
            let query = sqlx::query(AssertSqlSafe(sql));
            let query = values.iter().fold(query, |query, value| match *value {
                Value::Int(number) => query.bind(number),
                // Comparing a binary column with a string prevents the use of its index order.
                Value::Text(text) => query.bind(text.map(str::as_bytes)),
                Value::Ints(_) | Value::Texts(_) => unreachable!("`values` has no list"),
            });
            query.fetch_all(self).await?
        };
        Ok(rows.into_iter().map(Row::Mysql).collect())
    }

    async fn close(self: Box<Self>) -> sqlx::Result<()> {
        sqlx::Connection::close(*self).await
    }
}

/// The error is a cause and its remedy.
fn check_server(server: &ServerRow) -> Result<(), (String, &'static str)> {
    let ServerRow { version, max_packet_bytes, .. } = server;
    if !is_supported_version(version) {
        Err((format!("its version is {version}"), "use MySQL 8.0.13 or MariaDB 10.6, or later"))
    } else if *max_packet_bytes < MIN_PACKET_BYTES {
        Err((format!("its max_allowed_packet is {max_packet_bytes}"), "raise that to 16M or more"))
    } else if server.has_statement_binlog {
        // InnoDB rejects every write at READ COMMITTED under statement-based logging.
        Err(("its binlog_format is STATEMENT".into(), "set that to ROW or MIXED"))
    } else {
        Ok(())
    }
}

fn is_supported_version(version: &str) -> bool {
    let numbers = version.split(['.', '-']).map_while(|part| part.parse::<u32>().ok());
    numbers.ge(if version.contains("MariaDB") { [10, 6, 0] } else { [8, 0, 13] })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rejects_servers_without_skip_locked() {
        for version in ["8.0.13", "8.4.2-log", "9.6.0", "10.6.0-MariaDB", "11.4.2-MariaDB-ubu2404"]
        {
            assert!(is_supported_version(version), "{version}");
        }
        for version in ["5.7.44-log", "8.0.12", "10.5.27-MariaDB-0+deb11u1"] {
            assert!(!is_supported_version(version), "{version}");
        }
    }
}
