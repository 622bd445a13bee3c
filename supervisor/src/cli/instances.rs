//! The `instances`, `instance`, `reload` and `recover` commands.

use bytesize::ByteSize;
use shiftboss_shared::model::InstanceId;
use shiftboss_shared::operations::{self, InstanceView};
use shiftboss_shared::store::RecoveryResult;

use super::context::Context;
use super::failure::{Result, fail_on_errors};
use super::output::{DetailView, format_cells, format_count};
use crate::{api::instances as api, host, log::escape_controls};

#[derive(Debug, clap::Args)]
#[command(subcommand_negates_reqs = true)]
pub(super) struct InstanceArgs {
    /// The instance to show
    #[arg(required = true)]
    id: Option<i64>,
    #[command(subcommand)]
    action: Option<InstanceAction>,
}

#[derive(Debug, clap::Subcommand)]
enum InstanceAction {
    /// Remove a dead instance, and requeue its jobs
    Remove {
        /// The instance's id, as listed by `instances`
        id: i64,
    },
}

#[derive(Debug, clap::Args)]
#[group(multiple = false)]
pub(super) struct ReloadArgs {
    /// Only this instance, on any host [default: those on this host]
    id: Option<i64>,
    /// Every instance on every host
    #[arg(long)]
    all: bool,
    /// Only the supervisor with this pid, on this host
    #[arg(long)]
    pid: Option<i64>,
}

pub(super) async fn list_instances(context: &Context) -> Result<()> {
    let instances = context.call_api(api::Instances {}).await?;
    let headings =
        [">ID", "HOST", ">PID", "STATE", ">CPU", ">MEMORY", ">JOBS", "POOL", ">BUSY", "REASON"];
    context.output.print_reply(&instances, |instances| match instances.is_empty() {
        true => "No supervisor is running. Start one with `shiftboss work`.".into(),
        false => context.output.format_table(headings, instances.iter().flat_map(format_rows)),
    })
}

/// Returns one row per pool, or a single row if `instance` has no pools.
fn format_rows(instance: &InstanceView) -> impl Iterator<Item = [String; 10]> {
    let report = &instance.report;
    let pools = report.pools.iter().map(|pool| {
        let draining = match pool.draining {
            0 => String::new(),
            worker_count => format!(", {worker_count} old"),
        };
        let workers = format!("{}/{}{draining}", pool.busy, pool.workers);
        [pool.name.to_string(), workers, pool.reason.clone()]
    });
    pools.chain(report.pools.is_empty().then(Default::default)).map(|[pool, workers, reason]| {
        let InstanceView { id, host, pid, .. } = instance;
        let (state, job_count) = (format_state(instance), report.jobs_done);
        let (cpu, memory) = (format!("{:.2}", report.cpu), ByteSize(report.memory));
        format_cells![id, host, pid, state, cpu, memory, job_count, pool, workers, reason]
    })
}

fn format_state(instance: &InstanceView) -> &'static str {
    if instance.alive { "alive" } else { "dead" }
}

pub(super) async fn run_command(context: &Context, args: InstanceArgs) -> Result<()> {
    if let Some(InstanceAction::Remove { id }) = args.action {
        let jobs = context.call_api(api::RemoveInstance { id: InstanceId(id) }).await?;
        let message = format!("Removed instance {id}: {}", format_job_counts(&jobs));
        return context.output.print_reply(&jobs, |_| message);
    }
    let id = InstanceId(args.id.unwrap_or_default());
    let instance = context.call_api(api::Instance { id }).await?;
    context.output.print_reply(&instance, describe_instance)
}

fn describe_instance(instance: &InstanceView) -> String {
    let (mut view, report) = (DetailView::default(), &instance.report);
    view.add_heading(format_args!("Instance {}: {}", instance.id, format_state(instance)));
    view.add_field("process", format_args!("pid {} on {}", instance.pid, instance.host));
    view.add_optional_field("config", instance.config.as_ref());
    view.add_field("started", instance.started_at.to_local_string());
    view.add_field("last seen", instance.heartbeat_at.to_local_string());
    view.add_field("using", format_args!("{:.2} cores, {}", report.cpu, ByteSize(report.memory)));
    view.add_field("jobs done", report.jobs_done);
    for pool in &report.pools {
        view.add_heading(format_args!("Pool {}, generation {}", pool.name, pool.generation));
        view.add_field("queues", pool.queues.join(", "));
        view.add_field("workers", format_args!("{}, of which {} busy", pool.workers, pool.busy));
        view.add_field("target", format_args!("{} ({})", pool.target, pool.reason));
        let draining =
            (pool.draining > 0).then(|| format_count(pool.draining as u64, "old worker"));
        view.add_optional_field("draining", draining);
        view.add_optional_field("restarts", Some(pool.restarts).filter(|count| *count > 0));
        view.add_field("pids", Vec::from_iter(pool.pids.iter().map(i32::to_string)).join(" "));
    }
    view.0
}

pub(super) async fn reload_instances(context: &Context, args: ReloadArgs) -> Result<()> {
    let ReloadArgs { id, all, pid } = args;
    let host = (id.is_none() && !all).then(host::get_host_name);
    let replies = context.call_api(api::Reload { id: id.map(InstanceId), host, pid, all }).await?;
    let format_name = |reply: &operations::Reloaded| {
        format!("instance {} (pid {} on {})", reply.id, reply.pid, escape_controls(&reply.host))
    };
    context.output.print_reply(&replies, |replies| {
        let reloaded = replies.iter().filter(|reply| reply.error.is_none());
        reloaded.map(|reply| format!("Reloaded {}\n", format_name(reply))).collect()
    })?;
    let failures = replies.iter().filter_map(|reply| {
        Some(format!("{} keeps its old workers: {}", format_name(reply), reply.error.as_ref()?))
    });
    fail_on_errors(failures)
}

pub(super) async fn recover_jobs(context: &Context) -> Result<()> {
    let report_suspects = |suspect_count: usize| {
        let suspects = format_count(suspect_count as u64, "unresponsive supervisor");
        context.output.print_note(format_args!(
            "Watching {suspects} for up to 10s, in case a database outage has just ended"
        ));
    };
    let recovery = context.call_api_with_progress(api::Recover {}, &report_suspects).await?;
    context.output.print_reply(&recovery, |recovery| match recovery.instances {
        0 => "No supervisor is dead, so there is nothing to recover".into(),
        dead_count => {
            let supervisors = format_count(dead_count as u64, "dead supervisor");
            format!("Recovered {supervisors}: {}", format_job_counts(&recovery.jobs))
        }
    })
}

fn format_job_counts(jobs: &RecoveryResult) -> String {
    format!("{} requeued, {} buried", format_count(jobs.requeued as u64, "job"), jobs.buried)
}
