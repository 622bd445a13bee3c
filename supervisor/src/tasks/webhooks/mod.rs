//! Webhook delivery, independent of job execution. Each webhook has its own task, so an
//! unresponsive receiver delays no other webhook.

mod request;
mod resolver;
mod retry;
mod sender;
mod window;

use std::{collections::HashMap, sync::Arc, time::Duration};

use nix::sys::resource::{Resource, getrlimit};
use request::WebhookClient;
use sender::{Control, DeliveryTask, Mode};
use shiftboss_shared::model::{Moment, Webhook};
use shiftboss_shared::store::Store;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;

use crate::config::WebhookSettings;

/// The total for all webhooks. Each stalled request uses a thread and a file descriptor.
const MAX_STALLED_REQUESTS: u64 = 512;
/// How long a one-shot supervisor keeps delivering after its last job.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long any other shutdown waits for the requests in flight.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the senders then have to release their leases. An unreleased lease expires.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct WebhookSender {
    store: Store,
    /// Every notification makes each sender poll the store.
    control: watch::Sender<Control>,
    stall_permits: Arc<Semaphore>,
    senders: HashMap<i64, (Webhook, JoinHandle<()>)>,
}

impl WebhookSender {
    pub(crate) fn new(store: Store, settings: WebhookSettings) -> Self {
        let descriptor_limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
        let permit_count = MAX_STALLED_REQUESTS.min(descriptor_limit / 8) as usize;
        let client = Arc::new(WebhookClient::new(settings));
        Self {
            store,
            control: watch::Sender::new(Control { mode: Mode::Run, client }),
            stall_permits: Arc::new(Semaphore::new(permit_count)),
            senders: HashMap::new(),
        }
    }

    pub(crate) fn set_settings(&mut self, settings: WebhookSettings) {
        self.control.send_modify(|control| control.client = Arc::new(WebhookClient::new(settings)));
    }

    /// Waits, with a timeout, for the requests in flight, and makes deliveries without a response due again.
    /// A one-shot supervisor passes `webhooks`, whose due deliveries are sent first.
    pub(crate) async fn shut_down(mut self, webhooks: Option<&[Webhook]>) {
        let (mode, timeout) = match webhooks {
            Some(webhooks) => {
                self.sync_senders(webhooks);
                (Mode::Drain { deadline: Moment::now() + DRAIN_TIMEOUT }, DRAIN_TIMEOUT)
            }
            None => (Mode::Stop { deadline: Moment::now() + STOP_TIMEOUT }, STOP_TIMEOUT),
        };
        self.control.send_modify(|control| control.mode = mode);
        let join_senders = async {
            for (_, task) in self.senders.values_mut() {
                let _ = task.await;
            }
        };
        let _ = tokio::time::timeout(timeout + RELEASE_TIMEOUT, join_senders).await;
        self.senders.values().for_each(|(_, task)| task.abort());
    }

    /// Keeps one sender for each enabled webhook in `webhooks`, and makes each poll the store.
    pub(crate) fn sync_senders(&mut self, webhooks: &[Webhook]) {
        let obsolete = self.senders.extract_if(|_, (webhook, _)| !webhooks.contains(webhook));
        obsolete.for_each(|(_, (_, task))| task.abort());
        self.control.send_modify(|_| {});
        for webhook in webhooks.iter().filter(|webhook| webhook.is_enabled()) {
            self.senders.entry(webhook.id).or_insert_with(|| {
                let (control, permits) = (self.control.subscribe(), self.stall_permits.clone());
                let sender =
                    DeliveryTask::new(self.store.clone(), webhook.clone(), control, permits);
                (webhook.clone(), tokio::spawn(sender.run_loop()))
            });
        }
    }
}
