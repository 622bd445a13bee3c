//! Reads and admits inbox rows between polls. The poll repeats whatever fails here, and reports it.

use shiftboss_shared::store::{Claim, ClaimRequest, InboxHead, connections, inbox};

use super::context::TaskContext;
use crate::state::{Event, InboxRead};

pub(crate) async fn read_inbox(context: TaskContext, read: InboxRead) {
    if let Some(duration) = read.suspension {
        let _ = connections::suspend_inbox_wakeups(&context.store, duration).await;
    }
    let head = inbox::read_inbox_head(&context.store, read.after_id, read.is_announced).await;
    context.send_event(Event::InboxRead(head.unwrap_or_default().into()));
}

pub(crate) async fn admit_inbox_rows(
    context: TaskContext,
    head: Box<InboxHead>,
    request: Option<ClaimRequest>,
) {
    let result = inbox::admit_inbox_head(&context.store, &head, request.as_ref()).await;
    let (fast_path_count, claim) = match result {
        Ok(Some((row_count, claim))) => (Some(row_count), Ok(claim)),
        Ok(None) => (None, Ok(Claim::default())),
        Err(error) => (Some(0), Err(error.to_string())),
    };
    let is_claimed = request.is_some() && fast_path_count.is_some();
    if let Some(request) = request {
        context.send_event(Event::ClaimFinished(request, claim));
    }
    let row_count = match fast_path_count {
        Some(row_count) => row_count,
        None => inbox::admit_inbox_batch(&context.store).await.unwrap_or(0),
    };
    if row_count > 0 && !is_claimed {
        context.send_event(Event::Wakeup);
    }
    let is_contended = fast_path_count.is_some_and(|row_count| row_count < head.row_count);
    context.send_event(Event::InboxAdmitted { row_count, is_contended });
}
