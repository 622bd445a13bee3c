//! API tokens, roles and queue restrictions.

use serde::{Deserialize, Serialize};

use super::{Name, Timestamp, impl_variant_text};

/// Each role includes the permissions of the preceding roles.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
#[derive(strum::IntoStaticStr, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Viewer,
    Submitter,
    Operator,
    Admin,
}

impl_variant_text!(Role, "a role");

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
pub struct Grant {
    /// The principal that the audit log records.
    pub name: Name,
    pub role: Role,
    /// If not empty, restricts access to the queues that match a pattern. `*` matches any text.
    #[serde(default)]
    pub queues: Vec<Name>,
}

impl Grant {
    pub fn with_all_queues(name: Name, role: Role) -> Self {
        Self { name, role, queues: Vec::new() }
    }

    #[cfg(feature = "store")]
    pub fn matches_queue(&self, queue: &Name) -> bool {
        self.queues.iter().any(|pattern| wildmatch::WildMatch::new(pattern).matches(queue))
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub grant: Grant,
    pub created_at: Timestamp,
}
