//! The file lock that proves a supervisor's death to other processes on its host.
//!
//! A supervisor locks its own directory and shares the lock with its keeper. The lock is released
//! only when both have exited, and the keeper exits only after every worker. Temporary-file cleaners
//! skip a locked directory.

use std::fs::{self, File, TryLockError};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use super::store::Store;
use crate::store::types::{Error, Result};

pub struct RunLock {
    token: String,
    directory: PathBuf,
    file: File,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Liveness {
    Alive,
    Dead,
    /// The lock's directory is on another host, or was deleted.
    Unknown,
}

impl RunLock {
    pub fn new(store: &Store) -> Result<Self> {
        let token = format!("{:016x}", fastrand::u64(..));
        let directory = get_lock_directory(store, &token);
        let file = fs::create_dir(&directory)
            .and_then(|()| File::open(&directory))
            .and_then(|file| file.lock().map(|()| file))
            .map_err(|source| Error::Io {
                action: format!("lock {}", directory.display()),
                source,
            })?;
        Ok(Self { token, directory, file })
    }

    /// A random identifier of this supervisor process.
    pub fn token(&self) -> &str {
        &self.token
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Dropping the lock instead keeps the directory, which recovery needs to detect a crash.
    pub fn remove_directory(self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}

impl AsFd for RunLock {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

pub(crate) fn check_liveness(store: &Store, token: &str) -> Liveness {
    match File::open(get_lock_directory(store, token)).map(|directory| directory.try_lock_shared())
    {
        Ok(Ok(())) => Liveness::Dead,
        Ok(Err(TryLockError::WouldBlock)) => Liveness::Alive,
        _ => Liveness::Unknown,
    }
}

pub(crate) fn remove_run_lock(store: &Store, token: &str) {
    if check_liveness(store, token) == Liveness::Dead {
        let _ = fs::remove_dir_all(get_lock_directory(store, token));
    }
}

fn get_lock_directory(store: &Store, token: &str) -> PathBuf {
    // `token` may come from the database, so it must not be able to name another path.
    let token: String = token.chars().filter(char::is_ascii_hexdigit).collect();
    if let Some(path) = store.location().database.build_sibling_path(&format!("-run-{token}")) {
        return path;
    }
    // With the boot id in the name, an unlocked copy on a cloned disk does not indicate a death.
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let name = format!("shiftboss-{}-{token}", boot_id.get(..8).unwrap_or_default());
    // Under systemd, a private /tmp is deleted when the supervisor exits.
    let runtime_directory =
        std::env::var_os("RUNTIME_DIRECTORY").and_then(|list| std::env::split_paths(&list).next());
    runtime_directory.unwrap_or_else(std::env::temp_dir).join(name)
}
