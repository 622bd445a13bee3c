//! Worker identifiers and process events.

use nix::unistd::Pid;
use shiftboss_shared::protocol::Seq;
use shiftboss_worker::child::Exit;

use crate::pool::WorkerId;

/// Identifies a worker across all pools.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct WorkerKey {
    pub(crate) pool: u32,
    pub(crate) worker: WorkerId,
}

impl WorkerKey {
    /// The top two bits are reserved for the event source.
    pub(super) fn to_bits(self) -> u64 {
        u64::from(self.pool) << 32 | u64::from(self.worker.0)
    }

    pub(super) fn from_bits(bits: u64) -> Self {
        Self { pool: (bits << 2 >> 34) as u32, worker: WorkerId(bits as u32) }
    }
}

pub(crate) enum ChildEvent<'a> {
    /// A complete protocol line.
    Line(&'a [u8]),
    /// The start of a protocol line that exceeds `MAX_LINE_BYTES`. The remainder is discarded.
    OversizedLine(&'a [u8]),
    /// Bytes from stdout or stderr.
    Output(&'a [u8]),
    /// The same bytes as `Output`, split into lines, with the worker's pid.
    OutputLine(Pid, &'a [u8]),
    /// The size of the buffer of unwritten input has changed to this.
    UnsentBytes(usize),
    /// The worker's responses are not read until `ReadResumed`, or until it exits.
    ReadPaused,
    ReadResumed,
    /// `unread` is a job message of which the worker read no byte.
    Exited {
        exit: Exit,
        unread: Option<Seq>,
    },
}
