//! The built-in worker, which runs one command per job.
//!
//! The supervisor starts it like any other worker, but sends it a [`Setup`] line first.

mod execution;
mod template;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use execution::CommandExecutor;
use serde::{Deserialize, Serialize};
use shiftboss_shared::model::{JobError, Json, Name, Settings, Tail};
use shiftboss_shared::protocol::{Kind, Message, SupervisorMessage};
pub use template::Template;

use crate::channel::{
    self, Channel, EncodedResult, ResponseSender, build_done_message, build_message,
};
use crate::child::Exit;
use crate::failure::Failure;

/// `EX_DATAERR` in sysexits.h: the input is invalid, so the job is not retried.
const BURY_STATUS: i32 = 65;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setup {
    pub commands: BTreeMap<Name, CommandHandler>,
    /// A private directory for result files.
    pub results_dir: PathBuf,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CommandHandler {
    pub command: Template,
    pub stdin: Option<bool>,
    pub output_dir: Option<PathBuf>,
}

pub fn run_builtin_worker() -> ExitCode {
    channel::to_exit_code(Channel::open_channel().and_then(|mut channel| {
        let mut line = String::new();
        if channel.jobs.read_line(&mut line)? == 0 {
            return Ok(());
        }
        let setup: Setup = serde_json::from_str(&line)?;
        let result_file = setup.results_dir.join(format!("{}.json", std::process::id()));
        // A killed runner with the same pid may have left this file.
        let _ = fs::remove_file(&result_file);
        let handlers =
            setup.commands.keys().map(|name| (name.clone(), Settings::default())).collect();
        let mut runner = Runner { setup, result_file, executor: CommandExecutor::new()? };
        channel.serve_jobs(handlers, |request, responses| runner.run_job(request, responses))
    }))
}

struct Runner {
    setup: Setup,
    result_file: PathBuf,
    executor: CommandExecutor,
}

impl Runner {
    fn run_job(
        &mut self,
        request: &SupervisorMessage,
        responses: &ResponseSender,
    ) -> io::Result<()> {
        let mut tail = Tail::default();
        let outcome = self.execute_command(request, &mut tail, responses);
        let result = take_result(&self.result_file);
        let output = tail.take_text();
        responses.send_message(&match outcome {
            Ok(()) => Message { output, ..build_done_message(request.seq, &result) },
            Err(failure) => Message { output, ..failure.into_message(request.seq) },
        })
    }

    fn execute_command(
        &mut self,
        request: &SupervisorMessage,
        tail: &mut Tail,
        responses: &ResponseSender,
    ) -> Result<(), Failure> {
        let unavailable = |cause: String| Failure::new(JobError::UNKNOWN_HANDLER, cause);
        let handler = self.setup.commands.get(&*request.handler);
        let handler = handler.ok_or_else(|| unavailable("it has no `command`".into()))?;
        let payload = request.payload.map_or("null", |payload| payload.get());
        let arguments = (handler.command.render_arguments(payload))
            .map_err(|error| Failure::new("invalid_payload", error).permanent())?;
        let input = handler.stdin.unwrap_or(!handler.command.has_fields()).then_some(payload);
        let id = request.id.map_or(0, |id| id.0);
        let file = handler.output_dir.as_ref().map(|directory| {
            let path = directory.join(format!("{id}-{}.log", request.attempt));
            let file = fs::create_dir_all(directory).and_then(|()| File::create(path));
            file.map_err(|error| {
                unavailable(format!("`output_dir` {}: {error}", directory.display()))
            })
        });

        let mut command = Command::new(&arguments[0]);
        command
            .args(&arguments[1..])
            .env("SHIFTBOSS_JOB_ID", id.to_string())
            .env("SHIFTBOSS_ATTEMPT", request.attempt.to_string())
            .env("SHIFTBOSS_HANDLER", &*request.handler)
            .env("SHIFTBOSS_QUEUE", &*request.queue)
            .env("SHIFTBOSS_RESULT", &self.result_file);
        match request.workflow {
            Some(run_id) => command.env("SHIFTBOSS_WORKFLOW_ID", run_id.to_string()),
            None => command.env_remove("SHIFTBOSS_WORKFLOW_ID"),
        };
        let running = self.executor.start_command(command, input, file.transpose()?);
        let running = running.map_err(|error| match error.kind() {
            ErrorKind::ArgumentListTooLong | ErrorKind::InvalidInput => {
                let message = format!("it cannot be an argument: {error}");
                Failure::new("invalid_payload", message).permanent()
            }
            _ => unavailable(format!("its `command` {:?} cannot start: {error}", arguments[0])),
        })?;
        let send_output = |output| {
            let _ = responses
                .send_message(&Message { output, ..build_message(Kind::Log, request.seq) });
        };
        let to_failure = |exit: Exit| Failure::from_job_error(exit.to_job_error("command"));
        match running.wait_for_exit(tail, send_output)? {
            Exit::Status(0) => Ok(()),
            exit @ Exit::Status(BURY_STATUS) => Err(to_failure(exit).permanent()),
            exit => Err(to_failure(exit)),
        }
    }
}

/// Reads and removes what the command wrote to `SHIFTBOSS_RESULT`.
fn take_result(path: &Path) -> EncodedResult {
    let mut text = String::new();
    // Reads up to twice the limit, because whitespace does not count toward it.
    let read = File::open(path)
        .and_then(|file| file.take(2 * Json::MAX_BYTES as u64).read_to_string(&mut text));
    if matches!(&read, Err(error) if error.kind() == ErrorKind::NotFound) {
        return Ok(None);
    }
    let _ = fs::remove_file(path);
    let result = match read {
        Err(error) => Err(format!("unreadable: {error}")),
        Ok(bytes) if bytes == 2 * Json::MAX_BYTES => Err("over the limit of 8 MiB".into()),
        Ok(_) if text.trim().is_empty() => Ok(None),
        Ok(_) => text.parse().map(Some).map_err(|error| format!("invalid: {error}")),
    };
    result.map_err(|error| format!("SHIFTBOSS_RESULT is {error}"))
}
