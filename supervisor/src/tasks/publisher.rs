//! Publishes the settings that all hosts share.

use std::{sync::Arc, time::Duration};

use shiftboss_shared::model::Declaration;
use shiftboss_shared::store::declarations::{publish_declarations, renew_declarations};
use shiftboss_shared::store::{self, PublisherIdentity, Store};
use tokio::sync::{Notify, mpsc::UnboundedReceiver};

use super::context::TaskContext;
use crate::state::{Event, Task};

/// How long claims wait for the due jobs to be moved under a new limit. After that, limits are
/// still enforced, but those jobs may start out of order.
const REBIND_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(10);

/// Publishes each message of `receiver`. An empty one only withdraws superseded declarations and
/// moves jobs under their limits.
pub(crate) async fn run_publisher(
    context: TaskContext,
    identity: PublisherIdentity,
    mut receiver: UnboundedReceiver<Vec<Declaration>>,
) {
    let mut rebinding = tokio::task::JoinSet::new();
    while let Some(declarations) = receiver.recv().await {
        rebinding.shutdown().await;
        let publish = || publish_declarations(&context.store, &identity, &declarations);
        retry_until_success(&context, publish).await;
        let context_clone = context.clone();
        rebinding.spawn(async move {
            let rebind = || store::jobs::apply_limit_bindings(&context_clone.store);
            retry_until_success(&context_clone, rebind).await
        });
        let _ = tokio::time::timeout(REBIND_TIMEOUT, rebinding.join_next()).await;
        context.send_event(Event::Published);
    }
}

/// Renews the publisher's declarations, and withdraws those of superseded processes that have
/// exited. Without `has_instance`, the renewals are the only proof that the publisher is live.
pub(crate) async fn maintain_declarations(
    store: Store,
    identity: PublisherIdentity,
    has_instance: bool,
    peer_exited: Arc<Notify>,
) {
    let validity = if has_instance { Duration::ZERO } else { 3 * RENEWAL_INTERVAL };
    loop {
        // The essential tasks report an outage, and the next iteration retries.
        let _ = renew_declarations(&store, &identity, validity).await;
        let _ = tokio::time::timeout(RENEWAL_INTERVAL, peer_exited.notified()).await;
        if let Ok(true) = publish_declarations(&store, &identity, &[]).await {
            let _ = store::jobs::apply_limit_bindings(&store).await;
        }
    }
}

async fn retry_until_success<T, F: Future<Output = store::Result<T>>>(
    context: &TaskContext,
    operation: impl Fn() -> F,
) {
    while let Err(error) = operation().await.map(drop) {
        context.report_failure(Task::Publish, error);
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
    context.send_event(Event::TaskSucceeded(Task::Publish));
}
