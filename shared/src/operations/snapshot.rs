//! The exact set of jobs that a bulk operation selected. A dry run returns it as a token, and the
//! confirmed request passes it back, so the server keeps no state between the two.
//!
//! A time or id bound is insufficient: an older job can be buried later, and a transaction can
//! commit after the dry run with a timestamp or an id from before it.

use std::{fmt, str::FromStr};

use rangemap::RangeSet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::as_text;
use crate::model::{Invalid, Status, Timestamp};
use crate::store::{self, JobFilter, Store};

/// Whether a bulk request only counts its jobs, or is limited to those that were counted.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Confirmation {
    /// Only count the jobs.
    pub dry_run: bool,
    /// With `dry_run`, also return a `snapshot` of the jobs.
    pub with_snapshot: bool,
    /// Change only the jobs that this dry run counted, and of those only the ones whose status is
    /// unchanged. The default is the jobs that match when the request starts.
    pub snapshot: Option<Snapshot>,
}

impl Confirmation {
    pub(super) fn validate_flags(&self) -> Result<(), Invalid> {
        if self.dry_run && self.snapshot.is_some() {
            Err(Invalid("--snapshot cannot be combined with --dry-run".into()))
        } else if self.with_snapshot && !self.dry_run {
            Err(Invalid("--with-snapshot requires --dry-run".into()))
        } else {
            Ok(())
        }
    }
}

/// Serialized as the four fields and `end`, joined by `.`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Snapshot {
    /// When the latest job was buried or cancelled. A job with a later time has been retried since.
    pub(super) last_finished_at: Timestamp,
    /// The jobs that were not running.
    pub(super) jobs: IdSet,
    pub(super) running_jobs: IdSet,
    pub(super) inbox_rows: IdSet,
}

as_text!(Snapshot, "The `snapshot` that a dry run returned");

impl Snapshot {
    /// Reads the jobs that match any of `filters`, in one transaction.
    pub(super) async fn capture_jobs(store: &Store, filters: &[JobFilter]) -> super::Result<Self> {
        let mut snapshot = Self::default();
        let scan = store::jobs::scan_job_ids(store, filters, |filter, ids| match filter.status {
            Some(Status::Processing) => snapshot.running_jobs.insert_ids(ids),
            _ => snapshot.jobs.insert_ids(ids),
        });
        snapshot.last_finished_at = scan.await?;
        Ok(snapshot)
    }

    /// Narrows `filter` to exclude the jobs that were buried or cancelled again after the snapshot.
    pub(super) fn narrow_filter(&self, filter: &JobFilter) -> JobFilter {
        let end = Timestamp(self.last_finished_at.0.saturating_add(1));
        let to = match filter.status {
            Some(Status::Buried | Status::Cancelled) => {
                Some(filter.to.map_or(end, |to| to.min(end)))
            }
            _ => filter.to,
        };
        JobFilter { to, ..filter.clone() }
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { last_finished_at, jobs, running_jobs, inbox_rows } = self;
        write!(f, "{}.{jobs}.{running_jobs}.{inbox_rows}.end", last_finished_at.0)
    }
}

impl FromStr for Snapshot {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            // The terminator makes a truncated token invalid.
            let mut fields = text.trim().strip_suffix(".end")?.split('.');
            let snapshot = Self {
                last_finished_at: Timestamp(fields.next()?.parse().ok()?),
                jobs: IdSet::from_text(fields.next()?)?,
                running_jobs: IdSet::from_text(fields.next()?)?,
                inbox_rows: IdSet::from_text(fields.next()?)?,
            };
            fields.next().is_none().then_some(snapshot)
        };
        parse().ok_or_else(|| Invalid("the value is not a snapshot that a dry run returned".into()))
    }
}

/// Serialized as a list of ranges, each `GAP` or `GAP_LENGTH`, where `GAP` is the distance from the
/// end of the previous range. The ids 3, 7, 8 and 9 are `3,3_3`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct IdSet(RangeSet<i64>);

impl IdSet {
    /// Inserts consecutive ids as one range if `ids` is in descending order.
    pub(super) fn insert_ids(&mut self, ids: &[i64]) {
        for run in ids.chunk_by(|higher, lower| higher - 1 == *lower) {
            self.0.insert(run[run.len() - 1]..run[0] + 1);
        }
    }

    pub(super) fn contains(&self, id: i64) -> bool {
        self.0.contains(&id)
    }

    pub(super) fn len(&self) -> usize {
        self.0.iter().map(|range| (range.end - range.start) as usize).sum()
    }

    /// The smallest range that contains every id. `None` if the set is empty.
    pub(super) fn get_bounds(&self) -> Option<std::ops::Range<i64>> {
        Some(self.0.first()?.start..self.0.last()?.end)
    }

    /// Yields the ids up to `max_id`, in descending order.
    pub(super) fn iter_down_from(&self, max_id: i64) -> impl Iterator<Item = i64> {
        let ranges = self.0.overlapping(0..max_id + 1).rev();
        ranges.flat_map(move |range| (range.start..range.end.min(max_id + 1)).rev())
    }

    fn from_text(text: &str) -> Option<Self> {
        let (mut set, mut end) = (Self::default(), 0i64);
        for item in text.split_terminator(',') {
            let (gap, length) = item.split_once('_').unwrap_or((item, "1"));
            let start = end.checked_add_unsigned(gap.parse().ok()?)?;
            end = start.checked_add_unsigned(length.parse().ok().filter(|length| *length > 0)?)?;
            set.0.insert(start..end);
        }
        Some(set)
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut end, mut separator) = (0, "");
        for range in self.0.iter() {
            write!(f, "{separator}{}", range.start - end)?;
            if let length @ 2.. = range.end - range.start {
                write!(f, "_{length}")?;
            }
            (end, separator) = (range.end, ",");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn round_trips_snapshot_through_text() {
        let mut rng = fastrand::Rng::with_seed(1);
        for density in 0..=20 {
            let ids: Vec<i64> = (1..200).rev().filter(|_| rng.u8(..20) < density).collect();
            let mut snapshot = Snapshot { last_finished_at: Timestamp(7), ..Snapshot::default() };
            snapshot.jobs.insert_ids(&ids);
            snapshot.inbox_rows.insert_ids(&[5, 9]);
            assert_eq!(snapshot.jobs.len(), ids.len());
            assert!((0..201).all(|id| snapshot.jobs.contains(id) == ids.contains(&id)));
            assert_eq!(snapshot.to_string().parse(), Ok(snapshot));
        }
    }

    #[test]
    fn rejects_malformed_or_truncated_snapshot() {
        assert!("7.3,3_3...end".parse::<Snapshot>().is_ok());
        let overflow = format!("7.{},1...end", i64::MAX);
        for text in ["", "7", "7.3,3_3..", "7.3_0...end", "7.-3...end", "7.....end", &overflow] {
            assert!(text.parse::<Snapshot>().is_err(), "{text}");
        }
    }
}
