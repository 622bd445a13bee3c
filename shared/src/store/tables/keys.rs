//! The `job_keys` table. A key's owner is a job id or a negated run id.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::model::Name;
use crate::store::engine::{Conflict, Session, Transaction, define_row, values};
use crate::store::types::{Result, hash_text};

/// Minimum lifetime of an idempotency key, which applies if its owner is deleted earlier.
const KEY_TTL: Duration = Duration::from_secs(7 * 86_400);

pub(crate) const KEYS_TABLE: &str = "@job_keys (name, job_id, created_at)";
const SELECT_KEYS_BY_NAME: &str = "SELECT name, job_id FROM @job_keys WHERE name IN ?";
const SELECT_KEYS_BY_OWNER: &str = "SELECT {columns} FROM @job_keys WHERE job_id IN ?";
const DELETE_KEYS: &str = "DELETE FROM @job_keys WHERE name IN ?";
const UPDATE_KEY_EXPIRY: &str = "UPDATE @job_keys SET forget_at = created_at + ? WHERE name IN ?";

define_row! {
    pub(crate) struct KeyRow { name: String, owner_id: i64 = "job_id" }
}

/// Hashes `key` if it is too long for an index, or contains a NUL, which a text column rejects.
pub(crate) fn format_key_name(kind: char, queue: &Name, key: &str) -> String {
    match key.len() <= 200 && !key.contains('\0') {
        true => format!("{kind},{queue},{key}"),
        false => format!("{kind}#,{queue},{}", hash_text(key)),
    }
}

/// For each `(index, name)` in `keys`, inserts the key for `owner_ids[index]` unless it exists, and
/// then sets `owner_ids[index]` to its actual owner.
pub(crate) async fn acquire_keys(
    transaction: &mut Transaction,
    keys: &[(usize, String)],
    owner_ids: &mut [i64],
) -> Result<()> {
    let mut unresolved = Vec::from_iter(keys);
    // Repeats because an owner can finish and release its key between the two statements.
    while !unresolved.is_empty() {
        // Sorted by name, so that concurrent transactions lock keys in the same order.
        let candidates: BTreeMap<&str, i64> =
            unresolved.iter().rev().map(|(index, name)| (&**name, owner_ids[*index])).collect();
        let now = transaction.now;
        let rows = Vec::from_iter(candidates.iter().map(|(name, id)| values![*name, *id, now]));
        transaction.insert_rows(KEYS_TABLE, &rows, Conflict::Keep).await?;

        let names = Vec::from_iter(candidates.into_keys());
        let stored = transaction.fetch_in_chunks(SELECT_KEYS_BY_NAME, &[], &names).await?;
        let owners = HashMap::<String, i64>::from_iter(stored);
        unresolved.retain(|(index, name)| {
            owners.get(name).map(|owner_id| owner_ids[*index] = *owner_id).is_none()
        });
    }
    Ok(())
}

pub(crate) async fn delete_keys(session: &mut Session, names: &[&str]) -> Result<()> {
    session.fetch_in_chunks::<()>(DELETE_KEYS, &[], names).await.map(drop)
}

pub(crate) async fn list_keys(session: &mut Session, owner_ids: &[i64]) -> Result<Vec<KeyRow>> {
    if owner_ids.is_empty() {
        return Ok(Vec::new());
    }
    session.fetch_all(SELECT_KEYS_BY_OWNER, &values![owner_ids]).await
}

/// Sets the keys of the deleted owners `owner_ids` to expire `KEY_TTL` after their creation.
pub(crate) async fn schedule_key_expiry(session: &mut Session, owner_ids: &[i64]) -> Result<()> {
    let keys = list_keys(session, owner_ids).await?;
    let names = Vec::from_iter(keys.iter().map(|key| &*key.name));
    let ttl = values![KEY_TTL.as_micros() as i64];
    session.fetch_in_chunks::<()>(UPDATE_KEY_EXPIRY, &ttl, &names).await.map(drop)
}
