//! Opening the worker's ends of the protocol pipes, by inherited descriptor or by path.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::fd::{FromRawFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use shiftboss_shared::protocol::{JOBS_FD, RESPONSES_FD, WORKER_VARIABLE};

/// The path of the pipe on descriptor 3, for a worker whose launcher does not pass it on.
pub const JOBS_PIPE_VARIABLE: &str = "SHIFTBOSS_JOBS_PIPE";
/// The path of the pipe on descriptor 4.
pub const ANSWERS_PIPE_VARIABLE: &str = "SHIFTBOSS_ANSWERS_PIPE";

/// Returns the jobs pipe and the responses pipe, or `None` if no supervisor started this process or
/// they are already open.
///
/// The path variables stay in the environment, since removing one is unsound while other threads
/// run. The supervisor unlinks both paths when it reads `ready`, so no subprocess can open them.
pub(crate) fn open_pipes() -> io::Result<Option<(File, File)>> {
    static IS_OPEN: AtomicBool = AtomicBool::new(false);
    if std::env::var_os(WORKER_VARIABLE).is_none() || IS_OPEN.swap(true, Ordering::SeqCst) {
        return Ok(None);
    }
    let jobs = open_pipe(JOBS_FD, JOBS_PIPE_VARIABLE, File::options().read(true))?;
    let responses = open_pipe(RESPONSES_FD, ANSWERS_PIPE_VARIABLE, File::options().write(true))?;
    Ok(jobs.zip(responses))
}

fn open_pipe(fd: RawFd, variable: &str, options: &mut OpenOptions) -> io::Result<Option<File>> {
    let get_identity = |metadata: &Metadata| (metadata.dev(), metadata.ino());
    let inherited = fs::metadata(format!("/proc/self/fd/{fd}")).ok();
    let inherited = inherited.filter(|metadata| metadata.file_type().is_fifo());
    // A sandbox can hide the path and still pass the descriptor.
    let by_path =
        std::env::var_os(variable).and_then(|path| Some((fs::metadata(&path).ok()?, path)));
    if let Some((metadata, path)) = by_path
        && inherited.as_ref().map(get_identity) != Some(get_identity(&metadata))
    {
        // Without O_NONBLOCK, opening the FIFO of a dead supervisor would never return.
        let pipe = options.custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?;
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::empty()))?;
        return Ok(Some(pipe));
    }
    if inherited.is_none() {
        return Ok(None);
    }
    #[allow(unsafe_code)]
    // SAFETY: the supervisor opened `fd` for this process, and `open_pipes` takes it only once.
    let pipe = unsafe { File::from_raw_fd(fd) };
    fcntl(&pipe, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    Ok(Some(pipe))
}
