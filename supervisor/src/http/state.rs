//! The state that all requests share. They run on one thread.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use hyper::body::Bytes;
use shiftboss_shared::{operations::EnqueueBatcher, store::Store};
use tokio::sync::{Mutex, Semaphore};

use super::{auth::Authenticator, connections::Connections, history::History, router::Router};
use crate::config::Config;

pub(super) struct ServerState {
    pub(super) store: Store,
    pub(super) config: Config,
    /// Empty, or a path without a trailing slash.
    pub(super) base_path: String,
    pub(super) router: Router,
    pub(super) auth: Authenticator,
    pub(super) batcher: EnqueueBatcher,
    pub(super) history: Rc<RefCell<History>>,
    pub(super) openapi_json: OnceCell<Bytes>,
    pub(super) connections: Rc<Connections>,
    /// Bounds concurrent write operations, and therefore database connections.
    pub(super) write_permits: Semaphore,
    /// Bounds the memory of the read operations that wait for a database connection between queries.
    pub(super) read_permits: Semaphore,
    pub(super) large_request_lock: Mutex<()>,
    pub(super) stream_permits: Semaphore,
    pub(super) is_stopping: Cell<bool>,
}
