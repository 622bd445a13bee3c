//! Pending webhook deliveries. Each is stored with its event, and leased to the supervisor that
//! sends it.

use std::{collections::BTreeMap, time::Duration};

use super::connections::read_database_time;
use super::events::{with_audit_action, with_principal};
use super::policy::update_policy;
use crate::model::{DeliveryUpdate, Webhook};
use crate::store::commit::write_transaction;
use crate::store::engine::{Session, Store, Transaction, impl_row, values};
use crate::store::subscribers::webhooks::is_webhook_enabled;
use crate::store::types::Result;

const LEASE_DURATION: Duration = Duration::from_secs(60);

const COUNT_DELIVERIES: &str =
    "SELECT count(*) FROM (SELECT id FROM @deliveries WHERE webhook = ? LIMIT ?) AS pending";
const RESCHEDULE_DELIVERIES: &str = "UPDATE @deliveries SET due_at = ?, tries = ? WHERE id IN ?";
const LOCK_DUE_DELIVERIES: &str = "SELECT {columns} FROM @deliveries {by deliveries_due}
    WHERE webhook = ? AND due_at <= ? ORDER BY due_at LIMIT ? FOR UPDATE SKIP LOCKED";
const LEASE_DELIVERIES: &str = "UPDATE @deliveries SET due_at = ?, tries = tries + 1 WHERE id IN ?";

#[derive(Debug, Clone)]
pub struct Delivery {
    /// Identical in every attempt, so that a receiver can detect duplicates.
    pub id: i64,
    /// Includes the current attempt.
    pub attempt_count: i64,
    pub body: String,
}

impl_row!(Delivery { id, attempt_count = "tries + 1", body });

/// Returns the count for each webhook id, capped at `max_count`.
pub async fn count_pending_deliveries(
    store: &Store,
    webhooks: &[Webhook],
    max_count: i64,
) -> Result<BTreeMap<i64, i64>> {
    let (mut session, mut counts) = (Session::open_reader(store).await?, BTreeMap::new());
    for Webhook { id, .. } in webhooks {
        counts.insert(*id, session.fetch_one(COUNT_DELIVERIES, &values![*id, max_count]).await?);
    }
    Ok(counts)
}

/// Applies `updates`, which are keyed by delivery id, and leases up to `max_count` due deliveries
/// of `webhook_id`. Both share one commit, because on SQLite each commit delays jobs.
pub async fn settle_and_lease_deliveries(
    store: &Store,
    webhook_id: i64,
    updates: &[(i64, DeliveryUpdate)],
    max_count: usize,
) -> Result<Vec<Delivery>> {
    if updates.is_empty() && (max_count == 0 || !has_due_delivery(store, webhook_id).await?) {
        return Ok(Vec::new());
    }
    write_transaction!(store, |transaction| {
        settle_deliveries(transaction, updates).await?;
        lease_deliveries(transaction, webhook_id, max_count).await?
    })
}

/// Stops recording and leasing deliveries for `webhook_id`. Retention deletes its pending rows,
/// like those of a removed webhook.
pub async fn disable_webhook(store: &Store, webhook_id: i64) -> Result<()> {
    let now = read_database_time(store).await?;
    let supervisor = with_principal(store, "supervisor");
    update_policy(&with_audit_action(&supervisor, "webhook disable", webhook_id), |policy| {
        if let Some(webhook) = policy.webhooks.iter_mut().find(|webhook| webhook.id == webhook_id) {
            webhook.disabled_at.get_or_insert(now);
        }
    })
    .await
}

async fn has_due_delivery(store: &Store, webhook_id: i64) -> Result<bool> {
    let sql = "SELECT {now} - min(due_at) FROM @deliveries WHERE webhook = ?";
    let mut session = Session::open_reader(store).await?;
    let overdue: Option<i64> = session.fetch_one(sql, &values![webhook_id]).await?;
    Ok(overdue.is_some_and(|micros| micros >= 0))
}

async fn settle_deliveries(
    transaction: &mut Transaction,
    updates: &[(i64, DeliveryUpdate)],
) -> Result<()> {
    let (mut deleted_ids, mut rescheduled) = (Vec::new(), BTreeMap::<_, Vec<i64>>::new());
    for &(id, update) in updates {
        match update {
            DeliveryUpdate::Delete => deleted_ids.push(id),
            DeliveryUpdate::Reschedule { delay, attempt_count } => {
                rescheduled.entry((transaction.now + delay, attempt_count)).or_default().push(id);
            }
        }
    }
    for ((due_at, attempt_count), ids) in &rescheduled {
        transaction.execute(RESCHEDULE_DELIVERIES, &values![*due_at, *attempt_count, ids]).await?;
    }
    transaction.delete_rows("@deliveries", "id", &deleted_ids).await
}

/// Leases nothing for a removed or disabled webhook.
async fn lease_deliveries(
    transaction: &mut Transaction,
    webhook_id: i64,
    max_count: usize,
) -> Result<Vec<Delivery>> {
    if max_count == 0 || !is_webhook_enabled(&transaction.policy, webhook_id) {
        return Ok(Vec::new());
    }
    let now = transaction.now;
    let values = values![webhook_id, now, max_count as i64];
    let deliveries: Vec<Delivery> = transaction.fetch_all(LOCK_DUE_DELIVERIES, &values).await?;
    if !deliveries.is_empty() {
        let ids = Vec::from_iter(deliveries.iter().map(|delivery| delivery.id));
        transaction.execute(LEASE_DELIVERIES, &values![now + LEASE_DURATION, &ids]).await?;
    }
    Ok(deliveries)
}
