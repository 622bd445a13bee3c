//! Spawns a worker in its own session, with default signal actions and only its own descriptors.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpid, getppid, setsid};
use shiftboss_shared::model::Name;
use shiftboss_shared::protocol::{JOBS_FD, POOL_VARIABLE, RESPONSES_FD, WORKER_VARIABLE};
use shiftboss_shared::store::RunLock;
use shiftboss_worker::runner::{CommandHandler, Setup};
use shiftboss_worker::tree::ProcessTreeSelector;

use super::child::Child;
use super::keeper::{CURRENT_EXECUTABLE, Keeper};
use super::pipes::{PipeFactory, ProtocolPipes};
use super::types::WorkerKey;

/// A process whose title starts with this is the built-in worker.
pub(crate) const RUNNER_TITLE: &str = "shiftboss: worker";

/// The program, directory and environment of one generation of workers.
#[derive(Debug, Clone)]
pub(crate) struct LaunchSpec {
    pub(crate) pool: Name,
    pub(crate) program: Program,
    pub(crate) directory: PathBuf,
    pub(crate) environment: BTreeMap<OsString, OsString>,
}

#[derive(Debug, Clone)]
pub(crate) enum Program {
    Runner(BTreeMap<Name, CommandHandler>),
    /// A program that implements the worker protocol, and its arguments.
    Worker(OsString, Vec<OsString>),
}

/// Returns whether a spawn failed because the program is missing or not executable.
pub(crate) fn is_program_unavailable(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied)
}

impl LaunchSpec {
    pub(crate) fn is_built_in(&self) -> bool {
        matches!(self.program, Program::Runner(_))
    }

    pub(crate) fn describe_spawn_error(&self, error: &io::Error) -> String {
        let (pool, directory) = (&self.pool, self.directory.display());
        match &self.program {
            _ if !self.directory.is_dir() => {
                format!("the `directory` of pool {pool}, {directory}, does not exist")
            }
            Program::Runner(_) => format!("the built-in worker cannot start: {error}"),
            Program::Worker(program, _) => format!(
                "the worker program {program:?} cannot start: {error}; it is resolved from {directory}, \
                 or on PATH if it has no slash, and must be executable"
            ),
        }
    }
}

pub(super) struct Spawner {
    token: String,
    results_dir: PathBuf,
    /// The original soft and hard limits. Workers get these, because a high limit breaks `select`.
    open_file_limits: (u64, u64),
    pipe_factory: PipeFactory,
}

impl Spawner {
    pub(super) fn new(lock: &RunLock) -> io::Result<Self> {
        // Pids from another namespace's /proc would refer to the wrong processes.
        if fs::read_link("/proc/self").ok().as_deref() != Some(Path::new(&getpid().to_string())) {
            return Err(io::Error::other("/proc is not mounted for this PID namespace"));
        }
        set_inherited_cloexec()?;
        let open_file_limits @ (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        // Each worker needs three descriptors, or six under a launcher. If raising the limit fails,
        // the spawn that exceeds it reports the error.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(1 << 16).max(soft), hard);
        let results_dir = lock.directory().join("results");
        DirBuilder::new().mode(0o700).create(&results_dir)?;
        let (token, pipe_factory) = (lock.token().into(), PipeFactory::default());
        Ok(Self { token, results_dir, open_file_limits, pipe_factory })
    }

    fn format_worker_name(&self, key: WorkerKey) -> String {
        format!("{}-{}-{}.", self.token, key.pool, key.worker.0)
    }

    pub(super) fn build_selector(&self, key: WorkerKey, pid: Pid) -> ProcessTreeSelector {
        let name_prefix = Some(self.format_worker_name(key));
        ProcessTreeSelector { sessions: vec![pid], name_prefix, subreaper: Some(getpid()) }
    }

    /// Returns the first message for a built-in worker, or `None` for any other program.
    pub(super) fn build_setup(&self, launch: &LaunchSpec) -> Option<Setup> {
        let Program::Runner(commands) = &launch.program else { return None };
        Some(Setup { commands: commands.clone(), results_dir: self.results_dir.clone() })
    }

    /// Must run on the main thread: the parent-death signal is sent when the spawning thread exits.
    pub(super) fn spawn_child(
        &mut self,
        key: WorkerKey,
        launch: &LaunchSpec,
        keeper: &Keeper,
    ) -> io::Result<Child> {
        let pipes = match launch.program {
            Program::Runner(_) => ProtocolPipes::create_anonymous_pipe()?,
            Program::Worker(..) => self.pipe_factory.create_pipes()?,
        };
        let (output, output_writer) = io::pipe()?;
        let mut command = match &launch.program {
            Program::Runner(_) => Command::new(CURRENT_EXECUTABLE),
            Program::Worker(program, _) => Command::new(program),
        };
        match &launch.program {
            Program::Runner(_) => command.arg0(format!("{RUNNER_TITLE} of pool {}", launch.pool)),
            Program::Worker(_, arguments) => command.args(arguments),
        };
        command
            .current_dir(&launch.directory)
            .env_clear()
            .envs(&launch.environment)
            .env(POOL_VARIABLE, &*launch.pool)
            .env(WORKER_VARIABLE, self.format_worker_name(key))
            .stdin(Stdio::null())
            .stdout(output_writer.try_clone()?)
            .stderr(output_writer);
        pipes.export_paths(&mut command);
        let ProtocolPipes { jobs, responses } = &pipes;

        // The async runtime holds descriptors 3 and 4, so neither pipe can already be on one.
        let mappings =
            [(jobs.reader.as_raw_fd(), JOBS_FD), (responses.writer.as_raw_fd(), RESPONSES_FD)];
        let (supervisor, (soft, hard)) = (getpid(), self.open_file_limits);
        let register = keeper.build_exec_hook(key);
        let prepare = move || {
            setsid()?;
            // Registering in the child works even if the supervisor is killed right after `fork`.
            register()?;
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            if getppid() != supervisor {
                return Err(Errno::ESRCH.into());
            }
            reset_for_exec(mappings)?;
            Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?)
        };
        #[allow(unsafe_code)]
        // SAFETY: `prepare` makes only system calls, and neither allocates nor locks.
        let child = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Child::new(key, Pid::from_raw(child.id() as i32), pipes, output))
    }
}

/// Resets the signal state that `exec` preserves, and applies each (source, target) in `mappings`.
#[allow(unsafe_code)]
fn reset_for_exec(mappings: [(RawFd, RawFd); 2]) -> io::Result<()> {
    for signal in Signal::iterator() {
        // SAFETY: `SIG_DFL` installs no handler. The call fails only for SIGKILL and SIGSTOP.
        unsafe { libc::signal(signal as i32, libc::SIG_DFL) };
    }
    SigSet::empty().thread_set_mask()?;
    for (from, to) in mappings {
        // SAFETY: this process never uses the previous descriptor `to` again.
        Errno::result(unsafe { libc::dup2(from, to) })?;
    }
    Ok(())
}

/// Sets `FD_CLOEXEC` on the descriptors that the supervisor inherited, to hide them from workers.
#[allow(unsafe_code)]
fn set_inherited_cloexec() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Ok(fd @ 3..) = entry?.file_name().to_string_lossy().parse::<RawFd>() {
            // SAFETY: setting `FD_CLOEXEC` does not invalidate the descriptor.
            unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}
