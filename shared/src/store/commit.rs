//! Commits a write transaction, after applying its buffered effects in lock order.

use super::engine::Transaction;
use super::subscribers::{audit, event_log, limits, webhooks, workflows};
use super::tables::{buried, counts, id_ranges};
use super::types::Result;

/// Applies every buffered effect except the counts, which are locked last.
pub(crate) async fn run_subscribers(transaction: &mut Transaction) -> Result<()> {
    // The futures are boxed, so that they do not enlarge the future of every transaction.
    if !transaction.changes.workflows.is_empty() {
        Box::pin(workflows::apply_changes(transaction)).await?;
    }
    if !transaction.changes.limits.is_empty() {
        Box::pin(limits::apply_changes(transaction)).await?;
    }
    Box::pin(async {
        audit::apply_changes(transaction).await?;
        webhooks::apply_changes(transaction).await?;
        id_ranges::write_id_ranges(transaction).await?;
        buried::write_burial_counts(transaction).await?;
        event_log::apply_changes(transaction).await
    })
    .await
}

pub(crate) async fn commit_transaction(mut transaction: Transaction) -> Result<()> {
    run_subscribers(&mut transaction).await?;
    counts::commit_counts(transaction, String::new(), Vec::new()).await
}

/// Evaluates `body` in a write transaction, commits, and retries after a deadlock. A `?` or `return`
/// in `body` rolls back. It is a macro because an async closure's future cannot be bounded by `Send`.
macro_rules! write_transaction {
    ($store:expr, |$transaction:ident| $body:expr $(,)?) => {
        $crate::store::engine::retry_on_deadlock(|| async {
            let mut owned = $crate::store::engine::Transaction::begin_write($store).await?;
            let $transaction = &mut owned;
            let output = $body;
            $crate::store::commit::commit_transaction(owned).await.map(|()| output)
        })
        .await
    };
}
pub(crate) use write_transaction;
