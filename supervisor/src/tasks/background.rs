//! Tasks that run independently of the event loop: wakeups, retention and bloat warnings.

use std::{mem, time::Duration};

use bytesize::ByteSize;
use indicatif::HumanCount;
use shiftboss_shared::model::Moment;
use shiftboss_shared::store::{self, OldSnapshot, Store, Wakeup, connections, health, maintenance};
use tokio::time::sleep;

use super::context::TaskContext;
use crate::state::{Event, Task};

const SECOND: Duration = Duration::from_secs(1);
const MAX_UNREFERENCED_INTERVAL: Duration = Duration::from_hours(1);

pub(crate) async fn listen_for_wakeups(context: TaskContext, lease: Duration) {
    let mut has_warned = false;
    while let Err(error) = forward_wakeups(&context, lease).await {
        // The essential tasks report a server's outage.
        if !context.store.is_networked() && !mem::replace(&mut has_warned, true) {
            tracing::warn!("new jobs will be found by polling only: {error}");
        }
        sleep(SECOND).await;
    }
}

async fn forward_wakeups(context: &TaskContext, lease: Duration) -> store::Result<()> {
    let Some(mut wakeups) = connections::listen_for_wakeups(&context.store).await? else {
        return Ok(());
    };
    // For jobs that were enqueued before the listener started.
    context.send_event(Event::Wakeup);
    loop {
        context.send_event(
            match wakeups.wait_for_wakeup((lease / 4).clamp(SECOND, 15 * SECOND)).await? {
                Wakeup::Jobs => Event::Wakeup,
                Wakeup::Inbox => Event::InboxWakeup,
            },
        );
    }
}

pub(crate) async fn prune_expired_rows(context: TaskContext) {
    // The scan for unreferenced rows is costly, so it runs only at startup and after a prune, at
    // increasing intervals.
    let (mut unreferenced_due_at, mut has_pruned, started_at) = (Moment(0), true, Moment::now());
    loop {
        let prune_started_at = Moment::now();
        let mut result = maintenance::prune_expired_rows(&context.store).await;
        has_pruned |= matches!(result, Ok(Some(_)));
        if has_pruned && unreferenced_due_at <= prune_started_at && matches!(result, Ok(None)) {
            result = maintenance::prune_unreferenced_rows(&context.store).await.map(|()| None);
            let interval =
                prune_started_at.duration_since(started_at).min(MAX_UNREFERENCED_INTERVAL);
            (unreferenced_due_at, has_pruned) = (prune_started_at + interval, false);
        }
        match result {
            // A prune removes more jobs than a claim takes, so it matches the completion rate despite this pause.
            Ok(Some(_)) => {
                context.send_event(Event::TaskSucceeded(Task::Prune));
                sleep(prune_started_at.elapsed() / 4).await;
                continue;
            }
            Ok(None) => context.send_event(Event::Pruned),
            Err(error) => context.report_failure(Task::Prune, error),
        }
        sleep(2 * SECOND).await;
    }
}

/// Logs a warning if another program's open transaction prevents the cleanup of old rows.
pub(crate) async fn monitor_bloat(store: Store, lease: Duration) {
    let (interval, warning_period) =
        if store.is_networked() { (lease.min(60 * SECOND), 10) } else { (SECOND, 300) };
    // This process's reads are brief, so two consecutive detections indicate another program.
    let mut detection_count = 0;
    loop {
        let warning = if let Ok(Some(log)) = health::truncate_wal(&store).await {
            Some(format!(
                "SQLite's write-ahead log has grown to {} because another program keeps a read \
                 transaction open; it will shrink when that ends",
                ByteSize(log.bytes)
            ))
        } else if let Ok(Some(snapshot)) = health::find_old_snapshot(&store, interval).await {
            let OldSnapshot { pid, user, application, transaction_count } = snapshot;
            Some(format!(
                "claims will slow down while PostgreSQL backend {pid} (user {user}, application \
                 {application:?}) keeps vacuum {} transactions behind; end its transaction",
                HumanCount(transaction_count as u64)
            ))
        } else {
            None
        };
        detection_count = if warning.is_some() { detection_count + 1 } else { 0 };
        if let Some(warning) = warning.filter(|_| detection_count % warning_period == 2) {
            tracing::warn!("{warning}");
        }
        sleep(interval).await;
    }
}
