//! A loopback TCP proxy that injects network faults between a host and its database.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

pub struct FaultProxy {
    /// The database URL that connects through the proxy.
    pub url: String,
    port: u16,
    state: Arc<Mutex<State>>,
}

/// A fault that a specific request triggers.
#[derive(Clone, Copy)]
pub enum InjectedFault {
    /// Forwards the next COMMIT of a transaction that wrote to `attempts` or `jobs`, and then
    /// blackholes its connection.
    DropCommitResponse,
    DelayBeginResponses(Duration),
    /// Forwards a bulk write to `attempts`, and then blackholes every connection.
    BlackholeOnBulkWrite,
}

#[derive(Default)]
struct State {
    connections: Vec<Arc<Connection>>,
    is_blackhole: bool,
    fault: Option<InjectedFault>,
    trigger_count: usize,
    is_closed: bool,
}

struct Connection {
    client: TcpStream,
    server: TcpStream,
    /// Drops all traffic, including the close of either socket.
    is_blackholed: Mutex<bool>,
    delay: Mutex<Duration>,
}

impl FaultProxy {
    /// `database_url` must name a server on 127.0.0.1.
    pub fn new(database_url: &str) -> Self {
        let (url_prefix, port_and_name) = database_url.split_once("127.0.0.1:").unwrap();
        let (target, name) = port_and_name.split_once('/').unwrap();
        let target = format!("127.0.0.1:{target}");
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.lock().is_closed) {
                let Ok(server) = TcpStream::connect(&target) else { continue };
                [&client, &server].iter().for_each(|socket| drop(socket.set_nodelay(true)));
                let mut state = shared.lock();
                let connection = Arc::new(Connection {
                    client,
                    server,
                    is_blackholed: state.is_blackhole.into(),
                    delay: Default::default(),
                });
                state.connections.retain(|connection| {
                    Arc::strong_count(connection) > 1 || *connection.is_blackholed.lock()
                });
                state.connections.push(Arc::clone(&connection));
                let (response_connection, shared) = (Arc::clone(&connection), Arc::clone(&shared));
                thread::spawn(move || connection.forward_requests(&shared));
                thread::spawn(move || response_connection.forward_responses());
            }
        });
        let ssl_mode = if url_prefix.starts_with("mysql") { "disabled" } else { "disable" };
        Self { url: format!("{url_prefix}127.0.0.1:{port}/{name}?sslmode={ssl_mode}"), port, state }
    }

    /// Returns the `--database` flag that connects through the proxy.
    pub fn format_database_flag(&self) -> String {
        format!("--database '{}'", self.url)
    }

    /// Drops all further traffic on the open connections.
    pub fn blackhole_open_connections(&self) {
        self.state
            .lock()
            .connections
            .iter()
            .for_each(|connection| *connection.is_blackholed.lock() = true);
    }

    /// While `is_blackhole` is set, drops all traffic on open and new connections.
    pub fn set_blackhole(&self, is_blackhole: bool) {
        self.state.lock().is_blackhole = is_blackhole;
        if is_blackhole {
            self.blackhole_open_connections();
        }
    }

    pub fn close_connections(&self) {
        self.state.lock().connections.drain(..).for_each(|connection| connection.close_sockets());
    }

    pub fn inject_fault(&self, fault: Option<InjectedFault>) {
        self.state.lock().fault = fault;
    }

    pub fn get_trigger_count(&self) -> usize {
        self.state.lock().trigger_count
    }
}

impl Connection {
    fn forward_requests(&self, state: &Mutex<State>) {
        let mut has_written = false;
        self.forward_bytes(&self.client, &self.server, |request| {
            let has_text = |text: &str| memchr::memmem::find(request, text.as_bytes()).is_some();
            let (is_begin, is_commit) = (
                has_text("BEGIN") || has_text("START TRANSACTION"),
                has_text("COMMIT\0") || has_text("COMMIT;"),
            );
            has_written =
                (has_written && !is_begin) || has_text("_attempts (") || has_text("_jobs (");
            let mut state = state.lock();
            match state.fault {
                Some(InjectedFault::DropCommitResponse) if is_commit && has_written => {
                    (*self.is_blackholed.lock(), state.fault) = (true, None)
                }
                Some(InjectedFault::DelayBeginResponses(delay)) if is_begin => {
                    *self.delay.lock() = delay
                }
                Some(InjectedFault::BlackholeOnBulkWrite)
                    if has_text("_attempts (") && !has_text("VALUES") =>
                {
                    state
                        .connections
                        .iter()
                        .for_each(|connection| *connection.is_blackholed.lock() = true);
                    (state.is_blackhole, state.fault) = (true, None);
                }
                _ => return,
            }
            state.trigger_count += 1;
        });
    }

    fn forward_responses(&self) {
        self.forward_bytes(&self.server, &self.client, |_| {
            let delay = std::mem::take(&mut *self.delay.lock());
            thread::sleep(delay);
        });
    }

    fn forward_bytes(
        &self,
        mut source: &TcpStream,
        mut destination: &TcpStream,
        mut inspect: impl FnMut(&[u8]),
    ) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            if !*self.is_blackholed.lock() {
                inspect(&buffer[..length]);
                let _ = destination.write_all(&buffer[..length]);
            }
        }
        if !*self.is_blackholed.lock() {
            self.close_sockets();
        }
    }

    fn close_sockets(&self) {
        [&self.client, &self.server]
            .iter()
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.state.lock().is_closed = true;
        self.close_connections();
        // Unblocks the accepting thread.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
