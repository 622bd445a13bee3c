//! `payload_budget`: the memory for the payloads, results and HTTP bodies that are in transit.
//!
//! The parts add up to less than the whole. The remainder is for the copies that parsing and the
//! database driver make, and for the one item by which each part may be exceeded.

use serde::Deserialize;

use super::bytes::Bytes;

const DEFAULT_BYTES: usize = 128 << 20;
const MIN_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Bytes")]
pub(crate) struct PayloadBudget(usize);

impl PayloadBudget {
    /// Returns the part of the supervisor, or of the server, in a process that runs both.
    pub(crate) fn to_half(self) -> Self {
        Self(self.0 / 2)
    }

    /// For the payloads that workers have not read yet.
    pub(crate) fn get_max_unsent_bytes(self) -> usize {
        self.0 / 4
    }

    /// For the responses that workers are still writing.
    pub(crate) fn get_max_partial_bytes(self) -> usize {
        self.0 / 8
    }

    /// For the settlements that the database has not stored yet.
    pub(crate) fn get_max_unwritten_bytes(self) -> usize {
        self.0 / 4
    }

    /// For the server's request and response bodies.
    pub(crate) fn get_max_http_bytes(self) -> usize {
        self.0 / 2
    }
}

impl Default for PayloadBudget {
    fn default() -> Self {
        Self(DEFAULT_BYTES)
    }
}

impl TryFrom<Bytes> for PayloadBudget {
    type Error = String;

    fn try_from(Bytes(bytes): Bytes) -> Result<Self, String> {
        let format_error = || {
            format!("`payload_budget` must be at least {}MiB, not {bytes} bytes", MIN_BYTES >> 20)
        };
        let size = usize::try_from(bytes).unwrap_or(usize::MAX);
        (bytes >= MIN_BYTES).then_some(Self(size)).ok_or_else(format_error)
    }
}
