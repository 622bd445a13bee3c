//! Identifiers of jobs, claims, supervisors, workflow runs and branches.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::Invalid;

macro_rules! define_ids {
    ($($(#[$attribute:meta])* $name:ident,)*) => {$(
        $(#[$attribute])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
        pub struct $name(pub i64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

define_ids! {
    JobId,
    #[derive(Default)]
    RunId,
    /// A supervisor's id, allocated at each start.
    InstanceId,
}

impl FromStr for JobId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.parse().map(Self).map_err(|_| Invalid(format!("{text:?} is not a job id, such as 42")))
    }
}

/// A job's id, or the id of its inbox row, as in `i42`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobRef {
    Job(JobId),
    Inbox(i64),
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(id) => id.fmt(f),
            Self::Inbox(row_id) => write!(f, "i{row_id}"),
        }
    }
}

impl FromStr for JobRef {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.strip_prefix('i').and_then(|row_id| row_id.parse().ok()) {
            Some(row_id) => Ok(Self::Inbox(row_id)),
            None => text.parse().map(Self::Job),
        }
    }
}

/// The sequence number of a supervisor's claim. With the instance id, it fences every settlement.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClaimNumber(pub i64);

/// A run's id, or the id of the inbox row that started it, as in `i42`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunRef {
    Run(RunId),
    Inbox(i64),
}

impl FromStr for RunRef {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.strip_prefix('i') {
            Some(row_id) => row_id.parse().map(Self::Inbox),
            None => text.parse().map(|id| Self::Run(RunId(id))),
        }
        .map_err(|_| Invalid(format!("{text:?} is not a run's id, such as 42")))
    }
}

impl fmt::Display for RunRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run(id) => id.fmt(f),
            Self::Inbox(row_id) => write!(f, "i{row_id}"),
        }
    }
}

/// One branch of one execution of a step. Its result is accepted only while the branch is active.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
pub struct Branch {
    pub run: RunId,
    /// The id of the timeline entry that started the step's execution.
    #[serde(rename = "ticket")]
    pub step_execution_id: u32,
    pub index: u32,
    #[serde(rename = "undoes", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_compensation: bool,
}
