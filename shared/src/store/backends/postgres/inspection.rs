//! Queries of the server's version, settings and activity.

use std::time::Duration;

use sqlx::{AssertSqlSafe, PgConnection};

use super::dialect::quote_identifier;
use crate::store::engine::{
    FromRow, Row, Session, Store, TableNames, define_row, impl_row, values,
};
use crate::store::location::Location;
use crate::store::types::{Error, OldSnapshot, Result};

/// The first release with the index parameter `deduplicate_items`, which the schema uses.
const MIN_MAJOR_VERSION: i64 = 13;

/// For another user's session, `xact_start` is NULL but the other columns are visible.
const SELECT_OLD_SNAPSHOT: &str = "
    SELECT * FROM (
        SELECT {columns} FROM pg_stat_activity
        WHERE usename IS NOT NULL AND (datname = current_database() OR backend_xid IS NOT NULL)
            AND coalesce(xact_start < now() - ? * interval '1 microsecond', true)) AS old
    WHERE transaction_count > 2000 ORDER BY transaction_count DESC LIMIT 1";

impl_row!(OldSnapshot {
    pid = "pid::bigint",
    user = "usename::text",
    application = "application_name",
    transaction_count = "greatest(age(backend_xmin), age(backend_xid))::bigint AS transaction_count",
});

define_row! {
    struct ServerRow {
        current_schema: Option<String> = "current_schema()::text",
        encoding: String = "current_setting('server_encoding')",
        major_version: i64 = "current_setting('server_version_num')::bigint / 10000",
        version: String = "current_setting('server_version')",
    }
}

async fn fetch_one<T: for<'r> FromRow<'r>>(connection: &mut PgConnection, sql: &str) -> Result<T> {
    let sql = AssertSqlSafe(T::expand_columns(sql).into_owned());
    Row::Postgres(sqlx::raw_sql(sql).fetch_one(connection).await?).decode()
}

pub(super) async fn inspect_server(
    connection: &mut PgConnection,
    location: &Location,
) -> Result<TableNames> {
    let ServerRow { current_schema, encoding, major_version, version } =
        fetch_one(connection, "SELECT {columns}").await?;
    let reject = |cause: String, remedy| {
        Err(Error::Unreachable { store: location.database.to_string(), cause, remedy })
    };
    if major_version < MIN_MAJOR_VERSION {
        return reject(format!("its version is {version}"), "use PostgreSQL 13 or later");
    }
    // Another encoding would reject some job output, and with it the whole settlement batch.
    if !matches!(encoding.as_str(), "UTF8" | "SQL_ASCII") {
        return reject(format!("its encoding is {encoding}"), "use a UTF8 database");
    }
    let prefix = location.prefix().to_owned();
    if let Some((schema, default)) = location.schema().zip(current_schema.as_deref())
        && location.is_schema_from_url
        && !has_store(connection, schema, &prefix).await?
        && has_format_1_store(connection, default, &prefix).await?
    {
        let cause = format!(
            "the URL names the schema {schema}, but an earlier release ignored that and kept its store in {default}"
        );
        return reject(cause, "choose between them with `schema` in the config, or --schema");
    }
    let Some(schema) = location.schema().map(str::to_owned).or(current_schema) else {
        return reject("no schema on its search path exists".into(), "name one with --schema");
    };
    let qualified_prefix = format!("{}.{prefix}", quote_identifier(&schema));
    Ok(TableNames { schema, prefix, qualified_prefix })
}

async fn has_store(connection: &mut PgConnection, schema: &str, prefix: &str) -> Result<bool> {
    let sql = format!(
        "SELECT count(*) FROM information_schema.tables WHERE table_name = '{prefix}migrations'
         AND table_schema = convert_from(decode('{}', 'hex'), 'UTF8')",
        hex::encode(schema)
    );
    fetch_one(connection, &sql).await
}

/// Whether `schema` has a store that was created at format 1. A later release applies the first two
/// migrations in one transaction.
async fn has_format_1_store(
    connection: &mut PgConnection,
    schema: &str,
    prefix: &str,
) -> Result<bool> {
    let sql = format!(
        "SELECT (count(*) = count(DISTINCT applied_at))::int::bigint
         FROM {}.{prefix}migrations WHERE format <= 2",
        quote_identifier(schema)
    );
    Ok(has_store(connection, schema, prefix).await? && fetch_one(connection, &sql).await?)
}

pub(super) async fn find_old_snapshot(
    store: &Store,
    min_age: Duration,
) -> Result<Option<OldSnapshot>> {
    let mut session = Session::open_reader(store).await?;
    session.fetch_optional(SELECT_OLD_SNAPSHOT, &values![min_age.as_micros() as i64]).await
}
