//! Database-specific implementations, with one directory for each.

mod backend;
mod mysql;
mod postgres;
mod sqlite;
mod standard_sql;

pub(crate) use backend::Backend;
pub use backend::{FORMAT, WakeupListener};

use super::{engine::Store, location::Database};

pub(crate) fn select_backend(database: &Database) -> &'static dyn Backend {
    match database {
        Database::Sqlite(_) => &sqlite::SqliteBackend,
        Database::Postgres { .. } => &postgres::PostgresBackend,
        Database::Mysql { .. } => &mysql::MysqlBackend,
    }
}

pub(crate) fn get_backend(store: &Store) -> &'static dyn Backend {
    select_backend(&store.location().database)
}
