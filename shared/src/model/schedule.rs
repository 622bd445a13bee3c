//! Schedules: tick times, and the policies for missed and overlapping ticks.

mod cron;

use std::{fmt, time::Duration};

use cron::CronExpression;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Invalid, NewJob, Span, Timestamp, time::zone::find_time_zone};

/// The maximum number of missed ticks that `missed = "all"` enqueues.
const MAX_MISSED_TICKS: u32 = 1000;
const DEFAULT_MISFIRE_GRACE: Duration = Duration::from_secs(60);
const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Schedule {
    pub job: NewJob,
    pub timing: Timing,
    pub overlap: Overlap,
    pub missed: Missed,
    /// How late a single tick may be before it counts as missed.
    pub misfire_grace: Option<Span>,
    /// Each job is delayed by a random duration up to `jitter`.
    pub jitter: Option<Span>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Timing {
    pub every: Option<Span>,
    pub cron: Option<String>,
    pub timezone: Option<String>,
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
}

/// The policy for a tick while the schedule's last job is unfinished.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Overlap {
    #[default]
    Skip,
    Allow,
    /// One tick is buffered until that job finishes.
    Buffer,
}

/// The policy for ticks that passed while no ticker ran.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Missed {
    #[default]
    Once,
    Skip,
    All,
}

/// A schedule's next tick and pending tick count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ScheduleState {
    /// `None` after the schedule's end.
    pub next_at: Option<Timestamp>,
    /// The number of ticks that wait for the last job to finish.
    pub pending_ticks: u32,
}

enum Recurrence {
    Every(Duration),
    Cron(Box<CronExpression>),
}

impl Timing {
    fn parse_recurrence(&self) -> Result<Recurrence, Invalid> {
        let zone = self.timezone.as_deref().map_or(Ok(TimeZone::UTC), find_time_zone)?;
        match (self.every, &self.cron) {
            (Some(Span(every)), None) if every >= MIN_INTERVAL => Ok(Recurrence::Every(every)),
            (Some(_), None) => Err(Invalid("`every` must be at least 100ms".into())),
            (None, Some(text)) => {
                Ok(Recurrence::Cron(CronExpression::from_text(text, zone)?.into()))
            }
            _ => Err(Invalid("a schedule needs either `every` or `cron`".into())),
        }
    }

    /// Fails, with the cause, if this host cannot compute the ticks.
    pub fn validate_recurrence(&self) -> Result<(), Invalid> {
        self.parse_recurrence().map(drop)
    }

    /// Returns the first tick of a schedule that starts or resumes at `now`, or `None` if it has
    /// ended.
    pub fn find_first_tick(&self, now: Timestamp) -> Result<Option<Timestamp>, Invalid> {
        let recurrence = self.parse_recurrence()?;
        let first = match (self.start.filter(|start| *start > now), &recurrence) {
            (Some(start), Recurrence::Every(_)) => Some(start),
            (Some(start), Recurrence::Cron(..)) => {
                recurrence.find_next_tick(start, Timestamp(start.0 - 1))
            }
            (None, _) => recurrence.find_next_tick(self.start.unwrap_or(now), now),
        };
        let cron = self.cron.as_deref().unwrap_or_default();
        let first =
            first.ok_or_else(|| Invalid(format!("the cron expression {cron:?} can never fire")))?;
        Ok(Some(first).filter(|&first| self.includes_tick(first)))
    }

    fn includes_tick(&self, tick: Timestamp) -> bool {
        self.end.is_none_or(|end| tick <= end)
    }
}

impl fmt::Display for Timing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cron = self.cron.as_deref().unwrap_or_default();
        match self.every {
            Some(every) => write!(f, "every {every}"),
            None => write!(f, "{cron} {}", self.timezone.as_deref().unwrap_or("UTC")),
        }
    }
}

impl Recurrence {
    /// Returns the first tick after `time`. Intervals are counted from `anchor`, so they do not
    /// drift.
    fn find_next_tick(&self, anchor: Timestamp, time: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Every(every) => {
                let every = every.as_micros() as i64;
                Some(Timestamp(anchor.0 + ((time.0 - anchor.0) / every + 1) * every))
            }
            Self::Cron(cron) => cron.find_next_tick(time),
        }
    }
}

impl Schedule {
    /// Also requires a future tick, as `schedule add` does.
    pub fn validate_new_schedule(&self, now: Timestamp) -> Result<(), Invalid> {
        self.validate_schedule(now)?;
        let build_error = || Invalid("the schedule would never tick before its --end".into());
        self.timing.find_first_tick(now)?.map(drop).ok_or_else(build_error)
    }

    pub fn validate_schedule(&self, now: Timestamp) -> Result<(), Invalid> {
        self.job.validate_keys()?;
        self.job.reject_placeholders(|_| true)?;
        if self.job.expires_at.is_some() {
            let message = "a schedule's `expires` must be a duration, counted from each tick";
            return Err(Invalid(message.into()));
        }
        match self.timing.start.zip(self.timing.end) {
            Some((start, end)) if end < start => Err(Invalid("`end` is before `start`".into())),
            _ => self.timing.find_first_tick(now).map(drop),
        }
    }

    /// Advances `state` past every tick up to `now`, and returns the number of jobs to enqueue.
    /// `is_busy` is whether the last job is unfinished.
    pub fn advance_ticks(
        &self,
        state: &mut ScheduleState,
        now: Timestamp,
        is_busy: bool,
    ) -> Result<u32, Invalid> {
        let mut due_count = 0;
        if let Some(first) = state.next_at.filter(|&first| first <= now) {
            let recurrence = self.timing.parse_recurrence()?;
            let first_due = match &recurrence {
                Recurrence::Cron(cron) if cron.excludes_day_of(first) => cron.find_next_tick(first),
                _ => Some(first),
            };
            let ticks =
                std::iter::successors(first_due, |&tick| recurrence.find_next_tick(first, tick));
            let overdue = ticks.take_while(|&tick| tick <= now && self.timing.includes_tick(tick));
            let overdue = overdue.take(MAX_MISSED_TICKS as usize).count() as u32;
            let grace = self.misfire_grace.map_or(DEFAULT_MISFIRE_GRACE, |span| span.0);
            due_count = match self.missed {
                Missed::All => overdue,
                Missed::Once => overdue.min(1),
                Missed::Skip => u32::from(
                    overdue == 1 && first_due.is_some_and(|tick| now.duration_since(tick) <= grace),
                ),
            };
            let next = recurrence.find_next_tick(first, now);
            state.next_at = next.filter(|&next| self.timing.includes_tick(next));
        }
        state.pending_ticks = match self.overlap {
            Overlap::Allow => return Ok(std::mem::take(&mut state.pending_ticks) + due_count),
            _ if !is_busy && state.pending_ticks == 0 => due_count,
            Overlap::Skip => state.pending_ticks,
            Overlap::Buffer => state.pending_ticks.max(due_count.min(1)),
        };
        let job_count = u32::from(!is_busy && state.pending_ticks > 0);
        state.pending_ticks -= job_count;
        Ok(job_count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Json, Name};

    fn parse_time(text: &str) -> Timestamp {
        text.parse().unwrap()
    }

    fn build_cron_timing(text: &str, zone: &str) -> Timing {
        Timing {
            every: None,
            cron: Some(text.into()),
            timezone: Some(zone.into()),
            start: None,
            end: None,
        }
    }

    fn build_schedule(timing: Timing, overlap: Overlap, missed: Missed) -> Schedule {
        let job = NewJob::new(Name::get_default(), Json::default());
        Schedule { job, timing, overlap, missed, misfire_grace: None, jitter: None }
    }

    fn build_minutely_schedule(overlap: Overlap, missed: Missed) -> Schedule {
        let every = Some(Span(Duration::from_secs(60)));
        build_schedule(
            Timing { every, cron: None, ..build_cron_timing("", "UTC") },
            overlap,
            missed,
        )
    }

    /// Returns the local times of the ticks in the three days from `day`, with a ticker that has no delay.
    fn list_tick_times(text: &str, zone: &str, day: &str) -> Vec<String> {
        let schedule = build_schedule(build_cron_timing(text, zone), Overlap::Allow, Missed::All);
        let midnight = parse_time(&format!("{day}T00:00[{zone}]"));
        let local = |time: Timestamp| {
            jiff::Timestamp::from_microsecond(time.0)
                .unwrap()
                .to_zoned_datetime(TimeZone::get(zone).unwrap())
        };
        let end = local(midnight).date().checked_add(jiff::Span::new().days(3)).unwrap();
        let next_at = schedule.timing.find_first_tick(Timestamp(midnight.0 - 1)).unwrap();
        let (mut state, mut times) = (ScheduleState { next_at, pending_ticks: 0 }, Vec::new());
        while let Some(tick) = state.next_at.filter(|&tick| local(tick).date() < end) {
            let now = tick + Duration::from_millis(3);
            assert_eq!(schedule.advance_ticks(&mut state, now, false), Ok(1));
            times.push(local(tick).strftime("%H:%M").to_string());
        }
        times
    }

    #[test]
    fn ticks_once_per_day_across_daylight_saving_transitions() {
        // The zone, the day before a transition, the daily time that it affects, the actual tick
        // time, and the number of hourly ticks.
        let changes = [
            ("America/New_York", "2026-03-07", "30 2", "03:00", 71),
            ("America/New_York", "2026-10-31", "30 1", "01:30", 73),
            ("America/Santiago", "2026-09-05", "30 0", "01:00", 71),
            ("America/Santiago", "2026-04-03", "30 23", "23:30", 73),
            ("Australia/Lord_Howe", "2026-10-03", "15 2", "02:30", 71),
            ("Australia/Lord_Howe", "2026-04-04", "30 1", "01:30", 72),
        ];
        for (zone, day, affected_time, runs_at, hours) in changes {
            for time in ["30 1", "30 2", "0 12", affected_time] {
                assert_eq!(
                    list_tick_times(&format!("{time} * * *"), zone, day).len(),
                    3,
                    "{time} {zone} {day}"
                );
            }
            assert_eq!(
                list_tick_times(&format!("{affected_time} * * *"), zone, day)[1],
                runs_at,
                "{zone} {day}"
            );
            assert_eq!(list_tick_times("30 1,2 * * *", zone, day).len(), 6, "{zone} {day}");
            assert_eq!(list_tick_times("@hourly", zone, day).len(), hours, "{zone} {day}");
        }
    }

    #[test]
    fn parses_cron_notations_and_rejects_impossible_dates() {
        let first = |text| {
            build_cron_timing(text, "UTC").find_first_tick(parse_time("2027-01-04T10:00:00.5Z"))
        };
        for (text, time) in [
            ("0 9 * feb sat", "2027-02-06T09:00:00Z"),
            ("@weekly", "2027-01-10T00:00:00Z"),
            ("*/15 * * * * *", "2027-01-04T10:00:15Z"),
            ("0 0 29 2 *", "2028-02-29T00:00:00Z"),
        ] {
            assert_eq!(first(text), Ok(Some(parse_time(time))), "{text}");
        }
        assert!(first("0 0 30 2 *").unwrap_err().0.contains("never"));
        assert!(first("61 * * * *").is_err() && first("* * *").is_err());
        assert!(build_cron_timing("@daily", "Mars/Olympus").find_first_tick(Timestamp(0)).is_err());
    }

    #[test]
    fn skips_and_repeats_only_wildcard_ticks_at_transitions() {
        let count_ticks = |text| {
            ["2026-03-07", "2026-10-31"]
                .map(|day| list_tick_times(text, "America/New_York", day).len())
        };
        for text in ["30 1-5/2 * * *", "30 2-6/2 * * *", "0-30/15 1 * * *"] {
            assert_eq!(count_ticks(text), [9, 9], "{text}");
        }
        for text in ["0 * * * *", "0 */1 * * *", "0 0/1 * * *"] {
            assert_eq!(count_ticks(text), [71, 73], "{text}");
        }
        assert_eq!(count_ticks("*/30 1 * * *"), [6, 8]);
    }

    #[test]
    fn combines_day_fields_as_cronie_does() {
        // The first three days of January 2027 that match. The 1st is a Friday.
        for (text, expected_days) in [
            ("0 0 */2 * mon", ["01-11", "01-25", "02-01"]),
            ("0 0 0 */2 * mon", ["01-11", "01-25", "02-01"]),
            ("0 0 1-7 * */7", ["01-03", "02-07", "03-07"]),
            ("0 0 */10,4 * mon", ["01-04", "01-11", "02-01"]),
            ("0 0 1-31/2 * mon", ["01-01", "01-03", "01-04"]),
            ("0 0 4,*/10 * tue", ["01-01", "01-04", "01-05"]),
            ("0 0 * * 6-0", ["01-02", "01-03", "01-09"]),
            ("0 0 * * 0-0", ["01-03", "01-10", "01-17"]),
        ] {
            let mut time = parse_time("2026-12-31T12:00:00Z");
            for day in expected_days {
                time = build_cron_timing(text, "UTC").find_first_tick(time).unwrap().unwrap();
                assert_eq!(time, parse_time(&format!("2027-{day}T00:00:00Z")), "{text}");
            }
        }
    }

    #[test]
    fn skips_stored_tick_that_matches_only_one_day_field() {
        let schedule =
            build_schedule(build_cron_timing("0 0 */2 * mon", "UTC"), Overlap::Allow, Missed::Once);
        let (thursday, monday) =
            (parse_time("2027-01-07T00:00:00Z"), parse_time("2027-01-11T00:00:00Z"));
        let mut state = ScheduleState { next_at: Some(thursday), pending_ticks: 0 };
        assert_eq!(schedule.advance_ticks(&mut state, thursday, false), Ok(0));
        assert_eq!(state.next_at, Some(monday));
        assert_eq!(schedule.advance_ticks(&mut state, monday, false), Ok(1));
    }

    #[test]
    fn rejects_cron_step_beyond_range() {
        let parse = |text| build_cron_timing(text, "UTC").find_first_tick(Timestamp(0));
        for (text, cause) in [
            ("*/90 * * * *", "step 90 exceeds the minute range 0-59"),
            ("*/61 * * * * *", "step 61 exceeds the second range 0-59"),
            ("5,10-20/15 * * * *", "step 15 exceeds the minute range 10-20"),
            ("30/45 * * * *", "step 45 exceeds the minute range 30-59"),
            ("0 */36 * * *", "step 36 exceeds the hour range 0-23"),
            ("0 0 */45 * *", "step 45 exceeds the day-of-month range 1-31"),
            ("0 0 1 */18 *", "step 18 exceeds the month range 1-12"),
            ("0 0 1 jan-mar/6 *", "step 6 exceeds the month range 1-3"),
            ("0 0 * * */14", "step 14 exceeds the day-of-week range 0-6"),
            ("0 0 * * mon-fri/7", "step 7 exceeds the day-of-week range 1-5"),
        ] {
            assert!(parse(text).unwrap_err().0.contains(cause), "{text}");
        }
        for text in
            ["*/59 * * * *", "*/60 */24 * */12 */7", "0-59/60 * * * *", "10-20/10 * * * 1-5/2L"]
        {
            assert!(parse(text).is_ok(), "{text}");
        }
    }

    #[test]
    fn applies_missed_policy_without_interval_drift() {
        let jobs = |missed, late_by: i64| {
            let mut state = ScheduleState { next_at: Some(Timestamp(0)), pending_ticks: 0 };
            let mut schedule = build_minutely_schedule(Overlap::Allow, missed);
            schedule.misfire_grace = Some(Span(Duration::from_secs(10)));
            let jobs = schedule.advance_ticks(&mut state, Timestamp(late_by * 1_000_000), false);
            assert_eq!(state.next_at, Some(Timestamp((late_by / 60 + 1) * 60_000_000)));
            jobs.unwrap()
        };
        let lateness = [5, 30, 99 * 60 + 5, 9_999_999];
        assert_eq!(lateness.map(|late| jobs(Missed::Once, late)), [1, 1, 1, 1]);
        assert_eq!(lateness.map(|late| jobs(Missed::Skip, late)), [1, 0, 0, 0]);
        assert_eq!(lateness.map(|late| jobs(Missed::All, late)), [1, 1, 100, 1000]);
    }

    #[test]
    fn applies_overlap_policy_during_slow_job() {
        let jobs = |overlap, missed, polls: [(i64, bool); 5]| {
            let mut state = ScheduleState { next_at: Some(Timestamp(0)), pending_ticks: 0 };
            let schedule = build_minutely_schedule(overlap, missed);
            polls.map(|(now, is_busy)| {
                schedule.advance_ticks(&mut state, Timestamp(now * 1_000_000), is_busy).unwrap()
            })
        };
        let slow = [(0, false), (60, true), (120, true), (130, false), (140, false)];
        assert_eq!(jobs(Overlap::Allow, Missed::Once, slow), [1, 1, 1, 0, 0]);
        assert_eq!(jobs(Overlap::Skip, Missed::Once, slow), [1, 0, 0, 0, 0]);
        assert_eq!(jobs(Overlap::Buffer, Missed::Once, slow), [1, 0, 0, 1, 0]);
        let catching_up = [(125, false), (126, true), (127, false), (128, false), (129, false)];
        assert_eq!(jobs(Overlap::Skip, Missed::All, catching_up), [1, 0, 1, 1, 0]);
    }
}
