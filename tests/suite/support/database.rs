//! The databases that tests run on.

use std::{fs, path::PathBuf};

pub const ALL_DATABASES: [Db; 3] = [Db::Sqlite, Db::Postgres, Db::Mysql];
pub const SERVER_DATABASES: [Db; 2] = [Db::Postgres, Db::Mysql];
pub const POSTGRES: [Db; 1] = [Db::Postgres];
pub const MYSQL: [Db; 1] = [Db::Mysql];
/// Also the group for tests that do not depend on the database.
pub const SQLITE: [Db; 1] = [Db::Sqlite];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Db {
    Sqlite,
    Postgres,
    /// MariaDB or MySQL, depending on the first `mysqld` on PATH.
    Mysql,
}

impl Db {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Sqlite => "sqlite",
            Self::Postgres => "postgres",
            Self::Mysql => "mysql",
        }
    }

    /// Returns `None` if this database's server programs are installed.
    pub(super) fn get_skip_reason(self) -> Option<String> {
        let (program, name) = match self {
            Self::Sqlite => return None,
            Self::Postgres => ("initdb", "PostgreSQL"),
            Self::Mysql => ("mysqld", "MariaDB"),
        };
        find_program(program)
            .is_none()
            .then(|| format!("{name}'s server programs are not installed"))
    }
}

/// Searches PATH, and then Debian's server directories, for the program `name`.
pub(super) fn find_program(name: &str) -> Option<PathBuf> {
    let mut versions: Vec<_> = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().collect();
    versions.sort_by_key(|entry| entry.as_ref().map(fs::DirEntry::file_name).ok());
    let debian = versions.into_iter().flatten().rev().map(|entry| entry.path().join("bin"));
    let path = std::env::var_os("PATH").unwrap_or_default();
    let directories = std::env::split_paths(&path).chain(debian).chain(["/usr/sbin".into()]);
    directories.map(|directory| directory.join(name)).find(|program| program.exists())
}
