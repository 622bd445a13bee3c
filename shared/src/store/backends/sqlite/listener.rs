//! Sends wake-ups by touching the database file, and receives them with inotify. An application's
//! inbox rows are detected as writes to the write-ahead log.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use async_trait::async_trait;
use nix::fcntl::{AT_FDCWD, FcntlArg, fcntl};
use nix::libc::{F_RDLCK, F_UNLCK, SEEK_SET, flock};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use tokio::time::sleep;

use super::database_file::get_path;
use crate::model::Moment;
use crate::read_readiness::ReadReadiness;
use crate::store::backends::backend::WakeupListener;
use crate::store::engine::Store;
use crate::store::location::Location;
use crate::store::types::{Error, Result, Wakeup};

/// The byte of the `-shm` file that a writer locks, in SQLite's WAL file format.
const WRITE_LOCK_OFFSET: i64 = 120;
const MIN_LOCK_POLL_INTERVAL: Duration = Duration::from_micros(20);
/// Consecutive writers may leave no visible gap, so a wake-up is sent after this long regardless.
const MAX_COMMIT_WAIT: Duration = Duration::from_millis(4);

struct FileWatch {
    readiness: ReadReadiness,
    inotify: Inotify,
}

impl FileWatch {
    fn new(path: PathBuf, flags: AddWatchFlags) -> io::Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        inotify.add_watch(&path, flags)?;
        Ok(Self { readiness: ReadReadiness::new(&inotify)?, inotify })
    }

    /// Discards the pending events, and returns their flags.
    fn take_events(&self) -> AddWatchFlags {
        let events = std::iter::from_fn(|| self.inotify.read_events().ok()).flatten();
        events.map(|event| event.mask).collect()
    }

    async fn wait_for_events(&self) -> io::Result<AddWatchFlags> {
        loop {
            self.readiness.wait_for_data().await?;
            if let Some(flags) = Some(self.take_events()).filter(|flags| !flags.is_empty()) {
                return Ok(flags);
            }
        }
    }
}

struct LogWatch {
    watch: FileWatch,
    /// Never closed, because that would release this process's locks on the file.
    shm_file: &'static File,
    /// The log was written, and the writer may not have committed yet.
    is_commit_pending: bool,
}

impl LogWatch {
    fn new(location: &Location) -> io::Result<Self> {
        let path = get_path(&location.database).canonicalize()?;
        let add_suffix = |suffix: &str| {
            let mut path = path.clone();
            path.as_mut_os_string().push(suffix);
            path
        };
        let watch = FileWatch::new(add_suffix("-wal"), AddWatchFlags::IN_MODIFY)?;
        let shm_file = Box::leak(File::open(add_suffix("-shm"))?.into());
        Ok(Self { watch, shm_file, is_commit_pending: false })
    }

    /// A commit is visible only after its sync, which inotify does not report. So this polls the write
    /// lock, without acquiring it, which would block the application's writers.
    async fn wait_for_commit(&mut self, store: &Store) -> io::Result<()> {
        loop {
            let delay = store.pool().wakeups_resume_at.lock().duration_since(Moment::now());
            if delay.is_zero() {
                break;
            }
            sleep(delay).await;
        }
        // SQLite deletes the log when its last connection closes.
        if !self.is_commit_pending
            && self.watch.wait_for_events().await?.contains(AddWatchFlags::IN_IGNORED)
        {
            return Err(io::Error::other("its write-ahead log was deleted"));
        }
        self.is_commit_pending = true;
        let shm_file = self.shm_file;
        match find_writer(shm_file)? {
            None => {}
            Some(pid) if pid == std::process::id() as i32 => sleep(Duration::from_millis(1)).await,
            // The runtime's timers have a resolution of 1 ms.
            Some(_) => tokio::task::spawn_blocking(|| wait_for_unlock(shm_file)).await??,
        }
        let is_deleted = self.watch.take_events().contains(AddWatchFlags::IN_IGNORED);
        self.is_commit_pending = find_writer(shm_file)?.is_some();
        if is_deleted { Err(io::Error::other("its write-ahead log was deleted")) } else { Ok(()) }
    }
}

/// Returns the process that holds the write lock. Unlike `F_GETLK`, `F_OFD_GETLK` also finds this one.
fn find_writer(shm_file: &File) -> io::Result<Option<i32>> {
    let (l_type, l_whence) = (F_RDLCK as i16, SEEK_SET as i16);
    let mut lock = flock { l_type, l_whence, l_start: WRITE_LOCK_OFFSET, l_len: 1, l_pid: 0 };
    fcntl(shm_file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok((lock.l_type != F_UNLCK as i16).then_some(lock.l_pid))
}

fn wait_for_unlock(shm_file: &File) -> io::Result<()> {
    let started_at = Moment::now();
    while find_writer(shm_file)?.is_some() && started_at.elapsed() < MAX_COMMIT_WAIT {
        thread::sleep(MIN_LOCK_POLL_INTERVAL.max(started_at.elapsed() / 16));
    }
    Ok(())
}

struct FileListener {
    store: Store,
    database: FileWatch,
    log: LogWatch,
}

/// Must not open the file: closing any of its descriptors releases the process's locks on it.
pub(super) fn send_wakeup(location: &Location) {
    if location.wakeups {
        let (path, now) = (get_path(&location.database), TimeSpec::UTIME_NOW);
        // If this fails, polling finds the jobs.
        let _ = utimensat(AT_FDCWD, path, &now, &now, UtimensatFlags::FollowSymlink);
    }
}

fn to_watch_error(source: io::Error) -> Error {
    Error::Io { action: "watch the store's file".into(), source }
}

pub(super) fn listen_for_wakeups(store: &Store) -> Result<Box<dyn WakeupListener>> {
    let path = get_path(&store.location().database).into();
    let database = FileWatch::new(path, AddWatchFlags::IN_ATTRIB).map_err(to_watch_error)?;
    let log = LogWatch::new(store.location()).map_err(to_watch_error)?;
    Ok(Box::new(FileListener { store: store.clone(), database, log }))
}

#[async_trait]
impl WakeupListener for FileListener {
    async fn wait_for_wakeup(&mut self, _check_interval: Duration) -> Result<Wakeup> {
        let result = tokio::select! {
            biased;
            result = self.database.wait_for_events() => result.map(|_| Wakeup::Jobs),
            result = self.log.wait_for_commit(&self.store) => result.map(|()| Wakeup::Inbox),
        };
        result.map_err(to_watch_error)
    }
}
