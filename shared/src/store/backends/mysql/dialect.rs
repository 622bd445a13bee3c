//! MySQL's SQL fragments and error codes.

use sqlx::{error::DatabaseError, mysql::MySqlDatabaseError};

use crate::store::backends::backend::{AdminStatements, SchemaStatements};
use crate::store::engine::{Capabilities, Conflict, Dialect};
use crate::store::types::QueryErrorKind;

const COMMIT: &str = "COMMIT; SET wait_timeout = 28800";

pub(super) static DIALECT: Dialect = Dialect {
    capabilities: Capabilities {
        is_networked: true,
        has_notifications: false,
        has_ready_blocks: false,
        has_parameterized_scripts: false,
        has_next_key_locks: true,
        min_bulk_rows: None,
        max_fast_path_jobs: 0,
    },
    // `wait_timeout` releases an unresponsive host's locks, which recovery needs.
    begin_write: "SET wait_timeout = 10; START TRANSACTION",
    begin_read: "SET wait_timeout = 10; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ;
        START TRANSACTION READ ONLY",
    set_short_idle_timeout: "; SET wait_timeout = 1",
    shard: "CAST(CONNECTION_ID() % 64 AS bigint)",
    commit: COMMIT,
    commit_and_notify: COMMIT,
    share_lock: "LOCK IN SHARE MODE",
    select_priority_ranks: "WITH tiers AS (SELECT DISTINCT queue, tier FROM @ready WHERE queue = ?)",
    has_row_value_seek: false,
    inbox_row_version: "''",
    upsert_alias: "",
    format_conflict_clause,
};

pub(super) static ADMIN_STATEMENTS: AdminStatements = AdminStatements {
    migrations: [
        include_str!("../../../../migrations/mysql/001_jobs.sql"),
        include_str!("../../../../migrations/mysql/002_declarations.sql"),
    ],
    find_table: "SELECT 1 FROM information_schema.tables WHERE table_schema = ? AND table_name = ?",
    schema: Some(SchemaStatements {
        lock_migrations: "DO GET_LOCK('shiftboss migrations', 86400)",
        unlock_migrations: Some("COMMIT; DO RELEASE_LOCK('shiftboss migrations')"),
        quote_identifier,
    }),
    drop_functions: "",
    select_version: "SELECT concat(IF(VERSION() LIKE '%MariaDB%', 'MariaDB ', 'MySQL '), VERSION())",
    durability_checks: &[
        ("innodb_flush_log_at_trx_commit", "1", "{system}innodb_flush_log_at_trx_commit IN (1, 3)"),
        (
            "sync_binlog",
            "1",
            "{system}log_bin = 0 OR {system}sync_binlog = 1 OR {system}innodb_flush_log_at_trx_commit = 3",
        ),
    ],
};

fn format_conflict_clause(columns: &[&str], conflict: Conflict) -> String {
    let (Conflict::Replace(key_count) | Conflict::Add(key_count)) = conflict else {
        return format!("ON DUPLICATE KEY UPDATE {0} = {0}", columns[0]);
    };
    let assignments = Vec::from_iter(columns[key_count..].iter().map(|column| match conflict {
        Conflict::Add(_) => format!("{column} = {column} + VALUES({column})"),
        _ => format!("{column} = VALUES({column})"),
    }));
    format!("ON DUPLICATE KEY UPDATE {}", assignments.join(", "))
}

pub(super) fn quote_identifier(identifier: &str) -> String {
    format!("`{}`", identifier.replace('`', "``"))
}

fn get_error_number(error: &dyn DatabaseError) -> Option<u16> {
    error.try_downcast_ref().map(MySqlDatabaseError::number)
}

pub(super) fn is_duplicate_column(error: &dyn DatabaseError) -> bool {
    get_error_number(error) == Some(1060)
}

pub(super) fn classify_error(error: &dyn DatabaseError) -> QueryErrorKind {
    match get_error_number(error) {
        // A changed record, a lock wait timeout and a deadlock.
        Some(1020 | 1205 | 1213) => QueryErrorKind::Deadlock,
        // The connection was killed, or closed for inactivity.
        Some(1927 | 4031) => QueryErrorKind::Disconnection,
        // The size of a row, a packet or the binlog cache; an invalid string; a CHECK constraint.
        Some(1118 | 1153 | 1197 | 1301 | 1366 | 3819) => QueryErrorKind::DataRejection,
        _ => QueryErrorKind::from_sqlstate(&error.code().unwrap_or_default()),
    }
}
