//! Writing the `policy` row.

use crate::model::Policy;
use crate::store::engine::{Transaction, read_policy, to_json, values};
use crate::store::types::{Result, VersionedPolicy};

const UPDATE_POLICY: &str = "UPDATE @policy SET version = ?, document = ? WHERE id = 1";

/// Locks the policy and applies `change`. If that modifies it, writes a new version and sets
/// `should_wake`.
pub(crate) async fn change_policy<T>(
    transaction: &mut Transaction,
    change: impl FnOnce(&mut Policy) -> T,
) -> Result<T> {
    let document;
    (transaction.policy, document) = read_policy(transaction, "FOR UPDATE").await?;
    let mut policy = Policy::clone(&transaction.policy);
    let result = change(&mut policy);
    if policy != *transaction.policy {
        // Random, so that a restored or recreated store does not repeat a version.
        let version = fastrand::i64(2..);
        let document = to_json(&policy.update_document(&document, &transaction.policy));
        transaction.execute(UPDATE_POLICY, &values![version, &document]).await?;
        transaction.policy = VersionedPolicy { version, policy: policy.into() };
        transaction.changes.should_wake = true;
    }
    Ok(result)
}
