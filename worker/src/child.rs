//! Child processes: reaping, exit statuses, and the parent's ends of their pipes.

use std::{fmt, io, os::fd::AsFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use shiftboss_shared::model::JobError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    /// A launcher reaped the process, and the kernel did not keep its status.
    Unknown,
}

impl Exit {
    /// Decodes a status in the format of `waitpid`.
    pub fn from_wait_status(status: i32) -> Self {
        match libc::WIFSIGNALED(status) {
            true => Self::Signal(libc::WTERMSIG(status)),
            false => Self::Status(libc::WEXITSTATUS(status)),
        }
    }

    /// `process` names the kind of process in the error's message.
    pub fn to_job_error(self, process: &str) -> JobError {
        let kind = match self {
            Self::Status(status) => format!("exit:{status}"),
            Self::Signal(number) => format!("signal:{}", format_signal(number)),
            Self::Unknown => "exit:unknown".into(),
        };
        JobError::new(kind, format!("the {process} {self}"))
    }
}

fn format_signal(number: i32) -> String {
    Signal::try_from(number).map_or(number.to_string(), |signal| signal.as_str().into())
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(libc::SIGKILL) => {
                write!(f, "was killed by SIGKILL, which often means that memory ran out")
            }
            Self::Signal(number) => write!(f, "was killed by {}", format_signal(number)),
            Self::Unknown => write!(f, "exited, and its launcher did not report the status"),
        }
    }
}

pub enum ReapResult {
    Child(Pid, Exit),
    NoneExited,
    NoChildren,
}

/// Reaps one exited child, if there is one, without blocking.
pub fn reap_child() -> ReapResult {
    let mut status = 0;
    // nix's `waitpid` reaps a child killed by a real-time signal, then fails and loses the pid.
    #[allow(unsafe_code)]
    // SAFETY: the pointer is to a live local.
    let pid = unsafe { libc::waitpid(-1, &raw mut status, libc::WNOHANG) };
    match pid {
        0 => ReapResult::NoneExited,
        ..0 => ReapResult::NoChildren,
        _ => ReapResult::Child(Pid::from_raw(pid), Exit::from_wait_status(status)),
    }
}

pub fn set_nonblocking(pipe: impl AsFd) -> io::Result<()> {
    Ok(fcntl(pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(drop)?)
}
