//! Retries SQLite's write lock at a steady interval. The default handler backs off to 100 ms, and
//! would then miss the gaps between a busy process's writes.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::time::Duration;

use crate::model::Moment;

pub(super) const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RETRY_DELAY_MS: c_int = 10;

/// Sleeps, and returns whether to retry. It runs on the connection's thread.
pub(super) extern "C" fn handle_busy_lock(_: *mut c_void, retry_count: c_int) -> c_int {
    thread_local!(static STARTED_AT: Cell<Moment> = Cell::default());
    if retry_count == 0 {
        STARTED_AT.set(Moment::now());
    }
    std::thread::sleep(Duration::from_millis((retry_count + 1).min(MAX_RETRY_DELAY_MS) as u64));
    (STARTED_AT.get().elapsed() < BUSY_TIMEOUT).into()
}
