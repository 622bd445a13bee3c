//! Opens a store, and creates, upgrades or drops its tables.

use std::time::Duration;

use crate::store::backends::{FORMAT, get_backend, select_backend};
use crate::store::engine::{
    Conflict, ConnectionRole, Session, Store, Transaction, retry_on_deadlock, values,
};
use crate::store::location::Location;
use crate::store::types::{Error, Result};

const MIGRATION_TIMEOUT: Duration = Duration::from_secs(3600);
const CREATE_MIGRATIONS_TABLE: &str =
    "CREATE TABLE IF NOT EXISTS @migrations (format bigint PRIMARY KEY, applied_at bigint)";
const FIND_SCHEMA: &str = "SELECT 1 FROM information_schema.schemata WHERE schema_name = ?";

/// Every table, each before those that it references.
const TABLES: &str = "claims instances ready waiting expiries held lines permits rates attempts
    completions buried cancelled cancels progress job_keys inbox receipts schedules ticks policy locks
    burials events metrics audit deliveries spans counts jobs job_ids plans runs run_ids timeline artifacts
    declarations migrations";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Creates or upgrades the store as needed.
    Migrate,
    /// Rejects a store that is missing or not at `FORMAT`.
    Validate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
pub struct MigrationReport {
    /// 0 if the store was created.
    pub format_found: i64,
    pub format: i64,
}

pub async fn open_store(location: Location, access: Access) -> Result<(Store, MigrationReport)> {
    let (backend, may_migrate) = (select_backend(&location.database), access == Access::Migrate);
    backend.ensure_database(&location, may_migrate)?;
    let store = Store::connect(location, backend).await?;
    let mut found = read_format(&mut Session::open(&store, ConnectionRole::Write).await?).await?;
    if may_migrate && found <= FORMAT {
        backend.configure_database(&store).await?;
    }
    if may_migrate && found < FORMAT {
        found = retry_on_deadlock(|| apply_migrations(&store)).await?;
    }
    match found {
        _ if found > FORMAT => Err(Error::TooNew { found, supported: FORMAT }),
        _ if found == FORMAT || may_migrate => {
            Ok((store, MigrationReport { format_found: found, format: FORMAT }))
        }
        0 => Err(Error::Missing(store.location().to_string())),
        _ => Err(Error::Outdated { found, expected: FORMAT }),
    }
}

/// Returns 0 if the store does not exist.
async fn read_format(session: &mut Session) -> Result<i64> {
    let names = session.store.table_names().clone();
    let find_table = get_backend(&session.store).get_admin_statements().find_table;
    let table = format!("{}migrations", names.prefix);
    if session.fetch_rows(find_table, &values![&names.schema, &table]).await?.is_empty() {
        return Ok(0);
    }
    session.fetch_one("SELECT coalesce(max(format), 0) FROM @migrations", &[]).await
}

/// Returns the format that the store had once the migration lock was acquired.
async fn apply_migrations(store: &Store) -> Result<i64> {
    let (backend, schema) = (get_backend(store), &store.table_names().schema);
    let statements = backend.get_admin_statements();
    let mut transaction = Transaction::begin_schema_change(store).await?;
    transaction.timeout = MIGRATION_TIMEOUT;
    if let Some(statements) = &statements.schema {
        transaction.run_script(statements.lock_migrations).await?;
        // `IF NOT EXISTS` would need the privilege to create a schema even if it exists.
        if transaction.fetch_rows(FIND_SCHEMA, &values![schema]).await?.is_empty() {
            let sql = format!("CREATE SCHEMA {}", (statements.quote_identifier)(schema));
            transaction.run_script(&sql).await?;
        }
    }
    let found = read_format(&mut transaction).await?;
    if found == 0 {
        transaction.run_script(CREATE_MIGRATIONS_TABLE).await?;
    }
    for (format, script) in (1..).zip(statements.migrations).skip(found as usize) {
        backend.run_migration(&mut transaction, script).await?;
        let (policy, migration) = ([values![1, 1, "{}"]], [values![format, transaction.now]]);
        transaction.insert_rows("@policy (id, version, document)", &policy, Conflict::Keep).await?;
        transaction.append_rows("@migrations (format, applied_at)", &migration).await?;
    }
    if let Some(sql) = statements.schema.as_ref().and_then(|schema| schema.unlock_migrations) {
        transaction.run_script(sql).await?;
    }
    transaction.send_commit("", &[]).await.map(|()| found)
}

/// Drops this installation's tables, including all jobs.
pub async fn drop_tables(store: &Store) -> Result<()> {
    let drops = TABLES.split_whitespace().map(|table| format!("DROP TABLE IF EXISTS @{table}"));
    let drop_functions = get_backend(store).get_admin_statements().drop_functions;
    let mut transaction = Transaction::begin_schema_change(store).await?;
    transaction.run_script(&format!("{drop_functions}{}", Vec::from_iter(drops).join(";"))).await?;
    transaction.send_commit("", &[]).await
}
