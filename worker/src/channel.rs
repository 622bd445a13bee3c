//! The worker's side of the protocol: its two pipes, and the sequential job loop.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::process::ExitCode;
use std::sync::Arc;

use nix::sys::prctl;
use parking_lot::Mutex;
use serde::Serialize;
use shiftboss_shared::model::{JobError, Json, Moment, Name, Settings};
use shiftboss_shared::protocol::{
    self, Kind, Message, Ready, ReadyWithPid, Seq, SupervisorMessage,
};

use crate::pipes::open_pipes;

/// The result of a completed job, or the reason why it cannot be stored.
pub(crate) type EncodedResult = Result<Option<Json>, String>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("this program is a Shiftboss worker; start it with `shiftboss work -- {0}`")]
    Unsupervised(String),
    #[error("a handler cannot be registered: {0}")]
    Handler(#[from] shiftboss_shared::model::Invalid),
    #[error("cannot communicate with the supervisor: {0}")]
    Pipe(#[from] io::Error),
    #[error("the supervisor sent a line that cannot be read: {0}")]
    Line(#[from] serde_json::Error),
}

/// Prints the error in `outcome`, if any, and returns the process's exit code.
pub(crate) fn to_exit_code(outcome: Result<(), Error>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("{error}");
    ExitCode::from(if matches!(error, Error::Unsupervised(_)) { 2 } else { 1 })
}

pub(crate) struct Channel {
    pub(crate) jobs: BufReader<File>,
    pub(crate) responses: ResponseSender,
}

#[derive(Clone)]
pub(crate) struct ResponseSender(Arc<Mutex<ResponsePipe>>);

struct ResponsePipe {
    pipe: File,
    /// A buffer that every message reuses.
    line: Vec<u8>,
    is_retiring: bool,
}

impl ResponseSender {
    /// Blocks until all of `message` is written to the pipe.
    pub(crate) fn send_message(&self, message: &impl Serialize) -> io::Result<()> {
        let ResponsePipe { pipe, line, .. } = &mut *self.0.lock();
        line.clear();
        protocol::write_line(line, message);
        pipe.write_all(line)
    }

    /// Sends `retire`, so that the supervisor replaces this worker after its current jobs.
    pub(crate) fn request_retirement(&self) -> io::Result<()> {
        self.0.lock().is_retiring = true;
        self.send_message(&Message { kind: Kind::Retire, ..Message::default() })
    }

    /// Sends `ready` with the pid of this process, which may be a launcher's descendant.
    pub(crate) fn send_ready(&self, ready: Ready) -> io::Result<()> {
        self.send_message(&ReadyWithPid { ready, pid: Some(std::process::id().cast_signed()) })
    }
}

impl Channel {
    pub(crate) fn open_channel() -> Result<Self, Error> {
        let Some((jobs, responses)) = open_pipes()? else {
            let program = std::env::args_os().next().unwrap_or_default();
            return Err(Error::Unsupervised(program.to_string_lossy().into()));
        };
        let pool = std::env::var(protocol::POOL_VARIABLE).unwrap_or_default();
        if let Ok(title) = CString::new(format!("worker:{pool}")) {
            prctl::set_name(&title).map_err(io::Error::from)?;
        }
        let jobs = BufReader::with_capacity(64 << 10, jobs);
        let responses = ResponsePipe { pipe: responses, line: Vec::new(), is_retiring: false };
        Ok(Self { jobs, responses: ResponseSender(Mutex::new(responses).into()) })
    }

    /// Announces `handlers`, then calls `run_job` for each job until the jobs pipe closes.
    pub(crate) fn serve_jobs(
        mut self,
        handlers: BTreeMap<Name, Settings>,
        mut run_job: impl FnMut(&SupervisorMessage, &ResponseSender) -> io::Result<()>,
    ) -> Result<(), Error> {
        let (handlers, clock) = (Some(handlers), Some(Moment::now().0 as f64));
        let ready = Ready { protocol: protocol::VERSION, handlers, clock, slots: None };
        self.responses.send_ready(ready)?;
        let mut line = String::new();
        while self.jobs.read_line(&mut line)? > 0 {
            let request: SupervisorMessage = serde_json::from_str(&line)?;
            match (request.kind, request.start_by) {
                // The clock must be read after the previous result is written. The supervisor
                // relies on that order to revoke pipelined jobs.
                ("job", Some(start_by))
                    if Moment::now() > start_by || self.responses.0.lock().is_retiring =>
                {
                    self.responses.send_message(&build_message(Kind::Skip, request.seq))?;
                }
                ("job", _) => run_job(&request, &self.responses)?,
                _ => {}
            }
            line.clear();
            line.shrink_to(64 << 10);
        }
        Ok(())
    }
}

/// Builds a `done` message with `result`, or with `result_error` if encoding failed.
pub(crate) fn build_done_message(seq: Seq, result: &EncodedResult) -> Message<'_> {
    let message = build_message(Kind::Done, seq);
    match result {
        Ok(result) => Message { result: result.as_ref().map(Json::as_raw), ..message },
        Err(cause) => {
            Message { result_error: Some(JobError::new("invalid_result", cause).into()), ..message }
        }
    }
}

pub(crate) fn build_message(kind: Kind, seq: Seq) -> Message<'static> {
    Message { kind, seq: Some(seq), ..Message::default() }
}
