//! Receives wake-ups with `LISTEN`, and controls the inbox's trigger through `notify_from`, which the
//! migration describes.

use std::time::Duration;

use async_trait::async_trait;
use sqlx::postgres::PgListener;
use tokio::time::{Instant, timeout, timeout_at};

use super::connect;
use super::dialect::{get_channel_name, translate_sql};
use crate::store::backends::backend::WakeupListener;
use crate::store::engine::{ConnectionRole, Session, Store, values};
use crate::store::types::{Error, Result, Wakeup};

const LISTEN_TIMEOUT: Duration = Duration::from_secs(10);
/// After a failover, the old primary may still respond, but it receives no notifications.
const CHECK_WRITABLE: &str = "SELECT 1 WHERE current_setting('transaction_read_only') = 'off'";
/// Also resets a time that is far in the future, as after a change of the server's clock.
const ENABLE_TRIGGER: &str = "SELECT setval('@notify_from', {now}) FROM @notify_from
    WHERE {now} - last_value NOT BETWEEN -1000000 AND 30000000";

struct ChannelListener {
    listener: PgListener,
    store: Store,
    checked_at: Instant,
}

pub(super) async fn listen_for_wakeups(store: &Store) -> Result<Box<dyn WakeupListener>> {
    Ok(Box::new(open_listener(store).await?))
}

pub(super) async fn suspend_inbox_wakeups(store: &Store, duration: Duration) -> Result<()> {
    let mut session = Session::open(store, ConnectionRole::Write).await?;
    let sql = "SELECT setval('@notify_from', {now} + ?)";
    session.execute(sql, &values![duration.as_micros() as i64]).await
}

async fn open_listener(store: &Store) -> Result<ChannelListener> {
    let database = &store.location().database;
    let listener = Box::pin(connect::connect_listener(connect::get_options(database))).await;
    let mut listener = listener.map_err(|error| error.into_store_error(database))?;
    timeout(LISTEN_TIMEOUT, listener.listen(&get_channel_name(store.table_names())))
        .await
        .map_err(|_| Error::Timeout(LISTEN_TIMEOUT))??;
    let mut listener =
        ChannelListener { listener, store: store.clone(), checked_at: Instant::now() };
    listener.check_connection(LISTEN_TIMEOUT).await?;
    Ok(listener)
}

impl ChannelListener {
    /// Also keeps the trigger enabled.
    async fn check_connection(&mut self, max_wait: Duration) -> Result<()> {
        self.checked_at = Instant::now();
        let enable_trigger = translate_sql(self.store.table_names(), ENABLE_TRIGGER);
        let check = async {
            sqlx::raw_sql(CHECK_WRITABLE).fetch_one(&mut self.listener).await?;
            // If this role may not write the sequence, polling finds the inbox's rows.
            let _ = sqlx::raw_sql(enable_trigger).execute(&mut self.listener).await;
            Ok(())
        };
        timeout(max_wait, check).await.map_err(|_| Error::Timeout(max_wait))?
    }
}

#[async_trait]
impl WakeupListener for ChannelListener {
    async fn wait_for_wakeup(&mut self, check_interval: Duration) -> Result<Wakeup> {
        loop {
            let check_at = self.checked_at + check_interval;
            if Instant::now() < check_at
                && let Ok(notification) = timeout_at(check_at, self.listener.try_recv()).await
            {
                match notification? {
                    Some(message) if message.payload() == "inbox" => return Ok(Wakeup::Inbox),
                    Some(_) => {}
                    // The connection was lost.
                    None => *self = open_listener(&self.store).await?,
                }
                return Ok(Wakeup::Jobs);
            }
            self.check_connection(check_interval).await?;
        }
    }
}
