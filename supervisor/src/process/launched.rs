//! Detecting the exit of a worker that is not the supervisor's child, but a launcher's descendant.
//!
//! Most launchers exit with their worker. Some, such as `node --watch`, outlive it.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::Pid;
use procfs::process::Process;
use shiftboss_worker::child::Exit;

/// The process identified by the `pid` field of a `ready` line.
pub(super) struct LaunchedWorker {
    process: Process,
    pidfd: OwnedFd,
    /// Started when the worker exits. It expires if the launcher does not exit too.
    timer: TimerFd,
    has_exited: bool,
}

impl LaunchedWorker {
    /// Registers the worker with `epoll` under `token`. Returns `None` if `pid` is not a descendant
    /// of `launcher`, as when it is from another PID namespace, or on Linux before 5.3.
    pub(super) fn watch_process(
        pid: i32,
        launcher: Pid,
        epoll: &Epoll,
        token: u64,
    ) -> Option<Self> {
        let get_parent = |pid: &i32| Some(Process::new(*pid).ok()?.stat().ok()?.ppid);
        let mut ancestors = std::iter::successors(get_parent(&pid), get_parent);
        if pid == launcher.as_raw() || !ancestors.any(|ancestor| ancestor == launcher.as_raw()) {
            return None;
        }
        let (process, pidfd) = (Process::new(pid).ok()?, open_pidfd(pid).ok()?);
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).ok()?;
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, token);
        epoll.add(&timer, event).and_then(|()| epoll.add(&pidfd, event)).ok()?;
        Some(Self { process, pidfd, timer, has_exited: false })
    }

    /// Handles an event for this worker's token. Returns true once the worker has exited and
    /// `launcher_timeout` has passed since.
    pub(super) fn handle_event(&mut self, launcher_timeout: Duration) -> bool {
        let expiration = Expiration::OneShot(launcher_timeout.into());
        std::mem::replace(&mut self.has_exited, true)
            || self.timer.set(expiration, TimerSetTimeFlags::empty()).is_err()
    }

    /// Returns `None` while the worker runs, and before Linux 6.15 once its launcher has reaped it.
    pub(super) fn get_exit(&self) -> Option<Exit> {
        let zombie = self.process.stat().ok().filter(|stat| stat.state == 'Z');
        let status = zombie.and_then(|stat| stat.exit_code);
        status.or_else(|| read_wait_status(&self.pidfd)).map(Exit::from_wait_status)
    }

    pub(super) fn unwatch_process(self, epoll: &Epoll) {
        let _ = epoll.delete(&self.pidfd);
        let _ = epoll.delete(&self.timer);
    }
}

#[allow(unsafe_code)]
fn open_pidfd(pid: i32) -> io::Result<OwnedFd> {
    // SAFETY: the system call takes no pointer.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

#[allow(unsafe_code)]
fn read_wait_status(pidfd: &OwnedFd) -> Option<i32> {
    let exit_flag = u64::from(libc::PIDFD_INFO_EXIT);
    // SAFETY: the struct holds only integers.
    let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
    info.mask = exit_flag;
    // SAFETY: the descriptor is open, and the request writes at most one `pidfd_info`.
    let code = unsafe { libc::ioctl(pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
    (code == 0 && info.mask & exit_flag != 0).then_some(info.exit_code)
}
