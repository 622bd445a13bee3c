//! The table of job options. It defines the fields of [`NewJob`], and with them the API's job
//! fields; the `dispatch` flags; the keys of schedules and workflow steps; and the inbox columns
//! that the store reads and the Rust producer writes.
//!
//! An entry is a field of `NewJob`, followed by the interfaces that accept it:
//!
//! - `schedule_key: T`: a key of `[schedules.NAME]`, deserialized as `T`;
//! - `step_key: T`: a key of a workflow step, deserialized as `T`;
//! - in braces, fields of [`JobOption`], such as `flag` and `inbox_column`.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::option_field::{ColumnValue, OptionField};
use super::{Backoff, Branch, Invalid, JobId, Json, Name, Span, TimeFilter, Timeout, Timestamp};

/// Parses the text of a flag or an inbox column into a field of the job.
type OptionParser = fn(&mut NewJob, &str) -> Result<(), Invalid>;

/// One entry of [`JOB_OPTIONS`]. The functions default to those of the field's `OptionField` trait.
#[derive(Debug)]
pub struct JobOption {
    pub name: &'static str,
    pub is_schedule_key: bool,
    /// The value name and the help text of the flag `--NAME`.
    pub flag: Option<(&'static str, &'static str)>,
    pub parse_flag: OptionParser,
    pub inbox_column: Option<&'static str>,
    pub parse_column: OptionParser,
    /// `None` if producers do not write `inbox_column`.
    pub format_column: Option<fn(&NewJob) -> ColumnValue>,
}

/// `$d` is the token `$`, which the generated macros need for their own parameters.
macro_rules! define_job_options {
    ($d:tt $(
        $(#[$attribute:meta])*
        $name:ident: $type:ty $(, schedule_key: $schedule_type:ty $(, step_key: $step_type:ty)?)? {
            $($field:ident: $value:expr,)*
        }
    )*) => {
        /// A request to run a handler. As JSON, it is also a follow-up job in the worker protocol.
        #[derive(Debug, Clone, Serialize, Deserialize)]
        #[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
        pub struct NewJob {
            pub handler: Name,
            #[serde(default)]
            pub payload: Json,
            $($(#[$attribute])* pub $name: $type,)*
            /// For an `on_buried` job, the id of the buried job.
            #[doc(hidden)]
            #[serde(skip)]
            pub hook_for: Option<JobId>,
            #[doc(hidden)]
            #[serde(skip)]
            pub workflow: Option<Branch>,
        }

        impl NewJob {
            pub fn new(handler: Name, payload: Json) -> Self {
                Self { handler, payload, $($name: Default::default(),)* hook_for: None, workflow: None }
            }
        }

        pub static JOB_OPTIONS: &[JobOption] = &[$({
            let parse: OptionParser = |job, text| job.$name.parse_text(text);
            JobOption {
                $($field: $value,)*
                ..JobOption {
                    name: stringify!($name),
                    is_schedule_key: !stringify!($($schedule_type)?).is_empty(),
                    flag: None,
                    parse_flag: parse,
                    inbox_column: None,
                    parse_column: parse,
                    format_column: Some(|job| job.$name.to_column_value()),
                }
            }
        },)*];

        /// Invokes the macro `callback` with `name: Type,` for each job option of a schedule.
        #[macro_export]
        #[doc(hidden)]
        macro_rules! with_schedule_keys {
            ($d callback:ident) => { $d callback! { $($($name: $schedule_type,)?)* } };
        }

        /// Invokes the macro `callback` with `name: Type,` for each job option of a workflow step.
        #[cfg(feature = "store")]
        macro_rules! with_step_keys {
            ($d callback:ident) => { $d callback! { $($($($name: $step_type,)?)?)* } };
        }
        #[cfg(feature = "store")]
        pub(crate) use with_step_keys;
    };
}

define_job_options! { $
    /// Defaults to the handler's queue, else `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    queue: Option<Name>, schedule_key: Name, step_key: Name {
        flag: Some(("QUEUE", "The queue [default: the handler's, else `default`]")),
        inbox_column: Some("queue"),
    }
    #[serde(default)]
    priority: i16, schedule_key: i16, step_key: i16 {
        flag: Some(("N", "Higher runs first, from -32768 to 32767")),
        inbox_column: Some("priority"),
    }
    /// Relative to `at` if that is set, else to the dispatch.
    #[serde(skip_serializing_if = "Option::is_none")]
    delay: Option<Span>, schedule_key: Span {
        flag: Some(("DURATION", "Do not start before this long has passed, such as 90, 500ms or 1h30m")),
        inbox_column: Some("delay"),
        parse_column: |job, text| parse_duration_or_time(text, &mut job.delay, &mut job.at),
        format_column: Some(|job| match job.at {
            Some(time) => Some(time + job.delay.unwrap_or_default().0).to_column_value(),
            None => job.delay.to_column_value(),
        }),
    }
    #[serde(skip_serializing_if = "Option::is_none")]
    at: Option<Timestamp> {
        flag: Some(("TIME", "Do not start before this time; local unless it has a zone")),
        inbox_column: Some("run_at"),
        // A time in the `delay` column takes precedence.
        parse_column: |job, text| Timestamp::from_sql(text).map(|time| job.at = job.at.or(Some(time))),
        format_column: None,
    }
    /// The maximum time from the dispatch to the job's start.
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<Span>, schedule_key: Span {
        flag: Some(("DURATION|TIME", "Bury the job if it has not started within this long, or by this time")),
        parse_flag: |job, text| text.parse().map(|expiry| match expiry {
            TimeFilter::Ago(duration) => job.expires = Some(duration),
            TimeFilter::At(time) => job.expires_at = Some(time),
        }),
        inbox_column: Some("expires"),
        parse_column: |job, text| parse_duration_or_time(text, &mut job.expires, &mut job.expires_at),
        format_column: Some(|job| match job.expires_at {
            Some(_) => job.expires_at.to_column_value(),
            None => job.expires.to_column_value(),
        }),
    }
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_at: Option<Timestamp> {}
    #[serde(skip_serializing_if = "Option::is_none")]
    max_attempts: Option<NonZeroU32>, schedule_key: NonZeroU32, step_key: NonZeroU32 {
        flag: Some(("N", "How many attempts may fail before the job is buried [default: the handler's, else 3]")),
        inbox_column: Some("max_attempts"),
    }
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout: Option<Timeout>, schedule_key: Timeout, step_key: Timeout {
        flag: Some(("DURATION", "How long an attempt may run, or `none` [default: the handler's, else 1h]")),
        inbox_column: Some("timeout"),
    }
    #[serde(skip_serializing_if = "Option::is_none")]
    backoff: Option<Backoff>, schedule_key: Backoff, step_key: Backoff {
        flag: Some(("BACKOFF", "The wait before a retry: `exponential`, a duration, or a list such as 1s,1m,1h")),
        inbox_column: Some("backoff"),
    }
    #[serde(skip_serializing_if = "Option::is_none")]
    idempotency_key: Option<String> {
        flag: Some(("KEY", "If the queue has had a job with this key, print its id and add nothing")),
        inbox_column: Some("idempotency_key"),
    }
    /// While a job with this key is unfinished in the queue, no other is added.
    #[serde(skip_serializing_if = "Option::is_none")]
    unique_key: Option<String>, schedule_key: String {
        flag: Some(("KEY", "Add nothing while a job with this key is unfinished in the queue")),
        inbox_column: Some("unique_key"),
    }
    /// The partition key for a `per_key` limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>, schedule_key: String, step_key: Name {
        flag: Some(("KEY", "The partition key for a `per_key` limit, such as a customer")),
        inbox_column: Some("limit_key"),
    }
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<NonZeroU32>, schedule_key: NonZeroU32, step_key: NonZeroU32 {
        flag: Some(("N", "How much of its limit's `concurrency` the job takes [default: the handler's, else 1]")),
        inbox_column: Some("cost"),
    }
}

/// Sets `duration` or `time`, depending on the form of `text`.
fn parse_duration_or_time(
    text: &str,
    duration: &mut Option<Span>,
    time: &mut Option<Timestamp>,
) -> Result<(), Invalid> {
    duration.parse_text(text).or_else(|error| time.parse_text(text).or(Err(error)))
}
