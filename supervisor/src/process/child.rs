//! Non-blocking I/O on one worker's three pipes.

use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::unistd::Pid;
use serde::Deserialize;
use shiftboss_shared::protocol::{MAX_LINE_BYTES, Seq};
use shiftboss_worker::child::{Exit, set_nonblocking};
use tempfile::TempPath;

use super::launched::LaunchedWorker;
use super::lines::LineSplitter;
use super::pipes::ProtocolPipes;
use super::types::{ChildEvent, WorkerKey};

/// The maximum unprivileged pipe capacity, so that one read empties a pipe.
pub(super) const READ_BUFFER_BYTES: usize = 1 << 20;
const MAX_LOG_LINE_BYTES: usize = 8 << 10;

const SOURCE_MASK: u64 = 3 << 62;
const RESPONSES: u64 = 0;
const OUTPUT: u64 = 1 << 62;
const JOBS: u64 = 2 << 62;
const LAUNCHED_WORKER: u64 = 3 << 62;

/// How long a launcher may outlive a worker that was serving. It delays the retry of its jobs.
const LAUNCHER_CRASH_TIMEOUT: Duration = Duration::from_millis(50);
/// How long a launcher may outlive a worker whose input was closed, to run its own cleanup.
const LAUNCHER_EXIT_TIMEOUT: Duration = Duration::from_secs(2);

type EventHandler<'a> = &'a mut dyn FnMut(ChildEvent);

pub(super) struct Child {
    key: WorkerKey,
    pub(super) pid: Pid,
    pub(super) is_reaped: bool,
    /// True before `is_reaped` if a launcher outlives its worker.
    pub(super) is_exit_reported: bool,
    has_written_line: bool,
    launched_worker: Option<LaunchedWorker>,
    /// Dropping a path unlinks it, so that no later process can open that pipe.
    pipe_paths: Vec<TempPath>,
    jobs: Option<PipeWriter>,
    unsent: Vec<u8>,
    /// The length of the prefix of `unsent` that has already been written.
    sent_bytes: usize,
    /// The length of `unsent` in the last `ChildEvent::UnsentBytes`.
    reported_unsent_bytes: usize,
    is_write_blocked: bool,
    /// The last job that was sent to a free slot, and the bytes queued since the start of its line.
    tracked: Option<(Seq, usize)>,
    responses: Option<PipeReader>,
    /// True while `responses` is not in the epoll set.
    pub(super) is_paused: bool,
    response_lines: LineSplitter,
    /// True while the remainder of a line that exceeds `MAX_LINE_BYTES` is discarded.
    is_discarding: bool,
    output: Option<PipeReader>,
    output_lines: LineSplitter,
}

impl Child {
    pub(super) fn new(key: WorkerKey, pid: Pid, pipes: ProtocolPipes, output: PipeReader) -> Self {
        Self {
            key,
            pid,
            is_reaped: false,
            is_exit_reported: false,
            has_written_line: false,
            launched_worker: None,
            pipe_paths: pipes.jobs.path.into_iter().chain(pipes.responses.path).collect(),
            jobs: Some(pipes.jobs.writer),
            unsent: Vec::new(),
            sent_bytes: 0,
            reported_unsent_bytes: 0,
            is_write_blocked: false,
            tracked: None,
            responses: Some(pipes.responses.reader),
            response_lines: LineSplitter::new(MAX_LINE_BYTES),
            is_paused: false,
            is_discarding: false,
            output: Some(output),
            output_lines: LineSplitter::new(MAX_LOG_LINE_BYTES),
        }
    }

    pub(super) fn register_pipes(&self, epoll: &Epoll) -> io::Result<()> {
        self.jobs.iter().try_for_each(set_nonblocking)?;
        for (pipe, kind) in [(&self.responses, RESPONSES), (&self.output, OUTPUT)] {
            let Some(pipe) = pipe else { continue };
            set_nonblocking(pipe)?;
            epoll.add(pipe, EpollEvent::new(EpollFlags::EPOLLIN, self.key.to_bits() | kind))?;
        }
        Ok(())
    }

    pub(super) fn count_partial_bytes(&self) -> usize {
        self.response_lines.count_partial_bytes()
    }

    /// Returns whether `token` is that of the responses pipe, and the `ready` line has been read.
    pub(super) fn can_pause(&self, token: u64) -> bool {
        token & SOURCE_MASK == RESPONSES && self.has_written_line
    }

    pub(super) fn set_paused(&mut self, is_paused: bool, epoll: &Epoll, on_event: EventHandler) {
        let result = self.responses.as_ref().map_or(Ok(()), |pipe| match is_paused {
            true => epoll.delete(pipe),
            false => epoll
                .add(pipe, EpollEvent::new(EpollFlags::EPOLLIN, self.key.to_bits() | RESPONSES)),
        });
        // A resume that fails is retried. A pause cannot fail, because the pipe is registered.
        if result.is_ok() {
            self.is_paused = is_paused;
            on_event(if is_paused { ChildEvent::ReadPaused } else { ChildEvent::ReadResumed });
        }
    }

    /// Handles an epoll event for `token`. Returns whether the pipe may hold more data.
    pub(super) fn handle_ready_pipe(
        &mut self,
        token: u64,
        epoll: &Epoll,
        buffer: &mut [u8],
        on_event: EventHandler,
    ) -> bool {
        match token & SOURCE_MASK {
            RESPONSES => self.read_responses(epoll, buffer, on_event),
            OUTPUT => self.read_output(epoll, buffer, on_event),
            JOBS => {
                self.flush_input(epoll, on_event);
                false
            }
            _ => {
                let is_open = self.jobs.is_some();
                let timeout = if is_open { LAUNCHER_CRASH_TIMEOUT } else { LAUNCHER_EXIT_TIMEOUT };
                let worker = self.launched_worker.as_mut();
                if worker.is_some_and(|worker| worker.handle_event(timeout)) {
                    self.report_exit(Exit::Unknown, epoll, buffer, on_event);
                }
                false
            }
        }
    }

    fn read_responses(&mut self, epoll: &Epoll, buffer: &mut [u8], on_event: EventHandler) -> bool {
        let count = read_pipe(&mut self.responses, epoll, buffer);
        let (responses, remaining) = buffer.split_at_mut(count);
        // Output is reported first, because it belongs to the jobs that these responses end.
        let has_more = self.read_output(epoll, remaining, on_event);
        let mut worker_pid = None;
        self.response_lines.push_bytes(responses, |line, is_complete| {
            if !self.has_written_line && !line.trim_ascii_start().is_empty() {
                self.has_written_line = true;
                worker_pid = parse_ready_pid(line);
            }
            if !std::mem::replace(&mut self.is_discarding, !is_complete) {
                let to_event =
                    if is_complete { ChildEvent::Line } else { ChildEvent::OversizedLine };
                on_event(to_event(line));
            }
        });
        if let Some(pid) = worker_pid.filter(|_| !self.is_reaped) {
            // A worker that sends `pid` has opened both pipes.
            self.pipe_paths.clear();
            let token = self.key.to_bits() | LAUNCHED_WORKER;
            self.launched_worker = LaunchedWorker::watch_process(pid, self.pid, epoll, token);
        }
        has_more
    }

    fn read_output(&mut self, epoll: &Epoll, buffer: &mut [u8], on_event: EventHandler) -> bool {
        let count = read_pipe(&mut self.output, epoll, buffer);
        if count > 0 {
            on_event(ChildEvent::Output(&buffer[..count]));
            let on_line = |line: &[u8], _| on_event(ChildEvent::OutputLine(self.pid, line));
            self.output_lines.push_bytes(&buffer[..count], on_line);
        }
        count == buffer.len()
    }

    pub(super) fn queue_line(&mut self, tracked: Option<Seq>, write: impl FnOnce(&mut Vec<u8>)) {
        let previous_length = self.unsent.len();
        write(&mut self.unsent);
        self.tracked = tracked.map(|seq| (seq, 0)).or(self.tracked);
        if let Some((_, bytes)) = &mut self.tracked {
            *bytes += self.unsent.len() - previous_length;
        }
    }

    pub(super) fn flush_input(&mut self, epoll: &Epoll, on_event: EventHandler) {
        let Some(pipe) = &mut self.jobs else { return };
        // Any other error means that the worker is exiting, which is reported when it is reaped.
        let is_full = match pipe.write(&self.unsent[self.sent_bytes..]) {
            Ok(count) => {
                self.sent_bytes += count;
                self.sent_bytes < self.unsent.len()
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        };
        if self.sent_bytes == self.unsent.len() {
            self.sent_bytes = 0;
            self.unsent.clear();
            self.unsent.shrink_to(64 << 10);
        }
        if std::mem::replace(&mut self.reported_unsent_bytes, self.unsent.len())
            != self.unsent.len()
        {
            on_event(ChildEvent::UnsentBytes(self.unsent.len()));
        }
        let registration = match (self.is_write_blocked, is_full) {
            (false, true) => {
                epoll.add(pipe, EpollEvent::new(EpollFlags::EPOLLOUT, self.key.to_bits() | JOBS))
            }
            (true, false) => epoll.delete(pipe),
            _ => Ok(()),
        };
        if registration.is_ok() {
            self.is_write_blocked = is_full;
        }
    }

    pub(super) fn close_input(&mut self, epoll: &Epoll) {
        // Opening a FIFO that has no writer would block.
        self.pipe_paths.clear();
        if let Some(pipe) = self.jobs.take().filter(|_| self.is_write_blocked) {
            let _ = epoll.delete(pipe);
        }
    }

    /// Reports the exit once, with the launched worker's status if that is known, else with `exit`.
    pub(super) fn report_exit(
        &mut self,
        mut exit: Exit,
        epoll: &Epoll,
        buffer: &mut [u8],
        on_event: EventHandler,
    ) {
        if std::mem::replace(&mut self.is_exit_reported, true) {
            return;
        }
        self.pipe_paths.clear();
        if let Some(worker) = self.launched_worker.take() {
            exit = worker.get_exit().unwrap_or(exit);
            worker.unwatch_process(epoll);
        }
        self.read_responses(epoll, buffer, on_event);
        let unread =
            self.jobs.as_ref().map_or(0, count_unread_bytes) + self.unsent.len() - self.sent_bytes;
        let unread = self.tracked.filter(|(_, bytes)| unread >= *bytes).map(|(seq, _)| seq);
        on_event(ChildEvent::Exited { exit, unread });
    }

    /// Reports the remaining output. The worker's process tree must have exited.
    pub(super) fn drain_output(mut self, epoll: &Epoll, buffer: &mut [u8], on_event: EventHandler) {
        self.read_responses(epoll, buffer, on_event);
        let partial = self.output_lines.take_partial_line();
        if !partial.is_empty() {
            on_event(ChildEvent::OutputLine(self.pid, &partial));
        }
        self.close_input(epoll);
        for pipe in self.responses.iter().chain(&self.output) {
            let _ = epoll.delete(pipe);
        }
    }
}

fn parse_ready_pid(line: &[u8]) -> Option<i32> {
    #[derive(Deserialize)]
    struct ReadyPid {
        pid: i32,
    }
    serde_json::from_slice(line).ok().map(|ReadyPid { pid }| pid)
}

/// Reads from `reader` once, and closes it at end of file or on an error.
fn read_pipe(reader: &mut Option<PipeReader>, epoll: &Epoll, buffer: &mut [u8]) -> usize {
    let Some(pipe) = reader.as_mut().filter(|_| !buffer.is_empty()) else { return 0 };
    match pipe.read(buffer) {
        Ok(count @ 1..) => count,
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        _ => {
            let _ = epoll.delete(pipe);
            *reader = None;
            0
        }
    }
}

#[allow(unsafe_code)]
fn count_unread_bytes(pipe: &PipeWriter) -> usize {
    let mut count: nix::libc::c_int = 0;
    // SAFETY: the descriptor is open, and FIONREAD writes one int to the pointer.
    unsafe { nix::libc::ioctl(pipe.as_raw_fd(), nix::libc::FIONREAD, &raw mut count) };
    count as usize
}
