//! Chooses a server and a transport, and sets up the session.

use sqlx::{ConnectOptions, MySqlConnection, mysql::MySqlSslMode};

use super::handshake::run_handshake;
use crate::store::engine::Row;
use crate::store::location::mysql::{MysqlOptions, SslMode};
use crate::store::network::{ConnectError, FailureKind, Host, Tunnel};

/// Overrides each server default that would change a statement's result. `READ COMMITTED` takes no
/// gap locks, so claims and inserts do not block each other.
///
/// Only MariaDB executes the first comment, and only MySQL the second. Without them, a long id list
/// would cause a table scan.
const SESSION_SETTINGS: &str = "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 1, time_zone = '+00:00',
        completion_type = 0, innodb_lock_wait_timeout = 15, wait_timeout = 28800, foreign_key_checks = 1,
        unique_checks = 1, sql_safe_updates = 0, sql_auto_is_null = 0, sql_big_selects = 1,
        sql_select_limit = 18446744073709551615
        /*M! , in_predicate_conversion_threshold = 0 */ /*!80000 , range_optimizer_max_mem_size = 0 */";

pub(super) async fn open_connection(
    options: &MysqlOptions,
) -> Result<MySqlConnection, ConnectError> {
    options.hosts.try_each_host(|host| connect_host(options, host)).await
}

async fn connect_host(options: &MysqlOptions, host: Host) -> Result<MySqlConnection, ConnectError> {
    let mut connection = open_transport(options, &host).await?;
    sqlx::raw_sql(SESSION_SETTINGS).execute(&mut connection).await?;
    if options.hosts.has_alternatives() {
        let row = sqlx::raw_sql("SELECT @@read_only").fetch_one(&mut connection).await?;
        if !matches!(Row::Mysql(row).decode(), Ok("0" | "OFF")) {
            return Err(ConnectError::new("the server is read-only", "check the list of hosts"));
        }
    }
    Ok(connection)
}

/// Uses the tunnel only if a certificate must be verified, so the default settings avoid its
/// overhead.
async fn open_transport(
    options: &MysqlOptions,
    host: &Host,
) -> Result<MySqlConnection, ConnectError> {
    let driver_mode = match options.ssl_mode {
        SslMode::Disabled => Some(MySqlSslMode::Disabled),
        SslMode::Preferred if host.is_socket() => Some(MySqlSslMode::Disabled),
        SslMode::Preferred if options.tls.is_encryption_only() => Some(MySqlSslMode::Preferred),
        SslMode::Required if options.tls.is_encryption_only() => Some(MySqlSslMode::Required),
        _ => None,
    };
    if let Some(mode) = driver_mode {
        let driver_options = options.driver_options.clone().ssl_mode(mode).port(host.port);
        let driver_options = match host.address {
            Some(address) => {
                driver_options.host(&address.to_string()).tls_sni_servername(&host.name)
            }
            None => driver_options.socket(&host.name),
        };
        match driver_options.connect().await.map_err(ConnectError::from) {
            // The driver's TLS fails on an X.509 v1 certificate, even without verification.
            Err(error) if error.kind == FailureKind::Tls => {}
            result => return result,
        }
    }
    let tunnel = Tunnel::bind("")?;
    let driver_options =
        options.driver_options.clone().socket(&tunnel.path).ssl_mode(MySqlSslMode::Disabled);
    // Boxed, since most connections do not need this large future.
    Box::pin(tunnel.open(driver_options.connect(), |local| run_handshake(options, host, local)))
        .await
}
