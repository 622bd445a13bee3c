//! Registration, heartbeats, recovery and reload requests of the supervisors that share a store.

use std::{sync::Arc, time::Duration};

use crate::model::{
    AttemptExecution, AttemptResult, InstanceId, InstanceReport, Job, JobError, Moment, Settings,
    Settlement,
};
use crate::store::commit::{commit_transaction, write_transaction};
use crate::store::engine::{
    ConnectionRole, Session, Store, Transaction, remove_run_lock, to_json, values,
};
use crate::store::lifecycle::settlement::delete_instance;
use crate::store::tables::instances::{Instance, Registration, load_instances};
use crate::store::types::{Error, RecoveryResult, Result};

const INSERT_INSTANCE: &str = "INSERT INTO @instances
    (host, pid, config, selection, lock_token, lease, started_at, heartbeat_at, report)
    VALUES (?, ?, ?, ?, ?, ?, {now}, {now}, '{}')";
const SELECT_ID_BY_LOCK_TOKEN: &str = "SELECT max(id) FROM @instances WHERE lock_token = ?";
const SELECT_INSTANCE: &str = "SELECT id FROM @instances WHERE id = ?";
const LOCK_INSTANCE: &str = "SELECT id FROM @instances WHERE id = ? FOR UPDATE";
const SELECT_RELOAD_NUMBER: &str = "SELECT reloads_asked FROM @instances WHERE id = ?";

pub async fn register_instance(store: &Store, registration: &Registration) -> Result<InstanceId> {
    commit_registration(Transaction::begin_write(store).await?, registration).await
}

/// Like [`register_instance`], but if a live instance has the same `host`, `config` and
/// `selection`, returns that instance as the inner error.
pub async fn register_unique_instance(
    store: &Store,
    registration: &Registration,
) -> Result<Result<InstanceId, Box<Instance>>> {
    let mut transaction = Transaction::begin_write(store).await?;
    transaction.acquire_locks(&["instances"]).await?;
    let identity = (&registration.host, &registration.config, &registration.selection);
    let duplicate = load_instances(&mut transaction).await?.into_iter().find(|instance| {
        let Registration { host, config, selection, .. } = &instance.registration;
        instance.is_alive() && (host, config, selection) == identity
    });
    match duplicate {
        Some(instance) => commit_transaction(transaction).await.map(|()| Err(instance.into())),
        None => commit_registration(transaction, registration).await.map(Ok),
    }
}

async fn commit_registration(
    mut transaction: Transaction,
    registration: &Registration,
) -> Result<InstanceId> {
    let Registration { host, pid, config, selection, lock_token, lease } = registration;
    let values = values![host, *pid, config, selection, lock_token, lease.as_micros() as i64];
    transaction.execute(INSERT_INSTANCE, &values).await?;
    let id = transaction.fetch_one(SELECT_ID_BY_LOCK_TOKEN, &values![lock_token]).await?;
    commit_transaction(transaction).await.map(|()| id)
}

/// Writes a heartbeat. Returns `false` if instance `id` was recovered, and so has no claims.
pub async fn renew_lease(
    store: &Store,
    id: InstanceId,
    report: &InstanceReport,
    timeout: Duration,
) -> Result<bool> {
    let heartbeat = async {
        let mut session = Session::open(store, ConnectionRole::Heartbeat).await?;
        let sql = "UPDATE @instances SET heartbeat_at = {now}, report = ? WHERE id = ?";
        session.execute(sql, &values![&to_json(report), id.0]).await?;
        Ok(session.fetch_optional::<i64>(SELECT_INSTANCE, &values![id.0]).await?.is_some())
    };
    // `timeout` does not apply to SQLite: its writes block only on the database lock, which the
    // busy timeout bounds.
    if !store.is_networked() {
        return heartbeat.await;
    }
    tokio::time::timeout(timeout, heartbeat).await.map_err(|_| Error::Timeout(timeout))?
}

pub async fn list_instances(store: &Store) -> Result<Vec<Instance>> {
    load_instances(&mut Session::open_reader(store).await?).await
}

/// Deletes a dead `instance` and settles its jobs as lost. Returns `None` if its row was deleted, or
/// its heartbeat has changed since `instance` was read.
pub async fn recover_instance(
    store: &Store,
    instance: &Instance,
) -> Result<Option<RecoveryResult>> {
    let (id, Registration { host, pid, lock_token, .. }) = (instance.id, &instance.registration);
    let message = format!("supervisor {id} (pid {pid} on {host}) died or was cut off");
    let build_settlement = |job: Arc<Job>, claim_age: Duration| {
        let finished = Moment::now();
        let started = Moment(finished.0.saturating_sub(claim_age.as_micros() as u64));
        let result = AttemptResult::Lost(JobError::new("lost", &message));
        let execution = AttemptExecution { started, finished, output: None };
        Settlement::from_attempt(job, &Settings::default(), result, execution, || 0.0)
    };
    let result = write_transaction!(store, |transaction| {
        let values = values![id.0, instance.heartbeat_at];
        let sql = "SELECT id FROM @instances WHERE id = ? AND heartbeat_at = ? FOR UPDATE";
        match transaction.fetch_optional::<i64>(sql, &values).await? {
            None => None,
            Some(_) => {
                transaction.changes.audited_count = 1;
                Some(delete_instance(transaction, id, build_settlement).await?)
            }
        }
    })?;
    remove_run_lock(store, lock_token);
    Ok(result)
}

/// Deletes instance `id` and releases its jobs. It must have settled every job that it started.
pub async fn deregister_instance(store: &Store, id: InstanceId) -> Result<()> {
    write_transaction!(store, |transaction| {
        transaction.execute(LOCK_INSTANCE, &values![id.0]).await?;
        delete_instance(transaction, id, |job, _| Settlement::release_job(job)).await?;
    })
}

/// Returns the number of the new reload request, or `None` if instance `id` does not exist.
pub async fn request_reload(store: &Store, id: InstanceId) -> Result<Option<i64>> {
    let mut transaction = Transaction::begin_write(store).await?;
    let sql = "UPDATE @instances SET reloads_asked = reloads_asked + 1 WHERE id = ?";
    transaction.execute(sql, &values![id.0]).await?;
    let number = transaction.fetch_optional(SELECT_RELOAD_NUMBER, &values![id.0]).await?;
    transaction.changes.audited_count = usize::from(number.is_some());
    commit_transaction(transaction).await.map(|()| number)
}

/// Marks the reload requests up to `number` as completed, or as failed with `error`.
pub async fn acknowledge_reload(
    store: &Store,
    id: InstanceId,
    number: i64,
    error: Option<&str>,
) -> Result<()> {
    let error = error.map(|error| error.replace('\0', ""));
    let mut session = Session::open(store, ConnectionRole::Write).await?;
    let sql = "UPDATE @instances SET reloads_done = ?, reload_error = ? WHERE id = ?";
    session.execute(sql, &values![number, error.as_deref(), id.0]).await
}
