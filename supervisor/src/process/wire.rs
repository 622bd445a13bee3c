//! Parses and validates a worker's protocol lines.

use serde_json::value::RawValue;
use shiftboss_shared::model::{AttemptResult, Failure, FollowUps, JobError, Json};
use shiftboss_shared::protocol::{Kind, MAX_LINE_BYTES, Message, Ready, Seq, Slots};

use crate::pool::WorkerResponse;

/// The maximum stored length of each error field, and of output that a worker captured.
const MAX_TEXT_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) enum WorkerMessage {
    Ready(Ready, Slots),
    Slots(Slots),
    Retire,
    /// A `log` line with no `seq`, which belongs to no running attempt.
    WorkerLog(String),
    Response(Seq, WorkerResponse),
    Empty,
}

/// The error completes a sentence that starts with "the worker".
pub(crate) fn parse_line(line: &[u8]) -> Result<WorkerMessage, String> {
    let malformed = |cause: &dyn std::fmt::Display| {
        let start = String::from_utf8_lossy(&line[..line.len().min(120)]);
        format!("wrote {start:?} to descriptor 4, which is not a protocol message ({cause})")
    };
    if line.trim_ascii_start().is_empty() {
        return Ok(WorkerMessage::Empty);
    }
    let message: Message = serde_json::from_slice(line).map_err(|error| malformed(&error))?;
    let output = message.output.map(truncate_text);
    let response = match message.kind {
        Kind::Ready => {
            let ready = serde_json::from_slice(line).map_err(|error| malformed(&error))?;
            let slots = serde_json::from_slice(line).map_err(|error| malformed(&error))?;
            return Ok(WorkerMessage::Ready(ready, slots));
        }
        Kind::Slots => {
            return match serde_json::from_slice(line) {
                Ok(Slots { slots: None, .. }) => Err(malformed(&"it has no `slots`")),
                parsed => parsed.map(WorkerMessage::Slots).map_err(|error| malformed(&error)),
            };
        }
        Kind::Retire => return Ok(WorkerMessage::Retire),
        Kind::Done => {
            let error = message.result_error.map(|error| truncate_error(*error));
            let result = error.map_or(Ok(message.result), Err);
            let result = parse_done_result(result, message.dispatch, message.artifacts);
            WorkerResponse::Ended(result.unwrap_or_else(build_permanent_failure), output)
        }
        Kind::Fail => {
            let error = message.error.map(|error| truncate_error(*error));
            let error =
                error.unwrap_or_else(|| JobError::new("error", "the handler gave no reason"));
            let (retry, retry_in) =
                (message.retry.unwrap_or(true), message.retry_in.map(|span| span.0));
            WorkerResponse::Ended(AttemptResult::Failed(Failure { error, retry, retry_in }), output)
        }
        Kind::Snooze => {
            let seconds = message.seconds.ok_or_else(|| malformed(&"it has no `seconds`"))?;
            WorkerResponse::Ended(AttemptResult::Snoozed(seconds.0), output)
        }
        Kind::Skip => WorkerResponse::Skip,
        Kind::Progress => match Json::try_from(message.data.unwrap_or(RawValue::NULL).to_owned()) {
            Ok(data) => WorkerResponse::Progress(data),
            Err(cause) => WorkerResponse::Log(format!("[progress was not stored: {cause}]")),
        },
        Kind::Log => match (output, message.message) {
            (Some(output), _) => WorkerResponse::Output(output),
            (None, Some(line)) if message.seq.is_none() => {
                return Ok(WorkerMessage::WorkerLog(truncate_text(line)));
            }
            (None, Some(line)) => WorkerResponse::Log(line),
            (None, None) => return Ok(WorkerMessage::Empty),
        },
    };
    Ok(WorkerMessage::Response(message.seq.ok_or_else(|| malformed(&"it has no `seq`"))?, response))
}

/// Parses the `start` of a line that exceeds `MAX_LINE_BYTES`. If its first fields include `seq`,
/// the error is attributed to that job.
pub(crate) fn parse_oversized_line(start: &[u8]) -> Result<WorkerMessage, String> {
    let violation = format!("wrote a line that exceeds the limit of {} MiB", MAX_LINE_BYTES >> 20);
    let header = memchr::memchr_iter(b',', start).take(8).find_map(|end| {
        let fields = [&start[..end], b"}"].concat();
        let message: Message = serde_json::from_slice(&fields).ok()?;
        Some((message.kind, message.seq?))
    });
    let (kind, seq) = header.ok_or_else(|| violation.clone())?;
    let response = match kind {
        Kind::Progress | Kind::Log => WorkerResponse::Log(format!("[the worker {violation}]")),
        _ => {
            let error = JobError::new("invalid_result", format!("the worker {violation}"));
            WorkerResponse::Ended(build_permanent_failure(error), None)
        }
    };
    Ok(WorkerMessage::Response(seq, response))
}

fn parse_done_result(
    result: Result<Option<&RawValue>, JobError>,
    dispatch: Option<&RawValue>,
    artifacts: Option<&RawValue>,
) -> Result<AttemptResult, JobError> {
    let invalid_result = |message| JobError::new("invalid_result", message);
    let result = result.and_then(|raw| {
        raw.map(|raw| Json::try_from(raw.to_owned()))
            .transpose()
            .map_err(|cause| invalid_result(format!("the result is invalid: {cause}")))
    });
    let follow_ups =
        dispatch.map_or(Ok(FollowUps::default()), |raw| serde_json::from_str(raw.get()));
    let follow_ups = follow_ups.map_err(|cause| {
        JobError::new("invalid_dispatch", format!("a follow-up job is invalid: {cause}"))
    })?;
    let (result, artifacts) = match artifacts.map(|raw| serde_json::from_str(raw.get())).transpose()
    {
        Ok(artifacts) => (result, artifacts.unwrap_or_default()),
        Err(cause) => {
            (Err(invalid_result(format!("an artifact is invalid: {cause}"))), Default::default())
        }
    };
    Ok(AttemptResult::Done { result: result.map_err(Box::new), follow_ups, artifacts })
}

/// The handler has already run, so a retry would repeat its side effects and fail the same way.
fn build_permanent_failure(error: JobError) -> AttemptResult {
    AttemptResult::Failed(Failure { error, retry: false, retry_in: None })
}

fn truncate_error(JobError { kind, message, trace }: JobError) -> JobError {
    let [kind, message] = [kind, message].map(truncate_text);
    JobError { kind, message, trace: trace.map(truncate_text) }
}

fn truncate_text(mut text: String) -> String {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push_str("[cut]");
        text.shrink_to_fit();
    }
    text
}
