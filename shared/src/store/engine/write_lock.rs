//! Serializes this process's writers to a file database, and leaves gaps for other processes.
//!
//! SQLite has no queue for its write lock: a blocked writer retries on a timer. Shiftboss's writers retry every
//! 10 ms, and an application's at most every 25 ms for its first 128 ms. So a process that has held
//! the lock for most of the last 100 ms pauses for more than 25 ms.

use std::{sync::Arc, time::Duration};

use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::model::Moment;

const MAX_NET_HOLD_TIME: Duration = Duration::from_millis(90);
const PAUSE_DURATION: Duration = Duration::from_millis(26);

#[derive(Default)]
pub(super) struct WriteLock(Arc<Mutex<LockUsage>>);

#[derive(Default)]
struct LockUsage {
    /// The time that the lock was held, minus the time that it was free.
    net_hold_time: Duration,
    /// When the lock was last acquired or released.
    changed_at: Moment,
}

pub(super) struct WriteGuard(OwnedMutexGuard<LockUsage>);

impl WriteLock {
    pub(super) async fn acquire_guard(&self) -> WriteGuard {
        let mut usage = Arc::clone(&self.0).lock_owned().await;
        let idle_time = usage.changed_at.elapsed();
        usage.net_hold_time = usage.net_hold_time.saturating_sub(idle_time);
        if usage.net_hold_time >= MAX_NET_HOLD_TIME {
            tokio::time::sleep(PAUSE_DURATION.saturating_sub(idle_time)).await;
            usage.net_hold_time = Duration::ZERO;
        }
        usage.changed_at = Moment::now();
        WriteGuard(usage)
    }
}

impl Drop for WriteGuard {
    fn drop(&mut self) {
        let hold_time = self.0.changed_at.elapsed();
        self.0.net_hold_time += hold_time;
        self.0.changed_at = Moment::now();
    }
}
