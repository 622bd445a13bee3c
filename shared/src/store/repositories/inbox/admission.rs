//! Converts rows into jobs and workflow commands. A row is validated like any dispatch, and an
//! invalid row becomes a buried job.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Name, inbox::InboxEntry};
use crate::store::commit::write_transaction;
use crate::store::engine::{Session, Store, Transaction, values};
use crate::store::lifecycle::cancellation::{CANCELS_TABLE, apply_cancel_requests};
use crate::store::lifecycle::enqueue::{enqueue_jobs, validate_job};
use crate::store::lifecycle::finalization::{Finalization, finalize_jobs};
use crate::store::lifecycle::placement::dequeue_jobs;
use crate::store::subscribers::workflows::{execute_workflow_commands, update_signal_watermark};
use crate::store::tables::inbox::{HeadQuery, load_entries, read_head_rows};
use crate::store::tables::jobs::load_jobs_without_payloads;
use crate::store::tables::receipts::insert_receipts;
use crate::store::types::{Error, PARKED_QUEUE, Result};

const MAX_BATCH_ROWS: usize = 4096;
/// An admission batch ends with the row that brings its total size to this limit, in bytes.
const MAX_BATCH_BYTES: i64 = 8 << 20;

const HOLD_ROWS: &str = "UPDATE @inbox SET held_for = ? WHERE id IN ?";
/// Preserves the unparsed payload, so that an operator can recover it.
const COPY_RAW_PAYLOAD: &str = "UPDATE @jobs
    SET payload = coalesce((SELECT CAST(payload AS text) FROM @inbox WHERE id = ?), '{}') WHERE id = ?";

/// A request to finalize the inbox row `row_id` instead of admitting it.
#[derive(Clone, Copy)]
struct RowCancellation {
    row_id: i64,
    should_bury: bool,
}

/// Converts inbox row `row_id` into a cancelled job or, if `should_bury` is set, a buried job.
pub async fn cancel_inbox_row(store: &Store, row_id: i64, should_bury: bool) -> Result<()> {
    write_transaction!(store, |transaction| {
        admit_inbox_rows(transaction, Some(RowCancellation { row_id, should_bury })).await?;
    })
}

/// Admits a batch of the oldest rows, and returns its size.
pub async fn admit_inbox_batch(store: &Store) -> Result<usize> {
    write_transaction!(store, |transaction| Box::pin(admit_inbox_rows(transaction, None)).await?)
}

/// Admits a batch of the oldest rows, or only the row of `cancellation`, and returns its size. The
/// `inbox` lock serializes admission across hosts, so that job ids are in row order.
async fn admit_inbox_rows(
    transaction: &mut Transaction,
    cancellation: Option<RowCancellation>,
) -> Result<usize> {
    transaction.acquire_locks(&["inbox"]).await?;
    transaction.refresh_policy().await?;
    let mut entries = match cancellation {
        Some(cancellation) => load_entries(transaction, &[cancellation.row_id]).await?,
        None => lock_oldest_rows(transaction).await?,
    };
    let Some(last_id) = entries.last().map(|entry| entry.id) else { return Ok(0) };
    let (policy, row_count) = (transaction.policy.clone(), entries.len());
    let (mut held_ids, mut consumed_ids) = (BTreeMap::<Name, Vec<i64>>::new(), Vec::new());
    let commands = Vec::from_iter(entries.iter_mut().filter_map(|entry| entry.command.take()));
    if !commands.is_empty() && cancellation.is_none() {
        consumed_ids.extend(commands.iter().map(|command| command.row_id));
        update_signal_watermark(transaction, last_id).await?;
        let (parked_ids, errors) =
            Box::pin(execute_workflow_commands(transaction, commands)).await?;
        let errors = BTreeMap::from_iter(errors);
        // A rejected command stays in `entries`, and becomes a buried job.
        entries.retain_mut(|entry| match errors.get(&entry.id) {
            Some(error) => {
                entry.record_rejection(error);
                true
            }
            None => consumed_ids.binary_search(&entry.id).is_err(),
        });
        consumed_ids.retain(|id| !errors.contains_key(id) && !parked_ids.contains(id));
        held_ids.insert(Name::from_stored(PARKED_QUEUE), parked_ids);
    }
    entries.retain_mut(|entry| {
        match validate_job(&entry.job, &policy, &policy) {
            Err(Error::Paused(queue)) if cancellation.is_none() => {
                held_ids.entry(queue).or_default().push(entry.id);
                return false;
            }
            Err(Error::Invalid(error)) => entry.record_rejection(&error),
            _ => {}
        }
        if cancellation.is_some() {
            // A cancelled row must neither acquire a key nor be deduplicated.
            (entry.job.idempotency_key, entry.job.unique_key) = (None, None);
        }
        true
    });
    for (queue, ids) in &held_ids {
        transaction.execute(HOLD_ROWS, &values![queue, ids]).await?;
    }
    enqueue_entries(transaction, &entries, cancellation).await?;
    consumed_ids.extend(entries.iter().map(|entry| entry.id));
    transaction.delete_rows("@inbox", "id", &consumed_ids).await?;
    Ok(row_count)
}

async fn lock_oldest_rows(session: &mut Session) -> Result<Vec<InboxEntry>> {
    let max_payload_bytes = MAX_BATCH_BYTES / MAX_BATCH_ROWS as i64;
    let query = HeadQuery {
        after_id: i64::MIN,
        limit: MAX_BATCH_ROWS,
        max_payload_bytes,
        should_lock: true,
    };
    let (mut entries, mut other_ids, mut total_bytes) = (Vec::new(), Vec::new(), 0);
    for row in read_head_rows(session, &query).await? {
        match row.plain {
            _ if total_bytes >= MAX_BATCH_BYTES => break,
            Some((entry, _)) => entries.push(entry),
            None => other_ids.push(row.id),
        }
        total_bytes += row.byte_count;
    }
    entries.extend(load_entries(session, &other_ids).await?);
    entries.sort_by_key(|entry| entry.id);
    Ok(entries)
}

/// Enqueues a job and writes a receipt for each of `entries`. Then applies `cancellation` or, if it
/// is `None`, buries the jobs of the invalid entries.
async fn enqueue_entries(
    transaction: &mut Transaction,
    entries: &[InboxEntry],
    cancellation: Option<RowCancellation>,
) -> Result<()> {
    let new_jobs = Vec::from_iter(entries.iter().map(|entry| &entry.job));
    let receipts = enqueue_jobs(transaction, &new_jobs).await?;
    // An idempotency key outlives its job, but retention finds a receipt only through its job. A
    // duplicate of a deleted job therefore gets no receipt.
    let duplicates = receipts.iter().filter(|receipt| receipt.deduplicated);
    let owner_ids = Vec::from_iter(duplicates.map(|receipt| receipt.id.0));
    let owners = load_jobs_without_payloads(transaction, &owner_ids).await?;
    let existing_ids = BTreeSet::from_iter(owners.iter().map(|job| job.id));
    let receipt_rows: Vec<_> = (entries.iter().zip(&receipts))
        .filter(|(_, receipt)| !receipt.deduplicated || existing_ids.contains(&receipt.id))
        .map(|(entry, receipt)| (entry.id, receipt.id.0))
        .collect();
    insert_receipts(transaction, &receipt_rows).await?;

    let mut errors = BTreeMap::new();
    for (entry, receipt) in entries.iter().zip(&receipts) {
        if entry.error.is_some() || cancellation.is_some() {
            transaction.execute(COPY_RAW_PAYLOAD, &values![entry.id, receipt.id]).await?;
            errors.insert(receipt.id.0, entry.error.as_ref());
        }
    }
    let jobs =
        load_jobs_without_payloads(transaction, &Vec::from_iter(errors.keys().copied())).await?;
    let jobs = dequeue_jobs(transaction, jobs).await?;
    if let Some(RowCancellation { should_bury, .. }) = cancellation {
        let request_rows = Vec::from_iter(jobs.iter().map(|job| values![job.id, should_bury]));
        transaction.append_rows(CANCELS_TABLE, &request_rows).await?;
        return apply_cancel_requests(transaction, &jobs).await;
    }
    let burials =
        jobs.iter().filter_map(|job| Some((&**job, Finalization::Buried(errors[&job.id.0]?))));
    finalize_jobs(transaction, &Vec::from_iter(burials)).await
}
