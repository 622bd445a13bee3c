//! A worker with typed handlers, which runs one job at a time.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use shiftboss_shared::model::{Invalid, JobError, Json, Name, Settings};

use crate::channel::{self, Channel, EncodedResult};
use crate::failure::Failure;
use crate::job::{Job, Outcome};

type Handler = Box<dyn FnMut(&Job, Option<&RawValue>) -> Outcome>;

/// Runs one job at a time.
#[derive(Default)]
pub struct Worker {
    handlers: BTreeMap<String, (Settings, Handler)>,
}

impl Worker {
    pub fn new() -> Self {
        Self::default()
    }

    /// Registers `handler` under `name`. A payload that does not deserialize as `P` buries its job.
    /// The return value is the job's result, unless it is `()` or `None`. If the result cannot be
    /// encoded, the job completes without it.
    pub fn handler<P: DeserializeOwned, R: Serialize>(
        self,
        name: &str,
        handler: impl FnMut(&Job, P) -> Result<R, Failure> + 'static,
    ) -> Self {
        self.handler_with(name, Settings::default(), handler)
    }

    /// Registers `handler` with default `settings`, which the config file and a job can override.
    pub fn handler_with<P: DeserializeOwned, R: Serialize>(
        mut self,
        name: &str,
        settings: Settings,
        mut handler: impl FnMut(&Job, P) -> Result<R, Failure> + 'static,
    ) -> Self {
        let untyped = move |job: &Job, payload: Option<&RawValue>| {
            handler(job, decode_payload(payload)?).map(encode_result)
        };
        self.handlers.insert(name.into(), (settings, Box::new(untyped)));
        self
    }

    /// Runs jobs until the supervisor closes the worker's input. Return the result from `main`.
    pub fn run(mut self) -> ExitCode {
        channel::to_exit_code(Channel::open_channel().and_then(|channel| {
            channel.serve_jobs(list_settings(&self.handlers)?, |request, responses| {
                let job = Job::new(request, responses);
                job.send_outcome(match self.handlers.get_mut(&*request.handler) {
                    Some((_, handler)) => catch_panic(|| handler(&job, request.payload)).flatten(),
                    None => Err(build_unknown_handler_error()),
                })
            })
        }))
    }
}

pub(crate) fn list_settings<H>(
    handlers: &BTreeMap<String, (Settings, H)>,
) -> Result<BTreeMap<Name, Settings>, Invalid> {
    handlers.iter().map(|(name, (settings, _))| Ok((name.parse()?, settings.clone()))).collect()
}

pub(crate) fn decode_payload<P: DeserializeOwned>(json: Option<&RawValue>) -> Result<P, Failure> {
    let text = json.unwrap_or(RawValue::NULL).get();
    serde_json::from_str(text).map_err(|error| Failure::new("invalid_payload", error).permanent())
}

pub(crate) fn encode_result(result: impl Serialize) -> EncodedResult {
    let result = catch_unwind(AssertUnwindSafe(|| Json::from_value(&result)))
        .map_err(|_| "the result's `Serialize` implementation panicked")?
        .map_err(|error| format!("the result cannot be encoded: {error}"))?;
    Ok(Some(result).filter(|result| result.as_str() != "null"))
}

pub(crate) fn catch_panic<T>(function: impl FnOnce() -> T) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(function)).map_err(|panic| Failure::from_panic(&*panic))
}

pub(crate) fn build_unknown_handler_error() -> Failure {
    Failure::new(JobError::UNKNOWN_HANDLER, "the worker has no such handler")
}
