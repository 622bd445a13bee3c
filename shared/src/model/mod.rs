//! Jobs, attempts, retry policy, limits and schedules: types and pure rules.

mod attempt;
mod byte_chunks;
mod declaration;
mod event;
mod follow_ups;
mod id;
#[cfg(feature = "store")]
pub(crate) mod inbox;
mod instance;
mod invalid;
mod job;
mod job_options;
mod json;
mod limit;
pub(crate) mod lossy;
mod name;
mod new_job;
mod option_field;
pub(crate) mod placeholder;
mod policy;
mod policy_document;
#[cfg(feature = "store")]
mod schedule;
#[cfg(feature = "store")]
mod schema;
mod settings;
mod settlement;
mod tail;
mod time;
mod token;
mod webhook;

pub use attempt::{Artifacts, Attempt, AttemptDetails, JobError, Outcome};
pub use byte_chunks::{count_fitting_items, split_by_bytes};
pub use declaration::{Declaration, DeclarationKind};
pub use event::{Event, LogEntry};
pub use follow_ups::FollowUps;
pub use id::{Branch, ClaimNumber, InstanceId, JobId, JobRef, RunId, RunRef};
pub use instance::{InstanceReport, PoolReport};
pub use invalid::Invalid;
pub(crate) use invalid::{impl_variant_text, parse_variant};
pub use job::{Job, JobOverrides, RetryState, StartMarker, Status};
#[cfg(feature = "store")]
pub(crate) use job_options::with_step_keys;
pub use job_options::{JOB_OPTIONS, JobOption, NewJob};
pub use json::Json;
pub use limit::{Availability, Limit, LimitBinding, Permit, PermitHolder, PoolUsage, Rate, Usage};
pub use name::Name;
pub use option_field::ColumnValue;
pub use policy::{PauseMode, Policy, Reroute, UnsupportedSetting};
#[cfg(feature = "store")]
pub use schedule::{Missed, Overlap, Schedule, ScheduleState, Timing};
#[cfg(feature = "store")]
pub use schema::parse_text;
pub use settings::{Backoff, OnDisconnect, Retention, Settings, Timeout};
pub use settlement::{AttemptExecution, AttemptResult, Failure, JobTransition, Settlement};
pub use tail::Tail;
pub use time::{Moment, Span, TimeFilter, Timestamp};
pub use token::{Grant, Role, Token};
pub use webhook::*;
