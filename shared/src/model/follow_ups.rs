//! The jobs that a handler enqueues with its completion.

use serde::de::{Deserialize, Deserializer, Error as _, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::NewJob;

/// A parsed job can be 20 times the size of its JSON, so at most this many are parsed at a time.
const CHUNK_SIZE: usize = 4096;

/// A validated list of jobs, whose memory use is proportional to the length of its JSON.
#[derive(Debug, Clone, Default)]
pub struct FollowUps {
    /// The first `CHUNK_SIZE` jobs.
    pub parsed: Vec<NewJob>,
    /// The concatenated JSON objects of the other jobs.
    encoded: Box<str>,
}

impl FollowUps {
    pub fn is_empty(&self) -> bool {
        self.parsed.is_empty()
    }

    /// Whether any job follows those in `parsed`.
    pub fn has_remainder(&self) -> bool {
        !self.encoded.is_empty()
    }

    /// Yields the jobs that follow those in `parsed`, in chunks.
    pub fn parse_remainder(&self) -> impl Iterator<Item = Vec<NewJob>> {
        let jobs = serde_json::Deserializer::from_str(&self.encoded).into_iter();
        let mut jobs = jobs.map(|job| job.expect("`visit_seq` has parsed each job"));
        std::iter::from_fn(move || {
            Some(Vec::from_iter(jobs.by_ref().take(CHUNK_SIZE))).filter(|chunk| !chunk.is_empty())
        })
    }

    pub fn estimate_bytes(&self) -> usize {
        self.parsed.iter().map(NewJob::estimate_bytes).sum::<usize>() + self.encoded.len()
    }
}

impl From<Vec<NewJob>> for FollowUps {
    fn from(parsed: Vec<NewJob>) -> Self {
        Self { parsed, ..Self::default() }
    }
}

impl<'de> Deserialize<'de> for FollowUps {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for FollowUps {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a sequence")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut jobs: A) -> Result<Self, A::Error> {
        while self.parsed.len() < CHUNK_SIZE {
            let Some(job) = jobs.next_element()? else { return Ok(self) };
            self.parsed.push_mut(job).validate_keys().map_err(A::Error::custom)?;
        }
        let mut encoded = String::new();
        while let Some(json) = jobs.next_element::<&RawValue>()? {
            let job: NewJob = serde_json::from_str(json.get()).map_err(A::Error::custom)?;
            job.validate_keys().map_err(A::Error::custom)?;
            encoded += json.get();
        }
        Ok(Self { encoded: encoded.into(), ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_jobs(job_count: usize) -> String {
        let jobs = (0..job_count).map(|index| format!(r#"{{"handler":"h", "payload":{index}}}"#));
        Vec::from_iter(jobs).join(" ,")
    }

    #[test]
    fn preserves_all_jobs_in_order() {
        for job_count in [0, 1, CHUNK_SIZE, CHUNK_SIZE + 1, 2 * CHUNK_SIZE + 1] {
            let json = format!("[{}]", format_jobs(job_count));
            let follow_ups: FollowUps = serde_json::from_str(&json).unwrap();
            assert_eq!(follow_ups.has_remainder(), job_count > CHUNK_SIZE);
            let remainder = follow_ups.parse_remainder().flatten();
            let jobs = follow_ups.parsed.iter().cloned().chain(remainder);
            let indexes = jobs.map(|job| job.payload.as_str().parse::<usize>().unwrap());
            assert!(indexes.eq(0..job_count));
        }
    }

    #[test]
    fn rejects_invalid_job_at_any_index() {
        let long_key = format!(r#"{{"handler":"h","key":"{}"}}"#, "k".repeat(5000));
        for invalid_job in ["{}", &long_key] {
            for job_count in [1, CHUNK_SIZE + 1] {
                let json = format!("[{},{invalid_job}]", format_jobs(job_count));
                assert!(serde_json::from_str::<FollowUps>(&json).is_err());
            }
        }
    }
}
