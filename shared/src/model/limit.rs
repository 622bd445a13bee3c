//! Concurrency and rate limits across all hosts, and their admission rules.

use std::{collections::BTreeMap, num::NonZeroU32, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Invalid, Name, Span, Timestamp};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limit {
    /// The maximum total cost of running jobs.
    pub concurrency: Option<NonZeroU32>,
    pub rate: Option<Rate>,
    /// Whether the limit applies to each key separately.
    pub per_key: bool,
}

impl Limit {
    /// As a handler's or a queue's `limit`, removes a previously published limit.
    pub const NONE: &str = "none";

    /// Whether the jobs of one key run in dispatch order.
    pub fn is_ordered(&self) -> bool {
        self.per_key && self.concurrency == Some(NonZeroU32::MIN)
    }

    /// Whether a job of `cost` can ever start.
    pub fn allows_cost(&self, cost: u32) -> bool {
        self.concurrency.is_none_or(|concurrency| cost <= concurrency.get())
    }
}

/// The limit, key and cost that apply to a job.
#[derive(Debug, Clone, Copy)]
pub struct LimitBinding<'a> {
    pub name: &'a Name,
    pub limit: &'a Limit,
    /// Empty unless the limit is per key.
    pub key: &'a str,
    pub cost: u32,
}

impl LimitBinding<'_> {
    pub fn validate_cost(&self) -> Result<(), Invalid> {
        match self.limit.concurrency.filter(|_| !self.limit.allows_cost(self.cost)) {
            Some(concurrency) => Err(Invalid(format!(
                "a `cost` of {} exceeds the `concurrency` of the limit {}, which is {concurrency}",
                self.cost, self.name
            ))),
            None => Ok(()),
        }
    }
}

/// At most `jobs` starts in any `period`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rate {
    jobs: NonZeroU32,
    period: Duration,
}

/// `100/1m`, `5/s` or `1000/day`.
impl FromStr for Rate {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parsed_rate = text.split_once('/').and_then(|(jobs, period)| {
            let Span(period) =
                period.parse().or_else(|_| format!("1{}", period.trim()).parse()).ok()?;
            Some(Self { jobs: jobs.trim().parse().ok()?, period })
        });
        let is_valid = |rate: &Self| !rate.period.is_zero() && !text.trim_end().ends_with('/');
        parsed_rate.filter(is_valid).ok_or_else(|| {
            Invalid(format!("{text:?} is not a rate; write it like \"100/1m\" or \"5/s\""))
        })
    }
}

impl TryFrom<String> for Rate {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl From<Rate> for String {
    fn from(rate: Rate) -> Self {
        format!("{}/{}", rate.jobs, rate.period.as_secs_f64())
    }
}

/// A claimed job's permission to run under a limit.
#[derive(Debug, Clone)]
pub struct Permit {
    pub limit: Name,
    pub partition_id: i64,
    pub cost: u32,
    /// The permit is valid only while its pool has at most this many slots.
    pub slots: usize,
    /// Whether another job is waiting for the permit's release.
    pub has_waiter: bool,
}

/// The jobs that one pool has claimed in one partition.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct PoolUsage {
    /// The maximum number of jobs that the pool runs concurrently.
    pub slots: u64,
    pub total_cost: u64,
    pub max_cost: u64,
}

impl PoolUsage {
    pub fn merge_usage(self, other: Self) -> Self {
        Self {
            slots: self.slots.max(other.slots),
            total_cost: self.total_cost + other.total_cost,
            max_cost: self.max_cost.max(other.max_cost),
        }
    }

    /// Capped at what the pool's slots can run, regardless of prefetched jobs, so a limit that is
    /// not reached has a negligible effect on throughput.
    fn get_used_cost(self) -> u64 {
        self.total_cost.min(self.slots * self.max_cost)
    }
}

/// An instance id and the id of one of its pools.
pub type PermitHolder = (i64, i64);

/// The usage of one partition: a limit, or one key of it.
#[derive(Debug, Clone, Default)]
pub struct Usage {
    pub pools: BTreeMap<PermitHolder, PoolUsage>,
    /// Pairs of the time in microseconds at which starts leave the rate window and their count, in
    /// ascending order.
    pub recent_starts: Vec<(i64, u64)>,
}

/// When the first job of a partition queue can start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Availability {
    /// Available immediately, for the given number of jobs of the same cost.
    Available(u64),
    At(Timestamp),
    /// After a running job ends.
    Full,
}

impl Usage {
    pub fn get_availability(&self, limit: &Limit, cost: u32, now: Timestamp) -> Availability {
        // An oversized job must be claimed before it can be buried.
        if !limit.allows_cost(cost) {
            return Availability::Available(1);
        }
        let by_concurrency = limit.concurrency.map_or(u64::MAX, |concurrency| {
            u64::from(concurrency.get()).saturating_sub(self.get_used_cost()) / u64::from(cost)
        });
        match (by_concurrency, self.get_rate_capacity(limit, now)) {
            (0, _) => Availability::Full,
            (_, Err(time)) => Availability::At(time),
            (capacity, Ok(by_rate)) => Availability::Available(capacity.min(by_rate)),
        }
    }

    /// Records `job` for `holder`, and returns `true`, if `limit` allows it. The job starts by
    /// `latest_start`.
    pub fn admit_job(
        &mut self,
        limit: &Limit,
        holder: PermitHolder,
        job: PoolUsage,
        (now, latest_start): (Timestamp, Timestamp),
    ) -> bool {
        // A prefetched job could start before the retry of a job that fails.
        let slots = if limit.is_ordered() { u32::MAX.into() } else { job.slots };
        let job = PoolUsage { slots, ..job };
        let pool_usage = self.pools.get(&holder).copied().unwrap_or_default();
        let other_cost = self.get_used_cost() - pool_usage.get_used_cost();
        let used_cost = other_cost + pool_usage.merge_usage(job).get_used_cost();
        if limit.concurrency.is_some_and(|concurrency| used_cost > concurrency.get().into())
            || self.get_rate_capacity(limit, now).is_err()
        {
            return false;
        }
        self.pools.insert(holder, pool_usage.merge_usage(job));
        if let Some(rate) = limit.rate {
            // Rounding up to a hundredth of the period bounds the length of `recent_starts`.
            let resolution = (rate.period.as_micros() as i64 / 100).max(1);
            let end = ((latest_start + rate.period).0 / resolution + 1) * resolution;
            self.recent_starts.retain(|(expires_at, _)| *expires_at > now.0);
            match self.recent_starts.binary_search_by_key(&end, |(expires_at, _)| *expires_at) {
                Ok(index) => self.recent_starts[index].1 += 1,
                Err(index) => self.recent_starts.insert(index, (end, 1)),
            }
        }
        true
    }

    fn get_used_cost(&self) -> u64 {
        self.pools.values().map(|usage| usage.get_used_cost()).sum()
    }

    /// Returns how many jobs the rate allows now, or else the time at which it allows one.
    fn get_rate_capacity(&self, limit: &Limit, now: Timestamp) -> Result<u64, Timestamp> {
        let Some(rate) = limit.rate else { return Ok(u64::MAX) };
        let mut capacity = u64::from(rate.jobs.get());
        let starts = self.recent_starts.iter().rev();
        for &(expires_at, count) in starts.take_while(|(expires_at, _)| *expires_at > now.0) {
            if count >= capacity {
                return Err(Timestamp(expires_at));
            }
            capacity -= count;
        }
        Ok(capacity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_limit(json: &str) -> Limit {
        serde_json::from_str(json).unwrap()
    }

    fn try_admit_job(usage: &mut Usage, limit: &Limit, pool: i64, slots: u64, cost: u64) -> bool {
        let job = PoolUsage { slots, total_cost: cost, max_cost: cost };
        usage.admit_job(limit, (1, pool), job, (Timestamp(0), Timestamp(0)))
    }

    #[test]
    fn parses_rate_notations() {
        for (text, seconds) in [("100/1m", 60), ("100/m", 60), ("100 / day", 86_400), ("100/5", 5)]
        {
            let rate: Rate = text.parse().unwrap();
            assert_eq!((rate.jobs.get(), rate.period.as_secs()), (100, seconds));
            assert_eq!(String::from(rate).parse(), Ok(rate));
        }
        for text in ["100", "100/", "0/s", "5/0s", "-1/s", "1.5/s", "5/fortnight"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn allows_prefetch_only_while_pool_slots_fit_limit() {
        let (five, mut usage) = (parse_limit(r#"{"concurrency":5}"#), Usage::default());
        assert!((0..100).all(|_| try_admit_job(&mut usage, &five, 1, 2, 2)));
        assert!(
            !try_admit_job(&mut usage, &five, 1, 2, 3),
            "two jobs of this cost could run concurrently"
        );
        assert!(
            try_admit_job(&mut usage, &five, 2, 8, 1) && !try_admit_job(&mut usage, &five, 2, 8, 1)
        );
        assert_eq!(usage.get_availability(&five, 1, Timestamp(0)), Availability::Full);

        let (ordered, mut usage) =
            (parse_limit(r#"{"concurrency":1,"per_key":true}"#), Usage::default());
        assert!(
            try_admit_job(&mut usage, &ordered, 1, 1, 1)
                && !try_admit_job(&mut usage, &ordered, 1, 1, 1)
        );
    }

    #[test]
    fn bounds_starts_per_window_and_uses_most_of_the_rate() {
        let rate = parse_limit(r#"{"rate":"20/1s"}"#);
        for seed in 0..50 {
            let (mut rng, mut usage) = (fastrand::Rng::with_seed(seed), Usage::default());
            let (mut now, mut starts) = (Timestamp(0), Vec::new());
            while now < Timestamp(30_000_000) {
                if let Availability::At(time) = usage.get_availability(&rate, 1, now) {
                    assert!(!usage.admit_job(&rate, (1, 1), PoolUsage::default(), (now, now)));
                    now = time;
                }
                let latest_start = now + Duration::from_millis(20);
                assert!(usage.admit_job(&rate, (1, 1), PoolUsage::default(), (now, latest_start)));
                starts.push(rng.i64(now.0..=latest_start.0));
                now.0 += rng.i64(0..40_000);
            }
            starts.sort_unstable();
            assert!(
                starts.windows(21).all(|window| window[20] - window[0] >= 1_000_000),
                "seed {seed}"
            );
            assert!(starts.len() > 570, "seed {seed}: {}", starts.len());
        }
    }
}
