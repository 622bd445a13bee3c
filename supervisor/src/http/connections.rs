//! Tracks the open connections and the memory that each holds.
//!
//! File descriptors and memory are bounded. When either is exhausted, stalled connections are
//! closed, so that other clients do not wait for those connections' timeouts.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use shiftboss_shared::model::Moment;
use tokio::sync::{Mutex, MutexGuard, Notify};

use super::upload_budget::{SMALL_BODY_BYTES, UploadBudget};

const MAX_CONNECTIONS: u64 = 1024;
/// The grace period for a new connection's first request.
const MIN_IDLE_TIME: Duration = Duration::from_millis(100);
/// A transfer is stalled if it transfers fewer than [`SMALL_BODY_BYTES`] in this time.
const MIN_STALL_TIME: Duration = Duration::from_secs(1);
const RECHECK_INTERVAL: Duration = Duration::from_millis(20);

/// Variants are ordered by eviction priority when file descriptors are exhausted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// Waiting for a request, or for the rest of its headers.
    Idle,
    Uploading,
    Downloading,
    /// Waiting for memory. The request has changed nothing.
    Queued,
    /// Running a request or streaming events. It is never closed to free a resource.
    Processing,
}

/// A bounded resource that connections hold.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ResourceKind {
    Descriptors,
    UploadMemory,
    ResponseMemory,
}

#[derive(Default)]
pub(super) struct Connections {
    /// An entry lasts until both the socket and its last request have ended.
    entries: RefCell<HashMap<u64, Weak<Connection>>>,
    last_id: Cell<u64>,
    /// Bounds the total size of the large request bodies, except for the one in the reserve, and of
    /// the large responses that clients have not read yet.
    max_body_bytes: usize,
    uploads: RefCell<UploadBudget>,
    response_bytes: Cell<usize>,
    /// Held by the request that is first in the queue for response memory.
    response_queue: Mutex<()>,
    /// Indexed by [`ResourceKind`], so that concurrent waiters share one scan of `entries`.
    next_scan_at: [Cell<Moment>; 3],
}

pub(super) struct Connection {
    id: u64,
    connections: Rc<Connections>,
    /// The phase, and the time of the last phase change or progress.
    state: Cell<(Phase, Moment)>,
    /// The size of the large request or response body in memory, or 0.
    buffered_bytes: Cell<usize>,
    is_closed: Cell<bool>,
    close_notifier: Notify,
}

/// Leaves a third of the descriptor limit for the store, workers and webhooks. A supervisor raises
/// the limit after the server has started, so it is read each time.
fn get_max_connections() -> usize {
    let descriptor_limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
    MAX_CONNECTIONS.min(descriptor_limit / 3 * 2) as usize
}

/// Returns once every task that is runnable now has been polled. A yield is not enough: a `LocalSet`
/// polls only part of its queue on each tick, in FIFO order.
async fn wait_for_runnable_tasks() {
    let _ = tokio::task::spawn_local(async {}).await;
}

impl Connections {
    pub(super) fn new(max_body_bytes: usize) -> Self {
        Self { max_body_bytes, ..Self::default() }
    }

    /// Waits until there is capacity for one more connection.
    pub(super) async fn register_connection(self: &Rc<Self>) -> Rc<Connection> {
        let has_capacity = || self.entries.borrow().len() < get_max_connections();
        while !has_capacity() {
            self.close_stalled_connections(ResourceKind::Descriptors, has_capacity).await;
        }
        let connection = Rc::new(Connection {
            id: self.last_id.replace(self.last_id.get() + 1),
            connections: Rc::clone(self),
            state: Cell::new((Phase::Idle, Moment::now())),
            buffered_bytes: Cell::new(0),
            is_closed: Cell::new(false),
            close_notifier: Notify::new(),
        });
        self.entries.borrow_mut().insert(connection.id, Rc::downgrade(&connection));
        connection
    }

    pub(super) async fn free_descriptors(&self) {
        self.close_stalled_connections(ResourceKind::Descriptors, || false).await;
    }

    /// A response that exceeds the free memory is admitted when no other is buffered.
    pub(super) fn has_response_memory(&self, byte_count: usize) -> bool {
        let used = self.response_bytes.get();
        let max_bytes = self.max_body_bytes.saturating_sub(self.uploads.borrow().used_pool_bytes);
        byte_count <= SMALL_BODY_BYTES || used == 0 || used + byte_count <= max_bytes
    }

    /// Waits for [`RECHECK_INTERVAL`], then closes the selected connections that have still made no
    /// progress, unless `is_resolved` returns `true`. During the wait, this thread processes their
    /// pending I/O, and previously closed connections release their resources.
    async fn close_stalled_connections(&self, kind: ResourceKind, is_resolved: impl Fn() -> bool) {
        let (now, next_scan_at) = (Moment::now(), &self.next_scan_at[kind as usize]);
        let mut candidates = Vec::new();
        if next_scan_at.get() <= now {
            next_scan_at.set(now + RECHECK_INTERVAL);
            candidates = self.select_stalled_connections(kind, now);
        }
        tokio::time::sleep(RECHECK_INTERVAL).await;
        wait_for_runnable_tasks().await;
        if is_resolved() {
            return;
        }
        let mut request_count = 0;
        for (connection, state) in candidates {
            if let Some(connection) = connection.upgrade().filter(|open| open.state.get() == state)
            {
                connection.request_close();
                request_count += usize::from(state.0 != Phase::Idle);
            }
        }
        if request_count > 0 {
            let resource = if kind == ResourceKind::Descriptors { "connections" } else { "memory" };
            tracing::warn!("closed {request_count} stalled HTTP requests to free {resource}");
        }
        wait_for_runnable_tasks().await;
    }

    fn select_stalled_connections(
        &self,
        kind: ResourceKind,
        now: Moment,
    ) -> Vec<(Weak<Connection>, (Phase, Moment))> {
        let mut stalled = Vec::from_iter(self.entries.borrow().values().filter_map(Weak::upgrade));
        let max_count = stalled.len().div_ceil(4);
        stalled.retain(|connection| connection.is_stalled(kind, now));
        if kind == ResourceKind::Descriptors {
            stalled.sort_by_key(|connection| connection.state.get());
            let first_phase = stalled.first().map(|connection| connection.state.get().0);
            stalled.retain(|connection| Some(connection.state.get().0) == first_phase);
            stalled.truncate(max_count);
        } else {
            // Closes one connection per scan, to free no more memory than the waiters require.
            stalled.sort_by_key(|connection| Reverse(connection.buffered_bytes.get()));
            stalled.truncate(1);
        }
        stalled.iter().map(|entry| (Rc::downgrade(entry), entry.state.get())).collect()
    }
}

impl Connection {
    /// Also records progress within `phase`.
    pub(super) fn set_phase(&self, phase: Phase) {
        self.state.set((phase, Moment::now()));
    }

    pub(super) fn request_close(&self) {
        self.is_closed.set(true);
        self.close_notifier.notify_waiters();
    }

    pub(super) async fn wait_for_close(&self) {
        if !self.is_closed.get() {
            self.close_notifier.notified().await;
        }
    }

    fn is_stalled(&self, kind: ResourceKind, now: Moment) -> bool {
        let (phase, updated_at) = self.state.get();
        let holds_memory = self.buffered_bytes.get() > 0;
        let holds_resource = match kind {
            ResourceKind::Descriptors => phase != Phase::Processing,
            ResourceKind::UploadMemory => phase == Phase::Uploading && holds_memory,
            ResourceKind::ResponseMemory => phase == Phase::Downloading && holds_memory,
        };
        let min_time = if phase == Phase::Idle { MIN_IDLE_TIME } else { MIN_STALL_TIME };
        holds_resource && !self.is_closed.get() && now.duration_since(updated_at) >= min_time
    }

    /// Closes stalled connections until `is_ready()`. Returns `false` if `self` is closed first.
    async fn wait_for_memory(&self, kind: ResourceKind, is_ready: impl Fn() -> bool) -> bool {
        let (phase, _) = self.state.get();
        while !is_ready() {
            if self.is_closed.get() {
                return false;
            }
            if self.state.get().0 != Phase::Queued {
                self.set_phase(Phase::Queued);
            }
            self.connections.close_stalled_connections(kind, &is_ready).await;
        }
        if self.state.get().0 != phase {
            self.set_phase(phase);
        }
        true
    }

    /// Returns a guard that excludes other waiters from the freed memory, or `None` if the
    /// connection closes first.
    pub(super) async fn wait_for_response_memory(
        &self,
        byte_count: usize,
    ) -> Option<MutexGuard<'_, ()>> {
        self.set_phase(Phase::Queued);
        let guard = tokio::select! {
            guard = self.connections.response_queue.lock() => guard,
            () = self.wait_for_close() => return None,
        };
        self.set_phase(Phase::Processing);
        let is_ready = || self.connections.has_response_memory(byte_count);
        self.wait_for_memory(ResourceKind::ResponseMemory, is_ready).await.then_some(guard)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.connections.entries.borrow_mut().remove(&self.id);
    }
}

/// A request body's share of the upload budget, until it is dropped.
pub(super) struct UploadReservation<'a>(pub(super) &'a Connection);

impl UploadReservation<'_> {
    /// Waits until the body may hold `byte_count` bytes. Returns `false` if the connection closes
    /// first.
    pub(super) async fn reserve_bytes(&self, byte_count: usize) -> bool {
        let Self(connection) = self;
        if byte_count <= SMALL_BODY_BYTES {
            return true;
        }
        connection.buffered_bytes.set(byte_count);
        let Connections { uploads, max_body_bytes, response_bytes, .. } = &*connection.connections;
        let is_ready = || {
            let pool_bytes = max_body_bytes.saturating_sub(response_bytes.get());
            uploads.borrow_mut().try_reserve_bytes(connection.id, byte_count, pool_bytes)
        };
        connection.wait_for_memory(ResourceKind::UploadMemory, is_ready).await
    }
}

impl Drop for UploadReservation<'_> {
    fn drop(&mut self) {
        if self.0.buffered_bytes.take() > 0 {
            self.0.connections.uploads.borrow_mut().release_body(self.0.id);
        }
    }
}

/// A response's share of the response budget. Dropping it sets the connection's phase to `Idle`.
pub(super) struct ResponseReservation {
    pub(super) connection: Rc<Connection>,
    byte_count: usize,
}

impl ResponseReservation {
    pub(super) fn new(connection: Rc<Connection>, byte_count: usize) -> Self {
        let byte_count = if byte_count > SMALL_BODY_BYTES { byte_count } else { 0 };
        connection.connections.response_bytes.update(|used| used + byte_count);
        connection.buffered_bytes.set(byte_count);
        Self { connection, byte_count }
    }
}

impl Drop for ResponseReservation {
    fn drop(&mut self) {
        self.connection.connections.response_bytes.update(|used| used - self.byte_count);
        self.connection.buffered_bytes.set(0);
        self.connection.set_phase(Phase::Idle);
    }
}
