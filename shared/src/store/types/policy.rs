//! The policy together with its stored version.

use std::{ops::Deref, sync::Arc};

use crate::model::Policy;

#[derive(Debug, Clone, Default)]
pub(crate) struct VersionedPolicy {
    /// Never 0 in the database, so the default value is always stale.
    pub(crate) version: i64,
    pub(crate) policy: Arc<Policy>,
}

impl Deref for VersionedPolicy {
    type Target = Policy;

    fn deref(&self) -> &Policy {
        &self.policy
    }
}
