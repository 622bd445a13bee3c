//! The idle connections of a store, and the limits on their concurrent use.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::driver::{Connection, ConnectionMode};
use super::write_lock::WriteLock;
use crate::model::Moment;

/// Routers silently drop a connection that has been idle for about five minutes.
const MAX_NETWORK_IDLE_TIME: Duration = Duration::from_secs(240);

/// Each role has its own connections, so a heartbeat never waits for one, and SQLite's single
/// writer keeps its page cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConnectionRole {
    Read,
    Write,
    Heartbeat,
}

type IdleConnection = (Box<dyn Connection>, Moment);

pub(crate) struct ConnectionPool {
    pub(crate) mode: Mutex<ConnectionMode>,
    /// The timeout of each call, once the store is prepared for long use.
    pub(crate) call_timeout: Mutex<Option<Duration>>,
    /// Until this time, a listener that watches a local file ignores writes to it.
    pub(crate) wakeups_resume_at: Mutex<Moment>,
    /// Reads are short, so they share a few connections. A reader must not open a second session.
    pub(super) read_permits: Arc<Semaphore>,
    pub(super) write_lock: WriteLock,
    is_networked: bool,
    idle_by_role: Mutex<[Vec<IdleConnection>; 3]>,
}

impl ConnectionPool {
    pub(super) fn new(is_networked: bool) -> Self {
        let read_permits = Semaphore::new(if is_networked { 2 } else { 1 }).into();
        let (mode, call_timeout, wakeups_resume_at, write_lock, idle_by_role) = Default::default();
        Self {
            mode,
            call_timeout,
            wakeups_resume_at,
            read_permits,
            write_lock,
            is_networked,
            idle_by_role,
        }
    }

    pub(crate) fn return_connection(&self, role: ConnectionRole, connection: Box<dyn Connection>) {
        self.idle_by_role.lock()[role as usize].push((connection, Moment::now()));
    }

    /// Returns an idle connection and the time of its last use.
    pub(super) fn take_connection(&self, role: ConnectionRole) -> Option<IdleConnection> {
        let idle = &mut self.idle_by_role.lock()[role as usize];
        idle.retain(|(_, since)| !self.is_networked || since.elapsed() < MAX_NETWORK_IDLE_TIME);
        idle.pop()
    }

    /// Drops the idle connections after a failure that probably affects them too. The heartbeat's
    /// is kept, because the server may not accept a replacement.
    pub(super) fn discard_suspect_connections(&self) {
        let mut idle_by_role = self.idle_by_role.lock();
        idle_by_role[ConnectionRole::Read as usize].clear();
        idle_by_role[ConnectionRole::Write as usize].clear();
    }

    pub(super) async fn close_connections(&self) {
        let idle_by_role = std::mem::take(&mut *self.idle_by_role.lock());
        for (connection, _) in idle_by_role.into_iter().flatten() {
            let _ = connection.close().await;
            // A tunnel must forward the termination message before the process exits, or the server
            // logs an aborted connection. The first yield polls for I/O, and the second runs its task.
            tokio::task::yield_now().await;
            tokio::task::yield_now().await;
        }
    }
}
