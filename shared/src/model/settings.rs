//! Layered handler settings, timeouts, retention periods and retry backoff.

use std::{num::NonZeroU32, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Invalid, Name, Span, time::RawDuration};

/// One layer of settings: a job's, a handler's section, a worker's announcement or `[defaults]`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
pub struct Settings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_attempts: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backoff: Option<Backoff>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Timeout>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_most_once: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<NonZeroU32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_disconnect: Option<OnDisconnect>,
    /// The handler that receives each buried job, with its last error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_buried: Option<Name>,
    /// The error types that bury a job without a retry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permanent_errors: Option<Vec<String>>,
}

/// The action for a running job when its supervisor cannot renew its lease.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum OnDisconnect {
    Stop,
    /// The job keeps running, and may overlap with an attempt on another host.
    Continue,
}

impl Settings {
    /// Returns these settings, with unset fields taken from `fallback`.
    pub fn with_fallback(&self, fallback: &Self) -> Self {
        let Self { queue, backoff, limit, on_buried, permanent_errors, .. } = fallback;
        Self {
            queue: self.queue.as_ref().or(queue.as_ref()).cloned(),
            max_attempts: self.max_attempts.or(fallback.max_attempts),
            backoff: self.backoff.as_ref().or(backoff.as_ref()).cloned(),
            timeout: self.timeout.or(fallback.timeout),
            at_most_once: self.at_most_once.or(fallback.at_most_once),
            limit: self.limit.as_ref().or(limit.as_ref()).cloned(),
            cost: self.cost.or(fallback.cost),
            on_disconnect: self.on_disconnect.or(fallback.on_disconnect),
            on_buried: self.on_buried.as_ref().or(on_buried.as_ref()).cloned(),
            permanent_errors: self.permanent_errors.as_ref().or(permanent_errors.as_ref()).cloned(),
        }
    }

    pub fn get_max_attempts(&self) -> u32 {
        self.max_attempts.map_or(3, NonZeroU32::get)
    }

    pub fn get_timeout(&self) -> Option<Duration> {
        self.timeout.map_or(Some(Duration::from_secs(3600)), |timeout| timeout.0)
    }

    pub fn is_at_most_once(&self) -> bool {
        self.at_most_once == Some(true)
    }
}

/// The maximum duration of an attempt; `None` is unlimited.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timeout(pub Option<Duration>);

impl FromStr for Timeout {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text == "none" {
            return Ok(Self(None));
        }
        match text.parse()? {
            Span(Duration::ZERO) => {
                Err(Invalid("a timeout of 0 would end every job; for no limit write none".into()))
            }
            Span(duration) => Ok(Self(Some(duration))),
        }
    }
}

impl Serialize for Timeout {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(duration) => Span(duration).serialize(serializer),
            None => serializer.serialize_str("none"),
        }
    }
}

impl<'de> Deserialize<'de> for Timeout {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        RawDuration::deserialize(deserializer)?.parse_as()
    }
}

/// How long finished jobs are retained; `None` is unlimited.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Retention(pub Option<Duration>);

impl FromStr for Retention {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text {
            "forever" => Ok(Self(None)),
            // Other tools read a bare number as days; reading it as seconds would delete the
            // history.
            _ if text.parse::<f64>().is_ok_and(|number| number != 0.0) => {
                Err(Invalid(format!("a retention needs a unit, as in \"{text}d\"")))
            }
            _ => text
                .parse()
                .map(|Span(duration)| Self(Some(duration)))
                .map_err(|Invalid(error)| Invalid(format!("{error}, or write \"forever\""))),
        }
    }
}

impl Serialize for Retention {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Some(duration) => serializer.collect_str(&format_args!("{}ms", duration.as_millis())),
            None => serializer.serialize_str("forever"),
        }
    }
}

impl<'de> Deserialize<'de> for Retention {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        RawDuration::deserialize(deserializer)?.parse_as()
    }
}

/// The delay before a failed job's retry.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Backoff {
    /// 30 seconds, doubling to an hour, with 20% jitter.
    #[default]
    Exponential,
    /// One delay per failure; the last repeats.
    Steps(Vec<Span>),
}

impl Backoff {
    /// Returns the delay after `failure_count` failures. `random` is a number from 0 to 1, for
    /// jitter.
    pub fn compute_delay(&self, failure_count: u32, random: f64) -> Duration {
        let index = failure_count.saturating_sub(1);
        match self {
            Self::Exponential => {
                let seconds = (30u64 << index.min(7)).min(3600);
                Duration::from_secs(seconds).mul_f64(0.8 + 0.4 * random)
            }
            Self::Steps(steps) => {
                steps.get(index as usize).or(steps.last()).map_or(Duration::ZERO, |step| step.0)
            }
        }
    }
}

/// `exponential`, `10s` or `1s,1m,1h`.
impl FromStr for Backoff {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text == "exponential" {
            return Ok(Self::Exponential);
        }
        let steps: Result<_, Invalid> = text.split(',').map(str::parse).collect();
        steps.map(Self::Steps).map_err(|error| {
            Invalid(format!("{error} (a backoff is exponential, a duration or a list of them)"))
        })
    }
}

impl Serialize for Backoff {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Exponential => serializer.serialize_str("exponential"),
            Self::Steps(steps) => steps.serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for Backoff {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "\"exponential\", a duration or a list of durations")]
        enum Form {
            One(RawDuration),
            Many(Vec<RawDuration>),
        }
        match Form::deserialize(deserializer)? {
            Form::One(duration) => duration.parse_as(),
            Form::Many(steps) if steps.is_empty() => {
                Err(serde::de::Error::custom("a backoff list needs at least one duration"))
            }
            Form::Many(steps) => steps
                .into_iter()
                .map(RawDuration::parse_as)
                .collect::<Result<_, _>>()
                .map(Self::Steps),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_exponential_backoff_from_30_seconds_to_an_hour() {
        let seconds = |failure_count, random| {
            Backoff::Exponential.compute_delay(failure_count, random).as_secs_f64().round()
        };
        assert_eq!(
            [1, 2, 3, 8, u32::MAX].map(|failure_count| seconds(failure_count, 0.5)),
            [30., 60., 120., 3600., 3600.]
        );
        assert_eq!([seconds(1, 0.0), seconds(1, 1.0)], [24., 36.]);
    }

    #[test]
    fn repeats_last_backoff_step() {
        let steps: Backoff = "1s,1m".parse().unwrap();
        assert_eq!(
            [1, 2, 9].map(|failure_count| steps.compute_delay(failure_count, 0.0).as_secs()),
            [1, 60, 60]
        );
    }

    #[test]
    fn preserves_settings_through_json() {
        let json = r#"{"max_attempts":2,"backoff":["250ms",3],"timeout":"none"}"#;
        let settings: Settings = serde_json::from_str(json).unwrap();
        let stored = serde_json::to_string(&settings).unwrap();
        assert_eq!(serde_json::from_str::<Settings>(&stored).unwrap(), settings);
        assert_eq!(settings.get_timeout(), None);
    }
}
