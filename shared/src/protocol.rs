//! The worker protocol: one JSON object per line. A worker reads descriptor 3 and writes descriptor
//! 4.
//!
//! Each direction is one flat struct, not a tagged enum: serde buffers a tagged enum, which is slow
//! and cannot contain a `RawValue`.

use std::{borrow::Cow, collections::BTreeMap, num::NonZeroUsize, os::fd::RawFd};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::model::{Job, JobError, JobId, Moment, Name, RunId, Settings, Span, lossy};

pub const VERSION: u32 = 1;
pub const JOBS_FD: RawFd = 3;
pub const RESPONSES_FD: RawFd = 4;
/// The maximum line length, which fits a result and two follow-up jobs of the maximum size.
pub const MAX_LINE_BYTES: usize = 32 << 20;
/// Identifies a worker. Its descendants inherit the variable, so processes that leave the worker's
/// session can still be found.
pub const WORKER_VARIABLE: &str = "SHIFTBOSS_WORKER";
pub const POOL_VARIABLE: &str = "SHIFTBOSS_POOL";
/// The pool's `concurrency`, if set: the number of slots that a worker should announce.
pub const CONCURRENCY_VARIABLE: &str = "SHIFTBOSS_CONCURRENCY";

/// The sequence number of a `job` line. The response repeats it.
pub type Seq = u64;

/// A line from the supervisor, as a worker reads it.
#[derive(Debug, Deserialize)]
pub struct SupervisorMessage<'a> {
    #[serde(rename = "type")]
    pub kind: &'a str,
    pub seq: Seq,
    pub id: Option<JobId>,
    #[serde(default)]
    pub attempt: u32,
    #[serde(default, borrow)]
    pub handler: Cow<'a, str>,
    #[serde(default, borrow)]
    pub queue: Cow<'a, str>,
    /// The workflow run that the job belongs to.
    pub workflow: Option<RunId>,
    #[serde(borrow)]
    pub payload: Option<&'a RawValue>,
    pub start_by: Option<Moment>,
    #[serde(borrow)]
    pub progress: Option<&'a RawValue>,
}

/// Appends a `job` line to `buffer`.
pub fn write_job(buffer: &mut Vec<u8>, seq: Seq, job: &Job, start_by: Option<Moment>) {
    #[derive(Serialize)]
    #[serde(tag = "type", rename = "job")]
    struct Line<'a> {
        seq: Seq,
        id: JobId,
        attempt: u32,
        handler: &'a str,
        queue: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        workflow: Option<RunId>,
        payload: &'a RawValue,
        #[serde(skip_serializing_if = "Option::is_none")]
        start_by: Option<Moment>,
        #[serde(skip_serializing_if = "Option::is_none")]
        progress: Option<&'a RawValue>,
    }
    let line = Line {
        seq,
        id: job.id,
        attempt: job.get_attempt_number(),
        handler: &job.handler,
        queue: &job.queue,
        workflow: job.get_branch().map(|branch| branch.run),
        payload: job.payload.as_raw(),
        start_by,
        progress: job.progress.as_ref().map(|progress| progress.as_raw()),
    };
    write_line(buffer, &line);
}

/// Appends a `cancel` line to `buffer`.
pub fn write_cancel(buffer: &mut Vec<u8>, seq: Seq) {
    write_line(buffer, &serde_json::json!({ "type": "cancel", "seq": seq }));
}

/// Appends `message` and a newline to `buffer`.
pub fn write_line(buffer: &mut Vec<u8>, message: &impl Serialize) {
    serde_json::to_writer(&mut *buffer, message).expect("protocol messages have only string keys");
    buffer.push(b'\n');
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Ready,
    Slots,
    Retire,
    #[default]
    Done,
    Fail,
    Snooze,
    Skip,
    Progress,
    Log,
}

/// A line from a worker. A `ready` or `slots` line is parsed again, as [`Ready`] or [`Slots`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Message<'a> {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub seq: Option<Seq>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub result: Option<&'a RawValue>,
    /// In a `done` line: the error from encoding the handler's result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result_error: Option<Box<JobError>>,
    /// A list of [`NewJob`](crate::model::NewJob). Parsed separately, so that an invalid entry
    /// fails the job instead of the worker.
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub dispatch: Option<&'a RawValue>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub artifacts: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Box<JobError>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_in: Option<Span>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<Span>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub data: Option<&'a RawValue>,
    #[serde(default, deserialize_with = "lossy::deserialize_optional_text")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The attempt's complete output, from a worker that captures it.
    #[serde(default, deserialize_with = "lossy::deserialize_optional_text")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
}

/// A worker's first line.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(tag = "type", rename = "ready")]
pub struct Ready {
    pub protocol: u32,
    /// If absent, the worker receives jobs of every handler.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handlers: Option<BTreeMap<Name, Settings>>,
    /// A float, because integer division returns one in some languages.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slots: Option<NonZeroUsize>,
}

/// A `ready` line with the pid of the process that wrote it, which a launcher may have started.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReadyWithPid {
    #[serde(flatten)]
    pub ready: Ready,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<i32>,
}

/// A worker's concurrency, from its `ready` line or a later `slots` line.
#[derive(Debug, Clone, Default, Deserialize)]
pub struct Slots {
    pub slots: Option<NonZeroUsize>,
    #[serde(default)]
    pub slot_groups: Vec<SlotGroup>,
}

/// Handlers whose jobs together occupy at most `slots` of a worker's slots.
#[derive(Debug, Clone, Deserialize)]
pub struct SlotGroup {
    pub handlers: Vec<Name>,
    pub slots: NonZeroUsize,
    /// While a job of this group runs, the worker's other jobs make no progress.
    #[serde(default)]
    pub blocking: bool,
}
