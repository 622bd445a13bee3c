//! Replies of unbounded size, which are read from the store while they are written.

use serde::Serialize;
use shiftboss_shared::model::{JobId, RunId};
use shiftboss_shared::operations::{Error, Export, JsonWriter, Result, split_at_attempts};
use shiftboss_shared::store::{JobRecord, Store};

use super::operation::{Call, Operation};

/// The memory that writing a `StreamedPart` needs: one item of the maximum size, in base64.
const STREAMED_PART_BYTES: usize = 12 << 20;

/// An operation whose reply may be too large to hold in memory.
pub(crate) trait StreamedOperation: Operation {
    /// Checks the request as `run` does. The stream is the JSON of the complete reply.
    async fn open_stream(self, call: &Call<'_>) -> Result<ReplyStream>;
}

/// The JSON of a reply: `head`, then `streamed_part`, and then `tail`.
#[derive(Default)]
pub(crate) struct ReplyStream {
    pub(crate) head: String,
    streamed_part: Option<StreamedPart>,
    tail: String,
}

pub(super) enum StreamedPart {
    /// Holds the number of attempts.
    Attempts(JobId, i64),
    Artifacts(RunId),
    Export(Export),
}

impl ReplyStream {
    pub(super) fn new(head: &str, part: StreamedPart, tail: &str) -> Self {
        Self { head: head.into(), streamed_part: Some(part), tail: tail.into() }
    }

    pub(super) fn from_reply(reply: &impl Serialize) -> Self {
        let head = serde_json::to_string(reply).expect("replies have only string keys");
        Self { head, ..Self::default() }
    }

    /// Streams the omitted attempts of `job`, whose JSON starts at index `start` of the reply.
    pub(super) fn with_attempts(mut self, job: &JobRecord, start: usize) -> Self {
        let (head, tail) = split_at_attempts(self.head.split_off(start));
        self.head += &head;
        self.head.shrink_to_fit();
        let streamed_part = Some(StreamedPart::Attempts(job.id, job.attempt_count));
        Self { streamed_part, tail, ..self }
    }

    /// Whether `head` is the whole reply.
    pub(crate) fn is_complete(&self) -> bool {
        self.streamed_part.is_none()
    }

    /// Approximates the memory that the reply holds until it is written.
    pub(crate) fn estimate_bytes(&self) -> usize {
        self.head.len() + self.tail.len() + if self.is_complete() { 0 } else { STREAMED_PART_BYTES }
    }

    /// Passes the consecutive parts of the JSON to `sink`. After an error, it is incomplete.
    pub(crate) async fn write_json(
        self,
        store: &Store,
        sink: impl AsyncFnMut(Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let mut writer = JsonWriter::new(sink);
        writer.write_text(self.head).await?;
        match self.streamed_part {
            Some(StreamedPart::Attempts(id, count)) => {
                writer.write_attempts(store, id, count).await?
            }
            Some(StreamedPart::Artifacts(id)) => writer.write_artifacts(store, id).await?,
            Some(StreamedPart::Export(export)) => export.write_json(store, &mut writer).await?,
            None => {}
        }
        writer.write_text(self.tail).await?;
        writer.flush_buffer().await
    }

    /// Returns the whole JSON, unless the streamed part exceeds `STREAMED_PART_BYTES`.
    pub(crate) async fn collect_json(self, store: &Store) -> Result<String> {
        if self.is_complete() {
            return Ok(self.head);
        }
        let (max_bytes, mut json) = (self.estimate_bytes(), Vec::new());
        let append_part = async |part: Vec<u8>| {
            if json.len() + part.len() > max_bytes {
                return Err(build_oversize_error(max_bytes));
            }
            json.extend(part);
            Ok(())
        };
        self.write_json(store, append_part).await?;
        Ok(String::from_utf8(json).expect("JSON is UTF-8"))
    }
}

pub(crate) fn build_oversize_error(max_bytes: usize) -> Error {
    let remedy = "set `paged`, omit `with_content`, or use the command line";
    Error::Refused(format!("the reply exceeds {} MiB; {remedy}", max_bytes >> 20))
}
