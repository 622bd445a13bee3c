//! The HTTP server for the API, the event stream, the Prometheus metrics and the dashboard.

mod auth;
mod body;
mod connections;
mod dashboard;
mod events;
mod handlers;
mod history;
mod openapi;
mod prometheus;
mod response;
mod router;
mod state;
mod upload_budget;

use std::{os::fd::OwnedFd, rc::Rc, time::Duration};

pub(crate) use auth::RootUser;
use connections::{Connections, Phase};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use shiftboss_shared::model::Moment;
use shiftboss_shared::operations::EnqueueBatcher;
use shiftboss_shared::store::{self, Store};
use state::ServerState;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio::task::{LocalSet, spawn_local};
use tokio_io_timeout::TimeoutStream;

use crate::config::{Config, PayloadBudget};

const LISTEN_BACKLOG: u32 = 4096;
const MIN_WARNING_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds the time to receive a request's headers, the idle time between requests, and the time
/// that a write may block.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(15);
/// Bounds the wait for in-flight requests at shutdown.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct ListenerConfig {
    pub(crate) socket: std::net::TcpListener,
    pub(crate) base_path: String,
    pub(crate) root_user: Option<RootUser>,
    pub(crate) payload_budget: PayloadBudget,
}

/// Serves requests until `shutdown_signal` completes.
pub(crate) async fn run_server(
    ListenerConfig { socket, base_path, root_user, payload_budget }: ListenerConfig,
    store: Store,
    config: Config,
    shutdown_signal: impl Future<Output = ()>,
) -> std::io::Result<()> {
    let (listener, store) =
        (register_listener(socket)?, store::policy::with_local_policy(&store, &config.policy));
    let (batcher, commit_task) = EnqueueBatcher::new(store.clone());
    let server = Rc::new(ServerState {
        auth: auth::Authenticator::new(root_user, store.clone(), format!("{base_path}/")),
        store,
        config,
        base_path,
        router: router::build_router(),
        batcher,
        history: Rc::default(),
        openapi_json: Default::default(),
        connections: Connections::new(payload_budget.get_max_http_bytes()).into(),
        write_permits: Semaphore::new(4),
        read_permits: Semaphore::new(4),
        large_request_lock: Default::default(),
        stream_permits: Semaphore::new(32),
        is_stopping: false.into(),
    });
    let (tasks, graceful) = (LocalSet::new(), GracefulShutdown::new());
    tasks.spawn_local(commit_task);
    tasks.spawn_local(history::run_sampler(server.store.clone(), Rc::clone(&server.history)));
    let serve_connections = async {
        tokio::select! {
            () = shutdown_signal => server.is_stopping.set(true),
            () = accept_connections(listener, &server, &graceful) => {}
        }
        let _ = tokio::time::timeout(SHUTDOWN_TIMEOUT, graceful.shutdown()).await;
    };
    tasks.run_until(serve_connections).await;
    Ok(())
}

/// Raises the standard library's backlog of 128. The kernel drops the connection attempts beyond
/// it, and each of those clients waits a second before it retries.
fn register_listener(listener: std::net::TcpListener) -> std::io::Result<TcpListener> {
    listener.set_nonblocking(true)?;
    TcpSocket::from_std_stream(OwnedFd::from(listener).into()).listen(LISTEN_BACKLOG)
}

async fn accept_connections(
    listener: TcpListener,
    server: &Rc<ServerState>,
    graceful: &GracefulShutdown,
) {
    let mut next_warning_at = Moment(0);
    loop {
        let (socket, peer) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                if next_warning_at <= Moment::now() {
                    next_warning_at = Moment::now() + MIN_WARNING_INTERVAL;
                    tracing::warn!("cannot accept a connection: {error}");
                }
                // Workers or webhooks may have exhausted the process's file descriptors.
                server.connections.free_descriptors().await;
                continue;
            }
        };
        let connection = server.connections.register_connection().await;
        let _ = socket.set_nodelay(true);
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(CLIENT_TIMEOUT));
        let service = service_fn({
            let (server, connection) = (Rc::clone(server), Rc::clone(&connection));
            move |request| {
                connection.set_phase(Phase::Processing);
                let (server, connection) = (Rc::clone(&server), Rc::clone(&connection));
                // A separate task completes the operation even if the client disconnects.
                spawn_local(handlers::handle_request(server, connection, peer.ip(), request))
            }
        });
        let protocol = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(CLIENT_TIMEOUT)
            .max_buf_size(64 << 10)
            .serve_connection(TokioIo::new(Box::pin(socket)), service);
        let protocol = graceful.watch(protocol);
        spawn_local(async move {
            tokio::select! {
                biased;
                () = connection.wait_for_close() => {}
                _ = protocol => connection.request_close(),
            }
        });
    }
}
