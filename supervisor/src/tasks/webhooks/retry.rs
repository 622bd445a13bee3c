//! Pure rules that decide when a delivery is retried.

use std::time::Duration;

use jiff::{Timestamp, fmt::strtime, tz::Offset};
use shiftboss_shared::model::DeliveryUpdate;
use ureq::http::StatusCode;

/// The delay in seconds after each failed attempt. The total is about 26 hours.
const BACKOFF_SECONDS: [u64; 9] = [1, 5, 30, 120, 600, 1800, 7200, 28_800, 57_600];
/// Leaves time for a retry before retention drops the delivery.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(24);
const MAX_PAUSE: Duration = Duration::from_hours(1);
/// Attempts that a shutdown interrupts are counted up to this number. The count lengthens the next
/// drain timeout, and the bound keeps shutdowns from exhausting a delivery's attempts.
const MAX_INTERRUPTED_ATTEMPT_COUNT: i64 = 4;

/// The three forms of an HTTP date in RFC 9110, after the weekday.
const HTTP_DATE_FORMATS: [&str; 3] =
    ["%d %b %Y %H:%M:%S GMT", "%d-%b-%y %H:%M:%S GMT", "%b %e %H:%M:%S %Y"];

#[derive(Debug)]
pub(super) struct Failure {
    pub(super) cause: String,
    /// `None` if there was no response.
    pub(super) status: Option<StatusCode>,
    pub(super) retry_after: Option<Duration>,
}

impl Failure {
    pub(super) fn from_cause(cause: String) -> Self {
        Self { cause, status: None, retry_after: None }
    }

    /// Whether the status is 410, which disables the webhook.
    pub(super) fn is_gone(&self) -> bool {
        self.status == Some(StatusCode::GONE)
    }

    /// Returns the delay after `attempt`, which counts from 1, or `None` if it was the last.
    pub(super) fn get_retry_delay(&self, attempt: i64) -> Option<Duration> {
        let seconds = BACKOFF_SECONDS.get(usize::try_from(attempt - 1).unwrap_or(0))?;
        let delay = Duration::from_secs(*seconds).max(self.retry_after.unwrap_or_default());
        (!self.is_gone()).then_some(delay)
    }

    /// Returns how long to send nothing to this receiver. With 429 and 503, `Retry-After` describes
    /// the receiver, not one delivery.
    pub(super) fn get_pause(&self) -> Option<Duration> {
        let is_overloaded =
            matches!(self.status?, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
        self.retry_after.filter(|_| is_overloaded).map(|delay| delay.min(MAX_PAUSE))
    }
}

/// Returns the update for a delivery whose `attempt` had no response at shutdown.
pub(super) fn reschedule_interrupted_delivery(attempt: i64) -> DeliveryUpdate {
    let attempt_count = attempt - i64::from(attempt > MAX_INTERRUPTED_ATTEMPT_COUNT);
    DeliveryUpdate::Reschedule { delay: Duration::ZERO, attempt_count }
}

/// Parses `value` as seconds or an HTTP date. A date is compared with the response's `Date` header,
/// `response_date`, so that clock skew has no effect, or else with `now`.
pub(super) fn parse_retry_after(
    value: &str,
    response_date: Option<&str>,
    now: Timestamp,
) -> Option<Duration> {
    let value = value.trim();
    let delay = if value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        Duration::try_from_secs_f64(value.parse().ok()?).unwrap_or(Duration::MAX)
    } else {
        let now = response_date.and_then(parse_http_date).unwrap_or(now);
        parse_http_date(value)?.duration_since(now).try_into().unwrap_or_default()
    };
    Some(delay.min(MAX_RETRY_AFTER))
}

fn parse_http_date(text: &str) -> Option<Timestamp> {
    let (_weekday, date) = text.trim().split_once(' ')?;
    let parse = |format| strtime::parse(format, date).ok()?.to_datetime().ok();
    match HTTP_DATE_FORMATS.into_iter().find_map(parse) {
        Some(time) => Offset::UTC.to_timestamp(time).ok(),
        // Some frameworks write a numeric offset in place of GMT.
        None => jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(text).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_seconds(value: &str, response_date: Option<&str>) -> Option<u64> {
        let now = "2001-02-03T04:05:00Z".parse().unwrap();
        parse_retry_after(value, response_date, now).map(|delay| delay.as_secs())
    }

    fn create_failure(status: u16, retry_after: Option<u64>) -> Failure {
        let (status, retry_after) = (status.try_into().ok(), retry_after.map(Duration::from_secs));
        Failure { cause: String::new(), status, retry_after }
    }

    #[test]
    fn parses_every_retry_after_format() {
        let values = [
            "90",
            " 90.5 ",
            "Sat, 03 Feb 2001 04:06:30 GMT",
            "Saturday, 03-Feb-01 04:06:30 GMT",
            "Sat Feb  3 04:06:30 2001",
            "Sat, 03 Feb 2001 05:06:30 +0100",
        ];
        for value in values {
            assert_eq!(parse_seconds(value, None), Some(90), "{value}");
        }
        for value in ["", "-5", "soon", "1e3", "1.2.3", "Sat, 33 Feb 2001 04:06:30 GMT"] {
            assert_eq!(parse_seconds(value, None), None, "{value}");
        }
    }

    #[test]
    fn bounds_retry_after_and_uses_receiver_clock() {
        let date = "Sat, 03 Feb 2001 04:00:30 GMT";
        assert_eq!(parse_seconds(date, None), Some(0));
        assert_eq!(parse_seconds(date, Some("Sat, 03 Feb 2001 04:00:00 GMT")), Some(30));
        assert_eq!(parse_seconds(&"9".repeat(40), None), Some(86_400));
    }

    #[test]
    fn uses_maximum_of_backoff_and_retry_after() {
        let get_seconds = |status, retry_after, attempt| {
            create_failure(status, retry_after)
                .get_retry_delay(attempt)
                .map(|delay| delay.as_secs())
        };
        assert_eq!(get_seconds(500, None, 1), Some(1));
        assert_eq!(get_seconds(429, Some(20), 1), Some(20));
        assert_eq!(get_seconds(429, Some(20), 3), Some(30));
        assert_eq!(get_seconds(429, Some(20), 10), None);
        assert_eq!(get_seconds(410, Some(20), 1), None);
    }

    #[test]
    fn pauses_webhook_only_for_429_and_503() {
        let pauses = [(429, Some(5)), (503, Some(86_400)), (503, None), (500, Some(5))].map(
            |(status, delay)| {
                create_failure(status, delay).get_pause().map(|delay| delay.as_secs())
            },
        );
        assert_eq!(pauses, [Some(5), Some(3600), None, None]);
    }

    #[test]
    fn caps_count_of_interrupted_attempts() {
        for (attempt, attempt_count) in [(1, 1), (4, 4), (5, 4), (10, 9)] {
            let expected = DeliveryUpdate::Reschedule { delay: Duration::ZERO, attempt_count };
            assert_eq!(reschedule_interrupted_delivery(attempt), expected);
        }
    }
}
