//! The wake-ups and the reads through which a supervisor admits inbox rows between polls.

use super::policy::VersionedPolicy;
use crate::model::{Name, NewJob};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wakeup {
    /// Jobs may be claimable.
    Jobs,
    /// The inbox may have new rows.
    Inbox,
}

/// The oldest admissible rows after a cursor, read without locks.
#[derive(Default)]
pub struct InboxHead {
    pub row_count: usize,
    /// 0 if there is no row.
    pub last_id: i64,
    /// The read reached its row limit.
    pub has_more: bool,
    /// Set if every row is a fast-path job of this queue, which a claim can therefore receive directly.
    pub queue: Option<Name>,
    /// Empty unless the backend's fast path can admit every row.
    pub(crate) rows: Vec<PlainInboxRow>,
    pub(crate) policy: VersionedPolicy,
}

/// A valid row that has a small payload, and no option other than `queue` and `priority`.
pub(crate) struct PlainInboxRow {
    pub(crate) id: i64,
    /// Changes if the row is updated.
    pub(crate) version: String,
    pub(crate) job: NewJob,
}
