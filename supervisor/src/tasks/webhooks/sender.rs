//! One webhook's task: it leases due deliveries as slots become free, sends each on its own thread,
//! and writes the outcomes to the store.
//!
//! Store errors are not logged here, because the poll reports an outage. The failed call is
//! repeated after the next poll.

use std::{mem, sync::Arc, thread, time::Duration};

use shiftboss_shared::model::{DeliveryUpdate, Moment, Span, Webhook};
use shiftboss_shared::operations::WebhookView;
use shiftboss_shared::store::{Delivery, Store, webhooks};
use tokio::sync::{Semaphore, mpsc, watch};

use super::request::{Signer, WebhookClient};
use super::retry::{self, Failure};
use super::window::{MAX_ACTIVE_REQUESTS, Request, Window};

/// The maximum delay of a group commit, which ends early once `MIN_REFILL_COUNT` slots are free.
const COMMIT_DELAY: Duration = Duration::from_millis(20);
const MIN_REFILL_COUNT: usize = MAX_ACTIVE_REQUESTS * 3 / 4;
const MIN_WARNING_INTERVAL: Duration = Duration::from_secs(1);
const THREAD_STACK_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Sends deliveries as they become due.
    Run,
    /// Sends due deliveries, until requests stop succeeding or `deadline` passes.
    Drain { deadline: Moment },
    /// Starts no request, and waits for those in flight until `deadline`.
    Stop { deadline: Moment },
}

#[derive(Clone)]
pub(super) struct Control {
    pub(super) mode: Mode,
    pub(super) client: Arc<WebhookClient>,
}

struct Outcome {
    delivery_id: i64,
    /// The latency, on success.
    result: Result<Duration, Failure>,
}

/// The failures since the last warning, described by the one with the highest attempt number.
#[derive(Default)]
struct FailureSummary {
    count: usize,
    attempt: i64,
    description: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Enabled,
    /// The receiver responded with 410, and the store is not updated yet.
    Disabling,
    Disabled,
}

pub(super) struct DeliveryTask {
    store: Store,
    webhook: Arc<Webhook>,
    status: Status,
    control: Control,
    control_receiver: watch::Receiver<Control>,
    /// `window` bounds its length.
    outcome_sender: mpsc::UnboundedSender<Outcome>,
    outcome_receiver: mpsc::UnboundedReceiver<Outcome>,
    window: Window,
    pending_updates: Vec<(i64, DeliveryUpdate)>,
    /// Whether to lease deliveries as soon as a slot is free, without waiting for the next poll.
    should_lease: bool,
    paused_until: Moment,
    consecutive_failure_count: usize,
    /// Whether a request succeeded or the mode changed since `last_progress_at` was set.
    has_progressed: bool,
    last_progress_at: Moment,
    failures: FailureSummary,
    next_warning_at: Moment,
    /// The error in this host's settings that was last logged.
    settings_error: Option<String>,
}

impl DeliveryTask {
    pub(super) fn new(
        store: Store,
        webhook: Webhook,
        mut control_receiver: watch::Receiver<Control>,
        stall_permits: Arc<Semaphore>,
    ) -> Self {
        let control = control_receiver.borrow_and_update().clone();
        let (outcome_sender, outcome_receiver) = mpsc::unbounded_channel();
        Self {
            store,
            webhook: Arc::new(webhook),
            status: Status::Enabled,
            control,
            control_receiver,
            outcome_sender,
            outcome_receiver,
            window: Window::new(stall_permits),
            pending_updates: Vec::new(),
            should_lease: true,
            paused_until: Moment(0),
            consecutive_failure_count: 0,
            has_progressed: true,
            last_progress_at: Moment(0),
            failures: FailureSummary::default(),
            next_warning_at: Moment(0),
            settings_error: None,
        }
    }

    pub(super) async fn run_loop(mut self) {
        loop {
            if Moment::now() >= self.next_warning_at {
                self.log_failures();
            }
            self.sync_with_store().await;
            // Set after the store calls, so that their duration does not count toward the drain
            // timeout.
            if mem::take(&mut self.has_progressed) {
                self.last_progress_at = Moment::now();
            }
            if self.control.mode != Mode::Run && self.window.is_empty() {
                break;
            }
            self.wait_for_event().await;
            if self.get_exit_time().is_some_and(|time| time <= Moment::now()) {
                break;
            }
        }
        self.log_failures();
        self.release_requests();
        self.should_lease = false;
        self.sync_with_store().await;
    }

    fn get_exit_time(&self) -> Option<Moment> {
        match self.control.mode {
            Mode::Run => None,
            Mode::Drain { deadline } if !self.has_progressed => {
                Some(deadline.min(self.last_progress_at + self.window.get_drain_timeout()))
            }
            Mode::Drain { deadline } | Mode::Stop { deadline } => Some(deadline),
        }
    }

    async fn wait_for_event(&mut self) {
        let stall_time = self.window.get_next_stall_time().filter(|_| self.should_lease);
        let wake_time = [stall_time, self.get_exit_time()].into_iter().flatten().min();
        let delay = wake_time.unwrap_or_default().duration_since(Moment::now());
        tokio::select! {
            biased;
            changed = self.control_receiver.changed() => {
                let mut control = self.control_receiver.borrow_and_update().clone();
                if changed.is_err() {
                    control.mode = Mode::Stop { deadline: Moment::now() };
                }
                self.has_progressed |= control.mode != self.control.mode;
                (self.control, self.should_lease) = (control, true);
            }
            Some(outcome) = self.outcome_receiver.recv() => {
                self.record_outcome(outcome);
                let commit_time = tokio::time::Instant::now() + COMMIT_DELAY;
                while self.window.count_free_slots() < MIN_REFILL_COUNT
                    && let Ok(Some(outcome)) =
                        tokio::time::timeout_at(commit_time, self.outcome_receiver.recv()).await
                {
                    self.record_outcome(outcome);
                }
            }
            () = tokio::time::sleep(delay), if wake_time.is_some() => {}
        }
        while let Ok(outcome) = self.outcome_receiver.try_recv() {
            self.record_outcome(outcome);
        }
    }

    /// Writes the pending updates, and starts a request in each free slot.
    async fn sync_with_store(&mut self) {
        let now = Moment::now();
        self.should_lease &= self.status == Status::Enabled
            && !matches!(self.control.mode, Mode::Stop { .. })
            && self.paused_until <= now;
        let signer = if self.should_lease { self.create_signer() } else { None };
        self.window.mark_stalled_requests(now);
        let slot_count = if signer.is_some() { self.window.count_free_slots() } else { 0 };
        let (store, id, updates) = (&self.store, self.webhook.id, &self.pending_updates);
        let result = webhooks::settle_and_lease_deliveries(store, id, updates, slot_count).await;
        let Ok(deliveries) = result else {
            self.should_lease = false;
            return;
        };
        self.pending_updates.clear();
        self.should_lease = signer.is_some() && deliveries.len() == slot_count;
        if let Some(signer) = signer {
            for delivery in deliveries {
                self.spawn_request(delivery, signer.clone());
            }
        }
        if self.status == Status::Disabling
            && webhooks::disable_webhook(&self.store, id).await.is_ok()
        {
            self.status = Status::Disabled;
        }
    }

    /// Returns `None` if this host cannot send to the webhook. It then leases nothing, so the
    /// deliveries keep their attempts and stay available to other hosts.
    fn create_signer(&mut self) -> Option<Signer> {
        let signer = self.control.client.create_signer(&self.webhook);
        let previous = mem::replace(&mut self.settings_error, signer.as_ref().err().cloned());
        if let Err(error) = &signer
            && self.settings_error != previous
        {
            let (webhook, name) = (self.webhook.id, self.describe_webhook());
            tracing::error!(
                webhook,
                "{name} is not sent from this host, and its deliveries stay pending: {error}"
            );
        }
        signer.ok()
    }

    /// Uses its own thread, because stalled requests would fill the runtime's blocking pool, which
    /// also resolves the database's host name.
    fn spawn_request(&mut self, delivery: Delivery, signer: Signer) {
        let (delivery_id, started_at) = (delivery.id, Moment::now());
        self.window.insert(Request { delivery_id, attempt: delivery.attempt_count, started_at });
        let (client, webhook) = (Arc::clone(&self.control.client), Arc::clone(&self.webhook));
        let outcome_sender = self.outcome_sender.clone();
        let send = move || {
            let result = client.send_delivery(&webhook.url, signer, &delivery);
            let result = result.map(|()| started_at.elapsed());
            let _ = outcome_sender.send(Outcome { delivery_id, result });
        };
        let builder = thread::Builder::new().name("webhook".into()).stack_size(THREAD_STACK_BYTES);
        if let Err(error) = builder.spawn(send) {
            let result = Err(Failure::from_cause(format!("cannot start a thread: {error}")));
            let _ = self.outcome_sender.send(Outcome { delivery_id, result });
        }
    }

    fn record_outcome(&mut self, Outcome { delivery_id, result }: Outcome) {
        let Some(request) = self.window.remove(delivery_id) else { return };
        let update = match result {
            Ok(latency) => {
                self.window.record_latency(latency);
                (self.consecutive_failure_count, self.has_progressed) = (0, true);
                DeliveryUpdate::Delete
            }
            Err(failure) => self.record_failure(&failure, request.attempt),
        };
        self.pending_updates.push((delivery_id, update));
        // A receiver that fails every request gets at most `MAX_ACTIVE_REQUESTS` for each poll.
        self.should_lease = self.consecutive_failure_count < MAX_ACTIVE_REQUESTS;
    }

    fn record_failure(&mut self, failure: &Failure, attempt: i64) -> DeliveryUpdate {
        self.consecutive_failure_count += 1;
        if let Some(pause) = failure.get_pause() {
            self.paused_until = self.paused_until.max(Moment::now() + pause);
        }
        let delay = failure.get_retry_delay(attempt);
        if !failure.is_gone() {
            self.failures.count += 1;
            if attempt >= self.failures.attempt {
                let action = delay.map_or("no attempts remain".into(), |delay| {
                    format!("retrying in {}", Span(delay))
                });
                self.failures.attempt = attempt;
                self.failures.description = format!("{}; {action}", failure.cause);
            }
        } else if self.status == Status::Enabled {
            self.status = Status::Disabling;
            let hint = "to resume deliveries, remove it and add it again";
            self.log_warning(&format!("is disabled: {}; {hint}", failure.cause));
        }
        let reschedule = |delay| DeliveryUpdate::Reschedule { delay, attempt_count: attempt };
        delay.map_or(DeliveryUpdate::Delete, reschedule)
    }

    fn release_requests(&mut self) {
        for Request { delivery_id, attempt, .. } in self.window.list_requests() {
            self.pending_updates
                .push((*delivery_id, retry::reschedule_interrupted_delivery(*attempt)));
        }
        if let count @ 1.. = self.window.list_requests().count() {
            self.log_warning(&format!(
                "had not responded to {count} of its requests at shutdown; they stay pending"
            ));
        }
    }

    fn log_failures(&mut self) {
        let FailureSummary { count, description, .. } = mem::take(&mut self.failures);
        if count > 0 {
            self.next_warning_at = Moment::now() + MIN_WARNING_INTERVAL;
            self.log_warning(&format!("failed {count} of its requests: {description}"));
        }
    }

    /// `predicate` completes a sentence whose subject is the webhook.
    fn log_warning(&self, predicate: &str) {
        tracing::warn!(webhook = self.webhook.id, "{} {predicate}", self.describe_webhook());
    }

    fn describe_webhook(&self) -> String {
        format!("webhook {} ({})", self.webhook.id, WebhookView::from_webhook(&self.webhook).url)
    }
}
