//! SQLite's SQL fragments.

use sqlx::AssertSqlSafe;

use crate::store::backends::backend::AdminStatements;
use crate::store::backends::standard_sql;
use crate::store::engine::{Capabilities, Dialect, TableNames, expand_directive};

const NOW: &str = "CAST(round(unixepoch('subsec') * 1000) AS INTEGER) * 1000";

pub(super) static DIALECT: Dialect = Dialect {
    capabilities: Capabilities {
        is_networked: false,
        has_notifications: true,
        has_ready_blocks: false,
        has_parameterized_scripts: true,
        has_next_key_locks: false,
        min_bulk_rows: None,
        max_fast_path_jobs: 1,
    },
    begin_write: "BEGIN IMMEDIATE",
    begin_read: "BEGIN",
    set_short_idle_timeout: "",
    shard: "0",
    commit: "COMMIT",
    commit_and_notify: "COMMIT",
    share_lock: "",
    select_priority_ranks: standard_sql::SELECT_PRIORITY_RANKS,
    has_row_value_seek: true,
    inbox_row_version: "hex(concat_ws(char(10), quote(handler), quote(queue), quote(priority), quote(payload)))",
    upsert_alias: standard_sql::UPSERT_ALIAS,
    format_conflict_clause: standard_sql::format_conflict_clause,
};

pub(super) static ADMIN_STATEMENTS: AdminStatements = AdminStatements {
    migrations: [
        include_str!("../../../../migrations/sqlite/001_jobs.sql"),
        include_str!("../../../../migrations/sqlite/002_declarations.sql"),
    ],
    find_table: "SELECT 1 FROM sqlite_schema WHERE '' = ? AND name = ?",
    schema: None,
    drop_functions: "",
    select_version: "SELECT 'SQLite ' || sqlite_version()",
    durability_checks: &[("journal_mode", "WAL", "journal_mode = 'wal' FROM pragma_journal_mode")],
};

pub(super) fn translate_sql(names: &TableNames, sql: &str) -> AssertSqlSafe<String> {
    let sql = expand_directive(sql, "{by ", |_| String::new());
    let sql = expand_directive(&sql, "{bytes ", |column| format!("CAST({column} AS BLOB)"))
        .replace("IN ?", "IN (SELECT value FROM json_each(?))")
        .replace("FOR UPDATE", "")
        .replace("SKIP LOCKED", "")
        .replace("{now}", NOW);
    AssertSqlSafe(names.render_sql(&sql, |text, _| text.push('?')))
}
