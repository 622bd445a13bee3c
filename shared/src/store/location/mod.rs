//! The location of a store: a database, and the schema and table prefix that separate
//! installations.

mod connection_string;
mod libpq_files;
pub(super) mod mysql;
mod parameters;
pub(super) mod postgres;
mod sqlite;
#[cfg(test)]
mod tests;
mod url_syntax;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use connection_string::{ConnectionString, Syntax};
use mysql::MysqlOptions;
use parameters::GetVariable;
use postgres::PostgresOptions;

use crate::model::Invalid;

const POSTGRES_SCHEMES: &[&str] = &[
    "postgres",
    "postgresql",
    "postgis",
    "pg",
    "pgsql",
    "psql",
    "pdo-pgsql",
    "timescale",
    "timescalegis",
];
const MYSQL_SCHEMES: &[&str] =
    &["mysql", "mariadb", "mysql2", "trilogy", "mysqlgis", "mysql-connector", "pdo-mysql"];
const SQLITE_SCHEMES: &[&str] = &["sqlite", "sqlite3", "spatialite", "pdo-sqlite", "file"];

#[derive(Clone)]
pub enum Database {
    Sqlite(PathBuf),
    Postgres { url: String, options: Arc<PostgresOptions> },
    Mysql { url: String, options: Arc<MysqlOptions> },
}

impl Database {
    /// Parses a connection string or a SQLite path, with this process's environment. Relative
    /// paths are resolved against `directory`.
    pub fn parse(text: &str, directory: &Path) -> Result<Self, Invalid> {
        let get_variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        Self::parse_with_environment(text, directory, &get_variable)
    }

    /// Like [`Self::parse`], with `HOME` and the `PG*` variables from `get_variable`.
    pub fn parse_with_environment(
        text: &str,
        directory: &Path,
        get_variable: GetVariable,
    ) -> Result<Self, Invalid> {
        // No message repeats `text`, which may hold a password.
        let reject = |reason: &str| {
            Err(Invalid(format!(
                "{reason}; give a postgres:// or mysql:// URL, or the path of a SQLite file"
            )))
        };
        let parse_postgres = |start, syntax| {
            let ConnectionString { text: url, parameters } =
                ConnectionString::parse(text, start, syntax, directory)?;
            let options = PostgresOptions::new(parameters, url.starts_with("jdbc:"), get_variable)?;
            Ok(Self::Postgres { url, options: options.into() })
        };
        let parse_mysql = |start, syntax| {
            let ConnectionString { text: url, parameters } =
                ConnectionString::parse(text, start, syntax, directory)?;
            Ok(Self::Mysql { url, options: MysqlOptions::new(parameters)?.into() })
        };
        let is_scheme = |word: &str| word.chars().all(|c| c.is_alphanumeric() || "+-_".contains(c));
        let url = text.strip_prefix("jdbc:").unwrap_or(text);
        let Some((scheme, remainder)) = url.split_once(':').filter(|(scheme, _)| is_scheme(scheme))
        else {
            return match text {
                _ if text.trim().is_empty() => reject("the database is set, but empty"),
                _ if connection_string::has_libpq_keywords(text) => {
                    parse_postgres(0, Syntax::Keywords)
                }
                _ if connection_string::has_other_syntax(text) => {
                    reject("the database is neither a URL nor a path")
                }
                _ => Ok(Self::Sqlite(directory.join(text).components().collect())),
            };
        };
        // SQLAlchemy names its driver after a plus sign.
        let dialect = scheme.split('+').next().unwrap_or(scheme).to_lowercase();
        let rest_start = text.len() - remainder.len();
        let (start, syntax) = match remainder {
            _ if remainder.starts_with("//") => (rest_start + 2, Some(Syntax::Url)),
            _ => {
                (rest_start, connection_string::has_pdo_keywords(remainder).then_some(Syntax::Pdo))
            }
        };
        match (dialect.as_str(), syntax) {
            ("", _) if remainder == "memory:" => Err(sqlite::create_memory_error()),
            (name, _) if SQLITE_SCHEMES.contains(&name) => {
                sqlite::parse_url(name, remainder, directory).map(Self::Sqlite)
            }
            (name, Some(syntax)) if POSTGRES_SCHEMES.contains(&name) => {
                parse_postgres(start, syntax)
            }
            (name, Some(syntax)) if MYSQL_SCHEMES.contains(&name) => parse_mysql(start, syntax),
            (name, None) if POSTGRES_SCHEMES.contains(&name) || MYSQL_SCHEMES.contains(&name) => {
                reject("the database URL lacks its //")
            }
            _ => reject(&format!("the database scheme {scheme:?} is not supported")),
        }
    }

    /// Returns the resolved path of a file database with `suffix` appended, or `None` for a server.
    pub(super) fn build_sibling_path(&self, suffix: &str) -> Option<PathBuf> {
        let Self::Sqlite(path) = self else { return None };
        let mut name = path.canonicalize().unwrap_or_else(|_| path.clone()).into_os_string();
        name.push(suffix);
        Some(name.into())
    }

    /// The result is valid from any working directory, and may contain a password.
    pub fn to_connection_string(&self) -> std::ffi::OsString {
        match self {
            Self::Sqlite(path) => path.into(),
            Self::Postgres { url, .. } | Self::Mysql { url, .. } => url.into(),
        }
    }
}

/// Never shows a password.
impl fmt::Display for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(f),
            Self::Postgres { options, .. } => {
                write!(f, "postgres://{}@{}/{}", options.user, options.hosts, options.database)
            }
            Self::Mysql { options, .. } => {
                write!(f, "mysql://{}@{}/{}", options.user, options.hosts, options.database)
            }
        }
    }
}

#[derive(Clone)]
pub struct Location {
    pub database: Database,
    /// Whether writers wake the supervisors, which otherwise only poll.
    pub wakeups: bool,
    schema: Option<String>,
    pub(super) is_schema_from_url: bool,
    prefix: String,
}

impl Location {
    pub const DEFAULT_PREFIX: &str = "shiftboss_";

    /// `schema` overrides the one that the connection string names.
    pub fn new(
        database: Database,
        schema: Option<String>,
        prefix: Option<String>,
    ) -> Result<Self, Invalid> {
        let prefix = prefix.unwrap_or(Self::DEFAULT_PREFIX.into());
        // PostgreSQL truncates identifiers at 63 bytes, and table and index names add up to 23 to
        // the prefix.
        check_identifier("table prefix", &prefix, 40)?;
        let url_schema = match &database {
            Database::Postgres { options, .. } => options.schema.clone(),
            _ => None,
        };
        // The URL's schema is the application's, and has been validated by less strict rules.
        if let Some(name) = schema.as_ref().filter(|_| schema != url_schema) {
            check_identifier("schema", name, 63)?;
        }
        let is_schema_from_url = schema.is_none() && url_schema.is_some();
        Ok(Self {
            database,
            wakeups: true,
            schema: schema.or(url_schema),
            is_schema_from_url,
            prefix,
        })
    }

    pub fn schema(&self) -> Option<&str> {
        self.schema.as_deref()
    }

    pub fn prefix(&self) -> &str {
        &self.prefix
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.database.fmt(f)?;
        if let Some(schema) = &self.schema {
            write!(f, ", schema {schema}")?;
        }
        if self.prefix != Self::DEFAULT_PREFIX {
            write!(f, ", table prefix {}", self.prefix)?;
        }
        Ok(())
    }
}

/// Identifiers are interpolated into SQL, so they must need no quoting on any database.
fn check_identifier(label: &str, text: &str, max_length: usize) -> Result<(), Invalid> {
    let is_letter = |c: char| c.is_ascii_lowercase() || c == '_';
    if text.starts_with(is_letter)
        && text.chars().all(|c| is_letter(c) || c.is_ascii_digit())
        && text.len() <= max_length
    {
        return Ok(());
    }
    Err(Invalid(format!(
        "the {label} {text:?} must be 1 to {max_length} of a-z, 0-9 and _, and not start with a digit"
    )))
}
