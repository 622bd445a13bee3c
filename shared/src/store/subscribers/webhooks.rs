//! Writes the webhook deliveries of a transaction's events.

use crate::model::Policy;
use crate::store::engine::{Transaction, values};
use crate::store::types::Result;

const DELIVERIES_TABLE: &str = "@deliveries (id, webhook, created_at, due_at, tries, body)";

pub(crate) fn is_webhook_enabled(policy: &Policy, webhook_id: i64) -> bool {
    policy.webhooks.iter().any(|webhook| webhook.id == webhook_id && webhook.is_enabled())
}

pub(crate) async fn apply_changes(transaction: &mut Transaction) -> Result<()> {
    let mut deliveries = std::mem::take(&mut transaction.changes.events.deliveries);
    deliveries.retain(|(webhook_id, _)| is_webhook_enabled(&transaction.policy, *webhook_id));
    let rows = Vec::from_iter(deliveries.iter().map(|(webhook_id, body)| {
        values![fastrand::i64(1..), *webhook_id, transaction.now, transaction.now, 0, body]
    }));
    transaction.append_rows(DELIVERIES_TABLE, &rows).await
}
