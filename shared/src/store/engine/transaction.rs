//! Beginning, ending and retrying transactions.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use super::dialect::Conflict;
use super::policy_cache::load_policy;
use super::pool::ConnectionRole;
use super::row::Row;
use super::session::Session;
use super::store::Store;
use super::value::{Value, values};
use crate::model::{Moment, Name, Timestamp};
use crate::store::types::{ChangeSet, Counts, Error, QueryErrorKind, Result, VersionedPolicy};

const SELECT_POLICY_VERSION: &str = "SELECT version FROM @policy WHERE id = 1";
const MAX_DEADLOCK_RETRIES: u32 = 9;

tokio::task_local! {
    /// Set by [`retry_on_deadlock`] until a disconnection. The server then ends a transaction that
    /// idles briefly, so that a frozen process has its locks released after the idle timeout. The retry has the longer default
    /// timeout, in case the process was only slow.
    static IS_FIRST_TRY: bool;
}

/// Dropping it rolls back. A write ends with `commit_transaction`, and a read with [`Self::end_read`].
pub(crate) struct Transaction {
    session: Session,
    /// The database's time when the transaction began.
    pub(crate) now: Timestamp,
    began_at: Moment,
    pub(crate) shard: i64,
    pub(crate) policy: VersionedPolicy,
    pub(crate) changes: ChangeSet,
}

impl Transaction {
    /// Begins a read-only transaction with a single snapshot.
    pub(crate) async fn begin_read(store: &Store) -> Result<Self> {
        Ok(Self::begin(store, ConnectionRole::Read, SELECT_POLICY_VERSION, "", &[]).await?.0)
    }

    pub(crate) async fn begin_write(store: &Store) -> Result<Self> {
        Ok(Self::begin_write_with_query(store, "", &[]).await?.0)
    }

    /// Also runs `sql`, which starts with `;`, in the same call. Needs `has_parameterized_scripts`.
    pub(crate) async fn begin_write_with_query(
        store: &Store,
        sql: &str,
        values: &[Value<'_>],
    ) -> Result<(Self, Vec<Row>)> {
        Self::begin(store, ConnectionRole::Write, SELECT_POLICY_VERSION, sql, values).await
    }

    /// Does not read the policy, whose table may not exist.
    pub(crate) async fn begin_schema_change(store: &Store) -> Result<Self> {
        Ok(Self::begin(store, ConnectionRole::Write, "NULL", "", &[]).await?.0)
    }

    async fn begin(
        store: &Store,
        role: ConnectionRole,
        version_query: &str,
        sql: &str,
        values: &[Value<'_>],
    ) -> Result<(Self, Vec<Row>)> {
        let mut session = Session::open(store, role).await?;
        session.is_in_transaction = true;
        let (dialect, is_long_lived) =
            (store.get_dialect(), store.pool().call_timeout.lock().is_some());
        let (begin, idle_timeout) = match role {
            ConnectionRole::Read => (dialect.begin_read, ""),
            _ if is_long_lived && IS_FIRST_TRY.try_get().unwrap_or(false) => {
                (dialect.begin_write, dialect.set_short_idle_timeout)
            }
            _ => (dialect.begin_write, ""),
        };
        let shard = dialect.shard;
        let sql = format!("{begin}{idle_timeout}; SELECT {{now}}, {shard}, ({version_query}){sql}");
        let mut rows = match values {
            [] => session.run_script(&sql).await?,
            _ => session.fetch_rows(&sql, values).await?,
        };
        session.is_uncommitted = true;
        let began_at = Moment::now();
        let (now, shard, version) = rows.first().ok_or(Error::Corrupt("clock"))?.decode()?;
        rows.remove(0);
        let policy = load_policy(&mut session, version).await?;
        Ok((Self { session, now, began_at, shard, policy, changes: ChangeSet::default() }, rows))
    }

    pub(crate) fn to_database_time(&self, moment: Moment) -> Timestamp {
        self.now - self.began_at.duration_since(moment) + moment.duration_since(self.began_at)
    }

    /// Estimates the database's current time without a query.
    pub(crate) fn read_clock(&self) -> Timestamp {
        self.to_database_time(Moment::now())
    }

    pub(crate) fn get_count_deltas(&mut self, queue: &Name) -> &mut Counts {
        self.changes.counts.entry(queue.clone()).or_default()
    }

    /// Blocks until it has the named locks, and holds them until the transaction ends.
    pub(crate) async fn acquire_locks(&mut self, names: &[&str]) -> Result<()> {
        if !self.store.is_networked() {
            return Ok(());
        }
        let rows: Vec<_> = names.iter().map(|name| values![*name, self.now]).collect();
        self.insert_rows("@locks (name, taken_at)", &rows, Conflict::Replace(1)).await
    }

    /// Updates `policy`, which a concurrent writer may have changed since the transaction began.
    pub(crate) async fn refresh_policy(&mut self) -> Result<()> {
        if self.store.is_networked() {
            let version = self.fetch_one(SELECT_POLICY_VERSION, &[]).await?;
            self.policy = load_policy(self, version).await?;
        }
        Ok(())
    }

    pub(crate) async fn end_read(self) -> Result<()> {
        self.send_commit("", &[]).await
    }

    /// Commits without writing `changes`. If `sql` is not empty, it ends with `;` and runs in the
    /// same call, which needs `has_parameterized_scripts`.
    pub(crate) async fn send_commit(mut self, sql: &str, values: &[Value<'_>]) -> Result<()> {
        let should_wake = self.changes.should_wake && self.store.location().wakeups;
        let dialect = self.get_dialect();
        let sql =
            [sql, if should_wake { dialect.commit_and_notify } else { dialect.commit }].concat();
        self.session.is_uncommitted = false;
        let result = match values {
            [] => self.run_script(&sql).await,
            _ => self.fetch_rows(&sql, values).await,
        };
        result.map_err(|error| match error {
            _ if error.has_kind(QueryErrorKind::IdleTimeout) => Error::RolledBack(error.into()),
            _ if self.store.is_networked() => Error::Unconfirmed(error.into()),
            _ => error,
        })?;
        self.session.is_in_transaction = false;
        let mut finished_runs = self.store.shared.finished_runs.lock();
        finished_runs.completed += self.changes.finished_runs.completed;
        finished_runs.failed += self.changes.finished_runs.failed;
        if should_wake {
            self.store.shared.driver.send_wakeup(self.store.location());
        }
        Ok(())
    }
}

impl Deref for Transaction {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

impl DerefMut for Transaction {
    fn deref_mut(&mut self) -> &mut Session {
        &mut self.session
    }
}

/// Repeats `run_transaction` after a deadlock, and once after a disconnection before the commit.
pub(crate) async fn retry_on_deadlock<T, F>(mut run_transaction: impl FnMut() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (mut is_first_try, mut retry_count) = (true, 0);
    loop {
        match IS_FIRST_TRY.scope(is_first_try, run_transaction()).await {
            Err(error)
                if error.has_kind(QueryErrorKind::Deadlock)
                    && retry_count < MAX_DEADLOCK_RETRIES =>
            {
                retry_count += 1;
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..1 << retry_count))).await;
            }
            Err(Error::RolledBack(_)) if is_first_try => is_first_try = false,
            result => return result,
        }
    }
}
