//! Checks that the database supports the required features and settings.

use std::time::Duration;

use super::connections::{listen_for_wakeups, read_database_time};
use crate::model::Timestamp;
use crate::store::backends::get_backend;
use crate::store::engine::{Session, Store, Transaction};
use crate::store::types::{Error, Health, OldSnapshot, PinnedLog, Result};

const WAKEUP_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_TEST_ROW: &str = "SELECT name FROM @locks WHERE name = 'doctor' FOR UPDATE SKIP LOCKED";

pub async fn check_health(store: &Store) -> Result<Health> {
    let statements = get_backend(store).get_admin_statements();
    let mut session = Session::open_reader(store).await?;
    let engine = session.fetch_one(statements.select_version, &[]).await?;
    let mut non_durable_setting = None;
    for &(name, required_value, expression) in statements.durability_checks {
        if session.fetch_one::<Option<bool>>(&format!("SELECT {expression}"), &[]).await?
            != Some(true)
        {
            non_durable_setting.get_or_insert((name, required_value));
        }
    }
    drop(session);

    let (sent_at, database_time) = (Timestamp::read_host_clock(), read_database_time(store).await?);
    let clock_skew = sent_at.0.midpoint(Timestamp::read_host_clock().0) - database_time.0;
    let listener = listen_for_wakeups(store).await;
    let write_result = commit_test_write(store).await;
    let wakeup_result = match listener.transpose().filter(|_| write_result.is_ok()) {
        Some(Ok(mut listener)) => Some(
            tokio::time::timeout(WAKEUP_TIMEOUT, listener.wait_for_wakeup(2 * WAKEUP_TIMEOUT))
                .await
                .map_or(Err(Error::Timeout(WAKEUP_TIMEOUT)), |result| result.map(drop)),
        ),
        other => other.map(|result| result.map(drop)),
    };
    Ok(Health { engine, non_durable_setting, write_result, wakeup_result, clock_skew })
}

async fn commit_test_write(store: &Store) -> Result<()> {
    let mut transaction = Transaction::begin_write(store).await?;
    transaction.execute(LOCK_TEST_ROW, &[]).await?;
    transaction.acquire_locks(&["doctor"]).await?;
    transaction.changes.should_wake = true;
    transaction.send_commit("", &[]).await
}

/// Returns the oldest transaction that has blocked vacuum for at least `min_age`.
pub async fn find_old_snapshot(store: &Store, min_age: Duration) -> Result<Option<OldSnapshot>> {
    get_backend(store).find_old_snapshot(store, min_age).await
}

/// Truncates an oversized write-ahead log, or returns its size if a reader prevents that.
pub async fn truncate_wal(store: &Store) -> Result<Option<PinnedLog>> {
    get_backend(store).truncate_wal(store).await
}
