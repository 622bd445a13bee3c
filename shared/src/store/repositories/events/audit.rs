//! The audit log of operators' changes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::Timestamp;
use crate::store::engine::{Session, Store, impl_row, values};
use crate::store::types::{Actor, AuditAction, Result};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AuditRecord {
    #[serde(skip)]
    pub id: i64,
    pub at: Timestamp,
    pub principal: String,
    pub action: String,
    pub selector: String,
    pub count: i64,
}

impl_row!(AuditRecord { id, at, principal, action, selector, count = "changed" });

/// Returns a handle whose audited changes are attributed to `principal`.
pub fn with_principal(store: &Store, principal: &str) -> Store {
    let actor = Actor { principal: principal.into(), audit_action: None, ..store.actor().clone() };
    store.with_actor(actor)
}

pub(crate) fn get_principal(store: &Store) -> &str {
    &store.actor().principal
}

/// Returns a handle whose changes are all counted in one audit record.
pub(crate) fn with_audit_action(
    store: &Store,
    name: &'static str,
    selector: impl ToString,
) -> Store {
    let selector = selector.to_string().replace('\0', "");
    let action = AuditAction { name, selector, row_id: Default::default() };
    store.with_actor(Actor { audit_action: Some(action.into()), ..store.actor().clone() })
}

/// Returns the records with ids below `before_id`, newest first.
pub async fn list_audit_records(
    store: &Store,
    before_id: Option<i64>,
    offset: usize,
    limit: usize,
) -> Result<Vec<AuditRecord>> {
    let sql = "SELECT {columns} FROM @audit WHERE id < ? ORDER BY id DESC LIMIT ? OFFSET ?";
    let values = values![before_id.unwrap_or(i64::MAX), limit as i64, offset as i64];
    Session::open_reader(store).await?.fetch_all(sql, &values).await
}
