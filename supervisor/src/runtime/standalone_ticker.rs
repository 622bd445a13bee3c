//! The schedule ticker without a supervisor, for a host that runs no jobs.

use std::{sync::Arc, time::Duration};

use sd_notify::NotifyState;
use shiftboss_shared::model::{Invalid, Moment};
use shiftboss_shared::store::declarations::{publish_declarations, renew_declarations};
use shiftboss_shared::store::{self, Store};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::sync::Notify;

use super::lifecycle::Error;
use crate::config::Config;
use crate::state::{Event, OutageTracker};
use crate::tasks::{self, TaskContext, Ticker};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs until a stop signal. On SIGHUP, publishes the result of `load_config`.
pub(crate) async fn run_standalone_ticker(
    store: &Store,
    config: &Config,
    load_config: impl Fn() -> Result<Config, Invalid>,
) -> Result<(), Error> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGQUIT, SIGHUP])?;
    store::connections::configure_long_lived_store(store, Duration::MAX).await?;
    let publisher = config.create_publisher();
    publish_declarations(store, &publisher, &[config.declare_settings(&publisher)]).await?;
    let renewal = Arc::new(Notify::new());
    let renewals =
        tasks::maintain_declarations(store.clone(), publisher.clone(), false, Arc::clone(&renewal));
    let renewals = tokio::spawn(renewals);
    let (events, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let context = TaskContext { store: store.clone(), events };
    let start_ticker = |config: &Config| Ticker::new(context.clone(), config.list_schedules());
    let (mut ticker, mut outages) = (start_ticker(config), OutageTracker::default());
    tracing::info!("ticking schedules, using {}", config.describe_source());
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    loop {
        ticker.notify_task();
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        let event = tokio::time::timeout(POLL_INTERVAL, receiver.recv()).await.unwrap_or_default();
        match event {
            Some(Event::TaskFailed(task, cause)) => {
                outages.record_failure(task, cause, Moment::now())
            }
            Some(Event::TaskSucceeded(task)) => outages.record_success(task, Moment::now()),
            _ => {}
        }
        for signal in signals.pending() {
            if signal != SIGHUP {
                tracing::info!("stopping");
                renewals.abort();
                let expire = renew_declarations(store, &publisher, Duration::ZERO);
                let _ = tokio::time::timeout(EXIT_TIMEOUT, expire).await;
                return Ok(());
            }
            let republish = async {
                let config = load_config()?;
                let declarations = [config.declare_settings(&publisher)];
                publish_declarations(store, &publisher, &declarations).await.map(|_| config)
            };
            match republish.await {
                Ok(config) => {
                    renewal.notify_one();
                    ticker = start_ticker(&config);
                    tracing::info!("reloaded the schedules");
                }
                Err(error) => {
                    tracing::error!("the reload failed, so the old schedules stay: {error}")
                }
            }
        }
    }
}
