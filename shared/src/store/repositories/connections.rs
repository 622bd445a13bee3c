//! Connection set-up, the database's clock, and wake-ups.

use std::time::Duration;

use crate::model::Timestamp;
use crate::store::backends::{WakeupListener, get_backend};
use crate::store::engine::{Session, Store};
use crate::store::types::Result;

const MIN_CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Enables the fast paths, at the cost of detecting a pooler. Later calls to a server time out after
/// `call_timeout`, clamped to between 5 and 20 seconds.
pub async fn configure_long_lived_store(store: &Store, call_timeout: Duration) -> Result<()> {
    *store.pool().call_timeout.lock() =
        Some(call_timeout.clamp(MIN_CALL_TIMEOUT, Session::MAX_NETWORK_TIMEOUT));
    let mode = get_backend(store).detect_connection_mode(store).await?;
    *store.pool().mode.lock() = mode;
    Ok(())
}

pub async fn read_database_time(store: &Store) -> Result<Timestamp> {
    Session::open_reader(store).await?.fetch_one("SELECT {now}", &[]).await
}

/// Returns `None` unless [`Store::has_wakeups`].
pub async fn listen_for_wakeups(store: &Store) -> Result<Option<Box<dyn WakeupListener>>> {
    match store.has_wakeups() {
        true => get_backend(store).listen_for_wakeups(store).await.map(Some),
        false => Ok(None),
    }
}

/// Stops the inbox's wake-ups for `duration`, during which the caller must read the inbox regularly.
pub async fn suspend_inbox_wakeups(store: &Store, duration: Duration) -> Result<()> {
    match store.has_wakeups() {
        true => get_backend(store).suspend_inbox_wakeups(store, duration).await,
        false => Ok(()),
    }
}
