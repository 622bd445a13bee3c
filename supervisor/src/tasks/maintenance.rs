//! The poll: it runs overdue maintenance and counts the queues, and finds every job without wakeups.
//! A failure or lock wait in one maintenance task delays no other.

use std::{collections::BTreeMap, time::Duration};

use shiftboss_shared::model::{JobId, Moment, Name};
use shiftboss_shared::store::{self, MaintenanceResult, MaintenanceTask, StoreSnapshot};
use tokio::{task::JoinHandle, time::timeout};

use super::context::TaskContext;
use crate::state::{Event, PollResult, Task};

/// Tasks run sequentially, on one connection. One that takes longer continues in the background.
const FOREGROUND_TIMEOUT: Duration = Duration::from_millis(100);
/// After this long, the poll is assumed to be blocked by a lock on the inbox table.
const POLL_TIMEOUT: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// A task that makes no progress for this long is reported as failing.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
struct TaskState {
    running: Option<JoinHandle<store::Result<MaintenanceResult>>>,
    retry_at: Moment,
    /// The task's oldest overdue row, and the time at which that row became the oldest.
    oldest_row: Option<(Option<i64>, Moment)>,
    is_blocked: bool,
    is_failing: bool,
}

pub(crate) struct StorePoller {
    context: TaskContext,
    tasks: BTreeMap<MaintenanceTask, TaskState>,
    blocked_poll: Option<(JoinHandle<store::Result<StoreSnapshot>>, Moment)>,
    cancelled_ids: Vec<JobId>,
}

impl StorePoller {
    pub(crate) fn new(context: TaskContext) -> Self {
        Self { context, tasks: BTreeMap::new(), blocked_poll: None, cancelled_ids: Vec::new() }
    }

    /// Polls, starts each overdue task, and reads the top priority of each of `queues`.
    pub(crate) async fn run_poll(&mut self, queues: Vec<Name>, started_at: Moment) {
        let result = self.try_poll(queues, started_at).await;
        self.context.send_event(Event::PollFinished(result.map_err(|error| error.to_string())));
    }

    async fn try_poll(&mut self, queues: Vec<Name>, now: Moment) -> store::Result<PollResult> {
        for task in Vec::from_iter(self.tasks.keys().copied()) {
            self.wait_for_task(task, Duration::ZERO).await;
        }
        let mut snapshot = self.poll_store().await?;
        let oldest_inbox_id = snapshot.get_oldest_inbox_id();
        let startable = self.update_states(&snapshot);
        for &task in &startable {
            self.start_task(task);
            self.wait_for_task(task, FOREGROUND_TIMEOUT).await;
        }
        if !startable.is_empty() {
            snapshot = self.poll_store().await?;
        }
        let cancelled_ids = std::mem::take(&mut self.cancelled_ids);
        let (next_due, mut top_priorities) = (self.compute_next_due(&snapshot), BTreeMap::new());
        for queue in queues {
            if snapshot.sum_unpaused_counts([&queue]).get_claimable_count() > 0 {
                let priority =
                    store::queues::find_top_priority(&self.context.store, &queue).await?;
                top_priorities.extend(priority.map(|priority| (queue, priority)));
            }
        }
        Ok(PollResult {
            started_at: now,
            snapshot,
            oldest_inbox_id,
            cancelled_ids,
            next_due,
            top_priorities,
        })
    }

    /// Returns the time until a task is due, excluding running tasks and including `retry_at`.
    fn compute_next_due(&self, snapshot: &StoreSnapshot) -> Option<Duration> {
        let now = Moment::now();
        let get_delay = |(task, delay): (_, &Duration)| match self.tasks.get(task) {
            Some(TaskState { running: Some(_), .. }) => None,
            Some(state) => Some(state.retry_at.duration_since(now).max(*delay)),
            None => Some(*delay),
        };
        snapshot.due_in.iter().filter_map(get_delay).min()
    }

    async fn poll_store(&mut self) -> store::Result<StoreSnapshot> {
        if !self.context.store.is_networked() {
            return store::maintenance::poll_store(&self.context.store, true).await;
        }
        self.blocked_poll.take_if(|(poll, _)| poll.is_finished());
        let blocked_since = match &self.blocked_poll {
            Some((_, since)) => *since,
            None => {
                let (store, started_at) = (self.context.store.clone(), Moment::now());
                let mut poll =
                    tokio::spawn(async move { store::maintenance::poll_store(&store, true).await });
                if let Ok(Ok(snapshot)) = timeout(POLL_TIMEOUT, &mut poll).await {
                    return snapshot;
                }
                self.blocked_poll.insert((poll, started_at)).1
            }
        };
        // The inbox may contain rows, so a one-shot supervisor must not exit.
        let mut snapshot = store::maintenance::poll_store(&self.context.store, false).await?;
        snapshot.next_due = Some(Duration::ZERO);
        if blocked_since.elapsed() >= STALL_TIMEOUT {
            let cause = "another transaction has locked the inbox table";
            self.report_failure(MaintenanceTask::Admit, cause);
        }
        Ok(snapshot)
    }

    /// Reports stalled and recovered tasks, and returns those to start now.
    fn update_states(&mut self, snapshot: &StoreSnapshot) -> Vec<MaintenanceTask> {
        let (now, overdue) = (Moment::now(), Vec::from_iter(snapshot.list_overdue_tasks()));
        let is_inbox_unknown = self.blocked_poll.is_some();
        let finished = self.tasks.extract_if(.., |task, state| {
            state.running.is_none()
                && !overdue.contains(task)
                && !(is_inbox_unknown && *task == MaintenanceTask::Admit)
        });
        for (task, _) in finished.filter(|(_, state)| state.is_failing) {
            self.context.send_event(Event::TaskSucceeded(Task::Maintenance(task)));
        }
        let mut startable = Vec::new();
        for &task in &overdue {
            let (state, row) =
                (self.tasks.entry(task).or_default(), snapshot.oldest_rows.get(&task).copied());
            state.oldest_row.take_if(|(previous, _)| *previous != row);
            let is_same_row = state.oldest_row.is_some();
            let stalled_for = now.duration_since(state.oldest_row.get_or_insert((row, now)).1);
            let is_stalled = state.running.is_some() || (state.is_blocked && is_same_row);
            if state.running.is_none() && state.retry_at <= now {
                startable.push(task);
                state.retry_at = if is_stalled { now + RETRY_INTERVAL } else { now };
            }
            // A reroute's duration depends on its backlog, and a workflow timeout waits for the
            // inbox.
            let may_be_slow = task == MaintenanceTask::Reroute
                || (task == MaintenanceTask::Wake && overdue.contains(&MaintenanceTask::Admit));
            if is_stalled && stalled_for >= STALL_TIMEOUT && !may_be_slow {
                self.report_failure(task, "another transaction has locked its rows");
            }
        }
        startable
    }

    fn start_task(&mut self, task: MaintenanceTask) {
        let context = self.context.clone();
        self.tasks.entry(task).or_default().running = Some(tokio::spawn(async move {
            let started_at = Moment::now();
            let result = store::maintenance::run_maintenance_task(&context.store, task).await;
            if started_at.elapsed() >= FOREGROUND_TIMEOUT {
                context.send_event(Event::Wakeup);
            }
            result
        }));
    }

    /// Records the result of `task` if it is running and finishes within `max_wait`.
    async fn wait_for_task(&mut self, task: MaintenanceTask, max_wait: Duration) {
        let Some(state) = self.tasks.get_mut(&task) else { return };
        let Some(running) = &mut state.running else { return };
        if max_wait.is_zero() && !running.is_finished() {
            return;
        }
        let Ok(Ok(result)) = timeout(max_wait, running).await else { return };
        state.running = None;
        match result {
            Ok(MaintenanceResult { is_blocked: true, .. }) => state.is_blocked = true,
            Ok(MaintenanceResult { cancelled_job_ids, .. }) => {
                if std::mem::take(state).is_failing {
                    self.context.send_event(Event::TaskSucceeded(Task::Maintenance(task)));
                }
                if task == MaintenanceTask::Cancel {
                    self.cancelled_ids = cancelled_job_ids;
                }
            }
            Err(error) => {
                (state.retry_at, state.is_blocked) = (Moment::now() + RETRY_INTERVAL, false);
                self.report_failure(task, error);
            }
        }
    }

    fn report_failure(&mut self, task: MaintenanceTask, cause: impl ToString) {
        self.tasks.entry(task).or_default().is_failing = true;
        self.context.report_failure(Task::Maintenance(task), cause);
    }
}
