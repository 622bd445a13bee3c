//! The `instances` table: one row per running supervisor.

use std::time::Duration;

use crate::model::{InstanceId, InstanceReport, Timestamp};
use crate::store::engine::{
    Liveness, Session, check_liveness, define_row, impl_column, parse_json,
};
use crate::store::types::Result;

impl_column!(integer InstanceId);
impl_column!(reader: Duration => Duration::from_micros(reader.read::<i64>()? as u64));

define_row! {
    #[derive(Debug, Clone)]
    pub struct Registration {
        host: String,
        pid: i64,
        /// The path of the config file, or an empty string.
        config: String,
        /// The command-line flags that select what the supervisor runs.
        selection: String,
        lock_token: String,
        lease: Duration,
    }
}

define_row! {
    struct InstanceRow {
        id: InstanceId,
        registration: Registration = "host, pid, config, selection, lock_token, lease",
        started_at: Timestamp,
        heartbeat_at: Timestamp,
        report: Option<Vec<u8>>,
        reloads_requested: i64 = "reloads_asked",
        reloads_completed: i64 = "reloads_done",
        reload_error: Option<String>,
        now: Timestamp = "{now}",
    }
}

#[derive(Debug, Clone)]
pub struct Instance {
    pub id: InstanceId,
    pub registration: Registration,
    pub started_at: Timestamp,
    pub heartbeat_at: Timestamp,
    pub heartbeat_age: Duration,
    /// The state of the instance's file lock, as checked from this host.
    pub liveness: Liveness,
    pub report: InstanceReport,
    pub reloads_requested: i64,
    pub reloads_completed: i64,
    pub reload_error: Option<String>,
}

impl Instance {
    pub fn is_lease_expired(&self) -> bool {
        self.heartbeat_age > self.registration.lease
    }

    /// Returns whether the instance runs on this host and a signal has stopped its process.
    pub fn is_stopped(&self) -> bool {
        self.liveness == Liveness::Alive
            && std::fs::read_to_string(format!("/proc/{}/status", self.registration.pid))
                .is_ok_and(|status| status.contains("State:\tT"))
    }

    pub fn is_alive(&self) -> bool {
        match self.liveness {
            Liveness::Alive => true,
            Liveness::Dead => false,
            Liveness::Unknown => !self.is_lease_expired(),
        }
    }
}

pub(crate) async fn load_instances(session: &mut Session) -> Result<Vec<Instance>> {
    let rows = session.fetch_all("SELECT {columns} FROM @instances ORDER BY id", &[]).await?;
    let instances = rows.into_iter().map(|row: InstanceRow| Instance {
        id: row.id,
        liveness: check_liveness(&session.store, &row.registration.lock_token),
        registration: row.registration,
        started_at: row.started_at,
        heartbeat_at: row.heartbeat_at,
        heartbeat_age: row.now.duration_since(row.heartbeat_at),
        report: parse_json(row.report.as_deref(), "report").unwrap_or_default().unwrap_or_default(),
        reloads_requested: row.reloads_requested,
        reloads_completed: row.reloads_completed,
        reload_error: row.reload_error,
    });
    Ok(instances.collect())
}
