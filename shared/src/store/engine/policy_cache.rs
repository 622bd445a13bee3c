//! Reads the policy into the store's cache.

use super::{row::parse_json, session::Session};
use crate::model::Policy;
use crate::store::types::{Error, Result, VersionedPolicy};

/// Returns the cached policy if `version` matches it or is `None`, and otherwise reads the current one.
pub(crate) async fn load_policy(
    session: &mut Session,
    version: Option<i64>,
) -> Result<VersionedPolicy> {
    match session.store.cached_policy() {
        cached if version.is_none_or(|version| version == cached.version) => Ok(cached),
        _ => read_policy(session, "").await.map(|(policy, _)| policy),
    }
}

/// Also returns the stored document, which may contain keys from a newer release.
pub(crate) async fn read_policy(
    session: &mut Session,
    locking_clause: &str,
) -> Result<(VersionedPolicy, serde_json::Value)> {
    let sql = format!("SELECT version, document FROM @policy WHERE id = 1 {locking_clause}");
    let (version, document): (i64, Option<Vec<u8>>) = session.fetch_one(&sql, &[]).await?;
    let document = parse_json(document.as_deref(), "policy")?.unwrap_or_default();
    let policy = Policy::from_document(&document).map_err(|_| Error::Corrupt("policy"))?;
    let policy = VersionedPolicy { version, policy: policy.into() };
    *session.store.shared.policy.lock() = policy.clone();
    Ok((policy, document))
}
