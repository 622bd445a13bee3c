//! Durations, timestamps on the database's clock, and readings of the host's monotonic clock.

pub(super) mod zone;

use std::{fmt, ops, str::FromStr, time::Duration};

use jiff::fmt::temporal::{DateTimeParser, Pieces, TimeZoneAnnotationKind};
use jiff::tz::TimeZone;
use jiff::{SpanRelativeTo, civil};
use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::Invalid;

/// Prevents overflow when a duration is added to a timestamp.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

/// A duration, parsed from text such as `90` (seconds), `500ms`, `1h30m` or `30 minutes`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Span(pub Duration);

impl Span {
    pub fn from_seconds(seconds: f64) -> Result<Self, Invalid> {
        match Duration::try_from_secs_f64(seconds) {
            Ok(duration) if duration <= MAX_DURATION => Ok(Self(duration)),
            _ => Err(Invalid(format!("{seconds} seconds is not between 0 and 100 years"))),
        }
    }
}

impl FromStr for Span {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let seconds = text.trim().parse().or_else(|_| {
            let span: jiff::Span = text.trim().parse()?;
            span.to_duration(SpanRelativeTo::days_are_24_hours())
                .map(|duration| duration.as_secs_f64())
        });
        Self::from_seconds(seconds.map_err(|_| {
            Invalid(format!("{text:?} is not a duration; write it like 90, 500ms, 1h30m or 2d"))
        })?)
    }
}

/// Rounded for display: `12ms`, `1.5s`, `2m 5s`.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let round_to_tenths = |value: f64| (value * 10.0).round() / 10.0;
        let seconds = self.0.as_secs_f64();
        if seconds < 0.01 {
            write!(f, "{}ms", round_to_tenths(seconds * 1e3))
        } else if seconds < 1.0 {
            write!(f, "{:.0}ms", seconds * 1e3)
        } else if seconds < 60.0 {
            write!(f, "{}s", round_to_tenths(seconds))
        } else {
            write!(f, "{:#}", jiff::SignedDuration::from_secs(seconds.round() as i64))
        }
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0.as_secs_f64())
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        RawDuration::deserialize(deserializer)?.parse_as()
    }
}

/// A duration or a keyword in TOML or JSON, before parsing.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a duration such as \"30s\", or a number of seconds")]
pub(super) enum RawDuration {
    Seconds(f64),
    Text(String),
}

impl RawDuration {
    pub(super) fn parse_as<T: FromStr<Err = Invalid>, E: de::Error>(self) -> Result<T, E> {
        match self {
            Self::Seconds(seconds) => seconds.to_string().parse(),
            Self::Text(text) => text.parse(),
        }
        .map_err(E::custom)
    }
}

/// Microseconds since 1970 on the database's clock.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// Only for validating input before a store is open.
    pub fn read_host_clock() -> Self {
        Self(jiff::Timestamp::now().as_microsecond())
    }

    /// Returns zero if `earlier` is after `self`.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    /// Formats the time to the second, in the local time zone.
    pub fn to_local_string(self) -> impl fmt::Display {
        self.format_local("%Y-%m-%d %H:%M:%S")
    }

    /// Applies a `strftime` format in the local time zone, or in UTC if that zone is unknown.
    pub fn format_local(self, format: &str) -> String {
        let time_zone = zone::find_local_time_zone().unwrap_or(TimeZone::UTC);
        self.to_utc().to_zoned_datetime(time_zone).strftime(format).to_string()
    }

    /// Parses a time in a database's format, where a missing zone means UTC.
    pub fn from_sql(text: &str) -> Result<Self, Invalid> {
        let utc = || TimeZone::UTC.to_timestamp(text.parse::<civil::DateTime>()?);
        let time =
            text.parse().or_else(|_: jiff::Error| utc()).ok().filter(|_| !text.contains('['));
        time.map_or_else(|| text.parse(), |time| Ok(Self(time.as_microsecond())))
    }

    fn to_utc(self) -> jiff::Timestamp {
        jiff::Timestamp::from_microsecond(self.0).unwrap_or(jiff::Timestamp::MAX)
    }
}

/// RFC 3339, `2025-03-01 00:00:00` or a date; local unless zoned.
impl FromStr for Timestamp {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let time = match (text.parse(), &Pieces::parse(text)) {
            (Ok(time), _) => Ok(time),
            (_, Ok(pieces)) if let Some(annotation) = pieces.time_zone_annotation() => {
                if let TimeZoneAnnotationKind::Named(name) = annotation.kind() {
                    zone::find_time_zone(name.as_str())?;
                }
                zone::search_databases(|database| {
                    DateTimeParser::new().parse_zoned_datetime_with(database, text)
                })
                .map(|time| time.timestamp())
            }
            _ => match text.parse::<civil::DateTime>() {
                Ok(time) => zone::find_local_time_zone()?.to_timestamp(time),
                Err(error) => Err(error),
            },
        };
        match time {
            Ok(time) => Ok(Self(time.as_microsecond())),
            Err(_) => Err(Invalid(format!(
                "{text:?} is not a time; write it like 2025-03-01, \"2025-03-01 14:30:00\" or \
                 2025-03-01T14:30:00Z"
            ))),
        }
    }
}

/// RFC 3339, in UTC.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.6}", self.to_utc())
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl ops::Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros() as i64))
    }
}

impl ops::Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_micros() as i64))
    }
}

/// An absolute time, or a duration before now such as `2h`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TimeFilter {
    Ago(Span),
    At(Timestamp),
}

impl TimeFilter {
    /// Like `from_str`, but a bare number is a count of days.
    pub fn from_age(text: &str) -> Result<Self, Invalid> {
        match text.trim().parse::<f64>() {
            Ok(days) => Span::from_seconds(days * 86_400.0).map(Self::Ago),
            Err(_) => text.parse(),
        }
    }

    pub fn to_timestamp(self, now: Timestamp) -> Timestamp {
        match self {
            Self::Ago(Span(duration)) => now - duration,
            Self::At(time) => time,
        }
    }
}

impl FromStr for TimeFilter {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.parse().map(Self::At).or_else(|Invalid(error)| {
            let build_error = |_| Invalid(format!("{error}, or as a duration such as 2h"));
            text.parse().map(Self::Ago).map_err(build_error)
        })
    }
}

/// Microseconds on `CLOCK_MONOTONIC`, which a supervisor and its workers share.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    pub fn now() -> Self {
        let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
        Self(Duration::from(time).as_micros() as u64)
    }

    /// Returns zero if `earlier` is after `self`.
    pub fn duration_since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }

    pub fn elapsed(self) -> Duration {
        Self::now().duration_since(self)
    }
}

impl ops::Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_micros() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_duration_notations() {
        let forms = [
            ("90", 90_000),
            ("0.5", 500),
            ("500ms", 500),
            ("1h30m", 5_400_000),
            ("30 minutes", 1_800_000),
            ("1.5h", 5_400_000),
            ("7d", 604_800_000),
            ("1 week", 604_800_000),
        ];
        for (text, millis) in forms {
            assert_eq!(text.parse(), Ok(Span(Duration::from_millis(millis))), "{text}");
        }
        for text in ["", "-1", "-5s", "soon", "nan", "inf", "1e300", "2 months", "5 s ago"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn parses_zoned_times_to_the_same_instant() {
        let noon = Timestamp(1_740_830_400_000_000);
        for text in
            ["2025-03-01T12:00:00Z", "2025-03-01 13:00:00+01:00", "2025-03-01T21:00[Asia/Tokyo]"]
        {
            assert_eq!(text.parse(), Ok(noon), "{text}");
        }
        assert_eq!("2025-03-01".parse::<Timestamp>(), "2025-03-01 00:00:00".parse());
        assert!("01/03/2025".parse::<Timestamp>().is_err());
    }
}
