//! Drives [`SupervisorState`] in the order that it documents, and executes its actions.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use shiftboss_shared::model::{Declaration, Invalid, Moment};
use shiftboss_shared::store::{self, Store};
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use super::status::StatusReporter;
use crate::config::Plan;
use crate::host::{self, Host};
use crate::log::Console;
use crate::process::{Children, WorkerKey};
use crate::state::{Action, Event, ResourceSample, StateInputs, SupervisorState};
use crate::tasks::{self, Heartbeat, StorePoller, TaskContext, Ticker, WebhookSender};

pub(super) type PlanLoader = Box<dyn Fn() -> Result<Plan, Invalid>>;

pub(super) struct Runtime {
    pub(super) state: SupervisorState,
    pub(super) inputs: Inputs,
    pub(super) context: TaskContext,
    pub(super) children: Children,
    pub(super) console: Console,
    pub(super) status: StatusReporter,
    pub(super) host: Arc<Mutex<Host>>,
    pub(super) heartbeat: Arc<Heartbeat>,
    pub(super) poller: Arc<tokio::sync::Mutex<StorePoller>>,
    pub(super) publisher: UnboundedSender<Vec<Declaration>>,
    pub(super) webhooks: WebhookSender,
    pub(super) ticker: Option<Ticker>,
    pub(super) peer_exited: Arc<Notify>,
}

pub(super) struct Inputs {
    pub(super) store: Store,
    pub(super) plan_loader: PlanLoader,
}

impl StateInputs for Inputs {
    fn load_plan(&self) -> Result<Plan, Invalid> {
        (self.plan_loader)()
    }

    fn has_limits(&self) -> bool {
        store::policy::get_cached_policy(&self.store).has_limits()
    }

    fn has_wakeups(&self) -> bool {
        self.store.has_wakeups()
    }
}

impl Runtime {
    pub(super) async fn run_loop(&mut self, mut receiver: UnboundedReceiver<Event>) {
        let (mut received, mut pool_actions, mut actions) = (None, Vec::new(), Vec::new());
        loop {
            let now = Moment::now();
            let has_unread_output = self.read_workers(now);
            while let Some(event) = received.take().or_else(|| receiver.try_recv().ok()) {
                match event {
                    Event::ProcessTreeKilled(key) if !self.remove_worker(key, now) => {}
                    event => self.state.handle_event(event, now),
                }
            }
            self.state.advance_time(&self.inputs, now);
            self.execute_pool_actions(&mut pool_actions, now);
            self.state.poll_actions(&self.inputs, now, &mut actions);
            actions.drain(..).for_each(|action| self.execute_action(action, now));
            let has_resumed_reads = self.update_read_limits(now);
            let Self { state, status, children, console, .. } = self;
            if let Some(report) = status.publish_status(state, children, console, now) {
                self.heartbeat.set_report(report);
            }
            if state.check_shutdown_finished(now) {
                return;
            }
            let deadlines = state.get_next_deadline(now).into_iter();
            let deadline = deadlines.fold(status.get_deadline(), Moment::min);
            let delay = deadline.duration_since(Moment::now());
            if has_unread_output || has_resumed_reads || delay.is_zero() {
                tokio::task::yield_now().await;
                continue;
            }
            tokio::select! {
                biased;
                event = receiver.recv() => received = event,
                () = self.children.wait_for_events() => {}
                () = tokio::time::sleep(delay) => {}
            }
        }
    }

    fn execute_action(&mut self, action: Action, now: Moment) {
        match action {
            Action::Claim(request) => {
                tokio::spawn(tasks::claim_jobs(self.context.clone(), request));
            }
            Action::AbandonClaim(number) => self.heartbeat.abandon_claim(number),
            Action::WriteSettlements(instance, batch) => {
                tokio::spawn(tasks::write_batch(self.context.clone(), instance, batch));
            }
            Action::Poll(queues) => {
                let poller = Arc::clone(&self.poller);
                tokio::spawn(async move { poller.lock().await.run_poll(queues, now).await });
            }
            Action::ReadInbox(read) => {
                tokio::spawn(tasks::read_inbox(self.context.clone(), read));
            }
            Action::AdmitInbox(head, request) => {
                tokio::spawn(tasks::admit_inbox_rows(self.context.clone(), head, request));
            }
            Action::Publish(declarations) => drop(self.publisher.send(declarations)),
            Action::SampleResources(job_ages) => self.start_sample(job_ages, now),
            Action::NotifyTicker => self.ticker.iter().for_each(Ticker::notify_task),
            Action::NotifyWebhooks(policy) => self.webhooks.sync_senders(&policy.webhooks),
            Action::WithdrawObsoleteDeclarations => self.peer_exited.notify_one(),
            Action::ApplyPlan => {
                self.webhooks.set_settings(self.state.plan.webhooks.clone());
                if let Some(ticker) = &mut self.ticker {
                    *ticker = Ticker::new(self.context.clone(), self.state.plan.schedules.clone());
                }
            }
            Action::AcknowledgeReload(number, error) => {
                self.heartbeat.acknowledge_reload(number, error)
            }
        }
    }

    fn start_sample(&self, job_ages: HashMap<WorkerKey, Duration>, now: Moment) {
        let trees = self.children.list_selectors();
        let (host, events) = (Arc::clone(&self.host), self.context.events.clone());
        tokio::task::spawn_blocking(move || {
            let (usages, total) = host::measure_usage(trees.iter().map(|(_, tree)| tree));
            let keys = trees.iter().map(|(key, _)| *key);
            let workers =
                keys.zip(usages).map(|(key, usage)| (key, job_ages.get(&key).copied(), usage));
            let (workers, reading) = (workers.collect(), host.lock().read_resources(now));
            let sample = ResourceSample { reading, started_at: now, workers, total };
            let _ = events.send(Event::ResourcesSampled(sample.into()));
        });
    }
}
