//! A worker's two protocol pipes. They are FIFOs, so that a worker whose launcher closes
//! descriptors 3 and 4 can open them by path.
//!
//! Paths under `/proc/PID/fd` are unsuitable: descriptor numbers are reused, and the paths cannot be
//! opened by PHP, by another user or from another PID namespace.

use std::fs::{self, File, Permissions};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::{sys::stat::Mode, unistd::mkfifo};
use shiftboss_worker::pipes::{ANSWERS_PIPE_VARIABLE, JOBS_PIPE_VARIABLE};
use tempfile::{TempDir, TempPath};

const DIRECTORY_PREFIX: &str = "shiftboss-pipes-";
/// Preferred because it is in memory: every write to a FIFO updates the inode's modification time.
const MEMORY_DIRECTORY: &str = "/dev/shm";

/// Both ends of one pipe.
pub(super) struct Pipe {
    pub(super) reader: PipeReader,
    pub(super) writer: PipeWriter,
    /// Unlinked on drop. `None` for an anonymous pipe.
    pub(super) path: Option<TempPath>,
}

pub(super) struct ProtocolPipes {
    pub(super) jobs: Pipe,
    pub(super) responses: Pipe,
}

impl ProtocolPipes {
    pub(super) fn create_anonymous_pipe() -> io::Result<Self> {
        let create_pipe = || io::pipe().map(|(reader, writer)| Pipe { reader, writer, path: None });
        Ok(Self { jobs: create_pipe()?, responses: create_pipe()? })
    }

    /// Sets the path variables, or removes those that `command` inherited from an outer supervisor.
    pub(super) fn export_paths(&self, command: &mut Command) {
        let pipes = [(JOBS_PIPE_VARIABLE, &self.jobs), (ANSWERS_PIPE_VARIABLE, &self.responses)];
        for (variable, pipe) in pipes {
            match &pipe.path {
                Some(path) => command.env(variable, path),
                None => command.env_remove(variable),
            };
        }
    }
}

/// Creates FIFOs in a directory that is created on first use and removed on drop.
#[derive(Default)]
pub(super) struct PipeFactory {
    directory: Option<PipeDirectory>,
}

impl PipeFactory {
    /// Falls back to anonymous pipes if no FIFO can be created, as on a read-only file system.
    pub(super) fn create_pipes(&mut self) -> io::Result<ProtocolPipes> {
        // This fails if a temporary-file cleaner has removed the directory.
        if let Some(Ok(pipes)) = self.directory.as_ref().map(PipeDirectory::create_pipes) {
            return Ok(pipes);
        }
        let mut try_parent = |parent: PathBuf| {
            let directory = PipeDirectory::from_parent(&parent)?;
            let pipes = directory.create_pipes()?;
            self.directory = Some(directory);
            Ok(pipes)
        };
        let pipes =
            try_parent(MEMORY_DIRECTORY.into()).or_else(|_| try_parent(std::env::temp_dir()));
        pipes.or_else(|error: io::Error| {
            tracing::warn!(
                "cannot create a FIFO in {MEMORY_DIRECTORY} or TMPDIR ({error}), so the worker \
                 must inherit descriptors 3 and 4"
            );
            ProtocolPipes::create_anonymous_pipe()
        })
    }
}

struct PipeDirectory {
    directory: TempDir,
    /// Marks the directory as in use, for [`remove_stale_directories`] and systemd-tmpfiles.
    _lock: File,
}

impl PipeDirectory {
    fn from_parent(parent: &Path) -> io::Result<Self> {
        remove_stale_directories(parent);
        let directory = tempfile::Builder::new()
            .prefix(DIRECTORY_PREFIX)
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        let lock = File::open(&directory)?;
        lock.try_lock()?;
        // A launcher may switch to another user, who can open a FIFO only by its secret name.
        lock.set_permissions(Permissions::from_mode(0o711))?;
        Ok(Self { directory, _lock: lock })
    }

    /// The supervisor opens its end of each FIFO for both reading and writing. So it gets neither
    /// end of file nor EPIPE between a launcher's `close` and the worker's `open`.
    fn create_pipes(&self) -> io::Result<ProtocolPipes> {
        let (path, writer) = self.create_fifo(0o644)?;
        let reader = OwnedFd::from(File::open(&path)?);
        let jobs = Pipe { reader: reader.into(), writer: writer.into(), path: Some(path) };
        let (path, reader) = self.create_fifo(0o622)?;
        let writer = OwnedFd::from(File::options().write(true).open(&path)?);
        let responses = Pipe { reader: reader.into(), writer: writer.into(), path: Some(path) };
        Ok(ProtocolPipes { jobs, responses })
    }

    /// Returns a FIFO with an unguessable name that is never reused, and a read-write descriptor.
    fn create_fifo(&self, mode: u32) -> io::Result<(TempPath, OwnedFd)> {
        let name = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
        let path = self.directory.path().join(name.trim());
        mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let path = TempPath::try_from_path(path)?;
        fs::set_permissions(&path, Permissions::from_mode(mode))?;
        let fifo = File::options().read(true).write(true).open(&path)?;
        Ok((path, fifo.into()))
    }
}

/// Removes the directories in `parent` that killed supervisors left.
fn remove_stale_directories(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(DIRECTORY_PREFIX.as_bytes())
            && entry.file_type().is_ok_and(|file_type| file_type.is_dir())
            && let Ok(directory) = File::open(entry.path())
            // A directory has this mode only once its owner has taken the lock.
            && directory.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o777 == 0o711)
            && directory.try_lock().is_ok()
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
