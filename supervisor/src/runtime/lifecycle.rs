//! A supervisor's startup and cleanup: registration, background tasks and deregistration.

use std::{collections::BTreeSet, io, sync::Arc, time::Duration};

use shiftboss_shared::model::Moment;
use shiftboss_shared::store::declarations::publish_declarations;
use shiftboss_shared::store::instances::{register_instance, register_unique_instance};
use shiftboss_shared::store::{self, Instance, PublisherIdentity, Registration, RunLock, Store};
use tokio::sync::{Mutex, Notify, mpsc};
use tokio::{task::JoinSet, time::timeout};

use super::event_loop::{Inputs, PlanLoader, Runtime};
use super::status::{StatusReporter, log_pool_config};
use crate::config::Plan;
use crate::host::{self, Host};
use crate::log::{Console, JobLog};
use crate::process::{Children, Signals};
use crate::state::{Event, ExitConditions, ExitReport, Lease, SupervisorState};
use crate::tasks::{self, Heartbeat, StorePoller, TaskContext, Ticker, WebhookSender};

/// Bounds deregistration, and the last prune.
const SHUTDOWN_QUERY_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("cannot supervise processes: {0}")]
    Process(#[from] io::Error),
    #[error("this config is already running here, as pid {}", .0.registration.pid)]
    AlreadyRunning(Box<Instance>),
}

pub(crate) struct SupervisorOptions {
    pub(crate) store: Store,
    pub(crate) plan: Plan,
    pub(crate) plan_loader: PlanLoader,
    pub(crate) exit_conditions: ExitConditions,
    pub(crate) exclusive: bool,
    /// Whether to tick schedules: only at startup with `until_empty`, and otherwise continuously.
    pub(crate) ticks_schedules: bool,
    /// The config file's path, and the flags that select the pools and queues.
    pub(crate) identity: (String, String),
    pub(crate) signals: Signals,
    pub(crate) console: Console,
}

pub(crate) async fn run_supervisor(options: SupervisorOptions) -> Result<ExitReport, Error> {
    let lock = store::RunLock::new(&options.store)?;
    let result = run_with_lock(options, &lock).await;
    // If deregistration failed, the lock directory lets the next supervisor on this host recover
    // the jobs immediately.
    if !matches!(result, Ok((_, false))) {
        lock.remove_directory();
    }
    result.map(|(report, _)| report)
}

/// Returns the report, and whether the instance was deregistered.
async fn run_with_lock(
    options: SupervisorOptions,
    lock: &RunLock,
) -> Result<(ExitReport, bool), Error> {
    let SupervisorOptions { store, plan, exit_conditions, identity, console, .. } = options;
    let (events, receiver) = mpsc::unbounded_channel();
    let context = TaskContext { store: store.clone(), events: events.clone() };
    let on_killed = move |key| drop(events.send(Event::ProcessTreeKilled(key)));
    let children = Children::new(options.signals, lock, on_killed)?;

    let registration = Registration {
        host: host::get_host_name(),
        pid: std::process::id().into(),
        config: identity.0,
        selection: identity.1,
        lock_token: lock.token().into(),
        lease: plan.lease,
    };
    let now = Moment::now();
    let instance = match options.exclusive {
        true => {
            register_unique_instance(&store, &registration).await?.map_err(Error::AlreadyRunning)?
        }
        false => register_instance(&store, &registration).await?,
    };
    let publisher = PublisherIdentity {
        token: lock.token().into(),
        host: registration.host.clone(),
        config_path: registration.config.clone(),
    };
    // Published first, so that no job is pruned or routed by the previous settings.
    publish_declarations(&store, &publisher, &plan.list_declarations(&publisher)).await?;
    for limit in store::policy::load_policy(&store).await?.list_nonlocal_limits(&plan.policy) {
        tracing::info!(
            "the limit {limit} is in force, though this config does not define it; `limit = \"none\"` removes it"
        );
    }
    if options.ticks_schedules && exit_conditions.until_empty {
        tasks::tick_due_schedules(&store, &plan.schedules).await?;
    }
    let heartbeat = Arc::new(Heartbeat::new(context.clone(), registration, instance));
    let (mut background, peer_exited) = (JoinSet::new(), Arc::<Notify>::default());
    let (identity, notifier) = (publisher.clone(), Arc::clone(&peer_exited));
    let (declaration_sender, declarations) = mpsc::unbounded_channel();
    background.spawn(Arc::clone(&heartbeat).run_loop());
    background.spawn(tasks::maintain_declarations(store.clone(), identity, true, notifier));
    background.spawn(tasks::listen_for_wakeups(context.clone(), plan.lease));
    background.spawn(Arc::clone(&heartbeat).recover_instances());
    background.spawn(tasks::prune_expired_rows(context.clone()));
    background.spawn(tasks::monitor_bloat(store.clone(), plan.lease));
    background.spawn(tasks::run_publisher(context.clone(), publisher.clone(), declarations));

    let ticker = (options.ticks_schedules && !exit_conditions.until_empty)
        .then(|| Ticker::new(context.clone(), plan.schedules.clone()));
    let lease =
        Lease { instance, duration: plan.lease, renewed_at: store.is_networked().then_some(now) };
    let job_log = JobLog::new(console.has_progress_bar());
    let mut runtime = Runtime {
        inputs: Inputs { store: store.clone(), plan_loader: options.plan_loader },
        status: StatusReporter::new(&console),
        host: Arc::new(Host::new().into()),
        poller: Arc::new(Mutex::new(StorePoller::new(context.clone()))),
        publisher: declaration_sender,
        webhooks: WebhookSender::new(store.clone(), plan.webhooks.clone()),
        state: SupervisorState::new(plan, exit_conditions, lease, publisher, job_log, now),
        ticker,
        context,
        children,
        console,
        heartbeat,
        peer_exited,
    };
    runtime.state.pools.values().for_each(log_pool_config);
    runtime.run_loop(receiver).await;
    background.abort_all();
    Ok(shut_down(runtime).await)
}

/// Returns the report, and whether the instance was deregistered.
async fn shut_down(runtime: Runtime) -> (ExitReport, bool) {
    let Runtime { mut state, context, children, ticker, webhooks, .. } = runtime;
    let store = context.store;
    state.job_log.log_summary(Moment::now());
    drop(ticker);
    children.terminate_all_children();
    let deregister = async {
        if let Some(instance) = runtime.heartbeat.get_instance() {
            store::instances::deregister_instance(&store, instance).await?;
        }
        publish_declarations(&store, &state.publisher, &[]).await?;
        store::maintenance::poll_store(&store, false).await
    };
    let snapshot = if state.database.settlements.is_idle() {
        let result = timeout(SHUTDOWN_QUERY_TIMEOUT, deregister).await;
        let result = result.unwrap_or(Err(store::Error::Timeout(SHUTDOWN_QUERY_TIMEOUT)));
        result.map_err(|error| error.to_string())
    } else {
        Err("the last results could not be saved; their jobs will be recovered and run again"
            .into())
    };
    let is_deregistered = snapshot.is_ok();
    let is_drained = state.shutdown.conditions.until_empty && !state.shutdown.is_signalled();
    let drained_snapshot = snapshot.as_ref().ok().filter(|_| is_drained);
    webhooks.shut_down(drained_snapshot.map(|snapshot| &*snapshot.policy.webhooks)).await;
    if drained_snapshot.is_some() {
        // Best effort: only rows that expired during this run remain, and the next run prunes them.
        let prune = async {
            while let Ok(Some(_)) = store::maintenance::prune_expired_rows(&store).await {}
            store::maintenance::prune_unreferenced_rows(&store).await
        };
        let _ = timeout(SHUTDOWN_QUERY_TIMEOUT, prune).await;
    }
    let queues = BTreeSet::from_iter(state.pools.values().flat_map(|pool| &pool.claims.queues));
    let counts = snapshot.map(|snapshot| snapshot.sum_counts(queues));
    (state.shutdown.into_report(counts, store.finished_runs(), Moment::now()), is_deregistered)
}
