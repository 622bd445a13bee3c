//! Chooses a server and a transport, as libpq does.

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions, PgSslMode};
use sqlx::{Connection as _, Executor, FromRow, PgConnection, Postgres};

use super::{dialect::DIRECT_SETTINGS, handshake::Handshake};
use crate::store::location::Database;
use crate::store::location::postgres::{ChannelBinding, PostgresOptions, SessionTarget, SslMode};
use crate::store::network::{ConnectError, FailureKind, Host, Tunnel};

#[derive(Clone, Copy)]
enum Transport {
    /// The driver connects without the tunnel, with `Prefer` or `Disable`. It verifies nothing.
    Driver(PgSslMode),
    Tunnel {
        uses_tls: bool,
    },
}

/// Returns the transports to try, in order. The tunnel is first only if something must be verified,
/// so the default settings avoid its overhead.
fn list_transports(options: &PostgresOptions, host: &Host) -> Vec<Transport> {
    let restricts_authentication = options.allowed_methods.is_some()
        || options.channel_binding == ChannelBinding::Require
        || host.is_socket() && options.required_peer.is_some();
    let encrypted = Transport::Tunnel { uses_tls: true };
    let plaintext = match restricts_authentication {
        true => Transport::Tunnel { uses_tls: false },
        false => Transport::Driver(PgSslMode::Disable),
    };
    match options.ssl_mode {
        _ if host.is_socket() => vec![plaintext],
        SslMode::Disable => vec![plaintext],
        SslMode::Allow => vec![plaintext, encrypted],
        // The driver's TLS fails on an X.509 v1 certificate, even without verification.
        SslMode::Prefer if options.tls.is_encryption_only() && !restricts_authentication => {
            vec![Transport::Driver(PgSslMode::Prefer), encrypted, plaintext]
        }
        SslMode::Prefer => vec![encrypted, plaintext],
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => vec![encrypted],
    }
}

pub(super) fn get_options(database: &Database) -> &PostgresOptions {
    let Database::Postgres { options, .. } = database else { unreachable!("expected PostgreSQL") };
    options
}

/// `is_direct` adds the session settings that a pooler would not forward.
pub(super) async fn open_connection(
    options: &PostgresOptions,
    is_direct: bool,
) -> Result<PgConnection, ConnectError> {
    let (connection, ..) =
        options.hosts.try_each_host(|host| connect_host(options, host, is_direct)).await?;
    Ok(connection)
}

/// Opens a connection for `LISTEN`, which never reconnects by itself.
pub(super) async fn connect_listener(
    options: &PostgresOptions,
) -> Result<PgListener, ConnectError> {
    // A listener needs a pool, which retries a refused connection instead of reporting it. So an
    // ordinary connection selects the server and the transport first.
    let (probe, host, transport) =
        options.hosts.try_each_host(|host| connect_host(options, host, false)).await?;
    let create_listener = |driver_options| async {
        let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let pool = pool.connect_lazy_with(driver_options);
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.ignore_pool_close_event(true);
        listener.eager_reconnect(false);
        // The call marks the pool as closed. Its future would wait for the listener to end.
        drop(pool.close());
        Ok(listener)
    };
    let connecting = async {
        probe.close().await?;
        let mut listener = open_transport(options, &host, transport, create_listener).await?;
        check_session_target(&mut listener, options.session_target).await?;
        Ok(listener)
    };
    options.hosts.apply_timeout(connecting).await
}

async fn connect_host(
    options: &PostgresOptions,
    host: Host,
    is_direct: bool,
) -> Result<(PgConnection, Host, Transport), ConnectError> {
    let connect_driver = |driver_options: PgConnectOptions| async move {
        let driver_options = match is_direct {
            true => driver_options.options(DIRECT_SETTINGS),
            false => driver_options,
        };
        PgConnection::connect_with(&driver_options).await
    };
    let mut errors = Vec::new();
    for transport in list_transports(options, &host) {
        match open_transport(options, &host, transport, connect_driver).await {
            Ok(mut connection) => {
                check_session_target(&mut connection, options.session_target).await?;
                return Ok((connection, host, transport));
            }
            // The tunnel is tried next, and reports the cause if it also fails.
            Err(error)
                if error.kind == FailureKind::Tls && matches!(transport, Transport::Driver(_)) => {}
            Err(error) if error.kind == FailureKind::Other => {
                errors.push(error);
                break;
            }
            Err(error) => errors.push(error),
        }
    }
    // A missing TLS offer is not reported if the plaintext fallback failed for another reason.
    if errors.len() > 1 {
        errors.retain(|error| error.cause != super::handshake::TLS_UNAVAILABLE);
    }
    Err(ConnectError::merge_attempts(errors))
}

async fn open_transport<T, F: Future<Output = sqlx::Result<T>>>(
    options: &PostgresOptions,
    host: &Host,
    transport: Transport,
    connect_driver: impl FnOnce(PgConnectOptions) -> F,
) -> Result<T, ConnectError> {
    let password = options.find_password(host);
    let driver_options = options.driver_options.clone().port(host.port);
    match transport {
        Transport::Driver(mode) => {
            let driver_options = match host.address {
                Some(address) if host.name.starts_with('/') => {
                    driver_options.host(&address.to_string()).hostaddr(address)
                }
                Some(address) => driver_options.host(&host.name).hostaddr(address),
                None => driver_options.socket(&host.name),
            };
            let password = password.unwrap_or_default();
            Ok(connect_driver(driver_options.password(&password).ssl_mode(mode)).await?)
        }
        Transport::Tunnel { uses_tls } => {
            let tunnel = Tunnel::bind(&format!("/.s.PGSQL.{}", host.port))?;
            let driver =
                connect_driver(driver_options.socket(&tunnel.path).ssl_mode(PgSslMode::Disable));
            let handshake = Handshake { options, host, password };
            // Boxed, since most connections do not need this large future.
            Box::pin(tunnel.open(driver, |local| handshake.run_handshake(local, uses_tls))).await
        }
    }
}

async fn check_session_target(
    connection: impl Executor<'_, Database = Postgres>,
    target: Option<SessionTarget>,
) -> Result<(), ConnectError> {
    let Some(target) = target else { return Ok(()) };
    let sql = "SELECT current_setting('transaction_read_only') = 'on', pg_is_in_recovery()";
    let row = connection.fetch_one(sqlx::raw_sql(sql)).await?;
    let (is_read_only, is_standby): (bool, bool) = FromRow::from_row(&row)?;
    let state = match target {
        SessionTarget::ReadWrite if is_read_only => "read-only",
        SessionTarget::ReadOnly if !is_read_only => "writable",
        SessionTarget::Primary if is_standby => "a standby",
        SessionTarget::Standby if !is_standby => "not a standby",
        _ => return Ok(()),
    };
    Err(ConnectError::new(
        format!("the server is {state}, but target_session_attrs is {target}"),
        "check the list of hosts",
    ))
}
