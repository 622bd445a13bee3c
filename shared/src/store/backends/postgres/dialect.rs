//! PostgreSQL's SQL fragments and error codes.

use core::fmt::NumBuffer;

use sqlx::AssertSqlSafe;
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgDatabaseError, PgSeverity};

use crate::store::backends::backend::{AdminStatements, SchemaStatements};
use crate::store::backends::standard_sql;
use crate::store::engine::{Capabilities, Dialect, TableNames, expand_directive};
use crate::store::types::{QueryErrorKind, hash_text};

const NOW: &str = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint";
const MAX_IDENTIFIER_LENGTH: usize = 63;

pub(super) static DIALECT: Dialect = Dialect {
    capabilities: Capabilities {
        is_networked: true,
        has_notifications: true,
        has_ready_blocks: true,
        has_parameterized_scripts: false,
        has_next_key_locks: false,
        // For fewer rows, `INSERT` is faster than the extra round trip of `COPY`.
        min_bulk_rows: Some(5),
        max_fast_path_jobs: usize::MAX,
    },
    // The planner settings force index scans, because a queue's statistics are always stale. The
    // timeouts release an unresponsive host's locks, and end a lock wait whose client has timed out. `LOCAL`
    // makes them safe through a pooler.
    begin_write: "BEGIN ISOLATION LEVEL READ COMMITTED;
        SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
        SET LOCAL enable_sort = off; SET LOCAL work_mem = '32MB'; SET LOCAL lock_timeout = '20s';
        SET LOCAL idle_in_transaction_session_timeout = '10s'; SET LOCAL tcp_user_timeout = '10s'",
    begin_read: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
        SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off;
        SET LOCAL enable_sort = off; SET LOCAL lock_timeout = '20s';
        SET LOCAL idle_in_transaction_session_timeout = '10s'",
    set_short_idle_timeout: "; SET LOCAL idle_in_transaction_session_timeout = '500ms'",
    shard: "(pg_backend_pid() % 64)::bigint",
    commit: "COMMIT",
    commit_and_notify: "NOTIFY {channel}; COMMIT",
    share_lock: "FOR KEY SHARE",
    select_priority_ranks: standard_sql::SELECT_PRIORITY_RANKS,
    has_row_value_seek: true,
    inbox_row_version: "xmin::text",
    upsert_alias: standard_sql::UPSERT_ALIAS,
    format_conflict_clause: standard_sql::format_conflict_clause,
};

/// The settings of `begin_write`, for statements outside a transaction. They are startup parameters,
/// which a pooler rejects or ignores, so they never apply to another program's session.
pub(super) const DIRECT_SETTINGS: [(&str, &str); 9] = [
    ("lock_timeout", "20s"),
    ("tcp_user_timeout", "10s"),
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_sort", "off"),
    ("jit", "off"),
    ("work_mem", "32MB"),
    ("plan_cache_mode", "force_generic_plan"),
    ("default_transaction_isolation", "read committed"),
];

pub(super) static ADMIN_STATEMENTS: AdminStatements = AdminStatements {
    migrations: [
        include_str!("../../../../migrations/postgres/001_jobs.sql"),
        include_str!("../../../../migrations/postgres/002_declarations.sql"),
    ],
    find_table: "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = ?",
    schema: Some(SchemaStatements {
        lock_migrations: "SET LOCAL lock_timeout = 0;
            SELECT pg_advisory_xact_lock(hashtext('shiftboss migrations'))",
        unlock_migrations: None,
        quote_identifier,
    }),
    drop_functions: "DROP FUNCTION @claim, @enqueue, @notify_inbox CASCADE; DROP SEQUENCE @notify_from;",
    select_version: "SELECT 'PostgreSQL ' || current_setting('server_version')",
    durability_checks: &[
        ("fsync", "on", "(current_setting('fsync') = 'on')::int::bigint"),
        (
            "synchronous_commit",
            "on",
            "(current_setting('synchronous_commit') <> 'off')::int::bigint",
        ),
    ],
};

pub(super) fn quote_identifier(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}

/// Returns the qualified name of the `jobs` table, or its hash if that is too long.
pub(super) fn get_channel_name(names: &TableNames) -> String {
    let name = format!("{}.{}jobs", names.schema, names.prefix);
    if name.len() <= MAX_IDENTIFIER_LENGTH { name } else { hash_text(&name)[..32].to_owned() }
}

pub(super) fn translate_sql(names: &TableNames, sql: &str) -> AssertSqlSafe<String> {
    let sql = expand_directive(sql, "{by ", |_| String::new());
    let sql = expand_directive(&sql, "{bytes ", |column| {
        format!("convert_to(CAST({column} AS text), 'SQL_ASCII')")
    });
    let sql = sql.replace("IN ?", "= ANY(?)").replace("{now}", NOW);
    let sql = names.render_sql(&sql, |text, number| {
        text.push('$');
        text.push_str(number.format_into(&mut NumBuffer::new()));
    });
    AssertSqlSafe(sql.replace("{channel}", &quote_identifier(&get_channel_name(names))))
}

pub(super) fn has_severity(error: &dyn DatabaseError, severity: PgSeverity) -> bool {
    error.try_downcast_ref::<PgDatabaseError>().is_some_and(|error| error.severity() == severity)
}

pub(super) fn classify_error(error: &dyn DatabaseError) -> QueryErrorKind {
    match &*error.code().unwrap_or_default() {
        "25P03" | "57P05" => QueryErrorKind::IdleTimeout,
        _ if has_severity(error, PgSeverity::Fatal) => QueryErrorKind::Disconnection,
        "40P01" => QueryErrorKind::Deadlock,
        "26000" | "42P05" => QueryErrorKind::PreparedStatementMismatch,
        code => QueryErrorKind::from_sqlstate(code),
    }
}
