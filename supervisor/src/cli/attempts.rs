//! Prints a job whose attempts were omitted from its record, by reading them in pages.

use std::io::{self, Write};

use serde::Serialize;
use shiftboss_shared::operations::split_at_attempts;
use shiftboss_shared::store::{AttemptRecord, JobRecord};

use super::context::Context;
use super::failure::Result;
use super::render;
use crate::api::{self, PageRequest};

/// Passes each page of the attempts that `job.attempt_count` includes to `visit_page`.
pub(super) async fn visit_attempts(
    context: &Context,
    job: &JobRecord,
    mut visit_page: impl FnMut(Vec<AttemptRecord>) -> Result<()>,
) -> Result<()> {
    let mut page = PageRequest { limit: Some(PageRequest::MAX_LIMIT), ..PageRequest::default() };
    loop {
        let mut reply = context.call_api(api::jobs::Attempts { id: job.id, page }).await?;
        let is_complete = reply.items.last().is_none_or(|last| last.number >= job.attempt_count);
        reply.items.retain(|attempt| attempt.number <= job.attempt_count);
        visit_page(reply.items)?;
        if is_complete || reply.cursor.is_none() {
            return Ok(());
        }
        page.cursor = reply.cursor;
    }
}

/// Reads all attempts into `job`, for CSV, in which they are one cell.
pub(super) async fn load_attempts(context: &Context, job: &mut JobRecord) -> Result<()> {
    let mut attempts = Vec::new();
    let append_page = |page| {
        attempts.extend(page);
        Ok(())
    };
    visit_attempts(context, job, append_page).await?;
    job.attempts = Some(attempts);
    Ok(())
}

/// Prints `reply`, which is `job` or its details, as one line of JSON between `prefix` and `suffix`.
pub(super) async fn print_job_json(
    context: &Context,
    reply: &impl Serialize,
    job: &JobRecord,
    (prefix, suffix): (&str, &str),
) -> Result<()> {
    let ((head, tail), mut separator) = (split_at_attempts(render::to_json(reply)?), "");
    write!(io::stdout(), "{prefix}{head}")?;
    let print_page = |attempts: Vec<AttemptRecord>| {
        for attempt in attempts {
            write!(io::stdout(), "{separator}{}", render::to_json(&attempt)?)?;
            separator = ",";
        }
        Ok(())
    };
    visit_attempts(context, job, print_page).await?;
    Ok(writeln!(io::stdout(), "{tail}{suffix}")?)
}
