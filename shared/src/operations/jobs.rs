//! Lists and inspects jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

use super::{Error, Page, Paging, Result};
use crate::model::{JobId, JobRef, Name};
use crate::store::{self, AttemptRecord, InboxRecord, JobDetails, JobFilter, JobRecord, Store};

/// Lists the jobs that match `filter`, newest first.
pub async fn list_jobs(
    store: &Store,
    filter: &JobFilter,
    with_attempts: bool,
    paging: Paging,
) -> Result<Page<JobRecord>> {
    let filter = JobFilter { before: paging.cursor.map(JobId), ..filter.clone() };
    let (items, has_more) =
        store::jobs::list_jobs(store, &filter, paging.offset, paging.limit, with_attempts).await?;
    Ok(Page { cursor: items.last().filter(|_| has_more).map(|job| job.id.0), items })
}

/// Lists the attempts of job `id`, oldest first.
pub async fn list_attempts(
    store: &Store,
    id: JobId,
    paging: Paging,
) -> Result<Page<AttemptRecord>> {
    let after = paging.cursor.unwrap_or(0).saturating_add(paging.offset as i64);
    let (items, has_more) = store::jobs::list_attempts(store, id, after, paging.limit).await?;
    Ok(Page { cursor: items.last().filter(|_| has_more).map(|attempt| attempt.number), items })
}

/// Returns the record of job `id`, without its attempts.
pub async fn get_job_record(store: &Store, id: JobId) -> Result<JobRecord> {
    let record = store::jobs::load_job_records(store, &[id.0]).await?.pop();
    record.ok_or_else(|| Error::NotFound(format!("there is no job {id}")))
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum Inspected {
    Job(Box<JobDetails>),
    /// An inbox row that has not been admitted.
    Row(InboxRecord),
}

impl Inspected {
    pub fn get_queue(&self) -> &Name {
        match self {
            Self::Job(job) => &job.queue,
            Self::Row(row) => &row.queue,
        }
    }
}

/// A derived untagged implementation cannot preserve the payload's raw JSON.
impl<'de> Deserialize<'de> for Inspected {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let parse_row = |_| serde_json::from_str(json.get()).map(Self::Row);
        let parsed = serde_json::from_str(json.get()).map(Self::Job).or_else(parse_row);
        parsed.map_err(serde::de::Error::custom)
    }
}

pub async fn inspect_job(store: &Store, job: JobRef) -> Result<Inspected> {
    let not_found = || Error::NotFound(format!("there is no job {job}"));
    let id = match job {
        JobRef::Job(id) => id,
        JobRef::Inbox(row) => {
            match store::inbox::resolve_receipt(store, row).await?.ok_or_else(not_found)? {
                Ok(id) => id,
                Err(row) => return Ok(Inspected::Row(row)),
            }
        }
    };
    let details = store::jobs::load_job_details(store, id).await?.ok_or_else(not_found)?;
    Ok(Inspected::Job(details.into()))
}
