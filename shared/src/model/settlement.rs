//! Maps an attempt's result to a job transition: which results count toward `max_attempts`, when
//! the job is retried, and when it is buried.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use super::{
    Artifacts, Attempt, AttemptDetails, Backoff, FollowUps, Job, JobError, Json, Moment, Outcome,
    RetryState, Settings, StartMarker,
};

/// The first recovery needs no start marker, because the job may only have been prefetched.
const MAX_RECOVERIES: u32 = 6;
const MAX_DEFERRAL: Duration = Duration::from_secs(86_400);

/// How an attempt ended, as observed by the supervisor.
#[derive(Debug, Clone)]
pub enum AttemptResult {
    Done {
        /// An error is the reason that the result could not be stored. The job still completes.
        result: Result<Option<Json>, Box<JobError>>,
        follow_ups: FollowUps,
        artifacts: Artifacts,
    },
    Failed(Failure),
    Snoozed(Duration),
    TimedOut(JobError),
    Crashed(JobError),
    /// Stopped for a reason that is not attributed to the job.
    Interrupted {
        error: JobError,
        delay: Duration,
    },
    /// The worker died, and the crash cannot be attributed to one job.
    Suspected {
        error: JobError,
        /// The number of jobs that may have been running in the worker.
        suspect_count: usize,
    },
    /// The job's supervisor died.
    Lost(JobError),
    Cancelled,
}

/// A failure that the handler reported.
#[derive(Debug, Clone)]
pub struct Failure {
    pub error: JobError,
    pub retry: bool,
    pub retry_in: Option<Duration>,
}

/// The timing and output of an attempt, regardless of its result.
#[derive(Debug, Clone)]
pub struct AttemptExecution {
    pub started: Moment,
    pub finished: Moment,
    pub output: Option<String>,
}

/// One change to a claimed job. The store applies it only while the job is listed in its claim.
#[derive(Debug, Clone)]
pub struct Settlement {
    pub job: Arc<Job>,
    pub attempt: Option<Attempt>,
    pub transition: JobTransition,
}

#[derive(Debug, Clone)]
pub enum JobTransition {
    Complete {
        follow_ups: FollowUps,
    },
    Requeue {
        delay: Duration,
        retry_state: RetryState,
    },
    Bury {
        error: Box<JobError>,
        retry_state: RetryState,
    },
    Cancel,
    /// Stores the job's start marker. The job stays claimed.
    Begin,
    /// Stores reported progress. The job stays claimed.
    Progress(Json),
}

impl Settlement {
    /// Requeues a job that never started.
    pub fn release_job(job: Arc<Job>) -> Self {
        let (delay, retry_state) = (Duration::ZERO, job.retry_state);
        Self { job, attempt: None, transition: JobTransition::Requeue { delay, retry_state } }
    }

    /// Buries a job without running it.
    pub fn reject_job(job: Arc<Job>, error: JobError) -> Self {
        let transition = JobTransition::Bury { error: error.into(), retry_state: job.retry_state };
        Self { job, attempt: None, transition }
    }

    /// Delays a job whose handler is unavailable on this host, by an increasing interval. Buries it
    /// after [`MAX_DEFERRAL`].
    pub fn defer_job(job: Arc<Job>, error: JobError) -> Self {
        let deferred_at = job.retry_state.deferred_at.unwrap_or(job.claimed_at);
        let deferred_for = job.claimed_at.duration_since(deferred_at);
        if deferred_for >= MAX_DEFERRAL {
            return Self::reject_job(job, error);
        }
        let delay = deferred_for.clamp(Duration::from_secs(2), Duration::from_secs(60));
        let retry_state = RetryState { deferred_at: Some(deferred_at), ..job.retry_state };
        Self { job, attempt: None, transition: JobTransition::Requeue { delay, retry_state } }
    }

    /// Applies the retry policy to `attempt_result`. `random` returns a number from 0 to 1, for
    /// jitter.
    pub fn from_attempt(
        job: Arc<Job>,
        handler_settings: &Settings,
        attempt_result: AttemptResult,
        execution: AttemptExecution,
        random: impl FnOnce() -> f64,
    ) -> Self {
        let mut artifacts = Artifacts::new();
        let (outcome, result, error, transition) = match attempt_result {
            AttemptResult::Done { result, follow_ups, artifacts: job_artifacts } => {
                artifacts = job_artifacts;
                let (result, error) =
                    result.map_or_else(|error| (None, Some(*error)), |result| (result, None));
                (Outcome::Completed, result, error, JobTransition::Complete { follow_ups })
            }
            AttemptResult::Cancelled => (Outcome::Cancelled, None, None, JobTransition::Cancel),
            attempt_result => {
                let (outcome, error, transition) =
                    apply_retry_policy(&job, handler_settings, attempt_result, random());
                (outcome, None, error, transition)
            }
        };
        let AttemptExecution { started, finished, output } = execution;
        let has_details = result.is_some() || error.is_some() || output.is_some();
        let details = (has_details || !artifacts.is_empty())
            .then(|| Box::new(AttemptDetails { result, error, output, artifacts }));
        Self { job, attempt: Some(Attempt { outcome, started, finished, details }), transition }
    }

    /// Lists replacements for a settlement that the database rejected with `cause`, least lossy
    /// first. `is_duplicate` means that the attempt's row may have caused the rejection.
    pub fn list_fallbacks(&self, cause: &str, is_duplicate: bool) -> Vec<Self> {
        let error = JobError::new("rejected", format!("the outcome could not be stored: {cause}"))
            .to_truncated();
        let details = AttemptDetails { error: Some(error.clone()), ..AttemptDetails::default() };
        let with_error = |outcome, transition| {
            let details = Some(details.clone().into());
            let attempt =
                self.attempt.as_ref().map(|attempt| Attempt { outcome, details, ..*attempt });
            Self { job: Arc::clone(&self.job), attempt, transition }
        };
        let outcome = self.get_details().and(self.attempt.as_ref()).map(|attempt| attempt.outcome);
        let without_details = outcome.map(|outcome| with_error(outcome, self.transition.clone()));
        let mut retry_state = self.job.retry_state;
        retry_state.attempts += u32::from(self.attempt.is_some());
        let transition = JobTransition::Bury { error: error.clone().into(), retry_state };
        let burial = with_error(Outcome::Failed, transition);
        let without_attempt = is_duplicate.then(|| Self::reject_job(Arc::clone(&self.job), error));
        without_details.into_iter().chain([burial]).chain(without_attempt).collect()
    }

    /// Whether the settlement removes the job from its claim.
    pub fn ends_claim(&self) -> bool {
        !matches!(self.transition, JobTransition::Begin | JobTransition::Progress(_))
    }

    /// Whether this is a completion without details, follow-up jobs or a workflow branch.
    pub fn is_fast_path(&self) -> bool {
        matches!(&self.transition, JobTransition::Complete { follow_ups } if follow_ups.is_empty())
            && self.get_details().is_none()
            && self.job.get_branch().is_none()
    }

    pub fn get_details(&self) -> Option<&AttemptDetails> {
        self.attempt.as_ref()?.details.as_deref()
    }

    /// Approximates the settlement's memory use.
    pub fn estimate_bytes(&self) -> usize {
        let count_bytes = |json: &Json| json.as_str().len();
        let details = self.get_details().map_or(0, |details| {
            details.result.as_ref().map_or(0, count_bytes)
                + details.error.as_ref().map_or(0, JobError::count_bytes)
                + details.output.as_ref().map_or(0, String::len)
                + details.artifacts.values().map(count_bytes).sum::<usize>()
        });
        let transition = match &self.transition {
            JobTransition::Complete { follow_ups } => follow_ups.estimate_bytes(),
            JobTransition::Bury { error, .. } => error.count_bytes(),
            JobTransition::Progress(data) => count_bytes(data),
            _ => 0,
        };
        size_of::<Self>() + self.job.estimate_bytes() + details + transition
    }
}

/// Decides the transition for every result except `Done` and `Cancelled`.
fn apply_retry_policy(
    job: &Job,
    handler_settings: &Settings,
    attempt_result: AttemptResult,
    random: f64,
) -> (Outcome, Option<JobError>, JobTransition) {
    let settings = job.resolve_settings(handler_settings);
    let attempts = job.get_attempt_number();
    let mut retry_state =
        RetryState { attempts, start_marker: None, deferred_at: None, ..job.retry_state };
    let backoff = settings.backoff.as_ref().unwrap_or(&Backoff::Exponential);
    let backoff = backoff.compute_delay(retry_state.counted_attempts + 1, random);
    let immediate = Some(Duration::ZERO);
    match attempt_result {
        AttemptResult::Crashed(_) | AttemptResult::Suspected { suspect_count: ..=2, .. } => {
            retry_state.requires_isolation = true
        }
        AttemptResult::Suspected { suspect_count, .. } => {
            retry_state.cohort_size =
                u32::try_from(suspect_count.div_ceil(2)).ok().and_then(NonZeroU32::new)
        }
        // The job ran without crashing its worker.
        AttemptResult::Failed(_) | AttemptResult::Snoozed(_) => retry_state.cohort_size = None,
        _ => {}
    }
    let (outcome, error, delay) = match attempt_result {
        AttemptResult::Done { .. } | AttemptResult::Cancelled => {
            unreachable!("`from_attempt` handles these results")
        }
        AttemptResult::Snoozed(delay) => {
            return (Outcome::Snoozed, None, JobTransition::Requeue { delay, retry_state });
        }
        AttemptResult::Failed(Failure { error, retry, retry_in }) => {
            (Outcome::Failed, error, retry.then_some(retry_in.unwrap_or(backoff)))
        }
        AttemptResult::TimedOut(error) => (Outcome::Timeout, error, Some(backoff)),
        AttemptResult::Crashed(error) if retry_state.counted_attempts == 0 => {
            (Outcome::Crashed, error, immediate)
        }
        AttemptResult::Crashed(error) => (Outcome::Crashed, error, Some(backoff)),
        AttemptResult::Interrupted { error, delay } => (Outcome::Interrupted, error, Some(delay)),
        AttemptResult::Suspected { error, .. } => (Outcome::Interrupted, error, immediate),
        AttemptResult::Lost(error) => {
            retry_state.requires_marker = retry_state.recoveries > 0;
            retry_state.recoveries +=
                u32::from(retry_state.recoveries == 0 || job.retry_state.start_marker.is_some());
            (Outcome::Lost, error, immediate.filter(|_| retry_state.recoveries < MAX_RECOVERIES))
        }
    };
    let is_counted = matches!(outcome, Outcome::Failed | Outcome::Timeout | Outcome::Crashed);
    retry_state.counted_attempts += u32::from(is_counted);

    let is_at_most_once =
        settings.is_at_most_once() || job.retry_state.start_marker == Some(StartMarker::AtMostOnce);
    let is_permanent = settings.permanent_errors.iter().flatten().any(|kind| *kind == error.kind);
    let is_exhausted =
        is_counted && (is_permanent || retry_state.counted_attempts >= settings.get_max_attempts());
    let transition = match delay {
        Some(_) if is_at_most_once && !is_counted => {
            let message = format!("not run again because of at_most_once: {}", error.message);
            JobTransition::Bury { error: JobError { message, ..error.clone() }.into(), retry_state }
        }
        Some(delay) if !is_at_most_once && !is_exhausted => {
            JobTransition::Requeue { delay, retry_state }
        }
        _ => JobTransition::Bury { error: error.clone().into(), retry_state },
    };
    (outcome, Some(error), transition)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{ClaimNumber, JobId, Name, Timestamp};

    fn build_job(retry_state: RetryState) -> Arc<Job> {
        Arc::new(Job {
            id: JobId(1),
            claim: ClaimNumber(1),
            claimed_at: Timestamp(0) + MAX_DEFERRAL,
            due_at: Timestamp(0),
            handler: Name::get_default(),
            queue: Name::get_default(),
            priority: 0,
            payload: Json::default(),
            retry_state,
            expires_at: None,
            overrides: None,
            permit: None,
            progress: None,
            unloaded_bytes: 0,
        })
    }

    fn build_error() -> JobError {
        JobError::new("T", "m")
    }

    fn compute_transition(
        retry_state: RetryState,
        settings: &str,
        attempt_result: AttemptResult,
    ) -> JobTransition {
        let execution = AttemptExecution { started: Moment(0), finished: Moment(1), output: None };
        Settlement::from_attempt(
            build_job(retry_state),
            &serde_json::from_str(settings).unwrap(),
            attempt_result,
            execution,
            || 0.5,
        )
        .transition
    }

    /// Returns the delay in seconds before each retry of a job that always ends with
    /// `attempt_result`.
    fn list_retry_delays(
        settings: &str,
        attempt_result: &AttemptResult,
        start_marker: Option<StartMarker>,
    ) -> Vec<u64> {
        let (mut retry_state, mut delays) = (RetryState::default(), Vec::new());
        while delays.len() < 10
            && let JobTransition::Requeue { delay, retry_state: next_state } =
                compute_transition(retry_state, settings, attempt_result.clone())
        {
            delays.push(delay.as_secs());
            retry_state = RetryState { start_marker, ..next_state };
        }
        delays
    }

    #[test]
    fn counts_failures_timeouts_and_crashes_as_attempts() {
        let failed = |retry, retry_in| {
            AttemptResult::Failed(Failure { error: build_error(), retry, retry_in })
        };
        assert_eq!(list_retry_delays("{}", &failed(true, None), None), [30, 60]);
        assert_eq!(
            list_retry_delays("{}", &failed(true, Some(Duration::from_secs(7))), None),
            [7, 7]
        );
        assert_eq!(list_retry_delays("{}", &failed(false, None), None), [0u64; 0]);
        assert_eq!(
            list_retry_delays(r#"{"permanent_errors":["T"]}"#, &failed(true, None), None),
            [0u64; 0]
        );
        assert_eq!(
            list_retry_delays(r#"{"permanent_errors":["U"]}"#, &failed(true, None), None),
            [30, 60]
        );
        assert_eq!(
            list_retry_delays("{}", &AttemptResult::TimedOut(build_error()), None),
            [30, 60]
        );
        assert_eq!(list_retry_delays("{}", &AttemptResult::Crashed(build_error()), None), [0, 60]);
    }

    #[test]
    fn does_not_count_interruptions_or_snoozes() {
        let interrupted =
            AttemptResult::Interrupted { error: build_error(), delay: Duration::ZERO };
        for attempt_result in [
            interrupted,
            AttemptResult::Suspected { error: build_error(), suspect_count: 2 },
            AttemptResult::Snoozed(Duration::ZERO),
        ] {
            assert_eq!(list_retry_delays(r#"{"max_attempts":1}"#, &attempt_result, None).len(), 10);
        }
    }

    #[test]
    fn limits_recoveries_only_for_started_jobs() {
        assert_eq!(
            list_retry_delays(
                "{}",
                &AttemptResult::Lost(build_error()),
                Some(StartMarker::Recovered)
            )
            .len(),
            5
        );
        assert_eq!(list_retry_delays("{}", &AttemptResult::Lost(build_error()), None).len(), 10);
    }

    #[test]
    fn buries_job_that_kills_every_supervisor() {
        for (has_short_jobs, expected_markers) in [
            (false, &[false, true, true, true, true, true][..]),
            (true, &[false, false, true, true, true, true, true]),
        ] {
            let (mut retry_state, mut markers) = (RetryState::default(), Vec::new());
            while markers.len() < 10 {
                retry_state.start_marker =
                    build_job(retry_state).get_start_marker(&Settings::default(), has_short_jobs);
                markers.push(retry_state.start_marker.is_some());
                match compute_transition(retry_state, "{}", AttemptResult::Lost(build_error())) {
                    JobTransition::Requeue { retry_state: next, .. } => retry_state = next,
                    _ => break,
                }
            }
            assert_eq!((&*markers, retry_state.counted_attempts), (expected_markers, 0));
        }
    }

    #[test]
    fn halves_cohort_size_after_each_worker_crash() {
        let (mut retry_state, mut cohort_sizes) = (RetryState::default(), vec![100]);
        while let Some(&suspect_count @ 2..) = cohort_sizes.last() {
            let attempt_result = AttemptResult::Suspected { error: build_error(), suspect_count };
            let JobTransition::Requeue { retry_state: next_state, .. } =
                compute_transition(retry_state, "{}", attempt_result)
            else {
                panic!("buried")
            };
            retry_state = next_state;
            cohort_sizes.extend(retry_state.get_isolation_limit());
        }
        assert_eq!(
            (cohort_sizes, retry_state.counted_attempts),
            (vec![100, 50, 25, 13, 7, 4, 2, 1], 0)
        );
    }

    #[test]
    fn buries_at_most_once_job_instead_of_retrying() {
        for attempt_result in [
            AttemptResult::Crashed(build_error()),
            AttemptResult::Suspected { error: build_error(), suspect_count: 2 },
        ] {
            assert!(
                list_retry_delays(r#"{"at_most_once":true}"#, &attempt_result, None).is_empty()
            );
        }
        let start_marker =
            RetryState { start_marker: Some(StartMarker::AtMostOnce), ..RetryState::default() };
        assert!(matches!(
            compute_transition(start_marker, "{}", AttemptResult::Lost(build_error())),
            JobTransition::Bury { .. }
        ));
    }

    #[test]
    fn buries_job_deferred_for_a_day() {
        let build_deferred_job =
            |deferred_at| build_job(RetryState { deferred_at, ..RetryState::default() });
        for recent in [None, Some(Timestamp(1))] {
            assert!(matches!(
                Settlement::defer_job(build_deferred_job(recent), build_error()).transition,
                JobTransition::Requeue { .. }
            ));
        }
        let old = Settlement::defer_job(build_deferred_job(Some(Timestamp(0))), build_error());
        assert!(matches!(old.transition, JobTransition::Bury { .. }));
    }
}
