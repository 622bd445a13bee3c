//! Writes a JSON document of unbounded size in parts, as it is read from the store page by page. No
//! transaction is open while a part is written.

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::{Error, Result};
use crate::model::{JobId, RunId};
use crate::store::{self, Store};

/// The buffer is passed to the sink once it has this size.
const MIN_PART_BYTES: usize = 64 << 10;
const ATTEMPT_PAGE_SIZE: usize = 1000;

/// `sink` receives consecutive parts of the document. After an error, it is incomplete.
pub struct JsonWriter<Sink> {
    sink: Sink,
    buffer: Vec<u8>,
    /// Whether the last byte starts an array, so that the next item needs no comma.
    is_at_array_start: bool,
    pub(super) byte_count: usize,
    /// If set, receives all text that is written.
    pub(super) hasher: Option<Sha256>,
}

impl<Sink: AsyncFnMut(Vec<u8>) -> Result<()>> JsonWriter<Sink> {
    pub fn new(sink: Sink) -> Self {
        Self { sink, buffer: Vec::new(), is_at_array_start: false, byte_count: 0, hasher: None }
    }

    pub async fn write_text(&mut self, text: impl Into<Vec<u8>>) -> Result<()> {
        let text = text.into();
        self.is_at_array_start = text.last().map_or(self.is_at_array_start, |byte| *byte == b'[');
        self.byte_count += text.len();
        self.hasher.iter_mut().for_each(|hasher| hasher.update(&text));
        if self.buffer.len() + text.len() < MIN_PART_BYTES {
            self.buffer.extend(text);
            return Ok(());
        }
        self.flush_buffer().await?;
        (self.sink)(text).await
    }

    /// Must be called after the last write.
    pub async fn flush_buffer(&mut self) -> Result<()> {
        (self.sink)(std::mem::take(&mut self.buffer)).await
    }

    /// Writes `prefix`, and then `value` as JSON.
    pub(super) async fn write_value(&mut self, prefix: &str, value: impl Serialize) -> Result<()> {
        let mut text = Vec::from(prefix);
        serde_json::to_writer(&mut text, &value).expect("replies have only string keys");
        drop(value);
        self.write_text(text).await
    }

    /// Returns the text that precedes the next item of the open array.
    pub(super) fn get_separator(&self) -> &'static str {
        if self.is_at_array_start { "" } else { "," }
    }

    pub(super) async fn write_items(
        &mut self,
        items: impl IntoIterator<Item: Serialize>,
    ) -> Result<()> {
        for item in items {
            self.write_value(self.get_separator(), item).await?;
        }
        Ok(())
    }

    /// Writes the first `attempt_count` attempts of job `id` as items of the open array.
    pub async fn write_attempts(
        &mut self,
        store: &Store,
        id: JobId,
        attempt_count: i64,
    ) -> Result<()> {
        let mut after = 0;
        while after < attempt_count {
            let limit = ATTEMPT_PAGE_SIZE.min((attempt_count - after) as usize);
            let (attempts, _) = store::jobs::list_attempts(store, id, after, limit).await?;
            let not_found = || Error::NotFound(format!("job {id} was deleted while it was read"));
            after = attempts.last().ok_or_else(not_found)?.number;
            self.write_items(attempts).await?;
        }
        Ok(())
    }

    /// Writes the artifacts of run `id`, with their content, as items of the open array.
    pub async fn write_artifacts(&mut self, store: &Store, id: RunId) -> Result<()> {
        let artifacts = store::workflows::list_artifacts(store, id, None, false).await?;
        let mut remaining = &artifacts[..];
        while !remaining.is_empty() {
            let page = store::workflows::load_artifact_page(store, id, &mut remaining).await?;
            self.write_items(page).await?;
        }
        Ok(())
    }
}

/// Splits the JSON of one job record, whose `attempts` are omitted, inside that empty array. No
/// field before it can contain the same text, because quotes are escaped in strings.
pub fn split_at_attempts(mut json: String) -> (String, String) {
    const EMPTY_ATTEMPTS: &str = r#""attempts":[]"#;
    let start = json.find(EMPTY_ATTEMPTS).expect("`has_omitted_attempts` is true");
    let tail = json.split_off(start + EMPTY_ATTEMPTS.len() - 1);
    json.shrink_to_fit();
    (json, tail)
}
