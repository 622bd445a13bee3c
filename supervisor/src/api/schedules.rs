//! Operations on schedules.

use shiftboss_shared::model::{Missed, Name, NewJob, Overlap, Role, Schedule, Span, Timing};
use shiftboss_shared::operations::{self, Result, ScheduleView};

use super::operation::{Call, define_operations};

fn get_queue(view: &ScheduleView) -> Option<&Name> {
    view.definition.as_ref().map(|definition| &definition.queue)
}

/// Checks the caller's access to the queue of the schedule `name`, if that schedule exists.
async fn check_schedule(call: &Call<'_>, name: &Name) -> Result<()> {
    if call.grant.queues.is_empty() {
        return Ok(());
    }
    let schedules = operations::list_schedules(&call.store, None).await?;
    let schedule = schedules.iter().find(|schedule| schedule.name == *name);
    schedule.map_or(Ok(()), |schedule| call.check_queue(get_queue(schedule)))
}

define_operations!(
    /// List the schedules, with their next and last runs.
    #[derive(Debug, clap::Args)]
    pub(crate) struct List {
        /// Only schedules that enqueue to this queue.
        #[arg(long)]
        pub(crate) queue: Option<Name>,
    }
    #[route(new_get("schedule_list", "/schedules").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<Vec<ScheduleView>> {
        self.queue.iter().try_for_each(|queue| call.check_queue(Some(queue)))?;
        let schedules = operations::list_schedules(&call.store, self.queue.as_ref()).await?;
        Ok(call.filter_by_queue(schedules, get_queue))
    }

    /// Enqueue a job at an interval, or at the times of a cron expression.
    pub(crate) struct Add {
        /// The default is the handler's name.
        pub(crate) name: Option<Name>,
        /// Replaces the schedule that has this name.
        #[serde(default)]
        pub(crate) replace: bool,
        pub(crate) job: NewJob,
        #[serde(flatten)]
        pub(crate) timing: Timing,
        #[serde(default)]
        pub(crate) overlap: Overlap,
        #[serde(default)]
        pub(crate) missed: Missed,
        pub(crate) misfire_grace: Option<Span>,
        pub(crate) jitter: Option<Span>,
    }
    #[route(new_create("schedule_add", "/schedules", Role::Operator).with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<ScheduleView> {
        let Self { name, replace, mut job, timing, overlap, missed, misfire_grace, jitter } = self;
        let name = name.unwrap_or_else(|| job.handler.clone());
        call.pin_queue(&mut job)?;
        check_schedule(call, &name).await?;
        let schedule = Schedule { job, timing, overlap, missed, misfire_grace, jitter };
        operations::add_schedule(&call.store, &call.config.policy, &name, schedule, replace).await
    }
);

macro_rules! define_schedule_commands {
    ($(
        $(#[$doc:meta])* $command:ident $constructor:ident $route:tt
            => $function:ident($($argument:expr)?),
    )*) => {define_operations!($(
        $(#[$doc])*
        #[derive(Debug, clap::Args)]
        pub(crate) struct $command {
            /// The schedule's name.
            name: Name,
        }
        #[route($constructor $route.with_queue_check())]
        async fn run(self, call: &Call<'_>) -> Result<ScheduleView> {
            check_schedule(call, &self.name).await?;
            operations::$function(&call.store, &self.name, $($argument)?).await
        }
    )*);};
}

define_schedule_commands! {
    /// Pause a schedule, so that it enqueues no jobs.
    Pause new_post("schedule_pause", "/schedules/{name}/pause") => pause_schedule(true),
    /// Resume a paused schedule.
    Resume new_post("schedule_resume", "/schedules/{name}/resume") => pause_schedule(false),
    /// Remove a schedule. Its jobs are kept.
    Remove new_delete("schedule_remove", "/schedules/{name}") => remove_schedule(),
}
