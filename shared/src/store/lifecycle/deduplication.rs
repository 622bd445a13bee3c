//! Idempotency keys, which outlive their job, and unique keys, which finalization releases.

use std::{collections::HashMap, sync::Arc};

use crate::model::{Job, JobId, Name, NewJob};
use crate::store::engine::{Conflict, Session, Transaction, values};
use crate::store::tables::jobs::collect_job_ids;
use crate::store::tables::keys::{
    KEYS_TABLE, acquire_keys, delete_keys, format_key_name, list_keys,
};
use crate::store::types::{Receipt, Result};

const IDEMPOTENCY_KIND: char = 'i';
const UNIQUE_KIND: char = 'u';

fn format_unique_key_name(job: &Job) -> Option<String> {
    Some(format_key_name(UNIQUE_KIND, &job.queue, job.get_unique_key()?))
}

/// Acquires the keys of `jobs`, and returns a receipt for each. A job whose key has another owner
/// is a duplicate of that owner. `queues` and `ids` are parallel to `jobs`.
pub(super) async fn deduplicate_jobs(
    transaction: &mut Transaction,
    jobs: &[&NewJob],
    queues: &[&Name],
    ids: &[i64],
) -> Result<Vec<Receipt>> {
    let mut owner_ids = ids.to_vec();
    let collect_keys = |kind, owner_ids: &[i64]| {
        let original_indexes = (0..jobs.len()).filter(|&index| owner_ids[index] == ids[index]);
        Vec::from_iter(original_indexes.filter_map(|index| {
            let job = jobs[index];
            let key = if kind == UNIQUE_KIND { &job.unique_key } else { &job.idempotency_key };
            Some((index, format_key_name(kind, queues[index], key.as_ref()?)))
        }))
    };
    let idempotency_keys = collect_keys(IDEMPOTENCY_KIND, &owner_ids);
    acquire_keys(transaction, &idempotency_keys, &mut owner_ids).await?;
    let unique_keys = collect_keys(UNIQUE_KIND, &owner_ids);
    acquire_keys(transaction, &unique_keys, &mut owner_ids).await?;

    // A job with a duplicate unique key is never stored, so its idempotency key and the receipts
    // that refer to its id are redirected to the owner of the unique key.
    let redirects = unique_keys.iter().map(|(index, _)| (ids[*index], owner_ids[*index]));
    let redirects: HashMap<i64, i64> = redirects.filter(|(id, owner_id)| id != owner_id).collect();
    let rows = Vec::from_iter(idempotency_keys.iter().filter_map(|(index, name)| {
        Some(values![name, *redirects.get(&ids[*index])?, transaction.now])
    }));
    transaction.insert_rows(KEYS_TABLE, &rows, Conflict::Replace(1)).await?;
    let receipts = owner_ids.iter().zip(ids).map(|(owner_id, id)| Receipt {
        id: JobId(*redirects.get(owner_id).unwrap_or(owner_id)),
        deduplicated: owner_id != id,
    });
    Ok(receipts.collect())
}

/// Acquires the unique keys of `jobs`, and removes from `jobs` those whose key has another owner.
/// Returns the ids of the keys' previous owners.
pub(super) async fn reacquire_unique_keys(
    transaction: &mut Transaction,
    jobs: &mut Vec<Arc<Job>>,
) -> Result<Vec<i64>> {
    let names = jobs.iter().map(|job| format_unique_key_name(job)).enumerate();
    let keys = Vec::from_iter(names.filter_map(|(index, name)| Some((index, name?))));
    let names = Vec::from_iter(keys.iter().map(|(_, name)| name.as_str()));
    let sql = "SELECT job_id FROM @job_keys WHERE name IN ?";
    let previous_owner_ids = transaction.fetch_in_chunks(sql, &[], &names).await?;
    let mut owner_ids = collect_job_ids(jobs);
    acquire_keys(transaction, &keys, &mut owner_ids).await?;
    let mut owner_ids = owner_ids.into_iter();
    jobs.retain(|job| owner_ids.next() == Some(job.id.0));
    Ok(previous_owner_ids)
}

/// Deletes the unique keys of `jobs`. If a job's overrides are corrupt, finds its key by owner id.
pub(super) async fn release_unique_keys(session: &mut Session, jobs: &[&Job]) -> Result<()> {
    let mut names = Vec::from_iter(jobs.iter().filter_map(|job| format_unique_key_name(job)));
    let is_corrupt =
        |job: &Job| job.overrides.as_ref().is_some_and(|overrides| overrides.is_corrupt);
    let corrupt_ids = Vec::from_iter(jobs.iter().filter(|job| is_corrupt(job)).map(|job| job.id.0));
    let keys = list_keys(session, &corrupt_ids).await?;
    names.extend(keys.into_iter().map(|key| key.name).filter(|name| name.starts_with(UNIQUE_KIND)));
    delete_keys(session, &Vec::from_iter(names.iter().map(String::as_str))).await
}

/// Acquires the keys of the jobs `ids` in `queue`, and deletes their previous unique keys. Returns
/// the jobs whose unique key has another owner in `queue`; those keep their previous key.
pub(crate) async fn move_keys(
    transaction: &mut Transaction,
    ids: &[i64],
    queue: &Name,
) -> Result<Vec<i64>> {
    let keys = list_keys(transaction, ids).await?;
    let renamed_keys = Vec::from_iter(keys.iter().enumerate().filter_map(|(index, key)| {
        let (kind, queue_and_key) = key.name.split_once(',')?;
        Some((index, format!("{kind},{queue},{}", queue_and_key.split_once(',')?.1)))
    }));
    let mut owner_ids = Vec::from_iter(keys.iter().map(|key| key.owner_id));
    acquire_keys(transaction, &renamed_keys, &mut owner_ids).await?;
    let unique_keys =
        keys.iter().zip(owner_ids).filter(|(key, _)| key.name.starts_with(UNIQUE_KIND));
    let (moved, conflicts): (Vec<_>, Vec<_>) =
        unique_keys.partition(|(key, owner_id)| key.owner_id == *owner_id);
    delete_keys(transaction, &Vec::from_iter(moved.iter().map(|(key, _)| &*key.name))).await?;
    Ok(conflicts.iter().map(|(key, _)| key.owner_id).collect())
}
