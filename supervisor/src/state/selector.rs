//! Selects which handlers' jobs a pool claims next.
//!
//! A pool normally claims in queue order. It claims by handler while its demand is split by slot
//! groups, or while its queues contain jobs whose handlers only other pools have.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use shiftboss_shared::model::{Job, Moment, Name};
use shiftboss_shared::store::{HandlerFilter, HandlerSet, ScanCursor};

use crate::pool::{ClaimDemand, Pool};

/// How long claims scan by handler after one returned a job that only another pool can run.
const SCAN_DURATION: Duration = Duration::from_secs(1);
const MIN_CURSOR_TTL: Duration = Duration::from_millis(60);
/// A cursor's TTL is this multiple of its truncated claims' duration, which bounds rescan cost.
const CURSOR_TTL_FACTOR: u32 = 10;
/// Slightly longer than the maximum delay of a deferred job.
const DEFERRAL_REPORT_DURATION: Duration = Duration::from_secs(65);
const MAX_MISSING_HANDLERS: usize = 1024;

/// Whether another pool has a handler that this pool lacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Coverage {
    /// No recovery scan has started since this time, when the handler's first job was claimed.
    Unknown(Moment),
    OtherPool,
    NoPool,
}

struct Scan {
    filter: HandlerFilter,
    cursor: Arc<ScanCursor>,
    expires_at: Moment,
    is_exhausted: bool,
}

pub(super) struct Selection {
    pub(super) demand: ClaimDemand,
    pub(super) filter: Option<HandlerFilter>,
    pub(super) scan: Option<Arc<ScanCursor>>,
}

#[derive(Default)]
pub(crate) struct HandlerSelector {
    /// By queue and handler.
    missing_handlers: BTreeMap<(Name, Name), Coverage>,
    /// When a job of each handler was last deferred.
    deferred_at: BTreeMap<Name, Moment>,
    scan_until: Moment,
    /// Least recently used first.
    scans: Vec<Scan>,
    /// When the last selection was made, if it was a scan.
    scan_started_at: Option<Moment>,
    /// Every scan is exhausted, so all remaining due jobs in the queues are for other pools.
    pub(super) is_drained: bool,
}

impl HandlerSelector {
    pub(super) fn clear_missing_handlers(&mut self) {
        self.missing_handlers.clear();
        self.deferred_at.clear();
    }

    /// Returns whether to release `job`, whose handler the pool lacks, instead of deferring it.
    pub(super) fn should_release(&mut self, job: &Job, now: Moment) -> bool {
        let key = (job.queue.clone(), job.handler.clone());
        if self.missing_handlers.len() == MAX_MISSING_HANDLERS
            && !self.missing_handlers.contains_key(&key)
        {
            return false;
        }
        let is_excluded =
            *self.missing_handlers.entry(key).or_insert(Coverage::Unknown(now)) != Coverage::NoPool;
        if is_excluded {
            self.scan_until = now + SCAN_DURATION;
        } else {
            self.deferred_at.insert(job.handler.clone(), now);
        }
        is_excluded
    }

    /// Returns the handlers that no live pool has, and whose jobs are being deferred.
    pub(crate) fn list_unserved_handlers(&self, now: Moment) -> impl Iterator<Item = &Name> {
        let unserved =
            self.missing_handlers.iter().filter(|(_, coverage)| **coverage == Coverage::NoPool);
        let is_recent = move |handler: &&Name| {
            let deferred_at = self.deferred_at.get(*handler);
            deferred_at.is_some_and(|time| now.duration_since(*time) < DEFERRAL_REPORT_DURATION)
        };
        unserved.map(|((_, handler), _)| handler).filter(is_recent)
    }

    /// `may_run` returns whether any pool, as of `read_at`, may run a handler's jobs from a queue.
    pub(super) fn update_coverage(
        &mut self,
        read_at: Moment,
        may_run: impl Fn(&Name, &Name) -> bool,
    ) {
        for ((queue, handler), coverage) in &mut self.missing_handlers {
            *coverage = match *coverage {
                _ if may_run(queue, handler) => Coverage::OtherPool,
                Coverage::Unknown(since) if read_at < since => continue,
                _ => Coverage::NoPool,
            };
        }
    }

    /// Whether `pool` can start any job of its queues, as far as earlier claims have shown.
    pub(super) fn is_unfiltered(&self, pool: &Pool, now: Moment) -> bool {
        self.scan_started_at.is_none()
            && self.missing_handlers.is_empty()
            && pool.list_split_demand(now).is_none()
    }

    /// Returns the next claim, if `pool` has demand that may be met. `may_have_work` is whether
    /// jobs may have arrived; a scan resets it.
    pub(super) fn select_claim(
        &mut self,
        pool: &Pool,
        may_have_work: &mut bool,
        now: Moment,
    ) -> Option<Selection> {
        let get_single_demand =
            || (now < self.scan_until).then(|| vec![(HandlerSet::ALL, pool.compute_demand(now))]);
        let demands = pool.list_split_demand(now).or_else(get_single_demand);
        // When scanning starts or stops, the next claim starts from the head of the queues.
        *may_have_work |= self.scan_started_at.is_some() != demands.is_some();
        self.scan_started_at = demands.is_some().then_some(now);
        let Some(demands) = demands else {
            return may_have_work.then(|| {
                let filter = Some(self.build_filter(HandlerSet::ALL))
                    .filter(|filter| !filter.excluded.is_empty());
                Selection { demand: pool.compute_demand(now), filter, scan: None }
            });
        };
        let demands = Vec::from_iter(
            demands.into_iter().map(|(handlers, demand)| (self.build_filter(handlers), demand)),
        );
        self.sync_scans(&demands, std::mem::take(may_have_work));
        let find_demand = |scan: &Scan| {
            let (_, demand) = demands.iter().find(|(filter, _)| *filter == scan.filter)?;
            Some(*demand).filter(|demand| !scan.is_exhausted && *demand != ClaimDemand::default())
        };
        let mut scans = self.scans.iter().enumerate();
        let (index, demand) = scans.find_map(|(index, scan)| Some((index, find_demand(scan)?)))?;
        self.scans[index..].rotate_left(1);
        let scan = self.scans.last_mut()?;
        if scan.expires_at <= now {
            (scan.cursor, scan.expires_at) = (Arc::default(), now + MIN_CURSOR_TTL);
        }
        Some(Selection {
            demand,
            filter: Some(scan.filter.clone()),
            scan: Some(scan.cursor.clone()),
        })
    }

    fn build_filter(&self, handlers: HandlerSet) -> HandlerFilter {
        let excluded =
            self.missing_handlers.iter().filter(|(_, coverage)| **coverage != Coverage::NoPool);
        HandlerFilter { handlers, excluded: excluded.map(|(key, _)| key.clone()).collect() }
    }

    /// Keeps one scan for each filter of `demands`.
    fn sync_scans(&mut self, demands: &[(HandlerFilter, ClaimDemand)], may_have_work: bool) {
        self.scans.retain(|scan| demands.iter().any(|(filter, _)| *filter == scan.filter));
        for (filter, _) in demands {
            if self.scans.iter().all(|scan| scan.filter != *filter) {
                let (filter, cursor, expires_at) = (filter.clone(), Arc::default(), Moment(0));
                self.scans.push(Scan { filter, cursor, expires_at, is_exhausted: false });
            }
        }
        self.scans.iter_mut().for_each(|scan| scan.is_exhausted &= !may_have_work);
    }

    /// Records the result of the claim in flight. For a scan, returns whether all scans are exhausted.
    pub(super) fn record_claim_result(
        &mut self,
        job_count: usize,
        has_more: bool,
        now: Moment,
    ) -> Option<bool> {
        let Some((started_at, scan)) = self.scan_started_at.zip(self.scans.last_mut()) else {
            // `is_drained` stays set if an unfiltered claim again returned other pools' jobs.
            self.is_drained &= job_count > 0 && now < self.scan_until;
            return None;
        };
        let is_truncated = scan.cursor.take_truncated_flag();
        scan.is_exhausted = !has_more && !is_truncated;
        if is_truncated {
            scan.expires_at =
                scan.expires_at.max(now) + now.duration_since(started_at) * CURSOR_TTL_FACTOR;
        }
        self.is_drained = self.scans.iter().all(|scan| scan.is_exhausted);
        Some(self.is_drained)
    }
}
