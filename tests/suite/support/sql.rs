//! A direct SQL connection, like an application's or an operator's.

use std::time::Duration;

use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{
    AssertSqlSafe, Connection as _, MySqlConnection, PgConnection, Row as _, SqliteConnection,
};
use tokio::runtime::{Builder, Runtime};

use super::database::Db;

enum Connection {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
    Mysql(MySqlConnection),
}

pub struct SqlConnection {
    connection: Connection,
    runtime: Runtime,
}

impl SqlConnection {
    pub fn try_connect(db: Db, database: &str) -> Option<Self> {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let connection = runtime.block_on(async {
            match db {
                Db::Sqlite => {
                    let options = SqliteConnectOptions::new().filename(database);
                    let options = options.busy_timeout(Duration::from_secs(30));
                    SqliteConnection::connect_with(&options).await.map(Connection::Sqlite)
                }
                Db::Postgres => PgConnection::connect(database).await.map(Connection::Postgres),
                Db::Mysql => MySqlConnection::connect(database).await.map(Connection::Mysql),
            }
        });
        Some(Self { connection: connection.ok()?, runtime })
    }

    /// Runs the statements in `sql`, and returns each row as text with its columns joined by `|`.
    #[track_caller]
    pub fn run_sql(&mut self, sql: &str) -> Vec<String> {
        self.try_run_sql(sql).unwrap()
    }

    pub fn try_run_sql(&mut self, sql: &str) -> sqlx::Result<Vec<String>> {
        macro_rules! fetch_rows {
            ($connection:expr) => {{
                let rows = sqlx::raw_sql(AssertSqlSafe(sql)).fetch_all($connection);
                let rows = self.runtime.block_on(rows)?;
                let texts = rows.iter().map(|row| {
                    let get_cell =
                        |index| row.try_get_unchecked::<Option<String>, _>(index).unwrap();
                    (0..row.len())
                        .map(|index| get_cell(index).unwrap_or_default())
                        .collect::<Vec<_>>()
                });
                Ok(texts.map(|cells| cells.join("|")).collect())
            }};
        }
        match &mut self.connection {
            Connection::Sqlite(connection) => fetch_rows!(connection),
            Connection::Postgres(connection) => fetch_rows!(connection),
            Connection::Mysql(connection) => fetch_rows!(connection),
        }
    }

    #[track_caller]
    pub fn query_integer(&mut self, sql: &str) -> i64 {
        self.run_sql(sql)[0].parse().unwrap()
    }
}
