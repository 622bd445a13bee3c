//! Validation of a job before it is enqueued, and the values that are derived from its options.

use serde::Serialize;

use super::placeholder;
use super::{Invalid, JobOverrides, Json, LimitBinding, Name, NewJob, Policy, Settings, Timestamp};

const MAX_KEY_BYTES: usize = 4096;

impl NewJob {
    /// Approximates the job's memory use.
    pub fn estimate_bytes(&self) -> usize {
        let keys = [&self.idempotency_key, &self.unique_key, &self.key].into_iter().flatten();
        size_of::<Self>() + self.payload.as_str().len() + keys.map(String::len).sum::<usize>()
    }

    /// Creates a job with default options.
    pub fn of(handler: &str, payload: &impl Serialize) -> Result<Self, Invalid> {
        Ok(Self::new(handler.parse()?, Json::from_value(payload)?))
    }

    pub fn get_due_time(&self, now: Timestamp) -> Timestamp {
        self.at.unwrap_or(now) + self.delay.unwrap_or_default().0
    }

    pub fn get_expiry_time(&self, now: Timestamp) -> Option<Timestamp> {
        self.expires_at.or(self.expires.map(|span| now + span.0))
    }

    /// Returns `None` if the job overrides no setting and has no key, hook or workflow branch.
    pub fn build_overrides(&self) -> Option<JobOverrides> {
        let settings = Settings {
            max_attempts: self.max_attempts,
            timeout: self.timeout,
            backoff: self.backoff.clone(),
            cost: self.cost,
            ..Settings::default()
        };
        let overrides = JobOverrides {
            settings,
            key: self.key.clone(),
            unique_key: self.unique_key.clone(),
            hook_for: self.hook_for,
            workflow: self.workflow,
            is_corrupt: false,
        };
        (overrides != JobOverrides::default()).then_some(overrides)
    }

    pub fn find_limit_binding<'a>(
        &'a self,
        queue: &Name,
        policy: &'a Policy,
    ) -> Option<LimitBinding<'a>> {
        policy.find_limit_binding(&self.handler, queue, self.key.as_deref(), self.cost)
    }

    pub fn validate_keys(&self) -> Result<(), Invalid> {
        Self::check_idempotency_key(self.idempotency_key.as_deref())?;
        check_key("a unique key", self.unique_key.as_deref(), MAX_KEY_BYTES)?;
        check_key("a key", self.key.as_deref(), MAX_KEY_BYTES)
    }

    pub fn check_idempotency_key(key: Option<&str>) -> Result<(), Invalid> {
        check_key("an idempotency key", key, usize::MAX)
    }

    /// Fails if `value`, the text of the option named `option`, contains a placeholder.
    pub fn reject_placeholder(option: &str, value: &str) -> Result<(), Invalid> {
        placeholder::reject_placeholder(option, value, |_| true)
    }

    /// Fails if an option of this job contains a placeholder whose name satisfies `is_field`.
    pub fn reject_placeholders(&self, is_field: impl Fn(&str) -> bool) -> Result<(), Invalid> {
        let options = [
            ("handler", Some(&*self.handler)),
            ("queue", self.queue.as_deref()),
            ("key", self.key.as_deref()),
            ("unique_key", self.unique_key.as_deref()),
            ("idempotency_key", self.idempotency_key.as_deref()),
        ];
        options.into_iter().try_for_each(|(option, value)| {
            placeholder::reject_placeholder(option, value.unwrap_or_default(), &is_field)
        })
    }
}

fn check_key(label: &str, key: Option<&str>, max_bytes: usize) -> Result<(), Invalid> {
    match key.map(str::len) {
        // An unset shell variable would otherwise deduplicate every job against the first.
        Some(0) => Err(Invalid(format!("{label} cannot be empty"))),
        Some(byte_count) if byte_count > max_bytes => {
            Err(Invalid(format!("{label} of {byte_count} bytes is over the limit of {max_bytes}")))
        }
        _ => Ok(()),
    }
}
