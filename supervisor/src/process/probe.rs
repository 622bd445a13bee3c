//! Booting a worker only to read its `ready` line.

use std::io::{self, BufRead, BufReader, PipeReader, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use shiftboss_shared::model::{Settings, Span};
use shiftboss_shared::protocol::{self, POOL_VARIABLE, Ready, WORKER_VARIABLE};
use shiftboss_worker::tree::{ProcessTreeSelector, terminate_tree};

use super::lines::LineSplitter;
use super::pipes::{PipeFactory, ProtocolPipes};
use super::spawn::{LaunchSpec, Program};

/// How often the probe checks whether the worker has exited, in milliseconds.
const EXIT_POLL_INTERVAL_MS: u8 = 10;

impl LaunchSpec {
    /// Starts a worker, returns its `ready` message, and kills it without sending a job.
    pub(crate) fn probe_worker(&self, boot_timeout: Duration) -> Result<Ready, String> {
        let (program, arguments) = match &self.program {
            Program::Worker(program, arguments) => (program, arguments),
            Program::Runner(commands) => {
                let handlers =
                    Some(commands.keys().map(|name| (name.clone(), Settings::default())).collect());
                return Ok(Ready { protocol: protocol::VERSION, handlers, ..Ready::default() });
            }
        };
        let describe = |error| self.describe_spawn_error(&error);
        let mut output = tempfile::tempfile().map_err(describe)?;
        let mut pipe_factory = PipeFactory::default();
        let pipes = pipe_factory.create_pipes().map_err(describe)?;
        let worker_name = format!("probe-{:016x}.", fastrand::u64(..));
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >&2"#, "sh"])
            .arg(program)
            .args(arguments)
            .current_dir(&self.directory)
            .env_clear()
            .envs(&self.environment)
            .envs([(POOL_VARIABLE, &*self.pool), (WORKER_VARIABLE, &worker_name)])
            .process_group(0)
            .stderr(output.try_clone().map_err(describe)?);
        pipes.export_paths(&mut command);
        // The jobs pipe stays open, since opening a FIFO with no writer blocks. If this process is
        // killed, the worker's input ends and it exits.
        let ProtocolPipes { jobs, mut responses } = pipes;
        let mut child =
            command.stdin(jobs.reader).stdout(responses.writer).spawn().map_err(describe)?;
        let boot_result = read_first_line(&mut responses.reader, &mut child, boot_timeout);
        let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
        // A launcher may have started the worker in another process group.
        let selector = ProcessTreeSelector { name_prefix: Some(worker_name), ..Default::default() };
        terminate_tree(selector, Duration::ZERO);
        let _ = child.wait();

        let reason = match boot_result.map_err(describe)? {
            Ok(line) => match serde_json::from_slice(&line) {
                Ok(ready) => return Ok(ready),
                Err(error) => format!("wrote a `ready` line that cannot be read ({error})"),
            },
            Err(reason) => reason,
        };
        let lines = output.rewind().map(|()| BufReader::new(output).lines().map_while(Result::ok));
        let last_line = lines.into_iter().flatten().filter(|line| !line.trim().is_empty()).last();
        let excerpt = last_line.map_or_default(|line| format!("; it last printed: {line:.300}"));
        Err(format!("the worker {reason}{excerpt}"))
    }
}

/// `responses` never reaches end of file, because `probe_worker` holds a write end. The inner error
/// completes a sentence that starts with "the worker".
fn read_first_line(
    responses: &mut PipeReader,
    child: &mut Child,
    timeout: Duration,
) -> io::Result<Result<Vec<u8>, String>> {
    let started_at = Instant::now();
    let mut lines = LineSplitter::new(protocol::MAX_LINE_BYTES);
    let mut buffer = vec![0; 64 << 10];
    while started_at.elapsed() < timeout {
        // Checked before the poll, so that a line written just before the exit is read.
        let has_exited = child.try_wait()?.is_some();
        match poll(&mut [PollFd::new(responses.as_fd(), PollFlags::POLLIN)], EXIT_POLL_INTERVAL_MS)
        {
            Ok(0) if has_exited => return Ok(Err("exited before it was ready".into())),
            Ok(0) | Err(Errno::EINTR) => continue,
            result => result?,
        };
        let byte_count = responses.read(&mut buffer)?;
        let mut first_line = None;
        lines.push_bytes(&buffer[..byte_count], |line, _| {
            if first_line.is_none() && !line.trim_ascii_start().is_empty() {
                first_line = Some(line.to_vec());
            }
        });
        if let Some(line) = first_line {
            return Ok(Ok(line));
        }
    }
    Ok(Err(format!("was not ready within `boot_timeout` ({})", Span(timeout))))
}
