//! Logs one line per finished job, or one summary per second at high rates.

use std::{collections::HashMap, time::Duration};

use indicatif::HumanCount;
use shiftboss_shared::model::{JobError, JobTransition, Moment, Name, Settlement, Span};

const PERIOD: Duration = Duration::from_secs(1);
/// The maximum lines per `PERIOD`, for completions and for other outcomes.
const MAX_LINES: [u64; 2] = [20, 10];

#[derive(Debug, Default)]
pub(crate) struct JobLog {
    /// If true, completions are not logged, because a progress bar shows them.
    is_quiet: bool,
    pub(crate) period_end: Option<Moment>,
    /// True if the previous period's completions exceeded `MAX_LINES`.
    is_summarizing: bool,
    /// The counts of completions and of other outcomes in this period.
    job_counts: [u64; 2],
    logged_counts: [u64; 2],
    warned_at: HashMap<Name, Moment>,
}

impl JobLog {
    pub(crate) fn new(is_quiet: bool) -> Self {
        Self { is_quiet, ..Self::default() }
    }

    pub(crate) fn record_settlement(&mut self, settlement: &Settlement, now: Moment) {
        let index = match (&settlement.transition, &settlement.attempt) {
            (JobTransition::Complete { .. }, _) if self.is_quiet => return,
            (JobTransition::Complete { .. }, _) => 0,
            (JobTransition::Bury { .. }, _) | (_, Some(_)) => 1,
            _ => return,
        };
        self.period_end.get_or_insert(now + PERIOD);
        self.job_counts[index] += 1;
        if self.logged_counts[index] < MAX_LINES[index] && !(index == 0 && self.is_summarizing) {
            self.logged_counts[index] += 1;
            log_settlement(settlement);
        }
    }

    /// Warns that `handler` is unavailable, at most once per minute.
    pub(crate) fn warn_deferral(&mut self, handler: Name, error: &JobError, now: Moment) {
        self.warned_at.retain(|_, time| now.duration_since(*time) < 60 * PERIOD);
        if self.warned_at.len() < 100 && !self.warned_at.contains_key(&handler) {
            let cause = &error.message;
            tracing::warn!(
                handler = &*handler,
                "jobs for {handler} are deferred, and buried after a day: {cause}"
            );
            self.warned_at.insert(handler, now);
        }
    }

    /// Ends the period, and logs a summary if any of its jobs were not logged.
    pub(crate) fn log_summary(&mut self, now: Moment) {
        let [completed, others] = self.job_counts;
        if self.job_counts != self.logged_counts && self.is_quiet {
            let omitted = HumanCount(others - self.logged_counts[1]);
            tracing::warn!("and {omitted} more did not complete");
        } else if self.job_counts != self.logged_counts {
            let (done, not_completed) = (HumanCount(completed), HumanCount(others));
            tracing::info!(
                completed,
                not_completed = others,
                "in the last second: {done} completed, {not_completed} did not"
            );
        }
        self.is_summarizing = completed > MAX_LINES[0];
        self.period_end = self.is_summarizing.then_some(now + PERIOD);
        (self.job_counts, self.logged_counts) = Default::default();
    }
}

fn log_settlement(settlement: &Settlement) {
    let Settlement { job, attempt, transition } = settlement;
    let (id, handler, queue, number) =
        (job.id.0, &*job.handler, &*job.queue, job.get_attempt_number());
    let Some(attempt) = attempt else {
        if let JobTransition::Bury { error, .. } = transition {
            let (job, error_type) = (id, &*error.kind);
            tracing::warn!(job, handler, queue, error_type, "job {id} ({handler}) buried: {error}");
        }
        return;
    };
    let (outcome, time) =
        (attempt.outcome.as_str(), Span(attempt.finished.duration_since(attempt.started)));
    let seconds = time.0.as_secs_f64();
    let suffix = match transition {
        JobTransition::Requeue { delay: Duration::ZERO, .. } => "; requeued".into(),
        JobTransition::Requeue { delay, .. } => format!("; runs again in {}", Span(*delay)),
        JobTransition::Bury { .. } => "; buried".into(),
        _ => String::new(),
    };
    let Some((error, output)) = settlement
        .get_details()
        .and_then(|details| Some((details.error.as_ref()?, &details.output)))
    else {
        return tracing::info!(
            job = id,
            handler,
            queue,
            attempt = number,
            outcome,
            seconds,
            "job {id} ({handler}) {outcome} in {time}{suffix}"
        );
    };
    let last_line =
        output.iter().flat_map(|text| text.lines()).rfind(|line| !line.trim().is_empty());
    let excerpt = last_line.map_or(String::new(), |line| format!(" ({:.200})", line.trim()));
    tracing::warn!(
        job = id,
        handler,
        queue,
        attempt = number,
        outcome,
        seconds,
        error_type = &*error.kind,
        "job {id} ({handler}) attempt {number}, {outcome} after {time}: {:.300}{excerpt}{suffix}",
        error.to_string()
    );
}
