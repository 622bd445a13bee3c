//! Creates the database file and maintains its write-ahead log.

use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use super::busy_handler::BUSY_TIMEOUT;
use crate::model::Moment;
use crate::store::engine::{ConnectionRole, Row, Session, Store};
use crate::store::location::{Database, Location};
use crate::store::types::{Error, PinnedLog, Result};

/// The log is truncated to this size when it restarts, and checkpointed if it grows larger.
pub(super) const MAX_WAL_BYTES: u64 = 32 << 20;
/// The setgid and group-write bits.
const GROUP_SHARED_MODE: u32 = 0o2020;

pub(super) fn get_path(database: &Database) -> &Path {
    let Database::Sqlite(path) = database else { unreachable!("expected SQLite") };
    path
}

pub(super) fn ensure_file(location: &Location, may_create: bool) -> Result<()> {
    let path = get_path(&location.database);
    if path.try_exists().unwrap_or(true) {
        return Ok(());
    } else if !may_create {
        return Err(Error::Missing(location.to_string()));
    }
    match create_file(path) {
        Err(source) if source.kind() != ErrorKind::AlreadyExists => {
            Err(Error::Io { action: format!("create {}", path.display()), source })
        }
        _ => Ok(()),
    }
}

/// Other users get no access to payloads, and SQLite copies the mode to its auxiliary files. In a
/// group-shared directory, the group gets write access regardless of the creator's umask.
fn create_file(path: &Path) -> io::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o660).open(path)?;
    let directory_mode = std::path::absolute(path)?.with_file_name(".").metadata()?.mode();
    if directory_mode & GROUP_SHARED_MODE == GROUP_SHARED_MODE {
        file.set_permissions(Permissions::from_mode(0o660))?;
    }
    Ok(())
}

/// The mode is persistent, but a restored backup lacks it. The pragma ignores the busy timeout, so
/// it is retried.
pub(super) async fn enable_wal(store: &Store) -> Result<()> {
    let started_at = Moment::now();
    loop {
        let mut session = Session::open(store, ConnectionRole::Write).await?;
        let Err(error) = session.run_script("PRAGMA journal_mode = WAL").await else {
            return Ok(());
        };
        let is_locked =
            error.as_database_error().is_some_and(|cause| cause.message().contains("locked"));
        if !is_locked || started_at.elapsed() >= BUSY_TIMEOUT {
            return Err(error);
        }
        drop(session);
        tokio::time::sleep(Duration::from_millis(fastrand::u64(1..20))).await;
    }
}

pub(super) async fn truncate_wal(store: &Store) -> Result<Option<PinnedLog>> {
    let wal_path = store.location().database.build_sibling_path("-wal").unwrap_or_default();
    let bytes = fs::metadata(wal_path).map_or(0, |metadata| metadata.len());
    if bytes <= MAX_WAL_BYTES {
        return Ok(None);
    }
    // The checkpoint blocks writers while it waits for readers, so its busy timeout is short.
    let mut session = Session::open(store, ConnectionRole::Write).await?;
    let rows =
        session.run_script("PRAGMA busy_timeout = 50; PRAGMA wal_checkpoint(TRUNCATE)").await?;
    session.discard_connection();
    let is_blocked = rows.last().map(Row::decode).transpose()? == Some(true);
    Ok(is_blocked.then_some(PinnedLog { bytes }))
}
