//! The keeper: a small process that kills the workers' process trees if the supervisor is killed.
//!
//! It reads worker pids from a pipe that closes when the supervisor exits. It shares the
//! supervisor's file lock and exits only after every tree has, so recovery never races an orphan.

use std::collections::HashMap;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getpid, setsid};
use shiftboss_shared::store::RunLock;
use shiftboss_worker::tree::{ProcessTreeSelector, terminate_tree};

use super::types::WorkerKey;

/// Refers to the running executable even after an upgrade has replaced its file.
pub(super) const CURRENT_EXECUTABLE: &str = "/proc/self/exe";

pub(crate) const TITLE: &str = "shiftboss: keeper";

/// A worker's key and its pid, or 0 after it has exited. A pipe write of this size is atomic.
type Record = [u8; 16];

fn encode_record(key: WorkerKey, pid: Pid) -> Record {
    (u128::from(key.to_bits()) << 64 | pid.as_raw() as u128).to_ne_bytes()
}

/// The supervisor's handle to the keeper process.
pub(super) struct Keeper {
    pub(super) pid: Pid,
    token: String,
    lock: OwnedFd,
    /// Retained for a replacement keeper, and so that writes never fail with EPIPE.
    reader: PipeReader,
    writer: Arc<PipeWriter>,
}

impl Keeper {
    pub(super) fn start_process(lock: &RunLock) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let (token, lock) = (lock.token().to_owned(), lock.as_fd().try_clone_to_owned()?);
        let mut keeper = Self { pid: Pid::from_raw(0), token, lock, reader, writer: writer.into() };
        keeper.spawn_process()?;
        Ok(keeper)
    }

    fn spawn_process(&mut self) -> io::Result<()> {
        let mut command = Command::new(CURRENT_EXECUTABLE);
        // The keeper writes no output, so it inherits the lock as its standard output.
        command.arg0(TITLE).arg(&self.token).env_clear().current_dir("/").stderr(Stdio::null());
        command.stdin(self.reader.try_clone()?).stdout(self.lock.try_clone()?);
        // Runs before `exec`, so that no signal to the supervisor's group can reach the keeper.
        let detach = || Ok(setsid().and(SigSet::all().thread_block())?);
        #[allow(unsafe_code)]
        // SAFETY: `detach` makes only system calls, and neither allocates nor locks.
        let child = unsafe { command.pre_exec(detach) }.spawn()?;
        self.pid = Pid::from_raw(child.id() as i32);
        Ok(())
    }

    pub(super) fn restart_process(&mut self, workers: impl Iterator<Item = (WorkerKey, Pid)>) {
        self.pid = Pid::from_raw(0);
        if let Err(error) = self.spawn_process() {
            return tracing::error!("the keeper was killed, and cannot be replaced: {error}");
        }
        tracing::warn!("the keeper was killed, and has been replaced");
        workers.for_each(|(key, pid)| self.write_record(key, pid));
    }

    /// Returns the function that registers a new worker's pid, between `fork` and `exec`.
    pub(super) fn build_exec_hook(&self, key: WorkerKey) -> impl Fn() -> io::Result<()> + use<> {
        let writer = Arc::clone(&self.writer);
        move || (&*writer).write_all(&encode_record(key, getpid()))
    }

    pub(super) fn unregister_worker(&self, key: WorkerKey) {
        self.write_record(key, Pid::from_raw(0));
    }

    fn write_record(&self, key: WorkerKey, pid: Pid) {
        // The write cannot fail while `self.reader` is open.
        let _ = (&*self.writer).write_all(&encode_record(key, pid));
    }

    /// Kills the keeper. The supervisor must already have terminated every worker.
    pub(super) fn kill_process(self) {
        if self.pid.as_raw() > 0 && kill(self.pid, Signal::SIGKILL).is_ok() {
            let _ = waitpid(self.pid, None);
        }
    }
}

/// The entry point of the keeper process.
pub(crate) fn run_keeper() -> ExitCode {
    let Some(token) = std::env::args().nth(1) else { return ExitCode::from(2) };
    let _ = prctl::set_name(c"keeper");
    let mut workers = HashMap::new();
    let mut record = Record::default();
    while io::stdin().read_exact(&mut record).is_ok() {
        let bits = u128::from_ne_bytes(record);
        match bits as i32 {
            0 => workers.remove(&(bits >> 64)),
            pid => workers.insert(bits >> 64, Pid::from_raw(pid)),
        };
    }
    let (sessions, name_prefix) = (workers.into_values().collect(), Some(format!("{token}-")));
    let selector = ProcessTreeSelector { sessions, name_prefix, subreaper: None };
    terminate_tree(selector, Duration::ZERO);
    ExitCode::SUCCESS
}
