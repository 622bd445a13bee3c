//! Runs one command to completion: writes its input, reads its output, and terminates its orphans.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::PIPE_BUF;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::unistd::{Pid, getpid};
use shiftboss_shared::model::{Moment, Tail};
use signal_hook::consts::{SIGCHLD, SIGTERM};
use signal_hook::{flag, low_level};

use crate::child::{Exit, ReapResult, reap_child, set_nonblocking};
use crate::tree::{ProcessTreeSelector, terminate_tree};

/// The time that a command's remaining subprocesses, such as a `tee`, have to exit unsignalled.
const ORPHAN_EXIT_TIMEOUT: Duration = Duration::from_millis(100);
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

/// The runner's signal state and read buffer.
pub(super) struct CommandExecutor {
    signals: UnixStream,
    is_idle: Arc<AtomicBool>,
    is_terminated: Arc<AtomicBool>,
    buffer: Vec<u8>,
}

pub(super) struct RunningCommand<'a> {
    executor: &'a mut CommandExecutor,
    pid: Pid,
    input: Option<(PipeWriter, &'a [u8])>,
    output: Option<PipeReader>,
    file: Option<File>,
    file_error: Option<io::Error>,
}

impl CommandExecutor {
    pub(super) fn new() -> io::Result<Self> {
        // As a subreaper, the runner remains an ancestor of every process that a command starts.
        prctl::set_child_subreaper(true)?;
        let (is_idle, is_terminated) = (Arc::new(AtomicBool::new(true)), Arc::default());
        flag::register_conditional_default(SIGTERM, Arc::clone(&is_idle))?;
        flag::register(SIGTERM, Arc::clone(&is_terminated))?;
        let (signals, signal_writer) = UnixStream::pair()?;
        low_level::pipe::register(SIGCHLD, signal_writer.try_clone()?)?;
        low_level::pipe::register(SIGTERM, signal_writer)?;
        Ok(Self { signals, is_idle, is_terminated, buffer: vec![0; 64 << 10] })
    }

    pub(super) fn start_command<'a>(
        &'a mut self,
        mut command: Command,
        input: Option<&'a str>,
        file: Option<File>,
    ) -> io::Result<RunningCommand<'a>> {
        let (output, writer) = io::pipe()?;
        command.stdout(writer.try_clone()?).stderr(writer).stdin(Stdio::inherit());
        let mut unwritten = None;
        if let Some(input) = input {
            let (reader, mut writer) = io::pipe()?;
            command.stdin(reader);
            if input.len() <= PIPE_BUF {
                writer.write_all(input.as_bytes())?;
            } else {
                set_nonblocking(&writer)?;
                unwritten = Some((writer, input.as_bytes()));
            }
        }
        let pid = Pid::from_raw(command.spawn()?.id() as i32);
        self.is_idle.store(false, SeqCst);
        let (input, output) = (unwritten, Some(output));
        Ok(RunningCommand { executor: self, pid, input, output, file, file_error: None })
    }
}

impl RunningCommand<'_> {
    /// Waits for the command to exit, even if other processes keep its pipes open.
    ///
    /// On SIGTERM, passes the output so far to `send_output`, and re-raises the signal after the
    /// command exits, because that exit status must not be reported as the job's result.
    pub(super) fn wait_for_exit(
        mut self,
        tail: &mut Tail,
        mut send_output: impl FnMut(Option<String>),
    ) -> io::Result<Exit> {
        let (mut exit, mut has_sent_output) = (None, false);
        let exit = loop {
            let has_signal = self.poll_pipes(tail, PollTimeout::NONE)?;
            if !has_sent_output && self.executor.is_terminated.load(SeqCst) {
                has_sent_output = true;
                send_output(tail.clone().take_text());
            }
            let has_orphans = has_signal && self.reap_children(&mut exit);
            if let Some(exit) = exit {
                if has_orphans {
                    self.terminate_orphans(tail)?;
                }
                break exit;
            }
        };
        if let Some(output) = &self.output {
            set_nonblocking(output)?;
            // The reads are bounded, because a process that cannot be killed may still be writing.
            (0..32).all(|_| self.read_output(tail));
        }
        if let Some(error) = self.file_error {
            let notice = format!("\n[the file in `output_dir` is incomplete: {error}]\n");
            tail.push_bytes(notice.as_bytes());
        }
        self.executor.is_idle.store(true, SeqCst);
        if self.executor.is_terminated.load(SeqCst) {
            send_output(tail.take_text());
            low_level::emulate_default_handler(SIGTERM)?;
        }
        Ok(exit)
    }

    /// Reaps exited children, storing the command's status in `exit`. Returns whether any remain.
    fn reap_children(&self, exit: &mut Option<Exit>) -> bool {
        loop {
            match reap_child() {
                ReapResult::Child(pid, status) if pid == self.pid => *exit = Some(status),
                ReapResult::Child(..) => {}
                ReapResult::NoneExited => return true,
                ReapResult::NoChildren => return false,
            }
        }
    }

    fn terminate_orphans(&mut self, tail: &mut Tail) -> io::Result<()> {
        let started_at = Moment::now();
        while let Some(remaining) = ORPHAN_EXIT_TIMEOUT.checked_sub(started_at.elapsed()) {
            self.poll_pipes(tail, PollTimeout::from(remaining.as_millis() as u16 + 1))?;
            if !self.reap_children(&mut None) {
                return Ok(());
            }
        }
        terminate_tree(ProcessTreeSelector::from_subreaper(getpid()), KILL_TIMEOUT);
        self.reap_children(&mut None);
        Ok(())
    }

    /// Waits up to `timeout`, then reads and writes the ready pipes. Returns true on a signal.
    fn poll_pipes(&mut self, tail: &mut Tail, timeout: PollTimeout) -> io::Result<bool> {
        let mut fds = vec![PollFd::new(self.executor.signals.as_fd(), PollFlags::POLLIN)];
        fds.extend(self.output.as_ref().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)));
        let input = self.input.as_ref().map(|(pipe, _)| pipe.as_fd());
        fds.extend(input.map(|fd| PollFd::new(fd, PollFlags::POLLOUT)));
        match poll(&mut fds, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
        let is_ready = |index: usize| fds.get(index).and_then(PollFd::any).unwrap_or(false);
        let (has_signal, is_readable) = (is_ready(0), self.output.is_some() && is_ready(1));
        if is_readable {
            self.read_output(tail);
        }
        if let Some((pipe, remaining)) = &mut self.input {
            match pipe.write(remaining) {
                Ok(written) if written < remaining.len() => *remaining = &remaining[written..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                _ => self.input = None,
            }
        }
        if has_signal {
            let _count = self.executor.signals.read(&mut [0; 64])?;
        }
        Ok(has_signal)
    }

    /// Returns whether the pipe may hold more data.
    fn read_output(&mut self, tail: &mut Tail) -> bool {
        let result = self.output.as_mut().map(|pipe| pipe.read(&mut self.executor.buffer));
        let Some(Ok(count @ 1..)) = result else {
            self.output = None;
            return false;
        };
        let bytes = &self.executor.buffer[..count];
        tail.push_bytes(bytes);
        if let Some(Err(error)) = self.file.as_mut().map(|file| file.write_all(bytes)) {
            (self.file, self.file_error) = (None, Some(error));
        }
        true
    }
}
