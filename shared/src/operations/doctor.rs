//! Diagnoses conditions that prevent jobs from running or from being stored durably.

use std::time::Duration;

use serde::Serialize;

use super::{QueueView, Result, list_queues, list_schedules};
use crate::model::Span;
use crate::store::policy::load_policy;
use crate::store::{self, FORMAT, Instance, MigrationReport, OldSnapshot, PinnedLog, Store};

const INBOX_TIMEOUT: Duration = Duration::from_secs(10);
/// A live supervisor sends a heartbeat at least every 10 s, or every quarter of its lease.
const MAX_HEARTBEAT_AGE: Duration = Duration::from_secs(15);
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(5);
const MAX_TRANSACTION_AGE: Duration = Duration::from_secs(5);

/// A finding and its remedy.
type Problem = (String, String);

#[derive(Debug, Clone, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub ok: bool,
    pub finding: String,
    pub remedy: Option<String>,
}

impl Finding {
    pub fn from_success(check: &'static str, finding: impl ToString) -> Self {
        Self { check, ok: true, finding: finding.to_string(), remedy: None }
    }

    pub fn from_problem(
        check: &'static str,
        finding: impl ToString,
        remedy: impl ToString,
    ) -> Self {
        Self { check, ok: false, finding: finding.to_string(), remedy: Some(remedy.to_string()) }
    }

    /// Returns one finding per problem, or `success_message` if there is none.
    pub fn from_problems(
        check: &'static str,
        problems: impl IntoIterator<Item = Problem>,
        success_message: &str,
    ) -> Vec<Self> {
        let to_finding = |(finding, remedy)| Self::from_problem(check, finding, remedy);
        let findings = Vec::from_iter(problems.into_iter().map(to_finding));
        if findings.is_empty() {
            vec![Self::from_success(check, success_message)]
        } else {
            findings
        }
    }
}

pub async fn diagnose_store(store: &Store, opened: MigrationReport) -> Result<Vec<Finding>> {
    store::connections::configure_long_lived_store(store, Duration::MAX).await?;
    let mut findings = check_database(store, opened).await?;
    let mut add_check = |check, problems: Vec<Problem>, success_message: &str| {
        findings.extend(Finding::from_problems(check, problems, success_message));
    };

    let policy = load_policy(store).await?;
    let unsupported =
        policy.unsupported.iter().map(|setting| (setting.to_string(), "upgrade shiftboss".into()));
    add_check("policy", unsupported.collect(), "this release supports every published setting");

    // Counting reads the inbox, and would wait for a lock on its table.
    let Ok(queues) = tokio::time::timeout(INBOX_TIMEOUT, list_queues(store)).await else {
        let finding = "another transaction has locked the inbox table";
        findings.push(Finding::from_problem("progress", finding, "end that transaction"));
        return Ok(findings);
    };
    let unserved = queues?.into_iter().filter_map(|QueueView { status, instances, .. }| {
        let waiting_count = status.pending + status.failed;
        let finding = format!("nothing serves {}, which has {waiting_count} waiting", status.name);
        (instances.is_empty() && !status.paused && waiting_count > 0)
            .then(|| (finding, "start `shiftboss work`, or add it to a pool's `queues`".into()))
    });
    add_check("queues", unserved.collect(), "every queue with waiting jobs is served");

    let awaited = store::workflows::list_awaited_workflows(store).await?.into_iter().map(|name| {
        let finding = format!("inbox rows wait for the workflow {name}, which no supervisor has");
        (finding, "put its file in workflows/, and run `shiftboss reload`".into())
    });
    add_check("workflows", awaited.collect(), "no inbox row waits for an unknown one");
    add_check("progress", list_stalls(store).await?, "no supervisor is stuck");

    let broken = list_schedules(store, None).await?.into_iter().filter_map(|schedule| {
        let finding = format!("schedule {} cannot tick: {}", schedule.name, schedule.error?);
        Some((finding, "replace or remove it".into()))
    });
    add_check("schedules", broken.collect(), "every schedule can tick");

    let instances = store::instances::list_instances(store).await?;
    let dead = instances.iter().filter(|instance| !instance.is_alive()).map(|instance| {
        let finding = format!("{} is dead", describe_instance(instance));
        (finding, "run `shiftboss recover`, or start a supervisor".into())
    });
    add_check("instances", dead.collect(), "none is dead");

    let mut bloat = Vec::new();
    if let Some(snapshot) = store::health::find_old_snapshot(store, MAX_TRANSACTION_AGE).await? {
        let OldSnapshot { pid, user, transaction_count: count, .. } = snapshot;
        let finding = format!("backend {pid} of {user} keeps vacuum {count} transactions behind");
        let remedy = format!("end its transaction, or run SELECT pg_terminate_backend({pid})");
        bloat.push((finding, remedy));
    }
    if let Some(PinnedLog { bytes }) = store::health::truncate_wal(store).await? {
        let finding = format!("a reader keeps the write-ahead log at {} MiB", bytes >> 20);
        bloat.push((finding, "end that program's transaction".into()));
    }
    add_check("bloat", bloat, "no open transaction was found to hold old rows");
    Ok(findings)
}

async fn check_database(store: &Store, opened: MigrationReport) -> Result<Vec<Finding>> {
    let health = store::health::check_health(store).await?;
    let schema =
        format!("format {} is applied, and this shiftboss ships {FORMAT}", opened.format_found);
    let skew = Span(Duration::from_micros(health.clock_skew.unsigned_abs()));
    Ok(vec![
        Finding::from_success("database", format!("{} at {}", health.engine, store.location())),
        Finding::from_success("schema", schema),
        match health.non_durable_setting {
            None => Finding::from_success("durability", "commits are durable"),
            Some((name, value)) => {
                let finding = format!("`{name}` lets a crash lose jobs");
                Finding::from_problem("durability", finding, format!("set it to {value}"))
            }
        },
        match health.write_result {
            Ok(()) => Finding::from_success("writes", "a locking write was committed"),
            Err(error) => {
                let remedy = "connect to the primary, as a user who may change the tables";
                Finding::from_problem("writes", error, remedy)
            }
        },
        match health.wakeup_result {
            Some(Ok(())) => Finding::from_success("wake-ups", "one was sent, and arrived"),
            Some(Err(error)) => {
                let remedy = "set `wakeups = false` to poll more often";
                Finding::from_problem("wake-ups", format!("none arrived: {error}"), remedy)
            }
            None if store.is_pooled() => {
                let finding = "the connection goes through a pooler, so supervisors poll";
                Finding::from_success("wake-ups", finding)
            }
            None => Finding::from_success("wake-ups", "there are none, so supervisors poll"),
        },
        if skew.0 <= MAX_CLOCK_SKEW {
            Finding::from_success("clock", format!("within {skew} of the database's"))
        } else {
            let direction = if health.clock_skew > 0 { "ahead of" } else { "behind" };
            let finding = format!("this host's is {skew} {direction} the database's");
            let remedy = "run NTP on both; jobs and schedules go by the database's";
            Finding::from_problem("clock", finding, remedy)
        },
    ])
}

fn describe_instance(Instance { id, registration, .. }: &Instance) -> String {
    format!("instance {id} (pid {} on {})", registration.pid, registration.host)
}

/// Reports locked inbox rows, and live supervisors that are not making progress.
async fn list_stalls(store: &Store) -> Result<Vec<Problem>> {
    let mut problems = Vec::new();
    if store.is_networked()
        && store::inbox::has_locked_inbox_row(store, Duration::from_secs(1)).await?
    {
        let finding = "another transaction has locked inbox rows, so they cannot be admitted";
        problems.push((finding.into(), "end that transaction".into()));
    }
    let instances = store::instances::list_instances(store).await?;
    for instance in instances.iter().filter(|instance| instance.is_alive()) {
        let name = describe_instance(instance);
        let mut add_problem = |finding: &str, remedy: &str| {
            problems.push((format!("{name} {finding}"), remedy.into()))
        };
        if instance.is_stopped() {
            add_problem("is stopped by a signal", "send it SIGCONT, or kill it");
        } else if instance.heartbeat_age
            > MAX_HEARTBEAT_AGE.min(instance.registration.lease * 3 / 4)
        {
            let finding = format!("has sent no heartbeat for {}", Span(instance.heartbeat_age));
            add_problem(&finding, "check its host and its log");
        }
        for problem in &instance.report.problems {
            add_problem(problem, "remove the cause; it keeps retrying");
        }
    }
    Ok(problems)
}
